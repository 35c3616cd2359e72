"""Check each probability and quantile against its own size.

A cloud of n holds nothing beyond 1 in n, and little a good way short of that. So an answer stands only if the relative
error of its smaller side is small, summed over the genealogy. Otherwise the filter is asked for draws from within the
rare event itself; and if it has none, the answer comes with a warning.
"""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import attrs
import numpy as np

from seqbayes.arrays import Array, Numbers, dot, quiet
from seqbayes.dist import Distribution
from seqbayes.dist.law import Law
from seqbayes.errors import AccuracyWarning, Answer
from seqbayes.expr import Constant, Expr, Label, Name, Scope, call
from seqbayes.filters.particle import tails
from seqbayes.filters.particle.cloud import are_resolved, quantiles, relative_error
from seqbayes.filters.particle.conditions import Supports
from seqbayes.filters.particle.thresholds import RESOLVED, TOO_ROUGH, VANISHING
from seqbayes.filters.points import numbers_at
from seqbayes.likelihoods.base import shape_of
from seqbayes.marginals import Univariate
from seqbayes.marginals.mixtures import chances_by
from seqbayes.marginals.points import Labelled, Points

TOO_RARE = (
    "too few particles reach so far into the tail, so this probability or quantile may be far off. "
    "Use more particles, or ask about a less rare event."
)
_TOO_FEW = "the particles are worth too few independent draws to place this quantile. Use more particles."
_OPPOSITE = {"<=": ">", ">": "<=", "==": "!="}


@attrs.frozen
class Caution:
    """How closely a cloud's own answers are looked at."""

    light_below: float = math.inf
    """The average under which light particles are not taken on trust."""
    placed: float = math.inf
    """The standard error of a quantile's level, over which a better one is sought though its tail is resolved."""
    few_jumped: bool = False
    """Whether so few particles took some jump that they do not show where it leads."""


@attrs.frozen(eq=False)
class Draws:
    """Weighted points that stand for the whole belief, or for the part of it in which some event happens."""

    scope: Scope
    weights: Array
    """Normalised."""
    ancestors: Array
    mass: float = 1.0
    """The probability of that part; or, if under `VANISHING`, a bound on it."""
    error: float = 0.0
    """The relative error of the mass."""
    light_below: float = 0.0

    def values(self, quantity: Expr) -> Array:
        return numbers_at(quantity, self.scope, len(self.weights))

    def limit(self, values: Array, chance: float) -> float:
        """The value that is passed with this probability, if the part holds all that pass it."""
        return float(quantiles(values[None], self.weights[None], np.array([1 - chance / self.mass]))[0])

    @property
    def reach(self) -> float:
        """The least probability that they can be expected to resolve."""
        return float(dot(self.weights, self.weights)) / RESOLVED**2

    def error_of(self, terms: Array) -> float:
        """Of the average of the terms, as a share of it."""
        return math.hypot(self.error, relative_error(terms, self.weights, self.ancestors, self.light_below))

    def resolve(self, terms: Array) -> bool:
        """Whether the average of the terms is known in proportion to its size."""
        return bool(are_resolved(dot(self.weights, terms), self.error_of(terms)))


class Source(Protocol):
    """A particle filter, as the checks see it."""

    @property
    def supports(self) -> Supports: ...

    @property
    def caution(self) -> Caution: ...

    def draws_within(self, condition: Expr) -> Draws | None: ...

    def draws_beyond(self, quantity: Expr, chance: float) -> Iterator[Draws]: ...

    def average(self, chances: Callable[[Scope], Array]) -> float | None: ...


def probability(source: Source, draws: Draws, condition: Expr) -> Answer:
    holds = draws.values(condition)
    chance = min(1.0, float(dot(draws.weights, holds)))
    if draws.resolve(smaller := 1 - holds if (likely := chance > 0.5) else holds):
        return Answer(chance)
    rare = call("not", condition) if likely else condition
    if not smaller.any() and source.supports.rule_out(rare):
        return Answer(float(likely))
    if (within := source.draws_within(rare)) is None:
        return Answer(chance, [AccuracyWarning(TOO_RARE)])
    return Answer(_complement(within.mass) if likely else within.mass)


def _complement(chance: float) -> float:
    """Only a certainty is given as 1."""
    return min(1 - chance, math.nextafter(1, 0)) if chance else 1.0


@attrs.frozen(eq=False)
class Subject(ABC):
    """What a marginal is the distribution of. An event is a comparison of it with a limit."""

    source: Source
    draws: Draws

    @abstractmethod
    def is_resolved(self, comparison: str, limit: Any) -> bool: ...

    @abstractmethod
    def is_ruled_out(self, comparison: str, limit: Any) -> bool: ...

    @abstractmethod
    def refined(self, comparison: str, limits: list[Any]) -> Iterator[float | None]:
        """Probabilities that the cloud cannot resolve, from the likeliest down. None is one that stays in doubt."""

    def refined_quantile(self, level: float) -> float | None:
        return None

    def roughness(self, level: float, quantile: float) -> float:
        """Over 1, a quantile is worth refining though its tail is resolved, which in the body asks for little."""
        return 0.0

    def has_placed(self, level: float, quantile: float) -> bool:
        """Whether the cloud resolves the tail beyond a quantile. Beyond an atom, it need only be small enough."""
        beyond, small = ">" if level > 0.5 else "<", min(level, 1 - level)
        if self.is_resolved(beyond, quantile):
            return True
        small_enough = small > self.draws.reach or self.is_ruled_out(beyond, quantile)
        return small_enough and self.is_resolved(f"{beyond}=", quantile)


