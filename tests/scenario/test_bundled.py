"""The bundled scenarios run without a warning, and tell the truth in their opening comments."""

import functools
import itertools

import numpy as np
import polars as pl
import pytest
from pytest import approx
from scipy import special, stats

import seqbayes as sb
from benchmarks.sweep import mixtures
from benchmarks.sweep.references import Axis, mixed
from seqbayes.hidden import shown
from seqbayes.scenario.scenario import bundled, plan_of


@functools.cache
def table(name):
    return sb.Scenario.load(name).run().table


def data(name):
    return pl.read_csv(bundled()[name].with_suffix(".csv"), infer_schema_length=None)


def years(dates):
    days = dates.str.to_date().to_physical().to_numpy()
    return (days - days[0]) / 365.25


def on_log_scale(prior, reach=8):
    return Axis(
        lambda u: prior.median() * np.exp(u), lambda u: prior.logpdf(x := prior.median() * np.exp(u)) + np.log(x), reach
    )


def assert_ends_as(name, posterior, unknowns):
    last, moments = table(name).row(-1, named=True), posterior.moments(posterior.now)
    assert (last["belief"], last["log_evidence"]) == ("grid", approx(posterior.log_evidence, abs=1e-4))
    for each in unknowns:
        assert (last[f"{each}_mean"], last[f"{each}_sd"]) == approx(moments[each], abs=1e-4 * moments[each][1])


@pytest.mark.parametrize("name", bundled())
def test_it_runs_without_a_warning_and_says_where_its_data_come_from(name):
    story = " ".join(line for line in bundled()[name].read_text("utf-8").split("title =")[0].splitlines())
    assert any(source in story for source in ("simulated", "Real data", "made-up"))
    assert table(name)["warning"].is_null().all()


@pytest.mark.parametrize("name", bundled())
def test_all_that_its_report_shows_has_a_label(name):
    plan = plan_of(name)
    results = (each.name for each in (*plan.reports, *plan.alerts))
    assert {*shown(plan.source.unknowns), *results, *plan.source.data.key} <= plan.labels.keys()


@pytest.mark.parametrize(
    ("name", "column", "expected"),
    [
        ("fire-alarm", "building_fire", approx([0.2784, 0.8837], abs=5e-5)),
        ("traffic", "rate_mean", approx([1.40e-5, 5.64e-6], rel=1e-3)),
        ("disease-screening", "patient_sick", approx([8 / 107, 64 / 163])),
        ("earthquake", "intensity_important", approx([12 / 29])),
        ("mercury", "concentration_mean", approx([5.2], abs=1e-4)),
    ],
)
def test_the_worked_examples(name, column, expected):
    assert table(name)[column].to_list() == expected


def test_the_nile_has_its_published_likelihood():
    assert table("nile")["log_evidence"][-1] == approx(-641.5856, abs=1e-4)


def test_concrete_finds_the_strength_that_it_was_simulated_with():
    last = table("concrete").row(-1, named=True)
    assert abs(last["mu_mean"] - 42) < 2.5 * last["mu_sd"]
    assert abs(last["sigma_mean"] - 2) < 2.5 * last["sigma_sd"]


def test_a_survey_settles_what_the_sum_cannot():
    vague, surveyed = table("two-streams").row(-1, named=True), table("two-streams-surveyed").row(-1, named=True)
    assert vague["correlation"] < -0.99
    assert surveyed["b_sd"] == approx(np.sqrt(1 + 4 / 20), rel=1e-4)


def test_the_coal_mine_rate_falls_near_1890():
    rates = dict(table("coal-mines")[["time", "rate_mean"]].rows())
    assert rates[1880] > 2.5 > 1.3 > rates[1900]


def test_the_vague_basis_is_students_t_on_the_logs():
    logs = np.log(data("concrete")["strength_mpa"][:5].to_numpy())
    expected = np.exp(logs.mean() + stats.t.ppf(0.05, 4) * logs.std(ddof=1) * np.sqrt(6 / 5))
    assert table("characteristic-strength").filter(basis="EN 1990")["characteristic"][-1] == approx(expected)


def test_only_the_slipping_mix_ends_with_an_alert():
    last = table("plant-qc").unique("mix", keep="last")
    assert last.filter("low_strength")["mix"].to_list() == ["C30-B"]


