from pathlib import Path

import polars as pl
import pytest
from fleet_examples import SENSORS, assert_same, csv_text, json_lines, readings
from scenario_texts import drifting

FILE, STATE, AHEAD = ("--data", "data.csv"), ("--state", "state.db"), ("--forecast", "3", "--every", "2")
ROWS = readings(30, sensors=3)


@pytest.fixture(autouse=True)
def _files(tmp_path):
    (tmp_path / "model.toml").write_text(SENSORS)
    (tmp_path / "data.csv").write_text(csv_text(ROWS))


def ahead(result):
    return [row for row in result.rows if row["forecast"]]


@pytest.mark.parametrize("options", [(), ("--latest",), ("--belief", "grid", "--latest")])
def test_a_state_forecasts_every_key_and_stores_none_of_it(command, options):
    plain = command(*FILE, *AHEAD, *options)
    assert_same(command(*FILE, *STATE, *AHEAD, *options).rows, plain.rows)
    assert_same(ahead(command(*FILE, *STATE, *AHEAD, *options)), ahead(plain))
    options = (*options, "--latest")
    assert_same(command(*FILE, *STATE, *options).rows, command(*FILE, *options).rows)


def test_every_may_be_a_fraction(command):
    Path("model.toml").write_text(drifting(data='time = "t"'))
    Path("data.csv").write_text("t,y\n2024-01-01,1\n")
    rows = ahead(command(*FILE, "--forecast", "48", "--every", "1/48"))
    assert (rows[0]["time"], rows[-1]["time"]) == ("2024-01-01T00:30:00", "2024-01-02")
    assert [command(*FILE, "--forecast", "1", "--every", text).code for text in ("1/0", "1/", "soon")] == [2] * 3


@pytest.mark.parametrize("options", [(), ("--latest",), STATE])
def test_a_stream_is_forecast_when_it_ends(command, options):
    result = command("--data", "-", *AHEAD, *options, stdin=json_lines(ROWS))
    assert_same(ahead(result), ahead(command(*FILE, *AHEAD)))


@pytest.mark.parametrize("source", [FILE, (*FILE, *STATE), ("--data", "-")])
def test_an_alert_in_the_forecast_is_told_but_sets_no_exit_code(command, source):
    Path("model.toml").write_text(drifting(more='[[alert]]\nname = "vague"\nwhen = "x_sd > 2"'))
    Path("data.csv").write_text("y\n1\n")
    result = command(*source, *AHEAD, "--fail-on-alert", stdin="y\n1\n", form="table")
    assert result.code == 0
    assert "after 1 row:" in result.out
    assert "alert vague: not raised" in result.out
    assert "alert vague: would be raised at step 5" in result.out


@pytest.mark.parametrize("source", [FILE, (*FILE, *STATE), ("--data", "-")])
def test_each_key_s_alert_is_told_from_how_it_stands(command, source):
    alert = '[[alert]]\nname = "a"\nwhen = "step == up"\nclear = "step > down"'
    Path("model.toml").write_text(drifting(data='key = "k"', more=alert))
    Path("data.csv").write_text(rows := "k,y,up,down\nz,1,1,4\n9,1,3,9\n10,1,1,9\nb,1,99,9\n")
    words = " ".join(command(*source, *AHEAD, stdin=rows, form="table").out.split())
    assert words.endswith("alert a: would be raised for 1: 9; would clear for 1: z; would stay raised for 1: 10")


@pytest.mark.parametrize("source", [FILE, ("--data", "-")])
@pytest.mark.parametrize(("name", "read"), [("o.csv", pl.read_csv), ("o.parquet", pl.read_parquet)])
def test_files_have_the_column(command, source, name, read):
    assert command(*source, *AHEAD, "--output", name, stdin=json_lines(ROWS), form="").code == 0
    assert read(name).columns == list(command(*FILE, *AHEAD).rows[0])
    assert read(name)["forecast"].sum() == 9


def test_a_report_of_a_state_has_the_forecast(command):
    assert command(*FILE, *STATE, *AHEAD, "--report", "page.html").code == 0
    assert "the forecast of the next" in Path("page.html").read_text(encoding="utf-8")
