"""The distribution of one quantity, and the estimates that follow from it."""

from seqbayes.beliefs.marginals.marginal import Marginal

__all__ = ["Marginal"]
