"""Full disks, closed pipes, backups and forks end in the right result or one message, and lose no row."""

import contextlib
import errno
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import polars as pl
import pytest
from fleet_examples import SENSORS, assert_same, csv_text, json_lines, readings

import seqbayes as sb
from seqbayes.monitor.stream import Follower
from seqbayes.scenario.scenario import plan_of
from seqbayes.tables import spreadsheet

STATE, FILE, STREAM = ("--state", "s.db"), ("--data", "data.csv"), ("--data", "-")
ROWS = [row | {"y": 9} if row["id"] == 3 else row for row in readings(12)]  # an alert is raised, and then held
needs_a_full_device = pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")


@pytest.fixture(autouse=True)
def _files(tmp_path):
    (tmp_path / "model.toml").write_text(SENSORS)
    (tmp_path / "data.csv").write_text(csv_text(ROWS))


@pytest.fixture
def failing(command, monkeypatch):
    """A run whose output file fails at the last moment."""

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    def run(*options, **more):
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", full)
            done = command(*options, "--output", "out", **more)
        assert (done.code, "out cannot be written" in done.err, Path("out").exists()) == (2, True, False)

    return run


@pytest.mark.parametrize("kind", ["auto", "particle"])
def test_rows_that_missed_their_file_come_out_of_the_next_run_once(command, failing, kind):
    options = (*STATE, "--belief", kind)
    command(*STREAM, *options, stdin=json_lines(ROWS[:4]))
    failing(*STREAM, *options, stdin=json_lines(ROWS[4:8]))
    failing(*STREAM, *options, stdin=json_lines(ROWS[8:9]))
    assert len(command(*options, "--latest").rows) == 3  # a look is no delivery
    done = command(*FILE, *options)
    assert_same(done.rows, [row for row in command(*FILE, "--belief", kind).rows if row["time"] >= 4])
    assert "5 rows that an earlier run saved" in done.err
    assert command(*FILE, *options).rows == []


def test_a_stream_begins_with_the_undelivered_rows_in_their_own_order(command, failing):
    failing(*STREAM, *STATE, stdin=json_lines(ROWS[:8]))
    assert_same(command(*STREAM, *STATE, stdin=json_lines(ROWS)).rows, command(*STREAM, stdin=json_lines(ROWS)).rows)
    assert command(*STREAM, *STATE).rows == []


def test_an_undelivered_correction_comes_out_with_its_whole_key(command, failing):
    command(*FILE, *STATE)
    Path("data.csv").write_text(csv_text([row | {"y": 5} if row["id"] == 7 else row for row in ROWS]))
    failing(*FILE, *STATE)
    assert_same(command(*FILE, *STATE).rows, [row for row in command(*FILE).rows if row["sensor"] == "s1"])


@pytest.mark.parametrize("source", [FILE, STREAM, (*FILE, *STATE), (*STREAM, *STATE)], ids=" ".join)
def test_more_rows_than_a_sheet_holds_are_refused_and_kept(command, monkeypatch, source):
    monkeypatch.setattr(spreadsheet, "MOST_ROWS", 10)
    done = command(*source, "--output", "out.xlsx", stdin=json_lines(ROWS), form=None)
    assert (done.code, Path("out.xlsx").exists()) == (2, False)
    assert f"out.xlsx: the results reach {11 if '-' in source else 12} rows" in done.err
    assert len(command(*source, stdin=json_lines(ROWS)).rows) == 12
    assert command(*source, "--latest", "--output", "out.xlsx", stdin=json_lines(ROWS), form=None).code == 0
    assert pl.read_excel("out.xlsx")["step"].to_list() == [4, 4, 4]


@pytest.mark.parametrize("name", ["out.parquet", "out.xlsx"])
def test_a_full_disk_gives_one_message_and_leaves_the_old_file(start, tmp_path, name):
    (tmp_path / "data.csv").write_text(csv_text(readings(1000)))
    (tmp_path / name).write_text("old")
    before = sorted(tmp_path.iterdir())
    process = start(*FILE, "--output", name, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096)))
    (message,) = process.communicate()[1].splitlines()
    assert (process.returncode, (tmp_path / name).read_text(), sorted(tmp_path.iterdir())) == (2, "old", before)
    assert f"{name} cannot be written" in message
    assert "File too large" in message


@needs_a_full_device
def test_a_full_standard_output_is_named(start):
    process = start(*FILE, preexec_fn=lambda: os.dup2(os.open("/dev/full", os.O_WRONLY), 1))
    (message,) = process.communicate()[1].splitlines()
    assert (process.returncode, "standard output cannot be written: No space" in message) == (2, True)


def test_no_room_for_a_streams_ids_is_explained(tmp_path):
    with contextlib.closing(Follower(plan := plan_of(tmp_path / "model.toml"))) as follower:
        follower._seen.execute("PRAGMA max_page_count = 2")
        with pytest.raises(sb.DataError, match="temporary folder"):
            follower.add(plan.source.read(readings(1000)))


def test_a_closed_pipe_ends_the_run_quietly_and_its_rows_come_again(command, start):
    process = start(*FILE, *STATE)
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == ("", 141)
    assert_same(command(*FILE, *STATE).rows, command(*FILE).rows)


def test_a_backup_of_an_open_state_is_whole_and_leaves_it_locked(command, start, tmp_path):
    Path("link.db").symlink_to("s.db")
    with sb.Monitor("model.toml", "s.db") as monitor:
        monitor.add(ROWS[:6])
        Path("backup").mkdir()
        for file in Path().glob("s.db*"):
            shutil.copy(file, "backup")
        assert "link.db is in use" in start(*FILE, "--state", "link.db").communicate()[1]
        assert monitor.add(ROWS).height == 6
    assert len(command(*FILE, "--state", "backup/s.db").rows) == 6


FORKING = """
import multiprocessing, polars, seqbayes as sb
from seqbayes import hangs

def say(work):
    try:
        work()
        print("answered", flush=True)
    except sb.SeqbayesError as error:
        print("spawn" if "spawn" in str(error) else error, flush=True)

def fork(*works):
    child = multiprocessing.get_context("fork").Process(target=lambda: [*map(say, works)], daemon=True)
    child.start()
    child.join(60)

run = lambda: sb.run(sb.Beta(1, 1), sb.dist.Bernoulli(p="x").observe([1, 0]))
fork(run)  # polars is imported, but has not been used
timeline, hangs._POLARS_SECONDS = run(), 0.2
timeline.table.lazy().sort("x_mean").collect()  # which starts its threads
with sb.Monitor("plant-qc", "s.db") as monitor:
    opening = lambda: sb.Monitor("plant-qc", "other.db")
    fork(run, sb.Scenario.load("nile").run, timeline.plot, opening, monitor.sync, monitor.latest, monitor.close)
    say(monitor.sync)
"""


def test_a_forked_child_answers_if_it_can_and_otherwise_says_to_spawn(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(sb.__file__).parent.parent))
    done = subprocess.run([sys.executable, "-c", FORKING], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.stdout.split() == ["answered", *["spawn"] * 6, "answered", "answered"], done.stderr
