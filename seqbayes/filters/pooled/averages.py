"""Answers about many keys at once, by rules. Each is checked, and is NaN if no rule confirms it."""

from collections.abc import Callable, Iterable, Iterator
from typing import Self, TypeAlias, TypeVar

import attrs
import numpy as np
from scipy import special

from seqbayes.arrays import Array, Numbers, quiet
from seqbayes.dist import Distribution
from seqbayes.dist.categorical import TableLaw
from seqbayes.dist.law import Law
from seqbayes.expr import Call, Expr, Scope, Value, call, evaluate_numbers, pack
from seqbayes.filters.exact.chain.filter import ChainBatch
from seqbayes.filters.exact.chain.plan import across_states
from seqbayes.filters.nested.inner import Points
from seqbayes.filters.nested.split import Exact, Split
from seqbayes.filters.pooled.fleet import crossed
from seqbayes.filters.pooled.rules import Ladder, Rule
from seqbayes.filters.pooled.thresholds import Tolerance
from seqbayes.likelihoods import Moments
from seqbayes.marginals.mixtures import take
from seqbayes.marginals.ranges import range_of
from seqbayes.marginals.thresholds import SCORE_TIE, TINY
from seqbayes.numerics.roots import find_root

Found = TypeVar("Found")

_TILE, _LEAST_TILE = 2**17, 2**11  # filters that are asked at once
_NEARLY_CERTAIN = 1 - 1e-4  # past this, the other side is worked out for itself


class NoLaw(Exception):
    """The exact filters have no closed form for the query, or none for so many at once."""


@attrs.frozen(eq=False)
class Terms:
    """Some entries' exact filters at a rule's points. All is laid out flat, the first entry at each point first."""

    entries: Array
    rule: Rule
    batch: Exact

    def scope(self, covariates: Scope) -> Scope:
        return crossed(take(covariates, self.entries), len(self.entries), self.rule)

    def spread(self, values: Numbers) -> Numbers:
        """From a value for each of all the entries."""
        return np.repeat(values[self.entries], len(self.rule)) if np.ndim(values) else values

    def table(self, values: Numbers) -> Array:
        """With an axis for the entries, and then one for the points."""
        values = np.broadcast_to(values, (*np.shape(values)[:-1], len(self.batch)))
        return values.reshape(*values.shape[:-1], len(self.entries), len(self.rule))


Judge: TypeAlias = Callable[[Terms, Array], tuple[Array, Array]]
"""From the terms and the last rule's answers: the answers, with a row for each entry, and which entries are sure."""

LogChance: TypeAlias = Callable[[], Numbers]


