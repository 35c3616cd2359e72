"""Turn a block of steps into the tables of the chain kernel: a matrix or a vector for each distinct row."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from seqbayes.arrays import Array, quiet
from seqbayes.dist.base import Observed
from seqbayes.errors import ModelError, shorten
from seqbayes.expr import Label, Scope, Value, pack
from seqbayes.filters.exact.blocks import TooLargeError
from seqbayes.filters.exact.distinct import distinct_moves, distinct_rows
from seqbayes.filters.exact.tiles import depends_on, log_fates
from seqbayes.filters.steps import Steps
from seqbayes.kernels import chain
from seqbayes.likelihoods import Likelihood
from seqbayes.likelihoods.base import shape_of
from seqbayes.transitions import Markov, Move
from seqbayes.transitions.base import log_chances_among

MAX_ENTRIES = 2**21  # in the matrices of one move over one block: 16 MB
_FEW_GAPS = 256  # more than this many take longer to turn into matrices than to split into digits


class Plan(NamedTuple):
    """The arguments of `chain.forward` that describe a block."""

    kinds: Array
    entries: Array
    matrices: chain.Table
    vectors: chain.Table
    scalars: Array

    @classmethod
    def of(cls, steps: Steps, name: str, states: tuple[Label, ...], *, backward: bool = False) -> Self:
        """Going backward, each row's operations are in reverse order and its matrices are transposed."""
        size = len(states)
        operations: list[tuple[int, Array]] = []
        matrices, vectors, scalars = [np.empty((0, size, size))], [np.empty((0, size))], [np.empty(0)]

        def add(kind: int, index: Array, table: list[Array]) -> None:
            earlier = sum(map(len, table))
            operations.append((kind, np.where(index < 0, -1, index + earlier) if earlier else index))

        for move in (move for move in steps.moves if move.transitions):
            rows, index = distinct_moves(move)
            if not len(rows):
                continue
            if fading := read_fading(move.take(rows), name, states):
                add(chain.FADE, index, vectors)
                scalars.append(fading[0])
                vectors.append(fading[1])
                continue
            indices, logs = _log_matrices(move.take(rows), index, name, states)
            for index in indices:
                add(chain.MOVE, index, matrices)
            matrices.append(logs.swapaxes(1, 2) if backward else logs)
        for likelihood in steps.likelihoods:
            rows, index = distinct_rows(*_columns(likelihood))
            if len(rows):
                add(chain.WEIGH, index, vectors)
                peaks, logs = scaled(likelihood.take(rows).log_rows({name: pack(states)}))
                scalars.append(peaks)
                vectors.append(logs)
        operations = operations[::-1] if backward else operations
        entries = np.empty((len(operations), len(steps)), np.int32)
        for row, (_, index) in zip(entries, operations, strict=True):
            row[:] = index
        return cls(
            np.array([kind for kind, _ in operations], np.int64),
            entries,
            chain.as_table(np.concatenate(matrices)),
            chain.as_table(np.concatenate(vectors)),
            np.concatenate(scalars),
        )


@quiet
def plan_each(steps: Steps, name: str, states: tuple[Label, ...], parameters: Scope) -> tuple[Array, Array, Array]:
    """The layout, pool and entries of `chains.forward_each`."""
    operations: list[tuple[int, Array, Array]] = []
    for move in steps.acting_moves:
        rows, index = distinct_moves(move)
        logs, fates = _matrices_across(move.take(rows), name, states, parameters)
        if fates is not None:
            operations.append((chain.WEIGH, index, np.repeat(fates[:, None], len(states), axis=1)))
        logs = logs.transpose(0, 2, 3, 1)
        operations.append((chain.MOVE, index, np.concatenate([np.exp(logs), logs], axis=1)))
    for likelihood in steps.likelihoods:
        rows, index = distinct_rows(*_columns(likelihood))
        if len(rows):
            # A table that uses none of the parameters has one column, which all the chains share.
            at = {key: parameters[key] for key in likelihood.among(tuple(parameters))} | {name: pack(states)[:, None]}
            operations.append((chain.WEIGH, index, likelihood.take(rows).log_rows_or_nan(at)))
    layout, entries = np.empty((len(operations), 3), np.int64), np.empty((len(operations), len(steps)), np.int32)
    parts = [np.empty(0)]
    for k, (kind, index, table) in enumerate(operations):
        layout[k], entries[k] = (kind, sum(map(len, parts)), table.shape[-1]), index
        parts.append(table.ravel())
    return layout, np.concatenate(parts), entries


