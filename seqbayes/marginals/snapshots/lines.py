"""The tails of a quantity that only rises, or only falls, along one axis of a lattice.

Each line of cells then meets a limit once, and a tail is the whole intervals on one side and a part of one more.
Between cells, polynomials stand for the log density and for the quantity. A sum across the lines is the trapezoid rule.
Arrays have an axis for the cells on a line, one for the rows, and one for the lines.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import special

from seqbayes.arrays import Array, Numbers, quiet
from seqbayes.marginals import thresholds
from seqbayes.numerics.lattice import EIGHTH_DIFFERENCE

STENCIL_CELLS, _REACH = 8, 4
_STENCIL = np.arange(1 - _REACH, 1 + _REACH)  # the cells about the interval from 0 to 1
_POWERS = np.linalg.inv(np.vander(_STENCIL.astype(float), increasing=True))  # from values there to coefficients
# Lobatto's rule is as good as Gauss's of three nodes, and two of its four are cells, whose masses are known.
_NODES = (1 + np.array([-1, -(0.2**0.5), 0.2**0.5, 1])) / 2
_AT_NODES = np.pad(np.vander(_NODES[1:-1], len(_STENCIL), increasing=True) @ _POWERS, [(0, 0), (1, 0)])
_MISS = EIGHTH_DIFFERENCE * 35 / 32768  # the first term that the polynomial leaves out
_KINK = 4.0  # the trapezoid rule is off at a kink by up to half this times the roughness around it
_OUTWARD = np.array([-1, 1])
_WILD = 0.1  # with a larger miss, the polynomial may have lost even the mass of the cell
_RULE_SCALE = 10.7  # over an interval on which a log falls by k, the rule is off by (k / this) ** 6
_TAPS = np.vstack([_AT_NODES, _MISS, np.diff(np.eye(len(_MISS)), axis=0)[_REACH] / _RULE_SCALE])
_FAINT = 1e-26  # an interval with no more mass at its ends is empty, so that it does not matter if it is left out
_SLAB = 2**13  # intervals that are worked out together: few enough to stay in the processor's cache


def _padded(values: Array) -> Array:
    """Mirrored through each end of the first axis, so that the slope goes on."""
    padded = np.empty((len(values) + 2 * _REACH, *values.shape[1:]))
    padded[_REACH:-_REACH] = values
    padded[:_REACH] = 2 * values[0] - values[_REACH:0:-1]
    padded[-_REACH:] = 2 * values[-1] - values[-2 : -2 - _REACH : -1]
    return padded


def _running(terms: Array) -> Array:
    """The sum of the terms before each place on the first axis, and of them all."""
    sums = np.empty((len(terms) + 1, *terms.shape[1:]))
    sums[0] = 0
    if terms[0].size < 200:
        np.cumsum(terms, 0, out=sums[1:])
    else:  # far quicker on long rows
        for before, term, after in zip(sums, terms, sums[1:], strict=False):
            np.add(before, term, out=after)
    return sums


def _windows(padded: Array) -> Array:
    """For each cell, a matrix of the cells about it on every line, which taps can multiply."""
    return sliding_window_view(padded.reshape(len(padded), -1), len(_MISS), axis=0).swapaxes(1, 2)


def _roughness(values: Array, axis: int) -> Array:
    """About how far a polynomial along this axis is off."""
    along = values.swapaxes(0, axis)
    return np.asarray(np.abs(_MISS @ _windows(_padded(along)))).reshape(along.shape).swapaxes(0, axis)


def _at(values: Array, cell: Array, further: Numbers = 0) -> Array:
    """At a cell of each line, or further on. Values that have one row serve for all."""
    size = values[0].size
    return np.asarray(values.take(cell * size + np.arange(size).reshape(values.shape[1:]) + further * size))


def _coefficients(padded: Array, cell: Array) -> Array:
    """Of the polynomial on the interval after a cell of each line."""
    near = _at(padded, cell, (_STENCIL + _REACH)[:, None, None])
    near -= (start := near[_REACH - 1].copy())  # so that an offset costs no digits
    coefficients = (_POWERS @ near.reshape(len(near), -1)).reshape(near.shape)
    coefficients[0] = start
    return coefficients


def _evaluated(coefficients: Array, t: Array) -> Array:
    total = coefficients[-1] * t
    for coefficient in coefficients[-2:0:-1]:
        total += coefficient
        total *= t
    return np.asarray(total + coefficients[0])


@quiet
def aliasing(mass: Array) -> Array:
    """By what share each row's sum may be off near each cell, from how sharply the log bends there."""
    logs = np.log(np.maximum(mass, 1e-36), dtype=np.float32)  # enough for an error, and far quicker
    shares = np.zeros_like(logs)
    for axis in range(1, mass.ndim):
        bends = np.maximum(np.abs(np.diff(logs, 2, axis)), 0.2)
        shares[(*[slice(None)] * axis, slice(1, -1))] += np.exp(-thresholds.ALIAS_EXPONENT / bends)
    return 2 * shares


