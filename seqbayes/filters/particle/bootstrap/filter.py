"""The bootstrap filter: particles move by the transition's own noise, and are weighed by the likelihood.

After a move the posterior can no longer be evaluated, so nothing can part the copies that resampling makes. The cures
are more particles: for one move that an observation leaves too few of, or through a hard stretch of the series.
"""

import math
from collections.abc import Iterator
from typing import Self

import attrs
import numpy as np

from seqbayes.arrays import dot
from seqbayes.expr import Expr
from seqbayes.filters.particle import sizes, warnings
from seqbayes.filters.particle.bootstrap.compiled import CompiledScan
from seqbayes.filters.particle.checks import Draws
from seqbayes.filters.particle.cloud import Cloud, relative_error
from seqbayes.filters.particle.drawing import Stream, moved_rows
from seqbayes.filters.particle.filter import ParticleFilter, recorded_fields
from seqbayes.filters.particle.thresholds import (
    MOST_RETRIES,
    REDRAWS,
    RESOLVED,
    RETRY_NUMBERS,
    TAIL_DISCOUNT,
    TOLERATED,
)
from seqbayes.filters.protocol import Record, Scan
from seqbayes.filters.steps import Steps
from seqbayes.kernels.tape import run_passes
from seqbayes.likelihoods import Likelihood
from seqbayes.marginals.mixtures import take
from seqbayes.transitions import Move

ROW_SECONDS, PARTICLE_SECONDS = 3e-4, 4e-8  # about what NumPy needs for a row, and for each particle in it


@attrs.frozen(eq=False)
class Bootstrap(ParticleFilter):
    form = "moving-particles"
    tolerance = TOLERATED

    least: int = attrs.Factory(lambda self: self.asked, takes_self=True)
    """The size that the cloud never falls under: the one asked for, or more once it has met a `Jump`."""
    before: tuple[Cloud, Move] | None = None
    """The latest move and the cloud that it started from, until something is observed."""

    @classmethod
    def start(cls, still: ParticleFilter) -> Self:
        shared = {field.name: getattr(still, field.name) for field in attrs.fields(ParticleFilter)}
        return attrs.evolve(cls(**shared), cloud=attrs.evolve(still.cloud, rows=still.rows))

    @property
    def warning(self) -> str | None:
        return self.first_warning or warnings.about_genealogy(self.cloud, self.layout, self.least, still=False)

    def predict(self, move: Move) -> Self:
        stream, start = self.stream(), self.cloud.without_dead()
        cloud, least = start, sizes.least_for(move, self.least, len(self.unknowns))
        if start.is_uneven or least > len(start):
            cloud = start.resampled(stream.fraction(), sizes.next_size(start, least, len(start)))
        return self.following(stream, cloud=self._moved(cloud, move, stream), least=least, before=(start, move))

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
        later = self.following(stream, cloud=cloud, before=None)
        if likelihood.may_round and not self.first_warning:
            return attrs.evolve(later, first_warning=likelihood.rounding_warning(*later.points()))
        return later

    def _retried(
        self, start: Cloud, move: Move, likelihood: Likelihood, failed: Cloud | None, stream: Stream
    ) -> Cloud | None:
        """Make the latest move again with many more particles, and keep some of those that fit."""
        size = len(start)
        wanted = 2 * sizes.retry_below(size) * failed.concentration * len(failed) / size if failed else math.inf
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

    def draws_within(self, condition: Expr) -> Draws | None:
        """Just after a move, much of a tail is that move's own noise, and so more of it can be drawn."""
        for start, many in self._redrawn():
            holds = many.values(condition)
            error = relative_error(holds.reshape(len(start), -1).mean(axis=1), start.weights, start.genealogy.ancestors)
            if error <= RESOLVED:
                mass, inside = float(dot(many.weights, holds)), holds > 0
                weights, ancestors = many.weights[inside] / mass, many.ancestors[inside]
                return Draws(take(many.scope, inside), weights, ancestors, mass, error, self.tolerance)
            if not holds.any():
                break
        return None

    def threshold(self, quantity: Expr, chance: float) -> float | None:
        for _, many in self._redrawn():
            level = max(1 - chance, 0)
            return float(np.quantile(many.values(quantity), level, weights=many.weights, method="inverted_cdf"))
        return None

    def _redrawn(self) -> Iterator[tuple[Cloud, Draws]]:
        """The cloud before the latest move, and ever more draws of that move from each particle. The counter stays."""
        if self.before is None:
            return
        (start, move), stream = self.before, self.stream()
        start = start.resampled(stream.fraction())
        for draws in REDRAWS:
            times = max(1, min(draws, RETRY_NUMBERS // len(start.rows)) // len(start))
            stream.size = times * len(start)
            scope = self.layout.scope(moved_rows(move, self.layout, start.rows.repeat(times, axis=1), stream))
            yield start, Draws(scope, start.weights.repeat(times) / times, start.genealogy.ancestors.repeat(times))

    def scan(self, steps: Steps, *, keep: bool = False) -> Scan | None:
        if keep:
            return None
        growing = [move for move in steps.moves if sizes.least_for(move, self.least, len(self.unknowns)) > self.least]
        steps = steps.before(growing)
        if self.finite_moments or not len(steps):
            return None
        seconds = len(steps) * (ROW_SECONDS + PARTICLE_SECONDS * self.cloud.rows.size)
        if steps.may_round or self.layout.states or run_passes.choose(seconds) is run_passes.plain:
            return Scan.joined(self.row_by_row(steps))
        return CompiledScan(self, steps, self.least).scan()

    @classmethod
    def from_record(cls, record: Record) -> Self:
        return cls(*recorded_fields(record))
