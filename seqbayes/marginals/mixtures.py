"""Weighted sums of distributions: the next observation given weighted points, and the average over rival models."""

import functools
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
from scipy import special

from seqbayes.arrays import Array, Numbers, quiet
from seqbayes.dist import Distribution
from seqbayes.dist.categorical import TableLaw
from seqbayes.dist.law import Law
from seqbayes.errors import AccuracyWarning, Answer, ModelError, shorten
from seqbayes.expr import Label, Labels, Scope, Value, label_key, pack
from seqbayes.marginals.laws import lacks_scatter, of_law
from seqbayes.marginals.points import Labelled, Points, in_blocks, of_points, pick_evenly, pooled_moments
from seqbayes.marginals.thresholds import NEGLIGIBLE, ROUGH_SHARE, SMALL, UNSEEN
from seqbayes.marginals.univariate import SKETCH_LEVELS, Delegating, Integrated, Undefined, Univariate

Formula: TypeAlias = Literal["cdf", "sf", "pdf"]

_SCORES = special.ndtri((np.arange(8) + 0.5) / 8)[:, None]


def chances_by(formula: Formula, law: Law, x: Numbers) -> Array:
    """A law's tail or density, with zero where it is undefined."""
    return np.asarray(np.fmax(getattr(law, formula)(x), 0))


class MixedLaws(Integrated):
    """One law at each of many weighted points. The scope's arrays and the weights have one dimension."""

    def __init__(self, distribution: Distribution, scope: Scope, weights: Array) -> None:
        self._distribution, self._scope, self._weights = distribution, scope, weights
        self.law = distribution.bind(scope)[0]
        self.discrete = self.whole = distribution.discrete

    @functools.cached_property
    def _moments(self) -> tuple[Answer, Answer]:
        means, variances, weights = np.broadcast_arrays(self.law.mean(), self.law.var(), self._weights)
        kept = np.isfinite(means + variances) | (weights > UNSEEN)
        mean, var = pooled_moments(weights[kept], means[kept], variances[kept])
        return Answer(mean), Answer(var)

    @quiet
    def _average(self, formula: Formula, x: Array) -> Array:
        def average(x: Array) -> Array:
            terms = chances_by(formula, self.law, x[:, None])
            return np.asarray(np.broadcast_to(terms, (len(x), len(self._weights))) @ self._weights)

        return in_blocks(average, x, len(self._weights))

    def tail(self, x: Array, *, upper: bool) -> Array:
        return np.minimum(self._average("sf" if upper else "cdf", x), 1)

    def density(self, x: Array) -> Array:
        return self._average("pdf", x)

    def support(self) -> tuple[float, float]:
        low, high = self.law.support()
        return float(np.min(low)), float(np.max(high))

    def sample(self, n: int, rng: np.random.Generator) -> Array:
        return self._draws(take(self._scope, pick_evenly(self._weights, rng.random(n))), n, rng)

    def _draws(self, scope: Scope, n: int, rng: np.random.Generator) -> Array:
        return np.asarray(self._distribution.bind(scope)[0].sample(rng, n), float)

    def sketch(self) -> Array:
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


def usable(distribution: Distribution, scope: Scope, weights: Array) -> tuple[Array, list[AccuracyWarning]]:
    """Which points have weight and give the distribution valid parameters, and a warning if that loses much."""
    warnings = []
    valid = np.broadcast_to(distribution.bind(scope)[1], weights.shape)
    if (share := weights[~valid].sum() / weights.sum()) > NEGLIGIBLE:
        distribution.refuse_nan(take(scope, ~valid & (weights > NEGLIGIBLE * weights.sum() / len(weights))))
        problem = f"{shorten(distribution)} has a parameter outside its domain with probability {share:.3g}"
        remedy = "Keep it inside, with a prior that cannot leave it or with exp(...)."
        if not weights[valid].any():
            raise ModelError(f"{problem}. {remedy}")
        warnings.append(AccuracyWarning(f"{problem}, and the prediction leaves that part out. {remedy}"))
    return np.asarray(valid & (weights > 0)), warnings


def of_mixed_laws(
    distribution: Distribution, scope: Scope, weights: Array, kind: type[MixedLaws] = MixedLaws
) -> Univariate:
    """The distribution of the next observation, when the unknowns take the scope's values with these weights."""
    if not distribution.names:
        return of_law(distribution.law())
    scope, weights = flatten(scope, distribution.names, np.shape(weights)), np.ravel(weights)
    kept, warnings = usable(distribution, scope, weights)
    scope, weights = take(scope, kept), weights[kept] / weights[kept].sum()
    mixed: Univariate = (laws := kind(distribution, scope, weights))
    if isinstance(law := laws.law, TableLaw):
        mixed = of_points(law.values, weights @ np.broadcast_to(law.chances, (len(weights), len(law.labels))), True)
    elif lacks_scatter(law):
        mixed = of_points(law.mean(), weights, discrete=False)
    return mixed.with_warnings(warnings)


