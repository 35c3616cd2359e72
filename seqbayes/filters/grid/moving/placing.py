"""Find a lattice that holds a density and resolves it. One that still does is kept, so most steps move no cell."""

import functools
import math
from collections.abc import Callable

import attrs
import numpy as np

from seqbayes.arrays import Array, Numbers
from seqbayes.filters.grid.moving.axes import FEWEST_CELLS, rebent, respaced, spanning, unbent
from seqbayes.numerics.lattice import Axis, Lattice, Masses, Transform

MOST_CELLS = (2**19, 2**20, 2**20)
"""The cap for one, two and three unknowns. At 8 MB a masses, all that is held at once stays under 1 GB."""

SMALL = 768
"""A line of this many cells costs less than moving its cells would."""

_DEPTHS = (100.0, 56.0, 40.0)  # nats under the peak; depth is cheap with one unknown and dear with three
_AMPLE_CELLS = (900, 60_000, 400_000)  # past these, long tails are cut short
_WIDEST_CELL = (0.42, 0.48, 0.55)  # in sds of the density's sharpest feature
_DEEPENING = ((3.2, 6), (2.4, 4), (1.8, 2))  # by what factor, and how many times at most
_REFINEMENT = ((2.0, 4), (1.5, 3), (1.3, 2))
_LEAST_DEPTHS = (20.0, 12.0)  # to which long tails are cut to spare cells, and to stay under the cap
_ROUNDS = 60
_BENDS = 8  # how many times one placement may change a axis's bend
EIGHTH_DIFFERENCE = np.array([1.0, -8, 28, -56, 70, -56, 28, -8, 1])
_NORMAL_EIGHTH = 116.0  # the integral of the standard normal density's absolute eighth derivative


@attrs.frozen
class Quality:
    """How deep and fine a track's cells are, as multiples of the usual."""

    unknowns: int
    deeper: float = 1.0
    finer: float = 1.0
    share: float = 1.0
    """Under 1 for the twin, which must fall short of the main track at every limit too."""

    @functools.cached_property
    def twin(self) -> "Quality":
        return Quality(self.unknowns, self.deeper * 0.55, self.finer * 0.78, 0.7)

    def deepened(self, times: int = 1) -> "Quality":
        """A negative number goes back, but never past the usual."""
        factor, most = _DEEPENING[self.unknowns - 1]
        deeper = factor ** min(max(round(math.log(self.deeper, factor)) + times, 0), most)
        # With one unknown, depth comes with a closer look at faint modes: they are what it brings within reach.
        paired = self.unknowns == 1 and self.finer <= 2 and deeper != self.deeper
        return attrs.evolve(self, deeper=deeper, finer=(2.0 if deeper > 1 else 1.0) if paired else self.finer)

    def refined(self) -> "Quality":
        factor, most = _REFINEMENT[self.unknowns - 1]
        return attrs.evolve(self, finer=factor ** min(round(math.log(self.finer, factor)) + 1, most))

    @property
    def depth(self) -> float:
        return _DEPTHS[self.unknowns - 1] * self.deeper

    @property
    def reach(self) -> float:
        """How many sds of a normal density lie within the depth."""
        return math.sqrt(2 * self.depth)

    @property
    def widest_cell(self) -> float:
        return _WIDEST_CELL[self.unknowns - 1] / self.finer

    @property
    def most_variation(self) -> float:
        """The same limit, on the sum of the masses' absolute eighth differences."""
        return _NORMAL_EIGHTH * self.widest_cell**8

    @property
    def faint(self) -> float:
        """A line of cells with less mass may have a peak too sharp for them: 4e-8 with two unknowns, as a rule."""
        return math.exp(-12 - 0.09 * min(self.depth, 80 * self.share))

    @property
    def most_cells(self) -> float:
        return float(MOST_CELLS[self.unknowns - 1] * self.share**self.unknowns)

    @property
    def ample_cells(self) -> float:
        growth = (math.sqrt(self.deeper) * self.finer) ** self.unknowns
        return float(min(_AMPLE_CELLS[self.unknowns - 1] * growth * self.share, self.most_cells))

    @property
    def is_shallow(self) -> bool:
        """Whether plain masses, which underflow 700 nats down, can stand in for their logs."""
        return self.depth <= 330


