"""Turn a block of steps into operations of the Kalman kernel, and those into the two flat arrays that it reads."""

import graphlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from seqbayes.arrays import Array, Numbers, compact, quiet, side_by_side
from seqbayes.dist import Distribution, Flat, Normal
from seqbayes.dist.base import Observed
from seqbayes.expr import Scope, as_affine, evaluate_numbers
from seqbayes.filters.exact.blocks import depends_on, log_fates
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
        if toward is None:
            return None
        check_priors(forgetting[1], move.scope)
        return list(_fading(np.atleast_1d(forgetting[0]), *toward))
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


@quiet
def plan_each(steps: Steps, unknowns: tuple[str, ...], parameters: Scope) -> list[Operation]:
    """As `plan_steps`, with a second axis for the values of the parameters. Every row must have the closed form."""
    operations, anywhere = [], dict.fromkeys(unknowns, 1.0)
    for move in steps.acting_moves:
        move = move.filled().across(parameters)
        expressions = [expr for step in move.transitions.values() for expr in step.expressions]
        step = move.as_linear(unknowns, strict=not depends_on(expressions, parameters))
        assert step is not None
        numbers = np.where(compact(move.dt) != 0, 0.0, np.nan)
        parts = _spread(step.matrix, 2), _spread(step.offset, 1), _spread(step.noise_root, 2)
        if not all(np.isfinite(part).all() for part in parts):
            sound = np.isfinite(parts[0].sum(axis=(2, 3)) + parts[1].sum(axis=2) + parts[2].sum(axis=(2, 3)))
            operations.append(Operation(kalman.SCORE, numbers, (log_fates(sound, expressions, move.scope | anywhere),)))
        operations.append(Operation(kalman.MOVE, numbers, parts))
    for likelihood in steps.likelihoods:
        assert isinstance(likelihood, Observed)
        seen = likelihood.across(parameters)
        if (readings := seen.as_readings(unknowns)) is None:
            assert likelihood.is_empty
            continue
        values = readings.value
        if not (readings.fits.all() and np.isfinite(readings.sd).all()):
            sound = readings.fits & np.isfinite(readings.sd)
            fates = log_fates(sound, seen.distribution.expressions, seen.covariates | anywhere)
            values = np.where(seen.observations.present, np.nan_to_num(values), np.nan)
            operations.append(Operation(kalman.SCORE, values, (fates,)))
        parts = _spread(readings.slopes, 1), _spread(readings.sd, 0), readings.log_constant
        operations.append(Operation(kalman.READ, values, parts))
    return operations


def _spread(part: Array, axes: int) -> Array:
    """With axes for the rows and the parameters' values, before this many of its own."""
    return part[(None,) * (2 + axes - part.ndim)]


def flatten(operations: Sequence[Operation], *, each: bool = False) -> tuple[Array, Array]:
    """The layout and the pool of `kalman.forward`."""
    layout, parts, used = np.zeros((len(operations), 13), np.int64), [np.empty(0)], 0
    for k, operation in enumerate(operations):
        layout[k, 0] = operation.kind
        for slot, part in enumerate((operation.numbers, *operation.arguments)):
            part = compact(part)
            layout[k, 1 + 2 * slot : 3 + 2 * slot] = used, 0 if len(part) == 1 else part[0].size
            if each and part.shape[1] > 1:
                layout[k, 9 + slot] = part[0, 0].size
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
        parts += [*(evaluate_numbers(part, scope) for part in (*mean.slopes, mean.offset)), sd]
    table = side_by_side(parts).reshape(-1, size, size + 2)
    return table[..., :size], table[..., size], table[..., size + 1]


def check_priors(priors: Mapping[str, Distribution], scope: Scope) -> None:
    """Raise if the scope puts a parameter outside its domain."""
    for prior in priors.values():
        prior.law({**scope, **dict.fromkeys(priors, 0.0)})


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
