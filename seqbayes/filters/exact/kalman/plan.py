"""Turn a block of steps into operations of the Kalman kernel, and those into the two flat arrays that it reads."""

import graphlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from seqbayes.arrays import Array, Numbers, compact, quiet, side_by_side
from seqbayes.dist import Distribution, Flat, Normal
from seqbayes.expr import Scope, as_affine, evaluate_numbers
from seqbayes.filters.steps import Steps
from seqbayes.kernels import kalman
from seqbayes.likelihoods import Readings
from seqbayes.transitions import LinearStep, Move

_FORGOTTEN = 1e-100  # with less than this kept, nothing of the old belief shows, and widening it might overflow


class Operation(NamedTuple):
    """Each array has a leading axis for the rows, of length 1 if they are all alike."""

    kind: int
    numbers: Array
    """The value read, or the factor that widens. NaN skips the row, and infinity stops the key there."""
    arguments: tuple[Array, ...] = ()

    def take(self, rows: slice) -> "Operation":
        numbers, *arguments = (part if len(part) == 1 else part[rows] for part in (self.numbers, *self.arguments))
        return Operation(self.kind, numbers, tuple(arguments))


def moving(step: LinearStep, where: Numbers) -> Operation:
    size = step.offset.shape[-1]
    parts = step.matrix.reshape(-1, size, size), step.offset.reshape(-1, size), step.noise_root.reshape(-1, size, size)
    return Operation(kalman.MOVE, np.where(np.atleast_1d(where), 0.0, np.nan), parts)


def reading(readings: Readings) -> Operation:
    values = readings.value if readings.fits.all() else np.where(readings.fits, readings.value, np.inf)
    return Operation(kalman.READ, values, (readings.slopes, readings.sd, readings.log_constant))


def stopping(where: Numbers) -> Operation:
    """For rows that have no closed form."""
    return Operation(kalman.WIDEN, np.where(np.atleast_1d(where), np.inf, np.nan))


def plan_move(move: Move, unknowns: tuple[str, ...]) -> list[Operation] | None:
    """None if the move has no closed form."""
    if forgetting := move.as_forgetting():
        toward = read_conditionals(forgetting[1], unknowns, move.scope)
        return None if toward is None else list(_fading(np.atleast_1d(forgetting[0]), *toward))
    step = move.as_linear(unknowns)
    return None if step is None else [moving(step, compact(move.dt) != 0)]


def plan_steps(steps: Steps, unknowns: tuple[str, ...]) -> list[Operation]:
    operations: list[Operation] = []
    for move in steps.moves:
        if move.transitions and np.any(compact(move.dt)):
            operations += plan_move(move.filled(), unknowns) or [stopping(move.dt != 0)]
    for likelihood in steps.likelihoods:
        readings = likelihood.as_readings(unknowns)
        operations.append(stopping(likelihood.weights > 0) if readings is None else reading(readings))
    return operations


def flatten(operations: Sequence[Operation]) -> tuple[Array, Array]:
    """The layout and the pool of `kalman.forward`."""
    layout, parts, used = np.zeros((len(operations), 9), np.int64), [np.empty(0)], 0
    for k, operation in enumerate(operations):
        layout[k, 0] = operation.kind
        for slot, part in enumerate((operation.numbers, *operation.arguments)):
            part = compact(part)
            layout[k, 1 + 2 * slot : 3 + 2 * slot] = used, 0 if len(part) == 1 else part[0].size
            parts.append(part.ravel())
            used += len(parts[-1])
    return layout, np.concatenate(parts)


def read_conditionals(
    priors: Mapping[str, Distribution], unknowns: tuple[str, ...], scope: Scope
) -> tuple[Array, Array, Array] | None:
    """The slopes, offsets and sds of Normal priors whose means are affine in the others. `Flat` has an sd of inf.

    Each has a leading axis for the entries of the scope, of length 1 if it uses none.
    """
    size, parts = len(unknowns), []
    try:
        graphlib.TopologicalSorter({name: prior.names for name, prior in priors.items()}).prepare()
    except graphlib.CycleError:
        return None
    for prior in map(priors.__getitem__, unknowns):
        if isinstance(prior, Flat):
            parts += [0.0] * (size + 1) + [np.inf]
            continue
        if not isinstance(prior, Normal):
            return None
        mean, sd = as_affine(prior.parameters["mean"], unknowns), prior.scatter(scope)
        if mean is None or sd is None:
            return None
        prior.law({**scope, **dict.fromkeys(unknowns, 0.0)})
        parts += [*(evaluate_numbers(part, scope) for part in (*mean.slopes, mean.offset)), sd]
    table = side_by_side(parts).reshape(-1, size, size + 2)
    return table[..., :size], table[..., size], table[..., size + 1]


def unit_inverse(lower: Array) -> Array:
    """The inverse of unit lower triangular matrices, by substitution, which keeps their zeros and ones exact."""
    inverse = np.broadcast_to(np.eye(lower.shape[-1]), lower.shape).copy()
    for i in range(1, lower.shape[-1]):
        inverse[:, i] -= np.einsum("rk,rkj->rj", lower[:, i, :i], inverse[:, :i])
    return inverse


def _fading(kept: Array, slopes: Array, offsets: Array, sds: Array) -> Iterator[Operation]:
    """A normal density to a power is a wider one, and the other factor is a vague reading of each unknown."""
    size, gone = offsets.shape[-1], kept < _FORGOTTEN
    partly, rows = (kept < 1) & ~gone, np.eye(size) - slopes
    yield Operation(kalman.WIDEN, 1 / np.where(partly, kept, np.nan))
    for i in np.flatnonzero(np.isfinite(sds[0])):
        vague = sds[:, i] / np.sqrt(np.where(partly, 1 - kept, 1.0))
        yield Operation(kalman.PULL, np.where(partly, offsets[:, i], np.nan), (rows[:, i], vague, np.zeros(1)))
    if gone.any():
        yield _replacing(np.linalg.inv(rows), offsets, sds, gone)


@quiet
def _replacing(mixing: Array, offsets: Array, sds: Array, where: Array) -> Operation:
    return moving(
        LinearStep(np.zeros(mixing.shape[1:]), np.vecdot(mixing, offsets[:, None]), mixing * sds[:, None]), where
    )
