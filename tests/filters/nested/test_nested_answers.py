"""Queries and smoothing carry the doubt about the parameters."""

import functools
import warnings

import numpy as np
import pytest
from nested_references import (
    CHAIN_PRIORS,
    COUNT,
    COUNTS,
    GRID,
    LEVEL_PRIORS,
    LEVELS,
    PARTICLE,
    READING,
    SWITCH,
    WALK,
    LocalLevel,
    TwoRegimes,
    assert_agrees,
)
from pytest import approx
from scipy import special, stats

import seqbayes as sb
from seqbayes import dist
from seqbayes.filters.nested import smoothing

BOTH = pytest.mark.parametrize("make", [sb.Grid, sb.Particle])
SCENARIO = {
    "prior": {name: str(prior) for name, prior in LEVEL_PRIORS.items()},
    "predict": [{"level": "RandomWalk(sd=drift)"}],
    "update": [{"value": "y", "dist": "Normal(mean=level, sd=noise)"}],
}


@functools.cache
def level(make):
    return sb.run(make(LEVEL_PRIORS), READING.observe(LEVELS), transition=WALK).final, LocalLevel(LEVELS)


@functools.cache
def regimes(make):
    return sb.run(make(CHAIN_PRIORS), COUNT.observe(COUNTS), transition=SWITCH).final, TwoRegimes(COUNTS)


def near(value, make, *, small=False):
    shares = (0.02, 0.5) if small else (1e-4, 0.03)
    return approx(value, rel=shares[make is sb.Particle], abs=0)


@BOTH
@pytest.mark.parametrize("sds", [1, 4, 8])
def test_tails_of_an_inner_unknown_and_of_the_next_reading(make, sds):
    belief, truth = level(make)
    limit, sd = (mean := truth.summary["level"])[0] - sds * mean[1], np.sqrt(truth.var)
    chance = truth.mean(stats.norm.cdf(limit, truth.level, sd))
    assert belief.prob(f"level < {limit}") == near(chance, make, small=sds > 1)
    assert belief.marginal("level").quantile(chance) == approx(limit, abs=(1e-3 if make is sb.Grid else 0.2) * mean[1])
    seen = truth.mean(stats.norm.cdf(limit, truth.level, np.hypot(sd, truth.noise)))
    assert belief.predictive(READING).cdf(limit) == near(seen, make, small=sds > 1)


@BOTH
def test_quantities_that_mix_inner_and_outer_unknowns(make):
    belief, truth = level(make)
    assert belief.mean("level * drift") == near(truth.mean(truth.level * truth.drift), make)
    assert belief.mean("exp(level / 5)") == near(
        truth.mean(np.exp(truth.level / 5 + truth.var.clip(max=100) / 50)), make
    )
    limit = truth.summary["level"][0] - 4
    beyond = truth.mean(stats.norm.cdf(limit + 2 * truth.noise, truth.level, np.sqrt(truth.var)))
    assert belief.prob(f"level - 2 * noise < {limit}") == near(beyond, make, small=True)
    (m, s), (n, t) = truth.summary["level"], truth.summary["noise"]
    corr = truth.mean((truth.level - m) * (truth.noise - n)) / s / t
    assert belief.corr("level", "noise") == approx(corr, abs=1e-4 if make is sb.Grid else 0.05)


@BOTH
def test_quantities_with_no_closed_form_given_the_parameters(make):
    belief, truth = level(make)
    centre, sd = round(truth.summary["level"][0], 1), np.sqrt(truth.var)
    assert belief.mean("level**2") == near(truth.mean(truth.level**2 + truth.var), make)
    outside = stats.norm.cdf(centre - 3, truth.level, sd) + stats.norm.sf(centre + 3, truth.level, sd)
    assert belief.prob(f"level < {centre - 3} or level > {centre + 3}") == near(truth.mean(outside), make, small=True)
    none = truth.mean(np.exp(-truth.level / 10 + truth.var.clip(max=100) / 200))
    assert belief.predictive(dist.Poisson(mean="abs(level) / 10")).pmf(0) == near(none, make)


