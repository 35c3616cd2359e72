"""Processes in scenarios, `elapsed` and `time_until`."""

import math

import numpy as np
import pytest
from pytest import approx
from scenario_texts import drifting, level, model
from scipy import optimize, stats

import seqbayes as sb

TREND = "Trend(level=Normal(mean=0, sd=1), slope=Normal(mean=0.5, sd=0.1))"
SEASON = "Seasonal(period=4, size=2, harmonics=2)"
TIMED = 'time = "t"'


def reading(prior, *, data=TIMED, more=""):
    return model(prior, "Normal(mean=x, sd=1)", data=data, more=more)


def test_a_trend_adds_its_slope_and_a_season_nothing(play):
    summaries = {"x_mean", "x_sd"}
    for prior, added in (TREND, {"x_slope_mean", "x_slope_sd"}), (SEASON, set()):
        columns = set(play(reading(prior), "t,y\n0,1\n1,2\n", smooth=True).columns)
        assert columns - {"step", "time", "belief", "log_evidence", "error", "warning"} == summaries | added


def test_an_event_acts_on_a_process(play):
    event = '[[predict]]\nwhen = "repair"\n"x, x_slope" = "Linear([[0, 0], [0, 2]], [[0, 0], [0, 0]])"'
    table = play(reading(TREND, more=event), "t,y,repair\n0,,0\n2,,1\n5,,0\n")
    assert table.select("x_mean", "x_sd").row(-1) == approx((3, 0.6))


def test_a_process_may_use_a_key_s_columns(play):
    text = reading("Reverting(sd=spread, timescale=1, mean=5)", data=TIMED + '\nkey = "k"')
    table = play(text, "k,t,y,spread\na,0,,2\na,1,,2\nb,0,,3\nb,4,,3\n")
    assert (table["x_mean"].to_list(), table["x_sd"].to_list()) == (approx([5] * 4), approx([2, 2, 3, 3]))


def test_a_row_that_spoils_a_linear_move_is_blamed_or_skipped(play):
    more, rows = '[[predict]]\nx = "Linear([[1]], [[v]])"', "y,v\n,1\n,-1\n,2\n"
    with pytest.raises(sb.DataError, match=r"line 3: in predict\[1\], at v = -1, Linear's cov is not a covariance"):
        play(level(more=more), rows)
    with pytest.warns(sb.AccuracyWarning, match="Skipped"):
        assert play(level(data='on_bad = "skip"', more=more), rows)["x_sd"][-1] == approx(2)


def test_without_times_a_process_looks_any_number_of_steps_ahead(play):
    table = play(reading(TREND, data="", more='[report]\nfar = "mean(x, ahead=99999)"'), "y,z\n,0\n")
    assert table["far"][0] == approx(50_000)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            reading(TREND, more='[[predict]]\nx_slope = "RandomWalk(sd=1)"'),
            r'predict\[1\]: "x_slope" belongs to a process',
        ),
        (reading(SEASON, more='[[predict]]\nx = "Linear([[1]], [[1]])"'), '"x" belongs to a process'),
        (level(more=f'[[predict]]\nx = "{SEASON}"'), r"under \[prior\]"),
        (reading(f"{SEASON} if a else {TREND}"), "Give it alone"),
        (reading(TREND, more="[let]\nx_slope = 1"), "that name is in use"),
        (reading("Reverting(sd=s, timescale=1)"), '"s" is not known'),
        (reading("Reverting(1, 1)"), r"Write Reverting\(sd=\.\.\."),
        (level(more='[report]\nr = "time_until(x > 1, 0.5)"'), r"write time_until\(condition, p, within\)"),
        (level(more='[report]\nr = "time_until(x > 1, 0.5, 9, ahead=1)"'), "write time_until"),
        (level(more='[report]\nr = "time_until(x + 1, 0.5, 9)"'), "not a condition"),
        (level(more='[report]\nr = "time_until(x > 1, 0.5, within=x)"'), "p and within must not"),
        (level(more='[report]\nr = "time_until(x > 1, 0.5, within=-1)"'), "within is -1"),
        (level(more='[report]\nr = "time_until(x > 1, 2, within=1)"'), "p is 2"),
    ],
)
def test_a_mistake_is_explained(play, text, words):
    with pytest.raises(sb.SeqbayesError, match=words):
        play(text, "t,y\n0,1\n")


SINCE = '[report]\nnow = "elapsed"\nlater = "mean(0 * x + elapsed, ahead=2)"'


