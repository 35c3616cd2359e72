"""Answers about many keys at once, by rules. Each is checked, and is NaN if no rule confirms it."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias, TypeVar

import attrs
import numpy as np

from seqbayes.arrays import Array, Numbers, quiet
from seqbayes.dist.law import Law
from seqbayes.expr import Call, Expr, Scope, call
from seqbayes.filters.nested.inner import Points
from seqbayes.filters.nested.split import Exact, Split
from seqbayes.filters.pooled.fleet import crossed
from seqbayes.filters.pooled.rules import Ladder, Rule
from seqbayes.filters.pooled.thresholds import Tolerance
from seqbayes.likelihoods import Moments
from seqbayes.marginals.mixtures import take
from seqbayes.marginals.ranges import range_of
from seqbayes.marginals.thresholds import TINY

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
        return np.reshape(values, (*values.shape[:-1], len(self.entries), len(self.rule)))


Judge: TypeAlias = Callable[[Terms, Array], tuple[Array, Numbers]]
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

        def judge(terms: Terms, before: Array) -> tuple[Array, Numbers]:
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

        def judge(terms: Terms, before: Array) -> tuple[Array, Numbers]:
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
        return np.asarray(np.where(inside < 0.5, inside, 1 - outside))

    def prob(self, condition: Expr, covariates: Scope) -> Array | None:
        split, uses_shared = self.split, not condition.names.isdisjoint(self.split.outer)

        def of_states(terms: Terms) -> tuple[LogChance, LogChance]:
            def log_chance(event: Expr) -> Numbers:
                return np.log(required(terms.batch.prob(event, terms.scope(covariates))))

            return lambda: log_chance(condition), lambda: log_chance(call("not", condition))

        def of_range(terms: Terms) -> tuple[LogChance, LogChance]:
            quantity, low, high = required(range_of(condition, split.inner, scope := terms.scope(covariates)))
            return sides_of(required(terms.batch.law(quantity, scope)), low, high)

        if condition.names.isdisjoint(split.inner) or (split.is_chain and uses_shared) or is_kinked([condition], split):
            return None
        return self.chance(of_states if split.is_chain else of_range, has_zeros=not uses_shared)


def required(found: Found | None) -> Found:
    if found is None:
        raise NoLaw
    return found


def sides_of(law: Law, low: Numbers, high: Numbers) -> tuple[LogChance, LogChance]:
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