def test_the_proof_loads_give_the_index_of_a_plain_sum():
    scores, dead = np.meshgrid(np.linspace(-9, 9, 801), np.linspace(60, 380, 201))
    reserve, weights = 600 * np.exp(0.11 * scores) - dead, stats.norm.pdf(scores) * stats.norm.pdf(dead, 220, 20)
    chances = []
    for load in -np.inf, 200, 320:
        weights = weights * stats.norm.sf(load, reserve, 10)
        chances.append(np.average(stats.gumbel_r.sf(reserve, 120, 15), weights=weights))
    assert table("proof-load")["p_fail"].to_list() == approx(chances, rel=0.02, abs=0)
    assert table("proof-load")["index"].to_list() == approx(stats.norm.isf(chances), abs=0.005)
    assert table("proof-load")["index"][[0, 2]].to_list() == approx([3.9, 5.1], abs=0.05)


def test_the_noise_levels_of_the_nile_are_those_of_plain_kalman_filters():
    flows, gaps = data("nile")["volume"].to_numpy(), np.arange(100) > 0
    posterior = mixtures.solve(
        lambda noise, drift: mixtures.kalman(["level"], flows, 1, noise, [1000], [300], 0, step_sd=[drift], gaps=gaps),
        {"noise": on_log_scale(stats.lognorm(1, scale=100)), "drift": on_log_scale(stats.lognorm(1, scale=30))},
    )
    assert_ends_as("nile-noise", posterior, ["noise", "drift", "level"])
    (noise, _), (drift, _) = posterior.now["noise"], posterior.now["drift"]
    flow_at = posterior.quantile("level", noise**2 + 10 * drift**2)
    assert flow_at(table("nile-noise")["p_dry_in_10y"][-1]) == approx(600, abs=0.1)


def test_the_earthquake_regimes_are_those_of_the_forward_algorithm():
    """By the midpoint rule, and to the accuracy of particles."""
    middles = (np.arange(16) + 0.5) / 16
    mesh = np.meshgrid(10 + 10 * middles, 4 + 13 * middles, 0.4 * middles, 0.5 * middles)
    calm_rate, extra, onset, ending = points = np.reshape(mesh, (4, -1))
    rows = mixtures.poisson(data("earthquake-regimes")["earthquakes"], np.array([calm_rate, calm_rate + extra]))
    moves = mixtures.matrix([[1 - onset, onset], [ending, 1 - ending]])
    first = 0.5 * next(rows)  # The prior holds in the first year, before any move.
    logs, now, _ = mixtures.forward(["calm", "active"], first, rows, 0, moves)
    logs += stats.gamma.logpdf(calm_rate, 4, scale=5) + stats.gamma.logpdf(extra, 2, scale=5)
    logs += stats.beta.logpdf(onset, 1, 4) + stats.beta.logpdf(ending, 1, 4) + np.log(10 * 13 * 0.4 * 0.5 / 16**4)
    last, weights = table("earthquake-regimes").row(-1, named=True), special.softmax(logs)
    assert last["log_evidence"] == approx(special.logsumexp(logs), abs=4 * last["error"])
    for name, mean, sd in zip(["calm_rate", "extra", "onset", "ending"], *mixed(weights, points), strict=True):
        assert (last[f"{name}_mean"], last[f"{name}_sd"]) == approx((mean, sd), abs=0.15 * sd)
    active_next = now["calm"][0] * onset + now["active"][0] * (1 - ending)
    assert last["expected_next_year"] == approx(weights @ (calm_rate + extra * active_next), rel=0.01)


def test_the_concrete_regression_is_that_of_the_normal_equations():
    *ingredients, age, strength = data("concrete-regression").to_numpy().T
    design = np.column_stack(
        [np.ones(len(age)), np.transpose(ingredients) - [350, 0, 0, 185, 0, 1030, 780], np.log(age / 28)]
    )
    names = ["base", *(f"per_{each}" for each in data("concrete-regression").columns[:7]), "ageing"]
    centre, sds = 35 * np.eye(9)[0], np.array([20, *[0.5] * 7, 20])

    def given(scatter):
        cov = np.linalg.inv(np.diag(sds**-2) + design.T @ design / scatter[:, None, None] ** 2)
        mean = centre + cov @ design.T @ (strength - 35) / scatter[:, None] ** 2
        # Likelihood times prior over posterior is the evidence, at any point.
        logs = stats.norm.logpdf(strength, mean @ design.T, scatter[:, None]).sum(axis=1)
        logs += stats.norm.logpdf(mean, centre, sds).sum(axis=1) + np.linalg.slogdet(2 * np.pi * cov)[1] / 2
        return logs, {name: (mean[:, i], cov[:, i, i]) for i, name in enumerate(names)}, {}

    posterior = mixtures.solve(given, {"scatter": on_log_scale(stats.lognorm(0.5, scale=7), reach=1)})
    assert_ends_as("concrete-regression", posterior, [*names, "scatter"])
    means = {name: mean for name, (mean, _) in posterior.moments(posterior.now).items()}
    assert table("concrete-regression")["slag_worth"][-1] == approx(means["per_slag"] / means["per_cement"], rel=1e-4)


