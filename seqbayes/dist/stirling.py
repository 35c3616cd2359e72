"""Poisson and binomial probabilities in which no large terms cancel, after Loader. The counts need not be whole.

A log probability is its highest value over the parameter, which Stirling's series gives, less a deviance, which is
small wherever the probability is not. The gamma, beta and negative binomial densities are multiples of these two.
"""

import math

import numpy as np
from scipy import special

from seqbayes.arrays import Array, Numbers
from seqbayes.dist.thresholds import LARGE


def are_small(counts: Numbers) -> bool:
    """Whether the textbook formulas, which are quicker, will do."""
    small = counts < LARGE
    return bool(small.all() if isinstance(small, np.ndarray | np.bool_) else np.all(small))


def times_log(count: Numbers, log: Numbers) -> Numbers:
    """`count * log`, with `0 * -inf = 0`. The log is taken once for each point, not for each row too."""
    return np.where(count == 0, 0.0, count * log)


def deviance(k: Numbers, gap: Numbers, log_mean: Numbers) -> Numbers:
    """`k * log(k / mean) + gap`, where `gap = mean - k`: half the Poisson deviance."""
    return gap - times_log(k, np.where(np.abs(gap) < k / 2, np.log1p(np.divide(gap, k)), log_mean - np.log(k)))


def log_rising(x: Array, k: Array) -> Array:
    """`log(gamma(x + k) / gamma(x))`, however large `x` is. Rows that are alike, as most are, are worked out once."""
    if k.shape[1:] == (1,) and len(x) > 1 and (x == x[0]).all():
        counts, places = np.unique(k, return_inverse=True)
        return log_rising(x[:1], counts[:, None])[places.ravel()]
    x = np.where(x > 0, np.maximum(x, 1e-300), x)  # a vague prior's draw may be so small that gammaln overflows
    plain: Array = special.gammaln(x + k) - special.gammaln(x)
    if are_small(x):
        return plain
    return np.where(x < LARGE, plain, (x - 0.5) * np.log1p(k / x) + k * (np.log(x + k) - 1) - k / (x + k) / (12 * x))


def log_poisson_peak(k: Numbers) -> Numbers:
    """The log probability of `k` events when `k` are expected."""
    plain = special.xlogy(k, k) - k - special.gammaln(k + 1)
    return plain if are_small(k) else np.where(k < LARGE, plain, -np.log(2 * math.pi * k) / 2 - np.divide(1 / 12, k))


def log_poisson(k: Numbers, mean: Numbers) -> Numbers:
    return log_poisson_peak(k) - deviance(k, mean - k, np.log(mean))


def binomial_deviance(hits: Numbers, misses: Numbers, log_p: Numbers, log_q: Numbers) -> tuple[Numbers, Numbers]:
    """Half the deviance, and by how much the hits fall short of those expected."""
    gap, log_n = misses * np.exp(log_p) - hits * np.exp(log_q), np.log(hits + misses)
    return deviance(hits, gap, log_n + log_p) + deviance(misses, -gap, log_n + log_q), gap


def log_binomial_peak(hits: Numbers, misses: Numbers) -> Numbers:
    return log_poisson_peak(hits) + log_poisson_peak(misses) - log_poisson_peak(hits + misses)


def log_binomial(hits: Numbers, misses: Numbers, log_p: Numbers, log_q: Numbers) -> Numbers:
    return log_binomial_peak(hits, misses) - binomial_deviance(hits, misses, log_p, log_q)[0]
