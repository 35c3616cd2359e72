"""Rows become steps: each `[[predict]]` block a move, each `[[update]]` block a likelihood, and both get captions."""

import functools
from collections.abc import Callable

import attrs
import numpy as np

from seqbayes.arrays import Array, compact
from seqbayes.dist.base import Observed
from seqbayes.dist.domains import COUNT
from seqbayes.expr import Call, Constant, Expr, Labels, Name, as_labels, evaluate, pack, spread
from seqbayes.filters.steps import Steps
from seqbayes.likelihoods import Observations, Relation, read_observations
from seqbayes.plots.text import counted
from seqbayes.runner.series import Captions
from seqbayes.scenario.cells import Inspector
from seqbayes.scenario.language import ORDERINGS, parts
from seqbayes.scenario.model import BOUNDS, Model, Predict, Update
from seqbayes.scenario.plan import Plan
from seqbayes.scenario.rows import Rows
from seqbayes.transitions import Move


def make_steps(models: tuple[Model, ...], inspector: Inspector, gaps: Array) -> tuple[dict[str, Steps], list[str]]:
    """The steps of each model, and a note for each update that met blank values."""
    usable = inspector.unflagged()
    moves = [_moves(model, inspector, gaps, usable) for model in models]

    def observe() -> list[list[tuple[Observed, int]]]:
        rows = inspector.unflagged()  # an observation of a state that could not be moved would mislead
        return [[_likelihood(u, inspector, inspector.matching(u.when, rows)) for u in m.updates] for m in models]

    observed = observe()
    if len(models) > 1 and inspector.flags:  # rivals must see the same rows
        observed = observe()
    steps, notes = {}, []
    for model, moved, seen in zip(models, moves, observed, strict=True):
        steps[model.name] = Steps(len(gaps), moved, tuple(likelihood for likelihood, _ in seen))
        for update, (_, blanks) in zip(model.updates, seen, strict=True):
            notes += [f"Skipped {counted(blanks, 'blank value')} of {update.value} ({update.place})."] * (blanks > 0)
    return steps, list(dict.fromkeys(notes))


def steps_ahead(models: tuple[Model, ...], inspector: Inspector, gaps: Array) -> dict[str, Steps]:
    """For rows with no data: evolution, and updates whose values are all missing."""
    steps, blank = {}, Observations(np.broadcast_to(np.nan, len(gaps)))
    for model in models:
        updates = (Observed(each.distribution, blank, inspector.cells.only(each.covariates)) for each in model.updates)
        steps[model.name] = Steps(len(gaps), _evolution(model, inspector, gaps), tuple(updates))
    return steps


def _evolution(model: Model, inspector: Inspector, gaps: Array) -> tuple[Move, ...]:
    passes = np.full(len(gaps), compact(gaps) > 0)
    return tuple(_move(block, inspector, gaps, passes) for block in model.predicts if block.when is None)


def _moves(model: Model, inspector: Inspector, gaps: Array, usable: Array) -> tuple[Move, ...]:
    """Evolution, and then events."""
    evolution = _evolution(model, inspector, gaps)
    events = [block for block in model.predicts if block.when is not None]
    return (*evolution, *(_move(block, inspector, 1.0, inspector.matching(block.when, usable)) for block in events))


def _move(block: Predict, inspector: Inspector, dt: Array | float, rows: Array) -> Move:
    for expr in block.expressions:
        rows = inspector.require(expr, rows)
    covariates = inspector.cells.only(block.covariates)
    dt = spread(dt, rows.shape)
    scope = {**covariates, "dt": dt}
    for name, step in block.move.transitions.items() if covariates else ():
        for faulty, say in step.parameter_faults(name, scope):
            rows = rows & inspector.reject(rows & faulty, functools.partial(_placed, inspector, block.place, say))
    return Move(block.move.transitions, dt if rows.all() else np.where(rows, dt, 0.0), covariates)


def _placed(inspector: Inspector, block: str, say: Callable[[int], str], row: int) -> str:
    return f"{inspector.cells.table.place(row)}: in {block}, {say(row)}"


def _likelihood(update: Update, inspector: Inspector, rows: Array) -> tuple[Observed, int]:
    cells, distribution = inspector.cells, update.distribution
    textual = bool(distribution.labels) and isinstance(pack(distribution.labels), Labels)
    seen, rows = (_read_labels if textual else _read_numbers)(update.value, inspector, rows)
    wanted, rows = rows, rows & seen.present
    blanks = int(np.count_nonzero(wanted) - np.count_nonzero(rows))
    if update.count is not None:
        rows, counts = inspector.require(update.count, rows), cells.numbers(update.count)
        rows = rows & inspector.reject(
            rows & ~COUNT.holds(counts),
            lambda row: f"{cells.table.place(row)}: {COUNT.complaint(f'the count ({update.count})', counts[row])}",
        )
        seen, rows = attrs.evolve(seen, counts=np.where(rows, counts, 0.0)), rows & (counts > 0)
    for expr in distribution.expressions:
        rows = inspector.require(expr, rows)
    observed = Observed(distribution, _only(seen, rows), cells.only(update.covariates))
    if not (faults := dict(observed.faults())):
        return observed, blanks
    faulty = np.isin(np.arange(len(rows)), list(faults))
    column = cells.uses[update.value.name].header if isinstance(update.value, Name) and not update.covariates else None
    rows = rows & inspector.reject(faulty, lambda row: f"{cells.table.place(row, column)}: {faults[row]}")
    return attrs.evolve(observed, observations=_only(seen, rows)), blanks


