"""Turn a series into passes of the compiled filter, and drive it through them from one resampling to the next."""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import attrs
import numpy as np

from seqbayes.arrays import Array, Numbers
from seqbayes.dist.base import Observed
from seqbayes.errors import SeqbayesError
from seqbayes.expr import evaluate_numbers
from seqbayes.filters.particle import sizes
from seqbayes.filters.particle.bootstrap.stepwise import Stepwise
from seqbayes.filters.particle.bootstrap.tracing import Recipe, TapeWriter, Trace
from seqbayes.filters.particle.bootstrap.trail import sensor_of
from seqbayes.filters.particle.cloud import Cloud, Layout
from seqbayes.filters.particle.drawing import moved
from seqbayes.filters.particle.snapshots import CloudSnapshots
from seqbayes.filters.particle.thresholds import RESAMPLE_BELOW
from seqbayes.filters.protocol import MOST_KEPT, Scan
from seqbayes.filters.steps import Steps
from seqbayes.kernels.tape import BLOCK, Tape, run_passes
from seqbayes.likelihoods import Likelihood, Relation
from seqbayes.transitions import Move

BLOCKS_PER_THREAD = 24  # with fewer, waking a thread for each pass costs more than it saves
MOST_RING = 16  # passes in one call, when the cloud after each is kept
MOST_WORK = 2**25  # particles times passes in one call, so that Ctrl-C is heard


def thread_count() -> int:
    """Every core that this process may use, unless NUMBA_NUM_THREADS says otherwise."""
    import numba

    return int(numba.config.NUMBA_NUM_THREADS)


