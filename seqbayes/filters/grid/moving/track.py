"""One filter, at one quality, on cells that follow the mass."""

import math

import attrs
import numpy as np

from seqbayes.arrays import Array, Numbers, log_sum_exp
from seqbayes.errors import ImpossibleObservationError, ModelError
from seqbayes.expr import Scope
from seqbayes.filters.grid.moving.axes import spanning
from seqbayes.filters.grid.moving.draws import Stage
from seqbayes.filters.grid.moving.interpolation import resampled
from seqbayes.filters.grid.moving.placing import Placed, Quality, coarser, cropped, first_lattice, place, thinned
from seqbayes.filters.grid.still.filter import StillGrid
from seqbayes.likelihoods import Likelihood
from seqbayes.numerics.lattice import Lattice, Masses, Transform

MOST_LEAK = 1e-6
"""The share of the mass that a move may lose or gain before its cells are in doubt."""

MOST_PENDING = 16
"""How many likelihoods since the last move are kept to be evaluated again, in place of being interpolated."""

NEGLIGIBLE = 1e-9
"""A cell with less mass may lie at a cliff, or where a likelihood is undefined."""

_DENSE = (64, 6, 2)  # how much lower the cap is for a step in which every cell reaches every other


@attrs.frozen(eq=False)
class Moved:
    """A move that can be taken again onto any cells, since bent ones are too coarse for a reading far out."""

    masses: Masses
    stage: Stage
    quality: Quality

    def log_mass_on(self, lattice: Lattice) -> Array:
        return self.stage.forward(self.masses, lattice, self.quality)


@attrs.frozen(eq=False)
class Track:
    masses: Masses
    base: Masses | Moved | StillGrid
    """The masses is this times the likelihoods, divided by `exp(log_scale)`."""
    likelihoods: tuple[Likelihood, ...] = ()
    log_scale: float = 0.0
    flaw: float = 0.0
    """The worst sign of trouble that it has seen by itself, as a share of the mass."""

    @classmethod
    def start(cls, still: StillGrid, quality: Quality) -> "Track":
        lattice = thinned(first_lattice(still.masses), quality.ample_cells * 4)
        return cls(Masses(lattice, np.zeros(0), 0.0), still).at(quality)

    def at(self, quality: Quality) -> "Track":
        """The same density, on cells of another quality."""
        placed = _found(place(self.log_mass_on, self.masses.lattice, quality.depth, quality))
        return attrs.evolve(self, masses=placed.masses, flaw=self._flaw_after(placed))

    def coarsened(self, quality: Quality) -> "Track":
        """The same density at a lower quality, with nothing kept of it beyond that depth or between those cells."""
        kept = cropped(self.masses, self.masses.depth * quality.deeper)
        lattice = coarser(kept.lattice, 1 / quality.finer)
        logs = resampled(kept, lattice)
        masses = Masses(lattice, logs - log_sum_exp(logs), kept.depth)
        return Track(masses, masses)

    def trimmed(self) -> "Track":
        """Without the cells that the mass has left well behind."""
        kept = cropped(self.masses, self.masses.depth, roomy=True)
        return self if kept.lattice.size > 0.7 * self.masses.lattice.size else attrs.evolve(self, masses=kept)

    @property
    def lift(self) -> float:
        """How many nats the readings since the last move have lifted what is now the peak."""
        cell = np.unravel_index(np.argmax(self.masses.log_mass), self.masses.log_mass.shape)
        peak = {axis.name: axis.values[[at]] for axis, at in zip(self.masses.lattice.axes, cell, strict=True)}
        return float(sum(log_likelihood(likelihood, peak)[0] for likelihood in self.likelihoods) - self.log_scale)

    def _flaw_after(self, placed: Placed, leak: float = 0.0) -> float:
        return max(self.flaw, leak if leak > MOST_LEAK else 0.0, 0.0 if placed.resolved else 1.0)

    def log_mass_on(self, lattice: Lattice) -> Array:
        if lattice == self.masses.lattice and self.masses.log_mass.size:
            return self.masses.log_mass
        points = lattice.points
        if isinstance(self.base, Masses):
            logs = resampled(self.base, lattice)
        elif isinstance(self.base, Moved):
            logs = self.base.log_mass_on(lattice)
        else:
            logs = np.fmax(self.base.log_density(points) + lattice.log_volume(lattice.cells), -np.inf)
        return sum((log_likelihood(likelihood, points) for likelihood in self.likelihoods), logs - self.log_scale)

    def moved(self, stage: Stage, quality: Quality) -> "Track":
        masses = self.masses
        most = quality.most_cells / (_DENSE[masses.lattice.ndim - 1] if stage.is_dense(masses.lattice) else 1)
        if (lattice := stage.prepared(masses.lattice)) != masses.lattice:
            masses = Masses(lattice, self.log_mass_on(lattice), masses.depth)
        if lattice.ndim == 1 and quality.is_shallow and (operator := stage.operator(lattice, quality)):
            logs = np.log(operator(masses.mass))
        else:
            lattice = thinned(stage.start(masses, quality), most)
            logs = stage.forward(masses, lattice, quality)

        def log_mass_on(lattice: Lattice) -> Array:
            return stage.forward(masses, lattice, quality)

        placed = None
        if not stage.conserves_mass or abs(np.exp(logs).sum() - 1) < 0.1:
            placed = place(
                log_mass_on, lattice, stage.depth_after(masses, quality), quality, logs, most, straighten=False
            )
        if placed is None or (stage.conserves_mass and abs(placed.log_total) > MOST_LEAK):
            placed = place(log_mass_on, thinned(stage.guess(masses, quality), most), quality.depth, quality, None, most)
        placed = _found(placed)
        leak = abs(placed.log_total) if stage.conserves_mass else 0.0
        flaw = self._flaw_after(placed, leak)
        if lattice.ndim == 1 and placed.masses.lattice[0].bend:
            return Track(placed.masses, Moved(masses, stage, quality), (), placed.log_total, flaw)
        return Track(placed.masses, placed.masses, flaw=flaw)

    def updated(self, likelihood: Likelihood, quality: Quality) -> tuple["Track", float]:
        """The track given an observation, and that observation's log density."""

        def log_mass_on(lattice: Lattice) -> Array:
            return self.log_mass_on(lattice) + log_likelihood(likelihood, lattice.points)

        lattice, seen = self.masses.lattice, likelihood.log_value(self.masses.lattice.points, or_nan=True)
        if (undefined := np.isnan(seen)).any():
            _refuse_undefined(self.masses, undefined, likelihood)
            seen[undefined] = -np.inf
        depth = quality.depth if isinstance(self.base, Moved) else self.masses.depth
        placed = place(log_mass_on, lattice, depth, quality, self.masses.log_mass + seen)
        if placed is None:
            raise ImpossibleObservationError(
                f"observing {likelihood.describe(0)} is impossible under this belief. Check the value and the model."
            )
        may_have_cliffs = placed.masses.lattice != lattice or seen.min() == -np.inf
        if may_have_cliffs and (bounded := _within_cliffs(placed.masses, likelihood)) != placed.masses.lattice:
            placed = place(log_mass_on, bounded, quality.depth, quality) or placed
        gain, flaw = placed.log_total, self._flaw_after(placed)
        if len(self.likelihoods) >= MOST_PENDING:
            return Track(placed.masses, placed.masses, flaw=flaw), gain
        return Track(placed.masses, self.base, (*self.likelihoods, likelihood), self.log_scale + gain, flaw), gain


