"""From a file to the rows that will be run: joined, filtered, each counted once, and sorted by key and time."""

import datetime
import functools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import polars as pl

from seqbayes.arrays import Array
from seqbayes.dist.domains import Domain
from seqbayes.errors import DataError, ScenarioError, shorten, suggest
from seqbayes.expr import Expr
from seqbayes.plots.text import counted
from seqbayes.runner.series import MONTHS, Clock
from seqbayes.scenario import schema
from seqbayes.scenario.cells import Cells, Inspector
from seqbayes.scenario.columns import ELAPSED, Use
from seqbayes.scenario.keys import Index, Runs, doubtful_keys, each_id_once, not_listed
from seqbayes.tables import MissingColumnError, ReadOptions, Table, Unpivot, read_table
from seqbayes.tables.header import folded
from seqbayes.tables.table import is_every_row


@attrs.frozen(eq=False)
class Rows:
    cells: Cells
    keys: list[pl.Series]
    """The key's columns, with an entry for each key."""
    starts: Array
    """Key `k` has the rows from `starts[k]` up to `starts[k + 1]`."""
    clock: Clock | None
    flags: dict[int, str]
    """Rows that are skipped whole, and why."""
    notes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.cells.table)

    def key(self, index: int) -> tuple[str, ...]:
        return tuple(column[index] for column in self.keys)

    def take(self, rows: Array) -> "Rows":
        """Some of the rows, in the same order. A key with none of them is dropped."""
        if is_every_row(rows, len(self)):
            return attrs.evolve(self, cells=self.cells.take(rows), notes=())
        keys, starts = np.unique(np.searchsorted(self.starts, rows, "right") - 1, return_index=True)
        flagged = np.flatnonzero(np.isin(rows, list(self.flags))).tolist()
        return Rows(
            self.cells.take(rows),
            [column.gather(keys) for column in self.keys],
            np.r_[starts, len(rows)],
            self.clock and self.clock.take(rows),
            {position: self.flags[int(rows[position])] for position in flagged},
        )

    def lasts(self) -> "Rows":
        return self.take(self.starts[1:] - 1)


