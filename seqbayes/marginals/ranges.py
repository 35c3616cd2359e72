"""A condition such as `2 < x and x < 5` says that one quantity lies in a range, which its law can answer exactly."""

from collections.abc import Callable, Collection

import numpy as np

from seqbayes.arrays import Numbers, quiet
from seqbayes.dist.law import Law
from seqbayes.expr import Call, Expr, Scope, call, evaluate_numbers


@quiet
def chance_of_range(
    condition: Expr, unknowns: Collection[str], covariates: Scope, law_of: Callable[[Expr], Law | None]
) -> Numbers | None:
    """None unless the condition is a range of a quantity that has a law."""
    if (found := range_of(condition, unknowns, covariates)) is None:
        return None
    quantity, low, high = found
    if np.isnan(low).any() or np.isnan(high).any() or (law := law_of(quantity)) is None:
        return None
    if np.all(low == -np.inf):
        return law.cdf(high)
    if np.all(high == np.inf):
        return law.sf(low)
    return np.exp(law.log_between(low, np.maximum(low, high)))


def range_of(condition: Expr, unknowns: Collection[str], covariates: Scope) -> tuple[Expr, Numbers, Numbers] | None:
    """A quantity and two limits, such that the condition is `low < quantity <= high`."""
    match condition:
        case Call("and", parts):
            a, b = (range_of(part, unknowns, covariates) for part in parts)
            return (a[0], np.maximum(a[1], b[1]), np.minimum(a[2], b[2])) if a and b and a[0] == b[0] else None
        case Call("<" | "<=" as sign, (small, large)) | Call(">" | ">=" as sign, (large, small)):
            # Whether an end belongs matters only for a quantity that is known exactly.
            strict = sign in ("<", ">")
        case _:
            return None
    if small.names.isdisjoint(unknowns):
        limit = evaluate_numbers(small, covariates)
        return large, limit if strict else np.nextafter(limit, -np.inf), np.inf
    fixed = large.names.isdisjoint(unknowns)
    quantity, limit = (small, evaluate_numbers(large, covariates)) if fixed else (call("-", small, large), 0.0)
    high = np.nextafter(limit, -np.inf) if strict else limit
    if isinstance(quantity, Call) and quantity.function == "abs":
        return quantity.arguments[0], np.nextafter(-high, -np.inf), high
    return quantity, -np.inf, high
