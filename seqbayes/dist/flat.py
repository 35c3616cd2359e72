"""Densities with no preference: uniform on an interval, and the improper ones on a whole line."""

from typing import ClassVar

import attrs
import numpy as np

from seqbayes.arrays import Numbers, quiet
from seqbayes.dist.distribution import Family
from seqbayes.dist.domains import REAL, Domain
from seqbayes.dist.law import Law, PositiveLaw
from seqbayes.errors import ModelError
from seqbayes.expr import Parameter, Scope


@attrs.frozen(eq=False)
class UniformLaw(Law):
    low: Numbers
    high: Numbers

    def support(self) -> tuple[Numbers, Numbers]:
        return self.low, self.high

    def _log_pdf(self, y: Numbers) -> Numbers:
        return -np.log(self.high - self.low)

    def _log_cdf(self, y: Numbers) -> Numbers:
        return np.log(y - self.low) + self._log_pdf(y)

    def _log_sf(self, y: Numbers) -> Numbers:
        return np.log(self.high - y) + self._log_pdf(y)

    def _quantile(self, p: Numbers) -> Numbers:
        return self.low + p * (self.high - self.low)

    def _upper_quantile(self, q: Numbers) -> Numbers:
        return self.high - q * (self.high - self.low)

    def mean(self) -> Numbers:
        return (self.low + self.high) / 2

    def var(self) -> Numbers:
        return np.square(self.high - self.low) / 12

    def mode(self) -> Numbers:
        return self.mean()


class FlatLaw(Law):
    """A density of 1. It measures intervals, but has no probabilities or moments."""

    def _log_pdf(self, y: Numbers) -> Numbers:
        return np.zeros_like(y, float)

    @quiet
    def log_between(self, low: Numbers, high: Numbers) -> Numbers:
        return np.log(np.maximum(high - low, 0))

    def _undefined(self, y: Numbers = 0.0) -> Numbers:
        return np.full_like(y, np.nan, float)

    _log_cdf = _log_sf = mean = var = mode = _undefined

    def _quantile(self, p: Numbers) -> Numbers:
        return self._undefined(p)

    def _upper_quantile(self, q: Numbers) -> Numbers:
        return self._undefined(q)


class LogFlatLaw(FlatLaw, PositiveLaw):
    """A density of `1 / y`."""

    includes_low = False

    def _log_pdf(self, y: Numbers) -> Numbers:
        return -np.log(y)

    @quiet
    def log_between(self, low: Numbers, high: Numbers) -> Numbers:
        return super().log_between(np.log(np.maximum(low, 0)), np.log(np.maximum(high, 0)))


class Uniform(Family):
    """Equally likely anywhere from `low` to `high`."""

    domains: ClassVar[dict[str, Domain]] = {"low": REAL, "high": REAL}
    _law = UniformLaw

    def __init__(self, *, low: Parameter, high: Parameter) -> None:
        super().__init__(low=low, high=high)
        if not self.names and not self.bind({})[1]:
            raise ModelError(f"{self} is empty. Give a low that is less than the high.")

    def bind(self, scope: Scope) -> tuple[Law, Numbers]:
        law, valid = super().bind(scope)
        return law, valid & np.less(*law.support())


class Flat(Family):
    """The improper prior with a density of 1 everywhere: no idea of a location."""

    domains: ClassVar[dict[str, Domain]] = {}
    proper = False
    _law = FlatLaw

    def __init__(self) -> None:
        super().__init__()


class LogFlat(Family):
    """The improper prior with a density of `1 / y` above zero: no idea of a scale."""

    domains: ClassVar[dict[str, Domain]] = {}
    proper = False
    _law = LogFlatLaw

    def __init__(self) -> None:
        super().__init__()
