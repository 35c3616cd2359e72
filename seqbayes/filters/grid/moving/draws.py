"""One unknown is drawn anew, given the old state.

Its new density is an integral over the old value. Where the old cells resolve the kernel, that is a sum over them.
Where the kernel is far narrower than a cell, or has edges that move, it is a sum over the noise instead.
"""

import functools
import math
from abc import ABC, abstractmethod
from typing import Any

import attrs
import numpy as np

from seqbayes.arrays import Array, Numbers, log_sum_exp
from seqbayes.dist import Distribution, Normal
from seqbayes.dist.law import Law, zero_where_invalid
from seqbayes.dist.normal import NormalLaw
from seqbayes.errors import ModelError, shorten
from seqbayes.expr import as_affine, evaluate_numbers
from seqbayes.filters.grid.moving import quadrature
from seqbayes.filters.grid.moving.axes import bent, peaks, respaced, spanning
from seqbayes.filters.grid.moving.interpolation import Curves, blocks, regridded, resampled, subdivided
from seqbayes.filters.grid.moving.placing import SMALL, Quality
from seqbayes.filters.grid.moving.quadrature import RESOLVED, Operator, parts_for
from seqbayes.filters.grid.moving.shortcuts import forward_adding, forward_linear, has_long_tails, log_masses
from seqbayes.numerics.lattice import Axis, Lattice, Masses, Transform

_BULK = 18.0  # nats under the peak, past which a cell has no say in how a step is taken
_GUIDE = 4.0  # how many sds out the new density is probed, to guess where its cells should be
_TAIL_DEPTH = 40.0  # nats of a long tail that are held. A reading further out takes the move again.
_MOST_TERMS = 2e7  # in one sum over cells


class Stage(ABC):
    """A part of a move that can be taken by itself."""

    __slots__ = ()

    def start(self, masses: Masses, quality: Quality) -> Lattice:
        """The lattice to try first: the same one, unless an unknown's bounds change."""
        return masses.lattice

    def guess(self, masses: Masses, quality: Quality) -> Lattice:
        """A lattice near the new mass, for when that has left the first."""
        return masses.lattice

    def depth_after(self, masses: Masses, quality: Quality) -> float:
        """How deep the new cells should be."""
        return masses.depth

    def prepared(self, lattice: Lattice) -> Lattice:
        """Finer cells from which the step is cheaper, if there are such."""
        return lattice

    def operator(self, lattice: Lattice, quality: Quality) -> Operator | None:
        return None

    def is_dense(self, lattice: Lattice) -> bool:
        """Whether the work grows as the old cells times the new."""
        return False

    @property
    def conserves_mass(self) -> bool:
        return True

    @abstractmethod
    def forward(self, masses: Masses, lattice: Lattice, quality: Quality) -> Array:
        """The new log masses."""

    @abstractmethod
    def backward(self, logs: Array, later: Masses, lattice: Lattice, quality: Quality) -> Array:
        """From each cell of `lattice`, the log of the mean of a function that has these logs on the later cells."""


