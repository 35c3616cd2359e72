"""Asking which of several patterns occur in a column."""

import re
from collections.abc import Mapping

import polars as pl

FEW_CELLS = 50  # Up to here Python is done before polars has planned its query, which tells on a live feed.


def patterns_in(text: pl.Series, patterns: Mapping[str, str]) -> frozenset[str]:
    """The names of the patterns that some cell matches. They must mean the same to Python and to polars."""
    if len(text) <= FEW_CELLS:
        cells = [cell for cell in text.to_list() if cell]
        return frozenset(name for name, test in patterns.items() if any(re.search(test, cell) for cell in cells))
    found = text.to_frame().select(pl.first().str.contains(test).any().alias(name) for name, test in patterns.items())
    return frozenset(name for name, seen in found.row(0, named=True).items() if seen)
