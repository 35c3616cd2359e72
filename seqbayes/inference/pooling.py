"""The posterior of the unknowns that a fleet's keys share."""

import contextlib
import math

import attrs
import numpy as np

from seqbayes.arrays import Array, quiet
from seqbayes.errors import ModelError
from seqbayes.filters.grid.still.filter import StillGrid
from seqbayes.filters.particle.still.filter import StillParticles
from seqbayes.filters.planner.start import fit_a_grid
from seqbayes.filters.pooled import thresholds
from seqbayes.filters.pooled.likelihood import Pooled
from seqbayes.filters.pooled.pool import Pool
from seqbayes.filters.pooled.surrogate import Region, Surrogate
from seqbayes.filters.protocol import Sampling
from seqbayes.inference.modes import find_tops
from seqbayes.inference.objective import Objective


def pool_of(exact: Pooled, kind: str, sampling: Sampling) -> Pool:
    priors, likelihood = exact.fleet.split.outer_priors, quickened(exact, kind)
    is_proper = all(prior.proper for prior in exact.fleet.split.priors.values())
    if kind == "particle":
        cloud = StillParticles.start(priors, sampling.particles, sampling.seed).update(likelihood)
        return Pool(likelihood, cloud if is_proper else cloud.going_on_from(math.nan))
    grid = StillGrid.of(priors, [likelihood])
    return Pool(likelihood, attrs.evolve(grid, log_offset=0.0 if is_proper else math.nan))


@quiet
def quickened(exact: Pooled, kind: str | None = None) -> Pooled:
    """A surrogate, if the fleet is large and its posterior has one peak; or else the likelihood as it is."""
    priors = exact.fleet.split.outer_priors
    kind = kind or ("grid" if fit_a_grid(priors) else "particle")
    evaluations = thresholds.EVALUATIONS.get(len(priors), 0) if kind == "grid" else thresholds.EVALUATIONS_OF_PARTICLES
    if exact.rows * evaluations < thresholds.WORTH_A_POLYNOMIAL or any(each.discrete for each in priors.values()):
        return exact
    with contextlib.suppress(ModelError):  # the filter will say what is wrong, if it matters
        objective = InCoordinates.of(priors, [exact], with_priors=True)
        if not ((tops := find_tops(objective)) and objective.is_summit(tops[0])):
            return exact
        best, *others = tops
        if not any(each.height > best.height - thresholds.DEPTH and best.sds_to(each.point) > 1 for each in others):
            region = Region(priors, objective.axes, best.point, best.root.T, np.ones((len(priors), 2)))
            return Surrogate.of(exact, region, thresholds.TOLERANCES[kind].nats) or exact
    return exact


@attrs.frozen(eq=False)
class InCoordinates(Objective):
    """The density of the coordinates, which has a peak even where that of a scatter is highest at zero."""

    def height(self, points: Array) -> Array:
        return np.asarray(
            super().height(points) + sum(axis.log_stretch(u) for axis, u in zip(self.axes, points.T, strict=True))
        )
