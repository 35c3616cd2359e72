"""Queries with a closed form: straight lines in the unknowns, and the chance that one lies in a range."""

from collections.abc import Mapping

import numpy as np

from seqbayes.arrays import Numbers, quiet
from seqbayes.dist.gamma import InverseChiLaw
from seqbayes.dist.law import Law
from seqbayes.dist.student import StudentLaw
from seqbayes.expr import Call, Expr, Name, Scope, as_affine, evaluate_numbers
from seqbayes.filters.exact.conjugate.laws import ExpLaw, LineLaw, NoncentralLaw
from seqbayes.filters.exact.ranges import chance_of_range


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


def chance_of(laws: Mapping[str, Law], condition: Expr, covariates: Scope) -> Numbers | None:
    return chance_of_range(condition, laws, covariates, lambda quantity: law_of(laws, quantity, covariates))
