"""What a fit maximises: the log likelihood, with or without the log prior, over coordinates that have no bounds."""

import functools
import math
from collections.abc import Sequence
from typing import Self

import attrs
import numpy as np

from seqbayes.arrays import Array
from seqbayes.dist import Distribution
from seqbayes.dist.base import Observed
from seqbayes.errors import ModelError
from seqbayes.likelihoods import History, Likelihood
from seqbayes.numerics.lattice import Transform

_DRAWS_PER_UNKNOWN = 128
_DECADES = 13  # starts reach from 1e-13 to 1e13, and Newton's method goes on from there


@attrs.frozen(eq=False)
class Objective:
    priors: dict[str, Distribution]
    axes: tuple[Transform, ...]
    batches: tuple[Likelihood, ...]
    with_priors: bool

    @classmethod
    def of(cls, priors: dict[str, Distribution], likelihoods: Sequence[Likelihood], *, with_priors: bool) -> Self:
        draws, axes = _draws(priors, np.random.default_rng(0), 64), []
        for name, prior in priors.items():
            low, high = prior.bind(draws)[0].support()
            # A bound that moves with another unknown is left to the density, which is zero beyond it.
            low = float(np.min(low)) if np.min(low) == np.max(low) else -math.inf
            high = float(np.max(high)) if np.min(high) == np.max(high) else math.inf
            axes.append(Transform(name, low, high))
        return cls(priors, tuple(axes), functools.reduce(History.add, likelihoods, History()).batches, with_priors)

    def thinned(self, rows: int, rng: np.random.Generator) -> Self:
        """Much the same objective from a sample of the rows, each standing for many; or this one, if it is small."""

        def thin(batch: Likelihood) -> Likelihood:
            if len(batch) <= 2 * rows or not isinstance(batch, Observed):
                return batch
            part = batch.take(np.sort(rng.choice(len(batch), rows, p=batch.weights / batch.weights.sum())))
            return part.counting(np.full(rows, batch.weights.sum() / rows))

        batches = tuple(map(thin, self.batches))
        return self if batches == self.batches else attrs.evolve(self, batches=batches)

    def values(self, points: Array) -> dict[str, Array]:
        return {axis.name: axis.value(points[..., i]) for i, axis in enumerate(self.axes)}

    def allows(self, points: Array) -> Array:
        """Which points are inside the ranges, once rounded."""
        values = self.values(points)
        return np.asarray(np.all([(values[a.name] > a.low) & (values[a.name] < a.high) for a in self.axes], axis=0))

    def is_at_limit(self, index: int, point: Array) -> int:
        """-1 or 1 if an unknown has run as far that way as arithmetic can follow; or else 0."""
        axis, u = self.axes[index], point[index]
        value = axis.value(u)
        for bound, sign in (axis.low, -1), (axis.high, 1):
            if math.isfinite(bound) and abs(value - bound) <= 1e-14 * abs(bound) + 1e-100:
                return sign
        return int(np.sign(value)) if abs(value) > 1e100 else 0

    def log_likelihood(self, points: Array) -> Array:
        at = self.values(points)
        return sum((batch.log_value(at) for batch in self.batches), np.zeros(len(points)))

    def height(self, points: Array) -> Array:
        """A search strays far, where the model's arithmetic may overflow. Such a point is simply no candidate."""
        try:
            return self._height(points)
        except ModelError:
            halves = np.array_split(points, 2)
            return np.concatenate([self.height(half) for half in halves]) if len(points) > 1 else np.array([-np.inf])

    def _height(self, points: Array) -> Array:
        heights, inside = np.full(len(points), -np.inf), np.flatnonzero(self.allows(points))
        at = self.values(points[inside])
        log_prior = np.zeros(len(inside))
        for name, prior in self.priors.items():
            if self.with_priors:
                log_prior += prior.log_density(at[name], at)
            elif prior.names:
                low, high = prior.bind(at)[0].support()
                log_prior += np.where((at[name] >= low) & (at[name] <= high), 0.0, -np.inf)
        if (possible := np.isfinite(log_prior)).any():
            heights[inside[possible]] = log_prior[possible] + self.log_likelihood(points[inside[possible]])
        return heights

    def scattered(self, rng: np.random.Generator) -> Array:
        """Places to start from: draws of the priors, and as many again at every order of magnitude around them."""
        count = _DRAWS_PER_UNKNOWN * len(self.axes)
        draws = _draws(self.priors, rng, count)
        near = np.stack([axis.coordinate(draws[axis.name]) for axis in self.axes], axis=1)
        near = np.where(np.isfinite(near), near, 0.0)
        self._height(near[:8])  # a NaN this near is the model's own fault, and is reported as such
        powers, signs = rng.uniform(-_DECADES, _DECADES, near.shape), rng.choice([-1, 1], near.shape)
        powers[::2] = powers[::2, :1]  # unknowns often share their units
        for i, axis in enumerate(self.axes):
            bounds = math.isfinite(axis.low) + math.isfinite(axis.high)
            powers[:, i] = (signs[:, i] * 10 ** powers[:, i], powers[:, i] * math.log(10), powers[:, i] / 2)[bounds]
        return np.concatenate([near, np.where(rng.random(near.shape) < 0.3, near, powers)])


def _draws(priors: dict[str, Distribution], rng: np.random.Generator, count: int) -> dict[str, Array]:
    """Draws of each prior given the earlier ones. An improper one gives values of about 1."""
    draws: dict[str, Array] = {}
    for name, prior in priors.items():
        law, scores = prior.bind(draws)[0], rng.standard_normal(count)
        low, high = law.support()
        some = np.where(
            np.isfinite(low), low + np.exp(scores), np.where(np.isfinite(high), high - np.exp(scores), scores)
        )
        drawn = law.from_normal(scores) if prior.proper else some
        draws[name] = np.where(np.isfinite(drawn), drawn, some)
    return draws
