"""What to tell the user when the particles fall short."""

import math

import numpy as np

from seqbayes.errors import ImpossibleObservationError
from seqbayes.expr import Scope
from seqbayes.filters.particle.cloud import Cloud, Layout
from seqbayes.filters.particle.thresholds import POOR_PROPOSAL_BELOW, WARN_BELOW, WARN_MOVING_BELOW
from seqbayes.filters.protocol import USUAL
from seqbayes.likelihoods import Likelihood


def about_genealogy(cloud: Cloud, layout: Layout, asked: int, *, still: bool) -> str | None:
    genealogy, names = cloud.genealogy, layout.names
    if genealogy.collapsed and still:
        return (
            "the particles could not follow the posterior, so results from here on may be wrong. "
            f"Check for an outlier or a prior that conflicts with the data; or use more particles{layout.or_a_grid}."
        )
    if genealogy.collapsed:
        return (
            "the particles collapsed onto a handful of ancestors, so results from here on may be wrong. "
            "Check for an outlier or a sudden shift (StudentT and Jump allow for those); give an unknown that stays "
            f"still a small RandomWalk, or its process an sd; or use more particles{layout.or_a_grid}."
        )
    enough = min(WARN_BELOW, len(cloud) / 20) if still or asked < USUAL.particles else WARN_MOVING_BELOW
    if genealogy.independent >= enough:
        return None
    about = f" of {names[genealogy.worst]}" if genealogy.worst < len(names) else ""
    wear = " An unknown that stays still wears down unless given a RandomWalk, or its process an sd."
    remedy = "" if still or len(names) == 1 else wear
    return (
        f"the particles are worth too few independent draws{about}, so estimates are rough. "
        f"Use more particles{layout.or_a_grid}.{remedy}"
    )


def about_proposal(cloud: Cloud) -> str | None:
    """The mean of the raw importance weights must be 1, since the prior integrates to that."""
    if cloud.concentration * min(POOR_PROPOSAL_BELOW, len(cloud) / 20) > 1:
        return "the proposal is so unlike the prior that a few particles hold all the weight. Bring it closer."
    if abs(cloud.log_evidence) > 5 * math.sqrt(max(cloud.concentration - 1 / len(cloud), 0)) + 1e-3:
        return "the proposal misses part of the prior, so results may be wrong. Widen it to cover all of the prior."
    return None


def impossible(likelihood: Likelihood, scope: Scope, layout: Layout) -> ImpossibleObservationError:
    """The error for a likelihood that is zero at every particle, which names the row that ended the last of them."""
    alive, row = np.array(True), 0
    for row in range(len(likelihood)):
        alive = alive & (likelihood.take(slice(row, row + 1)).log_rows(scope) > -np.inf)
        if not alive.any():
            break
    return ImpossibleObservationError(
        f"observing {likelihood.describe(row)} is impossible for every particle. "
        f"Correct the value or widen the model; if it is only very unlikely, use more particles{layout.or_a_grid}.",
        row,
    )