@attrs.frozen(eq=False)
class Quantity(Subject):
    expr: Expr

    def _event(self, comparison: str, limit: Label) -> Expr:
        return call(comparison, self.expr, Constant(limit if isinstance(limit, str) else float(limit)))

    def is_resolved(self, comparison: str, limit: Any) -> bool:
        return self.draws.resolve(self.draws.values(self._event(comparison, limit)))

    def is_ruled_out(self, comparison: str, limit: Any) -> bool:
        event = self._event(comparison, limit)
        return not self.draws.values(event).any() and self.source.supports.rule_out(event)

    def refined(self, comparison: str, limits: list[Any]) -> Iterator[float | None]:
        """Each tail lies inside the one before, whose draws will often do for it too."""
        within, nested, lost = None, comparison in ("<=", ">"), False
        for limit in limits:
            event = self._event(comparison, limit)
            if self.is_ruled_out(comparison, limit):
                yield 0.0
            elif nested and within and within.mass < VANISHING:
                yield within.mass
            elif nested and within and within.resolve(holds := within.values(event)):
                yield within.mass * float(dot(within.weights, holds))
            else:
                within = None if lost else self.source.draws_within(event)
                lost = nested and within is None
                yield None if within is None else within.mass

    def roughness(self, level: float, quantile: float) -> float:
        if (placed := self.source.caution.placed) >= RESOLVED * min(level, 1 - level):
            return 0.0
        beyond = self.draws.values(self._event(">" if level > 0.5 else "<", quantile))
        return self.draws.error_of(beyond) * float(dot(self.draws.weights, beyond)) / placed if beyond.any() else 0.0

    def refined_quantile(self, level: float) -> float | None:
        sign, small = (1.0, 1 - level) if level > 0.5 else (-1.0, level)
        for within in self.source.draws_beyond(outward := call("*", Constant(sign), self.expr), small):
            if small < within.mass > VANISHING:
                found = within.limit(values := within.values(outward), small)
                if within.error_of(values >= found) <= RESOLVED:
                    return sign * found
        return None


@attrs.frozen(eq=False)
class NextObservation(Subject):
    distribution: Distribution
    blind: bool
    """Whether it hangs on a state that too few particles are in, so that any small probability may be due to that."""
    may_hide: Callable[[Array, Callable[[Scope], Array]], Array]
    """See `CloudSnapshots.may_hide`."""

    @functools.cached_property
    def _bound(self) -> tuple[Law, Numbers]:
        return self.distribution.bind(self.draws.scope)

    @quiet
    def _terms(self, comparison: str, limit: Any, scope: Scope | None = None) -> Array:
        """The event's chance at each of the draws, or at other points."""
        law, valid = self._bound if scope is None else self.distribution.bind(scope)
        if comparison == "between":
            terms = np.exp(law.log_between(*limit))
        elif comparison in ("==", "!="):
            logs = law.log_pdf(limit)
            terms = np.exp(logs) if comparison == "==" else -np.expm1(logs)
        else:
            limit = law.just_below(limit) if comparison in ("<", ">=") else limit
            terms = chances_by("cdf" if "<" in comparison else "sf", law, np.asarray(limit))
        return np.broadcast_to(np.where(valid, terms, 0.0), shape_of(scope or self.draws.scope))

    def refined(self, comparison: str, limits: list[Any]) -> Iterator[float | None]:
        """Once a tail is lost, or is too small to matter, so is each that lies inside it."""
        small: float | None = 1.0
        for limit in limits:
            if self.is_ruled_out(comparison, limit):
                yield 0.0
                continue
            if comparison not in ("<=", ">") or (small is not None and small >= VANISHING):
                small = self.source.average(functools.partial(self._terms, comparison, limit))
            yield small

    def between(self, low: float, high: float) -> Answer:
        """Two tails can be resolved though the little that lies between them is not."""
        chances = functools.partial(self._terms, "between", (low, high))
        rough, no_count = float(dot(self.draws.weights, chances())), self._bound[0].discrete and low // 1 == high // 1
        is_empty = low == high or (no_count and not self.distribution.labels)
        if self.is_resolved("between", (low, high)) or is_empty or self.is_ruled_out(">", low):
            return Answer(rough)
        found = 0.0 if self.is_ruled_out("<=", high) else self.source.average(chances)
        return Answer(rough, [AccuracyWarning(TOO_RARE)]) if found is None else Answer(found)

    def is_resolved(self, comparison: str, limit: Any) -> bool:
        terms, draws = self._terms(comparison, limit), self.draws
        chance = dot(draws.weights, terms)
        if not draws.resolve(terms) or (self.blind and chance < draws.reach):
            return False
        return not self.may_hide(np.array([chance]), functools.partial(self._terms, comparison, limit))[0]

    def is_ruled_out(self, comparison: str, limit: Any) -> bool:
        labels = self.distribution.labels
        if self._terms(comparison, limit).any() or any(isinstance(y, str) for y in (limit, *labels)):
            return False
        law = self._bound[0]
        if law.discrete and comparison == "==" and limit % 1 and not labels:
            return True
        low, high = (
            end if np.ndim(end) == 0 else side * math.inf for end, side in zip(law.support(), (-1, 1), strict=True)
        )
        supports = Supports({}, ("y",) * law.discrete, {"y": (float(low), float(high))})
        return supports.rule_out(call(comparison, Name("y"), Constant(float(limit))))


