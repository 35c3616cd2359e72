"""Each key's answers are held to quadrature over one shared unknown, or to a closed form."""

import numpy as np
import pytest
from pytest import approx
from scipy import optimize, special, stats

import seqbayes as sb
from seqbayes.filters.pooled.members import Stage
from seqbayes.filters.pooled.rules import Cells

SHARED = {"s": "LogNormal(log_mean=0, log_sd=0.5)"}
Z = np.linspace(-9, 9, 3601)
S, PRIOR = np.exp(Z / 2), special.softmax(-(Z**2) / 2)

COUNTS = {"k": ["a", "b", "c", "new"], "y": [3, 12, 0, None]}
RATES = SHARED, "Gamma(shape=2, rate=s)", "Poisson(mean=x)"
SHAPES = np.array([[5], [14], [2], [2]])
SCALES = 1 / (S + np.array([[1], [1], [1], [0]]))


def given(likelihoods):
    """The evidence and the posterior's weights, from a row of likelihoods for each key."""
    weights = PRIOR * np.prod(likelihoods, axis=0)
    return np.log(weights.sum()), weights / weights.sum()


EVIDENCE, WEIGHTS = given(stats.nbinom.pmf([[3], [12], [0]], 2, S / (S + 1)))


def assert_moments(table, weights, means, variances, name="x"):
    mean = means @ weights
    sd = np.sqrt((means**2 + variances) @ weights - mean**2)
    assert (np.abs(table.select(f"{name}_mean", f"{name}_sd").to_numpy().T - np.c_[mean, sd].T) < 1e-4 * sd).all()


def test_rules_answer_for_every_key(pooled, alone):
    report = {
        "p": "prob(x > 3 * s)",
        "rare": "prob(x < 0.001)",
        "none": "prob(x < 0)",
        "middle": "median(x)",
        "count": "quantile(Poisson(mean=x), 0.9)",
        "zero": "prob(Poisson(mean=x) == 0)",
    }
    table, law = pooled(*RATES, COUNTS, report=report), stats.gamma(SHAPES, scale=SCALES)
    counts = stats.nbinom.cdf(np.arange(60)[:, None, None], SHAPES, 1 / (1 + SCALES)) @ WEIGHTS
    assert_moments(table, WEIGHTS, *law.stats())
    assert_moments(table, WEIGHTS, S, 0, "s")
    assert table["log_evidence"].to_list() == approx([EVIDENCE] * 4, abs=1e-4)
    assert table["p"].to_list() == approx(law.sf(3 * S) @ WEIGHTS, abs=1e-3)
    assert table["rare"].to_list() == approx(law.cdf(0.001) @ WEIGHTS, rel=0.02, abs=1e-9)
    assert law.cdf(table["middle"].to_numpy()[:, None]) @ WEIGHTS == approx(0.5, abs=1e-3)
    assert table["count"].to_list() == (counts < 0.9).sum(axis=0).tolist()
    assert table["zero"].to_list() == approx(counts[0], rel=0.02)
    assert table["none"].max() == 0 and not alone


@pytest.mark.parametrize("outside", ["x < 1 or x > 5", "abs(x - 3) > 2", "not (1 < x and x < 5)"])
def test_rules_answer_for_being_out_of_tolerance(pooled, alone, outside):
    table, law = pooled(*RATES, COUNTS, report={"p": f"prob({outside})"}), stats.gamma(SHAPES, scale=SCALES)
    assert table["p"].to_list() == approx((law.cdf(1) + law.sf(5)) @ WEIGHTS, abs=1e-3) and not alone


def test_a_query_with_no_closed_form_goes_key_by_key(pooled):
    table = pooled(*RATES, COUNTS, report={"logged": "mean(log(x))", "p": "prob(x * x > s)"})
    assert table["logged"].to_list() == approx((special.digamma(SHAPES) + np.log(SCALES)) @ WEIGHTS, abs=1e-4)
    assert table["p"].to_list() == approx(stats.gamma.sf(np.sqrt(S), SHAPES, scale=SCALES) @ WEIGHTS, abs=1e-3)


