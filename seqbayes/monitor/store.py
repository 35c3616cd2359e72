"""The state file: one SQLite database that holds every row, and where each key stands after its rows.

It is locked for as long as it is open, and it changes only in whole transactions, so a kill at any moment leaves it
as it was after some batch of rows. SQLite checks its own structure but not the values, so each line has a checksum.
"""

import contextlib
import functools
import json
import os
import sqlite3
import threading
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import filelock

from seqbayes.errors import DataError, shorten
from seqbayes.scenario.execution import Checkpoint

APPLICATION_ID, VERSION = int.from_bytes(b"seqb"), 2
_WAIT_SECONDS = 1.0  # for a run that is just closing the file

_TABLES = {
    "settings": "name TEXT PRIMARY KEY, value TEXT NOT NULL",
    "rows": "position INTEGER PRIMARY KEY, key TEXT NOT NULL, id TEXT, cells TEXT NOT NULL, place TEXT",
    "keys": "key TEXT PRIMARY KEY, step INTEGER, tick REAL, digest TEXT, place TEXT, latest TEXT",
    "beliefs": "key TEXT PRIMARY KEY, carried TEXT, belief TEXT",
    "undelivered": "key TEXT PRIMARY KEY, delivered INTEGER",
}
_CREATE = {table: f"CREATE TABLE {table} ({columns}, checksum INTEGER)" for table, columns in _TABLES.items()}
_SCHEMA = (
    *_CREATE.values(),
    "CREATE INDEX rows_by_key ON rows (key)",
    "CREATE INDEX rows_by_id ON rows (id) WHERE id IS NOT NULL",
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
        self.path, self._turn, self._process = path, threading.RLock(), os.getpid()
        self._settings: dict[str, Any] | None = None  # nobody else can write them while the file is open
        self.waiting: dict[str, Checkpoint] = {}
        """The latest, which the file may lack. They are part of a transaction, and are always safe to lose."""
        if path.exists() and not path.is_file():
            raise self._not_a_state()
        with self._explaining():
            self._database = sqlite3.connect(
                path.absolute(), timeout=_WAIT_SECONDS, isolation_level=None, check_same_thread=False
            )
        # SQLite's lock is lost when any code in this process closes the file, as a backup does. This kind is not.
        self._lock = filelock.FileLock(f"{path.resolve()}-lock", timeout=_WAIT_SECONDS, thread_local=False)
        try:
            self._acquire()
            with self.transaction():
                self._database.execute("PRAGMA locking_mode = EXCLUSIVE")
                self._recognise()
        except BaseException:
            self.close()
            raise

    def _acquire(self) -> None:
        try:
            self._lock.acquire()
        except OSError as error:
            fault = _FAULTS[sqlite3.SQLITE_BUSY if isinstance(error, filelock.Timeout) else sqlite3.SQLITE_CANTOPEN]
            raise DataError(f"{self.path} {fault}") from None

    def _recognise(self) -> None:
        ((owner, version),) = self._database.execute("SELECT * FROM pragma_application_id, pragma_user_version")
        if not self.path.stat().st_size:
            for statement in _SCHEMA:
                self._database.execute(statement)
        elif owner != APPLICATION_ID:
            raise self._not_a_state()
        elif version > VERSION:
            raise DataError(f"{self.path} is a state in format {version}, newer than {VERSION}. Upgrade seqbayes.")
        # A lookup by a damaged key or index would find nothing, and so meet no checksum.
        elif (verdict := self._database.execute("PRAGMA integrity_check(1)").fetchone()[0]) != "ok":
            raise self.damaged(shorten(" ".join(verdict.split())))

    def upgrade(self) -> bool:
        """Whether it was in format 1, with no checksums and one table less. This is undone if its transaction fails."""
        if self._database.execute("PRAGMA user_version").fetchone()[0] == VERSION:
            return False
        self._database.execute("DELETE FROM beliefs")
        self._database.execute(_CREATE["undelivered"])
        for table in "settings", "rows", "keys", "beliefs":
            self._database.execute(f"ALTER TABLE {table} ADD COLUMN checksum INTEGER")
            self._put(table, [line[:-1] for line in self._database.execute(f"SELECT * FROM {table}")])
        self._database.execute(f"PRAGMA user_version = {VERSION}")
        return True

    def close(self) -> None:
        if os.getpid() != self._process:
            return
        with self._turn:
            self._database.close()
            if self._lock.is_locked:
                with contextlib.suppress(OSError):
                    Path(self._lock.lock_file).unlink()
                self._lock.release()

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """All of the changes in the block are on the disk when it ends; or, if it raises, none of them."""
        if os.getpid() != self._process:  # it shares the lock, so nothing else would keep two writers apart
            raise DataError(
                f"{self.path} was opened by the process that this one was forked from, and a state has one writer. "
                "Add the rows there, or spawn processes that each have a state of their own."
            )
        with self._turn, self._explaining():
            self._database.execute("BEGIN EXCLUSIVE")
            waiting = dict(self.waiting)
            try:
                with self._database:
                    yield
                    waiting = {}  # an interrupt from here on may follow the commit, and only the file can tell
            except BaseException:
                self._settings, self.waiting = None, waiting
                raise

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except UnicodeDecodeError:
            raise self.damaged("its schema is not text") from None
        except sqlite3.Error as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code == sqlite3.SQLITE_NOTADB:
                raise self._not_a_state() from None
            fault = _FAULTS.get(code, "cannot be used: {}")
            raise DataError(f"{self.path} {fault.format(error)}") from None

    def _not_a_state(self) -> DataError:
        return DataError(f"{self.path} is not a seqbayes state, so it was left alone. Give the state another name.")

    def damaged(self, how: str) -> DataError:
        return DataError(f"{self.path} {_FAULTS[sqlite3.SQLITE_CORRUPT].format(how)}")

    def settings(self) -> dict[str, Any]:
        if self._settings is None:
            self._settings = {name: json.loads(value) for name, value in self._select("settings", "name", None)}
        return self._settings

    def set(self, **settings: Any) -> None:
        self._settings = None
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

    def undelivered(self, keys: Iterable[str] | None = None) -> dict[str, int]:
        """The keys with results that no output is known to hold, and how many of their rows come before those."""
        return dict(self._select("undelivered", "key", keys))

    def put_undelivered(self, delivered: dict[str, int]) -> None:
        known = self.undelivered(delivered)
        self._put("undelivered", [(key, min(count, known.get(key, count))) for key, count in delivered.items()])

    def clear_undelivered(self) -> None:
        self._database.execute("DELETE FROM undelivered WHERE true")  # with no WHERE, even an empty table is written

    def forget(self, keys: Iterable[str]) -> None:
        """Drop what was computed for some keys. Their rows stay."""
        listed = json.dumps(keys := list(keys))
        for table in "keys", "beliefs":
            self._database.execute(f"DELETE FROM {table} WHERE key {_AMONG}", [listed])
        for key in keys:
            self.waiting.pop(key, None)

    def _select(self, table: str, column: str, among: Iterable[str] | None) -> Iterator[Any]:
        where, given = "", [] if among is None else list(among)
        if among is not None and not given:
            return
        if len(given) == 1:
            where = f"WHERE {column} = ?"
        elif among is not None:
            where, given = f"WHERE {column} {_AMONG}", [json.dumps(given)]
        for line in self._database.execute(f"SELECT * FROM {table} {where}", given):
            if line[-1] != _checksum(values := line[:-1]):
                raise self.damaged(f"one of its {table} does not match its checksum")
            yield values

    def _put(self, table: str, lines: Sequence[tuple[Any, ...]]) -> None:
        if lines:
            self._database.executemany(_writing(table), ((*values, _checksum(values)) for values in lines))


@functools.cache
def _writing(table: str) -> str:
    """Unlike REPLACE it changes a line in place, so the index on its key is not another page to write."""
    key, *others = *(column.split()[0] for column in _TABLES[table].split(", ")), "checksum"
    changes = ", ".join(f"{name} = excluded.{name}" for name in others)
    return f"INSERT INTO {table} VALUES (?{', ?' * len(others)}) ON CONFLICT ({key}) DO UPDATE SET {changes}"


def _checksum(values: tuple[Any, ...]) -> int:
    """A CRC, which no single flipped bit escapes."""
    return zlib.crc32(ascii(tuple(values)).encode())


_UNWRITTEN = "could not be written ({}), and is as it was before these rows. Free some disk space, and send them again."
_FAULTS = {
    sqlite3.SQLITE_BUSY: "is in use by another run, and a state has one writer. Wait for that run, or stop it.",
    sqlite3.SQLITE_FULL: _UNWRITTEN,
    sqlite3.SQLITE_IOERR: _UNWRITTEN,
    sqlite3.SQLITE_READONLY: "is read-only. Allow writing to it and to its folder.",
    sqlite3.SQLITE_CANTOPEN: "cannot be opened. Check that its folder exists and can be written to.",
    sqlite3.SQLITE_CORRUPT: "is damaged ({}). Restore a copy, or build a new state from the data.",
}
