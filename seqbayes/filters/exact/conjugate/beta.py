"""A filter for a probability. Each success adds one to `a`, and each failure one to `b`."""

import numpy as np
from scipy import special

from seqbayes import dist, marginals
from seqbayes.arrays import Array, Numbers, quiet
from seqbayes.dist.beta import BetaLaw
from seqbayes.dist.categorical import TableLaw
from seqbayes.dist.counts import BinomialLaw
from seqbayes.dist.domains import COUNT
from seqbayes.dist.law import Law
from seqbayes.dist.stirling import binomial_deviance, log_rising
from seqbayes.expr import Constant, Name, Scope, call, evaluate_numbers
from seqbayes.filters.exact.conjugate.filter import Parameters, Priors, known_law
from seqbayes.filters.exact.conjugate.plan import Rows
from seqbayes.filters.exact.conjugate.totals import AdditiveFilter
from seqbayes.kernels.conjugate import BETA
from seqbayes.likelihoods import Likelihood
from seqbayes.marginals import Univariate

_MOST_CHANCES = 2**22  # a table of every count's chance: 32 MB
_MOST_LISTED_TRIALS = 1000  # past this, a table for each row of a timeline is slower than a filter at a time


class BetaFilter(AdditiveFilter):
    __slots__ = ()
    kind = form = "beta"
    family = BETA
    parameter_names = "a", "b"

    @classmethod
    def recognise(cls, priors: Priors, covariates: Scope) -> tuple[tuple[str, ...], Parameters] | None:
        match list(priors.values()):
            case [dist.Beta() as prior] if law := known_law(prior, covariates):
                return tuple(priors), (law.a, law.b)
            case [prior] if prior in (dist.Uniform(low=0, high=1), dist.Flat()):
                return tuple(priors), (1.0, 1.0)
        return None

    def rows(self, likelihood: Likelihood) -> Rows | None:
        counts = likelihood.as_counts(*self.roles)
        return Rows(counts.fits, counts.log_peak, counts.successes, counts.failures) if counts else None

    @quiet
    def _total(self, log_constant: Array, u: Array, v: Array) -> tuple[float, float, float, float]:
        log_peak, hits, misses = float(log_constant.sum()), float(u.sum()), float(v.sum())
        if len(u) > 1 and hits and misses:  # at the pooled peak, each row is below its own
            log_peak -= binomial_deviance(u, v, -np.log1p(misses / hits), -np.log1p(hits / misses))[0].sum()
        return log_peak, hits, misses, 0.0

    def _log_offsets(self, u: Array, v: Array) -> Array:
        return np.asarray(special.xlogy(u + v, u + v) - special.xlogy(u, u) - special.xlogy(v, v))

    def _log_gains(self, first: Array, second: Array, u: Array, v: Array) -> Array:
        return np.asarray(log_rising(first, u) + log_rising(second, v) - log_rising(first + second, u + v))

    def laws(self, parameters: Parameters) -> dict[str, Law]:
        return {self.roles[0]: BetaLaw(*parameters)}

    def as_priors(self) -> tuple[dict[str, dist.Distribution], list[Likelihood]]:
        return {self.roles[0]: dist.Beta(a=self.state[1], b=self.state[2])}, []

    def _trials(self, parameters: Parameters, distribution: dist.Distribution, covariates: Scope) -> Parameters | None:
        """The `n`, `a` and `b` of the beta-binomial that the next observation has, if it has one."""
        if not isinstance(distribution, dist.Bernoulli | dist.Binomial):
            return None
        x, p, trials = Name(*self.roles), distribution.parameters["p"], distribution.parameters.get("n", Constant(1.0))
        if p not in (x, call("-", Constant(1.0), x)) or x.name in trials.names:
            return None
        n = evaluate_numbers(trials, covariates)
        return (n, *parameters[:: 1 if p == x else -1]) if np.all(COUNT.holds(n)) else None

    def next_law(self, parameters: Parameters, distribution: dist.Distribution, covariates: Scope) -> Law | None:
        if (found := self._trials(parameters, distribution, covariates)) is None:
            return None
        n, a, b = found
        if (most := int(np.max(n, initial=0))) <= 1:
            return BinomialLaw(n, a / (a + b), np.log(a) - np.log(a + b), np.log(b) - np.log(a + b))
        if most > _MOST_LISTED_TRIALS or most * np.size(a) > _MOST_CHANCES:
            return None
        return TableLaw(tuple(map(float, range(most + 1))), _beta_binomial(n, a, b))

    def predictive(self, distribution: dist.Distribution) -> Univariate:
        found = self._trials(self.state[1:], distribution, {})
        if found is None or not _MOST_LISTED_TRIALS < found[0] <= _MOST_CHANCES:
            return super().predictive(distribution)
        chances = _beta_binomial(*found)
        counts = np.flatnonzero(chances)
        return marginals.of_points(counts.astype(float), chances[counts], True)


@quiet
def _beta_binomial(n: Numbers, a: Numbers, b: Numbers) -> Array:
    """The chance of 0, 1, 2, ... successes, along the last axis. Each comes from the one before it, by their ratio."""
    n, a, b = (np.expand_dims(value, -1) for value in np.broadcast_arrays(n, a, b))
    k = np.arange(n.max())
    log_ratios = np.where(k < n, np.log((n - k) / (k + 1) * (a + k) / (b + (n - k - 1))), -np.inf)
    logs = np.insert(np.cumsum(log_ratios, axis=-1), 0, 0.0, axis=-1)
    chances = np.exp(logs - logs.max(axis=-1, keepdims=True))
    return np.asarray(chances / chances.sum(axis=-1, keepdims=True))
