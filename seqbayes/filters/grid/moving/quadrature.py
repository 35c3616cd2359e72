"""Integrals of a log density against a kernel, along lines of cells.

They are direct sums of positive terms. An FFT would be quicker, but its rounding would bury the tails.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import attrs
import numpy as np

from seqbayes.arrays import Array, log_sum_exp
from seqbayes.dist.law import Law
from seqbayes.dist.normal import NormalLaw
from seqbayes.filters.grid.moving import thresholds
from seqbayes.filters.grid.moving.interpolation import BLOCK, Curves, blocks, subdivided
from seqbayes.filters.grid.moving.thresholds import Quality
from seqbayes.numerics.lattice import Axis

Operator = Callable[[Array], Array]
"""Takes the plain masses on a line of cells to the new masses on the same cells."""


_RUN = 32  # values of a normal mixture that share one choice of components
_STANDARD = NormalLaw(0.0, 1.0)


class LinearNormal(NamedTuple):
    """A step to `slope * x + offset`, with normal noise."""

    slope: Array
    offset: Array
    sd: Array

    @property
    def is_walk(self) -> bool:
        return bool(np.all((self.slope == 1) & (self.offset == 0)))


def parts_for(width: float) -> int:
    """Into how many parts a cell must be cut to resolve a kernel whose sd is `width` cells."""
    return max(1, math.ceil(thresholds.RESOLVED / max(width, 1e-9)))


def log_product(logs: Array, matrix: Array) -> Array:
    """`log(exp(logs) @ matrix)`, for what lies within 700 nats of its line's peak."""
    peaks = np.maximum(logs.max(-1, keepdims=True), -1e300)
    return np.asarray(np.log(np.exp(logs - peaks) @ matrix) + peaks)


def plain_weights(logs: Array) -> Array:
    """Weights so small that their products would be subnormal, which is slow, become zero."""
    return np.exp(logs, where=logs > -350, out=np.zeros(logs.shape))


@attrs.frozen(eq=False)
class Convolution:
    taps: Array
    reach: int

    def __call__(self, mass: Array) -> Array:
        if len(self.taps) <= len(mass):
            return np.correlate(mass, self.taps, "same")
        return np.correlate(mass, self.taps, "full")[self.reach : self.reach + len(mass)]


def walk_operator(width: float, size: int, quality: Quality) -> Operator:
    """For a random walk whose sd is `width` cells."""
    if width < thresholds.RESOLVED:
        cells, widths = np.arange(float(size))[None], np.array([[width]])
        return lambda mass: np.exp(_over_noise(Curves(np.log(mass)[None]), cells, widths, quality)[0])
    reach = min(math.ceil(width * quality.reach), size - 1)
    return Convolution(np.exp(NormalLaw(0.0, width).log_pdf(np.arange(-reach, reach + 1.0))), reach)


def noise_nodes(width: float, quality: Quality) -> tuple[Array, Array]:
    """Standard normal values and their log weights, close enough for noise whose sd is `width` cells."""
    if width == 0:
        return np.zeros(1), np.zeros(1)
    reach = min(0.7 * quality.reach, 30 * quality.share)
    count = min(math.ceil(reach * max(2.5 * quality.finer, width)), int(1000 * quality.share))
    z = np.linspace(-reach, reach, 2 * count + 1)
    return z, _STANDARD.log_pdf(z) + math.log(reach / count)


def _as_rows(logs: Array, centres: Array, widths: Array) -> tuple[tuple[int, ...], bool, Array, Array, Array]:
    """The shape of the answer, whether all the lines share one kernel, and each array with a row for each line."""
    *lines, count = shape = (*logs.shape[:-1], centres.shape[-1])
    shared = centres.size == count and widths.size == 1
    centres, widths = np.broadcast_to(centres, shape), np.broadcast_to(widths, (*lines, 1))
    return shape, shared, logs.reshape(-1, logs.shape[-1]), centres.reshape(-1, count), widths.reshape(-1, 1)


