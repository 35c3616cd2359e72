"""Unknowns that have a closed form given the others are integrated exactly, and only those others are numerical."""
