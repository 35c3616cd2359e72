"""One step of a square-root Kalman filter: Bierman's update, and a prediction by Gentleman's rotations.

The covariance is held as `L @ diag(d) @ L.T`, with `L` unit lower triangular, so `d[i]` is the variance of unknown `i`
given those before it. No variance is ever a difference of two others, so a vague prior can meet a precise sensor.

A state is one flat sequence: the mean, then `d`, then what `L` has below its diagonal, by columns. Matrices are flat
too, by rows. The helpers take lists as well as arrays, which makes a single step quick without compiling anything; and
lanes, which hold several filters. Loops down a column start at its foot, which is a constant, and so compile better.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from seqbayes.kernels.compiler import compiled_as, helper
from seqbayes.kernels.elementary import positive_log
from seqbayes.kernels.lanes import ROUNDING, Real, anywhere, ratio, snap, where
from seqbayes.kernels.sized import in_order

Flat: TypeAlias = Any

AGREEMENT = 1e-13
"""As `ROUNDING`, for an exact reading of what may be known already, with room for the rounding of earlier steps."""
VANISHED = 1e-302
"""A variance that has decayed below this counts as zero, before underflow takes its digits."""
LOG_TWO_PI = math.log(2 * math.pi)


@in_order
def state_size(size: int) -> int:
    return size * (size + 3) // 2


@in_order
def work_size(size: int) -> int:
    return size * (size + 4)


@in_order
def column(j: int, size: int) -> int:
    """`L[i, j]` is `state[column(j, size) + i]`, for `i > j`."""
    return 2 * size + j * (2 * size - 3 - j) // 2 - 1


@in_order
def factor(noise: Flat, root: Flat, work: Flat, size: int) -> None:
    """Give a state the covariance `root @ root.T`."""
    for i in range(size, state_size(size)):
        noise[i] = 0.0
    for k in range(size):
        work[k] = 1.0
        for i in range(size):
            work[size + i * size + k] = root[i * size + k]
    _add(noise, work, size)


@in_order
def move(state: Flat, matrix: Flat, offset: Flat, noise: Flat, work: Flat, size: int) -> None:
    """Make `x` into `matrix @ x + offset`, plus noise with the covariance of another state.

    Each column of `matrix @ L` is added to that covariance in turn. The noise leads, since what has nearly faded would
    leave huge slopes if it did. Zeros cost little, and a sum of processes is mostly zeros.
    """
    if size == 1:  # the same arithmetic, with no loops to slow a single step
        term, variance = matrix[0] * state[0], matrix[0] * state[1] * matrix[0]
        state[0] = mean = offset[0] + term
        if anywhere(variance < VANISHED):
            state[0] = where(state[1] == 0, snap(mean, ROUNDING * (abs(offset[0]) + abs(term))), mean)
            variance = snap(variance, VANISHED)
        state[1] = noise[1] + variance
        return
    bulks, means, weights, product = size, 2 * size, 3 * size, 4 * size  # after the sums of a row of `matrix @ L`
    for i in range(size):
        mean, bulk = offset[i], abs(offset[i])
        for j in range(size):
            work[j] = work[bulks + j] = 0.0
        for k in range(size):
            entry = matrix[i * size + k]
            if anywhere(entry != 0):
                term = entry * state[k]
                mean, bulk = mean + term, bulk + abs(term)
                work[k], work[bulks + k] = entry, abs(entry)
                for j in range(k):
                    term = entry * state[column(j, size) + k]
                    work[j] = work[j] + term
                    work[bulks + j] = work[bulks + j] + abs(term)
        for j in range(size):
            work[product + i * size + j] = snap(work[j], ROUNDING * work[bulks + j])
        work[means + i] = where(state[size + i] == 0, snap(mean, ROUNDING * bulk), mean)
    for i in range(size):
        state[i], work[weights + i] = work[means + i], state[size + i]
    for i in range(size, state_size(size)):
        state[i] = noise[i]
    _add(state, work[weights:], size)


@in_order
def move_again(state: Flat, matrix: Flat, offset: Flat, work: Flat, size: int) -> Real:
    """What `move` does to the mean, if no variance is zero. Returns the bulk of the terms, which may overflow."""
    bulk = 0.0
    for i in range(size):
        mean = offset[i]
        for k in range(size):
            entry = matrix[i * size + k]
            if entry != 0:
                term = entry * state[k]
                mean, bulk = mean + term, bulk + abs(term)
        work[i] = mean
    for i in range(size):
        state[i] = work[i]
    return bulk


@in_order
def _add(state: Flat, given: Flat, size: int) -> None:
    """Add `A @ diag(weights) @ A.T` to the covariance, given the weights and then `A`, which are both used up.

    Each independent part takes its share of every column in turn. In that order, no division waits for the last.
    """
    for j in range(size):
        variance, below = state[size + j], column(j, size)
        for k in range(size):
            entry, weight, old = given[size + j * size + k], given[k], variance
            if not anywhere(entry != 0):
                continue
            added = entry * weight * entry
            adds = (added >= VANISHED) | (added != added)
            if not anywhere(adds):
                continue
            variance = where(adds, old + added, old)  # a lane with nothing to add stays as it would alone
            gain = where(adds, entry * weight / variance, 0.0)
            if not anywhere(where(adds, old, 1.0) != 0):  # a part that is empty takes all that is left
                for i in range(size - 1, j, -1):
                    state[below + i], given[size + i * size + k] = gain * given[size + i * size + k], 0.0
                continue
            entry, stay = where(adds, entry, 0.0), where(adds, old / variance, 1.0)
            given[k] = weight * stay
            for i in range(size - 1, j, -1):
                own, other = state[below + i], given[size + i * size + k]
                state[below + i] = snap(stay * own + gain * other, ROUNDING * stay * own)
                given[size + i * size + k] = snap(other - entry * own, ROUNDING * other)
        state[size + j] = variance


@in_order
def narrow(state: Flat, value: Real, slopes: Flat, variance: Real, gain: Flat, size: int) -> tuple[Real, Real]:
    """A reading's effect on the covariance. Returns its residual and its variance, by which `gain` is to be divided."""
    if size == 1:  # the same arithmetic, with no loops to slow a single step
        gain[0] = state[1] * slopes[0]
        total = variance + gain[0] * slopes[0]
        state[1] = state[1] * ratio(variance, total, 1.0)
        return value - slopes[0] * state[0], total
    residual, tolerance = value, where(variance == 0, AGREEMENT, ROUNDING)
    for j in range(size - 1, -1, -1):
        loading, below = slopes[j], column(j, size)  # how much the reading owes to the `j`-th independent part
        residual, bulk = residual - loading * state[j], abs(loading)
        for i in range(size - 1, j, -1):
            term = slopes[i] * state[below + i]
            loading, bulk = loading + term, bulk + abs(term)
        loading = snap(loading, tolerance * bulk) if j + 1 < size else loading
        share, before = state[size + j] * loading, variance
        variance = variance + share * loading
        gain[j], pull = share, ratio(loading, before, 0.0)
        state[size + j] = state[size + j] * ratio(before, variance, 1.0)
        for i in range(size - 1, j, -1):
            entry = state[below + i]
            state[below + i] = snap(entry - gain[i] * pull, ROUNDING * entry)
            gain[i] = gain[i] + entry * share
    return residual, variance


