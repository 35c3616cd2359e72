import json
import signal
from pathlib import Path

import polars as pl
import pytest
from fleet_examples import SENSORS, assert_same, csv_text, json_lines, readings

STREAM = ("--data", "-")
READERS = {"csv": pl.read_csv, "parquet": pl.read_parquet, "xlsx": pl.read_excel}
either_way = pytest.mark.parametrize("state", [(), ("--state", "s.db")], ids=["stateless", "state"])
any_batches = pytest.mark.parametrize("cut", [list, "".join], ids=["row by row", "at once"])


@pytest.fixture(autouse=True)
def _model(tmp_path):
    (tmp_path / "model.toml").write_text(SENSORS)


@either_way
@any_batches
def test_rows_are_answered_in_their_own_order_as_a_file_would_be(command, state, cut):
    rows = readings(12)
    rows[3]["y"], rows[6]["y"] = 9, None  # the alert is raised, and then held
    Path("data.csv").write_text(csv_text(rows))
    clean = sorted(command("--data", "data.csv").rows, key=lambda row: row["time"])
    assert_same(command(*STREAM, *state, stdin=cut(json_lines([*rows, rows[4]]))).rows, clean)


@either_way
@any_batches
def test_the_rows_before_a_bad_one_are_answered(command, state, cut):
    rows = readings(9)
    rows[5]["y"] = "oops"
    done = command(*STREAM, *state, stdin=cut(json_lines(rows)))
    assert (done.code, [row["time"] for row in done.rows]) == (2, [0, 1, 2, 3, 4])
    assert "standard input, line 6" in done.err


@any_batches
@pytest.mark.parametrize(("change", "complaint"), [({"t": 1}, "is late"), ({"id": 0}, "has come before")])
def test_going_back_needs_a_state(command, cut, change, complaint):
    rows = readings(5, sensors=1)
    rows[3] |= change
    done = command(*STREAM, stdin=cut(json_lines(rows)))
    assert (done.code, len(done.rows)) == (2, 3)
    assert all(part in done.err for part in ("line 4", complaint, "--state"))


@any_batches
def test_a_late_row_can_be_skipped(command, cut):
    Path("model.toml").write_text(SENSORS + 'on_bad = "skip"')
    rows = readings(6, sensors=1)
    rows[2]["t"], rows[4]["t"] = 0, "soon"
    answered = command(*STREAM, stdin=cut(json_lines(rows))).rows
    assert [row["step"] for row in answered if row["warning"]] == [3, 5]
    without = command(*STREAM, stdin=json_lines([rows[i] for i in (0, 1, 3, 5)])).rows
    assert_same([answered[-1] | {"step": 4}], without[-1:])


@either_way
def test_a_torn_last_line_is_not_a_row(command, state):
    done = command(*STREAM, *state, "--latest", stdin="id,sensor,t,y\n1,a,1,2.5\n2,a,2,2")
    assert (done.code, done.rows[0]["step"]) == (0, 1)
    assert "line 3" in done.err


@either_way
@pytest.mark.parametrize("ending", READERS)
def test_a_stream_can_end_in_a_file(command, state, ending):
    rows = [row | {"t": row["t"] / 2} for row in readings(4)]
    assert command(*STREAM, *state, "--output", f"out.{ending}", stdin=json_lines(rows), form=None).code == 0
    assert READERS[ending](f"out.{ending}")["time"].to_list() == [0, 0.5, 1, 1.5]


@pytest.mark.parametrize(("form", "stop"), [("table", signal.SIGINT), ("csv", signal.SIGTERM)])
def test_each_row_is_answered_at_once_until_a_signal_stops_the_run(start, form, stop):
    process = start(*STREAM, "--format", form, "--state", "s.db")
    for row, line in zip(readings(3), json_lines(readings(3)), strict=True):
        process.stdin.write(line)
        process.stdin.flush()
        if not row["id"]:
            assert "x_mean" in process.stdout.readline()
        assert row["sensor"] in process.stdout.readline()
    process.send_signal(stop)
    assert (process.wait(60), process.stderr.read()) == (0, "")


def test_a_reader_that_leaves_causes_no_traceback(start):
    process = start(*STREAM, "--format", "jsonl")
    first, second = json_lines(readings(2))
    process.stdin.write(first)
    process.stdin.flush()
    assert json.loads(process.stdout.readline())["step"] == 1
    process.stdout.close()
    process.stdin.write(second)
    process.stdin.flush()
    assert (process.stderr.read(), process.wait()) == ("", 141)


@either_way
@any_batches
def test_dates_in_years_need_no_earlier_row(command, state, cut):
    Path("model.toml").write_text(SENSORS + """unit = "year"\nwhere = "sensor != 's0'"\n""")
    rows = [row | {"t": f"202{row['t']}-03-01"} for row in readings(6, sensors=2)]
    Path("data.csv").write_text(csv_text(rows))
    done = command(*STREAM, *state, stdin=cut(json_lines(rows)))
    assert (done.code, len(done.rows)) == (0, 3)
    assert_same(done.rows, command("--data", "data.csv").rows)


@pytest.mark.parametrize("count", [1, 3])
def test_a_whole_object_needs_no_line_break(command, count):
    done = command(*STREAM, stdin="".join(json_lines(readings(count))).rstrip())
    assert (len(done.rows), done.err) == (count, "")


@either_way
@any_batches
@pytest.mark.parametrize("form", ["json", "csv"])
def test_a_garbled_line_or_a_blank_id_can_be_skipped(command, state, cut, form):
    Path("model.toml").write_text(SENSORS + 'on_bad = "skip"')
    rows = readings(5)
    rows[2]["id"], rows[4]["y"] = None, "oops"
    lines = json_lines(rows) if form == "json" else csv_text(rows).splitlines(keepends=True)
    lines.insert(2, '{"id": 9, "sen\n' if form == "json" else "9,s0,19,s0,1,0.5\n")
    done = command(*STREAM, *state, stdin=cut(lines))
    assert (done.code, [row["time"] for row in done.rows]) == (0, [0, 1, 3, 4])
    assert "Skipped: standard input, line 3" in done.err
    assert "the id is blank" in done.err
    assert f"line {len(lines)}," in done.rows[-1]["warning"]


@pytest.mark.parametrize("ending", READERS)
def test_rows_that_were_saved_before_a_bad_one_reach_the_file(command, ending):
    rows = readings(4)
    rows[3]["y"] = "oops"
    done = command(*STREAM, "--state", "s.db", "--output", f"out.{ending}", stdin=json_lines(rows), form=None)
    assert done.code == 2
    assert READERS[ending](f"out.{ending}")["time"].to_list() == [0, 1, 2]
