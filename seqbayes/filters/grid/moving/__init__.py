"""The grid for unknowns that move.

It is a point-mass filter on a lattice that follows the mass. What that has trimmed or blurred leaves no trace at its
edges, so a shallower and coarser twin runs beside it. When they disagree, the recent past is replayed more finely.
"""