def test_one_key_with_no_closed_form_leaves_the_others_to_the_rules(pooled, alone):
    table = pooled(*RATES, COUNTS | {"w": [1, 0, 2, 3]}, report={"m": "mean(x * w)"})
    assert table["m"].to_list() == approx((SHAPES * SCALES) @ WEIGHTS * [1, 0, 2, 3], rel=1e-4)
    assert alone == {1}


@pytest.mark.parametrize(("kind", "factor"), [("grid", 1.02), ("particle", 1.5)])
def test_a_rare_event_that_comes_from_the_tail_of_a_shared_unknown(pooled, kind, factor):
    """At the centre of the posterior, its probability is under 1e-50."""
    blank, report = {"k": ["new"], "y": [None]}, {"p": "prob(x > 9)", "q": "prob(x > 14)"}
    table = pooled(SHARED, "Normal(mean=s, sd=0.5)", "Normal(mean=x, sd=1)", blank, report=report, kind=kind)
    ratios = table.select("p", "q").row(0) / (stats.norm.sf([[9], [14]], S, 0.5) @ PRIOR)
    assert np.abs(np.log(ratios)).max() < np.log(factor)


@pytest.mark.parametrize("mean", ["30 * (s > 6)", "30 if s > 6 else 0", "3 * abs(s - 6) + 3 * s - 18"])
def test_a_choice_that_is_made_far_out_is_not_missed(pooled, mean):
    table = pooled(SHARED, f"Normal(mean={mean}, sd=1)", "Normal(mean=x, sd=1)", {"k": ["new"], "y": [None]})
    law = stats.lognorm(0.5)
    true = law.expect(lambda s: 6 * (s - 6), lb=6) if "abs" in mean else 30 * law.sf(6)
    assert table["x_mean"][0] == approx(true, abs=1e-4)


def test_a_blank_key_may_have_no_sd(pooled):
    """The posterior of `s` goes as its 0.4th power near zero, so `1 / s` has a mean but no variance."""
    table = pooled({"s": "Gamma(shape=0.5, rate=1)"}, "Gamma(shape=0.3, rate=s)", "Poisson(mean=x)", COUNTS)
    assert table["x_sd"].is_null().to_list() == [False, False, False, True]
    assert table["x_mean"].null_count() == 0


def test_four_shared_unknowns_go_on_particles_which_need_no_search(pooled, alone):
    """All is jointly normal."""
    rng, shared = np.random.default_rng(0), dict.fromkeys("abcd", "Normal(mean=0, sd=1)")
    design, y = np.c_[np.ones(12), rng.normal(size=(12, 3))], rng.normal(size=12)
    columns = {"k": list("abcdefghijkl"), "y": y} | dict(zip("uvw", design.T[1:], strict=True))
    prior = design @ design.T + np.eye(12)
    gain = prior @ np.linalg.inv(prior + np.eye(12))
    mean, sd = gain @ y, np.sqrt(np.diag(gain))
    model = shared, "Normal(mean=a + b * u + c * v + d * w, sd=1)", "Normal(mean=x, sd=1)"
    table = pooled(*model, columns | {"limit": mean + 5 * sd}, report={"p": "prob(x > limit)"})
    assert table["belief"][0] == "particle" and not alone
    assert (np.abs(table.select("x_mean", "x_sd").to_numpy().T - [mean, sd]) < 0.05 * sd).all()
    assert np.abs(np.log(table["p"].to_numpy() / stats.norm.sf(5))).max() < np.log(1.5)


def test_a_discrete_shared_unknown(pooled, alone):
    shared, prior = {"s": "Categorical({'low': 0.5, 'high': 0.5})"}, "Gamma(shape=2, rate=0.3 if s == 'low' else 0.7)"
    table, rates = pooled(shared, prior, "Poisson(mean=x)", COUNTS), np.array([0.3, 0.7])
    chances = special.softmax(stats.nbinom.logpmf([[3], [12], [0]], 2, rates / (rates + 1)).sum(axis=0))
    assert table["s_low"][0] == approx(chances[0], abs=0.03)
    assert table["x_mean"].to_list() == approx(SHAPES / (rates + np.c_[[1, 1, 1, 0]]) @ chances, rel=0.03)
    assert not alone