def _aligned(size: int) -> Array:
    """Room for floats that begins on a cache line, so that no vector straddles two."""
    room = np.empty(size + 8)
    return room[-room.ctypes.data % 64 // 8 :][:size]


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
    def of(cls, steps: Steps, layout: Layout) -> "Program":
        writer = TapeWriter(len(layout.names))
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
        sensors = np.array([""] * len(steps.moves) + list(map(sensor_of, steps.likelihoods)), object)
        about_passes = drawn[starts], moves, weighs, sensors[parts[starts[1:] - 1]], plain
        return cls(tape, writer.registers + 1, rows[starts[:-1]], np.c_[rows, parts], *about_passes)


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


class CompiledScan:
    """The kernel takes passes until the weights grow uneven. What it declines goes the plain way."""

    def __init__(self, particles: Stepwise, steps: Steps, *, keep: bool) -> None:
        self.kept: dict[int, CloudSnapshots] = {0: particles.snapshot()} if keep else {}
        """If queries will need them: the particles at the start, and after each pass."""
        self.known = {0: particles}
        """Likewise the filter itself, but only after each call of the kernel."""
        self.steps, self.program = steps, Program.of(steps, particles.layout)
        self.cut: dict[int, Move | Likelihood] = {}
        """The step of each event that has been needed. A replay tells steps apart by identity."""
        self.results = np.empty((len(self.program.rows) + 1, 2 + 2 * len(particles.unknowns)))
        self._make_room(*particles.cloud.rows.shape)
        # The timeline's numbers at the start, and after each pass.
        self.names = list(summary := particles.summary())
        self.table = np.empty((len(self.results), len(summary)))
        self.table[0] = list(summary.values())

    def _make_room(self, count: int, size: int) -> None:
        self.blocks = -(-size // BLOCK)
        self.threads = max(1, min(thread_count(), self.blocks // BLOCKS_PER_THREAD))
        self.clouds = np.empty((2 + bool(self.kept) * min(MOST_RING, MOST_KEPT // size), count + 1, size))
        self.registers = _aligned(self.threads * self.program.registers * BLOCK).reshape(self.threads, -1, BLOCK)
        self.sums = np.empty((self.blocks, 2 + 2 * count))
        self.limits = 1 / (size * RESAMPLE_BELOW), 1 / sizes.retry_below(size)

    def scan(self) -> Scan | None:
        """The rows before the first one that raises or changes the warning."""
        with ThreadPoolExecutor(thread_count()) as self.pool:
            particles, done, trouble = self._follow(self.known[0], 0, len(self.program.rows))
            rows = len(self.steps) if trouble is None else int(self.program.rows[trouble])
            if done < (stop := int(np.searchsorted(self.program.rows, rows))):
                particles, done, trouble = self._follow(particles, done, stop)  # the trouble lay partway through a call
        if not rows or done != stop:
            return None
        latest = np.searchsorted(self.program.rows, np.arange(rows), side="right")
        snapshots, self.kept = [self.kept[each] for each in latest.tolist()] if self.kept else [], {}
        columns = dict(zip(self.names, self.table[latest].T, strict=True))
        final = attrs.evolve(particles, trail=particles.trail.detached())
        return Scan(columns, final, snapshots=snapshots, replay=self._filter_at if snapshots else None)

    def _filter_at(self, row: int) -> Stepwise:
        stop = int(self.program.rows.searchsorted(row, side="right"))
        index = next(each for each in range(stop, -1, -1) if each in self.known)
        with ThreadPoolExecutor(thread_count()) as self.pool:
            self.known[stop] = particles = self._follow(self.known[index], index, stop)[0]
        return attrs.evolve(particles, trail=particles.trail.detached())

    def _follow(self, particles: Stepwise, index: int, stop: int) -> tuple[Stepwise, int, int | None]:
        """The last sound filter at the end of a row, the passes that led to it, and the pass that was not sound."""
        rows, warning, sound = self.program.rows, particles.warning, (particles, index)
        while index < stop:
            following, reached = self._in_bulk(particles, index, stop)
            if reached == index:
                reached += 1
                following = None
                with contextlib.suppress(SeqbayesError):
                    following = self._plainly(particles, index)
            if following is None or following.warning != warning:
                return *sound, reached - 1
            particles, index = following, reached
            if self.kept:
                self.kept[index], self.known[index] = particles.snapshot(), particles
            if index == stop or rows[index] != rows[index - 1]:
                sound = particles, index
                if index < stop and len(self.kept) * len(particles.cloud) > MOST_KEPT + len(particles.cloud):
                    return *sound, index
        return particles, index, None

    def _events(self, index: int, stop: int) -> range:
        return range(self.program.tape.passes[index], self.program.tape.passes[stop])

    def _step(self, event: int) -> Move | Likelihood:
        if event not in self.cut:
            (row, part), moves = map(int, self.program.places[event]), self.steps.moves
            if part < len(moves):
                self.cut[event] = moves[part].row(row)
            else:
                self.cut[event] = self.steps.likelihoods[part - len(moves)].take(slice(row, row + 1))
        return self.cut[event]

    def _plainly(self, particles: Any, index: int) -> Any:
        for event in self._events(index, index + 1):
            particles = particles.after(self._step(event))
        self.table[index + 1] = list(particles.summary().values())
        return particles

    def _in_bulk(self, particles: Stepwise, index: int, stop: int) -> tuple[Stepwise | None, int]:
        """As many passes as the kernel takes, which may be none."""
        program, cloud, stream = self.program, particles.cloud, particles.stream()
        stop = min(stop, int(program.plain[program.plain.searchsorted(index)]), index + 1 + MOST_WORK // len(cloud))
        if stop == index:
            return None, index
        if cloud.is_uneven and program.moves[index]:
            size = sizes.next_size(cloud, particles.least, len(cloud))
            cloud = cloud.resampled(stream.fraction(), size, compiled=True)
        if len(cloud) != self.clouds.shape[2]:
            self._make_room(*cloud.rows.shape)
        ring = len(self.clouds)
        self.clouds[index % ring, :-1], self.clouds[index % ring, -1] = cloud.rows, cloud.log_weights
        stop = min(stop, index + ring - 1) if self.kept else stop
        self.results[index, 0] = 0.0
        grown = len(cloud) > particles.least
        if grown or particles.is_in_doubt:  # a hard stretch is assessed after every observation
            stop = index + 1
        counter = stream.counter - int(program.noises[index])
        if (reached := self._run(index, stop, (np.uint64(stream.key), counter))) == index:
            return None, index

        results, table = self.results[index + 1 : reached + 1], self.table[index + 1 : reached + 1]
        log_evidence = cloud.log_evidence + (results[:, 0] * program.weighs[index:reached]).cumsum()
        rows, log_weights = self.clouds[reached % ring, :-1].copy(), self.clouds[reached % ring, -1] - results[-1, 0]
        last = Cloud(rows, log_weights, float(results[-1, 1]), float(log_evidence[-1]), cloud.genealogy)
        errors = cloud.error(results[:, 1])
        if last.is_uneven or (grown and program.weighs[index]):
            last = last.assessed(particles.layout, compiled=True)
            errors[-1] = last.error(last.concentration)
        stream.counter = counter + int(program.noises[reached])
        weighing = index + program.weighs[index:reached].nonzero()[0]
        surprise, calm = particles.surprise.after(self.results[weighing + 1, 0].tolist(), program.sensors[weighing])
        trail = particles.trail.extended(functools.partial(self._step, each) for each in self._events(index, reached))
        later = particles.following(stream, cloud=last, before=None, trail=trail, surprise=surprise)
        if particles.trail and len(weighing) and (calm < len(weighing) or later.is_in_doubt):
            return self._in_bulk(particles, index, int(weighing[: calm + 1][-1]))  # a replay is made the plain way
        for each in range(index + 1, reached) if self.kept else ():
            held, ancestors = self.clouds[each % ring, :, None], cloud.genealogy.ancestors[None]
            weights = np.exp(held[-1] - self.results[each, 0])
            self.kept[each] = CloudSnapshots(particles.layout, held[:-1].copy(), weights, ancestors)
        table[:, :-2] = results[:, 2:]
        table[:, -2], table[:, -1] = particles.evidence_columns(log_evidence, errors).values()
        return later.checkpointed(cloud), reached

    def _run(self, index: int, stop: int, noise: tuple[np.uint64, int]) -> int:
        def call(thread: int, passes: tuple[int, int], blocks: tuple[int, int]) -> int:
            arrays = self.clouds, self.registers[thread], self.sums, self.results
            return run_passes.compiled(self.program.tape, passes, blocks, self.limits, noise, *arrays)

        if self.threads == 1:
            return call(0, (index, stop), (0, self.blocks))
        # The last block waits for all the others, since the call that takes it concludes the pass.
        last = self.blocks - 1
        mine, *others = itertools.pairwise(last * thread // self.threads for thread in range(self.threads + 1))
        for each in range(index, stop):
            jobs = [self.pool.submit(call, thread, (each, each + 1), part) for thread, part in enumerate(others, 1)]
            call(0, (each, each + 1), mine)
            for job in jobs:
                job.result()
            reached = call(0, (each, each + 1), (last, self.blocks))
            if reached == each or self.results[reached, 1] > self.limits[0]:
                return reached
        return stop
