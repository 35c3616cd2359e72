"""Known answers, by plain methods that share nothing with seqbayes. tests/test_sweep_references.py pits them
against each other."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import mpmath
import numpy as np
from scipy import stats
from scipy.interpolate import CubicSpline
from scipy.optimize import brentq
from scipy.special import gammaln, logsumexp, softmax

DEPTH = 45  # Mass this many nats under the peak cannot show, even in a variance.
MARGIN = 10  # Cells kept around that mass, since the neck of a funnel can pass between points.
FAINT = 1e-10  # The most mass that the edges of a lattice may hold.
SETTLED = 1e-6  # Halving the cells must change an integral by less than a hundredth of the tolerance it will judge.


class Answer(NamedTuple):
    """The truth after some rows of the data, and the quantile function of the first unknown after the last row."""

    rows: np.ndarray
    log_evidence: np.ndarray
    moments: dict[str, tuple[np.ndarray, np.ndarray]]
    quantile: Callable[[float], float]
    chances: Mapping[str, np.ndarray] = {}  # of the states of a discrete unknown, by column


def every_row(log_evidence, quantile, **moments):
    return Answer(np.arange(len(log_evidence)), log_evidence, moments, quantile)


def mixed(weights, means, variances=0.0):
    """The mean and sd of a mixture whose parts lie along the last axis."""
    mean = (weights * means).sum(axis=-1)
    return mean, np.sqrt((weights * ((means - mean[..., None]) ** 2 + variances)).sum(axis=-1))


def lattice_quantile(points, masses, natural=lambda u: u):
    # A spline through the masses themselves would ring where a tail falls steeply.
    logs = CubicSpline(points, np.log(np.maximum(masses, 1e-40 * masses.max())))
    points = np.linspace(points[0], points[-1], 16 * len(points))
    area = CubicSpline(points, np.exp(logs(points))).antiderivative()
    return lambda p: natural(brentq(lambda u: area(u) / area(points[-1]) - p, points[0], points[-1], xtol=1e-13))


def normal_terms(y, design, noise_sd, mean, sd, keep=1.0, step_variance=0.0):
    """A Kalman filter for y = design @ x + noise. Before each row, x becomes `keep @ x` plus independent noise.

    Gives each row's means and variances, and the running sums of squared standard residuals and of log(2 pi variance).
    """
    steps, size = len(y), len(mean)
    design, step_variance = np.broadcast_to(design, (steps, size)), np.broadcast_to(step_variance, (steps, size))
    keep = keep if np.ndim(keep) else keep * np.eye(size)
    mean, cov, squares, logs, history = np.array(mean, float), np.diag(np.square(sd)), 0.0, 0.0, []
    for value, h, q in zip(y, design, step_variance, strict=True):
        mean, cov = keep @ mean, keep @ cov @ keep.T + np.diag(q)
        if not np.isnan(value):
            residual, variance = value - h @ mean, h @ cov @ h + noise_sd**2
            gain = cov @ h / variance
            rest = np.eye(size) - np.outer(gain, h)
            mean, cov = mean + gain * residual, rest @ cov @ rest.T + noise_sd**2 * np.outer(gain, gain)
            squares, logs = squares + residual**2 / variance, logs + np.log(2 * np.pi * variance)
        history.append((mean, np.diag(cov), squares, logs))
    return [np.array(column) for column in zip(*history, strict=True)]


def kalman(names, *model, **dynamics):
    means, variances, squares, logs = normal_terms(*model, **dynamics)
    moments = {name: (means[:, i], np.sqrt(variances[:, i])) for i, name in enumerate(names)}
    return every_row(-(squares + logs) / 2, stats.norm(means[-1, 0], np.sqrt(variances[-1, 0])).ppf, **moments)


def normal_inverse_gamma(names, y, design, mean, relative_sd, df, scale):
    """Regression with an unknown `sigma`, which also multiplies each coefficient's prior sd."""
    means, variances, squares, logs = normal_terms(y, design, 1.0, mean, relative_sd)
    seen = np.cumsum(~np.isnan(y))
    first_shape, first_rate = df / 2, df * scale**2 / 2
    shape, rate = first_shape + seen / 2, first_rate + squares / 2
    log_evidence = gamma_log_norm(shape, rate) - gamma_log_norm(first_shape, first_rate) - logs / 2
    square, sigma = rate / (shape - 1), np.sqrt(rate) * np.exp(gammaln(shape - 0.5) - gammaln(shape))
    moments = {name: (means[:, i], np.sqrt(square * variances[:, i])) for i, name in enumerate(names)}
    precision = stats.gamma(shape[-1], scale=1 / rate[-1])
    return every_row(
        log_evidence, lambda p: precision.isf(p) ** -0.5, sigma=(sigma, np.sqrt(square - sigma**2)), **moments
    )


