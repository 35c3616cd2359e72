"""The correlation of two quantities."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from seqbayes.arrays import Array
from seqbayes.errors import AccuracyWarning, Answer, UndefinedWarning, shorten
from seqbayes.expr import Constant, Expr, call
from seqbayes.marginals.univariate import Univariate


def no_correlation(quantity: Expr, sd: float, earlier: Sequence[AccuracyWarning] = ()) -> Answer:
    reason = UndefinedWarning(f'the sd of "{shorten(quantity)}" is {sd:g}, so it has no correlation.')
    return Answer(math.nan, [*earlier, reason])


def corr_of_deviations(deviations: Array, a: Expr, b: Expr) -> Answer:
    """The cosine between two rows, each scaled so that the sum of its squares is its quantity's variance."""
    sds = np.linalg.norm(deviations, axis=1)
    for quantity, sd in zip((a, b), sds, strict=True):
        if not 0 < sd < math.inf:
            return no_correlation(quantity, sd)
    return Answer(float(np.clip((deviations[0] / sds[0]) @ (deviations[1] / sds[1]), -1, 1)))


def corr_of_marginals(marginal_of: Callable[[Expr], Univariate], a: Expr, b: Expr) -> Answer:
    """From the variances of the sum and the difference, so that it is as accurate as they are."""
    warnings: list[AccuracyWarning] = []

    def var(quantity: Expr) -> float:
        found = (marginal := marginal_of(quantity)).var()
        warnings.extend(marginal.take_warnings())
        return found

    scaled = []
    for quantity in a, b:
        if not 0 < (sd := math.sqrt(var(quantity))) < math.inf:
            return no_correlation(quantity, sd, warnings)
        scaled.append(call("/", quantity, Constant(sd)))
    together, apart = (var(call(sign, *scaled)) for sign in "+-")
    return Answer((together - apart) / (together + apart), warnings)
