"""Metropolis moves that part the copies which resampling made, and that tune themselves from the cloud.

Two kinds take turns. A fresh draw from a normal fitted to the cloud frees most particles at once when the posterior is
roughly normal, however thin or tilted. A step along the difference of two other particles (differential evolution)
suits any shape: a pair from one mode gives a step of that mode's size, and a pair from two modes a leap between them.
"""

import math

import attrs
import numpy as np
from scipy import special

from seqbayes.arrays import Array, Numbers, dot, quiet
from seqbayes.filters.particle.cloud import Cloud
from seqbayes.filters.particle.still.defensive import Guards
from seqbayes.filters.particle.still.target import Source, Target
from seqbayes.filters.particle.tails import are_long

MIXED = 0.12
"""A correlation with the starting points at which the moves may stop."""

WIDE_SHARE, WIDE_SCALE = 0.1, 2.0  # some fresh draws are wider, so that particles in a heavy tail are not stuck there
PLAIN_DRAWS = 2  # enough to renew nearly every particle of a roughly normal posterior
GOOD_ACCEPTANCE = 0.3  # of fresh draws; above it, no other move does better


@attrs.frozen
class Axis:
    """How one row is laid on a line: stretched away from its finite bounds, or smeared over unit cells."""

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

    def log_stretch(self, row: Array, line: Array) -> Numbers:
        """The log of the row's change for a unit step along the line. Beyond the listed states there is nothing."""
        if self.states:
            return np.where((line >= 0) & (line < self.states), 0.0, -np.inf)
        width = math.log(self.high - self.low) if self.high - self.low < math.inf else 0.0
        return _log_gap(row - self.low, self.low) + _log_gap(self.high - row, self.high) - width


def _log_gap(gap: Array, bound: float) -> Numbers:
    return np.log(gap) if math.isfinite(bound) else 0.0


@attrs.frozen(eq=False)
class Frame:
    """Coordinates in which the cloud has mean 0 and the identity as its covariance."""

    axes: list[Axis]
    centre: Array
    root: Array
    start: Array
    """The cloud in these coordinates."""
    misfit: float
    """How badly a standard normal here fits the cloud, in nats for each particle, but for a constant."""

    @classmethod
    def fit(cls, axes: list[Axis], rows: Array, weights: Array, rng: np.random.Generator) -> "Frame":
        lines = np.array([axis.to_line(row, rng) for axis, row in zip(axes, rows, strict=True)])
        centre = dot(lines, weights)[:, None]
        residuals = lines - centre
        sds = np.sqrt(dot(np.square(residuals), weights))[:, None] + np.spacing(np.abs(centre))
        scores = np.nan_to_num(residuals / sds)
        variances, directions = np.linalg.eigh((scores * weights) @ scores.T)
        widths = np.sqrt(np.maximum(variances, 1e-15))  # a thinner ridge is lost in rounding
        stretch = sum(np.sum(weights * axis.log_stretch(*pair)) for axis, *pair in zip(axes, rows, lines, strict=True))
        misfit = float(np.log(sds).sum() + np.log(widths).sum() + stretch)
        return cls(axes, centre, sds * directions * widths, (directions / widths).T @ scores, misfit)

    def lines(self, points: Array) -> Array:
        return np.asarray(self.centre + self.root @ points)

    def log_stretch(self, rows: Array, lines: Array) -> Numbers:
        return sum(axis.log_stretch(row, line) for axis, row, line in zip(self.axes, rows, lines, strict=True))


def _best_frame(source: Source, rows: Array, weights: Array, rng: np.random.Generator) -> Frame:
    """A skewed unknown is more normal on a log scale, but a straight ridge would be bent there. Try both."""
    layout = source.layout
    natural = [Axis(whole=layout.is_discrete(name), states=len(layout.states.get(name, ()))) for name in layout.names]
    natural += [Axis()] * (len(rows) - len(natural))
    stretched = [
        axis if axis.whole else Axis(*ends) for axis, ends in zip(natural, source.bounds(len(rows)), strict=True)
    ]
    choices = [natural] if stretched == natural else [natural, stretched]
    return min((Frame.fit(axes, rows, weights, rng) for axes in choices), key=lambda frame: frame.misfit)


def _log_fresh(points: Array) -> Array:
    """The density of fresh draws, but for a constant."""
    half_square = np.square(points).sum(axis=0) / 2
    log_odds = math.log((1 - WIDE_SHARE) / WIDE_SHARE) + len(points) * math.log(WIDE_SCALE)
    wide = half_square / WIDE_SCALE**2
    return np.asarray(np.log1p(np.exp(np.minimum(log_odds + wide - half_square, 700))) - wide)


