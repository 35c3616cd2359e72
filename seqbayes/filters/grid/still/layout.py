"""From the log masses on one lattice, a better one.

Its window holds the cells that matter, and reaches further wherever a face was heavy. It is sheared along a ridge.
The curvature of the log mass says how fine each slice must be, and each axis takes the cheapest spacing, even or
bent, that meets those demands.
"""

import functools
import math
from collections.abc import Sequence

import attrs
import numpy as np

from seqbayes.arrays import Array, Numbers, quiet
from seqbayes.filters.grid.still import thresholds
from seqbayes.filters.grid.still.error import Estimate, along, parity_patterns
from seqbayes.numerics.lattice import Axis, Bend, Lattice, Transform, lower_inverse


def budget_for(unknowns: int, rows: int) -> thresholds.Budget:
    return (thresholds.BUDGET if rows < thresholds.LONG_SERIES else thresholds.LONG_BUDGET)[unknowns]


def next_review(lattice: Lattice, rows: int) -> float:
    """When a lattice that still holds is placed afresh, as a smaller one may do by then: once it has cost as much."""
    unknowns = len(lattice.shape)
    spare = lattice.size - max((2 * thresholds.LONG_BUDGET[unknowns].fewest) ** unknowns, 1000)
    return max(2 * rows + 1, rows + thresholds.PLACING_COST / spare) if spare > 0 else math.inf


@attrs.frozen
class Spacing:
    """One axis of a lattice to be: from `low` to `high`, even, or else bent around `centre` with a core `width`."""

    low: float
    high: float
    cells: float
    centre: float = 0.0
    width: float = math.inf

    def lay(self, transform: Transform) -> tuple[float, Axis]:
        """Its start or its centre, and an axis whose offsets are measured from there."""
        count = math.ceil(self.cells - 0.01) + 1
        if math.isinf(self.width):
            return self.low, Axis(transform, 0.0, (self.high - self.low) / (count - 1), count)
        first, last = (math.asinh((end - self.centre) / self.width) for end in (self.low, self.high))
        return self.centre, Axis(transform, first, (last - first) / (count - 1), count, Bend(0.0, self.width))


def build(
    transforms: Sequence[Transform], spacings: Sequence[Spacing], shear: Array | None = None, origin: Numbers = 0.0
) -> Lattice:
    """The new origin lies among the cells, so that a shear of their offsets costs no digits."""
    starts, axes = zip(*map(Spacing.lay, spacings, transforms), strict=True)
    shear = np.eye(len(axes)) if shear is None else shear
    return Lattice(axes, origin + shear @ starts, shear)


def _cheapest(low: float, high: float, places: Array, steps: Array, fewest: int) -> Spacing:
    """The spacing with the fewest cells whose step at each of the places is at most the one given."""
    even = Spacing(low, high, max(fewest, (high - low) / steps.min()))
    if even.cells < 3 * fewest:
        return even
    finest = int(np.argmin(steps))
    near = np.abs(places - places[finest]) <= 4 * thresholds.ZOOM * steps[finest]
    centre = float(np.clip(np.average(places[near], weights=(steps[finest] / steps[near]) ** 4), low, high))
    widths = np.geomspace(steps[finest] * thresholds.SHORTEST_BEND, high - low, 20)
    distances = np.abs(places - centre)
    lengths = np.fmax(thresholds.SHORTEST_BEND, (np.hypot(widths[:, None], distances) / steps).max(axis=1))
    cells = lengths * (np.arcsinh((high - centre) / widths) + np.arcsinh((centre - low) / widths))
    best = int(np.argmin(cells))
    return Spacing(low, high, max(fewest, cells[best]), centre, widths[best]) if 2 * cells[best] < even.cells else even


def grown(mask: Array) -> Array:
    """The cells of a mask, and their neighbours."""
    for axis in range(mask.ndim):
        wider, before, after = mask.copy(), along(axis, slice(None, -1)), along(axis, slice(1, None))
        wider[before] |= mask[after]
        wider[after] |= mask[before]
        mask = wider
    return mask


@quiet
def curvature(logs: Array, axis: int) -> tuple[Array, Array]:
    """Minus the second difference along an axis, and whether each cell is at least as high as its two neighbours."""
    rises = np.diff(logs, axis=axis)
    up, down = rises[along(axis, slice(None, -1))], rises[along(axis, slice(1, None))]
    bent, is_top = np.zeros(logs.shape), np.zeros(logs.shape, bool)
    inner = along(axis, slice(1, -1))
    bent[inner], is_top[inner] = np.fmax(up - down, 0), (up >= 0) & (down <= 0)
    return bent, is_top


