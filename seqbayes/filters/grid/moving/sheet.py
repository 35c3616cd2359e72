"""Log masses on a box of cells whose sides lie along the unknowns, so that each unknown can be moved by itself."""

import functools
import math

import attrs
import numpy as np

from seqbayes.arrays import Array, Numbers
from seqbayes.filters.grid.moving.interpolation import interpolated
from seqbayes.filters.protocol import Record
from seqbayes.numerics.lattice import Axis, Bend, Lattice, Masses

FEWEST_CELLS = 24


@attrs.frozen(kw_only=True)
class BentAxis(Axis):
    """A coordinate for an unbounded unknown: even within `scale` of the centre, and logarithmic further out."""

    centre: float
    scale: float

    def value(self, u: Numbers) -> Numbers:
        return self.centre + self.scale * np.sinh(u)

    def coordinate(self, value: Numbers) -> Numbers:
        return np.arcsinh((value - self.centre) / self.scale)

    def log_stretch(self, u: Numbers) -> Numbers:
        return math.log(self.scale / 2) + np.logaddexp(u, -u)


@attrs.frozen
class Ruler:
    """Evenly spaced cells along one unknown's coordinate."""

    axis: Axis
    start: float
    step: float
    size: int

    @classmethod
    def spanning(cls, axis: Axis, low: float, high: float, step: float = math.inf) -> "Ruler":
        step = float(min(step, (high - low) / (FEWEST_CELLS - 1)))
        return cls(axis, float(low), step, math.ceil((high - low) / step - 1e-6) + 1)

    @property
    def end(self) -> float:
        return self.start + self.step * (self.size - 1)

    @property
    def is_bent(self) -> bool:
        return isinstance(self.axis, BentAxis)

    @property
    def support(self) -> Axis:
        """The axis without its bend."""
        return Axis(self.axis.name) if self.is_bent else self.axis

    @functools.cached_property
    def coordinates(self) -> Array:
        return self.start + self.step * np.arange(self.size)

    @functools.cached_property
    def values(self) -> Array:
        return np.asarray(self.axis.value(self.coordinates))

    @functools.cached_property
    def log_widths(self) -> Array:
        """The size of each cell, in the unknown's own units."""
        return np.asarray(np.full(self.size, math.log(self.step)) + self.axis.log_stretch(self.coordinates))

    def position(self, values: Numbers) -> Array:
        """How many cells along these values lie: NaN beyond a bound."""
        return np.asarray((self.axis.coordinate(values) - self.start) / self.step)

    def record(self) -> Record:
        axis = self.axis
        bend = {"centre": axis.centre, "scale": axis.scale} if isinstance(axis, BentAxis) else {}
        cells = {"start": self.start, "step": self.step, "count": self.size}
        return {"unknown": axis.name, "low": axis.low, "high": axis.high, **bend, **cells}

    @classmethod
    def from_record(cls, record: Record) -> "Ruler":
        axis = Axis(record["unknown"], record["low"], record["high"])
        if "centre" in record:
            axis = BentAxis(axis.name, centre=record["centre"], scale=record["scale"])
        return cls(axis, record["start"], record["step"], int(record["count"]))

    def subdivided(self, parts: int) -> "Ruler":
        return self if parts == 1 else Ruler(self.axis, self.start, self.step / parts, (self.size - 1) * parts + 1)


Box = tuple[Ruler, ...]


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(ruler.size for ruler in box)


def cells_in(box: Box) -> int:
    return math.prod(shape_of(box))


def along(values: Array, k: int, box: Box) -> Array:
    """One axis's values, shaped to broadcast over the box."""
    return values.reshape((-1,) + (1,) * (len(box) - 1 - k))


def points_of(box: Box) -> dict[str, Array]:
    return {ruler.axis.name: along(ruler.values, k, box) for k, ruler in enumerate(box)}


def log_volumes(box: Box) -> Numbers:
    return sum(along(ruler.log_widths, k, box) for k, ruler in enumerate(box))


def with_ruler(box: Box, k: int, ruler: Ruler) -> Box:
    return (*box[:k], ruler, *box[k + 1 :])


