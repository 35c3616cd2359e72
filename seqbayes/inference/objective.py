"""What a fit maximises, in coordinates with no bounds; and whether Newton's method ended on a maximum of it."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Self

import attrs
import numpy as np

from seqbayes.arrays import Array
from seqbayes.dist import Distribution
from seqbayes.dist.base import Observed
from seqbayes.errors import AccuracyWarning, ModelError, SeqbayesError
from seqbayes.expr import Scope
from seqbayes.filters.nested.inner import Inner
from seqbayes.filters.nested.likelihoods import Integrated
from seqbayes.filters.nested.past import Past
from seqbayes.filters.pooled.likelihood import Pooled
from seqbayes.filters.protocol import MOST_UNKNOWNS
from seqbayes.likelihoods import History, Likelihood
from seqbayes.numerics.lattice import Transform
from seqbayes.numerics.newton import Quadratic

_DRAWS_PER_UNKNOWN = 128
_DECADES = 13  # starts reach from 1e-13 to 1e13, and Newton's method goes on from there
_THINNEST_RIDGE = 1e-12  # breadth over length: past this, only rounding tells one end from the other
_SHRINKING = 10.0**-_DECADES  # leaves a coefficient too small to overflow with any covariate
_HUGE = 1e140  # its square is still a float, as a variance must be
_LEVEL = 1e-2  # the squared distance, in sds, that is left to climb at a true peak
_OR_MLE = ', try method="mle"'
_HAIR = 1e-3
_REACH = 10.0 ** np.arange(-1, 13)


@attrs.frozen(eq=False)
class Objective:
    priors: dict[str, Distribution]
    axes: tuple[Transform, ...]
    batches: tuple[Likelihood, ...]
    with_priors: bool
    pinned: dict[str, float] = attrs.field(factory=dict)
    """The unknowns that are held at a bound, and so have no axis."""

    @classmethod
    def of(cls, priors: dict[str, Distribution], likelihoods: Sequence[Likelihood], *, with_priors: bool) -> Self:
        draws, axes = draws_of(priors, np.random.default_rng(0), 64), []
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
            if isinstance(batch, Pooled):
                return batch.sample(rows // 4, scaled=True).with_gaps_rounded()
            if len(batch) <= 2 * rows or not isinstance(batch, Observed):
                return batch
            part = batch.take(np.sort(rng.choice(len(batch), rows, p=batch.weights / batch.weights.sum())))
            return part.counting(np.full(rows, batch.weights.sum() / rows))

        batches = tuple(map(thin, self.batches))
        return self if batches == self.batches else attrs.evolve(self, batches=batches)

    def stretches(self, rows: int) -> Iterator[Self]:
        """The objective of ever more of a series' first rows, or of a fleet's keys, while they are a small part."""
        for fleet in (batch for batch in self.batches if isinstance(batch, Pooled)):
            while (some := fleet.sample(rows, scaled=False)) is not fleet:
                yield attrs.evolve(self, batches=(some,))
                rows *= 8
        for series in (batch.inner for batch in self.batches if isinstance(batch, Integrated)):
            while max(map(len, series.past.blocks)) > 4 * rows:
                first = Past(tuple(steps.take(slice(rows)) for steps in series.past.blocks))
                yield attrs.evolve(self, batches=(Integrated(Inner(series.split, first)),))
                rows *= 4

    def values(self, points: Array) -> dict[str, Array]:
        held = {name: np.full(points.shape[:-1], value) for name, value in self.pinned.items()}
        return held | {axis.name: axis.value(points[..., i]) for i, axis in enumerate(self.axes)}

    @property
    def scales(self) -> Array:
        """Which unknowns range over the positive numbers, so that their coordinates are their logs."""
        return np.array([(axis.low, axis.high) == (0, math.inf) for axis in self.axes])

    @property
    def has_regimes(self) -> bool:
        splits = [batch.inner.split for batch in self.batches if isinstance(batch, Integrated)]
        splits += [batch.fleet.split for batch in self.batches if isinstance(batch, Pooled)]
        return any(split.is_chain for split in splits)

    @property
    def what(self) -> str:
        return "the posterior" if self.with_priors else "the likelihood"

    @property
    def belief(self) -> str:
        """One that can hold these unknowns, for a message to advise."""
        kind = "a Grid" if len(self.priors) <= MOST_UNKNOWNS else "a Particle"
        return kind if all(prior.proper for prior in self.priors.values()) else f"{kind} with proper priors"

    def allows(self, points: Array) -> Array:
        """Which points are inside the ranges, once rounded."""
        return self._inside(self.values(points))

    def _inside(self, at: dict[str, Array]) -> Array:
        inside = [(at[a.name] > a.low) & (at[a.name] < a.high) for a in self.axes]
        return np.asarray(np.all(inside or list(map(np.isfinite, at.values())), axis=0))

    def is_at_limit(self, index: int, point: Array) -> int:
        """-1 or 1 if an unknown has run as far that way as arithmetic can follow; or else 0."""
        axis, u = self.axes[index], point[index]
        value = axis.value(u)
        for bound, sign in (axis.low, -1), (axis.high, 1):
            if math.isfinite(bound) and abs(value - bound) <= 1e-14 * abs(bound) + 1 / _HUGE:
                return sign
        return int(np.sign(value)) if abs(value) > _HUGE else 0

    def is_summit(self, top: Quadratic) -> bool:
        """Whether it is a smooth maximum, well inside the ranges."""
        if not self.axes:
            return True
        is_level = top.is_peak and top.slope @ np.linalg.solve(top.curvature, top.slope) < _LEVEL
        return bool(is_level) and not any(self.is_at_limit(index, top.point) for index in range(len(self.axes)))

    def overflows(self, at: dict[str, Array]) -> bool:
        """Whether an observation's density is so high that only the end of arithmetic stops it from rising."""
        observed = (batch for batch in self.batches if isinstance(batch, Observed))
        return any((each.log_rows_or_nan(at) > each.weights * math.log(_HUGE)).any() for each in observed)

    def rounding_warnings(self, at: Scope) -> list[str]:
        return list(filter(None, (batch.rounding_warning(at, np.ones(1)) for batch in self.batches)))

    def log_likelihood(self, at: dict[str, Array], *, or_nan: bool = False) -> Array:
        return np.asarray(sum(batch.log_value(at, or_nan=or_nan) for batch in self.batches))

    def height(self, points: Array) -> Array:
        return self.height_at(self.values(points))

    def height_at(self, at: dict[str, Array]) -> Array:
        """A search strays far, where the model's arithmetic may overflow. Such a point is simply no candidate."""
        try:
            return np.asarray(np.fmax(self._height(at, or_nan=True), -np.inf))
        except ModelError:
            if (count := len(next(iter(at.values())))) == 1:
                return np.array([-np.inf])
            return np.concatenate([self.height_at(_take(at, half)) for half in np.array_split(np.arange(count), 2)])

    def _height(self, at: dict[str, Array], *, or_nan: bool) -> Array:
        allowed = self._inside(at)
        heights, inside, at = np.full(len(allowed), -np.inf), np.flatnonzero(allowed), _take(at, allowed)
        log_prior = np.zeros(len(inside))
        for name, prior in self.priors.items():
            if self.with_priors:
                log_prior += prior.log_density(at[name], at)
            elif prior.names:
                low, high = prior.bind(at)[0].support()
                log_prior += np.where((at[name] >= low) & (at[name] <= high), 0.0, -np.inf)
        if (possible := np.isfinite(log_prior)).any():
            heights[inside[possible]] = log_prior[possible] + self.log_likelihood(_take(at, possible), or_nan=or_nan)
        return heights

    def _refuse_faults(self, points: Array) -> None:
        """A NaN this near is the model's own fault; unless it is overflow, which goes when the coefficients shrink."""
        try:
            self._height(self.values(points), or_nan=False)
        except SeqbayesError as fault:
            try:
                self._height(self.values(points * _SHRINKING), or_nan=False)
            except SeqbayesError:
                raise fault from None

    def typical(self) -> dict[str, Array]:
        return draws_of(self.priors, np.random.default_rng(0), 1)

    def scattered(self, rng: np.random.Generator) -> Array:
        """Places to start from: draws of the priors, and as many again at every order of magnitude around them."""
        count = _DRAWS_PER_UNKNOWN * len(self.axes)
        draws = draws_of(self.priors, rng, count)
        near = np.stack([axis.coordinate(draws[axis.name]) for axis in self.axes], axis=1)
        near = np.where(np.isfinite(near), near, 0.0)
        self._refuse_faults(near[:8])
        powers, signs = rng.uniform(-_DECADES, _DECADES, near.shape), rng.choice([-1, 1], near.shape)
        powers[::2] = powers[::2, :1]  # unknowns often share their units
        for i, axis in enumerate(self.axes):
            bounds = math.isfinite(axis.low) + math.isfinite(axis.high)
            powers[:, i] = (signs[:, i] * 10 ** powers[:, i], powers[:, i] * math.log(10), powers[:, i] / 2)[bounds]
        return np.concatenate([near, np.where(rng.random(near.shape) < 0.3, near, powers)])


