"""Kalman filters through many rows, each row a list of operations.

`square_root.py` describes a state and has the arithmetic. After `Flat` priors a state goes on as `diffuse.py` says.
"""

import math
from typing import Any

from seqbayes.arrays import Array
from seqbayes.kernels import diffuse
from seqbayes.kernels.compiler import helper, kernel
from seqbayes.kernels.lanes import Real, anywhere, in_lanes, load, store, tail, where, width
from seqbayes.kernels.sized import sized
from seqbayes.kernels.square_root import Flat, factor, move, move_again, narrow, read, read_again, state_size, work_size

MOVE, READ, PULL, WIDEN, SCORE, SETTLE = range(6)
KIND, START, ROW_STRIDE, FILTER_STRIDE, LENGTH = 0, 1, 5, 9, 13
"""The columns of a layout. Each after the first begins four: one for each argument of the operation."""
_REST_ROWS = 8  # between two looks at whether the covariance has come to rest


@sized
def each_size(size: int, height: int, operations: int) -> int:
    """The numbers that `forward_each` holds for a filter: its state, working space, and each operation's own."""
    return height + work_size(size) + operations * (size * (2 * size + 1) + 1 + state_size(size))


@sized
def _is_finite(state: Flat, size: int) -> Any:
    bulk = abs(state[0])
    for i in range(1, state_size(size)):
        bulk = bulk + abs(state[i])
    return bulk < math.inf


@sized
def _operate(
    state: Flat,
    kind: int,
    number: Real,
    a: Flat,
    b: Flat,
    c: Flat,
    work: Flat,
    size: int,
    flag: int | None,
    moving: bool | None,
) -> Real:
    """A move's `c` is its noise, already factored."""
    if flag is not None:  # noqa: SIM102 (numba leaves out what is under a test of this form)
        if anywhere(state[flag] != 0):
            return _operate_unsettled(state, kind, number, a, b, c, work, size)
    if kind == MOVE:
        if moving is not None:
            move(state, a, b, c, work, size)
    elif kind == WIDEN:
        for i in range(size):
            state[size + i] = state[size + i] * number
    elif kind != SETTLE:
        return _evidence(kind, read(state, number, a, b[0], c[0], work, size))
    return 0.0


@helper()
def _operate_unsettled(state: Flat, kind: int, number: Real, a: Flat, b: Flat, c: Flat, work: Flat, size: int) -> Real:
    ready, gain = number == number, 0.0
    if kind == MOVE:
        move(state, a, b, c, work, size)
        diffuse.move(state, a, work, size)
    elif kind == WIDEN:
        diffuse.widen(state, number, size)
    else:
        if kind != SETTLE:
            residual, variance = narrow(state, number, a, b[0] * b[0], work, size)
            gain = _evidence(kind, c[0] + diffuse.read(state, number, a, residual, variance, work, size))
            ready = diffuse.is_ready(state, size)
        if anywhere(ready):
            diffuse.settle(state, ready, work, size)
    return gain


@sized
def _evidence(kind: int, gain: Real) -> Real:
    """A pull is a reading that is no evidence."""
    return gain if kind == READ else where(gain == -math.inf, gain, 0.0)


