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
from seqbayes.expr import Label, Labels, Scope, evaluate, gaps, pick, spread
from seqbayes.filters.exact.filter import ExactBatch
from seqbayes.filters.protocol import Batch, Filter
from seqbayes.filters.steps import Steps
from seqbayes.inference.timeline import Timeline
from seqbayes.plots.text import counted
from seqbayes.runner import engine
from seqbayes.runner.builder import TimelineBuilder
from seqbayes.runner.engine import with_progress
from seqbayes.runner.future import Horizon, endings, joined
from seqbayes.runner.series import Series
from seqbayes.scenario.cells import Inspector
from seqbayes.scenario.elapsed import origins_of, with_elapsed
from seqbayes.scenario.forecast import Forecaster, advancing
from seqbayes.scenario.language import ORDERINGS, parts
from seqbayes.scenario.outlook import Outlook
from seqbayes.scenario.plan import Plan
from seqbayes.scenario.pooling import Pooling
from seqbayes.scenario.priors import key_covariates, make_priors, sampling_of
from seqbayes.scenario.recording import Recorder, step_numbers
from seqbayes.scenario.reports import Report
from seqbayes.scenario.rows import Rows
from seqbayes.scenario.steps import captions_of, make_steps

_TRIED_ROWS, _TRIED_PARTICLES = 20, 500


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
    series: Series
    recorder: Recorder
    flags: dict[int, str]
    notes: tuple[str, ...]
    resumed: Sequence[Checkpoint | None]
    covariates: Scope
    """What the priors use, with an entry for each key."""
    origins: Array | None
    horizon: Horizon | None
    outlook: Outlook | None
    pooling: Pooling | None

    @classmethod
    def prepare(
        cls, plan: Plan, rows: Rows, resumed: Sequence[Checkpoint | None] = (), horizon: Horizon | None = None
    ) -> "Job":
        """`resumed` has an entry for each key, if any: where it stood before these rows, or None if it starts here."""
        if not len(rows):
            remedy = "Check data.where." if plan.source.where else "Add some below the header."
            raise DataError(f"{rows.cells.table.name} has no rows to run. {remedy}")
        earlier = np.array([point.step if point else 0 for point in resumed] or 0)
        origins = origins_of(plan.source, rows, {key: point.origin for key, point in enumerate(resumed) if point})
        cells = rows.cells if origins is None else with_elapsed(plan.source, rows, origins, step_numbers(rows, earlier))
        times = advancing(plan.source, rows.clock, elapsed=origins is not None)
        inspector = Inspector(cells, plan.source.data.on_bad == "skip", dict(rows.flags))
        if rows.clock is None:
            dt = spread(1.0, (len(rows),))
        else:
            start = plan.source.start
            before = [start if point is None or np.isnan(point.tick) else point.tick for point in resumed]
            dt = rows.clock.gaps(rows.starts, np.array(before) if resumed else start, plan.source.data.unit)
        by_model, notes = make_steps(plan.models, inspector, dt)
        for report in plan.all_reports:
            _inspect(report, inspector)
        evolution = {m.name: by_model[m.name].moves[: sum(p.when is None for p in m.predicts)] for m in plan.models}
        covariates = key_covariates(plan.models, rows, [point.covariates if point else None for point in resumed])
        steps = Steps.of_models(by_model)
        pooling = Pooling.prepare(plan, steps, rows.starts, covariates, inspector) if plan.shared else None
        priors: Batch | Callable[[int], Filter]
        if pooling:
            steps, priors = pooling.steps, pooling.newcomer
        else:
            going = [filter_of(point.belief) for point in resumed if point]
            batch = _batch_of(plan, going) if len(going) == len(rows.starts) - 1 else None
            priors = batch or _resume(make_priors(plan, rows, covariates, steps), resumed)
        sampling = functools.partial(sampling_of, plan.method, rows.keys)
        captions = attrs.evolve(captions_of(plan, rows, by_model), labels=plan.labels)
        reached = earlier + rows.starts[1:] - rows.starts[:-1]
        outlook = Outlook.prepare(plan, horizon, rows.lasts(), reached, origins) if horizon else None
        series = Series(steps, rows.starts, priors, captions, sampling, outlook.future if outlook else None)
        forecaster = Forecaster(evolution, rows.clock is not None, times, series.sampling_at)
        recorder, notes = Recorder(plan, rows, cells, forecaster, earlier), [*rows.notes, *notes]
        rest = recorder, inspector.flags, tuple(notes), resumed, covariates, origins, horizon, outlook, pooling
        return cls(plan, rows, series, *rest)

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
        latest |= bool(self.pooling) and not smooth
        # An alert that holds until it clears depends on every row, shown or not.
        sparse = latest and not any(alert.clear for alert in plan.alerts)
        needs = engine.Needs(sparse, plan.has_queries, plan.source.data.on_bad == "skip")
        if self.pooling:
            pieces = self.pooling.pieces(smooth=not latest)
        else:
            pieces = (engine.smooth if smooth else engine.follow)(self.series, needs)
        builder, finals = TimelineBuilder(len(rows), ends if sparse else None), dict[int, Filter]()
        bad_rows, outlook = list(self.flags.items()), self.outlook
        later = outlook.builder() if outlook else builder
        with self.placing_errors():
            for piece in self._recorded(with_progress(pieces, len(rows)) if progress else pieces, builder, bad_rows):
                if outlook and (ending := endings(piece, ends)):
                    outlook.follow(*ending, later)
                if on_checkpoint:
                    own = np.asarray(piece.rows)
                    (closing,) = (ends[ends.searchsorted(own)] == own).nonzero()
                    finals |= {int(own[i]): piece.filter_at(i) for i in closing.tolist()}
                elif piece.rows[-1] == ends[-1]:
                    finals[int(ends[-1])] = piece.typical
        for row, flag in bad_rows:
            builder.flag(row, flag)
        held = [[bool(point and point.alerts[i]) for point in self.resumed] for i in range(len(plan.alerts))]
        table = self.recorder.table(builder, [np.array(each or False) for each in held])
        if on_checkpoint:
            self._hand_over(table if len(table) == len(ends) else table[ends], finals, on_checkpoint)
        table = table[ends] if latest and not sparse else table
        if outlook:
            table = joined(table, outlook.table(later, table if latest else table[ends]))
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
        for whole in pieces:
            first = int(whole.rows[0])
            bad_rows += [(first, f"Skipped: {self.rows.cells.table.place(first)}: {why}") for _, why in whole.skipped]
            if (piece := builder.trim(whole)) is not None:
                self.recorder.record(piece, builder)
                yield piece

    def _hand_over(
        self, last: pl.DataFrame, finals: dict[int, Filter], receive: Callable[[int, Checkpoint], None]
    ) -> None:
        names, clock = ["step", *(alert.name for alert in self.plan.alerts)], self.rows.clock
        for key, (step, *alerts) in enumerate(zip(*(last.get_column(n).to_list() for n in names), strict=True)):
            row = int(self.rows.starts[key + 1]) - 1
            tick = float(clock.ticks[row]) if clock else np.nan
            checksum = self.series.checksum(key)
            if self.resumed and (before := self.resumed[key]):
                tick, checksum = before.tick if math.isnan(tick) else tick, checksum + checksum_of(before.belief)
            covariates = {name: pick(values, values.shape, key) for name, values in self.covariates.items()}
            belief = belief_of(finals[row], checksum)
            origin = None if self.origins is None else float(self.origins[key])
            receive(key, Checkpoint(belief, step, tick, tuple(map(bool, alerts)), covariates, origin))


