"""The tails of a quantity that only rises, or only falls, along one axis of a lattice.

Each line of cells then meets a limit once, and a tail is a running total along the line and a part of one interval.
Between cells, polynomials stand for the log density and for the quantity. A sum across the lines is the trapezoid rule.
Arrays have an axis for the rows, one for the lines, and one for the cells on a line.
"""

import functools
from typing import NamedTuple

import numpy as np
from numpy.polynomial import legendre

from seqbayes.arrays import Array, quiet
from seqbayes.marginals import thresholds
from seqbayes.numerics.lattice import EIGHTH_DIFFERENCE

STENCIL_CELLS, _REACH = 8, 4
_STENCIL = np.arange(1 - _REACH, 1 + _REACH)  # the cells about the interval from 0 to 1
_POWERS = np.linalg.inv(np.vander(_STENCIL.astype(float), increasing=True))  # from values there to coefficients
_NODES, _WEIGHTS = (legendre.leggauss(3) + np.array([[1], [0]])) / 2
_AT_NODES = np.pad(np.vander(_NODES, len(_STENCIL), increasing=True) @ _POWERS, [(0, 0), (1, 0)])
_MISS = EIGHTH_DIFFERENCE * 35 / 32768  # the first term that the polynomial leaves out
_KINK = 4.0  # the trapezoid rule is off at a kink by up to half this times the roughness around it
_OUTWARD = np.array([-1, 1])
_WILD = 0.1  # with a larger miss, the polynomial may have lost even the mass of the cell
_GAUSS_SCALE = 11.2  # over an interval on which a log falls by k, the rule is off by (k / this) ** 6


def _padded(values: Array) -> Array:
    """Mirrored through each end of the last axis, so that the slope goes on."""
    before, after = values[..., _REACH:0:-1], values[..., -2 : -2 - _REACH : -1]
    return np.concatenate([2 * values[..., :1] - before, values, 2 * values[..., -1:] - after], -1)


def _filtered(padded: Array, taps: Array) -> Array:
    return np.correlate(padded.ravel(), taps, "same").reshape(padded.shape)[..., _REACH:-_REACH]


def _roughness(values: Array, axis: int) -> Array:
    """About how far a polynomial along this axis is off."""
    return np.moveaxis(np.abs(_filtered(_padded(np.moveaxis(values, axis, -1)), _MISS)), -1, axis)


def _coefficients(padded: Array, lines: tuple[Array, Array], cell: Array) -> Array:
    """Of the polynomial on the interval after a cell of each line."""
    near = padded[*lines, cell + (_STENCIL + _REACH)[:, None, None]]
    coefficients = np.tensordot(_POWERS, near - near[_REACH - 1], 1)  # so that an offset costs no digits
    coefficients[0] = near[_REACH - 1]
    return coefficients


def _evaluated(coefficients: Array, t: Array) -> Array:
    total = coefficients[-1] * t
    for coefficient in coefficients[-2:0:-1]:
        total += coefficient
        total *= t
    return np.asarray(total + coefficients[0])


@quiet
def aliasing(mass: Array, axis: int) -> Array:
    """By what share a sum along this axis may be off near each cell, from how sharply the log bends there."""
    bends = np.abs(np.diff(np.log(np.maximum(mass, 1e-300)), 2, axis))
    shares = np.zeros(mass.shape)
    shares[(*[slice(None)] * axis, slice(1, -1))] = np.exp(-thresholds.ALIAS_EXPONENT / np.maximum(bends, 0.1))
    return 2 * shares


class Tail(NamedTuple):
    """The smaller side of a limit, for each row."""

    chance: Array
    upper: Array
    error: Array
    density: Array

    def side(self, *, upper: Array | bool) -> Array:
        return np.where(self.upper == upper, self.chance, 1 - self.chance)


