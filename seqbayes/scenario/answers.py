"""Put a scenario's queries to the beliefs: to a batch or snapshots if they can answer, or else to one at a time."""

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import attrs
import numpy as np
from scipy import special

from seqbayes.arrays import Array, Numbers
from seqbayes.dist.domains import NON_NEGATIVE, PROBABILITY
from seqbayes.dist.law import Law
from seqbayes.errors import AccuracyWarning, Answer, ImpossibleObservationError, ModelError, SeqbayesError, inaccuracies
from seqbayes.expr import (
    Call,
    Constant,
    Expr,
    Labels,
    Scope,
    Value,
    as_labels,
    call,
    evaluate,
    evaluate_numbers,
    gaps,
    pack,
    pick,
    spread,
    substitute,
)
from seqbayes.filters import planner
from seqbayes.filters.particle.checks import TOO_RARE
from seqbayes.filters.pooled.members import Members
from seqbayes.filters.pooled.mixtures import Mixtures
from seqbayes.filters.protocol import Batch, Filter, Sampling
from seqbayes.filters.steps import steps_of_models
from seqbayes.likelihoods import LogLikelihood
from seqbayes.marginals.mixtures import take
from seqbayes.marginals.snapshots.base import Predictions, Snapshots, merged
from seqbayes.runner.engine import Piece
from seqbayes.scenario.cells import Cells
from seqbayes.scenario.exceedance import Tails, chance
from seqbayes.scenario.forecast import Forecaster, advanced
from seqbayes.scenario.language import ORDERINGS
from seqbayes.scenario.passage import Search
from seqbayes.scenario.reports import NEXT, Query, Report, Target

_QUANTILES = ("quantile", "median")  # the level of a median is one half
_ROOM = 4096  # forecasts in a batch, which then take about as long as setting it up
_DRAWN = (
    "a probability that compares the next observation with so many unknowns comes from particles, and is less "
    "accurate than the belief. Make the observation's noise an unknown, and compare unknowns alone."
)