def coarseness(mass: Array, axis: int, axes: tuple[int, ...], quality: Quality) -> Numbers:
    """The width of the cells along an axis, as a share of the most that the quality allows."""
    width = _width(mass, axis, axes, quality)
    if quality.finer <= 1:
        return width
    # A finer quality also looks at a root of the masses, in which a faint mode counts: it may yet take over.
    # The root widens every feature, which the weight makes up for. One unknown can afford to look much further down.
    power, weight = (max(quality.finer**-5, 1 / 16), 2.8) if quality.unknowns == 1 else (quality.finer**-2, 1.3)
    root = mass**power
    faint = weight * _width(root / root.sum(axes, keepdims=True), axis, axes, quality) / quality.finer
    return np.maximum(width, faint)


def _width(mass: Array, axis: int, axes: tuple[int, ...], quality: Quality) -> Numbers:
    """It goes by the sharpest feature that has much mass. An eighth difference falls as the width to the eighth."""
    if mass.ndim == 1:
        differences = np.convolve(mass, EIGHTH_DIFFERENCE, "valid")
    elif axis in (-1, mass.ndim - 1):
        differences = np.convolve(mass.ravel(), EIGHTH_DIFFERENCE, "same").reshape(mass.shape)[..., 4:-4]
    else:
        differences = np.diff(mass, 8, axis)
    return (np.abs(differences).sum(axes) / quality.most_variation) ** 0.125


def line_fits(mass: Array, depth: float, quality: Quality) -> Numbers:
    """Whether a line of cells can stay as it is, for each set of masses along the leading axes."""
    floor, width = mass.max(-1) * math.exp(-depth), coarseness(mass, -1, (-1,), quality)
    fits = (np.maximum(mass[..., 0], mass[..., -1]) <= floor) & (width <= 1)
    if (size := mass.shape[-1]) > SMALL:
        fits &= (mass > floor[..., None]).sum(-1) * np.minimum(2 * width, 1) > size / 4
    return fits


@attrs.frozen(eq=False)
class _Side:
    """How a density sits along one axis."""

    axis: Axis
    profile: Array
    """The highest log mass across each cell, less the peak."""
    width: float
    """As a share of the widest cell allowed."""
    spike: float
    """The width past which the sum over the cells means nothing."""

    def held(self, depth: float) -> tuple[int, int]:
        heavy = np.flatnonzero(self.profile > -depth)
        return int(heavy[0]), int(heavy[-1])

    def holds(self, depth: float) -> bool:
        return bool(max(self.profile[0], self.profile[-1]) <= -depth)

    def fits(self, depth: float) -> bool:
        return self.holds(depth) and self.width <= 1

    def has_edge(self, earlier: "_Side") -> bool:
        """Whether finer cells left it nearly as rough, though not as rough as a spike between them would."""
        scale = self.axis.step / earlier.axis.step
        return scale < 1 < self.width < self.spike and self.width > earlier.width * scale**0.4

    def depth_leaving(self, share: float) -> float:
        """How deep a cut must be to leave no more than this share of the mass beyond it. A wide floor weighs a lot."""
        logs = np.sort(self.profile)
        totals = np.cumsum(np.exp(logs))
        return float(1 - logs[np.searchsorted(totals, share * totals[-1])])

    def use(self, depth: float) -> float:
        """The share of the cells that are needed."""
        first, last = self.held(depth)
        return (last - first + 1) / self.axis.size * (1 if self.axis.bend else min(2 * self.width, 1))

    def revised(self, depth: float, thrifty: bool, margin: float) -> Axis:
        axis, (first, last) = self.axis, self.held(depth)
        span = last - first + 2
        if axis.bend:  # a few cells more reach much further
            margin = 0.3 / axis.step / span
        low = first - 1 - span * margin if first else -self._extension(self.profile, depth, span, margin)
        high = last + 1 + span * margin
        if last == axis.size - 1:
            high = last + self._extension(self.profile[::-1], depth, span, margin)
        if max(self.profile[0], self.profile[-1]) > -3:  # the bulk is not yet in sight, so its width is unknown
            scale = max(1.0, (high - low) / axis.size / 2)
        elif self.width > 1:
            scale = min(0.8 / self.width, span / 48)
        else:
            scale = min(max(0.8 / max(self.width, 1e-9), 1), 3) if thrifty and not axis.bend else 1.0
        scale = 2 ** (math.floor(4 * math.log2(scale)) / 4)  # in notches, so that rounding cannot move a cell
        low, high = math.floor(low), math.ceil(high)
        if not thrifty:
            low, high = min(low, 0), max(high, axis.size - 1)
        start = axis.start + low * axis.step
        return spanning(axis.transform, start, start + (high - low) * axis.step, axis.step * scale, axis.bend)

    def _extension(self, profile: Array, depth: float, span: int, margin: float) -> float:
        """How many cells to add before the first, going by the slope there."""
        slope = profile[1] - profile[0]
        most = min(self.axis.size, (2 if profile[0] > -3 else 30) / self.axis.step if self.axis.bend else math.inf)
        return float(min((profile[0] + depth) / slope if slope > 0 else math.inf, most) + span * margin)


