"""The law of a function of a value whose own law is known: a straight line, or the exponential."""

import attrs
import numpy as np

from seqbayes.arrays import Numbers
from seqbayes.dist.law import Law, PositiveLaw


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
class LogScaleLaw(PositiveLaw):
    """Of a value whose log has a given law. Its moments and its mode depend on which."""

    log: Law

    includes_low = False

    def _log_pdf(self, y: Numbers) -> Numbers:
        log_y = np.log(y)
        return self.log.log_pdf(log_y) - log_y

    def _log_cdf(self, y: Numbers) -> Numbers:
        return self.log.log_cdf(np.log(y))

    def _log_sf(self, y: Numbers) -> Numbers:
        return self.log.log_sf(np.log(y))

    def _quantile(self, p: Numbers) -> Numbers:
        return np.exp(self.log.quantile(p))

    def _upper_quantile(self, q: Numbers) -> Numbers:
        return np.exp(self.log.upper_quantile(q))
