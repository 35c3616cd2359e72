"""A frozen distribution from `scipy.stats`, for the families that are not built in."""

from collections.abc import Mapping
from typing import Any, Self

import attrs
import numpy as np

from seqbayes.arrays import Numbers
from seqbayes.dist.base import Distribution
from seqbayes.dist.law import Law
from seqbayes.errors import ModelError, shorten
from seqbayes.expr import Expr, Scope
from seqbayes.numerics.roots import peak


@attrs.frozen(eq=False)
class ScipyLaw(Law):
    frozen: Any

    @property
    def discrete(self) -> bool:
        return hasattr(self.frozen, "logpmf")

    def support(self) -> tuple[Numbers, Numbers]:
        low, high = self.frozen.support()
        return float(low), float(high)

    def _log_pdf(self, y: Numbers) -> Numbers:
        return self.frozen.logpmf(y) if self.discrete else self.frozen.logpdf(y)

    def _log_cdf(self, y: Numbers) -> Numbers:
        return self.frozen.logcdf(y)

    def _log_sf(self, y: Numbers) -> Numbers:
        return self.frozen.logsf(y)

    def _quantile(self, p: Numbers) -> Numbers:
        return self.frozen.ppf(p)

    def _upper_quantile(self, q: Numbers) -> Numbers:
        return self.frozen.isf(q)

    def mean(self) -> Numbers:
        return self.frozen.mean()

    def var(self) -> Numbers:
        return self.frozen.var()

    def mode(self) -> Numbers:
        """SciPy gives none, so close in on the highest of a thousand quantiles."""

        def height(levels: Numbers) -> Numbers:
            return np.fmax(self.log_pdf(self.quantile(levels)), -np.inf)

        return self.quantile(peak(height, np.linspace(0, 1, 1001), rounds=14))


@attrs.frozen(slots=False, repr=False)
class Foreign(Distribution):
    frozen: Any

    @property
    def discrete(self) -> bool:
        return ScipyLaw(self.frozen).discrete

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return ()

    def substitute(self, replacements: Mapping[str, Expr]) -> Self:
        return self

    def bind(self, scope: Scope) -> tuple[Law, Numbers]:
        return ScipyLaw(self.frozen), True

    def __repr__(self) -> str:
        return f"from_scipy({self.frozen.dist.name})"


def from_scipy(frozen: Any, /) -> Distribution:
    """A distribution from a frozen one of SciPy's, such as `scipy.stats.triang(0.5, 0, 10)`."""
    if not (hasattr(frozen, "dist") and hasattr(frozen, "logcdf")):
        raise ModelError(f"from_scipy was given {shorten(frozen)}. Give a frozen one, such as scipy.stats.norm(0, 1).")
    if np.shape(frozen.support()) != (2,) or np.isnan(frozen.support()).any():
        raise ModelError(f"the parameters of SciPy's {frozen.dist.name} are not valid. Give one valid number for each.")
    return Foreign(frozen)
