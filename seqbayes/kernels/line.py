"""A filter on a line of cells, whose moves are convolutions and whose updates are products."""

import math

import numpy as np

from seqbayes.arrays import Array
from seqbayes.kernels.compiler import helper, kernel

TAPS_AT_ONCE = 4
"""In each pass over the cells. A row of taps ends in three zeros, so that the last pass has as many."""


@helper()
def _convolve(padded: Array, taps: Array, out: Array) -> None:
    """The taps are symmetric, and come from the centre outward. The masses have zeros on both sides."""
    size, margin = len(out), (len(padded) - len(out)) // 2
    middle = padded[margin:]
    for i in range(size):
        out[i] = taps[0] * middle[i]
    for j in range(1, len(taps) + 1 - TAPS_AT_ONCE, TAPS_AT_ONCE):
        a, b, c, d = taps[j], taps[j + 1], taps[j + 2], taps[j + 3]
        if a == 0:
            break
        left, right = padded[margin - j - 3 :], padded[margin + j :]
        for i in range(size):
            near = a * (left[i + 3] + right[i]) + b * (left[i + 2] + right[i + 1])
            out[i] += near + c * (left[i + 1] + right[i + 2]) + d * (left[i] + right[i + 3])


@helper()
def _variation(mass: Array, stencil: Array) -> float:
    """The sum of the absolute differences that a symmetric stencil of nine points takes."""
    a, b, c, d, e = stencil[0], stencil[1], stencil[2], stencil[3], stencil[4]
    total = 0.0
    for i in range(len(mass) - 8):
        outer = a * (mass[i] + mass[i + 8]) + b * (mass[i + 1] + mass[i + 7]) + c * (mass[i + 2] + mass[i + 6])
        total += abs(outer + d * (mass[i + 3] + mass[i + 5]) + e * mass[i + 4])
    return total


@kernel()
def filter_line(
    masses: Array,
    codes: Array,
    taps: Array,
    weights: Array,
    values: Array,
    stencil: Array,
    most_variation: float,
    most_edge: float,
    summaries: Array,
) -> int:
    """From `masses[0]`, fill in the masses after each step, and their total before scaling, their mean and their sd.

    A code picks a row of `taps`, or past those, of `weights`. Returns how many steps were taken before one left the
    masses too rough, or an end cell with more than `most_edge` of the peak.
    """
    size, margin = masses.shape[1], taps.shape[1]
    padded = np.zeros(size + 2 * margin)
    inner = padded[margin:]
    for step in range(len(codes)):
        old, new = masses[step], masses[step + 1]
        if codes[step] < len(taps):
            for i in range(size):
                inner[i] = old[i]
            _convolve(padded, taps[codes[step]], new)
        else:
            weight = weights[codes[step] - len(taps)]
            for i in range(size):
                new[i] = old[i] * weight[i]
        total = 0.0
        for i in range(size):
            total += new[i]
        scale, mean, variance = 1 / total, 0.0, 0.0
        for i in range(size):
            new[i] *= scale
            mean += new[i] * values[i]
        for i in range(size):
            variance += new[i] * (values[i] - mean) ** 2
        edge = max(new[0], new[size - 1])
        heavy_edge = edge * size > most_edge and edge > most_edge * new.max()  # the peak is at least 1 / size
        if heavy_edge or not _variation(new, stencil) <= most_variation:
            return step
        summaries[step + 1, 0], summaries[step + 1, 1], summaries[step + 1, 2] = total, mean, math.sqrt(variance)
    return len(codes)
