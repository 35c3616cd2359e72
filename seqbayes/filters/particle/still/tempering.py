"""Take in a likelihood that would leave too few particles with any weight, a fraction at a time.

The particles pass through the densities `base * likelihood**power`, as the power rises from 0 to 1. Each rise halves
their effective number; they are then resampled, and moved by Metropolis steps that keep that density.
"""

import functools
import math

import attrs
import numpy as np

from seqbayes.arrays import Array, dot, quiet
from seqbayes.filters.particle.cloud import Cloud
from seqbayes.filters.particle.drawing import Stream
from seqbayes.filters.particle.still.bridge import log_integral
from seqbayes.filters.particle.still.defensive import DefensiveSamples
from seqbayes.filters.particle.still.metropolis import mixed
from seqbayes.filters.particle.still.target import LogDensity, Target
from seqbayes.filters.particle.thresholds import (
    AGREEMENT,
    BRIDGED_ERROR,
    BRIDGED_STAGES,
    LAST_STAGE_SHARE,
    MOST_COLLAPSED_STAGES,
    MOST_STAGES,
    RESAMPLE_BELOW,
    SURPRISE,
)
from seqbayes.likelihoods import History, Likelihood
from seqbayes.numerics.roots import find_edge


def temper(target: Target, later: Target, cloud: Cloud, likelihood: Likelihood, stream: Stream) -> Cloud:
    """The cloud given a likelihood that only the later target's history has, with nearly equal weights again."""
    posterior = later.posterior()
    if (proposal := target.proposal) is None:
        base, newest = target.posterior(), History().add(likelihood).folded()

        def factor(rows: Array) -> Array:
            return newest.log_value(target.scope(rows))

    else:  # The particles are still draws from the proposal, so the way leads from there.
        cloud = Cloud.of(cloud.rows).weighed(np.where(cloud.log_weights > -np.inf, 0.0, -np.inf)) or cloud

        def base(rows: Array, spare: Array) -> tuple[Array, Array]:
            log_prior, rows = target.log_joint(target.priors, rows, spare)
            logs, rows = target.log_joint(proposal, rows, spare)
            return np.where(log_prior > -np.inf, logs, -np.inf), rows

        def factor(rows: Array) -> Array:
            return np.asarray(posterior(rows, rows)[0] - target.log_joint(proposal, rows, rows)[0])

    def partway(power: float, rows: Array, spare: Array) -> tuple[Array, Array]:
        logs, rows = base(rows, spare)
        return logs + power * factor(rows), rows

    start, power, stages = cloud, 0.0, MOST_COLLAPSED_STAGES if cloud.genealogy.collapsed else MOST_STAGES
    for stage in range(1, stages + 1):
        logs = factor(cloud.rows)
        share = 1.0 if stage == stages else share_to_take(cloud, logs, 1 - power)
        weighed = cloud.weighed(share * (1 - power) * logs)
        assert weighed is not None
        power += share * (1 - power)
        cloud = resample_move(target, weighed, posterior if share == 1 else functools.partial(partway, power), stream)
        if share == 1:
            break
    is_due = stage >= BRIDGED_STAGES or cloud.error(cloud.concentration) > BRIDGED_ERROR
    return _bridged(target, start, posterior, cloud, stream) if is_due else cloud


def with_integral(
    cloud: Cloud, log_whole: float, error: float, target: Target, start: Cloud, rng: np.random.Generator
) -> Cloud:
    """With the evidence that follows from the posterior's integral, after an update of this target and its cloud."""
    log_scale, variance = 0.0 if target.proposal else target.log_scale, error**2
    if math.isnan(log_scale):
        log_before, before_error = log_integral(target, target.posterior(), start, rng)
        log_scale = start.log_evidence - log_before
        variance += before_error**2 + start.error(start.concentration) ** 2
    settled = cloud.genealogy.settled + variance - cloud.error(cloud.concentration) ** 2
    genealogy = attrs.evolve(cloud.genealogy, settled=settled)
    return attrs.evolve(cloud, log_evidence=log_scale + log_whole, genealogy=genealogy)


def _bridged(target: Target, start: Cloud, posterior: LogDensity, cloud: Cloud, stream: Stream) -> Cloud:
    """With the evidence taken by bridge sampling, if that is more precise or shows the stages wrong.

    Moves never quite catch up with a density that keeps shifting. The stages then understate the evidence, in a way
    that is common to all the particles, and that their genealogy therefore cannot show.
    """
    rng = attrs.evolve(stream).generator()  # from a copy of the stream, so that no later draw depends on the check
    bridged = with_integral(cloud, *log_integral(target, posterior, cloud, rng), target, start, rng)
    error, staged = bridged.error(cloud.concentration), cloud.error(cloud.concentration)
    disagree = abs(bridged.log_evidence - cloud.log_evidence) > AGREEMENT * math.hypot(error, staged)
    return bridged if error < staged or disagree else cloud


@quiet
def share_to_take(cloud: Cloud, logs: Array, remaining: float) -> float:
    """How much of the remaining power to take now. Choices come from a fixed ladder, which rounding cannot sway."""
    alive = logs > -np.inf  # the others are lost however small the power
    log_weights, logs = cloud.log_weights[alive], (logs[alive] - logs.max()) * remaining

    def effective(share: float) -> float:
        raised = log_weights + share * logs
        weights = np.exp(raised - raised.max())
        return float(weights.sum() ** 2 / dot(weights, weights))

    most = min(len(logs), effective(0.0) / RESAMPLE_BELOW * 0.999)
    if effective(1.0) >= LAST_STAGE_SHARE * most:
        return 1.0
    # Rungs down the ladder, eight to a halving.
    rung, _ = find_edge(lambda k: effective(2 ** (-k.item() / 8)) >= RESAMPLE_BELOW * most, 2**13, 0, whole=True)
    return float(2 ** (-int(rung) / 8))


@quiet
def resample_move(target: Target, cloud: Cloud, log_density: LogDensity, stream: Stream) -> Cloud:
    """As many particles as the stream has room for, resampled and moved, with defensive samples in the far tails."""
    defensive = DefensiveSamples.of(cloud)
    copies = cloud.tilted(defensive.log_boost(cloud.rows)).resampled(stream.fraction(), stream.size)
    moved = mixed(target, log_density, defensive, copies, stream.generator())
    moved = moved.assessed(target.layout, mixed=True)
    # A shift means that the moves found probability which the weights had missed, and so has the evidence.
    origin = moved.rows[:, :1]  # or else rounding would shift an unknown that has only one value left
    shifts = dot(moved.rows - origin, moved.weights) - dot(cloud.rows - origin, cloud.weights)
    noise = max(cloud.genealogy.current, 0) + 2 * (cloud.concentration + moved.concentration)
    surprising = np.square(shifts) > SURPRISE**2 * noise * np.maximum(cloud.moments()[1], moved.moments()[1])
    return moved.as_collapsed() if surprising.any() else moved
