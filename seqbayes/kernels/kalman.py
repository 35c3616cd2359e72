"""A square-root Kalman filter: Bierman's update, and Thornton's prediction or Gentleman's rotations.

The covariance is held as `L @ diag(d) @ L.T`, with `L` unit lower triangular, so `d[i]` is the variance of unknown `i`
given those before it. No variance is ever a difference of two others, so a vague prior can meet a precise sensor.

A state is one flat sequence: the mean, then `d`, then `L` by rows. Matrices are flat too. The helpers take lists as
well as arrays, which makes a single step quick without compiling anything; and lanes, which hold several filters.
After `Flat` priors a state goes on with what `diffuse.py` describes.
"""

import math
from typing import Any, TypeAlias

from seqbayes.arrays import Array
from seqbayes.kernels import diffuse
from seqbayes.kernels.compiler import compiled_as, helper, kernel
from seqbayes.kernels.elementary import positive_log
from seqbayes.kernels.lanes import ROUNDING, Real, anywhere, in_lanes, load, ratio, snap, store, where, width

Flat: TypeAlias = Any

AGREEMENT = 1e-13
"""As `ROUNDING`, for an exact reading of what may be known already, with room for the rounding of earlier steps."""
VANISHED = 1e-302
"""A variance that has decayed below this counts as zero, before underflow takes its digits."""
_FEW = 4  # up to this many unknowns, looking for zeros costs more than it saves
LOG_TWO_PI = math.log(2 * math.pi)
MOVE, READ, PULL, WIDEN, SCORE, SETTLE = range(6)
KIND, BAND = range(2)
START, ROW_STRIDE, FILTER_STRIDE, LENGTH = 2, 6, 10, 14
"""The columns of a layout. Each of these begins four: one for each argument of the operation."""


@helper(forceinline=True)
def work_size(size: int) -> int:
    return 2 * size * (size + 1)


@helper(forceinline=True)
def each_size(size: int, height: int, operations: int) -> int:
    """The numbers that `forward_each` holds for a filter: its state, working space, and each operation's arguments."""
    return height + work_size(size) + operations * (size * (2 * size + 1) + 1)


@helper(forceinline=True)
def _loading(state: Flat, slopes: Flat, at: int, j: int, first: int, last: int, size: int, tolerance: Real) -> Real:
    """Entry `j` of `slopes[at:] @ L`: how much a linear combination owes to the `j`-th independent part.

    Of the slopes after the `j`-th, only those from `first` up to `last` are needed.
    """
    total = slopes[at + j]
    if first >= last:
        return total
    bulk = abs(total)
    for i in range(first, last):
        term = slopes[at + i] * state[(2 + i) * size + j]
        total += term
        bulk += abs(term)
    return snap(total, tolerance * bulk)


@helper(forceinline=True)
def move(state: Flat, matrix: Flat, offset: Flat, root: Flat, band: int, work: Flat, size: int) -> None:
    """Make `x` into `matrix @ x + offset + root @ z`, by weighted Gram-Schmidt on `[matrix @ L, root]`.

    Neither matrix has an entry more than `band` from its diagonal, so both halves of a row end in zeros.
    """
    if size > _FEW:
        _move_sparsely(state, matrix, offset, root, work, size)
        return
    half = size * size
    weights, means = 2 * half, 2 * half + size
    for i in range(size):
        mean, bulk, last = offset[i], abs(offset[i]), i + band + 1 if i + band < size else size
        for j in range(last):
            term = matrix[i * size + j] * state[j]
            mean, bulk, first = mean + term, bulk + abs(term), i - band if i - band > j else j + 1
            work[i * size + j] = _loading(state, matrix, i * size, j, first, last, size, ROUNDING)
            work[half + i * size + j] = root[i * size + j]
        work[means + i] = where(state[size + i] == 0, snap(mean, ROUNDING * bulk), mean)
        work[weights + i] = state[size + i]
    for j in range(size):
        pivot, last = j * size, j + band + 1 if j + band < size else size
        variance = snap(_covariance(work, pivot, pivot, last, half), VANISHED)
        state[j], state[size + j] = work[means + j], variance
        for row in range(pivot + size, half, size):
            state[2 * size + row + j] = slope = ratio(_covariance(work, pivot, row, last, half), variance, 0.0)
            for k in range(last):
                a, b = work[row + k], work[half + row + k]
                work[row + k] = snap(a - slope * work[pivot + k], ROUNDING * a)
                work[half + row + k] = snap(b - slope * work[half + pivot + k], ROUNDING * b)