@attrs.frozen(eq=False)
class Placed:
    masses: Masses
    log_total: float
    resolved: bool


def place(
    log_mass_on: Callable[[Lattice], Array],
    lattice: Lattice,
    depth: float,
    quality: Quality,
    logs: Array | None = None,
    most_cells: float = math.inf,
    straighten: bool = True,
) -> Placed | None:
    """The normalised density on this lattice if it fits, or else on a better one. None if it has no mass in reach.

    `depth` is how deep the lattice has been; `logs` are the masses on it, if they are at hand. Without `straighten`, a
    bent axis that fits is kept even where an even one would do.
    """
    depth, placed, most_cells = min(depth, quality.depth), None, min(most_cells, quality.most_cells)
    earlier: list[_Side] = []
    bends = 0
    for attempt in range(_ROUNDS):
        logs = log_mass_on(lattice) if logs is None or attempt else logs
        if (peak := logs.max()) == -np.inf:
            if placed or attempt > 12:
                return placed
            lattice = _searching(lattice, attempt, quality)
            continue
        mass = np.exp(logs - peak)
        mass /= (total := mass.sum())
        log_total = float(peak + math.log(total))
        masses = Masses(lattice, logs - log_total, depth)
        if lattice.ndim == 1 and quality.is_shallow and not lattice[0].bend and line_fits(mass, depth, quality):
            return Placed(masses, log_total, True)
        axes = tuple(range(lattice.ndim))
        profiles = [logs.max(tuple(j for j in axes if j != k)) - peak for k in axes]
        sides = [
            _Side(r, profiles[k], coarseness(mass, k, axes, quality) * _caution(lattice, k), 0.8 / quality.widest_cell)
            for k, r in enumerate(lattice.axes)
        ]
        bent = _rebent(sides, masses, mass, quality, straighten) if bends < _BENDS else None
        if bent and bent.size <= most_cells:
            lattice, placed, earlier, bends = bent, Placed(masses, log_total, False), [], bends + 1
            continue
        fits = all(side.fits(depth) for side in sides)
        # Tails that were cut short to spare cells grow back once there is room.
        fits &= bool(attempt) or lattice.ndim == 1 or depth == quality.depth or lattice.size > quality.ample_cells / 4
        if fits and (attempt > 2 or lattice.size <= SMALL or math.prod(side.use(depth) for side in sides) > 0.2):
            return Placed(masses, log_total, True)
        placed, held = Placed(masses, log_total, False), all(side.holds(depth) for side in sides)
        if held and earlier and lattice.size > 2 * quality.ample_cells and any(map(_Side.has_edge, sides, earlier)):
            return Placed(masses, log_total, True)  # no cells resolve an edge, and the twin will tell what it costs
        revision, depth = _revised(sides, depth if attempt else quality.depth, quality, most_cells)
        if revision.size > most_cells:
            if held and lattice.size > most_cells / 3:
                return Placed(masses, log_total, all(side.width < side.spike * 0.6 for side in sides))
            revision = thinned(revision, most_cells)
        earlier = sides
        if any(axis.step < 4 * np.spacing(abs(axis.start)) or axis.step > 1e300 for axis in revision.axes):
            return placed
        lattice = revision
    return placed


