"""One discrete unknown, tracked exactly: the forward and backward recursions of a hidden Markov chain."""

from seqbayes.beliefs.categorical.belief import Categorical
from seqbayes.beliefs.categorical.stack import CategoricalStack

__all__ = ["Categorical", "CategoricalStack"]
