"""Rows of units under a header.

A first row of words may as well be results, such as ND or a slip of the hand, which must not be lost. So a row counts
as units only if it holds no value, and a unit that is known or in brackets stands above a column of values.
"""

import itertools
import re
from collections.abc import Sequence

from seqbayes.errors import shorten
from seqbayes.tables.header import folded
from seqbayes.tables.numbers import is_non_detect
from seqbayes.tables.options import BLANK_WORDS, ReadOptions

MOST_UNIT_ROWS = 3
SAMPLE_ROWS = 200
"""The first rows, which are asked what their columns hold."""

_SYMBOLS = r"[pnuµμmcdhkKMG]?(?:m|g|s|l|L|Pa|N|J|W|Wh|V|A|Hz|S|Sv|Bq|Ci|Gy|mol|eq|bar|rad|Ω|ε)|[hdtCFK%‰°º]|[°º] ?[CF]"
_WORDS = (
    r"(?:milli|micro|centi|kilo)?(?:second|sec|met(?:er|re)|gram|lit(?:er|re)|volt|amp|watt|ohm|strain|bar)|minute|min"
    r"|mn|hour|hr|day|dy|week|month|mo|year|yr|deg(?:ree)?[ _]?[cfkt]?|celsius|fahrenheit|kelvin|north|east|percent|pct"
    r"|[kmgh]pa|ml|pp[mbt]v?|psi|ksi|psf|kip|lbf?|ton|tonne|in|inch|inches|ft|feet|mi|mile|nmi|mph|kph|kt|knot|gal|cfs"
    r"|gpm|mgd|ntu|fnu|psu|su|cfu|mpn|db|dba|rpm|cycle|count|veh|rh|unit|unitless|utc|gmt|(?:yy|dd|hh|ss|mm)+"
    r"|date|time|ph|s\.u|mmhg|inhg|knm|vehicle|usd|eur|gbp"
    r"|ts|rn|smp|avg|max|tot|std|wvc"  # A Campbell logger's names for its stamps, and for how it sums up.
)
_TERM = rf"(?:{_SYMBOLS}|(?i:(?:{_WORDS})s?))(?:\^?-?[1-4]|[⁻¹²³]+)?"
_UNIT = re.compile(
    rf"(?:1/)?{_TERM}(?:[-/.:·*_ ]+(?:per |100 ?)?{_TERM}){{0,6}}\.?|{_TERM}/{_TERM} .*|[(\[].*[)\]]|#\s*[a-z(\[].*"
)
_VALUE = re.compile(r"[-+\u2212<>=≤≥\s]*[$€£]?[.,]?\d.*|[(\[][-+<>=\s\d.,]*\d\s*[)\]]|[A-Za-z]{3,9}\.?[-, ]+\d\d.*")


def is_value(cell: str) -> bool:
    """Whether a cell looks like a number, a bound, a date or a non-detect, readable or not."""
    return bool(_VALUE.fullmatch(cell) and not re.match(r"1/[^\W\d]|10\^", cell)) or any(
        map(is_non_detect, (cell, cell.strip("()[]")))
    )


def without_labels(rows: list[list[str]], header: Sequence[str], options: ReadOptions) -> list[list[str]]:
    """The rows with NA for each of the top ones' words that the job takes for data, and that are no sign of units."""

    def is_label(cell: str, column: str) -> bool:
        labels, is_key = options.labels_in(column), folded(column) in map(folded, options.keys)
        is_grade = bool(labels) and len(cell) == 1 and cell.isalpha()
        return not is_value(cell) and (is_key or is_grade or folded(cell) in map(folded, (*labels, *options.missing)))

    top = [
        [
            "NA" if cell and is_label(cell, column) else cell
            for cell, column in itertools.zip_longest(row, header, fillvalue="")
        ]
        for row in rows[:MOST_UNIT_ROWS]
    ]
    return top + rows[MOST_UNIT_ROWS:]


def may_be_units(row: Sequence[str]) -> bool:
    return not any(map(is_value, row)) and any(_units_in(row))


def _units_in(row: Sequence[str]) -> list[bool]:
    if {*row} == {"", "-"}:  # a dash says that there is no unit, where no other cell makes it a result
        return [cell == "-" for cell in row]
    return [len(cell) < 100 and cell not in BLANK_WORDS and bool(_UNIT.fullmatch(cell)) for cell in row]


def count_unit_rows(rows: Sequence[Sequence[str]], aligned: bool = True) -> int:
    """How many of the first rows are units. Rows are not `aligned` if they leave out their blank cells."""
    top = list(itertools.takewhile(may_be_units, rows[:MOST_UNIT_ROWS]))
    if not top:
        return 0
    columns = [
        [cell for cell in cells if cell not in ("", *BLANK_WORDS)]
        for cells in itertools.zip_longest(*rows[len(top) :], fillvalue="")
    ]
    numeric = [2 * sum(map(is_value, cells)) > len(cells) for cells in columns]

    def heads_values(row: Sequence[str]) -> bool:
        return any(itertools.compress(_units_in(row), numeric)) if aligned else any(numeric)

    return len(list(itertools.takewhile(heads_values, top)))


def skipped_units(place: str, row: Sequence[str]) -> str:
    shown = ", ".join(filter(None, row))
    return f'{place}: "{shorten(shown)}" was taken for units, and skipped.'
