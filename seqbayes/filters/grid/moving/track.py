"""One filter, at one quality, on cells that follow the mass."""

import math

import attrs
import numpy as np

from seqbayes.arrays import Array, Numbers, log_sum_exp
from seqbayes.errors import ImpossibleObservationError, ModelError
from seqbayes.expr import Scope
from seqbayes.filters.grid.moving.draws import Stage
from seqbayes.filters.grid.moving.placing import Placed, Quality, place, thinned
from seqbayes.filters.grid.moving.sheet import (
    Box,
    Ruler,
    Sheet,
    box_around,
    log_volumes,
    points_of,
    with_ruler,
)
from seqbayes.filters.grid.still.filter import StillGrid
from seqbayes.likelihoods import Likelihood
from seqbayes.numerics.lattice import Axis

MOST_LEAK = 1e-6
"""The share of the mass that a move may lose or gain before its cells are in doubt."""

MOST_PENDING = 16
"""How many likelihoods since the last move are kept to be evaluated again, in place of being interpolated."""

NEGLIGIBLE = 1e-9
"""A cell with less mass may lie at a cliff, or where a likelihood is undefined."""

_DENSE = (64, 6, 2)  # how much lower the cap is for a step in which every cell reaches every other


@attrs.frozen(eq=False)
class Moved:
    """A move that can be taken again onto any cells, since bent ones are too coarse for a reading far out."""

    sheet: Sheet
    stage: Stage
    quality: Quality

    def log_mass_on(self, box: Box) -> Array:
        return self.stage.forward(self.sheet, box, self.quality)


@attrs.frozen(eq=False)
class Track:
    sheet: Sheet
    base: Sheet | Moved | StillGrid
    """The sheet is this times the likelihoods, divided by `exp(log_scale)`."""
    likelihoods: tuple[Likelihood, ...] = ()
    log_scale: float = 0.0
    flaw: float = 0.0
    """The worst sign of trouble that it has seen by itself, as a share of the mass."""

    @classmethod
    def start(cls, still: StillGrid, quality: Quality) -> "Track":
        box = thinned(box_around(still.masses), quality.ample_cells * 4)
        return cls(Sheet(box, np.zeros(0), 0.0), still).at(quality)

    def at(self, quality: Quality) -> "Track":
        """The same density, on cells of another quality."""
        placed = _found(place(self.log_mass_on, self.sheet.box, quality.depth, quality))
        return attrs.evolve(self, sheet=placed.sheet, flaw=self._flaw_after(placed))

    def coarsened(self, quality: Quality) -> "Track":
        """The same density at a lower quality, with nothing kept of it beyond that depth or between those cells."""
        kept = self.sheet.within(self.sheet.depth * quality.deeper, roomy=False)
        box = tuple(Ruler.spanning(r.axis, r.start, r.end, r.step / quality.finer) for r in kept.box)
        logs = kept.log_mass_on(box)
        sheet = Sheet(box, logs - log_sum_exp(logs), kept.depth)
        return Track(sheet, sheet)

    @property
    def lift(self) -> float:
        """How many nats the readings since the last move have lifted what is now the peak."""
        cell = np.unravel_index(np.argmax(self.sheet.log_mass), self.sheet.log_mass.shape)
        peak = {ruler.axis.name: ruler.values[[at]] for ruler, at in zip(self.sheet.box, cell, strict=True)}
        return float(sum(log_likelihood(likelihood, peak)[0] for likelihood in self.likelihoods) - self.log_scale)

    def _flaw_after(self, placed: Placed, leak: float = 0.0) -> float:
        return max(self.flaw, leak if leak > MOST_LEAK else 0.0, 0.0 if placed.resolved else 1.0)

    def log_mass_on(self, box: Box) -> Array:
        if box == self.sheet.box and self.sheet.log_mass.size:
            return self.sheet.log_mass
        points = points_of(box)
        if isinstance(self.base, Sheet | Moved):
            logs = self.base.log_mass_on(box)
        else:
            logs = np.fmax(self.base.log_density(points) + log_volumes(box), -np.inf)
        return sum((log_likelihood(likelihood, points) for likelihood in self.likelihoods), logs - self.log_scale)

    def moved(self, stage: Stage, quality: Quality) -> "Track":
        sheet = self.sheet
        most = quality.most_cells / (_DENSE[len(sheet.box) - 1] if stage.is_dense(sheet.box) else 1)
        if (box := stage.prepared(sheet.box)) != sheet.box:
            sheet = Sheet(box, self.log_mass_on(box), sheet.depth)
        if len(box) == 1 and quality.is_shallow and (operator := stage.operator(box, quality)):
            logs = np.log(operator(sheet.mass))
        else:
            box = thinned(stage.start(sheet, quality), most)
            logs = stage.forward(sheet, box, quality)

        def log_mass_on(box: Box) -> Array:
            return stage.forward(sheet, box, quality)

        placed = None
        if not stage.conserves_mass or abs(np.exp(logs).sum() - 1) < 0.1:
            placed = place(log_mass_on, box, stage.depth_after(sheet, quality), quality, logs, most, straighten=False)
        if placed is None or (stage.conserves_mass and abs(placed.log_total) > MOST_LEAK):
            placed = place(log_mass_on, thinned(stage.guess(sheet, quality), most), quality.depth, quality, None, most)
        placed = _found(placed)
        leak = abs(placed.log_total) if stage.conserves_mass else 0.0
        flaw = self._flaw_after(placed, leak)
        if len(box) == 1 and placed.sheet.box[0].is_bent:
            return Track(placed.sheet, Moved(sheet, stage, quality), (), placed.log_total, flaw)
        return Track(placed.sheet, placed.sheet, flaw=flaw)

    def updated(self, likelihood: Likelihood, quality: Quality) -> tuple["Track", float]:
        """The track given an observation, and that observation's log density."""

        def log_mass_on(box: Box) -> Array:
            return self.log_mass_on(box) + log_likelihood(likelihood, points_of(box))

        box, seen = self.sheet.box, likelihood.log_value(points_of(self.sheet.box), or_nan=True)
        if (undefined := np.isnan(seen)).any():
            _refuse_undefined(self.sheet, undefined, likelihood)
            seen[undefined] = -np.inf
        depth = quality.depth if isinstance(self.base, Moved) else self.sheet.depth
        placed = place(log_mass_on, box, depth, quality, self.sheet.log_mass + seen)
        if placed is None:
            raise ImpossibleObservationError(
                f"observing {likelihood.describe(0)} is impossible under this belief. Check the value and the model."
            )
        may_have_cliffs = placed.sheet.box != box or seen.min() == -np.inf
        if may_have_cliffs and (bounded := _within_cliffs(placed.sheet, likelihood)) != placed.sheet.box:
            placed = place(log_mass_on, bounded, quality.depth, quality) or placed
        gain, flaw = placed.log_total, self._flaw_after(placed)
        if len(self.likelihoods) >= MOST_PENDING:
            return Track(placed.sheet, placed.sheet, flaw=flaw), gain
        return Track(placed.sheet, self.base, (*self.likelihoods, likelihood), self.log_scale + gain, flaw), gain


