"""Queries with a closed form, and the laws that answer them, though no model is written with those."""

import math
from collections.abc import Callable, Mapping

import attrs
import numpy as np
from scipy import special

from seqbayes.arrays import Numbers, quiet
from seqbayes.dist.gamma import InverseChiLaw
from seqbayes.dist.law import Law, PositiveLaw
from seqbayes.dist.student import StudentLaw
from seqbayes.dist.transformed import LineLaw, LogScaleLaw
from seqbayes.expr import Call, Expr, Name, Scope, as_affine, evaluate_numbers
from seqbayes.marginals.ranges import chance_of_range


@attrs.frozen(eq=False)
class LomaxLaw(PositiveLaw):
    """The time to an event whose rate is gamma distributed: `P(Y > y) = (1 + y / scale)**-shape`."""

    shape: Numbers
    scale: Numbers

    def _log_pdf(self, y: Numbers) -> Numbers:
        return np.log(self.shape) - np.log(self.scale + y) + self._log_sf(y)

    def _log_cdf(self, y: Numbers) -> Numbers:
        return np.log(-np.expm1(self._log_sf(y)))

    def _log_sf(self, y: Numbers) -> Numbers:
        return -self.shape * np.log1p(y / self.scale)

    def _quantile(self, p: Numbers) -> Numbers:
        return self.scale * np.expm1(-np.log1p(-p) / self.shape)

    def _upper_quantile(self, q: Numbers) -> Numbers:
        return self.scale * np.expm1(-np.log(q) / self.shape)

    @quiet
    def mean(self) -> Numbers:
        return np.divide(self.scale, np.maximum(self.shape - 1, 0))

    @quiet
    def var(self) -> Numbers:
        return np.square(self.mean()) * self.shape / np.maximum(self.shape - 2, 0)

    def mode(self) -> Numbers:
        return 0.0 * self.scale


@attrs.frozen(eq=False)
class NoncentralLaw(Law):
    """Noncentral t: of `(z + shift) * w`, with `z` standard normal and `w ~ ScaledInverseChi(df, 1)`."""

    df: Numbers
    shift: Numbers

    def _log_cdf(self, y: Numbers) -> Numbers:
        return np.log(_noncentral_cdf(self.df, self.shift, y))

    def _log_sf(self, y: Numbers) -> Numbers:
        return np.log(_noncentral_cdf(self.df, -self.shift, -y))

    def _log_pdf(self, y: Numbers) -> Numbers:
        """The density is a difference of two tails, taken on the side where they are small."""
        df, side = self.df, np.where(y < self.shift, 1.0, -1.0)
        shift, t = side * self.shift, side * y
        slope = df / t * (_noncentral_cdf(df + 2, shift, t * np.sqrt(1 + 2 / df)) - _noncentral_cdf(df, shift, t))
        at_zero = StudentLaw(df, 0.0, 1.0).log_pdf(0.0) - np.square(shift) / 2
        return np.where(np.abs(t) < 1e-6, at_zero, np.log(np.maximum(slope, 0)))

    def _quantile(self, p: Numbers) -> Numbers:
        return special.nctdtrit(self.df, self.shift, p)

    def _upper_quantile(self, q: Numbers) -> Numbers:
        return -special.nctdtrit(self.df, -self.shift, q)

    @quiet
    def mean(self) -> Numbers:
        return np.where(self.df > 1, self.shift * InverseChiLaw(self.df, 1.0).mean(), np.nan)

    @quiet
    def var(self) -> Numbers:
        of_shift = np.square(self.shift) * InverseChiLaw(self.df, 1.0).var()
        return StudentLaw(self.df, 0.0, 1.0).var() + np.where(self.df > 2, of_shift, 0.0)

    def mode(self) -> Numbers:
        # It is known to lie between these two.
        return _first_peak(self.log_pdf, *(self.shift * np.sqrt(self.df / (self.df + k)) for k in (1, 2.5)))


def _noncentral_cdf(df: Numbers, shift: Numbers, t: Numbers) -> Numbers:
    chance = special.nctdtr(df, shift, t)  # NaN where a tail is too small to be worked out
    return np.where(np.isnan(chance) & ~np.isnan(df + t), t > shift, chance)


def _first_peak(height: Callable[[Numbers], Numbers], start: Numbers, end: Numbers) -> Numbers:
    """Where the height first stops rising, on the way from `start` to `end`."""
    start, end = np.broadcast_arrays(start, end)
    for _ in range(7):
        places = np.linspace(start, end, 17)
        heights = height(places)
        top = np.argmax(np.r_[heights[1:] < heights[:-1], np.ones_like(heights[:1], bool)], axis=0)
        start, end = np.take_along_axis(places, np.clip([top - 1, top + 1], 0, 16), axis=0)
    return (start + end) / 2


class ExpLaw(LogScaleLaw):
    """Of a value whose log has the tails of Student's t. However many data there are, its mean is infinite."""

    def mean(self) -> Numbers:
        return np.full_like(self.log.var(), math.inf)

    def var(self) -> Numbers:
        return self.mean()

    @quiet
    def mode(self) -> Numbers:
        """The peak in the body; or if there is none, the pole that the density always has at 0."""
        far = self.log.quantile(1e-3)
        top = _first_peak(lambda u: self.log.log_pdf(u) - u, self.log.mode(), far)
        return np.where(self.log.log_cdf(top) < math.log(1.001e-3), 0.0, np.exp(top))


@quiet
def law_of(laws: Mapping[str, Law], quantity: Expr, covariates: Scope) -> Law | None:
    """The law of a quantity, given that of each unknown. Two unknowns are a normal sample's mean and sd."""
    if isinstance(quantity, Name):
        return laws.get(quantity.name)
    used = tuple(name for name in laws if name in quantity.names)
    if isinstance(quantity, Call) and quantity.function == "exp" and used and isinstance(laws[used[0]], StudentLaw):
        inner = law_of(laws, quantity.arguments[0], covariates)
        return inner and ExpLaw(inner)
    if not used or (form := as_affine(quantity, used)) is None:
        return None
    offset, slope, *others = (evaluate_numbers(part, covariates) for part in (form.offset, *form.slopes))
    if not np.all(np.isfinite(offset + slope + sum(others)) & (slope != 0)):
        return None
    law = laws[used[0]]
    if not isinstance(law, StudentLaw):
        return LineLaw(law, offset, slope)
    centre, stretch = offset + slope * law.loc, np.abs(slope) * law.scale
    if not others:
        return StudentLaw(law.df, centre, stretch)
    scatter = laws[used[1]]
    assert isinstance(scatter, InverseChiLaw)
    return LineLaw(NoncentralLaw(law.df, others[0] * scatter.scale / stretch), centre, stretch)


def chance_of(laws: Mapping[str, Law], condition: Expr, covariates: Scope) -> Numbers | None:
    return chance_of_range(condition, laws, covariates, lambda quantity: law_of(laws, quantity, covariates))
