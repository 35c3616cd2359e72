"""`ahead=`: evolution with no data. A numeric time column advances, and other covariates keep the row's values."""

from collections.abc import Callable, Iterator, Mapping

import attrs
import numpy as np

from seqbayes.arrays import Array
from seqbayes.dist.domains import COUNT, NON_NEGATIVE
from seqbayes.errors import ModelError
from seqbayes.expr import Scope, Value, as_numbers
from seqbayes.filters import planner
from seqbayes.filters.protocol import Batch, Filter, Sampling
from seqbayes.filters.rivals import live_models
from seqbayes.filters.steps import ALONE, steps_of_models
from seqbayes.transitions import Jump, Markov, Move, RandomWalk

MAX_STEPS_AHEAD = 10_000


@attrs.frozen(eq=False)
class Forecaster:
    evolution: Mapping[str, tuple[Move, ...]]
    """By model: the moves that happen with the passing of time."""
    timed: bool
    times: frozenset[str]
    """The names of the time column, if it holds numbers."""
    sampling_at: Callable[[int], Sampling]

    def of_batch(self, batch: Batch, rows: Array, ahead: Array) -> Batch | None:
        for move in self._moves(ALONE, rows, ahead):
            if (later := batch.predict(move)) is None:
                return None
            batch = later
        return batch

    def moves_nothing(self, rows: Array, ahead: Array) -> bool:
        return not any(move.transitions for move in self._moves(ALONE, rows, ahead))

    def of_filter(self, current: Filter, row: int, ahead: float) -> Filter:
        moves = {model: self._moves(model, np.array([row]), np.array([ahead])) for model in live_models(current)}
        acting = {model: [m.row(0) for m in each if m.transitions and m.dt[0]] for model, each in moves.items()}
        return planner.advance_all(current, steps_of_models(acting), self.sampling_at(row))

    def _moves(self, model: str, rows: Array, ahead: Array) -> Iterator[Move]:
        if not ahead.any():
            return
        domain = NON_NEGATIVE if self.timed else COUNT
        if not (fine := domain.holds(ahead)).all():
            raise ModelError(domain.complaint("ahead", ahead[fine.argmin()]), int(rows[fine.argmin()]))
        moves = [move.take(rows) for move in self.evolution[model]]
        if self.timed or not moves or (len(moves) == 1 and _adds_up(moves[0])):
            yield from (
                attrs.evolve(move, dt=ahead, covariates=advanced(move.covariates, self.times, ahead)) for move in moves
            )
        elif ahead.max() > MAX_STEPS_AHEAD:
            raise ModelError(f"ahead is {ahead.max():,.0f} steps; the limit is {MAX_STEPS_AHEAD:,}. Look less far.")
        else:
            yield from (attrs.evolve(m, dt=1.0 * (ahead > step)) for step in range(int(ahead.max())) for m in moves)


def advanced(covariates: Scope, times: frozenset[str], ahead: Array) -> dict[str, Value]:
    return {name: as_numbers(values) + ahead if name in times else values for name, values in covariates.items()}


def _adds_up(move: Move) -> bool:
    """Whether many steps of one unit are the same as one long step."""
    return all(
        isinstance(step, Markov | RandomWalk | Jump)
        and all(expr.names.isdisjoint({"dt", *move.transitions}) for expr in step.expressions)
        for step in move.transitions.values()
    )
