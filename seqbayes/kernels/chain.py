"""The forward recursion of a hidden Markov chain, as quick as plain probabilities and as safe as their logs.

A belief's `weights` are its probabilities while each is zero or at least `FAINT`: no product of two can then underflow.
When a state grows fainter, or a table has such an entry, the weights become logs until every state has come back.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from seqbayes.arrays import Array
from seqbayes.kernels.compiler import compiled_as, helper, kernel
from seqbayes.kernels.lanes import LANES, anywhere, load, store, width
from seqbayes.kernels.sized import sized

FAINT = 1e-150
LOG_FAINT = math.log(FAINT)
MOVE, WEIGH, FADE = range(3)
_MANY_LANES = 32  # columns summed at once: 32 fill half of the vector registers of AVX2


class Table(NamedTuple):
    """Vectors or matrices, each held both ways."""

    plain: Array
    logs: Array
    safe: Array
    """For each, whether it is free of faint values, so that its plain form can be used."""


class Beliefs(NamedTuple):
    """They lie along the last axis of each array."""

    weights: Array
    in_logs: Array
    log_evidence: Array


def _panel(size: int) -> int:
    return LANES if size <= 2 * LANES else _MANY_LANES


def padded(size: int) -> int:
    """The length of the array that a product goes into."""
    return size + -size % _panel(size)


def as_table(logs: Array) -> Table:
    """From a list of vectors, or of matrices. A plain matrix is a list of panels, each with some of its columns."""
    plain, size = np.exp(logs, order="C"), logs.shape[-1]
    if logs.ndim == 3:
        whole, panel, count = plain, _panel(size), len(logs) * size * padded(size)
        memory = np.zeros(count + 8)
        start = -memory.ctypes.data % 64 // 8  # of a cache line
        plain = memory[start : start + count].reshape(len(logs), padded(size) // panel, size, panel)
        for k, j in enumerate(range(0, size, panel)):
            plain[:, k, :, : size - j] = whole[..., j : j + panel]
    faint = (logs < LOG_FAINT) & (logs > -np.inf)
    return Table(plain, np.ascontiguousarray(logs), np.asarray(~faint.any(axis=tuple(range(1, logs.ndim)))))


def _compiled_multiply() -> Callable[[Array, Array, Array, int, int], None]:
    from seqbayes.kernels.vectors import multiplier

    many = multiplier(_MANY_LANES)

    def multiply(weights: Array, panels: Array, out: Array, size: int, turn: int) -> None:
        if size > 2 * LANES:
            for k in range(len(panels)):  # there and back by turns, so that the first panels are still in the cache
                at = len(panels) - 1 - k if turn & 1 else k
                many(weights, panels[at], out[at * _MANY_LANES :][:_MANY_LANES], size)
            return
        for k in range((size + LANES - 1) // LANES):
            even, odd = 0.0, weights[0] * load(panels[k, 0], 0, 1, LANES)
            for i in range(1, size):  # in two sums, since each addition has to wait for the last
                even, odd = odd, even + weights[i] * load(panels[k, i], 0, 1, LANES)
            store(out, k * LANES, even + odd, LANES)

    return multiply


@compiled_as(_compiled_multiply)
def _multiply(weights: Array, panels: Array, out: Array, size: int, turn: int) -> None:
    np.matmul(weights, panels, out.reshape(len(panels), -1))


def _log_inflow_loop(weights: Array, logs: Array, entry: int, j: int, size: int) -> float:
    peak, total = -math.inf, 0.0
    for i in range(size):
        peak = max(peak, weights[i] + logs[entry, i, j])
    for i in range(size):
        if weights[i] + logs[entry, i, j] > -math.inf:
            total += math.exp(weights[i] + logs[entry, i, j] - peak)
    return peak + math.log(max(total, 1.0))


@compiled_as(lambda: _log_inflow_loop)
def _log_inflow(weights: Array, logs: Array, entry: int, j: int, size: int) -> float:
    return float(np.logaddexp.reduce(weights + logs[entry, :, j]))


@helper()
def _take_logs(weights: Array, size: int) -> None:
    for i in range(size):
        weights[i] = np.log(weights[i])


@sized
def _settle_plain(weights: Array, source: Array, scale: float, size: int) -> bool:
    """Store scaled probabilities, as logs if one is faint. Returns whether they are logs."""
    faint, whole = False, size - size % width()  # the compiler would not use vectors for so few
    for i in range(0, whole, width()):
        some = load(source, i, 1, width()) * scale
        store(weights, i, some, width())
        faint |= anywhere((some < FAINT) & (some != 0))
    for i in range(whole, size):
        weights[i] = weight = source[i] * scale
        faint |= (weight < FAINT) & (weight != 0)
    if faint:
        _take_logs(weights, size)
    return bool(faint)


@helper()
def _settle_logs(weights: Array, size: int) -> tuple[bool, float]:
    """Normalise log weights, and leave log space unless one is faint. Returns whether it is, and the log total."""
    peak, total, faint = -math.inf, 0.0, False
    for i in range(size):
        peak = max(peak, weights[i])
    if peak == -math.inf:
        return True, peak
    for i in range(size):
        weights[i] -= peak
        total += math.exp(weights[i])
    log_total = math.log(total)
    for i in range(size):
        faint |= -math.inf < weights[i] - log_total < LOG_FAINT
    for i in range(size):
        weights[i] = weights[i] - log_total if faint else math.exp(weights[i]) / total
    return faint, peak + log_total


@helper()
def _move_logs(weights: Array, table: Table, entry: int, spare: Array, out: Array, size: int) -> bool:
    for i in range(size):
        spare[i] = math.exp(weights[i])
    _multiply(spare, table.plain[entry], out, size, 0)
    for j in range(size):
        out[j] = math.log(out[j]) if out[j] > FAINT else _log_inflow(weights, table.logs, entry, j, size)
    for j in range(size):
        weights[j] = out[j]
    return _settle_logs(weights, size)[0]


@sized
def move(
    weights: Array, in_logs: bool, table: Table, entry: int, spare: Array, out: Array, size: int, turn: int
) -> bool:
    """Multiply the weights by a transition matrix. Returns whether they are now logs."""
    if not in_logs and table.safe[entry]:
        _multiply(weights, table.plain[entry], out, size, turn)
        return _settle_plain(weights, out, 1.0, size)
    if not in_logs:
        _take_logs(weights, size)
    return _move_logs(weights, table, entry, spare, out, size)


@sized
def weigh(weights: Array, in_logs: bool, table: Table, entry: int, size: int) -> tuple[bool, float]:
    """Bayes' rule, for a likelihood of at most 1. Returns whether the weights are now logs, and the log evidence."""
    if in_logs or not table.safe[entry]:
        return fade(weights, in_logs, 1.0, table.logs, entry, size)
    total, likelihood, whole = 0.0, table.plain[entry], size - size % width()
    for i in range(0, whole, width()):
        store(weights, i, load(weights, i, 1, width()) * load(likelihood, i, 1, width()), width())
    for i in range(whole, size):
        weights[i] *= likelihood[i]
    for i in range(size):
        total += weights[i]
    if total == 0:
        return False, -math.inf
    return _settle_plain(weights, weights, 1 / total, size), math.log(total)


