"""How rows become steps: order, time, blanks, bounds, events, keys and joins."""

import math

import polars as pl
import pytest
from pytest import approx
from scenario_texts import drifting, filtered, level, model, rate
from scipy import stats

import seqbayes as sb


def moments(table):
    return [approx((mean, sd**2)) for mean, sd in table[["x_mean", "x_sd"]].iter_rows()]


def test_columns_come_in_the_documented_order(play):
    more = '[report]\ntop = "quantile(x, 0.9)"\n[[alert]]\nname = "high"\nwhen = "top > 1"'
    table = play(drifting(data='key = "site"\ntime = "t"', more=more), "site,t,y\na,1,0\n")
    assert " ".join(table.columns) == "site step time belief x_mean x_sd top high log_evidence error warning"


def test_without_time_the_state_moves_before_the_first_row(play):
    assert moments(play(drifting(), "y\n2\n3\n")) == filtered([2, 3], [1, 1])


def test_rows_are_sorted_by_time_and_ties_keep_their_order(play):
    table = play(drifting(data='time = "t"'), "t,y\n7,4\n2,1\n7,9\n4.5,\n")
    assert table["time"].to_list() == [2, 4.5, 7, 7]
    assert moments(table) == filtered([1, None, 4, 9], [0, 2.5, 2.5, 0])


@pytest.mark.parametrize(("unit", "gaps"), [("day", [1, 14.5]), ("hours", [24, 348]), ("week", [1 / 7, 14.5 / 7])])
def test_dates_count_in_the_unit_from_the_start(play, unit, gaps):
    text = drifting(data=f'time = "t"\nunit = "{unit}"\nstart = 2024-02-19')
    table = play(text, "t,y\n2024-02-20,1\n2024-03-05 12:00,2\n")
    assert table["time"].to_list() == ["2024-02-20", "2024-03-05T12:00:00"]
    assert moments(table) == filtered([1, 2], gaps)


def test_where_compares_dates(play):
    assert play(level(data="where = \"t >= '2024-03-01'\""), "t,y\n28/02/2024,1\n13/03/2024,4\n")[
        "x_mean"
    ].to_list() == [2]


def test_an_event_follows_evolution_and_acts_once_on_first_and_tied_rows(play):
    event = '[[predict]]\nwhen = "note == \'dose\'"\nx = "Normal(mean=x + size * dt, sd=0)"'
    table = play(drifting(data='time = "t"', more=event), "t,y,note,size\n0,,Dose,2\n0,,dose,3\n9,,,\n")
    assert moments(table) == [(2, 1), (5, 1), (5, 10)]


def test_all_right_hand_sides_of_a_block_read_the_old_state(play):
    text = """
        prior = { a = "Normal(mean=1, sd=1)", b = "Normal(mean=5, sd=2)" }
        predict = [{ a = "Normal(mean=b, sd=0)", b = "Normal(mean=a, sd=0)" }]
        data = { time = "t", start = 0 }"""
    assert play(text, "t\n1\n")[["a_mean", "a_sd", "b_mean", "b_sd"]].row(0) == approx((5, 2, 1, 1))


def test_linear_moves_the_whole_state(play):
    text = """
        let = { motion = [[1, 2], [0, 1]] }
        prior = { p = "Normal(mean=0, sd=1)", v = "Normal(mean=3, sd=1)" }
        predict = [{ "p, v" = "Linear(motion, [[4, 0], [0, 0]])" }]"""
    assert play(text, "n\n1\n")[["p_mean", "p_sd"]].row(0) == approx((6, 3))


@pytest.mark.parametrize(
    ("value", "row", "expected"),
    [
        ("y", "<1,", stats.norm.cdf(1)),
        ("y", ">= 1,", stats.norm.sf(1)),
        ("below(y) if flag == '<' else y", "1,<", stats.norm.cdf(1)),
        ("below(y) if flag == '<' else y", "<1,<", stats.norm.cdf(1)),
        ("below(y) if flag == '<' else y", "1,", stats.norm.pdf(1)),
        ("y if present(y) else above(flag)", ",2", stats.norm.sf(2)),
        ("y if present(y) else above(flag)", "1,n/k", stats.norm.pdf(1)),
        ("between(y, y + flag)", "1,2", stats.norm.cdf(3) - stats.norm.cdf(1)),
        ("y / 1000", ",a", 1),
        ("col('Y') / 1000", "500,", stats.norm.pdf(0.5)),
    ],
)
def test_values_bounds_and_blanks(play, value, row, expected):
    table = play(model("Categorical({0: 1})", "Normal(mean=x, sd=1)", value), f"y,flag\n{row}\n")
    assert table["log_evidence"][0] == approx(math.log(expected))


def test_blank_values_are_counted_aloud_and_need_no_covariates(scenario):
    timeline = scenario(rate(data='path = "data.csv"'), data="y,km,note\n3,2,\n,,shut\n,1,\n").run()
    assert timeline.notes == ("Skipped 2 blank values of y (update[1]).",)
    assert (timeline.final.shape, timeline.final.rate) == (5, 3)


def test_count_stands_for_identical_rows(play):
    grouped, listed = play(level(more='count = "n"'), "y,n\n2,3\n9,0\n1,1\n"), play(level(), "y\n2\n2\n2\n1\n")
    for column in "x_mean", "x_sd", "log_evidence":
        assert grouped[column][-1] == approx(listed[column][-1])


def test_an_update_applies_only_when_its_condition_holds(play):
    table = play(level(more="when = \"status != 'void'\""), "y,status\n4,\nbroken,VOID\n")
    assert table["x_mean"].to_list() == approx([2, 2])


