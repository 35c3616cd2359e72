"""`ahead=`: evolution with no data. Of the covariates, only `elapsed` and the time column advance."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping

import attrs
import numpy as np

from seqbayes.arrays import Array, Numbers
from seqbayes.dist.domains import COUNT, NON_NEGATIVE
from seqbayes.errors import ModelError
from seqbayes.expr import Expr, Scope, Value, as_affine, as_numbers, evaluate_numbers, gaps
from seqbayes.filters import planner
from seqbayes.filters.exact.tiles import expressions_of
from seqbayes.filters.protocol import Batch, Filter, Sampling
from seqbayes.filters.rivals import live_models
from seqbayes.filters.steps import ALONE, steps_of_models
from seqbayes.marginals.integrals import phases
from seqbayes.runner.series import SECONDS, Clock
from seqbayes.scenario.columns import ELAPSED
from seqbayes.scenario.rows import Source
from seqbayes.tables.header import folded
from seqbayes.transitions import Jump, Markov, Move, RandomWalk, Seasonal, Transition
from seqbayes.transitions.processes import Evolution, Reversion

MAX_STEPS_AHEAD = 10_000


@attrs.frozen(eq=False, slots=False)
class Forecaster:
    evolution: Mapping[str, tuple[Move, ...]]
    """By model: the moves that happen with the passing of time."""
    timed: bool
    times: Mapping[str, float]
    """The covariates that advance, and how far in a unit of time."""
    sampling_at: Callable[[int], Sampling]

    def of_batch(self, batch: Batch, rows: Array, ahead: Array) -> Batch | None:
        for move in self._moves(ALONE, rows, ahead):
            if (later := batch.predict(move)) is None:
                return None
            batch = later
        return batch

    def can_move(self, rows: Array) -> Numbers:
        """From which rows: not those that were skipped for lack of a cell that a transition needs."""
        moves = (move.take(rows) for each in self.evolution.values() for move in each if move.covariates)
        blanks = (
            lacking for move in moves for expr in expressions_of(move) for _, lacking in gaps(expr, move.covariates)
        )
        return ~functools.reduce(np.logical_or, blanks, np.False_)

    def moves_nothing(self, rows: Array, ahead: Array) -> bool:
        return not any(move.transitions for move in self._moves(ALONE, rows, ahead))

    def of_filter(self, current: Filter, row: int, ahead: float) -> Filter:
        moves = {model: self._moves(model, np.array([row]), np.array([ahead])) for model in live_models(current)}
        acting = {model: [m.row(0) for m in each if m.transitions and m.dt[0]] for model, each in moves.items()}
        return planner.advance_all(current, steps_of_models(acting), self.sampling_at(row))

    @property
    def _transitions(self) -> Iterator[tuple[Move, Transition]]:
        moves = itertools.chain.from_iterable(self.evolution.values())
        return ((move, step) for move in moves for step in move.transitions.values())

    @property
    def in_whole_steps(self) -> bool:
        tables = (step for _, step in self._transitions if isinstance(step, Markov))
        return not self.timed or not all(table.continuous for table in tables)

    def quickest_wave(self, means: Scope) -> float:
        """The shortest period of any harmonic on any row. One that is learned is taken at the unknowns' means."""
        quickest = np.inf
        for move, step in self._transitions:
            quickest = min(quickest, self.wave_in(step.expressions, known := {**means, **move.covariates}))
            if isinstance(step, Evolution) and isinstance(step.process, Seasonal):
                period, harmonics = step.process.arguments["period"], step.process.arguments["harmonics"]
                if period.names <= known.keys():
                    waves = np.asarray(evaluate_numbers(period, known) / harmonics)
                    quickest = waves.min(where=waves > 0, initial=quickest)
        return float(quickest)

    def wave_in(self, expressions: Iterable[Expr], covariates: Scope) -> float:
        """The shortest period of the sines and cosines of time that are written out."""
        forms = (as_affine(phase, tuple(self.times)) for expr in expressions for phase in phases(expr))
        slopes = (slope for form in forms if form for slope in form.slopes if slope.names <= covariates.keys())
        fastest = max(
            (np.nanmax(np.abs(evaluate_numbers(slope, covariates)), initial=0) for slope in slopes), default=0
        )
        return float(2 * np.pi / fastest) if fastest else np.inf

    def _moves(self, model: str, rows: Array, ahead: Array) -> Iterator[Move]:
        if not ahead.any():
            return
        domain = NON_NEGATIVE if self.timed else COUNT
        if not (fine := domain.holds(ahead)).all():
            raise ModelError(domain.complaint("ahead", ahead[fine.argmin()]), int(rows[fine.argmin()]))
        moves = [move.take(rows) for move in self.evolution[model]]
        if self.timed or not moves or (len(moves) == 1 and self._adds_up(moves[0])):
            yield from (self._later(move, ahead, ahead) for move in moves)
        elif ahead.max() > MAX_STEPS_AHEAD:
            raise ModelError(f"ahead is {ahead.max():,.0f} steps; the limit is {MAX_STEPS_AHEAD:,}. Look less far.")
        else:
            for step in range(1, int(ahead.max()) + 1):
                yield from (self._later(move, 1.0 * (ahead >= step), step) for move in moves)

    def _later(self, move: Move, dt: Array, ahead: Numbers) -> Move:
        return attrs.evolve(move, dt=dt, covariates=advanced(move.covariates, self.times, ahead))

    def _adds_up(self, move: Move) -> bool:
        """Whether many steps of one unit are the same as one long step."""
        changing = {"dt", *move.transitions, *self.times}
        for step in move.transitions.values():
            if not isinstance(step, Markov | RandomWalk | Jump | Evolution | Reversion):
                return False
            parameters = (
                step.process.parameters.values() if isinstance(step, Evolution | Reversion) else step.expressions
            )
            if any(expr.names & changing for expr in parameters):
                return False
        return True


def date_names(source: Source) -> list[str]:
    """What expressions call the time column, where they compare it with a date."""
    time = folded(source.data.time or "")
    return [name for name, use in source.uses.items() if use.view == "dates" and folded(use.header) == time]


def advancing(source: Source, clock: Clock | None, *, elapsed: bool) -> dict[str, float]:
    """The `times` of a `Forecaster`. Dates are compared as microseconds."""
    times = dict.fromkeys(source.time_names, 1.0) if clock and not clock.dated else {}
    return (
        times | dict.fromkeys(date_names(source), SECONDS[source.data.unit] * 1e6) | ({ELAPSED: 1.0} if elapsed else {})
    )


def advanced(covariates: Scope, times: Mapping[str, float], ahead: Numbers) -> dict[str, Value]:
    later = {name: as_numbers(covariates[name]) + ahead * times[name] for name in times if name in covariates}
    return {**covariates, **later}
