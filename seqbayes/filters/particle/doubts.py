"""How few effective particles are too few, and what to tell the user then.

Someone who asks for few particles has accepted their error, so the limits shrink with the cloud.
"""

import math

import numpy as np

from seqbayes.errors import ImpossibleObservationError
from seqbayes.expr import Scope
from seqbayes.filters.particle.cloud import Cloud
from seqbayes.filters.particle.sizes import DEFAULT
from seqbayes.likelihoods import Likelihood


def retry_below(size: int) -> float:
    """Effective particles, under which the latest move is made again with more."""
    return size / 10 if size < DEFAULT else 700


def warn_below(size: int, least: int) -> float:
    """Independent draws, under which a mean or an sd is uncertain by more than 0.07 sd.

    A cloud that has grown eightfold and is still poor will stay so for many rows, so it is held to 0.045 sd.
    """
    return 500 if size >= 8 * least else min(200, size / 20)


def collapse_below(size: int) -> float:
    """Effective families, under which they cannot even tell their own error."""
    return min(30, max(1.5, size / 100))


def about_lineage(cloud: Cloud, names: tuple[str, ...], least: int, *, still: bool) -> str | None:
    lineage = cloud.lineage
    if lineage.collapsed and still:
        return (
            "the particles could not follow the posterior, so results from here on may be wrong. "
            "Check for an outlier or a prior that conflicts with the data; or use more particles, or a Grid."
        )
    if lineage.collapsed:
        return (
            "the particles collapsed onto a handful of ancestors, so results from here on may be wrong. "
            "Check for an outlier or a sudden shift (StudentT and Jump allow for those); give an unknown that stays "
            "still a small RandomWalk; or use more particles, or a Grid."
        )
    if lineage.independent >= warn_below(len(cloud), least):
        return None
    about = f" of {names[lineage.worst]}" if lineage.worst < len(names) else ""
    remedy = "" if still or len(names) == 1 else " An unknown that stays still wears down unless given a RandomWalk."
    return (
        f"the particles are worth too few independent draws{about}, so estimates are rough. "
        f"Use more particles, or a Grid.{remedy}"
    )


def about_proposal(cloud: Cloud) -> str | None:
    """The mean of the raw importance weights must be 1, since the prior integrates to that."""
    if cloud.concentration * min(50, len(cloud) / 20) > 1:
        return "the proposal is so unlike the prior that a few particles hold all the weight. Bring it closer."
    if abs(cloud.log_evidence) > 5 * math.sqrt(max(cloud.concentration - 1 / len(cloud), 0)) + 1e-3:
        return "the proposal misses part of the prior, so results may be wrong. Widen it to cover all of the prior."
    return None


def impossible(likelihood: Likelihood, scope: Scope) -> ImpossibleObservationError:
    """The error for a likelihood that is zero at every particle, which names the row that ended the last of them."""
    alive, row = np.array(True), 0
    for row in range(len(likelihood)):
        alive = alive & (likelihood.take(slice(row, row + 1)).log_rows(scope) > -np.inf)
        if not alive.any():
            break
    return ImpossibleObservationError(
        f"observing {likelihood.describe(row)} is impossible for every particle. "
        "Correct the value or widen the model; if it is only very unlikely, use more particles, or a Grid.",
        row,
    )
