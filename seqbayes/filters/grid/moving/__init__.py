"""The grid for unknowns that move.

A `Track` is one filter on a lattice that follows the mass. What it has trimmed or blurred leaves no trace at its
edges, so `MovingGrid` runs two, one shallower and coarser. When they disagree, it replays the recent past more finely.
"""
