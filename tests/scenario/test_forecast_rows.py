import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from pytest import approx
from scenario_texts import drifting, filtered, level

import seqbayes as sb
from seqbayes import dist
from seqbayes.runner import engine

TIMED = 'time = "t"'
ROWS = {"t": [0, 1, 3], "y": [1.0, 2.0, 0.5]}
MEAN, VARIANCE = filtered(ROWS["y"], [0, 1, 2])[-1]


@pytest.fixture
def run(scenario):
    return lambda text, rows=ROWS, **options: scenario(text).run(pl.DataFrame(rows), **options)


def ahead(timeline):
    return timeline.table.filter("forecast")


@pytest.mark.parametrize("options", [{}, {"latest": True}, {"smooth": True}, {"latest": True, "smooth": True}])
@pytest.mark.parametrize(("kind", "within"), [("auto", 1e-12), ("grid", 1e-4), ("particle", 0.05)])
def test_a_walk_spreads_and_the_real_rows_are_as_they_were(run, kind, within, options):
    if kind == "particle" and "smooth" in options:
        return  # moving particles cannot be smoothed
    text = drifting(data=TIMED, more=f'[belief]\nkind = "{kind}"\n[report]\nlater = "sd(x, ahead=1)"')
    plain, timeline = run(text, **options), run(text, forecast=3, every=2, **options)
    assert_frame_equal(timeline.table.filter(~pl.col("forecast")).drop("forecast"), plain.table, check_exact=True)
    assert timeline.final.sd() == plain.final.sd()
    rows, variances = ahead(timeline), VARIANCE + np.array([2, 4, 6])
    assert rows.select("step", "time").rows() == [(4, 5), (5, 7), (6, 9)]
    assert rows["x_sd"].to_numpy() == approx(variances**0.5, rel=within)
    assert rows["later"].to_numpy() == approx((variances + 1) ** 0.5, rel=within)
    assert rows["log_evidence"].to_numpy() == approx(plain.table["log_evidence"][-1], rel=within)


def test_without_times_every_step_between_the_rows_is_taken(run):
    text = level(more='[[predict]]\nx = "Normal(mean=x / 2, sd=1)"\n[report]\ne = "elapsed"\ns = "step"')
    timeline = run(text, forecast=2, every=3)
    assert ahead(timeline).select("step", "e", "s").rows() == [(6, 6, 6), (9, 9, 9)]
    assert ahead(timeline)["x_mean"].to_numpy() == approx(timeline.final.mean() / np.array([8, 64]))


def test_dates_advance_in_the_unit(run):
    text = drifting(data='time = "t"\nunit = "week"', more='[report]\ne = "elapsed"')
    rows = ahead(run(text, ROWS | {"t": ["2024-01-01", "2024-01-08", "2024-01-22"]}, forecast=2, every=1.5))
    assert rows.select("time", "e").rows() == [("2024-02-01T12:00:00", 4.5), ("2024-02-12", 6)]
    assert rows["x_sd"][-1] == approx((VARIANCE + 3) ** 0.5)


@pytest.mark.parametrize(
    ("unit", "every", "last", "times"),
    [
        ("year", 1, "2024-05-31", ["2025-05-31", "2026-05-31"]),
        ("year", 2, "2024-02-29T09:30:00", ["2026-02-28T09:30:00", "2028-02-29T09:30:00"]),
        ("year", 1 / 12, "1969-12-31T23:00:00", ["1970-01-31T23:00:00", "1970-02-28T23:00:00"]),
        ("month", 1, "2024-01-31", ["2024-02-29", "2024-03-31"]),
        ("year", 0.1, "2024-01-01", ["2024-02-06T12:36:00", "2024-03-14T01:12:00"]),
    ],
)
def test_whole_months_are_dated_by_the_calendar_and_are_all_as_long(run, unit, every, last, times):
    text = drifting(data=f'time = "t"\nunit = "{unit}"', more='[report]\ne = "elapsed"')
    rows = ahead(run(text, {"t": [last], "y": [1.0]}, forecast=2, every=every))
    assert rows["time"].to_list() == times
    assert rows["e"].to_list() == approx([every, 2 * every])
    assert rows["x_sd"].to_numpy() ** 2 == approx([0.5 + every, 0.5 + 2 * every])


def test_expressions_see_the_dates_of_the_forecast(run):
    more = """
        [[predict]]
        x = "RandomWalk(sd=1 if t > '2024-01-04' else 0)"
        [report]
        day = "time"
        late = "time >= '2024-01-04'"
    """
    days = ROWS | {"t": ["2024-01-01", "2024-01-02", "2024-01-03"]}
    rows = ahead(run(level(data=TIMED, more=more), days, forecast=2))
    assert rows.select("day", "late").rows() == [("2024-01-04", True), ("2024-01-05", True)]
    assert rows["x_sd"].to_numpy() ** 2 == approx([1 / 4, 5 / 4])


