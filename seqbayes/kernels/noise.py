"""Random numbers that are a pure function of a key and a position.

No generator has to be stepped, so any thread can make any stretch of them, and NumPy on arrays gives the same numbers
as a compiled loop. The hash is SplitMix64's.
"""

import math

import numpy as np

from seqbayes.arrays import Numbers
from seqbayes.kernels.elementary import inlined, six_terms, unit_interval

PAIRS = 256
"""Normals come in runs: the first of each of this many pairs, and then the second of each."""

_GOLDEN, _FIRST, _SECOND = np.array([0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB], np.uint64)
_SINE_SERIES = tuple((-1) ** k / math.factorial(2 * k + 1) for k in range(6))
_COSINE_SERIES = tuple((-1) ** k / math.factorial(2 * k) for k in range(6))


@inlined
def random_bits(key: Numbers, position: Numbers) -> Numbers:
    bits = key + position * _GOLDEN
    bits = (bits ^ (bits >> np.uint64(30))) * _FIRST
    bits = (bits ^ (bits >> np.uint64(27))) * _SECOND
    return bits ^ (bits >> np.uint64(31))


@inlined
def uniform(bits: Numbers) -> Numbers:
    """Never 0 or 1."""
    return unit_interval(bits) + 2.0**-53


@inlined
def radial_uniform(bits: Numbers) -> Numbers:
    """It gets 40 bits, which reach 7.5 sds."""
    return uniform((bits >> np.uint64(12)) | np.uint64(2**11))


@inlined
def normal_pair(bits: Numbers, log_radial: Numbers) -> tuple[Numbers, Numbers]:
    """Two independent standard normals, by Box and Muller, from some bits and the log of their `radial_uniform`."""
    radius = np.sqrt(-2.0 * log_radial)
    # Short series are accurate for a quarter of the angle, which is then doubled twice.
    angle = (unit_interval(bits << np.uint64(28)) - 0.5) * (math.pi / 2)
    square = angle * angle
    sine, cosine = angle * six_terms(_SINE_SERIES, square), six_terms(_COSINE_SERIES, square)
    sine, cosine = 2.0 * sine * cosine, 1.0 - 2.0 * sine * sine
    return radius * (2.0 * sine * cosine), radius * (1.0 - 2.0 * sine * sine)
