"""What a fit maximises, in coordinates with no bounds; and whether Newton's method ended on a maximum of it."""

import functools
import math
from collections.abc import Sequence
from typing import Self

import attrs
import numpy as np

from seqbayes.arrays import Array
from seqbayes.dist import Distribution
from seqbayes.dist.base import Observed
from seqbayes.errors import AccuracyWarning, ModelError
from seqbayes.likelihoods import History, Likelihood
from seqbayes.numerics.lattice import Transform
from seqbayes.numerics.newton import Quadratic

_DRAWS_PER_UNKNOWN = 128
_DECADES = 13  # starts reach from 1e-13 to 1e13, and Newton's method goes on from there
_THINNEST_RIDGE = 1e-12  # breadth over length: past this, only rounding tells one end from the other
_HAIR = 1e-3
_REACH = 10.0 ** np.arange(-1, 13)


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


def check_maximum(objective: Objective, top: Quadratic) -> list[AccuracyWarning]:
    """Raise, with the reason, unless the density falls away on every side. A corner is only worth a warning."""
    _, breadths, directions = np.linalg.svd(np.nan_to_num(top.root / np.linalg.norm(top.root, axis=0)))
    is_thin = breadths[-1] < _THINNEST_RIDGE
    limits = [objective.is_at_limit(index, top.point) for index in range(len(objective.axes))]
    if top.is_peak and not is_thin and not any(limits):
        return []
    what = "the posterior" if objective.with_priors else "the likelihood"
    remedy = "Add data, or give proper priors" + ("." if objective.with_priors else ' and use method="map".')
    _refuse_one_unknown(objective, top, limits, what, remedy)
    loadings = np.abs(directions[0])
    names = " and ".join(f'"{a.name}"' for a, w in zip(objective.axes, loadings, strict=True) if w > loadings.max() / 5)
    near, beyond = (top.height - objective.height(top.point + k * np.r_[top.frame, -top.frame]) for k in (1, 4))
    # Far enough along any ridge the arithmetic overflows too. A real support edge is within a hair of the top.
    units = np.where(
        [math.isinf(axis.low) and math.isinf(axis.high) for axis in objective.axes], np.abs(top.point), 1.0
    )
    is_short = (np.abs(top.frame) <= _HAIR * units).all(axis=1)
    drops, has_edge = near.reshape(2, -1), (np.isinf(beyond).reshape(2, -1) & is_short).any()
    is_lopsided = (drops.min(axis=0) < drops.max(axis=0) / 100).any() and not has_edge
    is_endless = top.point.any() and _holds_up(objective, top, np.outer([1, 10], top.point))
    if any(limits) or (not is_thin and (is_lopsided or is_endless)):
        raise ModelError(f"{what} has no maximum: it never falls, however far {names} may go. {remedy}")
    if has_edge and not is_thin:
        raise ModelError(
            f"{what} is highest on a bound of {names}, past which it is zero, so it has no smooth maximum. "
            "Use a belief such as Grid, which needs none."
        )
    keeps_falling = (np.isfinite(beyond) & (beyond > 2.5 * near) & (near > 0)).all()
    is_corner = (
        keeps_falling and top.misfit < math.inf and np.linalg.eigvalsh(top.sharpening)[0] > -top.curvature.max() / 5
    )
    if not is_corner or is_thin:
        raise ModelError(f"{what} has a flat ridge along {names}, so no one maximum. {remedy} Or fix an unknown.")
    return [
        AccuracyWarning(f"{what} has a corner at its maximum, so its curvature means little. Take the sds from a Grid.")
    ]


def _holds_up(objective: Objective, top: Quadratic, steps: Array) -> bool:
    """Whether the density is as high after each of the steps that stays in range."""
    points = top.point + steps
    return bool(
        (objective.height(points[objective.allows(points)]) > top.height - 1e-7 - 1e-11 * abs(top.height)).all()
    )


def _refuse_one_unknown(objective: Objective, top: Quadratic, limits: list[int], what: str, remedy: str) -> None:
    """Raise if a single unknown can go all the way to one end of its range, or to both, at no cost."""
    lines = np.eye(len(objective.axes))
    ends = [[_holds_up(objective, top, np.outer(sign * _REACH, line)) for sign in (-1, 1)] for line in lines]
    for axis, (down, up), limit in zip(objective.axes, ends, limits, strict=True):
        if down and up and not any(limits):
            raise ModelError(f'{what} is flat in "{axis.name}", so it has no maximum: nothing settles it. {remedy}')
        bound = axis.low if limit < 0 or (down and not limit) else axis.high if limit or up else math.inf
        if math.isfinite(bound):
            raise ModelError(
                f'{what} has no maximum inside the range of "{axis.name}": it is highest on the bound, at {bound:g}. '
                "Add data, or use a belief such as Grid, which needs no maximum."
            )