@attrs.frozen(cache_hash=True)
class Draw(Stage):
    """Arrays here have the moving unknown's axis last."""

    k: int
    name: str
    distribution: Distribution
    constants: tuple[tuple[str, Any], ...]

    def scope(self, lattice: Lattice) -> dict[str, Any]:
        return {**dict(self.constants), **{name: v.swapaxes(self.k, -1) for name, v in lattice.points.items()}}

    def law(self, lattice: Lattice) -> tuple[Law, Numbers]:
        return self.distribution.bind(self.scope(lattice))

    def _bulk(self, masses: Masses) -> tuple[Law, Array]:
        """The law at the cells that matter, where it must be valid, and their log masses."""
        heavy = np.nonzero(masses.log_mass > masses.log_mass.max() - _BULK)
        values = {axis.name: axis.values[cells] for axis, cells in zip(masses.lattice.axes, heavy, strict=True)}
        return self.distribution.law({**dict(self.constants), **values}), masses.log_mass[heavy]

    def transform_after(self, lattice: Lattice) -> Transform:
        return _transform_after(self, lattice)

    def depth_after(self, masses: Masses, quality: Quality) -> float:
        return _TAIL_DEPTH * quality.share if has_long_tails(self.added_noise(masses.lattice)) else masses.depth

    def _bent_start(self, masses: Masses, quality: Quality) -> Axis | None:
        """For a walk from bent cells, or one whose steps have long tails or very different sds."""
        axis, (mean, sd), form = masses.lattice[self.k], masses.moments[self.k], self._normal_form(masses.lattice)
        if form is None or not np.all((form[0] == 1) & (form[1] == 0)):
            noise = self.added_noise(masses.lattice)
            if noise is None or not has_long_tails(noise):
                return None
            z = math.sqrt(2 * self.depth_after(masses, quality))
            down, step, up = noise.from_normal(np.array([-z, 0, z])).tolist()
            centres, sds, _ = peaks(axis, masses.log_mass[None])
            mean, sd = (centres[0], sds[0]) if sds[0] > 0 else (mean, sd)
            mean, sd = mean + step, math.hypot(sd, np.ptp(noise.from_normal(np.array([-0.5, 0.5]))))
        elif axis.bend or form[2].size > 1:
            lines = masses.log_mass.swapaxes(self.k, -1).max(-1, keepdims=True) - masses.log_mass.max()
            up = float(np.max(form[2] * np.sqrt(2 * np.maximum(lines + masses.depth, 0))))
            if axis.bend:
                mean, sd = axis.bend.centre, math.hypot(axis.bend.scale / 2, form[2].min())
            elif up < 0.4 * (axis.end - axis.start):
                return None
            down = -up
        else:
            return None
        low, high = axis.values[0] + min(down, 0), axis.values[-1] + max(up, 0)
        return bent(self.name, mean, sd, low, high, quality.widest_cell) if math.isfinite(high - low) else None

    def start(self, masses: Masses, quality: Quality) -> Lattice:
        if axis := self._bent_start(masses, quality):
            return masses.lattice.with_axis(self.k, axis)
        stays = self.transform_after(masses.lattice) == masses.lattice[self.k].transform and not self.outgrows(
            masses.lattice
        )
        return masses.lattice if stays else self.guess(masses, quality)

    def outgrows(self, lattice: Lattice) -> bool:
        form = self._normal_form(lattice)
        return (
            form is not None
            and not lattice[self.k].bend
            and is_outgrown(lattice[self.k], float(form[2].min()) / lattice[self.k].step)
        )

    def guess(self, masses: Masses, quality: Quality) -> Lattice:
        return masses.lattice.with_axis(self.k, self.axis_on(self.transform_after(masses.lattice), masses, quality))

    def axis_on(self, transform: Transform, masses: Masses, quality: Quality) -> Axis:
        """Cells that would just suit the new density if it were normal."""
        law, logs = self._bulk(masses)
        z = np.sqrt(2 * np.maximum(logs - logs.max() + _GUIDE**2 / 2, 0))
        ends = np.ravel([transform.coordinate(law.from_normal(side * z) + 0 * z)[z > 0] for side in (-1, 1)])
        ends = ends[np.isfinite(ends)]
        if not ends.size or ends.min() == ends.max():
            raise ModelError(
                f'{shorten(self.distribution)} puts "{self.name}" at one point, which a Grid cannot hold. '
                "Give it an sd above 0, or use Particle."
            )
        centre, sd = (ends.max() + ends.min()) / 2, (ends.max() - ends.min()) / 2 / _GUIDE
        reach = 1.1 * quality.reach * sd
        return spanning(transform, centre - reach, centre + reach, 0.8 * quality.widest_cell * sd)

    @functools.lru_cache(maxsize=16)  # noqa: B019, as so few are kept
    def _normal_form(self, lattice: Lattice) -> tuple[Array, Array, Array] | None:
        """The slope, offset and sd, if the step is linear in an unbounded unknown, with normal noise."""
        if not isinstance(self.distribution, Normal) or lattice[self.k].transform != Transform(self.name):
            return None
        mean, *scatter = self.distribution.expressions
        if (line := as_affine(mean, (self.name,))) is None or any(self.name in part.names for part in scatter):
            return None
        scope = self.scope(lattice)
        slope, offset, sd, noise = (evaluate_numbers(e, scope) for e in (*line.slopes, line.offset, *scatter))
        if not np.all((slope != 0) & (np.minimum(sd, noise) >= 0) & np.isfinite(slope + offset + sd + noise)):
            return None
        return np.asarray(slope), np.asarray(offset), np.asarray(np.hypot(sd, noise))

    def is_walk(self, lattice: Lattice) -> bool:
        form = self._normal_form(lattice) if lattice.ndim == 1 else None
        return form is not None and bool(form[0] == 1 and form[1] == 0)

    @functools.lru_cache(maxsize=16)  # noqa: B019
    def added_noise(self, lattice: Lattice) -> Law | None:
        """The law of the step, if a lone unbounded unknown takes the same one from every value."""
        if (
            lattice.ndim > 1
            or self._normal_form(lattice)
            or lattice[0].transform != Transform(self.name)
            or self.name not in self.distribution.names
        ):
            return None
        law, valid = self.distribution.bind({**dict(self.constants), self.name: np.float64(0)})
        if not valid:
            return None
        z, values = np.array([[-2.0], [0.0], [1.0]]), lattice[0].values
        steps = law.from_normal(z)
        slack = 1e-9 * np.ptp(steps) + 8 * np.spacing(np.abs(values))
        return law if np.all(np.abs(self._images(lattice, z) - values - steps) <= slack) and np.ptp(steps) else None

    def _images(self, lattice: Lattice, z: Numbers) -> Array:
        law, valid = self.law(lattice)
        return np.asarray(np.where(valid, law.from_normal(z), np.nan) + np.zeros(lattice[self.k].size))

    def widths(self, lattice: Lattice) -> Array:
        """The kernel's sd, in old cells."""
        if form := self._normal_form(lattice):
            return np.asarray(form[2] / np.abs(form[0]) / lattice[self.k].step)
        if self.name not in self.distribution.names:
            return np.array(np.inf)
        transform = self.transform_after(lattice)
        low, high = (transform.coordinate(self._images(lattice, z)) for z in (-1.0, 1.0))
        slope = np.maximum(np.abs(np.gradient(low, axis=-1)), np.abs(np.gradient(high, axis=-1)))
        widths = np.nan_to_num(np.abs(high - low) / 2 / slope, nan=np.inf)
        return np.asarray(widths / (1 if isinstance(self.distribution, Normal) else 1.5))  # few are as smooth

    def has_moving_edges(self, lattice: Lattice) -> bool:
        return any(np.ndim(end) and np.shape(end)[-1] > 1 for end in self.law(lattice)[0].support())

    def is_dense(self, lattice: Lattice) -> bool:
        return self.name in self.distribution.names and not self._normal_form(lattice)

    def prepared(self, lattice: Lattice) -> Lattice:
        return _prepared(self, lattice) if lattice.ndim == 1 and not lattice[0].bend else lattice

    def operator(self, lattice: Lattice, quality: Quality) -> Operator | None:
        return None if lattice[0].bend else _operator(self, lattice, quality)

    def forward(self, masses: Masses, lattice: Lattice, quality: Quality) -> Array:
        source, new = lattice.with_axis(self.k, masses.lattice[self.k]), lattice[self.k]
        old, logs = source[self.k], resampled(masses, source).swapaxes(self.k, -1)
        if new.transform == old.transform and (form := self._normal_form(source)):
            return forward_linear(logs, old, new, *form, quality).swapaxes(self.k, -1)
        if not np.all(self.law(source)[1]):
            self._bulk(masses)
        widths = np.broadcast_to(self.widths(source), logs.shape)[logs >= logs.max() - _BULK]
        parts, edged = parts_for(widths.min() * quality.share), self.has_moving_edges(source)
        if has_long_tails(noise := self.added_noise(source)):
            parts = parts_for(widths.min() * quality.share / 2)  # its middle is sharper than its quantiles suggest
        if noise and (old.bend or edged or parts * old.size > 3000):
            return forward_adding(logs, old, new, noise, quality)
        affordable = _MOST_TERMS * quality.share / logs.size / new.size
        if isinstance(self.distribution, Normal) and lattice.ndim == 1 and widths.any():
            affordable = math.inf if parts * logs.size < _MOST_TERMS / 100 else affordable  # its sums are short
        over_noise = (
            edged or parts > max(affordable, 1) or (parts > 16 and old.transform == new.transform and not noise)
        )
        if over_noise and self._is_monotone(source):
            moved = self._forward_over_noise(logs, source, new, np.median(widths) * (2 if edged else 0.5), quality)
        elif not widths.any():
            raise ModelError(
                f'{shorten(self.distribution)} folds or flattens "{self.name}", which a Grid cannot hold. '
                "Give it an sd above 0, or use Particle."
            )
        else:
            moved = self._forward_over_cells(logs, source, new, int(min(parts, max(affordable, 1))), quality)
        return moved.swapaxes(self.k, -1)

    def _is_monotone(self, lattice: Lattice) -> bool:
        rises = np.diff(self._images(lattice, 0.0))
        return bool(np.all((rises > 0).any(-1) != (rises < 0).any(-1)))

    def log_kernel(self, lattice: Lattice, values: Array) -> Array:
        """The log density of each of the values, along a new first axis, from each cell."""
        law, valid = self.law(lattice)
        return np.asarray(zero_where_invalid(law.log_pdf(values.reshape(-1, *[1] * lattice.ndim)), valid))

    def _forward_over_cells(self, logs: Array, source: Lattice, new: Axis, parts: int, quality: Quality) -> Array:
        source = source.with_axis(self.k, source[self.k].subdivided(parts))
        logs, (law, valid) = subdivided(logs, parts) - math.log(parts), self.law(source)
        if isinstance(law, NormalLaw) and source.ndim == 1 and self.name in self.distribution.names:
            sums = quadrature.normal_mixture(zero_where_invalid(logs, valid), law, new.values, quality)
            return np.asarray(sums + new.log_widths)
        if self.name not in self.distribution.names:
            logs = log_sum_exp(logs, -1)[..., None]
            if source.ndim == 1:
                return np.asarray(logs + log_masses(law, new))
        pieces = [log_sum_exp(self.log_kernel(source, new.values[b]) + logs, -1) for b in blocks(new.size, logs.size)]
        return np.asarray(np.moveaxis(np.concatenate(pieces), 0, -1) + new.log_widths)

    def _forward_over_noise(self, logs: Array, source: Lattice, new: Axis, width: float, quality: Quality) -> Array:
        z, log_weights = (a.reshape(-1, *[1] * logs.ndim) for a in quadrature.noise_nodes(width, quality))
        total = np.full((*logs.shape[:-1], new.size), -np.inf)
        for block in blocks(len(z), 8 * max(logs.size, total.size)):
            terms, images = np.broadcast_arrays(logs + log_weights[block], new.position(self._images(source, z[block])))
            terms = quadrature.pushed(terms, images, new.size).reshape(-1, *total.shape)
            total = np.logaddexp(total, log_sum_exp(terms, 0))
        return total

    def backward(self, logs: Array, later: Masses, lattice: Lattice, quality: Quality) -> Array:
        new = later.lattice[self.k]
        logs = regridded(logs, later.lattice, lattice.with_axis(self.k, new)).swapaxes(self.k, -1)
        held = later.log_mass > later.log_mass.max() - _BULK
        operator = self.operator(lattice, quality) if lattice == later.lattice and self.is_walk(lattice) else None
        if operator and (peak := logs.max()) - logs[held].min() < 300:  # a walk is its own reverse, short of underflow
            return np.asarray(np.log(operator(np.exp(logs - peak))) + peak)
        centres, bulk = new.position(self._images(lattice, 0.0)), np.nonzero(held)[self.k]
        if new.transform == lattice[self.k].transform and (form := self._normal_form(lattice)):
            if new.bend:
                means = form[0] * lattice[self.k].values + form[1]
                return quadrature.blur_bent(logs, new, means, form[2], quality).swapaxes(self.k, -1)
            return quadrature.blur(logs, centres, form[2] / new.step, quality).swapaxes(self.k, -1)
        widths = np.abs(new.position(self._images(lattice, 1.0)) - new.position(self._images(lattice, -1.0))) / 2
        widths = widths[np.isfinite(widths) & (centres > bulk.min()) & (centres < bulk.max())]
        width = float(widths.min()) if widths.size else math.inf
        total = np.full(np.empty(lattice.shape, bool).swapaxes(self.k, -1).shape, -np.inf)
        if (parts := parts_for(width * quality.share / 1.5)) > 16 or self.has_moving_edges(lattice):
            z, log_weights = (a.reshape(-1, *[1] * logs.ndim) for a in quadrature.noise_nodes(min(width, 1e3), quality))
            curves = Curves(logs)
            for block in blocks(len(z), total.size):
                terms = curves(new.position(self._images(lattice, z[block]))) + log_weights[block]
                total = np.logaddexp(total, log_sum_exp(terms, 0))
        else:
            new = new.subdivided(parts)
            weighted = np.moveaxis(subdivided(logs, parts) + new.log_widths, -1, 0)[..., None]
            for block in blocks(new.size, total.size):
                total = np.logaddexp(
                    total, log_sum_exp(self.log_kernel(lattice, new.values[block]) + weighted[block], 0)
                )
        return total.swapaxes(self.k, -1)


