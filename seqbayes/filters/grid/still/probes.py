"""Looking for mass that a lattice has left out: a survey of the whole prior, and a climb up each rival mode."""

import functools
import math
from collections.abc import Iterator

import attrs
import numpy as np

from seqbayes.arrays import Array, Numbers, quiet
from seqbayes.filters.grid.still import thresholds
from seqbayes.filters.grid.still.layout import Spacing, build, curvature
from seqbayes.filters.grid.still.target import Target
from seqbayes.numerics.lattice import Axis, Lattice

_TOWARD_THE_TOP = np.array([0.0, 1 / 256, 1 / 32, 1 / 8, 1 / 4, 1 / 2, 3 / 4, 1])


def survey(target: Target, cells: int, reach: float = thresholds.SURVEY_REACH) -> Lattice:
    """A lattice that is finest where the priors are, and reaches far beyond: to the limits if they are improper."""
    spacings, limits = [], target.limits(target.support).tolist()
    for prior, (centre, width), (least, most) in zip(target.priors, target.spans, limits, strict=True):
        far = width * reach if prior.proper else math.inf
        low, high = (min(max(end, least), most) for end in (centre - far, centre + far))
        # The odd factor keeps cells off the round numbers at which models have their special cases.
        spacings.append(Spacing(low, high, cells, min(max(centre + 0.0137 * width, low), high), 2 * width))
    return _survey(target.support, tuple(spacings))


_survey = functools.lru_cache(maxsize=4)(build)  # every placement begins with the same one


def heaviest(logs: Array) -> Array:
    """The index of the heaviest cell, as a column."""
    return np.array(np.unravel_index([np.argmax(logs)], logs.shape), float)


def is_inside(lattice: Lattice, index: Array) -> Array:
    return np.asarray(((index > -0.5) & (index < np.array(lattice.shape)[:, None] - 0.5)).all(axis=0))


def local_maxima(lattice: Lattice, logs: Array) -> Array:
    """The values at the highest few cells that are above their neighbours along every axis."""
    tops = functools.reduce(np.logical_and, (curvature(logs, axis)[1] for axis in range(logs.ndim)))
    return lattice.values_at(np.nonzero(_highest_few(logs, tops)))


@quiet
def maxima_in_line(target: Target, survey: Lattice, lattice: Lattice, top: Array) -> Array:
    """The local maxima on lines through the top cell in each of a lattice's directions, as far as the survey goes.

    Where one unknown is far sharper than the survey, this is how a second mode of another is seen.
    """
    chart, mode = Lattice.chart(lattice.transforms), np.array(lattice.coordinates(top))
    spread = survey.values_at(np.linspace(0, np.array(survey.shape) - 1, thresholds.LINE_POINTS).T)
    lines = mode[..., None] + lattice.shear[..., None] * (chart.index_of(spread) - mode)
    logs = target.log_mass(chart, lines)
    return chart.values_at(lines[:, _highest_few(logs, curvature(logs, 1)[1])])


def _highest_few(logs: Array, tops: Array) -> Array:
    """The mask of maxima, less all but the highest few."""
    (found,) = np.nonzero(tops.ravel())
    tops.flat[found[np.argsort(-logs.ravel()[found], kind="stable")[thresholds.RIVALS :]]] = False
    return tops


@quiet
def rival_modes(target: Target, lattice: Lattice, starts: Array, top: Array) -> tuple[Array, Array, Array]:
    """The modes above those starts that a valley parts from the top: their values, log masses and widths.

    They are climbed along the lattice's own directions, since a rival is likely to lie on the same ridge.
    """
    chart = attrs.evolve(Lattice.chart(lattice.transforms), shear=lattice.shear)
    u, mode = chart.index_of(starts), chart.index_of(top)
    u = u[:, np.isfinite(u).all(axis=0)]
    widths, logs = np.abs(u - mode) / 16 + 1e-9 * np.abs(u) + 1e-300, np.zeros(u.shape[1])
    rival, hopeful = np.ones((2, len(logs)), bool)
    for steps in thresholds.RIVAL_STEPS:
        (active,) = np.nonzero(rival & hopeful)
        if not len(active):
            break
        way = u[:, active, None] + (mode - u[:, active])[..., None] * _TOWARD_THE_TOP
        path = np.fmax(target.log_mass(chart, way), -np.inf)
        falls = path.min(axis=1) < path[:, 0] - 0.01 - 1e-9 * np.abs(path[:, 0])
        rival[active] = parted = falls & ~_is_on_the_peak(path)
        if not parted.any():
            break
        active, path = active[parted], path[parted]
        u[:, active], logs[active], narrower = climb(target, chart, u[:, active], widths[:, active], steps)
        # One that is neither closing in on a sharp peak nor catching up with the top is near enough to its own.
        closing_in = (narrower < widths[:, active] / 30).any(axis=0)
        hopeful[active] = closing_in | (4 * (logs[active] - path[:, 0]) > path[:, -1] - logs[active] - 50)
        widths[:, active] = narrower
    found = rival & np.isfinite(logs) & np.isfinite(u).all(axis=0)
    return chart.values_at(u[:, found]), (logs + np.log(3 * widths).sum(axis=0))[found], widths[:, found]


