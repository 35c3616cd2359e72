"""The beta family, for a probability."""

from typing import ClassVar

import attrs
import numpy as np
from scipy import special

from seqbayes.arrays import Numbers, quiet
from seqbayes.dist.distribution import Family
from seqbayes.dist.domains import POSITIVE, PROBABILITY, Domain
from seqbayes.dist.law import Law
from seqbayes.dist.stirling import are_small, log_binomial
from seqbayes.dist.tails import log_beta_tail
from seqbayes.expr import Parameter


@attrs.frozen(eq=False)
class BetaLaw(Law):
    a: Numbers
    b: Numbers

    def support(self) -> tuple[Numbers, Numbers]:
        return 0.0, 1.0

    def _log_pdf(self, y: Numbers) -> Numbers:
        a, b = self.a, self.b
        plain = special.xlogy(a - 1, y) + special.xlog1py(b - 1, -y) - special.betaln(a, b)
        if are_small(a + b):
            return plain
        log_y, log_rest = np.log(y), np.log1p(-y)
        logs = log_binomial(a, b, log_y, log_rest) + np.log(a * (b / (a + b))) - log_y - log_rest
        return np.where((y > 0) & (y < 1), logs, plain)

    def _log_cdf(self, y: Numbers) -> Numbers:
        return log_beta_tail(self.a, self.b, np.log(y), np.log1p(-y))

    def _log_sf(self, y: Numbers) -> Numbers:
        return log_beta_tail(self.b, self.a, np.log1p(-y), np.log(y))

    def _quantile(self, p: Numbers) -> Numbers:
        return self._confirmed(special.betaincinv(self.a, self.b, p), p, self.a + self.b, upper=False)

    def _upper_quantile(self, q: Numbers) -> Numbers:
        return self._confirmed(special.betainccinv(self.a, self.b, q), q, self.a + self.b, upper=True)

    def sample(self, rng: np.random.Generator, shape: int | tuple[int, ...]) -> Numbers:
        return rng.beta(self.a, self.b, shape)

    def mean(self) -> Numbers:
        return self.a / (self.a + self.b)

    def var(self) -> Numbers:
        return self.mean() * (self.b / (self.a + self.b)) / (self.a + self.b + 1)

    @quiet
    def mode(self) -> Numbers:
        a, b = self.a, self.b
        at_an_end = np.where((a == 1) & (b == 1), 0.5, np.where(a > b, 1.0, 0.0))
        return np.where((a > 1) & (b > 1), np.divide(a - 1, a + b - 2), at_an_end)


class Beta(Family):
    """Density proportional to `y**(a - 1) * (1 - y)**(b - 1)`, from 0 to 1."""

    domains: ClassVar[dict[str, Domain]] = {"a": POSITIVE, "b": POSITIVE}
    values = PROBABILITY
    _law = BetaLaw

    def __init__(self, *, a: Parameter, b: Parameter) -> None:
        super().__init__(a=a, b=b)
