"""`exp` and `log` from arithmetic and bit shifts alone, so that a compiled loop can take several values at once.

A call into the C library would stop the compiler from using vector instructions. These agree with it to a few units in
the last place.
"""

import math

import numpy as np

from seqbayes.arrays import Numbers
from seqbayes.kernels.compiler import helper

# Each step's rounding is part of these algorithms, so the compiler must not reorder them.
inlined = helper(forceinline=True, fastmath={"contract"})

_FRACTION_BITS = np.uint64(52)
_FRACTION = np.uint64(2**52 - 1)
_ONE, _ROOT_HALF, _TWO_TO_52 = np.array([1.0, math.sqrt(0.5), 2.0**52]).view(np.uint64)
_ROUNDER = 1.5 * 2.0**52  # adding it leaves the nearest whole number in the lowest bits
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
    square = x * x
    return six_terms(c, x) + square * square * square * six_terms(c[6:], x)


@inlined
def unit_interval(bits: Numbers) -> Numbers:
    """The number in [0, 1) whose binary digits are the lowest 52 bits."""
    return np.uint64((bits & _FRACTION) | _ONE).view(np.float64) - 1.0


@inlined
def exp(x: float) -> float:
    """`2**k * exp(rest)`, with the power of two written straight into the exponent's bits."""
    rounded = x * (1 / _LOG_TWO) + _ROUNDER
    k = rounded - _ROUNDER
    power = np.uint64((np.float64(rounded).view(np.uint64) << _FRACTION_BITS) + _ONE).view(np.float64)
    rest = x - k * _LOG_TWO_HIGH - k * _LOG_TWO_LOW
    value: float = (1.0 + rest * _twelve_terms(_EXP_SERIES, rest)) * power
    value = 0.0 if x < -708.0 else value
    return math.inf if x > 709.0 else value


@inlined
def positive_log(x: Numbers) -> Numbers:
    """The log of ordinary positive numbers: `k * log(2) + log(m)`, with `m` near 1. It takes arrays too."""
    bits = np.float64(x).view(np.uint64) + (_ONE - _ROOT_HALF)
    k = np.uint64((bits >> _FRACTION_BITS) | _TWO_TO_52).view(np.float64) - (2.0**52 + 1023)
    m = np.uint64((bits & _FRACTION) + _ROOT_HALF).view(np.float64)
    return log_of_split(k, m)


@inlined
def log_of_split(k: Numbers, m: Numbers) -> Numbers:
    """The log of `2**k * m`, with `m` within a factor of root 2 of 1."""
    ratio = (m - 1.0) / (m + 1.0)
    return k * _LOG_TWO + ratio * _twelve_terms(_ATANH_SERIES, ratio * ratio)


@inlined
def log(x: float) -> float:
    """NaN for a number so small that it has lost digits, as for a negative one."""
    value: float = positive_log(x)
    value = value if x >= _LEAST_NORMAL else math.nan
    value = -math.inf if x == 0.0 else value
    return math.inf if x == math.inf else value


@inlined
def log1p(x: float) -> float:
    """`log(1 + x)`, with what rounding took from the sum put back."""
    total = 1.0 + x
    lost = (x - (total - 1.0)) / total
    return log(total) + (lost if lost == lost else 0.0)
