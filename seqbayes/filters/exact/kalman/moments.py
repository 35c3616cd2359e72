"""Check the mean and the covariance that a user gives, and turn them into the factors of a square-root filter."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from seqbayes.dist import Distribution
from seqbayes.dist.domains import NON_NEGATIVE, REAL, Domain
from seqbayes.errors import ModelError, shorten
from seqbayes.expr import check_name
from seqbayes.filters.exact.kalman.factors import OUT_OF_RANGE, SMALLEST_SD, GaussianStack
from seqbayes.filters.exact.kalman.plan import moving
from seqbayes.transitions import LinearStep
from seqbayes.transitions.continuous import covariance_root, square_matrix


def read_moments(mean: Any, sd: Any, cov: Any, name: str | None) -> GaussianStack:
    """The belief that the arguments of `Gaussian` describe."""
    if isinstance(mean, Mapping) and (name is not None or not mean):
        raise ModelError("Gaussian's mean={name: number} names the unknowns. List one or more, and leave out name=.")
    named = mean if isinstance(mean, Mapping) else {"x" if name is None else name: mean}
    unknowns, size = tuple(map(check_name, named)), len(named)
    means = np.array([_number(REAL, "mean", value) for value in named.values()])
    if (cov is None and size > 1) or (cov is not None and sd is not None):
        raise ModelError("Gaussian takes sd= for one unknown, or else cov= with a row for each. Give one of the two.")
    if cov is None:
        root = np.array([[_number(NON_NEGATIVE, "sd", 1 if sd is None else sd)]])
    else:
        root = covariance_root(square_matrix(cov, "Gaussian's cov"), "Gaussian's cov")
    if len(root) != size:
        raise ModelError(f"Gaussian's cov has {len(root)} rows for {size} unknowns. Give a row for each.")
    # Adding the whole distribution to a state of zero makes the kernel do the factoring.
    zero = GaussianStack.from_factors(unknowns, np.zeros((size, 1)), np.zeros((size, 1)), np.eye(size))
    stack, (taken,) = zero.apply([moving(LinearStep(np.eye(size), means, root), True)])
    if not taken or 0 < (sd or 0) < SMALLEST_SD:
        raise ModelError(OUT_OF_RANGE)
    return stack


def _number(domain: Domain, what: str, value: Any) -> float:
    if isinstance(value, Distribution):
        raise ModelError(f"sb.Gaussian takes numbers, but dist.{value} is a distribution. Give that to sb.prior.")
    if not isinstance(value, float | int | np.number):
        remedy = "Give a number; for several unknowns, mean={name: number} and cov=."
        raise ModelError(f"Gaussian's {what} is {shorten(repr(value))}. {remedy}")
    domain.read(f"Gaussian's {what}", value)
    return float(value)
