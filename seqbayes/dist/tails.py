"""Logs of tail probabilities that stay accurate after the probability itself has underflowed.

SciPy's incomplete gamma and beta functions serve down to about 1e-280. Beyond that, so far out that a few terms
are plenty, their continued fractions take over (DLMF 8.9.1, 8.9.2 and 8.17.22). With large shapes, SciPy's
are slow or wrong, and Barndorff-Nielsen's saddle-point formula serves for the whole line.
"""

from collections.abc import Callable

import numpy as np
from scipy import special

from seqbayes.arrays import Numbers, log_complement
from seqbayes.dist.stirling import are_small, binomial_deviance, deviance, log_binomial, log_poisson
from seqbayes.dist.thresholds import CENTRAL, GAMMA_LIMIT, LARGE

UNDERFLOW = 1e-280
_TERMS = 40


def log_difference(log_a: Numbers, log_b: Numbers) -> Numbers:
    """`log(a - b)`, or `-inf` unless `a > b`."""
    return np.where(log_a > log_b, log_a + log_complement(log_b - log_a), -np.inf)


def _log_tail(p: Numbers, far: Callable[..., Numbers], *arguments: Numbers) -> Numbers:
    logs = np.asarray(np.log(p))
    if (tiny := np.asarray(p < UNDERFLOW)).any():
        logs[tiny] = np.fmax(far(*(np.broadcast_to(value, logs.shape)[tiny] for value in arguments)), -np.inf)
    return logs


def _log_fraction(term: Callable[[int], Numbers]) -> Numbers:
    """The log of `1 / (1 + d1 / (1 + d2 / (1 + ...)))`, given the terms `d`."""
    value: Numbers = 1.0
    for index in range(_TERMS, 0, -1):
        value = 1 + term(index) / value
    return -np.log(value)


def _by_size(shape: Numbers, small: Callable[..., Numbers], large: Callable[..., Numbers], *values: Numbers) -> Numbers:
    """Each formula, on its own elements only."""
    if are_small(shape):
        return small(*values)
    shape, *parts = np.broadcast_arrays(shape, *values)
    logs = np.empty(shape.shape)
    for formula, where in (large, shape >= LARGE), (small, ~(shape >= LARGE)):
        logs[where] = formula(*(part[where] for part in parts))
    return logs


def _score(half_deviance: Numbers, gap: Numbers, variance: Numbers, skewness: Numbers) -> Numbers:
    """The standard normal value with the same tail: the signed root of the deviance, corrected for skewness."""
    root, sd = np.sign(gap) * np.sqrt(2 * np.maximum(half_deviance, 0)), np.sqrt(variance)
    correction = np.where(np.abs(gap) < CENTRAL * variance, skewness / 6, np.log(gap / sd / root) / root)
    return np.where(np.isinf(root) | np.isinf(gap), gap * np.inf, root + correction)


def _gamma_score(a: Numbers, x: Numbers) -> Numbers:
    return _score(deviance(a, x - a, np.log(x)), x - a, a, 2 / np.sqrt(a))


def log_gamma_lower(a: Numbers, x: Numbers) -> Numbers:
    """`log P(X <= x)` for a gamma variable of shape `a` and rate 1."""

    def far(a: Numbers, x: Numbers) -> Numbers:
        fraction = _log_fraction(lambda i: (-(a + i // 2) if i % 2 else i // 2) * x / ((a + i - 1) * (a + i)))
        return log_poisson(a, x) + fraction

    def small(a: Numbers, x: Numbers) -> Numbers:
        return _log_tail(special.gammainc(a, x), far, a, x)

    return _by_size(a, small, lambda a, x: special.log_ndtr(_gamma_score(a, x)), a, x)


def log_gamma_upper(a: Numbers, x: Numbers) -> Numbers:
    """`log P(X > x)` for a gamma variable of shape `a` and rate 1."""

    def far(a: Numbers, x: Numbers) -> Numbers:
        return log_poisson(a, x) + np.log(a / x) + _log_fraction(lambda i: ((i + 1) // 2 - a if i % 2 else i // 2) / x)

    def small(a: Numbers, x: Numbers) -> Numbers:
        return _log_tail(special.gammaincc(a, x), far, a, x)

    return _by_size(a, small, lambda a, x: special.log_ndtr(-_gamma_score(a, x)), a, x)


def _far_beta(a: Numbers, b: Numbers, log_x: Numbers, log_rest: Numbers) -> Numbers:
    x = np.exp(log_x)

    def term(i: int) -> Numbers:
        m = i // 2
        return (-(a + m) * (a + b + m) if i % 2 else m * (b - m)) * x / ((a + i - 1) * (a + i))

    logs = log_binomial(a, b, log_x, log_rest) + np.log(b / (a + b)) + _log_fraction(term)
    if (huge := a > GAMMA_LIMIT).any():
        logs[huge] = log_gamma_upper(b[huge], -((a + (b - 1) / 2) * log_x)[huge])
    return logs


def _small_beta(a: Numbers, b: Numbers, log_x: Numbers, log_rest: Numbers) -> Numbers:
    a, b, log_x, log_rest = np.broadcast_arrays(a, b, log_x, log_rest)
    high = log_rest < np.log(CENTRAL)  # such an x has lost digits, which the rest still has
    p = np.asarray(special.betainc(a, b, np.exp(log_x)))
    if high.any():
        p[high] = special.betaincc(b[high], a[high], np.exp(log_rest[high]))
    return _log_tail(p, _far_beta, a, b, log_x, log_rest)


def _large_beta(a: Numbers, b: Numbers, log_x: Numbers, log_rest: Numbers) -> Numbers:
    variance = a * (b / (a + b))
    skewness = 2 * (b - a) / (a + b) / np.sqrt(variance)
    return special.log_ndtr(_score(*binomial_deviance(a, b, log_x, log_rest), variance, skewness))


def log_beta_tail(a: Numbers, b: Numbers, log_x: Numbers, log_rest: Numbers) -> Numbers:
    """`log P(X <= x)` for a beta variable, from `log(x)` and `log(1 - x)`. Swap each pair for `log P(X > x)`."""
    return _by_size(np.minimum(a, b), _small_beta, _large_beta, a, b, log_x, log_rest)
