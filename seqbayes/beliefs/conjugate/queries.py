"""Queries that need only one unknown's own law: a straight line in it, or a range of it."""

from collections.abc import Mapping

import numpy as np

from seqbayes.arrays import Numbers
from seqbayes.beliefs.conjugate.laws import LineLaw, LogStudentLaw
from seqbayes.dist.law import Law, quiet
from seqbayes.dist.student import StudentLaw
from seqbayes.expr import Call, Expr, Name, Scope, as_affine, call, evaluate_numbers


def line_in(expr: Expr, unknowns: tuple[str, ...], covariates: Scope) -> tuple[str, Numbers, Numbers] | None:
    """The unknown, the offset and the slope, if the expression is a sloping line in one unknown."""
    used = tuple(expr.names.intersection(unknowns))
    if len(used) != 1 or (form := as_affine(expr, used)) is None:
        return None
    offset, slope = evaluate_numbers(form.offset, covariates), evaluate_numbers(form.slopes[0], covariates)
    return (used[0], offset, slope) if np.all(np.isfinite(offset) & np.isfinite(slope) & (slope != 0)) else None


def law_of(laws: Mapping[str, Law], quantity: Expr, covariates: Scope) -> Law | None:
    if isinstance(quantity, Name):
        return laws.get(quantity.name)
    if isinstance(quantity, Call) and quantity.function == "exp":
        inner = law_of(laws, quantity.arguments[0], covariates)
        return LogStudentLaw(inner) if isinstance(inner, StudentLaw) else None
    if (line := line_in(quantity, tuple(laws), covariates)) is None:
        return None
    law, offset, slope = laws[line[0]], line[1], line[2]
    if isinstance(law, StudentLaw):
        return StudentLaw(law.df, offset + slope * law.loc, np.abs(slope) * law.scale)
    return LineLaw(law, offset, slope)


@quiet
def chance_of(laws: Mapping[str, Law], condition: Expr, covariates: Scope) -> Numbers | None:
    if (found := _range_of(condition, tuple(laws), covariates)) is None:
        return None
    name, low, high = found
    return np.exp(laws[name].log_between(low, np.maximum(low, high)))


def _range_of(condition: Expr, unknowns: tuple[str, ...], covariates: Scope) -> tuple[str, Numbers, Numbers] | None:
    """The unknown, and the limits between which the condition holds."""
    if not isinstance(condition, Call):
        return None
    if condition.function == "and":
        a, b = (_range_of(part, unknowns, covariates) for part in condition.arguments)
        return (a[0], np.maximum(a[1], b[1]), np.minimum(a[2], b[2])) if a and b and a[0] == b[0] else None
    if condition.function not in ("<", "<=", ">", ">="):
        return None
    if (line := line_in(call("-", *condition.arguments), unknowns, covariates)) is None:
        return None
    name, offset, slope = line
    limit, below = -offset / slope, (slope > 0) == condition.function.startswith("<")
    return name, np.where(below, -np.inf, limit), np.where(below, limit, np.inf)