@attrs.define(eq=False)
class Answers:
    """The reports on the rows of one piece."""

    piece: Piece
    cells: Cells
    forecaster: Forecaster
    position: Scope
    """The rows' `step`, if a report uses it."""
    values: dict[str, Value] = attrs.field(factory=dict)
    warnings: list[tuple[int, str]] = attrs.field(factory=list)
    _forecasts: dict[tuple[int, float], Filter] = attrs.field(factory=dict)
    _alike: dict[Hashable, Answer] = attrs.field(factory=dict)

    def add(self, report: Report) -> None:
        rows = np.asarray(self.piece.rows)
        used = {name: self.cells[name][rows] for name in report.written.names if name in self.cells}
        scope = {**used, **self.position, **self.piece.columns, **self.values}
        try:
            for name, query in report.queries.items():
                scope[name] = self._ask(query, scope, rows, _needed(name, report.expr, scope))
            self.values[report.name] = evaluate(report.expr, scope)
        except SeqbayesError as error:
            raise type(error)(f"in {report.place}, {error}", int(rows[0]) if error.row is None else error.row) from None

    def columns(self) -> dict[str, Array]:
        return {name: _as_column(value, len(self.piece.rows)) for name, value in self.values.items()}

    def _ask(self, query: Query, scope: Scope, rows: Array, needed: Numbers) -> Value:
        shape = rows.shape
        level, ahead = (spread(evaluate_numbers(expr, scope), shape) for expr in (query.level, query.ahead))
        asked = needed & ~np.isnan(level + ahead)
        if (wrong := asked & ~PROBABILITY.holds(level)).any():
            raise ModelError(PROBABILITY.complaint("p", level[wrong.argmax()]), int(rows[wrong.argmax()]))
        covariates = {name: _spread(scope[name], shape) for name in query.covariates}
        for values in covariates.values():
            asked &= isinstance(values, Labels) or ~np.isinf(values)
        for expr in (expr for _, target in query.targets for expr in target.expressions) if covariates else ():
            for _, lacking in gaps(expr, covariates):
                asked &= ~lacking
        asked &= (ahead == 0) | self.forecaster.can_move(rows) if ahead.any() else True
        if query.statistic == "time_until":
            return _scatter(self._time_until(query, level, covariates, ahead, np.flatnonzero(asked)), asked)
        covariates = self._advanced(covariates, ahead)
        if isinstance(self.piece.filters, Batch) and asked.any():
            some = slice(None) if asked.all() else np.flatnonzero(asked)
            answer = self._ask_batch(query, some, level[some], take(covariates, some), ahead[some])
            if answer is not None and (self._is_exact or isinstance(answer, Labels)):
                return _scatter(answer, asked)
            quick = np.asarray(_scatter(np.nan if answer is None else answer, asked))
        else:
            quick = self._ask_snapshots(query, level, covariates, asked, ahead)
        if not (rest := asked & np.isnan(quick)).any():
            return quick
        answers: list[Any] = [None if math.isnan(value) else value for value in quick.tolist()]
        for i in np.flatnonzero(rest).tolist():
            answers[i] = self._ask_one(query, i, float(level[i]), float(ahead[i]), _constants(covariates, i))
        return pack(answers)

    def _advanced(self, covariates: dict[str, Value], ahead: Array) -> dict[str, Value]:
        """A result that has the time column's name hides it."""
        results = {*self.position, *self.piece.columns, *self.values}
        times = {name: rate for name, rate in self.forecaster.times.items() if name not in results}
        return advanced(covariates, times, ahead) if ahead.any() else covariates

    def _ask_batch(
        self, query: Query, some: slice | Array, level: Array, covariates: Scope, ahead: Array, *, side: bool = False
    ) -> Value | None:
        """With `side`, a probability is only to be compared with the level, or with 1 less that."""
        if not isinstance(batch := self.piece.filters, Batch) or (self._is_shared(query) and not covariates):
            return None
        later = self.forecaster.of_batch(batch.take(some), np.asarray(self.piece.rows)[some], ahead)
        if side and isinstance(later, Members):
            later = later.only_comparing(level)
        return None if later is None else _ask_many(later, query, level, covariates)

    def _is_shared(self, query: Query) -> bool:
        """Whether it is only about unknowns that all the keys share, so that one filter answers for them all."""
        names = query.targets[0][1].names - query.covariates
        return not self._is_exact and names.issubset(self.piece.typical.unknowns)

    @property
    def _is_exact(self) -> bool:
        return not isinstance(self.piece.filters, Batch) or self.piece.filters.is_exact

    def _time_until(self, query: Query, level: Array, covariates: Scope, within: Array, asked: Array) -> Array:
        """On the rows that are listed."""
        for i in asked[~NON_NEGATIVE.holds(within[asked])]:
            raise ModelError(NON_NEGATIVE.complaint("within", within[i]), int(self.piece.rows[i]))
        forecaster, exact = self.forecaster, isinstance(self.piece.filters, Batch)
        written = (expr for _, target in query.targets for expr in target.expressions)
        typical, columns = self.piece.typical, self.piece.columns
        means = {k: np.reshape(columns[f"{k}_mean"], (-1, 1)) for k in typical.unknowns if f"{k}_mean" in columns}
        wave = min(forecaster.quickest_wave(means), forecaster.wave_in(written, {**means, **covariates}))
        margin = _margin(query) if wave < math.inf and typical.kind in ("gaussian", "grid") else None
        posed = margin.query if margin else attrs.evolve(query, statistic="prob")

        def ask(some: Array, ahead: Array) -> Array:
            later = self._advanced(take(covariates, some), ahead)
            tails = level[some] if margin and margin.falls else 1 - level[some]
            found = self._ask_batch(posed, some, tails, later, ahead, side=True)
            answers = np.full(some.shape, np.nan if found is None else found, float)
            for k in np.flatnonzero(np.isnan(answers)).tolist() if found is None or not self._is_exact else ():
                answers[k] = self._ask_one(posed, int(some[k]), float(tails[k]), float(ahead[k]), _constants(later, k))
                self._forecasts.clear()
            return np.asarray(evaluate_numbers(margin.room, {**later, NEXT.name: answers})) if margin else answers

        def excess(some: Array, ahead: Array) -> Array:
            answers, p = ask(some, ahead), level[some]
            return answers if margin else np.where(answers == p, 0.0, special.ndtri(answers) - special.ndtri(p))

        within, warned = np.floor(within[asked]) if forecaster.in_whole_steps else within[asked], len(self.warnings)
        search = Search(excess, wave, forecaster.in_whole_steps, _ROOM if exact else 1)
        times = search.first_times(asked, within)
        if self.warnings[warned:]:  # only those about where the search ended bear on the answer
            del self.warnings[warned:]
            ask(asked, np.fmin(times, within))
        return times

    @functools.cached_property
    def _snapshots(self) -> list[Snapshots]:
        return list(merged(self.piece.all_snapshots()))

    def _ask_snapshots(self, query: Query, level: Array, covariates: Scope, asked: Array, ahead: Array) -> Array:
        """NaN on the rows that they cannot answer. An error is for the filter to explain."""
        answers, first = np.full(len(asked), np.nan), 0
        if self._snapshots and not self.forecaster.moves_nothing(np.asarray(self.piece.rows)[asked], ahead[asked]):
            asked = asked & (ahead == 0)
        for whole in self._snapshots:
            if len(some := np.flatnonzero(asked[first : first + len(whole)])):
                part, rows = whole if len(some) == len(whole) else whole.take(some), first + some
                with contextlib.suppress(SeqbayesError):
                    answer = _ask_many(part, query, level[rows], take(covariates, rows))
                    answers[rows] = np.nan if answer is None else answer
            first += len(whole)
        return answers

    def _ask_one(self, query: Query, i: int, level: float, ahead: float, constants: Mapping[str, Constant]) -> Any:
        row = int(self.piece.rows[i])
        try:
            if shared := self._is_shared(query):
                belief, ahead = self.piece.typical, 0.0
            else:
                belief = self.piece.filter_at(i)
            if ahead:
                if (i, ahead) not in self._forecasts:
                    if isinstance(self.piece.filters, Batch):  # which has no limit on its rows
                        self._forecasts.clear()
                    self._forecasts[i, ahead] = self.forecaster.of_filter(belief, row, ahead)
                belief = self._forecasts[i, ahead]
                self.warnings += [(row, belief.warning)] if belief.warning else []
            if (answer := self._alike.get(question := (query, level, *constants.items()))) is None:
                answer = _ask_filter(belief, query, level, constants, lambda: self.forecaster.sampling_at(row))
                self._alike |= {question: answer} if shared else {}
        except SeqbayesError as error:
            error.row = row
            raise
        self.warnings += [(row, str(each)) for each in inaccuracies(answer.warnings)]
        return answer.value