@functools.lru_cache(maxsize=64)
def _transform_after(draw: Draw, lattice: Lattice) -> Transform:
    """A bound that is the same from every old state is the new value's bound."""
    law, _ = draw.law(lattice)
    if isinstance(draw.distribution, Normal) and not np.any(law.var()):  # a plain map carries the old bounds along
        old = lattice[draw.k].transform
        ends = draw.distribution.bind({**draw.scope(lattice), draw.name: np.array([old.low, old.high])})[0].mean()
        ends = np.sort(np.where(np.isnan(ends), [-np.inf, np.inf], ends))
        inside = np.all((ends[..., :1] <= law.mean()) & (law.mean() <= ends[..., 1:]) & (ends[..., :1] < ends[..., 1:]))
        low, high = (ends[..., 0], ends[..., 1]) if inside else (-np.inf, np.inf)
    else:
        low, high = law.support()
    low = float(np.min(low)) if np.min(low) == np.max(low) else -math.inf
    return Transform(draw.name, low, float(np.max(high)) if np.min(high) == np.max(high) else math.inf)


def is_outgrown(axis: Axis, width: float) -> bool:
    """Whether a step whose sd is `width` cells is sure to need a longer axis, or is far cheaper on a coarser one."""
    return width > axis.size / 12 or width * axis.size > 1e6


