"""Watch for a mode that no particle holds, which heavy-tailed readings can raise far from the cloud.

Probes are points scattered 5 to 1,000 sds out. They have no weight, but every observation is scored at them too. When
one has made up half of its distance behind the cloud, new probes are sent, and climb. If they find a place that may
matter, importance draws are made around it and the cloud together. If the cloud cannot be mended from those, and the
place is far denser than any particle, the cloud is lost.
"""

import math
from typing import Self

import attrs
import numpy as np

from seqbayes.arrays import Array, quiet
from seqbayes.errors import SeqbayesError
from seqbayes.filters.particle import sizes, thresholds
from seqbayes.filters.particle.cloud import Cloud
from seqbayes.filters.particle.drawing import Stream
from seqbayes.filters.particle.still.bridge import importance_draws
from seqbayes.filters.particle.still.metropolis import Chains
from seqbayes.filters.particle.still.patches import Patches
from seqbayes.filters.particle.still.summits import missed_summit
from seqbayes.filters.particle.still.target import Target
from seqbayes.filters.particle.still.tempering import resample_move, with_integral
from seqbayes.filters.particle.thresholds import CLIMBS, FARTHEST, HIGHER, MATTERS, NEAREST, PROBES, RIVALS, WATCHED
from seqbayes.likelihoods import Likelihood


def _stakes(points: Array, log_densities: Array) -> Array:
    """Nats by which a mode at each probe would matter. One no denser than an exponential tail does not."""
    squares = np.square(points).sum(axis=0)
    return np.asarray(np.fmax(log_densities + np.minimum(np.log(squares) + MATTERS, np.sqrt(squares)), -np.inf))


@attrs.frozen(eq=False)
class Probes:
    rows: Array
    slack: Array
    """The nats that each may gain on the cloud before a closer look is due."""

    @classmethod
    @quiet
    def sent(
        cls, target: Target, cloud: Cloud, rng: np.random.Generator, leads: Array | None, *, doubted: bool
    ) -> tuple[Self, Cloud | None]:
        """The probes; and importance draws, whose evidence is the posterior's integral, if the cloud is in doubt.

        Leads are earlier probes that have got ahead. They go on from where they are, and all the probes climb.
        """
        chosen = cloud.resampled(rng.random(), PROBES)
        chains = Chains(target, target.posterior(), chosen.rows, chosen.weights, rng, thresholds.STRETCH_BIAS)
        nearest = NEAREST * math.sqrt(len(cloud.rows))
        points = rng.standard_normal(chosen.rows.shape)
        distances = nearest * (FARTHEST / NEAREST) ** rng.random(PROBES)
        points *= distances / np.linalg.norm(points, axis=0)
        if leads is not None:
            points[:, : leads.shape[1]] = chains.whitening.points(leads, rng)
        peak, draws = chains.logs.max(), None
        try:
            logs, rows = chains.evaluate(points)
            for _ in range(CLIMBS * (doubted or leads is not None or (_stakes(points, logs - peak) > 0).any())):
                tried = points + rng.standard_normal(points.shape) * distances * 10 ** rng.uniform(-3, -1, PROBES)
                found, places = chains.evaluate(tried)
                up = (found > logs) & (np.linalg.norm(tried, axis=0) > nearest)
                points, logs, rows = np.where(up, tried, points), np.where(up, found, logs), np.where(up, places, rows)
            stakes = _stakes(points, logs - peak)
            rivals = np.argsort(-stakes)[: min(RIVALS, np.count_nonzero(stakes > 0))]
            if len(rivals) or doubted:
                scales = np.r_[thresholds.RIVAL_SCALES, np.ones(len(rivals))]
                centres = np.pad(points[:, rivals].T, ((len(scales) - len(rivals), 0), (0, 0)))
                log_weights, places = importance_draws(chains, Patches.round(centres, scales), thresholds.RIVAL_DRAWS)
                draws = Cloud.of(places).weighed(log_weights)
        except SeqbayesError:  # the model need not make sense that far out
            return cls.idle(cloud), None
        slack = np.nan_to_num(peak + HIGHER - logs, nan=np.inf, posinf=np.inf) / 2
        return cls(rows, np.minimum(slack, np.fmax(WATCHED, -stakes))), draws

    @classmethod
    def idle(cls, cloud: Cloud) -> Self:
        return cls(cloud.rows[:, [cloud.log_weights.argmax()]], np.full(1, np.inf))

    @property
    def are_ahead(self) -> bool:
        return bool((self.slack < 0).any())

    @property
    def leads(self) -> Array | None:
        return self.rows[:, np.argsort(self.slack)[: min(RIVALS, np.sum(self.slack < 0))]] if self.are_ahead else None

    @quiet
    def after(self, likelihood: Likelihood, target: Target, before: Cloud, cloud: Cloud) -> Self:
        """With the likelihood scored, which took the particles from one cloud to the other."""
        try:
            logs = likelihood.log_value(target.scope(self.rows))
        except SeqbayesError:
            return self.idle(cloud)
        return attrs.evolve(self, slack=self.slack + (cloud.log_evidence - before.log_evidence) - logs)


