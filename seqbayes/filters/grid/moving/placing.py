"""Find a lattice that holds a density and resolves it. One that still does is kept, so most steps move no cell."""

import math
from collections.abc import Callable
from typing import NamedTuple

import attrs
import numpy as np

from seqbayes.arrays import Array, Numbers
from seqbayes.filters.grid.moving import thresholds
from seqbayes.filters.grid.moving.axes import notched, rebent, spanning, thinned, unbent
from seqbayes.filters.grid.moving.thresholds import Quality
from seqbayes.numerics.lattice import EIGHTH_DIFFERENCE, Axis, Lattice, Masses


def coarseness(mass: Array, axis: int, axes: tuple[int, ...], quality: Quality) -> Numbers:
    """The width of the cells along an axis, as a share of the most that the quality allows."""
    width = _width(mass, axis, axes, quality)
    if quality.finer <= 1:
        return width
    # A finer quality also looks at a root of the masses, in which a faint mode counts: it may yet take over.
    # The root widens every feature, which the weight makes up for. One unknown can afford to look much further down.
    power, weight = (max(quality.finer**-5, 1 / 16), 2.8) if quality.unknowns == 1 else (quality.finer**-2, 1.3)
    root = mass**power
    faint = weight * _width(root / root.sum(axes, keepdims=True), axis, axes, quality) / quality.finer
    return np.maximum(width, faint)


def _width(mass: Array, axis: int, axes: tuple[int, ...], quality: Quality) -> Numbers:
    """It goes by the sharpest feature that has much mass. An eighth difference falls as the width to the eighth."""
    if mass.ndim == 1:
        differences = np.convolve(mass, EIGHTH_DIFFERENCE, "valid")
    elif axis in (-1, mass.ndim - 1):
        differences = np.convolve(mass.ravel(), EIGHTH_DIFFERENCE, "same").reshape(mass.shape)[..., 4:-4]
    else:
        differences = np.diff(mass, 8, axis)
    return (np.abs(differences).sum(axes) / quality.most_variation) ** 0.125


def line_fits(mass: Array, depth: float, quality: Quality) -> Numbers:
    """Whether a line of cells can stay as it is, for each set of masses along the leading axes."""
    floor, width = mass.max(-1) * math.exp(-depth), coarseness(mass, -1, (-1,), quality)
    fits = (np.maximum(mass[..., 0], mass[..., -1]) <= floor) & (width <= 1)
    if (size := mass.shape[-1]) > thresholds.SMALL:
        fits &= (mass > floor[..., None]).sum(-1) * np.minimum(2 * width, 1) > size / 4
    return fits


