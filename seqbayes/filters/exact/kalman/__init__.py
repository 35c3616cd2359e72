"""Jointly normal unknowns, tracked exactly by a square-root Kalman filter and smoother."""

from seqbayes.filters.exact.kalman.factors import GaussianStack
from seqbayes.filters.exact.kalman.filter import Gaussian

__all__ = ["Gaussian", "GaussianStack"]
