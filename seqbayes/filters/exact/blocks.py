"""Take a fleet through a kernel a block of rows at a time: memory stays small, and every core has work.

Blocks are cut by the data alone, so the results are the same on any number of threads.
"""

import contextlib
import itertools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeAlias, TypeVar

import numpy as np

from seqbayes.arrays import Array
from seqbayes.errors import ModelError, SeqbayesError
from seqbayes.filters.steps import Steps
from seqbayes.threads import cores

Block = TypeVar("Block")

Keys: TypeAlias = tuple[tuple[int, int], Array, Array]
"""The range of keys to advance; and for every key, its next row and the row that it ends before."""

MAX_UNROLLED = 12
"""Up to this many states or unknowns a kernel is compiled for the very size, so that its loops unroll."""
_MARGIN = 16  # floats in two cache lines


class TooLargeError(Exception):
    """The block needs too much memory, so it is to be tried in halves."""


def unrolled(size: int) -> tuple[int, ...]:
    """How a kernel is told a small size: the length of a tuple is part of its type, and so a constant to numba."""
    return (0,) * size if size <= MAX_UNROLLED else ()


def scratch(size: int) -> Array:
    """Working space with a margin each side: threads that write to one cache line slow each other down."""
    memory = np.empty(size + 3 * _MARGIN)
    return memory[_MARGIN + -memory.ctypes.data % 64 // 8 :][:size]  # a vector that straddles two lines is slow


def scan_in_blocks(
    starts: Array,
    block_rows: int,
    prepare: Callable[[slice], Block],
    advance: Callable[[Block, slice, Keys], None],
    *,
    alone: bool = True,
) -> Array:
    """Prepare each block of rows, and advance the keys through it. Returns how many rows each key took.

    If preparing raises, the rows before the culprit are still taken; the caller meets the error on its plain way.
    """
    starts = np.asarray(starts, np.int64)
    cursors, ends = starts[:-1].copy(), starts[1:].copy()

    def work_through(keys: tuple[int, int]) -> None:
        low, high = int(starts[keys[0]]), int(starts[keys[1]])
        count = max(1, (high - low) // block_rows)
        cuts = [low + (high - low) * k // count for k in range(count + 1)]
        pending, coming = list(itertools.pairwise(cuts))[::-1], dict[tuple[int, int], Future[Block]]()
        # One long series is sequential, but if it has the cores to itself, its next block can be prepared.
        with ThreadPoolExecutor(1) if count > 1 and alone else contextlib.nullcontext() as ahead:
            while pending and cursors[keys[1] - 1] >= pending[-1][0]:
                first, last = span = pending.pop()
                try:
                    block = coming.pop(span).result() if span in coming else prepare(slice(*span))
                except (TooLargeError, SeqbayesError):
                    if last - first <= 1:
                        return
                    pending += [((first + last) // 2, last), (first, (first + last) // 2)]
                    continue
                if ahead and pending and not coming:
                    coming[pending[-1]] = ahead.submit(prepare, slice(*pending[-1]))
                advance(block, slice(*span), (keys, cursors, ends))

    edges = np.searchsorted(starts, np.arange(starts[0], starts[-1], block_rows))
    groups = list(itertools.pairwise(sorted({*edges.tolist(), len(cursors)})))
    for keys in groups[:1]:  # alone, since it may have to compile the kernel
        work_through(keys)
    if len(groups) > 1:
        with ThreadPoolExecutor(cores()) as pool:
            list(pool.map(work_through, groups[1:]))
    return np.asarray(cursors - starts[:-1])


def rows_taken(starts: Array, taken: Array) -> slice | Array:
    """The rows that the keys took, in order."""
    if taken.sum() == starts[-1] - starts[0]:
        return slice(starts[0], starts[-1])
    return np.asarray(np.arange(taken.sum()) + np.repeat(starts[:-1] - (np.cumsum(taken) - taken), taken))


def later_rows(starts: Array) -> Array:
    """The rows that are not the first of their key."""
    later = np.ones(starts[-1] + 1, bool)
    later[starts] = False
    return np.flatnonzero(later)


def refuse_smoothing_forgetfulness(steps: Steps) -> None:
    if any(move.as_forgetting() for move in steps.acting_moves):
        raise ModelError(
            "Forget does not say how the old state leads to the new one, so no belief can smooth over it. "
            "Use a transition such as RandomWalk, Markov or Jump."
        )
