"""A bootstrap filter for any model: one kernel that runs a tape of arithmetic, a block of particles at a time.

Compiling each model would cost seconds, and NumPy sends every intermediate array through memory. Here each instruction
is a short vectorised loop over registers that stay in the processor's cache. Blocks have a fixed size and their sums
are added in order, so the result does not depend on how the blocks are shared among threads.
"""

# ruff: noqa: E701 - with a loop on each line, the instructions read as a table

import enum
import math
from typing import NamedTuple

import numpy as np

from seqbayes.arrays import Array
from seqbayes.kernels.atomic import fetch_add
from seqbayes.kernels.compiler import helper, kernel
from seqbayes.kernels.elementary import exp, log, log1p, positive_log
from seqbayes.kernels.lanes import in_lanes, where, width
from seqbayes.kernels.noise import PAIRS, normal_pair, radial_uniform, random_bits, uniform

BLOCK = 2 * PAIRS
"""Particles in a block: enough to repay an instruction's dispatch."""

_CLAIMED, _FINISHED = range(2)
_RUN = 4  # blocks that a thread claims at once, so that threads seldom write to one cache line
_SPINS = 2**16  # under a millisecond: a thread that is waited for longer has lost its core

SAFE_TOTAL = 1e100
"""Weights are not rescaled within a pass, so their sum is trusted only within this factor of 1."""


class Op(enum.IntEnum):
    """An instruction is `(op, target, a, b, c)`, where all but `op` are registers. A condition is 1 or 0."""

    NUMBER = enum.auto()  # numbers[a + b * the event's position]
    NORMAL = enum.auto()
    TWINS = enum.auto()  # a normal for each two neighbours, the second of which has it times a
    UNIFORM = enum.auto()
    REQUIRE = enum.auto()  # the pass fails unless a holds for every particle
    COPY = enum.auto()
    ADD = enum.auto()
    SUBTRACT = enum.auto()
    MULTIPLY = enum.auto()
    MULTIPLY_ADD = enum.auto()
    DIVIDE = enum.auto()
    LESS = enum.auto()
    LESS_EQUAL = enum.auto()
    EQUAL = enum.auto()
    WITHIN = enum.auto()  # b < a < c
    WHERE = enum.auto()
    MINIMUM = enum.auto()
    ABSOLUTE = enum.auto()
    EXP = enum.auto()
    LOG = enum.auto()
    # Lanes lack these, so vectors are left to the compiler.
    FLOOR = enum.auto()
    SQRT = enum.auto()
    LOG1P = enum.auto()
    # The rest call the C library, a value at a time.
    POWER = enum.auto()
    EXPM1 = enum.auto()
    SIN = enum.auto()
    COS = enum.auto()
    ERFC = enum.auto()
    LGAMMA = enum.auto()


class Tape(NamedTuple):
    """An event runs one stretch of the code for one row. A pass is some moves and then at most one likelihood."""

    code: Array
    numbers: Array
    masks: Array
    """For each register, 0 if it holds a number that never changes, and otherwise -1."""
    events: Array
    """For each: its first and last instruction, its position among the rows, and the noises drawn before it.
    An extra one at the end loads the numbers that never change."""
    passes: Array
    """The first event of each, and then the number of events."""


