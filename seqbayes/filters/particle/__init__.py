"""Particles: weighted random draws, for any number of unknowns of any kind."""

from seqbayes.filters.particle.filter import Particle

__all__ = ["Particle"]
