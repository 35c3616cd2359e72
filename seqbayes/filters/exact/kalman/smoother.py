"""A Rauch-Tung-Striebel smoother made of the filter's own steps, which inverts no covariance.

On each row the state is `mean + root @ z`, where `z` is standard normal given the rows so far. Filtering the next row
with `z` carried alongside gives `z` in terms of the next row's `z`: a linear step with normal noise. Smoothing is then
predicting backward through those steps. None of them magnifies an error, as a step back in the state itself would
wherever the motion shrinks it. Where a part of the state is diffuse, so is its `z`.
"""

import numpy as np

from seqbayes.arrays import Array, compact
from seqbayes.errors import ModelError
from seqbayes.filters.exact.blocks import later_rows
from seqbayes.filters.exact.kalman.factors import Normals
from seqbayes.filters.exact.kalman.plan import Operation, moving, plan_steps
from seqbayes.filters.steps import Steps
from seqbayes.kernels import kalman
from seqbayes.transitions import LinearStep


def smooth_back(filtered: Normals, steps: Steps, starts: Array) -> Normals:
    """From the filtered belief on each row, the belief on each row given all the rows of its key."""
    unknowns, later, counts = filtered.unknowns, later_rows(starts)[::-1], np.diff(starts)[::-1]
    size, backward_starts = len(unknowns), np.r_[0, np.cumsum(counts[counts > 0] - 1)]

    def plan(block: slice) -> list[Operation]:
        rows = later[block]
        return _step_back(filtered.take(rows - 1), plan_steps(steps.take(rows), unknowns))

    standard = Normals.from_factors(unknowns, np.zeros((size, 1)), np.ones((size, 1)), np.eye(size))
    z = standard.take(np.zeros(len(filtered), int))
    z.variances[filtered.variances < 0] = -1.0
    finals = z.take(starts[:0:-1][counts > 0] - 1)
    earlier, _ = finals.follow(plan, backward_starts, latest=False, moves=1)
    if len(earlier) < len(later):
        raise ModelError("smoothing overflowed. Use units that keep the unknowns nearer 1.")
    z.columns[:, later - 1] = earlier.columns
    z.columns[-1] = filtered.columns[-1]
    return z.apply([moving(LinearStep(filtered.roots, filtered.means.T, np.zeros((size, size))), True)])[0]


def _step_back(old: Normals, operations: list[Operation]) -> list[Operation]:
    """For each belief, the moves that give its `z` from the `z` of the belief that follows the operations."""
    size, known, diagonal = len(old.unknowns), old.variances == 0, np.arange(len(old.unknowns))
    lower = np.zeros((2 * size, 2 * size, len(old)))
    lower[:size, :size], lower[size + diagonal, size + diagonal] = old.lower, 1.0
    lower[size + diagonal, diagonal] = 1 / np.sqrt(np.where(known, np.inf, np.abs(old.variances)))
    means, variances = np.vstack([old.means, np.zeros(known.shape)]), np.vstack([old.variances, known])
    pair = Normals.from_factors(old.unknowns * 2, means, variances, lower)
    pair, taken = pair.apply([_on_first_half(operation, size) for operation in operations])
    matrix, noise = np.split(pair.roots[:, size:], 2, axis=-1)
    offset, lost = np.where(taken, pair.means[size:], np.inf).T, (pair.variances[size:] < 0).T[:, None]
    if not lost.any():
        return [moving(LinearStep(matrix, offset, noise), True)]
    # A diffuse part that the operations wiped out stays diffuse for good.
    diffuse = moving(LinearStep(np.eye(size), np.zeros(size), noise * lost), lost.any(axis=(1, 2)), noise=-1.0)
    return [moving(LinearStep(matrix, offset, noise * ~lost), True), diffuse]


def _on_first_half(operation: Operation, size: int) -> Operation:
    """The same operation on a state of twice the size, whose second half stays still."""
    parts = [np.pad(compact(part), [(0, 0), *[(0, size)] * (part.ndim - 1)]) for part in operation.arguments]
    if operation.kind == kalman.MOVE:
        parts[0][:, size:, size:] = np.eye(size)
    return operation._replace(arguments=tuple(parts))
