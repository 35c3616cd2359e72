"""Where a grid's cells are: evenly spaced in coordinates that have no bounds, and so no edge to fall off.

On such a lattice the plain sum of a smooth density is the trapezoid rule, whose error falls exponentially.
"""

import functools
import math
from collections.abc import Sequence

import attrs
import numpy as np
from scipy import special

from seqbayes.arrays import Array, Numbers
from seqbayes.dist.law import quiet
from seqbayes.dist.normal import NormalLaw
from seqbayes.expr import Scope


@attrs.frozen
class Axis:
    """One unknown's coordinate: itself if it is unbounded, the log of its distance from one bound, or else a probit."""

    name: str
    low: float = -math.inf
    high: float = math.inf

    @quiet
    def value(self, u: Numbers) -> Numbers:
        """It rises with the coordinate."""
        if math.isinf(self.high):
            return u if math.isinf(self.low) else self.low + np.exp(u)
        if math.isinf(self.low):
            return self.high - np.exp(-u)
        margin = (self.high - self.low) * special.ndtr(-np.abs(u))
        return np.where(u < 0, self.low + margin, self.high - margin)

    @quiet
    def coordinate(self, value: Numbers) -> Numbers:
        """Infinite at a bound, and NaN beyond it."""
        under, over = value - self.low, self.high - value
        if math.isinf(self.high):
            return value if math.isinf(self.low) else np.log(under)
        if math.isinf(self.low):
            return -np.log(over)
        return np.where(under < over, 1, -1) * special.ndtri(np.minimum(under, over) / (self.high - self.low))

    def log_stretch(self, u: Numbers) -> Numbers:
        """`log(d value / d u)`"""
        if math.isinf(self.high):
            return 0.0 if math.isinf(self.low) else u
        return -u if math.isinf(self.low) else math.log(self.high - self.low) + NormalLaw(0.0, 1.0).log_pdf(u)


@attrs.frozen(eq=False, slots=False)
class Lattice:
    """The cell at `index` has the coordinates `origin + basis @ index`. An index may lie between cells."""

    axes: tuple[Axis, ...]
    origin: Array
    basis: Array
    shape: tuple[int, ...]

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(axis.name for axis in self.axes)

    def coordinates(self, index: Sequence[Numbers]) -> list[Numbers]:
        """Arrays that broadcast. They stay thin where the basis has zeros, which saves most of the arithmetic."""
        return [
            start + sum(step * i for step, i in zip(steps, index, strict=True) if step)
            for start, steps in zip(self.origin, self.basis, strict=True)
        ]

    def values(self, index: Sequence[Numbers]) -> dict[str, Numbers]:
        return {axis.name: axis.value(u) for axis, u in zip(self.axes, self.coordinates(index), strict=True)}

    def log_volume(self, index: Sequence[Numbers]) -> Numbers:
        """The size of a cell there, in the unknowns' own units."""
        stretch = sum(axis.log_stretch(u) for axis, u in zip(self.axes, self.coordinates(index), strict=True))
        return stretch + np.linalg.slogdet(self.basis)[1]

    def index(self, values: Scope) -> list[Numbers]:
        """The inverse of `values`."""
        offsets = [axis.coordinate(values[axis.name]) - o for axis, o in zip(self.axes, self.origin, strict=True)]
        return [sum(w * u for w, u in zip(row, offsets, strict=True) if w) for row in np.linalg.inv(self.basis)]

    @property
    def cells(self) -> tuple[Array, ...]:
        """The index of every cell."""
        return np.indices(self.shape, float, sparse=True)

    @functools.cached_property
    def points(self) -> dict[str, Array]:
        """The value of each unknown at every cell."""
        return self.values(self.cells)


@attrs.frozen(eq=False, slots=False)
class Masses:
    """A distribution on a lattice: all that a query needs to know of a grid."""

    lattice: Lattice
    log_mass: Array
    """In the lattice's shape. The masses sum to 1."""

    @functools.cached_property
    def mass(self) -> Array:
        return np.exp(self.log_mass)
