"""A point-mass filter on cells that follow the mass, its coarse twin, and its backward pass."""

import functools

import attrs
import numpy as np

from seqbayes.arrays import Array, Numbers, log_sum_exp
from seqbayes.errors import ImpossibleObservationError, ModelError, SeqbayesError
from seqbayes.expr import Scope
from seqbayes.filters.grid.moving import thresholds
from seqbayes.filters.grid.moving.axes import cropped, first_lattice, respaced, spanning, thinned, unbent
from seqbayes.filters.grid.moving.draws import Stage
from seqbayes.filters.grid.moving.interpolation import resampled
from seqbayes.filters.grid.moving.placing import Placed, place
from seqbayes.filters.grid.moving.stages import stages_of
from seqbayes.filters.grid.moving.thresholds import Quality
from seqbayes.filters.grid.still.filter import StillGrid
from seqbayes.likelihoods import Likelihood
from seqbayes.numerics.lattice import Axis, Lattice, Masses, Transform
from seqbayes.numerics.roots import find_edge
from seqbayes.transitions import Move

_PROBE_DISTANCES = np.r_[0, 2 ** np.arange(-3, 8.5, 0.5)]  # beyond each end, in lengths of the axis


@attrs.frozen(eq=False)
class Moved:
    """A move that can be taken again onto any cells, since bent ones are too coarse for a reading far out."""

    masses: Masses
    stage: Stage
    quality: Quality

    def log_mass_on(self, lattice: Lattice) -> Array:
        return self.stage.forward(self.masses, lattice, self.quality)


