"""How a lattice knows whether it still holds the posterior, at the cost of a few dot products.

Three things can go wrong. The cells may be too coarse: then a sum with alternating signs, which is the difference
between two lattices of twice the step, is no longer near zero. Mass may lie beyond the lattice: then a face is heavy.
Or mass may appear far away: then a scout, one of a few points that are updated along with the cells, is heavy.
Each is judged for the mass, and for the first two moments of every unknown in its own units.
"""

import functools
import itertools
from typing import TypeAlias

import attrs
import numpy as np

from seqbayes.arrays import Array, quiet
from seqbayes.numerics.lattice import Lattice

ALIAS_LIMIT = 3e-5
"""For a smooth density the true error is far smaller. At a jump it is about this, which is within the promise."""
_LARGE, _ALIAS_LIMIT_IF_LARGE = 1_000_000, 8e-5  # near the cap, a margin is not worth a warning
FACE_LIMIT = 3e-6
_UNDERFLOW = -600.0  # masses are floored here, since exp is slow on what would be subnormal
_WITNESS_FALL = 10.0  # a row that makes a tail finite lowers it at the horizon by hundreds of nats
_DEEP, _LEAST_RISE, _RISE_SHARE = -30.0, 9.0, 1 / 6  # above that depth, the cells themselves show a new mode

Part: TypeAlias = tuple[slice | int, ...]


def along(axis: int, part: slice | int) -> Part:
    """The index that takes a part of one axis, and all of the others."""
    return (*[slice(None)] * axis, part)


@attrs.frozen(eq=False)
class Reading:
    """Each array has an entry for each row of a block."""

    log_total: Array
    means: Array
    sds: Array
    aliases: Array
    """The worst alternating sum, for each set of axes along which the sign alternates."""
    mass_alias: Array
    """The worst of those for the mass alone."""
    faces: Array
    """What may lie beyond each end of each axis: of the mass, and then of each unknown's highest moment."""
    error: Array
    fine: Array


@attrs.frozen(eq=False)
class Scouts:
    values: Array
    """A row for each unknown."""
    ceilings: Array
    """The log mass above which each one calls for a new lattice."""
    floors: Array
    """The last few are witnesses to an infinite integral, which holds until they fall below these."""
    rivals: int = 0
    """The first few sit on rival modes."""

    @classmethod
    def none(cls, unknowns: int) -> "Scouts":
        return cls(np.zeros((unknowns, 0)), np.zeros(0), np.zeros(0))

    def with_witnesses(self, values: Array, logs: Array) -> "Scouts":
        ceilings = np.r_[self.ceilings, np.full(len(logs), np.inf)]
        return Scouts(np.hstack([self.values, values]), ceilings, logs - _WITNESS_FALL, self.rivals)

    def content(self, logs: Array, log_total: Array) -> Array:
        """On which rows no scout has anything to report."""
        content: Array = np.max(logs - self.ceilings, axis=1, initial=-np.inf) < log_total
        if len(self.floors):
            content &= np.min(logs[:, -len(self.floors) :] - self.floors, axis=1) > log_total
        return content


@quiet
def stirring(levels: Array, troughs: Array) -> tuple[Array, Array]:
    """On which rows a scout has risen well off its lowest log mass so far, and those lows after each row.

    While the model suits the data, a scout's mass is a martingale, and rises by `r` nats with a chance under `exp(-r)`.
    One that does may be on the slope of a narrow mode which rises faster, as when outliers begin to agree.
    """
    lows = np.fmin(levels, troughs)
    for before, low in itertools.pairwise(lows):
        np.fmin(before, low, out=low)  # quicker than an accumulate down the columns
    risen = levels > lows * (1 - _RISE_SHARE)
    if risen.any():
        risen &= (lows < _DEEP) & (levels > lows + _LEAST_RISE)
    return np.asarray(risen.any(axis=1)), lows


