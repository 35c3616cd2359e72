"""The joint density of one to three unknowns, known both on the cells of a lattice and between them.

A grid's masses make one by interpolation. So does a single law, exactly, with cells evenly spaced in normal score.
"""

import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from scipy import special

from seqbayes.arrays import Array, Numbers, quiet
from seqbayes.dist.law import Law
from seqbayes.dist.normal import NormalLaw
from seqbayes.expr import Expr, Scope
from seqbayes.likelihoods import Likelihood
from seqbayes.marginals.interpolation import Surface, misfit
from seqbayes.numerics.lattice import Lattice, Masses

_STEP, _REACH = 0.25, 37.0  # a law's cells, in normal scores; beyond that reach a tail underflows
_FALLS = np.arange(10.0)  # nats below a face at which to look for an event; lattices reach at least 17 below the peak
_STANDARD = NormalLaw(0.0, 1.0)


class Density(ABC):
    mass: Array
    points: Scope
    """The unknowns at every cell, in arrays that broadcast to the shape of `mass`."""
    bounds: dict[str, tuple[float, float]]
    orders: dict[str, int]
    """For an unknown that is known to have no variance: 1 if it has a mean, and 0 if not."""
    floor: float
    """A cell with no more mass than this plays no part."""

    @abstractmethod
    def values(self, index: Sequence[Numbers]) -> Scope: ...

    @abstractmethod
    def log_density(self, index: Sequence[Numbers]) -> Array:
        """The log of the mass per cell."""

    @abstractmethod
    def draw(self, n: int, rng: np.random.Generator) -> Scope: ...

    def exact_mass(self, low: Array, high: Array) -> Array | None:
        """The probability between two indices, if there is a formula."""
        return None

    @abstractmethod
    def beyond(self, terms: Array) -> float:
        """How much a sum of these terms, one for each cell and none negative, may lack. Infinite if it diverges."""

    @functools.cached_property
    def unseen(self) -> float:
        """The probability that lies beyond the cells."""
        return self.beyond(self.mass)

    @functools.cached_property
    def live(self) -> Array:
        """The cells in or beside which the density may be above the floor."""
        return self.mass > self.floor

    @functools.cached_property
    def sharpness(self) -> float:
        """One over the density's shortest scale, in cells: the root of the largest Fisher information of an axis."""
        root = np.sqrt(self.mass)
        return max(2 * math.sqrt(np.square(np.diff(root, axis=axis)).sum()) for axis in range(root.ndim))

    @functools.cached_property
    def classes(self) -> Array:
        return parity_classes(self.mass.shape)

    def corners(self, names: frozenset[str]) -> Iterator[Scope]:
        """Each combination of these unknowns' bounds."""
        for corner in itertools.product(*(self.bounds[name] for name in names)):
            yield dict(zip(names, corner, strict=True))


def parity_classes(shape: tuple[int, ...]) -> Array:
    """Which of the interleaved lattices of twice the spacing each cell is on."""
    return np.tensordot(2 ** np.arange(len(shape)), np.indices(shape) % 2, 1)


def on_faces(shape: tuple[int, ...]) -> Array:
    """Which cells are outermost along some axis."""
    return np.pad(np.zeros(np.subtract(shape, 2), bool), 1, constant_values=True)


def _faces(terms: Array) -> Iterator[tuple[int, int, Array, Array]]:
    """Each face's axis, its place on that, its terms, and the rate at which their sum shrinks from layer to layer."""
    cells = tuple(range(1, terms.ndim))
    for axis in cells:
        for outer, inner in ((0, 1), (length - 1, length - 2)) if (length := terms.shape[axis]) > 1 else ():
            face = terms.take([outer], axis)
            rate = face.sum(cells, keepdims=True) / terms.take([inner], axis).sum(cells, keepdims=True)
            yield axis, outer, face, np.fmin(rate, 1 - 1 / length)


@quiet
def beyond_faces(terms: Array) -> Array:
    """What sums over a lattice may lack, for each row on the first axis.

    Each face's layers go on shrinking at the rate of the last two, or else go on for the lattice's length.
    """
    parts = ((face * rate / (1 - rate)).reshape(len(terms), -1).sum(1) for _, _, face, rate in _faces(terms))
    return np.minimum(sum(parts, np.zeros(len(terms))), 1e300)


@quiet
def carried_outward(mass: Array, lattice: Lattice, chance: Callable[[Scope], Numbers]) -> Array:
    """Likewise for the mean of a chance: the mass of each face is carried to wherever the chance is not zero."""
    total = np.zeros(1)
    for axis, outer, face, rate in _faces(mass):
        index: list[Numbers] = list(np.indices(face.shape, float, sparse=True))
        layers = _FALLS.reshape([-1 if k == axis else 1 for k in range(face.ndim)]) / -np.log(rate)
        index[axis] = outer + (layers if outer else -layers)
        chances = np.nan_to_num(face * chance(lattice.values(index[1:])) + 0 * layers)
        met, rate = chances.sum(axis=tuple(k for k in range(1, face.ndim) if k != axis)), rate.ravel()
        total = total + np.maximum(met[:, 1:], met[:, :-1]) @ np.exp(-_FALLS[:-1]) * rate**0.5 / (1 - rate)
    return total


