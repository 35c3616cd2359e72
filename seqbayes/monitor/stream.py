"""Rows that arrive in batches of no particular size. The answers must not depend on where the batches were cut."""

import contextlib
import sqlite3
from collections.abc import Callable, Iterator

import attrs
import numpy as np
import polars as pl

from seqbayes.beliefs.belief import Belief
from seqbayes.errors import DataError, SeqbayesError, shorten
from seqbayes.monitor import results
from seqbayes.monitor.cluster import ClusterError
from seqbayes.monitor.entries import compact, entries_of, key_names, positions_in, rebuild
from seqbayes.monitor.store import Entry
from seqbayes.monitor.workers import Runner
from seqbayes.runner.future import Horizon
from seqbayes.runner.series import Clock
from seqbayes.scenario.execution import Checkpoint, Job, forecast_from
from seqbayes.scenario.plan import Plan
from seqbayes.scenario.rows import Rows
from seqbayes.tables import Table


@attrs.frozen(eq=False)
class Computed:
    """The rows of the timeline that were computed, and what else there is to say."""

    table: pl.DataFrame
    notes: tuple[str, ...] = ()

    def after_notes(self, *earlier: str) -> "Computed":
        return Computed(self.table, (*earlier, *self.notes))


def answers(add: Callable[[Table], Computed], table: Table) -> Iterator[Computed]:
    """Add the rows. Those before one that is refused are still answered, as if they had come more slowly."""
    try:
        batch = add(table)
    except SeqbayesError as error:
        if len(table) < 2 or isinstance(error, ClusterError):
            raise
        for half in np.array_split(np.arange(len(table)), 2):
            yield from answers(add, table.take(half))
    else:
        yield batch


def check_same_clock(rows: Rows, dated: bool | None) -> bool | None:
    """Whether times are dates, if these rows are the first to show it. They must agree with any before them."""
    if rows.clock is None or not (timed := np.flatnonzero(~np.isnan(rows.clock.ticks))).size:
        return None
    if dated not in (None, rows.clock.dated):
        was, now = ("dates", "a number") if dated else ("numbers", "a date")
        place = rows.cells.table.place(int(timed[0]))
        raise DataError(f"{place}: the time is {now}, but the earlier ones were {was}. Write them all in one way.")
    return rows.clock.dated if dated is None else None


class Follower:
    """Follows a stream with no state file. It holds a belief for each key and no past rows, so it can never go back."""

    def __init__(self, plan: Plan, run: Runner = Job.run, *, forecasting: bool = False) -> None:
        self.plan, self.run = plan, run
        self._points: dict[str, Checkpoint] = {}
        self._lasts: dict[str, dict[str, object]] = {}
        self._entries: dict[str, Entry] | None = {} if forecasting else None
        self._dated: bool | None = None
        # SQLite moves a nameless database to a temporary file as it grows, which keeps memory bounded.
        self._seen = sqlite3.connect("")
        self._seen.execute("CREATE TABLE seen (id TEXT PRIMARY KEY, cells TEXT) WITHOUT ROWID")

    def close(self) -> None:
        self._seen.close()

    def add(self, table: Table) -> Computed:
        """Take the rows in the order given, or none of them."""
        with self._remembering():
            rows = self.plan.source.arrange(table)
            dated = check_same_clock(rows, self._dated)
            notes, rows = rows.notes, self._in_order(self._not_seen(table, rows))
            if not len(rows):
                return Computed(results.no_rows(self.plan), notes)
            keys, points = key_names(rows), dict[int, Checkpoint]()
            job = Job.prepare(self.plan, rows, [self._points.get(key) for key in keys])
            answered = self.run(job, on_checkpoint=points.__setitem__).table
        self._dated = self._dated if dated is None else dated
        self._points |= {keys[index]: point for index, point in points.items()}
        self._lasts |= zip(keys, answered[rows.starts[1:] - 1].iter_rows(named=True), strict=True)
        if self._entries is not None:
            entries = entries_of(self.plan.source, table, positions := positions_in(table, rows))
            self._entries |= zip(keys, (entries[at] for at in positions[rows.starts[1:] - 1].tolist()), strict=True)
        return Computed(results.as_they_arrived(answered, rows.starts, rows.cells.table.lines), (*notes, *job.notes))

    def acknowledge(self) -> None:
        """With no state, there is no later run to tell."""

    def latest(self) -> pl.DataFrame:
        return results.from_saved(self.plan, list(self._lasts.values()))

    def belief(self, key: tuple[str, ...]) -> Belief | None:
        return point.belief if (point := self._points.get(compact(key))) else None

    def forecast(self, horizon: Horizon, lasts: pl.DataFrame) -> pl.DataFrame:
        """As a state's. The rows that it needs are kept only if `forecasting`."""
        assert self._entries is not None
        source, entries = self.plan.source, [each._replace(position=i) for i, each in enumerate(self._entries.values())]
        rows = source.arrange(rebuild(source, entries, "standard input"))
        return forecast_from(self.plan, horizon, rows, [self._points[key] for key in key_names(rows)], lasts)

    @contextlib.contextmanager
    def _remembering(self) -> Iterator[None]:
        try:
            with self._seen:
                yield
        except sqlite3.OperationalError as error:
            raise DataError(
                f"the stream's ids cannot be kept in the temporary folder ({error}). Free some space, or set TMPDIR."
            ) from None

    def _not_seen(self, table: Table, rows: Rows) -> Rows:
        if self.plan.source.data.id is None:
            return rows
        positions = positions_in(table, rows)
        entries = entries_of(self.plan.source, table, positions)
        return rows.take(np.flatnonzero([self._is_new(entries[at]) for at in positions.tolist()]))

    def _is_new(self, entry: Entry) -> bool:
        if self._seen.execute("INSERT OR IGNORE INTO seen VALUES (?, ?)", (entry.id, entry.cells)).rowcount:
            return True
        if self._seen.execute("SELECT cells FROM seen WHERE id = ?", [entry.id]).fetchone()[0] != entry.cells:
            raise DataError(
                f'{entry.place}: the id "{shorten(entry.id)}" has come before, with other values. '
                "To take corrections, add --state FILE."
            )
        return False

    def _in_order(self, rows: Rows) -> Rows:
        """Refuse a late row; or under `on_bad = "skip"`, once it comes alone, flag it."""
        if rows.clock is None or not len(rows):
            return rows
        table, firsts = rows.cells.table, rows.starts[:-1]
        reached = [self._points[key].tick if key in self._points else np.nan for key in key_names(rows)]
        late = table.lines < np.roll(table.lines, 1)
        late[firsts] = rows.clock.ticks[firsts] < reached
        if not late.any():
            return rows
        complaint = (
            f"{table.place(int(late.argmax()), self.plan.source.data.time)}: this row is late, as one with a later "
            "time has been answered. Send rows in order of time, or add --state FILE, which takes them in any order."
        )
        if len(rows) > 1 or self.plan.source.data.on_bad != "skip":
            raise DataError(complaint)
        return attrs.evolve(rows, clock=Clock(np.full(1, np.nan), rows.clock.dated), flags={0: f"Skipped: {complaint}"})
