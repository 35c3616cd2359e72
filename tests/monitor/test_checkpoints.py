"""While rows come a few at a time, beliefs wait in memory. Nothing that befalls a run may show it."""

import functools
import shutil
import sqlite3

import numpy as np
import polars as pl
import pytest
from fleet_examples import SENSORS, assert_same, readings

import seqbayes as sb
from seqbayes.monitor import checkpoints, store


def noting(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given, **more: calls.append(given) or function(*given, **more))
    return calls


@pytest.mark.parametrize("kind", ["auto", "grid", "particle"])
def test_a_state_that_was_not_closed_goes_on_as_if_it_had_been(scenario, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(checkpoints, "_MOST_BEHIND", 4)
    monkeypatch.setattr(checkpoints, "_MOST_WAITING", 2)
    model, rows = scenario(f'{SENSORS}[belief]\nkind = "{kind}"'), readings(20)
    with sb.Monitor(model, tmp_path / "s.db") as monitor:
        for row in rows[:18]:
            monitor.add(row)
        shutil.copy(tmp_path / "s.db", tmp_path / "killed.db")
    for name in "s.db", "killed.db":
        with sb.Monitor(model, tmp_path / name) as monitor:
            assert monitor.add(rows[19])["step"].to_list() == [7]
            last = model.run([*rows[:18], rows[19]], latest=True).table
            assert_same(monitor.latest(), last)
            assert [monitor.belief(key).mean() for key in last["sensor"]] == pytest.approx(last["x_mean"], rel=1e-9)


def test_a_belief_is_written_at_its_first_row_now_and_then_and_on_closing(scenario, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "_MOST_BEHIND", 8)
    written, read = noting(monkeypatch, checkpoints, "_write"), noting(monkeypatch, checkpoints, "read_cache")
    with sb.Monitor(scenario(SENSORS), tmp_path / "s.db") as monitor:
        for row in readings(19, sensors=1):
            monitor.add(row)
    assert ([point.step for *_, point in written], len(read)) == ([1, 8, 16, 19], 1)


def test_a_call_that_fails_late_leaves_the_waiting_beliefs_as_they_were(scenario, tmp_path, monkeypatch):
    model, rows = scenario(SENSORS), readings(12)
    with sb.Monitor(model, tmp_path / "s.db") as monitor:
        monitor.add(rows[:3]), monitor.add(rows[3:6])
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(store.Store, "put_standings", lambda *_: 1 / 0)
            monitor.add(rows[9:])
        monitor.add(rows[6:9])
        assert_same(monitor.latest(), model.run(rows[:9], latest=True).table)


def test_an_interrupt_just_after_a_commit_does_not_bring_back_an_old_belief(scenario, tmp_path, monkeypatch):
    class Interrupted(sqlite3.Connection):
        def __exit__(self, *error):
            super().__exit__(*error)
            if signals:
                raise signals.pop()

    monkeypatch.setattr(sqlite3, "connect", functools.partial(sqlite3.connect, factory=Interrupted))
    model, rows, signals = scenario(SENSORS), readings(2, sensors=1), []
    with sb.Monitor(model, tmp_path / "s.db") as monitor:
        monitor.add(rows[0]), monitor.add(rows[1] | {"y": 1000})
        signals.append(KeyboardInterrupt)
        with pytest.raises(KeyboardInterrupt):
            monitor.add(rows[1])
    with sb.Monitor(model, tmp_path / "s.db") as monitor:
        assert monitor.belief("s0").mean() == pytest.approx(model.run(rows).final.mean(), rel=1e-12)


def test_a_frame_may_be_filled_again_for_the_next_row(scenario, tmp_path):
    model = scenario("""
        [prior]
        a = "Normal(mean=0, sd=10)"
        [[update]]
        value = "y"
        dist = "StudentT(df=4, loc=a * load, scale=1)"
    """)
    rows, y, load = np.random.default_rng(0).normal([20, 2], 1, (40, 2)), np.zeros(1), np.zeros(1)
    with sb.Monitor(model, tmp_path / "s.db") as monitor:
        for y[0], load[0] in rows:
            monitor.add(pl.DataFrame({"y": y, "load": load}))
        clean = model.run(pl.DataFrame(rows, ["y", "load"]), latest=True).table
        assert monitor.latest()["a_mean"].item() == pytest.approx(clean["a_mean"].item(), rel=1e-7)
