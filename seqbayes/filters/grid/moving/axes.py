"""Making and remaking the axes of a moving grid. They are never sheared, so each unknown can be moved by itself.

Some densities have features on many scales about one point: the neck of a funnel, where a scatter may be near zero; a
sharp peak on the wide floor that a jump leaves; long tails. That takes millions of even cells, but few bent ones.
"""

import math

import attrs
import numpy as np

from seqbayes.arrays import Array
from seqbayes.filters.grid.moving import thresholds
from seqbayes.filters.grid.moving.thresholds import Quality
from seqbayes.numerics.lattice import Axis, Bend, Lattice, Masses, Transform


def spanning(transform: Transform, low: float, high: float, step: float = math.inf, bend: Bend | None = None) -> Axis:
    step = float(min(step, (high - low) / (thresholds.FEWEST_CELLS - 1)))
    return Axis(transform, float(low), step, math.ceil((high - low) / step - 1e-6) + 1, bend)


def notched(factor: float) -> float:
    """Rounded down to a quarter of an octave, so that rounding cannot move a cell."""
    return float(2 ** (math.floor(4 * math.log2(factor)) / 4))


def respaced(lattice: Lattice, factor: float) -> Lattice:
    """The same extent, with every step longer by a factor."""
    return Lattice(tuple(spanning(a.transform, a.start, a.end, a.step * factor, a.bend) for a in lattice.axes))


def thinned(lattice: Lattice, cells: float) -> Lattice:
    """The same extent in no more than about this many cells, or else in the fewest that an axis may have."""
    while (excess := lattice.size / cells) > 1 and (longest := max(lattice.shape)) > thresholds.FEWEST_CELLS:
        # A size is rounded up, so a step that grows by less than it takes to drop a cell would change nothing.
        lattice = respaced(lattice, max(excess ** (1 / lattice.ndim), 1.02, (longest - 1) / (longest - 2)))
    return lattice


def first_lattice(masses: Masses) -> Lattice:
    """Even axes that hold the bulk of masses on a lattice of any shear or bend, with about as many cells across it."""
    heavy, axes = np.nonzero(masses.log_mass > masses.log_mass.max() - 15), []
    values, across = masses.lattice.values(heavy), max(int(np.ptp(cells)) for cells in heavy) + 2
    for transform in (Transform(each.name, float(each.low), float(each.high)) for each in masses.lattice.transforms):
        u = transform.coordinate(values[transform.name])
        low, high = u[np.isfinite(u)].min(), u[np.isfinite(u)].max()
        step = max((high - low) / across, 16 * np.spacing(abs(low)))
        axes.append(spanning(transform, low - step, high + step, step))
    return Lattice(tuple(axes))


def cropped(masses: Masses, depth: float, *, roomy: bool = False) -> Masses:
    """The cells down to a depth, and a margin."""
    heavy, window, axes = np.nonzero(masses.log_mass > masses.log_mass.max() - depth), [], []
    for axis, cells in zip(masses.lattice.axes, heavy, strict=True):
        low, high = int(cells.min()), int(cells.max())
        margin = thresholds.FEWEST_CELLS // 2 + (high - low) // 3 if roomy else 3
        first, stop = max(low - margin, 0), min(high + margin + 1, axis.size)
        window.append(slice(first, stop))
        axes.append(attrs.evolve(axis, start=axis.start + axis.step * first, size=stop - first))
    return Masses(Lattice(tuple(axes)), masses.log_mass[tuple(window)].copy(), depth)


def unbent(axis: Axis) -> Axis:
    """In place of a bent axis, a few even cells over the same values."""
    return spanning(axis.transform, axis.values[0], axis.values[-1]) if axis.bend else axis


def rebent(axis: Axis, mass: Array, logs: Array, held: tuple[int, int], quality: Quality) -> Axis | None:
    """An axis of another bend, or of none, if that would suit the lines of cells along the last axis much better.

    `held` are the first and last cells that are needed.
    """
    totals, cell, faint = np.asarray(mass.sum(-1)), quality.widest_cell, quality.faint
    heavy = totals > faint
    centres, sds, widths = peaks(axis, logs[heavy])
    if not (found := np.isfinite(sds)).any():
        return None
    centres, sds, widths, totals = (each[found] for each in (centres, sds, widths, totals[heavy]))
    blurred = float(totals[sds < thresholds.BLURRED * widths].sum())
    centre, sharpest = float(centres[np.argmin(sds)]), float(sds.min())
    is_funnel = blurred and sds.max() > 4 * sharpest
    # In a funnel, the lines too sharp to be seen at all hold about as much as their width.
    bend = _bend(centre, sharpest * (max(faint / blurred, thresholds.DEEPEST_ZOOM) if is_funnel else 1.0))
    bent_step = min(thresholds.GROWTH * cell, float(np.min(sds / np.hypot(bend.scale, centres - centre))))
    even_step = min(sharpest, thresholds.AIM * cell * float(np.exp(np.average(np.log(sds), weights=totals))))

    low, high = axis.value(np.array([held[0] - 1, held[1] + 1]))
    even_cells, bent_cells = (high - low) / even_step, np.ptp(bend.inverse(np.array([low, high]))) / bent_step
    if not math.isfinite(even_cells + bent_cells):
        return None
    many = max(thresholds.MANY_CELLS[mass.ndim - 1], 2.5 * bent_cells)
    if is_funnel and bent_cells < 2 * thresholds.MANY_CELLS[1]:
        return _bent(axis.name, bend, low, high, bent_step)
    if not axis.bend:
        return _bent(axis.name, bend, low, high, bent_step) if even_cells > many else None
    if even_cells < 0.7 * many:
        margin = 0.05 * (high - low)
        return spanning(axis.transform, low - margin, high + margin, even_step)
    return _bent(axis.name, bend, low, high, bent_step) if blurred else None


def bent(name: str, centre: float, sd: float, low: float, high: float, cell: float) -> Axis:
    """An axis from low to high that resolves a peak of this sd, or any wider, at the centre."""
    return _bent(name, _bend(centre, sd), low, high, thresholds.GROWTH * cell)


def _bend(centre: float, sd: float) -> Bend:
    return Bend(float(centre), max(2 * float(sd), 1e3 * math.ulp(centre)))


def _bent(name: str, bend: Bend, low: float, high: float, step: float) -> Axis:
    first, last = bend.inverse(np.array([low, high])) / step
    start, end = (math.floor(first) - 2 + thresholds.OFFSET) * step, (math.ceil(last) + 1 + thresholds.OFFSET) * step
    return spanning(Transform(name), start, end, step, bend)


def peaks(axis: Axis, logs: Array) -> tuple[Array, Array, Array]:
    """Each line's peak, from a parabola through its log density: the place, the sd or NaN, and the cell's width."""
    logs = logs - axis.log_widths
    tops = np.argmax(logs, -1)
    cells = np.clip(tops, 1, axis.size - 2)[:, None] + np.arange(-1, 2)
    values = axis.values[cells]
    slopes = np.diff(np.take_along_axis(logs, cells, -1)) / np.diff(values)
    widths = (values[:, 2] - values[:, 0]) / 2
    variances = widths / (slopes[:, 0] - slopes[:, 1])
    centres = (values[:, 0] + values[:, 1]) / 2 + slopes[:, 0] * variances
    return centres, np.sqrt(np.where((tops == cells[:, 1]) & (variances > 0), variances, np.nan)), widths