def walk_with_unknown_noise(y, mean, sd, step_sd, noise_guess, noise_log_sd):
    """A local-level filter for each of many values of `sigma`, which has a log-normal prior."""
    z = np.linspace(-10, 14, 1201)
    sigma, log_mass = noise_guess * np.exp(noise_log_sd * z), stats.norm.logpdf(z) + np.log(z[1] - z[0])
    mean, variance, history = np.full_like(z, mean), np.full_like(z, sd**2), []
    for value in y:
        variance = variance + step_sd**2
        total = variance + sigma**2
        log_mass = log_mass + stats.norm.logpdf(value, mean, np.sqrt(total))
        mean, variance = mean + (value - mean) * variance / total, variance * sigma**2 / total
        history.append((log_mass, mean, variance))
    log_mass, means, variances = map(np.array, zip(*history, strict=True))
    weights = softmax(log_mass, axis=1)
    quantile = lattice_quantile(z, weights[-1], lambda u: noise_guess * np.exp(noise_log_sd * u))
    return every_row(
        logsumexp(log_mass, axis=1), quantile, sigma=mixed(weights, sigma), x=mixed(weights, means, variances)
    )


def gamma_log_norm(shape, rate):
    return gammaln(shape) - shape * np.log(rate)


def gamma(shape, rate, events, exposures, log_constants):
    """Each row's likelihood is exp(log_constant) * x**events * exp(-x * exposure)."""
    shapes, rates = shape + np.cumsum(events), rate + np.cumsum(exposures)
    log_evidence = np.cumsum(log_constants) + gamma_log_norm(shapes, rates) - gamma_log_norm(shape, rate)
    quantile = stats.gamma(shapes[-1], scale=1 / rates[-1]).ppf
    return every_row(log_evidence, quantile, x=(shapes / rates, np.sqrt(shapes) / rates))


def beta(a, b, successes, trials):
    a_after, b_after = a + np.cumsum(successes, dtype=float), b + np.cumsum(trials - successes, dtype=float)
    with mpmath.workdps(40):  # With billions of trials, the log-gammas cancel to nothing in double precision.
        ways = np.cumprod([mpmath.binomial(int(n), int(k)) for n, k in zip(trials, successes, strict=True)])
        hits, misses = np.cumsum(successes).tolist(), np.cumsum(trials - successes).tolist()
        norms = [mpmath.beta(mpmath.mpf(a) + k, mpmath.mpf(b) + m) for k, m in zip(hits, misses, strict=True)]
        log_evidence = np.array([float(mpmath.log(z)) for z in ways * norms / mpmath.beta(a, b)])
    posterior = stats.beta(a_after, b_after)
    return every_row(log_evidence, stats.beta(a_after[-1], b_after[-1]).ppf, x=(posterior.mean(), posterior.std()))


def change_points(shape, rate, prob, counts):
    """A Poisson mean that is redrawn from its gamma prior: a mixture, with a part for each time of the last change."""
    log_mass, shapes, rates, history = np.zeros(1), np.array([shape]), np.array([rate]), []
    for count in counts:
        log_mass = np.append(log_mass + np.log1p(-prob), logsumexp(log_mass) + np.log(prob))
        shapes, rates = np.append(shapes, shape), np.append(rates, rate)
        log_mass += gamma_log_norm(shapes + count, rates + 1) - gamma_log_norm(shapes, rates) - gammaln(count + 1)
        shapes, rates = shapes + count, rates + 1
        history.append((logsumexp(log_mass), *mixed(softmax(log_mass), shapes / rates, shapes / rates**2)))
    log_evidence, means, sds = np.transpose(history)
    parts = stats.gamma(shapes, scale=1 / rates)
    far = parts.isf(1e-12).max()
    return every_row(
        log_evidence, lambda p: brentq(lambda x: softmax(log_mass) @ parts.cdf(x) - p, 0, far), x=(means, sds)
    )


