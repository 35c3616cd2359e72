"""Take chains through the forward kernel: a fleet by keys, and one long series in two halves at once.

Most chains forget where they began, to the last bit, within a few hundred rows. So the belief halfway can be guessed
from the rows just before it. The guess is checked when the first half ends, so it changes nothing but the time taken.
"""

from collections.abc import Callable

import attrs
import numpy as np

from seqbayes.arrays import Array
from seqbayes.expr import Label
from seqbayes.filters.exact import blocks
from seqbayes.filters.exact.chain.plan import Plan
from seqbayes.filters.steps import Steps
from seqbayes.kernels import chain
from seqbayes.kernels.chain import Beliefs
from seqbayes.threads import shared_out

LEAD = 256
"""Rows from which to guess."""
WORTH_HALVING = 2**21
"""Numbers in a trail, which take the kernel about ten times as long as a guess does."""
_PAGE = 512  # floats


def empty_trail(size: int, rows: int) -> Beliefs:
    return Beliefs(np.empty((size, rows)), np.empty(rows, bool), np.empty(rows))


@attrs.frozen(eq=False)
class Forward:
    kernel: Callable[..., None]
    name: str
    states: tuple[Label, ...]
    steps: Steps
    backward: bool
    trail: Beliefs
    """For the belief after each row, unless it is empty."""

    def scan(self, beliefs: Beliefs, starts: Array) -> Array:
        """Advance each key's belief in place. Returns how many rows it took."""
        first, middle, last = int(starts[0]), int(starts[0] + starts[-1]) // 2, int(starts[-1])
        numbers = self.trail.weights.size
        is_long = len(starts) == 2 and numbers >= WORTH_HALVING and middle - first > 2 * LEAD
        if not (is_long and (guess := self._guess(beliefs, middle))):
            return self.in_order(beliefs, starts)
        # The first write to a page is slow, and both halves would wait for the same ones.
        pages = np.array_split(self.trail.weights.ravel()[::_PAGE], 2)
        shared_out(lambda some: np.copyto(some, 0.0), pages, numbers)
        halves = (beliefs, np.array([first, middle]), False), (_take(guess, [0]), np.array([middle, last]), True)
        early, late = shared_out(lambda half: self.in_order(*half, alone=False), halves, numbers)
        if early < middle - first:
            return early
        if not _agree(beliefs, guess):
            return early + self.in_order(beliefs, np.array([middle, last]))
        log_evidence = self.trail.log_evidence[middle - 1 : middle + late.item()]
        np.cumsum(log_evidence, out=log_evidence)
        for part, column in zip(beliefs, self.trail, strict=True):
            part[..., 0] = column[..., middle - 1 + late.item()]
        return early + late

    def _guess(self, start: Beliefs, row: int) -> Beliefs | None:
        """The belief before a row, if starting twice as far back leads to the same one."""
        steps, both = self.steps.take(np.r_[row - LEAD : row, row - 2 * LEAD : row]), _take(start, [0, 0])
        trial = attrs.evolve(self, steps=steps, trail=empty_trail(len(self.states), 0))
        trial.in_order(both, LEAD * np.array([0, 1, 3]))
        return guess if _agree(guess := _take(both, [0]), _take(both, [1])) else None

    def in_order(self, beliefs: Beliefs, starts: Array, gains: bool = False, *, alone: bool = True) -> Array:
        """As `scan`, with no guess. With `gains`, the trail gets each row's own log evidence, to be added up later."""
        size = len(self.states)

        def prepare(rows: slice) -> Plan:
            return Plan.of(self.steps.take(rows), self.name, self.states, backward=self.backward)

        def advance(plan: Plan, rows: slice, keys: blocks.Keys) -> None:
            work = blocks.scratch(size), blocks.scratch(size), blocks.scratch(chain.padded(size))
            self.kernel(blocks.unrolled(size), *plan, rows.start, *keys, beliefs, self.trail, gains, work)

        # A block may need a likelihood for each row and state, and must be long enough to repay its matrices.
        return blocks.scan_in_blocks(starts, max(2**20 // max(size, 8), 2**12), prepare, advance, alone=alone)


def _take(beliefs: Beliefs, which: list[int]) -> Beliefs:
    return Beliefs(*(part.take(which, axis=-1) for part in beliefs))


def _agree(a: Beliefs, b: Beliefs) -> bool:
    return np.array_equal(a.weights, b.weights) and np.array_equal(a.in_logs, b.in_logs)
