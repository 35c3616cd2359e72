"""Snapshots of particles. They make the first of the checks in `checks.py`, and leave what fails it to the filter."""

import functools
from collections.abc import Sequence
from typing import Self

import attrs
import numpy as np

from seqbayes.arrays import Array, Numbers, dot, quiet
from seqbayes.dist import Distribution
from seqbayes.expr import Expr, Scope, evaluate_numbers
from seqbayes.filters.particle.cloud import Layout, with_errors
from seqbayes.filters.particle.tails import may_have_pole
from seqbayes.filters.particle.thresholds import LIGHT, NEAR_SCORE, RESOLVED
from seqbayes.kernels import weighted
from seqbayes.marginals.mixtures import Formula
from seqbayes.marginals.snapshots.base import Marginals, Predictions, Snapshots
from seqbayes.marginals.thresholds import SMALL, WEIGHT_TIE

_SUM_SECONDS, _SORT_SECONDS = 2e-8, 4e-8  # about what NumPy needs for each weight


@attrs.frozen(eq=False)
class CloudSnapshots(Snapshots):
    layout: Layout
    rows: Array
    """For each unknown, its value at each row and particle. Rows that share their particles have one entry."""
    weights: Array
    ancestors: Array
    """Likewise."""

    @functools.cached_property
    def points(self) -> Scope:
        return self.layout.scope(self.rows)

    def take(self, rows: Array) -> Self:
        own = rows if len(self.ancestors) > 1 else slice(None)
        return type(self)(self.layout, self.rows[:, own], self.weights[rows], self.ancestors[own])

    @property
    def kin(self) -> object:
        return self.weights.shape[1]

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        first, weights = parts[0], np.concatenate([part.weights for part in parts])
        if all(part.is_of(first) for part in parts):
            return attrs.evolve(first, weights=weights)
        rows = np.concatenate([np.broadcast_to(p.rows, (len(p.rows), *p.weights.shape)) for p in parts], 1)
        ancestors = np.concatenate([np.broadcast_to(part.ancestors, part.weights.shape) for part in parts])
        return cls(first.layout, rows, weights, ancestors)

    def is_of(self, other: Self) -> bool:
        """Whether all the rows of both have the same particles."""
        same = len(self.ancestors) == 1 and np.array_equal(self.rows, other.rows)
        return same and np.array_equal(self.ancestors, other.ancestors)

    def _full(self, values: Numbers) -> Array:
        shape = np.broadcast_shapes(np.shape(values), self.weights[:1].shape)
        return np.ascontiguousarray(values if np.shape(values) == shape else np.full(shape, values), float)

    @quiet
    def resolved(self, terms: Numbers) -> Array:
        """The average of the terms, where that is known in proportion to its size."""
        averages = weighted.averages.choose(self.weights.size * _SUM_SECONDS)
        light = LIGHT / self.weights.shape[1]
        mean, error = with_errors(averages(self._full(terms), self.weights, self.ancestors, light))
        return np.where(error <= RESOLVED, mean, np.nan)

    @quiet
    def prob(self, condition: Expr, covariates: Scope) -> Array:
        holds = self._full(evaluate_numbers(condition, self.scope(covariates)))
        chances = self.average(holds)
        smaller = self.resolved(np.abs(holds - self.by_row(chances > 0.5)))
        return np.where(np.isnan(smaller), np.nan, chances)

    @quiet
    def marginals(self, quantity: Expr, covariates: Scope) -> Marginals:
        return CloudMarginals(self, quantity, self._full(evaluate_numbers(quantity, self.scope(covariates))))

    def predictive(self, distribution: Distribution, covariates: Scope) -> Marginals | None:
        """A state that few particles are in calls for more checks."""
        if distribution.names & self.layout.states.keys():
            return None
        return CloudPredictions(self, distribution, covariates).if_plain()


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
        quantiles = weighted.quantiles.choose(snapshots.weights.size * _SORT_SECONDS)
        x = quantiles(values, snapshots.weights, p * (1 - WEIGHT_TIE))
        beyond = np.where((p > 0.5)[:, None], values > x[:, None], values < x[:, None])
        return np.where(finite & (p > 0) & (p < 1) & ~np.isnan(snapshots.resolved(beyond)), x, np.nan)


class CloudPredictions(Predictions):
    _snapshots: CloudSnapshots
    near_score = NEAR_SCORE

    def moments(self) -> tuple[Array, Array]:
        """Their tails are for the filter to look at."""
        return (unknown := np.full(len(self._snapshots), np.nan)), unknown

    @quiet
    def between(self, low: Numbers, high: Numbers) -> Array:
        """Two tails can be resolved though the little that lies between them is not."""
        chances, snapshots = super().between(low, high), self._snapshots
        terms = np.exp(self._law.log_between(snapshots.by_row(low), snapshots.by_row(high)))
        return np.where((chances > 0.5) | ~np.isnan(snapshots.resolved(terms)), chances, np.nan)

    def _typical(self) -> Array:
        """Of some hundred particles, the one nearest to their centre. The heaviest may be anywhere."""
        stride = 1 + self._snapshots.weights.shape[1] // 100
        rows, weights = self._snapshots.rows[..., ::stride], self._snapshots.weights[:, ::stride]
        squares = np.square(rows - (dot(rows, weights) / weights.sum(1))[..., None])
        distances = np.nansum(squares / squares.mean(2, keepdims=True), 0)
        return np.where(weights.any(1), stride * np.where(weights > 0, distances, np.inf).argmin(1), super()._typical())

    def _is_sure(self, formula: Formula, x: Array, terms: Array, chances: Array) -> Array:
        smaller = np.abs(terms - self._snapshots.by_row(chances > 0.5)) if (chances > 0.5).any() else terms
        return np.asarray(~np.isnan(self._snapshots.resolved(smaller)) | (chances > 1 - SMALL) & (formula != "log_pdf"))
