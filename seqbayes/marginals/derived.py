"""The distribution of an expression of the unknowns under a joint density.

It is cut into pieces on which the expression is monotone. A tail is then the mass of the pieces that lie wholly
in it, and of a part of each piece that straddles its limit.
"""

import functools
import math
from collections.abc import Callable

import attrs
import numpy as np

from seqbayes.arrays import Array, quiet
from seqbayes.errors import Answer
from seqbayes.expr import Expr
from seqbayes.marginals import integrals, thresholds
from seqbayes.marginals.densities import Density
from seqbayes.marginals.integrals import LineQuadrature, function_of, pool
from seqbayes.marginals.points import in_blocks, pick_evenly
from seqbayes.marginals.segments import Function, Segments, quartic, rise_of, slope_of, zero_fractions
from seqbayes.marginals.thresholds import LEVEL_POWER, NEGLIGIBLE, QUANTILE_MARGIN, SETTLED
from seqbayes.marginals.univariate import SKETCH_LEVELS, Integrated, Univariate

FAR_QUANTILE = (
    "a quantile so far out lies near the edge of what was computed, and may be off. Ask for a less extreme one."
)
_CHECKED = [2, 13, 30, 48, 61]  # spread over a sketch, but unevenly, so that no symmetry can flatter them all


class Pieces:
    """Segments on each of which a function is monotone. Sums come with a row for each group of lines."""

    @quiet
    def __init__(self, quadrature: LineQuadrature, level: int, function: Function) -> None:
        segments, trace = integrals.straighten(quadrature, level, function)
        self._function, mass = function, segments.mass
        rows = np.flatnonzero((mass > 0) & ~np.isnan(trace[2]))
        rows = rows[np.lexsort((segments.low[rows], segments.line[rows]))]
        self.segments, self.mass, trace = segments.take(rows), mass[rows], trace[:, rows]
        self.flat = ((trace[1] == trace[2]) & (trace[2] == trace[3])) | ~np.isfinite(trace).all(axis=0)
        self.trace = np.where(self.flat, trace[2], trace)
        self._close_gaps()
        self.least, self.most = np.minimum(self.trace[0], self.trace[4]), np.maximum(self.trace[0], self.trace[4])
        self.totals = self.segments.by_group(self.mass)

    def _close_gaps(self) -> None:
        """Pieces are read just inside their ends. Close the hairline gaps, in which the density would be zero."""
        before, after, rise = self.trace[4, :-1], self.trace[0, 1:], np.abs(self.trace[4] - self.trace[0])
        touching = (np.diff(self.segments.line) == 0) & (np.abs(after - before) < 1e-6 * (rise[1:] + rise[:-1]))
        meeting = np.where(self.flat[:-1], before, np.where(self.flat[1:], after, (before + after) / 2))[touching]
        before[touching] = after[touching] = meeting

    def _crossings(self, x: Array) -> tuple[Segments, Array, Array, Array]:
        """For sorted limits: the pieces that straddle one, which one, at what fraction, and their quartics."""
        first, last = np.searchsorted(x, self.least), np.searchsorted(x, self.most)
        rows = np.flatnonzero(last > first)
        counts = (last - first)[rows]
        columns = np.arange(counts.sum()) + np.repeat(first[rows] - np.cumsum(counts) + counts, counts)
        rows = np.repeat(rows, counts)
        trace = self.trace[:, rows]
        crossed, curve, limits = self.segments.take(rows), quartic(trace), x[columns]
        rises = limits - trace[0]

        def miss(fraction: Array, which: Array) -> Array:
            if len(crossed.direction) > 1:
                return np.asarray(rise_of(curve.take(which, axis=1), fraction) - rises[which])
            # One line has so few crossings that the function itself is as quick.
            part = crossed if len(which) == len(crossed) else crossed.take(which)
            return np.asarray(part.read(self._function, part.at(fraction)) - limits[which])

        return crossed, columns, zero_fractions(miss, trace[[0, 4]] - limits), curve

    @quiet
    def tail(self, x: Array, *, upper: bool) -> Array:
        crossed, columns, fraction, curve = self._crossings(x)
        before = (rise_of(curve, 1.0) > 0) != upper
        limit = crossed.at(fraction)
        low, high = np.where(before, [crossed.low, limit], [limit, crossed.high])
        part = attrs.evolve(crossed, low=low, high=high)
        whole = self.segments.by_group(self.mass, np.searchsorted(x, self.least if upper else self.most), len(x) + 1)
        whole = np.cumsum(whole[:, :0:-1], axis=1)[:, ::-1] if upper else np.cumsum(whole[:, :-1], axis=1)
        return np.asarray(whole + part.by_group(part.mass, columns, len(x)))

    @quiet
    def density(self, x: Array) -> Array:
        crossed, columns, fraction, curve = self._crossings(x)
        heights = np.exp(crossed.joint.log_density(crossed.index(crossed.at(fraction))))
        densities = heights * (crossed.high - crossed.low) / np.abs(slope_of(curve, fraction))
        return crossed.by_group(densities, columns, len(x))

    def pooled(self, sums: Callable[["Pieces", Array], Array], x: Array) -> Array:
        """A tail or the density over all the groups, at limits in any order."""
        limits, order = np.unique(x, return_inverse=True)
        return np.asarray(in_blocks(lambda block: sums(self, block).sum(axis=0), limits, 256) / self.totals.sum())[
            order
        ]


