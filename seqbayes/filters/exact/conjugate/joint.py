"""Any query about a normal sample's mean and sd together, however few the degrees of freedom.

The joint density is a funnel. But `sigma` and `z = (mu - mean) * sqrt(n) / sigma` are independent, so a plain lattice
over those two holds it. Its tail falls as `sigma**-df`. A quantity that grows as `sigma**g` therefore has a k-th moment
only if `k * g < df`, which no lattice can see: it is read from two points far beyond any.
"""

import functools
import math
from collections.abc import Callable

import attrs
import numpy as np

from seqbayes.arrays import Numbers, log_sum_exp, quiet
from seqbayes.dist import Distribution
from seqbayes.dist.gamma import InverseChiLaw
from seqbayes.errors import Answer
from seqbayes.expr import Constant, Expr, Name, Scope, call, evaluate_numbers, substitute
from seqbayes.marginals import Heavy, Univariate, on_lattice
from seqbayes.marginals.correlation import corr_of_marginals
from seqbayes.numerics.lattice import Axis, Lattice, Masses, Transform

_SCORES = np.arange(-7.5, 8, 0.5)
_PROBE_SCORES = np.array([[-6.1], [-1.7], [0.3], [2.3], [5.9]])
_PROBE_SIGMAS = np.array([1e20, 1e40])
_TAIL_NATS = 30
_WIDEST = 150  # in log sigma: squares of squares must not overflow


@attrs.frozen
class Joint:
    mu: str
    sigma: str
    n: float
    df: float
    mean: float
    scale: float

    @property
    def z(self) -> str:
        return "z" if self.sigma != "z" else "z1"

    @property
    def _standardised(self) -> dict[str, Expr]:
        error = call("*", Name(self.z), call("/", Name(self.sigma), Constant(math.sqrt(self.n))))
        return {self.mu: call("+", Constant(self.mean), error)}

    def marginal(self, quantity: Expr, known: Univariate | None = None) -> Univariate:
        """The marginal, with infinite moments where they are. A `known` one needs only that."""
        quantity = substitute(quantity, self._standardised)
        growth, sign = self._growth(lambda scope: evaluate_numbers(quantity, scope))
        return self._guarded(known or on_lattice.marginal(self._masses(growth), quantity), growth, growth, sign)

    def predictive(self, distribution: Distribution) -> Univariate:
        distribution = distribution.substitute(self._standardised)

        def moment(name: str, scope: Scope) -> Numbers:
            law, valid = distribution.bind(scope)
            return np.where(valid, getattr(law, name)(), np.nan)

        if distribution.labels:
            return on_lattice.predictive(self._masses(0), distribution)
        (growth, sign), (scatter, _) = (self._growth(functools.partial(moment, name)) for name in ("mean", "sd"))
        reach = max(growth, scatter)
        return self._guarded(on_lattice.predictive(self._masses(reach), distribution), growth, reach, sign)

    def prob(self, condition: Expr) -> Answer:
        return on_lattice.marginal(self._masses(0), substitute(condition, self._standardised)).truth()

    def corr(self, a: Expr, b: Expr) -> Answer:
        a, b = (substitute(quantity, self._standardised) for quantity in (a, b))
        growth = max(self._growth(functools.partial(evaluate_numbers, quantity))[0] for quantity in (a, b))
        return corr_of_marginals(functools.partial(on_lattice.marginal, self._masses(growth)), a, b)

    @quiet
    def _growth(self, function: Callable[[Scope], Numbers]) -> tuple[float, float]:
        """The power of sigma as which a function grows, and its sign where it does: NaN if it has both."""
        scope = {self.sigma: (self.scale + abs(self.mean)) * _PROBE_SIGMAS, self.z: _PROBE_SCORES}
        near, far = np.broadcast_to(function(scope), (len(_PROBE_SCORES), 2)).T
        powers = np.where(np.isinf(far), np.inf, np.log(np.abs(far / near)) / np.diff(np.log(_PROBE_SIGMAS)))
        growth = float(np.fmax.reduce(powers, initial=0.0))
        signs = np.unique(np.sign(far[powers > growth - 1e-3 if growth < math.inf else np.isinf(far)]))
        return growth, float(signs[0]) if len(signs) == 1 else math.nan

    def _margin(self, growth: float) -> float:
        """The power at which a moment's integrand falls away; 0 if it does not, to within rounding."""
        return max(round(self.df - growth, 6), 0.0)

    def _guarded(self, marginal: Univariate, mean_growth: float, sd_growth: float, sign: float) -> Univariate:
        if self._margin(2 * sd_growth):
            return marginal
        return Heavy(marginal, None if self._margin(mean_growth) else sign * math.inf)

    def _masses(self, growth: float) -> Masses:
        """A lattice that reaches far enough for each finite moment of a quantity with this growth."""
        return _masses(self, self._margin(2 * growth) or self._margin(growth) or self.df)


@functools.lru_cache(maxsize=4)
def _masses(joint: Joint, fall: float) -> Masses:
    law, step = InverseChiLaw(joint.df, joint.scale), min(0.2, 0.35 / math.sqrt(joint.df))
    tail = math.exp(-_TAIL_NATS)
    with np.errstate(divide="ignore"):
        # Weighting by a power of sigma takes that many degrees of freedom away.
        weighted = InverseChiLaw(fall, joint.scale * math.sqrt(joint.df / fall))
        low, high = np.log([law.quantile(tail), weighted.upper_quantile(tail)])
    log_sigmas = np.arange(low, min(high, low + _WIDEST) + step, step)
    logs = (law.log_pdf(np.exp(log_sigmas)) + log_sigmas)[:, None] - _SCORES**2 / 2
    sigmas = Axis(Transform(joint.sigma, 0.0), low, step, len(log_sigmas))
    scores = Axis(Transform(joint.z), _SCORES[0], _SCORES[1] - _SCORES[0], len(_SCORES))
    return Masses(Lattice((sigmas, scores)), logs - log_sum_exp(logs))