class Checked(Univariate):
    """The answers that users ask for are checked. Searches and figures use `tail` and `density`, which are not."""

    subject: Subject

    @functools.cached_property
    def _checked_quantiles(self) -> dict[float, float]:
        return {}

    def cdf(self, x: Numbers) -> Numbers:
        return self._checked("<=", x, super().cdf(x))

    def sf(self, x: Numbers) -> Numbers:
        return self._checked(">", x, super().sf(x))

    def pmf(self, x: Any) -> Numbers:
        return self._checked("==", x, self.unchecked_pmf(x))

    def unchecked_pmf(self, x: Any) -> Numbers:
        return super().pmf(x)

    def _checked(self, comparison: str, x: Any, rough: Numbers) -> Numbers:
        chances = np.array(rough, float).ravel()
        limits = np.asarray(x, object if isinstance(self, Labelled) else float).ravel()
        rising = np.argsort(chances if comparison == "==" else limits if comparison == "<=" else -limits)
        sides = (
            (comparison, rising[chances[rising] <= 0.5]),
            (_OPPOSITE[comparison], rising[chances[rising] > 0.5][::-1]),
        )
        for side, rarest_first in sides:
            resolved = (k for k, i in enumerate(rarest_first) if self.subject.is_resolved(side, limits[i]))
            doubtful = rarest_first[: next(resolved, None)][::-1]
            for i, small in zip(doubtful, self.subject.refined(side, limits[doubtful].tolist()), strict=True):
                if small is None:
                    self.warn(TOO_RARE)
                else:
                    chances[i] = small if side == comparison else _complement(small)
        if comparison != "==":  # neighbours may come from different draws, but a tail only ever grows
            chances[rising] = np.sort(chances[rising])
        return chances.reshape(np.shape(rough)) if np.ndim(rough) else float(chances[0])

    def check_levels(self, levels: Array) -> None:
        """A quantile that the cloud has not placed is found afresh, and kept for `quantile` to give."""
        levels = np.unique(levels[(levels > 0) & (levels < 1)])
        found = dict(zip(levels.tolist(), super().quantile(levels).tolist(), strict=True)) if len(levels) else {}
        for rarest_first in (levels[levels <= 0.5], levels[levels > 0.5][::-1]):
            placed = False
            for level in rarest_first.tolist():
                placed = placed or self.subject.has_placed(level, found[level])
                roughness = self.subject.roughness(level, found[level]) if placed else math.inf
                if roughness <= 1:
                    continue
                if (better := self.subject.refined_quantile(level)) is not None:
                    found[level] = better
                elif roughness > TOO_ROUGH:
                    self.warn(_TOO_FEW if placed else TOO_RARE)
        self._checked_quantiles.update(zip(found, sorted(found.values()), strict=True))

    def quantile(self, p: Array) -> Array:
        known = self._checked_quantiles
        values = np.array([known.get(level, math.nan) for level in p.tolist()])
        if (others := np.isnan(values)).any():
            values[others] = super().quantile(p[others])
        return values


class CheckedPoints(Checked, tails.TailCheckedPoints):
    pass


class CheckedLabels(Checked, Labelled):
    pass


class CheckedLaws(Checked, tails.TailCheckedLaws):
    subject: NextObservation

    def between(self, low: float, high: float) -> float:
        if np.ptp(self.tail(np.array([low, high]), upper=False)) > 0.5:
            return super().between(low, high)
        chance, warnings = self.subject.between(low, high)
        self.warnings += warnings
        return float(chance)


def checked(marginal: Univariate, subject: Subject) -> Univariate:
    """The marginal, if it is one that particles gave, with its answers checked."""
    if isinstance(marginal, Points):
        marginal = CheckedPoints(*marginal.given, discrete=marginal.discrete).with_warnings(marginal.warnings)
    elif isinstance(marginal, Labelled):
        marginal = CheckedLabels(*marginal.table).with_warnings(marginal.warnings)
    if isinstance(marginal, Checked):
        marginal.subject = subject
    return marginal