def log_likelihood(likelihood: Likelihood, points: Scope) -> Array:
    """Cells reach far into the tails, where a model need have no meaning."""
    return np.fmax(likelihood.log_value(points, or_nan=True), -np.inf)


def _refuse_undefined(masses: Masses, undefined: Array, likelihood: Likelihood) -> None:
    """Raise the likelihood's own error, if it is NaN where there is mass."""
    cells = np.nonzero(undefined & (masses.mass > NEGLIGIBLE))
    likelihood.log_value({axis.name: axis.values[at] for axis, at in zip(masses.lattice.axes, cells, strict=True)})


def _found(placed: Placed | None) -> Placed:
    if placed is None:
        raise ModelError("this move leaves no density that a Grid can hold. Check its parameters, or use Particle.")
    return placed


def meets_cliff(mass: Array, ruled_out: Array) -> Numbers:
    """Whether a cell with some mass lies next to one that the likelihood rules out, along the last axis."""
    return ((mass[..., 1:] + mass[..., :-1] > NEGLIGIBLE) & (ruled_out[..., 1:] != ruled_out[..., :-1])).any(-1)


def _within_cliffs(masses: Masses, likelihood: Likelihood) -> Lattice:
    """Where a likelihood ends, as a count's does at a rate of zero, that end becomes the unknown's bound."""
    lattice = masses.lattice
    ruled_out = log_likelihood(likelihood, lattice.points) == -np.inf
    if not ruled_out.any():
        return lattice
    peak = np.unravel_index(np.argmax(masses.log_mass), ruled_out.shape)
    point = {axis.name: axis.values[cell] for axis, cell in zip(lattice.axes, peak, strict=True)}
    for k, axis in enumerate(lattice.axes):
        others = tuple(j for j in range(lattice.ndim) if j != k)
        closed, mass = ruled_out.all(others), masses.mass.sum(others)
        if not meets_cliff(mass, closed):
            continue
        first, last = np.flatnonzero(~closed)[[0, -1]]
        transform, values = axis.transform, axis.values
        low = _edge(likelihood, point, transform.name, values[first], values[first - 1]) if first else transform.low
        high = (
            _edge(likelihood, point, transform.name, *values[last : last + 2])
            if last < axis.size - 1
            else transform.high
        )
        transform = Transform(transform.name, low, high)
        held = transform.coordinate(values[mass > NEGLIGIBLE])
        if transform != axis.transform and (held := held[np.isfinite(held)]).size > 1:
            lattice = lattice.with_axis(k, spanning(transform, held.min(), held.max(), np.ptp(held) / 60))
    return lattice


def _edge(likelihood: Likelihood, point: Scope, name: str, inside: float, outside: float) -> float:
    """The last value, going from inside to outside, that the likelihood allows."""
    for _ in range(math.ceil(52 / 7)):  # seven bits a round
        values = np.linspace(inside, outside, 129)
        allowed = log_likelihood(likelihood, {**{n: np.array([v]) for n, v in point.items()}, name: values}) > -np.inf
        cell = min(int(np.flatnonzero(allowed).max(initial=0)), 127)
        inside, outside = values[cell : cell + 2]
    return 0.0 if inside * outside <= 0 else float(inside)
