"""Numerical tools that know nothing of models: lattices, roots and Newton's method."""
