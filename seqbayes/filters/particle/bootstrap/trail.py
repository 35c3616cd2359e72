"""The latest steps of a moving cloud, kept so that they can be taken again with more care.

The trail is cut into stretches where the cloud's ancestors are renewed, and the oldest is dropped. So it reaches back
a little further than the filter remembers, and no further. A recent trail covers only the last few rows. That is too
short to fill a tail, but enough to refine one that the cloud already holds, and much quicker.
"""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, Self, TypeAlias

import attrs

from seqbayes.filters.particle import thresholds
from seqbayes.filters.particle.bootstrap.program import Event
from seqbayes.filters.particle.bootstrap.splitting import Children, advanced, twins
from seqbayes.filters.particle.cloud import Cloud
from seqbayes.filters.particle.drawing import Stream
from seqbayes.filters.particle.filter import ParticleFilter
from seqbayes.likelihoods import Likelihood
from seqbayes.transitions import Move

Entry: TypeAlias = Move | Likelihood | Event


def _step(entry: Entry) -> Move | Likelihood:
    return entry.events.step(entry.number) if isinstance(entry, Event) else entry


def _quickly(entries: Sequence[Entry], plainly: Children) -> Children:
    """By the tape, if these are all events of one series and the kernel will have them."""
    first, last = entries[0], entries[-1]
    if not (isinstance(first, Event) and isinstance(last, Event) and first.events is last.events):
        return plainly
    return lambda *given: first.events.twins(first.number, len(entries), *given) or plainly(*given)


class Replay(NamedTuple):
    steps: tuple[Move | Likelihood, ...]
    cloud: Cloud
    counter: int