def resampled(logs: Array, source: Box, target: Box, masses: bool = True) -> Array:
    """Log masses, or else the logs of a plain function, carried over to other cells."""
    for k in sorted(range(len(source)), key=lambda k: target[k].size / source[k].size):  # shrink before growing
        if (old := source[k]) == (new := target[k]):
            continue
        if old.axis == new.axis:
            positions = (new.start - old.start + new.step * np.arange(new.size)) / old.step
            log_ratio: Numbers = math.log(new.step / old.step)
        else:
            positions = old.position(new.values)
            stretch = old.axis.log_stretch(old.start + old.step * positions)
            log_ratio = np.where(np.isfinite(positions), new.log_widths - math.log(old.step) - stretch, 0.0)
        logs = (interpolated(logs.swapaxes(k, -1), positions) + (log_ratio if masses else 0.0)).swapaxes(k, -1)
    return logs


def moments(mass: Array, values: Array) -> tuple[Numbers, Numbers]:
    """The mean and sd along the last axis."""
    values = np.clip(values, -1e150, 1e150)  # so that an empty cell times its square is still zero
    mean = mass @ values
    residuals = values - mean[..., None]
    return mean, np.sqrt(np.einsum("...i,...i,...i", mass, residuals, residuals))


@attrs.frozen(eq=False)
class Sheet:
    box: Box
    log_mass: Array
    """The masses sum to 1."""
    depth: float
    """How many nats under the peak the faces lie, at least."""

    @functools.cached_property
    def mass(self) -> Array:
        return np.exp(self.log_mass)

    @functools.cached_property
    def moments(self) -> list[tuple[float, float]]:
        """Each unknown's mean and sd."""
        axes = range(len(self.box))
        return [moments(self.mass.sum(tuple(j for j in axes if j != k)), self.box[k].values) for k in axes]

    def log_mass_on(self, box: Box) -> Array:
        return resampled(self.log_mass, self.box, box)

    def cropped(self) -> "Sheet":
        """Without the cells that the mass has left well behind."""
        sheet = self.within(self.depth, roomy=True)
        return self if sheet.log_mass.size > 0.7 * self.log_mass.size else sheet

    def within(self, depth: float, *, roomy: bool) -> "Sheet":
        """The cells down to a depth, and a margin."""
        window = []
        for cells in np.nonzero(self.log_mass > self.log_mass.max() - depth):
            margin = FEWEST_CELLS // 2 + int(np.ptp(cells)) // 3 if roomy else 3
            window.append(slice(max(int(cells.min()) - margin, 0), int(cells.max()) + margin + 1))
        logs = self.log_mass[tuple(window)]
        cuts = zip(self.box, window, logs.shape, strict=True)
        box = tuple(Ruler(r.axis, float(r.coordinates[cut.start]), r.step, size) for r, cut, size in cuts)
        return Sheet(box, logs.copy(), depth)

    def as_masses(self, depth: float) -> Masses:
        """The cells down to this depth."""
        sheet = self.within(depth, roomy=False)
        origin, steps, bends = zip(*map(_as_lattice_side, sheet.box), strict=True)
        axes, logs = tuple(ruler.support for ruler in sheet.box), sheet.log_mass
        return Masses(Lattice(axes, np.array(origin), np.diag(steps), logs.shape, bends), logs)


def _as_lattice_side(ruler: Ruler) -> tuple[float, float, Bend | None]:
    """The origin, step and bend of these cells."""
    axis, start = ruler.axis, ruler.start
    if isinstance(axis, BentAxis):
        return axis.centre, axis.scale * ruler.step, Bend(-start / ruler.step, 1 / ruler.step)
    return start, ruler.step, None


def box_around(masses: Masses) -> Box:
    """A box that holds the bulk of a lattice of any slant or bend, with about as many cells across it."""
    lattice, rulers = masses.lattice, []
    heavy = np.nonzero(masses.log_mass > masses.log_mass.max() - 15)
    values, across = lattice.values(heavy), max(int(np.ptp(cells)) for cells in heavy) + 2
    for axis in (Axis(axis.name, float(axis.low), float(axis.high)) for axis in lattice.axes):
        u = axis.coordinate(values[axis.name])
        low, high = u[np.isfinite(u)].min(), u[np.isfinite(u)].max()
        step = max((high - low) / across, 16 * np.spacing(abs(low)))
        rulers.append(Ruler.spanning(axis, low - step, high + step, step))
    return tuple(rulers)