def _only(seen: Observations, rows: Array) -> Observations:
    """The observations, missing on all other rows."""
    if rows.all():
        return seen
    if isinstance(seen.values, Labels):
        return attrs.evolve(seen, values=Labels(np.where(rows, seen.values.codes, -1), seen.values.levels))
    return attrs.evolve(seen, values=np.where(rows, seen.values, np.nan))


def _read_labels(expr: Expr, inspector: Inspector, rows: Array) -> tuple[Observations, Array]:
    for part in parts(expr):
        if part.function in BOUNDS:
            inspector.reject(rows, lambda row: f"{inspector.cells.table.place(row)}: a label cannot be a bound.")
    if isinstance(expr, Call) and expr.function == "if":
        rows = inspector.require(expr.arguments[0], rows)
    labels = as_labels(evaluate(expr, inspector.cells))
    return Observations(Labels(np.broadcast_to(labels.codes, len(rows)), labels.levels)), rows


def _read_numbers(expr: Expr, inspector: Inspector, rows: Array) -> tuple[Observations, Array]:
    """The values, which mean nothing outside the rows; and those of the rows on which they could be read."""
    cells = inspector.cells
    match expr:
        case Name(name) if cells.uses[name].view == "cells":
            column = cells.column(name)
            unreadable = rows & np.isnan(column.numbers) & ~column.blank
            rows = rows & inspector.reject(unreadable, functools.partial(cells.complaint, name))
            return Observations(column.numbers, column.relations), rows
        case Call("if", (condition, first, second)):
            rows, holds = inspector.require(condition, rows), cells.numbers(condition) != 0
            yes, here = _read_numbers(first, inspector, rows & holds)
            no, there = _read_numbers(second, inspector, rows & ~holds)
            return _either(holds, yes, no), here | there
        case Call(bound, limits) if bound in BOUNDS:
            return _read_bound(Relation[bound.upper()], limits, inspector, rows)
        case Constant(str(text)):
            return read_observations(text).take(np.zeros(len(rows), int)), rows
    # Arithmetic on a blank, as in a change of units, is still a blank. A comparison needs its number.
    compares = any(part.function in ORDERINGS for part in parts(expr))
    blank = np.isnan(cells.numbers(expr)) & cells.any_blank(expr) & ~cells.any_text(expr) & (not compares)
    return Observations(cells.numbers(expr)), (rows & blank) | inspector.require(expr, rows & ~blank)


def _read_bound(
    relation: Relation, limits: tuple[Expr, ...], inspector: Inspector, rows: Array
) -> tuple[Observations, Array]:
    if relation == Relation.BETWEEN:
        inspector = attrs.evolve(inspector, cells=inspector.cells.with_infinities(limits[0].names | limits[1].names))
    cells, ends = inspector.cells, []
    for limit in limits:
        column = cells.column(limit.name) if isinstance(limit, Name) else None
        if column is not None and column.relations is not None:  # below("<5") says the same thing twice
            repeated = column.relations == relation
            ends.append(np.where(repeated, column.numbers, cells.numbers(limit)))
            rows = (rows & repeated) | inspector.require(limit, rows & ~repeated)
        else:
            ends.append(cells.numbers(limit))
            rows = inspector.require(limit, rows)
    low, high = ends[0], ends[-1]
    is_empty = (low > high) | ((low == high) & np.isinf(low)) if relation == Relation.BETWEEN else False
    rows = rows & inspector.reject(
        rows & is_empty,
        lambda row: (
            f"{cells.table.place(row)}: between({low[row]:g}, {high[row]:g}) holds no value. Give its lower end first."
        ),
    )
    return Observations(low, np.full(len(rows), relation, np.int8), high if len(ends) == 2 else None), rows


def _either(holds: Array, yes: Observations, no: Observations) -> Observations:
    def choose(first: Array | None, second: Array | None) -> Array | None:
        if first is None and second is None:
            return None
        return np.where(holds, 0 if first is None else first, 0 if second is None else second)

    return Observations(
        choose(yes.values, no.values), choose(yes.relations, no.relations), choose(yes.uppers, no.uppers)
    )


def captions_of(plan: Plan, rows: Rows, by_model: dict[str, Steps]) -> Captions:
    events = {}
    for model in plan.models:
        conditions = [block.when for block in model.predicts if block.when is not None]
        for when, move in zip(conditions[::-1], by_model[model.name].moves[::-1], strict=False):  # events come last
            match when:
                case Call("==", (Name(), Constant(str(label)))):
                    events[label] = move.dt
                case _:
                    events[str(when)] = move.dt
    sensors = tuple(_subject(update.value, plan) for update in plan.models[0].updates)
    alerts = tuple(alert.name for alert in plan.alerts)
    return Captions(rows.clock, plan.source.data.time or "", sensors, events, alerts)


def _subject(value: Expr, plan: Plan) -> str:
    """What to call an observed value: `below(limit) if flag == '<' else result` is the result."""
    match value:
        case Call("if", (condition, *branches)):
            named = [each for each in branches[::-1] if each.names] or [*map(Name, sorted(condition.names))]
            return _subject(min(named or branches, key=lambda branch: not isinstance(branch, Name)), plan)
        case Call(bound, (limit,)) if bound in BOUNDS:
            return _subject(limit, plan)
        case Name(name) if name in plan.source.uses:
            return plan.source.uses[name].header
    return str(value)
