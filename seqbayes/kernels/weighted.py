"""Averages and quantiles of weighted particles, for many rows at once.

Each helper is whole-array NumPy on one row, with a loop that takes its place when compiled. An array of values or of
ancestors may have a single row, which then serves for all.
"""

import numpy as np

from seqbayes.arrays import Array, dot
from seqbayes.kernels.compiler import compiled_as, kernel

_BINS = 512


def _pulls_loop(terms: Array, weights: Array, ancestors: Array, light: float) -> tuple[float, float, float]:
    """Descendants of one ancestor are adjacent, so a running total gives each one's product with those before it."""
    mean = 0.0
    for i in range(len(weights)):
        mean += weights[i] * terms[i]
    squares = run = faint = most = 0.0
    ancestor, scale = ancestors[0], 1 / mean
    for i in range(len(weights)):
        pull, is_light = weights[i] * (terms[i] * scale - 1), np.float64(weights[i] < light)
        run, ancestor, own = run * np.float64(ancestors[i] == ancestor), ancestors[i], pull * (1 - is_light)
        squares += own * (own + 2 * run)
        run, faint, most = run + own, faint + pull * is_light, max(most, pull)
    return mean, squares + faint * faint, most


@compiled_as(lambda: _pulls_loop)
def _pulls(terms: Array, weights: Array, ancestors: Array, light: float) -> tuple[float, float, float]:
    mean = dot(weights, terms)
    pulls = weights * (terms / mean - 1)
    shared = np.bincount(np.where(weights < light, 0, ancestors + 1), pulls)
    return mean, dot(shared, shared), pulls.max()


@kernel()
def averages(terms: Array, weights: Array, ancestors: Array, light: float) -> Array:
    """Three rows: the average of the terms; the sum of the squares of each ancestor's pull on it, as a share of it; and
    the greatest pull of one particle. Those lighter than `light` count as one ancestor's.
    """
    found = np.empty((3, len(weights)))
    for row in range(len(weights)):
        found[0, row], found[1, row], found[2, row] = _pulls(
            terms[row % len(terms)], weights[row], ancestors[row % len(ancestors)], light
        )
    return found


def _quantile_loop(values: Array, weights: Array, level: float) -> float:
    """A histogram finds the few values that are worth sorting."""
    low = high = values[0]
    for i in range(len(values)):
        low, high = min(low, values[i]), max(high, values[i])
    scale = (_BINS - 1) / (high - low)
    scale = scale if scale < np.inf else 0.0
    bins, totals = np.empty(len(values), np.uint32), np.zeros(_BINS)
    for i in range(len(values)):
        bins[i] = np.uint32((values[i] - low) * scale if scale else 0.0)
    for i in range(len(values)):
        totals[bins[i]] += weights[i]
    chosen, last = 0, bins.max()
    while chosen < last and totals[chosen] < level:
        chosen, level = chosen + 1, level - totals[chosen]
    members = np.flatnonzero(bins == chosen)
    for i in members[np.argsort(values[members])]:
        if (level := level - weights[i]) <= 0:
            break
    return float(values[i])


@compiled_as(lambda: _quantile_loop)
def _quantile(values: Array, weights: Array, level: float) -> float:
    order = np.argsort(values)
    return float(values[order[np.searchsorted(np.cumsum(weights[order])[:-1], level)]])


@kernel()
def quantiles(values: Array, weights: Array, levels: Array) -> Array:
    """On each row, the least value at which the weights up to it reach the level. The values are finite."""
    found = np.empty(len(weights))
    for row in range(len(weights)):
        found[row] = _quantile(values[row % len(values)], weights[row], levels[row])
    return found