@attrs.frozen(eq=False)
class _Profile:
    """How a density sits along one axis."""

    axis: Axis
    logs: Array
    """The highest log mass across each cell, less the peak."""
    width: float
    """As a share of the widest cell allowed."""
    spike: float
    """The width past which the sum over the cells means nothing."""

    @classmethod
    def of(cls, lattice: Lattice, k: int, logs: Array, mass: Array, quality: Quality) -> "_Profile":
        every = tuple(range(lattice.ndim))
        highest = logs.max(tuple(j for j in every if j != k))
        caution = thresholds.BOUNDED_CAUTION if lattice.ndim == 2 and any(lattice[k].transform.bounded) else 1.0
        width = coarseness(mass, k, every, quality) * caution
        return cls(lattice[k], highest - highest.max(), width, thresholds.BLURRED / quality.widest_cell)

    def held(self, depth: float) -> tuple[int, int]:
        heavy = np.flatnonzero(self.logs > -depth)
        return int(heavy[0]), int(heavy[-1])

    def holds(self, depth: float) -> bool:
        return bool(max(self.logs[0], self.logs[-1]) <= -depth)

    def fits(self, depth: float) -> bool:
        return self.holds(depth) and self.width <= 1

    def has_edge(self, earlier: "_Profile") -> bool:
        """Whether finer cells left it nearly as rough, though not as rough as a spike between them would."""
        scale = self.axis.step / earlier.axis.step
        return scale < 1 < self.width < self.spike and self.width > earlier.width * scale**0.4

    def depth_leaving(self, share: float) -> float:
        """How deep a cut must be to leave no more than this share of the mass beyond it. A wide floor weighs a lot."""
        logs = np.sort(self.logs)
        totals = np.cumsum(np.exp(logs))
        return float(1 - logs[np.searchsorted(totals, share * totals[-1])])

    def use(self, depth: float) -> float:
        """The share of the cells that are needed."""
        first, last = self.held(depth)
        return (last - first + 1) / self.axis.size * (1 if self.axis.bend else min(2 * self.width, 1))

    def kept_or_revised(self, depth: float, margin: float) -> Axis:
        is_good = self.fits(depth) and self.use(depth) > thresholds.GOOD_USE
        return self.axis if is_good else self.revised(depth, True, margin)

    def revised(self, depth: float, may_shrink: bool, margin: float) -> Axis:
        axis, (first, last) = self.axis, self.held(depth)
        span = last - first + 2
        if axis.bend:  # a few cells more reach much further
            margin = 0.3 / axis.step / span
        low = first - 1 - span * margin if first else -self._extension(self.logs, depth, span, margin)
        high = last + 1 + span * margin
        if last == axis.size - 1:
            high = last + self._extension(self.logs[::-1], depth, span, margin)
        if not self.holds(thresholds.IN_SIGHT):
            scale = max(1.0, (high - low) / axis.size / 2)
        elif self.width > 1:
            scale = min(thresholds.AIM / self.width, span / 48)
        else:
            scale = min(max(thresholds.AIM / max(self.width, 1e-9), 1), 3) if may_shrink and not axis.bend else 1.0
        low, high = math.floor(low), math.ceil(high)
        if not may_shrink:
            low, high = min(low, 0), max(high, axis.size - 1)
        start = axis.start + low * axis.step
        return spanning(axis.transform, start, start + (high - low) * axis.step, axis.step * notched(scale), axis.bend)

    def _extension(self, logs: Array, depth: float, span: int, margin: float) -> float:
        """How many cells to add before the first, going by the slope there."""
        slope = logs[1] - logs[0]
        stride = 2 if logs[0] > -thresholds.IN_SIGHT else 30  # factors of e, on a bent axis
        most = min(self.axis.size, stride / self.axis.step if self.axis.bend else math.inf)
        return float(min((logs[0] + depth) / slope if slope > 0 else math.inf, most) + span * margin)


class Placed(NamedTuple):
    masses: Masses
    log_total: float
    resolved: bool


