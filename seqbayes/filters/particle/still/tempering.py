"""Take in a likelihood that would leave too few particles with any weight, a fraction at a time.

The particles pass through the densities `base * likelihood**power`, as the power rises from 0 to 1. Each rise halves
their effective number; they are then resampled, and moved by Metropolis steps that keep that density.
"""

import functools

import numpy as np

from seqbayes.arrays import Array, dot, quiet
from seqbayes.filters.particle import doubts
from seqbayes.filters.particle.cloud import RESAMPLE_BELOW, Cloud
from seqbayes.filters.particle.drawing import Stream
from seqbayes.filters.particle.still.defensive import Guards
from seqbayes.filters.particle.still.metropolis import mixed
from seqbayes.filters.particle.still.target import Source, Target
from seqbayes.likelihoods import History, Likelihood
from seqbayes.numerics.roots import find_edge

MOST_STAGES = 1000
"""A stage moves the cloud by about 0.8 of its sd. What is left after this many (fewer, once lost) is taken at once."""

LAST_STAGE_SHARE = 0.3
"""The rest of a likelihood is taken whole if it leaves this share of the particles effective."""

SURPRISE = 6.0
"""Moves keep the density, so they should not shift the cloud's mean by this many standard errors."""


def absorb(source: Source, cloud: Cloud, likelihood: Likelihood, stream: Stream) -> Cloud:
    """The cloud given a likelihood that is not yet in the source's history, with nearly equal weights again."""
    posterior = source.given(likelihood).posterior()
    if (proposal := source.proposal) is None:
        base, newest = source.posterior(), History().add(likelihood).folded()

        def factor(rows: Array) -> Array:
            return newest.log_value(source.scope(rows))

    else:  # The particles are still draws from the proposal, so the way leads from there.
        cloud = Cloud.of(cloud.rows).weighed(np.where(cloud.log_weights > -np.inf, 0.0, -np.inf)) or cloud

        def base(rows: Array, spare: Array) -> tuple[Array, Array]:
            log_prior, rows = source.log_joint(source.priors, rows, spare)
            logs, rows = source.log_joint(proposal, rows, spare)
            return np.where(log_prior > -np.inf, logs, -np.inf), rows

        def factor(rows: Array) -> Array:
            return np.asarray(posterior(rows, rows)[0] - source.log_joint(proposal, rows, rows)[0])

    def partway(power: float, rows: Array, spare: Array) -> tuple[Array, Array]:
        logs, rows = base(rows, spare)
        return logs + power * factor(rows), rows

    power, stages = 0.0, MOST_STAGES // 50 if cloud.lineage.collapsed else MOST_STAGES
    for stage in range(1, stages + 1):
        logs = factor(cloud.rows)
        share = 1.0 if stage == stages else _share_to_take(cloud, logs, 1 - power)
        weighed = cloud.weighed(share * (1 - power) * logs)
        assert weighed is not None
        power += share * (1 - power)
        cloud = _refreshed(source, weighed, posterior if share == 1 else functools.partial(partway, power), stream)
        if share == 1:
            break
    return cloud


def enlarged(source: Source, cloud: Cloud, stream: Stream) -> Cloud:
    """The same posterior in as many particles as the stream has room for, which are not mere copies."""
    return _refreshed(source, cloud, source.posterior(), stream)


@quiet
def _share_to_take(cloud: Cloud, logs: Array, remaining: float) -> float:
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
def _refreshed(source: Source, cloud: Cloud, target: Target, stream: Stream) -> Cloud:
    """Resampled and moved, with the far tails guarded."""
    guards = Guards.of(cloud)
    copies = cloud.tilted(guards.log_boost(cloud.rows)).resampled(stream.fraction(), stream.size)
    moved = mixed(source, target, guards, copies, stream.generator())
    moved = moved.surveyed(source.layout, doubts.collapse_below(len(moved)), mixed=True)
    # A shift means that the moves found probability which the weights had missed, and so has the evidence.
    (before, old_variances), (after, variances) = cloud.moments(), moved.moments()
    noise = max(cloud.lineage.current, 0) + 2 * (cloud.concentration + moved.concentration)
    surprising = np.square(after - before) > SURPRISE**2 * noise * np.maximum(old_variances, variances)
    return moved.as_collapsed() if surprising.any() else moved
