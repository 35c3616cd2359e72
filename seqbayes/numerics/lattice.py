"""Where a grid's cells are: evenly spaced in coordinates that have no bounds, and so no edge to fall off.

On such a lattice the plain sum of a smooth density is the trapezoid rule, whose error falls exponentially. Any smooth
change of variable keeps that true, so a lattice may be sheared along a ridge, or bent to reach a far tail.

An index becomes a value in three steps. Its `Axis` makes it an offset, the `Lattice` shears the offsets into
coordinates, and a `Transform` takes each coordinate into the support of its unknown.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeAlias

import attrs
import numpy as np
from scipy import special

from seqbayes.arrays import Array, Numbers, quiet

Index: TypeAlias = Sequence[Numbers] | Array
"""An entry for each axis."""

EIGHTH_DIFFERENCE = np.array([1.0, -8, 28, -56, 70, -56, 28, -8, 1])

LEAST_MARGIN = 1e-300
"""No cell is nearer to a bound than this, so that no formula meets the edge of its domain."""


class Conditional(Protocol):
    """A distribution given other unknowns. What `bind` returns first has a `support()`."""

    def bind(self, scope: Mapping[str, Numbers]) -> tuple[Any, Numbers]: ...


@attrs.frozen
class Transform:
    """One unknown's coordinate: itself if it is unbounded, the log of its distance from one bound, or else a probit."""

    name: str
    low: Numbers = -math.inf
    high: Numbers = math.inf
    within: Conditional | None = None
    """A prior whose support depends on earlier unknowns, and lies between `low` and `high`."""
    softness: float = 0.0
    """If it is not zero, the scale of a softplus: the coordinate is linear, and a log only this near a bound."""

    def given(self, earlier: Mapping[str, Numbers]) -> "Transform":
        """The transform at these values of the earlier unknowns. Its bounds may then be arrays."""
        if self.within is None:
            return self
        with np.errstate(all="ignore"):
            low, high = self.within.bind(earlier)[0].support()
        return Transform(self.name, np.fmax(low, self.low), np.fmin(high, self.high))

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
        if self.softness:
            length, middle = self._lengths
            ends = sum(special.log_expit(middle + side * u) for side, end in ((1, low), (-1, high)) if end)
            return math.log(-self.softness * math.expm1(-length)) + ends
        if low and high:
            return np.log(np.maximum(self.high - self.low, 0)) - (u * u + math.log(math.tau)) / 2
        return u if low else -u if high else 0.0

    def log_margin(self, inward: Numbers) -> Numbers:
        """The log of the distance from a bound that is too near for floats. `inward` is `u`, or `-u` at the top."""
        if self.softness:
            return math.log(self.softness) + self._lengths[1] + inward
        return np.log(self.high - self.low) + special.log_ndtr(inward) if all(self.bounded) else inward

    @property
    def _lengths(self) -> tuple[float, float]:
        """The distance between the bounds, and from a bound to the coordinate's zero, in units of the softness."""
        length = float(self.high - self.low) / self.softness
        return length, length / 2 if length < math.inf else 0.0

    def _margin(self, inward: Numbers) -> Numbers:
        """The distance from a bound."""
        if self.softness:
            length, middle = self._lengths
            return self.softness * (np.logaddexp(0, middle + inward) - np.logaddexp(0, middle + inward - length))
        return (self.high - self.low) * special.ndtr(inward) if all(self.bounded) else np.exp(inward)

    def _inward(self, margin: Numbers) -> Numbers:
        """The inverse of `_margin`."""
        if self.softness:
            (length, middle), margin = self._lengths, margin / self.softness
            return margin + np.log(np.expm1(-margin) / np.expm1(margin - length)) - middle
        return special.ndtri(margin / (self.high - self.low)) if all(self.bounded) else np.log(margin)


def _is_finite(bound: Numbers) -> bool:
    return math.isfinite(bound) if isinstance(bound, float) else bool(np.isfinite(bound).any())


def least_margin(bound: Numbers) -> Numbers:
    if isinstance(bound, float):
        return max(math.ulp(bound), LEAST_MARGIN)
    return np.maximum(np.spacing(np.abs(bound)), LEAST_MARGIN)


