"""Bring a state of format 1 up to date."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from seqbayes.errors import DataError
from seqbayes.expr.labels import composed
from seqbayes.monitor.entries import compact, digest_of, joined_meanings, stored_rows
from seqbayes.monitor.store import Entry, Store
from seqbayes.scenario.rows import Source
from seqbayes.tables.header import folded


def upgrade(store: Store, source: Source) -> None:
    """Respell its rows, if it is one. Each key keeps its standing, so that no row is given out a second time."""
    if not store.upgrade():
        return
    before = {entry.position: entry for entry in store.entries()}
    if not (changed := [new for new in _all_respelt(source, before.values()) if new != before[new.position]]):
        return
    store.put_entries(changed)
    with contextlib.suppress(DataError):  # rows that do not suit today's scenario are judged by the caller
        (rows, entries), standings = stored_rows(source, store, None), store.standings()
        for joined, span in zip(joined_meanings(source, rows), itertools.pairwise(rows.starts), strict=False):
            now = entries[slice(*span)]
            then = [before[entry.position] for entry in now]
            if (standing := standings.get(then[0].key)) and standing.digest == digest_of(joined, then):
                store.put_standings([standing._replace(key=now[0].key, digest=digest_of(joined, now))])


def _all_respelt(source: Source, entries: Iterable[Entry]) -> Iterator[Entry]:
    """Different rows whose ids are now spelt alike all go on counting, until a row with that id replaces them.

    So they are looked up by the one id, but the later ones have another among their cells.
    """
    first: dict[str | None, tuple[str | None, str]] = {}
    for old in entries:
        new = _respelt(source, old)
        as_typed, cells = first.setdefault(new.id, (old.id, new.cells))
        if as_typed != old.id and cells != new.cells:
            own_id = {folded(source.data.id or ""): f"{new.id} (row {new.position} of the state)"}
            new = new._replace(cells=compact(json.loads(new.cells) | own_id))
        yield new


def _respelt(source: Source, entry: Entry) -> Entry:
    """A row of format 1, which kept accents, spaces and a text file's single quotes as typed, as it is read now."""
    from_text = re.search(r", line \d+$", entry.place)

    def read(column: str, cell: Any) -> Any:
        if not isinstance(cell, str):
            return cell
        inner = from_text and re.fullmatch(r"'\s*(.*\S)\s*'", cell)
        return composed(inner[1].replace("''", "'") if inner and not source.options.keeps_quotes(column) else cell)

    names = itertools.chain(source.data.key, itertools.repeat(""))  # the scenario's key may have changed since
    key = compact(list(map(read, names, json.loads(entry.key))))
    cells = compact({column: read(column, cell) for column, cell in json.loads(entry.cells).items()})
    return entry._replace(key=key, id=read(source.data.id or "", entry.id), cells=cells)
