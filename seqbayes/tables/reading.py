"""Any source to a table. A file is known by its content, since its name often lies."""

import codecs
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import polars as pl

from seqbayes.errors import DataError
from seqbayes.tables.delimited import blocks, read_delimited
from seqbayes.tables.frames import read_pandas, read_parquet, read_polars
from seqbayes.tables.header import Wanted
from seqbayes.tables.options import ReadOptions
from seqbayes.tables.records import json_rows, read_records
from seqbayes.tables.table import Table

JSON_LINES = re.compile(r'\s*(?:\[\s*)?\{\s*["}]')
_USUAL_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_PARQUET, _WORKBOOKS = b"PAR1\x15", (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def read_table(
    source: Any, needed: Sequence[str], options: ReadOptions, *, optional: Sequence[str] = (), name: str | None = None
) -> Table:
    """Read the needed columns, and any of the optional ones, from a path, a data frame or a sequence of dicts.

    >>> table = read_table([{"Lead": "<0,5"}, {}, {"Lead": 2}], ["lead"], ReadOptions())
    >>> table["lead"].numbers.tolist(), table["lead"].relations.tolist()
    ([0.5, nan, 2.0], [1, 0, 0])
    """
    wanted = Wanted(tuple(needed), tuple(optional))
    if isinstance(source, str | os.PathLike):
        return _read_file(Path(source), name or Path(source).name, wanted, options)
    if isinstance(source, pl.DataFrame | pl.LazyFrame):
        return read_polars(source, name or "the data frame", wanted, options)
    if hasattr(source, "iloc") and hasattr(source, "columns"):
        return read_pandas(source, name or "the data frame", wanted, options)
    if isinstance(source, Sequence):
        return read_records(enumerate(source, 1), name or "data.rows", "row", wanted, options)
    raise DataError(f"Data of type {type(source).__name__} cannot be read. Give a path, or a polars or pandas frame.")


def _read_file(path: Path, name: str, wanted: Wanted, options: ReadOptions) -> Table:
    try:
        with path.open("rb") as file:
            if file.peek().startswith(_PARQUET):
                return read_parquet(path if file.seekable() else file.read(), name, wanted, options)
            content = file.read()
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    if content.startswith(_WORKBOOKS):
        from seqbayes.tables.workbook import read_workbook

        return read_workbook(content, name, wanted, options)
    if (text := decode(content, options.encoding)) is None:
        raise DataError(f"{name} cannot be read as text. Set data.encoding, or save it as CSV in UTF-8.")
    del content
    if JSON_LINES.match(text):
        lines = (line for block in blocks(text) for line in block.split("\n")[:-1])
        return read_records(json_rows(lines, name), name, "line", wanted, options)
    return read_delimited(text, name, wanted, options)


def decode(content: bytes, encoding: str | None = None) -> str | None:
    """A file's text, with each line ending in a line feed; or None if it is not text."""
    from charset_normalizer import from_bytes

    # The first of these that fits is taken: left to judge by looks, the library reads a short Western file as Chinese.
    encodings = [codecs.lookup(encoding).name.removesuffix("-sig")] if encoding else _USUAL_ENCODINGS
    match = from_bytes(
        content, steps=1, chunk_size=1, threshold=math.inf, cp_isolation=encodings, preemptive_behaviour=False
    ).best()
    if match is None or str(match).count("\0", 0, 20) > 1:
        return None
    text = str(match).removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    return text if text.endswith("\n") else text + "\n"
