"""The distribution of one quantity, and the estimates that follow from it."""

from seqbayes.beliefs.marginals import on_lattice
from seqbayes.beliefs.marginals.laws import of_law
from seqbayes.beliefs.marginals.losses import Huber
from seqbayes.beliefs.marginals.marginal import Marginal, undefined
from seqbayes.beliefs.marginals.mixtures import of_mixed_laws, of_mixture
from seqbayes.beliefs.marginals.points import of_points
from seqbayes.beliefs.marginals.transformed import of_transformed, prob_of

__all__ = [
    "Huber",
    "Marginal",
    "of_law",
    "of_mixed_laws",
    "of_mixture",
    "of_points",
    "of_transformed",
    "on_lattice",
    "prob_of",
    "undefined",
]