@kernel(_nrt=False)
def forward(
    unrolled: tuple[int, ...],
    size: int,
    flag: int | None,
    layout: Array,
    pool: Array,
    matrices: Array,
    roots: Array,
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

    Row `k` of the layout says where the four arguments of operation `k` lie in `pool`, or for a move also in
    `matrices` and `roots`. It is skipped where the first is NaN. A belief is a column that holds a state and then the
    log evidence; the one after each row goes into `trail`, unless that is empty. `flag` is where a state says that it
    is unsettled, if any may be. `work` has `forward_size` numbers.
    """
    size = len(unrolled) if len(unrolled) else size
    noise, before, works = work, work[state_size(size) :], work[2 * state_size(size) :]
    factored, alike = -1, flag is None and _is_alike(layout, pool)
    for key in range(keys[0], keys[1]):
        row, end = -1, min(ends[key], last)
        while cursors[key] >= first and row < end:  # a second pass stops short of the row that failed
            row, log_evidence = cursors[key], beliefs[-1, key]
            for i in range(len(state)):
                state[i] = beliefs[i, key]
            while row < end:
                gain, at, steady = 0.0, row - first, alike and row % _REST_ROWS == 0
                if steady:
                    for i in range(size, state_size(size)):
                        before[i] = state[i]
                for k in range(len(layout)):
                    number, own = tail(pool, _place(layout, k, 0, at))[0], tail(works, k * (size + 2))
                    if math.isnan(number):
                        steady = False
                    else:
                        kind, b, c = layout[k, KIND], tail(pool, _place(layout, k, 2, at)), _place(layout, k, 3, at)
                        if kind == MOVE and c != factored:
                            factor(noise, roots[c:], own, size)
                            factored = c
                        a = tail(matrices if kind == MOVE else pool, _place(layout, k, 1, at))
                        third = noise if kind == MOVE else tail(pool, c)
                        gain += _operate(state, kind, number, a, b, third, own, size, flag, True)
                if not (abs(gain) < math.inf and _is_finite(state, size)):
                    row, end = -1, row
                    break
                log_evidence += gain
                if trail.shape[1]:
                    _store(trail, row, state, log_evidence, size)
                row += 1
                if steady:
                    for i in range(size, state_size(size)):
                        steady &= (before[i] == state[i]) & (i >= 2 * size or state[i] > 0)
                while steady and row < end:  # the covariance has come to rest, and so have the gains
                    gain = _repeat(state, before, layout, pool, matrices, row - first, works, size)
                    steady = abs(gain) < math.inf
                    if steady:
                        log_evidence += gain
                        if trail.shape[1]:
                            _store(trail, row, state, log_evidence, size)
                        row += 1
            else:
                _store(beliefs, key, state, log_evidence, size)
                cursors[key] = row


def forward_size(size: int, operations: int) -> int:
    """The latest move's noise, the state before a row, and each operation's gain, after which it has room to work."""
    return 2 * state_size(size) + operations * (size + 2) + work_size(size)


@sized
def _is_alike(layout: Array, pool: Array) -> bool:
    """Whether every row that skips nothing does the same to a covariance, by moves and noisy readings."""
    alike = True
    for k in range(len(layout)):
        kind = layout[k, KIND]
        alike &= layout[k, ROW_STRIDE + 1] == layout[k, ROW_STRIDE + (3 if kind == MOVE else 2)] == 0
        alike &= kind == MOVE or (kind == READ and pool[layout[k, START + 2]] ** 2 > 0)
    return alike


@sized
def _repeat(
    state: Flat, before: Flat, layout: Array, pool: Array, matrices: Array, at: int, works: Flat, size: int
) -> Any:
    """Take the mean alone through a row. If that skips an operation or has no finite result, undo it and return NaN."""
    gain = bulk = 0.0
    for i in range(size):
        before[i] = state[i]
    for k in range(len(layout)):
        number, own = tail(pool, _place(layout, k, 0, at))[0], tail(works, k * (size + 2))
        a = layout[k, START + 1]
        if layout[k, KIND] == MOVE:
            bulk += number + move_again(state, tail(matrices, a), tail(pool, _place(layout, k, 2, at)), own, size)
        else:
            gain += read_again(state, number, tail(pool, a), tail(pool, _place(layout, k, 3, at))[0], own, size)
    bulk += abs(gain)
    for i in range(size):
        bulk += abs(state[i])
    if bulk < math.inf:
        return gain
    for i in range(size):
        state[i] = before[i]
    return math.nan


@sized
def _place(layout: Array, k: int, slot: int, row: int) -> Any:
    return layout[k, START + slot] + row * layout[k, ROW_STRIDE + slot]


@sized
def _store(into: Array, at: int, state: Array, log_evidence: float, size: int) -> None:
    column = max(at, 0)  # which spares the test for a negative index
    for i in range(state_size(size)):
        into[i, column] = state[i]
    for i in range(state_size(size), len(state)):
        into[i, column] = state[i]
    into[-1, column] = log_evidence


@kernel(_nrt=False)
def forward_each(
    unrolled: tuple[int, ...],
    size: int,
    flag: int | None,
    moving: bool | None,
    layout: Array,
    pool: Array,
    entries: Array,
    starts: Array,
    filters: tuple[int, int],
    beliefs: Array,
    trail: Array,
    scratch: Array,
    held: Array,
) -> None:
    """Take some of each key's filters, a vector at a time, through its rows, counted from the first of `entries`.

    On a row, operation `k` uses the row `entries[k, row]` of its arguments, or is skipped if that is negative. `SCORE`
    adds its number to the log evidence. Once that is `-inf` or NaN it stays so, and the state means nothing.
    `moving` is None if no operation is a move, which saves about a third of the time to compile.
    """
    size = len(unrolled) if len(unrolled) else size
    height, memory = len(beliefs) - 1, in_lanes(scratch)
    state, work, count = memory[:height], memory[height:], beliefs.shape[1] // (len(starts) - 1)
    for first in range(filters[0], filters[1], width()):
        used, offset = min(width(), filters[1] - first), first - filters[0]
        for k in range(len(layout)):
            held[k] = -1
        for key in range(len(starts) - 1):
            low, high, at = max(starts[key], 0), min(starts[key + 1], entries.shape[1]), key * count + first
            if low >= high:
                continue
            log_evidence = load(beliefs[height], at, 1, used)
            for i in range(height):
                state[i] = load(beliefs[i], at, 1, used)
            for row in range(low, high):
                for k in range(len(layout)):
                    entry = entries[k, row]
                    if entry < 0:
                        continue
                    own, kind = memory[each_size(size, height, k) :], layout[k, KIND]
                    b = 1 + layout[k, LENGTH + 1]
                    c = b + layout[k, LENGTH + 2]
                    third = own[c + layout[k, LENGTH + 3] if kind == MOVE else c :]
                    if entry != held[k]:
                        _fetch(own, layout, k, pool, entry, offset, used, held[k] < 0)
                        if moving is not None and kind == MOVE:
                            factor(third, own[c:], work, size)
                        held[k] = entry
                    gain = own[0]
                    if kind != SCORE:
                        gain = _operate(state, kind, own[0], own[1:], own[b:], third, work, size, flag, moving)
                        gain = where(gain < math.inf, gain, -math.inf)
                    if kind != MOVE:
                        log_evidence = where(log_evidence > -math.inf, log_evidence + gain, log_evidence)
                log_evidence = log_evidence + where(_is_finite(state, size), 0.0, -math.inf)
                if trail.shape[1]:
                    _store_lanes(trail, (row - starts[0]) * count + first, state, log_evidence, used)
            _store_lanes(beliefs, at, state, log_evidence, used)


@sized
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
            for i in range(state_size(size)):
                state[i] = beliefs[key, i]
            for i in range(size):
                row = information[k, i]
                log_evidence += read(state, row[size], row, 1.0, 0.0, work, size)
            logs[at], at = log_evidence, at + 1
