"""Particles for unknowns that stay still: a sequential Monte Carlo sampler."""
