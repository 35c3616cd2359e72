"""Weighted sums of distributions: the next observation given weighted points, and the average over rival models."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import special

from seqbayes.arrays import Array, Numbers, quiet
from seqbayes.dist import Distribution
from seqbayes.dist.categorical import TableLaw
from seqbayes.errors import ModelError, shorten, warn
from seqbayes.expr import Labels, Scope, Value, pack
from seqbayes.marginals.laws import lacks_scatter, of_law
from seqbayes.marginals.points import Labelled, Points, in_blocks, of_points, pick_evenly, pooled_moments
from seqbayes.marginals.univariate import NEGLIGIBLE, SKETCH_LEVELS, Marginal, Undefined
from seqbayes.numerics.roots import peak

_SCORES = special.ndtri((np.arange(8) + 0.5) / 8)[:, None]
_UNSEEN = 1e-12  # a weight so small that an infinite moment there says nothing about the model


class MixedLaws(Marginal):
    """One law at each of many weighted points. The scope's arrays and the weights have one dimension."""

    def __init__(self, distribution: Distribution, scope: Scope, weights: Array) -> None:
        self._distribution, self._scope, self._weights = distribution, scope, weights
        self._law = distribution.bind(scope)[0]
        self._discrete = self._whole = distribution.discrete

    @functools.cached_property
    def _moments(self) -> tuple[float, float]:
        means, variances, weights = np.broadcast_arrays(self._law.mean(), self._law.var(), self._weights)
        kept = np.isfinite(means + variances) | (weights > _UNSEEN)
        return pooled_moments(weights[kept], means[kept], variances[kept])

    def _mean(self) -> float:
        return self._moments[0]

    def _var(self) -> float:
        return self._moments[1]

    @quiet
    def _average(self, log_function: Any, x: Array, weights: Array) -> Array:
        def average(x: Array) -> Array:
            terms = np.fmax(np.exp(log_function(x[:, None])), 0)
            return np.asarray(np.broadcast_to(terms, (len(x), len(weights))) @ weights)

        return in_blocks(average, x, len(weights))

    def _tail(self, x: Array, *, upper: bool) -> Array:
        return np.minimum(self._average(self._law.log_sf if upper else self._law.log_cdf, x, self._weights), 1)

    def _density(self, x: Array) -> Array:
        return self._average(self._law.log_pdf, x, self._weights)

    def _support(self) -> tuple[float, float]:
        low, high = self._law.support()
        return float(np.min(low)), float(np.max(high))

    def _sketch(self) -> Array:
        return self._sketched

    @functools.cached_property
    @quiet
    def _sketched(self) -> Array:
        picks = pick_evenly(self._weights, SKETCH_LEVELS)
        law = self._distribution.bind(take(self._scope, picks))[0]
        if law.discrete:  # their quantiles are slow, and their moments will do
            values = np.round(np.clip(law.mean() + _SCORES * law.sd(), *law.support()))
        else:
            values = law.from_normal(_SCORES)
        return np.sort(np.nan_to_num(np.broadcast_to(values, (len(_SCORES), len(picks)))), axis=None)[4::8]


def take(scope: Scope, rows: Any) -> dict[str, Value]:
    return {name: value[rows] for name, value in scope.items()}


def flatten(scope: Scope, names: frozenset[str], shape: tuple[int, ...]) -> dict[str, Value]:
    """The values of these names, with one entry for each point."""

    def flat(value: Value) -> Value:
        if isinstance(value, Labels):
            return Labels(flat(value.codes), value.levels)
        return np.broadcast_to(value, shape).ravel()

    return {name: flat(pack([v]) if isinstance(v, str) else v) for name, v in scope.items() if name in names}


def usable(distribution: Distribution, scope: Scope, weights: Array) -> Array:
    """Which points have weight and give the distribution valid parameters. It is loud about losing much."""
    valid = np.broadcast_to(distribution.bind(scope)[1], weights.shape)
    if (share := weights[~valid].sum() / weights.sum()) > NEGLIGIBLE:
        distribution.refuse_nan(take(scope, ~valid & (weights > NEGLIGIBLE * weights.sum() / len(weights))))
        problem = f"{shorten(distribution)} has a parameter outside its domain with probability {share:.3g}"
        remedy = "Keep it inside, with a prior that cannot leave it or with exp(...)."
        if not weights[valid].any():
            raise ModelError(f"{problem}. {remedy}")
        warn(f"{problem}, and the prediction leaves that part out. {remedy}")
    return np.asarray(valid & (weights > 0))