@attrs.frozen(eq=False, slots=False)
class Source:
    """A scenario's `[data]`, with the columns that its expressions use."""

    file: str
    folder: Path
    data: schema.Data
    uses: Mapping[str, Use]
    where: Expr | None
    unknowns: frozenset[str]
    other_names: frozenset[str]
    numerals: Mapping[str, str]
    """Numbers in expressions that must not also be headers, each with its key."""
    moves: bool
    """Whether any model has a transition."""

    def __attrs_post_init__(self) -> None:
        if self.data.unpivot and self.data.id is not None and folded(self.data.id) != folded(self.data.unpivot.names):
            raise ScenarioError(
                f"{self.file}, data.id: the rows that data.unpivot makes of one would share its id. Remove data.id."
            )

    @functools.cached_property
    def options(self) -> ReadOptions:
        data, uses = self.data, self.uses.values()
        modelled = {folded(use.header) for use in uses if use.place != "data.where"}
        return ReadOptions(
            *(data.sheet, data.encoding, data.decimal, data.date_format, data.missing, data.naming),
            labels=tuple((use.header, use.labels) for use in uses if use.labels),
            observed=tuple(use.header for use in uses if use.observed),
            time=() if data.time is None else data.time.parts,
            unpivot=None if data.unpivot is None else Unpivot(**attrs.asdict(data.unpivot, recurse=False)),
            gaps_matter=self.moves or not modelled.isdisjoint([ELAPSED, folded(data.time or "")]),
        )

    @functools.cached_property
    def places(self) -> dict[str, str]:
        """Each column that is needed, and the key that asks for it."""
        named = {"data.time": self.data.time, "data.id": self.data.id}
        places = dict.fromkeys(self.data.key, "data.key")
        places |= {name: key for key, name in named.items() if name is not None}
        return places | {use.header: use.place for use in self.uses.values() if use.header not in places}

    @property
    def time_names(self) -> frozenset[str]:
        """What expressions call the cells of the time column."""
        time = folded(self.data.time or "")
        return frozenset(name for name, use in self.uses.items() if use.view == "cells" and folded(use.header) == time)

    @functools.cached_property
    def join(self) -> Table | None:
        if self.data.join is None:
            return None
        options = attrs.evolve(self.options, sheet=None, time=(), unpivot=None)
        return read_table(self.folder / self.data.join, self.data.key, options, optional=list(self.places))

    @functools.cached_property
    def _index(self) -> Index:
        assert self.join is not None
        return Index.of(self.join, self.data.key)

    @functools.cached_property
    def joined(self) -> list[str]:
        """The columns that come from the join."""
        join = self.join
        return [] if join is None else [name for name, key in self.places.items() if key not in _OWN and name in join]

    @functools.cached_property
    def optional(self) -> list[str]:
        """The columns that mean something even if the data lacks them."""
        by_name = [name for name, use in self.uses.items() if use.header == ELAPSED] == [ELAPSED]
        return [ELAPSED] if by_name and self.places[ELAPSED] not in _OWN and ELAPSED not in self.joined else []

    @functools.cached_property
    def needed(self) -> list[str]:
        """The columns that the data itself must have."""
        others = {*self.joined, *self.optional}
        return [name for name in self.places if name not in others]

    def held_by(self, table: Table) -> list[str]:
        return [*self.needed, *(name for name in self.optional if name in table)]

    def locate(self, data: Any) -> Any:
        """What was passed in, or else the scenario's own data: a path, or rows."""
        if data is not None:
            return Path(data) if isinstance(data, str) else data
        if self.data.rows is None and self.data.path is None:
            raise ScenarioError(f"{self.file} names no data. Add path or rows under [data], or give --data FILE.")
        return self.data.rows if self.data.path is None else self.folder / self.data.path

    def read(self, data: Any = None) -> Table:
        source = self.locate(data)
        name = f"{self.file}, data.rows" if data is None and self.data.path is None else None
        try:
            return read_table(source, self.needed, self.options, optional=self.optional, name=name)
        except MissingColumnError as error:
            raise self.explain(error) from None

    def explain(self, error: MissingColumnError) -> DataError:
        """Say which key asked for a column that is not there. It may be a misspelt name of another kind."""
        near = suggest(error.column, self.other_names | self.unknowns)
        hint = f" Or it may not be meant as a column. {near}" if near.startswith("Did") else ""
        if self.data.join and self.places.get(error.column) not in _OWN:
            hint += f" Nor is it in {self.data.join}. {suggest(error.column, self.join.header if self.join else ())}"
        # A header such as nitrate-N, typed as it stands, reads as arithmetic on other names.
        wholes = (each for each in error.header if folded(error.column) in re.split(r"\W+", folded(each)))
        if error.column in self.uses and (whole := next(wholes, None)):
            hint += f" In an expression, write col({shorten(whole, 100)!r})."
        parts = dict.fromkeys(self.options.time, "data.time")
        place = (parts | self.places).get(error.column, "data.unpivot" if self.data.unpivot else "data")
        return DataError(f"{self.file}, {place}: {error}{hint}")

    def arrange(self, table: Table) -> Rows:
        self._refuse_clashes(table)
        cells, skip = Cells(table, self.uses), self.data.on_bad == "skip"
        notes = [*table.notes, *(() if self.join is None else self.join.notes)]
        early = self.where is not None and all(self.uses[name].header in table for name in self.where.names)
        for stage in (self._filtered, self._keyed) if early else (self._keyed, self._filtered):
            inspector = Inspector(cells, skip)
            cells = stage(inspector)
            if inspector.flags:
                notes.append(f"Left out {counted(len(inspector.flags), 'row')}. {next(iter(inspector.flags.values()))}")
        if self.data.id is not None:
            if skip and (blank := cells.table[self.data.id].blank).any():
                first = cells.table.place(int(blank.argmax()), self.data.id)
                notes.append(f"Left out {counted(int(blank.sum()), 'row')}. Skipped: {first}: the id is blank.")
                cells = cells.take(~blank)
            before, cells = len(cells.table), each_id_once(cells, self.data.id, self.held_by(table))
            if repeats := before - len(cells.table):
                notes.append(f"Left out {counted(repeats, 'repeated row')}: each id counts once.")
        runs = Runs.of(cells.table, self.data.key)
        keys, starts = runs.keys, runs.starts()
        notes += doubtful_keys(keys)
        read = (name for name in self.uses if name not in self.optional or name in table)
        notes += dict.fromkeys(filter(None, (cells.column(name).assumption for name in read)))
        inspector = Inspector(cells, skip)
        clock = None if self.data.time is None else self._read_times(inspector, self.data.time)
        if (order := _order(runs, starts, clock)) is None:
            return Rows(cells, keys, starts, clock, inspector.flags, tuple(notes))
        flagged = np.flatnonzero(np.isin(order, list(inspector.flags))).tolist() if inspector.flags else []
        flags = {row: inspector.flags[int(order[row])] for row in flagged}
        return Rows(
            self._without_keys(cells).take(order), keys, starts, clock and clock.take(order), flags, tuple(notes)
        )

    def _without_keys(self, cells: Cells) -> Cells:
        """Text is slow to sort, and the rows list their keys apart. A column that has another use stays."""
        used = [*(use.header for use in self.uses.values()), self.data.time or "", self.data.id or ""]
        idle = set(map(folded, self.data.key)) - set(map(folded, used))
        columns = {name: column for name, column in cells.table.columns.items() if folded(name) not in idle}
        return Cells(attrs.evolve(cells.table, columns=columns), self.uses, cells.joined)

    def _refuse_clashes(self, table: Table) -> None:
        sources = [table] if self.join is None else [self.join, table]
        headers = {header.strip().casefold(): source.name for source in sources for header in source.header}
        for name in sorted(self.unknowns):
            if source := headers.get(name.casefold()):
                raise ScenarioError(
                    f'{self.file}, prior.{name}: "{name}" is both an unknown and a column of {source}. '
                    "Rename the unknown."
                )
        for text in (text for text in self.numerals if text.casefold() in headers):
            raise ScenarioError(
                f'{self.file}, {self.numerals[text]}: "{text}" is both a number and a column of '
                f"{headers[text.casefold()]}. Write col('{text}') for the column, or spell the number another way."
            )
        own = {header.strip().casefold() for header in table.header}
        for name in self.joined:
            if name.strip().casefold() in own:
                raise DataError(f'"{name}" is a column of both {table.name} and {self.data.join}. Rename one of them.')

    def _filtered(self, inspector: Inspector) -> Cells:
        kept = inspector.matching(self.where, np.ones(len(inspector.cells.table), bool))
        return inspector.cells if kept.all() else inspector.cells.take(kept)

    def _keyed(self, inspector: Inspector) -> Cells:
        """The rows that have a key, each with its row of the join."""
        table = inspector.cells.table
        kept = np.ones(len(table), bool)
        for name in self.data.key:
            kept &= inspector.reject(table[name].blank, functools.partial(_blank_key, table, name))
        if self.join is None:
            return Cells(table if kept.all() else table.take(kept), self.uses)
        found = np.full(len(table), -1)
        found[kept] = self._index.look_up(table if kept.all() else table.take(kept))
        kept &= inspector.reject(kept & (found < 0), not_listed(table, self.join, self.data.key))
        return Cells(table if kept.all() else table.take(kept), self.uses, self.join.take(found[kept]))

    def _read_times(self, inspector: Inspector, name: str) -> Clock:
        table = inspector.cells.table
        clock = readable_times(inspector, name)
        if np.isnan(clock.ticks).all():  # a new state, or a batch of a stream, may have no time to judge by
            return clock
        if not clock.dated and self.data.unit in ("week", *MONTHS) and _DAY_COUNTS.holds(clock.ticks).all():
            raise DataError(
                f"{table.name}: the times look like a spreadsheet's day counts, but data.unit applies only to dates. "
                "Format the column as dates, or remove data.unit."
            )
        if self.data.start is None:
            return clock
        if isinstance(self.data.start, datetime.datetime) != clock.dated:
            kind = "dates" if clock.dated else "numbers"
            raise ScenarioError(f'{self.file}, data.start: "{name}" holds {kind}. Give a start of the same kind.')

        def too_early(row: int) -> str:
            return f"{table.place(row, name)}: {table[name].cell(row)} is before data.start. Start earlier, or omit it."

        return Clock(np.where(inspector.reject(clock.ticks < self.start, too_early), clock.ticks, np.nan), clock.dated)

    @property
    def start(self) -> float:
        """When the prior holds, in the clock's ticks; NaN if at each key's first row."""
        start: Any = self.data.start
        if isinstance(start, datetime.datetime):
            return float(np.datetime64(start, "us").astype(float))
        return np.nan if start is None else float(start)


