"""In a state the rows are the record and the beliefs are a cache, and both carry checks."""

import contextlib
import json
import random
import sqlite3

import polars as pl
import pytest
from polars.testing import assert_frame_equal
from saved_examples import READING, STATE_SCENARIO

import seqbayes as sb
from seqbayes.monitor import checkpoints, synchroniser
from seqbayes.tables import Column

ROWS = [{"id": i, "gauge": "abc"[i % 3], "day": f"2025-03-{i + 1:02}", "y": i / 4} for i in range(15)]
LATE = {"id": 99, "gauge": "a", "day": "2025-02-01", "y": 1.5}


@pytest.fixture
def gauges(scenario):
    return scenario(STATE_SCENARIO)


@pytest.mark.parametrize("way", ["add", "sync"])
def test_another_release_recomputes_the_beliefs_and_gives_out_only_new_rows(gauges, tmp_path, monkeypatch, way):
    with sb.Monitor(gauges, tmp_path / "s.db") as monitor:
        monitor.add(ROWS[:12])
    monkeypatch.setattr(synchroniser, "stamp", lambda: "another")
    read, reader = [], checkpoints.read_cache
    monkeypatch.setattr(
        checkpoints, "write_cache", lambda held, fold, write=checkpoints.write_cache: " " + write(held, fold=fold)
    )
    monkeypatch.setattr(checkpoints, "read_cache", lambda text: read.append(text) or reader(text))
    with sb.Monitor(gauges, tmp_path / "s.db") as monitor:
        assert getattr(monitor, way)(ROWS)["step"].to_list() == [5, 5, 5]
        assert any("recomputed" in note for note in monitor.notes)
        assert_frame_equal(monitor.latest(), gauges.run(ROWS, latest=True).table)
    assert {text[0] for text in read} == {" "}  # nothing that the old code wrote was read


def save_in_format_1(gauges, rows, tmp_path, monkeypatch):
    (tmp_path / "then.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    with monkeypatch.context() as patch, sb.Monitor(gauges, tmp_path / "s.db") as monitor:
        patch.setattr(Column, "_composed", property(lambda column: column._values))
        patch.setattr(synchroniser, "stamp", lambda: "another")
        monitor.add(tmp_path / "then.jsonl")
    with contextlib.closing(sqlite3.connect(tmp_path / "s.db")) as database:
        unchecked = (f"ALTER TABLE {table} DROP checksum;" for table in ("settings", "rows", "keys", "beliefs"))
        database.executescript(f"{''.join(unchecked)} DROP TABLE undelivered; PRAGMA user_version = 1")


@pytest.mark.parametrize(("way", "first"), [("sync", 0), ("add", 0), ("add", 12)])
def test_keys_and_ids_that_format_1_kept_as_typed_go_on_as_one(gauges, tmp_path, monkeypatch, way, first):
    typed = {"a": "Gene\u0300ve", "b": "Pier\xa04", "c": "'O''Neil'"}
    rows = [row | {"gauge": typed[row["gauge"]], "id": f"e\u0301{row['id']}"} for row in ROWS]
    save_in_format_1(gauges, rows[:12], tmp_path, monkeypatch)
    pl.DataFrame(rows).write_csv(tmp_path / "all.csv")
    pl.DataFrame(rows[first:]).write_csv(tmp_path / "now.csv")
    with sb.Monitor(gauges, tmp_path / "s.db") as monitor:
        given = getattr(monitor, way)(tmp_path / "now.csv")
        assert sorted(given["gauge", "step"].rows()) == [("Gen\xe8ve", 5), ("O'Neil", 5), ("Pier 4", 5)]
        assert_frame_equal(monitor.latest(), gauges.run(tmp_path / "all.csv", latest=True).table)
        assert monitor.belief(typed["a"]).mean() == pytest.approx(monitor.latest()["x_mean"][0])


def test_rows_of_format_1_whose_ids_are_now_alike_both_count_until_that_id_comes_again(gauges, tmp_path, monkeypatch):
    rows = [LATE | {"id": "a b", "y": 1}, LATE | {"id": "a\xa0b", "y": 5}]
    save_in_format_1(gauges, rows, tmp_path, monkeypatch)
    with sb.Monitor(gauges, tmp_path / "s.db") as monitor:
        assert monitor.latest()["step", "x_mean"].row(0) == pytest.approx((2, 6 / 2.25))
        assert monitor.add(LATE | {"day": "2025-01-01", "y": 2})["x_mean"][-1] == pytest.approx(8 / 3.25)
        assert monitor.add(rows[0]).is_empty()
        assert monitor.add(rows[1])["step", "x_mean"].row(-1) == pytest.approx((2, 7 / 2.25))


def test_a_belief_remembers_what_it_has_seen_across_runs(gauges, tmp_path):
    for rows in ROWS[:6], ROWS[6:]:
        with sb.Monitor(gauges, tmp_path / "s.db") as monitor:
            monitor.add(rows)
            belief = monitor.belief("a")
    rival = sb.Gaussian(0, 2).update(READING.observe([row["y"] for row in ROWS[::3]]))
    assert sb.Mixture({"saved": belief, "fresh": rival}).prob("model == 'saved'") == pytest.approx(0.5)


@pytest.mark.parametrize("kind", ["auto", "grid"])
def test_criteria_accept_a_belief_that_was_resumed_replayed_and_saved(scenario, tmp_path, kind):
    text = '[prior]\nx = "Gamma(shape=2, rate=1)"\n[[update]]\nvalue = "y"\ndist = "Poisson(mean=x)"\n[data]\nid = "id"'
    for rows in [{"id": 1, "y": 1}, {"id": 2, "y": 7}], {"id": 2, "y": 2}, {"id": 3, "y": 4}:
        with sb.Monitor(scenario(f'{text}\n[belief]\nkind = "{kind}"'), tmp_path / "s.db") as monitor:
            monitor.add(rows)
            belief = sb.loads(sb.dumps(monitor.belief()))
    counts = sb.dist.Poisson(mean="x").observe([1, 2, 4])
    exact = sb.criteria(sb.Gamma(2, 1).update(counts), counts)
    assert sb.criteria(belief, counts).loo == pytest.approx(exact.loo, abs=1e-4)


def test_a_flipped_bit_gives_the_right_rows_or_a_refusal(gauges, tmp_path):
    def go_on(path):
        with sb.Monitor(gauges, path) as monitor:
            monitor.add([*ROWS[10:], LATE])
            return monitor.latest()

    with sb.Monitor(gauges, tmp_path / "s.db") as monitor:
        monitor.add(ROWS[:12])
    whole, refusals = (tmp_path / "s.db").read_bytes(), 0
    expected, rng = go_on(tmp_path / "s.db"), random.Random(0)
    for count, place in enumerate(rng.sample([at for at, byte in enumerate(whole) if byte], 300)):
        damaged = bytearray(whole)
        damaged[place] ^= 1 << rng.randrange(8)
        (path := tmp_path / f"{count}.db").write_bytes(damaged)
        try:
            assert_frame_equal(go_on(path), expected)
        except sb.DataError as error:
            assert path.name in str(error)
            refusals += 1
    assert refusals > 100
