"""Moving particles as the planner has them: their start, their far tails, and their way through a whole series."""

from collections.abc import Callable, Iterator
from typing import Self, TypeAlias

import attrs
import numpy as np

from seqbayes.arrays import Array, dot
from seqbayes.expr import Expr, Scope
from seqbayes.filters.particle import sizes
from seqbayes.filters.particle.bootstrap.compiled import CompiledScan
from seqbayes.filters.particle.bootstrap.stepwise import Stepwise
from seqbayes.filters.particle.bootstrap.trail import Checkpoint, Surprise, Trail
from seqbayes.filters.particle.checks import Draws
from seqbayes.filters.particle.conditions import Margin
from seqbayes.filters.particle.filter import ParticleFilter, recorded_fields
from seqbayes.filters.particle.thresholds import (
    HOPELESS,
    NEARLY_HELD,
    PLACED,
    QUERY_REPLAYS,
    QUICK_QUERY_REPLAYS,
    REACH,
    RECENT_REPLAY,
    RESOLVED,
    SECURE,
    TRUSTED_BOUND,
    VANISHING,
)
from seqbayes.filters.protocol import Record, Scan
from seqbayes.filters.steps import Steps
from seqbayes.kernels.tape import run_passes
from seqbayes.marginals.mixtures import take

ROW_SECONDS, PARTICLE_SECONDS = 3e-4, 4e-8  # about what NumPy needs for a row, and for each particle in it

Resolved: TypeAlias = tuple[Draws, Array, float]
"""Draws, some terms at each, and the relative error of their average."""


@attrs.frozen(eq=False)
class Bootstrap(Stepwise):
    form = "moving-particles"

    @classmethod
    def start(cls, still: ParticleFilter) -> Self:
        shared = {field.name: getattr(still, field.name) for field in attrs.fields(ParticleFilter)}
        genealogy = attrs.evolve(still.cloud.genealogy, resampled=False)
        shared["few_jumped"] = still.caution.few_jumped
        moving = attrs.evolve(cls(**shared), cloud=attrs.evolve(still.cloud, rows=still.rows, genealogy=genealogy))
        if not sizes.may_replay(still.cloud, still.asked):
            return moving
        trail = Trail().marked(Checkpoint(still if still.is_repeatable else moving))
        return attrs.evolve(moving, trail=trail, surprise=Surprise.of_start(still))

    def draws_within(self, condition: Expr) -> Draws | None:
        own = self._draws()
        if not (rough := float(dot(own.weights, own.values(condition)))):
            margins = np.asarray(Margin(condition)(own.scope))
            if (middle := float(np.median(margins))) + REACH * (float(margins.max()) - middle) < 0:
                return None
        if (found := self._resolving(lambda draws: draws.values(condition), rough)) is None:
            return None
        draws, holds, error = found
        mass, inside = float(dot(draws.weights, holds)), holds > 0
        return Draws(take(draws.scope, inside), draws.weights[inside] / mass, draws.ancestors[inside], mass, error)

    def average(self, chances: Callable[[Scope], Array]) -> float | None:
        scope, weights = self.points()
        found = self._resolving(lambda draws: chances(draws.scope), float(dot(weights, chances(scope))))
        return None if found is None else float(dot(found[0].weights, found[1]))

    def draws_beyond(self, quantity: Expr, chance: float) -> Iterator[Draws]:
        def beyond(draws: Draws) -> Array:
            return (values := draws.values(quantity)) >= draws.limit(values, chance)

        if found := self._resolving(beyond, chance, min(RESOLVED, PLACED / chance)):
            yield found[0]

    def _resolving(self, terms_of: Callable[[Draws], Array], rough: float, most: float = RESOLVED) -> Resolved | None:
        """The first replay that secures an average of about this size, or else the last if it errs by no more."""
        if not self.can_look_closer:
            return None
        found = None
        for trail, wanted in self._ladder(rough):
            for cloud in self.replays(trail, wanted):
                draws = Draws(self.layout.scope(cloud.rows), cloud.weights, cloud.genealogy.ancestors)
                error = draws.error_of(terms := terms_of(draws))
                # Of what is vanishingly rare, a rough bound is all that is promised; but a short trail may lack it.
                is_bound = terms.any() and dot(draws.weights, terms) < VANISHING
                if error <= (TRUSTED_BOUND if is_bound and wanted is QUERY_REPLAYS else min(SECURE, most)):
                    return draws, terms, error
                found = (draws, terms, error) if error <= most else None
                if is_bound or not error < HOPELESS:
                    break
        return found

    def _ladder(self, rough: float) -> Iterator[tuple[Trail, tuple[int, ...]]]:
        """The trails to replay for an average of about this size, and at what sizes, the quickest first."""
        trail = self.trail
        if self.before and not trail:  # the latest move can still be made again
            start, move = self.before
            trail = trail.marked(Checkpoint(attrs.evolve(self, cloud=start))).extended([move])
        # A few rows can neither fill a tail that the cloud lacks, nor undo an error that defensive samples share.
        if trail.recent and self.cloud.genealogy.resampled and NEARLY_HELD / len(self.cloud) < rough < PLACED / SECURE:
            yield trail.recent, (RECENT_REPLAY,)
        yield trail.shortened(), QUICK_QUERY_REPLAYS
        yield trail, QUERY_REPLAYS

    def scan(self, steps: Steps, *, keep: bool = False) -> Scan | None:
        growing = [move for move in steps.moves if sizes.least_for(move, self.least, len(self.unknowns)) > self.least]
        steps = steps.before(growing)
        if self.finite_moments or len(steps) < 2:  # a live feed would trace the model again for each row
            return None
        seconds = len(steps) * (ROW_SECONDS + PARTICLE_SECONDS * self.cloud.rows.size)
        if steps.may_round or self.layout.states or run_passes.choose(seconds) is run_passes.plain:
            return Scan.joined(self.row_by_row(steps), keep=keep)
        return CompiledScan(self, steps, keep=keep).scan()

    @classmethod
    def from_record(cls, record: Record) -> Self:
        return cls(*recorded_fields(record))