_DAY_COUNTS = Domain("a day from 1954 to 2119, as spreadsheets count", 20_000, 80_000)
_OWN = ("data.key", "data.time", "data.id")


def _blank_key(table: Table, name: str, row: int) -> str:
    return f"{table.place(row, name)}: the key is blank. Name it, or leave the row out with data.where."


def readable_times(inspector: Inspector, name: str) -> Clock:
    """If no time of several can be read, the column is at fault and not its rows."""
    table = inspector.cells.table
    column = table[name]
    clock = Clock.of(column.readable_times)
    unread = np.isnan(clock.ticks)
    if unread.all() and np.count_nonzero(~column.blank) > 1:
        column.times()
    inspector.reject(unread, lambda row: f"{table.place(row, name)}: {column.time_complaint(row)}")
    return clock


def _order(runs: Runs, starts: Array, clock: Clock | None) -> Array | None:
    """The order by key and then time, or None if the rows are in it. A row with no time goes first."""
    order = runs.order()
    if clock is None:
        return order
    ticks = np.fmax(clock.ticks, -np.inf)
    times = ticks if order is None else ticks[order]
    falls = times[1:] < times[:-1]
    falls[starts[1:-1] - 1] = False
    if not falls.any():
        return order
    frame = pl.DataFrame({"key": runs.by_row(), "time": ticks})
    return frame.select(pl.arg_sort_by("key", "time", maintain_order=True)).to_series().to_numpy()
