"""Keep a state's beliefs true to its rows, computing as little as may be.

Each key remembers how many rows it has taken, and a digest of them. If its rows still begin with just those, its
belief goes on from there; otherwise it starts again from the prior. Appending, correcting, deleting, a late row and a
changed join are all this one rule.

The rows are the record, and the beliefs only a cache. Other code than wrote them recomputes them from the rows.

Results are saved before they are written out, and writing can fail. So the state also keeps which are undelivered,
and the next run computes those again.
"""

import collections
import contextlib
import hashlib
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import numpy as np
import polars as pl

from seqbayes.arrays import Array
from seqbayes.beliefs.belief import Belief
from seqbayes.errors import DataError
from seqbayes.monitor import checkpoints, results
from seqbayes.monitor.entries import (
    compact,
    digest_of,
    entries_of,
    joined_meanings,
    key_names,
    positions_in,
    stored_rows,
)
from seqbayes.monitor.format1 import upgrade
from seqbayes.monitor.store import Entry, Standing, Store
from seqbayes.monitor.stream import Computed, check_same_clock
from seqbayes.monitor.workers import Runner
from seqbayes.plots.text import counted
from seqbayes.runner.future import Horizon
from seqbayes.saving.cache import stamp
from seqbayes.scenario.execution import Checkpoint, Job, forecast_from
from seqbayes.scenario.keys import ranges
from seqbayes.scenario.plan import Plan
from seqbayes.scenario.rows import Rows
from seqbayes.tables import Table
from seqbayes.tables.header import folded

_WHERE_THE_DATA_IS = ("path", "rows", "join", "sheet", "encoding")


class Changes(NamedTuple):
    """What follows from a new scenario, join or release."""

    notes: tuple[str, ...] = ()
    stale: bool = False
    """Whether the saved beliefs are of other code."""


class Stored(NamedTuple):
    """A batch of rows, once it is in the state."""

    new_rows: Rows
    new_entries: list[Entry]
    disturbed: set[str]
    """The keys in which a row was replaced."""
    notes: tuple[str, ...]


