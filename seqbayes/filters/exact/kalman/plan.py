"""Turn a block of steps into operations of the Kalman kernel, and those into the flat arrays that it reads."""

import graphlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from seqbayes.arrays import Array, Numbers, compact, quiet, side_by_side
from seqbayes.dist import Distribution, Flat, Normal
from seqbayes.dist.base import Observed
from seqbayes.expr import Scope, as_affine, evaluate_numbers
from seqbayes.filters.exact.distinct import distinct_moves
from seqbayes.filters.exact.tiles import depends_on, expressions_of, log_fates
from seqbayes.filters.steps import Steps
from seqbayes.kernels import kalman
from seqbayes.likelihoods import Likelihood, Readings
from seqbayes.transitions import LinearStep, Move

_FORGOTTEN = 1e-100  # with less than this kept, nothing of the old belief shows, and widening it might overflow


class Operation(NamedTuple):
    """Each array has a leading axis for the rows, of length 1 if they are all alike."""

    kind: int
    numbers: Array
    """The value read, or the factor that widens. NaN skips the row, and infinity stops the key there."""
    arguments: tuple[Array, ...] = ()

    def take(self, rows: slice | Array) -> "Operation":
        numbers, *arguments = (part if len(part) == 1 else part[rows] for part in (self.numbers, *self.arguments))
        return Operation(self.kind, numbers, tuple(arguments))

    def as_one_row(self) -> "Operation":
        """With a second axis for the filters, each of which has one of these rows."""
        return Operation(self.kind, compact(self.numbers)[None], tuple(compact(part)[None] for part in self.arguments))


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


def is_steady(move: Move) -> bool:
    """Whether it is the same on every row on which it acts."""
    dt = compact(move.dt)
    return not move.covariates and bool(((dt == np.max(dt, initial=0)) | (dt == 0)).all())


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
def plan_each(steps: Steps, unknowns: tuple[str, ...], parameters: Scope) -> tuple[Array, Array, Array]:
    """The layout, pool and entries of `kalman.forward_each`. Every row must have the closed form."""
    pairs = [pair for move in steps.acting_moves for pair in _moving_each(move, unknowns, parameters)]
    pairs += [pair for likelihood in steps.likelihoods for pair in _reading_each(likelihood, unknowns, parameters)]
    entries = np.empty((len(pairs), len(steps)), np.int32)
    for row, (_, index) in zip(entries, pairs, strict=True):
        row[:] = index
    layout, (pool, *_) = flatten([operation for operation, _ in pairs], each=True)
    return layout, pool, entries


def _moving_each(move: Move, unknowns: tuple[str, ...], parameters: Scope) -> Iterator[tuple[Operation, Array]]:
    """Operations over the move's distinct rows and the parameters' values, and which of those each row is."""
    rows, index = distinct_moves(move)
    move = move.take(rows).across(parameters)
    expressions = expressions_of(move)
    step = move.as_linear(unknowns, strict=not depends_on(expressions, parameters))
    assert step is not None
    parts = _spread(step.matrix, 2), _spread(step.offset, 1), _spread(step.noise_root, 2)
    if not math.isfinite(sum(part.sum() for part in parts)):
        sound = np.isfinite(parts[0].sum(axis=(2, 3)) + parts[1].sum(axis=2) + parts[2].sum(axis=(2, 3)))
        yield Operation(kalman.SCORE, log_fates(sound, expressions, move.scope | dict.fromkeys(unknowns, 1.0))), index
    yield Operation(kalman.MOVE, np.zeros((1, 1)), parts), index


def _reading_each(seen: Likelihood, unknowns: tuple[str, ...], parameters: Scope) -> Iterator[tuple[Operation, Array]]:
    assert isinstance(seen, Observed)
    index, seen = np.where(seen.observations.present, np.arange(len(seen)), -1), seen.across(parameters)
    if (readings := seen.as_readings(unknowns)) is None:
        assert seen.is_empty
        return
    if not readings.fits.all():
        scope = seen.covariates | dict.fromkeys(unknowns, 1.0)
        yield Operation(kalman.SCORE, log_fates(readings.fits, seen.distribution.expressions, scope)), index
    parts = _spread(readings.slopes, 1), _spread(readings.sd, 0), readings.log_constant
    yield Operation(kalman.READ, readings.value, parts), index


def _spread(part: Array, axes: int) -> Array:
    """With axes for the rows and the parameters' values, before this many of its own."""
    return part[(None,) * (2 + axes - part.ndim)]


def flatten(operations: Sequence[Operation], *, each: bool = False) -> tuple[Array, list[Array]]:
    """The layout and the pools of a kernel. With `each`, the arrays have a second axis, for the filters.

    Otherwise the moves' matrices and roots have a pool each. They may be large, and one that is alone needs no copy.
    """
    layout = np.zeros((len(operations), kalman.LENGTH + 4), np.int64)
    pools: list[list[Array]] = [[], [], []]
    used = [0] * len(pools)
    for row, (kind, numbers, arguments) in zip(layout, operations, strict=True):
        row[kalman.KIND] = kind
        homes = (0, 1, 0, 2) if kind == kalman.MOVE and not each else (0, 0, 0, 0)
        for slot, part in enumerate(map(compact, (numbers, *arguments))):
            rows, filters, home = len(part), part.shape[1] if each else 1, homes[slot]
            length = part.size // max(rows * filters, 1)
            row[kalman.START + slot :: 4] = used[home], (rows > 1) * filters * length, (filters > 1) * length, length
            pools[home].append(part.ravel())
            used[home] += part.size
    return layout, [_joined(parts) for parts in pools]


def _joined(parts: list[Array]) -> Array:
    return np.require(parts[0], float, "W") if len(parts) == 1 else np.concatenate([np.empty(0), *parts])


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
