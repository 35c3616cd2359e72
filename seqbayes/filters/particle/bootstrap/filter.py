"""Moving particles as the planner has them: their start, their far tails, and their way through a whole series."""

from collections.abc import Callable, Iterator
from typing import Self

import attrs
import numpy as np

from seqbayes.arrays import Array, dot
from seqbayes.expr import Expr, Scope
from seqbayes.filters.particle import sizes
from seqbayes.filters.particle.bootstrap.compiled import CompiledScan
from seqbayes.filters.particle.bootstrap.stepwise import Stepwise
from seqbayes.filters.particle.bootstrap.trail import Trail
from seqbayes.filters.particle.checks import Draws
from seqbayes.filters.particle.cloud import relative_error
from seqbayes.filters.particle.filter import ParticleFilter, recorded_fields
from seqbayes.filters.particle.thresholds import REPLAY_RESOLVED, VANISHING
from seqbayes.filters.protocol import Record, Scan
from seqbayes.filters.steps import Steps
from seqbayes.kernels.tape import run_passes
from seqbayes.marginals.mixtures import take

ROW_SECONDS, PARTICLE_SECONDS = 3e-4, 4e-8  # about what NumPy needs for a row, and for each particle in it


@attrs.frozen(eq=False)
class Bootstrap(Stepwise):
    form = "moving-particles"

    @classmethod
    def start(cls, still: ParticleFilter) -> Self:
        shared = {field.name: getattr(still, field.name) for field in attrs.fields(ParticleFilter)}
        moving = attrs.evolve(cls(**shared), cloud=attrs.evolve(still.cloud, rows=still.rows))
        if not sizes.may_replay(still.cloud, still.asked):
            return moving
        return attrs.evolve(moving, trail=Trail().marked(still if still.is_repeatable else moving))

    def draws_within(self, condition: Expr) -> Draws | None:
        for draws in self.deeper_draws():
            holds = draws.values(condition)
            if (error := relative_error(holds, draws.weights, draws.ancestors)) <= REPLAY_RESOLVED:
                mass, inside = float(dot(draws.weights, holds)), holds > 0
                return Draws(take(draws.scope, inside), draws.weights[inside] / mass, draws.ancestors[inside], mass, error)
        return None

    def threshold(self, quantity: Expr, chance: float) -> float | None:
        for draws in self.deeper_draws():
            level = max(1 - chance, 0)
            return float(np.quantile(draws.values(quantity), level, weights=draws.weights, method="inverted_cdf"))
        return None

    def average(self, chances: Callable[[Scope], Array]) -> float | None:
        for draws in self.deeper_draws():
            if relative_error(terms := chances(draws.scope), draws.weights, draws.ancestors) <= REPLAY_RESOLVED:
                return float(dot(draws.weights, terms))
        return None

    def deeper_draws(self) -> Iterator[Draws]:
        """With no trail, the latest move can still be made again. Splitting cannot find a state that is empty."""
        trail = self.trail
        if self.before and not trail:
            start, move = self.before
            trail = trail.marked(attrs.evolve(self, cloud=start)).extended([move])
        if not (self.cloud.genealogy.collapsed or self.has_faint_state(self.unknowns)):
            for cloud in self.replays(trail):
                yield Draws(self.layout.scope(cloud.rows), cloud.weights, cloud.genealogy.ancestors)

    def scan(self, steps: Steps, *, keep: bool = False) -> Scan | None:
        growing = [move for move in steps.moves if sizes.least_for(move, self.least, len(self.unknowns)) > self.least]
        steps = steps.before(growing)
        if self.finite_moments or not len(steps):
            return None
        seconds = len(steps) * (ROW_SECONDS + PARTICLE_SECONDS * self.cloud.rows.size)
        if steps.may_round or self.layout.states or run_passes.choose(seconds) is run_passes.plain:
            return Scan.joined(self.row_by_row(steps), keep=keep)
        return CompiledScan(self, steps, keep=keep).scan()

    @classmethod
    def from_record(cls, record: Record) -> Self:
        return cls(*recorded_fields(record))
