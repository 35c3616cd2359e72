"""Metropolis moves that part the copies which resampling made, and that tune themselves from the cloud.

Two kinds take turns. A fresh draw from a normal fitted to the cloud (an independence proposal) frees most particles at
once when the posterior is roughly normal, however thin or tilted. A step along the difference of two other particles
(differential evolution) suits any shape: a pair from one mode gives a step of that mode's size, and a pair from two
modes a leap between them.
"""

import math
from collections.abc import Callable

import attrs
import numpy as np
from scipy import special

from seqbayes.arrays import Array, Numbers, dot, quiet
from seqbayes.filters.particle import thresholds
from seqbayes.filters.particle.cloud import Cloud
from seqbayes.filters.particle.still.defensive import DefensiveSamples
from seqbayes.filters.particle.still.patches import Patches
from seqbayes.filters.particle.still.target import LogDensity, Target
from seqbayes.filters.particle.tails import are_long
from seqbayes.filters.particle.thresholds import GOOD_ACCEPTANCE, MIXED, POOR_ACCEPTANCE, WIDE_SCALE, WIDE_SHARE


@attrs.frozen
class RowTransform:
    """How one row is mapped to the whole line: stretched away from its finite bounds, or smeared over unit cells."""

    low: float = -math.inf
    high: float = math.inf
    whole: bool = False
    states: int = 0

    def to_line(self, row: Array, rng: np.random.Generator) -> Array:
        if self.whole:
            return row + rng.random(len(row))
        if self.low == -math.inf and self.high == math.inf:
            return row
        return np.asarray(_log_gap(row - self.low, self.low) - _log_gap(self.high - row, self.high))

    def from_line(self, line: Array) -> Array:
        if self.whole:
            return np.floor(line) % self.states if self.states else np.floor(line)
        if self.high == math.inf:
            return line if self.low == -math.inf else self.low + np.exp(line)
        if self.low == -math.inf:
            return self.high - np.exp(-line)
        return np.asarray(self.low + (self.high - self.low) * special.expit(line))

    def log_jacobian(self, row: Array, line: Array) -> Numbers:
        """The log of the row's change for a unit step along the line. Beyond the listed states there is nothing."""
        if self.states:
            return np.where((line >= 0) & (line < self.states), 0.0, -np.inf)
        width = math.log(self.high - self.low) if self.high - self.low < math.inf else 0.0
        return _log_gap(row - self.low, self.low) + _log_gap(self.high - row, self.high) - width


def _log_gap(gap: Array, bound: float) -> Numbers:
    return np.log(gap) if math.isfinite(bound) else 0.0


@attrs.frozen(eq=False)
class Whitening:
    """Coordinates in which the cloud has mean 0 and the identity as its covariance."""

    transforms: list[RowTransform]
    centre: Array
    root: Array
    start: Array
    """The cloud in these coordinates."""
    misfit: float
    """How badly a standard normal here fits the cloud, in nats for each particle, but for a constant."""

    @classmethod
    def fit(cls, transforms: list[RowTransform], rows: Array, weights: Array, rng: np.random.Generator) -> "Whitening":
        lines = np.array([each.to_line(row, rng) for each, row in zip(transforms, rows, strict=True)])
        centre = dot(lines, weights)[:, None]
        residuals = lines - centre
        sds = np.sqrt(dot(np.square(residuals), weights))[:, None] + np.spacing(np.abs(centre))
        scores = np.nan_to_num(residuals / sds)
        variances, directions = np.linalg.eigh((scores * weights) @ scores.T)
        widths = np.sqrt(np.maximum(variances, 1e-15))  # a thinner ridge is lost in rounding
        log_jacobian = sum(np.sum(weights * logs) for logs in map(RowTransform.log_jacobian, transforms, rows, lines))
        misfit = float(np.log(sds).sum() + np.log(widths).sum() + log_jacobian)
        return cls(transforms, centre, sds * directions * widths, (directions / widths).T @ scores, misfit)

    def lines(self, points: Array) -> Array:
        return np.asarray(self.centre + self.root @ points)

    def points(self, rows: Array, rng: np.random.Generator) -> Array:
        lines = np.array([each.to_line(row, rng) for each, row in zip(self.transforms, rows, strict=True)])
        return np.asarray(np.linalg.solve(self.root, lines - self.centre))

    def log_jacobian(self, rows: Array, lines: Array) -> Numbers:
        return sum(map(RowTransform.log_jacobian, self.transforms, rows, lines))