def test_a_query_needs_only_the_sums_that_it_uses_and_says_when_they_are_too_many():
    priors = {name: dist.Normal(mean=0, sd="s") for name in "abcd"}
    belief = sb.Grid({"s": dist.Uniform(low=1, high=2)} | priors)
    assert belief.mean("(a + b + c + d)**2") == approx(4 * 7 / 3, rel=1e-4)
    with pytest.warns(sb.AccuracyWarning, match="comes from particles"):
        assert belief.mean("a**2 + b**2 + c**2") == approx(7, rel=0.1)


@BOTH
def test_quantities_that_depend_on_the_regime(make):
    belief, truth = regimes(make)
    calm, rate = 1 - truth.busy, "3 + extra if regime == 'busy' else 3"
    assert belief.prob("regime == 'calm'") == near(truth.mean(calm), make, small=True)
    assert belief.marginal("regime").pmf("busy") == near(truth.mean(truth.busy), make)
    assert belief.mean(rate) == near(3 + truth.mean(truth.busy * truth.extra), make)
    both = truth.mean(truth.busy * (truth.p > 0.25))
    assert belief.prob("regime == 'busy' and p > 0.25") == near(both, make, small=True)
    many = truth.busy * stats.poisson.sf(24, 3 + truth.extra) + calm * stats.poisson.sf(24, 3)
    assert 1 - belief.predictive(COUNT).cdf(24) == near(truth.mean(many), make, small=True)


@BOTH
def test_draws_hold_the_link_between_inner_and_outer_unknowns(make):
    belief, truth = level(make)
    draws = belief.sample(20_000, seed=1)
    residuals = draws["level"] - truth.summary["level"][0]
    expected = truth.mean((np.square(truth.level - truth.summary["level"][0]) + truth.var) * truth.noise)
    assert list(draws) == list(LEVEL_PRIORS) and np.mean(residuals**2 * draws["noise"]) == approx(expected, rel=0.05)
    belief, truth = regimes(make)
    assert np.mean(belief.sample(20_000, seed=1)["regime"] == "busy") == approx(truth.mean(truth.busy), abs=0.01)


@pytest.mark.parametrize(("make", "tolerance"), [(sb.Grid, GRID), (sb.Particle, PARTICLE)])
def test_smoothing(make, tolerance, monkeypatch):
    monkeypatch.setattr(smoothing, "_WINDOW", 100_000)
    monkeypatch.setattr(smoothing, "_TILE", 50_000)
    table = sb.run(make(LEVEL_PRIORS), READING.observe(LEVELS[:12]), transition=WALK, smooth=True).table
    truth = LocalLevel(LEVELS[:12])
    for row in 0, 7, 11:
        expected = {"level": truth.moments(*truth.smoothed(row)), "noise": truth.summary["noise"]}
        assert_agrees(table.row(row, named=True), expected, tolerance)
    table = sb.run(make(CHAIN_PRIORS), COUNT.observe(COUNTS[:12]), transition=SWITCH, smooth=True).table
    truth = TwoRegimes(COUNTS[:12])
    assert table["regime_busy"][7] == approx(truth.mean(truth.smoothed(7)), abs=tolerance[1] / 4)


def test_a_smoothed_line_with_vague_priors_has_student_s_t():
    """Under `LogFlat`, probes lie at a noise so large that the compiled smoother overflows."""
    times = np.linspace(0, 4, 12) ** 2
    values = 0.3 * times + np.sin(7 * times)
    model = {
        "data": {"time": "t"},
        "prior": {"noise": "LogFlat()", "x": "Trend(level=Flat(), slope=Flat())"},
        "update": [{"value": "y", "dist": "Normal(mean=x, sd=noise)"}],
        "report": {"low": "quantile(x, 0.01)"},
    }
    rows = [{"t": t, "y": y} for t, y in zip(times, values, strict=True)]
    table, line = sb.Scenario.from_dict(model).run(rows, smooth=True).table, stats.linregress(times, values)
    assert table["low"][0] == approx(stats.t.ppf(0.01, 10, line.intercept, line.intercept_stderr), abs=1e-4)


