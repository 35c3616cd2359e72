"""Marginals of one unknown that has a known law, and of expressions in it."""

import math

import numpy as np

from seqbayes.arrays import Array, quiet
from seqbayes.dist.categorical import TableLaw
from seqbayes.dist.flat import FlatLaw
from seqbayes.dist.law import Law
from seqbayes.dist.normal import LogNormalLaw, NormalLaw
from seqbayes.dist.transformed import LineLaw
from seqbayes.dist.truncated import TruncatedLaw
from seqbayes.errors import Answer, ModelError
from seqbayes.expr import Expr, Name, Value, as_affine, evaluate, evaluate_numbers
from seqbayes.marginals.densities import LawDensity
from seqbayes.marginals.derived import of_expression
from seqbayes.marginals.points import of_points
from seqbayes.marginals.univariate import SKETCH_LEVELS, Undefined, Univariate

IMPROPER = "the belief is still improper, so it has no probabilities. Add observations, or use a proper prior."
_MOST_COUNTS = 5_000_000
_LEAST_CHANCE = 1e-30


class OfLaw(Univariate):
    def __init__(self, law: Law) -> None:
        self._law = law
        self.discrete = self.whole = law.discrete

    def mean(self) -> float:
        return float(self._law.mean()) + 0.0  # never -0.0

    def var(self) -> float:
        return float(self._law.var())

    def mode(self) -> float:
        return float(self._law.mode()) + 0.0

    def tail(self, x: Array, *, upper: bool) -> Array:
        return np.asarray(self._law.sf(x) if upper else self._law.cdf(x))

    @quiet
    def density(self, x: Array) -> Array:
        return np.asarray(np.fmax(self._law.pdf(x), 0))

    def quantile(self, p: Array) -> Array:
        low, high = self.support()
        return np.where(p == 0, low, np.where(p == 1, high, self._law.quantile(p) + 0.0))

    def sample(self, n: int, rng: np.random.Generator) -> Array:
        return np.asarray(self._law.sample(rng, n), float)

    def support(self) -> tuple[float, float]:
        low, high = self._law.support()
        return float(low), float(high)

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


def of_transformed(law: Law, name: str, expr: Expr) -> Univariate:
    """The distribution of an expression, when the unknown `name` has this law."""
    if expr == Name(name) or is_improper(law):
        return of_law(law)
    if law.discrete or lacks_scatter(law):
        values, chances = _listed(law)
        return of_points(evaluate(expr, {name: values}), chances, discrete=True)
    if (form := as_affine(expr, (name,))) is not None:
        offset, slope = (float(evaluate_numbers(part, {})) for part in (form.offset, *form.slopes))
        if slope and math.isfinite(offset + slope):
            return OfLaw(LineLaw(law, offset, slope))
    return of_expression(LawDensity(law, name), expr)


def prob_of(law: Law, name: str, condition: Expr) -> Answer:
    """The probability of a condition, when the unknown `name` has this law."""
    return of_transformed(law, name, condition).truth()


def _listed(law: Law) -> tuple[Value, Array]:
    """Every value of a discrete law that has any chance, with that chance."""
    if isinstance(law, TableLaw):
        return law.values, law.chances
    if lacks_scatter(law):
        return np.array([law.mean()]), np.ones(1)
    first, last = float(law.quantile(_LEAST_CHANCE)), float(law.upper_quantile(_LEAST_CHANCE))
    if not last - first < _MOST_COUNTS:
        raise ModelError(
            f"this count can take more than {_MOST_COUNTS:,} values, which is the limit for an expression of it."
        )
    values = np.arange(first, last + 1)
    return values, law.pdf(values)
