"""Read a log density between and beyond its cells.

Polynomials through the logs are exact for a normal density however far out, and never make a density negative.
The work is done along the last axis, on each line of cells by itself, with distance measured in cells.
"""

from collections.abc import Callable, Iterator

import numpy as np

from seqbayes.arrays import Array, Numbers
from seqbayes.filters.grid.moving import thresholds
from seqbayes.numerics.lattice import Lattice, Masses

BLOCK = 2**18
"""How many numbers are worked on at once."""

_POINTS = 7  # odd, so that the curve is smooth around each cell: a tiny step then makes a tiny error
_HALF = _POINTS // 2
_NOTHING = -1e12  # stands in for log(0) in the arithmetic

# _FITS[j] turns a run of values into the coefficients of the polynomial about the run's j-th cell.
_FITS = np.array([np.linalg.inv(np.vander(np.arange(_POINTS) - j, increasing=True)) for j in range(_POINTS)])


class Curves:
    """The polynomial about each cell, and a falling parabola beyond each end. `position` turns places into cells."""

    def __init__(self, logs: Array, position: Callable[[Array], Array] = np.asarray) -> None:
        self.lines, self.size, self.position = logs.shape[:-1], logs.shape[-1], position
        logs = np.maximum(logs, _NOTHING).reshape(-1, self.size)
        runs = np.stack([logs[:, j : self.size - _POINTS + 1 + j] for j in range(_POINTS)])
        runs -= logs[:, _HALF:-_HALF]
        terms = np.zeros((_POINTS, len(logs), self.size + 2))
        inner = terms[..., 1:-1]
        inner[..., _HALF:-_HALF] = (_FITS[_HALF] @ runs.reshape(_POINTS, -1)).reshape(runs.shape)
        inner[..., :_HALF] = (_FITS[:_HALF] @ runs[..., 0]).transpose(1, 2, 0)
        inner[..., -_HALF:] = (_FITS[-_HALF:] @ runs[..., -1]).transpose(1, 2, 0)
        if (wild := np.abs(inner[-1]) > thresholds.WILD / 720).any():
            rises = np.diff(logs, prepend=logs[:, :1], append=logs[:, -1:])
            before, after = rises[:, :-1][wild], rises[:, 1:][wild]
            inner[:, wild] = 0.0
            inner[1, wild] = np.clip(before, np.minimum(after, 0), np.maximum(after, 0))  # the gentler slope, or none
        inner[0] = logs
        for end, inward in (0, 1), (-1, -1):
            edge, second, third = (logs[:, end + inward * j] for j in range(3))
            bend = np.minimum((edge - 2 * second + third) / 2, -(self.size**-2.0))
            terms[:3, :, end] = edge, inward * np.maximum(second - edge - bend, 0), bend
        self.terms = terms.reshape(_POINTS, -1)

    def __call__(self, places: Array) -> Array:
        """The logs at these places, whose leading axes broadcast with the lines. NaN is nowhere."""
        positions = np.fmin(np.fmax(self.position(places), -1e15), 1e15)
        nearest = np.clip(np.rint(positions), -1, self.size)
        offsets = positions - np.clip(nearest, 0, self.size - 1)
        starts = np.arange(1, self.terms.shape[1], self.size + 2).reshape(*self.lines, 1)
        cells = starts + nearest.astype(np.intp)
        logs: Array = self.terms[-1].take(cells)
        for term in self.terms[-2::-1]:
            logs *= offsets
            logs += term.take(cells)
        logs[logs < _NOTHING / 1e3] = -np.inf
        return logs


def interpolated(logs: Array, positions: Array) -> Array:
    """Every line at the same positions, a few lines at a time so that memory stays small."""
    lines = logs.reshape(-1, logs.shape[-1])
    parts = [Curves(lines[block])(positions) for block in blocks(len(lines), 4 * max(len(positions), lines.shape[1]))]
    return np.reshape(np.concatenate(parts), (*logs.shape[:-1], -1))


def blocks(count: int, each: int) -> Iterator[slice]:
    """Slices of `count` items that take `each` numbers apiece."""
    step = max(1, BLOCK // each)
    return (slice(start, start + step) for start in range(0, count, step))


def subdivided(logs: Array, parts: int) -> Array:
    """The logs at positions `1 / parts` distance, from the first cell to the last."""
    return logs if parts == 1 else interpolated(logs, np.arange((logs.shape[-1] - 1) * parts + 1) / parts)


def resampled(masses: Masses, lattice: Lattice) -> Array:
    """The log masses of the same density on other cells."""
    return regridded(masses.log_mass, masses.lattice, lattice, are_masses=True)


def regridded(logs: Array, source: Lattice, target: Lattice, *, are_masses: bool = False) -> Array:
    """The logs of a function, carried over to other cells."""
    for k in sorted(range(source.ndim), key=lambda k: target[k].size / source[k].size):  # shrink before growing
        if (old := source[k]) == (new := target[k]):
            continue
        if (old.transform, old.bend) == (new.transform, new.bend):
            # Halved cells lie just where two polynomials meet, and the last bits of a start must not pick between them.
            positions = round((new.start - old.start) / old.step, 10) + new.step / old.step * np.arange(new.size)
            log_ratio: Numbers = np.log(new.step / old.step)
        else:
            positions = old.position(new.values)
            log_ratio = np.where(np.isfinite(positions), new.log_widths - old.log_width(positions), 0.0)
        logs = (interpolated(logs.swapaxes(k, -1), positions) + (log_ratio if are_masses else 0.0)).swapaxes(k, -1)
    return logs