class Derived(Integrated):
    def __init__(self, joint: Density, expr: Expr) -> None:
        integrals.refuse_nan(joint, expr)
        self._joint, self._expr, self._function = joint, expr, function_of(expr)
        self._quadrature = LineQuadrature(joint, [expr], [], self._function, monotone=True)
        self._levels: dict[int, Pieces] = {}

    @functools.cached_property
    def _moments(self) -> tuple[Answer, Answer]:
        expr, plain = self._expr, integrals.is_plain(self._expr)
        quadrature = LineQuadrature(self._joint, [expr], [], self._function)
        mean, var = integrals.moments(quadrature, lambda scope: (self._function(scope), 0.0), plain=plain)
        finite = self._joint.orders.get(min(expr.names), 2) if plain and len(expr.names) == 1 else 2
        if finite == 0:  # infinite towards an open end, and undefined between two
            mean = Answer(sum(self.support()), quadrature.warnings)
        return mean, var if finite == 2 else Answer(math.inf, quadrature.warnings)

    def _level(self, level: int) -> Pieces:
        """Every answer gets its pieces here, and with them the warnings from when they were made."""
        if level not in self._levels:
            self._levels[level] = Pieces(self._quadrature, level, self._function)
        self.warnings += self._quadrature.warnings
        return self._levels[level]

    @property
    def _pieces(self) -> Pieces:
        return self._level(self._settled_level)

    @functools.cached_property
    def _settled_level(self) -> int:
        def attempt(level: int) -> tuple[int, float]:
            pieces = self._level(level)
            return level, pool(pieces.tail(np.unique(self.sketch()[_CHECKED]), upper=False), pieces.totals)[1].max()

        return self._quadrature.settle(attempt)

    @functools.cached_property
    def _smooth_level(self) -> int | None:
        """One whose densities add up smoothly. Lines that graze a contour, or meet it at a corner, never do."""
        for level in range(len(self._quadrature)):
            pieces = self._level(level)
            density, deviations = pool(pieces.density(np.unique(self.sketch()[_CHECKED])), pieces.totals)
            if deviations.max() <= SETTLED * density.max():
                return level
        return None

    def tail(self, x: Array, *, upper: bool) -> Array:
        return self._pieces.pooled(functools.partial(Pieces.tail, upper=upper), x).clip(0, 1)

    @quiet
    def density(self, x: Array) -> Array:
        """Cells crowd toward a bound but never reach it. In that last sliver, the density goes on as a power law."""
        density, sketch, pieces = self._inner_density(x), self.sketch(), self._level(0)
        spread = sketch[48] - sketch[16]
        for end, last, inward in zip(self.support(), (pieces.least.min(), pieces.most.max()), (1, -1), strict=True):
            near = max(thresholds.SLIVER_GAPS * abs(last - end), thresholds.THINNEST_SLIVER * spread)
            depth = inward * (x - end)
            if near < thresholds.THICKEST_SLIVER * spread and (sliver := (depth >= 0) & (depth < near)).any():
                first, second = self._inner_density(end + inward * near * np.array([1.0, 2.0]))
                if first and second:
                    power = np.log2(second / first)
                    density[sliver] = first * (depth[sliver] / near) ** (power if abs(power) > LEVEL_POWER else 0.0)
        return density

    def _inner_density(self, x: Array) -> Array:
        level = self._smooth_level
        return self._differenced(x) if level is None else self._level(level).pooled(Pieces.density, x)

    def _differenced(self, x: Array) -> Array:
        """The mean density over a short interval, which is shorter near the end of the range."""
        sketch, low, high = self.sketch(), self._pieces.least.min(), self._pieces.most.max()
        reach = np.minimum((sketch[48] - sketch[16] or high - low) / 50, np.minimum(x - low, high - x) / 8)
        above = self.tail(np.r_[x - reach, x + reach].clip(low, high), upper=True).reshape(2, -1)
        return np.where(reach > 0, (above[0] - above[1]) / (2 * reach), 0.0)

    def support(self) -> tuple[float, float]:
        corners = [self._function(corner) for corner in self._joint.corners(self._expr.names)]
        values = np.r_[corners, self._level(0).least.min(), self._level(0).most.max()]
        return float(np.nanmin(values)), float(np.nanmax(values))

    def sketch(self) -> Array:
        return self._sketched

    @functools.cached_property
    def _sketched(self) -> Array:
        pieces = self._level(0)
        values = pieces.trace[2, pick_evenly(pieces.mass, (np.arange(1024) + 0.5) / 1024)]
        return np.asarray(np.sort(values)[(SKETCH_LEVELS * 1024).astype(int)])

    def sample(self, n: int, rng: np.random.Generator) -> Array:
        draws = np.array(self._function(self._joint.draw(n, rng)), float)
        if (blank := np.isnan(draws)).any():  # with a negligible probability, which every answer leaves out
            draws[blank] = super().sample(int(blank.sum()), rng)
        return draws

    def chance(self, x: float) -> float:
        pieces = self._pieces
        return float(pieces.mass[pieces.flat & (pieces.least == x)].sum() / pieces.totals.sum())

    def mode(self) -> float:
        pieces = self._pieces
        if pieces.flat.any():  # a value with a probability of its own beats any density
            values, positions = np.unique(pieces.least[pieces.flat], return_inverse=True)
            if self.chance(atom := values[np.bincount(positions, pieces.mass[pieces.flat]).argmax()]) > NEGLIGIBLE:
                return float(atom)
        if self._smooth_level is None:
            self.warn("the density of this quantity is known only roughly, and so is its mode. Use the median.")
        return float(super().mode())

    def check_levels(self, levels: Array) -> None:
        tails = np.minimum(levels, 1 - levels)
        if tails[tails > 0].min(initial=math.inf) < QUANTILE_MARGIN * self._joint.unseen:
            self.warn(FAR_QUANTILE)


def of_expression(joint: Density, expr: Expr) -> Univariate:
    return integrals.stepwise(joint, expr) if integrals.is_stepwise(expr) else Derived(joint, expr)
