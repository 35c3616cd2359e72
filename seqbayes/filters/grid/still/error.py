"""How a lattice knows whether it still holds the posterior, at the cost of a few dot products.

Three things can go wrong. The cells may be too coarse: then a sum with alternating signs, which is the difference
between two lattices of twice the step, is no longer near zero. Mass may lie beyond the lattice: then a face is heavy.
Or mass may appear far away: then a probe, one of a few points that are updated along with the cells, is heavy.
Each is judged for the mass, and for the first two moments of every unknown in its own units. That includes any unknowns
that are not on the lattice, but have been integrated out at each of its cells: the inner ones.
"""

import functools
import itertools
from collections.abc import Iterable
from typing import TypeAlias

import attrs
import numpy as np

from seqbayes.arrays import Array, Numbers, dot, quiet
from seqbayes.filters.grid.still import thresholds
from seqbayes.likelihoods import Moments
from seqbayes.numerics.lattice import Lattice

_UNDERFLOW = -600.0  # masses are floored here, since exp is slow on what would be subnormal

Part: TypeAlias = tuple[slice | int, ...]


def along(axis: int, part: slice | int) -> Part:
    """The index that takes a part of one axis, and all of the others."""
    return (*[slice(None)] * axis, part)


@attrs.frozen(eq=False)
class Estimate:
    """The moments on a lattice, and their error. Each array has an entry for each row of a block."""

    log_total: Array
    heights: Array
    """The cells' masses, in proportion to the heaviest."""
    total: Array
    """Of those."""
    means: Array
    sds: Array
    aliases: Array
    """The worst alternating sum, for each set of axes along which the sign alternates."""
    mass_alias: Array
    """The worst of those for the mass alone."""
    faces: Array
    """What may lie beyond each end of each axis: of the mass, and then of each unknown's highest moment."""
    error: Array
    accurate: Array
    inner_units: Moments | None = None
    """A centre and a scale for each inner unknown."""
    inner_moments: Moments | None = None

    def masses(self, rows: slice) -> Array:
        """Normalised, and zero where they were floored."""
        masses = self.heights[rows] - np.exp(_UNDERFLOW)
        masses *= (1 / self.total[rows]).reshape(-1, *[1] * (masses.ndim - 1))
        return np.asarray(masses)

    @property
    def is_shapeless(self) -> bool:
        """Whether the cells are so coarse that the posterior's shape is not known yet."""
        return not self.mass_alias[0] < thresholds.SHAPELESS_ALIAS


@attrs.frozen(eq=False)
class Probes:
    values: Array
    """A row for each unknown."""
    ceilings: Array
    """The log mass above which each one calls for a new lattice."""
    floors: Array
    """The last few sit on a tail that diverges, as it is taken to do until they fall below these."""
    rivals: int = 0
    """The first few sit on rival modes."""

    @classmethod
    def none(cls, unknowns: int) -> "Probes":
        return cls(np.zeros((unknowns, 0)), np.zeros(0), np.zeros(0))

    def are_quiet(self, logs: Array, log_total: Array) -> Array:
        """On which rows no probe has anything to report."""
        within: Array = np.max(logs - self.ceilings, axis=1, initial=-np.inf) < log_total
        if len(self.floors):
            within &= np.min(logs[:, -len(self.floors) :] - self.floors, axis=1) > log_total
        return within


@quiet
def rising(levels: Array, minima: Array) -> tuple[Array, Array]:
    """On which rows a probe has risen well off its lowest log mass so far, and those lows after each row.

    While the model suits the data, a probe's mass is a martingale, and rises by `r` nats with a chance under `exp(-r)`.
    One that does may be on the slope of a narrow mode which rises faster, as when outliers begin to agree.
    """
    lows = np.fmin(levels, minima)
    for before, low in itertools.pairwise(lows):
        np.fmin(before, low, out=low)  # quicker than an accumulate down the columns
    risen = levels > lows * (1 - thresholds.RISE_SHARE)
    if risen.any():
        risen &= (lows < thresholds.DEEP) & (levels > lows + thresholds.LEAST_RISE)
    return np.asarray(risen.any(axis=1)), lows


