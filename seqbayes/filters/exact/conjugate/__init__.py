"""Beliefs whose posterior stays in the prior's family, so that an update is a few additions."""

from seqbayes.filters.exact.conjugate.beta import Beta
from seqbayes.filters.exact.conjugate.gamma import Gamma
from seqbayes.filters.exact.conjugate.normal import NormalInverseGamma

__all__ = ["Beta", "Gamma", "NormalInverseGamma"]
