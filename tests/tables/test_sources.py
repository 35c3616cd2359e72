import datetime
import decimal
import gzip
import io
import zipfile

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xlsxwriter
from numpy.testing import assert_array_equal

from seqbayes.errors import DataError
from seqbayes.tables import MissingColumnError, ReadOptions, read_table

DAYS = [datetime.date(2024, 2, 1), datetime.date(2024, 2, 2), datetime.date(2024, 2, 3)]
RESULTS = {"T": DAYS, "y": [1e-9 / 3, None, 1.234], "id": [7, 8, 9]}


def workbook(finish=lambda book, sheet: None, **sheets):
    content = io.BytesIO()
    with xlsxwriter.Workbook(content, {"default_date_format": "mm/dd/yy", "nan_inf_to_errors": True}) as book:
        for title, rows in sheets.items():
            sheet = book.add_worksheet(title)
            for number, row in enumerate(rows):
                sheet.write_row(number, 1, row)
        finish(book, sheet)
    return content.getvalue()


def check(table):
    assert_array_equal(table["t"].times(), np.array(DAYS, "datetime64[us]"))
    np.testing.assert_allclose(table["y"].numbers, [1e-9 / 3, np.nan, 1.234], rtol=1e-15)
    assert table["y"].blank.tolist() == [False, True, False]
    assert table["id"].labels()[1] == ("7", "8", "9")
    assert table["t"].cell(0) == "2024-02-01"


@pytest.mark.parametrize(
    "source",
    [
        pl.DataFrame(RESULTS),
        pl.LazyFrame(RESULTS).with_columns(pl.col("id").cast(pl.String).cast(pl.Categorical)),
        pl.DataFrame(RESULTS).with_columns(
            pl.col("T").cast(pl.Datetime("ns", "UTC")).dt.convert_time_zone("Asia/Tokyo"), pl.col("id").cast(float)
        ),
        pd.DataFrame(RESULTS),
        pd.DataFrame(RESULTS).convert_dtypes(),
        pd.DataFrame(RESULTS).astype({"T": "datetime64[s]", "id": "category"}).set_index("T").tz_localize("UTC"),
        [{"t": DAYS[0], "y": 1e-9 / 3, "id": 7}, {"T": "2024-02-02", "id": "8"}, {"t": DAYS[2], "y": 1.234, "id": 9}],
    ],
)
def test_frames_and_rows(source):
    check(read_table(source, ["t", "y", "id"], ReadOptions()))


@pytest.mark.parametrize("write", [pl.DataFrame.write_parquet, pl.DataFrame.write_ndjson, pl.DataFrame.write_csv])
def test_a_file_is_known_by_its_content(read, write):
    content = io.BytesIO()
    write(pl.DataFrame(RESULTS), content)
    check(read(content.getvalue(), ["t", "y", "id"]))
    check(read(gzip.compress(content.getvalue()), ["t", "y", "id"]))


def test_numbers_in_a_long_frame_are_not_copied():
    frame = pl.DataFrame({"y": np.arange(20_000.0)})
    assert np.shares_memory(read_table(frame, ["y"], ReadOptions())["y"].numbers, frame["y"].to_numpy())


@pytest.mark.parametrize(
    ("values", "numbers"),
    [
        ([True, None], [1, np.nan]),
        ([decimal.Decimal("1.25"), None], [1.25, np.nan]),
        ([float("inf"), float("nan")], [np.nan, np.nan]),
        ([None, None], [np.nan, np.nan]),
        ([[1], None], [np.nan, np.nan]),
        ([datetime.timedelta(1), None], [np.nan, np.nan]),
        ([DAYS[0], None], [np.nan, np.nan]),
    ],
)
def test_every_type_of_column(values, numbers):
    cells = read_table(pl.DataFrame({"y": values}), ["y"], ReadOptions(missing=["-999"]))["y"]
    assert_array_equal(cells.numbers, numbers)
    assert cells.blank.tolist() == [values[0] is None, True]
    assert_array_equal(cells.labels()[0] < 0, cells.blank)


