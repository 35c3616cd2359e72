"""Queries, forecasts, alerts and rival models, against closed forms."""

import math

import numpy as np
import pytest
from pytest import approx
from scenario_texts import drifting, level, model, rate
from scipy import stats

POSTERIOR = stats.norm(1, math.sqrt(0.5))  # `level`, after reading 2
NEXT = stats.norm(1, math.sqrt(1.5))
COUNT = stats.nbinom(5, 3 / 5)  # `rate`, after 3 events in 2 km, for another 2 km


def report(expression):
    return f'[let]\nreading = "Normal(mean=x, sd=1)"\ncrashes = "Poisson(mean=x * km)"\n[report]\nr = "{expression}"\n'


@pytest.mark.parametrize(("kind", "tolerance"), [("auto", 1e-8), ("grid", 1e-3)])
@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("mean(3 * x + limit)", 3.5),
        ("sd(reading)", NEXT.std()),
        ("median(exp(x))", math.e),
        ("mode(x)", 1),
        ("quantile(reading, 0.05)", NEXT.ppf(0.05)),
        ("quantile(x, p=limit / 2)", POSTERIOR.ppf(0.25)),
        ("prob(x > limit)", POSTERIOR.sf(0.5)),
        ("prob(x > mean(x) + sd(x))", stats.norm.sf(1)),
        ("prob(limit > reading)", NEXT.cdf(0.5)),
        ("prob(0 < reading <= 3)", NEXT.cdf(3) - NEXT.cdf(0)),
        ("prob(not (reading > 0 and reading < 3))", NEXT.cdf(0) + NEXT.sf(3)),
        ("prob(reading > 2 * x)", stats.norm.cdf(0, 1, math.sqrt(1.5))),
        ("corr(x, -2 * x)", -1),
        ("y - x_mean", 1),
    ],
)
def test_queries_of_a_level(play, expression, expected, kind, tolerance):
    table = play(level(more=report(expression) + f'[belief]\nkind = "{kind}"'), "y,limit\n2,0.5\n")
    assert table["r"][0] == approx(expected, abs=max(tolerance, 1e-4 * ("2 * x" in expression)))


@pytest.mark.parametrize("kind", ["auto", "grid"])
@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("crashes >= 3", COUNT.sf(2)),
        ("crashes > 3", COUNT.sf(3)),
        ("crashes < 3", COUNT.cdf(2)),
        ("crashes == 3", COUNT.pmf(3)),
        ("crashes != 3 and crashes <= 3", COUNT.cdf(2)),
        ("1 <= crashes < 2.5", COUNT.pmf(1) + COUNT.pmf(2)),
    ],
)
def test_conditions_on_a_count_tell_at_least_from_more_than(play, condition, expected, kind):
    table = play(rate(more=report(f"prob({condition})") + f'[belief]\nkind = "{kind}"'), "y,km\n3,2\n")
    assert table["r"][0] == approx(expected, abs=1e-4)


def test_queries_of_labels(play):
    signal = "Categorical({'wet': {'rain': 0.7, 'sun': 0.3}, 'dry': {'rain': 0.1, 'sun': 0.9}}, given=x)"
    more = f'[report]\nlikeliest = "mode(x)"\nsun = "prob({signal} == \'Sun\')"\nwet = "likeliest == \'wet\'"'
    table = play(model("Categorical({'wet': 0.5, 'dry': 0.5})", signal, more=more), "y\nrain\nsun\nsun\n")
    assert table[["likeliest", "wet"]].rows() == [("wet", True), ("wet", True), ("dry", False)]
    assert table["sun"][0] == approx(7 / 8 * 0.3 + 1 / 8 * 0.9)


@pytest.mark.parametrize("kind", ["auto", "grid"])
def test_a_forecast_may_look_a_different_way_ahead_on_each_row(play, kind):
    more = f'[report]\nr = "sd(x, ahead=10 - t)"\n[belief]\nkind = "{kind}"'
    table = play(drifting(data='time = "t"', more=more), "t,y\n0,1\n4.5,2\n10,3\n")
    assert table["r"].to_numpy() == approx(np.sqrt(table["x_sd"].to_numpy() ** 2 + [10, 5.5, 0]), rel=1e-4)


@pytest.mark.parametrize(("data", "factor"), [("", 0.5**3), ('time = "t"', 0.5)])
def test_ahead_is_many_steps_without_time_and_one_with_it_and_skips_events(play, data, factor):
    moves = '[[predict]]\nx = "Normal(mean=x / 2, sd=1)"\n[[predict]]\nwhen = "t == 1"\nx = "Normal(mean=x + 9, sd=1)"'
    table = play(level(data=data, more=moves + '\n[report]\nr = "mean(x, ahead=3)"'), "t,y\n1,4\n")
    assert table["r"][0] == approx(table["x_mean"][0] * factor)


def test_what_is_undefined_is_null_with_no_warning(play):
    text = """
        prior = { mu = "Flat()", sigma = "LogFlat()" }
        update = [{ value = "y", dist = "Normal(mean=mu, sd=sigma)" }]
        report = { centre = "median(mu)", p = "prob(mu > centre)", miss = "y - centre" }"""
    table = play(text, "y,n\n1,a\n3,b\n,c\n")
    assert table[["centre", "p", "miss"]].rows() == [(None,) * 3, approx((2, 0.5, 1)), (approx(2), approx(0.5), None)]
    assert table["warning"].null_count() == table["log_evidence"].null_count() == table["mu_mean"].null_count() == 3


@pytest.mark.parametrize("latest", [False, True])
def test_an_alert_holds_until_it_clears_and_never_crosses_keys(play, latest):
    alerts = '[[alert]]\nname = "held"\nwhen = "y > 5"\nclear = "y < 2"\n[[alert]]\nname = "now"\nwhen = "y > 5"'
    table = play(level(data='key = "k"', more=alerts), "k,y\na,6\na,1\na,7\na,3\nb,3\n", latest=latest)
    expected = [(True, True), (False, False), (True, True), (True, False), (False, False)]
    assert table[["held", "now"]].rows() == expected[3 * latest :]


@pytest.mark.parametrize("reports", ["", '[report]\nr = "prob(reading > 0)"'])
def test_rivals_are_weighted_by_their_evidence(play, reports):
    text = f"""
        prior = {{ x = "Normal(mean=0, sd=1)" }}
        update = [{{ value = "y", dist = "reading" }}]
        model.sharp = {{ weight = 3, let = {{ reading = "Normal(mean=x, sd=1)" }} }}
        model.blunt = {{ let = {{ reading = "Normal(mean=x, sd=3)" }}, prior = {{ x = "Normal(mean=1, sd=1)" }} }}
        {reports}"""
    values = np.array([2.0, -1.0, 0.5])
    row = play(text, "y\n2\n-1\n0.5\n").row(-1, named=True)
    joint, means, nexts = [], [], []
    for weight, mean, noise in (0.75, 0, 1), (0.25, 1, 9):
        joint.append(weight * stats.multivariate_normal.pdf(values, [mean] * 3, 1 + noise * np.eye(3)))
        means.append((mean + values.sum() / noise) / (1 + 3 / noise))
        nexts.append(stats.norm.sf(0, means[-1], math.sqrt(noise + 1 / (1 + 3 / noise))))
    weights = np.array(joint) / sum(joint)
    assert (row["belief"], row["log_evidence"]) == ("mixture", approx(math.log(sum(joint))))
    assert (row["model_sharp"], row["x_mean"]) == approx((weights[0], weights @ means))
    assert row.get("r", weights @ nexts) == approx(weights @ nexts)
