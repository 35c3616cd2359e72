import datetime
import pickle

import numpy as np
import pytest
from pytest import approx
from scenario_texts import filtered

import seqbayes as sb
from seqbayes import dist

READING = dist.Normal(mean="x", sd=1)
WALK = sb.RandomWalk(1)


def means(timeline):
    return approx(timeline.table["x_mean"].to_list())


def test_times_are_sorted_and_the_belief_holds_at_the_first():
    timeline = sb.run(sb.Gaussian(), READING.observe([3, 1, None]), transition=WALK, times=[8, 2, 5])
    assert timeline.table["time"].to_list() == [2, 5, 8]
    assert [mean for mean, _ in filtered([1, None, 3], [0, 3, 3])] == means(timeline)


@pytest.mark.parametrize(
    "times",
    [
        ["2024-02-28", "2024-03-01"],
        [datetime.date(2024, 2, 28), datetime.date(2024, 3, 1)],
        np.array(["2024-02-28", "2024-03-01"], "datetime64[ns]"),
    ],
)
def test_dates_count_in_days(times):
    timeline = sb.run(sb.Gaussian(), READING.observe([1, 3]), transition=WALK, times=times)
    assert [mean for mean, _ in filtered([1, 3], [0, 2])] == means(timeline)


def test_each_sensor_is_taken_on_each_row():
    timeline = sb.run(sb.Gaussian(), [READING.observe([2, None]), READING.observe([4, 6])])
    assert means(timeline) == [2, 3]


def test_a_series_goes_on_after_it_leaves_the_closed_form():
    values, belief = [1, 2, "<0", 1, 3], sb.Gaussian()
    timeline = sb.run(belief, READING.observe(values), transition=WALK)
    for value in values:
        belief = belief.predict(WALK).update(READING.observe(value))
    assert timeline.table["belief"].to_list() == ["gaussian"] * 2 + ["grid"] * 3
    assert (timeline.final.mean(), timeline.final.log_evidence) == approx((belief.mean(), belief.log_evidence))


def test_a_series_longer_than_one_window_loses_no_row():
    tosses = np.random.default_rng(0).integers(0, 2, 150_000)
    rivals = sb.Mixture({"flat": sb.Beta(1, 1), "fair": sb.Beta(50, 50)})
    table = sb.run(rivals, dist.Bernoulli(p="x").observe(tosses)).table
    heads, n = np.cumsum(tosses), np.arange(1, len(tosses) + 1)
    flat = table["model_flat"].to_numpy()
    assert np.allclose(table["x_mean"], flat * (1 + heads) / (2 + n) + (1 - flat) * (50 + heads) / (100 + n))


def test_the_final_belief_can_be_compared_with_one_from_a_loop():
    observed = READING.observe([1, None, 2])
    rivals = sb.Mixture({"run": sb.run(sb.Gaussian(), observed).final, "loop": sb.Gaussian().update(observed)})
    assert rivals.prob("model == 'run'") == approx(0.5)


@pytest.mark.parametrize("belief", [sb.Gaussian, lambda: sb.GaussianGrid(0, 1)])
def test_smoothing_conditions_on_every_row_and_keeps_the_filtered_evidence(belief):
    values, times = np.array([1.0, 4.0, 2.0]), np.array([0.0, 1.0, 6.0])
    options = {"transition": WALK, "times": times}
    smoothed = sb.run(belief(), READING.observe(values), smooth=True, **options)
    cov = 1 + np.minimum.outer(times, times)
    assert smoothed.table["x_mean"].to_numpy() == approx(cov @ np.linalg.solve(cov + np.eye(3), values), abs=1e-4)
    assert smoothed.table["log_evidence"].equals(
        sb.run(belief(), READING.observe(values), **options).table["log_evidence"]
    )
    assert "smoothed" in repr(smoothed)


def test_an_error_names_the_observation_as_it_was_given():
    with pytest.raises(sb.ImpossibleObservationError, match="observation 1:"):
        sb.run(sb.Beta(1, 1), dist.Bernoulli(p="x").observe([2, 1]), times=[5, 1])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"observed": [READING.observe([1]), READING.observe([1, 2])]}, "1 and 2"),
        ({"observed": READING.observe([])}, "no observations"),
        ({"observed": [1, 2]}, "not a likelihood"),
        ({"observed": READING.observe([1, 2]), "times": [1]}, "1 times"),
        ({"observed": READING.observe([1, 2]), "times": [1, np.nan]}, "blank"),
    ],
)
def test_bad_arguments_are_refused(arguments, words):
    with pytest.raises(sb.SeqbayesError, match=words):
        sb.run(sb.Gaussian(), **arguments)


def test_durations_count_in_days():
    readings = sb.dist.Normal(mean="x", sd=1).observe([None, None])
    times = np.array([0, 72], "timedelta64[h]")
    timeline = sb.run(sb.Gaussian(mean=0, sd=1), readings, transition=sb.RandomWalk(1), times=times)
    assert timeline.final.sd() == pytest.approx(2)


@pytest.mark.parametrize("form", [np.ma.asarray, list])
@pytest.mark.parametrize("kind", [float, int, "datetime64[D]"])
def test_a_masked_time_is_refused(kind, form):
    times = form(np.ma.array(np.arange(3).astype(kind), mask=[0, 1, 0]))
    with pytest.raises(sb.DataError, match="time is masked"):
        sb.run(sb.Gaussian(mean=0, sd=1), dist.Normal(mean="x", sd=1).observe([1, 2, 3]), times=times)


@pytest.mark.parametrize("weights", [{"kept": 1, "out": 0}, {"out": 0, "kept": 1}])
def test_a_model_of_weight_zero_may_be_left_out(weights):
    start, seen = sb.Gaussian(mean=0, sd=1), dist.Normal(mean="x", sd=1).observe([1, 2])
    rivals = sb.Mixture(dict.fromkeys(weights, start), weights)
    table = sb.run(rivals, {"kept": seen}, transition={"kept": sb.RandomWalk(1)}).table
    assert (table["x_mean"][-1], table["model_out"][-1]) == approx((1.5, 0))


@pytest.mark.parametrize("belief", [sb.Gaussian(0, 1), sb.GaussianGrid(0, 1)], ids=["exact", "grid"])
def test_a_timeline_can_be_pickled(belief):
    timeline = sb.run(belief, READING.observe([1, 2]), forecast=1)
    assert pickle.loads(pickle.dumps(timeline)).table.equals(timeline.table)
