"""Rows that name their own cells: a scenario's inline rows, and JSON. A key that a row lacks is a blank."""

import datetime
import json
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from seqbayes.errors import DataError, shorten
from seqbayes.tables.assembly import build_table
from seqbayes.tables.column import Cells, Origin
from seqbayes.tables.header import folded
from seqbayes.tables.table import Table
from seqbayes.tables.wanted import Wanted

Numbered = tuple[int, Mapping[str, Any]]
_EXACT_INTEGERS = 2**53  # Past this a float would change an identifier.


def read_records(rows: Iterable[Numbered], name: str, unit: str, wanted: Wanted, known: Iterable[str] = ()) -> Table:
    """The table in numbered rows. `known` are columns that exist even if none of these rows has them."""
    asked = {column.strip() for column in (*wanted.needed, *wanted.optional, *wanted.listed)}
    keys = set(map(folded, asked))
    header: dict[str, None] = {}
    kept: dict[str, list[Any]] = {}
    lines: list[int] = []
    for line, row in rows:
        if not isinstance(row, Mapping):
            raise DataError(f"{name}, {unit} {line}: {shorten(row)} is not a row. Give each value its column's name.")
        if not row.keys() <= header.keys():
            new = (key for key in row if key not in header)
            kept |= {
                key: [None] * len(lines) for key in new if folded(str(key)) in keys or wanted.may_unpivot(str(key))
            }
            header |= dict.fromkeys(row)
        for key, values in kept.items():
            values.append(row.get(key))
        lines.append(line)
    _merge_spellings(kept, header, asked)
    present = {folded(str(key)) for key in header}
    keyed = [
        *header,
        *(key for key in (known if lines else (*known, *wanted.needed, *wanted.listed)) if folded(key) not in present),
    ]
    keyed = list(dict.fromkeys(keyed))
    names = [str(key).strip() for key in keyed]
    cells = {at: cells_of(kept.get(keyed[at], [None] * len(lines))) for at in wanted.columns(name, names)}
    return build_table(Origin(name, unit, np.array(lines, np.int64)), names, wanted, cells)


def _merge_spellings(kept: dict[str, list[Any]], header: dict[str, None], asked: set[str]) -> None:
    """Make one column of keys that differ only by case, unless a row or the job tells them apart."""
    first: dict[str, str] = {}
    for key in list(kept):
        other = first.setdefault(folded(str(key)), key)
        if other == key or {key, other} <= asked:
            continue
        pairs = list(zip(kept[other], kept[key], strict=True))
        if all(None in pair for pair in pairs):
            kept[other] = [new if old is None else old for old, new in pairs]
            del kept[key], header[key]


def cells_of(values: Sequence[Any]) -> Cells:
    """A column of Python values, which may be of any mix of types."""
    kinds = set(map(type, values)) - {type(None)}
    wholes = (value for value in values if type(value) in (int, np.int64))
    if kinds <= {int, float, np.int64, np.float64} and all(-_EXACT_INTEGERS < n < _EXACT_INTEGERS for n in wholes):
        return Cells(pl.Series(values, dtype=pl.Float64))
    text = pl.Series([_text_of(value) for value in values], dtype=pl.String)
    if kinds == {str}:
        return Cells(text)
    is_number = pl.Series([isinstance(value, numbers.Number) for value in values])
    return Cells(text, text.cast(pl.Float64, strict=False).set(~is_number, None))


def _text_of(value: Any) -> str | None:
    if value is None or value is np.ma.masked:
        return None
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, float | np.floating):
        return str(value).removesuffix(".0")
    if isinstance(value, datetime.date):
        return value.isoformat()
    if isinstance(value, bytes):
        text = value.rstrip(b"\0").decode(errors="surrogateescape")
        return text if text.isprintable() else value.hex()
    # JSON can spell half of a character, which no encoding holds.
    return str(value).encode(errors="replace").decode()


def json_array(text: str, name: str) -> Iterator[Numbered]:
    try:
        return enumerate(json.loads(text), 1)
    except json.JSONDecodeError as error:
        fault = f", line {error.lineno}: this is not one whole JSON array ({error.msg})"
    except (ValueError, RecursionError):
        fault = ": a value in the JSON is too long, or nested too deeply"
    raise DataError(f"{name}{fault}. Correct it, or export it again.")


def json_rows(lines: Iterable[str], name: str, first: int = 1) -> Iterator[Numbered]:
    """The object on each line that is not empty."""
    for number, line in enumerate(lines, first):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            row = None
        if not isinstance(row, dict):
            raise DataError(
                f"{name}, line {number}: {shorten(line.strip())} is not a JSON object. Write a whole one on each line."
            )
        yield number, row