@attrs.frozen(eq=False)
class Checkpoint:
    particles: ParticleFilter
    deep: bool = True
    """Whether its replays reach for the far tails."""
    _latest: dict[int, Replay] = attrs.field(factory=dict, init=False)
    """For each size, so that a replay on every row takes only that row's steps. It changes no result."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Checkpoint, (self.particles, self.deep)

    def replayed(self, entries: tuple[Entry, ...], size: int) -> Cloud | None:
        layout, known, steps = self.particles.layout, self._latest.get(size), tuple(map(_step, entries))
        stream = Stream(self.particles.key ^ size, self.particles.counter, size)
        if known and len(known.steps) <= len(steps) and all(map(operator.is_, known.steps, steps)):
            done, cloud, stream.counter = len(known.steps), known.cloud, known.counter
        else:
            done, cloud = 0, self.particles.widened(stream).without_dead()
        while done < len(steps):
            if isinstance(step := steps[done], Move):
                seen = next((each for each in steps[done + 1 : done + 2] if isinstance(each, Likelihood)), None)
                taken, plainly = entries[done : done + 1 + (seen is not None)], partial(twins, step, seen, layout)
                later = advanced(cloud, _quickly(taken, plainly), stream, size, deep=self.deep)
            else:
                later = cloud.weighed((seen := step).log_value(layout.scope(cloud.rows)))
            if later is None:
                return None
            done, cloud = done + isinstance(step, Move) + (seen is not None), later.without_dead()
            if seen is not None:  # a last move may be a forecast, or be taken together with what follows it
                self._latest[size] = Replay(steps[:done], cloud, stream.counter)
        return cloud


Mark: TypeAlias = Checkpoint | Callable[[], Checkpoint]
"""A scan keeps no cloud that it passes, but it can make one again."""


def _checkpoint(mark: Mark) -> Checkpoint:
    return mark if isinstance(mark, Checkpoint) else mark()


@attrs.frozen(eq=False)
class Trail:
    checkpoints: tuple[Mark, ...] = ()
    stretches: tuple[tuple[Entry, ...], ...] = ()
    """The steps that follow each checkpoint."""
    recent: "Trail | None" = None

    def __bool__(self) -> bool:
        return bool(self.checkpoints)

    @property
    def entries(self) -> tuple[Entry, ...]:
        return sum(self.stretches, ())

    def extended(self, entries: Sequence[Entry]) -> "Trail":
        if not self:
            return self
        checkpoints, stretches = self.checkpoints, (*self.stretches[:-1], (*self.stretches[-1], *entries))
        while sum(map(len, stretches)) > thresholds.MOST_STEPS:
            checkpoints, stretches = checkpoints[1:], stretches[1:]
        return Trail(checkpoints, stretches, self.recent and self.recent.extended(entries))

    @property
    def is_due(self) -> bool:
        """Whether a renewal now would begin a stretch."""
        return not self or len(self.stretches[-1]) >= thresholds.LEAST_STEPS

    def marked(self, mark: Mark, most: int = thresholds.STRETCHES) -> "Trail":
        return Trail((*self.checkpoints, mark)[-most:], (*self.stretches, ())[-most:], self.recent)

    @property
    def until_recent(self) -> float:
        """How many more steps there are to be before a stretch of the recent trail ends."""
        if not self.recent:
            return 0 if self else math.inf
        return thresholds.LEAST_STEPS - len(self.recent.stretches[-1])

    def noting(self, mark: Mark) -> "Trail":
        """With a new stretch of the recent trail."""
        return Trail(self.checkpoints, self.stretches, (self.recent or Trail()).marked(mark, 2))

    def shortened(self) -> "Trail":
        """From the latest checkpoint that is half a stretch back or more."""
        kept = slice(-1 if self and 2 * len(self.stretches[-1]) >= len(self.stretches[-2:][0]) else -2, None)
        return Trail(self.checkpoints[kept], self.stretches[kept])

    def held(self) -> "Trail":
        """As one stretch, so that its start is not dropped while replays from there are needed."""
        return Trail(self.checkpoints[:1], (self.entries,))

    def detached(self) -> "Trail":
        """With no reference to a whole series."""
        stretches = tuple(tuple(map(_step, each)) for each in self.stretches)
        return Trail(tuple(map(_checkpoint, self.checkpoints)), stretches, self.recent and self.recent.detached())

    def replayed(self, size: int) -> Cloud | None:
        return _checkpoint(self.checkpoints[0]).replayed(self.entries, size)


@attrs.frozen
class Surprise:
    """A running sum of how far each observation's evidence falls short of the usual (a CUSUM).

    Under a long-tailed likelihood, a shift leaves the weights even and the particles behind. Only this shows it.
    """

    first: float = math.nan
    """What is usual for a sensor that has not been met."""
    total: float = 0.0
    usual: dict[str, float] = attrs.field(factory=dict)
    """For each sensor, since evidence has the sensor's units."""

    @classmethod
    def of_start(cls, still: ParticleFilter) -> Self:
        """A conflict with the prior has no usual evidence before it, so it is held against the best possible fit."""
        best, observations = still.best_fit()
        if not (shortfall := best - still.log_evidence) > thresholds.LASTING_SURPRISE:
            return cls()
        return cls(best / observations - 1, shortfall)

    @property
    def is_lasting(self) -> bool:
        return self.total > thresholds.LASTING_SURPRISE

    def after(self, gains: Sequence[float], sensors: Iterable[str]) -> tuple[Self, int]:
        """After these gains in log evidence; and how many of them came before it was lasting."""
        usual, total, calm = dict(self.usual), self.total, len(gains)
        for count, (gain, given) in enumerate(zip(gains, sensors, strict=True)):
            sensor = given if given in usual or len(usual) < thresholds.MOST_SENSORS else ""
            expected = usual.get(sensor, gain if math.isnan(self.first) else self.first)
            shortfall = min(expected - gain, thresholds.MOST_SURPRISE)
            usual[sensor] = expected - shortfall / thresholds.USUAL_ROWS
            total = min(max(0.0, total + shortfall - thresholds.SLIGHT_SURPRISE), 2 * thresholds.MOST_SURPRISE)
            if total > thresholds.LASTING_SURPRISE:
                calm = min(calm, count)
        return type(self)(self.first, total, usual), calm