def is_worth_resolving(axis: Axis, width: float) -> bool:
    """Whether a step that is too narrow for the cells would take few enough finer ones."""
    return 1.2 * RESOLVED * axis.size / SMALL <= width < RESOLVED


@functools.lru_cache(maxsize=64)
def _prepared(draw: Draw, lattice: Lattice) -> Lattice:
    (axis,), width = lattice.axes, float(draw.widths(lattice).min())
    if not is_worth_resolving(axis, width) or draw.transform_after(lattice) != axis.transform:
        return lattice
    step = axis.step * 2 ** (math.floor(4 * math.log2(width / RESOLVED / 1.01)) / 4)
    return lattice.with_axis(0, respaced(axis, step))


@functools.lru_cache(maxsize=8)
def _operator(draw: Draw, lattice: Lattice, quality: Quality) -> Operator | None:
    (axis,), width = lattice.axes, float(draw.widths(lattice).min())
    if draw.transform_after(lattice) != axis.transform or draw.outgrows(lattice):
        return None
    if draw.is_walk(lattice):
        return quadrature.walk_operator(width, axis.size, quality)
    if width < RESOLVED or has_long_tails(draw.added_noise(lattice)):
        return None
    if not np.all(draw.law(lattice)[1]) or draw.has_moving_edges(lattice):
        return None
    if draw.name not in draw.distribution.names:
        fresh = np.exp(log_masses(draw.law(lattice)[0], axis))
        return lambda mass: fresh * mass.sum()
    if axis.size > 2 * SMALL:
        return None
    return quadrature.plain_weights(draw.log_kernel(lattice, axis.values) + axis.log_widths[:, None]).dot
