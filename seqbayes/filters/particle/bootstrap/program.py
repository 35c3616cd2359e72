"""A series as the compiled filter runs it: on one tape for the filter itself, and on another for its replays."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import attrs
import numpy as np

from seqbayes.arrays import Array, Numbers
from seqbayes.dist.base import Observed
from seqbayes.expr import evaluate_numbers
from seqbayes.filters.particle.bootstrap.splitting import TwinNoise
from seqbayes.filters.particle.bootstrap.tracing import Recipe, TapeWriter, Trace
from seqbayes.filters.particle.cloud import Cloud, Layout
from seqbayes.filters.particle.drawing import Stream, moved
from seqbayes.filters.steps import Steps
from seqbayes.kernels.tape import BLOCK, Tape, run_passes
from seqbayes.likelihoods import Likelihood, Relation
from seqbayes.transitions import Jump, Move


def sensor_of(likelihood: Likelihood) -> str:
    return str(likelihood.distribution) if isinstance(likelihood, Observed) else ""


@attrs.frozen(eq=False)
class Program:
    """Events are the moves and likelihoods that do something, in order. See `Tape` for passes."""

    tape: Tape
    registers: int
    rows: Array
    """The row of each pass."""
    places: Array
    """For each event, its row, and its place among the moves and then the likelihoods."""
    noises: Array
    """How many noises are drawn before each pass."""
    moves: Array
    """Whether each pass begins with a move."""
    weighs: Array
    """Whether each pass ends with a likelihood."""
    sensors: Array
    """The sensor of that likelihood."""
    plain: Array
    """The passes that are left to NumPy, and then the number of passes."""

    @classmethod
    def of(cls, steps: Steps, layout: Layout, *, twinned: bool = False) -> "Program":
        writer = TapeWriter(len(layout.names))
        shape = len(steps), len(steps.moves) + len(steps.likelihoods)
        active, table = np.zeros(shape, bool), np.full((*shape, 4), -1)
        for part, rows, recipe in _recipes(steps, layout, twinned=twinned):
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
        sensors = np.array([""] * len(steps.moves) + list(map(sensor_of, steps.likelihoods)), object)
        about_passes = drawn[starts], moves, weighs, sensors[parts[starts[1:] - 1]], plain
        return cls(tape, writer.registers + 1, rows[starts[:-1]], np.c_[rows, parts], *about_passes)

    def room(self, threads: int) -> Array:
        """Registers for each thread. They begin on a cache line, so that no vector straddles two."""
        floats = np.empty((size := threads * self.registers * BLOCK) + 8)
        return floats[-floats.ctypes.data % 64 // 8 :][:size].reshape(threads, -1, BLOCK)


def _recipes(steps: Steps, layout: Layout, *, twinned: bool) -> Iterator[tuple[int, Array, Recipe | None]]:
    """Each part's place, some rows on which it acts, and what it does there."""
    for part, move in enumerate(steps.moves):
        if move.transitions and len(rows := np.flatnonzero(move.dt)):
            is_stratified = not twinned and any(isinstance(step, Jump) for step in move.transitions.values())
            recipe = functools.partial(_twinning if twinned else _moving, move.take(rows), layout)
            yield part, rows, None if is_stratified else recipe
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


def _twinning(move: Move, layout: Layout, trace: Trace, state: list[Any]) -> list[Numbers]:
    unknowns: Any = state[:-1]
    return [*moved(move, layout, unknowns, noise := TwinNoise(trace)), state[-1] - np.log(noise.excess)]


def _weighing(observed: Observed, relation: Relation, layout: Layout, trace: Trace, state: list[Any]) -> list[Numbers]:
    distribution, seen = observed.distribution, observed.observations
    scope = dict(zip(layout.names, state, strict=False)) | observed.covariates
    law, valid = distribution.bind(scope)
    # Outside its domain a parameter gives no weight, but one that is NaN spoils the pass, and NumPy then explains.
    parameters = [evaluate_numbers(expr, scope) for expr in distribution.expressions if expr.names]
    outside = functools.reduce(np.minimum, parameters, -np.inf)
    logs = np.where(valid, observed.log_under(law, relation, slice(None)), outside)
    return [*state[:-1], state[-1] + (logs if seen.counts is None else logs * seen.counts)]


class Events:
    """The events of a series, by their numbers."""

    def __init__(self, steps: Steps, layout: Layout) -> None:
        self.steps, self.layout, self.program = steps, layout, Program.of(steps, layout)
        self.cut: dict[int, Move | Likelihood] = {}
        """The step of each event that has been needed. A replay tells steps apart by identity."""

    def step(self, event: int) -> Move | Likelihood:
        if event not in self.cut:
            (row, part), moves = map(int, self.program.places[event]), self.steps.moves
            if part < len(moves):
                self.cut[event] = moves[part].row(row)
            else:
                self.cut[event] = self.steps.likelihoods[part - len(moves)].take(slice(row, row + 1))
        return self.cut[event]

    @functools.cached_property
    def _twinned(self) -> Program:
        return Program.of(self.steps, self.layout, twinned=True)

    def twins(self, first: int, count: int, cloud: Cloud, stream: Stream) -> Cloud | None:
        """As `splitting.twins`, for a move and perhaps the next event too. None if it is for NumPy."""
        program, blocks = self._twinned, -(-len(cloud) // BLOCK)
        if program.tape.events[first : first + count, 0].min() < 0:
            return None
        tape = program.tape._replace(passes=np.arange(first, first + count + 1))
        noise = np.uint64(stream.key), stream.counter - int(tape.events[first, 3])
        clouds, results = np.empty((2, len(cloud.rows) + 1, len(cloud))), np.zeros((count + 1, 2 * len(cloud.rows) + 2))
        clouds[0, :-1], clouds[0, -1] = cloud.rows, cloud.log_weights
        arrays = clouds, program.room(1)[0], np.empty((blocks, results.shape[1])), results
        turns = np.zeros((count, 2), np.intp)
        if run_passes.compiled(tape, (0, count), turns, (math.inf, math.inf), noise, *arrays) < count:
            return None
        last, (log_total, concentration) = clouds[count % 2], results[-1, :2].tolist()
        log_evidence = cloud.log_evidence + (log_total if count > 1 else 0.0)
        return Cloud(last[:-1].copy(), last[-1] - log_total, concentration, log_evidence, cloud.genealogy)


class Event(NamedTuple):
    """A step that is left to be cut from its series when it is needed, since few ever are."""

    events: Events
    number: int
