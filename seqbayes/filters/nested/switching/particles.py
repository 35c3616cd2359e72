"""A mixture of normals, each in a regime and on an island, and its steps.

Islands are independent filters of equal weight. Only resampling is random, so they agree for as long as nothing that
matters has been dropped, and their scatter gives the error of the whole.
"""

import functools
import math
from typing import NamedTuple, Self

import attrs
import numpy as np

from seqbayes.arrays import Array, dot, quiet
from seqbayes.filters.exact.kalman.filter import KalmanBatch
from seqbayes.filters.exact.kalman.plan import Operation
from seqbayes.filters.nested.switching.resampling import importance_of, log_totals, resample, runs_of
from seqbayes.filters.nested.switching.thresholds import ISLANDS, LEVELS, STRATA_PER_NAT
from seqbayes.filters.particle.drawing import Stream


def standard_error(by_island: Array) -> float:
    """Of the islands' mean. It is exactly 0 if they agree."""
    return float(np.std(by_island - by_island[0])) / math.sqrt(ISLANDS - 1)


def log_excess(log_weights: Array, groups: Array) -> Array:
    """The log of each island's weight, over its even share."""
    (starts, lengths), totals = runs_of(groups), np.full(ISLANDS, -np.inf)
    np.logaddexp.at(totals, groups[starts] % ISLANDS, log_totals(log_weights, starts, lengths))
    return np.asarray(totals + math.log(ISLANDS))


def branches(groups: Array, log_matrix: Array) -> tuple[Array, Array, Array]:
    """Every way on from each particle: its parent, its group, and its log probability. The groups rise."""
    logs = log_matrix.T.take(groups // ISLANDS, axis=1)
    regimes, parents = np.nonzero(logs > -np.inf)
    later = regimes * ISLANDS + (groups % ISLANDS)[parents]
    order = np.argsort(later.astype(np.int16), kind="stable")  # a radix sort
    return parents[order], later[order], logs[regimes, parents][order]


class Spread(NamedTuple):
    """One Gaussian unknown's mean and sd; and for each particle, its distance from that mean and its own sd."""

    mean: float
    sd: float
    distances: Array
    sds: Array


@attrs.frozen(eq=False, slots=False)
class Particles:
    normals: KalmanBatch
    """The log evidence of each is its log weight."""
    groups: Array
    """`regime * ISLANDS + island`, rising. Within a group the order is that of earlier regimes, the latest first."""

    def __len__(self) -> int:
        return len(self.groups)

    @functools.cached_property
    def regimes(self) -> Array:
        return self.groups // ISLANDS

    @functools.cached_property
    def islands(self) -> Array:
        return np.asarray(self.groups - ISLANDS * self.regimes)

    @property
    def log_weights(self) -> Array:
        return np.asarray(self.normals.columns[-1])

    @functools.cached_property
    def weights(self) -> Array:
        return np.exp(self.log_weights)

    @functools.cached_property
    def spreads(self) -> dict[str, Spread]:
        found = {}
        for i, name in enumerate(self.normals.unknowns):
            means, sds = self.normals.means[i], self.normals.sds(i)
            centre = means[self.log_weights.argmax()]  # residuals, since the values may be far from zero
            distances = means - centre - (shift := dot(self.weights, means - centre))
            found[name] = Spread(float(centre + shift), dot(self.weights, distances**2 + sds**2) ** 0.5, distances, sds)
        return found

    def averages(self, terms: Array) -> Array:
        """On each island."""
        return ISLANDS * np.bincount(self.islands, self.weights * terms, ISLANDS)

    def take(self, indices: Array, log_weights: Array, groups: Array | None = None) -> Self:
        normals = attrs.evolve(self.normals, columns=self.normals.columns.take(indices, axis=1))
        normals.columns[-1] = log_weights
        return type(self)(normals, self.groups[indices] if groups is None else groups)

    def after(self, operation: Operation) -> Self:
        """The operation has an entry for each regime. A particle that cannot take it has no weight left."""
        normals, taken = self.normals.apply([operation.take(self.regimes)])
        normals.columns[-1, taken == 0] = -np.inf
        return type(self)(normals, self.groups)

    def children(self, log_matrix: Array) -> Self:
        parents, groups, logs = branches(self.groups, log_matrix)
        return self.take(parents, self.log_weights[parents] + logs, groups)

    def weighed(self, log_factors: Array) -> tuple[Self, Array]:
        """By a factor for each regime, with the islands made equal again; and the log evidence that each gained."""
        logs = self.log_weights + log_factors[self.regimes]
        if not len(alive := np.flatnonzero(logs > -np.inf)):
            return self, np.full(ISLANDS, -np.inf)
        gains = log_excess(logs[alive], self.groups[alive])
        return self.take(alive, logs[alive] - gains[self.islands[alive]]), gains

    @quiet
    def importance(self) -> Array:
        """For each Gaussian unknown, a stratum is the particles that are about as far out and about as wide."""
        strata = [
            LEVELS * _level(np.arcsinh(distances / sd)) + _level(np.log(sds / sd))
            for _, sd, distances, sds in self.spreads.values()
            if sd
        ]
        return importance_of(self.log_weights, self.groups, strata)

    def resampled(self, size: int, stream: Stream) -> Self:
        if len(self) <= size:
            return self
        return self.take(*resample(self.log_weights, self.groups, self.importance(), size, stream))


def _level(nats: Array) -> Array:
    return np.asarray(np.fmin(np.fmax(STRATA_PER_NAT * nats + LEVELS / 2, 0), LEVELS - 1), np.intp)
