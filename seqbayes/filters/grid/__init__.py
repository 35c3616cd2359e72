"""A grid that places itself."""

from seqbayes.filters.grid.filter import MOST_UNKNOWNS, GaussianGrid, Grid

__all__ = ["MOST_UNKNOWNS", "GaussianGrid", "Grid"]