@attrs.frozen(eq=False)
class Refinement:
    """What one lattice has shown of the posterior, from which the next is laid out."""

    lattice: Lattice
    budget: thresholds.Budget
    logs: Array
    weights: Array
    """The log of how much each cell matters, to the mass or to a moment: 0 at the most."""
    curvatures: list[Array]
    heights: list[Array]
    """For each axis, the weights as they might be between the cells along it."""
    coarse: Array
    """Which axes the alternating sums have found too coarse."""

    @classmethod
    @quiet
    def of(
        cls, lattice: Lattice, budget: thresholds.Budget, logs: Array, estimate: Estimate, log_moments: Numbers
    ) -> "Refinement":
        patterns = parity_patterns(logs.ndim)[1:].astype(bool)
        coarse = np.zeros(logs.ndim, bool)
        for pattern in sorted(patterns[~(estimate.aliases[0] < thresholds.ALIAS_LIMIT)], key=np.sum):
            if not (coarse & pattern).any():
                coarse |= pattern
        # Where cells double in size from one to the next, a second difference says little.
        hopeful = estimate.is_shapeless and all(not axis.bend or axis.step < 1 / 1.5 for axis in lattice.axes)
        seen = logs - logs.max() + log_moments
        weights, curvatures = seen, []
        heights: list[Array] = []
        for axis in range(logs.ndim):
            bent, is_top = curvature(logs, axis)
            # Between the cells, a parabola can peak an eighth of its second difference above them. Allow twice that.
            hope = np.where(is_top & (bent < np.inf), bent / 4, 0.0) if hopeful else 0.0
            weights = weights + hope
            curvatures.append(bent)
            heights.append(np.minimum(seen + hope, 0) if hopeful or not axis else heights[0])
        weights = np.minimum(weights, 0) if hopeful else heights[0]
        return cls(lattice, budget, logs, weights, curvatures, heights, coarse)

    @functools.cached_property
    @quiet
    def _coarseness(self) -> list[tuple[Array, Array]]:
        """For each axis, the slices that matter, and how many times too long the step is in each.

        A normal density with the second difference `c` has an alternating sum of about `exp(-pi**2 / 2 / c)`.
        """
        found = []
        for axis, (bent, height) in enumerate(zip(self.curvatures, self.heights, strict=True)):
            others, height = tuple(k for k in range(bent.ndim) if k != axis), height + thresholds.RESOLVED_DEPTH
            (slices,) = np.nonzero(height.max(axis=others) > 0)
            coarseness = np.where(height > 0, bent * height, 0.0).max(axis=others)[slices]
            found.append((slices, np.sqrt(2 * coarseness) / math.pi))
        return found

    @property
    def is_too_curved(self) -> bool:
        """Whether curvature explains why an axis is too coarse. A small jump or a nearby pole does not show in it."""
        return any(self.coarse[k] and coarseness.max() > 1.2 for k, (_, coarseness) in enumerate(self._coarseness))

    def _demands(self, axis: int, least: float | None) -> tuple[Array, Array]:
        """Places on an axis, and the longest step that each will bear. `least` refines coarse axes all along."""
        slices, coarseness = self._coarseness[axis]
        large = self.lattice.size > self.budget.searching / 2
        most = thresholds.ZOOM if self.coarse[axis] or not large else 1.0
        for later in range(axis + 1, len(self.coarse)):
            if self.lattice.shear[later, axis] and thresholds.ZOOM < self._coarseness[later][1].max() < np.inf:
                most = 1.0  # once the ridge is resolved, a better shear may do instead
        finer = np.clip(coarseness * (1.2 if large else self.budget.headroom), 0.25, most)
        if least is not None:
            finer = np.maximum(finer, least if self.coarse[axis] else 1.0)
        return self.lattice[axis].offset(slices), np.exp(self.lattice[axis].log_step(slices)) / finer

    @quiet
    def _ridge(self, axis: int, index: tuple[Array, ...]) -> tuple[Array, Array, Array]:
        """Along an axis, the parabola through each cell and its neighbours: its weight, its peak and its precision."""
        rows = np.clip(index[axis], 1, self.lattice[axis].size - 2) + np.arange(-1, 2)[:, None]
        t = self.lattice[axis].offset(rows)
        logs = self.logs[(*index[:axis], rows, *index[axis + 1 :])] - self.lattice[axis].log_step(rows)
        before, after = np.diff(logs, axis=0) / np.diff(t, axis=0)
        span = (t[2] - t[0]) / 2
        precision = (before - after) / span
        peak = (t[0] + t[1]) / 2 + before / precision
        trusted = np.isfinite(peak) & (np.abs(peak - t[1]) < span + 3 / np.sqrt(precision))
        # Sharp cells count most, since it is the neck of a funnel that has to be straight.
        weight = np.exp(self.weights[index]) * np.minimum(precision, (thresholds.SHARPEST / span) ** 2)
        return np.where(trusted, weight, 0.0), np.where(trusted, peak, 0.0), np.where(trusted, precision, 1.0)

    @quiet
    def _reshear(self, index: tuple[Array, ...], places: Array) -> tuple[Array, Array]:
        """The slopes to take off each direction so that a ridge lies along an axis, and where the ridge then is."""
        size = len(places)
        slopes, centres = np.zeros((size, size)), np.zeros(size)
        some = slice(None, None, 1 + places.shape[1] // thresholds.RIDGE_SAMPLE | 1)
        for k in range(1, size):
            weights, peaks, precisions = self._ridge(k, tuple(i[some] for i in index))
            weights, points = weights / weights.sum(), np.vstack([places[:k, some], peaks])
            means = points @ weights
            deviations = points - means[:, None]
            cov = (deviations * weights) @ deviations.T
            cov[k, k] += weights @ (1 / precisions)
            sds = np.sqrt(np.diag(cov))
            if not np.isfinite(correlation := cov / sds / sds[:, None]).all():
                continue
            betas = np.linalg.lstsq(correlation[:k, :k], correlation[:k, k])[0]
            left = 1 - betas @ correlation[:k, k]
            betas[np.abs(betas) < 0.3 * np.sqrt(left)] = 0
            slope = betas * sds[k] / sds[:k]
            window = np.ptp(places[k] - slope @ places[:k]) / np.ptp(places[k])
            # A curved ridge is left alone unless the window shrinks.
            if (left < 0.6 and window < 0.8) or (left < 0.1 and window < 2):
                slopes[k, :k], centres[k] = slope, means[k] - slope @ means[:k]
        return slopes, centres

    @quiet
    def next_lattice(
        self, reach: Array, anchors: tuple[Array, Array], limits: Array, most: float, least: float | None
    ) -> Lattice:
        """`reach` extends each end of each axis, in widths of this lattice; `most` limits the cells.

        Anchors are coordinates that must be inside, with the longest step that each will bear.
        """
        lattice, size = self.lattice, self.weights.ndim
        kept = self.weights > -(self.budget.depth if lattice.size < thresholds.LARGE else thresholds.LEAST_DEPTH)
        index = np.nonzero(grown(kept))
        places = np.array(lattice.offsets(index))
        slopes, ridges = self._reshear(index, places)
        turn = np.eye(size) - slopes
        shear = lattice.shear @ lower_inverse(turn)
        pinned = lower_inverse(shear) @ (anchors[0] - lattice.origin[:, None])
        outline = [turn @ places, pinned]
        for k, axis in enumerate(lattice.axes):
            extent = axis.offset(axis.size - 1) - axis.offset(0)
            for side, (end, outward) in enumerate(((0, -1), (axis.size - 1, 1))):
                if kept[along(k, end)].any():
                    beyond = places[:, index[k] == end]
                    beyond[k] += outward * max(reach[k, side], 0.15) * extent
                    if axis.bend and reach[k, side]:  # a tail is sought by orders of magnitude
                        further = min(min(reach[k, side], 2) * axis.size / 4, 100 / axis.step)
                        far = axis.offset(end + outward * further)
                        beyond[k] = outward * np.maximum(outward * beyond[k], outward * far)
                    outline.append(turn @ beyond)
        hull = np.hstack(outline)
        ends = np.clip([hull.min(axis=1), hull.max(axis=1)], *(limits.T - lattice.origin))
        spacings = []
        for k, (low, high) in enumerate(ends.T.tolist()):
            if slopes[k].any() or slopes[:, k].any():  # the demands were measured in another direction
                spacings.append(self._carried_over(k, low, high, ridges[k] if slopes[k].any() else 0.0))
            else:
                where, steps = self._demands(k, least)
                demands = np.append(where, pinned[k]), np.append(steps, anchors[1][k])
                spacings.append(_cheapest(low, high, *demands, self.budget.fewest))
        return build(lattice.transforms, thinned(spacings, most, self.budget.fewest), shear, lattice.origin)

    def _carried_over(self, axis: int, low: float, high: float, centre: float) -> Spacing:
        cells = max(self.budget.fewest, self.lattice.shape[axis] - 1)
        if bend := self.lattice[axis].bend:
            return Spacing(low, high, cells, min(max(centre, low), high), min(bend.scale, high - low))
        return Spacing(low, high, min(cells, 2 * self.budget.fewest))


def thinned(spacings: list[Spacing], most: float, fewest: int) -> list[Spacing]:
    """The spacings, thinned alike until they have no more than this many cells."""
    cells = np.minimum([spacing.cells for spacing in spacings], most)
    for _ in spacings:
        if (excess := np.prod(cells + 2) / most) > 1:
            cells = np.maximum(cells / excess ** (1 / max(np.sum(cells > fewest), 1)), fewest)
    return [attrs.evolve(spacing, cells=count) for spacing, count in zip(spacings, cells.tolist(), strict=True)]