@pytest.mark.parametrize(("kind", "factor"), [("grid", 1.02), ("particle", 1.5)])
def test_the_column_of_a_rare_state_is_right_in_proportion(pooled, kind, factor):
    """Only the far tail of the noise could take a reading to the other state."""
    y = np.array([14, 0.1, -0.5, 0.7, 1])
    model = SHARED, "Categorical({0: 0.5, 1: 0.5})", "Normal(mean=14 * x, sd=s)"
    table = pooled(*model, {"k": list("abcde"), "y": y}, kind=kind)
    logs = stats.norm.logpdf(y[:, None, None], [[0], [14]], S)
    chances = special.softmax(logs, axis=1) @ given(np.exp(logs).sum(axis=1))[1]
    assert np.abs(np.log(table.select("x_0", "x_1").to_numpy() / chances)).max() < np.log(factor)
    assert not table["warning"].count()


def test_the_column_of_a_rare_shared_state_is_right_in_proportion(pooled):
    shared, prior = {"s": "Categorical({'low': 0.5, 'high': 0.5})"}, "Gamma(shape=2, rate=0.3 if s == 'low' else 5)"
    table, rates = pooled(shared, prior, "Poisson(mean=x)", COUNTS), np.array([0.3, 5])
    chances = special.softmax(stats.nbinom.logpmf([[3], [12], [0]], 2, rates / (rates + 1)).sum(axis=0))
    assert chances[1] < 1e-6 and table["s_high"][0] == approx(chances[1], rel=0.3)


@pytest.mark.parametrize("trials", [40, 3000])
def test_successes_in_many_trials(pooled, trials):
    report = {"p": f"prob(Binomial(n={trials}, p=x) > {0.9 * trials})"}
    table = pooled(SHARED, "Beta(a=s, b=2)", "Binomial(n=20, p=x)", {"k": ["a"], "y": [15]}, report=report)
    weights = given([stats.betabinom.pmf(15, 20, S, 2)])[1][::20]
    chances = stats.betabinom.pmf(np.arange(0.9 * trials + 1, trials + 1)[:, None], trials, S[::20] + 15, 7).sum(axis=0)
    assert table["p"][0] == approx(20 * chances @ weights, rel=0.02)


def test_states_that_decay_at_a_shared_rate(pooled):
    columns = {"k": list("aabbcc"), "t": [0, 0.2, 0, 1, 0, 2], "y": [0, 0, 0, 1, 0, None]}
    report = {"best": "mode(x)", "middle": "median(x)", "when": "time_until(x == 1, 0.6, within=10)"}
    model = SHARED, "Categorical({0: 1.0, 1: 0.0})", "Bernoulli(p=x)"
    table = pooled(*model, columns, move="Markov(rates={0: {1: s}})", report=report)
    weights = given([np.exp(-0.2 * S), -np.expm1(-S)])[1]
    assert table["x_0"].to_list() == approx([1, 0, np.exp(-2 * S) @ weights], abs=1e-4)
    assert table["best"].cast(float).to_list() == table["middle"].to_list() == [0, 1, 1]
    assert table["when"].to_list() == approx(
        [optimize.brentq(lambda t: np.exp(-t * S) @ weights - 0.4, 0, 9), 0, 0], abs=2e-3
    )


