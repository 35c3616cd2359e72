"""Any source to a table. A file is known by its content, since its name often lies."""

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs
import polars as pl

from seqbayes.errors import DataError
from seqbayes.tables.archives import ZIP, unpacked
from seqbayes.tables.delimited import read_delimited
from seqbayes.tables.frames import read_pandas, read_parquet, read_polars
from seqbayes.tables.options import ReadOptions
from seqbayes.tables.records import json_array, json_rows, read_records
from seqbayes.tables.table import Table
from seqbayes.tables.text import encoding_of, file_blocks
from seqbayes.tables.wanted import Wanted

JSON = re.compile(r'\s*(?:\[\s*)?\{\s*["}]')
_PARQUET, _WORKBOOKS = b"PAR1\x15", (ZIP, b"\xd0\xcf\x11\xe0")


def read_table(
    source: Any, needed: Sequence[str], options: ReadOptions, *, optional: Sequence[str] = (), name: str | None = None
) -> Table:
    """Read the needed columns, and any of the optional ones, from a path, a data frame or a sequence of dicts.

    >>> table = read_table([{"Lead": "<0,5"}, {}, {"Lead": 2}], ["lead"], ReadOptions())
    >>> table["lead"].numbers.tolist(), table["lead"].relations.tolist()
    ([0.5, nan, 2.0], [1, 0, 0])
    """
    wanted = Wanted.of(needed, optional, options)
    if isinstance(source, str | os.PathLike):
        return _read_file(Path(source), name or Path(source).name, wanted)
    if isinstance(source, pl.DataFrame | pl.LazyFrame):
        return read_polars(source, name or "the data frame", wanted)
    if hasattr(source, "iloc") and hasattr(source, "columns"):
        return read_pandas(source, name or "the data frame", wanted)
    if isinstance(source, Sequence):
        return read_records(enumerate(source, 1), name or "data.rows", "row", wanted)
    raise DataError(f"Data of type {type(source).__name__} cannot be read. Give a path, or a polars or pandas frame.")


def _read_file(path: Path, name: str, wanted: Wanted) -> Table:
    try:
        with path.open("rb") as file:
            if file.peek().startswith(_PARQUET):
                return read_parquet(path if file.seekable() else file.read(), name, wanted)
            content = file.read()
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    content = unpacked(content, name)
    if content.startswith(_PARQUET):
        return read_parquet(content, name, wanted)
    if content.startswith(_WORKBOOKS):
        from seqbayes.tables.workbook import read_workbook

        return read_workbook(content, name, wanted)
    if (encoding := encoding_of(content, wanted.options.encoding)) is None:
        raise DataError(f"{name} cannot be read as text. Set data.encoding, or save it as CSV in UTF-8.")
    blocks = file_blocks(content, name, encoding)
    del content  # so that it is freed with the last block
    table = _read_text(blocks, name, wanted)
    if wanted.options.encoding or encoding == "utf-8":
        return table
    note = f"{name} is not UTF-8, and was read as {encoding}. If letters are garbled, set data.encoding."
    return attrs.evolve(table, notes=(note, *table.notes))


def _read_text(blocks: Iterator[str], name: str, wanted: Wanted) -> Table:
    first = next(blocks, "")
    blocks = itertools.chain([first], blocks)
    if not JSON.match(first):
        return read_delimited(blocks, name, wanted)
    if first.lstrip().startswith("["):
        return read_records(json_array("".join(blocks), name), name, "row", wanted)
    return read_records(
        json_rows((line for block in blocks for line in block.split("\n")[:-1]), name), name, "line", wanted
    )
