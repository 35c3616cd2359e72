"""A square-root Kalman filter: Bierman's update and Thornton's prediction.

The covariance is held as `L @ diag(d) @ L.T`, with `L` unit lower triangular, so `d[i]` is the variance of unknown `i`
given those before it. No variance is ever a difference of two others, so a vague prior can meet a precise sensor.

A state is one flat sequence: the mean, then `d`, then `L` by rows. Matrices are flat too. The helpers take lists as
well as arrays, which makes a single step quick without compiling anything.
"""

import math
from typing import Any, TypeAlias

from seqbayes.arrays import Array
from seqbayes.kernels.compiler import helper, kernel

Flat: TypeAlias = Any

ROUNDING = 2.0**-46
"""A sum this small beside its terms is rounding error. Making it zero keeps what is known exactly, exact."""
AGREEMENT = 1e-13
"""The same for an exact reading of what may be known already, with room for the rounding of earlier steps."""
VANISHED = 1e-302
"""A variance that has decayed below this counts as zero, before underflow takes its digits."""
LOG_TWO_PI = math.log(2 * math.pi)
MOVE, READ, PULL, WIDEN, SCORE = range(5)


def work_size(size: int) -> int:
    return 2 * size * (size + 2)


@helper(forceinline=True)
def _less(a: float, b: float) -> float:
    difference = a - b
    return 0.0 if abs(difference) < ROUNDING * abs(a) else difference


@helper(forceinline=True)
def _loading(state: Flat, slopes: Flat, at: int, j: int, size: int, tolerance: float) -> float:
    """Entry `j` of `slopes[at:] @ L`: how much a linear combination owes to the `j`-th independent part."""
    total: float = slopes[at + j]
    bulk = abs(total)
    for i in range(j + 1, size):
        term = slopes[at + i] * state[(2 + i) * size + j]
        total += term
        bulk += abs(term)
    return 0.0 if abs(total) < tolerance * bulk else total


@helper(forceinline=True)
def move(state: Flat, matrix: Flat, offset: Flat, noise_root: Flat, work: Flat, size: int) -> None:
    """Make `x` into `matrix @ x + offset + noise_root @ z`, by weighted Gram-Schmidt on `[matrix @ L, noise_root]`."""
    width = 2 * size
    weights = size * width
    means = weights + width
    for i in range(size):
        mean, bulk = offset[i], abs(offset[i])
        for j in range(size):
            term = matrix[i * size + j] * state[j]
            mean, bulk = mean + term, bulk + abs(term)
            work[i * width + j] = _loading(state, matrix, i * size, j, size, ROUNDING)
            work[i * width + size + j] = noise_root[i * size + j]
        work[means + i] = 0.0 if state[size + i] == 0 and abs(mean) < ROUNDING * bulk else mean
        work[weights + i], work[weights + size + i] = state[size + i], 1.0
    for j in range(size):
        variance = 0.0
        for k in range(width):
            variance += work[j * width + k] * work[weights + k] * work[j * width + k]
        variance = 0.0 if variance < VANISHED else variance
        state[j], state[size + j] = work[means + j], variance
        for i in range(j + 1, size):
            covariance = 0.0
            for k in range(width):
                covariance += work[j * width + k] * work[weights + k] * work[i * width + k]
            state[(2 + i) * size + j] = slope = covariance / variance if variance > 0 else 0.0
            for k in range(width):
                work[i * width + k] = _less(work[i * width + k], slope * work[j * width + k])


@helper(forceinline=True)
def read(state: Flat, value: float, slopes: Flat, sd: float, log_constant: float, gain: Flat, size: int) -> float:
    """Condition on `value ~ Normal(slopes @ x, sd)`. Returns the log evidence, which is `-inf` for a contradiction."""
    variance = sd * sd
    exact = variance == 0
    residual = value
    for j in range(size - 1, -1, -1):
        residual -= slopes[j] * state[j]
        loading = _loading(state, slopes, 0, j, size, AGREEMENT if exact else ROUNDING)
        gain[j] = share = state[size + j] * loading
        before = variance
        variance += share * loading
        if variance > 0:
            state[size + j] *= before / variance
        for i in range(j + 1, size):
            entry = state[(2 + i) * size + j]
            if before > 0:
                state[(2 + i) * size + j] = _less(entry, gain[i] * (loading / before))
            gain[i] += entry * share
    if exact:
        return _read_exactly(state, value, slopes, log_constant, gain, residual, variance, size)
    for i in range(size):
        state[i] += gain[i] / variance * residual
    return log_constant + _log_density(residual, variance)


@helper(forceinline=True)
def _log_density(residual: float, variance: float) -> float:
    return -0.5 * (LOG_TWO_PI + math.log(variance) + residual / variance * residual)


