"""Particles: weighted random draws, for any number of unknowns of any kind."""

from seqbayes.beliefs.particle.belief import Particle

__all__ = ["Particle"]