def probed(
    target: Target, start: Cloud, later: Target, cloud: Cloud, stream: Stream, leads: Array | None
) -> tuple[Cloud, Probes]:
    """New probes after an update, and the cloud as they leave it: as it was, mended, or lost."""
    if start.genealogy.collapsed:
        return cloud, Probes.idle(cloud)
    cloud, probes = _probed_around(target, start, later, cloud, stream, leads)
    rng = attrs.evolve(stream).generator()  # from a copy of the stream, so that no later draw depends on the search
    if cloud.genealogy.collapsed or (summit := missed_summit(later, cloud, rng)) is None:
        return cloud, probes
    row, slack = summit
    if slack < 0:
        return cloud.as_collapsed(), probes
    return cloud, Probes(np.hstack([probes.rows, row]), np.append(probes.slack, slack))


def _probed_around(
    target: Target, start: Cloud, later: Target, cloud: Cloud, stream: Stream, leads: Array | None
) -> tuple[Cloud, Probes]:
    # Draws from the priors have no defensive samples, so nothing watches the gap between them and the probes.
    exposed = not target.history.newest and len(cloud.rows) <= thresholds.MOST_DEFENDED and len(cloud) >= sizes.DEFAULT
    doubted = exposed or cloud.genealogy.collapsed
    probes, draws = Probes.sent(later, cloud, stream.generator(), leads, doubted=doubted)
    if draws is None or draws.concentration * thresholds.TRUSTED_DRAWS > 1 or target.proposal:
        is_astray = leads is not None and draws is not None and cloud.shortfall(draws) > thresholds.ASTRAY
        return cloud.as_collapsed() if probes.are_ahead or is_astray else cloud, probes
    variance = cloud.concentration + 1 / draws.assessed(later.layout).genealogy.independent
    shortfall = _with_inner(cloud, later).shortfall(_with_inner(draws, later))
    if cloud.genealogy.collapsed or shortfall > thresholds.MISPLACED + 2 * math.sqrt(variance):
        error = float(draws.error(draws.concentration))
        draws = with_integral(draws, draws.log_evidence, error, target, start, stream.generator())
        if not math.isfinite(draws.genealogy.settled):
            return cloud.as_collapsed(), probes
        cloud = resample_move(later, draws, later.posterior(), stream)
    return cloud, attrs.evolve(probes, slack=np.where(probes.slack < 0, WATCHED, probes.slack))


def _with_inner(cloud: Cloud, target: Target) -> Cloud:
    """With a row for each unknown that was integrated out: an sd above its mean and an sd below, by turns."""
    if (moments := target.history.inner_moments(target.scope((cloud := cloud.without_dead()).rows))) is None:
        return cloud
    return attrs.evolve(cloud, rows=np.vstack([cloud.rows, moments[0] + moments[1] * (-1) ** np.arange(len(cloud))]))