@helper(forceinline=True)
def _covariance(work: Flat, a: int, b: int, last: int, half: int) -> Real:
    """Of two rows of `move`'s working space."""
    total = 0.0
    for k in range(last):
        total += work[a + k] * work[2 * half + k] * work[b + k] + work[half + a + k] * work[half + b + k]
    return total


@helper(forceinline=True)
def _move_sparsely(state: Flat, matrix: Flat, offset: Flat, root: Flat, work: Flat, size: int) -> None:
    """As `move`, by a rotation for each entry of `[root, matrix @ L]` that is not zero. A sum of processes has few."""
    half = size * size
    weights = 2 * half  # of the columns
    for i in range(size):
        mean, bulk, row = offset[i], abs(offset[i]), i * size
        for j in range(size):
            work[row + j] = work[half + row + j] = 0.0  # the first holds the sum's bulk for now
        for k in range(size):
            if anywhere(matrix[row + k] != 0):
                term = matrix[row + k] * state[k]
                mean, bulk = mean + term, bulk + abs(term)
                for j in range(size):
                    term = matrix[row + k] * state[(2 + k) * size + j]
                    work[row + j] += abs(term)
                    work[half + row + j] += term
        for j in range(size):
            work[half + row + j] = snap(work[half + row + j], ROUNDING * work[row + j])
            work[row + j] = root[row + j]
        work[weights + i] = where(state[size + i] == 0, snap(mean, ROUNDING * bulk), mean)
    for i in range(size):
        state[i], work[weights + size + i] = work[weights + i], state[size + i]
        work[weights + i] = 1.0
    for j in range(size):
        state[size + j] = 0.0
        for i in range(j + 1, size):
            state[(2 + i) * size + j] = 0.0
        for k in range(size):  # the noise first, since what has nearly faded would leave huge slopes if it led
            _rotate(state, work, k, weights + k, j, size)
        for k in range(size):
            _rotate(state, work, half + k, weights + size + k, j, size)


@helper(forceinline=True)
def _rotate(state: Flat, work: Flat, column: int, weight: int, j: int, size: int) -> None:
    """Give the `j`-th independent part what a column of the working space has in row `j`. It keeps the rest."""
    entry = work[column + j * size]
    share = entry * work[weight]
    added = snap(share * entry, VANISHED)
    if anywhere(added != 0):
        variance = state[size + j] + added
        stay, gain = ratio(state[size + j], variance, 1.0), ratio(share, variance, 0.0)
        state[size + j], work[weight] = variance, work[weight] * stay
        for i in range(j + 1, size):
            own, other = state[(2 + i) * size + j], work[column + i * size]
            state[(2 + i) * size + j] = snap(stay * own + gain * other, ROUNDING * stay * own)
            work[column + i * size] = snap(other - entry * own, ROUNDING * other)


@helper(forceinline=True)
def _narrow(state: Flat, value: Real, slopes: Flat, variance: Real, gain: Flat, size: int) -> tuple[Real, Real]:
    """A reading's effect on the covariance. Returns its residual and its variance, by which `gain` is to be divided."""
    residual, tolerance = value, where(variance == 0, AGREEMENT, ROUNDING)
    for j in range(size - 1, -1, -1):
        residual -= slopes[j] * state[j]
        loading = _loading(state, slopes, 0, j, j + 1, size, size, tolerance)
        share, before = state[size + j] * loading, variance
        variance += share * loading
        gain[j], pull = share, ratio(loading, before, 0.0)
        state[size + j] *= ratio(before, variance, 1.0)
        for i in range(j + 1, size):
            entry = state[(2 + i) * size + j]
            state[(2 + i) * size + j] = snap(entry - gain[i] * pull, ROUNDING * entry)
            gain[i] += entry * share
    return residual, variance


@helper(forceinline=True)
def read(state: Flat, value: Real, slopes: Flat, sd: Real, log_constant: Real, gain: Flat, size: int) -> Real:
    """Condition on `value ~ Normal(slopes @ x, sd)`. Returns the log evidence, which is `-inf` for a contradiction."""
    residual, variance = _narrow(state, value, slopes, sd * sd, gain, size)
    if anywhere(sd * sd == 0):
        return _read_exactly(state, value, slopes, log_constant, gain, residual, variance, sd * sd == 0, size)
    for i in range(size):
        state[i] += gain[i] / variance * residual
    return log_constant + _log_density(residual, variance)


