"""Watch for a mode that no particle holds, which heavy-tailed readings can raise far from the cloud.

Probes are points scattered 5 to 1,000 sds out. They have no weight, but every observation is scored at them too. When
one has made up half of its distance behind the cloud, new probes are sent, and climb. If they find a density well above
that at any particle, the cloud is in the wrong place.
"""

import math
from typing import Self

import attrs
import numpy as np

from seqbayes.arrays import Array, quiet
from seqbayes.errors import SeqbayesError
from seqbayes.filters.particle.cloud import Cloud
from seqbayes.filters.particle.still.metropolis import Chains
from seqbayes.filters.particle.still.target import Target
from seqbayes.filters.particle.thresholds import CLIMBS, FARTHEST, HIGHER, NEAREST, PROBES
from seqbayes.likelihoods import Likelihood


@attrs.frozen(eq=False)
class Probes:
    rows: Array
    slack: Array
    """The nats that each may gain on the cloud before a closer look is due."""

    @classmethod
    @quiet
    def sent(cls, target: Target, cloud: Cloud, rng: np.random.Generator, *, climb: bool) -> Self:
        chosen = cloud.resampled(rng.random(), PROBES)
        chains = Chains(target, target.posterior(), chosen.rows, chosen.weights, rng)
        nearest = NEAREST * math.sqrt(len(cloud.rows))
        points = rng.standard_normal(chosen.rows.shape)
        distances = nearest * (FARTHEST / NEAREST) ** rng.random(PROBES)
        points *= distances / np.linalg.norm(points, axis=0)
        try:
            logs, rows = chains.evaluate(points)
            for _ in range(CLIMBS * climb):
                tried = points + rng.standard_normal(points.shape) * distances * 10 ** rng.uniform(-3, -1, PROBES)
                found, places = chains.evaluate(tried)
                up = (found > logs) & (np.linalg.norm(tried, axis=0) > nearest)
                points, logs, rows = np.where(up, tried, points), np.where(up, found, logs), np.where(up, places, rows)
        except SeqbayesError:  # the model need not make sense that far out
            return cls._idle(cloud)
        return cls(rows, np.nan_to_num(chains.logs.max() + HIGHER - logs, nan=np.inf, posinf=np.inf) / 2)

    @classmethod
    def _idle(cls, cloud: Cloud) -> Self:
        return cls(cloud.rows[:, [cloud.log_weights.argmax()]], np.full(1, np.inf))

    @property
    def are_ahead(self) -> bool:
        return bool((self.slack < 0).any())

    @quiet
    def after(self, likelihood: Likelihood, target: Target, before: Cloud, cloud: Cloud) -> Self:
        """With the likelihood scored, which took the particles from one cloud to the other."""
        try:
            logs = likelihood.log_value(target.scope(self.rows))
        except SeqbayesError:
            return self._idle(cloud)
        return attrs.evolve(self, slack=self.slack + (cloud.log_evidence - before.log_evidence) - logs)
