"""Beliefs whose posterior stays in the prior's family, so that an update is a few additions."""

from seqbayes.beliefs.conjugate.beta import Beta
from seqbayes.beliefs.conjugate.gamma import Gamma
from seqbayes.beliefs.conjugate.normal import NormalInverseGamma

__all__ = ["Beta", "Gamma", "NormalInverseGamma"]
