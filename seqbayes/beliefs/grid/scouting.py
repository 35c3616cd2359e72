"""Looking for mass that a lattice has left out: a survey of the whole prior, and a climb up each rival mode."""

import functools
import math

import numpy as np

from seqbayes.arrays import Array
from seqbayes.beliefs.grid.layout import Spacing, build, curvature
from seqbayes.beliefs.grid.target import Target
from seqbayes.beliefs.lattice import Axis, Lattice
from seqbayes.dist.law import quiet

SURVEY_CELLS = {1: 500, 2: 30, 3: 13}
"""On each axis. They are updated with every row, so they cost about as much as a small lattice."""

_SURVEY_REACH = 60.0  # prior widths
_RIVALS = 12  # crests taken from each lattice
_CLIMB_STEPS = 80
_TOWARD_THE_TOP = np.array([0.0, 1 / 256, 1 / 32, 1 / 8, 1 / 4, 1 / 2, 3 / 4])


def survey(target: Target, cells: int, reach: float = _SURVEY_REACH) -> Lattice:
    """A lattice that is finest where the priors are, and reaches far beyond; to the horizon if they are improper."""
    spacings = []
    for prior, (centre, width), ends in zip(target.priors, target.spans, target.horizon(target.support), strict=True):
        far = width * reach if prior.proper else math.inf
        low, high = np.clip([centre - far, centre + far], *ends).tolist()
        # The odd factor keeps cells off the round numbers at which models have their special cases.
        spacings.append(Spacing(low, high, cells, min(max(centre + 0.0137 * width, low), high), 2 * width))
    size = len(spacings)
    return build(target.support, np.zeros(size), np.eye(size), spacings)


def values_at(lattice: Lattice, index: "Array | tuple[Array, ...] | list[Array]") -> Array:
    """A row of values for each unknown."""
    return np.array(np.broadcast_arrays(*lattice.values(list(index)).values()))


def index_of(lattice: Lattice, values: Array) -> Array:
    return np.array(np.broadcast_arrays(*lattice.index(dict(zip(lattice.names, values, strict=True)))))


def is_inside(lattice: Lattice, index: Array) -> Array:
    return np.asarray(((index > -0.5) & (index < np.array(lattice.shape)[:, None] - 0.5)).all(axis=0))


def crests(lattice: Lattice, logs: Array, curvatures: list[Array] | None = None) -> Array:
    """The values at the highest few cells that are above their neighbours along every axis."""
    tops = functools.reduce(np.logical_and, (curvature(logs, axis)[1] for axis in range(logs.ndim)))
    (found,) = np.nonzero(tops.ravel())
    best = found[np.argsort(-logs.ravel()[found], kind="stable")[:_RIVALS]]
    return values_at(lattice, np.unravel_index(best, lattice.shape))


@quiet
def rival_modes(target: Target, axes: tuple[Axis, ...], starts: Array, top: Array) -> tuple[Array, Array, Array]:
    """The modes above those starts that a valley parts from the top: their values, log masses and widths."""
    chart = Lattice.chart(axes)

    def height(u: Array) -> Array:
        return np.fmax(target.log_mass(chart, list(u)), -np.inf)

    u, summit = index_of(chart, starts), index_of(chart, top)
    u = u[:, np.isfinite(u).all(axis=0)]
    path = height(u[..., None] + (summit - u)[..., None] * _TOWARD_THE_TOP)
    u = u[:, (np.diff(path) < -0.01 - 1e-9 * np.abs(path[:, 1:])).any(axis=1)]
    widths = np.abs(u - summit) / 64 + 1e-9 * np.abs(u) + 1e-300
    logs, (climbing,) = np.zeros(u.shape[1]), np.indices(u.shape[1:])
    size = len(axes)
    compass = np.hstack([np.zeros((size, 1)), np.eye(size), -np.eye(size)])
    for _ in range(_CLIMB_STEPS):
        if not len(climbing):
            break
        trials = u[:, climbing, None] + widths[:, climbing, None] * compass[:, None, :]
        heights = height(trials)
        here, ahead, behind = heights[:, 0], heights[:, 1 : 1 + size].T, heights[:, 1 + size :].T
        rising, bent = np.maximum(ahead, behind) > here, 2 * here - ahead - behind
        sharp, blunt = ~rising & ~(bent < 1), bent < 0.1
        best = heights.argmax(axis=1)
        u[:, climbing], logs[climbing] = trials[:, np.arange(len(best)), best], heights.max(axis=1)
        widths[:, climbing] *= np.where(sharp, 0.3, np.where(blunt, 2.0, np.where(rising & (bent > 4), 1.2, 1.0)))
        climbing = climbing[(sharp | blunt).any(axis=0) | (logs[climbing] > here + 0.1)]
    found = np.isfinite(logs) & np.isfinite(u).all(axis=0)
    return values_at(chart, u[:, found]), (logs + np.log(3 * widths).sum(axis=0))[found], widths[:, found]
