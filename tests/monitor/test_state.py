import contextlib
import resource
import sqlite3
from pathlib import Path

import polars as pl
import pytest
from fleet_examples import SENSORS, assert_same, csv_text, json_lines, readings

import seqbayes as sb
from benchmarks import kills

STATE = ("--state", "s.db")
FILE = ("--data", "data.csv")
STREAM = ("--data", "-")


def write(model=SENSORS, rows=None):
    Path("model.toml").write_text(model)
    if rows:
        Path("data.csv").write_text(rows if isinstance(rows, str) else csv_text(rows))


def places(done):
    return [(row["sensor"], row["step"]) for row in done.rows]


def test_a_run_prints_only_what_it_had_to_compute(command):
    rows = readings(9)
    write(rows=rows[:7])
    assert_same(command(*FILE, *STATE).rows, command(*FILE).rows)
    write(rows=rows)
    assert places(command(*FILE, *STATE)) == [("s1", 3), ("s2", 3)]
    assert command(*FILE, *STATE).rows == []
    assert command(*FILE, *STATE, form="csv").out == command(*FILE, form="csv").out.splitlines(keepends=True)[0]
    assert "No row had to be computed" in command(*FILE, *STATE, form="table").out
    rows[3]["y"] = 5
    write(rows=[row for row in rows if row["sensor"] != "s1"])
    done = command(*FILE, *STATE)
    assert places(done) == [("s0", 1), ("s0", 2), ("s0", 3)]
    assert "3 rows of s.db are no longer in data.csv" in done.err
    assert_same(command(*FILE, *STATE, "--latest").rows, command(*FILE, "--latest").rows)


def test_one_row_is_the_same_however_it_is_spelt(command):
    write(SENSORS.replace("Normal(mean=0, sd=2)", "Normal(mean=1000, sd=500)"))
    write(
        Path("model.toml").read_text(),
        "ID;Sensor;T;Y;remark\n1;007;13.03.2025;1.041,50;a\n2;007;14.03.2025;< 900,5;b\n",
    )
    assert len(command(*FILE, *STATE).rows) == 2
    again = [
        {"id": 1, "sensor": "007", "t": "2025-03-13T01:00:00+01:00", "y": 1041.5},
        {"id": "2", "sensor": "007", "t": "2025-03-14T00:00:00Z", "y": "<900.50"},
    ]
    done = command(*STREAM, *STATE, stdin=json_lines(again))
    assert (done.code, done.rows) == (0, [])
    late = command(*STREAM, *STATE, "--latest", stdin="id,sensor,t,y\n3,007,1 March 2025,1000\n")
    write(Path("model.toml").read_text(), [*again, {"id": 3, "sensor": "007", "t": "2025-03-01T00:00:00Z", "y": 1000}])
    assert_same(late.rows, command(*FILE, "--latest").rows)


@pytest.mark.parametrize("kind", ["auto", "grid", "particle"])
def test_each_kind_of_belief_resumes_row_by_row(command, kind):
    write(rows=readings(8, sensors=2))
    streamed = command(*STREAM, *STATE, "--belief", kind, stdin=json_lines(readings(8, sensors=2))).rows
    assert_same(sorted(streamed, key=lambda row: row["sensor"]), command(*FILE, "--belief", kind).rows)


def test_rival_models_and_a_hand_over_resume(command):
    rows = readings(6, sensors=2)
    rows[2]["y"] = "<0"
    for model in SENSORS, SENSORS + "[model.moving]\n[model.still]\npredict = []\n":
        write(model, rows[:3])
        command(*FILE, *STATE)
        write(model, rows)
        assert_same(command(*FILE, *STATE, "--latest").rows, command(*FILE, "--latest").rows)


def test_a_changed_model_recomputes_streamed_rows_and_says_so(command):
    write(rows=readings(6))
    command(*STREAM, *STATE, stdin=json_lines(readings(6)))
    write('# a comment\ntitle = "Renamed"\n' + SENSORS)
    done = command(*STREAM, *STATE)
    assert (done.rows, done.err) == ([], "")
    write(SENSORS.replace("sd=0.5", "sd=0.1"))
    for options in (), ("--belief", "particle"), ("--belief", "particle", "--seed", "1"):
        done = command(*STREAM, *STATE, *options)
        assert "model has changed" in done.err
        assert_same(done.rows, command(*FILE, *options).rows)


