"""When a ruler should bend: fine at one place, and ever coarser away from it.

Some densities have features on many scales about one point: the neck of a funnel, where a scatter may be near zero; a
sharp peak on the wide floor that a jump leaves; long tails. That takes millions of even cells, but few bent ones.
"""

import math

import numpy as np

from seqbayes.arrays import Array
from seqbayes.filters.grid.moving.sheet import BentAxis, Ruler

_GROWTH = 0.28  # the widest step of a bent ruler, as a share of the widest cell: it then resolves a peak of any width
_BLURRED = 0.8  # a peak whose sd is under this many cells is not summed correctly
_MANY_CELLS = (20_000, 450, 200)  # up to here, the simpler steps that even cells allow repay their number
_DEEPEST_ZOOM = 1e-7
_OFFSET = 0.37  # of a cell. A spike that sat on a cell would count for far more than it holds.


def rebent(ruler: Ruler, mass: Array, logs: Array, held: tuple[int, int], cell: float, faint: float) -> Ruler | None:
    """A ruler of another bend, or of none, if that would suit the lines of cells along the last axis much better.

    `held` are the first and last cells that are needed, and `cell` is the widest cell in sds. A line with less mass
    than `faint` has no say.
    """
    totals = np.asarray(mass.sum(-1))
    heavy = totals > faint
    centres, sds, widths = peaks(ruler, logs[heavy])
    if not (found := np.isfinite(sds)).any():
        return None
    centres, sds, widths, totals = (each[found] for each in (centres, sds, widths, totals[heavy]))
    blurred = float(totals[sds < _BLURRED * widths].sum())
    centre, sharpest = float(centres[np.argmin(sds)]), float(sds.min())
    is_funnel = blurred and sds.max() > 4 * sharpest
    # In a funnel, the lines too sharp to be seen at all hold about as much as their width.
    axis = _axis(ruler.axis.name, centre, sharpest * (max(faint / blurred, _DEEPEST_ZOOM) if is_funnel else 1.0))
    bent_step = min(_GROWTH * cell, float(np.min(sds / np.hypot(axis.scale, centres - centre))))
    even_step = min(sharpest, 0.8 * cell * float(np.exp(np.average(np.log(sds), weights=totals))))

    low, high = ruler.axis.value(ruler.start + ruler.step * np.array([held[0] - 1, held[1] + 1]))
    even_cells, bent_cells = (high - low) / even_step, np.ptp(axis.coordinate(np.array([low, high]))) / bent_step
    if not math.isfinite(even_cells + bent_cells):
        return None
    many = max(_MANY_CELLS[mass.ndim - 1], 2.5 * bent_cells)
    if is_funnel and bent_cells < 2 * _MANY_CELLS[1]:
        return _ruler(axis, low, high, bent_step)
    if not ruler.is_bent:
        return _ruler(axis, low, high, bent_step) if even_cells > many else None
    if even_cells < 0.7 * many:
        margin = 0.05 * (high - low)
        return Ruler.spanning(ruler.support, low - margin, high + margin, even_step)
    return _ruler(axis, low, high, bent_step) if blurred else None


def bent(name: str, centre: float, sd: float, low: float, high: float, cell: float) -> Ruler:
    """A ruler from low to high that resolves a peak of this sd, or any wider, at the centre."""
    return _ruler(_axis(name, centre, sd), low, high, _GROWTH * cell)


def _axis(name: str, centre: float, sd: float) -> BentAxis:
    return BentAxis(name, centre=float(centre), scale=max(2 * float(sd), 1e3 * math.ulp(centre)))


def _ruler(axis: BentAxis, low: float, high: float, step: float) -> Ruler:
    first, last = np.asarray(axis.coordinate(np.array([low, high]))) / step
    return Ruler.spanning(axis, (math.floor(first) - 2 + _OFFSET) * step, (math.ceil(last) + 1 + _OFFSET) * step, step)


def peaks(ruler: Ruler, logs: Array) -> tuple[Array, Array, Array]:
    """Each line's peak, from a parabola through its log density: the place, the sd or NaN, and the cell's width."""
    logs = logs - ruler.log_widths
    tops = np.argmax(logs, -1)
    cells = np.clip(tops, 1, ruler.size - 2)[:, None] + np.arange(-1, 2)
    values = ruler.values[cells]
    slopes = np.diff(np.take_along_axis(logs, cells, -1)) / np.diff(values)
    widths = (values[:, 2] - values[:, 0]) / 2
    variances = widths / (slopes[:, 0] - slopes[:, 1])
    centres = (values[:, 0] + values[:, 1]) / 2 + slopes[:, 0] * variances
    return centres, np.sqrt(np.where((tops == cells[:, 1]) & (variances > 0), variances, np.nan)), widths
