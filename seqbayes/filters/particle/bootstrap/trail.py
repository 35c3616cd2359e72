"""The latest steps of a moving cloud, kept so that they can be taken again with more care.

The trail is cut into stretches where the cloud's ancestors are renewed, and the oldest is dropped. So it reaches back
a little further than the filter remembers, and no further.
"""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import attrs

from seqbayes.dist.base import Observed
from seqbayes.filters.particle import thresholds
from seqbayes.filters.particle.bootstrap.splitting import advanced
from seqbayes.filters.particle.cloud import Cloud
from seqbayes.filters.particle.drawing import Stream
from seqbayes.filters.particle.filter import ParticleFilter
from seqbayes.likelihoods import Likelihood
from seqbayes.transitions import Move

Entry: TypeAlias = Move | Likelihood | Callable[[], Move | Likelihood]
"""A scan leaves each step to be cut from its series when it is needed, since few ever are."""


def _step(entry: Entry) -> Move | Likelihood:
    return entry if isinstance(entry, Move | Likelihood) else entry()


class Replay(NamedTuple):
    steps: tuple[Move | Likelihood, ...]
    cloud: Cloud
    counter: int


@attrs.frozen(eq=False)
class Checkpoint:
    particles: ParticleFilter
    _latest: dict[int, Replay] = attrs.field(factory=dict, init=False)
    """For each size, so that a replay on every row takes only that row's steps. It changes no result."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Checkpoint, (self.particles,)

    def replayed(self, steps: tuple[Move | Likelihood, ...], size: int) -> Cloud | None:
        layout, known = self.particles.layout, self._latest.get(size)
        stream = Stream(self.particles.key ^ size, self.particles.counter, size)
        if known and len(known.steps) <= len(steps) and all(map(operator.is_, known.steps, steps)):
            done, cloud, stream.counter = len(known.steps), known.cloud, known.counter
        else:
            done, cloud = 0, self.particles.widened(stream).without_dead()
        while done < len(steps):
            if isinstance(step := steps[done], Move):
                seen = next((each for each in steps[done + 1 : done + 2] if isinstance(each, Likelihood)), None)
                later = advanced(cloud, step, seen, layout, stream, size)
            else:
                later = cloud.weighed((seen := step).log_value(layout.scope(cloud.rows)))
            if later is None:
                return None
            done, cloud = done + isinstance(step, Move) + (seen is not None), later.without_dead()
            if seen is not None:  # a last move may be a forecast, or be taken together with what follows it
                self._latest[size] = Replay(steps[:done], cloud, stream.counter)
        return cloud


@attrs.frozen(eq=False)
class Trail:
    checkpoints: tuple[Checkpoint, ...] = ()
    stretches: tuple[tuple[Entry, ...], ...] = ()
    """The steps that follow each checkpoint."""

    def __bool__(self) -> bool:
        return bool(self.checkpoints)

    @property
    def entries(self) -> tuple[Entry, ...]:
        return sum(self.stretches, ())

    def extended(self, entries: Iterable[Entry]) -> "Trail":
        if not self:
            return self
        checkpoints, stretches = self.checkpoints, (*self.stretches[:-1], (*self.stretches[-1], *entries))
        while sum(map(len, stretches)) > thresholds.MOST_STEPS:
            checkpoints, stretches = checkpoints[1:], stretches[1:]
        return Trail(checkpoints, stretches)

    @property
    def is_due(self) -> bool:
        """Whether a renewal now would begin a stretch."""
        return not self or len(self.stretches[-1]) >= thresholds.LEAST_STEPS

    def marked(self, particles: ParticleFilter) -> "Trail":
        kept = slice(-thresholds.STRETCHES, None)
        return Trail((*self.checkpoints, Checkpoint(particles))[kept], (*self.stretches, ())[kept])

    def shortened(self) -> "Trail":
        """From the latest checkpoint that is half a stretch back or more."""
        kept = slice(-1 if self and 2 * len(self.stretches[-1]) >= len(self.stretches[-2:][0]) else -2, None)
        return Trail(self.checkpoints[kept], self.stretches[kept])

    def held(self) -> "Trail":
        """As one stretch, so that its start is not dropped while replays from there are needed."""
        return Trail(self.checkpoints[:1], (self.entries,))

    def detached(self) -> "Trail":
        """With no reference to a whole series."""
        return Trail(self.checkpoints, tuple(tuple(map(_step, each)) for each in self.stretches))

    def replayed(self, size: int) -> Cloud | None:
        return self.checkpoints[0].replayed(tuple(map(_step, self.entries)), size)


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


def sensor_of(likelihood: Likelihood) -> str:
    return str(likelihood.distribution) if isinstance(likelihood, Observed) else ""
