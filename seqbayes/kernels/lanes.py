"""Several filters' numbers, side by side in one vector register.

Code that takes a `Real` and chooses with `where` serves one filter or, compiled, `width()` of them at once: the
arithmetic is the same. Uncompiled there is a single lane, a plain float. `vectors.py` has the compiled side.
"""

import math
from typing import Any, TypeAlias

import numpy as np

from seqbayes.arrays import Array

Real: TypeAlias = Any
"""A float, or one in each lane. It has arithmetic, `abs` and comparisons, whose results have `&` and `|`."""

LANES = 8
"""Two registers of AVX2, so that one is at work while the other waits for a division."""
ROUNDING = 2.0**-46
"""A sum this small beside its terms is rounding error. Snapping it to zero keeps what is known exactly, exact."""
ROUNDER = 1.5 * 2.0**52
"""Adding it leaves the nearest whole number in the lowest bits."""
FRACTION_BITS, FRACTION = np.uint64(52), np.uint64(2**52 - 1)
ONE, ROOT_HALF, TWO_TO_52 = np.array([1.0, math.sqrt(0.5), 2.0**52]).view(np.uint64)


def lane_scratch(size: int) -> Array:
    """Working space that `in_lanes` makes into at least this many numbers."""
    return np.empty((size + 1) * LANES)


def width() -> int:
    return 1


def in_lanes(scratch: Array) -> Array:
    return scratch


def load(array: Array, at: int, stride: int, used: int) -> Real:
    """Entries of a flat array, this far apart. Lanes beyond those `used` repeat the last of them."""
    return array[at]


def store(array: Array, at: int, value: Real, used: int) -> None:
    array[at] = value


def tail(array: Array, start: int) -> Array:
    """A flat array from a start that is in bounds. Compiled, a slice's checks cost as much as a small filter's step."""
    return array[start:]


def where(condition: Any, yes: Real, no: Real) -> Real:
    return yes if condition else no


def anywhere(condition: Any) -> Any:
    return condition


def ratio(a: Real, b: Real, otherwise: float) -> Real:
    """`a / b`, unless `b` is 0."""
    return a / b if b else otherwise


def snap(value: Real, limit: Real) -> Real:
    """Zero, if the value is smaller in size than the limit."""
    return 0.0 if abs(value) < abs(limit) else value


def split(x: Real) -> tuple[Real, Real]:
    """`k` and `m` such that `x == 2**k * m`, with `m` within a factor of root 2 of 1, for an ordinary positive `x`."""
    bits = np.float64(x).view(np.uint64) + (ONE - ROOT_HALF)
    k = np.uint64((bits >> FRACTION_BITS) | TWO_TO_52).view(np.float64) - (2.0**52 + 1023)
    return k, np.uint64((bits & FRACTION) + ROOT_HALF).view(np.float64)


def two_to(rounded: Real) -> Real:
    """`2**k`, given `k + ROUNDER`."""
    return np.uint64((np.float64(rounded).view(np.uint64) << FRACTION_BITS) + ONE).view(np.float64)
