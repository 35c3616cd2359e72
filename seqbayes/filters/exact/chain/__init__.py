"""One discrete unknown, tracked exactly: the forward and backward recursions of a hidden Markov chain."""

from seqbayes.filters.exact.chain.batch import CategoricalStack
from seqbayes.filters.exact.chain.filter import Categorical

__all__ = ["Categorical", "CategoricalStack"]