class Synchroniser:
    """Each public method is one transaction. With `sparse`, a batch has only the last row of each key computed.

    With `redeliver`, each row that is computed comes out of every `sync` or `refresh` until `acknowledge` is called.
    """

    def __init__(
        self, plan: Plan, path: Path, run: Runner = Job.run, *, sparse: bool = False, redeliver: bool = False
    ) -> None:
        self.plan, self.run, self.sparse, self.redeliver = plan, run, sparse, redeliver
        self.model = _fingerprint(plan)
        data = plan.source.data
        self._roles = {"key": list(map(folded, data.key)), "time": folded(data.time or ""), "id": folded(data.id or "")}
        self._join_path = None if data.join is None else plan.source.folder / data.join
        self._join: tuple[Any, str] = ((), "")
        self.store = Store(path)

    def sync(self, data: Any = None) -> Computed:
        """Make the state that of these rows and no others."""
        with self.store.transaction():
            notes, stale = self._adopt_scenario(snapshot=True) or Changes()
            source = self.plan.source
            table = source.read(data)
            rows = source.arrange(table)
            if not len(rows):
                Job.prepare(self.plan, rows)  # refuses, so an empty export does not wipe the state
            positions = positions_in(table, rows)
            entries, before = entries_of(source, table, positions), self.store.entries()
            unchanged = set(before).intersection(entries)
            self.store.put_entries(
                [entry for entry in entries if entry not in unchanged],
                removing=(entry.position for entry in before if entry not in unchanged),
            )
            if gone := _count_gone(before, entries):
                notes += (f"{gone:,} rows of {self.store.path} are no longer in {table.name}, and were dropped.",)
            self.store.set(dated=rows.clock and rows.clock.dated)
            kept = [entries[at] for at in positions.tolist()]
            batch = self._settle(rows, kept, self.store.standings(), self._undelivered(), stale)
            return batch.after_notes(*notes, *rows.notes)

    def refresh(self) -> Computed:
        """Catch up with a change to the scenario or to its join."""
        with self.store.transaction():
            delivered, changes = self._undelivered(), self._adopt_scenario(snapshot=False)
            return self._catch_up(changes, delivered) if changes or delivered else self._nothing()

    def acknowledge(self) -> None:
        """Every row that has been computed has reached its output."""
        if self.redeliver:
            with self.store.transaction():
                self.store.clear_undelivered()

    def add(self, table: Table) -> Computed:
        """Add rows. One whose id is known takes the place of the row that had it."""
        with self.store.transaction():
            changes = self._adopt_scenario(snapshot=False)
            batches = [self._catch_up(changes, {})] if changes else []
            stored = self._store(table)
            batches += self._follow(stored.new_rows, stored.new_entries, stored.disturbed)
            notes = (*stored.notes, *(note for batch in batches for note in batch.notes))
            return Computed(results.stacked(self.plan, (batch.table for batch in batches)), notes)

    def latest(self) -> pl.DataFrame:
        with self.store.transaction():
            saved = [json.loads(standing.latest) for standing in self.store.standings().values()]
        return results.from_saved(self.plan, saved)

    def belief(self, key: Sequence[str]) -> Belief | None:
        with self.store.transaction():
            standings = self.store.standings([compact(list(key))])
            return next((point.belief for point in self._checkpoints(standings).values()), None)

    def has_rows(self) -> bool:
        with self.store.transaction():
            return self.store.last_position() > 0

    def close(self) -> None:
        with contextlib.closing(self.store), contextlib.suppress(DataError):  # a belief can be had again from its rows
            if self.store.waiting:
                with self.store.transaction():
                    checkpoints.flush(self.store)

    def all_rows(self) -> Rows:
        with self.store.transaction():
            return self._stored_rows(None)[0]

    def forecast(self, horizon: Horizon, lasts: pl.DataFrame) -> pl.DataFrame:
        """Of every key, from where it stands and from its last row of results."""
        with self.store.transaction():
            rows, points = self._stored_rows(None)[0].lasts(), self._checkpoints(self.store.standings())
        return forecast_from(self.plan, horizon, rows, [points[key] for key in key_names(rows)], lasts)

    def _adopt_scenario(self, snapshot: bool) -> Changes | None:
        """Note down today's scenario and code, and drop the beliefs of any other model. None if all is as it was."""
        upgrade(self.store, self.plan.source)
        roles, saved = self._roles, self.store.settings()
        settings = {"model": self.model, "join": self._look_at_join(), "roles": roles, "code": stamp()}
        if all(saved.get(name) == value for name, value in settings.items()):
            return None
        self.store.set(**settings)
        if not self.store.last_position():
            return Changes()
        if saved["model"] == self.model:
            note = f"Another release of seqbayes saved {self.store.path}, so its beliefs were recomputed."
            return Changes() if saved.get("code") == stamp() else Changes((note,), stale=True)
        for role in (role for role in roles if roles[role] != saved["roles"][role] and not snapshot):
            raise DataError(
                f"{self.plan.source.file}, data.{role}: this has changed since the rows of {self.store.path} came, "
                "and they were read by it. Run once with a file of all the rows, or undo the change."
            )
        self.store.forget(self.store.standings())
        return Changes((f"The model has changed since {self.store.path} was saved, so every row was recomputed.",))

    def _look_at_join(self) -> str:
        """The join's checksum. It is read again whenever it has been saved, as a new key needs a new row there."""
        if (path := self._join_path) is not None:
            try:
                status = path.stat()
                if (saved := (status.st_mtime_ns, status.st_ctime_ns, status.st_size)) != self._join[0]:
                    self._join = saved, hashlib.sha256(path.read_bytes()).hexdigest()
                    self.plan = attrs.evolve(self.plan, source=attrs.evolve(self.plan.source))
            except OSError as error:
                raise DataError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
        return self._join[1]

    def _undelivered(self) -> dict[str, int]:
        upgrade(self.store, self.plan.source)  # format 1 has no such table
        return self.store.undelivered() if self.redeliver else {}

    def _nothing(self) -> Computed:
        return Computed(results.no_rows(self.plan))

    def _catch_up(self, changes: Changes | None, delivered: dict[str, int]) -> Computed:
        """Settle every key after a change, or else only those that have undelivered rows."""
        keys = None if changes else delivered
        notes, stale = changes or Changes()
        batch = self._settle(*self._stored_rows(keys), self.store.standings(keys), delivered, stale, not changes)
        return batch.after_notes(*notes)

    def _store(self, table: Table) -> Stored:
        source = self.plan.source
        chosen = _last_of_each_id(table, source.data.id)
        rows = source.arrange(table.take(chosen))
        before = self.store.settings().get("dated")
        if (dated := check_same_clock(rows, before)) not in (None, before):
            self.store.set(dated=dated)
        positions = positions_in(table, rows)
        entries = entries_of(source, table, positions)
        added, disturbed = self._enter({at: entries[at] for at in chosen.tolist()})
        fresh = np.array([row for row, at in enumerate(positions.tolist()) if at in added], int)
        new_rows = rows if len(fresh) == len(rows) else rows.take(fresh)
        return Stored(new_rows, [added[at] for at in positions[fresh].tolist()], disturbed, rows.notes)

    def _enter(self, entries: dict[int, Entry]) -> tuple[dict[int, Entry], set[str]]:
        """Store rows. This returns those that are new, and the keys in which a row was replaced."""
        known = collections.defaultdict(list)
        for entry in self.store.entries("id", (entry.id for entry in entries.values() if entry.id is not None)):
            known[entry.id].append(entry)
        added, replacing, replaced, last = dict[int, Entry](), [], list[Entry](), self.store.last_position()
        for at, entry in entries.items():
            if not (earlier := known.get(entry.id)):
                added[at] = entry._replace(position=last + len(added) + 1)
            elif all(entry.cells != each.cells for each in earlier):
                replacing.append(entry._replace(position=earlier[0].position))
                replaced += earlier
        self.store.put_entries([*replacing, *added.values()], removing=(entry.position for entry in replaced))
        return added, {entry.key for entry in (*replacing, *replaced)}

    def _follow(self, rows: Rows, entries: list[Entry], disturbed: set[str]) -> list[Computed]:
        """Go on with the keys whose new rows all come after their old ones, and read the others' rows back."""
        keys = key_names(rows)
        standings = self.store.standings(keys)
        if rows.clock is not None:
            for key, first in zip(keys, rows.clock.ticks[rows.starts[:-1]].tolist(), strict=True):
                if key in standings and (tick := standings[key].tick) is not None and not first >= tick:
                    disturbed.add(key)
        if not disturbed:
            return [self._compute(rows, entries, standings, arriving=True)]
        onward = np.flatnonzero(np.repeat([key not in disturbed for key in keys], np.diff(rows.starts)))
        return [
            self._compute(rows.take(onward), [entries[at] for at in onward.tolist()], standings, arriving=True),
            self._settle(*self._stored_rows(disturbed), self.store.standings(disturbed), {}),
        ]

    def _stored_rows(self, keys: Iterable[str] | None) -> tuple[Rows, list[Entry]]:
        return stored_rows(self.plan.source, self.store, keys)

    def _settle(
        self,
        rows: Rows,
        entries: list[Entry],
        standings: dict[str, Standing],
        delivered: dict[str, int],
        stale: bool = False,
        arriving: bool = False,
    ) -> Computed:
        """Given all the rows of some keys, and how those keys stood, compute the rows that have not been given out.

        A belief is first worked out again, silently, if it is `stale` or has gone past the rows that were `delivered`.
        If the rows are `arriving`, as from a stream, their results keep that order.
        """
        keys, starts = key_names(rows), rows.starts.tolist()
        self.store.forget(standings.keys() - set(keys))
        resumable, owed = {}, 0
        again, pending = np.zeros(len(rows), bool), np.ones(len(rows), bool)  # to compute silently; to give out
        joins = joined_meanings(self.plan.source, rows)
        for key, joined, start, end in zip(keys, joins, starts, starts[1:], strict=False):
            if (standing := standings.get(key)) is None or (stop := start + standing.step) > end:
                continue
            if digest_of(joined, entries[start:stop]) == standing.digest:
                given = min(start + delivered.get(key, standing.step), stop)
                pending[start:given], owed = False, owed + stop - given
                if stale or given < stop:
                    again[start:given] = True
                    continue
                resumable[key] = standing
                if stop == end and standing.place != entries[end - 1].place:
                    self.store.put_standings([_moved(standing, entries[end - 1].place)])
        if (chosen := np.flatnonzero(again)).size:
            self._compute(rows.take(chosen), replayed := [entries[at] for at in chosen.tolist()], {}, silent=True)
            resumable |= self.store.standings({entry.key for entry in replayed})
        chosen = np.flatnonzero(pending)
        batch = self._compute(rows.take(chosen), [entries[at] for at in chosen.tolist()], resumable, arriving)
        note = f"This output has {counted(owed, 'row')} that an earlier run saved, but did not finish writing out."
        return batch.after_notes(note) if owed else batch

    def _compute(
        self,
        rows: Rows,
        entries: list[Entry],
        standings: dict[str, Standing],
        arriving: bool = False,
        silent: bool = False,
    ) -> Computed:
        """Take each key through these rows, from where it stands or else from its prior, and save it."""
        if not len(rows):
            return self._nothing()
        keys, sparse = key_names(rows), silent or self.sparse
        resumed = self._checkpoints({key: standings[key] for key in keys if key in standings})
        job = Job.prepare(self.plan, attrs.evolve(rows, notes=()), [resumed.get(key) for key in keys])

        def save(index: int, point: Checkpoint) -> None:
            checkpoints.keep(self.store, keys[index], resumed.get(keys[index]), point, len(rows))

        table = self.run(job, latest=sparse, on_checkpoint=save).table
        self.store.put_standings(self._standings_after(keys, rows, entries, standings, table))
        if self.redeliver and not silent:
            self.store.put_undelivered({key: standings[key].step if key in standings else 0 for key in keys})
        if arriving and not sparse:
            table = results.as_they_arrived(table, rows.starts, np.array([entry.position for entry in entries]))
        return Computed(table, job.notes)

    def _standings_after(
        self, keys: list[str], rows: Rows, entries: list[Entry], standings: dict[str, Standing], table: pl.DataFrame
    ) -> list[Standing]:
        """From how the keys stood before these rows, and the results of all of them or of each key's last."""
        starts, after = rows.starts.tolist(), []
        lasts = (table if len(table) == len(keys) else table[rows.starts[1:] - 1]).iter_rows(named=True)
        ticks = [None] * len(keys) if rows.clock is None else rows.clock.ticks[rows.starts[1:] - 1].tolist()
        ticks = [tick + 0.0 if tick is not None and tick == tick else None for tick in ticks]  # as SQLite returns them
        joined = [] if all(key in standings for key in keys) else joined_meanings(self.plan.source, rows)
        for index, (key, last) in enumerate(zip(keys, lasts, strict=True)):
            own = entries[starts[index] : starts[index + 1]]
            digest = digest_of(standings[key].digest if key in standings else joined[index], own)
            after.append(Standing(key, last["step"], ticks[index], digest, own[-1].place, compact(last)))
        return after

    def _checkpoints(self, standings: dict[str, Standing]) -> dict[str, Checkpoint]:
        """Where the keys stand. A belief that was still waiting when a run was killed first catches up."""
        points = checkpoints.read(self.store, standings)
        if behind := [key for key, point in points.items() if point.step < standings[key].step]:
            keys = key_names(rows := self._stored_rows(behind)[0])
            done, due = np.array([(points[key].step, standings[key].step) for key in keys]).T

            def save(index: int, point: Checkpoint) -> None:
                checkpoints.keep(self.store, keys[index], points[keys[index]], point, len(missed))
                points[keys[index]] = point

            missed = rows.take(ranges(rows.starts[:-1] + done, due - done))
            self.run(Job.prepare(self.plan, missed, [points[key] for key in keys]), latest=True, on_checkpoint=save)
        return points