@attrs.frozen(eq=False)
class Averages:
    count: int
    at: Callable[[Array, Points], Exact]
    ladder: Ladder
    tolerance: Tolerance
    split: Split

    @quiet
    def climb(self, judge: Judge, width: int) -> Array:
        answers, sure = np.full((self.count, width), np.nan), np.zeros(self.count, bool)
        for rule in self.ladder:
            left = np.flatnonzero(~sure)
            parts = np.array_split(left, 1 + len(left) * len(rule) // _TILE)[::-1]
            while parts:
                some = parts.pop()
                try:
                    answers[some], sure[some] = judge(Terms(some, rule, self.at(some, rule)), answers[some])
                except NoLaw:
                    if len(some) * len(rule) <= _LEAST_TILE:
                        return np.where(sure[:, None], answers, np.nan)
                    parts += np.array_split(some, 2)
            if sure.all():
                break
        return np.where(sure[:, None], answers, np.nan)

    def moments(self, given: Callable[[Terms], Moments], size: int) -> Array:
        """From those of so many quantities at each point: for each entry and quantity, its mean and its sd."""

        def judge(terms: Terms, before: Array) -> tuple[Array, Array]:
            rule, (means, sds) = terms.rule, map(terms.table, given(terms))
            mean, (last_mean, last_sd) = rule.mean(means), before.reshape(len(before), size, 2).T
            mean += rule.mean(means - mean[..., None])  # so that a large offset costs no precision
            sd = np.sqrt(rule.mean(squares := np.square(residuals := means - mean[..., None]) + np.square(sds)))
            room = self.tolerance.moment * sd + 1e-14 * np.abs(mean)
            sure = rule.doubt(residuals, last_mean - mean) <= room
            sure &= rule.doubt(squares, np.square(last_sd)) <= 2 * room * (sd + room)
            return np.array([mean, sd]).T.reshape(len(before), -1), sure.all(axis=0)

        return self.climb(judge, 2 * size).reshape(self.count, size, 2)

    def chance(self, sides: Callable[[Terms], tuple[LogChance, LogChance]], *, has_zeros: bool) -> Array:
        """From the log probabilities of an event and of its opposite. If it `has_zeros`, those hold at every point."""

        def judge(terms: Terms, before: Array) -> tuple[Array, Array]:
            rule, (inside, outside) = terms.rule, sides(terms)
            logs = terms.table(inside())
            logs = np.array(
                [logs, terms.table(outside()) if logs.max() > np.log(_NEARLY_CERTAIN) else np.log1p(-np.exp(logs))]
            )
            found = rule.mean(chances := np.exp(logs))
            doubt = rule.doubt(chances, before.T)
            sure = (doubt <= np.minimum(self.tolerance.chance, self.tolerance.share * found)) & (found > 0)
            if (tiny := ~sure & (found < TINY)).any():
                sure[tiny] = self.ladder.highest(rule, logs[tiny]) < TINY
            sure |= has_zeros & (logs == -np.inf).all(axis=-1)
            return found.T, sure.all(axis=0)

        inside, outside = self.climb(judge, 2).T
        return np.where(inside < 0.5, inside, 1 - outside)

    def prob(self, condition: Expr, covariates: Scope) -> Array | None:
        split, uses_shared = self.split, not condition.names.isdisjoint(self.split.outer)

        def of_states(terms: Terms) -> tuple[LogChance, LogChance]:
            def log_chance(event: Expr) -> Numbers:
                return np.log(_some(terms.batch.prob(event, terms.scope(covariates))))

            return lambda: log_chance(condition), lambda: log_chance(call("not", condition))

        def of_range(terms: Terms) -> tuple[LogChance, LogChance]:
            quantity, low, high = _some(range_of(condition, split.inner, scope := terms.scope(covariates)))
            return _sides(_some(terms.batch.law(quantity, scope)), low, high)

        if condition.names.isdisjoint(split.inner) or (split.is_chain and uses_shared) or is_kinked([condition], split):
            return None
        return self.chance(of_states if split.is_chain else of_range, has_zeros=not uses_shared)


@attrs.frozen(eq=False)
class Mixtures:
    """The distribution of a quantity, or of the next observation, for each entry."""

    averages: Averages
    target: Expr | Distribution
    covariates: Scope

    @classmethod
    def of(cls, averages: Averages, target: Expr | Distribution, covariates: Scope) -> Self | None:
        expressions = target.expressions if isinstance(target, Distribution) else [target]
        return None if is_kinked(expressions, averages.split) else cls(averages, target, covariates)

    @property
    def discrete(self) -> bool:
        return self.target.discrete if isinstance(self.target, Distribution) else self.averages.split.is_chain

    def _law(self, terms: Terms) -> Law:
        target, scope = self.target, terms.scope(self.covariates)
        if not target.names.isdisjoint(self.averages.split.inner):
            return _some(terms.batch.law(target, scope))
        law, valid = target.bind(scope) if isinstance(target, Distribution) else (None, False)
        return _some(law if np.all(valid) else None)

    def _moments(self, terms: Terms) -> Moments:
        target, batch = self.target, terms.batch
        if isinstance(target, Distribution) or not (
            isinstance(batch, ChainBatch) or target.names.isdisjoint(batch.unknowns)
        ):
            law = self._law(terms)
        elif isinstance(batch, ChainBatch):
            if target.names == {batch.name}:
                self._law(terms).mean()  # which refuses states that are text
            values = evaluate_numbers(
                target, {**across_states(terms.scope(self.covariates)), batch.name: pack(batch.states)}
            )
            mean = (batch.chances.T * values).sum(axis=1)
            return mean[None], np.sqrt((batch.chances.T * np.square(values - mean[:, None])).sum(axis=1))[None]
        else:
            return np.atleast_2d(evaluate_numbers(target, terms.scope(self.covariates))), np.zeros((1, 1))
        return np.atleast_2d(law.mean()), np.atleast_2d(law.sd())

    def mean(self) -> Array:
        return self.averages.moments(self._moments, 1)[:, 0, 0]

    def sd(self) -> Array:
        return self.averages.moments(self._moments, 1)[:, 0, 1]

    def mode(self) -> Value | None:
        """Only that of listed states needs no search."""
        tables: list[TableLaw] = []

        def chances(terms: Terms) -> Moments:
            tables[:] = [_some(law if isinstance(law := self._law(terms), TableLaw) else None)]
            return tables[0].chances.T, np.ones((1, 1))

        target, split = self.target, self.averages.split
        labels = target.labels if isinstance(target, Distribution) else split.states * (str(target) in split.inner)
        found = self.averages.moments(chances, len(labels))[..., 0] if labels else np.nan
        return None if np.isnan(found).any() else TableLaw(tables[0].labels, found).mode()

    def between(self, low: Numbers, high: Numbers) -> Array:
        return self._chance(lambda terms: _sides(self._law(terms), terms.spread(low), terms.spread(high)))

    def cdf(self, x: Numbers) -> Array:
        return self.between(-np.inf, x)

    def sf(self, x: Numbers) -> Array:
        return self.between(x, np.inf)

    def pmf(self, x: Numbers) -> Array:
        def sides(terms: Terms) -> tuple[LogChance, LogChance]:
            logs = self._law(terms).log_pdf(terms.spread(x))
            return lambda: logs, lambda: np.log(np.maximum(-np.expm1(logs), 1e-16))

        return self._chance(sides)

    def _chance(self, sides: Callable[[Terms], tuple[LogChance, LogChance]]) -> Array:
        """The range of a family does not move with its parameters, unless it has a part that is a bound."""
        parameters = getattr(self.target, "parameters", None)
        return self.averages.chance(sides, has_zeros=self.discrete or not {"low", "high"} & set(parameters or ["low"]))

    def quantile(self, p: Array) -> Array:
        tolerance, discrete = self.averages.tolerance, self.discrete

        def judge(terms: Terms, before: Array) -> tuple[Array, Array]:
            rule, law, levels = terms.rule, self._law(terms), p[terms.entries]
            upper, x = levels > 0.5, np.zeros(len(levels))

            def tails(x: Array) -> Array:
                at, flipped = np.repeat(x, len(rule)), np.repeat(upper, len(rule))
                logs = (law.log_sf if upper.all() else law.log_cdf)(at)
                return np.exp(
                    terms.table(np.where(flipped, law.log_sf(at), logs) if upper.any() != upper.all() else logs)
                )

            def miss(tried: Array, which: Array) -> Array:
                x[which] = tried
                scores = np.where(upper, -1, 1) * special.ndtri(np.minimum(rule.mean(tails(x)), 1))
                return np.asarray(scores - special.ndtri(levels) + SCORE_TIE)[which]

            each, every = terms.table(law.quantile(terms.spread(p))), np.arange(len(x))
            ends = np.array([each.min(axis=1), each.max(axis=1)])
            ends[0] -= 1 if discrete else 1e-9 * np.abs(ends).max(axis=0)
            whole = discrete and not isinstance(law, TableLaw)
            found = find_root(
                miss,
                ends,
                np.array([miss(end, every) for end in ends]),
                near=1e-6 * (not discrete),
                whole=whole,
                open_ends=True,
            )
            size = np.minimum(levels, 1 - levels)
            doubt = rule.doubt(at := tails(found), 2 * rule.mean(at) - rule.mean(tails(before[:, 0])))
            return found[:, None], (doubt <= tolerance.placing * size) & (size > TINY) & np.isfinite(found)

        return self.averages.climb(judge, 1)[:, 0]


def _some(found: Found | None) -> Found:
    if found is None:
        raise NoLaw
    return found


def _sides(law: Law, low: Numbers, high: Numbers) -> tuple[LogChance, LogChance]:
    """Of `low < x <= high`."""
    if np.all(low == -np.inf):
        return lambda: law.log_cdf(high), lambda: law.log_sf(high)
    if np.all(high == np.inf):
        return lambda: law.log_sf(low), lambda: law.log_cdf(low)
    high = np.maximum(low, high)
    return lambda: law.log_between(low, high), lambda: np.logaddexp(law.log_cdf(low), law.log_sf(high))


def is_kinked(expressions: Iterable[Expr], split: Split) -> bool:
    """Whether any makes a choice by a shared unknown. That could lie beyond a rule's points."""
    return any(not each.names.isdisjoint(split.outer) for expr in expressions for each in _choices(expr))


def _choices(expr: Expr) -> Iterator[Expr]:
    if isinstance(expr, Call):
        yield from expr.arguments[: {"if": 1, "min": None, "max": None}.get(expr.function, 0)]
        yield from (each for argument in expr.arguments for each in _choices(argument))