@attrs.frozen(eq=False)
class Gauge:
    """Reads log masses that are laid out flat: the cells, and then the scouts."""

    lattice: Lattice
    centres: Array
    scales: Array
    """Moments are summed in these units, so that an offset of 1e9 costs no digits."""
    orders: tuple[int, ...]
    """The highest finite moment of each unknown."""
    scouts: Scouts

    @classmethod
    @quiet
    def around(cls, lattice: Lattice, log_mass: Array, orders: tuple[int, ...]) -> "Gauge":
        mass, heaviest = np.exp(np.maximum(log_mass - log_mass.max(), _UNDERFLOW)), np.argmax(log_mass)
        columns = [np.broadcast_to(values, lattice.shape) for values in lattice.points.values()]
        centres = np.array([values.flat[heaviest] for values in columns])
        spreads = [np.vdot(mass, np.abs(values - centre)) for values, centre in zip(columns, centres, strict=True)]
        scales = np.maximum(np.array(spreads) / mass.sum(), 1e-300)
        return cls(lattice, centres, scales, orders, Scouts.none(len(orders)))

    def with_scouts(self, scouts: Scouts) -> "Gauge":
        gauge = attrs.evolve(self, scouts=scouts)
        object.__setattr__(gauge, "_features", self._features)  # they are dear, and do not depend on the scouts
        return gauge

    @functools.cached_property
    def points(self) -> dict[str, Array]:
        """Where the likelihood is needed."""
        cells = self.lattice.points.items()
        return {
            name: np.concatenate([np.broadcast_to(values, self.lattice.shape).ravel(), scouts])
            for (name, values), scouts in zip(cells, self.scouts.values, strict=True)
        }

    @quiet
    def standard(self, values: list[Array] | Array) -> list[Array]:
        return [np.clip((v - c) / s, -1e140, 1e140) for v, c, s in zip(values, self.centres, self.scales, strict=True)]

    @quiet
    def log_moments(self, reading: Reading, values: Array | None = None) -> Array:
        """The log of how much more a point counts toward the moments than the mass: at each cell, or at values."""
        z = self.standard(list(self.lattice.points.values()) if values is None else values)
        units = np.where(np.isfinite(reading.sds[0]) & (reading.sds[0] > 0), reading.sds[0] / self.scales, 1.0)
        parts = (np.abs(each / unit) ** order for each, unit, order in zip(z, units, self.orders, strict=True) if order)
        return np.asarray(np.log1p(sum(parts, 0.0 * z[0])))

    @functools.cached_property
    def _features(self) -> tuple[list[tuple[Part, Array]], list[tuple[Part, Array]]]:
        """What to sum over each class of cells with the same parities, and over each face."""
        shape = self.lattice.shape
        z = [np.broadcast_to(each, shape) for each in self.standard(list(self.lattice.points.values()))]
        classes: list[tuple[Part, Array]] = []
        faces: list[tuple[Part, Array]] = []
        for parities in itertools.product((0, 1), repeat=len(shape)):
            part = tuple(slice(parity, None, 2) for parity in parities)
            first = np.array([each[part].ravel() for each in z])
            classes.append(((slice(None), *part), np.vstack([np.ones(first.shape[1]), first, first * first]).T))
        for axis, end in itertools.product(range(len(shape)), (0, -1)):
            face = along(axis, end)
            powers = [np.abs(each[face]).ravel() ** order for each, order in zip(z, self.orders, strict=True)]
            # A tail that has fallen this far over the lattice holds no more than a few such faces for every 8 cells.
            faces.append(((slice(None), *face), np.array([np.ones(len(powers[0])), *powers]).T * (1 + shape[axis] / 8)))
        return classes, faces

    @quiet
    def read(self, logs: Array) -> Reading:
        """From a row of log masses, not normalised, for each belief. A row that holds NaN is not fine."""
        rows, unknowns, size = len(logs), len(self.orders), self.lattice.size
        peak = logs[:, :size].max(axis=1)
        mass = logs[:, :size] - peak[:, None]
        mass = np.exp(np.maximum(mass, _UNDERFLOW, out=mass), out=mass).reshape(rows, *self.lattice.shape)
        classes, edges = (
            np.array([mass[part].reshape(rows, -1) @ features for part, features in parts]).swapaxes(0, 1)
            for parts in self._features
        )
        sums = _signs(unknowns) @ classes
        total = sums[:, :1, :1].copy()
        sums, edges = sums / total, edges / total
        plain, first, second = sums[..., :1], sums[..., 1 : 1 + unknowns], sums[..., 1 + unknowns :]
        mean, orders = first[:, :1], np.array(self.orders)
        variance = second[:, :1] - mean * mean
        # Rounding has swamped a variance that is tiny beside the mean's distance from the centre.
        variance = np.where(variance > 1e-6 * second[:, :1], variance, 0.0)
        unit = np.where(orders == 2, variance, 1.0)
        of_mean = np.abs(first - mean * plain) / np.sqrt(unit) * (orders > 0)
        of_sd = np.abs(second - 2 * mean * first + (mean * mean - variance) * plain) / (2 * unit) * (orders == 2)
        aliases = np.maximum(np.abs(plain), np.maximum(of_mean, of_sd)).max(axis=2)[:, 1:]
        edges[..., 1:] /= unit
        mass_alias = np.abs(plain[:, 1:, 0]).max(axis=1)
        log_total = peak + np.log(total[:, 0, 0])
        limit = _ALIAS_LIMIT_IF_LARGE if size > _LARGE else ALIAS_LIMIT
        fine = (aliases.max(axis=1) < limit) & (edges.max(axis=(1, 2)) < FACE_LIMIT)
        return Reading(
            log_total,
            np.where(orders > 0, self.centres + self.scales * mean[:, 0], np.nan),
            np.where(orders == 2, self.scales * np.sqrt(variance[:, 0]), np.where(orders == 1, np.inf, np.nan)),
            aliases,
            mass_alias,
            edges.reshape(rows, unknowns, 2, -1),
            mass_alias + edges[..., 0].sum(axis=1),
            fine & self.scouts.content(logs[:, size:], log_total),
        )


@functools.cache
def parity_patterns(unknowns: int) -> Array:
    """Every set of axes, as a row of flags, from the empty one on."""
    return np.array(list(itertools.product((0, 1), repeat=unknowns)))


@functools.cache
def _signs(unknowns: int) -> Array:
    patterns = parity_patterns(unknowns)
    return np.asarray((-1.0) ** (patterns @ patterns.T))
