"""Whether Newton's method ended on a maximum, and if not, why not: a bound, an edge, an endless slope or a ridge."""

import math

import numpy as np

from seqbayes.arrays import Array
from seqbayes.errors import AccuracyWarning, ModelError
from seqbayes.inference.objective import Objective
from seqbayes.numerics.newton import Quadratic

_THINNEST_RIDGE = 1e-12  # breadth over length: past this, only rounding tells one end from the other
_HAIR = 1e-3
_REACH = 10.0 ** np.arange(-1, 13)


def check_maximum(objective: Objective, top: Quadratic) -> list[AccuracyWarning]:
    """Raise, with the reason, unless the density falls away on every side. A corner is only worth a warning."""
    _, breadths, directions = np.linalg.svd(np.nan_to_num(top.root / np.linalg.norm(top.root, axis=0)))
    is_thin = breadths[-1] < _THINNEST_RIDGE
    limits = [objective.is_at_limit(index, top.point) for index in range(len(objective.axes))]
    if top.is_peak and not is_thin and not any(limits):
        return []
    what = "the posterior" if objective.with_priors else "the likelihood"
    remedy = "Add data, or give proper priors" + ("." if objective.with_priors else ' and use method="map".')
    _refuse_one_unknown(objective, top, limits, what, remedy)
    loadings = np.abs(directions[0])
    names = " and ".join(f'"{a.name}"' for a, w in zip(objective.axes, loadings, strict=True) if w > loadings.max() / 5)
    near, beyond = (top.height - objective.height(top.point + k * np.r_[top.frame, -top.frame]) for k in (1, 4))
    # Far enough along any ridge the arithmetic overflows too. A real support edge is within a hair of the top.
    units = np.where(
        [math.isinf(axis.low) and math.isinf(axis.high) for axis in objective.axes], np.abs(top.point), 1.0
    )
    is_short = (np.abs(top.frame) <= _HAIR * units).all(axis=1)
    drops, has_edge = near.reshape(2, -1), (np.isinf(beyond).reshape(2, -1) & is_short).any()
    is_lopsided = (drops.min(axis=0) < drops.max(axis=0) / 100).any() and not has_edge
    is_endless = top.point.any() and _holds_up(objective, top, np.outer([1, 10], top.point))
    if any(limits) or (not is_thin and (is_lopsided or is_endless)):
        raise ModelError(f"{what} has no maximum: it never falls, however far {names} may go. {remedy}")
    if has_edge and not is_thin:
        raise ModelError(
            f"{what} is highest on a bound of {names}, past which it is zero, so it has no smooth maximum. "
            "Use a belief such as Grid, which needs none."
        )
    keeps_falling = (np.isfinite(beyond) & (beyond > 2.5 * near) & (near > 0)).all()
    is_corner = (
        keeps_falling and top.misfit < math.inf and np.linalg.eigvalsh(top.sharpening)[0] > -top.curvature.max() / 5
    )
    if not is_corner or is_thin:
        raise ModelError(f"{what} has a flat ridge along {names}, so no one maximum. {remedy} Or fix an unknown.")
    return [
        AccuracyWarning(f"{what} has a corner at its maximum, so its curvature means little. Take the sds from a Grid.")
    ]


def _holds_up(objective: Objective, top: Quadratic, steps: Array) -> bool:
    """Whether the density is as high after each of the steps that stays in range."""
    points = top.point + steps
    return bool(
        (objective.height(points[objective.allows(points)]) > top.height - 1e-7 - 1e-11 * abs(top.height)).all()
    )


def _refuse_one_unknown(objective: Objective, top: Quadratic, limits: list[int], what: str, remedy: str) -> None:
    """Raise if a single unknown can go all the way to one end of its range, or to both, at no cost."""
    lines = np.eye(len(objective.axes))
    ends = [[_holds_up(objective, top, np.outer(sign * _REACH, line)) for sign in (-1, 1)] for line in lines]
    for axis, (down, up), limit in zip(objective.axes, ends, limits, strict=True):
        if down and up and not any(limits):
            raise ModelError(f'{what} is flat in "{axis.name}", so it has no maximum: nothing settles it. {remedy}')
        bound = axis.low if limit < 0 or (down and not limit) else axis.high if limit or up else math.inf
        if math.isfinite(bound):
            raise ModelError(
                f'{what} has no maximum inside the range of "{axis.name}": it is highest on the bound, at {bound:g}. '
                "Add data, or use a belief such as Grid, which needs no maximum."
            )
