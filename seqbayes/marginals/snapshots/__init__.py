"""A query put to the beliefs on many rows at once."""
