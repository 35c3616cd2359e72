"""A counter that threads share. `vectors.py` has the compiled side; uncompiled, it is for one thread alone."""

from seqbayes.arrays import Array


def fetch_add(counts: Array, at: int, amount: int) -> int:
    """Add to a count, and return what it was. Whoever sees the new count sees all that was written before it."""
    counts[at] += amount
    return int(counts[at] - amount)