def test_times_advance_other_columns_stay_and_events_do_not_recur(run):
    more = """
        [[predict]]
        x = "Normal(mean=x + t * forecast * dt, sd=0)"
        [[predict]]
        when = "forecast > 1"
        x = "Normal(mean=x + 100, sd=1)"
        [report]
        seen = "time + forecast"
    """
    timeline = run(level(data=TIMED, more=more), ROWS | {"forecast": [0, 0, 2]}, forecast=2)
    assert ahead(timeline)["x_mean"].to_numpy() - timeline.final.mean() == approx([8, 18])
    assert ahead(timeline)["seen"].to_list() == [6, 7]


@pytest.mark.parametrize("latest", [False, True])
def test_an_alert_holds_into_the_forecast_until_it_clears(run, latest):
    text = drifting(data=TIMED, more='[[alert]]\nname = "a"\nwhen = "t == 1"\nclear = "t >= 6"')
    assert ahead(run(text, forecast=4, latest=latest))["a"].to_list() == [True, True, False, False]


def test_rival_models_each_go_their_own_way(run):
    more = '[model.still]\n[model.moving]\npredict = [{ x = "RandomWalk(sd=1)" }]\n[report]\nlater = "sd(x, ahead=4)"'
    table = run(level(data=TIMED, more=more), forecast=2, every=2).table
    assert table["x_sd"][-1] == approx(table["later"][2])
    assert table["model_moving"][-1] == approx(table["model_moving"][2])


def test_a_closed_form_fleet_is_forecast_at_once_beside_a_key_that_left_it(run, monkeypatch):
    rows = {"k": [*"abcd", *"abcd"], "t": [0] * 4 + [1, 2, 3, 4], "y": ["1", "<2", *"345678"]}
    text, alone, follow = drifting(data='time = "t"\nkey = "k"'), [], engine._follow_key
    monkeypatch.setattr(engine, "_follow_key", lambda *given: alone.append(given) or follow(*given))
    table = run(text, rows, forecast=2, latest=True).table
    assert len(alone) == 2  # b's real rows, and its forecast
    assert table["k"].to_list() == sorted("abcd" * 3)
    assert np.diff(table["x_sd"].to_numpy().reshape(4, 3) ** 2) == approx(np.ones((4, 2)), rel=1e-3)


@pytest.mark.parametrize(
    ("text", "options", "words"),
    [
        *[(drifting(), {"forecast": n}, "whole number") for n in (-1, 1.5, "2", True, np.nan, None)],
        *[(drifting(), {"forecast": 1, "every": dt}, "above 0") for dt in (0, -1, np.inf, np.nan, "1")],
        (drifting(), {"every": 2}, "Give forecast too"),
        (drifting(), {"forecast": 1, "every": 0.5}, "counts steps"),
        (drifting(), {"forecast": 10**30}, "100,000"),
        (drifting(), {"forecast": 2, "every": 10**5}, "100,000"),
        (drifting(data=TIMED), {"forecast": 1, "every": 1e-20}, "too small"),
        (drifting(data=TIMED), {"forecast": 100, "every": 1e307}, "last time"),
        (drifting(more='[report]\nforecast = "mean(x)"'), {"forecast": 1}, "report.forecast: .* Rename"),
        (drifting(more='[[alert]]\nname = "forecast"\nwhen = "y > 0"'), {"forecast": 1}, r"alert\[1\].name"),
        (level(data=TIMED, more='[[predict]]\nx = "RandomWalk(sd=4.5 - t)"'), {"forecast": 3}, "in the forecast"),
    ],
)
def test_what_cannot_be_forecast_is_refused(run, text, options, words):
    with pytest.raises(sb.SeqbayesError, match=words):
        run(text, **options)


def test_a_fleet_has_a_limit_in_all(run):
    with pytest.raises(sb.DataError, match="10,000,000 in all"):
        run(drifting(data='key = "k"'), {"k": range(101), "y": range(101)}, forecast=100_000)


@pytest.mark.parametrize("times", [None, [3, 0, 1], np.array([3, 0, 1], "datetime64[D]")])
def test_python_s_run_agrees_with_predict(times):
    seen, move = dist.Normal(mean="x", sd=1).observe([0.5, 1, 2]), dist.Normal(mean="x + dt", sd="sqrt(dt)")
    timeline = sb.run(sb.Gaussian(0, 1), seen, transition=move, times=times, forecast=2, every=3)
    later = timeline.final.predict(move, dt=6)
    assert timeline.table["forecast"].to_list() == [False] * 3 + [True] * 2
    assert timeline.table.select("x_mean", "x_sd").row(-1) == approx((later.mean(), later.sd()))