def blur(logs: Array, centres: Array, widths: Array, quality: Quality) -> Array:
    """The log of the mean of `exp(logs)` under a normal density about each centre. Each line has one width."""
    shape, shared, logs, centres, widths = _as_rows(logs, centres, widths)
    parts = np.clip(np.ceil(thresholds.RESOLVED / widths[:, 0]), 1, thresholds.MOST_PARTS + 1).astype(int)
    if not shared or len(logs) == 1:  # no matrix product to repay the subdividing
        parts[parts > 1] = thresholds.MOST_PARTS + 1
    parts[widths[:, 0] < thresholds.NO_BLUR] = thresholds.MOST_PARTS + 2  # a group of their own
    blurred = np.empty(centres.shape)
    for part in np.unique(parts).tolist():
        group = np.flatnonzero(parts == part)
        for block in blocks(len(group), 8 * max(shape[-1], logs.shape[-1])):
            rows = group[block]
            if part > thresholds.MOST_PARTS:
                blurs = widths[rows] * (part == thresholds.MOST_PARTS + 1)
                blurred[rows] = _over_noise(Curves(logs[rows]), centres[rows], blurs, quality)
                continue
            fine = subdivided(logs[rows], part)
            if shared and len(logs) > 1 and quality.is_shallow and fine.shape[-1] * shape[-1] < 4 * BLOCK:
                kernel = NormalLaw(centres[0] * part, widths[0] * part).log_pdf(np.arange(fine.shape[-1])[:, None])
                blurred[rows] = log_product(fine, plain_weights(kernel))
            else:
                blurred[rows] = _over_cells(fine, centres[rows] * part, widths[rows] * part, quality)
    return blurred.reshape(shape)


def blur_bent(logs: Array, axis: Axis, centres: Array, sds: Array, quality: Quality) -> Array:
    """The same on bent cells, with the centres and sds in the unknown's own units.

    Near the bend the cells resolve the kernel, and far from it the kernel resolves the cells. Each sum is first taken
    over the cells, and again over the noise if wide cells had a share in it.
    """
    shape, shared, logs, centres, sds = _as_rows(logs, centres, sds)
    fine, blurred = axis.subdivided(2), np.empty(centres.shape)
    masses, widths = subdivided(logs, 2) + fine.log_widths, np.exp(fine.log_widths)
    for rows in blocks(len(logs), 8 * max(shape[-1], axis.size)):
        sums, unsure = np.full((2, *centres[rows].shape), -np.inf)
        for group in [slice(None)] if shared else (slice(line, line + 1) for line in range(len(sums))):
            at, sd = centres[rows][group][0], sds[rows][group][0, 0]
            if (near := widths < 2 * sd).any():
                kernel = plain_weights(NormalLaw(at, sd).log_pdf(fine.values[near, None]) + math.log(sd)) / sd
                terms, wide = masses[rows][group][:, near], widths[near] > sd
                sums[group] = log_product(terms, kernel)
                unsure[group] = log_product(terms, kernel * wide[:, None])
        blurred[rows] = sums
        if (columns := (again := ~(unsure < sums - thresholds.UNSURE)).any(0)).any():
            redone = _over_noise(Curves(logs[rows], axis.position), centres[rows][:, columns], sds[rows], quality)
            blurred[rows, columns] = np.where(again[:, columns], redone, sums[:, columns])
    return blurred.reshape(shape)


