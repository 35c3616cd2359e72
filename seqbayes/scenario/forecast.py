"""`ahead=`: evolution with no data. Covariates keep the values that they have on the row."""

from collections.abc import Iterator, Mapping

import attrs
import numpy as np

from seqbayes.arrays import Array
from seqbayes.beliefs.belief import Belief
from seqbayes.dist.domains import COUNT, NON_NEGATIVE
from seqbayes.errors import ModelError
from seqbayes.filters.mixture import Mixture
from seqbayes.filters.protocol import Stack
from seqbayes.transitions import Jump, Markov, Move, RandomWalk

MAX_STEPS_AHEAD = 10_000


@attrs.frozen(eq=False)
class Forecaster:
    evolution: Mapping[str, tuple[Move, ...]]
    """By model: the moves that happen with the passing of time."""
    timed: bool

    def of_stack(self, stack: Stack, rows: Array, ahead: Array) -> Stack | None:
        for move in self._moves("", rows, ahead):
            if (later := stack.predict(move)) is None:
                return None
            stack = later
        return stack

    def of_belief(self, belief: Belief, row: int, ahead: float) -> Belief:
        def advance(model: str, member: Belief) -> Belief:
            for move in self._moves(model, np.array([row]), np.array([ahead])):
                member = member._moved(move.row(0))
            return member

        return belief._each(advance) if isinstance(belief, Mixture) else advance("", belief)

    def _moves(self, model: str, rows: Array, ahead: Array) -> Iterator[Move]:
        if not ahead.any():
            return
        domain = NON_NEGATIVE if self.timed else COUNT
        if not (fine := domain.holds(ahead)).all():
            raise ModelError(domain.complaint("ahead", ahead[fine.argmin()]), int(rows[fine.argmin()]))
        moves = [move.take(rows) for move in self.evolution[model]]
        if self.timed or not moves or (len(moves) == 1 and _adds_up(moves[0])):
            yield from (attrs.evolve(move, dt=ahead) for move in moves)
        elif ahead.max() > MAX_STEPS_AHEAD:
            raise ModelError(f"ahead is {ahead.max():,.0f} steps; the limit is {MAX_STEPS_AHEAD:,}. Look less far.")
        else:
            yield from (attrs.evolve(m, dt=1.0 * (ahead > step)) for step in range(int(ahead.max())) for m in moves)


def _adds_up(move: Move) -> bool:
    """Whether many steps of one unit are the same as one long step."""
    return all(
        isinstance(step, Markov | RandomWalk | Jump)
        and all(expr.names.isdisjoint({"dt", *move.transitions}) for expr in step.expressions)
        for step in move.transitions.values()
    )