@helper()
def _read_exactly(
    state: Flat,
    value: float,
    slopes: Flat,
    log_constant: float,
    gain: Flat,
    residual: float,
    variance: float,
    size: int,
) -> float:
    if variance == 0:
        return _confirm(state, value, slopes, residual, size)
    left = residual
    for _ in range(2):  # the second pass removes the rounding that a distant mean leaves
        step, left = left, value
        for i in range(size):
            state[i] = _less(state[i], -gain[i] / variance * step)
            left -= slopes[i] * state[i]
    return log_constant + _log_density(residual, variance)


@helper()
def _confirm(state: Flat, value: float, slopes: Flat, residual: float, size: int) -> float:
    """The log probability of an exact reading of what is known already: it is either certain or impossible."""
    bulk, largest = abs(value), 0
    for i in range(size):
        bulk += abs(slopes[i] * state[i])
        largest = i if abs(slopes[i] * state[i]) > abs(slopes[largest] * state[largest]) else largest
    if not abs(residual) <= AGREEMENT * bulk < math.inf:
        return -math.inf
    if residual:  # the reading is the truth, so rounding need not build up along a path that is known exactly
        state[largest] += residual / slopes[largest]
    return 0.0


@helper(forceinline=True)
def _is_finite(state: Flat, size: int) -> bool:
    finite = True
    for i in range(2 * size):
        finite &= abs(state[i]) < math.inf
    return finite


@kernel(_nrt=False)
def forward(
    unrolled: tuple[int, ...],
    size: int,
    layout: Array,
    pool: Array,
    first: int,
    last: int,
    keys: tuple[int, int],
    cursors: Array,
    ends: Array,
    beliefs: Array,
    trail: Array,
    state: Array,
    work: Array,
) -> None:
    """Advance each key's belief and cursor through a block of rows, stopping short of one with no finite result.

    Operation `k` has the kind `layout[k, 0]`, then a start and a stride for each of its four arguments in `pool`. It is
    skipped where the first is NaN. A belief is a column that holds a state and then the log evidence; the one after
    each row goes into `trail`, unless that is empty.
    """
    size = len(unrolled) if len(unrolled) else size
    for key in range(keys[0], keys[1]):
        row, end = -1, min(ends[key], last)
        while cursors[key] >= first and row < end:  # a second pass stops short of the row that failed
            row, log_evidence = cursors[key], beliefs[-1, key]
            for i in range(size * (size + 2)):
                state[i] = beliefs[i, key]
            while row < end:
                gain = 0.0
                for k in range(len(layout)):
                    gain += _operate(state, layout, k, pool, row - first, 0, work, size)
                if not (abs(gain) < math.inf and _is_finite(state, size)):
                    row, end = -1, row
                    break
                log_evidence += gain
                if trail.shape[1]:
                    _store(trail, row, state, log_evidence, size)
                row += 1
            else:
                _store(beliefs, key, state, log_evidence, size)
                cursors[key] = row


@kernel(_nrt=False)
def forward_each(
    unrolled: tuple[int, ...],
    size: int,
    layout: Array,
    pool: Array,
    rows: tuple[int, int],
    filters: tuple[int, int],
    beliefs: Array,
    trail: Array,
    state: Array,
    work: Array,
) -> None:
    size = len(unrolled) if len(unrolled) else size
    for key in range(filters[0], filters[1]):
        log_evidence = beliefs[-1, key]
        for i in range(size * (size + 2)):
            state[i] = beliefs[i, key]
        for row in range(rows[0], rows[1]):
            for k in range(len(layout)):
                if log_evidence > -math.inf:
                    log_evidence += _operate(state, layout, k, pool, row - rows[0], key - filters[0], work, size)
                    if layout[k, 0] != SCORE and not (log_evidence < math.inf and _is_finite(state, size)):
                        log_evidence = -math.inf
            if trail.shape[1]:
                _store(trail, row * beliefs.shape[1] + key, state, log_evidence, size)
        _store(beliefs, key, state, log_evidence, size)


@helper(forceinline=True)
def _operate(state: Array, layout: Array, k: int, pool: Array, row: int, key: int, work: Array, size: int) -> float:
    kind, number = layout[k, 0], pool[layout[k, 1] + row * layout[k, 2] + key * layout[k, 9]]
    if math.isnan(number):
        return 0.0
    a, b, c = layout[k, 3] + row * layout[k, 4], layout[k, 5] + row * layout[k, 6], layout[k, 7] + row * layout[k, 8]
    a, b, c = a + key * layout[k, 10], b + key * layout[k, 11], c + key * layout[k, 12]
    if kind == SCORE:
        return pool[a]
    if kind == MOVE:
        move(state, pool[a:], pool[b:], pool[c:], work, size)
    elif kind == WIDEN:
        for i in range(size):
            state[size + i] *= number
    else:
        gain = read(state, number, pool[a:], pool[b], pool[c], work, size)
        return gain if kind == READ or gain == -math.inf else 0.0  # a pull is a reading that is no evidence
    return 0.0


@helper(forceinline=True)
def _store(into: Array, at: int, state: Array, log_evidence: float, size: int) -> None:
    for i in range(size * (size + 2)):
        into[i, at] = state[i]
    into[-1, at] = log_evidence
