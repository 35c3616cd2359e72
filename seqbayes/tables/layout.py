"""The layout of a text file. The separator is whichever one splits some line into the names that the job needs."""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence

from seqbayes.tables.header import HEADER_ROWS, Candidate, Wanted

SEPARATORS = (",", ";", "\t", "|")
SPACES = " "
LONGEST_ROW = 1_000_000
"""In characters: far above any real row, and a bound on what a stream or an unclosed quote can pile up."""

_HEADER_LINES = 10  # A spreadsheet's header cells may hold line breaks.


def top_lines(text: str) -> list[str]:
    return [line[0] for line in itertools.islice(re.finditer(r".*\n", text), HEADER_ROWS)]


def candidates(head: Sequence[str], separators: Sequence[str] = SEPARATORS) -> Iterator[Candidate]:
    """Each line, split in each way that it could be. `where` is the separator, the header's last line and its text."""
    stated = re.fullmatch(r'(?i)"?sep=(.)"?[,;\t]*\s*', head[0]) if head else None
    if stated and stated[1] != '"':
        separators = [stated[1]]
    for row, line in enumerate(head):
        if (stated and row == 0) or len(line) > LONGEST_ROW:
            continue
        commented = line.startswith("#")
        # In a file of one column a comma is a decimal mark, so the separator is taken to be something else.
        for separator in [mark for mark in separators if stated or mark in line or line.count('"') % 2] or ["\t"]:
            lines = head[row : row + _HEADER_LINES]
            rows = csv.reader(lines, delimiter=separator, skipinitialspace=True)
            try:
                names = [name.strip() for name in next(rows)]
            except csv.Error:
                continue
            where = (separator, row + rows.line_num, line[:-1])
            yield Candidate(row, names, where, commented and names[0] != "#" and line[1] in " #")
            if commented:
                yield Candidate(row, [names[0].lstrip("# "), *names[1:]], where, commented=True)


def find_header(head: Sequence[str], wanted: Wanted) -> Candidate | None:
    return wanted.find_header(candidates(head))


def find_spaced_header(head: Sequence[str], wanted: Wanted) -> Candidate | None:
    """Columns set apart by spaces. Any sentence looks like that, so the next row must line up with it."""
    rows = [(row, re.findall(r'"[^"]*"|\S+', line.lstrip("# "))) for row, line in enumerate(head) if line.strip()]
    return wanted.find_header(
        Candidate(
            row, [name.strip('"') for name in names], (SPACES, row + 1, head[row][:-1]), head[row].startswith("#")
        )
        for (row, names), (_, below) in itertools.pairwise(rows)
        if len(names) == len(below) and not any(mark in head[row] for mark in ",;|")
    )