@helper(forceinline=True)
def _log_density(residual: Real, variance: Real) -> Real:
    return -0.5 * (LOG_TWO_PI + _log(variance) + residual / variance * residual)


def _log_in_lanes(x: Real) -> Real:
    tiny = x < VANISHED
    return where(x < math.inf, positive_log(where(tiny, x * 2.0**64, x)) - where(tiny, 64 * math.log(2), 0.0), x)


@compiled_as(lambda: _log_in_lanes)
def _log(x: Real) -> Real:
    return math.log(x)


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
            left -= slopes[i] * state[i]
        left = where(exact, left, 0.0)
    known = variance == 0
    certainty = _confirm(state, value, slopes, where(known, residual, 0.0), size)
    return where(known, certainty, log_constant + _log_density(residual, where(known, 1.0, variance)))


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
        state[i] += ratio(part, slopes[i], 0.0)
        residual -= part
    return where(agrees, 0.0, -math.inf)


@helper(forceinline=True)
def _is_finite(state: Flat, size: int) -> Any:
    finite = True
    for i in range(2 * size):
        finite &= abs(state[i]) < math.inf
    return finite


@helper(forceinline=True)
def _operate(
    state: Flat, kind: int, band: int, number: Real, a: Flat, b: Flat, c: Flat, work: Flat, size: int, flag: int | None
) -> Real:
    if flag is not None:  # noqa: SIM102 (numba leaves out what is under a test of this form)
        if anywhere(state[flag] != 0):
            return _operate_unsettled(state, kind, band, number, a, b, c, work, size)
    if kind == MOVE:
        move(state, a, b, c, band, work, size)
    elif kind == WIDEN:
        for i in range(size):
            state[size + i] *= number
    elif kind != SETTLE:
        return _evidence(kind, read(state, number, a, b[0], c[0], work, size))
    return 0.0


@helper()
def _operate_unsettled(
    state: Flat, kind: int, band: int, number: Real, a: Flat, b: Flat, c: Flat, work: Flat, size: int
) -> Real:
    ready, gain = number == number, 0.0
    if kind == MOVE:
        move(state, a, b, c, band, work, size)
        diffuse.move(state, a, band, work, size)
    elif kind == WIDEN:
        diffuse.widen(state, number, size)
    else:
        if kind != SETTLE:
            residual, variance = _narrow(state, number, a, b[0] * b[0], work, size)
            gain = _evidence(kind, c[0] + diffuse.read(state, number, a, residual, variance, work, size))
            ready = diffuse.is_ready(state, size)
        if anywhere(ready):
            diffuse.settle(state, ready, work, size)
    return gain


@helper(forceinline=True)
def _evidence(kind: int, gain: Real) -> Real:
    """A pull is a reading that is no evidence."""
    return where((kind == READ) | (gain == -math.inf), gain, 0.0)


