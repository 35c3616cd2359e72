"""Extreme-value families: the weakest link, and the largest load."""

import math
from typing import ClassVar

import attrs
import numpy as np
from scipy import special

from seqbayes.arrays import Numbers, quiet
from seqbayes.dist.distribution import Family
from seqbayes.dist.domains import NON_NEGATIVE, POSITIVE, REAL, Domain
from seqbayes.dist.law import Law, PositiveLaw, unless
from seqbayes.expr import Parameter


def _log_failed(log_hazard: Numbers) -> Numbers:
    """`log(1 - exp(-hazard))`, also where the hazard itself underflows."""
    return np.where(log_hazard < -40, log_hazard, np.log(-np.expm1(-np.exp(log_hazard))))


@attrs.frozen(eq=False)
class WeibullLaw(PositiveLaw):
    shape: Numbers
    scale: Numbers

    def _log_ratio(self, y: Numbers) -> Numbers:
        return np.log(y) - np.log(self.scale)

    def _log_pdf(self, y: Numbers) -> Numbers:
        log_ratio = self._log_ratio(y)
        power = unless(self.shape == 1, 0.0, (self.shape - 1) * log_ratio)
        return np.log(self.shape) - np.log(self.scale) + power - np.exp(self.shape * log_ratio)

    def _log_cdf(self, y: Numbers) -> Numbers:
        return _log_failed(self.shape * self._log_ratio(y))

    def _log_sf(self, y: Numbers) -> Numbers:
        return -np.exp(self.shape * self._log_ratio(y))

    def _quantile(self, p: Numbers) -> Numbers:
        return self.scale * np.power(-np.log1p(-p), 1 / self.shape)

    def _upper_quantile(self, q: Numbers) -> Numbers:
        return self.scale * np.power(-np.log(q), 1 / self.shape)

    def mean(self) -> Numbers:
        return self.scale * special.gamma(1 + 1 / self.shape)

    @quiet
    def var(self) -> Numbers:
        excess = special.gammaln(1 + 2 / self.shape) - 2 * special.gammaln(1 + 1 / self.shape)
        return np.square(self.mean()) * np.expm1(excess)

    def mode(self) -> Numbers:
        return self.scale * np.power(np.maximum(1 - 1 / self.shape, 0), 1 / self.shape)


@attrs.frozen(eq=False)
class GumbelLaw(Law):
    loc: Numbers
    scale: Numbers

    def _log_hazard(self, y: Numbers) -> Numbers:
        return np.divide(self.loc - y, self.scale)

    def _log_pdf(self, y: Numbers) -> Numbers:
        log_hazard = self._log_hazard(y)
        return log_hazard - np.exp(log_hazard) - np.log(self.scale)

    def _log_cdf(self, y: Numbers) -> Numbers:
        return -np.exp(self._log_hazard(y))

    def _log_sf(self, y: Numbers) -> Numbers:
        return _log_failed(self._log_hazard(y))

    def _quantile(self, p: Numbers) -> Numbers:
        return self.loc - self.scale * np.log(-np.log(p))

    def _upper_quantile(self, q: Numbers) -> Numbers:
        return self.loc - self.scale * np.log(-np.log1p(-q))

    def mean(self) -> Numbers:
        return self.loc + self.scale * np.euler_gamma

    def var(self) -> Numbers:
        return np.square(self.scale * math.pi) / 6

    def mode(self) -> Numbers:
        return self.loc


class Weibull(Family):
    """A life or a strength, with `P(Y > y) = exp(-(y / scale)**shape)`."""

    domains: ClassVar[dict[str, Domain]] = {"shape": POSITIVE, "scale": POSITIVE}
    values = NON_NEGATIVE
    _law = WeibullLaw

    def __init__(self, *, shape: Parameter, scale: Parameter) -> None:
        super().__init__(shape=shape, scale=scale)


class Gumbel(Family):
    """A maximum, with `P(Y <= y) = exp(-exp(-(y - loc) / scale))`."""

    domains: ClassVar[dict[str, Domain]] = {"loc": REAL, "scale": POSITIVE}
    _law = GumbelLaw

    def __init__(self, *, loc: Parameter, scale: Parameter) -> None:
        super().__init__(loc=loc, scale=scale)