def row_transforms(target: Target, count: int) -> tuple[list[RowTransform], list[RowTransform]]:
    """Those that leave each row as it is, and those that stretch it away from its bounds."""
    layout = target.layout
    natural = [
        RowTransform(whole=layout.is_discrete(name), states=len(layout.states.get(name, ()))) for name in layout.names
    ]
    natural += [RowTransform()] * (count - len(natural))
    bounds = target.bounds(count)
    return natural, [each if each.whole else RowTransform(*ends) for each, ends in zip(natural, bounds, strict=True)]


def _best_whitening(target: Target, rows: Array, weights: Array, rng: np.random.Generator, bias: float) -> Whitening:
    """A skewed unknown is more normal on a log scale, but a straight ridge would be bent there. Try both."""
    natural, stretched = row_transforms(target, len(rows))
    choices = [natural] if stretched == natural else [natural, stretched]
    fits = [Whitening.fit(each, rows, weights, rng) for each in choices]
    return fits[-1] if fits[-1].misfit - bias < fits[0].misfit else fits[0]


def _log_fresh(points: Array) -> Array:
    """The density of fresh draws, but for a constant."""
    half_square = np.square(points).sum(axis=0) / 2
    log_odds = math.log((1 - WIDE_SHARE) / WIDE_SHARE) + len(points) * math.log(WIDE_SCALE)
    wide = half_square / WIDE_SCALE**2
    return np.asarray(np.log1p(np.exp(np.minimum(log_odds + wide - half_square, 700))) - wide)


class Chains:
    """One Markov chain for each particle."""

    def __init__(
        self,
        target: Target,
        density: LogDensity,
        rows: Array,
        weights: Array,
        rng: np.random.Generator,
        bias: float = 0.0,
    ) -> None:
        """The bias is toward coordinates that are stretched away from bounds, in nats of misfit."""
        self.density, self.rng, self.rows = density, rng, rows
        self.whitening = _best_whitening(target, rows, weights, rng, bias)
        self.points = self.whitening.start
        self.logs = density(rows, rows)[0] + self.whitening.log_jacobian(rows, self.whitening.lines(self.points))

    def evaluate(self, points: Array) -> tuple[Array, Array]:
        """The log density in the whitened coordinates, and the points as rows."""
        lines = self.whitening.lines(points)
        rows = np.array([each.from_line(line) for each, line in zip(self.whitening.transforms, lines, strict=True)])
        logs, rows = self.density(rows, self.rows if rows.shape == self.rows.shape else self.rows[:, :1])
        return logs + self.whitening.log_jacobian(rows, lines), rows

    def _offer(self, points: Array, log_odds: Numbers = 0.0) -> Array:
        """Accept or refuse each proposed point, and say which were accepted."""
        logs, rows = self.evaluate(points)
        accepted: Array = logs - self.logs + log_odds > -self.rng.standard_exponential(len(logs))
        self.rows, self.points = np.where(accepted, rows, self.rows), np.where(accepted, points, self.points)
        self.logs = np.where(accepted, logs, self.logs)
        return accepted

    def draw_afresh(self) -> float:
        scales = np.where(self.rng.random(len(self.logs)) < WIDE_SHARE, WIDE_SCALE, 1.0)
        points = self.rng.standard_normal(self.points.shape) * scales
        return float(self._offer(points, _log_fresh(self.points) - _log_fresh(points)).mean())

    def patches(self, weights: Array) -> Patches:
        return Patches.fit(self.points, weights, np.vstack([self.whitening.root, np.eye(len(self.points))]))

    def draw_from(self, patches: Patches) -> None:
        points = patches.draws(self.rng, len(self.logs))
        self._offer(points, patches.log_density(self.points) - patches.log_density(points))

    def step_by_differences(self, reach: float) -> float:
        """Some steps are whole differences, to leap between modes. The rest are spread around the reach."""
        count, size = self.points.shape
        first, second = self.rng.integers(size, size=(2, size))
        leaps = np.less(self.rng.random(size), thresholds.LEAP_SHARE)
        scales = np.where(leaps, 1.0, reach * np.exp(self.rng.standard_normal(size)))
        jitter = self.rng.standard_normal((count, size)) * (0.01 * reach)  # lest copies have no difference to go by
        accepted = self._offer(self.points + scales * (self.points[:, first] - self.points[:, second]) + jitter)
        return float(accepted[~leaps].sum() / max(1, size - leaps.sum()))

    def step_along(self, direction: Array) -> None:
        """Steps of many sizes along one line, which fill a tail that is longer than a normal's."""
        if not direction.any():  # all the heights tie, as when every unknown is discrete
            return
        steps = self.rng.standard_normal(len(self.logs)) * np.exp(self.rng.normal(0.7, 0.8, len(self.logs)))
        self._offer(self.points + (direction / np.linalg.norm(direction))[:, None] * steps)

    def stretch(self) -> None:
        """Steps toward or away from another particle, which grow with the distance, as a power law needs."""
        count, size = self.points.shape
        pivots, logs = self.points[:, self.rng.integers(size, size=size)], self.rng.normal(0, 1.5 / count**0.5, size)
        self._offer(pivots + np.exp(logs) * (self.points - pivots), count * logs)

    def switch_states(self) -> None:
        """Offer each particle any state of one listed unknown, so that a state which all have left can come back."""
        if listed := [index for index, each in enumerate(self.whitening.transforms) if each.states]:
            index, lines = self.rng.choice(listed), self.whitening.lines(self.points)
            lines[index] = self.rng.random(len(self.logs)) * self.whitening.transforms[index].states
            self._offer(np.linalg.solve(self.whitening.root, lines - self.whitening.centre))