@attrs.frozen
class Bend:
    """A sinh map: cells are even within `scale` of the centre, and grow geometrically further out."""

    centre: float
    scale: float

    @quiet
    def offset(self, t: Numbers) -> Numbers:
        return self.centre + self.scale * np.sinh(t)

    def inverse(self, offset: Numbers) -> Numbers:
        return np.arcsinh((offset - self.centre) / self.scale)

    def log_stretch(self, t: Numbers) -> Numbers:
        return np.log(self.scale / 2) + np.logaddexp(t, -t)


@attrs.frozen(cache_hash=True)
class Axis:
    """Cells at the offsets `start + step * index`, or else where a bend takes those. An index may lie between cells.

    Unless its lattice is sheared or has an origin, the offset is the unknown's coordinate. Only then has an axis
    `values`, `log_widths` and a `position` of its own.
    """

    transform: Transform
    start: float
    step: float
    size: int
    bend: Bend | None = None

    @property
    def name(self) -> str:
        return self.transform.name

    @property
    def end(self) -> float:
        return self.start + self.step * (self.size - 1)

    @property
    def finest_step(self) -> float:
        return self.step * self.bend.scale if self.bend else self.step

    def offset(self, index: Numbers) -> Numbers:
        t = self.start + self.step * index
        return self.bend.offset(t) if self.bend else t

    def index(self, offset: Numbers) -> Numbers:
        return ((self.bend.inverse(offset) if self.bend else offset) - self.start) / self.step

    def log_step(self, index: Numbers) -> Numbers:
        """`log(d offset / d index)`"""
        return np.log(self.step) + (self.bend.log_stretch(self.start + self.step * index) if self.bend else 0.0)

    def value(self, index: Numbers) -> Array:
        return np.asarray(self.transform.value(self.offset(index)))

    def position(self, values: Numbers) -> Array:
        """The inverse of `value`: NaN beyond a bound."""
        return np.asarray(self.index(self.transform.coordinate(values)))

    def log_width(self, index: Numbers) -> Numbers:
        """The size of a cell there, in the unknown's own units."""
        return self.log_step(index) + self.transform.log_stretch(self.offset(index))

    @functools.cached_property
    def values(self) -> Array:
        return self.value(np.arange(self.size))

    @functools.cached_property
    def log_widths(self) -> Array:
        return np.full(self.size, self.log_width(np.arange(self.size)))

    def subdivided(self, parts: int) -> "Axis":
        return self if parts == 1 else attrs.evolve(self, step=self.step / parts, size=(self.size - 1) * parts + 1)