def lattice_walk(log_likelihood, y, mean, sd, step_sd, low, high, spacing):
    """A random walk on one fixed, fine, wide lattice, with nothing trimmed until it underflows."""
    x = np.arange(low, high, spacing)
    reach = min(int(38 * step_sd / spacing), (len(x) - 1) // 2)
    kernel = stats.norm.pdf(np.arange(-reach, reach + 1) * spacing, 0, step_sd) * spacing
    predicted, gains, history = stats.norm.pdf(x, mean, np.hypot(sd, step_sd)) * spacing, [], []
    for logs in log_likelihood(np.asarray(y)[:, None], x):
        masses = predicted * np.exp(logs - logs.max())
        gains.append(np.log(masses.sum()) + logs.max())
        history.append(masses / masses.sum())
        predicted = np.convolve(history[-1], kernel, "same")
    weights = np.array(history)
    assert weights[:, [0, -1]].max() < FAINT, "the lattice is too narrow"
    return every_row(np.cumsum(gains), lattice_quantile(x, weights[-1]), x=mixed(weights, x))


class Axis(NamedTuple):
    """An unknown as a smooth function of a coordinate u, with the prior's log density in u."""

    natural: Callable
    log_prior: Callable = stats.norm.logpdf
    reach: float = 60.0


def integrate(log_likelihood, axes):
    """The trapezoid rule: close in on the mass, then halve the cells until nothing changes."""

    def lattice(box, count):
        lines = [np.linspace(low, high, count) for low, high in box]
        mesh = np.meshgrid(*lines, indexing="ij")
        values = [axis.natural(u) for axis, u in zip(axes, mesh, strict=True)]
        with np.errstate(over="ignore", divide="ignore"):
            logs = log_likelihood(*values) + sum(axis.log_prior(u) for axis, u in zip(axes, mesh, strict=True))
        return lines, values, logs + sum(np.log(line[1] - line[0]) for line in lines)

    def summary(lines, values, logs):
        masses = softmax(logs)
        quantile = lattice_quantile(lines[0], masses.reshape(len(masses), -1).sum(axis=1))
        moments = np.array([mixed(masses.ravel(), value.ravel()) for value in values])
        far = np.array([[quantile(p), quantile(1 - p)] for p in (1e-9, 2e-9)])
        return logsumexp(logs), moments, far, quantile

    box, count = np.array([(-axis.reach, axis.reach) for axis in axes]), 4001 if len(axes) == 1 else 201
    while True:
        lines, _, logs = lattice(box, count)
        heavy = np.nonzero(logs > logs.max() - DEPTH)
        ends = [np.clip([at.min() - MARGIN, at.max() + MARGIN], 0, count - 1) for at in heavy]
        box = np.array([line[at] for line, at in zip(lines, ends, strict=True)])
        if min(high - low for low, high in ends) > count / 2:
            break
    coarse_evidence, coarse, coarse_far, _ = summary(*lattice(box, count))
    for _ in range(5):
        count = 2 * count - 1
        lines, values, logs = lattice(box, count)
        log_evidence, moments, far, quantile = summary(lines, values, logs)
        settled = (
            abs(log_evidence - coarse_evidence) < SETTLED and (abs(moments - coarse) < SETTLED * moments[:, 1:]).all()
        )
        # A steep tail can need finer cells than the moments do.
        if settled and (abs(far - coarse_far) <= 0.02 * abs(far[1] - far[0])).all():
            assert sum(softmax(logs).take([0, -1], axis).sum() for axis in range(len(axes))) < FAINT, "mass is cut off"
            return log_evidence, moments, lambda p, quantile=quantile: axes[0].natural(quantile(p))
        coarse_evidence, coarse, coarse_far = log_evidence, moments, far
    raise ArithmeticError("the quadrature did not settle")


def quadrature(log_likelihood, data, **axes):
    """`log_likelihood(*columns, *unknowns)` broadcasts. One unknown is solved at rows 1, 2, 4, ...; two at the last."""

    def after(count):
        def total(*unknowns):
            return log_likelihood(*(column[:count] for column in data), *(u[..., None] for u in unknowns)).sum(axis=-1)

        return integrate(total, list(axes.values()))

    steps = len(data[0])
    counts = [2**k for k in range(steps.bit_length()) if 2**k < steps and len(axes) == 1] + [steps]
    log_evidence, moments, quantiles = zip(*map(after, counts), strict=True)
    by_name = dict(zip(axes, np.transpose(moments, (1, 2, 0)), strict=True))
    return Answer(np.array(counts) - 1, np.array(log_evidence), by_name, quantiles[-1])
