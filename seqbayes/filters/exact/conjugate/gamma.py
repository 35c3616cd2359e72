"""A filter for a rate. Each event adds one to `shape`, and the exposure adds to `rate`."""

import numpy as np
from scipy import special

from seqbayes import dist
from seqbayes.arrays import Array, quiet
from seqbayes.dist.counts import NegativeBinomialLaw
from seqbayes.dist.domains import NON_NEGATIVE, POSITIVE
from seqbayes.dist.gamma import GammaLaw, exposure_in
from seqbayes.dist.law import Law
from seqbayes.dist.stirling import deviance, log_rising
from seqbayes.expr import Scope
from seqbayes.filters.exact.conjugate.filter import Parameters, Priors, known_law
from seqbayes.filters.exact.conjugate.laws import LomaxLaw
from seqbayes.filters.exact.conjugate.plan import Rows
from seqbayes.filters.exact.conjugate.totals import AdditiveFilter
from seqbayes.kernels.conjugate import GAMMA
from seqbayes.likelihoods import Likelihood


class GammaFilter(AdditiveFilter):
    __slots__ = ()
    kind = form = "gamma"
    family = GAMMA
    parameter_names = "shape", "rate"

    @classmethod
    def recognise(cls, priors: Priors, covariates: Scope) -> tuple[tuple[str, ...], Parameters] | None:
        match list(priors.values()):
            case [dist.Gamma() | dist.Exponential() as prior] if law := known_law(prior, covariates):
                return tuple(priors), (law.shape, law.rate)
            case [dist.Flat()]:
                return tuple(priors), (1.0, 0.0)
            case [dist.LogFlat()]:
                return tuple(priors), (0.0, 0.0)
        return None

    def rows(self, likelihood: Likelihood) -> Rows | None:
        events = likelihood.as_events(*self.roles)
        return Rows(events.fits, events.log_peak, events.events, events.exposure) if events else None

    @quiet
    def _total(self, log_constant: Array, u: Array, v: Array) -> tuple[float, float, float, float]:
        log_peak, events, exposure = float(log_constant.sum()), float(u.sum()), float(v.sum())
        if len(u) > 1 and events:  # at the pooled peak, each row is below its own
            best = events / (exposure or 1.0)
            lost = deviance(u, v * best - u, np.log(np.where(v > 0, v, 1.0) * best)).sum()
            log_peak -= lost if exposure else lost + events
        return log_peak, events, exposure, 0.0

    def _log_offsets(self, u: Array, v: Array) -> Array:
        return np.asarray(u * np.log(np.where(v > 0, v, 1.0)) + (u - special.xlogy(u, u)))

    def _log_gains(self, first: Array, second: Array, u: Array, v: Array) -> Array:
        log_total = np.log(second + v)
        growth = np.where(v < second, np.log1p(v / second), log_total - np.log(second))
        return np.asarray(log_rising(first, u) - first * growth - u * log_total)

    def laws(self, parameters: Parameters) -> dict[str, Law]:
        return {self.roles[0]: GammaLaw(*parameters)}

    def as_priors(self) -> tuple[dict[str, dist.Distribution], list[Likelihood]]:
        return {self.roles[0]: dist.Gamma(shape=self.state[1], rate=self.state[2])}, []

    def next_law(self, parameters: Parameters, distribution: dist.Distribution, covariates: Scope) -> Law | None:
        if not isinstance(distribution, dist.Poisson | dist.Exponential):
            return None
        if (exposure := exposure_in(distribution.expressions[0], self.roles[0], covariates)) is None:
            return None
        shape, rate = parameters
        if isinstance(distribution, dist.Poisson):
            return NegativeBinomialLaw(shape * exposure / rate, shape) if np.all(NON_NEGATIVE.holds(exposure)) else None
        return LomaxLaw(shape, rate / exposure) if np.all(POSITIVE.holds(exposure)) else None
