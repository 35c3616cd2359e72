"""Results as a workbook of one sheet: numbers as numbers, and text as text, never as a formula or a link."""

import io
import tempfile
from pathlib import Path
from typing import Any

import polars as pl

from seqbayes.errors import DataError, shorten

MOST_ROWS, _MOST_COLUMNS, _MOST_CHARACTERS = 2**20 - 1, 2**14, 2**15 - 1  # Excel's limits, less the header
_NARROWEST, _WIDEST, _FILTER_BUTTON = 12, 60, 3  # in characters


def write_workbook(frame: pl.DataFrame, path: Path) -> None:
    """The frame must have no more than `MOST_ROWS` rows."""
    import xlsxwriter

    if frame.width > _MOST_COLUMNS:
        raise _too_large(f"the results have {frame.width:,} columns, and a sheet holds {_MOST_COLUMNS:,}")
    # Rows go to a temporary file as they come, so only the zipped workbook is ever in memory.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        book = xlsxwriter.Workbook(content := io.BytesIO(), {"constant_memory": True, "tmpdir": scratch})
        book.use_zip64()
        try:
            _fill(book.add_worksheet("Results"), frame, book.add_format({"bold": True}))
            book.close()
        except (OSError, xlsxwriter.exceptions.FileCreateError) as error:
            raise OSError(f"its draft in {Path(scratch).parent} failed ({error})") from None
    path.write_bytes(content.getbuffer())


def _fill(sheet: Any, frame: pl.DataFrame, bold: Any) -> None:
    sheet.add_write_handler(str, _write_text)
    for place, column in enumerate(frame):
        longest: Any = column.str.len_chars().max() if column.dtype == pl.String else 0
        if max(longest or 0, len(column.name)) > _MOST_CHARACTERS:
            raise _too_large(f'column "{shorten(column.name)}" has more than a cell\'s {_MOST_CHARACTERS:,} characters')
        sheet.set_column(place, place, min(max(longest or 0, len(column.name) + _FILTER_BUTTON, _NARROWEST), _WIDEST))
    sheet.freeze_panes(1, 0)
    sheet.autofilter(0, 0, frame.height, frame.width - 1)
    sheet.write_row(0, 0, frame.columns, bold)
    for number, row in enumerate(frame.iter_rows(), 1):
        sheet.write_row(number, 0, row)


def _write_text(sheet: Any, row: int, column: int, text: str, *style: Any) -> Any:
    if text.startswith("<r>"):  # older xlsxwriter takes this for its own markup, and does not escape it
        return sheet.write_rich_string(row, column, text[0], text[1], text[2:])
    return sheet.write_string(row, column, text, *style)


def _too_large(how: str) -> DataError:
    return DataError(f"a workbook cannot be written: {how}. Give --output a .csv or .parquet file.")
