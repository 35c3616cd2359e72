"""The axes of a moving grid, and when one should bend: fine at one place, and ever coarser away from it.

Some densities have features on many scales about one point: the neck of a funnel, where a scatter may be near zero; a
sharp peak on the wide floor that a jump leaves; long tails. That takes millions of even cells, but few bent ones.
"""

import math

import numpy as np

from seqbayes.arrays import Array
from seqbayes.numerics.lattice import Axis, Bend, Transform

FEWEST_CELLS = 24
_GROWTH = 0.28  # the widest step of a bent axis, as a share of the widest cell: it then resolves a peak of any width
_BLURRED = 0.8  # a peak whose sd is under this many cells is not summed correctly
_MANY_CELLS = (20_000, 450, 200)  # up to here, the simpler steps that even cells allow repay their number
_DEEPEST_ZOOM = 1e-7
_OFFSET = 0.37  # of a cell. A spike that sat on a cell would count for far more than it holds.


def spanning(transform: Transform, low: float, high: float, step: float = math.inf, bend: Bend | None = None) -> Axis:
    step = float(min(step, (high - low) / (FEWEST_CELLS - 1)))
    return Axis(transform, float(low), step, math.ceil((high - low) / step - 1e-6) + 1, bend)


def respaced(axis: Axis, step: float) -> Axis:
    return spanning(axis.transform, axis.start, axis.end, step, axis.bend)


def unbent(axis: Axis) -> Axis:
    """A few even cells over the same values, if it is bent."""
    return spanning(axis.transform, axis.values[0], axis.values[-1]) if axis.bend else axis


def rebent(axis: Axis, mass: Array, logs: Array, held: tuple[int, int], cell: float, faint: float) -> Axis | None:
    """A axis of another bend, or of none, if that would suit the lines of cells along the last axis much better.

    `held` are the first and last cells that are needed, and `cell` is the widest cell in sds. A line with less mass
    than `faint` has no say.
    """
    totals = np.asarray(mass.sum(-1))
    heavy = totals > faint
    centres, sds, widths = peaks(axis, logs[heavy])
    if not (found := np.isfinite(sds)).any():
        return None
    centres, sds, widths, totals = (each[found] for each in (centres, sds, widths, totals[heavy]))
    blurred = float(totals[sds < _BLURRED * widths].sum())
    centre, sharpest = float(centres[np.argmin(sds)]), float(sds.min())
    is_funnel = blurred and sds.max() > 4 * sharpest
    # In a funnel, the lines too sharp to be seen at all hold about as much as their width.
    bend = _bend(centre, sharpest * (max(faint / blurred, _DEEPEST_ZOOM) if is_funnel else 1.0))
    bent_step = min(_GROWTH * cell, float(np.min(sds / np.hypot(bend.scale, centres - centre))))
    even_step = min(sharpest, 0.8 * cell * float(np.exp(np.average(np.log(sds), weights=totals))))

    low, high = axis.value(np.array([held[0] - 1, held[1] + 1]))
    even_cells, bent_cells = (high - low) / even_step, np.ptp(bend.inverse(np.array([low, high]))) / bent_step
    if not math.isfinite(even_cells + bent_cells):
        return None
    many = max(_MANY_CELLS[mass.ndim - 1], 2.5 * bent_cells)
    if is_funnel and bent_cells < 2 * _MANY_CELLS[1]:
        return _bent(axis.name, bend, low, high, bent_step)
    if not axis.bend:
        return _bent(axis.name, bend, low, high, bent_step) if even_cells > many else None
    if even_cells < 0.7 * many:
        margin = 0.05 * (high - low)
        return spanning(axis.transform, low - margin, high + margin, even_step)
    return _bent(axis.name, bend, low, high, bent_step) if blurred else None


def bent(name: str, centre: float, sd: float, low: float, high: float, cell: float) -> Axis:
    """A axis from low to high that resolves a peak of this sd, or any wider, at the centre."""
    return _bent(name, _bend(centre, sd), low, high, _GROWTH * cell)


def _bend(centre: float, sd: float) -> Bend:
    return Bend(float(centre), max(2 * float(sd), 1e3 * math.ulp(centre)))


def _bent(name: str, bend: Bend, low: float, high: float, step: float) -> Axis:
    first, last = bend.inverse(np.array([low, high])) / step
    start, end = (math.floor(first) - 2 + _OFFSET) * step, (math.ceil(last) + 1 + _OFFSET) * step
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
