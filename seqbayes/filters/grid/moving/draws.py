"""One unknown is drawn anew, given the old state.

Its new density is an integral over the old value. Where the old cells resolve the kernel, that is a sum over them.
Where the kernel is far narrower than a cell, or has edges that move, it is a sum over the noise instead.
"""

import functools
import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import attrs
import numpy as np

from seqbayes.arrays import Array, Numbers, log_sum_exp
from seqbayes.dist import Distribution, Normal
from seqbayes.dist.law import Law, zero_where_invalid
from seqbayes.dist.normal import LogNormalLaw, NormalLaw
from seqbayes.errors import ModelError, shorten
from seqbayes.expr import as_affine, evaluate_numbers
from seqbayes.filters.grid.moving import quadrature, thresholds
from seqbayes.filters.grid.moving.axes import bent, notched, peaks, respaced, spanning
from seqbayes.filters.grid.moving.interpolation import Curves, blocks, regridded, resampled, subdivided
from seqbayes.filters.grid.moving.quadrature import LinearNormal, Operator, has_long_tails, log_masses, parts_for
from seqbayes.filters.grid.moving.thresholds import Quality
from seqbayes.numerics.lattice import Axis, Lattice, Masses, Transform


class Stage(ABC):
    """A part of a move that can be taken by itself."""

    __slots__ = ()
    conserves_mass: ClassVar[bool] = True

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
        """The step on plain masses, if one unknown's cells can stay as they are."""
        return None

    def is_dense(self, lattice: Lattice) -> bool:
        """Whether the work grows as the old cells times the new."""
        return False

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

    @property
    def is_fresh(self) -> bool:
        """Whether the new value does not depend on its own old one."""
        return self.name not in self.distribution.names

    def scope(self, lattice: Lattice) -> dict[str, Any]:
        return {**dict(self.constants), **{name: v.swapaxes(self.k, -1) for name, v in lattice.points.items()}}

    def law(self, lattice: Lattice) -> tuple[Law, Numbers]:
        return self.distribution.bind(self.scope(lattice))

    def _bulk(self, masses: Masses) -> tuple[Law, Array]:
        """The law at the cells that matter, where it must be valid, and their log masses."""
        heavy = np.nonzero(masses.log_mass > masses.log_mass.max() - thresholds.BULK)
        return self.distribution.law({**dict(self.constants), **masses.lattice.values(heavy)}), masses.log_mass[heavy]

    @functools.lru_cache(maxsize=64)  # noqa: B019, as so few are kept
    def transform_after(self, lattice: Lattice) -> Transform:
        """A bound that is the same from every old state is the new value's bound."""
        law, _ = self.law(lattice)
        low, high = law.support()
        if isinstance(self.distribution, Normal) and not np.any(law.var()):  # a plain map carries the old bounds along
            old, means = lattice[self.k].transform, law.mean()
            ends = self.distribution.bind({**self.scope(lattice), self.name: np.array([old.low, old.high])})[0].mean()
            ends = np.sort(np.where(np.isnan(ends), [-np.inf, np.inf], ends))
            low, high = ends[..., :1], ends[..., 1:]
            if not np.all((low <= means) & (means <= high) & (low < high)):
                return Transform(self.name)
        low = float(np.min(low)) if np.min(low) == np.max(low) else -math.inf
        return Transform(self.name, low, float(np.max(high)) if np.min(high) == np.max(high) else math.inf)

    def keeps_bounds(self, lattice: Lattice) -> bool:
        return self.transform_after(lattice) == lattice[self.k].transform

    def depth_after(self, masses: Masses, quality: Quality) -> float:
        return (
            thresholds.TAIL_DEPTH * quality.share if has_long_tails(self.added_noise(masses.lattice)) else masses.depth
        )

    def _bent_start(self, masses: Masses, quality: Quality) -> Axis | None:
        """For a walk from bent cells, or one whose steps have long tails or very different sds."""
        axis, (mean, sd), form = masses.lattice[self.k], masses.moments[self.k], self._normal_form(masses.lattice)
        if form is None or not form.is_walk:
            noise = self.added_noise(masses.lattice)
            if noise is None or not has_long_tails(noise):
                return None
            z = math.sqrt(2 * self.depth_after(masses, quality))
            down, step, up = noise.from_normal(np.array([-z, 0, z])).tolist()
            centres, sds, _ = peaks(axis, masses.log_mass[None])
            mean, sd = (centres[0], sds[0]) if sds[0] > 0 else (mean, sd)
            mean, sd = mean + step, math.hypot(sd, np.ptp(noise.from_normal(np.array([-0.5, 0.5]))))
        elif axis.bend or form.sd.size > 1:
            lines = masses.log_mass.swapaxes(self.k, -1).max(-1, keepdims=True) - masses.log_mass.max()
            up = float(np.max(form.sd * np.sqrt(2 * np.maximum(lines + masses.depth, 0))))
            if axis.bend:
                mean, sd = axis.bend.centre, math.hypot(axis.bend.scale / 2, form.sd.min())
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
        stays = self.keeps_bounds(masses.lattice) and not self._outgrows(masses.lattice)
        return masses.lattice if stays else self.guess(masses, quality)

    def _outgrows(self, lattice: Lattice) -> bool:
        axis, form = lattice[self.k], self._normal_form(lattice)
        return form is not None and not axis.bend and is_outgrown(axis, float(form.sd.min()) / axis.step)

    def guess(self, masses: Masses, quality: Quality) -> Lattice:
        return masses.lattice.with_axis(self.k, self.axis_on(self.transform_after(masses.lattice), masses, quality))

    def axis_on(self, transform: Transform, masses: Masses, quality: Quality) -> Axis:
        """Cells that would just suit the new density if it were normal."""
        law, logs = self._bulk(masses)
        z = np.sqrt(2 * np.maximum(logs - logs.max() + thresholds.GUIDE**2 / 2, 0))
        ends = np.ravel([transform.coordinate(law.from_normal(side * z) + 0 * z)[z > 0] for side in (-1, 1)])
        ends = ends[np.isfinite(ends)]
        if not ends.size or ends.min() == ends.max():
            raise ModelError(
                f'{shorten(self.distribution)} puts "{self.name}" at one point, which a Grid cannot hold. '
                "Give it an sd above 0, or use Particle."
            )
        centre, sd = (ends.max() + ends.min()) / 2, (ends.max() - ends.min()) / 2 / thresholds.GUIDE
        reach = 1.1 * quality.reach * sd
        return spanning(transform, centre - reach, centre + reach, thresholds.AIM * quality.widest_cell * sd)

    @functools.lru_cache(maxsize=16)  # noqa: B019
    def _normal_form(self, lattice: Lattice) -> LinearNormal | None:
        """The step, if it is linear in an unbounded unknown, with normal noise."""
        if not isinstance(self.distribution, Normal) or lattice[self.k].transform != Transform(self.name):
            return None
        mean, *scatter = self.distribution.expressions
        if (line := as_affine(mean, (self.name,))) is None or any(self.name in part.names for part in scatter):
            return None
        scope = self.scope(lattice)
        slope, offset, sd, noise = (evaluate_numbers(e, scope) for e in (*line.slopes, line.offset, *scatter))
        if not np.all((slope != 0) & (np.minimum(sd, noise) >= 0) & np.isfinite(slope + offset + sd + noise)):
            return None
        return LinearNormal(np.asarray(slope), np.asarray(offset), np.asarray(np.hypot(sd, noise)))

    @functools.lru_cache(maxsize=16)  # noqa: B019
    def added_noise(self, lattice: Lattice) -> Law | None:
        """The law of the step, if a lone unbounded unknown takes the same one from every value."""
        if lattice.transforms != (Transform(self.name),) or not self.is_dense(lattice):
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
            return np.asarray(form.sd / np.abs(form.slope) / lattice[self.k].step)
        if self.is_fresh:
            return np.array(np.inf)
        transform = self.transform_after(lattice)
        low, high = (transform.coordinate(self._images(lattice, z)) for z in (-1.0, 1.0))
        slope = np.maximum(np.abs(np.gradient(low, axis=-1)), np.abs(np.gradient(high, axis=-1)))
        widths = np.nan_to_num(np.abs(high - low) / 2 / slope, nan=np.inf)
        return np.asarray(widths / (1 if isinstance(self.distribution, Normal) else 1.5))  # few are as smooth

    def is_dense(self, lattice: Lattice) -> bool:
        return not self.is_fresh and not self._normal_form(lattice)

    @functools.lru_cache(maxsize=64)  # noqa: B019
    def prepared(self, lattice: Lattice) -> Lattice:
        if lattice.ndim > 1 or lattice[0].bend:
            return lattice
        width = float(self.widths(lattice).min())
        if not is_worth_resolving(lattice[0], width) or not self.keeps_bounds(lattice):
            return lattice
        return respaced(lattice, notched(width / thresholds.RESOLVED / 1.01))

    @functools.lru_cache(maxsize=8)  # noqa: B019
    def operator(self, lattice: Lattice, quality: Quality) -> Operator | None:
        if (axis := lattice[0]).bend or not self.keeps_bounds(lattice) or self._outgrows(lattice):
            return None
        width, (law, valid) = float(self.widths(lattice).min()), self.law(lattice)
        if (form := self._normal_form(lattice)) and form.is_walk:
            return quadrature.walk_operator(width, axis.size, quality)
        if width < thresholds.RESOLVED or has_long_tails(self.added_noise(lattice)):
            return None
        if not np.all(valid) or _has_moving_edges(law):
            return None
        if self.is_fresh:
            fresh = np.exp(log_masses(law, axis))
            return lambda mass: fresh * mass.sum()
        if axis.size > 2 * thresholds.SMALL:
            return None
        return quadrature.plain_weights(self.log_kernel(lattice, axis.values) + axis.log_widths[:, None]).dot

    def forward(self, masses: Masses, lattice: Lattice, quality: Quality) -> Array:
        source, new = lattice.with_axis(self.k, masses.lattice[self.k]), lattice[self.k]
        old, logs = source[self.k], resampled(masses, source).swapaxes(self.k, -1)
        if new.transform == old.transform and (form := self._normal_form(source)):
            return quadrature.forward_linear(logs, old, new, form, quality).swapaxes(self.k, -1)
        law, valid = self.law(source)
        if not np.all(valid):
            self._bulk(masses)
        widths = np.broadcast_to(self.widths(source), logs.shape)[logs >= logs.max() - thresholds.BULK]
        parts, edged = parts_for(widths.min() * quality.share), _has_moving_edges(law)
        if has_long_tails(noise := self.added_noise(source)):
            parts = parts_for(widths.min() * quality.share / 2)  # its middle is sharper than its quantiles suggest
        if noise and (old.bend or edged or parts * old.size > 3000):
            return quadrature.forward_adding(logs, old, new, noise, quality)
        affordable = thresholds.MOST_TERMS * quality.share / logs.size / new.size
        if isinstance(self.distribution, Normal) and lattice.ndim == 1 and widths.any():
            affordable = (
                math.inf if parts * logs.size < thresholds.MOST_TERMS / 100 else affordable
            )  # its sums are short
        too_narrow = parts > thresholds.MOST_DENSE_PARTS and old.transform == new.transform and not noise
        if (edged or too_narrow or parts > max(affordable, 1)) and self._is_monotone(source, logs):
            moved = self._forward_over_noise(logs, source, new, np.median(widths) * (2 if edged else 0.5), quality)
        elif not widths.any():
            raise ModelError(
                f'{shorten(self.distribution)} folds or flattens "{self.name}", which a Grid cannot hold. '
                "Give it an sd above 0, or use Particle."
            )
        else:
            moved = self._forward_over_cells(logs, source, new, int(min(parts, max(affordable, 1))), quality)
        return moved.swapaxes(self.k, -1)

    def _is_monotone(self, lattice: Lattice, logs: Array) -> bool:
        """Whether the new value is monotone in the old for any fixed noise, as a sum over the noise needs.

        Where the scatter falls as the old value rises, as a LogNormal's log sd can, large noise folds the map over.
        """
        rises = np.diff(self._images(lattice, 0.0))
        if not np.all((rises > 0).any(-1) != (rises < 0).any(-1)):
            return False
        mass, folded = np.exp(logs[..., 1:]), 0.0
        for z in thresholds.FOLD_SCORES:
            rises = np.diff(self._images(lattice, z))
            rising, falling = (mass * (rises > 0)).sum(-1), (mass * (rises < 0)).sum(-1)
            folded += math.exp(-z * z / 2) * np.minimum(rising, falling).sum()
        return folded < thresholds.MOST_LEAK

    def log_kernel(self, lattice: Lattice, values: Array) -> Array:
        """The log density of each of the values, along a new first axis, from each cell."""
        law, valid = self.law(lattice)
        return np.asarray(zero_where_invalid(law.log_pdf(values.reshape(-1, *[1] * lattice.ndim)), valid))

    def _forward_over_cells(self, logs: Array, source: Lattice, new: Axis, parts: int, quality: Quality) -> Array:
        source = source.with_axis(self.k, source[self.k].subdivided(parts))
        logs, (law, valid) = subdivided(logs, parts) - math.log(parts), self.law(source)
        if self.is_fresh:
            logs = log_sum_exp(logs, -1)[..., None]
            if source.ndim == 1:
                return np.asarray(logs + log_masses(law, new))
        elif source.ndim == 1 and isinstance(law, NormalLaw):
            return quadrature.normal_mixture(zero_where_invalid(logs, valid), law, new.values, quality) + new.log_widths
        elif source.ndim == 1 and isinstance(law, LogNormalLaw) and new.transform.low >= 0:
            logs, places = zero_where_invalid(logs, valid & np.isfinite(law.log.scale)), np.log(new.values)
            return np.asarray(quadrature.normal_mixture(logs, law.log, places, quality) - places + new.log_widths)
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
        held = later.log_mass > later.log_mass.max() - thresholds.BULK
        form = self._normal_form(lattice)
        stays = lattice.ndim == 1 and lattice == later.lattice
        operator = self.operator(lattice, quality) if stays and form and form.is_walk else None
        if operator and (peak := logs.max()) - logs[held].min() < 300:  # a walk is its own reverse, short of underflow
            return np.asarray(np.log(operator(np.exp(logs - peak))) + peak)
        centres, bulk = new.position(self._images(lattice, 0.0)), np.nonzero(held)[self.k]
        if new.transform == lattice[self.k].transform and form:
            if new.bend:
                means = form.slope * lattice[self.k].values + form.offset
                return quadrature.blur_bent(logs, new, means, form.sd, quality).swapaxes(self.k, -1)
            return quadrature.blur(logs, centres, form.sd / new.step, quality).swapaxes(self.k, -1)
        widths = np.abs(new.position(self._images(lattice, 1.0)) - new.position(self._images(lattice, -1.0))) / 2
        widths = widths[np.isfinite(widths) & (centres > bulk.min()) & (centres < bulk.max())]
        width = float(widths.min()) if widths.size else math.inf
        total = np.full(np.empty(lattice.shape, bool).swapaxes(self.k, -1).shape, -np.inf)
        parts = parts_for(width * quality.share / 1.5)
        if parts > thresholds.MOST_DENSE_PARTS or _has_moving_edges(self.law(lattice)[0]):
            z, log_weights = (a.reshape(-1, *[1] * logs.ndim) for a in quadrature.noise_nodes(min(width, 1e3), quality))
            curves = Curves(logs, new.position)
            for block in blocks(len(z), total.size):
                terms = curves(self._images(lattice, z[block])) + log_weights[block]
                total = np.logaddexp(total, log_sum_exp(terms, 0))
        else:
            new = new.subdivided(parts)
            weighted = np.moveaxis(subdivided(logs, parts) + new.log_widths, -1, 0)[..., None]
            for block in blocks(new.size, total.size):
                terms = self.log_kernel(lattice, new.values[block]) + weighted[block]
                total = np.logaddexp(total, log_sum_exp(terms, 0))
        return total.swapaxes(self.k, -1)


def _has_moving_edges(law: Law) -> bool:
    return any(np.ndim(end) and np.shape(end)[-1] > 1 for end in law.support())


def is_outgrown(axis: Axis, width: float) -> bool:
    """Whether a step whose sd is `width` cells is sure to need a longer axis, or is far cheaper on a coarser one."""
    return width > axis.size / 12 or width * axis.size > 1e6


def is_worth_resolving(axis: Axis, width: float) -> bool:
    """Whether a step that is too narrow for the cells would take few enough finer ones."""
    return 1.2 * thresholds.RESOLVED * axis.size / thresholds.SMALL <= width < thresholds.RESOLVED