@pytest.mark.parametrize(
    ("data", "rows", "expected"),
    [
        ("", "y\n1\n1\n", [1, 2]),
        (TIMED + '\nkey = "k"', "k,t,y\na,5,1\nb,9,1\na,7.5,1\nb,9,1\n", [0, 2.5, 0, 0]),
        (TIMED + '\nunit = "week"\nstart = 2024-01-01', "t,y\n2024-01-15,1\n", [2]),
        (TIMED + '\nmissing = ["0"]', "t,y\n3,1\n", [0]),
    ],
)
def test_elapsed_counts_from_each_key_s_prior_and_advances(play, data, rows, expected):
    table = play(level(data=data, more=SINCE), rows)
    assert (table["now"].to_list(), table["later"].to_list()) == (expected, [each + 2 for each in expected])


def test_a_user_s_own_elapsed_is_not_hidden(play):
    own = play(level(more=SINCE), "y,Elapsed\n1,40\n")
    let = play(level(more=SINCE + "\n[let]\nelapsed = 40"), "y\n1\n")
    joined = play(level(data='key = "k"\njoin = "keys.csv"', more=SINCE), "k,y\na,1\n", keys="k,elapsed\na,40\n")
    assert [table.select("now", "later").row(0) for table in (own, let, joined)] == [(40, 40)] * 3


def test_elapsed_advances_in_each_step_of_a_forecast(play):
    more = '[[predict]]\nx = "RandomWalk(sd=elapsed)"\n[report]\nlater = "sd(x, ahead=2)**2"'
    assert play(level(more=more), "y,z\n,0\n")["later"][0] == approx(1 + 1 + 4 + 9)


def test_each_key_of_a_fleet_has_its_own_time_until(play):
    more = '[report]\ndue = "time_until(x > limit, p=0.1, within=30)"'
    limits = [-5, 2, 10, 1000]
    rows = "k,t,y,limit\n" + "".join(f"{k},0,,{limit}\n" for k, limit in enumerate(limits))
    due = play(reading(TREND, data=TIMED + '\nkey = "k"', more=more), rows)["due"].to_list()

    def excess(t, limit):
        return stats.norm.sf(limit, 0.5 * t, math.hypot(1, 0.1 * t)) - 0.1

    assert due == [0, *(approx(optimize.brentq(excess, 0, 30, (limit,)), rel=1e-5) for limit in limits[1:3]), None]


@pytest.mark.parametrize(("limit", "within"), [(0.5, 500), (2.99, 500), (2.9999, 0.713)])
def test_the_first_passage_is_found_though_the_chance_falls_back(play, limit, within):
    """Two exact readings make it `3 * sin(2 * pi * t)`. Its peak, 0.71 ahead, barely passes the higher limits."""
    more = f'[report]\ndue = "time_until(x > {limit}, 0.5, within={within})"'
    rows = "t,y\n" + "".join(f"{t},{3 * math.sin(2 * math.pi * t)}\n" for t in (0, 0.54))
    table = play(model("Seasonal(period=1, size=9)", "Normal(mean=x, sd=1e-6)", data=TIMED, more=more), rows)
    assert table["due"][-1] == approx(0.46 + math.asin(limit / 3) / 2 / math.pi, rel=1e-5)


@pytest.mark.parametrize(("condition", "start"), [("{} > top", 0.46), ("top <= {}", 0.46), ("{} < -top", -0.04)])
def test_a_precise_reading_s_first_passage_is_found(play, condition, start):
    """As above, and the chance is exactly 0 at every time that is tried first."""
    condition = condition.format("Normal(mean=x, sd=1e-4)")
    more = f'[report]\ndue = "time_until({condition}, 0.9, within=500)"'
    rows = "t,y,top\n" + "".join(f"{t},{3 * math.sin(2 * math.pi * t)},2.99\n" for t in (0, 0.54))
    table = play(model("Seasonal(period=1, size=9)", "Normal(mean=x, sd=1e-7)", data=TIMED, more=more), rows)
    assert table["due"][-1] == approx(start + math.asin(stats.norm.ppf(0.9, 2.99, 1e-4) / 3) / 2 / math.pi, rel=1e-5)


@pytest.mark.parametrize("within", [50, 1e9, 1e30])
def test_a_huge_span_hides_no_early_passage(play, within):
    """The slope's walk takes the chance back to one half in the end."""
    more = f'[report]\ndue = "time_until(x > 3, 0.8, within={within})"'
    table = play(reading(TREND.replace("0.1))", "0.1), slope_sd=0.05)"), more=more), "t,y,z\n0,,0\n")
    due = optimize.brentq(lambda t: stats.norm.sf(3, t / 2, (1 + t**2 / 100 + t**3 / 1200) ** 0.5) - 0.8, 0, 30)
    assert table["due"][0] == approx(due, rel=1e-5)


