"""Rows from a pipe, handed on as soon as they are whole.

Each read takes whatever has arrived, so a slow sensor gets an answer to every row and a fast pipe gets batches. Cells
follow the rules of a file, except that only the rows so far can show how numbers and dates are spelled.
"""

import difflib
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import IO

from seqbayes.errors import DataError, shorten
from seqbayes.tables.delimited import Reader
from seqbayes.tables.header import HEADER_ROWS, folded, missing_column
from seqbayes.tables.layout import LONGEST_ROW, candidates
from seqbayes.tables.options import ReadOptions
from seqbayes.tables.reading import JSON
from seqbayes.tables.records import Numbered, json_rows, read_records
from seqbayes.tables.spelling import Spelling
from seqbayes.tables.table import Table
from seqbayes.tables.text import text_blocks
from seqbayes.tables.wanted import Wanted

_READ_BYTES = 1 << 18  # Several thousand rows: enough to spread the cost of a batch, and well under LONGEST_ROW.


def _refuse(error: DataError) -> None:
    raise error


def stream_tables(
    binary_stream: IO[bytes],
    needed: Sequence[str],
    options: ReadOptions,
    *,
    optional: Sequence[str] = (),
    name: str = "standard input",
    on_torn: Callable[[str], None] = lambda message: None,
    on_malformed: Callable[[DataError], None] = _refuse,
) -> Iterator[Table]:
    """Tables of the CSV or JSON Lines rows that have arrived. `on_torn` gets a message if the last line is cut off.

    A line that is not a row goes to `on_malformed`, and is left out if that returns.
    """
    wanted = Wanted.of(needed, optional, options)
    blocks = _whole_lines(binary_stream, name, options.encoding, on_torn)
    line = 1
    for first in blocks:
        if first.strip():
            break
        line += first.count("\n")
    else:
        return
    rest = itertools.chain([first], blocks)
    if JSON.match(first):
        tables = _json_tables(rest, line, name, wanted, on_malformed)
    else:
        tables = _delimited_tables(rest, line, name, wanted, on_torn, on_malformed)
    spellings: dict[str, Spelling] = {}
    for table in filter(len, tables):
        for asked, column in table.columns.items():
            column.spelling.follow(spellings.get(asked, column.spelling))
            spellings[asked] = column.spelling
        yield table


def _whole_lines(stream: IO[bytes], name: str, encoding: str | None, on_torn: Callable[[str], None]) -> Iterator[str]:
    """Blocks of complete lines, each ending in a line feed."""
    line = 1
    for block in text_blocks(stream, name, encoding or "UTF-8", _READ_BYTES, LONGEST_ROW):
        if block.endswith("\n"):
            yield block
            line += block.count("\n")
        elif _is_whole_json(block):
            yield block + "\n"
        elif block.strip():
            on_torn(_torn(name, line, block))


def _is_whole_json(text: str) -> bool:
    """A closing brace or bracket shows that a line of JSON is all there. Nothing shows that of a line of CSV."""
    try:
        return isinstance(json.loads(text.encode()), dict | list)
    except (ValueError, RecursionError):
        return False


def _torn(name: str, line: int, text: str) -> str:
    shown = shorten(text.strip()).encode(errors="replace").decode()
    return f'{name}, line {line}: "{shown}" may be cut off, as no line break ends it, so it was left out.'


def _delimited_tables(
    blocks: Iterator[str],
    line: int,
    name: str,
    wanted: Wanted,
    on_torn: Callable[[str], None],
    on_malformed: Callable[[DataError], None],
) -> Iterator[Table]:
    head = ["\n"] * min(line - 1, HEADER_ROWS)
    header = None
    for block in blocks:
        head += [text + "\n" for text in block.split("\n")[:-1]]
        header = wanted.find_header(candidates(head[:HEADER_ROWS]))
        if (header and not header.commented) or len(head) >= HEADER_ROWS or _has_begun(head):
            break
    if header is None:
        raise wanted.not_found(name, candidates(head[:HEADER_ROWS]))
    reader = Reader(name, header, wanted)
    for block in itertools.chain(["".join(head[reader.line - 1 :])], blocks):
        yield from _good_rows(reader, block, on_malformed)
    yield reader.table(reader.feed("", last=True))
    if reader.unfinished:
        on_torn(_torn(name, reader.line, reader.unfinished))


def _has_begun(head: list[str]) -> bool:
    """Whether rows of data are flowing, so that a live feed with a misspelt header is not waited on for ever."""
    return len(head) > 5 and all(2 * sum(map(str.isdigit, line)) > sum(map(str.isalnum, line)) for line in head[-5:])


def _good_rows(reader: Reader, block: str, on_malformed: Callable[[DataError], None]) -> Iterator[Table]:
    """The rows before a malformed one are answered, as they would have been had they come more slowly."""
    before = vars(reader).copy()
    try:
        rows = reader.feed(block)
    except DataError as error:
        middle = block.rfind("\n", 0, len(block) // 2) + 1 or block.find("\n") + 1
        vars(reader).update(before)
        if middle < len(block):
            yield from _good_rows(reader, block[:middle], on_malformed)
            yield from _good_rows(reader, block[middle:], on_malformed)
        elif reader.unfinished:  # inside quotes, there is no telling where the next row begins
            raise
        else:
            on_malformed(error)
            reader.feed("\n")
    else:
        yield reader.table(rows)


def _json_tables(
    blocks: Iterator[str],
    line: int,
    name: str,
    wanted: Wanted,
    on_malformed: Callable[[DataError], None],
) -> Iterator[Table]:
    """A row may leave a key out, so a needed one is missing only if a near match stands in, or it never comes."""
    asked = {folded(column) for column in (*wanted.needed, *wanted.optional, *wanted.listed)}
    unseen = wanted.lacking([])
    known = dict.fromkeys(unseen)
    others: list[str] = []
    for block in blocks:
        lines = block.split("\n")[:-1]
        rows, fault = list[Numbered](), None
        try:
            for number, text in enumerate(lines, line):
                try:
                    rows += json_rows([text], name, number)
                except DataError as error:
                    on_malformed(error)
        except DataError as error:
            fault = error
        line += len(lines)
        table = read_records(rows, name, "line", wanted, known)
        known |= dict.fromkeys(column for column in wanted.optional if column in table)
        known |= dict.fromkeys(filter(wanted.may_unpivot, table.header[:-2]))
        if unseen and rows:
            others = list(dict.fromkeys(key for _, row in rows for key in row))
            unseen = Wanted(tuple(unseen)).lacking(others)
            others = [key for key in others if folded(key) not in asked]
            for column in unseen:
                if difflib.get_close_matches(folded(column), map(folded, others), n=1):
                    raise missing_column(name, column, others)
        yield table
        if fault:
            raise fault
    if unseen:
        raise missing_column(name, unseen[0], others)
