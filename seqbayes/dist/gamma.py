"""The gamma family, and the families that are a power of a gamma variable."""

import math
from typing import ClassVar

import attrs
import numpy as np
from scipy import special

from seqbayes.arrays import Array, Numbers, quiet
from seqbayes.dist.distribution import Family
from seqbayes.dist.domains import NON_NEGATIVE, POSITIVE, Domain
from seqbayes.dist.law import Law, PositiveLaw
from seqbayes.dist.normal import NormalLaw
from seqbayes.dist.stirling import are_small, log_poisson
from seqbayes.dist.tails import log_gamma_lower, log_gamma_upper
from seqbayes.expr import Constant, Expr, Parameter, Scope, as_affine, as_numbers, evaluate_numbers
from seqbayes.likelihoods import Events, Observations, Relation


@attrs.frozen(eq=False)
class GammaLaw(PositiveLaw):
    shape: Numbers
    rate: Numbers

    def _log_pdf(self, y: Numbers) -> Numbers:
        x = self.rate * y
        plain = special.xlogy(self.shape - 1, x) - x + (np.log(self.rate) - special.gammaln(self.shape))
        if are_small(self.shape):
            return plain
        return np.where(x > 0, log_poisson(self.shape, x) + np.log(self.shape) - np.log(y), plain)

    def _log_cdf(self, y: Numbers) -> Numbers:
        return log_gamma_lower(self.shape, self.rate * y)

    def _log_sf(self, y: Numbers) -> Numbers:
        return log_gamma_upper(self.shape, self.rate * y)

    def _quantile(self, p: Numbers) -> Numbers:
        return self._confirmed(special.gammaincinv(self.shape, p) / self.rate, p, self.shape, upper=False)

    def _upper_quantile(self, q: Numbers) -> Numbers:
        return self._confirmed(special.gammainccinv(self.shape, q) / self.rate, q, self.shape, upper=True)

    def sample(self, rng: np.random.Generator, shape: int | tuple[int, ...]) -> Numbers:
        return rng.standard_gamma(self.shape, shape) / self.rate

    def mean(self) -> Numbers:
        return self.shape / self.rate

    def var(self) -> Numbers:
        return self.mean() / self.rate

    def mode(self) -> Numbers:
        return np.maximum(self.shape - 1, 0) / self.rate


class ExponentialLaw(GammaLaw):
    """A gamma of shape 1, with the quicker formulas that this allows."""

    def _log_pdf(self, y: Numbers) -> Numbers:
        return np.log(self.rate) - self.rate * y

    def _log_cdf(self, y: Numbers) -> Numbers:
        return np.log(-np.expm1(-self.rate * y))

    def _log_sf(self, y: Numbers) -> Numbers:
        return -self.rate * y


@attrs.frozen(eq=False)
class HalfNormalLaw(PositiveLaw):
    scale: Numbers

    def _log_pdf(self, y: Numbers) -> Numbers:
        return math.log(2) + NormalLaw(0.0, self.scale).log_pdf(y)

    def _log_cdf(self, y: Numbers) -> Numbers:
        return np.log(special.erf(y / (self.scale * math.sqrt(2))))

    def _log_sf(self, y: Numbers) -> Numbers:
        return math.log(2) + NormalLaw(0.0, self.scale).log_sf(y)

    def _quantile(self, p: Numbers) -> Numbers:
        return self.scale * math.sqrt(2) * special.erfinv(p)

    def _upper_quantile(self, q: Numbers) -> Numbers:
        return self.scale * math.sqrt(2) * special.erfcinv(q)

    def mean(self) -> Numbers:
        return self.scale * math.sqrt(2 / math.pi)

    def var(self) -> Numbers:
        return np.square(self.scale) * (1 - 2 / math.pi)

    def mode(self) -> Numbers:
        return 0.0 * self.scale