@pytest.mark.parametrize("within", [5, 64])
def test_a_learned_period_sets_the_search(play, within):
    """The readings make it `3 * sin(2 * pi * t)`. Only a narrow peak passes the limit."""
    text = model("Seasonal(period=p, size=9)", "Normal(mean=x, sd=1e-4)", data=TIMED)
    text = text.replace("[prior]", '[prior]\np = "Normal(mean=1, sd=0.01)"')
    text += f'\n[report]\ndue = "time_until(x > 2.999, 0.5, within={within}) if step == 5 else 0"'
    rows = "t,y\n" + "".join(f"{t},{3 * math.sin(2 * math.pi * t)}\n" for t in (0, 0.3, 0.7, 1.1, 1.54))
    assert play(text, rows)["due"][-1] == approx(0.46 + math.asin(2.999 / 3) / 2 / math.pi, abs=1e-3)


def test_dates_advance_with_the_time_ahead(play):
    more = """
        [[predict]]
        x = "RandomWalk(sd=1 if t > '2024-01-10' else 0)"
        [report]
        soon = "sd(x, ahead=1)**2"
        later = "sd(x, ahead=2)**2"
        due = "time_until(x > -99 and time >= '2024-01-22', 0.5, 9)"
    """
    table = play(level(data=TIMED + '\nunit = "week"', more=more), "t,y\n2024-01-01,0\n")
    assert table.select("soon", "later", "due").row(0) == approx((0.5, 2.5, 3), rel=1e-5)


def test_a_wave_that_is_written_out_is_searched_as_closely(play):
    more = '[report]\ndue = "time_until(x * sin(2 * pi * elapsed) > 52.9 - elapsed, 0.5, within=100)"'
    table = play(model("Normal(mean=0, sd=9)", "Normal(mean=x, sd=1e-6)", data=TIMED, more=more), "t,y\n0,3\n")
    first = optimize.brentq(lambda t: 3 * math.sin(2 * math.pi * t) - 52.9 + t, 50, 50.25)
    assert table["due"][0] == approx(first, rel=1e-5)


def test_a_period_from_a_column_is_searched_as_closely(play):
    more = '[report]\ndue = "time_until(x > 2.9, 0.5, within=2**18) if t == 1 else 0"'
    rows = "t,y,p\n" + "".join(f"{t},{3 * math.sin(2 * math.pi * t)},1\n" for t in (0, 0.54))
    table = play(model("Seasonal(period=p, size=9)", "Normal(mean=x, sd=1e-6)", data=TIMED, more=more), rows + "1,,1\n")
    assert table["due"][-1] == approx(math.asin(2.9 / 3) / 2 / math.pi, rel=1e-5)


@pytest.mark.parametrize("kind", ["auto", "grid"])
def test_without_times_it_counts_whole_steps(play, kind):
    more = f'[report]\ndue = "time_until(x > 10, 0.2, 1000)"\n[belief]\nkind = "{kind}"'
    steps = np.arange(1000)
    expected = steps[stats.norm.sf(10, 0, np.sqrt(2 / 3 + steps)) >= 0.2][0]
    assert play(drifting(more=more), "y\n0\n").select("due", "warning").row(0) == (expected, None)


def test_a_table_counts_whole_steps_even_with_times(play):
    more = """[[predict]]
        x = "Markov({'good': {'good': 0.9, 'poor': 0.1}, 'poor': {'poor': 1}})"
        [report]
        due = "time_until(x == 'poor', 0.5, within=7.5)"
    """
    text = model("Categorical({'good': 1, 'poor': 0})", "Bernoulli(p=0.5)", data=TIMED, more=more)
    assert play(text, "t,y\n0,1\n2,1\n")["due"].to_list() == [7, 5]


def test_a_skipped_row_that_lacks_what_a_move_needs_has_no_forecast(play):
    model = """
        data = { time = "t", on_bad = "skip" }
        prior = { x = "Normal(mean=0, sd=1)" }
        predict = [{ x = "RandomWalk(sd=drift)" }]
        report = { later = "sd(x, ahead=3)" }
    """
    with pytest.warns(sb.AccuracyWarning, match="Skipped"):
        table = play(model, "t,drift\n0,1\n1,\n2,1\n")
    assert table["later"].to_list() == [approx(2), None, approx(5**0.5)]