def shifted(logs: Array, axis: Axis, noise: Law, values: Array, quality: Quality) -> Array:
    """The log density at these values of a sum: one term has these log densities on the axis, and one is the noise.

    The integral is cut both along the cells and along the noise, so each piece is smooth whichever is wider.
    """
    lower, middle, upper = noise.from_normal(np.array([-0.5, 0, 0.5]))
    reach = np.arcsinh(8 * np.exp(axis.log_widths.max()) / (upper - lower))  # further out, the cells are the finer
    rungs = middle + (upper - lower) * np.sinh(np.arange(-reach, reach, quality.widest_cell))
    quantiles = np.r_[noise.from_normal(np.arange(-8, 8.1, 2 * quality.widest_cell)), rungs]
    curves, parts = Curves(logs, axis.position), []
    nodes, weights = (each[:, None, None] for each in np.polynomial.legendre.leggauss(4))
    cells = axis.values[:: 2 if axis.bend else 3]
    for block in blocks(len(values), 4 * len(nodes) * (len(cells) + len(quantiles))):
        at = values[block, None]
        cuts = np.sort(np.hstack([at - cells, np.broadcast_to(quantiles, (len(at), len(quantiles)))]))
        halves = np.diff(cuts) / 2
        steps = cuts[:, :-1] + halves * (1 + nodes)
        terms = curves(at - steps) + noise.log_pdf(steps) + np.log(halves * weights)
        parts.append(log_sum_exp(log_sum_exp(np.fmax(terms, -np.inf), 0), -1))
    return np.concatenate(parts)


