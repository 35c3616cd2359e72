"""Beliefs: immutable distributions over named unknowns, each with its own algorithm for `predict` and `update`."""
