"""Queries with a closed form: straight lines in the unknowns, and the chance that one lies in a range."""

from collections.abc import Mapping

import numpy as np

from seqbayes.arrays import Numbers
from seqbayes.beliefs.conjugate.laws import ExpLaw, LineLaw, NoncentralLaw
from seqbayes.dist.gamma import InverseChiLaw
from seqbayes.dist.law import Law, quiet
from seqbayes.dist.student import StudentLaw
from seqbayes.expr import Call, Expr, Name, Scope, as_affine, call, evaluate_numbers


@quiet
def law_of(laws: Mapping[str, Law], quantity: Expr, covariates: Scope) -> Law | None:
    """The law of a quantity, given that of each unknown. Two unknowns are a normal sample's mean and sd."""
    if isinstance(quantity, Name):
        return laws.get(quantity.name)
    used = tuple(name for name in laws if name in quantity.names)
    if isinstance(quantity, Call) and quantity.function == "exp" and used and isinstance(laws[used[0]], StudentLaw):
        inner = law_of(laws, quantity.arguments[0], covariates)
        return inner and ExpLaw(inner)
    if not used or (form := as_affine(quantity, used)) is None:
        return None
    offset, slope, *others = (evaluate_numbers(part, covariates) for part in (form.offset, *form.slopes))
    if not np.all(np.isfinite(offset + slope + sum(others)) & (slope != 0)):
        return None
    law = laws[used[0]]
    if not isinstance(law, StudentLaw):
        return LineLaw(law, offset, slope)
    centre, stretch = offset + slope * law.loc, np.abs(slope) * law.scale
    if not others:
        return StudentLaw(law.df, centre, stretch)
    scatter = laws[used[1]]
    assert isinstance(scatter, InverseChiLaw)
    return LineLaw(NoncentralLaw(law.df, others[0] * scatter.scale / stretch), centre, stretch)


@quiet
def chance_of(laws: Mapping[str, Law], condition: Expr, covariates: Scope) -> Numbers | None:
    found = _range_of(condition, frozenset(laws), covariates)
    if found is None or (law := law_of(laws, found[0], covariates)) is None:
        return None
    _, low, high = found
    if np.isnan(low).any() or np.isnan(high).any():
        return None
    if np.all(low == -np.inf):
        return np.exp(law.log_cdf(high))
    if np.all(high == np.inf):
        return np.exp(law.log_sf(low))
    return np.exp(law.log_between(low, np.maximum(low, high)))


def _range_of(condition: Expr, unknowns: frozenset[str], covariates: Scope) -> tuple[Expr, Numbers, Numbers] | None:
    """A quantity, and the limits between which it lies when the condition holds."""
    match condition:
        case Call("and", parts):
            a, b = (_range_of(part, unknowns, covariates) for part in parts)
            return (a[0], np.maximum(a[1], b[1]), np.minimum(a[2], b[2])) if a and b and a[0] == b[0] else None
        case Call("<" | "<=", (small, large)) | Call(">" | ">=", (large, small)):
            if large.names.isdisjoint(unknowns):
                return small, -np.inf, evaluate_numbers(large, covariates)
            if small.names.isdisjoint(unknowns):
                return large, evaluate_numbers(small, covariates), np.inf
            return call("-", small, large), -np.inf, 0.0
    return None