@pytest.mark.parametrize("smooth", [False, True])
def test_a_scenario_s_reports_look_ahead_from_every_row(smooth):
    report = {"low": "prob(Normal(mean=level, sd=noise) < 8, ahead=3)", "q": "quantile(level, 0.05)"}
    scenario = sb.Scenario.from_dict(SCENARIO | {"report": report})
    row = scenario.run([{"y": y} for y in LEVELS[:8]], smooth=smooth).table.row(4, named=True)
    truth = LocalLevel(LEVELS[: 8 if smooth else 5])
    mean, var = truth.smoothed(4)
    assert row["warning"] is None
    assert row["low"] == approx(
        truth.mean(stats.norm.cdf(8, mean, np.sqrt(var + 3 * truth.drift**2 + truth.noise**2))), abs=1e-4
    )
    assert truth.mean(stats.norm.cdf(row["q"], mean, np.sqrt(var))) == approx(0.05, abs=1e-4)


def test_each_key_and_each_rival_learns_its_own_parameters():
    rows = [{"k": key, "y": y} for key, part in (("a", LEVELS[:6]), ("b", LEVELS[6:12])) for y in part]
    table = sb.Scenario.from_dict(SCENARIO | {"data": {"key": "k"}}).run(rows, latest=True).table
    for row, values in zip(table.iter_rows(named=True), (LEVELS[:6], LEVELS[6:12]), strict=True):
        assert_agrees(row, LocalLevel(values).summary)
    rivals = sb.Mixture({"learned": sb.Grid(LEVEL_PRIORS), "known": sb.Gaussian(10, 3, name="level")})
    seen = {"learned": READING.observe(LEVELS[:6]), "known": dist.Normal(mean="level", sd=1).observe(LEVELS[:6])}
    final = sb.run(rivals, seen, transition={"learned": WALK, "known": sb.RandomWalk(0.5)}).final
    steps = np.arange(1, 7)
    known = stats.multivariate_normal.logpdf(
        LEVELS[:6], np.full(6, 10), 9 + np.minimum.outer(steps, steps) / 4 + np.eye(6)
    )
    assert final.prob("model == 'known'") == approx(
        special.expit(known - LocalLevel(LEVELS[:6]).log_evidence), abs=1e-4
    )


def test_criteria_of_a_regression_are_those_of_its_exact_posterior():
    x = np.linspace(-1, 1, 12)
    seen = dist.Normal(mean="a + b * x", sd="s").observe(LEVELS[:12], x=x)
    priors = {"a": dist.Normal(mean=10, sd=3), "b": dist.Normal(mean=0, sd=3), "s": LEVEL_PRIORS["noise"]}
    belief = sb.Grid(priors).update(seen)
    others = (sb.Grid(priors).update(seen.take(np.delete(np.arange(12), i))).log_evidence for i in range(12))
    with warnings.catch_warnings(action="error"):
        assert sb.criteria(belief, seen).loo == approx(
            -2 * sum(belief.log_evidence - each for each in others), abs=2e-3
        )
    with pytest.raises(sb.ModelError, match="stay still"):
        sb.criteria(level(sb.Grid)[0], READING.observe(LEVELS))


def test_a_state_takes_a_corrected_row_and_goes_on_as_a_whole_run_does(tmp_path):
    model = sb.Scenario.from_dict(SCENARIO | {"data": {"id": "n", "time": "n"}})
    rows = [{"n": n, "y": y} for n, y in enumerate(LEVELS[:8])]
    with sb.Monitor(model, tmp_path / "state") as monitor:
        monitor.add([*rows[:2], {"n": 2, "y": 30.0}, *rows[3:6]])
    with sb.Monitor(model, tmp_path / "state") as monitor:
        monitor.add([rows[2], *rows[6:]])
        last = monitor.latest().row(0, named=True)
    whole = model.run(rows).table.row(-1, named=True)
    assert [last[name] for name in ("level_mean", "noise_sd", "log_evidence")] == approx(
        [whole[name] for name in ("level_mean", "noise_sd", "log_evidence")], rel=1e-9
    )
