"""What stands under the data of a file made for people: notes, which are dropped, and totals, which are refused."""

from collections.abc import Collection, Mapping

import numpy as np
import polars as pl

from seqbayes.errors import DataError
from seqbayes.tables.column import Origin

_FOOTER_ROWS = 12  # Room for the mean, the scatter, the extremes and some notes.
SUMMARY = r"(?i)^\s*(?:(?:grand )?total[se]?|summ?e?|suma|somme|gesamt|average|avg|mean|mittelwert|moyenne)\s*:?\s*$"
_PROSE = r"^\D*\p{L}{2}.*\s\p{L}{2}|\p{L}:"


def count_data_rows(origin: Origin, text: Mapping[int, pl.Series], read: Collection[int]) -> int:
    """How many rows come before any notes. `text` has the leftmost column and those that are `read`, by position."""
    first, *others = (text[at] for at in sorted(text))
    top = max(len(first) - _FOOTER_ROWS, 0)
    last = first.slice(top)
    # A total's label is an error in a column that is read. In one that is not, its numbers would pass for results.
    if min(text) not in read:
        for row in last.str.contains(SUMMARY).arg_true():
            if (first == last[row]).sum() == 1:
                raise DataError(
                    f'{origin.place(top + row)}: "{last[row].strip()}" looks like a summary of the rows above it. '
                    "Delete it, or choose the rows by their first column in data.where."
                )
    # Notes are words in the first column alone, from an empty row to the end.
    is_note = last.str.contains(_PROSE).fill_null(False)
    for column in others:
        is_note &= column.slice(top).str.strip_chars().fill_null("") == ""
    after_gap = np.flatnonzero(np.diff(origin.lines[top:]) > 1) + 1 if others else ()
    return next((top + int(row) for row in after_gap if is_note.slice(int(row)).all()), len(first))