@pytest.mark.parametrize(
    "frame",
    [
        pl.DataFrame({"y": [0.1, None]}, {"y": pl.Float32}),
        pl.DataFrame({"y": [decimal.Decimal("0.1"), None]}, {"y": pl.Decimal(38, 30)}),
        pd.DataFrame({"y": [0.1, None]}, dtype="float32"),
        pd.DataFrame({"y": [0.1, None]}, dtype="Float32"),
        [{"y": np.float32(0.1)}, {}],
    ],
)
def test_a_number_of_another_precision_is_what_it_shows(frame):
    cells = read_table(frame, ["y"], ReadOptions())["y"]
    assert_array_equal(cells.numbers, [0.1, np.nan])
    assert cells.cell(0) == "0.1"


@pytest.mark.parametrize(
    ("keys", "texts"),
    [
        (["Genève".encode(), b"b\0\0"], ("Genève", "b")),
        ([b"\0\1", b"\1\0", b"\xff"], ("0001", "0100", "ff")),
        (
            [*map(decimal.Decimal, ["900000000000000001.5", "900000000000000002.5", "70"])],
            ("900000000000000001.5", "900000000000000002.5", "70"),
        ),
    ],
)
def test_binary_and_decimal_keys_keep_their_text(keys, texts):
    assert read_table(pl.DataFrame({"key": keys}), ["key"], ReadOptions())["key"].labels()[1] == texts


def test_a_workbook_behind_a_cover_sheet(read):
    rows = list(zip(*RESULTS.values(), strict=True))
    content = workbook(Cover=[["y"]], Empty=[], Results=[[], ["Plant 2"], list(RESULTS), rows[0], [], *rows[1:]])
    table = read(content, ["t", "y", "id"])
    check(table)
    assert table.place(1, "y") == 'data.csv, sheet "Results", row 6, column "y"'
    assert len(read(content, ["y"])) == 3


def test_a_sheets_text_follows_its_clues_and_its_numbers_stay_numbers(read):
    table = read(workbook(A=[["t", "y"], ["007", "2,5"], ["7", 1.234], [1e-12, "1.234"], [7, "<0,5"]]))
    assert table["t"].text().to_list() == ["007", "7", "1e-12", "7"]
    assert table["y"].numbers.tolist() == [2.5, 1.234, 1234, 0.5]


@pytest.mark.parametrize(
    ("value", "form", "text", "number"),
    [
        (0.5, '"<"0.0', "<0.5", 0.5),
        (5, r"\>\ General", ">5", 5),
        (1.234, '[Red]"≤ "#,##0.000" mg/L"', "≤1.234", 1.234),
        (0.5, '0.0" U"', "<0.5", 0.5),
        (0.5, '"ND("0.0")"', "<0.5", 0.5),
        (0.2, '[<0.5]"<0.5";0.0', "<0.5", 0.5),
        (0.7, '[<0.5]"<0.5";0.0', "0.7", 0.7),
        (0, '0.0;-0.0;"ND"', "ND", np.nan),
        (2, '0.0;-0.0;"ND"', "2", 2),
        (-0.5, '0.0;"<"0.0', "<0.5", 0.5),
        (-5, '"<"0', "<-5", -5),
        (0, '_(* #,##0_);_(* (#,##0);_(* "-"_);_(@_)', "0", 0),
        (3, '0.0" m"', "3", 3),
        ("0.5", '"<"@', "<0.5", 0.5),
        (datetime.time(6, 30), "hh:mm", "06:30:00", np.nan),
        (1, "[h]:mm", "24:00:00", np.nan),
        (float("inf"), "0", "#DIV/0!", np.nan),
    ],
)
def test_a_sheets_cell_is_what_its_format_shows(read, value, form, text, number):
    content = workbook(lambda book, sheet: sheet.write("B2", value, book.add_format({"num_format": form})), A=[["y"]])
    cells = read(content, ["y"])["y"]
    assert cells.cell(0) == text
    assert_array_equal(cells.numbers, [number])


def merged(cells, value):
    rows = [["site", "t", "y"], ["a", 1, 5], ["b", 2, 6], ["c", 3, 7]]
    return workbook(lambda book, sheet: sheet.merge_range(cells, value, book.add_format()), A=rows)


