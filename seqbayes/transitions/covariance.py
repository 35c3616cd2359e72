"""Covariance matrices and their square roots. Each is judged as a correlation matrix, so that units do not matter."""

from typing import Any

import numpy as np

from seqbayes.arrays import Array, frozen_array, quiet
from seqbayes.errors import ModelError, shorten

COVARIANCE = "Make it symmetric, with no negative variance along any line."
_SLACK = 1e-9  # in a correlation: room for the rounding of whatever worked it out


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


@quiet
def covariance_roots(covs: Array) -> tuple[Array, Array]:
    """For each matrix in the last two axes, a `G` with `G @ G.T == cov`, and whether it is a covariance at all."""
    sds = np.sqrt(np.abs(np.diagonal(covs, axis1=-2, axis2=-1)))[..., None]
    units = np.where(sds > 0, sds, 1.0)
    correlations = covs / units.mT / units
    sound = (np.abs(correlations - correlations.mT) <= _SLACK) & ((sds > 0) | (covs == 0))
    variances, directions = np.linalg.eigh(np.where(sound, correlations, 0.0))
    rounding = covs.shape[-1] * np.finfo(float).eps
    roots = sds * directions * np.sqrt(np.where(variances > rounding, variances, 0.0))[..., None, :]
    return roots, sound.all(axis=(-2, -1)) & (variances[..., 0] >= -_SLACK)


def covariance_root(cov: Array, what: str) -> Array:
    root, valid = covariance_roots(cov)
    if not valid:
        raise ModelError(f"{what} is not a covariance matrix. {COVARIANCE}")
    return frozen_array(root)