def of_mixed_laws(
    distribution: Distribution, scope: Scope, weights: Array, kind: type[MixedLaws] = MixedLaws
) -> Marginal:
    """The distribution of the next observation, when the unknowns take the scope's values with these weights."""
    if not distribution.names:
        return of_law(distribution.law())
    scope, weights = flatten(scope, distribution.names, np.shape(weights)), np.ravel(weights)
    kept = usable(distribution, scope, weights)
    scope, weights = take(scope, kept), weights[kept] / weights[kept].sum()
    mixed = kind(distribution, scope, weights)
    if isinstance(law := mixed._law, TableLaw):
        return of_points(law.values, weights @ np.broadcast_to(law.chances, (len(weights), len(law.labels))), True)
    return of_points(law.mean(), weights, discrete=False) if lacks_scatter(law) else mixed


class Averaged(Marginal):
    """Marginals with weights. If only some are discrete, the density is that of the others."""

    def __init__(self, parts: Sequence[Marginal], weights: Array) -> None:
        self._parts, self._weights = parts, weights
        self._discrete = all(part._discrete for part in parts)
        self._whole = all(part._whole for part in parts)

    def _mean(self) -> float:
        return pooled_moments(self._weights, [part._mean() for part in self._parts])[0]

    def _var(self) -> float:
        means, variances = np.array([(part._mean(), part._var()) for part in self._parts]).T
        return pooled_moments(self._weights, means, variances)[1]

    def _tail(self, x: Array, *, upper: bool) -> Array:
        return np.asarray(self._weights @ [part._tail(x, upper=upper) for part in self._parts]).clip(0, 1)

    def _density(self, x: Array) -> Array:
        alike = [part._density(x) if part._discrete == self._discrete else np.zeros(len(x)) for part in self._parts]
        return np.asarray(self._weights @ alike)

    def _support(self) -> tuple[float, float]:
        lows, highs = zip(*(part._support() for part in self._parts), strict=True)
        return min(lows), max(highs)

    def _sketch(self) -> Array:
        values = np.ravel([part._sketch() for part in self._parts])
        return Points(values, np.repeat(self._weights, len(SKETCH_LEVELS)), discrete=False)._sketch()

    def _check_levels(self, levels: Array) -> None:
        self._parts[int(self._weights.argmax())]._check_levels(levels)

    def _mode(self) -> float:
        modes = np.array([part._mode() for part in self._parts])
        atoms = np.array([part._chance(at) for part, at in zip(self._parts, modes, strict=True)]) * self._weights
        if not self._discrete and atoms.max() > NEGLIGIBLE:
            return float(modes[atoms.argmax()])
        places = np.unique(np.r_[modes, self._sketch()])
        return peak(self._density, places, whole=self._whole, rounds=30 if self._whole else 7)


def of_mixture(marginals: Sequence[Marginal], weights: Numbers) -> Marginal:
    """The weighted average of the marginals of rival models."""
    weights = np.asarray(weights, float)
    parts = [part for part, weight in zip(marginals, weights, strict=True) if weight > 0]
    weights = weights[weights > 0] / weights.sum()
    for part in parts:
        if len(parts) == 1 or isinstance(part, Undefined):
            return part
    tables = [part._table for part in parts if isinstance(part, Labelled | Points) and part._discrete]
    if len(tables) == len(parts):
        chances = np.concatenate([weight * table[1] for weight, table in zip(weights, tables, strict=True)])
        return of_points(pack([label for table in tables for label in table[0]]), chances, discrete=True)
    if any(isinstance(part, Labelled) for part in parts):
        raise ModelError("this quantity is a label in one model and a number in another. Ask each model on its own.")
    return Averaged(parts, weights)
