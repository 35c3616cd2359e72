"""Families of whole numbers."""

import math
from collections.abc import Mapping
from typing import ClassVar

import attrs
import numpy as np
from scipy import special

from seqbayes.arrays import Array, Numbers, quiet
from seqbayes.dist.base import Distribution
from seqbayes.dist.distribution import Family
from seqbayes.dist.domains import COUNT, NON_NEGATIVE, POSITIVE, PROBABILITY, Domain
from seqbayes.dist.gamma import exposure_in
from seqbayes.dist.law import Law, PositiveLaw
from seqbayes.dist.stirling import are_small, log_binomial, log_binomial_peak, log_poisson, log_poisson_peak, times_log
from seqbayes.dist.tails import log_beta_tail, log_gamma_lower, log_gamma_upper
from seqbayes.dist.thresholds import MOST_SAMPLED
from seqbayes.expr import (
    Constant,
    Expr,
    Label,
    Name,
    Parameter,
    Scope,
    as_numbers,
    call,
    evaluate_numbers,
    evaluate_probability,
)
from seqbayes.likelihoods import Counts, Events, Observations, Relation


class CountLaw(PositiveLaw):
    discrete = True

    def log_pdf(self, y: Numbers) -> Numbers:
        return super().log_pdf(np.where(np.floor(y) == y, y, -1.0))

    def log_cdf(self, y: Numbers) -> Numbers:
        return super().log_cdf(np.floor(y))

    def log_sf(self, y: Numbers) -> Numbers:
        return super().log_sf(np.floor(y))


def _log_ways(hits: Numbers, misses: Numbers) -> Numbers:
    return special.gammaln(hits + misses + 1) - special.gammaln(hits + 1) - special.gammaln(misses + 1)


@attrs.frozen(eq=False)
class BinomialLaw(CountLaw):
    n: Numbers
    p: Numbers
    log_p: Numbers
    log_q: Numbers
    """Of `1 - p`, whose digits `p` may have lost."""

    def support(self) -> tuple[Numbers, Numbers]:
        return 0.0, self.n

    def _log_pdf(self, y: Numbers) -> Numbers:
        misses = self.n - y
        if not are_small(self.n):
            return log_binomial(y, misses, self.log_p, self.log_q)
        return _log_ways(y, misses) + times_log(y, self.log_p) + times_log(misses, self.log_q)

    def _log_cdf(self, y: Numbers) -> Numbers:
        return log_beta_tail(self.n - y, y + 1, self.log_q, self.log_p)

    def _log_sf(self, y: Numbers) -> Numbers:
        return log_beta_tail(y + 1, self.n - y, self.log_p, self.log_q)

    def sample(self, rng: np.random.Generator, shape: int | tuple[int, ...]) -> Numbers:
        if np.any(self.n > MOST_SAMPLED):
            return super().sample(rng, shape)
        return rng.binomial(np.asarray(self.n, np.int64), self.p, shape).astype(float)

    def mean(self) -> Numbers:
        return self.n * self.p

    def var(self) -> Numbers:
        return self.mean() * np.exp(self.log_q)

    def mode(self) -> Numbers:
        return np.minimum(np.floor((self.n + 1) * self.p), self.n)


@attrs.frozen(eq=False)
class PoissonLaw(CountLaw):
    rate: Numbers

    def _log_pdf(self, y: Numbers) -> Numbers:
        if not are_small(y):
            return log_poisson(y, self.rate)
        return times_log(y, np.log(self.rate)) - self.rate - special.gammaln(y + 1)

    def _log_cdf(self, y: Numbers) -> Numbers:
        return log_gamma_upper(y + 1, self.rate)

    def _log_sf(self, y: Numbers) -> Numbers:
        return log_gamma_lower(y + 1, self.rate)

    def sample(self, rng: np.random.Generator, shape: int | tuple[int, ...]) -> Numbers:
        if np.any(self.rate > MOST_SAMPLED):
            return super().sample(rng, shape)
        return rng.poisson(self.rate, shape).astype(float)

    def mean(self) -> Numbers:
        return self.rate

    def var(self) -> Numbers:
        return self.rate

    def mode(self) -> Numbers:
        return np.floor(self.rate)


@attrs.frozen(eq=False)
class NegativeBinomialLaw(CountLaw):
    rate: Numbers
    shape: Numbers

    @property
    def _logs(self) -> tuple[Numbers, Numbers]:
        """Of `rate / (rate + shape)`, and of the rest."""
        return -np.log1p(np.divide(self.shape, self.rate + 0.0)), -np.log1p(self.rate / self.shape)  # not by -0.0

    def _log_pdf(self, y: Numbers) -> Numbers:
        log_share, log_rest = self._logs
        if not are_small(self.shape + y):
            return log_binomial(y, self.shape, log_share, log_rest) - np.log1p(y / self.shape)
        log_ways = -np.log(self.shape + y) - special.betaln(self.shape, y + 1)
        return log_ways + times_log(y, log_share) + self.shape * log_rest

    def _log_cdf(self, y: Numbers) -> Numbers:
        return log_beta_tail(self.shape, y + 1, *self._logs[::-1])

    def _log_sf(self, y: Numbers) -> Numbers:
        return log_beta_tail(y + 1, self.shape, *self._logs)

    def sample(self, rng: np.random.Generator, shape: int | tuple[int, ...]) -> Numbers:
        return PoissonLaw(rng.gamma(self.shape, self.rate / self.shape, shape)).sample(rng, shape)

    def mean(self) -> Numbers:
        return self.rate

    def var(self) -> Numbers:
        return self.rate * (1 + self.rate / self.shape)

    def mode(self) -> Numbers:
        return np.floor(self.rate * np.maximum(1 - 1 / self.shape, 0))