class _Margin(NamedTuple):
    query: Query
    room: Expr = NEXT
    """From the query's answer, which stands in it as `NEXT`."""
    falls: bool = False
    """Whether it falls as that rises."""


def _margin(query: Query) -> _Margin | None:
    """For one comparison, the quantile of the room by which it holds, which is above 0 when it is likely enough.

    Near the peak of a season that is well known, a probability is 0 or 1, but this still shows where the peak is.
    """
    model, target = query.targets[0]
    match target.quantities[0]:
        case Call(sign, (a, b)) if sign in ORDERINGS:
            high, low = (a, b) if ">" in sign else (b, a)
            room = call("-", high, low)
            room = room if "=" in sign else call("-", room, Constant(math.ulp(0.0)))  # so that a tie is not enough
            posed = attrs.evolve(query, statistic="quantile")
            if (drawn := target.distribution) is None:
                return _Margin(attrs.evolve(posed, targets=((model, Target((room,), None)),)))
            if not drawn.discrete and room.names <= {NEXT.name, *query.covariates}:
                return _Margin(attrs.evolve(posed, targets=((model, Target((NEXT,), drawn)),)), room, low == NEXT)
    return None


def _constants(covariates: Scope, i: int) -> dict[str, Constant]:
    return {name: Constant(pick(values, values.shape, i)) for name, values in covariates.items()}


def _needed(query: str, expr: Expr, scope: Scope) -> Numbers:
    """The rows that need a query: all but those on which it stands in a branch that is not taken."""
    match expr:
        case Call("if", (condition, yes, no)) if query in expr.names and condition.names <= scope.keys():
            holds = evaluate_numbers(condition, scope)
            taken, branch = (np.abs(holds) > 0, yes) if query in yes.names else (np.equal(holds, 0), no)
            return taken & _needed(query, branch, scope)
    return True


def _spread(value: Value, shape: tuple[int, ...]) -> Value:
    if isinstance(value, str | Labels):
        return Labels(np.broadcast_to(as_labels(value).codes, shape), as_labels(value).levels)
    return spread(value, shape)


