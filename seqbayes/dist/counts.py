"""Families of whole numbers."""

import math
from collections.abc import Callable, Mapping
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
from seqbayes.dist.tails import log_beta_lower, log_beta_upper, log_gamma_lower, log_gamma_upper
from seqbayes.expr import Constant, Expr, Label, Name, Parameter, Scope, as_numbers, call, evaluate_numbers
from seqbayes.likelihoods import Counts, Events, Observations, Relation


class CountLaw(PositiveLaw):
    discrete = True

    def log_pdf(self, y: Numbers) -> Numbers:
        return super().log_pdf(np.where(np.floor(y) == y, y, -1.0))

    def log_cdf(self, y: Numbers) -> Numbers:
        return super().log_cdf(np.floor(y))

    def log_sf(self, y: Numbers) -> Numbers:
        return super().log_sf(np.floor(y))


def _times_log(count: Numbers, log: Numbers) -> Numbers:
    """`count * log`, with `0 * -inf = 0`. The log is taken once for each point, not for each row too."""
    return np.where(count == 0, 0.0, count * log)


def _log_choose(n: Numbers, k: Numbers) -> Numbers:
    return np.where((k == 0) | (k == n), 0.0, -np.log1p(n) - special.betaln(k + 1, n - k + 1))


@attrs.frozen(eq=False)
class BinomialLaw(CountLaw):
    n: Numbers
    p: Numbers

    def support(self) -> tuple[Numbers, Numbers]:
        return 0.0, self.n

    def _log_pdf(self, y: Numbers) -> Numbers:
        return _log_choose(self.n, y) + _times_log(y, np.log(self.p)) + _times_log(self.n - y, np.log1p(-self.p))

    def _log_cdf(self, y: Numbers) -> Numbers:
        return log_beta_upper(y + 1, self.n - y, self.p)

    def _log_sf(self, y: Numbers) -> Numbers:
        return log_beta_lower(y + 1, self.n - y, self.p)

    def sample(self, rng: np.random.Generator, shape: int | tuple[int, ...]) -> Numbers:
        return rng.binomial(np.asarray(self.n, np.int64), self.p, shape).astype(float)

    def mean(self) -> Numbers:
        return self.n * self.p

    def var(self) -> Numbers:
        return self.mean() * (1 - self.p)

    def mode(self) -> Numbers:
        return np.minimum(np.floor((self.n + 1) * self.p), self.n)


@attrs.frozen(eq=False)
class PoissonLaw(CountLaw):
    rate: Numbers

    def _log_pdf(self, y: Numbers) -> Numbers:
        return _times_log(y, np.log(self.rate)) - self.rate - special.gammaln(y + 1)

    def _log_cdf(self, y: Numbers) -> Numbers:
        return log_gamma_upper(y + 1, self.rate)

    def _log_sf(self, y: Numbers) -> Numbers:
        return log_gamma_lower(y + 1, self.rate)

    def sample(self, rng: np.random.Generator, shape: int | tuple[int, ...]) -> Numbers:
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
    def _share(self) -> Numbers:
        return self.rate / (self.rate + self.shape)

    def _log_pdf(self, y: Numbers) -> Numbers:
        log_ways = -np.log(self.shape + y) - special.betaln(self.shape, y + 1)
        return log_ways + _times_log(y, np.log(self._share)) - self.shape * np.log1p(self.rate / self.shape)

    def _log_cdf(self, y: Numbers) -> Numbers:
        return self._log_tail(y, log_beta_upper, log_beta_lower)

    def _log_sf(self, y: Numbers) -> Numbers:
        return self._log_tail(y, log_beta_lower, log_beta_upper)

    def _log_tail(self, y: Numbers, tail: Callable[..., Numbers], mirrored: Callable[..., Numbers]) -> Numbers:
        """A share near 1 has lost its digits, which the rest still has."""
        logs = tail(y + 1, self.shape, self._share)
        rest = self.shape / (self.rate + self.shape)
        return np.where(rest < 1e-4, mirrored(self.shape, y + 1, rest), logs) if np.any(rest < 1e-4) else logs

    def sample(self, rng: np.random.Generator, shape: int | tuple[int, ...]) -> Numbers:
        return rng.poisson(rng.gamma(self.shape, self.rate / self.shape, shape)).astype(float)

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

    def _law(self, p: Numbers, n: Numbers = 1.0) -> Law:
        return BinomialLaw(n, p)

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
        return Counts(fits, seen.weights * _log_choose(n, y), *((hits, misses) if p == Name(name) else (misses, hits)))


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
        log_constant = _times_log(y, np.log(exposure)) - special.gammaln(y + 1)
        fits = ~seen.present | (seen.having(Relation.EXACT) & possible)
        return Events(fits, seen.weights * log_constant, seen.weights * y, seen.weights * exposure)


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