def _correlation(before: Array, after: Array, weights: Array) -> float:
    """The greatest correlation of a row with what it was. A constant row has none."""
    before, after = ((rows - dot(rows, weights)[:, None]) * np.sqrt(weights) for rows in (before, after))
    scale = np.sqrt(np.vecdot(before, before) * np.vecdot(after, after))
    return float(np.nan_to_num(np.vecdot(before, after) / scale).max())


@quiet
def mixed(
    target: Target, density: LogDensity, defensive: DefensiveSamples, copies: Cloud, rng: np.random.Generator
) -> Cloud:
    """From equally weighted draws of the boosted density, weighted draws of the density that have forgotten their past.

    Boosted moves cannot bring a lagging cloud up to a moving posterior, since whatever reaches the tail turns light. So
    the last moves are against the density itself, and leave the weights alone; unless an sd rests on the tails.
    """

    def boosted(rows: Array, spare: Array) -> tuple[Array, Array]:
        logs, rows = density(rows, spare)
        return logs + defensive.log_boost(rows), rows

    weights = copies.tilted(-defensive.log_boost(copies.rows)).weights
    chains = Chains(target, boosted, copies.rows, weights, rng)
    _run_until_mixed(chains, weights)
    log_boosts = defensive.log_boost(chains.rows)
    moved = attrs.evolve(copies, rows=chains.rows).tilted(-log_boosts)
    if are_long(moved, target.layout):
        return moved
    chains.density, chains.logs = density, chains.logs - log_boosts
    for _ in range(thresholds.PLAIN_DRAWS):
        chains.draw_afresh()
    return attrs.evolve(moved, rows=chains.rows)


@quiet
def run_until_levelled(chains: Chains, height: Callable[[], Array]) -> None:
    """Move until the particles have forgotten their order of height, since the highest will be the next to be kept."""

    def ranks() -> Array:
        heights = height()
        return np.searchsorted(np.sort(heights), heights) / len(heights)

    (count, size), first = chains.points.shape, ranks()
    start, weights, reach = chains.points, np.full(size, 1 / size), 1.2 / math.sqrt(count)
    uphill = start @ (first - first.mean())
    for turn in range(1, 8 + 2 * count):
        chains.switch_states()
        if chains.draw_afresh() < GOOD_ACCEPTANCE:
            patches = chains.patches(weights)
            for _ in range(thresholds.PATCH_DRAWS):
                chains.draw_from(patches)
        chains.step_along(uphill)
        chains.stretch()
        reach = min(1.0, reach * math.exp(3 * (chains.step_by_differences(reach) - 0.3)))
        chains.step_along(uphill)
        forgotten = _correlation(start, chains.points, weights) < thresholds.LOOSELY_MIXED
        if turn >= thresholds.LEAST_ROUNDS and forgotten and _correlation(first[None], ranks()[None], weights) < MIXED:
            break


def _run_until_mixed(chains: Chains, weights: Array) -> None:
    """Move until the particles that have weight have forgotten where they were, or for long enough."""
    rows = chains.rows
    start = np.vstack([chains.points, chains.logs])
    enough = MIXED + 1 / math.sqrt(rows.shape[1])  # a correlation is itself measured with noise
    acceptance, reach = 1.0, 1.2 / math.sqrt(len(rows))
    for turn in range(30 + 10 * len(rows)):
        if turn % 4 == 0:
            chains.switch_states()
        if (acceptance > GOOD_ACCEPTANCE and turn < 4) or turn % (2 if acceptance > POOR_ACCEPTANCE else 8) == 0:
            acceptance = chains.draw_afresh()
        else:  # aim to accept a good quarter of the steps
            reach = min(1.0, reach * math.exp(3 * (chains.step_by_differences(reach) - 0.3)))
        if turn and _correlation(start, np.vstack([chains.points, chains.logs]), weights) < enough:
            break