def _over_cells(logs: Array, centres: Array, widths: Array, quality: Quality) -> Array:
    size = logs.shape[-1]
    band = int(min(2 * np.ceil(widths.max() * quality.reach) + 1, size))
    firsts = np.clip(np.rint(centres) - band // 2, 0, size - band).astype(np.intp)
    runs = np.lib.stride_tricks.sliding_window_view(logs, band, axis=-1)
    lines, gaps = np.repeat(np.arange(len(logs)), centres.shape[-1]), (centres - firsts).ravel()
    sums, firsts = np.empty(centres.size), firsts.ravel()
    for block in blocks(centres.size, 4 * band):
        kernel = NormalLaw(gaps[block], widths[lines[block], 0]).log_pdf(np.arange(band)[:, None])
        sums[block] = log_sum_exp(kernel + runs[lines[block], firsts[block]].T, 0)
    return sums.reshape(centres.shape)


def normal_mixture(log_weights: Array, law: NormalLaw, values: Array, quality: Quality) -> Array:
    """Its log density at rising values. Each run of them is summed over only the components that matter there."""
    live = log_weights > -np.inf
    log_weights, loc, scale = (np.broadcast_to(each, live.shape)[live] for each in (log_weights, law.loc, law.scale))
    logs = np.full(len(values), -np.inf)
    for start in range(0, len(values), _RUN):
        run = values[start : start + _RUN]
        bounds = log_weights + NormalLaw(loc, scale).log_pdf(np.clip(loc, run[0], run[-1]))
        least = (log_weights + NormalLaw(loc, scale).log_pdf(run[[0, -1], None])).max(1, initial=-np.inf).min()
        near = np.flatnonzero(bounds > least - quality.depth / 2)
        for cells in (near[block] for block in blocks(len(near), len(run))):
            terms = log_weights[cells] + NormalLaw(loc[cells], scale[cells]).log_pdf(run[:, None])
            logs[start : start + _RUN] = np.logaddexp(logs[start : start + _RUN], log_sum_exp(terms, 1))
    return logs


@functools.cache
def _hermite(count: int) -> tuple[Array, Array]:
    """Nodes, and log weights for integrating a function that is close to the standard normal density."""
    z, weights = np.polynomial.hermite_e.hermegauss(count)
    return z[:, None, None], (np.log(weights) + z**2 / 2)[:, None, None]


def _over_noise(curves: Curves, centres: Array, widths: Array, quality: Quality) -> Array:
    """Gauss-Hermite nodes about the integrand's own peak, which in a steep tail lies many sds from the centre."""
    if not widths.any():
        return curves(centres)
    before, at, after = curves(centres + np.array([-1.0, 0, 1])[:, None, None] * widths)
    slope, bend = (after - before) / 2, before - 2 * at + after
    smooth = np.isfinite(bend)
    variance = np.where(smooth, 1 / (1 - np.minimum(bend, 0)), 1.0)
    nodes, log_weights = _hermite(7 if quality.share == 1 else 5)
    z = np.where(smooth, slope * variance, 0.0) + np.sqrt(variance) * nodes
    terms = curves(centres + widths * z) + _STANDARD.log_pdf(z) + log_weights
    return np.asarray(log_sum_exp(terms, 0) + np.log(variance) / 2)


def pushed(logs: Array, images: Array, count: int) -> Array:
    """The log masses on `count` cells, after a monotone map has taken each old cell to the position in `images`."""
    size, targets = logs.shape[-1], np.arange(count, dtype=float)
    logs, images = logs.reshape(-1, size), images.reshape(-1, size)
    positions = np.full((len(logs), count), np.nan)
    for line, image in enumerate(images):
        if len(cells := np.flatnonzero(np.isfinite(image))) > 1:
            cells = cells if image[cells[-1]] > image[cells[0]] else cells[::-1]
            positions[line] = np.interp(targets, image[cells], cells, np.nan, np.nan)
    # The map is read as a log density would be. Scaling it down keeps its curves from being taken for wild ones.
    scale = 1e-6
    curves, nudge = Curves(np.nan_to_num(images * scale, nan=-np.inf, posinf=-np.inf)), 1e-3
    for _ in range(3):  # Newton's method, from a start that is already close
        before, after = curves(positions + np.array([-nudge, nudge])[:, None, None]) / scale
        slopes = (after - before) / (2 * nudge)
        positions -= np.clip(((before + after) / 2 - targets) / slopes, -0.5, 0.5)
    moved = Curves(logs)(positions) - np.log(np.abs(slopes))
    return np.where(moved < np.inf, moved, -np.inf)  # where the map is flat, the mass is lost, and shows as a leak


def forward_linear(logs: Array, old: Axis, new: Axis, step: LinearNormal, quality: Quality) -> Array:
    """The new log masses."""
    slope, offset, sd = step
    sd, log_widths = sd / np.abs(slope), new.log_widths - np.log(np.abs(slope))
    if old.bend:
        sources = (new.values - offset) / slope
        return np.asarray(blur_bent(logs - old.log_widths, old, sources, sd, quality) + log_widths)
    # The large terms cancel first, so that an offset of 1e9 leaves no rounding to roughen the cells.
    gaps = new.values - new.values[0] if new.bend else new.step * np.arange(new.size)
    centres = (new.values[0] - offset - slope * old.start + gaps) / (slope * old.step)
    return np.asarray(blur(logs, centres, sd / old.step, quality) + log_widths - math.log(old.step))


def log_masses(law: Law, axis: Axis) -> Array:
    """A cell that holds an edge of the law counts in part, so the error falls as the square of the cells' width."""
    low, high = map(float, law.support())
    if low <= axis.transform.low and high >= axis.transform.high:
        return np.asarray(law.log_pdf(axis.values) + axis.log_widths)
    edges = axis.position(np.clip([low, high], axis.transform.low, axis.transform.high))
    starts, ends = (np.clip(np.arange(axis.size) + side, *edges) for side in (-0.5, 0.5))
    middles = axis.value((starts + ends) / 2)
    return np.asarray(np.fmax(law.log_pdf(middles) + np.log(ends - starts), -np.inf) + axis.log_widths)


def has_long_tails(noise: Law | None) -> bool:
    """Whether the noise reaches over five times as far as normal noise with the same middle would."""
    if noise is None:
        return False
    far, near = (np.ptp(noise.from_normal(np.array([-z, z]))) / z for z in (6.0, 1.0))
    return bool(far > 5 * near)


def forward_adding(logs: Array, old: Axis, new: Axis, noise: Law, quality: Quality) -> Array:
    """The new log masses, after a step that adds the same noise to every value."""
    logs, ends = logs - old.log_widths, noise.from_normal(np.array([-6.0, 6.0]))
    if old.bend or has_long_tails(noise):
        return shifted(logs, old, noise, new.values, quality) + new.log_widths
    z, log_weights = noise_nodes(float(np.ptp(ends)) / 6 / old.step, quality)
    curves, steps = Curves(logs, old.position), noise.from_normal(z)[:, None]
    terms = (curves(new.values[b] - steps) + log_weights[:, None] for b in blocks(new.size, len(z)))
    return np.asarray(np.concatenate([log_sum_exp(each, 0) for each in terms]) + new.log_widths)
