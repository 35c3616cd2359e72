"""The grid for unknowns that move.

A `Track` is one filter on a lattice that follows the mass. What it has trimmed or blurred leaves no trace at its
edges, so `Moving` runs two, one shallower and coarser. When they disagree, it replays the recent past with better ones.
"""

from seqbayes.filters.grid.moving.filter import Moving
from seqbayes.filters.grid.moving.smoothing import smooth

__all__ = ["Moving", "smooth"]
