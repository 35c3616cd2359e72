"""The family tree of a particle filter: who is copied, and how alike the copies still are.

Both kernels are whole-array code, so they are quick uncompiled too.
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


def _family_squares_loop(founders: Array, values: Array) -> float:
    """Relatives are neighbours, and each adds its own square and twice its product with those before it."""
    total, family, founder = 0.0, 0.0, founders[0]
    for i in range(len(values)):
        family = family * (founders[i] == founder) + values[i]
        total += values[i] * (2 * family - values[i])
        founder = founders[i]
    return total


@compiled_as(lambda: _family_squares_loop)
def _family_squares(founders: Array, values: Array) -> float:
    """The sum over families of the square of each one's total."""
    totals = np.bincount(founders, values)
    return _dot(totals, totals)


def _teeth_loop(totals: Array, scale: float, offset: float, size: int) -> Array:
    counts = np.zeros(size + 2, np.intp)
    for i in range(len(totals)):
        counts[np.uintp(int(totals[i] * scale + offset))] = i + 1
    latest = 0
    for tooth in range(size):
        counts[tooth] = latest = max(latest, counts[tooth])
    return counts[:size]


@compiled_as(lambda: _teeth_loop)
def _teeth(totals: Array, scale: float, offset: float, size: int) -> Array:
    """For each tooth of the comb, how many running totals end before it."""
    return np.cumsum(np.bincount((totals * scale + offset).astype(np.intp), minlength=size)[:size])


@kernel(fastmath=False)  # A sum in another order would now and then choose another parent.
def parents_of(log_weights: Array, offset: float, size: int) -> Array:
    """Systematic resampling: the particle under each tooth of a comb that is laid along the weights."""
    totals = np.cumsum(_exp(log_weights))
    return _teeth(totals, size / totals[-1], max(offset, 1e-6), size)  # so that rounding cannot lose the last tooth


@kernel()
def survey(rows: Array, log_weights: Array, founders: Array) -> tuple[float, float, int, float]:
    """Four findings: the sum of the families' squared weights; the greatest variance of any row's mean, in units of
    that row's variance; which row that is; and the greatest correlation between relatives.
    """
    weights = _exp(log_weights)
    total, concentration = weights.sum(), _family_squares(founders, weights)
    pairs = concentration - _dot(weights, weights)
    greatest, worst, likeness = 0.0, 0, 0.0
    for index in range(len(rows)):
        mean = _dot(weights, rows[index]) / total
        residuals = rows[index] - mean
        pulls = weights * residuals
        variance = _dot(pulls, residuals)
        if (1e-13 * mean) ** 2 < variance < np.inf:  # or else the row is constant
            together, alone = _family_squares(founders, pulls) / variance, _dot(pulls, pulls) / variance
            if together > greatest:
                greatest, worst = together, index
            if pairs > 1e-9 * concentration:
                likeness = max(likeness, (together - alone) / pairs)
    return concentration, greatest, worst, likeness