def _scatter(answer: Value, asked: Array) -> Value:
    """The answers in their places, with blanks on the rows that were not asked."""
    if isinstance(answer, Labels):
        return Labels(np.nan_to_num(_scatter(answer.codes, asked), nan=-1).astype(int), answer.levels)
    values = np.full(asked.shape, np.nan)
    values[asked] = answer
    return values


def _as_column(value: Value, rows: int) -> Array:
    value = _spread(value, (rows,))
    return np.array([*value.levels, math.nan], object)[value.codes] if isinstance(value, Labels) else np.asarray(value)


def _ask_many(beliefs: Batch | Snapshots, query: Query, level: Array, covariates: Scope) -> Value | None:
    _, target = query.targets[0]
    quantity, distribution = target.quantities[0], target.distribution
    if query.statistic == "prob" and distribution is None:
        return beliefs.prob(quantity, covariates)
    if query.statistic == "corr" or (distribution is not None and not quantity.names <= {NEXT.name, *covariates}):
        return None
    if (law := beliefs.law(quantity if distribution is None else distribution, covariates)) is None:
        return None
    if query.statistic == "prob" and distribution is not None:
        assert isinstance(law, Law | Predictions | Mixtures)
        return chance(quantity, Tails.of(law), distribution.labels, covariates)
    return law.quantile(level) if query.statistic in _QUANTILES else getattr(law, query.statistic)()


def _ask_filter(
    belief: Filter,
    query: Query,
    level: float,
    constants: Mapping[str, Constant],
    sampling: Callable[[], Sampling],
) -> Answer:
    targets = {model: _with(target, constants) for model, target in query.targets}

    def each(part: Callable[[Target], Any]) -> Any:
        """The same part of every model's target: one if they agree, or else `{model: part}`."""
        parts = {model: part(target) for model, target in targets.items()}
        return next(iter(parts.values())) if len(set(parts.values())) == 1 else parts

    first = next(iter(targets.values()))
    quantity = each(lambda target: target.quantities[0])
    if query.statistic == "corr":
        return belief.corr(*first.quantities)
    if first.distribution is None:
        if query.statistic == "prob":
            return belief.prob(quantity)
        marginal = belief.marginal(quantity)
    elif query.statistic == "prob" and (isinstance(quantity, dict) or quantity.names != NEXT.names):
        return _joint_chance(belief, targets, sampling())
    else:
        marginal = belief.predictive(each(lambda target: target.distribution))
    if query.statistic == "prob" and first.distribution is not None:
        value = chance(quantity, Tails.of(marginal), first.distribution.labels, {})
    elif query.statistic in _QUANTILES:
        marginal.check_levels(levels := np.array([level]))
        value = float(marginal.quantile(levels)[0])
    else:
        value = getattr(marginal, query.statistic)()
    return Answer(value, marginal.take_warnings())


def _with(target: Target, constants: Mapping[str, Constant]) -> Target:
    if not constants:
        return target
    distribution = target.distribution and target.distribution.substitute(constants)
    return Target(tuple(substitute(quantity, constants) for quantity in target.quantities), distribution)


def _joint_chance(belief: Filter, targets: Mapping[str, Target], sampling: Sampling) -> Answer:
    """A condition on both the next observation and the unknowns: its probability is the evidence for it."""

    def log_chance(model: str, /, **unknowns: Array) -> Array:
        condition, distribution = targets[model].quantities[0], targets[model].distribution
        assert distribution is not None
        scope = {name: pack(v.tolist()) if v.dtype.kind == "U" else v for name, v in unknowns.items()}
        law, valid = distribution.at(scope)
        chances = chance(condition, Tails.of(law), distribution.labels, scope | {"model": model})
        return np.log(np.where(valid, chances, 0.0) + np.zeros(len(next(iter(unknowns.values())))))

    steps = steps_of_models({model: [LogLikelihood(functools.partial(log_chance, model))] for model in targets})
    try:
        given = planner.advance_all(belief, steps, sampling)
    except ImpossibleObservationError:
        return Answer(0.0, [AccuracyWarning(TOO_RARE)] if _count_drawn(belief) else [])
    warnings = [AccuracyWarning(given.warning)] if given.warning and given.warning != belief.warning else []
    if _count_drawn(given) > _count_drawn(belief):
        warnings.append(AccuracyWarning(_DRAWN))
    return Answer(min(math.exp(given.log_evidence - belief.log_evidence), 1.0), warnings)


def _count_drawn(belief: Filter) -> int:
    return sum(member.kind == "particle" for member, _ in belief.models.values())
