"""Answers about one quantity: from a law, a lattice, weighted points or a mixture."""

from seqbayes.marginals import on_lattice
from seqbayes.marginals.laws import of_law, of_transformed, prob_of
from seqbayes.marginals.mixtures import of_mixed_laws, of_mixture
from seqbayes.marginals.points import of_points
from seqbayes.marginals.univariate import Heavy, Undefined, Univariate

__all__ = [
    "Heavy",
    "Undefined",
    "Univariate",
    "of_law",
    "of_mixed_laws",
    "of_mixture",
    "of_points",
    "of_transformed",
    "on_lattice",
    "prob_of",
]
