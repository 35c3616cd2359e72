"""Run a scenario's rows. The order of work on each is evolution, events, updates, reports, alerts."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import attrs
import numpy as np
import polars as pl

from seqbayes.arrays import Array
from seqbayes.beliefs.belief import Belief, belief_of, checksum_of, filter_of
from seqbayes.errors import DataError, SeqbayesError
from seqbayes.expr import Label, Labels, Scope, evaluate, gaps, pick
from seqbayes.filters.protocol import Batch, Filter
from seqbayes.filters.steps import Steps
from seqbayes.inference.timeline import Timeline
from seqbayes.plots.text import counted
from seqbayes.runner import engine
from seqbayes.runner.builder import TimelineBuilder
from seqbayes.runner.engine import with_progress
from seqbayes.runner.series import Series
from seqbayes.scenario.answers import Answers
from seqbayes.scenario.cells import Cells, Inspector
from seqbayes.scenario.columns import ELAPSED
from seqbayes.scenario.elapsed import origins_of, with_elapsed
from seqbayes.scenario.forecast import Forecaster
from seqbayes.scenario.language import ORDERINGS, parts
from seqbayes.scenario.plan import Plan
from seqbayes.scenario.priors import key_covariates, make_priors, sampling_of
from seqbayes.scenario.reports import Report
from seqbayes.scenario.rows import Rows
from seqbayes.scenario.steps import captions_of, make_steps

_TRIED_ROWS = 20


@attrs.frozen(eq=False)
class Checkpoint:
    """All that a key's later rows need to know of its earlier ones."""

    belief: Belief
    step: int
    tick: float
    """The time of its last row, as the clock counts; NaN if there is none."""
    alerts: tuple[bool, ...]
    covariates: Mapping[str, Label]
    """The cells of its first row that its prior used, with which later rows must agree."""
    origin: float | None
    """The tick from which `elapsed` counts, if it is in use."""


