"""Jointly normal unknowns, tracked exactly by a square-root Kalman filter and smoother."""

from seqbayes.beliefs.gaussian.belief import Gaussian
from seqbayes.beliefs.gaussian.stack import GaussianStack

__all__ = ["Gaussian", "GaussianStack"]
