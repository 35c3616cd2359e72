"""Where a grid's cells are: evenly spaced in coordinates that have no bounds, and so no edge to fall off.

On such a lattice the plain sum of a smooth density is the trapezoid rule, whose error falls exponentially. Any smooth
change of variable keeps that true, so a lattice may be sheared along a ridge, or bent to reach a far tail.
"""

import functools
import math
from collections.abc import Sequence

import attrs
import numpy as np
from scipy import special

from seqbayes.arrays import Array, Numbers, quiet
from seqbayes.dist import Distribution
from seqbayes.dist.normal import NormalLaw
from seqbayes.expr import Scope

LEAST_MARGIN = 1e-300
"""No cell is nearer to a bound than this, so that no formula meets the edge of its domain."""


@attrs.frozen
class Axis:
    """One unknown's coordinate: itself if it is unbounded, the log of its distance from one bound, or else a probit."""

    name: str
    low: Numbers = -math.inf
    high: Numbers = math.inf
    within: Distribution | None = None
    """A prior whose support depends on earlier unknowns, and lies between `low` and `high`."""
    knee: float = 0.0
    """If it is not zero, the coordinate is the unknown in this unit, and turns into a log only this near a bound."""

    def given(self, earlier: Scope) -> "Axis":
        """The axis at these values of the earlier unknowns. Its bounds may then be arrays."""
        if self.within is None:
            return self
        with np.errstate(all="ignore"):
            low, high = self.within.bind(earlier)[0].support()
        return Axis(self.name, np.fmax(low, self.low), np.fmin(high, self.high))

    @functools.cached_property
    def bounded(self) -> tuple[bool, bool]:
        return _is_finite(self.low), _is_finite(self.high)

    @quiet
    def value(self, u: Numbers) -> Numbers:
        """It rises with the coordinate, and never rounds to a bound."""
        match self.bounded:
            case False, False:
                return u
            case True, False:
                return self.low + np.maximum(self._margin(u), least_margin(self.low))
            case False, True:
                return self.high - np.maximum(self._margin(-u), least_margin(self.high))
        margin = self._margin(-np.abs(u))
        under, over = np.maximum(margin, least_margin(self.low)), np.maximum(margin, least_margin(self.high))
        return np.where(u < 0, self.low + under, self.high - over)

    @quiet
    def coordinate(self, value: Numbers) -> Numbers:
        """Infinite at a bound, and NaN beyond it."""
        under, over = value - self.low, self.high - value
        match self.bounded:
            case False, False:
                return value
            case True, False:
                return self._inward(under)
            case False, True:
                return -self._inward(over)
        return np.where(under < over, 1, -1) * self._inward(np.minimum(under, over))

    @quiet
    def log_stretch(self, u: Numbers) -> Numbers:
        """`log(d value / d u)`"""
        low, high = self.bounded
        if self.knee:
            knees, middle = self._knees
            ends = sum(special.log_expit(middle + side * u) for side, end in ((1, low), (-1, high)) if end)
            return math.log(-self.knee * math.expm1(-knees)) + ends
        if low and high:
            return np.log(np.maximum(self.high - self.low, 0)) + NormalLaw(0.0, 1.0).log_pdf(u)
        return u if low else -u if high else 0.0

    def log_margin(self, inward: Numbers) -> Numbers:
        """The log of the distance from a bound that is too near for floats. `inward` is `u`, or `-u` at the top."""
        if self.knee:
            return math.log(self.knee) + self._knees[1] + inward
        return np.log(self.high - self.low) + special.log_ndtr(inward) if all(self.bounded) else inward

    @property
    def _knees(self) -> tuple[float, float]:
        """How many there are between the bounds, and from a bound to the coordinate's zero."""
        knees = float(self.high - self.low) / self.knee
        return knees, knees / 2 if knees < math.inf else 0.0

    def _margin(self, inward: Numbers) -> Numbers:
        """The distance from a bound."""
        if self.knee:
            knees, middle = self._knees
            return self.knee * (np.logaddexp(0, middle + inward) - np.logaddexp(0, middle + inward - knees))
        return (self.high - self.low) * special.ndtr(inward) if all(self.bounded) else np.exp(inward)

    def _inward(self, margin: Numbers) -> Numbers:
        """The inverse of `_margin`."""
        if self.knee:
            (knees, middle), margin = self._knees, margin / self.knee
            return margin + np.log(np.expm1(-margin) / np.expm1(margin - knees)) - middle
        return special.ndtri(margin / (self.high - self.low)) if all(self.bounded) else np.log(margin)


def _is_finite(bound: Numbers) -> bool:
    return math.isfinite(bound) if isinstance(bound, float) else bool(np.isfinite(bound).any())


