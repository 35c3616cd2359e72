"""The bootstrap filter: particles move by the transition's own noise, and are weighed by the likelihood.

After a move the posterior can no longer be evaluated, so nothing can part the copies that resampling makes. The cures
are more particles, for one move or through a hard stretch; and a replay of the latest steps that holds the tails.
"""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Self

import attrs

from seqbayes.dist.base import Observed
from seqbayes.errors import SeqbayesError
from seqbayes.filters.particle import sizes, warnings
from seqbayes.filters.particle.bootstrap.program import sensor_of
from seqbayes.filters.particle.bootstrap.splitting import assessed
from seqbayes.filters.particle.bootstrap.trail import Checkpoint, Surprise, Trail
from seqbayes.filters.particle.checks import Caution
from seqbayes.filters.particle.cloud import Cloud
from seqbayes.filters.particle.drawing import Stream, few_jump, moved_rows
from seqbayes.filters.particle.filter import ParticleFilter
from seqbayes.filters.particle.snapshots import CloudSnapshots
from seqbayes.filters.particle.thresholds import (
    MOST_RETRIES,
    PLACED,
    QUICK_REPLAY,
    REPLAY_BELOW,
    REPLAYS,
    RETRY_MARGIN,
    RETRY_NUMBERS,
    TAIL_DISCOUNT,
    UNDRAWN,
)
from seqbayes.likelihoods import Likelihood
from seqbayes.transitions import Move