def log_likelihood(likelihood: Likelihood, points: Scope) -> Array:
    """Cells reach far into the tails, where a model need have no meaning."""
    return np.fmax(likelihood.log_value(points, or_nan=True), -np.inf)


def _refuse_undefined(sheet: Sheet, undefined: Array, likelihood: Likelihood) -> None:
    """Raise the likelihood's own error, if it is NaN where there is mass."""
    cells = np.nonzero(undefined & (sheet.mass > NEGLIGIBLE))
    likelihood.log_value({ruler.axis.name: ruler.values[at] for ruler, at in zip(sheet.box, cells, strict=True)})


def _found(placed: Placed | None) -> Placed:
    if placed is None:
        raise ModelError("this move leaves no density that a Grid can hold. Check its parameters, or use Particle.")
    return placed


def meets_cliff(mass: Array, ruled_out: Array) -> Numbers:
    """Whether a cell with some mass lies next to one that the likelihood rules out, along the last axis."""
    return ((mass[..., 1:] + mass[..., :-1] > NEGLIGIBLE) & (ruled_out[..., 1:] != ruled_out[..., :-1])).any(-1)


def _within_cliffs(sheet: Sheet, likelihood: Likelihood) -> Box:
    """Where a likelihood ends, as a count's does at a rate of zero, that end becomes the unknown's bound."""
    box = sheet.box
    ruled_out = log_likelihood(likelihood, points_of(box)) == -np.inf
    if not ruled_out.any():
        return box
    peak = np.unravel_index(np.argmax(sheet.log_mass), ruled_out.shape)
    point = {ruler.axis.name: ruler.values[cell] for ruler, cell in zip(box, peak, strict=True)}
    for k, ruler in enumerate(box):
        others = tuple(j for j in range(len(box)) if j != k)
        closed, mass = ruled_out.all(others), sheet.mass.sum(others)
        if not meets_cliff(mass, closed):
            continue
        first, last = np.flatnonzero(~closed)[[0, -1]]
        axis, values = ruler.axis, ruler.values
        low = _edge(likelihood, point, axis.name, values[first], values[first - 1]) if first else axis.low
        high = _edge(likelihood, point, axis.name, *values[last : last + 2]) if last < ruler.size - 1 else axis.high
        axis = Axis(axis.name, low, high)
        held = axis.coordinate(values[mass > NEGLIGIBLE])
        if axis != ruler.support and (held := held[np.isfinite(held)]).size > 1:
            box = with_ruler(box, k, Ruler.spanning(axis, held.min(), held.max(), np.ptp(held) / 60))
    return box


def _edge(likelihood: Likelihood, point: Scope, name: str, inside: float, outside: float) -> float:
    """The last value, going from inside to outside, that the likelihood allows."""
    for _ in range(math.ceil(52 / 7)):  # seven bits a round
        values = np.linspace(inside, outside, 129)
        allowed = log_likelihood(likelihood, {**{n: np.array([v]) for n, v in point.items()}, name: values}) > -np.inf
        cell = min(int(np.flatnonzero(allowed).max(initial=0)), 127)
        inside, outside = values[cell : cell + 2]
    return 0.0 if inside * outside <= 0 else float(inside)
