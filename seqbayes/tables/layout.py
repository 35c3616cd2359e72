"""The layout of a text file. The separator is whichever one splits some line into the names that the job needs."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import attrs

from seqbayes.errors import DataError, shorten
from seqbayes.tables.header import Candidate
from seqbayes.tables.splitting import SPACES, reader, single_quotes_kept, split_line, without_escapes
from seqbayes.tables.units import MOST_UNIT_ROWS, may_be_units
from seqbayes.tables.wanted import Wanted

SEPARATORS = (",", ";", "\t", "|")
LONGEST_ROW = 1_000_000
"""In characters: far above any real row, and a bound on what a stream or an unclosed quote can pile up."""
SPLIT_NUMBER = r"(?:^|,)[-+<>= ]*\d+,\d+(?:\.\d+)? *(?:,|$)"
"""A whole number and then bare digits, as when a comma inside a number is taken for a separator."""

_HEADER_LINES = 10  # A spreadsheet's header cells may hold line breaks.
_ROW_NAME = re.compile(r'"[^"]*"[\s,;|]|(?:\d+|[^\W\d][^\t]*)\s')


class Layout(NamedTuple):
    separator: str
    last_line: int
    """Of the header."""
    header_line: str
    row_names: bool = False


def candidates(head: Sequence[str], separators: Sequence[str] = SEPARATORS) -> Iterator[Candidate]:
    """Each line, split in each way that it could be."""
    stated = re.fullmatch(r'(?i)"?sep=(.)"?[,;\t]*\s*', head[0]) if head else None
    if stated and stated[1] != '"':
        separators = [stated[1]]
    for row, line in enumerate(head):
        if (stated and row == 0) or len(line) > LONGEST_ROW:
            continue
        commented = line.startswith("#")
        # In a file of one column a comma is a decimal mark, so the separator is taken to be something else.
        for separator in [mark for mark in separators if stated or mark in line or line.count('"') % 2] or ["\t"]:
            rows = reader([single_quotes_kept(line, separator), *head[row + 1 : row + _HEADER_LINES]], separator)
            names = [_name(name) for name in next(rows)]
            where = Layout(separator, row + rows.line_num, line[:-1])
            yield Candidate(row, names, where, commented and names[0] != "#" and line[1] in " #")
            if commented:
                yield Candidate(row, [names[0].lstrip("# "), *names[1:]], where, commented=True)


def _name(cell: str) -> str:
    return re.sub(r"^'(.*)'$", r"\1", cell.strip()).strip()


def find_header(head: Sequence[str], wanted: Wanted) -> Candidate | None:
    """The header among a whole file's first lines."""
    # The column of R's row names is not in the header as written.
    named = attrs.evolve(wanted, needed=tuple(filter(None, wanted.needed)))
    if (header := wanted.find_header(candidates(head)) or named.find_header(candidates(head))) is None:
        return wanted.find_header(_spaced_candidates(head, wanted))
    ways = [header]
    if len(header.names) == 1 and header.where.header_line.startswith('"'):  # it shows no separator
        ways += [attrs.evolve(header, where=header.where._replace(separator=mark)) for mark in (SPACES, ",", ";")]
    return next(filter(None, (_with_row_names(way, head, wanted) for way in ways)), header)


def not_found(name: str, head: Sequence[str], wanted: Wanted) -> DataError:
    """The error for a whole file with no header. One set apart by spaces is no header if its rows have more cells."""
    for number, (line, below) in enumerate(itertools.pairwise(head), 2):
        words = [word.strip("\"'") for word in split_line(line.lstrip("# "), SPACES)]
        spaced = len(words) > 1 and re.search(r"\d", below) and not re.search(r"[,;|\t]", line + below)
        if spaced and not wanted.lacking(words) and len(split_line(below, SPACES)) > len(words):
            return DataError(
                f'{name}, line {number}: "{shorten(below.strip())}" has more cells than the {len(words)} names above '
                "it. Put quotes around a cell that holds a space, or name the extra column."
            )
    return wanted.not_found(name, candidates(head))


def _spaced_candidates(head: Sequence[str], wanted: Wanted) -> Iterator[Candidate]:
    """Columns set apart by spaces. Any sentence looks like that, so the rows below must line up with it."""
    rows = [(row, split_line(line.lstrip("# "), SPACES)) for row, line in enumerate(head) if line.strip()]
    for at, (row, words) in enumerate(rows):
        line, names = head[row][:-1], [_name(word.strip('"')) for word in words]
        if any(mark in line for mark in ",;|") or wanted.lacking(["", *names]):
            continue
        header = Candidate(row, names, Layout(SPACES, row + 1, line), line.startswith("#"))
        below = [cells for _, cells in rows[at + 1 : at + 2 + MOST_UNIT_ROWS]]
        if named := _with_row_names(header, head, wanted):
            yield named
        elif len(names) in map(len, [*below[:1], *itertools.islice(itertools.dropwhile(may_be_units, below), 1)]):
            yield header


def _with_row_names(header: Candidate, head: Sequence[str], wanted: Wanted) -> Candidate | None:
    """The header of a table as R writes it, if this is one: each row starts with a name, which has no heading."""
    separator, last_line, header_line, _ = header.where
    names, lines, asked = set(), [], "" in wanted.needed
    for line in (line[:-1] for line in head[last_line:] if line.strip() and not line.startswith("#")):
        cells = split_line(without_escapes(line), separator)
        if len(cells) != len(header.names) + 1 or cells[0] in names or not (asked or _ROW_NAME.match(line)):
            return None
        names.add(cells[0])
        lines.append(line)
    # An extra cell has commoner causes: a separator that ends the row, a comma in a number, or a flag with no heading.
    if not lines or (separator != SPACES and any(line.rstrip(" ").endswith(separator) for line in lines)):
        return None
    if all(line.startswith('"') for line in (header_line, *lines)):
        doubtful = separator == "," and all(re.search(SPLIT_NUMBER, line) for line in lines)
    else:
        spaced = separator == "\t" or (separator == SPACES and len(header.names) > 1)
        doubtful = not spaced or len(lines) < 2 or _start_with_data(lines, separator)
    if doubtful and not asked:
        return None
    return attrs.evolve(header, names=["", *header.names], where=header.where._replace(row_names=True))


def _start_with_data(lines: Sequence[str], separator: str) -> bool:
    """Whether unquoted rows start with years, with numbers in no order, or with names of two words."""
    firsts = [split_line(line, separator)[0] for line in lines]
    if not all(first.isdecimal() and len(first) < 10 for first in firsts):
        return separator == SPACES and all(re.match(r"[^\W\d]\S* [^\W\d]", line) for line in lines)
    numbers = list(map(int, firsts))
    return numbers != sorted(numbers) or all(1800 <= number < 2100 for number in numbers)