def _caution(lattice: Lattice, k: int) -> float:
    """On a log scale a density is skewed, and its variance lies on the steep side. One unknown has cells to spare."""
    return 1.3 if lattice.ndim == 2 and any(lattice[k].transform.bounded) else 1.0


def _rebent(sides: list[_Side], masses: Masses, mass: Array, quality: Quality, straighten: bool) -> Lattice | None:
    for k, side in enumerate(sides):
        if not any(side.axis.transform.bounded) and side.holds(3):
            lines = mass.swapaxes(k, -1), masses.log_mass.swapaxes(k, -1)
            axis = rebent(side.axis, *lines, side.held(masses.depth), quality.widest_cell, quality.faint)
            if axis and (straighten or axis.bend):
                return masses.lattice.with_axis(k, axis)
    return None


def _revised(sides: list[_Side], depth: float, quality: Quality, most_cells: float) -> tuple[Lattice, float]:
    margin = 0.2 if len(sides) == 1 else 0.1
    if (
        len(sides) == 1
        and not sides[0].axis.bend
        and (roomy := sides[0].revised(depth, False, margin)).size <= SMALL * 0.9
    ):
        return Lattice((roomy,)), depth
    least, last_resort = (nats * math.sqrt(quality.share) for nats in _LEAST_DEPTHS)
    least = max(least, *(side.depth_leaving(math.exp(2 - least)) for side in sides))
    while True:
        axes = (s.axis if s.fits(depth) and s.use(depth) > 0.7 else s.revised(depth, True, margin) for s in sides)
        lattice = Lattice(tuple(axes))
        floor = least if depth > least and lattice.size > quality.ample_cells else last_resort
        if depth <= floor or (floor == last_resort and lattice.size <= most_cells):
            return lattice, depth
        depth = max(depth * 0.85, floor)


def coarser(lattice: Lattice, factor: float) -> Lattice:
    return Lattice(tuple(respaced(axis, axis.step * factor) for axis in lattice.axes))


def thinned(lattice: Lattice, cells: float) -> Lattice:
    """The same extent in no more than about this many cells."""
    while (excess := lattice.size / cells) > 1:
        scale = max(excess ** (1 / lattice.ndim), 1.02)
        lattice = coarser(lattice, scale)
    return lattice


def _searching(lattice: Lattice, attempt: int, quality: Quality) -> Lattice:
    """Where to look next for mass: first between the cells, then further and further out."""
    if attempt == 0:
        return thinned(Lattice(tuple(axis.subdivided(64) for axis in lattice.axes)), quality.ample_cells * 8)
    even = map(unbent, lattice.axes)
    return Lattice(tuple(attrs.evolve(a, start=a.start - (a.end - a.start), step=a.step * 3) for a in even))


def first_lattice(masses: Masses) -> Lattice:
    """Even axes that hold the bulk of masses on a lattice of any shear or bend, with about as many cells across it."""
    heavy, axes = np.nonzero(masses.log_mass > masses.log_mass.max() - 15), []
    values, across = masses.lattice.values(heavy), max(int(np.ptp(cells)) for cells in heavy) + 2
    for transform in (Transform(each.name, float(each.low), float(each.high)) for each in masses.lattice.transforms):
        u = transform.coordinate(values[transform.name])
        low, high = u[np.isfinite(u)].min(), u[np.isfinite(u)].max()
        step = max((high - low) / across, 16 * np.spacing(abs(low)))
        axes.append(spanning(transform, low - step, high + step, step))
    return Lattice(tuple(axes))


def cropped(masses: Masses, depth: float, *, roomy: bool = False) -> Masses:
    """The cells down to a depth, and a margin."""
    window, axes = [], []
    for axis, cells in zip(
        masses.lattice.axes, np.nonzero(masses.log_mass > masses.log_mass.max() - depth), strict=True
    ):
        margin = FEWEST_CELLS // 2 + int(np.ptp(cells)) // 3 if roomy else 3
        first, stop = max(int(cells.min()) - margin, 0), min(int(cells.max()) + margin + 1, axis.size)
        window.append(slice(first, stop))
        axes.append(attrs.evolve(axis, start=axis.start + axis.step * first, size=stop - first))
    return Masses(Lattice(tuple(axes)), masses.log_mass[tuple(window)].copy(), depth)
