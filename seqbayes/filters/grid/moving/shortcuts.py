"""The new log masses after a step of a special form: linear with normal noise, added noise, or a fresh draw."""

import math

import numpy as np

from seqbayes.arrays import Array, log_sum_exp
from seqbayes.dist.law import Law
from seqbayes.filters.grid.moving import quadrature
from seqbayes.filters.grid.moving.interpolation import Curves, blocks
from seqbayes.filters.grid.moving.placing import Quality
from seqbayes.numerics.lattice import Axis


def forward_linear(
    logs: Array, old: Axis, new: Axis, slope: Array, offset: Array, sd: Array, quality: Quality
) -> Array:
    sd, log_widths = sd / np.abs(slope), new.log_widths - np.log(np.abs(slope))
    if old.bend:
        return np.asarray(
            quadrature.blur_bent(logs - old.log_widths, old, (new.values - offset) / slope, sd, quality) + log_widths
        )
    # The large terms cancel first, so that an offset of 1e9 leaves no rounding to roughen the cells.
    gaps = new.values - new.values[0] if new.bend else new.step * np.arange(new.size)
    centres = (new.values[0] - offset - slope * old.start + gaps) / (slope * old.step)
    return np.asarray(quadrature.blur(logs, centres, sd / old.step, quality) + log_widths - math.log(old.step))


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
    logs, ends = logs - old.log_widths, noise.from_normal(np.array([-6.0, 6.0]))
    if old.bend or has_long_tails(noise):
        return quadrature.shifted(logs, old, noise, new.values, quality) + new.log_widths
    z, log_weights = quadrature.noise_nodes(float(np.ptp(ends)) / 6 / old.step, quality)
    curves, steps = Curves(logs), noise.from_normal(z)[:, None]
    terms = (curves(old.position(new.values[b] - steps)) + log_weights[:, None] for b in blocks(new.size, len(z)))
    return np.asarray(np.concatenate([log_sum_exp(each, 0) for each in terms]) + new.log_widths)
