"""`exp` and `log` from arithmetic and bit shifts alone, so that a compiled loop can take several values at once.

A call into the C library would stop the compiler from using vector instructions. These agree with it to a few units in
the last place, except among subnormal numbers. Uncompiled, they are NumPy's.
"""

import math

import numpy as np

from seqbayes.arrays import Numbers
from seqbayes.kernels.compiler import compiled_as, helper
from seqbayes.kernels.lanes import FRACTION, ONE, ROUNDER, Real, split, two_to, where

# Each step's rounding is part of these algorithms, so the compiler must not reorder them.
inlined = helper(forceinline=True, fastmath={"contract"})

_LOG_TWO = math.log(2)
_LOG_TWO_HIGH, _LOG_TWO_LOW = 6.93147180369123816490e-01, 1.90821492927058770002e-10
_EXP_SERIES = tuple(1 / math.factorial(k) for k in range(1, 13))
_ATANH_SERIES = tuple(2 / k for k in range(1, 25, 2))
_LEAST_NORMAL = float(np.finfo(float).tiny)


@inlined
def six_terms(c: tuple[float, ...], x: Numbers) -> Numbers:
    """The start of a power series. It is written out, since a loop here would stop the caller's from vectorising."""
    square = x * x
    return (c[0] + c[1] * x) + square * ((c[2] + c[3] * x) + square * (c[4] + c[5] * x))


@inlined
def _twelve_terms(c: tuple[float, ...], x: Numbers) -> Numbers:
    """Both halves are tuples of six, so `six_terms` is compiled only once."""
    square = x * x
    return six_terms(c[:6], x) + square * square * square * six_terms(c[6:], x)


@inlined
def unit_interval(bits: Numbers) -> Numbers:
    """The number in [0, 1) whose binary digits are the lowest 52 bits."""
    return np.uint64((bits & FRACTION) | ONE).view(np.float64) - 1.0


def exp_series(x: Real) -> Real:
    """`2**k * exp(rest)`, with the power of two written straight into the exponent's bits."""
    rounded = x * (1 / _LOG_TWO) + ROUNDER
    k = rounded - ROUNDER
    rest = x - k * _LOG_TWO_HIGH - k * _LOG_TWO_LOW
    value = (1.0 + rest * _twelve_terms(_EXP_SERIES, rest)) * two_to(rounded)
    return where(x > 709.0, math.inf, where(x < -708.0, 0.0, value))


@compiled_as(lambda: exp_series, fastmath={"contract"})
def exp(x: Real) -> Real:
    return np.exp(x)


@inlined
def positive_log(x: Numbers) -> Numbers:
    """The log of ordinary positive numbers: `k * log(2) + log(m)`, with `m` near 1. It takes arrays too."""
    k, m = split(x)
    ratio = (m - 1.0) / (m + 1.0)
    return k * _LOG_TWO + ratio * _twelve_terms(_ATANH_SERIES, ratio * ratio)


def log_series(x: Real) -> Real:
    """NaN for a number so small that it has lost digits, as for a negative one."""
    value = where(x >= _LEAST_NORMAL, positive_log(x), math.nan)
    return where(x == math.inf, math.inf, where(x == 0.0, -math.inf, value))


@compiled_as(lambda: log_series, fastmath={"contract"})
def log(x: Real) -> Real:
    return np.log(x)


@inlined
def log1p(x: float) -> float:
    """`log(1 + x)`, with what rounding took from the sum put back."""
    total = 1.0 + x
    lost = (x - (total - 1.0)) / total
    value: float = log(total)
    return value + (lost if lost == lost else 0.0)