def _is_on_the_peak(path: Array) -> Array:
    """Whether each start is above the top cell only as its peak is. The way down from the foot of a spike would sag."""
    rise = path[:, :1] - path[:, -1:]
    chord = path[:, :1] - rise * _TOWARD_THE_TOP
    return np.asarray(((rise < thresholds.ABOVE_THE_TOP) & (path > chord - 1e-3)).all(axis=1))


@quiet
def climb(target: Target, chart: Lattice, u: Array, widths: Array, steps: int) -> tuple[Array, Array, Array]:
    """A compass search from each column of coordinates: the peaks, their log densities, and about their sds."""
    size, count = u.shape
    u, widths, logs, climbing = u.copy(), widths.copy(), np.zeros(count), np.arange(count)
    compass = np.hstack([np.zeros((size, 1)), np.eye(size), -np.eye(size)])
    for _ in range(steps):
        if not len(climbing):
            break
        trials = u[:, climbing, None] + widths[:, climbing, None] * compass[:, None, :]
        heights = np.fmax(target.log_mass(chart, trials), -np.inf)
        here, ahead, behind = heights[:, 0], heights[:, 1 : 1 + size].T, heights[:, 1 + size :].T
        rising, bent = np.maximum(ahead, behind) > here, 2 * here - ahead - behind
        sharp, blunt = ~rising & ~(bent < 1), bent < 0.1
        u[:, climbing], logs[climbing] = trials[:, np.arange(len(here)), heights.argmax(axis=1)], heights.max(axis=1)
        widths[:, climbing] *= np.where(sharp, 0.3, np.where(blunt, 2.0, np.where(rising & (bent > 4), 1.2, 1.0)))
        climbing = climbing[(sharp | blunt).any(axis=0) | (logs[climbing] > here + 0.1)]
    return u, logs, widths


@quiet
def around_mode(target: Target, lattice: Lattice, logs: Array) -> Lattice:
    """A first lattice where improper priors give no scale: around the peak that is climbed to from the best cell."""
    size, limits = logs.ndim, target.limits(lattice.transforms)
    best = heaviest(logs)
    u, next_door = (np.array(lattice.coordinates(index)) for index in (best, best + 0.1))
    chart = Lattice.chart(lattice.transforms)
    u, _, widths = climb(target, chart, u, next_door - u, thresholds.LONGEST_CLIMB)
    if size > 1:  # a compass stalls on a slanting ridge, but a simplex turns to follow it
        from scipy import optimize

        def depth(point: Array) -> float:
            return -float(np.fmax(target.log_mass(chart, point[:, None]), -np.inf)[0])

        simplex = u.T + 3 * np.vstack([np.zeros(size), np.diag(widths[:, 0])])
        options = {"initial_simplex": simplex, "xatol": np.inf, "fatol": 0.02, "maxfev": 1500}
        u = optimize.minimize(depth, u[:, 0], method="Nelder-Mead", options=options).x[:, None]
        u, _, widths = climb(target, chart, u, widths, thresholds.LONGEST_CLIMB)
    ends = np.clip(u + widths * np.array([-12, 12]), limits[:, :1], limits[:, 1:])
    ends = np.where(ends[:, :1] < ends[:, 1:], ends, limits)
    return build(lattice.transforms, [Spacing(low, high, thresholds.BUDGET[size].fewest) for low, high in ends])


def around(lattice: Lattice, index: Array, cells: Numbers = 1.0) -> Lattice:
    """A lattice with this index in its middle, which reaches as many of the old cells to either side."""
    half = thresholds.BUDGET[lattice.ndim].fewest // 2
    reach = cells * np.exp(list(map(Axis.log_step, lattice.axes, index)))
    spacings = [Spacing(-far, far, 2 * half) for far in reach.tolist()]
    return build(lattice.transforms, spacings, lattice.shear, np.array(lattice.coordinates(index)))


def last_resorts(target: Target, last: Lattice | None) -> Iterator[Lattice]:
    """Where to look before an observation is called impossible: the last window, the priors, and everywhere.

    Last come the very middles of the priors, since under vague ones a model may overflow at every other cell.
    """
    cells = round(thresholds.LAST_RESORT ** (1 / len(target.support)))
    if last:
        axes = (attrs.evolve(axis, step=axis.step * axis.size / cells, size=cells) for axis in last.axes)
        yield attrs.evolve(last, axes=tuple(axes))
    yield from (survey(target, cells, reach) for reach in (6.0, math.inf, 1e-3, 1e-6))
