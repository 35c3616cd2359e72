import csv
import io
import json
import zipfile
from pathlib import Path

import polars as pl
import pytest

from seqbayes.errors import DataError
from seqbayes.tables import atomic_output, check_output, format_of, write_table

FRAME = pl.DataFrame({"=key": ["=1+1", "-2", " @a", "-2+3", None], "y": [-1 / 3, 1e-300, 0.1 + 0.2, 1e22, 5e-324]})


def test_csv_keeps_every_digit_and_runs_no_formula():
    out = io.StringIO()
    write_table(FRAME.head(2), out, "csv")
    write_table(FRAME.tail(3).cast({"=key": pl.Categorical}), out, "csv", header=False)
    header, *rows = csv.reader(io.StringIO(out.getvalue()))
    assert header == ["'=key", "y"]
    assert [row[0] for row in rows] == ["'=1+1", "-2", "' @a", "'-2+3", ""]
    assert [float(row[1]) for row in rows] == FRAME["y"].to_list()


def test_other_formats_keep_text_as_it_is(tmp_path):
    for path in (tmp_path / "a.jsonl", tmp_path / "a.PARQUET"):
        write_table(FRAME, path, format_of(path))
    assert list(map(json.loads, (tmp_path / "a.jsonl").read_text().splitlines())) == FRAME.to_dicts()
    assert pl.read_parquet(tmp_path / "a.PARQUET").equals(FRAME)


def test_a_workbook_holds_numbers_as_numbers_and_text_as_text(tmp_path):
    texts = ["=1+1", "{=A1}", "007", "mailto:a", "<r>&</r>", " a\nb ", "TRUE", None]
    numbers = [-1 / 3, 1e-300, 1e22, None, 0, 1, 2, 3]
    frame = pl.DataFrame({"=key": texts, "y": numbers, "high": [True, False, None, True] * 2})
    write_table(frame, path := tmp_path / "a.xlsx", format_of(path))
    assert pl.read_excel(path).to_dict(as_series=False) == frame.to_dict(as_series=False)
    sheet = zipfile.ZipFile(path).read("xl/worksheets/sheet1.xml")
    assert b"</f>" not in sheet
    assert b"hyperlink" not in sheet


@pytest.mark.parametrize("columns", [{"a": ["x" * 32_768]}, dict.fromkeys(map(str, range(16_385)), 1)])
def test_a_workbook_is_never_cut_short(tmp_path, columns):
    with pytest.raises(DataError, match=r"32,767|16,384"):
        write_table(pl.DataFrame(columns), tmp_path / "a.xlsx", "xlsx")


def test_a_format_that_cannot_be_written_is_refused():
    with pytest.raises(DataError, match=r"\.csv, \.jsonl, \.parquet or \.xlsx"):
        format_of(Path("out.xls"))
    with pytest.raises(DataError, match="--output"):
        write_table(FRAME, io.StringIO(), "parquet")


def test_output_is_whole_or_absent(tmp_path):
    path = tmp_path / "out.csv"
    path.write_text("old")
    path.chmod(0o640)
    with pytest.raises(KeyboardInterrupt), atomic_output(path, []) as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert path.read_text() == "old"
    with atomic_output(path, []) as draft:
        draft.write_text("new")
    assert (path.read_text(), path.stat().st_mode & 0o777, list(tmp_path.iterdir())) == ("new", 0o640, [path])


@pytest.mark.parametrize(
    ("name", "words"),
    [("data.csv", "input"), ("soft.csv", "input"), ("hard.csv", "input"), (".", "folder"), ("no/out.csv", "exist")],
)
def test_an_input_or_a_bad_place_is_refused(tmp_path, name, words):
    data = tmp_path / "data.csv"
    data.write_text("y\n1\n")
    (tmp_path / "soft.csv").symlink_to(data)
    (tmp_path / "hard.csv").hardlink_to(data)
    with pytest.raises(DataError, match=words):
        check_output(tmp_path / name, [data])
