"""Which particles to split and which to let go, so that every depth of a tail keeps a share of them.

Depth is minus the log of the probability that lies farther out. As in `genealogy.py`, a helper may be whole-array
NumPy, with a loop that takes its place when compiled.
"""

from typing import NamedTuple

import numpy as np

from seqbayes.arrays import Array, Numbers
from seqbayes.kernels.compiler import compiled_as, kernel
from seqbayes.kernels.elementary import inlined, positive_log
from seqbayes.kernels.genealogy import exps, inner, teeth
from seqbayes.kernels.lanes import where

# A float's leading bits are nearly its log. These make 64 bins for each doubling of the distance from the mean, which
# is a quarter of a nat each, 4 sds out on a normal.
_DROPPED_BITS, _FARTHEST = 46, 2.0**100
_NEAREST_BIN, _FARTHEST_BIN = (np.array([1, _FARTHEST]).view(np.int64) >> _DROPPED_BITS).tolist()
_MIDDLE = _FARTHEST_BIN - _NEAREST_BIN


class Shares(NamedTuple):
    """The filter's thresholds, which are explained where it keeps them."""

    body: float
    middle_depth: float
    rarest: float
    near_bound: float
    window: float


@inlined
def _bin(x: Numbers, mean: float, spread: float, low: float, high: float, near_bound: float) -> Numbers:
    # Against a bound a tail deepens with no gain in distance, so that is divided by the share of its room that is left.
    room = np.fmin((x - low) * (1 / abs(mean - low) / near_bound), (high - x) * (1 / abs(high - mean) / near_bound))
    reach = np.fmin(1 + np.abs(x - mean) * (4 / spread) / np.fmin(room, 1.0), _FARTHEST)
    return _MIDDLE + ((np.float64(reach).view(np.int64) >> _DROPPED_BITS) - _NEAREST_BIN) * (1 - 2 * (x < mean))


def _binned_loop(row: Array, weights: Array, near_bound: float) -> tuple[Array, Array]:
    mean, spread, low, high = inner(weights, row), 0.0, row[0], row[0]
    for i in range(len(row)):
        spread += weights[i] * abs(row[i] - mean)
        low, high = where(row[i] < low, row[i], low), where(row[i] > high, row[i], high)
    bins, masses = np.empty(len(row), np.uintp), np.zeros(2 * _MIDDLE + 1)
    for i in range(len(row)):
        bins[i] = _bin(row[i], mean, spread, low, high, near_bound)
    for i in range(len(row)):
        masses[bins[i]] += weights[i]
    return bins, masses


@compiled_as(lambda: _binned_loop)
def _binned(row: Array, weights: Array, near_bound: float) -> tuple[Array, Array]:
    """Each particle's bin, and the weight in each bin. It is quicker than a sort, and ties stay tied."""
    spread = inner(weights, np.abs(row - (mean := np.float64(inner(weights, row)))))
    bins = np.asarray(_bin(row, mean, np.float64(spread), row.min(), row.max(), near_bound))
    return bins, np.bincount(bins, weights)


@inlined
def _rate(below: Numbers, above: Numbers, shares: Shares) -> Numbers:
    """From the weight on each side: a share for each unit of weight, such that shares fall off slowly with depth."""
    beyond = np.minimum(below, above) + shares.rarest
    return 1 / beyond / np.square(shares.middle_depth - positive_log(beyond))


def _add_rates_loop(rates: Array, bins: Array, masses: Array, share: float, shares: Shares) -> None:
    table, below, above, total = np.zeros(len(masses)), 0.0, 0.0, 0.0
    for k in range(len(masses) - 1, -1, -1):
        if masses[k]:
            table[k] = above = above + masses[k]
    for k in range(len(masses)):
        if masses[k]:
            below += masses[k]
            table[k] = _rate(below, table[k], shares)
            total += table[k] * masses[k]
    for i in range(len(bins)):
        rates[i] += table[bins[i]] * (share / total)


@compiled_as(lambda: _add_rates_loop)
def _add_rates(rates: Array, bins: Array, masses: Array, share: float, shares: Shares) -> None:
    """Deal out this share of the particles by depth."""
    table, held = np.zeros(len(masses)), masses > 0
    table[held] = _rate(masses[held].cumsum(), masses[held][::-1].cumsum()[::-1], shares)
    rates += table[bins] * (share / inner(table, masses))


def _copied_loop(log_weights: Array, wanted: Array, window: float, offset: float) -> tuple[Array, Array]:
    copies, total = wanted, 0.0
    for i in range(len(wanted)):
        copies[i] = where((wanted[i] < window) & (wanted[i] > 1 / window), 1.0, wanted[i])
        total += copies[i]
    parents = teeth(copies, offset, int(total + 0.5))
    twins, logs = np.empty(2 * len(parents), np.intp), np.empty(2 * len(parents))
    for i in range(len(copies)):
        copies[i] = log_weights[i] - positive_log(copies[i])
    for i in range(len(parents)):
        twins[2 * i] = twins[2 * i + 1] = parents[i]
        logs[2 * i] = logs[2 * i + 1] = copies[np.uintp(parents[i])]
    return twins, logs


@compiled_as(lambda: _copied_loop)
def _copied(log_weights: Array, wanted: Array, window: float, offset: float) -> tuple[Array, Array]:
    """One that is near the weight for its place is left alone, which adds no noise."""
    copies = np.where((wanted < window) & (wanted > 1 / window), 1.0, wanted)
    parents = teeth(copies, offset, int(copies.sum() + 0.5))
    return parents.repeat(2), (log_weights[parents] - np.log(copies[parents])).repeat(2)


@kernel()
def split(rows: Array, log_weights: Array, size: int, offset: float, shares: Shares) -> tuple[Array, Array]:
    """About `size` pairs of twins, by systematic resampling: each one's parent, and log weight but for a constant."""
    weights, rates = exps(log_weights), np.full(len(log_weights), size * shares.body)
    for index in range(len(rows)):
        bins, masses = _binned(rows[index], weights, shares.near_bound)
        _add_rates(rates, bins, masses, size * (1 - shares.body) / len(rows), shares)
    return _copied(log_weights, weights * rates, shares.window, max(offset, 1e-6))