class Averaged(Univariate):
    """Marginals with weights. If only some are discrete, the density is that of the others."""

    def __init__(self, parts: Sequence[Univariate], weights: Array) -> None:
        self._parts, self._weights = parts, weights
        self.discrete = all(part.discrete for part in parts)
        self.whole = all(part.whole for part in parts)

    def mean(self) -> float:
        return pooled_moments(self._weights, [part.mean() for part in self._parts])[0]

    def var(self) -> float:
        means, variances = np.array([(part.mean(), part.var()) for part in self._parts]).T
        return pooled_moments(self._weights, means, variances)[1]

    def tail(self, x: Array, *, upper: bool) -> Array:
        return np.asarray(self._weights @ [part.tail(x, upper=upper) for part in self._parts]).clip(0, 1)

    def density(self, x: Array) -> Array:
        alike = [part.density(x) if part.discrete == self.discrete else np.zeros(len(x)) for part in self._parts]
        return np.asarray(self._weights @ alike)

    def support(self) -> tuple[float, float]:
        lows, highs = zip(*(part.support() for part in self._parts), strict=True)
        return min(lows), max(highs)

    def sketch(self) -> Array:
        values = np.ravel([part.sketch() for part in self._parts])
        return Points(values, np.repeat(self._weights, len(SKETCH_LEVELS)), discrete=False).sketch()

    def sample(self, n: int, rng: np.random.Generator) -> Array:
        counts = zip(self._parts, rng.multinomial(n, self._weights).tolist(), strict=True)
        return rng.permutation(np.concatenate([part.sample(count, rng) for part, count in counts]))

    def take_warnings(self) -> list[AccuracyWarning]:
        return super().take_warnings() + [each for part in self._parts for each in part.take_warnings()]

    # Each part may check the answers that users ask for.

    def cdf(self, x: Numbers) -> Numbers:
        return self._weighted([part.cdf(x) for part in self._parts])

    def sf(self, x: Numbers) -> Numbers:
        return self._weighted([part.sf(x) for part in self._parts])

    def pmf(self, x: Any) -> Numbers:
        return self._weighted([part.pmf(x) for part in self._parts]) if self.discrete else super().pmf(x)

    def between(self, low: float, high: float) -> float:
        return float(self._weighted([part.between(low, high) for part in self._parts]))

    def _weighted(self, chances: list[Numbers]) -> Numbers:
        total = np.tensordot(self._weights, chances, 1).clip(0, 1)
        return total if total.ndim else float(total)

    def check_levels(self, levels: Array) -> None:
        """A far quantile is sought among tails that may be rough, so they are compared with the checked ones."""
        self._parts[int(self._weights.argmax())].check_levels(levels)
        for level in levels[(np.abs(levels - 0.5) > 0.5 - SMALL) & (levels > 0) & (levels < 1)]:
            x, upper = self.quantile(np.array([level])), level > 0.5
            gap = (self.sf if upper else self.cdf)(x) - self.tail(x, upper=upper)
            if abs(gap[0]) > ROUGH_SHARE * min(level, 1 - level):
                self.warn("a quantile this far out could not be confirmed among the models. Ask each model on its own.")

    def mode(self) -> float:
        modes = np.array([part.mode() for part in self._parts])
        atoms = np.array([part.chance(at) for part, at in zip(self._parts, modes, strict=True)]) * self._weights
        if not self.discrete and atoms.max() > NEGLIGIBLE:
            return float(modes[atoms.argmax()])
        return self._peak_among(modes)


class Pooled(Delegating):
    """The tables of discrete marginals as one, with the probabilities that each part has checked."""

    def __init__(self, table: Univariate, parts: Sequence[Univariate], weights: Array) -> None:
        super().__init__(table)
        self._parts, self._weights, self._averaged = parts, weights, Averaged(parts, weights)

    def cdf(self, x: Numbers) -> Numbers:
        self._inner.cdf(x)  # which refuses, if the states have no order
        return self._averaged.cdf(x)

    def pmf(self, x: Any) -> Numbers:
        def chance(part: Univariate, label: Label) -> float:
            states = part.table[0] if isinstance(part, Labelled) else None
            known = (
                isinstance(label_key(label), float) if states is None else label_key(label) in map(label_key, states)
            )
            return float(part.pmf(label)) if known else 0.0

        shape, labels = np.shape(self._inner.pmf(x)), np.asarray(x, object).ravel()
        return np.reshape([self._weights @ [chance(part, y) for part in self._parts] for y in labels], shape)[()]

    def sf(self, x: Numbers) -> Numbers:
        return self._averaged.sf(x)

    def check_levels(self, levels: Array) -> None:
        self._averaged.check_levels(levels)

    def describe(self) -> str:
        return self._inner.describe()

    def take_warnings(self) -> list[AccuracyWarning]:
        return super().take_warnings() + self._averaged.take_warnings()


def of_mixture(marginals: Sequence[Univariate], weights: Numbers) -> Univariate:
    """The weighted average of the marginals of rival models."""
    warnings = [each for part in marginals for each in part.take_warnings()]
    return _average(marginals, np.asarray(weights, float)).with_warnings(warnings)


def _average(marginals: Sequence[Univariate], weights: Array) -> Univariate:
    parts = [part for part, weight in zip(marginals, weights, strict=True) if weight > 0]
    weights = weights[weights > 0] / weights.sum()
    for part in parts:
        if len(parts) == 1 or isinstance(part, Undefined):
            return part
    tables = [part.table for part in parts if isinstance(part, Labelled | Points) and part.discrete]
    if len(tables) == len(parts):
        chances = np.concatenate([weight * table[1] for weight, table in zip(weights, tables, strict=True)])
        pooled = of_points(pack([label for table in tables for label in table[0]]), chances, discrete=True)
        are_exact = all(type(part) in (Labelled, Points) for part in parts)
        return pooled if are_exact else Pooled(pooled, parts, weights)
    if any(isinstance(part, Labelled) for part in parts):
        raise ModelError("this quantity is a label in one model and a number in another. Ask each model on its own.")
    return Averaged(parts, weights)
