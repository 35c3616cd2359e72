"""A fleet's keys as exact filters, at any values of the unknowns that they share."""

import functools
from typing import Literal, Self, TypeAlias

import attrs
import numpy as np

from seqbayes.arrays import Array, quiet
from seqbayes.dist import Distribution
from seqbayes.dist.base import Observed
from seqbayes.errors import ModelError
from seqbayes.expr import Constant, Scope, Value, pick
from seqbayes.filters.exact.conjugate.filter import ConjugateBatch
from seqbayes.filters.exact.distinct import distinct_rows
from seqbayes.filters.nested.inner import Inner, Points
from seqbayes.filters.nested.past import Past
from seqbayes.filters.nested.smoothing import smooth_each, with_given
from seqbayes.filters.nested.split import Exact, Split
from seqbayes.filters.steps import Steps
from seqbayes.marginals.mixtures import take
from seqbayes.transitions import Transition

View: TypeAlias = Literal["latest", "filtered", "smoothed"]
"""The filter after each key's last row; or on every row, given those up to it or given all."""

_TILE = 2**19  # rows times points that are worked on at once


@attrs.frozen(eq=False, slots=False)
class Paths:
    """The rows of some keys. Key `k` has those from `starts[k]` up to `starts[k + 1]`."""

    steps: Steps
    starts: Array

    def __len__(self) -> int:
        return len(self.starts) - 1

    def take(self, keys: Array) -> "Paths":
        lengths = np.diff(self.starts)[keys]
        starts = np.r_[0, np.cumsum(lengths)]
        return Paths(
            self.steps.take(np.arange(starts[-1]) + np.repeat(self.starts[keys] - starts[:-1], lengths)), starts
        )

    def of_key(self, key: int) -> Steps:
        return self.steps.take(slice(*self.starts[key : key + 2].tolist()))

    def key_of(self, rows: Array) -> Array:
        return np.searchsorted(self.starts, rows, "right") - 1

    def tiles(self, points: Points) -> list[Points]:
        """The points, in parts that are small enough to take through all the rows at once."""
        size = max(8, _TILE // len(self.steps) // 8 * 8)
        return [points.take(slice(first, first + size)) for first in range(0, len(points), size)]

    @quiet
    def follow(self, batch: Exact, points: Points, view: View) -> Exact:
        """From the first key's filter at each point, then the second's, and so on: those of the view, in like order."""
        steps, count = self.steps, len(points)
        own = Steps(
            len(steps), tuple(steps.acting_moves), tuple(s for s in steps.likelihoods if s.among(batch.unknowns))
        )
        if view != "smoothed":
            return batch.scan_each(own, points.scope, self.starts, latest=view == "latest")
        if not own.moves:
            return self.follow(batch, points, "latest").take(entries_at(self.key_of(np.arange(len(steps))), count))
        if isinstance(batch, ConjugateBatch):
            raise ModelError(
                "Forget does not say where each value goes, so it cannot be smoothed. Leave out smoothing."
            )
        smoothed = smooth_each(batch.take(transposed(len(self), count)), own, self.starts, points)
        return smoothed.take(transposed(count, len(steps)))


def entries_at(entries: Array, points: int) -> Array:
    """Where the filters of some keys or rows are, in a batch that has each at so many points."""
    return np.ravel(entries[:, None] * points + np.arange(points))


def transposed(rows: int, columns: int) -> Array:
    return np.arange(rows * columns).reshape(rows, columns).T.ravel()


def crossed(covariates: Scope, count: int, points: Points) -> dict[str, Value]:
    """The covariates of so many keys or rows, and the points: an entry for each pair."""
    own = take(covariates, np.repeat(np.arange(count), len(points)))
    return own | take(points.scope, np.tile(np.arange(len(points)), count))


@attrs.frozen(eq=False, slots=False)
class Fleet:
    split: Split
    """The outer unknowns are the shared ones."""
    paths: Paths
    covariates: dict[str, Value]
    """What the priors use, with an entry for each key."""

    def __len__(self) -> int:
        return len(self.paths)

    @property
    def parts(self) -> list[Distribution | Transition]:
        """Those of the model that bear on a key's own unknowns."""
        steps, priors = self.paths.steps, self.split.priors_of(self.split.inner).values()
        seen = (each for each in steps.likelihoods if isinstance(each, Observed) and each.among(self.split.inner))
        moves = (step for move in steps.moves for step in move.transitions.values())
        return [*priors, *(each.distribution for each in seen), *moves]

    def take(self, keys: Array) -> Self:
        return attrs.evolve(self, paths=self.paths.take(keys), covariates=take(self.covariates, keys))

    def chunks(self) -> list[Array]:
        """The keys, in runs whose rows are few enough to take at once."""
        return np.split(np.arange(len(self)), np.flatnonzero(np.diff(self.paths.starts[1:] // _TILE)) + 1)

    def start(self, keys: Array, points: Points) -> Exact:
        """The first key's prior at each point, then the second's, and so on."""
        if self.covariates:
            return self.split.start(crossed(take(self.covariates, keys), len(keys), points), len(keys) * len(points))
        return self.split.start(points.scope, len(points)).take(np.tile(np.arange(len(points)), len(keys)))

    def log_likelihoods(self, points: Points) -> Array:
        """A row for each key and a column for each point. Only the observations of a key's own unknowns count."""
        keys, paths = np.arange(len(self)), self.paths
        batches = (paths.follow(self.start(keys, some), some, "latest") for some in paths.tiles(points))
        return np.hstack([batch.log_likelihoods.reshape(len(self), -1) for batch in batches])

    def given(self, point: Points) -> tuple[Exact, Steps]:
        """Each key's prior and all the steps, at one point. An observation of the shared unknowns alone is blank."""
        steps = with_given(self.paths.steps, take(point.scope, np.zeros(len(self.paths.steps), int)))
        seen = (
            each.counting(np.zeros(len(each)))
            if isinstance(each, Observed) and not each.among(self.split.inner)
            else each
            for each in steps.likelihoods
        )
        return self.start(np.arange(len(self)), point), attrs.evolve(steps, likelihoods=tuple(seen))

    def alone(self, key: int) -> Inner:
        """One key after all its rows, as if there were no others."""
        constants = {name: Constant(pick(values, values.shape, key)) for name, values in self.covariates.items()}
        priors = {
            name: prior.substitute(constants) if constants else prior for name, prior in self.split.priors.items()
        }
        return Inner(attrs.evolve(self.split, priors=priors), Past((self.paths.of_key(key),)))

    @functools.cached_property
    def distinct(self) -> tuple[Array, Array]:
        """One of each set of keys that have the same prior and the same rows, and how many it stands for."""
        steps, starts = self.paths.steps, self.paths.starts
        columns = [values[self.paths.key_of(np.arange(len(steps)))] for values in self.covariates.values()]
        for move in steps.acting_moves:
            columns += [move.dt, *move.covariates.values()]
        for each in steps.likelihoods:
            assert isinstance(each, Observed)
            parts = [*attrs.astuple(each.observations, recurse=False), *each.covariates.values()]
            columns += [part for part in parts if part is not None]
        codes = np.broadcast_to(distinct_rows(columns, np.ones(1, bool))[1], len(steps)).astype(np.int32).tobytes()
        firsts: dict[bytes, int] = {}
        edges = (4 * starts).tolist()
        alike = [firsts.setdefault(codes[edges[key] : edges[key + 1]], key) for key in range(len(self))]
        return np.unique(alike, return_counts=True)