def test_time_until_does_not_refine_chances_far_from_its_level(pooled, monkeypatch):
    """After a long wait the chance of being sound is tiny, and rests on the far tail of `s`."""
    rungs, at = set(), Stage.at
    monkeypatch.setattr(Stage, "at", lambda stage, some, points: rungs.add(type(points)) or at(stage, some, points))
    model, report = (
        (SHARED, "Categorical({0: 1.0, 1: 0.0})", "Bernoulli(p=x)"),
        {"when": "time_until(x == 1, 0.6, 1e5)"},
    )
    table = pooled(*model, {"k": ["a"], "t": [0], "y": [0]}, move="Markov(rates={0: {1: s}})", report=report)
    assert table["when"][0] == approx(optimize.brentq(lambda t: np.exp(-t * S) @ PRIOR - 0.4, 0, 9), abs=2e-3)
    assert Cells not in rungs


def test_counts_bounds_chosen_priors_and_an_update_of_shared_unknowns_alone(pooled):
    columns = {"k": list("aab"), "y": ["1", ">2", "3"], "n": [2, 1, 1], "g": list("uuv"), "w": [0.5, 9, 9]}
    updates = [
        {"value": "y", "dist": "Exponential(rate=x)", "count": "n"},
        {"value": "w", "dist": "Exponential(rate=s)", "when": "n > 1"},
    ]
    table = pooled(SHARED, "Gamma(shape=2, rate=s) if g == 'u' else Gamma(shape=3, rate=s)", updates, columns)
    evidence, weights = given([6 * S**2 / (S + 4) ** 4, 3 * S**3 / (S + 3) ** 4, S * np.exp(-S / 2)])
    assert table["log_evidence"][0] == approx(evidence, abs=1e-4)
    assert_moments(table, weights, *stats.gamma.stats(4, scale=1 / (S + np.c_[[4, 3]])))


def test_an_event_draws_a_key_afresh(pooled):
    columns, event = (
        {"k": list("aab"), "y": [4, 1, 2], "new": [0, 1, 0]},
        {"when": "new > 0", "x": "Normal(mean=0, sd=s)"},
    )
    table = pooled(SHARED, "Normal(mean=0, sd=s)", "Normal(mean=x, sd=1)", columns, move=[event], smooth=True)
    y, share = np.c_[columns["y"]], S**2 / (S**2 + 1)
    assert_moments(table, given(stats.norm.pdf(y, 0, np.hypot(S, 1)))[1], share * y, share)


def test_an_improper_posterior_is_explained(pooled):
    """The likelihood levels off as `s` shrinks to 0, where its prior has infinite mass."""
    with pytest.warns(sb.AccuracyWarning, match="shared unknowns is improper"):
        table = pooled({"s": "LogFlat()"}, "Normal(mean=0, sd=s)", "Normal(mean=x, sd=5)", {"k": [1, 2], "y": [1, 2]})
    assert table["x_mean"].is_null().all() and table["warning"].is_not_null().all()


def test_a_shared_state_that_the_data_settle_brings_no_warning(pooled):
    shared = {"on": "Bernoulli(p=0.5)", "mu": "Normal(mean=0, sd=5)"}
    table = pooled(shared, "Normal(mean=mu, sd=0.1 + on)", "Normal(mean=x, sd=0.1)", {"k": [1, 2], "y": [0, 4]})
    evidence = np.log(0.5) + stats.multivariate_normal.logpdf([0, 4], cov=25 + 1.22 * np.eye(2))
    assert table.select("on_1", "log_evidence", "warning").row(0) == (approx(1), approx(evidence, abs=0.1), None)


def test_keys_may_start_flat(pooled):
    table = pooled(SHARED, "Flat()", "Normal(mean=x, sd=s)", {"k": list("aabc"), "y": [1, 4, 2, None]})
    assert_moments(
        table[:2], given([stats.norm.pdf(3, 0, 2**0.5 * S)])[1], np.c_[[2.5, 2]] + 0 * S, S**2 / np.c_[[2, 1]]
    )
    assert table["x_mean"][2] is table["log_evidence"][0] is None


def test_forgetting_cannot_be_smoothed(pooled):
    with pytest.raises(sb.ModelError, match="Forget does not say where each value goes"):
        pooled(*RATES, {"k": list("aa"), "y": [1, 2]}, move="Forget(0.8, Gamma(shape=2, rate=s))", smooth=True)
