"""Several filters' numbers, side by side.

Code that takes a `Real` and chooses with `where` serves one filter or `width()` of them at once: the arithmetic is the
same. Uncompiled, the lanes are a long NumPy array. Compiled, they are a vector register: `vectors.py` has that side.
Such code writes `a = a + b`. NumPy's `a += b` would change the value for all who hold it, so that does not compile.
"""

import math
from typing import Any, TypeAlias

import numpy as np

from seqbayes.arrays import Array

Real: TypeAlias = Any
"""A float, or one in each lane. It has arithmetic, `abs` and comparisons, whose results have `&` and `|`."""

LANES = 8
"""Two registers of AVX2, so that one is at work while the other waits for a division."""
PLAIN_LANES = 2**13
"""Enough to repay a call of NumPy, and few enough to stay in the processor's cache."""
ROUNDING = 2.0**-46
"""A sum this small beside its terms is rounding error. Snapping it to zero keeps what is known exactly, exact."""
ROUNDER = 1.5 * 2.0**52
"""Adding it leaves the nearest whole number in the lowest bits."""
FRACTION_BITS, FRACTION = np.uint64(52), np.uint64(2**52 - 1)
ONE, ROOT_HALF, TWO_TO_52 = np.array([1.0, math.sqrt(0.5), 2.0**52]).view(np.uint64)


def seconds_uncompiled(operations: float, lanes: int) -> float:
    """About how long so much arithmetic takes, on each of this many lanes."""
    return operations * (1e-6 * math.ceil(lanes / PLAIN_LANES) + 3e-10 * lanes)


def lane_scratch(size: int) -> Array:
    """Working space that `in_lanes` makes into at least this many numbers."""
    return np.empty((size + 1) * LANES)


def width() -> int:
    return PLAIN_LANES


def in_lanes(scratch: Array) -> Array:
    return np.full(len(scratch) // LANES - 1, 0.0, object)


def load(array: Array, at: int, stride: int, used: int) -> Real:
    """Entries of a flat array, this far apart. In a register, lanes beyond those `used` repeat the last of them."""
    return array[at : at + stride * used : stride].copy() if stride and used > 1 else array[at]


def store(array: Array, at: int, value: Real, used: int) -> None:
    array[at : at + used] = value


def tail(array: Array, start: int) -> Array:
    """A flat array from a start that is in bounds. Compiled, a slice's checks cost as much as a small filter's step."""
    return array[start:]


def where(condition: Any, yes: Real, no: Real) -> Real:
    if type(condition) is not np.ndarray:
        return yes if condition else no
    count = np.count_nonzero(condition)  # lanes mostly agree, and counting is far quicker than choosing
    if 0 < count < condition.size:
        return np.where(condition, yes, no)
    return yes if count else no


def anywhere(condition: Any) -> Any:
    return np.count_nonzero(condition) > 0 if type(condition) is np.ndarray else condition


def ratio(a: Real, b: Real, otherwise: float) -> Real:
    """`a / b`, unless `b` is 0."""
    if type(b) is np.ndarray:
        return where(b == 0, otherwise, a / b)
    return a / b if b else otherwise


def snap(value: Real, limit: Real) -> Real:
    """Zero, if the value is smaller in size than the limit."""
    small = abs(value) < abs(limit)
    return value if small is False else where(small, 0.0, value)


def split(x: Real) -> tuple[Real, Real]:
    """`k` and `m` such that `x == 2**k * m`, with `m` within a factor of root 2 of 1, for an ordinary positive `x`."""
    bits = np.float64(x).view(np.uint64) + (ONE - ROOT_HALF)
    k = np.uint64((bits >> FRACTION_BITS) | TWO_TO_52).view(np.float64) - (2.0**52 + 1023)
    return k, np.uint64((bits & FRACTION) + ROOT_HALF).view(np.float64)


def two_to(rounded: Real) -> Real:
    """`2**k`, given `k + ROUNDER`."""
    return np.uint64((np.float64(rounded).view(np.uint64) << FRACTION_BITS) + ONE).view(np.float64)
