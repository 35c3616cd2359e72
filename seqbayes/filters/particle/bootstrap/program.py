"""Turn the moves and likelihoods of a series into the tape that the compiled filter runs."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import attrs
import numpy as np

from seqbayes.arrays import Array, Numbers, quiet
from seqbayes.dist.base import Observed
from seqbayes.errors import SeqbayesError
from seqbayes.expr import evaluate_numbers
from seqbayes.filters.particle.bootstrap.tracing import Symbol, Trace, Untraceable
from seqbayes.filters.particle.cloud import Layout
from seqbayes.filters.particle.drawing import moved
from seqbayes.filters.steps import Steps
from seqbayes.kernels.tape import Op, Tape
from seqbayes.likelihoods import Relation
from seqbayes.transitions import Move

MOST_REGISTERS = 2000  # past this they have long outgrown the cache, and NumPy does as well

Recipe: TypeAlias = Callable[[Trace, list[Symbol]], list[Numbers]]
"""From the symbols of the state (the unknowns, then the log weight), its new values."""


@attrs.frozen(eq=False)
class Program:
    """Events are the moves and likelihoods that do something, in order. See `Tape` for passes."""

    tape: Tape
    registers: int
    rows: Array
    """The row of each pass."""
    parts: Array
    """For each event, its place among the moves and then the likelihoods."""
    noises: Array
    """How many noises are drawn before each pass."""
    moves: Array
    """Whether each pass begins with a move."""
    weighs: Array
    """Whether each pass ends with a likelihood."""
    plain: Array
    """The passes that are left to NumPy, and then the number of passes."""

    @classmethod
    def of(cls, steps: Steps, layout: Layout) -> "Program":
        writer = _Writer(len(layout.names))
        shape = len(steps), len(steps.moves) + len(steps.likelihoods)
        active, table = np.zeros(shape, bool), np.full((*shape, 4), -1)
        for part, rows, recipe in _recipes(steps, layout):
            active[rows, part] = True
            if written := writer.write(recipe):
                table[rows, part] = written
                table[rows, part, 2] = np.arange(len(rows))
        (rows, parts), events = np.nonzero(active), table[active]
        is_move = parts < len(steps.moves)
        starts = np.flatnonzero(np.r_[True, ~is_move | (np.diff(rows, append=len(steps)) > 0)])
        drawn = np.r_[0, np.cumsum(np.maximum(events[:, 3], 0))]
        untraced = np.diff(np.r_[0, np.cumsum(events[:, 0] < 0)][starts]) > 0
        events[:, 3] = drawn[:-1]
        moves, weighs = is_move[starts[:-1]], ~is_move[starts[1:] - 1]
        # An observation that is too sharp has the latest move made again, and only NumPy keeps what that needs.
        unfinished = ~weighs & ~np.r_[moves[1:], False][: len(moves)]
        plain = np.flatnonzero(np.r_[untraced | unfinished, True])
        tape = writer.tape(events, starts)
        return cls(tape, writer.registers + 1, rows[starts[:-1]], parts, drawn[starts], moves, weighs, plain)


def _recipes(steps: Steps, layout: Layout) -> Iterator[tuple[int, Array, Recipe | None]]:
    """Each part's place, some rows on which it acts, and what it does there."""
    for part, move in enumerate(steps.moves):
        if move.transitions and len(rows := np.flatnonzero(move.dt)):
            yield part, rows, functools.partial(_moving, move.take(rows), layout)
    for part, likelihood in enumerate(steps.likelihoods, len(steps.moves)):
        if not isinstance(likelihood, Observed):
            yield part, np.flatnonzero(np.broadcast_to(likelihood.weights, len(steps))), None
            continue
        for relation in Relation:
            if len(rows := np.flatnonzero(likelihood.observations.having(relation))):
                yield part, rows, functools.partial(_weighing, likelihood.take(rows), relation, layout)


def _moving(move: Move, layout: Layout, trace: Trace, state: list[Any]) -> list[Numbers]:
    unknowns: Any = state[:-1]
    return [*moved(move, layout, unknowns, trace), state[-1]]


