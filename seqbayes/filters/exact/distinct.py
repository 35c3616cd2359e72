"""Find the rows of a step that differ. A million rows seldom hold more than a few gaps, or a few ratings."""

from collections.abc import Sequence

import numpy as np

from seqbayes.arrays import Array, Numbers, compact, quiet
from seqbayes.expr import Labels, Value
from seqbayes.transitions import Move

_GLANCE = 4096  # rows in which every value has usually turned up, so that the rest need no search


def distinct_moves(move: Move) -> tuple[Array, Array]:
    """As `distinct_rows`, for the rows on which a move acts."""
    dt = compact(move.dt)
    if not move.covariates and ((same := dt == dt[longest := dt.argmax()]) | (dt == 0)).all() and dt[longest]:
        return np.array([longest]), same - 1
    return distinct_rows([dt, *move.covariates.values()], dt != 0)


def distinct_rows(columns: Sequence[Value], wanted: Array) -> tuple[Array, Array]:
    """One row of each set of identical wanted rows; and for every row, its set, or -1 if it is not wanted.

    An array of length 1 stands for all the rows, in `wanted` and in the second result.

    >>> distinct_rows([np.array([5.0, 0.5, 7.0, 0.5])], np.array([True, True, False, True]))[1].tolist()
    [1, 0, -1, 0]
    """
    codes: Numbers = np.zeros(1, np.intp)
    count = 1
    for column in columns:
        more, kinds = _codes(column)
        if kinds > 1:
            codes, count = (more, kinds) if count == 1 else _codes(codes.astype(np.int64) * kinds + more)
    if not wanted.all():
        codes = np.where(wanted, codes, count)
    examples = np.full(count + 1, -1, np.int32)
    for some in codes[:_GLANCE], codes:
        examples[some] = np.arange(len(some), dtype=np.int32)
        if (used := examples[:count] >= 0).all():
            break
    if used.all() and wanted.all():
        return examples[:count], codes
    return examples[:count][used], np.append(np.cumsum(used) - 1, -1).take(codes)


@quiet
def _codes(column: Value) -> tuple[Numbers, int]:
    """Codes from 0 that are equal where the values are, and how many there are. Small whole values need no sort."""
    values = compact(np.asarray(column.codes if isinstance(column, Labels) else column))
    low, high = values.min(), values.max()
    if low == high:
        return 0, 1
    if low != low:  # blanks take the code after the last
        low, high = np.fmin.reduce(values), np.fmax.reduce(values) + 1
        whole = np.fmin(values, high)
    else:
        whole = values
    if abs(low) < 2**30 and high - low < len(values) and np.array_equal(codes := whole.astype(np.int32), whole):
        return codes - int(low) if low else codes, int(high - low) + 1
    distinct, codes = np.unique(values, return_inverse=True)
    return codes, len(distinct)
