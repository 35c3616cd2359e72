"""Known answers for nested models: a plain exact filter at every point of a lattice of the parameters.

A filter takes its parameters as arrays of points. It gives their log likelihoods, and the mean and variance of each
inner quantity: after the last row, and on the row `then` given all the rows.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import gammaln, logsumexp, ndtr, softmax

from benchmarks.sweep.references import DEPTH, FAINT, SETTLED, lattice_quantile, mixed

MOST_POINTS, MOST_ZOOMS = 3_500_000, 40


def matrix(rows):
    """Numbers and arrays of points as one array, with the points last."""
    entries = np.broadcast_arrays(*(np.atleast_1d(entry) for row in rows for entry in row))
    return np.reshape(entries, (len(rows), len(rows[0]), -1))


def times(a, b):
    return np.einsum("ij...,jk...->ik...", a, b)


def kalman(names, y, design, noise_sd, mean, sd, then, keep=None, step_sd=0.0, gaps=1.0):
    """For y = design @ x + noise. Before each row, x becomes `keep @ x` plus noise of `step_sd` for a unit gap."""
    size, log_likelihood = len(names), 0.0
    eye, design = np.eye(size)[..., None], np.broadcast_to(design, (len(y), size))
    keep, step = eye if keep is None else matrix(keep), eye * matrix([step_sd] if np.iterable(step_sd) else [[0]]) ** 2
    mean, cov = matrix([[each] for each in mean]), eye * matrix([sd]) ** 2
    old_mean, old_variance, cross = mean, 0.0, cov
    for row, (value, h, gap) in enumerate(zip(y, design[:, None, :, None], np.broadcast_to(gaps, len(y)), strict=True)):
        mean, cross = times(keep, mean), times(keep, cross)
        cov = times(times(keep, cov), keep.swapaxes(0, 1)) + gap * step
        if row == then:
            old_mean, old_variance, cross = mean, np.diagonal(cov).T, cov
        if np.isnan(value):
            continue
        residual, shared, old = value - times(h, mean)[0, 0], times(h, cov), times(h, cross)
        variance = times(shared, h.swapaxes(0, 1))[0, 0] + noise_sd**2
        log_likelihood = log_likelihood - (residual**2 / variance + np.log(2 * np.pi * variance)) / 2
        gain = shared.swapaxes(0, 1) / variance
        rest = eye - gain * h
        mean, cross = mean + gain * residual, times(rest, cross)
        cov = times(times(rest, cov), rest.swapaxes(0, 1)) + noise_sd**2 * gain * gain.swapaxes(0, 1)
        old_mean, old_variance = (
            old_mean + old.swapaxes(0, 1) * residual / variance,
            old_variance - old[0] ** 2 / variance,
        )
    now = {name: (mean[i, 0], cov[i, i]) for i, name in enumerate(names)}
    return log_likelihood, now, {name: (old_mean[i, 0], old_variance[i]) for i, name in enumerate(names)}


def poisson(counts, means):
    """Each row's likelihood under each of the means. A blank has none."""
    logs = np.log(means)
    return (1.0 if np.isnan(k) else np.exp(k * logs - means - gammaln(k + 1)) for k in counts)


def forward(names, start, likelihoods, then, table=None):
    """The forward algorithm. `likelihoods` yields each row's, by state and point. Without a table, nothing moves."""
    chances, log_likelihood = np.reshape(start, (1, len(names), -1)), 0.0
    for row, likelihood in enumerate(likelihoods):
        if table is not None:
            chances = times(chances, table)
            if row == then:  # From here on, a line for each state that it was in then.
                chances = chances * np.eye(len(names))[..., None]
        chances = chances * likelihood
        total = chances.sum(axis=(0, 1))
        chances, log_likelihood = chances / total, log_likelihood + np.log(total)
    now, old = chances.sum(axis=0), chances.sum(axis=0 if table is None else 1)
    return log_likelihood, *(
        {name: (p, abs(p - p * p)) for name, p in zip(names, each, strict=True)} for each in (now, old)
    )