@attrs.frozen(cache_hash=True)
class Lattice:
    """The cell at `index` has the coordinates `origin + shear @ offsets(index)`. The shear's determinant is 1."""

    axes: tuple[Axis, ...]
    origin: Array = attrs.field(default=attrs.Factory(lambda self: np.zeros(self.ndim), True), eq=np.ndarray.tobytes)
    shear: Array = attrs.field(default=attrs.Factory(lambda self: np.eye(self.ndim), True), eq=np.ndarray.tobytes)

    @staticmethod
    @functools.lru_cache(maxsize=16)
    def chart(transforms: tuple[Transform, ...]) -> "Lattice":
        """A lattice whose index is the coordinates themselves."""
        return Lattice(tuple(Axis(transform, 0.0, 1.0, 1) for transform in transforms))

    def __getitem__(self, k: int) -> Axis:
        return self.axes[k]

    def with_axis(self, k: int, axis: Axis) -> "Lattice":
        return self if axis is self[k] else self.with_axes({k: axis})

    def with_axes(self, axes: Mapping[int, Axis]) -> "Lattice":
        return Lattice(tuple(axes.get(k, axis) for k, axis in enumerate(self.axes)), self.origin, self.shear)

    @property
    def transforms(self) -> tuple[Transform, ...]:
        return tuple(axis.transform for axis in self.axes)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(axis.name for axis in self.axes)

    @property
    def ndim(self) -> int:
        return len(self.axes)

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def cells(self) -> tuple[Array, ...]:
        """The index of every cell."""
        return np.indices(self.shape, float, sparse=True)

    @functools.cached_property
    def points(self) -> dict[str, Array]:
        """The value of each unknown at every cell."""
        return self.values(self.cells)

    def offsets(self, index: Index) -> list[Numbers]:
        return [axis.offset(i) for axis, i in zip(self.axes, index, strict=True)]

    def coordinates(self, index: Index) -> list[Numbers]:
        """Arrays that broadcast. They stay thin where the shear has zeros, which saves most of the arithmetic."""
        offsets = self.offsets(index)
        rows = zip(self.shear.tolist(), self.origin.tolist(), strict=True)
        return [_weighted_sum(row, offsets, start) for row, start in rows]

    def values(self, index: Index) -> dict[str, Numbers]:
        return self.values_of(self.coordinates(index))

    def values_of(self, coordinates: Sequence[Numbers]) -> dict[str, Numbers]:
        values: dict[str, Numbers] = {}
        for axis, u in zip(self.axes, coordinates, strict=True):
            values[axis.name] = axis.transform.given(values).value(u)
        return values

    def log_volume(self, index: Index, coordinates: Sequence[Numbers] = ()) -> Numbers:
        """The size of a cell there, in the unknowns' own units. Give its coordinates if they are at hand."""
        coordinates = coordinates or self.coordinates(index)
        values = self.values_of(coordinates) if any(axis.transform.within for axis in self.axes) else {}
        sides = zip(self.axes, index, coordinates, strict=True)
        return sum(axis.log_step(i) + axis.transform.given(values).log_stretch(u) for axis, i, u in sides)

    @quiet
    def index(self, values: Mapping[str, Numbers]) -> list[Numbers]:
        """The inverse of `values`."""
        starts = zip(self.transforms, self.origin, strict=True)
        shifts = [transform.given(values).coordinate(values[transform.name]) - start for transform, start in starts]
        return [axis.index(_weighted_sum(row, shifts)) for axis, row in zip(self.axes, self.unshear, strict=True)]

    @functools.cached_property
    def unshear(self) -> Array:
        return lower_inverse(self.shear)

    def values_at(self, index: Index) -> Array:
        """As `values`, with a row for each unknown."""
        return _rows(list(self.values(index).values()))

    def index_of(self, values: Array) -> Array:
        """The inverse of `values_at`."""
        return _rows(self.index(dict(zip(self.names, values, strict=True))))


def lower_inverse(matrix: Array) -> Array:
    """Pivoting would leave rounding where a lower triangular inverse has zeros, which is large when scales differ."""
    return np.linalg.inv(matrix.T).T


def _weighted_sum(weights: Sequence[float], terms: Sequence[Numbers], start: float = 0.0) -> Numbers:
    return sum([term if w == 1 else w * term for w, term in zip(weights, terms, strict=True) if w], start)


def _rows(columns: list[Numbers]) -> Array:
    return np.array(columns if len(set(map(np.shape, columns))) == 1 else np.broadcast_arrays(*columns))


@attrs.frozen(eq=False)
class Masses:
    """A distribution on a lattice: all that a query needs to know of a grid."""

    lattice: Lattice
    log_mass: Array
    """In the lattice's shape. The masses sum to 1."""
    depth: float = 0.0
    """How many nats under the peak the faces are known to lie, at least."""
    orders: dict[str, int] = attrs.field(factory=dict)
    """For an unknown with a tail too heavy to have a variance: 1 if it has a mean, and 0 if it has neither."""

    @functools.cached_property
    def mass(self) -> Array:
        return np.exp(self.log_mass)

    @functools.cached_property
    def moments(self) -> list[tuple[float, float]]:
        """Each unknown's mean and sd, on a lattice whose axes have values of their own."""
        every = range(self.lattice.ndim)
        return [moments(self.mass.sum(tuple(j for j in every if j != k)), self.lattice[k].values) for k in every]


def moments(mass: Array, values: Array) -> tuple[Numbers, Numbers]:
    """The mean and sd along the last axis."""
    values = np.minimum(np.maximum(values, -1e150), 1e150)  # so that an empty cell times its square is still zero
    mean = mass @ values
    residuals = values - mean[..., None]
    return mean, np.sqrt((mass * residuals * residuals).sum(-1))
