"""Averages and quantiles of weighted particles, for many rows at once.

Each helper is whole-array NumPy on one row, with a loop that takes its place when compiled. An array of values or of
ancestors may have a single row, which then serves for all.
"""

from typing import TypeAlias

import numpy as np

from seqbayes.arrays import Array
from seqbayes.kernels.compiler import compiled_as, kernel
from seqbayes.kernels.genealogy import inner
from seqbayes.kernels.lanes import where

Pair: TypeAlias = tuple[float, float]

_BINS = 512


def _pulls_loop(terms: Array, weights: Array, ancestors: Array, line: Pair, light: float) -> Pair:
    """Descendants of one ancestor are adjacent, so a running total at the last of each gives their sums."""
    totals, families = np.empty(len(weights) + 2), np.uintp(1)
    totals[0] = total = faint = most = squares = 0.0
    for i in range(len(weights)):
        pull = weights[i] * (terms[i] * line[0] + line[1])
        if weights[i] < light:
            faint += pull
        else:
            total += pull
        families += np.uintp(i > 0 and ancestors[i] != ancestors[np.uintp(i - 1)])
        totals[families], most = total, where(pull > most, pull, most)
    for k in range(int(families)):
        squares += (totals[k + 1] - totals[k]) ** 2
    return squares + faint * faint, most


@compiled_as(lambda: _pulls_loop)
def _pulls(terms: Array, weights: Array, ancestors: Array, line: Pair, light: float) -> Pair:
    pulls = weights * (terms * line[0] + line[1])
    shared = np.bincount(np.where(weights < light, 0, ancestors + 1) if light else ancestors, pulls)
    return inner(shared, shared), pulls.max()


@kernel()
def averages(terms: Array, weights: Array, ancestors: Array, light: Pair, smaller: bool) -> Array:
    """Four rows: the average of the terms; the one that is judged, which may be that of their complements if it is
    `smaller`; the sum of the squares of each ancestor's pull on that, as a share of it; and the greatest pull of one
    particle. `light` is a weight under which particles count as one ancestor's, and an average under which they do.
    """
    found = np.empty((4, len(weights)))
    for row in range(len(weights)):
        own, family = terms[row % len(terms)], ancestors[row % len(ancestors)]
        found[0, row] = mean = np.float64(inner(weights[row], own))
        line = 1 / mean, -1.0  # from a term to its gap from the average, as a share of that
        if smaller and mean > 0.5:
            mean = np.float64(inner(weights[row], 1 - own))
            line = -1 / mean, 1 / mean - 1
        found[1, row] = mean
        found[2, row], found[3, row] = _pulls(own, weights[row], family, line, light[0] * (mean < light[1]))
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
    """On each row, the least value at which the weights up to it reach the level. Compiled, it needs finite values."""
    found = np.empty(len(weights))
    for row in range(len(weights)):
        found[row] = _quantile(values[row % len(values)], weights[row], levels[row])
    return found