@in_order
def read(state: Flat, value: Real, slopes: Flat, sd: Real, log_constant: Real, gain: Flat, size: int) -> Real:
    """Condition on `value ~ Normal(slopes @ x, sd)`. Returns the log evidence, which is `-inf` for a contradiction.

    Unless `sd` is 0, `gain` is left with the Kalman gain and, if it has room, the rest that `read_again` needs.
    """
    noise = sd * sd
    residual, variance = narrow(state, value, slopes, noise, gain, size)
    if anywhere(noise == 0):
        return _read_exactly(state, value, slopes, log_constant, gain, residual, variance, noise == 0, size)
    log_scale = LOG_TWO_PI + _log(variance)
    for i in range(size):
        gain[i] = gain[i] / variance
        state[i] = state[i] + gain[i] * residual
    if len(gain) > size + 1:
        gain[size], gain[size + 1] = variance, log_scale
    return log_constant - 0.5 * (log_scale + residual / variance * residual)


@in_order
def read_again(state: Flat, value: Real, slopes: Flat, log_constant: Real, gain: Flat, size: int) -> Real:
    """What `read` does to the mean, given the `gain` that it left on meeting the same covariance, slopes and sd."""
    residual = value
    for j in range(size - 1, -1, -1):
        residual -= slopes[j] * state[j]
    for i in range(size):
        state[i] += gain[i] * residual
    return log_constant - 0.5 * (gain[size + 1] + residual / gain[size] * residual)


def _log_in_lanes(x: Real) -> Real:
    tiny = x < VANISHED
    return where(x < math.inf, positive_log(where(tiny, x * 2.0**64, x)) - where(tiny, 64 * math.log(2), 0.0), x)


def _compiled_log() -> Callable[[Real], Real]:
    """For a single number, the C library's is the quicker."""
    from numba import types
    from numba.extending import overload

    def log(x: Real) -> Real:
        return math.log(x)

    overload(log, jit_options={"forceinline": True}, strict=False)(
        lambda x: log if x == types.float64 else _log_in_lanes
    )
    return lambda x: log(x)


@compiled_as(_compiled_log)
def _log(x: Real) -> Real:
    return math.log(x) if type(x) is float else np.log(x)


@helper()
def _read_exactly(
    state: Flat,
    value: Real,
    slopes: Flat,
    log_constant: Real,
    gain: Flat,
    residual: Real,
    variance: Real,
    exact: Any,
    size: int,
) -> Real:
    left = residual
    for _ in range(2):  # the second pass removes the rounding that a distant mean leaves
        step, left = left, value
        for i in range(size):
            state[i] = snap(state[i] + ratio(gain[i], variance, 0.0) * step, ROUNDING * state[i])
            left = left - slopes[i] * state[i]
        left = where(exact, left, 0.0)
    known = variance == 0
    certainty = _confirm(state, value, slopes, where(known, residual, 0.0), size)
    variance = where(known, 1.0, variance)
    return where(known, certainty, log_constant - 0.5 * (LOG_TWO_PI + _log(variance) + residual / variance * residual))


@helper()
def _confirm(state: Flat, value: Real, slopes: Flat, residual: Real, size: int) -> Real:
    """The log probability of an exact reading of what is known already: it is either certain or impossible."""
    bulk, largest = abs(value), 0.0
    for i in range(size):
        term = abs(slopes[i] * state[i])
        bulk, largest = bulk + term, where(term > largest, term, largest)
    agrees = (abs(residual) <= AGREEMENT * bulk) & (bulk < math.inf)
    for i in range(size):  # the reading is the truth, so rounding need not build up along a path that is known exactly
        part = where(abs(slopes[i] * state[i]) == largest, residual, 0.0)
        state[i] = state[i] + ratio(part, slopes[i], 0.0)
        residual = residual - part
    return where(agrees, 0.0, -math.inf)
