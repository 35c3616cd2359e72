"""A Rauch-Tung-Striebel smoother made of the filter's own steps, which inverts no covariance.

On each row the state is `mean + root @ z`, where `z` is standard normal given the rows so far. Filtering the next row
with `z` carried alongside gives `z` in terms of the next row's `z`: a linear step with normal noise. Smoothing is then
predicting backward through those steps. None of them magnifies an error, as a step back in the state itself would
wherever the motion shrinks it.
"""

import numpy as np

from seqbayes.arrays import Array, Numbers, compact
from seqbayes.errors import ModelError
from seqbayes.filters.exact.blocks import later_rows
from seqbayes.filters.exact.kalman.factors import Normals
from seqbayes.filters.exact.kalman.plan import Operation, moving, plan_steps
from seqbayes.filters.steps import Steps
from seqbayes.hidden import hidden_name
from seqbayes.kernels import kalman
from seqbayes.transitions import LinearStep


def smooth(start: Normals, steps: Steps, starts: Array) -> Normals | None:
    """The belief on each row given all the rows of its key, if every key can take all of them."""
    filtered, _ = start.scan(steps, starts, latest=False)
    return None if len(filtered) < len(steps) else _smooth_back(filtered, steps, starts)


def smooth_diffuse(start: Normals, steps: Steps, starts: Array) -> Normals | None:
    """The same after Flat priors. One pass learns the values that were flat, and another smooths the state given those.

    The second needs them to have a proper prior, but any will do.
    """
    flat, size = start.variances < 0, len(start.unknowns)
    slopes, flat = (start.lower * flat)[:, flat.any(axis=1)], flat[flat.any(axis=1)]
    last, taken = _after_values(start, 0.0, slopes, -1.0 * flat).scan(steps, starts, latest=True)
    if taken.sum() < len(steps):
        return None
    count = len(flat)
    values, variances = last.means[:count], last.variances[:count]
    shifts = np.einsum("ijn,jn->in", slopes, values)
    slopes = np.einsum("ijn,jkn->ikn", slopes, last.lower[:count, :count])  # on their independent parts
    widths = np.where(variances == 0, np.where(values, np.square(values), 1.0), np.maximum(variances, 0.0))
    if (pair := smooth(_after_values(start, shifts, slopes, widths), steps, starts)) is None:
        return None
    given = Normals.from_factors(start.unknowns, pair.means[count:], pair.variances[count:], pair.lower[count:, count:])
    given.columns[-1] = start.scan(steps, starts, latest=False)[0].columns[-1]
    doubt = pair.lower[count:, :count] * np.sqrt(np.maximum(variances, 0.0)).repeat(np.diff(starts), axis=1)
    square = (0, 0), (0, size - count), (0, 0)
    step = LinearStep(np.eye(size), np.zeros(size), np.pad(doubt, square).transpose(2, 0, 1))
    smoothed, taken = given.apply([moving(step, True)])
    if not (variances < 0).any():
        return smoothed if taken.all() else None
    # What no reading determines is only carried along by the moves.
    unread = 0 * shifts, np.pad(-1.0 * (variances < 0), square[1:]), np.pad(slopes, square)
    moves = Steps(len(steps), steps.moves)
    carried, _ = Normals.from_factors(start.unknowns, *unread).scan(moves, starts, latest=False)
    if len(carried) < len(steps) or not taken.all():
        return None
    carried.columns[: len(smoothed.columns) - 1], carried.columns[-1] = smoothed.columns[:-1], smoothed.columns[-1]
    return carried


def _after_values(start: Normals, shifts: Numbers, slopes: Array, variances: Array) -> Normals:
    """Some independent values about 0, and then the state: its finite part, shifted, plus `slopes @ values`."""
    count, size = len(variances), len(start.unknowns)
    lower = np.zeros((count + size, count + size, len(start)))
    lower[:count, :count], lower[count:, :count], lower[count:, count:] = np.eye(count)[..., None], slopes, start.lower
    means = np.vstack([np.zeros(variances.shape), start.means + shifts])
    names = (*(hidden_name("", i) for i in range(count)), *start.unknowns)
    return Normals.from_factors(names, means, np.vstack([variances, np.maximum(start.variances, 0.0)]), lower)


def _smooth_back(filtered: Normals, steps: Steps, starts: Array) -> Normals:
    """From the filtered belief on each row, the belief on each row given all the rows of its key."""
    unknowns, later, counts = filtered.unknowns, later_rows(starts)[::-1], np.diff(starts)[::-1]
    size, backward_starts = len(unknowns), np.r_[0, np.cumsum(counts[counts > 0] - 1)]

    def plan(block: slice) -> list[Operation]:
        rows = later[block]
        return [moving(_step_back(filtered.take(rows - 1), plan_steps(steps.take(rows), unknowns)), True)]

    standard = Normals.from_factors(unknowns, np.zeros((size, 1)), np.ones((size, 1)), np.eye(size))
    finals = standard.take(np.zeros(len(backward_starts) - 1, int))
    earlier, _ = finals.follow(plan, backward_starts, latest=False, moves=1)
    if len(earlier) < len(later):
        raise ModelError("smoothing overflowed. Use units that keep the unknowns nearer 1.")
    z = standard.take(np.zeros(len(filtered), int))
    z.columns[:, later - 1] = earlier.columns
    z.columns[-1] = filtered.columns[-1]
    return z.apply([moving(LinearStep(filtered.roots, filtered.means.T, np.zeros((size, size))), True)])[0]


def _step_back(old: Normals, operations: list[Operation]) -> LinearStep:
    """For each belief, its `z` given the `z` of the belief that follows the operations."""
    size, known, diagonal = len(old.unknowns), old.variances == 0, np.arange(len(old.unknowns))
    lower = np.zeros((2 * size, 2 * size, len(old)))
    lower[:size, :size], lower[size + diagonal, size + diagonal] = old.lower, 1.0
    lower[size + diagonal, diagonal] = 1 / np.sqrt(np.where(known, np.inf, old.variances))
    means, variances = np.vstack([old.means, np.zeros(known.shape)]), np.vstack([old.variances, known])
    pair = Normals.from_factors(old.unknowns * 2, means, variances, lower)
    pair, taken = pair.apply([_on_first_half(operation, size) for operation in operations])
    roots = pair.roots[:, size:]
    return LinearStep(roots[..., :size], np.where(taken, pair.means[size:], np.inf).T, roots[..., size:])


def _on_first_half(operation: Operation, size: int) -> Operation:
    """The same operation on a state of twice the size, whose second half stays still."""
    parts = [np.pad(compact(part), [(0, 0), *[(0, size)] * (part.ndim - 1)]) for part in operation.arguments]
    if operation.kind == kalman.MOVE:
        parts[0][:, size:, size:] = np.eye(size)
    return operation._replace(arguments=tuple(parts))