@helper(fastmath={"contract"})
def _execute(tape: Tape, event: Array, r: Array, size: int, key: np.uint64, counter: int, first: int) -> bool:
    """Run an event on the block that begins with particle `first`. False if a requirement fails."""
    start, stop, position, counter = event[0], event[1], event[2], counter + event[3]
    for line in range(start, stop):
        op, out = tape.code[line, 0], r[tape.code[line, 1]]
        if op == Op.NUMBER:
            number = tape.numbers[tape.code[line, 2] + tape.code[line, 3] * position]
            for i in range(size):
                out[i] = number
            continue
        a, b, c = r[tape.code[line, 2]], r[tape.code[line, 3]], r[tape.code[line, 4]]
        if op == Op.NORMAL:
            counter += 1
            _normals(out, r[-1], random_bits(key, np.uint64(counter)), first // 2, PAIRS)
        elif op == Op.TWINS:
            counter += 1
            _normals(out, r[-1], random_bits(key, np.uint64(counter)), first // 4, PAIRS // 2)
            for i in range(PAIRS - 1, -1, -1):
                out[2 * i], out[2 * i + 1] = out[i], out[i] * a[i]
        elif op == Op.UNIFORM:
            counter += 1
            stream = random_bits(key, np.uint64(counter))
            for i in range(size):
                out[i] = uniform(random_bits(stream, np.uint64(first + i)))
        elif op == Op.REQUIRE:
            failures = 0
            for i in range(size):
                failures += a[i] == 0.0
            if failures:
                return False
        elif op <= Op.LOG:
            masks = tape.masks[tape.code[line, 2]], tape.masks[tape.code[line, 3]], tape.masks[tape.code[line, 4]]
            _in_lanes(op, out, a, b, c, masks, size)
        else:
            _one_by_one(op, out, a, b, size)
    return True


@helper(forceinline=True, fastmath={"contract"})
def _normals(out: Array, scratch: Array, key: np.uint64, first: int, pairs: int) -> None:
    bits = scratch.view(np.uint64)
    for i in range(pairs):  # alone, since vector units are slow to multiply 64-bit integers
        bits[i] = random_bits(key, np.uint64(first + i))
    for i in range(pairs):  # and in short loops, so that the processor can overlap their turns
        out[i] = radial_uniform(bits[i])
    logs = in_lanes(out)
    for i in range(pairs // width()):
        logs[i] = positive_log(logs[i])
    for i in range(pairs):
        out[i], out[pairs + i] = normal_pair(bits[i], out[i])


@helper(forceinline=True, fastmath={"contract"})
def _in_lanes(op: int, out: Array, a: Array, b: Array, c: Array, masks: tuple[int, int, int], size: int) -> None:
    """A number that all the particles share is read from one place, which leaves the cache to the others."""
    out, a, b, c, (p, q, r) = in_lanes(out), in_lanes(a), in_lanes(b), in_lanes(c), masks
    size = -(-size // width())
    # fmt: off
    if op == Op.COPY:
        for i in range(size): out[i] = a[i & p]
    elif op == Op.ADD:
        for i in range(size): out[i] = a[i & p] + b[i & q]
    elif op == Op.SUBTRACT:
        for i in range(size): out[i] = a[i & p] - b[i & q]
    elif op == Op.MULTIPLY:
        for i in range(size): out[i] = a[i & p] * b[i & q]
    elif op == Op.MULTIPLY_ADD:
        for i in range(size): out[i] = a[i & p] * b[i & q] + c[i & r]
    elif op == Op.DIVIDE:
        for i in range(size): out[i] = a[i & p] / b[i & q]
    elif op == Op.LESS:
        for i in range(size): out[i] = where(a[i & p] < b[i & q], 1.0, 0.0)
    elif op == Op.LESS_EQUAL:
        for i in range(size): out[i] = where(a[i & p] <= b[i & q], 1.0, 0.0)
    elif op == Op.EQUAL:
        for i in range(size): out[i] = where(a[i & p] == b[i & q], 1.0, 0.0)
    elif op == Op.WITHIN:
        for i in range(size): out[i] = where((b[i & q] < a[i & p]) & (a[i & p] < c[i & r]), 1.0, 0.0)
    elif op == Op.WHERE:
        for i in range(size): out[i] = where(a[i & p] != 0.0, b[i & q], c[i & r])
    elif op == Op.MINIMUM:
        for i in range(size): out[i] = where((a[i & p] < b[i & q]) | (a[i & p] != a[i & p]), a[i & p], b[i & q])
    elif op == Op.ABSOLUTE:
        for i in range(size): out[i] = abs(a[i])
    elif op == Op.EXP:
        _exps(out, a, size)
    elif op == Op.LOG:
        for i in range(size): out[i] = log(a[i])
    # fmt: on


@helper(forceinline=True, fastmath={"contract"})
def _one_by_one(op: int, out: Array, a: Array, b: Array, size: int) -> None:
    # fmt: off
    if op == Op.FLOOR:
        for i in range(size): out[i] = np.floor(a[i])
    elif op == Op.SQRT:
        for i in range(size): out[i] = np.sqrt(a[i])
    elif op == Op.LOG1P:
        for i in range(size): out[i] = log1p(a[i])
    elif op == Op.POWER:
        for i in range(size): out[i] = np.power(a[i], b[i])
    elif op == Op.EXPM1:
        for i in range(size): out[i] = np.expm1(a[i])
    elif op == Op.SIN:
        for i in range(size): out[i] = np.sin(a[i])
    elif op == Op.COS:
        for i in range(size): out[i] = np.cos(a[i])
    elif op == Op.ERFC:
        for i in range(size): out[i] = math.erfc(a[i])
    elif op == Op.LGAMMA:
        for i in range(size): out[i] = math.lgamma(a[i])
    # fmt: on


@helper(fastmath={"contract"})
def _exps(out: Array, a: Array, size: int) -> None:
    for i in range(size):
        out[i] = exp(a[i])


@helper()
def _sum_block(r: Array, size: int, sums: Array) -> None:
    """The block's weight and squared weight, and for each unknown its mean and its weighted squares about that."""
    count = len(sums) // 2 - 1
    log_weights, weights = r[count], r[-1]
    total = squares = 0.0
    _exps(in_lanes(weights), in_lanes(log_weights), -(-size // width()))
    for i in range(size):
        total += weights[i]
        squares += weights[i] * weights[i]
    sums[0], sums[1] = total, squares
    for k in range(count):
        x, moment, spread = r[k], 0.0, 0.0
        for i in range(size):
            moment += weights[i] * x[i]
        mean = moment / total if total > 0 else moment
        for i in range(size):
            spread += weights[i] * (x[i] - mean) ** 2
        sums[2 + 2 * k], sums[3 + 2 * k] = mean, spread


@helper()
def _sum_cloud(sums: Array, result: Array) -> bool:
    """From the blocks' sums: the log of the whole weight, its concentration, and each mean and sd. False on a fault."""
    total = squares = 0.0
    for block in range(len(sums)):
        total += sums[block, 0]
        squares += sums[block, 1]
    result[0], result[1] = np.log(total), squares / (total * total)
    sound = 1 / SAFE_TOTAL < total < SAFE_TOTAL
    for k in range(2, len(result), 2):
        mean = spread = 0.0
        for block in range(len(sums)):
            mean += sums[block, 0] / total * sums[block, k]
        for block in range(len(sums)):
            spread += sums[block, k + 1] + sums[block, 0] * (sums[block, k] - mean) ** 2
        result[k], result[k + 1] = mean, np.sqrt(spread / total)
        sound = sound and spread < np.inf
    return sound


@helper()
def _goes_on(turn: Array, blocks: int) -> bool:
    for _ in range(_SPINS):
        if fetch_add(turn, _FINISHED, 0) > blocks:
            break
    return fetch_add(turn, _FINISHED, 0) == blocks + 1


@kernel(_nrt=False)  # It allocates nothing, so its array views need no reference counts.
def run_passes(
    tape: Tape,
    passes: tuple[int, int],
    turns: Array,
    limits: tuple[float, float],
    noise: tuple[np.uint64, int],
    clouds: Array,
    registers: Array,
    sums: Array,
    results: Array,
) -> int:
    """Take the cloud through these passes, and return the first pass that was not taken.

    Pass `p` reads cloud `p` of a ring (the unknowns, then log weights whose total is in `results[p]`) and writes the
    next, and `results[p + 1]`. The run ends after a pass whose concentration is over the first limit, and before one
    that fails or is over the second.

    Threads may make the same call, each with its own registers; the greatest of their answers is then the true one.
    They count each pass's blocks in `turns`, from zero. The last to finish concludes the pass, and counts one more to
    go on or two to stop. The others spin, since waking takes far longer, or else leave the rest of the run to it.
    """
    count, size, blocks = clouds.shape[1] - 1, clouds.shape[2], len(sums)
    _execute(tape, tape.events[-1], registers, BLOCK, noise[0], 0, 0)
    for index in range(passes[0], passes[1]):
        old, new, turn, taken = clouds[index % len(clouds)], clouds[(index + 1) % len(clouds)], turns[index], 0
        claimed = fetch_add(turn, _CLAIMED, _RUN)
        while claimed < blocks:
            for block in range(claimed, min(claimed + _RUN, blocks)):
                first, taken = block * BLOCK, taken + 1
                used, sound = min(BLOCK, size - first), True
                for k in range(count + 1):
                    held, stored, shift = registers[k], old[k, first:], results[index, 0] if k == count else 0.0
                    for i in range(used):
                        held[i] = stored[i] - shift
                for event in range(tape.passes[index], tape.passes[index + 1]):
                    sound = sound and _execute(tape, tape.events[event], registers, used, noise[0], noise[1], first)
                for k in range(count + 1):
                    held, stored = registers[k], new[k, first:]
                    for i in range(used):
                        stored[i] = held[i]
                _sum_block(registers, used, sums[block])
                if not sound:
                    sums[block, 0] = np.nan
            claimed = fetch_add(turn, _CLAIMED, _RUN)
        if taken and fetch_add(turn, _FINISHED, taken) + taken == blocks:
            failed = not _sum_cloud(sums, results[index + 1]) or results[index + 1, 1] > limits[1]
            if failed or results[index + 1, 1] > limits[0]:
                fetch_add(turn, _FINISHED, 2)
                return index if failed else index + 1
            fetch_add(turn, _FINISHED, 1)
        elif not _goes_on(turn, blocks):
            return index
    return passes[1]