def _matrices_across(move: Move, name: str, states: tuple[Label, ...], parameters: Scope) -> tuple[Array, Array | None]:
    """A matrix for each row and value of the parameters; and, if it fails at some of those, their fates."""
    step, size = move.transitions[name], len(states)
    if not depends_on(step.expressions, parameters):
        return log_matrix(move, name, states)[:, None], None
    scope = move.across(parameters).scope
    with contextlib.suppress(ModelError):
        if (logs := step.as_log_matrix(name, states, scope)) is not None:
            return np.broadcast_to(logs, (*shape_of(scope), size, size)), None
    # Without the points at fault, an error that is no fault of theirs is met again.
    sound = np.broadcast_to(step.has_matrix(name, states, scope), shape_of(scope))
    logs, (rows, columns) = np.zeros((*sound.shape, size, size)), np.nonzero(sound)
    if len(rows):
        kept = move.take(rows)
        own = kept.covariates | {key: values[columns] for key, values in parameters.items()}
        logs[sound] = log_matrix(Move(move.transitions, kept.dt, own), name, states)
    from_each = {**across_states(scope), name: pack(states)}
    return logs, log_fates(sound[..., None], step.expressions, from_each).sum(axis=-1)


def scaled(logs: Array) -> tuple[Array, Array]:
    """The peak of each row of log likelihoods, and what is left without it."""
    peaks = logs.max(axis=1)
    peaks[peaks == -np.inf] = 0.0
    return peaks, logs - peaks[:, None]


@quiet
def read_fading(move: Move, name: str, states: tuple[Label, ...]) -> tuple[Array, Array] | None:
    """For `Forget`: on each row, the power that is kept and the log of the factor that replaces the rest."""
    if (forgetting := move.as_forgetting()) is None:
        return None
    kept, toward = np.broadcast_to(forgetting[0], np.size(move.dt)), forgetting[1][name]
    logs = log_chances_among(toward, states, across_states(move.scope))
    if logs is None:
        raise ModelError(f"a Categorical belief cannot fade toward {shorten(toward)}. Give a discrete distribution.")
    return kept, np.where(kept[:, None] < 1, (1 - kept[:, None]) * logs, 0.0)


def across_states(scope: Scope) -> Scope:
    """The scope with a last axis, along which the states can lie."""
    return {name: value[..., None] if getattr(value, "shape", ()) else value for name, value in scope.items()}


def log_matrix(move: Move, name: str, states: tuple[Label, ...]) -> Array:
    """A matrix for each of the move's rows."""
    logs = move.transitions[name].as_log_matrix(name, states, move.scope)
    if logs is None:
        raise move.transitions[name].refusal("Categorical")
    return np.broadcast_to(logs, (np.size(move.dt), len(states), len(states)))


def _log_matrices(move: Move, index: Array, name: str, states: tuple[Label, ...]) -> tuple[list[Array], Array]:
    """Given a move's distinct rows and which one each row is: the matrices to apply in turn, and their table."""
    step, indices = move.transitions[name], [index]
    room = max(1, MAX_ENTRIES // len(states) ** 2)
    if isinstance(step, Markov) and not step.expressions and len(move.dt) > min(room, _FEW_GAPS):
        parts = np.array(list(_digits(move.dt if step.continuous else step.whole_steps(move.dt))))
        gaps, positions = distinct_rows([parts.ravel()], parts.ravel() > 0)
        if 0 < len(gaps) < len(move.dt):
            indices = [np.append(part, -1)[index] for part in positions.reshape(parts.shape)]
            move = Move(move.transitions, parts.ravel()[gaps])
    if len(move.dt) > room:
        raise TooLargeError
    return indices, log_matrix(move, name, states)


def _digits(gaps: Array) -> Iterator[Array]:
    """Split gaps exactly into their hexadecimal digits. A chain can take those in turn, and they have few values."""
    while gaps.any():
        rest = np.fmod(gaps, np.ldexp(1.0, np.maximum((np.frexp(gaps)[1] - 1) // 4 * 4, -1074)))
        yield gaps - rest
        gaps = rest


def _columns(likelihood: Likelihood) -> tuple[list[Value], Array]:
    """All that can differ between the rows of a likelihood, and which rows say anything."""
    if not isinstance(likelihood, Observed):
        return [np.arange(len(likelihood), dtype=float)], likelihood.weights > 0
    seen = likelihood.observations
    parts = [seen.values, seen.relations, seen.uppers, seen.counts, *likelihood.covariates.values()]
    return [part for part in parts if part is not None], seen.present
