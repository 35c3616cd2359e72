"""Many hidden Markov chains through the same rows, a vector of them at a time, each with its own tables.

Chains that share a register cannot each choose between probabilities and logs, as the one in `chain.py` does. So all
hold logs, less the greatest of them: a likelihood is then a sum, and its table is used just as it comes.
"""

import math

from seqbayes.arrays import Array
from seqbayes.kernels.chain import FAINT, MOVE
from seqbayes.kernels.compiler import helper, kernel
from seqbayes.kernels.elementary import exp, log
from seqbayes.kernels.lanes import Real, anywhere, in_lanes, load, store, where, width

Entry = tuple[Array, int, int, int]
"""The pool; where a vector or matrix of the first lane starts in it; how far apart its numbers are; the lanes used."""


@helper(forceinline=True)
def _number(entry: Entry, i: int) -> Real:
    """Numbers that lie side by side are shared by all the chains."""
    pool, start, spacing, used = entry
    return load(pool, start + i * spacing, 1 if spacing > 1 else 0, used)


@helper(forceinline=True)
def _take_out_peak(logs: Array, size: int) -> Real:
    """Subtract the greatest of the logs, and return it; or NaN, if one of them is."""
    peak = logs[0]
    for i in range(1, size):
        peak = where((logs[i] <= peak) | (peak != peak), peak, logs[i])
    shift = where(peak > -math.inf, peak, 0.0)
    for i in range(size):
        logs[i] = logs[i] - shift
    return peak


@helper(forceinline=True)
def _log_total(logs: Array, size: int) -> Real:
    total = exp(logs[0])
    for i in range(1, size):
        total = total + exp(logs[i])
    return log(total)


@helper(forceinline=True)
def _move(logs: Array, matrix: Entry, alive: Real, work: Array, size: int) -> None:
    """The matrix's probabilities are followed by their logs, which are needed only for a state that is faint."""
    for i in range(size):
        work[i], work[size + i] = exp(logs[i]), logs[i]
    for j in range(size):
        inflow = work[0] * _number(matrix, j)
        for i in range(1, size):
            inflow = inflow + work[i] * _number(matrix, i * size + j)
        logs[j] = log(inflow)
        if anywhere(alive & (inflow < FAINT)):
            logs[j] = _log_inflow(work[size:], matrix, j, work[2 * size :], size)


@helper()
def _log_inflow(logs: Array, matrix: Entry, j: int, terms: Array, size: int) -> Real:
    for i in range(size):
        terms[i] = logs[i] + _number(matrix, (size + i) * size + j)
    peak = _take_out_peak(terms, size)
    return peak + _log_total(terms, size) if anywhere(peak > -math.inf) else peak


@kernel(_nrt=False)
def forward_each(
    unrolled: tuple[int, ...],
    layout: Array,
    pool: Array,
    entries: Array,
    starts: Array,
    filters: tuple[int, int],
    beliefs: Array,
    trail: Array,
    scratch: Array,
) -> None:
    """Take some of each key's chains through its rows. These are counted from the first that `entries` has.

    Row `k` of the layout has the kind of operation `k`, where its table starts in `pool`, and the length of the table's
    last axis, which is for the chains. On a row it uses the entry `entries[k, row]`, or is skipped if that is negative.
    A belief is a column of log probabilities and then the log evidence. Once that is `-inf` or NaN it stays so.
    """
    size = len(unrolled) if len(unrolled) else len(beliefs) - 1
    logs, count = in_lanes(scratch), beliefs.shape[1] // (len(starts) - 1)
    for first in range(filters[0], filters[1], width()):
        used = min(width(), filters[1] - first)
        for key in range(len(starts) - 1):
            low, high, at = max(starts[key], 0), min(starts[key + 1], entries.shape[1]), key * count + first
            if low >= high:
                continue
            log_scale = load(beliefs[size], at, 1, used)
            for i in range(size):
                logs[i] = load(beliefs[i], at, 1, used)
            for row in range(low, high):
                for k in range(len(layout)):
                    if entries[k, row] < 0:
                        continue
                    moves, spacing, alive = layout[k, 0] == MOVE, layout[k, 2], log_scale > -math.inf
                    start = layout[k, 1] + entries[k, row] * spacing * (2 * size * size if moves else size)
                    entry = pool, start + (first - filters[0] if spacing > 1 else 0), spacing, used
                    if moves:
                        _move(logs, entry, alive, logs[size:], size)
                    else:
                        for i in range(size):
                            logs[i] = logs[i] + _number(entry, i)
                        log_scale = log_scale + where(alive, _take_out_peak(logs, size), 0.0)
                if trail.shape[1]:
                    _store(trail, (row - starts[0]) * count + first, logs, log_scale, used, size)
            _store(beliefs, at, logs, log_scale, used, size)


@helper()
def _store(into: Array, at: int, logs: Array, log_scale: Real, used: int, size: int) -> None:
    """A dead chain's states are all as likely."""
    alive, log_total = log_scale > -math.inf, _log_total(logs, size)
    for i in range(size):
        store(into[i], at, where(alive, logs[i] - log_total, -math.log(size)), used)
    store(into[size], at, log_scale + where(alive, log_total, 0.0), used)
