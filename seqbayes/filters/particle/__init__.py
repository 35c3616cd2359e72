"""Particles: weighted random draws, for any number of unknowns of any kind."""