@pytest.mark.parametrize(("old", "new", "named"), [("sd=1", "sd=noise", '"noise"'), ('time = "t"', "", "data.time")])
def test_a_change_that_the_stored_rows_cannot_serve_loses_nothing(command, old, new, named):
    write()
    before = command(*STREAM, *STATE, "--latest", stdin=json_lines(readings(6))).rows
    write(SENSORS.replace(old, new))
    done = command(*STREAM, *STATE)
    assert done.code == 2
    assert named in done.err
    write()
    assert command(*STATE, "--latest").rows == before


def test_an_alert_on_a_key_that_was_not_recomputed_still_fails_the_run(command):
    rows = readings(6)
    rows[3]["y"] = 9
    write(rows=rows)
    command(*FILE, *STATE)
    done = command(*STREAM, *STATE, "--fail-on-alert", stdin=json_lines(readings(8)[7:]))
    assert (done.code, places(done)) == (3, [("s1", 3)])


def test_without_an_id_every_row_sent_counts_and_the_run_says_so(command):
    write(SENSORS.replace('id = "id"', ""))
    command(*STREAM, *STATE, stdin=json_lines(readings(1)))
    done = command(*STREAM, *STATE, stdin=json_lines(readings(1)))
    assert places(done) == [("s0", 2)]
    assert "no data.id" in done.err


def test_a_prior_takes_its_column_from_the_first_row_even_if_that_came_long_ago(scenario, tmp_path):
    first, second, third = readings(3, sensors=1)
    model = scenario(SENSORS.replace("mean=0", "mean=usual"))
    rows = [first | {"usual": 1}, second | {"usual": None}]
    with sb.Monitor(model, tmp_path / "s.db") as monitor:
        assert_same(pl.concat([monitor.add(row) for row in rows]), model.run(rows).table)
        with pytest.raises(sb.DataError, match="differs from the key's first row"):
            monitor.add(third | {"usual": 2})


def test_skipped_rows_are_flagged_as_in_a_clean_run(command):
    rows = readings(6, sensors=2)
    rows[2]["t"], rows[5]["y"] = "soon", "oops"
    write(SENSORS + 'on_bad = "skip"', rows)
    streamed = command(*STREAM, *STATE, stdin=json_lines(rows))
    assert '"soon"' in streamed.err
    clean = command(*FILE, "--latest").rows
    assert_same(command(*STATE, "--latest").rows[:1], clean[:1])
    assert command(*FILE, *STATE).rows == []
    assert_same(command(*STATE, "--latest").rows, clean)


def test_a_refused_call_changes_nothing(scenario, tmp_path):
    with sb.Monitor(scenario(SENSORS), tmp_path / "s.db") as monitor:
        assert monitor.latest().is_empty()
        monitor.sync(readings(4))
        before = monitor.latest()
        for call, rows, complaint in [
            (monitor.add, [*readings(6), readings(7)[6] | {"y": "oops"}], "row 7"),
            (monitor.add, readings(7)[6] | {"t": "2025-01-01"}, "earlier ones were numbers"),
            (monitor.sync, [], "no rows"),
        ]:
            with pytest.raises(sb.DataError, match=complaint):
                call(rows)
        assert monitor.latest().equals(before)
        assert monitor.add(readings(6))["time"].to_list() == [4, 5]


def test_a_refused_first_call_does_not_settle_the_kind_of_time(scenario, tmp_path):
    row = readings(1)[0]
    with sb.Monitor(scenario(SENSORS), tmp_path / "s.db") as monitor:
        with pytest.raises(sb.DataError, match="oops"):
            monitor.add(row | {"t": "2025-01-01", "y": "oops"})
        assert monitor.add(row)["time"].to_list() == [0]
    with sb.Monitor(scenario(SENSORS), tmp_path / "s.db") as monitor:
        assert monitor.latest().height == 1


