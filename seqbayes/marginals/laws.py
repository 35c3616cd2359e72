"""Marginals that have a formula: one law, perhaps shifted and stretched."""

import numpy as np

from seqbayes.arrays import Array, quiet
from seqbayes.dist.categorical import TableLaw
from seqbayes.dist.flat import FlatLaw
from seqbayes.dist.law import Law
from seqbayes.dist.normal import LogNormalLaw, NormalLaw
from seqbayes.dist.truncated import TruncatedLaw
from seqbayes.marginals.points import of_points
from seqbayes.marginals.univariate import SKETCH_LEVELS, Undefined, Univariate

IMPROPER = "the belief is still improper, so it has no probabilities. Add observations, or use a proper prior."


class OfLaw(Univariate):
    """`offset + slope * Y`. A discrete law is taken as it stands."""

    def __init__(self, law: Law, offset: float = 0.0, slope: float = 1.0) -> None:
        self._law, self._offset, self._slope = law, offset, slope
        self.discrete = self.whole = law.discrete

    def mean(self) -> float:
        return self._offset + self._slope * float(self._law.mean())

    def var(self) -> float:
        return self._slope * self._slope * float(self._law.var())

    def mode(self) -> float:
        return self._offset + self._slope * float(self._law.mode())

    def tail(self, x: Array, *, upper: bool) -> Array:
        log_tail = self._law.log_sf if upper == (self._slope > 0) else self._law.log_cdf
        return np.asarray(np.exp(log_tail((x - self._offset) / self._slope)))

    @quiet
    def density(self, x: Array) -> Array:
        return np.asarray(np.fmax(np.exp(self._law.log_pdf((x - self._offset) / self._slope)), 0) / abs(self._slope))

    def quantile(self, p: Array) -> Array:
        y = self._law.quantile(p) if self._slope > 0 else self._law.upper_quantile(p)
        low, high = self.support()
        return np.where(p == 0, low, np.where(p == 1, high, self._offset + self._slope * y))

    def support(self) -> tuple[float, float]:
        low, high = sorted(self._offset + self._slope * float(end) for end in self._law.support())
        return low, high

    def sketch(self) -> Array:
        return self.quantile(SKETCH_LEVELS)


def is_improper(law: Law) -> bool:
    if isinstance(law, TruncatedLaw):
        return is_improper(law.whole) and bool(law.whole.log_between(law.low, law.high) == np.inf)
    return isinstance(law, FlatLaw)


def lacks_scatter(law: Law) -> bool:
    """Whether all the probability is at one point, as with `Normal(sd=0)`."""
    normal = law.log if isinstance(law, LogNormalLaw) else law
    return isinstance(normal, NormalLaw) and not np.any(normal.scale)


def of_law(law: Law) -> Univariate:
    """The marginal of a law whose parameters are single numbers."""
    if isinstance(law, TableLaw):
        return of_points(law.values, law.chances, discrete=True)
    if is_improper(law):
        return Undefined(IMPROPER)
    if lacks_scatter(law):
        return of_points(law.mean(), np.ones(1), discrete=True)
    return OfLaw(law)
