"""Laws that arise as answers, though no model is written with them."""

import math

import attrs
import numpy as np

from seqbayes.arrays import Numbers
from seqbayes.dist.gamma import PositiveLaw
from seqbayes.dist.law import Law, quiet
from seqbayes.dist.student import StudentLaw


@attrs.frozen(eq=False)
class LineLaw(Law):
    """Of `offset + slope * x`, where `x` is continuous and the slope is not zero."""

    inner: Law
    offset: Numbers
    slope: Numbers

    def _forth(self, x: Numbers) -> Numbers:
        return self.offset + self.slope * x

    def _back(self, y: Numbers) -> Numbers:
        return (y - self.offset) / self.slope

    def support(self) -> tuple[Numbers, Numbers]:
        ends = [self._forth(end) for end in self.inner.support()]
        return np.minimum(*ends), np.maximum(*ends)

    def _log_pdf(self, y: Numbers) -> Numbers:
        return self.inner.log_pdf(self._back(y)) - np.log(np.abs(self.slope))

    def _log_cdf(self, y: Numbers) -> Numbers:
        return self._by_slope(self.inner.log_cdf, self.inner.log_sf, self._back(y))

    def _log_sf(self, y: Numbers) -> Numbers:
        return self._by_slope(self.inner.log_sf, self.inner.log_cdf, self._back(y))

    def _quantile(self, p: Numbers) -> Numbers:
        return self._forth(self._by_slope(self.inner.quantile, self.inner.upper_quantile, p))

    def _upper_quantile(self, q: Numbers) -> Numbers:
        return self._forth(self._by_slope(self.inner.upper_quantile, self.inner.quantile, q))

    def _by_slope(self, rising: Numbers, falling: Numbers, at: Numbers) -> Numbers:
        return rising(at) if np.all(self.slope > 0) else np.where(self.slope > 0, rising(at), falling(at))

    def mean(self) -> Numbers:
        return self._forth(self.inner.mean())

    def var(self) -> Numbers:
        return np.square(self.slope) * self.inner.var()

    def mode(self) -> Numbers:
        return self._forth(self.inner.mode())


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
class LogStudentLaw(PositiveLaw):
    """Of a value whose log has Student's t. However many data there are, its mean is infinite."""

    log: StudentLaw

    includes_low = False

    def _log_pdf(self, y: Numbers) -> Numbers:
        return self.log.log_pdf(np.log(y)) - np.log(y)

    def _log_cdf(self, y: Numbers) -> Numbers:
        return self.log.log_cdf(np.log(y))

    def _log_sf(self, y: Numbers) -> Numbers:
        return self.log.log_sf(np.log(y))

    def _quantile(self, p: Numbers) -> Numbers:
        return np.exp(self.log.quantile(p))

    def _upper_quantile(self, q: Numbers) -> Numbers:
        return np.exp(self.log.upper_quantile(q))

    def mean(self) -> Numbers:
        return math.inf * self.log.df

    def var(self) -> Numbers:
        return self.mean()

    @quiet
    def mode(self) -> Numbers:
        """The peak in the body, if there is one. The density also has a pole at 0, with next to no mass under it."""
        df, scale = self.log.df, self.log.scale
        room = np.square(df + 1) - 4 * df * np.square(scale)
        return np.where(room < 0, 0.0, np.exp(self.log.loc - 2 * df * np.square(scale) / (df + 1 + np.sqrt(room))))