@attrs.frozen(eq=False)
class Job:
    """Rows that have been checked and turned into steps."""

    plan: Plan
    rows: Rows
    cells: Cells
    """Those of the rows, with `elapsed`."""
    series: Series
    forecaster: Forecaster
    flags: dict[int, str]
    notes: tuple[str, ...]
    resumed: Sequence[Checkpoint | None]
    covariates: Scope
    """What the priors use, with an entry for each key."""
    origins: Array | None

    @classmethod
    def prepare(cls, plan: Plan, rows: Rows, resumed: Sequence[Checkpoint | None] = ()) -> "Job":
        """`resumed` has an entry for each key, if any: where it stood before these rows, or None if it starts here."""
        if not len(rows):
            remedy = "Check data.where." if plan.source.where else "Add some below the header."
            raise DataError(f"{rows.cells.table.name} has no rows to run. {remedy}")
        cells, times = rows.cells, plan.source.time_names if rows.clock and not rows.clock.dated else frozenset()
        origins = origins_of(plan.source, rows, {key: point.origin for key, point in enumerate(resumed) if point})
        if origins is not None:
            cells, times = with_elapsed(plan.source, rows, origins, _steps(rows, resumed)), times | {ELAPSED}
        inspector = Inspector(cells, plan.source.data.on_bad == "skip", dict(rows.flags))
        dt = np.broadcast_to(1.0, len(rows))
        if rows.clock is not None:
            start = plan.source.start
            before = [start if point is None or np.isnan(point.tick) else point.tick for point in resumed]
            dt = rows.clock.gaps(rows.starts, np.array(before) if resumed else start, plan.source.data.unit)
        by_model, notes = make_steps(plan.models, inspector, dt)
        for report in plan.all_reports:
            _inspect(report, inspector)
        evolution = {m.name: by_model[m.name].moves[: sum(p.when is None for p in m.predicts)] for m in plan.models}
        covariates = key_covariates(plan.models, rows, [point.covariates if point else None for point in resumed])
        steps = Steps.of_models(by_model)
        priors = _resume(make_priors(plan, rows, covariates, steps), resumed)
        sampling = functools.partial(sampling_of, plan.method, rows.keys)
        captions = attrs.evolve(captions_of(plan, rows, by_model), labels=plan.labels)
        series = Series(steps, rows.starts, priors, captions, sampling)
        forecaster = Forecaster(evolution, rows.clock is not None, times, series.sampling_at)
        flags = inspector.flags
        return cls(plan, rows, cells, series, forecaster, flags, (*rows.notes, *notes), resumed, covariates, origins)

    def run(
        self,
        *,
        latest: bool = False,
        smooth: bool = False,
        progress: bool = False,
        on_checkpoint: Callable[[int, Checkpoint], None] | None = None,
    ) -> Timeline:
        """The timeline. `on_checkpoint` is given each key's position and where it stands after its last row."""
        plan, rows, ends = self.plan, self.rows, self.rows.starts[1:] - 1
        # An alert that holds until it clears depends on every row, shown or not.
        sparse = latest and not any(alert.clear for alert in plan.alerts)
        needs = engine.Needs(sparse, any(r.queries for r in plan.all_reports), plan.source.data.on_bad == "skip")
        pieces = (engine.smooth if smooth else engine.follow)(self.series, needs)
        builder, finals = TimelineBuilder(len(rows), ends if sparse else None), dict[int, Filter]()
        bad_rows = list(self.flags.items())
        with self.placing_errors():
            for piece in self._recorded(with_progress(pieces, len(rows)) if progress else pieces, builder, bad_rows):
                if on_checkpoint:
                    closing = np.flatnonzero(np.isin(piece.rows, ends)).tolist()
                    finals |= {int(piece.rows[i]): piece.filter_at(i) for i in closing}
                elif piece.rows[-1] == ends[-1]:
                    finals[int(ends[-1])] = piece.final
        for row, flag in bad_rows:
            builder.flag(row, flag)
        self._raise_alerts(builder, np.arange(len(ends) + 1) if sparse else rows.starts)
        flags = {alert.name for alert in plan.alerts} | {report.name for report in plan.reports if report.is_condition}
        table = builder.frame(self._leading(sparse), frozenset(flags))
        if on_checkpoint:
            self._hand_over(table if sparse else table[ends], finals, on_checkpoint)
        table = table[ends] if latest and not sparse else table
        notes = self.notes
        if latest and bad_rows:  # their own warnings are not shown
            notes += (f"Found {counted(len(dict(bad_rows)), 'bad row')}. {min(bad_rows)[1]}",)
        return Timeline(table, finals[int(ends[-1])], self.series, smooth, notes)

    @contextlib.contextmanager
    def placing_errors(self, first: int = 0) -> Iterator[None]:
        """Give an error that blames a row, counted from the `first`, the file's own line."""
        try:
            yield
        except SeqbayesError as error:
            if error.row is None:
                raise
            raise type(error)(f"{self.rows.cells.table.place(first + error.row)}: {error}") from None

    def _recorded(
        self, pieces: Iterator[engine.Piece], builder: TimelineBuilder, bad_rows: list[tuple[int, str]]
    ) -> Iterator[engine.Piece]:
        """The pieces that are shown, once their reports are in the builder. Skipped updates join `bad_rows`."""
        counts_steps = any("step" in report.written.names for report in self.plan.all_reports)
        steps = _steps(self.rows, self.resumed).astype(float) if counts_steps else None
        for whole in pieces:
            first = int(whole.rows[0])
            bad_rows += [(first, f"Skipped: {self.rows.cells.table.place(first)}: {why}") for _, why in whole.skipped]
            if (piece := builder.trim(whole)) is None:
                continue
            position = {} if steps is None else {"step": steps[np.asarray(piece.rows)]}
            answers = Answers(piece, self.cells, self.forecaster, position)
            for report in self.plan.all_reports:
                answers.add(report)
            builder.record(piece, answers.columns())
            for row, warning in answers.warnings:
                builder.flag(row, warning)
            yield piece

    def _raise_alerts(self, builder: TimelineBuilder, starts: Array) -> None:
        for position, alert in enumerate(self.plan.alerts):
            raised = builder.columns.pop(alert.when.name)
            if alert.clear is not None:
                before = [bool(point and point.alerts[position]) for point in self.resumed]
                raised = _latched(raised, builder.columns.pop(alert.clear.name), starts, np.array(before or False))
            builder.columns[alert.name] = raised

    def _leading(self, sparse: bool) -> list[pl.Series]:
        """The key's columns, `step` and `time`."""
        rows, counts, ends = self.rows, np.diff(self.rows.starts), self.rows.starts[1:] - 1
        if sparse:
            keys, steps, clock = rows.keys, counts + _earlier(self.resumed), rows.clock and rows.clock.take(ends)
        else:
            keys, steps, clock = rows.keys, _steps(rows, self.resumed), rows.clock
            if keys:
                keys = pl.DataFrame(keys)[np.repeat(np.arange(len(counts), dtype=np.uint32), counts)].get_columns()
        return [*keys, pl.Series("step", steps), *([clock.column()] if clock else [])]

    def _hand_over(
        self, last: pl.DataFrame, finals: dict[int, Filter], receive: Callable[[int, Checkpoint], None]
    ) -> None:
        names, clock = [alert.name for alert in self.plan.alerts], self.rows.clock
        for key, (step, *alerts) in enumerate(last[["step", *names]].iter_rows()):
            row = int(self.rows.starts[key + 1]) - 1
            tick = float(clock.ticks[row]) if clock else np.nan
            checksum = self.series.checksum(key)
            if self.resumed and (before := self.resumed[key]):
                tick, checksum = before.tick if math.isnan(tick) else tick, checksum + checksum_of(before.belief)
            covariates = {name: pick(values, values.shape, key) for name, values in self.covariates.items()}
            belief, origin = (
                belief_of(finals[row], checksum),
                None if self.origins is None else float(self.origins[key]),
            )
            receive(key, Checkpoint(belief, step, tick, tuple(map(bool, alerts)), covariates, origin))


