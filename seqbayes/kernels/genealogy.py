"""The genealogy of a particle filter: who is copied, and how alike the copies still are.

Each helper is whole-array NumPy, with a loop that takes its place when compiled. So both ways are quick.
"""

import numpy as np

from seqbayes.arrays import Array, dot
from seqbayes.kernels.compiler import compiled_as, kernel
from seqbayes.kernels.elementary import exp


def _exps_loop(logs: Array) -> Array:
    values = np.empty(len(logs))
    for i in range(len(logs)):
        values[i] = exp(logs[i])
    return values


@compiled_as(lambda: _exps_loop)
def exps(logs: Array) -> Array:
    return np.exp(logs)


def _inner_loop(a: Array, b: Array) -> float:
    total = 0.0
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


@compiled_as(lambda: _inner_loop)
def inner(a: Array, b: Array) -> float:
    return float(dot(a, b))


def _variance_loop(weights: Array, row: Array, mean: float) -> float:
    total = 0.0
    for i in range(len(row)):
        total += weights[i] * (row[i] - mean) ** 2
    return total


@compiled_as(lambda: _variance_loop)
def _variance(weights: Array, row: Array, mean: float) -> float:
    return inner(weights, np.square(row - mean))


def _squares_loop(ancestors: Array, weights: Array, row: Array, mean: float, sd: float) -> tuple[float, ...]:
    """Descendants of one ancestor are adjacent, so a running total gives each one's product with those before it."""
    own = pairs = alone = shared = stretched = run = run_pull = run_stretch = 0.0
    ancestor, scale = ancestors[0], 1 / sd
    for i in range(len(row)):
        weight, related, ancestor = weights[i], np.float64(ancestors[i] == ancestor), ancestors[i]
        score = (row[i] - mean) * scale
        pull, stretch = weight * score, weight * (score * score - 1)
        run, run_pull, run_stretch = related * run, related * run_pull, related * run_stretch
        own, pairs = own + weight * weight, pairs + weight * run
        alone, shared = alone + pull * pull, shared + pull * run_pull
        stretched += stretch * (stretch + 2 * run_stretch)
        run, run_pull, run_stretch = run + weight, run_pull + pull, run_stretch + stretch
    return own, own + 2 * pairs, alone, alone + 2 * shared, stretched


@compiled_as(lambda: _squares_loop)
def _squares(ancestors: Array, weights: Array, row: Array, mean: float, sd: float) -> tuple[float, ...]:
    """Sums of squares: of the weights, by particle and by ancestor; of the pulls on the row's mean, likewise; and of
    the pulls on its variance, by ancestor. The row is measured in sds.
    """
    scores = (row - mean) / sd
    pulls, stretches = weights * scores, weights * (scores * scores - 1)
    terms = weights, np.bincount(ancestors, weights), pulls, np.bincount(ancestors, pulls)
    return tuple(inner(each, each) for each in (*terms, np.bincount(ancestors, stretches)))


def _teeth_loop(weights: Array, offset: float, size: int) -> Array:
    whole = total = 0.0
    for i in range(len(weights)):
        whole += weights[i]
    scale, counts, ended = size / whole, np.zeros(size + 2, np.intp), 0
    for i in range(len(weights)):
        total += weights[i]
        counts[np.uintp(int(total * scale + offset))] += 1
    for tooth in range(size):
        counts[tooth] = ended = ended + counts[tooth]
    return counts[:size]


@compiled_as(lambda: _teeth_loop)
def teeth(weights: Array, offset: float, size: int) -> Array:
    """For each tooth of the comb, how many of the running totals end before it."""
    totals = np.cumsum(weights)
    return np.cumsum(np.bincount((totals * (size / totals[-1]) + offset).astype(np.intp), minlength=size)[:size])


@kernel()
def write_weights(log_weights: Array, log_total: float, weights: Array) -> None:
    for i in range(len(weights)):
        weights[i] = exp(log_weights[i] - log_total)


@kernel()
def parents_of(log_weights: Array, offset: float, size: int) -> Array:
    """Systematic resampling: the particle under each tooth of a comb that is laid along the weights."""
    return teeth(exps(log_weights), max(offset, 1e-6), size)  # so that rounding cannot lose the last tooth


@kernel()
def assess(rows: Array, log_weights: Array, ancestors: Array, has_sd: Array) -> tuple[float, float, int, float]:
    """Four findings: the sum of the ancestors' squared weights; the greatest variance of any row's mean or sd, in units
    of that row's variance; which row that is; and the greatest correlation between descendants of one ancestor.

    `has_sd` says which rows have an sd to judge.
    """
    weights = exps(log_weights)
    concentration, greatest, worst, correlation = 0.0, 0.0, 0, 0.0
    for index in range(len(rows)):
        mean = inner(weights, rows[index]) / weights.sum()
        sd = np.sqrt(_variance(weights, rows[index], mean))
        varies = 1e-13 * abs(mean) < sd < np.inf  # or else the row is constant, but for rounding
        own, concentration, alone, of_mean, of_variance = _squares(
            ancestors, weights, rows[index], mean, sd if varies else np.inf
        )
        if varies:
            error = max(of_mean, of_variance / 4) if has_sd[index] else of_mean
            if error > greatest:
                greatest, worst = error, index
            if concentration - own > 1e-9 * concentration:
                correlation = max(correlation, (of_mean - alone) / (concentration - own))
    return concentration, greatest, worst, correlation