@helper()
def fade(weights: Array, in_logs: bool, power: float, logs: Array, entry: int, size: int) -> tuple[bool, float]:
    """As `weigh`, in log space, after raising the weights to a power."""
    if not in_logs:
        _take_logs(weights, size)
    for i in range(size):
        weights[i] = logs[entry, i] + (power * weights[i] if power else 0.0)
    return _settle_logs(weights, size)


@kernel(_nrt=False)
def forward(
    unrolled: tuple[int, ...],
    kinds: Array,
    entries: Array,
    matrices: Table,
    vectors: Table,
    scalars: Array,
    first: int,
    keys: tuple[int, int],
    cursors: Array,
    ends: Array,
    beliefs: Beliefs,
    trail: Beliefs,
    gains: bool,
    work: tuple[Array, Array, Array],
) -> None:
    """Advance each key's belief and cursor through a block of rows, stopping short of an impossible one.

    On a row, operation `k` uses the entry `entries[k, row]` of its table, or is skipped if that is negative. A vector's
    scalar is the log of the factor taken out of a likelihood, or the power of a fading. The belief after each row goes
    into `trail`, unless that is empty. With `gains`, it gets only the row's own log evidence.
    """
    weights, spare, out = work
    size = len(unrolled) if len(unrolled) else len(weights)
    for key in range(keys[0], keys[1]):
        row, end = -1, min(ends[key], first + entries.shape[1])
        while cursors[key] >= first and row < end:  # a second pass stops short of the row that failed
            row, in_logs, log_evidence = cursors[key], beliefs.in_logs[key], beliefs.log_evidence[key]
            for i in range(size):
                weights[i] = beliefs.weights[i, key]
            while row < end:
                total = 0.0
                for k in range(len(kinds)):
                    entry = entries[k, row - first]
                    if entry < 0:
                        continue
                    if kinds[k] == MOVE:
                        in_logs = move(weights, in_logs, matrices, entry, spare, out, size, row)
                    elif kinds[k] == WEIGH:
                        in_logs, gain = weigh(weights, in_logs, vectors, entry, size)
                        total += gain + scalars[entry]
                    else:
                        in_logs, gain = fade(weights, in_logs, scalars[entry], vectors.logs, entry, size)
                        total = total if gain > -math.inf else gain
                log_evidence += total
                if log_evidence == -math.inf:
                    row, end = -1, row
                    break
                if len(trail.in_logs):
                    _store(trail, row, weights, in_logs, total if gains else log_evidence, size)
                row += 1
            else:
                _store(beliefs, key, weights, in_logs, log_evidence, size)
                cursors[key] = row


@sized
def _store(into: Beliefs, at: int, weights: Array, in_logs: bool, evidence: float, size: int) -> None:
    for i in range(size):
        into.weights[i, at] = weights[i]
    into.in_logs[at], into.log_evidence[at] = in_logs, evidence
