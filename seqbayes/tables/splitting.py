"""Lines to records and cells. Polars splits plain lines, and `csv` those that need their quotes.

Polars' own CSV reader would lose each row's line and its count of cells, and it stops at an inch mark.
"""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import polars as pl

SPACES = " "

_JOINT = "\r"  # No text has one left. Cells go to polars joined by it, which is twenty times quicker than as lists.
_QUOTED = r'"(?:[^"]|"")*"'
_WORD = rf"""{_QUOTED}|'[^']*'(?:[^\s']+[^']*')*|\S+"""
_LARGEST_CELL = 2**31 - 1  # The limit of `csv` is too small for a cell that holds a map's outline.


def split_line(line: str, separator: str) -> list[str]:
    """One line's cells, with any quotes still on them where spaces are the separator."""
    return (
        re.findall(_WORD, line)
        if separator == SPACES
        else next(reader([single_quotes_kept(line, separator)], separator))
    )


def without_escapes(text: str) -> str:
    """R writes a quote inside text with a backslash, where CSV doubles it."""
    return text.replace('\\"', '""')


def reader(lines: Iterable[str], separator: str) -> Any:
    csv.field_size_limit(_LARGEST_CELL)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def single_quotes_kept(line: str, separator: str) -> str:
    """The line with double quotes around each cell in single ones, which ends at the first ' before a separator."""
    mark = re.escape(separator)
    cell = rf"""(?:^|(?<={mark})) *(?:{_QUOTED}|('.{{0,1000}}?') *(?={mark}|$))"""
    return re.sub(cell, lambda found: '"' + found[1].replace('"', '""') + '"' if found[1] else found[0], line)


def unquoted(cell: pl.Expr, separator: str, keep_single: bool) -> pl.Expr:
    """A cell without the quotes that splitting leaves. ="007" is how exports make a spreadsheet keep leading zeros."""
    lead = "=?" if separator == SPACES else r"(?:\s*=|\s+)"
    double = cell.str.extract(rf'^{lead}"((?:[^"]|"")*)"\s*$').str.replace_all('""', '"', literal=True)
    single = cell.str.extract(r"^\s*'(.*)'\s*$").str.replace_all("''", "'", literal=True)
    return pl.coalesce(double, cell) if keep_single else pl.coalesce(double, single, cell)


def split_block(block: str, separator: str, width: int) -> tuple[pl.DataFrame, str]:
    """Each whole record's text, its span in lines and its cells; and the text of one whose quote is still open."""
    lines, record, rest = pl.Series([block]).str.split("\n")[0].head(-1), pl.col("record"), ""
    if width == 1 and separator != SPACES:
        lines = lines.str.strip_chars_end(",;")
    if separator == SPACES:
        return lines.to_frame("record").with_columns(span=1, cells=record.str.extract_all(_WORD)), rest
    if '"' in block and not _quotes_are_idle(lines, separator):
        rows, rest = _quoted(lines.to_list(), separator)
    else:
        bare = record.str.replace_all('"', "", literal=True) if '"' in block else record
        rows = lines.to_frame("record").with_columns(span=1, cells=bare.str.split(separator))
    return (_with_single_quotes(rows, separator, width) if "'" in block else rows), rest


def _quotes_are_idle(lines: pl.Series, separator: str) -> bool:
    """Whether all quotes stand around whole cells that need none, as in most files from R and from loggers."""
    mark = f"\\U{ord(separator):08x}"
    cell = f'(?:"[^"{mark}]*"|[^"{mark}]*)'
    return lines.str.contains(f"^{cell}(?:{mark}{cell})*$").all()


def _quoted(lines: list[str], separator: str) -> tuple[pl.DataFrame, str]:
    # An empty line is added, which is a record of its own unless a quote is open.
    cells = reader((line + "\n" for line in (*lines, "")), separator)
    joined, ends = [], [0]
    for row in cells:
        joined.append(_JOINT.join(row))
        ends.append(cells.line_num)
    spans = np.diff(ends[:-1])
    rest = "".join(line + "\n" for line in lines[ends[-2] :])
    if len(ends) - 2 < len(lines):
        lines = ["\n".join(lines[start:end]) for start, end in itertools.pairwise(ends[:-1])]
    records = pl.Series(lines, dtype=pl.String)
    mark = f"\\U{ord(separator):08x}"
    partly = rf'(?:^|{mark}) *({_QUOTED} *[^"\s{mark}][^{mark}\n]*)'
    for row in records.str.contains(partly).arg_true():
        joined[row] = _JOINT.join(_as_written(joined[row].split(_JOINT), re.findall(partly, lines[row]), separator))
    split = pl.Series(joined[:-1], dtype=pl.String).str.split(_JOINT)
    return pl.DataFrame({"record": records, "span": spans, "cells": split}), rest


def _as_written(cells: list[str], partly_quoted: list[str], separator: str) -> Iterator[str]:
    """`csv` drops the quotes of a cell that only starts with some, and so would make 415 of "41"5."""
    written = {next(reader([cell], separator))[0]: cell for cell in partly_quoted}
    return (written.get(cell, cell) for cell in cells)


def _with_single_quotes(rows: pl.DataFrame, separator: str, width: int) -> pl.DataFrame:
    """An apostrophe is mostly just that, so it quotes a separator only where a row would have too many cells."""
    suspect = (rows["span"] == 1) & rows["record"].str.contains("'", literal=True)
    wide = (suspect & (rows["cells"].list.len() > width)).arg_true()
    again = [_JOINT.join(split_line(record, separator)) for record in rows["record"].gather(wide)]
    cells = pl.repeat(None, len(rows), dtype=pl.String, eager=True).scatter(wide, again).str.split(_JOINT)
    return rows.with_columns(cells=pl.when(cells.list.len() >= width).then(cells).otherwise("cells"))