def place(
    log_mass_on: Callable[[Lattice], Array],
    lattice: Lattice,
    depth: float,
    quality: Quality,
    logs: Array | None = None,
    most_cells: float = math.inf,
    straighten: bool = True,
) -> Placed | None:
    """The normalised density on this lattice if it fits, or else on a better one. None if it has no mass in reach.

    `depth` is how deep the lattice has been; `logs` are the masses on it, if they are at hand. Without `straighten`, a
    bent axis that fits is kept even where an even one would do.
    """
    depth, placed, most_cells = min(depth, quality.depth), None, min(most_cells, quality.most_cells)
    earlier: list[_Profile] = []
    bends = 0
    for attempt in range(thresholds.ROUNDS):
        logs = log_mass_on(lattice) if logs is None or attempt else logs
        if (peak := logs.max()) == -np.inf:
            if placed or attempt > thresholds.SEARCH_ROUNDS:
                return placed
            lattice = _searching(lattice, attempt, quality)
            continue
        mass = np.exp(logs - peak)
        mass /= (total := mass.sum())
        log_total = float(peak + math.log(total))
        masses = Masses(lattice, logs - log_total, depth)
        if lattice.ndim == 1 and quality.is_shallow and not lattice[0].bend and line_fits(mass, depth, quality):
            return Placed(masses, log_total, True)
        sides = [_Profile.of(lattice, k, logs, mass, quality) for k in range(lattice.ndim)]
        bent = _rebent(sides, masses, mass, quality, straighten) if bends < thresholds.BENDS else None
        if bent and bent.size <= most_cells:
            lattice, placed, earlier, bends = bent, Placed(masses, log_total, False), [], bends + 1
            continue
        fits = all(side.fits(depth) for side in sides)
        # Tails that were cut short to spare cells grow back once there is room.
        fits &= bool(attempt) or lattice.ndim == 1 or depth == quality.depth or lattice.size > quality.ample_cells / 4
        is_final = attempt > 2 or lattice.size <= thresholds.SMALL
        if fits and (is_final or math.prod(side.use(depth) for side in sides) > thresholds.LEAST_USE):
            return Placed(masses, log_total, True)
        placed, held = Placed(masses, log_total, False), all(side.holds(depth) for side in sides)
        if held and earlier and lattice.size > 2 * quality.ample_cells and any(map(_Profile.has_edge, sides, earlier)):
            return Placed(masses, log_total, True)  # no cells resolve an edge; the coarse twin will tell its cost
        revision, depth = _revised(sides, depth if attempt else quality.depth, quality, most_cells)
        if revision.size > most_cells:
            if held and lattice.size > most_cells / 3:
                return Placed(masses, log_total, all(side.width < side.spike * 0.6 for side in sides))
            revision = thinned(revision, most_cells)
        earlier = sides
        if any(axis.step < 4 * np.spacing(abs(axis.start)) or axis.step > 1e300 for axis in revision.axes):
            return placed
        lattice = revision
    return placed


def _rebent(sides: list[_Profile], masses: Masses, mass: Array, quality: Quality, straighten: bool) -> Lattice | None:
    if len(sides) == 1 and not sides[0].axis.bend and sides[0].width <= 1 and mass.size <= thresholds.SMALL:
        return None  # so few even cells resolve it that no bend could pay
    for k, side in enumerate(sides):
        if not any(side.axis.transform.bounded) and side.holds(thresholds.IN_SIGHT):
            lines = mass.swapaxes(k, -1), masses.log_mass.swapaxes(k, -1)
            axis = rebent(side.axis, *lines, side.held(masses.depth), quality)
            if axis and (straighten or axis.bend):
                return masses.lattice.with_axis(k, axis)
    return None


def _revised(sides: list[_Profile], depth: float, quality: Quality, most_cells: float) -> tuple[Lattice, float]:
    margin = 0.2 if len(sides) == 1 else 0.1
    if len(sides) == 1 and not sides[0].axis.bend:
        roomy = sides[0].revised(depth, False, thresholds.ROOMY_MARGIN)
        if roomy.size <= thresholds.SMALL * 0.9:
            return Lattice((roomy,)), depth
    least, last_resort = (nats * math.sqrt(quality.share) for nats in thresholds.LEAST_DEPTHS)
    least = max(least, *(side.depth_leaving(math.exp(2 - least)) for side in sides))
    while True:
        lattice = Lattice(tuple(side.kept_or_revised(depth, margin) for side in sides))
        floor = least if depth > least and lattice.size > quality.ample_cells else last_resort
        if depth <= floor or (floor == last_resort and lattice.size <= most_cells):
            return lattice, depth
        depth = max(depth * 0.85, floor)


def _searching(lattice: Lattice, attempt: int, quality: Quality) -> Lattice:
    """Where to look next for mass: first between the cells, then further and further out."""
    if attempt == 0:
        return thinned(Lattice(tuple(axis.subdivided(64) for axis in lattice.axes)), quality.ample_cells * 8)
    even = map(unbent, lattice.axes)
    return Lattice(tuple(attrs.evolve(a, start=a.start - (a.end - a.start), step=a.step * 3) for a in even))