def test_a_new_key_can_join_while_the_state_is_open(scenario, tmp_path):
    model = scenario(SENSORS.replace("mean=0", "mean=usual") + 'join = "sites.csv"', sites="sensor,usual\ns0,1\n")
    with sb.Monitor(model, tmp_path / "s.db") as monitor:
        monitor.add(readings(1))
        (tmp_path / "sites.csv").write_text("sensor,usual\ns0,1\ns1,2\n")
        assert monitor.add(readings(2))["sensor"].to_list() == ["s1"]


def test_an_appended_row_costs_no_more_after_a_long_history(scenario, tmp_path):
    def database_work(history):
        rows, work = readings(history + 1, sensors=1), []
        with sb.Monitor(scenario(SENSORS), tmp_path / f"{history}.db") as monitor:
            monitor.add(rows[:-1])
            monitor._synchroniser.store._database.set_progress_handler(lambda: work.append(1), 1)
            monitor.add(rows[-2:])
        return len(work)

    assert database_work(2000) == database_work(20)


def test_a_second_writer_is_turned_away(command):
    write(rows=readings(3))
    command(*FILE, *STATE)
    with sb.Monitor("model.toml", "s.db") as first:
        done = command(*FILE, *STATE)
        assert done.code == 2
        assert "s.db is in use" in done.err
        assert first.add(readings(4)).height == 1
    assert sorted(path.name for path in Path().glob("s.db*")) == ["s.db"]


@pytest.mark.parametrize("content", ["text", "one byte", "database", "newer"])
def test_a_file_that_cannot_be_used_is_left_as_it_was(command, content):
    write(rows=readings(3))
    if content == "newer":
        command(*FILE, *STATE)
    if content in ("text", "one byte"):
        Path("s.db").write_text("my notes\n" * 100 if content == "text" else "x")
    else:
        with contextlib.closing(sqlite3.connect("s.db")) as database:
            database.execute("PRAGMA user_version = 3" if content == "newer" else "CREATE TABLE rows (a)")
    before, done = Path("s.db").read_bytes(), command(*FILE, *STATE)
    assert (done.code, Path("s.db").read_bytes()) == (2, before)
    assert ("Upgrade" if content == "newer" else "s.db is not a seqbayes state") in done.err


def test_a_full_disk_prints_nothing_and_spoils_nothing(command, start):
    write(rows=readings(3))
    before = command(*FILE, *STATE, "--latest").rows
    write(rows=readings(3000))
    limit = (Path("s.db").stat().st_size + 20_000,) * 2
    process = start(*FILE, *STATE, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit))
    out, err = process.communicate()
    assert (process.returncode, out) == (2, "")
    assert "s.db could not be written" in err
    assert command(*STATE, "--latest").rows == before


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ((*FILE, *STATE, "--output", "s.db"), "would be overwritten"),
        ((*FILE, *STATE, "--smooth"), "nothing to keep"),
        ((*STREAM, "--smooth"), "needs the later rows"),
        ((*FILE, "--state", "nowhere/s.db"), "folder exists"),
        ((*FILE, "--workers", "2", "--cluster", "unused"), "one of the two"),
    ],
)
def test_options_that_cannot_work_are_refused(command, options, complaint):
    write(rows=readings(3))
    done = command(*options)
    assert (done.code, Path("s.db").exists()) == (2, False)
    assert complaint in done.err


def test_a_report_shows_keys_that_were_not_recomputed(command):
    write(rows=readings(6))
    command(*FILE, *STATE)
    assert command(*FILE, *STATE, "--report", "page.html").code == 0
    assert all(key in Path("page.html").read_text() for key in ("s0", "s1", "s2"))


def test_kills_lose_and_double_nothing(tmp_path):
    assert kills.survive(tmp_path, kills=3, seed=0)["kills"] == 3


def test_dates_in_a_condition_survive_a_replay(command):
    rows = [row | {"sent": f"0{row['t'] + 1}/03/2025", "t": f"0{row['t'] + 1}/04/2025"} for row in readings(5, 1)]
    write(SENSORS + """where = "sent >= '2025-03-02'"\ndate_format = "%d/%m/%Y"\n""", rows)
    late = json_lines([*rows[2:], *rows[:2]])
    kept = command(*STREAM, *STATE, "--latest", stdin=late).rows
    assert (kept[0]["step"], kept[0]["time"]) == (4, "2025-04-05")
    assert_same(kept, command(*FILE, "--latest").rows)
