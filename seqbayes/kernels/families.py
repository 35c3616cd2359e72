"""The family tree of a particle filter: who is copied, and how alike the copies still are."""

import numpy as np

from seqbayes.arrays import Array, dot


def parents_of(weights: Array, offset: float, size: int) -> Array:
    """Systematic resampling: the particle under each tooth of a comb that is laid along the weights.

    >>> parents_of(np.array([0.5, 0.0, 0.25, 0.25]), 0.5, 4)
    array([0, 0, 2, 3])
    """
    totals = np.cumsum(weights)
    teeth_passed = (totals / totals[-1] * size + offset).astype(np.intp)
    return np.cumsum(np.bincount(teeth_passed)[:size])


def survey(rows: Array, weights: Array, founders: Array) -> tuple[float, float, int, float]:
    """Four findings: the sum of the families' squared weights; the greatest variance of any row's mean, in units of
    that row's variance; which row that is; and the greatest correlation between relatives.
    """
    shares = np.bincount(founders, weights)
    concentration = float(dot(shares, shares))
    pairs = concentration - float(dot(weights, weights))
    greatest, worst, likeness = 0.0, 0, 0.0
    for index, row in enumerate(rows):
        residuals = row - row[np.argmax(weights)]  # exactly zero if the row is constant
        residuals -= dot(weights, residuals)
        pulls = weights * residuals
        if 0 < (variance := float(dot(pulls, residuals))) < np.inf:
            sums = np.bincount(founders, pulls)
            together, alone = float(dot(sums, sums)) / variance, float(dot(pulls, pulls)) / variance
            if together > greatest:
                greatest, worst = together, index
            if pairs > 1e-9 * concentration:
                likeness = max(likeness, (together - alone) / pairs)
    return concentration, greatest, worst, likeness
