"""Grids that place themselves: one for unknowns that stay still, and one for those that move."""