@attrs.frozen(eq=False)
class PointMassFilter:
    masses: Masses
    base: Masses | Moved | StillGrid
    """The masses are this times the likelihoods, divided by `exp(log_scale)`."""
    likelihoods: tuple[Likelihood, ...] = ()
    log_scale: float = 0.0
    mass_error: float = 0.0
    """The worst sign of trouble that it has seen by itself, as a share of the mass."""

    @classmethod
    def of(cls, masses: Masses, mass_error: float = 0.0) -> "PointMassFilter":
        return cls(masses, masses, mass_error=mass_error)

    @classmethod
    def start(cls, still: StillGrid, quality: Quality) -> "PointMassFilter":
        lattice = thinned(first_lattice(still.masses), quality.ample_cells * 4)
        return cls(Masses(lattice, np.zeros(0), 0.0), still).at(quality)

    @property
    def lattice(self) -> Lattice:
        return self.masses.lattice

    def at(self, quality: Quality) -> "PointMassFilter":
        """The same density, on cells of another quality."""
        placed = _found(place(self.log_mass_on, self.lattice, quality.depth, quality))
        return attrs.evolve(self, masses=placed.masses, mass_error=self._mass_error_after(placed))

    def coarsened(self, quality: Quality) -> "PointMassFilter":
        """The same density at a lower quality, with nothing kept of it beyond that depth or between those cells."""
        kept = cropped(self.masses, self.masses.depth * quality.deeper)
        lattice = respaced(kept.lattice, 1 / quality.finer)
        logs = resampled(kept, lattice)
        return PointMassFilter.of(Masses(lattice, logs - log_sum_exp(logs), kept.depth))

    def trimmed(self) -> "PointMassFilter":
        """Without the cells that the mass has left well behind."""
        kept = cropped(self.masses, self.masses.depth, roomy=True)
        return self if kept.lattice.size > thresholds.GOOD_USE * self.lattice.size else attrs.evolve(self, masses=kept)

    @property
    def peak_gain(self) -> float:
        """How many nats the readings since the last move have lifted what is now the peak."""
        peak = _peak(self.masses)
        return float(sum(log_likelihood(likelihood, peak)[0] for likelihood in self.likelihoods) - self.log_scale)

    def is_capped_by(self, move: Move, quality: Quality) -> bool:
        """Whether the move is dense, and has left it unresolved near the lower cap of such moves."""
        is_dense = any(stage.is_dense(self.lattice) for stage in stages_of(move, self.lattice.names))
        return is_dense and self.mass_error == 1 and self.lattice.size > quality.most_dense_cells / 2

    def _mass_error_after(self, placed: Placed, leak: float = 0.0) -> float:
        return max(self.mass_error, leak if leak > thresholds.MOST_LEAK else 0.0, 0.0 if placed.resolved else 1.0)

    def log_mass_on(self, lattice: Lattice) -> Array:
        if lattice == self.lattice and self.masses.log_mass.size:
            return self.masses.log_mass
        points = lattice.points
        if isinstance(self.base, Masses):
            logs = resampled(self.base, lattice)
        elif isinstance(self.base, Moved):
            logs = self.base.log_mass_on(lattice)
        else:
            logs = np.fmax(self.base.log_density(points) + lattice.log_volume(lattice.cells), -np.inf)
        return sum((log_likelihood(likelihood, points) for likelihood in self.likelihoods), logs - self.log_scale)

    def moved(self, stage: Stage, quality: Quality) -> "PointMassFilter":
        masses, most = self.masses, quality.most_dense_cells if stage.is_dense(self.lattice) else quality.most_cells
        if (lattice := stage.prepared(self.lattice)) != self.lattice:
            masses = Masses(lattice, self.log_mass_on(lattice), masses.depth)
        move, placed = Moved(masses, stage, quality), None
        if lattice.ndim == 1 and quality.is_shallow and (operator := stage.operator(lattice, quality)):
            logs = np.log(operator(masses.mass))
        else:
            lattice = thinned(stage.start(masses, quality), most)
            logs = move.log_mass_on(lattice)
        if not stage.conserves_mass or abs(np.exp(logs).sum() - 1) < 0.1:
            depth = stage.depth_after(masses, quality)
            placed = place(move.log_mass_on, lattice, depth, quality, logs, most, straighten=False)
        if placed is None or (stage.conserves_mass and abs(placed.log_total) > thresholds.MOST_LEAK):
            lattice = thinned(stage.guess(masses, quality), most)
            placed = place(move.log_mass_on, lattice, quality.depth, quality, None, most)
        placed = _found(placed)
        mass_error = self._mass_error_after(placed, leak=abs(placed.log_total) if stage.conserves_mass else 0.0)
        if lattice.ndim == 1 and placed.masses.lattice[0].bend:
            return PointMassFilter(placed.masses, move, (), placed.log_total, mass_error)
        return PointMassFilter.of(placed.masses, mass_error)

    def updated(self, likelihood: Likelihood, quality: Quality) -> tuple["PointMassFilter", float]:
        """The filter given an observation, and that observation's log density."""

        def log_mass_on(lattice: Lattice) -> Array:
            return self.log_mass_on(lattice) + log_likelihood(likelihood, lattice.points)

        lattice, seen = self.lattice, likelihood.log_value(self.lattice.points, or_nan=True)
        if (undefined := np.isnan(seen)).any():
            heavy = np.nonzero(undefined & (self.masses.mass > thresholds.NEGLIGIBLE))
            likelihood.log_value(lattice.values(heavy))  # raises its own error, if it is NaN where there is mass
            seen[undefined] = -np.inf
        depth = quality.depth if isinstance(self.base, Moved) else self.masses.depth
        placed = place(log_mass_on, lattice, depth, quality, self.masses.log_mass + seen)
        if placed is None:
            raise ImpossibleObservationError(
                f"observing {likelihood.describe(0)} is impossible under this belief. Check the value and the model."
            )
        may_have_edges = placed.masses.lattice != lattice or seen.min() == -np.inf
        if may_have_edges and (bounded := _within_edges(placed.masses, likelihood)) != placed.masses.lattice:
            placed = place(log_mass_on, bounded, quality.depth, quality) or placed
        return self.given(likelihood, placed.log_total, placed.masses, self._mass_error_after(placed)), placed.log_total

    def given(self, likelihood: Likelihood, gain: float, masses: Masses, mass_error: float) -> "PointMassFilter":
        """After an update that left these masses."""
        if len(self.likelihoods) >= thresholds.MOST_PENDING:
            return PointMassFilter.of(masses, mass_error)
        return PointMassFilter(masses, self.base, (*self.likelihoods, likelihood), self.log_scale + gain, mass_error)