class Tail(NamedTuple):
    """The smaller side of a limit, for each row."""

    chance: Array
    upper: Array
    density: Array
    error: Callable[[], Array]
    """Worked out only on request, since a search needs it only at its last step."""

    def side(self, *, upper: Array | bool) -> Array:
        return np.where(self.upper == upper, self.chance, 1 - self.chance)


def _lobatto(ends: Array, inner: Array) -> Array:
    """The mean over an interval, from the sum of the heights at its ends, and at the inner nodes."""
    return np.asarray((ends + 5 * inner) * ((ends > _FAINT) / 12))


def _intervals(mass: Array, logs: Array) -> tuple[Array, Array, Array]:
    """The mass of each interval, the share by which it may be off, and that as a mass. The logs are padded."""
    windows, mass = _windows(logs[:-1]), mass.reshape(len(mass), -1)
    parts, shares, errors = (np.empty(mass[1:].shape, kind) for kind in (float, np.float32, float))
    for first in range(0, len(windows), count := _SLAB // mass.shape[1] + 1):
        some = slice(first, first + count)
        sums = np.empty((len(_TAPS), *parts[some].shape))
        np.matmul(_TAPS, windows[some], out=sums.swapaxes(0, 1))
        (left, right), (misses, falls), starts = np.exp(sums[:2], out=sums[:2]), sums[2:], mass[:-1][some]
        parts[some] = _lobatto(starts + mass[1:][some], left + right)
        falls *= falls
        shares[some] = share = np.minimum(falls * falls * falls + np.abs(misses), 1)
        np.multiply(share, parts[some] + starts * (share >= _WILD), out=errors[some])
    return parts, shares, errors


def _trimmed(mass: Array) -> tuple[Array, Array]:
    """An equally wide window of each row's one line, which holds all that is not faint; and where each starts."""
    faint = mass.T <= _FAINT / 2
    firsts, ends = faint.argmin(1) - _REACH - 1, len(mass) - faint[:, ::-1].argmin(1) + _REACH + 1
    count = min(int((ends - firsts).max()), len(mass))
    firsts = np.minimum(np.maximum(firsts, 0), len(mass) - count)
    return sliding_window_view(mass.T, count, 1)[np.arange(len(firsts)), firsts].T, firsts


class Lines:
    """The mass of each interval along the first axis, and what that may be off by. Interval `i` follows cell `i`."""

    @quiet
    def __init__(self, mass: Array) -> None:
        self.shape, self.firsts = mass.shape[2:], np.zeros((mass.shape[1], 1), int)
        """Of each row, the first cell that is kept."""
        if not self.shape:  # a grid of one unknown reaches far deeper than a query needs
            mass, self.firsts[:, 0] = _trimmed(mass)
        self.mass = np.ascontiguousarray(mass).reshape(-1, mass.shape[1], math.prod(self.shape))
        self.logs = _padded(np.log(np.maximum(self.mass, 1e-300)))
        parts, self.shares, self.errors = (
            each.reshape(-1, *self.mass.shape[1:]) for each in _intervals(self.mass, self.logs)
        )
        # A tail is summed from its own end, so that it loses no digits.
        self.below, self._above = _running(parts), _running(parts[::-1])
        self.whole = self.below[-1].sum(1)

    def tail(self, cell: Array, t: Array, stretch: Array, blur: Array) -> Tail:
        """From where each line meets a limit: `t` past a cell, give or take `blur`, at `stretch` cells to a unit."""
        path, intervals = (cell + t).reshape(len(cell), *self.shape), np.arange(len(self.shares))[:, None, None]
        cell = np.clip(cell - self.firsts, 0, len(intervals) - 1)  # where cells were left out, the ends are empty
        chances = _at(self.below, cell)
        starts, ends = _at(self.mass, cell), _at(self.mass, cell, 1)
        upper = (chances + t * starts).sum(1) > self.whole / 2
        if (side := upper[:, None]).any():
            chances = np.where(side, _at(self._above, len(intervals) - 1 - cell), chances)
        width = side - t  # from the limit to the end of its interval that is in the tail
        heights = np.exp(_evaluated(_coefficients(self.logs, cell), t + width * _NODES[:-1, None, None]))
        part = np.abs(width) * _lobatto(heights[0] + np.where(side, ends, starts), heights[1] + heights[2])
        part *= starts + ends > _FAINT
        chances += part
        chance = chances.sum(1) / self.whole

        @quiet
        def error() -> Array:
            within = (intervals < cell + side) != side
            errors = np.einsum("i...,i...->...", self.errors, within)
            errors += _at(self.shares, cell) * np.maximum(part, heights[0])
            # The sum across lines fails if their tails differ sharply, or if the limit's path over them has a kink.
            errors += chances * aliasing(chances.reshape(len(cell), *self.shape)).reshape(cell.shape)
            kinks = sum(_roughness(path, axis).reshape(cell.shape) for axis in range(1, path.ndim))
            errors += heights[0] * (blur + _KINK * kinks)
            return np.asarray(errors.sum(1) + np.abs(self.whole - 1) * chance)

        return Tail(chance, upper, (heights[0] * stretch).sum(1), error)


class Rising:
    """A quantity that rises along the lines. It has one row if the rows share it."""

    @quiet
    def __init__(self, lines: Lines, values: Array) -> None:
        self._lines, self._padded = lines, _padded(values.reshape(*values.shape[:2], -1))
        self._values = self._padded[_REACH:-_REACH]
        across = range(2, values.ndim)
        self._blur = np.ascontiguousarray(sum(_roughness(values, k) for k in (0, *across))).reshape(self._values.shape)
        # Where the lines' ends turn back, a limit that misses them all may yet pass between two.
        self._ends = np.stack([values[0], values[-1]], -1) * _OUTWARD
        self._reaches = self._ends.copy()
        for axis in range(1, values.ndim - 1):
            steps = np.diff(np.moveaxis(self._ends, axis, 0), axis=0)
            turns = (steps[:-1] >= 0) & (steps[1:] <= 0)
            np.moveaxis(self._reaches, axis, 0)[1:-1] += np.where(turns, steps[:-1] - steps[1:], 0)

    @quiet
    def tail(self, x: Array) -> Tail:
        """One limit that the rows share is met in the same places on each."""
        values, count = self._values, len(x)
        x = x[:1] if values.shape[1] == 1 and (x == x[0]).all() else x
        is_one_line = values[0].size == 1
        passed = values.ravel().searchsorted(x[:, None], "right") if is_one_line else (values <= x[:, None]).sum(0, "i")
        cell = np.clip(passed - 1, 0, len(values) - 2)
        start, curve = _at(values, cell), _coefficients(self._padded, cell)
        curve[0] = start - x[:, None]
        slopes = curve[1:] * np.arange(1, len(curve))[:, None, None]
        t = np.clip(curve[0] / (start - _at(values, cell, 1)), 0, 1)
        for _ in range(3):  # Newton's method
            slope, miss = _evaluated(slopes, t), _evaluated(curve, t)
            t = np.clip(t - miss / slope, 0, 1)
        inside = (passed > 0) & (passed < len(values))
        stretch, blur = np.where(inside, np.abs([1 / slope, (_at(self._blur, cell) + np.abs(miss)) / slope]), 0)
        cell, t = (np.broadcast_to(each, (count, cell.shape[1])) for each in (cell, np.where(inside, t, passed > 0)))
        tail, limits = self._lines.tail(cell, t, stretch, blur), x.reshape(-1, *[1] * (self._ends.ndim - 1)) * _OUTWARD
        hidden = ((self._ends <= limits) & (limits < self._reaches)).any(tuple(range(1, limits.ndim)))
        return tail._replace(error=lambda: np.where(hidden, np.inf, tail.error()))

    @functools.cached_property
    def _sorted(self) -> tuple[Array, Array]:
        """Some of the cells' values in order, about four to each step along a line; and about the mass up to each."""
        values = self._values
        if values.shape[2] == 1:
            return values[..., 0].T, self._lines.below[..., 0].T
        values, mass = (each.swapaxes(0, 1).reshape(each.shape[1], -1) for each in (values, self._lines.mass))
        order = values.argsort(1)
        ordered = mass.take(order[0], 1) if len(order) == 1 else np.take_along_axis(mass, order, 1)
        starts = np.arange(0, mass.shape[1], run := self._values.shape[2] // 4 + 1)
        middles = order[:, np.minimum(starts + run // 2, mass.shape[1] - 1)]
        return np.take_along_axis(values, middles, 1), np.cumsum(np.add.reduceat(ordered, starts, 1), 1)

    @quiet
    def rough_quantile(self, p: Array) -> Array:
        """Between the values at two cells, in proportion to their normal scores."""
        values, totals = self._sorted
        pair = np.maximum((totals < p[..., None] * totals[:, -1:]).sum(-1, "i"), 1) - np.array([[1], [0]])
        rows = np.arange(len(totals))
        low, high = values[rows % len(values), pair + self._lines.firsts[:, 0]]
        scores = special.ndtri(totals[rows, pair] / totals[:, -1])
        share = (special.ndtri(p) - scores[0]) / (scores[1] - scores[0])
        return np.asarray(np.where((share > 0) & (share < 1), low + share * (high - low), high))
