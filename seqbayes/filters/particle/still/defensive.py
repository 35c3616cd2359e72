"""Spend a few particles on the far tails, which hold little probability but can decide an sd, or the future.

Space is cut into shells by distance from the cloud's mean. A shell too faint to earn particles has its density boosted
while they are resampled and moved, and the weights then undo the boost (umbrella sampling). So a faint second mode
keeps some dozens of light particles, where it would have had one or none.
"""

import math
from typing import Self

import attrs
import numpy as np

from seqbayes.arrays import Array
from seqbayes.filters.particle.cloud import Cloud

FIRST_EDGE, EDGE_RATIO, SHELLS = 2.5, 1.4, 24  # in sds; the last shell is all that lies beyond some 4,000
SHELL_SHARE = 0.02  # of the particles, for each faint shell
VARIANCE_SHARE = 0.25  # more of them, shared among the shells as the variance is
ALL_SHARE = 0.3  # the most for all guards together, which are nearly weightless
MOST_COPIES = 8  # of a particle: a shell's mass is barely known from one or two, so its guard grows by stages
MOST_UNKNOWNS = 2  # with more, moves are too slow to even out the shells, and guards drain the tails of a funnel
FAINTEST = 1e-12  # a shell with less probability than this is let go

# A shell is taken to hold at least what a normal would, lest a mass that is low by chance draw in the whole cloud.
_NORMAL_MASSES = np.array([0, *(math.erfc(FIRST_EDGE * EDGE_RATIO**k / math.sqrt(2)) for k in range(SHELLS - 1))])


@attrs.frozen(eq=False)
class Guards:
    centre: Array
    sds: Array
    log_boosts: Array
    """For each shell."""

    @classmethod
    def of(cls, cloud: Cloud) -> Self:
        weights, (means, variances) = cloud.weights, cloud.moments()
        centre, sds = means[:, None], np.sqrt(variances)[:, None]
        if len(cloud.rows) > MOST_UNKNOWNS:
            return cls(centre, sds, np.zeros(SHELLS))
        distances = _distances(cloud.rows, centre, sds)
        shells = _shells(distances)
        masses, squares, pulls = (np.bincount(shells, w, SHELLS) for w in (weights, weights**2, weights * distances**2))
        held = masses > FAINTEST
        masses, squares, pulls = masses[held], squares[held], pulls[held]
        wanted = SHELL_SHARE + VARIANCE_SHARE * pulls / (pulls.sum() or 1)
        extras = np.maximum(np.minimum(wanted, MOST_COPIES * masses**2 / squares / len(cloud)) - masses, 0)
        extras *= ALL_SHARE / max(ALL_SHARE, extras.sum())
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