def log_likelihood(likelihood: Likelihood, points: Scope) -> Array:
    """Cells reach far into the tails, where a model need have no meaning."""
    return np.fmax(likelihood.log_value(points, or_nan=True), -np.inf)


def _peak(masses: Masses) -> dict[str, Array]:
    return masses.lattice.values(np.unravel_index([np.argmax(masses.log_mass)], masses.log_mass.shape))


def _found(placed: Placed | None) -> Placed:
    if placed is None:
        raise ModelError("this move leaves no density that a Grid can hold. Check its parameters, or use Particle.")
    return placed


def meets_edge(mass: Array, ruled_out: Array) -> Numbers:
    """Whether a cell with some mass lies next to one that the likelihood rules out, along the last axis."""
    return ((mass[..., 1:] + mass[..., :-1] > thresholds.NEGLIGIBLE) & (ruled_out[..., 1:] != ruled_out[..., :-1])).any(
        -1
    )


def _within_edges(masses: Masses, likelihood: Likelihood) -> Lattice:
    """Where a likelihood ends, as a count's does at a rate of zero, that end becomes the unknown's bound."""
    lattice = masses.lattice
    ruled_out = log_likelihood(likelihood, lattice.points) == -np.inf
    if not ruled_out.any():
        return lattice
    for k, axis in enumerate(lattice.axes):
        others = tuple(j for j in range(lattice.ndim) if j != k)
        closed, mass = ruled_out.all(others), masses.mass.sum(others)
        if not meets_edge(mass, closed):
            continue
        first, last = np.flatnonzero(~closed)[[0, -1]]
        low, high, values, peak = axis.transform.low, axis.transform.high, axis.values, _peak(masses)
        if first > 0:
            low = _edge(likelihood, peak, axis.name, values[first], values[first - 1])
        if last < axis.size - 1:
            high = _edge(likelihood, peak, axis.name, values[last], values[last + 1])
        transform = Transform(axis.name, low, high)
        held = transform.coordinate(values[mass > thresholds.NEGLIGIBLE])
        if transform != axis.transform and (held := held[np.isfinite(held)]).size > 1:
            lattice = lattice.with_axis(k, spanning(transform, held.min(), held.max(), np.ptp(held) / 60))
    return lattice


def _edge(likelihood: Likelihood, point: Scope, name: str, inside: float, outside: float) -> float:
    """The last value, going from inside to outside, that the likelihood allows."""

    def allows(values: Array) -> Array:
        return log_likelihood(likelihood, {**point, name: values}) > -np.inf

    inside, outside = find_edge(allows, inside, outside, sections=128)
    return 0.0 if inside * outside <= 0 else float(inside)


@attrs.frozen(eq=False)
class Twins:
    """Two filters side by side, and the signs that the fine one may be wrong."""

    fine: PointMassFilter
    coarse: PointMassFilter
    log_evidence: float
    evidence_gap: float = 0.0
    """The fine filter's log evidence less the coarse one's."""
    cusums: tuple[float, float] = (0.0, 0.0)
    """With one unknown: CUSUMs of how far recent readings have favoured values below and above all the cells.

    A mode that both filters have trimmed can have risen by that many nats, as one does after a shift under heavy tails.
    """

    def at(self, quality: Quality) -> "Twins":
        return attrs.evolve(self, fine=self.fine.at(quality), coarse=self.coarse.at(quality.coarse))

    def trimmed(self) -> "Twins":
        return attrs.evolve(self, fine=self.fine.trimmed(), coarse=self.coarse.trimmed())

    def after(self, step: Move | Likelihood, quality: Quality) -> "Twins":
        fine, coarse = self.fine, self.coarse
        if isinstance(step, Move):
            for stage in stages_of(step, fine.lattice.names):
                fine, coarse = fine.moved(stage, quality), coarse.moved(stage, quality.coarse)
            return Twins(fine, coarse, self.log_evidence, self.evidence_gap, self.cusums)
        (fine, gain), (coarse, coarse_gain) = fine.updated(step, quality), coarse.updated(step, quality.coarse)
        cusums = self.cusums
        if fine.lattice.ndim == 1:
            low, high = np.maximum(cusums + probed(step, self.fine.lattice[0]).sum(0) - gain, 0).tolist()
            cusums = low, high
        return Twins(fine, coarse, self.log_evidence + gain, self.evidence_gap + (gain - coarse_gain), cusums)

    @functools.cached_property
    def disagreement(self) -> float:
        """How far apart the means and sds are, in sds."""
        return float(max(map(distance, self.fine.masses.moments, self.coarse.masses.moments)))

    @property
    def missed_mass(self) -> float:
        return float(missed_mass(max(self.cusums), self.fine.masses.depth))


