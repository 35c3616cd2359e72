"""Defensive samples: a few particles in the far tails, which hold little probability but can decide a later answer.

Space is cut into shells by distance from the cloud's mean. A shell too faint to earn particles has its density boosted
while they are resampled and moved, and the weights then undo the boost (umbrella sampling). So a faint second mode
keeps some dozens of light particles, where it would have had one or none.
"""

import math
from typing import Self

import attrs
import numpy as np

from seqbayes.arrays import Array
from seqbayes.filters.particle import thresholds
from seqbayes.filters.particle.cloud import Cloud
from seqbayes.filters.particle.thresholds import DEFENSIVE_SHARE, EDGE_RATIO, FIRST_EDGE, MOST_COPIES, SHELLS

# A shell is taken to hold at least what a normal would, lest a mass that is low by chance draw in the whole cloud.
_NORMAL_MASSES = np.array([0, *(math.erfc(FIRST_EDGE * EDGE_RATIO**k / math.sqrt(2)) for k in range(SHELLS - 1))])


@attrs.frozen(eq=False)
class DefensiveSamples:
    centre: Array
    sds: Array
    log_boosts: Array
    """For each shell."""

    @classmethod
    def of(cls, cloud: Cloud) -> Self:
        weights, (means, variances) = cloud.weights, cloud.moments()
        centre, sds = means[:, None], np.sqrt(variances)[:, None]
        if len(cloud.rows) > thresholds.MOST_DEFENDED:
            return cls(centre, sds, np.zeros(SHELLS))
        distances = _distances(cloud.rows, centre, sds)
        shells = _shells(distances)
        masses, squares, pulls = (np.bincount(shells, w, SHELLS) for w in (weights, weights**2, weights * distances**2))
        held = masses > thresholds.FAINTEST
        masses, squares, pulls = masses[held], squares[held], pulls[held]
        wanted = thresholds.SHELL_SHARE + thresholds.VARIANCE_SHARE * pulls / (pulls.sum() or 1)
        extras = np.maximum(np.minimum(wanted, MOST_COPIES * masses**2 / squares / len(cloud)) - masses, 0)
        extras *= DEFENSIVE_SHARE / max(DEFENSIVE_SHARE, extras.sum())
        # Boosts come from a fixed ladder, which rounding cannot sway.
        log_boosts = np.round(8 * np.log1p(extras / np.maximum(masses, _NORMAL_MASSES[held]))) / 8
        # An empty shell is boosted like the one inside it, so that moves can reach farther next time.
        return cls(centre, sds, np.r_[0, log_boosts][held.cumsum()])

    def log_boost(self, rows: Array) -> Array:
        return np.asarray(self.log_boosts[_shells(_distances(rows, self.centre, self.sds))])


def _distances(rows: Array, centre: Array, sds: Array) -> Array:
    """In sds, of the unknown that is farthest out. One that does not vary is never far."""
    return np.asarray(np.fmax.reduce(np.abs(rows - centre) / sds, initial=0.0))


def _shells(distances: Array) -> Array:
    return np.asarray(np.clip(np.log(distances / FIRST_EDGE) / np.log(EDGE_RATIO) + 1, 0, SHELLS - 1), np.intp)