class Mixture(NamedTuple):
    """A posterior as weighted points, with each quantity's mean and variance at each."""

    log_evidence: float
    weights: np.ndarray
    now: dict
    then: dict
    first_quantile: Callable  # the quantile function of the first parameter

    def moments(self, parts):
        return {name: mixed(self.weights, *part) for name, part in parts.items()}

    def quantile(self, name, noise_variance=0.0):
        """The quantile function of a normal inner unknown, or of a reading of it."""
        means, variances = self.now[name]
        mean, sd = mixed(self.weights, means, variances + noise_variance)
        centres, scales = (means - mean) / sd, np.sqrt(np.maximum(variances + noise_variance, 1e-300)) / sd

        def at(p):
            sign, tail = (1, p) if p < 0.5 else (-1, 1 - p)
            u = brentq(lambda u: self.weights @ ndtr(sign * (np.sinh(u) - centres) / scales) - tail, -30, 30)
            return mean + sd * np.sinh(u)

        return at


def solve(given, axes):
    """The trapezoid rule over `given(**parameters)`: close in on the mass, then add points until nothing changes."""

    def lattice(box, count):
        lines = [np.linspace(low, high, count) for low, high in box]
        mesh = dict(zip(axes, (u.ravel() for u in np.meshgrid(*lines, indexing="ij")), strict=True))
        with np.errstate(all="ignore"):  # Far from the mass, a variance may round to nothing.
            values = {name: axes[name].natural(u) for name, u in mesh.items()}
            logs, now, then = given(**values)
            logs = np.nan_to_num(logs + sum(axes[name].log_prior(u) for name, u in mesh.items()), nan=-np.inf)
        logs = logs.reshape([count] * len(axes)) + sum(np.log(line[1] - line[0]) for line in lines)
        return lines, logs, now | {name: (value, 0.0) for name, value in values.items()}, then

    def mixture(lines, logs, *parts):
        masses, kept = softmax(logs), logs.ravel() > logs.max() - 2 * DEPTH
        assert sum(masses.take([0, -1], axis).sum() for axis in range(len(axes))) < FAINT, "mass is cut off"
        parts = ({k: [np.broadcast_to(a, kept.shape)[kept] for a in v] for k, v in part.items()} for part in parts)
        first = lattice_quantile(
            lines[0], masses.reshape(len(masses), -1).sum(axis=1), next(iter(axes.values())).natural
        )
        return Mixture(logsumexp(logs), masses.ravel()[kept], *parts, first)

    widest, count = np.array([(-axis.reach, axis.reach) for axis in axes.values()]), {1: 201, 2: 49, 3: 27}[len(axes)]
    box, outward = widest, np.array([-1, 1])
    for _ in range(MOST_ZOOMS):
        logs = lattice(box, count)[1]
        ends = np.array([(at.min(), at.max()) for at in np.nonzero(logs > logs.max() - DEPTH)])
        # A coarser lattice can step over part of a thin ridge, so a side that the mass touches moves out again.
        touched = (ends == [0, count - 1]) & ~np.isclose(box, widest)
        wanted = np.where(touched, ends + outward * (count // 2), np.clip(ends + 2 * outward, 0, count - 1))
        box = np.clip(box[:, :1] + wanted * np.diff(box) / (count - 1), widest[:, :1], widest[:, 1:])
        if np.diff(wanted).min() > 0.7 * count and not touched.any():
            break
    coarse_evidence, coarse = np.inf, 0.0
    while count ** len(axes) < MOST_POINTS:
        found = mixture(*lattice(box, count))
        moments = np.array([*found.moments(found.now).values(), *found.moments(found.then).values()])
        room = 10 * SETTLED * moments[:, 1:] + 1e-12 * abs(moments[:, :1])  # A certain state has no sd.
        if abs(found.log_evidence - coarse_evidence) < 10 * SETTLED and (abs(moments - coarse) <= room).all():
            return found
        coarse_evidence, coarse, count = found.log_evidence, moments, round(1.4 * count)
    raise ArithmeticError("the quadrature did not settle")