@attrs.frozen(eq=False)
class InverseChiLaw(PositiveLaw):
    df: Numbers
    scale: Numbers

    includes_low = False

    def _gamma(self, y: Numbers) -> Numbers:
        """The variable that has a gamma distribution of shape `df / 2` and rate 1."""
        return self.df / 2 * np.square(np.divide(self.scale, y))

    def _value(self, gamma: Numbers) -> Numbers:
        return self.scale * np.sqrt(self.df / 2 / gamma)

    def _log_pdf(self, y: Numbers) -> Numbers:
        half, log_y = self.df / 2, np.log(y)
        if not are_small(half):
            return log_poisson(half, self._gamma(y)) + np.log(self.df) - log_y
        log_gamma = np.log(half) + 2 * (np.log(self.scale) - log_y)
        return half * log_gamma - self._gamma(y) - log_y + (math.log(2) - special.gammaln(half))

    def _log_cdf(self, y: Numbers) -> Numbers:
        return log_gamma_upper(self.df / 2, self._gamma(y))

    def _log_sf(self, y: Numbers) -> Numbers:
        return log_gamma_lower(self.df / 2, self._gamma(y))

    def _quantile(self, p: Numbers) -> Numbers:
        return self._value(GammaLaw(self.df / 2, 1.0).upper_quantile(p))

    def _upper_quantile(self, q: Numbers) -> Numbers:
        return self._value(GammaLaw(self.df / 2, 1.0).quantile(q))

    @quiet
    def sample(self, rng: np.random.Generator, shape: int | tuple[int, ...]) -> Numbers:
        return self._value(rng.standard_gamma(self.df / 2, shape))

    @quiet
    def mean(self) -> Numbers:
        finite = self.scale * np.sqrt(self.df / 2) / special.poch((self.df - 1) / 2, 0.5)
        return np.where(self.df <= 1, np.inf, finite)

    @quiet
    def var(self) -> Numbers:
        square = np.square(self.scale) * np.divide(self.df, self.df - 2)
        # For a large df the difference cancels, and its series in 1 / (df - 2) is the more accurate.
        e = np.divide(1, self.df - 2)
        finite = np.where(self.df > 2000, square * e * (1 / 2 - e / 8 - e * e / 16), square - np.square(self.mean()))
        return np.where(self.df <= 2, np.inf, finite)

    def mode(self) -> Numbers:
        return self.scale * np.sqrt(self.df / (self.df + 1))


def exposure_in(rate: Expr, name: str, covariates: Scope) -> Numbers | None:
    """The factor `c` in a rate that is written as `c * name`, or None if it is not."""
    form = as_affine(rate, (name,))
    if form is None or form.offset.names or evaluate_numbers(form.offset, {}) != 0 or form.slopes[0] == Constant(0.0):
        return None
    return evaluate_numbers(form.slopes[0], covariates)


class Gamma(Family):
    """Density proportional to `y**(shape - 1) * exp(-rate * y)`. The mean is `shape / rate`."""

    domains: ClassVar[dict[str, Domain]] = {"shape": POSITIVE, "rate": POSITIVE}
    values = NON_NEGATIVE
    _law = GammaLaw

    def __init__(self, *, shape: Parameter, rate: Parameter) -> None:
        super().__init__(shape=shape, rate=rate)


class Exponential(Family):
    """The time to an event that comes at a constant `rate`."""

    domains: ClassVar[dict[str, Domain]] = {"rate": POSITIVE}
    values = NON_NEGATIVE

    def __init__(self, *, rate: Parameter) -> None:
        super().__init__(rate=rate)

    def _law(self, rate: Numbers) -> Law:
        return ExponentialLaw(1.0, rate)

    def summarise(self, y: Array, counts: Array) -> tuple[Array, Array]:
        return np.array([np.average(y, weights=counts)]), np.array([counts.sum()])

    @quiet
    def as_events(self, name: str, seen: Observations, covariates: Scope) -> Events | None:
        if (factor := exposure_in(self.parameters["rate"], name, covariates)) is None:
            return None
        y, ended = as_numbers(seen.values), seen.having(Relation.EXACT)
        survived = seen.having(Relation.ABOVE) | seen.having(Relation.AT_LEAST)
        fits = ~seen.present | (POSITIVE.holds(factor) & (survived | (ended & (y >= 0))))
        events, exposure = seen.weights * ended, np.where(seen.present, seen.weights * factor * np.maximum(y, 0), 0.0)
        log_peak = events * (np.log(factor * events) - np.log(np.where(exposure > 0, exposure, 1.0)) - 1)
        return Events(fits, np.where(ended, log_peak, 0.0), events, exposure)


class HalfNormal(Family):
    """The size of a normal variable with mean 0 and this `sd`."""

    domains: ClassVar[dict[str, Domain]] = {"sd": POSITIVE}
    values = NON_NEGATIVE

    def __init__(self, *, sd: Parameter) -> None:
        super().__init__(sd=sd)

    def _law(self, sd: Numbers) -> Law:
        return HalfNormalLaw(sd)


class ScaledInverseChi(Family):
    """A standard deviation `y` for which `df * scale**2 / y**2` is chi-squared with `df` degrees of freedom."""

    domains: ClassVar[dict[str, Domain]] = {"df": POSITIVE, "scale": POSITIVE}
    values = POSITIVE
    _law = InverseChiLaw

    def __init__(self, *, df: Parameter, scale: Parameter) -> None:
        super().__init__(df=df, scale=scale)
