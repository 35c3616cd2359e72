"""The Rauch-Tung-Striebel smoother, made of the filter's own prediction, so that no covariance is ever inverted.

Predicting a state beside a copy that stays still gives the factors of the pair (new, old). They hold the old state
given the new: a linear step with normal noise. Smoothing is then predicting backward through those steps.
"""

import numpy as np

from seqbayes.arrays import Array
from seqbayes.beliefs.blocks import later_rows
from seqbayes.beliefs.gaussian.plan import Operation, moving, plan_steps, unit_inverse
from seqbayes.beliefs.gaussian.stack import GaussianStack
from seqbayes.beliefs.steps import Steps
from seqbayes.errors import ModelError
from seqbayes.kernels import kalman
from seqbayes.transitions import LinearStep


def smooth_back(filtered: GaussianStack, steps: Steps, starts: Array) -> GaussianStack:
    """From the filtered belief on each row, the belief on each row given all the rows of its key."""
    size, later, counts = len(filtered.unknowns), later_rows(starts)[::-1], np.diff(starts)

    def plan(block: slice) -> list[Operation]:
        rows = later[block]
        moves = plan_steps(Steps(len(steps), steps.moves).take(rows), filtered.unknowns)
        return [moving(_step_back(filtered.take(rows - 1), moves, filtered.means[:, rows]), True)]

    # What goes backward is the smoothed mean less the filtered one, which stays small beside an offset of 1e9.
    columns = filtered.columns.copy()
    columns[:size] = 0.0
    finals = GaussianStack(filtered.unknowns, columns[:, starts[1:][counts > 0][::-1] - 1])
    earlier, _ = finals.follow(plan, np.r_[0, np.cumsum(counts[counts > 0][::-1] - 1)], latest=False, moves=1)
    if len(earlier) < len(later):
        raise ModelError("smoothing overflowed. Use units that keep the unknowns nearer 1.")
    columns[:-1, later - 1] = earlier.columns[:-1]
    columns[:size] += filtered.means
    return GaussianStack(filtered.unknowns, columns)


def _step_back(old: GaussianStack, moves: list[Operation], updated_means: Array) -> LinearStep:
    """For each belief, the old state given the one after the moves, with each taken less its filtered mean."""
    size = len(old.unknowns)
    lower = np.zeros((2 * size, 2 * size, len(old)))
    lower[:size, :size] = lower[size:, :size] = old.lower
    lower[size:, size:] = np.eye(size)[..., None]
    variances = np.concatenate([old.variances, np.zeros_like(old.variances)])
    twins = GaussianStack.from_factors(old.unknowns * 2, np.concatenate([old.means] * 2), variances, lower)
    pair, _ = twins.apply([_on_first_half(move, size) for move in moves if move.kind == kalman.MOVE])
    lower = pair.lower.transpose(2, 0, 1)
    gain = lower[:, size:, :size] @ unit_inverse(lower[:, :size, :size])
    noise_root = lower[:, size:, size:] * np.sqrt(pair.variances[size:]).T[:, None]
    return LinearStep(gain, np.matvec(gain, (updated_means - pair.means[:size]).T), noise_root)


def _on_first_half(move: Operation, size: int) -> Operation:
    matrix, offset, noise_root = (np.pad(part, [(0, 0), *[(0, size)] * (part.ndim - 1)]) for part in move.arguments)
    matrix[:, size:, size:] = np.eye(size)
    return Operation(move.kind, move.numbers, (matrix, offset, noise_root))