def _fingerprint(plan: Plan) -> str:
    """The same for scenarios that differ only in layout, comments, the title, labels, and where their data is."""
    document = {name: table for name, table in plan.tables.items() if name != "labels"}
    data = {name: value for name, value in document.get("data", {}).items() if name not in _WHERE_THE_DATA_IS}
    document |= {"title": None, "data": sorted(data.items()), "belief": attrs.asdict(plan.method)}
    return hashlib.sha256(json.dumps(sorted(document.items()), default=str).encode()).hexdigest()


def _moved(standing: Standing, place: str) -> Standing:
    """The key's last row is now on another line, which its warning may name."""
    last = json.loads(standing.latest)
    last["warning"] = last["warning"] and last["warning"].replace(standing.place, place)
    return standing._replace(place=place, latest=compact(last))


def _count_gone(before: list[Entry], after: list[Entry]) -> int:
    """With no ids, a correction cannot be told from a deletion and an addition, so only the net loss is counted."""
    ids = {entry.id for entry in after}
    return max(len(before) - len(after), 0) if ids == {None} else len({entry.id for entry in before} - ids - {None})


def _last_of_each_id(table: Table, name: str | None) -> Array:
    """The last version of each row, in the place of its first."""
    ids = [None] * len(table) if name is None else table[name].text().to_list()
    return np.array(list({row if each is None else each: row for row, each in enumerate(ids)}.values()), np.int64)
