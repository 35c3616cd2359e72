"""Integrals over a joint density, of functions with jumps and kinks.

Counting the cells on each side of a boundary is crude. Instead, parallel lines are laid across the boundary and cut
exactly where they meet it. Gauss's rule is accurate on each piece, and a line's total varies smoothly from one line to
the next, so the plain sum over lines is accurate too. Interleaved groups of lines show how accurate.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Self, TypeAlias

import attrs
import numpy as np

from seqbayes.arrays import Array, Numbers, quiet
from seqbayes.expr import Scope
from seqbayes.marginals.densities import Density
from seqbayes.marginals.points import pick_evenly
from seqbayes.marginals.thresholds import CUT_RESOLUTION, INSET, MOST_TRIED, STEEPEST, TINY
from seqbayes.numerics.roots import find_root

Function: TypeAlias = Callable[[Scope], Numbers]

_GAUSS = 0.5 + math.sqrt(0.15) * np.array([[-1.0], [0.0], [1.0]])
_GAUSS_WEIGHTS = np.array([[5.0], [8.0], [5.0]]) / 18
_TO_QUARTIC = np.linalg.inv(np.vander(np.r_[0, _GAUSS[:, 0], 1], increasing=True))
_GOLDEN = (math.sqrt(5) - 1) / 2


@attrs.frozen(eq=False, slots=False)
class Segments:
    """Segment `k` holds the indices `origins[:, line[k]] + direction * s`, for `s` from `low[k]` to `high[k]`."""

    joint: Density
    origins: Array
    direction: Array
    line_groups: Array
    line: Array
    low: Array
    high: Array

    def __len__(self) -> int:
        return len(self.line)

    def take(self, rows: Array) -> Self:
        lines = (self.joint, self.origins, self.direction, self.line_groups)  # `evolve` is too slow for a search
        return type(self)(*lines, self.line[rows], self.low[rows], self.high[rows])

    def joined(self, others: Sequence["Segments"]) -> Self:
        """With more segments of the same lines."""
        parts: list[Segments] = [self, *others]
        line, low, high = map(np.concatenate, zip(*((s.line, s.low, s.high) for s in parts), strict=True))
        return attrs.evolve(self, line=line, low=low, high=high)

    def index(self, s: Array) -> list[Array]:
        return [origin[self.line] + step * s for origin, step in zip(self.origins, self.direction, strict=True)]

    def at(self, fractions: Numbers) -> Array:
        return np.asarray(self.low + (self.high - self.low) * fractions)

    def read(self, function: Function, s: Array) -> Array:
        return np.broadcast_to(function(self.joint.values(self.index(s))), s.shape)

    @property
    def ends(self) -> Array:
        inset = np.minimum(INSET, (self.high - self.low) / 100)
        return np.array([self.low + inset, self.high - inset])

    @property
    def nodes(self) -> Array:
        """Gauss's three, in rows."""
        return self.at(_GAUSS)

    def trace(self, function: Function) -> Array:
        """The function at one end, at the nodes and at the other end: five rows."""
        first, last = self.ends
        return self.read(function, np.vstack([first, self.nodes, last]))

    @functools.cached_property
    def weights(self) -> Array:
        """One for each node. They are in proportion to probability."""
        density = np.exp(self.joint.log_density(self.index(self.nodes)))
        return np.asarray(density * _GAUSS_WEIGHTS * (self.high - self.low))

    @functools.cached_property
    def mass(self) -> Array:
        exact = self.joint.exact_mass(self.low, self.high)
        return self.weights.sum(axis=0) if exact is None else exact

    @property
    @quiet
    def fall(self) -> Array:
        """About how many nats the density changes by along each. A bend is harder to integrate, and counts double."""
        first, middle, last = np.log(self.weights / _GAUSS_WEIGHTS)
        change = np.abs(last - first) + 2 * np.abs(first + last - 2 * middle)
        return np.asarray(np.nan_to_num(change, posinf=0) / np.ptp(_GAUSS))

    @property
    def groups(self) -> Array:
        return np.asarray(self.line_groups[self.line])

    def by_group(self, terms: Array, column: Numbers = 0, columns: int = 1) -> Array:
        """The sum of a term from each segment: a row for each group of lines, and the column that the term names."""
        count = 2 ** (len(self.direction) - 1)
        return np.bincount(self.groups * columns + column, terms, count * columns).reshape(count, columns)

    def split(self, parts: Array) -> Self:
        """Each segment in so many equal parts."""
        parent = np.repeat(np.arange(len(self)), parts)
        order = np.arange(len(parent)) - (np.cumsum(parts) - parts)[parent]
        whole, parts = self.take(parent), parts[parent]
        return attrs.evolve(whole, low=whole.at(order / parts), high=whole.at((order + 1) / parts))

    def parts_for_tail(self, matters: Numbers) -> Array:
        """How to `split` those that matter. They are as long as the body allows, which is too long for a steep tail."""
        return np.where(matters, self.fall // STEEPEST + 1, 1).clip(max=16).astype(int)

    def for_tails(self) -> Self:
        return self.split(self.parts_for_tail(self.mass > 1e-4 * TINY * self.mass.sum()))

    def _cut_at(self, rows: Array, s: Array) -> Self:
        high = self.high.copy()
        high[rows] = s
        line, low, high = np.r_[self.line, self.line[rows]], np.r_[self.low, s], np.r_[high, self.high[rows]]
        return attrs.evolve(self, line=line, low=low, high=high)

    @quiet
    def cut_at_zeros(self, function: Function) -> Self:
        """The segments, cut where a function that is monotone on each changes sign."""
        ends = self.ends
        values = self.read(function, ends)
        rows = np.flatnonzero(np.sign(values[0]) * np.sign(values[1]) < 0)
        if not len(rows):
            return self

        def value(s: Array, which: Array) -> Array:
            return self.take(rows[which]).read(function, s)

        return self._cut_at(rows, find_root(value, ends[:, rows], values[:, rows], resolution=CUT_RESOLUTION))

    @quiet
    def cut_at_turns(self, function: Function) -> Self:
        """The segments, cut where a smooth function turns from rising to falling or back."""
        curve = quartic(self.trace(function))
        slopes = np.array([curve[1], slope_of(curve, 1.0)])
        rows = np.flatnonzero(np.sign(slopes[0]) * np.sign(slopes[1]) < 0)
        if not len(rows):
            return self
        turns = zero_fractions(lambda u, which: slope_of(curve.take(rows[which], axis=1), u), slopes[:, rows])
        return self._cut_at(rows, self.take(rows).at(turns))


def zero_fractions(function: Callable[[Array, Array], Array], values: Array) -> Array:
    """How far along each segment a function is zero, given its values at the two ends."""
    return find_root(function, np.indices(values.shape, float)[0], values, resolution=CUT_RESOLUTION)


def quartic(trace: Array) -> Array:
    """The coefficients of the polynomial through a trace, less its first value, in the fraction of the segment."""
    return np.asarray(_TO_QUARTIC @ (trace - trace[0]))


def rise_of(curve: Array, u: Numbers) -> Array:
    return np.asarray(u * (curve[1] + u * (curve[2] + u * (curve[3] + u * curve[4]))))


def slope_of(curve: Array, u: Numbers) -> Array:
    return np.asarray(curve[1] + u * (2 * curve[2] + u * (3 * curve[3] + u * 4 * curve[4])))


def lay_lines(joint: Density, functions: Sequence[Function], most: int) -> Iterator[Callable[[], Segments]]:
    """Ways to cover the density with lines that cross these functions' contours, each with more lines than the last.

    The last has at most about `most` segments, which bounds the time that any answer takes.
    """
    dimensions = joint.mass.ndim
    if dimensions == 1:
        yield functools.partial(_lines, joint, np.ones(1), 1 / math.ceil(4 * joint.sharpness - 1e-9 or 1), 1)
        return
    direction = _direction(joint, functions)
    cells = max(float(np.count_nonzero(joint.live)), joint.mass.size / MOST_TRIED)
    length = max(min(0.7 / joint.sharpness, 2.0), (4 * cells / most) ** (1 / dimensions))
    segments = cells / length**dimensions
    refinements = [2, 8, 32, 128] if dimensions == 2 else [1, 2, 4, 8]
    refinements = [c for c in refinements if segments * c ** (dimensions - 1) <= 1.01 * most]
    for refinement in refinements:
        yield functools.partial(_lines, joint, direction, length, refinement)


def _lines(joint: Density, direction: Array, length: float, refinement: int) -> Segments:
    """Segments of this length, on lines that are `refinement` times closer together than that."""
    shape, main = np.array(joint.mass.shape), int(np.abs(direction).argmax())
    across = np.arange(len(shape)) != main
    offsets, groups = _offsets((shape + np.abs(direction) * shape[main])[across] / 2, length / refinement)
    origins = np.zeros((len(shape), len(groups)))
    origins[across] = (shape - 1 - direction * (shape[main] - 1))[across, None] / 2 + offsets
    # Each line is tried only from where it enters the lattice, which may be far longer than it is wide.
    entries, exits = np.sort((np.array([0 * shape - 2, shape + 1])[..., None] - origins) / direction[:, None], axis=0)
    first = np.ceil((entries.max(axis=0) + 0.5) / length - 0.5).clip(0)
    last = np.floor((exits.min(axis=0) + 0.5) / length - 0.5).clip(max=math.ceil(shape[main] / length) - 1)
    counts = (last - first + 1).clip(0).astype(int)
    line = np.repeat(np.arange(len(groups)), counts)
    starts = (np.arange(len(line)) - (np.cumsum(counts) - counts - first)[line]) * length - 0.5
    near = joint.live
    for axis in range(len(shape)):  # a segment whose middle is just outside may still reach in
        near = np.pad(near, [(2, 2) if other == axis else (0, 0) for other in range(len(shape))])
        near = near | np.roll(near, 1, axis) | np.roll(near, -1, axis)
    middles = (origin[line] + step * (starts + length / 2) for origin, step in zip(origins, direction, strict=True))
    cells = tuple(np.clip(at + 2.5, 0, size + 3).astype(np.intp) for at, size in zip(middles, shape, strict=True))
    return Segments(joint, origins, direction, groups, line, starts, starts + length).take(near[cells])


def _offsets(reach: Array, spacing: float) -> tuple[Array, Array]:
    """Evenly spaced places for lines, within a reach each way of the centre, and the interleaved group of each."""
    if not len(reach):
        return np.zeros((0, 1)), np.zeros(1, int)
    count = math.ceil(np.linalg.norm(reach) / spacing) + 1
    steps = np.indices([2 * count] * len(reach)).reshape(len(reach), -1)
    offsets = spacing * (steps - count + _GOLDEN)
    if len(reach) == 2:  # turned by an irrational slope, the lines fall into no rows along any edge
        offsets = np.array([[1, _GOLDEN], [-_GOLDEN, 1]]) @ offsets / math.hypot(1, _GOLDEN)
    inside = (np.abs(offsets) <= reach[:, None] + spacing).all(axis=0)
    return offsets[:, inside], 2 ** np.arange(len(reach)) @ (steps[:, inside] % 2)


@quiet
def _direction(joint: Density, functions: Sequence[Function]) -> Array:
    """The direction that least often runs along a contour, scaled so that its largest component is 1."""
    dimensions = joint.mass.ndim
    cells = np.unravel_index(pick_evenly(np.sqrt(joint.mass).ravel(), (np.arange(96) + 0.5) / 96), joint.mass.shape)
    shifts = np.concatenate([np.eye(dimensions), -np.eye(dimensions)], axis=1)[:, :, None] * 0.01
    scope = joint.values(list(np.array(cells)[:, None] + shifts))
    values = np.hstack([np.broadcast_to(function(scope), (2 * dimensions, 96)) for function in functions])
    normals = values[:dimensions] - values[dimensions:]
    normals = normals / np.abs(normals).max(axis=0)
    normals = normals[:, np.isfinite(normals).all(axis=0)]
    normals = normals / np.linalg.norm(normals, axis=0)
    turn = np.arange(48 if dimensions == 2 else 200) + 0.5
    if dimensions == 2:
        candidates = np.array([np.cos(turn * math.pi / len(turn)), np.sin(turn * math.pi / len(turn))])
    else:  # a spiral over half a sphere
        height, angle = turn / len(turn), 2 * math.pi * _GOLDEN * turn
        candidates = np.vstack([np.sqrt(1 - height**2) * [np.cos(angle), np.sin(angle)], height])
    best = candidates[:, (1 / (np.square(candidates.T @ normals) + 0.01)).sum(axis=1).argmin()]
    return np.asarray(best / best[np.abs(best).argmax()])
