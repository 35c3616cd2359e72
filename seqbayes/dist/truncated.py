"""Any distribution, cut to an interval."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Self

import attrs
import numpy as np

from seqbayes.arrays import Array, Numbers, quiet
from seqbayes.dist.base import Distribution, require_distribution
from seqbayes.dist.counts import CountLaw
from seqbayes.dist.faults import Fault
from seqbayes.dist.law import Law
from seqbayes.dist.thresholds import MOST_SUMMED
from seqbayes.errors import ModelError
from seqbayes.expr import Constant, Expr, Parameter, Scope, as_expr, check_functions, evaluate_numbers, substitute

_NODES = np.linspace(-20, 20, 161)  # in normal scores, far enough out for a heavy tail's variance
_ALL_ROUNDING = -1e16  # a log this large has no digits left for whole nats


@attrs.frozen(eq=False, slots=False)
class TruncatedLaw(Law):
    whole: Law
    low: Numbers
    high: Numbers

    @property
    def discrete(self) -> bool:
        return self.whole.discrete

    @functools.cached_property
    def log_mass(self) -> Numbers:
        """The log probability of the interval; zero if an improper law stays improper on it."""
        log_mass = self.whole.log_between(self.whole.just_below(self.low), self.high)
        return np.where(log_mass == np.inf, 0.0, log_mass)

    def support(self) -> tuple[Numbers, Numbers]:
        low, high = self.whole.support()
        low, high = np.maximum(low, self.low), np.minimum(high, self.high)
        return (np.ceil(low), np.floor(high)) if isinstance(self.whole, CountLaw) else (low, high)

    def _log_pdf(self, y: Numbers) -> Numbers:
        logs = self.whole.log_pdf(y) - self.log_mass
        # So far out the difference is mere rounding, which must not outweigh a prior's tail.
        return np.where(self.log_mass < _ALL_ROUNDING, np.minimum(logs, 0), logs)

    def _log_cdf(self, y: Numbers) -> Numbers:
        return np.minimum(self.whole.log_between(self.whole.just_below(self.low), y) - self.log_mass, 0)

    def _log_sf(self, y: Numbers) -> Numbers:
        return np.minimum(self.whole.log_between(y, self.high) - self.log_mass, 0)

    def _from_whole(self, p: Numbers, q: Numbers) -> Numbers | None:
        """The value with `p` below it and `q` above, from the whole law's quantiles if they can resolve it."""
        under, over = self.whole.cdf(self.low), self.whole.sf(self.high)
        mass = np.exp(self.log_mass)
        if self.discrete or not np.all(mass > 1e-6 * np.minimum(under, over) + 1e-200):
            return None
        under, over = under + p * mass, over + q * mass
        value = np.where(under < over, self.whole.quantile(under), self.whole.upper_quantile(over))
        return np.clip(value, *self.support())

    def _quantile(self, p: Numbers) -> Numbers:
        value = self._from_whole(p, 1 - p)
        return super()._quantile(p) if value is None else value

    def _upper_quantile(self, q: Numbers) -> Numbers:
        value = self._from_whole(1 - q, q)
        return super()._upper_quantile(q) if value is None else value

    def _expect(self, function: Callable[[Array], Array]) -> Numbers:
        leading = (-1, *[1] * np.ndim(self.log_mass))
        first, last = (self.quantile(1e-17), self.upper_quantile(1e-17)) if self.discrete else (0, math.inf)
        if np.max(last - first) < MOST_SUMMED:
            values = first + np.arange(np.max(last - first) + 1).reshape(leading)
            weights = self.pdf(values)
        else:
            values, weights = self.from_normal(_NODES.reshape(leading)), np.exp(-(_NODES**2) / 2).reshape(leading)
        return (weights * function(values)).sum(axis=0) / weights.sum(axis=0)

    @quiet
    def mean(self) -> Numbers:
        low, high = self.support()
        diverges = ~np.isfinite(self.whole.mean()) & np.isinf(high - low)
        return np.where(diverges, low + high, self._expect(lambda y: y))

    @quiet
    def var(self) -> Numbers:
        low, high = self.support()
        mean, diverges = self.mean(), ~np.isfinite(self.whole.var()) & np.isinf(high - low)
        return np.where(diverges, np.inf, self._expect(lambda y: np.square(y - mean)))

    def mode(self) -> Numbers:
        low, high = self.support()
        low, high = (np.ceil(low), np.floor(high)) if self.discrete else (low, high)
        return np.minimum(np.fmax(self.whole.mode(), low), high)


@attrs.frozen(slots=False, init=False, repr=False)
class Truncated(Distribution):
    """A distribution given that its value lies from `low` to `high`, both included. Either may be left out."""

    whole: Distribution
    low: Expr
    high: Expr

    def __init__(
        self, distribution: Distribution, /, *, low: Parameter = -math.inf, high: Parameter = math.inf
    ) -> None:
        object.__setattr__(self, "whole", require_distribution(distribution, "the first argument of Truncated"))
        object.__setattr__(self, "low", check_functions(as_expr(low)))
        object.__setattr__(self, "high", check_functions(as_expr(high)))
        if not self.low.names | self.high.names:
            ordered = evaluate_numbers(self.low, {}) <= evaluate_numbers(self.high, {})
            if not (ordered and (self.names or self.bind({})[1])):
                raise ModelError(f"{self} has no probability left. Give a low and a high that enclose some.")

    @property
    def discrete(self) -> bool:
        return self.whole.discrete

    @property
    def proper(self) -> bool:
        if self.whole.proper:
            return True
        # An end that is written with names counts as finite.
        low, high = (v if end.names else evaluate_numbers(end, {}) for end, v in ((self.low, 1.0), (self.high, 2.0)))
        return bool(self.whole.law().log_between(low, high) < np.inf)

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return *self.whole.expressions, self.low, self.high

    @property
    def probabilities(self) -> tuple[Expr, ...]:
        return self.whole.probabilities

    def substitute(self, replacements: Mapping[str, Expr]) -> Self:
        low, high = substitute(self.low, replacements), substitute(self.high, replacements)
        return type(self)(self.whole.substitute(replacements), low=low, high=high)

    def bind(self, scope: Scope) -> tuple[Law, Numbers]:
        whole, valid = self.whole.bind(scope)
        law = TruncatedLaw(whole, evaluate_numbers(self.low, scope), evaluate_numbers(self.high, scope))
        return law, valid & (law.log_mass > -np.inf)

    def parameter_faults(self, covariates: Scope) -> Iterator[Fault]:
        return self.whole.parameter_faults(covariates)

    def rules_out(self, y: Array, covariates: Scope) -> Numbers:
        ruled_out = self.whole.rules_out(y, covariates)
        for end, beyond in (self.low, np.less), (self.high, np.greater):
            if end.names <= covariates.keys():
                ruled_out = ruled_out | beyond(y, evaluate_numbers(end, covariates))
        return ruled_out

    def __repr__(self) -> str:
        ends = {"low": (self.low, -math.inf), "high": (self.high, math.inf)}
        given = "".join(f", {name}={end}" for name, (end, absent) in ends.items() if end != Constant(absent))
        return f"Truncated({self.whole}{given})"