def _take(at: dict[str, Array], which: Array) -> dict[str, Array]:
    return {name: values[which] for name, values in at.items()}


def draws_of(priors: dict[str, Distribution], rng: np.random.Generator, count: int) -> dict[str, Array]:
    """Draws of each prior given the earlier ones. An improper one gives values of about 1."""
    draws: dict[str, Any] = {}
    for name, prior in priors.items():
        law, scores = prior.bind(draws)[0], rng.standard_normal(count)
        if prior.labels:
            draws[name] = law.sample(rng, count)
            continue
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
    if objective.is_summit(top) and not is_thin:
        return []
    what = objective.what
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
            f"Use {objective.belief}, which needs none."
        )
    keeps_falling = (np.isfinite(beyond) & (beyond > 2.5 * near) & (near > 0)).all()
    is_corner = (
        keeps_falling and top.misfit < math.inf and np.linalg.eigvalsh(top.sharpening)[0] > -top.curvature.max() / 5
    )
    if not is_corner or is_thin:
        raise ModelError(f"{what} has a flat ridge along {names}, so no one maximum. {remedy} Or fix an unknown.")
    remedy = f"Take the sds from {objective.belief}."
    return [AccuracyWarning(f"{what} has a corner at its maximum, so its curvature means little. {remedy}")]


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
                f'{what} has no maximum: it keeps rising as "{axis.name}" nears its bound, at {bound:g}. '
                f"Add data{_OR_MLE * objective.with_priors}, or use {objective.belief}, which needs no maximum."
            )