class _Trials(Family):
    """Successes among independent trials."""

    discrete = True

    @property
    def _trials(self) -> Expr:
        return self.parameters.get("n", Constant(1.0))

    _law = BinomialLaw

    @property
    def probabilities(self) -> tuple[Expr, ...]:
        return (self.parameters["p"],)

    @quiet
    def bind(self, scope: Scope) -> tuple[Law, Numbers]:
        law = self._law(evaluate_numbers(self._trials, scope), *evaluate_probability(self.parameters["p"], scope))
        valid = PROBABILITY.holds(law.p)
        return law, valid & COUNT.holds(law.n) if self._trials.names else valid

    def rules_out(self, y: Array, covariates: Scope) -> Numbers:
        known = self._trials.names <= covariates.keys()
        return (y < 0) | (y > (evaluate_numbers(self._trials, covariates) if known else math.inf))

    @quiet
    def as_counts(self, name: str, seen: Observations, covariates: Scope) -> Counts | None:
        p = self.parameters["p"]
        if name in self._trials.names or p not in (Name(name), call("-", Constant(1.0), Name(name))):
            return None
        y = np.where(seen.present, as_numbers(seen.values), 0.0)
        n = np.where(seen.present, evaluate_numbers(self._trials, covariates), 0.0)
        fits = ~seen.present | (seen.having(Relation.EXACT) & (y >= 0) & (y <= n))
        hits, misses = seen.weights * y, seen.weights * (n - y)
        log_peak = seen.weights * log_binomial_peak(y, n - y)
        return Counts(fits, log_peak, *((hits, misses) if p == Name(name) else (misses, hits)))


class Bernoulli(_Trials):
    """1 with probability `p`, or else 0."""

    domains: ClassVar[dict[str, Domain]] = {"p": PROBABILITY}

    def __init__(self, *, p: Parameter) -> None:
        super().__init__(p=p)


class Binomial(_Trials):
    """The number of successes in `n` trials that each succeed with probability `p`."""

    domains: ClassVar[dict[str, Domain]] = {"n": COUNT, "p": PROBABILITY}

    def __init__(self, *, n: Parameter, p: Parameter) -> None:
        super().__init__(n=n, p=p)


class Poisson(Family):
    """The number of events when `mean` are expected. Write exposure into it: `mean="rate * years"`."""

    domains: ClassVar[dict[str, Domain]] = {"mean": NON_NEGATIVE}
    discrete = True
    values = COUNT

    def __init__(self, *, mean: Parameter) -> None:
        super().__init__(mean=mean)

    def _law(self, mean: Numbers) -> Law:
        return PoissonLaw(mean)

    @quiet
    def as_events(self, name: str, seen: Observations, covariates: Scope) -> Events | None:
        if (factor := exposure_in(self.parameters["mean"], name, covariates)) is None:
            return None
        y, exposure = np.where(seen.present, as_numbers(seen.values), 0.0), np.where(seen.present, factor, 0.0)
        possible = NON_NEGATIVE.holds(exposure) & ((y == 0) | ((y > 0) & (exposure > 0)))
        fits = ~seen.present | (seen.having(Relation.EXACT) & possible)
        return Events(fits, seen.weights * log_poisson_peak(y), seen.weights * y, seen.weights * exposure)


class NegativeBinomial(Family):
    """Counts more scattered than Poisson's: the variance is `mean + mean**2 / shape`."""

    domains: ClassVar[dict[str, Domain]] = {"mean": NON_NEGATIVE, "shape": POSITIVE}
    discrete = True
    values = COUNT

    def __init__(self, *, mean: Parameter, shape: Parameter) -> None:
        super().__init__(mean=mean, shape=shape)

    def _law(self, mean: Numbers, shape: Numbers) -> Law:
        return NegativeBinomialLaw(mean, shape)


def outcomes(distribution: Distribution) -> tuple[Label, ...]:
    """The values of a distribution that lists them: its labels, or 0 and 1."""
    return (0.0, 1.0) if isinstance(distribution, Bernoulli) else distribution.labels


def states_of(priors: Mapping[str, Distribution]) -> dict[str, tuple[Label, ...]]:
    return {name: states for name, prior in priors.items() if (states := outcomes(prior))}
