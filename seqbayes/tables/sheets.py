"""A workbook's sheets as rows of plain values.

openpyxl reads xlsx. It gives number formats, error cells and merged cells, and holds only the cells that are there.
fastexcel gives the bare values of the other kinds of workbook, and of an xlsx file that openpyxl finds fault with.
"""

import datetime
import io
import itertools
import operator
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import attrs

from seqbayes.tables.numbers import RELATIONS, is_non_detect

Row = tuple[int, dict[int, Any]]
"""A row's number, and its cells by column. Both count from 1."""

_TOKEN = re.compile(r'"([^"]*)"|\\(.)|\[[^\]]*\]|[_*].|((?i:general)|@|[0#?][0#?.,]*(?:[eE][-+]0+)?|\.[0#?]+)|(.)')
_SECTION = re.compile(r'(?:^|;)((?:"[^"]*"|[\\_*].|[^;])*)')
_ESCAPE = re.compile("_x(00[01][0-9A-F]|005F)_")  # A line break, mostly.
_IDLE_PART = re.compile(r"^(\d{4}-\d\d-\d\d) 00:00:00$|^1899-12-3[01] ")
_TESTS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "=": operator.eq, "<>": operator.ne}
_DIGITS = "\0"


class Merge(NamedTuple):
    left: int
    top: int
    right: int
    bottom: int


class Bound(NamedTuple):
    """A number that its format shows with a sign, such as <."""

    sign: str
    limit: float


@attrs.frozen
class Sheet:
    title: str
    visible: bool
    rows: Iterator[Row]
    merges: Callable[[], list[Merge]] = list
    """These are known once all the rows have been read."""


def xlsx_sheets(content: bytes) -> list[Sheet]:
    # The loader is run in parts: as a whole it fills each merged range with cells, or else does not give the ranges.
    from openpyxl.reader.excel import ExcelReader
    from openpyxl.styles.numbers import BUILTIN_FORMATS_MAX_SIZE
    from openpyxl.styles.stylesheet import Stylesheet
    from openpyxl.worksheet._reader import WorkSheetParser
    from openpyxl.xml.functions import fromstring

    book = ExcelReader(io.BytesIO(content), read_only=True, data_only=True, keep_links=False)
    book.read_manifest()
    book.read_strings()
    book.read_workbook()
    styled = "xl/styles.xml" in book.valid_files
    styles = Stylesheet.from_tree(fromstring(book.archive.read("xl/styles.xml"))) if styled else Stylesheet()
    custom = dict(enumerate(styles.number_formats, BUILTIN_FORMATS_MAX_SIZE))
    formats = {at: custom[style.numFmtId] for at, style in enumerate(styles.cell_styles) if style.numFmtId in custom}
    formats = {at: form for at, form in formats.items() if re.search(r'["\\<>≤≥⩽⩾]', form)}
    dates = book.wb.epoch, styles.date_formats, styles.timedelta_formats

    def row(number: int, cells: list[dict[str, Any]]) -> Row:
        filled = (cell for cell in cells if cell["value"] is not None)
        return number, {cell["column"]: _shown(cell["value"], formats.get(cell["style_id"])) for cell in filled}

    def sheet(title: str, state: str, path: str) -> Sheet:
        parser = WorkSheetParser(book.archive.open(path), book.shared_strings, book.data_only, *dates)

        def merges() -> list[Merge]:
            return [Merge(*each.bounds) for each in getattr(parser.merged_cells, "mergeCell", ())]

        return Sheet(title, state == "visible", itertools.starmap(row, parser.parse()), merges)

    return [sheet(each.name, each.state, link.target) for each, link in book.parser.find_sheets()]


def other_sheets(content: bytes) -> list[Sheet]:
    import fastexcel

    book = fastexcel.read_excel(content)

    def sheet(title: str) -> Sheet:
        # Without skip_rows=0, empty rows at the top are dropped and the row numbers shift.
        kinds: tuple[Any, ...] = ("string", "float", "boolean")
        readings = [book.load_sheet(title, header_row=None, skip_rows=0, dtypes=kind) for kind in kinds]
        lines = zip(*(reading.to_polars().iter_rows() for reading in readings), strict=True)
        cells = (
            {at: _typed(*cell) for at, cell in enumerate(zip(*line, strict=True), 1) if cell[0] is not None}
            for line in lines
        )
        return Sheet(title, readings[0].visible == "visible", enumerate(cells, 1))

    return [sheet(title) for title in book.sheet_names]


def _typed(text: str, number: float | None, truth: bool | None) -> Any:
    """As text, numbers lose digits; as floats, text is parsed; only numbers and logical cells have a truth value."""
    return number if truth is not None and text not in ("true", "false") else _moment(text)


def _moment(text: str) -> str:
    """A date without its midnight, and a time of day without the date from which a spreadsheet counts."""
    return _IDLE_PART.sub(r"\1", text) if " " in text else text


def _shown(value: Any, form: str | None) -> Any:
    """A cell as text, a float or a `Bound`."""
    if form is None and type(value) in (int, float):  # most cells
        return float(value)
    if isinstance(value, str):
        value = _ESCAPE.sub(lambda code: chr(int(code[1], 16)), value)
        shown = _displayed(next((part for part in _SECTION.findall(form) if "@" in part), "")) if form else ""
        return shown.replace(_DIGITS, value) if shown and _is_censored(shown) else _moment(value)
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, datetime.timedelta):  # hours and minutes that may pass 24
        minutes, seconds = divmod(value.total_seconds(), 60)
        return f"{minutes // 60:02.0f}:{minutes % 60:02.0f}:{seconds:06.3f}".removesuffix(".000")
    if isinstance(value, datetime.date | datetime.time):
        return _moment(str(value).removesuffix("000"))
    if form is None or not _is_censored(shown := _displayed(_section(form, value))):
        return float(value)
    if _DIGITS not in shown:
        return shown
    sign = next((sign for sign in sorted(RELATIONS, key=len, reverse=True) if shown.startswith(sign)), "<")
    # A section of its own shows a negative number with no minus, unless it has one written in.
    unsigned = "-" not in shown and ("[<0]" in form or _section(form, value) != _SECTION.findall(form)[0])
    return Bound(sign, float(abs(value) if unsigned else value))


def _section(form: str, value: float) -> str:
    """The part of a number format that applies: by its conditions, or else positive, negative and zero in turn."""
    sections: list[str] = [section for section in _SECTION.findall(form)[:3] if "@" not in section] or [""]
    usual = [(">" if len(sections) > 2 else ">=", "0"), ("<", "0")][: len(sections) - 1]
    for at, section in enumerate(sections):
        stated = re.findall(r"\[(<=|>=|<>|[<>=]) *(-?\d*\.?\d+(?:[eE][-+]?\d+)?)\]", section)
        if all(_TESTS[sign](value, float(limit)) for sign, limit in (stated or usual[at : at + 1])):
            return section
    return sections[-1] if not stated else ""


def _displayed(section: str) -> str:
    """What a part of a number format shows, with a mark where the digits go."""
    return "".join(
        text or escaped or other or _DIGITS * bool(digits) for text, escaped, digits, other in _TOKEN.findall(section)
    ).strip()


def _is_censored(shown: str) -> bool:
    return shown.startswith(tuple(RELATIONS)) or is_non_detect(shown.replace(_DIGITS, "1"))