def forecast_from(
    plan: Plan, horizon: Horizon, last: Rows, points: Sequence[Checkpoint], table: pl.DataFrame
) -> pl.DataFrame:
    """The forecast of keys that were run earlier, from each one's last row, its checkpoint, and its row of results."""
    if last.clock is not None:  # the row's own time may have been skipped
        last = attrs.evolve(last, clock=attrs.evolve(last.clock, ticks=np.array([point.tick for point in points])))
    origins = None if points[0].origin is None else np.array([point.origin for point in points])
    outlook = Outlook.prepare(plan, horizon, last, np.array([point.step for point in points]), origins)
    builder, filters = outlook.builder(), [filter_of(point.belief) for point in points]
    if batch := _batch_of(plan, filters):
        outlook.follow(np.arange(len(filters)), batch, builder)
    else:
        for key, each in enumerate(filters):
            outlook.follow(np.array([key]), each, builder)
    return outlook.table(builder, table)


def _batch_of(plan: Plan, filters: Sequence[Filter]) -> Batch | None:
    """The filters together, if they have one closed form."""
    alike = len({(type(each), each.kind) for each in filters}) == 1 and not plan.models[0].choices
    return batch.of(filters) if alike and isinstance(batch := filters[0].batch(), ExactBatch) else None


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
    plan = job.plan
    if job.pooling and all(plan.models[0].priors[name].proper for name in plan.shared):
        # One key alone would leave a grid too wide.
        plan = attrs.evolve(plan, method=attrs.evolve(plan.method, kind="particle", particles=_TRIED_PARTICLES))
    return tried, Job.prepare(plan, tried).run().table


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

    if isinstance(priors, ExactBatch):
        starts, kind = [start_of(key) for key in range(len(resumed))], priors[0].kind
        if all(start.kind == kind for start in starts):
            return priors.of(starts)
    return start_of
