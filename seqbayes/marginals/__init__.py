"""The distribution of one quantity, and the estimates that follow from it."""

from seqbayes.marginals import on_lattice
from seqbayes.marginals.laws import of_law
from seqbayes.marginals.losses import Huber
from seqbayes.marginals.mixtures import of_mixed_laws, of_mixture
from seqbayes.marginals.points import of_points
from seqbayes.marginals.transformed import of_transformed, prob_of
from seqbayes.marginals.univariate import Marginal, undefined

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
