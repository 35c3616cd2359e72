"""Expressions and conditions in one unknown that has a known law."""

import math

import numpy as np

from seqbayes.arrays import Array
from seqbayes.dist.categorical import TableLaw
from seqbayes.dist.law import Law
from seqbayes.errors import Answer, ModelError
from seqbayes.expr import Call, Expr, Name, Value, as_affine, call, evaluate, evaluate_numbers
from seqbayes.marginals.densities import LawDensity
from seqbayes.marginals.derived import of_expression
from seqbayes.marginals.laws import OfLaw, is_improper, lacks_scatter, of_law
from seqbayes.marginals.points import of_points
from seqbayes.marginals.univariate import Univariate

_MOST_COUNTS = 5_000_000
_LEAST_CHANCE = 1e-30


def of_transformed(law: Law, name: str, expr: Expr) -> Univariate:
    """The distribution of an expression, when the unknown `name` has this law."""
    if expr == Name(name) or is_improper(law):
        return of_law(law)
    if law.discrete or lacks_scatter(law):
        values, chances = _listed(law)
        return of_points(evaluate(expr, {name: values}), chances, discrete=True)
    if line := _line(expr, name):
        return OfLaw(law, *line)
    return of_expression(LawDensity(law, name), expr)


def prob_of(law: Law, name: str, condition: Expr) -> Answer:
    """The probability of a condition, when the unknown `name` has this law."""
    continuous = not (law.discrete or lacks_scatter(law) or is_improper(law))
    match condition:
        case Call("<" | "<=" | ">" | ">=" as sign, sides) if continuous and (line := _line(call("-", *sides), name)):
            return Answer(float(OfLaw(law, *line).tail(np.zeros(1), upper=">" in sign)[0]))
    return of_transformed(law, name, condition).truth()


def _line(expr: Expr, name: str) -> tuple[float, float] | None:
    """The offset and the slope of an expression that is a sloping straight line."""
    if (form := as_affine(expr, (name,))) is None:
        return None
    offset, slope = (float(evaluate_numbers(part, {})) for part in (form.offset, *form.slopes))
    return (offset, slope) if slope and math.isfinite(offset + slope) else None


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
    return values, np.exp(law.log_pdf(values))