def _weighing(observed: Observed, relation: Relation, layout: Layout, trace: Trace, state: list[Any]) -> list[Numbers]:
    distribution, seen = observed.distribution, observed.observations
    scope = dict(zip(layout.names, state, strict=False)) | observed.covariates
    law, valid = distribution.bind(scope)
    # Outside its domain a parameter gives no weight, but one that is NaN spoils the pass, and NumPy then explains.
    parameters = [evaluate_numbers(expr, scope) for expr in distribution.expressions if expr.names]
    outside = functools.reduce(np.minimum, parameters, -np.inf)
    logs = np.where(valid, observed.log_under(law, relation, slice(None)), outside)
    return [*state[:-1], state[-1] + (logs if seen.counts is None else logs * seen.counts)]


class _Writer:
    """Lays out instructions. The first registers hold the state, and one more at the end is the kernel's own."""

    def __init__(self, unknowns: int) -> None:
        self.unknowns, self.registers = unknowns, unknowns + 1
        self.code: list[tuple[int, ...]] = []
        self.preamble: list[tuple[int, ...]] = []
        self.numbers: list[Array] = []
        self.places: dict[Any, int] = {}
        self.stored = 0

    @quiet
    def write(self, recipe: Recipe | None) -> tuple[int, int, int, int] | None:
        """The event's first and last instruction, and its number of noises; or None if it cannot be traced."""
        if recipe is None:
            return None
        trace = Trace()
        state = [Symbol(trace, None, ()) for _ in range(self.unknowns + 1)]
        try:
            results = recipe(trace, state)
        except (Untraceable, SeqbayesError):
            return None
        start = len(self.code)
        self.places = {key: place for key, place in self.places.items() if isinstance(key, str)}
        self.places |= {id(symbol): place for place, symbol in enumerate(state)}
        for noise in trace.noises:  # in their own order, used or not, to keep count with NumPy
            self._place(noise)
        for requirement in {id(each): each for each in trace.requirements}.values():
            self._emit(Op.REQUIRE, 0, self._place(requirement))
        changes = {place: self._place(new) for place, new in enumerate(results) if new is not state[place]}
        # Every unknown reads the old state, so one that takes another's old value needs a copy first.
        changes = {k: self._emit(Op.COPY, self._fresh(), v) if v < len(state) else v for k, v in changes.items()}
        for place, source in changes.items():
            self._emit(Op.COPY, place, source)
        return (start, len(self.code), 0, len(trace.noises)) if self.registers <= MOST_REGISTERS else None

    def _fresh(self) -> int:
        self.registers += 1
        return self.registers - 1

    def _emit(self, op: Op, target: int, *inputs: int) -> int:
        self.code.append((op, target, *inputs, 0, 0, 0)[:5])
        return target

    def _place(self, value: Any) -> int:
        """The register that holds a value, once the instructions that lead to it have been written."""
        pending = [value]
        while pending:  # not by recursion, since a long formula is deep
            inputs = pending[-1].inputs if isinstance(pending[-1], Symbol) else ()
            if missing := [each for each in inputs if _key(each) not in self.places]:
                pending += missing
            elif _key(node := pending.pop()) not in self.places:
                self.places[_key(node)] = self._load(node)
        return self.places[_key(value)]

    def _load(self, node: Any) -> int:
        if isinstance(node, Symbol):
            assert node.op is not None
            return self._emit(node.op, self._fresh(), *(self.places[_key(each)] for each in node.inputs))
        target, by_row = self._fresh(), np.ndim(node)
        (self.code if by_row else self.preamble).append((Op.NUMBER, target, self.stored, by_row, 0))
        self.numbers.append(np.ravel(node))
        self.stored += np.size(node)
        return target

    def tape(self, events: Array, passes: Array) -> Tape:
        code = np.array(self.code + self.preamble, np.int64).reshape(-1, 5)
        events = np.vstack([events, (len(self.code), len(code), 0, 0)])
        return Tape(code, np.concatenate([*self.numbers, [0.0]]), events, passes)


def _key(value: Any) -> Any:
    """Constants are shared by value, and all else by identity."""
    return id(value) if isinstance(value, Symbol) or np.ndim(value) else float(value).hex()
