"""Timeline tables that are put together from parts: the batches of a stream, the shares of workers, saved rows."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import polars as pl

from seqbayes.arrays import Array
from seqbayes.runner.future import FORECAST
from seqbayes.scenario.plan import Plan
from seqbayes.scenario.reports import summary_columns


def no_rows(plan: Plan, forecasting: object = False) -> pl.DataFrame:
    """An empty timeline, with its columns."""
    data, (*summaries, evidence, error) = plan.source.data, summary_columns(plan.models)
    types: dict[str, Any] = dict.fromkeys(data.key, pl.String) | {"step": pl.Int64}
    types |= {"time": pl.Int64} if data.time is not None else {}
    types |= {FORECAST: pl.Boolean} if forecasting else {}
    types |= {"belief": pl.String} | dict.fromkeys(summaries, pl.Float64)
    types |= {report.name: pl.Boolean if report.is_condition else pl.Float64 for report in plan.reports}
    types |= {alert.name: pl.Boolean for alert in plan.alerts}
    return pl.DataFrame(schema=types | {evidence: pl.Float64, error: pl.Float64, "warning": pl.String})


def stacked(plan: Plan, tables: Iterable[pl.DataFrame], forecasting: object = False) -> pl.DataFrame:
    """One table. Parts may differ in type: one's times are all whole, say, or its report of text is all null."""
    parts = [table for table in tables if table.height]
    return parts[0] if len(parts) == 1 else pl.concat([no_rows(plan, forecasting), *parts], how="diagonal_relaxed")


def from_saved(plan: Plan, rows: Sequence[dict[str, Any]]) -> pl.DataFrame:
    """The table of saved rows, sorted by key."""
    table = pl.concat([no_rows(plan), pl.DataFrame(rows, infer_schema_length=None)], how="diagonal_relaxed")
    return table.sort(plan.source.data.key) if plan.source.data.key else table


def as_they_arrived(table: pl.DataFrame, starts: Array, arrivals: Array) -> pl.DataFrame:
    """Rows that are sorted by key and time, in the order in which each could first be answered."""
    if len(arrivals) < 2 or (arrivals[1:] > arrivals[:-1]).all():
        return table
    offsets = np.repeat(np.arange(len(starts) - 1), np.diff(starts)) * (int(arrivals.max()) + 1)
    return table[np.argsort(np.maximum.accumulate(arrivals + offsets) - offsets, kind="stable")]