def test_the_parts_of_co2_are_those_of_their_covariance_functions():
    rows = data("co2").drop_nulls()
    t, y = years(rows["date"]), rows["co2"].to_numpy()
    least, apart = np.minimum.outer(t, t), np.abs(np.subtract.outer(t, t))
    covs = {
        "trend": 100 + np.outer(t, t) + 0.15**2 * least**2 * (least / 3 + apart / 2),
        "season": (9 + 0.03**2 * least) * (np.cos(2 * np.pi * apart) + np.cos(4 * np.pi * apart)),
        "weather": 0.4**2 * np.exp(-apart / 0.3),
    }
    variances, directions = np.linalg.eigh(sum(covs.values()))  # Along these the readings are independent.
    residuals = (y - 315 - t) @ directions

    def given(noise):
        totals, parts = variances + noise[:, None] ** 2, {}
        for (name, cov), mean in zip(covs.items(), [315 + t[-1], 0, 0], strict=True):
            shared = cov[-1] @ directions
            parts[name] = mean + shared / totals @ residuals, cov[-1, -1] - shared / totals @ shared
        return stats.norm.logpdf(residuals, 0, np.sqrt(totals)).sum(axis=1), parts, {}

    posterior = mixtures.solve(given, {"noise": on_log_scale(stats.lognorm(0.5, scale=0.3), reach=1)})
    assert_ends_as("co2", posterior, ["noise", *covs])


def test_the_dam_is_a_sum_over_the_surveys_at_which_it_may_have_shifted():
    """Given those it is a regression. Four shifts or more have too little chance to show."""
    t, y = years(data("dam")["date"]), data("dam")["displacement_mm"].to_numpy() - 12
    steady = 4 + 25 * np.cos(2 * np.pi * np.subtract.outer(t, t)) + 0.3**2 * np.eye(len(t))
    steps = np.tri(len(t))[:, 1:]
    solved = np.linalg.solve(steady, steps)
    precisions, pulls = steps.T @ solved + np.eye(len(t) - 1) / 9, y @ solved
    log_odds = np.log(np.expm1(0.05 * np.diff(t)))
    logs = [[0.0]]
    for count in 1, 2, 3:
        at = np.array(list(itertools.combinations(range(len(t) - 1), count)))
        precision = precisions[at[:, :, None], at[:, None]]
        gains = np.vecdot(pulls[at], np.linalg.solve(precision, pulls[at, None])[..., 0])
        logs.append(log_odds[at].sum(axis=1) + (gains - np.linalg.slogdet(9 * precision)[1]) / 2)
    expected = stats.multivariate_normal.logpdf(y, cov=steady) - 0.05 * t[-1] + special.logsumexp(np.concatenate(logs))
    assert table("dam")["log_evidence"][-1] == approx(expected, abs=1e-4)


def test_the_dams_alert_is_on_from_the_second_survey_after_its_shift():
    after = table("dam").filter(pl.col("time") >= "2022-09-01")
    assert table("dam").filter(pl.col("regime_shift") > 0.5)["time"].to_list() == [after["time"][0]]
    assert table("dam").filter("moved")["time"].to_list() == after["time"][1:].to_list()


def test_the_years_until_a_bridge_is_likely_poor_are_those_of_powers_of_its_table():
    sound, yearly = table("bridges")["deck_good", "deck_fair"].to_numpy(), np.array([[0.94, 0.06], [0, 0.93]])
    chances = np.array([1 - (sound @ np.linalg.matrix_power(yearly, n)).sum(axis=1) for n in range(51)])
    assert table("bridges")["years_to_poor"].to_list() == (chances >= 0.5).argmax(axis=0).tolist()


def test_the_pumps_are_those_of_a_sum_over_their_common_prior():
    failures, hours = data("pumps")["failures"].to_numpy(), data("pumps")["khours"].to_numpy()
    shape, rate = np.exp(np.meshgrid(np.linspace(-5, 3, 150), np.linspace(-16, 4, 250)))[..., None]
    logs = stats.nbinom.logpmf(failures, shape, rate / (rate + hours)).sum(axis=-1, keepdims=True)
    weights = special.softmax(logs + stats.expon.logpdf(shape) + stats.gamma.logpdf(rate, 0.1) + np.log(shape * rate))
    spared = np.sum(weights * ((rate + hours) / (rate + hours + 1)) ** (shape + failures), axis=(0, 1))
    pumps = table("pumps").sort(pl.col("pump").cast(int))
    assert pumps["rate_mean"].to_list() == approx(
        np.sum(weights * (shape + failures) / (rate + hours), (0, 1)), rel=1e-4
    )
    assert pumps["p_fails_in_1000h"].to_list() == approx(1 - spared, abs=2e-4)
