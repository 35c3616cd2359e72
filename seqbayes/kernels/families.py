"""The family tree of a particle filter: who is copied, and how alike the copies still are.

Each helper is whole-array NumPy, with a loop that takes its place when compiled. So both ways are quick.
"""

import numpy as np

from seqbayes.arrays import Array, dot
from seqbayes.kernels.compiler import compiled_as, kernel
from seqbayes.kernels.elementary import exp


def _exp_loop(logs: Array) -> Array:
    values = np.empty(len(logs))
    for i in range(len(logs)):
        values[i] = exp(logs[i])
    return values


@compiled_as(lambda: _exp_loop)
def _exp(logs: Array) -> Array:
    return np.exp(logs)


def _dot_loop(a: Array, b: Array) -> float:
    total = 0.0
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


@compiled_as(lambda: _dot_loop)
def _dot(a: Array, b: Array) -> float:
    return float(dot(a, b))


def _squares_loop(founders: Array, weights: Array, row: Array, mean: float) -> tuple[float, ...]:
    """Relatives are neighbours, so a running total that restarts gives each one's product with those before it."""
    own = pairs = variance = alone = shared = family = family_pull = 0.0
    founder = founders[0]
    for i in range(len(row)):
        weight, related, founder = weights[i], np.float64(founders[i] == founder), founders[i]
        pull = weight * (row[i] - mean)
        own, alone, variance = own + weight * weight, alone + pull * pull, variance + pull * (row[i] - mean)
        pairs, shared = pairs + related * weight * family, shared + related * pull * family_pull
        family, family_pull = related * family + weight, related * family_pull + pull
    return own, own + 2 * pairs, variance, alone, alone + 2 * shared


@compiled_as(lambda: _squares_loop)
def _squares(founders: Array, weights: Array, row: Array, mean: float) -> tuple[float, ...]:
    """The squared weights, summed by particle and by family; the row's variance; and the squared pulls on its mean,
    summed by particle and by family.
    """
    pulls = weights * (row - mean)
    families, family_pulls = np.bincount(founders, weights), np.bincount(founders, pulls)
    factors = (weights, weights), (families, families), (pulls, row - mean), (pulls, pulls), (family_pulls,) * 2
    return tuple(_dot(a, b) for a, b in factors)


def _teeth_loop(weights: Array, offset: float, size: int) -> Array:
    total = 0.0
    for i in range(len(weights)):
        weights[i] = total = total + weights[i]
    scale, counts = size / total, np.zeros(size + 2, np.intp)
    for i in range(len(weights)):
        counts[np.uintp(int(weights[i] * scale + offset))] = i + 1
    latest = 0
    for tooth in range(size):
        counts[tooth] = latest = max(latest, counts[tooth])
    return counts[:size]


@compiled_as(lambda: _teeth_loop)
def _teeth(weights: Array, offset: float, size: int) -> Array:
    """For each tooth of the comb, how many of the running totals end before it. The weights may be overwritten."""
    totals = np.cumsum(weights)
    return np.cumsum(np.bincount((totals * (size / totals[-1]) + offset).astype(np.intp), minlength=size)[:size])


@kernel()
def parents_of(log_weights: Array, offset: float, size: int) -> Array:
    """Systematic resampling: the particle under each tooth of a comb that is laid along the weights."""
    return _teeth(_exp(log_weights), max(offset, 1e-6), size)  # so that rounding cannot lose the last tooth


@kernel()
def survey(rows: Array, log_weights: Array, founders: Array) -> tuple[float, float, int, float]:
    """Four findings: the sum of the families' squared weights; the greatest variance of any row's mean, in units of
    that row's variance; which row that is; and the greatest correlation between relatives.
    """
    weights = _exp(log_weights)
    concentration, greatest, worst, likeness = 0.0, 0.0, 0, 0.0
    for index in range(len(rows)):
        mean = _dot(weights, rows[index]) / weights.sum()
        own, concentration, variance, alone, together = _squares(founders, weights, rows[index], mean)
        if (1e-13 * mean) ** 2 < variance < np.inf:  # or else the row is constant, but for rounding
            if together / variance > greatest:
                greatest, worst = together / variance, index
            if concentration - own > 1e-9 * concentration:
                likeness = max(likeness, (together - alone) / variance / (concentration - own))
    return concentration, greatest, worst, likeness
