"""Drive the compiled filter through the passes of a series, from one resampling to the next."""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import attrs
import numpy as np

from seqbayes.arrays import Array
from seqbayes.errors import SeqbayesError
from seqbayes.filters.particle import sizes
from seqbayes.filters.particle.bootstrap.program import Event, Events
from seqbayes.filters.particle.bootstrap.stepwise import Stepwise
from seqbayes.filters.particle.bootstrap.trail import Checkpoint, Trail
from seqbayes.filters.particle.cloud import Cloud, for_kernel
from seqbayes.filters.particle.snapshots import Album
from seqbayes.filters.particle.thresholds import RESAMPLE_BELOW
from seqbayes.filters.protocol import MOST_KEPT, Scan
from seqbayes.filters.steps import Steps
from seqbayes.kernels.genealogy import write_weights
from seqbayes.kernels.tape import BLOCK, run_passes

BLOCKS_PER_THREAD = 24  # with fewer, waking a thread costs more than it saves
MOST_RING = 16  # passes in one call, when the cloud after each is kept
MOST_WORK = 2**25  # particles times passes in one call, so that Ctrl-C is heard


def thread_count() -> int:
    """Every core that this process may use, unless NUMBA_NUM_THREADS says otherwise."""
    import numba

    return int(numba.config.NUMBA_NUM_THREADS)


class CompiledScan:
    """The kernel takes passes until the weights grow uneven. What it declines goes the plain way."""

    def __init__(self, particles: Stepwise, steps: Steps, *, keep: bool) -> None:
        self.kept = Album() if keep else None
        """If queries will need them: the particles at the start, and after each pass."""
        self.known = {0: particles}
        """Likewise the filter itself, but only after each call of the kernel."""
        self.steps, self.events = steps, Events(steps, particles.layout)
        self.program = self.events.program
        self.remade: dict[int, Checkpoint] = {}
        """The recent checkpoints that have been needed, by their passes."""
        self.results = np.empty((len(self.program.rows) + 1, 2 + 2 * len(particles.unknowns)))
        self.turns = np.zeros((len(self.results), 2), np.intp)
        self._make_room(*particles.cloud.rows.shape)
        # The timeline's numbers at the start, and after each pass.
        self.names = list(summary := particles.summary())
        self.table = np.empty((len(self.results), len(summary)))
        self.table[0] = list(summary.values())
        self._keep(0, particles)

    def _keep(self, index: int, particles: Stepwise) -> None:
        if self.kept:
            cloud, self.known[index] = particles.cloud, particles
            weights = self.kept.add(index, particles.layout, cloud.rows, cloud.genealogy.ancestors, particles.caution)
            write_weights.compiled(for_kernel(cloud.log_weights), 0.0, weights)

    def _make_room(self, count: int, size: int) -> None:
        blocks = -(-size // BLOCK)
        self.clouds = np.empty((2 + bool(self.kept) * min(MOST_RING, MOST_KEPT // size), count + 1, size))
        self.registers = self.program.room(max(1, min(thread_count(), blocks // BLOCKS_PER_THREAD)))
        self.sums = np.empty((blocks, 2 + 2 * count))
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
        snapshots, self.kept = list(self.kept.of(latest.tolist())) if self.kept else [], None
        columns = dict(zip(self.names, self.table[latest].T, strict=True))
        final = attrs.evolve(particles, trail=particles.trail.detached())
        return Scan(columns, final, snapshots=snapshots, replay=self._filter_at if snapshots else None)

    def _filter_at(self, row: int) -> Stepwise:
        """For queries. Its trail still refers to this series, so that replays are compiled too."""
        stop = int(self.program.rows.searchsorted(row, side="right"))
        index = next(each for each in range(stop, -1, -1) if each in self.known)
        with ThreadPoolExecutor(thread_count()) as self.pool:
            self.known[stop] = particles = self._follow(self.known[index], index, stop)[0]
        return particles

    def _follow(self, particles: Stepwise, index: int, stop: int) -> tuple[Stepwise, int, int | None]:
        """The last sound filter at the end of a row, the passes that led to it, and the pass that was not sound."""
        rows, warning, sound, held = self.program.rows, particles.warning, (particles, index), 0
        while index < stop:
            following, reached = self._in_bulk(particles, index, stop)
            if reached == index:
                reached += 1
                following = None
                with contextlib.suppress(SeqbayesError):
                    following = self._plainly(particles, index)
            if following is None or following.warning != warning:
                return *sound, reached - 1
            particles, index, held = following, reached, held + (reached - index) * len(following.cloud)
            self._keep(index, particles)
            if index == stop or rows[index] != rows[index - 1]:
                sound = particles, index
                if index < stop and self.kept and held > MOST_KEPT:
                    return *sound, index
        return particles, index, None

    def _plainly(self, particles: Any, index: int) -> Any:
        for event in range(*self.program.tape.passes[index : index + 2]):
            particles = particles.after(self.events.step(event))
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
        surprise, calm = particles.surprise_after(self.results[weighing + 1, 0].tolist(), program.sensors[weighing])
        trail = self._trail(particles, index, reached)
        later = particles.following(stream, cloud=last, before=None, trail=trail, surprise=surprise)
        if particles.trail and len(weighing) and (calm < len(weighing) or later.is_in_doubt):
            return self._in_bulk(particles, index, int(weighing[: calm + 1][-1]))  # a replay is made the plain way
        if self.kept:
            caution = later.caution
            for each in range(index + 1, reached):
                held = self.clouds[each % ring]
                weights = self.kept.add(each, later.layout, held[:-1], cloud.genealogy.ancestors, caution)
                write_weights.compiled(held[-1], self.results[each, 0], weights)
        table[:, :-2] = results[:, 2:]
        table[:, -2], table[:, -1] = particles.evidence_columns(log_evidence, errors).values()
        later = later.checkpointed(cloud)
        return later.noted() if program.weighs[reached - 1] else later, reached

    def _trail(self, particles: Stepwise, index: int, stop: int) -> Trail:
        """After these passes, with the recent checkpoints that lie between them."""
        trail, passes = particles.trail, self.program.tape.passes[index : stop + 1].tolist()
        if not trail:
            return trail
        done = passes[0]
        for each, event in enumerate(passes[1:], index + 1):
            if each == stop or (event - done >= trail.until_recent and self.program.weighs[each - 1]):
                trail, done = trail.extended([Event(self.events, k) for k in range(done, event)]), event
                if trail and each < stop:
                    start = attrs.evolve(particles, trail=Trail())
                    trail = trail.noting(functools.partial(self._remake, start, index, each))
        return trail

    def _remake(self, start: Stepwise, index: int, stop: int) -> Checkpoint:
        if stop not in self.remade:
            with ThreadPoolExecutor(thread_count()) as self.pool:
                reached, _ = self._in_bulk(start, index, stop)
            assert reached is not None  # the kernel has taken these passes before
            self.remade[stop] = Checkpoint(reached, deep=False)
        return self.remade[stop]

    def _run(self, index: int, stop: int, noise: tuple[np.uint64, int]) -> int:
        def call(registers: Array) -> int:
            arrays = self.clouds, registers, self.sums, self.results
            return run_passes.compiled(self.program.tape, (index, stop), self.turns, self.limits, noise, *arrays)

        jobs = [self.pool.submit(call, registers) for registers in self.registers[1:]]
        reached = max([call(self.registers[0]), *(job.result() for job in jobs)])
        self.turns[index : reached + 1] = 0
        return reached
