"""The state file: one SQLite database that holds every row, and where each key stands after its rows.

It is locked for as long as it is open, and it changes only in whole transactions, so a kill at any moment leaves it
as it was after some batch of rows.
"""

import contextlib
import json
import sqlite3
import threading
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from seqbayes.errors import DataError

APPLICATION_ID, VERSION = int.from_bytes(b"seqb"), 1
_WAIT_SECONDS = 1.0  # for a run that is just closing the file
_SCHEMA = (
    "CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL)",
    "CREATE TABLE rows (position INTEGER PRIMARY KEY, key TEXT NOT NULL, id TEXT, cells TEXT NOT NULL, place TEXT)",
    "CREATE INDEX rows_by_key ON rows (key)",
    "CREATE INDEX rows_by_id ON rows (id) WHERE id IS NOT NULL",
    "CREATE TABLE keys (key TEXT PRIMARY KEY, step INTEGER, tick REAL, digest TEXT, place TEXT, latest TEXT)",
    "CREATE TABLE beliefs (key TEXT PRIMARY KEY, carried TEXT, belief TEXT)",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {VERSION}",
)
_AMONG = "IN (SELECT value FROM json_each(?))"


class Entry(NamedTuple):
    """A row of data, whether or not `data.where` keeps it. Its position breaks ties in time."""

    position: int
    key: str
    id: str | None
    cells: str
    place: str


class Standing(NamedTuple):
    """A key after its last row. The digest is of all its rows in order, and of its row of the join."""

    key: str
    step: int
    tick: float | None
    digest: str
    place: str
    latest: str


class Store:
    def __init__(self, path: Path) -> None:
        self.path, self._turn = path, threading.RLock()
        if path.exists() and not path.is_file():
            raise self._not_a_state()
        with self._explaining():
            self._database = sqlite3.connect(
                path.absolute(), _WAIT_SECONDS, isolation_level=None, check_same_thread=False
            )
        try:
            with self.transaction():
                self._database.execute("PRAGMA locking_mode = EXCLUSIVE")
                self._recognise()
        except BaseException:
            self.close()
            raise

    def _recognise(self) -> None:
        ((owner, version),) = self._database.execute("SELECT * FROM pragma_application_id, pragma_user_version")
        if not self.path.stat().st_size:
            for statement in _SCHEMA:
                self._database.execute(statement)
        elif owner != APPLICATION_ID:
            raise self._not_a_state()
        elif version > VERSION:
            raise DataError(f"{self.path} is a state in format {version}, newer than {VERSION}. Upgrade seqbayes.")

    def close(self) -> None:
        with self._turn:
            self._database.close()

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """All of the changes in the block are on the disk when it ends; or, if it raises, none of them."""
        with self._turn, self._explaining():
            self._database.execute("BEGIN EXCLUSIVE")
            with self._database:
                yield

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code == sqlite3.SQLITE_NOTADB:
                raise self._not_a_state() from None
            fault = _FAULTS.get(code, "cannot be used: {}")
            raise DataError(f"{self.path} {fault.format(error)}") from None

    def _not_a_state(self) -> DataError:
        return DataError(f"{self.path} is not a seqbayes state, so it was left alone. Give the state another name.")

    def settings(self) -> dict[str, Any]:
        return {name: json.loads(value) for name, value in self._database.execute("SELECT * FROM settings")}

    def set(self, **settings: Any) -> None:
        self._put("settings", [(name, json.dumps(value)) for name, value in settings.items()])

    def last_position(self) -> int:
        return int(self._database.execute("SELECT coalesce(max(position), 0) FROM rows").fetchone()[0])

    def entries(self, column: str = "key", among: Iterable[str] | None = None) -> list[Entry]:
        """The rows, in order; or those with one of some keys or ids."""
        return sorted(map(Entry._make, self._select("rows", column, among)))

    def put_entries(self, entries: Sequence[Entry], removing: Iterable[int] = ()) -> None:
        self._database.executemany("DELETE FROM rows WHERE position = ?", ((each,) for each in removing))
        self._put("rows", entries)

    def standings(self, keys: Iterable[str] | None = None) -> dict[str, Standing]:
        return {row[0]: Standing._make(row) for row in self._select("keys", "key", keys)}

    def beliefs(self, keys: Iterable[str]) -> Iterator[tuple[str, str, str]]:
        """Each key, what else it carries from row to row, and its belief."""
        return self._select("beliefs", "key", keys)

    def put_standings(self, standings: Sequence[Standing]) -> None:
        self._put("keys", standings)

    def put_belief(self, key: str, carried: str, belief: str) -> None:
        self._put("beliefs", [(key, carried, belief)])

    def forget(self, keys: Iterable[str]) -> None:
        """Drop what was computed for some keys. Their rows stay."""
        listed = json.dumps(list(keys))
        for table in "keys", "beliefs":
            self._database.execute(f"DELETE FROM {table} WHERE key {_AMONG}", [listed])

    def _select(self, table: str, column: str, among: Iterable[str] | None) -> sqlite3.Cursor:
        if among is None:
            return self._database.execute(f"SELECT * FROM {table}")
        return self._database.execute(f"SELECT * FROM {table} WHERE {column} {_AMONG}", [json.dumps(list(among))])

    def _put(self, table: str, rows: Sequence[Sequence[Any]]) -> None:
        if rows:
            self._database.executemany(f"REPLACE INTO {table} VALUES ({', '.join('?' * len(rows[0]))})", rows)


_UNWRITTEN = "could not be written ({}), and is as it was before these rows. Free some disk space, and send them again."
_FAULTS = {
    sqlite3.SQLITE_BUSY: "is in use by another run, and a state has one writer. Wait for that run, or stop it.",
    sqlite3.SQLITE_FULL: _UNWRITTEN,
    sqlite3.SQLITE_IOERR: _UNWRITTEN,
    sqlite3.SQLITE_READONLY: "is read-only. Allow writing to it and to its folder.",
    sqlite3.SQLITE_CANTOPEN: "cannot be opened. Check that its folder exists and can be written to.",
    sqlite3.SQLITE_CORRUPT: "is damaged ({}). Restore a copy, or build a new state from the data.",
}
