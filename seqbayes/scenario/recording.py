"""The beliefs on a scenario's rows become its table: keys, steps and times, summaries, reports and alerts."""

import functools
import operator
from collections.abc import Sequence

import attrs
import numpy as np
import polars as pl

from seqbayes.arrays import Array
from seqbayes.filters.protocol import Batch
from seqbayes.runner.builder import TimelineBuilder
from seqbayes.runner.engine import Piece
from seqbayes.scenario.answers import Answers
from seqbayes.scenario.cells import Cells
from seqbayes.scenario.forecast import Forecaster
from seqbayes.scenario.keys import ranges
from seqbayes.scenario.plan import Plan
from seqbayes.scenario.rows import Rows
from seqbayes.threads import shared_out


@attrs.frozen(eq=False, slots=False)
class Recorder:
    plan: Plan
    rows: Rows
    cells: Cells
    """Those of the rows, with `elapsed`."""
    forecaster: Forecaster
    earlier: Array
    """How many rows each key had before these."""

    def record(self, piece: Piece, builder: TimelineBuilder) -> None:
        position = {} if self._steps is None else {"step": self._steps[np.asarray(piece.rows)]}
        answers = Answers(piece, self.cells, self.forecaster, position)
        for report in self.plan.all_reports:
            answers.add(report)
        builder.record(piece, answers.columns())
        own = piece.filters.warnings if isinstance(piece.filters, Batch) else ()
        for row, warning in [*((int(piece.rows[i]), text) for i, text in own), *answers.warnings]:
            builder.flag(row, warning)

    def table(self, builder: TimelineBuilder, before: Sequence[Array]) -> pl.DataFrame:
        """`before` has, for each alert, whether each key came to these rows with it raised."""
        plan, sparse = self.plan, builder.shown is not None
        for alert, held in zip(plan.alerts, before, strict=True):
            raised = builder.columns.pop(alert.when.name)
            if alert.clear is not None:
                raised = _latched(raised, builder.columns.pop(alert.clear.name), self.rows.starts, held)
            builder.columns[alert.name] = raised
        flags = {alert.name for alert in plan.alerts} | {report.name for report in plan.reports if report.is_condition}
        return builder.frame(self._leading(sparse), frozenset(flags))

    @functools.cached_property
    def _steps(self) -> Array | None:
        used = any("step" in report.written.names for report in self.plan.all_reports)
        return step_numbers(self.rows, self.earlier).astype(float) if used else None

    def _leading(self, sparse: bool) -> list[pl.Series]:
        """The key's columns, `step` and `time`."""
        rows, counts, ends = self.rows, np.diff(self.rows.starts), self.rows.starts[1:] - 1
        clock = rows.clock.take(ends) if sparse and rows.clock else rows.clock

        def keys() -> list[pl.Series]:
            if sparse or not rows.keys or len(counts) == len(rows):
                return rows.keys
            index = pl.Series(np.repeat(np.arange(len(counts), dtype=np.uint32), counts))
            return [column[index] for column in rows.keys]

        def places() -> list[pl.Series]:
            steps = counts + self.earlier if sparse else step_numbers(rows, self.earlier)
            return [pl.Series("step", steps), *([clock.column()] if clock else [])]

        numbers = 0 if sparse else 2 * len(rows) * len(rows.keys)  # a text takes the room of two
        first, second = shared_out(operator.call, [keys, places], numbers)
        return [*first, *second]


def step_numbers(rows: Rows, earlier: Array) -> Array:
    counts = rows.starts[1:] - rows.starts[:-1]
    return ranges(np.full(len(counts), earlier + 1), counts)


def _latched(raised: Array, cleared: Array, starts: Array, before: Array) -> Array:
    """True from each row that raises the alert until a later one clears it. A row that does both leaves it raised."""
    state = raised == 1
    decided = state | (cleared == 1)
    state[starts[:-1]] |= before & ~decided[starts[:-1]]
    decided[starts[:-1]] = True
    held = state[np.maximum.accumulate(np.where(decided, np.arange(len(state)), 0))]
    return np.where(held, 1.0, raised)
