"""Student's t: a normal with heavy tails."""

from typing import ClassVar

import attrs
import numpy as np
from scipy import special

from seqbayes.arrays import Numbers, quiet
from seqbayes.dist.distribution import Family
from seqbayes.dist.domains import POSITIVE, REAL, Domain
from seqbayes.dist.law import Law
from seqbayes.dist.tails import UNDERFLOW, log_beta_tail
from seqbayes.expr import Parameter


@attrs.frozen(eq=False)
class StudentLaw(Law):
    df: Numbers
    loc: Numbers
    scale: Numbers

    def _log_pdf(self, y: Numbers) -> Numbers:
        log_constant = -special.betaln(self.df / 2, 0.5) - np.log(self.df) / 2 - np.log(self.scale)
        return log_constant - (self.df + 1) / 2 * np.log1p(np.square(np.divide(y - self.loc, self.scale)) / self.df)

    def _log_below(self, t: Numbers) -> Numbers:
        p = special.stdtr(self.df, t)
        if np.all(p > UNDERFLOW):
            return np.log(p)
        odds = np.square(t) / self.df
        far = log_beta_tail(self.df / 2, 0.5, -np.log1p(odds), -np.log1p(1 / odds)) - np.log(2)
        return np.where(p > UNDERFLOW, np.log(p), far)

    def _log_cdf(self, y: Numbers) -> Numbers:
        return self._log_below(np.divide(y - self.loc, self.scale))

    def _log_sf(self, y: Numbers) -> Numbers:
        return self._log_below(np.divide(self.loc - y, self.scale))

    def _standard_quantile(self, p: Numbers) -> Numbers:
        # SciPy's inverse gives up in the farthest tail, where the beta function's does not.
        far = -np.sqrt(self.df * (1 / special.betaincinv(self.df / 2, 0.5, np.minimum(2 * p, 1)) - 1))
        return np.where(p < 1e-30, far, special.stdtrit(self.df, p))

    def _quantile(self, p: Numbers) -> Numbers:
        return self.loc + self.scale * self._standard_quantile(p)

    def _upper_quantile(self, q: Numbers) -> Numbers:
        return self.loc - self.scale * self._standard_quantile(q)

    def sample(self, rng: np.random.Generator, shape: int | tuple[int, ...]) -> Numbers:
        return self.loc + self.scale * rng.standard_t(self.df, shape)

    def mean(self) -> Numbers:
        return np.where(self.df > 1, self.loc, np.nan)

    @quiet
    def var(self) -> Numbers:
        finite = np.square(self.scale) * np.divide(self.df, self.df - 2)
        return np.where(self.df > 2, finite, np.where(self.df > 1, np.inf, np.nan))

    def mode(self) -> Numbers:
        return self.loc


class StudentT(Family):
    """Student's t with `df` degrees of freedom, shifted by `loc` and stretched by `scale`."""

    domains: ClassVar[dict[str, Domain]] = {"df": POSITIVE, "loc": REAL, "scale": POSITIVE}
    _law = StudentLaw

    def __init__(self, *, df: Parameter, loc: Parameter, scale: Parameter) -> None:
        super().__init__(df=df, loc=loc, scale=scale)