@attrs.frozen(eq=False)
class Stepwise(ParticleFilter):
    """One step at a time, which defines the result. The trail may be left out of a saved cache."""

    least: int = attrs.Factory(lambda self: self.asked, takes_self=True)
    """The size that the cloud never falls under: the one asked for, or more after a move that leaves copies alike."""
    before: tuple[Cloud, Move] | None = None
    """The latest move and the cloud that it started from, until something is observed."""
    trail: Trail = attrs.field(default=Trail(), metadata={"dispensable": True})
    """Empty if there is nothing to replay."""
    surprise: Surprise = attrs.field(factory=Surprise)
    few_jumped: bool = False

    @property
    def warning(self) -> str | None:
        return self.first_warning or warnings.about_genealogy(self.cloud, self.layout, self.asked, still=False)

    @property
    def caution(self) -> Caution:
        light_below = UNDRAWN / len(self.cloud) if self.cloud.genealogy.resampled else math.inf
        return Caution(light_below, PLACED if self.trail else math.inf, self.few_jumped)

    def snapshot(self) -> CloudSnapshots:
        snapshot = super().snapshot()
        assert snapshot is not None  # an improper belief cannot move
        return snapshot

    def predict(self, move: Move) -> Self:
        stream, start = self.stream(), self.cloud.without_dead()
        cloud, least = start, sizes.least_for(move, self.least, len(self.unknowns))
        if start.is_uneven or least > len(start):
            cloud = start.resampled(stream.fraction(), sizes.next_size(start, least, len(start)))
        cloud, trail = self._moved(cloud, move, stream), self.trail.extended([move])
        few = self.few_jumped or few_jump(move, self.layout, cloud.rows)
        return self.following(stream, cloud=cloud, least=least, before=(start, move), trail=trail, few_jumped=few)

    def _moved(self, cloud: Cloud, move: Move, stream: Stream) -> Cloud:
        stream.size = len(cloud)
        return attrs.evolve(cloud, rows=moved_rows(move, self.layout, cloud.rows, stream))

    def update(self, likelihood: Likelihood) -> Self:
        stream, start = self.stream(), self.cloud.without_dead()
        cloud = start.weighed(likelihood.log_value(scope := self.layout.scope(start.rows)))
        if self.before and (cloud is None or cloud.concentration * sizes.retry_below(len(start)) > 1):
            cloud = self._retried(*self.before, likelihood, cloud, stream)
        elif cloud and (cloud.is_uneven or len(cloud) > self.least):
            cloud = cloud.assessed(self.layout)
        if cloud is None:
            raise warnings.impossible(likelihood, scope, self.layout)
        # A function may read variables that have changed by the time of a replay.
        trail = self.trail.extended([likelihood]) if isinstance(likelihood, Observed) else Trail()
        surprise, _ = self.surprise_after([cloud.log_evidence - start.log_evidence], [sensor_of(likelihood)])
        later = self.following(stream, cloud=cloud, before=None, trail=trail, surprise=surprise)
        later = (later.mended() if later.is_in_doubt else later.checkpointed(start)).noted()
        if likelihood.may_round and not self.first_warning:
            return attrs.evolve(later, first_warning=likelihood.rounding_warning(*later.points()))
        return later

    def surprise_after(self, gains: Sequence[float], sensors: Iterable[str]) -> tuple[Surprise, int]:
        """As `Surprise.after`. It only ever calls for a replay, which a small cloud does not make."""
        return self.surprise.after(gains, sensors) if self.asked >= sizes.DEFAULT else (self.surprise, len(gains))

    def _retried(
        self, start: Cloud, move: Move, likelihood: Likelihood, failed: Cloud | None, stream: Stream
    ) -> Cloud | None:
        """Make the latest move again with many more particles, and keep some of those that fit."""
        size = len(start)
        enough = RETRY_MARGIN * sizes.retry_below(size)
        wanted = enough * failed.concentration * len(failed) / size if failed else math.inf
        most = 4 if start.genealogy.collapsed else min(MOST_RETRIES, RETRY_NUMBERS // start.rows.size)
        many = start.resampled(stream.fraction(), size * max(1, math.ceil(min(wanted, most))))
        many = self._moved(many, move, stream)
        cloud = many.weighed(likelihood.log_value(self.layout.scope(many.rows))) or failed
        if cloud is None:
            return None
        cloud = cloud.assessed(self.layout, size)
        genealogy = attrs.evolve(cloud.genealogy, independent=cloud.genealogy.independent * TAIL_DISCOUNT)
        cloud = attrs.evolve(cloud, genealogy=genealogy)
        return cloud.resampled(stream.fraction(), sizes.next_size(cloud, self.least, size))

    def checkpointed(self, earlier: Cloud) -> Self:
        """With a new stretch of the trail, if the ancestors have been renewed since that cloud."""
        renewed = self.cloud.genealogy.renewals > earlier.genealogy.renewals
        if not (renewed and self.trail.is_due and sizes.may_replay(self.cloud, self.asked)):
            return self
        return attrs.evolve(self, trail=self.trail.marked(Checkpoint(attrs.evolve(self, trail=Trail()))))

    def noted(self) -> Self:
        """With a new stretch of the recent trail, if it is time for one."""
        if self.trail.until_recent > 0:
            return self
        return attrs.evolve(self, trail=self.trail.noting(Checkpoint(attrs.evolve(self, trail=Trail()), deep=False)))

    @property
    def is_in_doubt(self) -> bool:
        """Whether the trail is to be replayed."""
        return bool(self.trail) and (self.cloud.genealogy.independent < REPLAY_BELOW or self.surprise.is_lasting)

    def mended(self) -> Self:
        """With the cloud of the least replay that is enough. If none does any good, the trail is let go."""
        lasting, cloud, kept = self.surprise.is_lasting, self.cloud, Trail()
        quick = [] if lasting else [(self.trail.shortened(), (QUICK_REPLAY,))]
        for trail, wanted in [*quick, (self.trail, REPLAYS)]:
            for replayed in self.replays(trail, wanted):
                found = assessed(replayed, self.layout)
                if lasting or found.genealogy.independent > cloud.genealogy.independent:
                    cloud, kept = found, Trail() if found.genealogy.collapsed else trail.held()
                    if kept and found.genealogy.independent >= REPLAY_BELOW:
                        return attrs.evolve(self, cloud=cloud, trail=kept)
        return attrs.evolve(self, cloud=cloud, trail=kept)

    def replays(self, trail: Trail, wanted: tuple[int, ...]) -> Iterator[Cloud]:
        """The present cloud as ever larger replays of a trail give it. The counter stays."""
        with contextlib.suppress(SeqbayesError):  # the model need not make sense so far out
            for size in sizes.of_replays(wanted, self.least, len(self.unknowns), len(trail.entries)) if trail else ():
                if (cloud := trail.replayed(size)) is None:
                    return
                yield cloud