def test_a_merged_cell_holds_for_all_its_rows(read):
    assert read(merged("B2:B3", "north"), ["site", "y"])["site"].text().to_list() == ["north", "north", "c"]
    assert read(merged("C3:C4", 9))["t"].numbers.tolist() == [1, 9, 9]
    assert read(merged("C3:D3", "not sampled"))["y"].blank.tolist() == [False, True, False]


@pytest.mark.parametrize("cells", ["D2:D3", "C2:D2"])
def test_a_merged_result_is_neither_doubled_nor_lost(read, cells):
    with pytest.raises(DataError, match=r'row 2, column "y".*merged'):
        read(merged(cells, "<1"), observed=("y",))


def test_a_stray_cell_far_away_is_no_row(read):
    content = workbook(lambda _, sheet: sheet.write("XFD1000000", "x"), A=[["t", "y"], [1, 2]])
    assert read(content).lines.tolist() == [2]


def test_a_sheet_may_have_units_and_a_first_column_with_no_header(read):
    content = workbook(lambda _, sheet: sheet.write("A1", "Lab"), A=[[], [None, "y"], [None, "MPa"], [DAYS[0], 2]])
    table = read(content, ["", "y"])
    assert (table.lines.tolist(), table[""].cell(0)) == ([4], "2024-02-01")
    assert "row 3" in table.notes[0]


def test_the_values_of_another_kind_of_workbook_are_read_with_a_note(read):
    spaces = (
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"' for name in ("office", "table", "text")
    )
    rows = (
        '<table:table-cell office:value-type="string"><text:p>y</text:p></table:table-cell>',
        '<table:table-cell office:value-type="float" office:value="1.234"/>',
    )
    table = "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
    with zipfile.ZipFile(content := io.BytesIO(), "w") as ods:
        ods.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        ods.writestr("META-INF/manifest.xml", "<manifest/>")
        ods.writestr(
            "content.xml",
            f"<office:document-content {' '.join(spaces)}><office:body><office:spreadsheet>"
            f'<table:table table:name="A">{table}</table:table>'
            "</office:spreadsheet></office:body></office:document-content>",
        )
    table = read(content.getvalue(), ["y"], decimal=",")
    assert table["y"].numbers.tolist() == [1.234]
    assert "Only the values" in table.notes[0]


def test_a_pandas_index_with_no_name_is_a_first_column_with_no_header():
    assert read_table(pd.DataFrame({"y": [1]}, ["a"]), [""], ReadOptions())[""].cell(0) == "a"


def test_a_pandas_frame_may_be_edited_once_it_has_been_read():
    frame = pd.DataFrame({"y": np.ones(20_000)})
    numbers = read_table(frame, ["y"], ReadOptions())["y"].numbers
    frame.loc[:, "y"] = 0.0
    assert numbers.all()


def test_a_sheets_total_is_not_a_result(read):
    with pytest.raises(DataError, match=r"row 4.*summary"):
        read(workbook(A=[["id", "y"], ["a", 1], ["b", 2], ["Total", 3]]), ["y"])


def test_rival_sheets_are_asked_about(read):
    content = workbook(North=[["t", "y"], [1, 2]], South=[["t", "y"], [1, 3]])
    with pytest.raises(DataError, match=r'"North", "South".*data\.sheet'):
        read(content)
    assert read(content, sheet="south")["y"].cell(0) == read(content, sheet=2)["y"].cell(0) == "3"
    with pytest.raises(DataError, match='Did you mean "South"'):
        read(content, sheet="Suoth")
    with pytest.raises(MissingColumnError):
        read(content, ["z"])


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"PK\x03\x04 cut off", "workbook"),
        (b"PAR1\x15 cut off", "Parquet"),
        (b'{"t": 1, "y": 1}\n\n{"t": 2,\n', "line 3.*not a JSON object"),
        (b'{"t": 1, "y": 1}\n[2, 3]\n', "line 2.*not a JSON object"),
        (b'{"t": 1, "y": ' + b"[" * 100_000 + b"\n", "line 1.*not a JSON object"),
    ],
    ids=range(5),
)
def test_a_damaged_file_is_named(read, content, words):
    with pytest.raises(DataError, match=words):
        read(content)
