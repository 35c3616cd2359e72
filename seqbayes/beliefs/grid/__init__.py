"""A grid that places itself."""

from seqbayes.beliefs.grid.belief import MOST_UNKNOWNS, GaussianGrid, Grid

__all__ = ["MOST_UNKNOWNS", "GaussianGrid", "Grid"]
