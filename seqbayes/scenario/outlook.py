"""`--forecast`: each key's last row is repeated at later times, with evolution but no events and no observations."""

import contextlib
from collections.abc import Iterator

import attrs
import numpy as np
import polars as pl

from seqbayes.arrays import Array
from seqbayes.errors import ScenarioError, SeqbayesError
from seqbayes.expr import Value, pack
from seqbayes.filters.protocol import Batch, Filter
from seqbayes.filters.steps import Steps
from seqbayes.runner import engine
from seqbayes.runner.builder import TimelineBuilder
from seqbayes.runner.future import FORECAST, Horizon, onward
from seqbayes.runner.series import Clock, Future
from seqbayes.scenario.cells import Cells, Inspector
from seqbayes.scenario.elapsed import with_elapsed
from seqbayes.scenario.forecast import Forecaster, advancing, date_names
from seqbayes.scenario.plan import Plan
from seqbayes.scenario.priors import sampling_of
from seqbayes.scenario.recording import Recorder, step_numbers
from seqbayes.scenario.rows import Rows, Source
from seqbayes.scenario.steps import steps_ahead


def horizon_of(plan: Plan, forecast: int, every: float) -> Horizon | None:
    horizon = Horizon.read(forecast, every, timed=plan.source.data.time is not None)
    named = dict.fromkeys(plan.source.data.key, "data.key") | {each.name: each.place for each in plan.reports}
    named |= {alert.name: f"alert[{number}].name" for number, alert in enumerate(plan.alerts, 1)}
    if horizon and FORECAST in named:
        raise ScenarioError(
            f'{plan.source.file}, {named[FORECAST]}: a forecast adds the column "{FORECAST}", so the output would '
            "have two of that name. Rename this one."
        )
    return horizon


@attrs.frozen(eq=False)
class Outlook:
    future: Future
    recorder: Recorder
    flags: dict[int, str]

    @classmethod
    def prepare(cls, plan: Plan, horizon: Horizon, last: Rows, steps: Array, origins: Array | None) -> "Outlook":
        """From each key's last row, its `step`, and the tick from which its `elapsed` counts."""
        source, unit = plan.source, plan.source.data.unit
        sources, even = horizon.sources(len(last)), last.clock and horizon.clock(last.clock, unit)
        clock = last.clock and (horizon.calendar(last.clock, unit) or even)
        cells = last.cells.take(sources)
        cells = Cells(cells.table, cells.uses, cells.joined, _time_cells(source, clock) if clock else {})
        rows = Rows(cells, last.keys, np.arange(len(last) + 1) * horizon.count, clock, {})
        if origins is not None:  # it keeps in step with dt, which a calendar does not
            cells = with_elapsed(source, attrs.evolve(rows, clock=even), origins, step_numbers(rows, steps))
        inspector = Inspector(cells, source.data.on_bad == "skip")
        with _placing_errors(rows):
            by_model = steps_ahead(plan.models, inspector, np.full(len(rows), horizon.gap))
        future = Future(
            Steps.of_models(by_model),
            horizon.count,
            horizon.stride,
            clock,
            lambda key: sampling_of(plan.method, last.keys, key),
        )
        evolution = {model: each.moves for model, each in by_model.items()}
        times = advancing(source, clock, elapsed=origins is not None)
        forecaster = Forecaster(evolution, clock is not None, times, lambda row: future.sampling(row // future.count))
        return cls(future, Recorder(plan, rows, cells, forecaster, steps), inspector.flags)

    def builder(self) -> TimelineBuilder:
        return TimelineBuilder(len(self.recorder.rows))

    def follow(self, keys: Array, last: Batch | Filter, builder: TimelineBuilder) -> None:
        """Write down the forecasts of some keys, from their filters after their last rows."""
        with _placing_errors(self.recorder.rows):
            for piece in onward(self.future, keys, last, engine.Needs(filters=self.recorder.plan.has_queries)):
                self.recorder.record(piece, builder)

    def table(self, builder: TimelineBuilder, last: pl.DataFrame) -> pl.DataFrame:
        """Once every key is written down. `last` has each key's last real row, whose alerts may still hold."""
        for row, flag in self.flags.items():
            builder.flag(row, flag)
        raised = [last[alert.name].fill_null(False).to_numpy() for alert in self.recorder.plan.alerts]
        return self.future.shown(self.recorder.table(builder, raised))


def _time_cells(source: Source, clock: Clock) -> dict[str, Value]:
    """What expressions read from the time column: numbers, or dates as text; and the dates that they compare."""
    cells = {name: pack(clock.column().to_list()) if clock.dated else clock.ticks for name in source.time_names}
    return cells | dict.fromkeys(date_names(source), clock.ticks)


@contextlib.contextmanager
def _placing_errors(rows: Rows) -> Iterator[None]:
    try:
        yield
    except SeqbayesError as error:
        place = "" if error.row is None else f" after {rows.cells.table.place(error.row)}"
        raise type(error)(f"in the forecast{place}: {error}") from None