def least_margin(bound: Numbers) -> Numbers:
    if isinstance(bound, float):
        return max(math.ulp(bound), LEAST_MARGIN)
    return np.maximum(np.spacing(np.abs(bound)), LEAST_MARGIN)


@attrs.frozen
class Bend:
    """Cells that are even around the index `middle`, and further out grow by a factor of e in every `length` cells."""

    middle: float
    length: float

    @quiet
    def offset(self, index: Numbers) -> Numbers:
        return self.length * np.sinh((index - self.middle) / self.length)

    def index(self, offset: Numbers) -> Numbers:
        return self.middle + self.length * np.arcsinh(offset / self.length)

    @quiet
    def log_stretch(self, index: Numbers) -> Numbers:
        return np.log(np.cosh((index - self.middle) / self.length))


@attrs.frozen(eq=False)
class Lattice:
    """The cell at `index` has the coordinates `origin + basis @ offsets(index)`. An index may lie between cells."""

    axes: tuple[Axis, ...]
    origin: Array
    basis: Array
    shape: tuple[int, ...]
    bends: tuple[Bend | None, ...] = attrs.field(default=attrs.Factory(lambda self: (None,) * len(self.axes), True))

    @classmethod
    def chart(cls, axes: tuple[Axis, ...]) -> "Lattice":
        """A lattice whose index is the coordinates themselves."""
        return cls(axes, np.zeros(len(axes)), np.eye(len(axes)), (1,) * len(axes))

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(axis.name for axis in self.axes)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def offsets(self, index: Sequence[Numbers]) -> list[Numbers]:
        """The index itself, unless the lattice is bent."""
        return [bend.offset(i) if bend else i for bend, i in zip(self.bends, index, strict=True)]

    def coordinates(self, index: Sequence[Numbers]) -> list[Numbers]:
        """Arrays that broadcast. They stay thin where the basis has zeros, which saves most of the arithmetic."""
        offsets = self.offsets(index)
        return [
            sum([step * i for step, i in zip(steps, offsets, strict=True) if step], start)
            for start, steps in zip(self.origin.tolist(), self.basis.tolist(), strict=True)
        ]

    def values(self, index: Sequence[Numbers]) -> dict[str, Numbers]:
        return self.values_of(self.coordinates(index))

    def values_of(self, coordinates: Sequence[Numbers]) -> dict[str, Numbers]:
        values: dict[str, Numbers] = {}
        for axis, u in zip(self.axes, coordinates, strict=True):
            values[axis.name] = axis.given(values).value(u)
        return values

    def log_volume(self, index: Sequence[Numbers], coordinates: Sequence[Numbers] = ()) -> Numbers:
        """The size of a cell there, in the unknowns' own units. Give its coordinates if they are at hand."""
        coordinates = coordinates or self.coordinates(index)
        values = self.values_of(coordinates) if any(axis.within for axis in self.axes) else {}
        parts = [axis.given(values).log_stretch(u) for axis, u in zip(self.axes, coordinates, strict=True)]
        parts += [bend.log_stretch(i) for bend, i in zip(self.bends, index, strict=True) if bend]
        return sum(parts, self._log_determinant)

    @quiet
    def index(self, values: Scope) -> list[Numbers]:
        """The inverse of `values`."""
        starts = zip(self.axes, self.origin, strict=True)
        shifts = [axis.given(values).coordinate(values[axis.name]) - start for axis, start in starts]
        offsets = [sum(w * u for w, u in zip(row, shifts, strict=True) if w) for row in self._inverse]
        return [bend.index(offset) if bend else offset for bend, offset in zip(self.bends, offsets, strict=True)]

    @functools.cached_property
    def _inverse(self) -> Array:
        # Pivoting would leave rounding where a triangular inverse has zeros, and that is large when scales differ.
        upper = any(any(row[k + 1 :]) for k, row in enumerate(self.basis.tolist()))
        return np.linalg.inv(self.basis) if upper else np.linalg.inv(self.basis.T).T

    @functools.cached_property
    def _log_determinant(self) -> float:
        return float(np.linalg.slogdet(self.basis.T)[1])

    @property
    def cells(self) -> tuple[Array, ...]:
        """The index of every cell."""
        return np.indices(self.shape, float, sparse=True)

    @functools.cached_property
    def points(self) -> dict[str, Array]:
        """The value of each unknown at every cell."""
        return self.values(self.cells)


@attrs.frozen(eq=False)
class Masses:
    """A distribution on a lattice: all that a query needs to know of a grid."""

    lattice: Lattice
    log_mass: Array
    """In the lattice's shape. The masses sum to 1."""
    orders: dict[str, int] = attrs.field(factory=dict)
    """For an unknown with a tail too heavy to have a variance: 1 if it has a mean, and 0 if it has neither."""

    @functools.cached_property
    def mass(self) -> Array:
        return np.exp(self.log_mass)
