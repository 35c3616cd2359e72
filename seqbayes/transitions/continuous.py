"""Transitions of continuous unknowns."""

import functools
from typing import Any, Self

import attrs
import numpy as np
from numpy.typing import ArrayLike

from seqbayes.arrays import Array, frozen_array
from seqbayes.dist import Distribution, Normal
from seqbayes.dist.domains import NON_NEGATIVE
from seqbayes.errors import ModelError, shorten
from seqbayes.expr import Expr, Name, Parameter, call
from seqbayes.transitions.base import Transition


@attrs.frozen(init=False, repr=False)
class RandomWalk(Transition):
    """Drift: over a time `dt`, add normal noise of variance `sd**2 * dt`."""

    sd: Expr

    def __init__(self, sd: Parameter) -> None:
        object.__setattr__(self, "sd", NON_NEGATIVE.read("RandomWalk's sd", sd))

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (self.sd,)

    def as_distribution(self, name: str) -> Distribution:
        return _walk(name, self.sd)

    def __repr__(self) -> str:
        return f"RandomWalk(sd={self.sd})"


@functools.lru_cache(maxsize=256)
def _walk(name: str, sd: Expr) -> Normal:
    return Normal(mean=Name(name), sd=call("*", sd, call("sqrt", Name("dt"))))


def square_matrix(values: Any, what: str) -> Array:
    try:
        matrix = frozen_array(values)
    except (TypeError, ValueError):
        matrix = np.zeros(0)
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or not (matrix.size and np.isfinite(matrix).all()):
        raise ModelError(
            f"{what} is {shorten(values)}. Give a square matrix of finite numbers, a row for each unknown."
        )
    return matrix


def covariance_root(cov: Array, what: str) -> Array:
    """A matrix `G` with `G @ G.T == cov`. It is judged as a correlation matrix, so that units do not matter."""
    sds = np.sqrt(np.abs(np.diag(cov)))
    units = np.where(sds > 0, sds, 1.0)
    correlation = cov / units / units[:, None]
    variances, directions = np.linalg.eigh(correlation)
    if np.abs(correlation - correlation.T).max() > 1e-9 or variances[0] < -1e-9 or cov[sds == 0].any():
        raise ModelError(
            f"{what} is not a covariance matrix. Make it symmetric, with no negative variance along any line."
        )
    rounding = len(cov) * np.finfo(float).eps
    return frozen_array(sds[:, None] * directions * np.sqrt(np.where(variances > rounding, variances, 0.0)))


@attrs.frozen(init=False, eq=False, repr=False)
class Linear(Transition):
    """The whole state vector becomes `matrix @ x` plus normal noise of covariance `cov`: once, whatever the gap."""

    matrix: Array
    noise_root: Array

    def __init__(self, matrix: ArrayLike, cov: ArrayLike) -> None:
        matrix, cov = square_matrix(matrix, "Linear's matrix"), square_matrix(cov, "Linear's cov")
        if matrix.shape != cov.shape:
            raise ModelError(f"Linear's matrix has {len(matrix)} rows and its cov {len(cov)}. Make them the same size.")
        object.__setattr__(self, "matrix", matrix)
        object.__setattr__(self, "noise_root", covariance_root(cov, "Linear's cov"))

    @classmethod
    def from_root(cls, matrix: ArrayLike, noise_root: ArrayLike) -> Self:
        """With this very root of the covariance. Another would turn the same random numbers into other noise."""
        linear = object.__new__(cls)
        linear.__attrs_init__(frozen_array(matrix), frozen_array(noise_root))
        return linear

    def __repr__(self) -> str:
        return f"Linear({len(self.matrix)} x {len(self.matrix)})"


@attrs.frozen
class UpperBound(Transition):
    """The old value is only an upper bound on the new: the density becomes proportional to `1 - F(x)`."""

    takers = "a model of at most three unknowns, all continuous, on a Grid"


@attrs.frozen
class LowerBound(Transition):
    """The old value is only a lower bound on the new: the density becomes proportional to `F(x)`."""

    takers = "a model of at most three unknowns, all continuous, on a Grid"