def distance(one: tuple[Numbers, Numbers], other: tuple[Numbers, Numbers]) -> Numbers:
    """The distance between two pairs of mean and sd, in sds. It is at most 1."""
    return np.fmin(np.maximum(np.abs(one[0] - other[0]), np.abs(one[1] - other[1])) / one[1], 1.0)


def missed_mass(cusum: Numbers, depth: float) -> Numbers:
    """The share of the mass that a trimmed mode could now hold."""
    return np.exp(np.minimum(cusum - depth, 0))


@functools.lru_cache(maxsize=16)
def _probes(axis: Axis) -> Array:
    axis = unbent(axis)
    reach = _PROBE_DISTANCES * (axis.end - axis.start)
    values = axis.transform.value(np.array([axis.start - reach, axis.end + reach]))
    return np.asarray(np.where((values > axis.transform.low) & (values < axis.transform.high), values, values[:, :1]))


def probed(likelihood: Likelihood, axis: Axis) -> Array:
    """For each row, the highest log likelihood found below the axis, and above it."""
    try:
        logs = likelihood.log_rows_or_nan({axis.name: _probes(axis)})
    except SeqbayesError:  # the model has no meaning so far out, so no mode can be there
        return np.full((len(likelihood), 2), -np.inf)
    return np.asarray(np.fmax.reduce(logs, -1, initial=-np.inf))


def smoothed(state: PointMassFilter, rows: list[list[Move | Likelihood]], quality: Quality) -> list[PointMassFilter]:
    """The filter on each row given all the rows, by the forward-backward algorithm.

    That is the filtered density times a message, the likelihood of all later rows as a function of the state. The
    message is passed backward on the cells of the smoothed density, since only there does it matter.
    """
    trail: list[list[tuple[PointMassFilter, Stage] | Likelihood]] = []
    for row in rows:
        trail.append([])
        for step in row:
            if isinstance(step, Move):
                for stage in stages_of(step, state.lattice.names):
                    trail[-1].append((state, stage))
                    state = state.moved(stage, quality)
            else:
                trail[-1].append(step)
                state, _ = state.updated(step, quality)
    masses, mass_error, states = state.masses, state.mass_error, []
    message = np.zeros(masses.log_mass.shape)
    while trail:
        states.append(PointMassFilter.of(masses, mass_error))
        entries = trail.pop()
        for entry in reversed(entries) if trail else ():
            if isinstance(entry, Likelihood):
                message = message + log_likelihood(entry, masses.lattice.points)
            else:
                (masses, _, resolved), message = _step_back(*entry, masses, message, quality)
                mass_error = mass_error if resolved else 1.0
    return states[::-1]


def _step_back(
    state: PointMassFilter, stage: Stage, later: Masses, message: Array, quality: Quality
) -> tuple[Placed, Array]:
    messages: dict[Lattice, Array] = {}

    def log_mass_on(lattice: Lattice) -> Array:
        messages[lattice] = stage.backward(message, later, lattice, quality)
        return np.asarray(state.log_mass_on(lattice) + messages[lattice])

    # No reading is still to come, so the smoothed density needs no more than the usual depth.
    usual = attrs.evolve(quality, deeper=min(quality.deeper, quality.share**2))
    if (placed := place(log_mass_on, state.lattice, state.masses.depth, usual)) is None:
        raise ModelError("the grid lost the state while looking back. Smooth with a Gaussian belief, or do not smooth.")
    return placed, messages[placed.masses.lattice] - placed.log_total