class LatticeDensity(Density):
    def __init__(self, masses: Masses) -> None:
        self.masses, self.mass, self.points = masses, masses.mass, masses.lattice.points
        self.bounds = {each.name: (each.low, each.high) for each in masses.lattice.transforms}
        self.orders = masses.orders
        self.floor = 1e-22 * self.mass.max()  # deeper than any grid keeps its edges

    @functools.cached_property
    def surface(self) -> Surface:
        return Surface(self.masses.log_mass)

    def values(self, index: Sequence[Numbers]) -> Scope:
        return self.masses.lattice.values(index)

    def log_density(self, index: Sequence[Numbers]) -> Array:
        return self.surface(index)

    def draw(self, n: int, rng: np.random.Generator) -> Scope:
        return self.values(list(self.surface.draw(n, rng)))

    def beyond(self, terms: Array) -> float:
        return float(beyond_faces(terms[None])[0])

    # What small probabilities need.

    @functools.cached_property
    def misfit(self) -> Array:
        """About how far the interpolated log density is off beside each cell."""
        return misfit(self.masses.log_mass)

    def lacks(self, chance: Callable[[Scope], Numbers], enough: float) -> float:
        """How much the mean of a chance may lack. An estimate under `enough` is not worth making closer."""
        if self.unseen <= enough:
            return self.unseen
        return float(carried_outward(self.mass[None], self.masses.lattice, chance)[0])

    def focused_on(self, event: Expr) -> Iterator[tuple["LatticeDensity | None", float]]:
        """Densities that are ever more confined to an event, or None while it is too rare there; each with a weight.

        Throughout the event, this density is the weight times that one. Masses alone offer none.
        """
        return iter(())

    def evidence(self, likelihood: Likelihood) -> float | None:
        """The mean of a likelihood, from a lattice that is placed for it; None if there can be none."""
        return None


class LawDensity(Density):
    """Where floats can no longer tell the law's quantiles apart, the unknown stays at the last that they can."""

    floor = 0.0

    def __init__(self, law: Law, name: str) -> None:
        self._law, self._name, self.orders = law, name, {}
        scores = np.arange(-_REACH, _REACH + _STEP, _STEP)
        values, (low, high) = self._at(scores), map(float, law.support())
        sound = (
            (values > low) & (values < high) & (np.abs(values) < 1e300) & ((values == 0) | (np.abs(values) > 1e-300))
        )
        sound[1:] &= ~(values[1:] < values[:-1])
        middle = int(np.argmin(np.where(sound, np.abs(scores), np.inf)))
        faults = np.r_[-1, np.flatnonzero(~sound), len(scores)]
        self._first, self._last = faults[faults < middle].max() + 1, faults[faults > middle].min() - 1
        self.mass = np.exp(_STANDARD.log_pdf(scores)) * _STEP
        self.points = {name: values[np.clip(np.arange(len(scores)), self._first, self._last)]}
        self.bounds = {name: (low, high)}

    @quiet
    def _at(self, scores: Array) -> Array:
        if isinstance(self._law, NormalLaw):
            return np.asarray(self._law.from_normal(scores))
        values, tails, lower = np.empty(scores.shape), special.ndtr(-np.abs(scores)), scores < 0
        values[lower], values[~lower] = self._law.quantile(tails[lower]), self._law.upper_quantile(tails[~lower])
        return values

    def values(self, index: Sequence[Numbers]) -> Scope:
        return {self._name: self._at(np.clip(index[0], self._first, self._last) * _STEP - _REACH)}

    def log_density(self, index: Sequence[Numbers]) -> Array:
        return np.asarray(_STANDARD.log_pdf(index[0] * _STEP - _REACH) + math.log(_STEP))

    def draw(self, n: int, rng: np.random.Generator) -> Scope:
        return self.values([(rng.standard_normal(n) + _REACH) / _STEP])

    def exact_mass(self, low: Array, high: Array) -> Array:
        side = np.where(low * _STEP > _REACH, -1, 1)  # from the nearer tail
        return np.asarray(np.abs(np.diff(special.ndtr(side * (np.array([low, high]) * _STEP - _REACH)), axis=0)[0]))

    @functools.cached_property
    def unseen(self) -> float:
        return float(self.mass[: self._first].sum() + self.mass[self._last + 1 :].sum())

    def beyond(self, terms: Array) -> float:
        """A term that overflows ends the cells too. If the terms are not falling by then, their sum diverges."""
        finite = np.flatnonzero(np.isfinite(terms[self._first : self._last + 1])) + self._first
        if len(finite) < 10:
            return math.inf
        total = 0.0
        for outer, inner in (finite[1], finite[9]), (finite[-2], finite[-10]):
            rate = (terms[outer] / terms[inner]) ** (1 / 8) if terms[inner] else 0.0
            matters = terms[outer - 1 : outer + 2].max() > 1e-9 * terms[finite].max()
            if rate > 0.995 and self.mass[outer] < 1e-9 and matters:
                return math.inf
            total += terms[outer] * min(rate / (1 - rate) if rate < 1 else math.inf, len(terms))
        return total