def _earlier(resumed: Sequence[Checkpoint | None]) -> Array:
    """How many rows each key had before these."""
    return np.array([point.step if point else 0 for point in resumed] or 0)


def _steps(rows: Rows, resumed: Sequence[Checkpoint | None]) -> Array:
    """The running sum of rises: 1 on each row but a key's first, where the count starts again."""
    starts, rises, earlier = rows.starts, np.ones(len(rows), np.int64), _earlier(resumed)
    rises[starts[:-1]] += earlier - np.r_[0, (earlier + np.diff(starts))[:-1]]
    return np.cumsum(rises, out=rises)


def try_out(job: Job) -> tuple[Rows, pl.DataFrame]:
    """A few rows and their timeline, to find faults cheaply. Any error is one that a full run would meet too."""
    rows, series = job.rows, job.series
    steps = series.steps
    for likelihood in steps.likelihoods if job.plan.source.data.on_bad == "stop" and not steps.rivals else ():
        with job.placing_errors():
            likelihood.refuse_impossible()
    counts = np.minimum(np.diff(rows.starts), _TRIED_ROWS) * (np.arange(len(rows.starts) - 1) == 0)
    if isinstance(series.priors, Batch):
        # A closed form is cheap to run, so go on to the first row on which a key leaves it.
        _, taken = series.priors.scan(steps, rows.starts, latest=True)
        for key in np.flatnonzero(taken < np.diff(rows.starts))[:1]:
            counts[key] = max(counts[key], taken[key] + 1)
    tried = rows.take(np.concatenate([rows.starts[key] + np.arange(counts[key]) for key in np.flatnonzero(counts)]))
    return tried, Job.prepare(job.plan, tried).run().table


def _inspect(report: Report, inspector: Inspector) -> None:
    """Arithmetic on a blank is just null. Text for a number is an error, as is a blank in a query or a comparison."""
    cells = inspector.cells
    strict = {name for q in report.queries.values() for name in q.covariates | q.level.names | q.ahead.names}
    strict |= {name for part in parts(report.expr) if part.function in ORDERINGS for name in part.names}
    for part, lacking in gaps(report.written, cells):
        if part == report.written and isinstance(evaluate(part, cells), Labels):  # a column of text is fine
            continue
        faulty = lacking if part.names & strict else lacking & cells.any_text(part)
        inspector.reject(faulty, functools.partial(cells.explain, part), f"No {report.place}")


def _resume(
    priors: Batch | Callable[[int], Filter], resumed: Sequence[Checkpoint | None]
) -> Batch | Callable[[int], Filter]:
    if not any(resumed):
        return priors

    def start_of(key: int) -> Filter:
        if point := resumed[key]:
            return filter_of(point.belief)
        return priors[key] if isinstance(priors, Batch) else priors(key)

    if isinstance(priors, Batch):
        starts, kind = [start_of(key) for key in range(len(resumed))], priors[0].kind
        if all(start.kind == kind for start in starts):
            return priors.of(starts)
    return start_of


def _latched(raised: Array, cleared: Array, starts: Array, before: Array) -> Array:
    """True from each row that raises the alert until a later one clears it. A row that does both leaves it raised."""
    state = raised == 1
    decided = state | (cleared == 1)
    state[starts[:-1]] |= before & ~decided[starts[:-1]]
    decided[starts[:-1]] = True
    held = state[np.maximum.accumulate(np.where(decided, np.arange(len(state)), 0))]
    return np.where(held, 1.0, raised)