class Chains:
    """One Markov chain for each particle."""

    def __init__(self, source: Source, target: Target, rows: Array, weights: Array, rng: np.random.Generator) -> None:
        self.target, self.rng, self.rows = target, rng, rows
        self.frame = _best_frame(source, rows, weights, rng)
        self.points = self.frame.start
        self.logs = target(rows, rows)[0] + self.frame.log_stretch(rows, self.frame.lines(self.points))

    def evaluate(self, points: Array) -> tuple[Array, Array]:
        """The log density in the frame's coordinates, and the points as rows."""
        lines = self.frame.lines(points)
        rows = np.array([axis.from_line(line) for axis, line in zip(self.frame.axes, lines, strict=True)])
        logs, rows = self.target(rows, self.rows)
        return logs + self.frame.log_stretch(rows, lines), rows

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

    def step_by_differences(self, reach: float) -> float:
        """A fifth of the steps are whole differences, to leap between modes. The rest are spread around the reach."""
        count, size = self.points.shape
        first, second = self.rng.integers(size, size=(2, size))
        leaps = np.less(self.rng.random(size), 0.2)
        scales = np.where(leaps, 1.0, reach * np.exp(self.rng.standard_normal(size)))
        jitter = self.rng.standard_normal((count, size)) * (0.01 * reach)  # lest copies have no difference to go by
        accepted = self._offer(self.points + scales * (self.points[:, first] - self.points[:, second]) + jitter)
        return float(accepted[~leaps].sum() / max(1, size - leaps.sum()))

    def switch_states(self) -> None:
        """Offer each particle any state of one listed unknown, so that a state which all have left can come back."""
        if listed := [index for index, axis in enumerate(self.frame.axes) if axis.states]:
            index, lines = self.rng.choice(listed), self.frame.lines(self.points)
            lines[index] = self.rng.random(len(self.logs)) * self.frame.axes[index].states
            self._offer(np.linalg.solve(self.frame.root, lines - self.frame.centre))


def _correlation(before: Array, after: Array, weights: Array) -> float:
    """The greatest correlation of a row with what it was. A constant row has none."""
    before, after = ((rows - dot(rows, weights)[:, None]) * np.sqrt(weights) for rows in (before, after))
    scale = np.sqrt(np.vecdot(before, before) * np.vecdot(after, after))
    return float(np.nan_to_num(np.vecdot(before, after) / scale).max())


@quiet
def mixed(source: Source, target: Target, guards: Guards, copies: Cloud, rng: np.random.Generator) -> Cloud:
    """From equally weighted draws of the boosted target, weighted draws of the target that have forgotten their past.

    Boosted moves cannot bring a lagging cloud up to a moving posterior, since whatever reaches the tail turns light. So
    the last moves are against the target itself, and leave the weights alone; unless an sd needs the guards to stay.
    """

    def boosted(rows: Array, spare: Array) -> tuple[Array, Array]:
        logs, rows = target(rows, spare)
        return logs + guards.log_boost(rows), rows

    weights = copies.tilted(-guards.log_boost(copies.rows)).weights
    chains = Chains(source, boosted, copies.rows, weights, rng)
    _wander(chains, weights)
    log_boosts = guards.log_boost(chains.rows)
    moved = attrs.evolve(copies, rows=chains.rows).tilted(-log_boosts)
    if are_long(moved, source.layout):
        return moved
    chains.target, chains.logs = target, chains.logs - log_boosts
    for _ in range(PLAIN_DRAWS):
        chains.draw_afresh()
    return attrs.evolve(moved, rows=chains.rows)


def _wander(chains: Chains, weights: Array) -> None:
    """Move until the particles that have weight have forgotten where they were, or for long enough."""
    rows = chains.rows
    start = np.vstack([chains.points, chains.logs])
    enough = MIXED + 1 / math.sqrt(rows.shape[1])  # a correlation is itself measured with noise
    acceptance, reach = 1.0, 1.2 / math.sqrt(len(rows))
    for turn in range(30 + 10 * len(rows)):
        if turn % 4 == 0:
            chains.switch_states()
        if (acceptance > GOOD_ACCEPTANCE and turn < 4) or turn % (2 if acceptance > 0.05 else 8) == 0:
            acceptance = chains.draw_afresh()
        else:  # aim to accept a good quarter of the steps
            reach = min(1.0, reach * math.exp(3 * (chains.step_by_differences(reach) - 0.3)))
        if turn and _correlation(start, np.vstack([chains.points, chains.logs]), weights) < enough:
            break