@kernel(_nrt=False)
def forward(
    unrolled: tuple[int, ...],
    size: int,
    flag: int | None,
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

    Row `k` of the layout says where the four arguments of operation `k` lie in `pool`. It is skipped where the first
    is NaN. A belief is a column that holds a state and then the log evidence; the one after each row goes into
    `trail`, unless that is empty. `flag` is where a state says that it is unsettled, if any may be.
    """
    size = len(unrolled) if len(unrolled) else size
    for key in range(keys[0], keys[1]):
        row, end = -1, min(ends[key], last)
        while cursors[key] >= first and row < end:  # a second pass stops short of the row that failed
            row, log_evidence = cursors[key], beliefs[-1, key]
            for i in range(len(state)):
                state[i] = beliefs[i, key]
            while row < end:
                gain, at = 0.0, row - first
                for k in range(len(layout)):
                    number = pool[_place(layout, k, 0, at)]
                    if not math.isnan(number):
                        a, b, c = _place(layout, k, 1, at), _place(layout, k, 2, at), _place(layout, k, 3, at)
                        kind, band = (
                            layout[k, KIND],
                            size if len(unrolled) else layout[k, BAND],
                        )  # a constant, to unroll
                        gain += _operate(state, kind, band, number, pool[a:], pool[b:], pool[c:], work, size, flag)
                if not (abs(gain) < math.inf and _is_finite(state, size)):
                    row, end = -1, row
                    break
                log_evidence += gain
                if trail.shape[1]:
                    _store(trail, row, state, log_evidence)
                row += 1
            else:
                _store(beliefs, key, state, log_evidence)
                cursors[key] = row


@helper(forceinline=True)
def _place(layout: Array, k: int, slot: int, row: int) -> Any:
    return layout[k, START + slot] + row * layout[k, ROW_STRIDE + slot]


@helper(forceinline=True)
def _store(into: Array, at: int, state: Array, log_evidence: float) -> None:
    for i in range(len(state)):
        into[i, at] = state[i]
    into[-1, at] = log_evidence


@kernel(_nrt=False)
def forward_each(
    unrolled: tuple[int, ...],
    size: int,
    flag: int | None,
    layout: Array,
    pool: Array,
    entries: Array,
    top: int,
    filters: tuple[int, int],
    beliefs: Array,
    trail: Array,
    scratch: Array,
    held: Array,
) -> None:
    """Take some filters, a vector of them at a time, through the same rows, which start at row `top` of the trail.

    On a row, operation `k` uses the row `entries[k, row]` of its arguments, or is skipped if that is negative. `SCORE`
    adds its number to the log evidence. Once that is `-inf` or NaN it stays so, and the state means nothing.
    """
    size = len(unrolled) if len(unrolled) else size
    height, memory = len(beliefs) - 1, in_lanes(scratch)
    state, work = memory[:height], memory[height:]
    for first in range(filters[0], filters[1], width()):
        used, offset = min(width(), filters[1] - first), first - filters[0]
        log_evidence = load(beliefs[height], first, 1, used)
        for i in range(height):
            state[i] = load(beliefs[i], first, 1, used)
        for k in range(len(layout)):
            held[k] = -1
        for row in range(entries.shape[1]):
            for k in range(len(layout)):
                entry = entries[k, row]
                if entry < 0:
                    continue
                own, kind = memory[each_size(size, height, k) :], layout[k, KIND]
                if entry != held[k]:
                    _fetch(own, layout, k, pool, entry, offset, used, held[k] < 0)
                    held[k] = entry
                gain = own[0]
                if kind != SCORE:
                    b = 1 + layout[k, LENGTH + 1]
                    c = b + layout[k, LENGTH + 2]
                    gain = _operate(state, kind, layout[k, BAND], own[0], own[1:], own[b:], own[c:], work, size, flag)
                    gain = where((gain < math.inf) & _is_finite(state, size), gain, -math.inf)
                log_evidence = where(log_evidence > -math.inf, log_evidence + gain, log_evidence)
            if trail.shape[1]:
                _store_lanes(trail, (top + row) * beliefs.shape[1] + first, state, log_evidence, used)
        _store_lanes(beliefs, first, state, log_evidence, used)


@helper(forceinline=True)
def _fetch(into: Flat, layout: Array, k: int, pool: Array, row: int, offset: int, used: int, afresh: bool) -> None:
    """An operation's arguments, one after another. Those that are alike on all rows are needed only `afresh`."""
    filled = 0
    for slot in range(4):
        stride, length = layout[k, FILTER_STRIDE + slot], layout[k, LENGTH + slot]
        if afresh or layout[k, ROW_STRIDE + slot]:
            start = _place(layout, k, slot, row) + offset * stride
            for i in range(length):
                into[filled + i] = load(pool, start + i, stride, used)
        filled += length


@helper()
def _store_lanes(into: Array, at: int, state: Flat, log_evidence: Real, used: int) -> None:
    for i in range(len(into)):
        store(into[i], at, state[i] if i < len(into) - 1 else log_evidence, used)


@kernel(_nrt=False)
def pair(
    unrolled: tuple[int, ...],
    size: int,
    beliefs: Array,
    information: Array,
    firsts: Array,
    counts: Array,
    logs: Array,
    state: Array,
    work: Array,
) -> None:
    """The log evidence that beliefs reach, given a matrix whose rows are the slopes and value of readings of sd 1.

    Matrix `k` meets `counts[k]` beliefs from `firsts[k]` on. Here a belief is a row.
    """
    size, at = len(unrolled) if len(unrolled) else size, 0
    for k in range(len(information)):
        for key in range(firsts[k], firsts[k] + counts[k]):
            log_evidence = beliefs[key, -1]
            for i in range(size * (size + 2)):
                state[i] = beliefs[key, i]
            for i in range(size):
                row = information[k, i]
                log_evidence += read(state, row[size], row, 1.0, 0.0, work, size)
            logs[at], at = log_evidence, at + 1
