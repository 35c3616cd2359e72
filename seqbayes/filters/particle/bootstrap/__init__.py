"""Particles for unknowns that move: the bootstrap filter."""
