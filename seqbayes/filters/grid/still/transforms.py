"""Two changes of variable that make a posterior smooth where the first transforms left it rough.

A likelihood may fall to zero at one value of one unknown, as `Uniform(low=0, high=x)` does, or `Poisson(mean=x)` under
a normal prior. Across such a support edge a sum converges slowly, so the edge becomes a bound.

A ridge that is straight in the unknowns, as where only a sum is seen, is curved in their logs or probits, and no shear
can follow it. A softplus about as soft as the ridge is wide leaves only its two ends curved.
"""

import attrs
import numpy as np

from seqbayes.arrays import Array
from seqbayes.filters.grid.still import thresholds
from seqbayes.filters.grid.still.layout import Spacing, build, grown, thinned
from seqbayes.filters.grid.still.target import Target
from seqbayes.numerics.lattice import Lattice, Transform, lower_inverse
from seqbayes.numerics.roots import find_edge


def within_edges(target: Target, lattice: Lattice, logs: Array, elsewhere: Array) -> Lattice | None:
    """A first lattice with bounds at the support edges, if there are new ones.

    `elsewhere` holds other values at which the density is not zero.
    """
    if (transforms := _bounded(target, lattice, logs, elsewhere)) == lattice.transforms:
        return None
    budget = thresholds.BUDGET[len(transforms)]
    kept = lattice.values_at(np.nonzero(grown(logs > np.nanmax(logs) - budget.depth) & (logs > -np.inf)))
    u = np.nan_to_num(Lattice.chart(transforms).index_of(kept), posinf=0, neginf=0)
    spacings = []
    for k, (low, high) in enumerate(zip(u.min(axis=1), u.max(axis=1), strict=True)):
        margin = 4.0 if transforms[k] != lattice.transforms[k] else (high - low) / 8 or lattice[k].finest_step
        spacings.append(Spacing(low - margin, high + margin, budget.fewest))
    return build(transforms, spacings)


def _bounded(target: Target, lattice: Lattice, logs: Array, elsewhere: Array) -> tuple[Transform, ...]:
    gone, transforms = logs == -np.inf, list(lattice.transforms)
    alive, matters = logs > -np.inf, logs > np.nanmax(logs) - thresholds.EDGE_DEPTH
    if not gone.any() or not (grown(gone) & matters).any():
        return lattice.transforms
    living = lattice.values_at(np.nonzero(alive))
    heavy = lattice.values_at(np.nonzero(matters))
    heavy = heavy[:, np.linspace(0, heavy.shape[1] - 1, thresholds.EDGE_LINES).astype(int)]
    dead = lattice.values_at(np.nonzero(gone & grown(alive)))
    for k, transform in enumerate(lattice.transforms):
        for side in -1, 1:
            last = int(np.argmax(side * living[k]))
            past = side * dead[k][side * dead[k] > side * living[k, last]]
            if transform.within or not len(past):
                continue
            lines = np.hstack([living[:, [last]], heavy])
            edge = _edge(target, lines, k, living[k, last], side * past.min())
            if edge is not None and not np.any(side * elsewhere[k] > side * edge):
                cut = transforms[k]
                transforms[k] = attrs.evolve(cut, low=edge) if side < 0 else attrs.evolve(cut, high=edge)
    return tuple(transforms)


def _edge(target: Target, lines: Array, k: int, inside: float, outside: float) -> float | None:
    """The value of unknown `k` at which every line of cells dies, if most of them live right up to it."""

    def lives(trials: Array, lines: Array = lines) -> Array:
        at = {each.name: trials[:, None] if j == k else lines[j] for j, each in enumerate(target.support)}
        return np.asarray(target.log_density(at) > -np.inf)

    gap = inside - outside
    if lives(np.array([outside])).any():
        return None
    inside, outside = find_edge(lambda trials: lives(trials).any(axis=1), inside, outside, sections=33)
    # The lines may all be one, so those beside them are tried too: an edge that slopes is no bound.
    nudges = 1e-3 * (np.abs(lines) + (lines == 0))
    if lives(np.array([outside - 1e-9 * gap]), np.hstack([lines - nudges, lines + nudges])).any():
        return None
    edge = 0.0 if abs(outside) < 1e-25 * abs(gap) else float(outside)
    return edge if lives(np.array([inside + 1e-9 * gap])).mean() > 0.8 else None


def straightened(lattice: Lattice, logs: Array, budget: thresholds.Budget) -> Lattice | None:
    """A first lattice with new softplus transforms, if they would help."""
    index = np.nonzero(grown(logs > logs.max() - budget.depth) & (logs > -np.inf))
    values, weights = lattice.values_at(index), np.exp(logs[index] - logs.max())
    sds, across = _widths(values, weights)
    long, wide = _widths(np.array(lattice.coordinates(index)), weights)
    transforms = list(lattice.transforms)
    for k, (old, width) in enumerate(zip(lattice.transforms, across, strict=True)):
        gain = thresholds.RIDGE_GAIN
        better = old.softness > gain * width if old.softness else sds[k] / width > gain * long[k] / wide[k]
        fits = old.high - old.low < thresholds.LONGEST_LINEAR * width if all(old.bounded) else any(old.bounded)
        if better and fits and sds[k] > thresholds.THIN_RIDGE * width > 0 and not old.within:
            transforms[k] = attrs.evolve(old, softness=float(width))
    if tuple(transforms) == lattice.transforms:
        return None
    u = Lattice.chart(tuple(transforms)).index_of(values)
    finite = np.isfinite(u).all(axis=0)
    root = np.linalg.cholesky(np.cov(u[:, finite], aweights=weights[finite], ddof=0))
    shear = root / np.diag(root)
    places = lower_inverse(shear) @ u[:, finite]
    steps = thresholds.RIDGE_STEP * np.minimum(np.diag(root), [1 if each.softness else np.inf for each in transforms])
    sides = zip(places.min(axis=1).tolist(), places.max(axis=1).tolist(), steps.tolist(), strict=True)
    spacings = [Spacing(low, high, max(budget.fewest, (high - low) / step)) for low, high, step in sides]
    return build(transforms, thinned(spacings, thresholds.MOST_CELLS, budget.fewest), shear)


def _widths(rows: Array, weights: Array) -> tuple[Array, Array]:
    """The sd of each row, and what is left of it by a linear fit to the others."""
    cov = np.atleast_2d(np.cov(rows, aweights=weights, ddof=0))
    sds = np.sqrt(np.diag(cov))
    correlation = cov / sds / sds[:, None]
    if not np.linalg.det(correlation) > 1e-12:  # lost to rounding
        return sds, sds
    return sds, sds / np.sqrt(np.diag(np.linalg.inv(correlation)))