def test_keys_are_text_and_sorted_as_text(play):
    table = play(level(data='key = ["road", "km"]'), "road,km,y\nA,10,2\nA,9,4\n07,9,6\nA,10,4\n7,9,8\n")
    assert table[["road", "km", "step"]].rows() == [
        ("07", "9", 1),
        ("7", "9", 1),
        ("A", "10", 1),
        ("A", "10", 2),
        ("A", "9", 1),
    ]
    assert table["x_mean"].to_list() == approx([3, 4, 1, 2, 2])


@pytest.mark.parametrize("lengths", [(2, 2, 2, 2), (3, 1, 2, 4), (1, 1, 1, 1)])
def test_keys_that_come_in_runs_keep_their_own_rows_in_order(play, lengths):
    keys = [key for key, length in zip("baba", lengths, strict=True) for _ in range(length)]
    table = play(drifting(data='key = "k"'), "k,y\n" + "".join(f"{key},{y}\n" for y, key in enumerate(keys)))
    assert table["k"].to_list() == sorted(keys)
    for (key,), own in table.group_by("k"):
        values = [y for y, each in enumerate(keys) if each == key]
        assert own["step"].to_list() == list(range(1, len(values) + 1))
        assert moments(own) == filtered(values, [1] * len(values))


def test_each_key_starts_at_its_own_first_time_and_latest_keeps_its_last_row(play):
    text, data = drifting(data='key = "k"\ntime = "t"'), "k,t,y\nb,50,1\na,3,2\nb,52,3\na,1,5\nc,9,1\n"
    assert moments(play(text, data)) == filtered([5, 2], [0, 2]) + filtered([1, 3], [0, 2]) + filtered([1], [0])
    assert play(text, data, latest=True).equals(play(text, data)[[1, 3, 4]])


def test_a_key_that_leaves_the_closed_form_takes_no_other_with_it(play):
    text, data = level(data='key = "k"'), "k,y\na,1\na,<0\na,2\nb,1\nb,3\nc,>1\n"
    table = play(text, data)
    assert table["belief"].to_list() == ["gaussian", "grid", "grid", "gaussian", "gaussian", "grid"]
    assert table["x_mean"][2] == play(text, "k,y\na,1\na,<0\na,2\n")["x_mean"][2]
    assert play(text, data, latest=True)["x_mean"].to_list() == approx(table["x_mean"].gather([2, 4, 5]).to_list())


def test_priors_and_updates_use_the_joined_row(play):
    text = model("Gamma(shape=2, rate=2 / usual)", "Poisson(mean=x * km)", data='key = "site"\njoin = "sites.csv"')
    table = play(text, "site,y\nelm,3\nOak,0\n", sites="Site;usual;km\nOak;4;1,5\nElm;1;2\nAsh;;\n")
    assert dict(table[["site", "x_mean"]].rows()) == approx({"elm": 5 / 4, "Oak": 2 / 2})


def test_a_key_chooses_among_priors(play):
    prior = "Normal(mean=4, sd=1) if k == 'new' else Uniform(low=-50, high=50)"
    table = play(model(prior, "Normal(mean=x, sd=1)", data='key = "k"'), "k,y\nnew,2\nold,2\n")
    assert table["x_mean"].to_list() == approx([3, 2], abs=1e-4)


def test_a_key_draws_the_same_random_numbers_alone_and_among_others(play):
    text = level(data='key = "k"', more='[belief]\nkind = "particle"\nparticles = 500')
    together = play(text, "k,y\na,1\nb,1\n")
    assert together["x_mean"][1] == play(text, "k,y\nb,1\n")["x_mean"][0] != together["x_mean"][0]


def test_a_repeated_row_counts_once(play):
    assert play(level(data='id = "n"'), "n,y\n1,3\n2,3\n1,3\n")["x_mean"].to_list() == approx([1.5, 2])


@pytest.mark.parametrize(
    ("row", "word", "gaps"), [("2,oops", "oops", [0, 1, 1]), ("2,1e999", "1e999", [0, 1, 1]), ("soon,5", "soon", None)]
)
def test_skip_flags_a_bad_row_alone_and_goes_on(play, row, word, gaps):
    with pytest.warns(sb.AccuracyWarning):
        table = play(drifting(data='time = "t"\non_bad = "skip"'), f"t,y\n1,1\n{row}\n3,2\n")
    (warning,) = table["warning"].drop_nulls()
    assert word in warning
    assert "line 3" in warning
    assert moments(table)[-1] == filtered([1, 2], [0, 2])[-1]


@pytest.mark.parametrize("smooth", [False, True])
def test_skip_leaves_out_an_impossible_observation_and_keeps_the_other_sensor(play, smooth):
    second = '[[update]]\nvalue = "z"\ndist = "Normal(mean=x, sd=1)"'
    text = model("Categorical({0: 0.5, 1: 0.5})", "Bernoulli(p=0 * x)", data='on_bad = "skip"', more=second)
    with pytest.warns(sb.AccuracyWarning, match="impossible"):
        table = play(text, "y,z\n1,2\n0,\n", smooth=smooth)
    assert table["warning"].is_null().to_list() == [False, True]
    assert table["x_1"].to_list() == approx([1 / (1 + math.exp(-1.5))] * 2)


def test_a_data_frame_gives_the_same_as_its_file(scenario, play):
    frame = pl.DataFrame({"T": [3, 1], "y": [None, 2.5], "k": [7, 7]})
    text = drifting(data='time = "t"\nkey = "k"')
    assert scenario(text).run(frame).table.equals(play(text, frame.write_csv()))
