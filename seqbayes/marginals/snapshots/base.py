"""The beliefs on successive rows, as weights on points. A query is analysed once, and answered for all of them.

Each answer is checked as a filter would check it. NaN marks a row on which it fails, and the filter itself must then
take a closer look. Whether that happens depends on the row alone, so it does not matter where a series is split.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Self, TypeAlias

import numpy as np
from scipy import special

from seqbayes.arrays import Array, Numbers, dot, quiet
from seqbayes.dist import Distribution
from seqbayes.expr import Expr, Scope
from seqbayes.marginals import thresholds
from seqbayes.marginals.laws import lacks_scatter
from seqbayes.marginals.mixtures import Formula, chances_by, take
from seqbayes.marginals.univariate import tail_difference
from seqbayes.numerics.roots import find_root

Miss: TypeAlias = Callable[[Array, Array], Array]
"""How far some trials fall from their quantiles in normal score, given the trials and their rows."""


class Snapshots(ABC):
    weights: Array
    """The rows are on the first axis, and each sums to 1."""

    def __len__(self) -> int:
        return len(self.weights)

    @property
    @abstractmethod
    def points(self) -> Scope:
        """The unknowns, in arrays that broadcast to the weights. Their first axis has one entry if rows share them."""

    @abstractmethod
    def take(self, rows: Array) -> Self: ...

    @property
    @abstractmethod
    def kin(self) -> object:
        """Equal for snapshots that can be joined."""

    @classmethod
    @abstractmethod
    def joined(cls, parts: Sequence[Self]) -> Self: ...

    @abstractmethod
    def prob(self, condition: Expr, covariates: Scope) -> Array | None:
        """Covariates have an entry for each row. None says that no row can be answered."""

    @abstractmethod
    def marginals(self, quantity: Expr, covariates: Scope) -> "Marginals | None": ...

    @abstractmethod
    def predictive(self, distribution: Distribution, covariates: Scope) -> "Marginals | None": ...

    def law(self, target: Expr | Distribution, covariates: Scope) -> "Marginals | None":
        if isinstance(target, Distribution):
            return self.predictive(target, covariates)
        return self.marginals(target, covariates)

    def by_row(self, values: Numbers) -> Numbers:
        """Values with an entry for each row, shaped to broadcast against the weights."""
        return values[(slice(None), *[None] * (self.weights.ndim - 1))] if getattr(values, "shape", ()) else values

    def scope(self, covariates: Scope, points: Scope | None = None) -> Scope:
        return {**{name: self.by_row(values) for name, values in covariates.items()}, **(points or self.points)}

    def average(self, terms: Numbers) -> Array:
        terms = np.broadcast_to(terms, np.broadcast_shapes(np.shape(terms), (1, *self.weights.shape[1:])))
        return np.asarray(dot(terms.reshape(len(terms), -1), self.weights.reshape(len(self), -1)))

    def moments(self, means: Numbers, variances: Numbers = 0.0) -> tuple[Array, Array]:
        """The mean and variance of a quantity, from those at each point."""
        centre = self.average(means)
        residuals = means - self.by_row(centre)
        shift = self.average(residuals)  # so that a large offset costs no precision
        return centre + shift, self.average(np.square(residuals) + variances) - shift**2


def merged(parts: Sequence[Snapshots]) -> Iterator[Snapshots]:
    """Neighbours joined, as far as they can be and still fit in the processor's cache."""
    for _, group in itertools.groupby(parts, lambda part: part.kin):
        alike = list(group)
        ends = np.cumsum([part.weights.size for part in alike])
        for _, some in itertools.groupby(zip(ends // thresholds.BLOCK, alike, strict=True), lambda pair: pair[0]):
            first, *others = (part for _, part in some)
            yield first.joined([first, *others]) if others else first


class Marginals(ABC):
    """The distribution of one quantity on each row. Arguments and answers have an entry for each."""

    discrete = False

    @abstractmethod
    def moments(self) -> tuple[Array, Array]:
        """The mean and the variance."""

    @abstractmethod
    def quantile(self, p: Array) -> Array: ...

    def mean(self) -> Array:
        return self.moments()[0]

    def sd(self) -> Array:
        return np.asarray(np.sqrt(self.moments()[1]))

    def mode(self) -> None:
        """It takes a search that only the filter can make."""
        return


class Predictions(Marginals):
    """The next observation: a law at each point. A subclass says which sums of those can be trusted."""

    def __init__(self, snapshots: Snapshots, distribution: Distribution, covariates: Scope) -> None:
        self._snapshots, self._distribution, self._covariates = snapshots, distribution, covariates
        self._scope = {name: value for name, value in snapshots.scope(covariates).items() if name in distribution.names}
        self._law, valid = distribution.bind(self._scope)
        self._is_shared = all(value.shape[0] == 1 for value in self._scope.values())
        self._valid = snapshots.average(np.logical_not(valid)) < thresholds.UNSEEN * thresholds.TINY
        self.discrete = distribution.discrete

    def if_plain(self) -> Self | None:
        """Labels, and observations with no scatter, are for the filter."""
        return None if self._distribution.labels or lacks_scatter(self._law) or not self._scope else self

    @abstractmethod
    def _is_sure(self, formula: Formula, x: Array, terms: Array, chances: Array) -> Array:
        """Whether these averages of the terms are right, in proportion to their size where that is small."""

    def _has_placed(self, formula: Formula, x: Array, terms: Array, chances: Array) -> Array:
        """Likewise for the tail beyond a quantile."""
        return self._is_sure(formula, x, terms, chances)

    def _terms(self, formula: Formula, x: Array) -> Array:
        """Counts repeat from row to row, so each is worked out once."""
        values, positions = np.unique(x, return_inverse=True) if self._is_shared else (x, slice(None))
        return chances_by(formula, self._law, self._snapshots.by_row(values))[positions]

    @quiet
    def _chance(self, formula: Formula, x: Numbers) -> Array:
        x = np.broadcast_to(x, len(self._snapshots))
        chances = self._snapshots.average(terms := self._terms(formula, x))
        return np.where(self._valid & self._is_sure(formula, x, terms, chances), chances, np.nan)

    def _tail(self, near: Formula, far: Formula, x: Numbers) -> Array:
        """One that is close to 1 comes from the other."""
        x = np.broadcast_to(x, len(self._snapshots))
        chances = self._chance(near, x)
        likely = chances > 1 - thresholds.SMALL
        return np.where(likely, 1 - self._chance(far, x), chances) if likely.any() else chances

    def cdf(self, x: Numbers) -> Array:
        return self._tail("cdf", "sf", x)

    def sf(self, x: Numbers) -> Array:
        return self._tail("sf", "cdf", x)

    def between(self, low: Numbers, high: Numbers) -> Array:
        return np.asarray(tail_difference(self.cdf, self.sf, low, high))

    def pmf(self, x: Numbers) -> Array:
        return self._chance("pdf", x)

    @quiet
    def quantile(self, p: Array) -> Array:
        values, inside = np.full(len(p), np.nan), self._valid & (np.minimum(p, 1 - p) >= thresholds.TINY)
        for upper, rows in (False, inside & (p <= 0.5)), (True, inside & (p > 0.5)):
            if rows.any():
                values[rows] = self._part(np.flatnonzero(rows))._inverse(p[rows], upper=upper)  # noqa: SLF001
        return values

    def _part(self, rows: Array) -> Self:
        if len(rows) == len(self._snapshots):
            return self
        return type(self)(self._snapshots.take(rows), self._distribution, take(self._covariates, rows))

    def _inverse(self, p: Array, *, upper: bool) -> Array:
        """A search on the normal score of the nearer tail, which is nearly straight."""
        formula: Formula = "sf" if upper else "cdf"
        targets, sign = special.ndtri(p) - thresholds.SCORE_TIE, -1 if upper else 1
        terms = np.empty(self._snapshots.weights.shape)  # at each row's latest trial

        def miss(x: Array, rows: Array) -> Array:
            part = self._part(rows)
            terms[rows] = tried = part._terms(formula, x)  # noqa: SLF001
            return np.asarray(sign * special.ndtri(np.minimum(part._snapshots.average(tried), 1)) - targets[rows])  # noqa: SLF001

        limit = x = self._root(miss, self._guesses(targets))
        if self.discrete:  # the tail that holds the quantile itself
            terms = self._terms(formula, limit := x - upper)
        return np.where(self._has_placed(formula, limit, terms, self._snapshots.average(terms)), x, np.nan)

    def _root(self, miss: Miss, guesses: Array) -> Array:
        misses = np.array([miss(guess, np.arange(len(guess))) for guess in guesses])
        return find_root(miss, guesses, misses, near=thresholds.NEAR_SCORE, whole=self.discrete, open_ends=True)

    def _typical(self) -> Array:
        """The position of one point on each row."""
        return np.asarray(self._snapshots.weights.reshape(len(self._snapshots), -1).argmax(1))

    def _guesses(self, scores: Array) -> Array:
        """Two places near each quantile, from the law at a typical point."""
        weights = self._snapshots.weights
        peaks = (np.arange(len(weights)), *np.unravel_index(self._typical(), weights.shape[1:]))
        scope = {name: _at(value, peaks) for name, value in self._scope.items()}
        law = self._distribution.bind(scope)[0]
        if self.discrete:
            first = np.floor(np.clip(law.mean() + scores * law.sd(), *law.support()))
            return np.nan_to_num([first, first + np.ceil(law.sd() / 4 + 1e-9)])
        return np.asarray(np.nan_to_num(law.from_normal(scores + np.array([[-0.5], [0.5]]) * thresholds.GUESS_GAP)))


def _at(value: Numbers, index: tuple[Array, ...]) -> Numbers:
    """As if the value had been broadcast."""
    return value[tuple(each % size for each, size in zip(index, value.shape, strict=True))]
