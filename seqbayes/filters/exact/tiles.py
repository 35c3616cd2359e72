"""What each batch's `scan_each` shares: a filter for each value of some parameters, taken through the same rows.

A **tile** is some of the rows for some of the values. A value at which the model fails raises nothing: its filter
**dies**, and its log likelihood is from then on its **fate**, `-inf` or NaN.
"""

from collections.abc import Callable, Collection, Sequence

import numpy as np

from seqbayes.arrays import Array, Numbers
from seqbayes.dist.faults import any_undefined
from seqbayes.expr import Expr, Scope
from seqbayes.filters.exact.distinct import distinct_moves
from seqbayes.filters.steps import Steps
from seqbayes.kernels.lanes import PLAIN_LANES
from seqbayes.transitions import Move

_FEWEST_FILTERS = 64  # in a tile: enough to repay the work that depends on the rows alone


def scan_in_tiles(
    steps: Steps,
    parameters: Scope,
    count: int,
    size: int,
    numbers: int,
    advance: Callable[[Steps, Scope, slice, slice], None],
    *,
    compiled: bool,
) -> None:
    """Advance `count` filters of this size through the same rows, in tiles whose tables hold about so many `numbers`.

    `advance` is given a tile's steps and parameters, and which rows and filters those are.
    """
    fewest = max(min(count, _FEWEST_FILTERS), 1)  # that share a table which does not depend on the parameters
    on_a_row = size / (1 if any(each.among(tuple(parameters)) for each in steps.likelihoods) else fewest)
    matrices = 0.0  # of all the rows; both are for one filter
    for move in steps.acting_moves if count * len(steps) * size**2 > numbers else ():
        sharing = 1 if depends_on(expressions_of(move), parameters) else fewest
        matrices += size**2 * len(distinct_moves(move)[0]) / sharing
    room = int(numbers / (on_a_row + matrices / max(len(steps), 1)))
    width = max(room // max(len(steps), 1), min(_FEWEST_FILTERS if compiled else PLAIN_LANES, room), 1)
    if matrices * min(width, count) > 2 * numbers:  # the rows that need them could all lie in one tile
        room = min(room, numbers // size)
    height = max(room // max(min(width, count), 1), 1)
    for first in range(0, count, width):
        filters = slice(first, min(first + width, count))
        own = parameters if width >= count else {name: values[filters] for name, values in parameters.items()}
        for top in range(0, len(steps), height):
            rows = slice(top, min(top + height, len(steps)))
            advance(steps if height >= len(steps) else steps.take(rows), own, rows, filters)


def expressions_of(move: Move) -> list[Expr]:
    return [expr for step in move.transitions.values() for expr in step.expressions]


def depends_on(expressions: Sequence[Expr], parameters: Collection[str]) -> bool:
    return any(not expr.names.isdisjoint(parameters) for expr in expressions)


def log_fates(sound: Numbers, expressions: Sequence[Expr], scope: Scope) -> Array:
    """What each point adds to the log likelihood: 0 if it is sound, or else `-inf`, or NaN where an expression is."""
    return np.where(sound, 0.0, np.where(any_undefined(expressions, scope), np.nan, -np.inf))
