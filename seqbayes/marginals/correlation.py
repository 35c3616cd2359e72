"""A correlation is the cosine of the angle between two vectors of deviations."""

import math

import numpy as np

from seqbayes.arrays import Array
from seqbayes.errors import UndefinedWarning, shorten, warn
from seqbayes.expr import Expr


def correlation(deviations: Array, a: Expr, b: Expr) -> float:
    """From a row for each quantity, scaled so that the sum of its squares is the variance."""
    sds = np.linalg.norm(deviations, axis=1)
    for quantity, sd in zip((a, b), sds, strict=True):
        if not 0 < sd < math.inf:
            warn(f'the sd of "{shorten(quantity)}" is {sd:g}, so it has no correlation.', UndefinedWarning)
            return math.nan
    return float(np.clip((deviations[0] / sds[0]) @ (deviations[1] / sds[1]), -1, 1))
