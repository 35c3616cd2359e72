"""Snapshots of particles. They make the first of the checks in `checks.py`, and leave what fails it to the filter."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Self

import attrs
import numpy as np

from seqbayes.arrays import Array, Numbers, dot, quiet
from seqbayes.dist import Distribution
from seqbayes.dist.law import Law
from seqbayes.errors import SeqbayesError
from seqbayes.expr import Expr, Scope, evaluate_numbers
from seqbayes.filters.particle.checks import Caution
from seqbayes.filters.particle.cloud import Layout, are_resolved, averages, quantiles
from seqbayes.filters.particle.tails import may_have_pole
from seqbayes.filters.particle.thresholds import HIDDEN, NEAR_SCORE, NEGLIGIBLE, TAIL_DECADE, UNDRAWN
from seqbayes.marginals.mixtures import Formula, chances_by
from seqbayes.marginals.snapshots.base import Marginals, Miss, Predictions, Snapshots
from seqbayes.marginals.thresholds import BLOCK, GUESS_GAP, SMALL, WEIGHT_TIE
from seqbayes.numerics.roots import find_root


@attrs.frozen(eq=False)
class CloudSnapshots(Snapshots):
    layout: Layout
    rows: Array
    """For each unknown, its value at each row and particle. Rows that share their particles have one entry."""
    weights: Array
    ancestors: Array
    """Likewise."""
    caution: Caution = attrs.field(factory=Caution)

    @functools.cached_property
    def points(self) -> Scope:
        return self.layout.scope(self.rows)

    def take(self, rows: Array | slice) -> Self:
        own = rows if len(self.ancestors) > 1 else slice(None)
        return attrs.evolve(self, rows=self.rows[:, own], weights=self.weights[rows], ancestors=self.ancestors[own])

    @property
    def kin(self) -> object:
        """Rows that share their particles are far quicker to answer for, so other particles are kept from them."""
        return self.weights.shape[1], self.caution, len(self.ancestors) < len(self) and self.rows[:, 0, 0].tobytes()

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        first, weights = parts[0], np.concatenate([part.weights for part in parts])
        if all(part.is_of(first) for part in parts):
            return attrs.evolve(first, weights=weights)
        rows = np.concatenate([np.broadcast_to(p.rows, (len(p.rows), *p.weights.shape)) for p in parts], 1)
        ancestors = np.concatenate([np.broadcast_to(part.ancestors, part.weights.shape) for part in parts])
        return attrs.evolve(first, rows=rows, weights=weights, ancestors=ancestors)

    def is_of(self, other: Self) -> bool:
        """Whether all the rows of both have the same particles."""
        same = len(self.ancestors) == 1 and np.array_equal(self.rows, other.rows)
        return same and np.array_equal(self.ancestors, other.ancestors)

    def _full(self, values: Numbers) -> Array:
        shape = np.broadcast_shapes(np.shape(values), self.weights[:1].shape)
        return np.asarray(values if np.shape(values) == shape else np.full(shape, values), float)

    @quiet
    def resolved(self, terms: Numbers, within: float = math.inf) -> Array:
        """The average of some chances, where the smaller of it and its complement is known in proportion to its size,
        and its standard error is `within` a limit.
        """
        arrays = self._full(terms), self.weights, self.ancestors
        means, errors = averages(*arrays, self.caution.light_below, smaller=True)
        return np.where(are_resolved(np.minimum(means, 1 - means), errors) & (errors * means <= within), means, np.nan)

    @quiet
    def may_hide(self, names: Collection[str], chances: Array, terms_at: Callable[[Scope], Array]) -> Array:
        """Whether much of each small average may come from beyond the particles, however well they agree on it.

        The outermost are drawn out, as their tails go on, to where a small part of that chance is left. If the terms
        are large there, it may. Nothing shows how a count's tail goes on, or a jump that was hardly taken.
        """
        edge = UNDRAWN / self.weights.shape[1]
        small: Array = chances < edge
        if not small.any() or self.caution.few_jumped or set(names).intersection(self.layout.counts):
            return small
        decades = np.log10(edge / (HIDDEN * np.clip(chances, NEGLIGIBLE, edge)))[:, None]
        far, outermost = dict(self.points), np.zeros(self.weights.shape[1], bool)
        for name in set(names).intersection(far).difference(self.layout.states):
            values, levels = far[name], (0.5, *TAIL_DECADE, *np.subtract(1, TAIL_DECADE))
            middle, *marks = (quantiles(values, self.weights, np.full(len(self), p))[:, None] for p in levels)
            near_low, low, near_high, high = np.array(marks) - middle
            gaps = values - middle
            stretches = np.fmax([low / near_low, high / near_high], 1) ** decades
            far[name] = middle + gaps * np.where(gaps < 0, *stretches)
            outermost |= ((gaps < near_low) | (gaps > near_high)).any(0)
        try:
            terms = terms_at({name: values[:, outermost] for name, values in far.items()}) if outermost.any() else 0.0
        except SeqbayesError:  # the model need not make sense so far out
            return small
        return np.asarray(small & (np.nansum(self.weights[:, outermost] * terms, 1) > edge))

    def prob(self, condition: Expr, covariates: Scope) -> Array:
        return self.resolved(evaluate_numbers(condition, self.scope(covariates)))

    @quiet
    def marginals(self, quantity: Expr, covariates: Scope) -> Marginals:
        return CloudMarginals(self, quantity, self._full(evaluate_numbers(quantity, self.scope(covariates))))

    def predictive(self, distribution: Distribution, covariates: Scope) -> Marginals | None:
        """A state that few particles are in calls for more checks."""
        if distribution.names & self.layout.states.keys():
            return None
        return CloudPredictions(self, distribution, covariates).if_plain()


@attrs.define
class Album:
    """Successive clouds, written straight into snapshots of many rows. Joining those would copy them all again."""

    _places: dict[int, tuple[CloudSnapshots, int]] = attrs.field(factory=dict)
    _page: CloudSnapshots | None = None
    _used: int = 0

    def add(self, number: int, layout: Layout, rows: Array, ancestors: Array, caution: Caution) -> Array:
        """This returns the place for the cloud's weights, to be filled."""
        page, size = self._page, len(ancestors)
        if page is None or self._used == len(page) or page.kin != (size, caution, False):
            shape, self._used = (max(1, BLOCK // size), size), 0
            arrays = np.empty((len(rows), *shape)), np.empty(shape), np.empty(shape, np.intp)
            self._page = page = CloudSnapshots(layout, *arrays, caution)
        page.rows[:, self._used], page.ancestors[self._used] = rows, ancestors
        self._places[number], self._used = (page, self._used), self._used + 1
        return np.asarray(page.weights[self._used - 1])

    def of(self, numbers: list[int]) -> Iterator[CloudSnapshots]:
        for page, places in itertools.groupby(map(self._places.__getitem__, numbers), operator.itemgetter(0)):
            rows = np.array([row for _, row in places])
            yield page.take(slice(rows[0], rows[-1] + 1) if (np.diff(rows) == 1).all() else rows)


@attrs.frozen(eq=False)
class CloudMarginals(Marginals):
    snapshots: CloudSnapshots
    expr: Expr
    values: Array

    @quiet
    def moments(self) -> tuple[Array, Array]:
        """Tails that may be heavy are for the filter to look at."""
        mean, var = self.snapshots.moments(self.values)
        sure = np.isfinite(var) & (
            self.expr.names.isdisjoint(self.snapshots.layout.heavy) and not may_have_pole(self.expr)
        )
        return np.where(sure, mean, np.nan), np.where(sure, var, np.nan)

    @quiet
    def quantile(self, p: Array) -> Array:
        snapshots, values = self.snapshots, self.values
        if not (finite := np.isfinite(values.sum(1))).all():
            values = np.where(finite[:, None], values, 0.0)
        x = quantiles(values, snapshots.weights, p * (1 - WEIGHT_TIE))
        beyond = (values != x[:, None]) & ((values > x[:, None]) == (p > 0.5)[:, None])
        placed = ~np.isnan(snapshots.resolved(beyond, snapshots.caution.placed))
        return np.where(finite & (p > 0) & (p < 1) & placed, x, np.nan)


class CloudPredictions(Predictions):
    _snapshots: CloudSnapshots

    def moments(self) -> tuple[Array, Array]:
        """Their tails are for the filter to look at."""
        return (unknown := np.full(len(self._snapshots), np.nan)), unknown

    @quiet
    def between(self, low: Numbers, high: Numbers) -> Array:
        """Two tails can be resolved though the little that lies between them is not."""
        chances, snapshots = super().between(low, high), self._snapshots

        def under(law: Law) -> Array:
            return np.asarray(np.exp(law.log_between(snapshots.by_row(low), snapshots.by_row(high))))

        return np.where((chances > 0.5) | self._resolves(under(self._law), under), chances, np.nan)

    def _resolves(self, terms: Array, under: Callable[[Law], Array]) -> Array:
        """Whether the average of some chances stands. They are those `under` the law at each particle."""
        chances = self._snapshots.resolved(terms)

        def smaller_at(points: Scope) -> Array:
            law, valid = self._distribution.bind(self._snapshots.scope(self._covariates, points))
            return np.where(valid, np.abs((chances > 0.5)[:, None] - under(law)), 0.0)

        hidden = self._snapshots.may_hide(self._distribution.names, np.minimum(chances, 1 - chances), smaller_at)
        return np.asarray(~np.isnan(chances) & ~hidden)

    def _root(self, miss: Miss, guesses: Array) -> Array:
        """Each trial takes every particle, so the second is a Newton step, and a secant is often all that is left."""
        if self.discrete:
            return super()._root(miss, guesses)
        at_a = miss(a := guesses.mean(0), every := np.arange(guesses.shape[1]))
        b = a - np.clip(at_a, -1, 1) * np.ptp(guesses, axis=0) / GUESS_GAP
        at_b = miss(b := np.where(np.abs(b - a) > 0, b, guesses[1]), every)
        x = b - at_b * (b - a) / (at_b - at_a)
        if len(rest := np.flatnonzero(~(np.abs(at_b) < np.minimum(NEAR_SCORE, np.abs(at_a) / 2)))):
            ends, misses = (np.where(a < b, pair, pair[::-1])[:, rest] for pair in ((a, b), (at_a, at_b)))
            x[rest] = find_root(lambda x, some: miss(x, rest[some]), ends, misses, near=NEAR_SCORE, open_ends=True)
        return np.asarray(x)

    def _typical(self) -> Array:
        """Of some hundred particles, the one nearest to their centre. The heaviest may be anywhere."""
        stride = 1 + self._snapshots.weights.shape[1] // 100
        rows, weights = self._snapshots.rows[..., ::stride], self._snapshots.weights[:, ::stride]
        squares = np.square(rows - (dot(rows, weights) / weights.sum(1))[..., None])
        distances = np.nansum(squares / squares.mean(2, keepdims=True), 0)
        return np.where(weights.any(1), stride * np.where(weights > 0, distances, np.inf).argmin(1), super()._typical())

    def _is_sure(self, formula: Formula, x: Array, terms: Array, chances: Array) -> Array:
        resolved = self._resolves(terms, lambda law: chances_by(formula, law, self._snapshots.by_row(x)))
        return np.asarray(resolved | (chances > 1 - SMALL) & (formula != "pdf"))
