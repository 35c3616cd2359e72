"""Answers about many keys at once, by rules. Each is checked, and is NaN if no rule confirms it."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias, TypeVar

import attrs
import numpy as np

from seqbayes import dist
from seqbayes.arrays import Array, Numbers, quiet
from seqbayes.dist import Distribution
from seqbayes.dist.law import Law
from seqbayes.expr import Call, Expr, Scope, call
from seqbayes.expr.tree import CONDITIONS
from seqbayes.filters.nested.inner import Points
from seqbayes.filters.nested.split import Exact, Split
from seqbayes.filters.pooled.fleet import crossed
from seqbayes.filters.pooled.rules import Ladder, Rule
from seqbayes.filters.pooled.thresholds import Tolerance
from seqbayes.likelihoods import Moments
from seqbayes.marginals.mixtures import take
from seqbayes.marginals.ranges import range_of
from seqbayes.marginals.thresholds import TINY
from seqbayes.transitions import Transition

Found = TypeVar("Found")

_TILE = 2**17  # filters that are asked at once
_NEARLY_CERTAIN = 1 - 1e-4  # past this, the other side is worked out for itself
_OPPOSITES = {"<": ">=", "<=": ">", ">": "<=", ">=": "<"}
_CHOOSING = {"if": slice(1), "lookup": slice(1, 2)} | dict.fromkeys(("min", "max", "abs", *CONDITIONS), slice(None))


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
    is_smooth: bool = True
    """Whether no choice is made by a shared unknown. One could lie beyond a rule's points, so only the last will do."""
    negligible: float = TINY
    """A probability that is surely under this needs no relative accuracy."""

    def asking(self, parts: Iterable[Expr | Distribution | Transition]) -> "Averages":
        """For a model or a query that uses these."""
        names = {name for part in parts for each in _choices(part) for name in each.names}
        return attrs.evolve(self, is_smooth=self.is_smooth and names.isdisjoint(self.split.outer))

    @quiet
    def climb(self, judge: Judge, width: int) -> Array:
        answers = np.full((self.count, width), np.nan)
        sure, lawless = np.zeros((2, self.count), bool)
        for rule in self.ladder.rules(only_last=not self.is_smooth):
            left = np.flatnonzero(~sure & ~lawless)
            # Each part takes its keys through all their rows, so at the last rung's many points the parts are larger.
            tile = _TILE * max(8 // len(self.split.inner), 1) if rule is self.ladder.last else _TILE
            parts = [some for some in np.array_split(left, 1 + len(left) * len(rule) // tile)[::-1] if len(some)]
            while parts:
                some = parts.pop()
                try:
                    answers[some], sure[some] = judge(Terms(some, rule, self.at(some, rule)), answers[some])
                except NoLaw:  # one entry may be to blame, such as a key with no exposure
                    lawless[some] = len(some) == 1
                    parts += np.array_split(some, 2) if len(some) > 1 else []
            if (sure | lawless).all():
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

    def chances(self, given: Callable[[Terms], Array], size: int, *, has_zeros: bool, floor: float = 0.0) -> Array:
        """From a table of the log probabilities of so many outcomes. If it `has_zeros`, one on the rim is trusted.

        On the last rung, one that is under the `floor` may have as much doubt as one that is at it.
        """

        def judge(terms: Terms, before: Array) -> tuple[Array, Numbers]:
            rule, rim, logs = terms.rule, self.ladder.rim, given(terms)
            found = rule.mean(chances := np.exp(logs))
            doubt = rule.doubt(chances, before.T)
            scale = np.maximum(found, floor * (rule is self.ladder.last))
            sure = (doubt <= np.minimum(self.tolerance.chance, self.tolerance.share * scale)) & (scale > 0)
            side, tiny = np.nonzero(~sure & (sure | (found < self.negligible)).all(axis=0) & sure.any(axis=0))
            if len(some := terms.entries[tiny]):
                near, far = logs[side, tiny], given(Terms(some, rim, self.at(some, rim)))[side, np.arange(len(some))]
                is_zero = has_zeros & (np.hstack([near, far]) == -np.inf).all(axis=1)
                sure[side, tiny] = is_zero | (self.ladder.highest(rule, near, far) < self.negligible)
            return found.T, sure.all(axis=0)

        return self.climb(judge, size)

    def chance(self, sides: Callable[[Terms], tuple[LogChance, LogChance]], *, has_zeros: bool = True) -> Array:
        """From the log probabilities of an event and of its opposite."""

        def both(terms: Terms) -> Array:
            inside, outside = sides(terms)
            logs = terms.table(inside())
            is_near_one = (logs > np.log(_NEARLY_CERTAIN)).any()
            return np.array([logs, terms.table(outside()) if is_near_one else np.log1p(-np.exp(logs))])

        inside, outside = self.chances(both, 2, has_zeros=has_zeros).T
        return np.asarray(np.where(inside < 0.5, inside, 1 - outside))

    def prob(self, condition: Expr, covariates: Scope) -> Array | None:
        split, uses_shared = self.split, not condition.names.isdisjoint(self.split.outer)

        def of_states(terms: Terms) -> tuple[LogChance, LogChance]:
            def log_chance(event: Expr) -> Numbers:
                return np.log(required(terms.batch.prob(event, terms.scope(covariates))))

            return lambda: log_chance(condition), lambda: log_chance(call("not", condition))

        def of_range(terms: Terms) -> tuple[LogChance, LogChance]:
            scope = terms.scope(covariates)
            for event in condition, _opposite(condition):  # as being out of tolerance is that of a range
                if (found := range_of(event, split.inner, scope)) and (law := terms.batch.law(found[0], scope)):
                    inside, outside = sides_of(law, *found[1:])
                    return (inside, outside) if event is condition else (outside, inside)
            raise NoLaw

        if condition.names.isdisjoint(split.inner) or (split.is_chain and uses_shared):
            return None
        return self.asking(_compared(condition)).chance(
            of_states if split.is_chain else of_range, has_zeros=not uses_shared
        )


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


def _opposite(condition: Expr) -> Expr:
    match condition:
        case Call("not", (event,)):
            return event
        case Call("or", events):
            return call("and", *map(_opposite, events))
        case Call(sign, sides) if sign in _OPPOSITES:
            return call(_OPPOSITES[sign], *sides)
    return call("not", condition)


def _compared(condition: Expr) -> Iterator[Expr]:
    """The quantities that it compares. Doing so is no kink, once a key's own unknown is integrated out."""
    if isinstance(condition, Call) and condition.function in CONDITIONS:
        yield from (each for argument in condition.arguments for each in _compared(argument))
    else:
        yield condition


def _choices(part: Expr | Distribution | Transition) -> Iterator[Expr]:
    """The expressions by which it makes a choice, or at which its range ends."""
    if isinstance(part, dist.Truncated):
        yield from (part.low, part.high, *_choices(part.whole))
    elif isinstance(part, dist.Uniform):
        yield from part.expressions
    elif isinstance(part, Distribution | Transition):
        yield from (each for expr in part.expressions for each in _choices(expr))
    elif isinstance(part, Call):
        yield from part.arguments[_CHOOSING.get(part.function, slice(0))]
        yield from (each for argument in part.arguments for each in _choices(argument))
