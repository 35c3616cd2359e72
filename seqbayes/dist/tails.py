"""Logs of tail probabilities that stay accurate after the probability itself has underflowed.

SciPy's incomplete gamma and beta functions serve down to about 1e-280. Beyond that, so far out that a few terms
are plenty, their continued fractions take over (DLMF 8.9.1, 8.9.2 and 8.17.22).
"""

from collections.abc import Callable

import numpy as np
from scipy import special

from seqbayes.arrays import Numbers

UNDERFLOW = 1e-280
_TERMS = 40


def log_complement(log_p: Numbers) -> Numbers:
    """`log(1 - p)` from `log(p)`."""
    return np.where(log_p > -np.log(2), np.log(-np.expm1(log_p)), np.log1p(-np.exp(log_p)))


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


def log_gamma_lower(a: Numbers, x: Numbers) -> Numbers:
    """`log P(X <= x)` for a gamma variable of shape `a` and rate 1."""

    def far(a: Numbers, x: Numbers) -> Numbers:
        fraction = _log_fraction(lambda i: (-(a + i // 2) if i % 2 else i // 2) * x / ((a + i - 1) * (a + i)))
        return a * np.log(x) - x - special.gammaln(a + 1) + fraction

    return _log_tail(special.gammainc(a, x), far, a, x)


def log_gamma_upper(a: Numbers, x: Numbers) -> Numbers:
    """`log P(X > x)` for a gamma variable of shape `a` and rate 1."""

    def far(a: Numbers, x: Numbers) -> Numbers:
        fraction = _log_fraction(lambda i: ((i + 1) // 2 - a if i % 2 else i // 2) / x)
        return (a - 1) * np.log(x) - x - special.gammaln(a) + fraction

    return _log_tail(special.gammaincc(a, x), far, a, x)


def _far_beta(a: Numbers, b: Numbers, x: Numbers, log_x: Numbers, log_rest: Numbers) -> Numbers:
    def term(i: int) -> Numbers:
        m = i // 2
        return (-(a + m) * (a + b + m) if i % 2 else m * (b - m)) * x / ((a + i - 1) * (a + i))

    return a * log_x + b * log_rest - np.log(a) - special.betaln(a, b) + _log_fraction(term)


def log_beta_lower(a: Numbers, b: Numbers, x: Numbers) -> Numbers:
    """`log P(X <= x)` for a beta variable."""
    return _log_tail(special.betainc(a, b, x), lambda a, b, x: _far_beta(a, b, x, np.log(x), np.log1p(-x)), a, b, x)


def log_beta_upper(a: Numbers, b: Numbers, x: Numbers) -> Numbers:
    """`log P(X > x)` for a beta variable."""
    return _log_tail(
        special.betaincc(a, b, x), lambda a, b, x: _far_beta(b, a, 1 - x, np.log1p(-x), np.log(x)), a, b, x
    )