class Lines:
    """Running totals of the mass along the last axis."""

    @quiet
    def __init__(self, mass: Array) -> None:
        self.shape, self.mass = mass.shape[1:-1], mass.reshape(len(mass), -1, mass.shape[-1])
        self.logs = _padded(np.log(np.maximum(self.mass, 1e-300)))
        # Interval i follows cell i. Each has its mass, and what that may be off by.
        parts = np.zeros((2, *self.mass.shape))
        for weight, taps in zip(_WEIGHTS, _AT_NODES, strict=True):
            parts[0] += weight * np.exp(_filtered(self.logs, taps))
        falls = np.square(np.diff(self.logs)[..., _REACH : 1 - _REACH] / _GAUSS_SCALE)
        self.shares = np.minimum(np.abs(_filtered(self.logs, _MISS)) + falls * falls * falls, 1)
        np.multiply(self.shares, np.where(self.shares < _WILD, parts[0], parts[0] + self.mass), out=parts[1])
        parts[..., -1] = 0
        self.totals = np.zeros((2, *parts.shape))  # below each cell, and above it
        np.cumsum(parts[..., :-1], -1, out=self.totals[0, ..., 1:])
        np.cumsum(parts[..., ::-1], -1, out=self.totals[1, ..., ::-1])
        self.whole = self.totals[1, 0, :, :, 0].sum(1)

    def tail(self, cell: Array, t: Array, stretch: Array, blur: Array) -> Tail:
        """From where each line meets a limit: `t` past a cell, give or take `blur`, at `stretch` cells to a unit."""
        rows = np.arange(len(cell)) % len(self.mass)
        own, whole = (rows[:, None], np.arange(cell.shape[1])), self.whole[rows]
        upper = (self.totals[0, 0, *own, cell] + t * self.mass[*own, cell]).sum(1) > whole / 2
        side = upper.astype(int)[:, None]
        low, width = side * t, np.where(side, 1 - t, t)
        places = np.concatenate([low + width * _NODES[:, None, None], [t]])
        heights = np.exp(_evaluated(_coefficients(self.logs, own, cell), places))
        part = width * np.tensordot(_WEIGHTS, heights[:-1], 1)
        chances, errors = (self.totals[side, k, *own, cell + side] for k in (0, 1))
        chances += part
        errors += self.shares[*own, cell] * np.maximum(part, heights[-1]) + blur * heights[-1]
        for axis in range(1, 1 + len(self.shape)):
            # The sum across lines fails if their tails differ sharply, or if the limit's path over them has a kink.
            errors += chances * aliasing(chances.reshape(len(cell), *self.shape), axis).reshape(cell.shape)
            errors += (
                _KINK * heights[-1] * _roughness((cell + t).reshape(len(cell), *self.shape), axis).reshape(cell.shape)
            )
        chance = chances.sum(1) / whole
        return Tail(chance, upper, errors.sum(1) + np.abs(whole - 1) * chance, (heights[-1] * stretch).sum(1))


class Rising:
    """A quantity that rises along the lines. Its first axis has one entry if the rows share it."""

    @quiet
    def __init__(self, lines: Lines, values: Array) -> None:
        self._lines, self._values = lines, values.reshape(len(values), *lines.mass.shape[1:])
        self._padded = _padded(self._values)
        self._blur = np.reshape(sum(_roughness(values, axis) for axis in range(1, values.ndim)), self._values.shape)
        # Where the lines' ends turn back, a limit that misses them all may yet pass between two.
        self._ends = values[..., [0, -1]] * _OUTWARD
        self._reaches = self._ends.copy()
        for axis in range(1, values.ndim - 1):
            steps = np.diff(np.moveaxis(self._ends, axis, 0), axis=0)
            turns = (steps[:-1] >= 0) & (steps[1:] <= 0)
            np.moveaxis(self._reaches, axis, 0)[1:-1] += np.where(turns, steps[:-1] - steps[1:], 0)

    @quiet
    def tail(self, x: Array) -> Tail:
        """One limit that the rows share is met in the same places on each."""
        values, count = self._values, len(x)
        x = x[:1] if len(values) == 1 and (x == x[0]).all() else x
        passed = np.count_nonzero(values <= x[:, None, None], -1)
        cell = np.clip(passed - 1, 0, values.shape[-1] - 2)
        own = np.arange(len(x))[:, None] % len(values), np.arange(values.shape[1])
        start, curve = values[*own, cell], _coefficients(self._padded, own, cell)
        curve[0] = start - x[:, None]
        slopes = curve[1:] * np.arange(1, len(curve))[:, None, None]
        t = np.clip(curve[0] / (start - values[*own, cell + 1]), 0, 1)
        for _ in range(3):  # Newton's method
            slope, miss = _evaluated(slopes, t), _evaluated(curve, t)
            t = np.clip(t - miss / slope, 0, 1)
        inside = (passed > 0) & (passed < values.shape[-1])
        stretch, blur = np.where(inside, np.abs([1 / slope, (self._blur[*own, cell] + np.abs(miss)) / slope]), 0)
        cell, t = (np.broadcast_to(each, (count, cell.shape[1])) for each in (cell, np.where(inside, t, passed > 0)))
        tail, limits = self._lines.tail(cell, t, stretch, blur), x.reshape(-1, *[1] * (self._ends.ndim - 1)) * _OUTWARD
        hidden = ((self._ends <= limits) & (limits < self._reaches)).any(tuple(range(1, limits.ndim)))
        return tail._replace(error=np.where(hidden, np.inf, tail.error))

    @functools.cached_property
    def _sorted(self) -> tuple[Array, Array]:
        """The cells' values in order, and the mass up to each."""
        values, mass = (each.reshape(len(each), -1) for each in (self._values, self._lines.mass))
        order = values.argsort(1)
        ordered = mass.take(order[0], 1) if len(order) == 1 else np.take_along_axis(mass, order, 1)
        return np.take_along_axis(values, order, 1), np.cumsum(ordered, 1)

    def rough_quantile(self, p: Array) -> Array:
        """The value at a cell."""
        values, totals = self._sorted
        return np.take_along_axis(values, (totals >= p[:, None] * totals[:, -1:]).argmax(1)[:, None], 1)[:, 0]