@attrs.frozen(eq=False)
class ErrorEstimator:
    """Reads log masses that are laid out flat: the cells, and then the probes."""

    lattice: Lattice
    centres: Array
    scales: Array
    """Moments are summed in these units, so that an offset of 1e9 costs no digits."""
    orders: tuple[int, ...]
    """The highest finite moment of each unknown, and then of any inner ones."""
    probes: Probes

    @classmethod
    @quiet
    def around(cls, lattice: Lattice, log_mass: Array, orders: tuple[int, ...]) -> "ErrorEstimator":
        mass, heaviest = np.exp(np.maximum(log_mass - log_mass.max(), _UNDERFLOW)), np.argmax(log_mass)
        columns = [np.broadcast_to(values, lattice.shape) for values in lattice.points.values()]
        centres = np.array([values.flat[heaviest] for values in columns])
        spreads = [np.vdot(mass, np.abs(values - centre)) for values, centre in zip(columns, centres, strict=True)]
        scales = np.maximum(np.array(spreads) / mass.sum(), 1e-300)
        return cls(lattice, centres, scales, orders, Probes.none(lattice.ndim))

    def with_probes(self, probes: Probes) -> "ErrorEstimator":
        estimator = attrs.evolve(self, probes=probes)
        object.__setattr__(estimator, "_features", self._features)  # they are dear, and do not depend on the probes
        return estimator

    @functools.cached_property
    def points(self) -> dict[str, Array]:
        """Where the likelihood is needed."""
        cells = self.lattice.points.items()
        return {
            name: np.concatenate([np.broadcast_to(values, self.lattice.shape).ravel(), probes])
            for (name, values), probes in zip(cells, self.probes.values, strict=True)
        }

    @quiet
    def standard(self, values: Iterable[Array]) -> list[Array]:
        return [_in_units(v - c, s) for v, c, s in zip(values, self.centres, self.scales, strict=True)]

    @quiet
    def distances(self, estimate: Estimate, values: Iterable[Array], inner: Moments | None) -> list[Array]:
        """How far each unknown is from its centre at some points, in scales. For an inner one, the root mean square."""
        found = [np.abs(z) for z in self.standard(values)]
        if inner and estimate.inner_units:
            for mean, sd, (centre,), (scale,) in zip(*inner, *estimate.inner_units, strict=True):
                found.append(np.nan_to_num(_in_units(np.hypot(mean - centre, sd), scale)))
        return found

    @quiet
    def log_moments(self, estimate: Estimate, values: Iterable[Array], inner: Moments | None) -> Array:
        """The log of how much more each of some points counts toward the moments than the mass."""
        z = self.distances(estimate, values, inner)
        units = np.where((estimate.sds[0] > 0) & (estimate.sds[0] < np.inf), estimate.sds[0] / self.scales, 1.0)
        each = zip(z, itertools.chain(units, itertools.repeat(1.0)), self.orders, strict=False)
        return np.asarray(np.log1p(sum(((far / unit) ** order for far, unit, order in each if order), 0.0 * z[0])))

    @functools.cached_property
    def _features(self) -> tuple[list[tuple[Part, Array]], list[tuple[Part, Array]]]:
        """What to sum over each class of cells with the same parities, and over each face."""
        shape = self.lattice.shape
        z = [np.broadcast_to(each, shape) for each in self.standard(self.lattice.points.values())]
        classes: list[tuple[Part, Array]] = []
        faces: list[tuple[Part, Array]] = []
        for parities in itertools.product((0, 1), repeat=len(shape)):
            part = tuple(slice(parity, None, 2) for parity in parities)
            first = np.array([each[part].ravel() for each in z])
            classes.append(((slice(None), *part), np.vstack([np.ones(first.shape[1]), first, first * first])))
        for axis, end in itertools.product(range(len(shape)), (0, -1)):
            face = along(axis, end)
            powers = [np.abs(each[face]).ravel() ** order for each, order in zip(z, self.orders, strict=False)]
            # A tail that has fallen this far over the lattice holds no more than a few such faces for every 8 cells.
            faces.append(((slice(None), *face), np.array([np.ones(len(powers[0])), *powers]) * (1 + shape[axis] / 8)))
        return classes, faces

    def _inner_sums(self, mass: Array, inner: Moments) -> tuple[Array, Array, Array, Moments]:
        """As `_features` gives for the lattice's unknowns: two sums over each class, and one over each face."""
        flat = mass.reshape(len(mass), -1)
        means, sds = (each[..., : flat.shape[1]] for each in inner)
        centres = means[:, np.arange(len(flat)), flat.argmax(axis=1)]
        residuals = means - centres[..., None]
        if flat.min() < (least := np.exp(_UNDERFLOW + 1)):
            residuals, sds = np.where(flat > least, residuals, 0.0), np.where(flat > least, sds, 0.0)
        scales = (dot(np.abs(residuals), flat) + dot(sds, flat)) / flat.sum(axis=1)
        z, squares = (_in_units(each, scales[..., None]).reshape(-1, *mass.shape) for each in (residuals, sds))
        squares *= squares
        squares += z * z
        first, second, axes = z * mass, squares * mass, tuple(range(2, z.ndim))
        highest = second
        if min(orders := self.orders[self.lattice.ndim :]) < 2:
            highest = np.array([each ** (order / 2) for each, order in zip(squares, orders, strict=True)]) * mass
        classes, faces = self._features
        firsts, seconds = (np.array([each[:, *part].sum(axes) for part, _ in classes]) for each in (first, second))
        edges = [highest[:, *part].sum(axes[:-1]) * features[0, 0] for part, features in faces]
        return firsts, seconds, np.array(edges), (centres, scales)

    @quiet
    def estimate(self, logs: Array, inner: Moments | None = None) -> Estimate:
        """From a row of log masses, not normalised, for each belief. A row that holds NaN is not accurate."""
        rows, axes, size = len(logs), self.lattice.ndim, self.lattice.size
        peak = logs[:, :size].max(axis=1)
        mass = logs[:, :size] - peak[:, None]
        mass = np.exp(np.maximum(mass, _UNDERFLOW, out=mass), out=mass).reshape(rows, *self.lattice.shape)
        classes, edges = (
            np.array([features @ mass[part].reshape(rows, -1).T for part, features in parts])
            for parts in self._features
        )
        inner_units = inner_moments = None
        if inner:
            firsts, seconds, highest, inner_units = self._inner_sums(mass, inner)
            classes = np.concatenate([classes[:, : 1 + axes], firsts, classes[:, 1 + axes :], seconds], axis=1)
            edges = np.concatenate([edges, highest], axis=1)
        # The rows are on the last axis here, since NumPy is slow along a short one.
        unknowns = edges.shape[1] - 1
        sums = (_signs(axes) @ classes.reshape(len(classes), -1)).reshape(classes.shape)
        total = sums[0, 0]
        sums, edges = sums / total, edges / total
        plain, first, second = sums[1:, :1], sums[1:, 1 : 1 + unknowns], sums[1:, 1 + unknowns :]
        mean, square = sums[0, 1:].reshape(2, unknowns, rows)
        orders, variance = np.array(self.orders[:unknowns])[:, None], square - mean * mean
        # Rounding has swamped a variance that is tiny beside the mean's distance from the centre.
        variance = np.where(variance > 1e-6 * square, variance, 0.0)
        unit = np.where(orders == 2, variance, 1.0)
        of_mean = np.abs(first - mean * plain) / np.sqrt(unit) * (orders > 0)
        of_sd = np.abs(second - 2 * mean * first + (mean * mean - variance) * plain) / (2 * unit) * (orders == 2)
        of_mass = np.abs(plain[:, 0])
        aliases, mass_alias = np.maximum(of_mass, np.maximum(of_mean, of_sd).max(axis=1)), of_mass.max(axis=0)
        edges[:, 1:] /= unit
        log_total, sd = peak + np.log(total), np.sqrt(variance)
        limit = thresholds.ALIAS_LIMIT_IF_HUGE if size > thresholds.HUGE else thresholds.ALIAS_LIMIT
        accurate = (aliases.max(axis=0) < limit) & (edges.max(axis=(0, 1)) < thresholds.FACE_LIMIT)
        if inner_units:
            centres, scales = inner_units
            inner_moments = existing(orders[axes:], centres + scales * mean[axes:], scales * sd[axes:])
        return Estimate(
            log_total,
            mass,
            total,
            *existing(orders[:axes, 0], self.centres + self.scales * mean[:axes].T, self.scales * sd[:axes].T),
            aliases.T,
            mass_alias,
            edges.transpose(2, 0, 1).reshape(rows, axes, 2, -1),
            mass_alias + edges[:, 0].sum(axis=0),
            accurate & self.probes.are_quiet(logs[:, size:], log_total),
            inner_units,
            inner_moments,
        )


def as_one_row(inner: Moments | None) -> Moments | None:
    """As `estimate` takes them: with an axis for the beliefs, and the points laid out flat."""
    return inner and (inner[0].reshape(len(inner[0]), 1, -1), inner[1].reshape(len(inner[1]), 1, -1))


def existing(orders: Array, means: Array, sds: Array) -> Moments:
    """With NaN or infinity in place of each moment that is beyond the highest finite one."""
    return np.where(orders > 0, means, np.nan), np.where(orders == 2, sds, np.where(orders == 1, np.inf, np.nan))


def _in_units(values: Array, scale: Numbers) -> Array:
    """Cut back so that a square is finite."""
    scaled = np.asarray(values * (1 / scale))
    return np.clip(scaled, -1e140, 1e140, out=scaled)


@functools.cache
def parity_patterns(unknowns: int) -> Array:
    """Every set of axes, as a row of flags, from the empty one on."""
    return np.array(list(itertools.product((0, 1), repeat=unknowns)))


@functools.cache
def _signs(unknowns: int) -> Array:
    patterns = parity_patterns(unknowns)
    return np.asarray((-1.0) ** (patterns @ patterns.T))
