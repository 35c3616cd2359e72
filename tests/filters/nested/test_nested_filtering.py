"""Parameters are learned while the state is integrated exactly."""

import gc
import math
import pickle
import tracemalloc

import numpy as np
import pytest
from inside import summary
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
    Mesh,
    TwoRegimes,
    assert_agrees,
)
from pytest import approx
from scipy import stats

import seqbayes as sb
from seqbayes import dist
from seqbayes.beliefs.belief import filter_of

BOTH = pytest.mark.parametrize(("make", "tolerance"), [(sb.Grid, GRID), (sb.Particle, PARTICLE)])


def looped(belief, transition, model, values):
    for value in values:
        belief = belief.predict(transition).update(model.observe(value))
    return belief


@BOTH
def test_both_noise_levels_are_learned_on_every_row(make, tolerance):
    values = np.where(np.isin(np.arange(30), [0, 11, 12]), np.nan, LEVELS)
    timeline = sb.run(make(LEVEL_PRIORS), READING.observe(values), transition=WALK)
    assert filter_of(timeline.final).form.startswith("nested") and type(timeline.final) is make
    for rows in 1, 2, 13, 30:
        assert_agrees(timeline.table.row(rows - 1, named=True), LocalLevel(values[:rows]).summary, tolerance)


@BOTH
def test_a_hidden_chain_learns_its_rate_and_its_table(make, tolerance):
    final, truth = sb.run(make(CHAIN_PRIORS), COUNT.observe(COUNTS), transition=SWITCH).final, TwoRegimes(COUNTS)
    assert_agrees(summary(final), truth.summary, tolerance)
    assert summary(final)["regime_busy"] == approx(truth.mean(truth.busy), abs=tolerance[1] / 4)


@pytest.mark.parametrize("make", [sb.prior, sb.Particle])
def test_a_loop_finds_the_split_from_the_steps_that_it_meets(make):
    final = looped(make(LEVEL_PRIORS), WALK, READING, LEVELS[:12])
    assert filter_of(final).split.inner == ("level",)
    assert_agrees(summary(final), LocalLevel(LEVELS[:12]).summary, GRID if make is sb.prior else PARTICLE)


def test_normal_priors_on_the_logs_of_the_sds_leave_the_closed_form_one_by_one():
    priors = {"level": dist.Normal(mean=10, sd=3), "n": dist.Normal(mean=0, sd=0.7), "d": dist.Normal(mean=-1, sd=0.7)}
    walk, reading = {"level": sb.RandomWalk("exp(d)")}, dist.Normal(mean="level", sd="exp(n)")
    final, truth = looped(sb.prior(priors), walk, reading, LEVELS[:8]), LocalLevel(LEVELS[:8])
    assert final.unknowns == ("level", "n", "d") and filter_of(final).split.inner == ("level",)
    assert_agrees(summary(final), {"log_evidence": truth.log_evidence, "level": truth.summary["level"]})


def test_two_unknowns_nest_at_their_first_move_and_keep_the_readings_before_it():
    priors = {"noise": LEVEL_PRIORS["noise"], "level": dist.Normal(mean=10, sd=math.hypot(3, 0.5))}
    first = sb.Grid(priors).update(READING.observe(LEVELS[0]))
    final = looped(first, {"level": sb.RandomWalk(0.5)}, READING, LEVELS[1:9])
    truth = LocalLevel(LEVELS[:9], log_drift=(math.log(0.5), 1e-9)).summary
    assert (filter_of(first).form, filter_of(final).form) == ("still-grid", "nested-grid")
    assert_agrees(summary(final), {name: truth[name] for name in ("log_evidence", "noise", "level")})


def test_the_lattice_reaches_as_far_as_an_inner_variance_needs():
    """The mean of exp(2 d) comes from 4 sds out, and d's own moments ask for no cells there."""
    priors = {"d": dist.Normal(mean=0, sd=2), "x": dist.Normal(mean=0, sd=1)}
    later = sb.Grid(priors).predict({"x": sb.RandomWalk("exp(d)")})
    assert summary(later)["x_sd"] == approx(math.sqrt(1 + math.exp(8)), rel=1e-4) and later.warning is None


def test_the_cells_are_as_fine_as_an_inner_mean_needs():
    priors = {"a": dist.Uniform(low=0, high=3), "x": dist.Normal(mean=1, sd=0.01)}
    later = sb.Grid(priors).predict({"x": dist.Normal(mean="x * sin(40 * a)", sd=0.01)})
    mean, square = (1 - math.cos(120)) / 120, 1.0001 * (0.5 - math.sin(240) / 480) + 1e-4
    assert_agrees(summary(later), {"x": (mean, math.sqrt(square - mean**2))})


def test_an_inner_variance_that_is_infinite_is_not_given_as_a_number():
    priors = {"s": dist.Truncated(dist.StudentT(df=1.5, loc=0, scale=1), low=0), "x": dist.Normal(mean=0, sd=1)}
    later = sb.Grid(priors).predict({"x": sb.RandomWalk("s")})
    assert summary(later)["x_sd"] == math.inf
    assert summary(later.update(dist.Normal(mean="x", sd=1).observe(2)))["x_sd"] < 1.5


def regression(width=6, rows=40):
    rng = np.random.default_rng(1)
    design = rng.normal(size=(rows, width)) + 3
    y = design @ rng.normal(size=width) + 0.5 * rng.normal(size=rows)
    priors = {f"b{i}": dist.Normal(mean=0, sd=2) for i in range(width)} | {"s": dist.LogNormal(log_mean=0, log_sd=1)}
    model = dist.Normal(mean=" + ".join(f"b{i} * z{i}" for i in range(width)), sd="s")
    s = np.exp(z := np.linspace(-3, 2, 400))
    spreads = 4 * design @ design.T + s[:, None, None] ** 2 * np.eye(rows)
    logs = [stats.multivariate_normal.logpdf(y, cov=each) for each in spreads]
    mesh = Mesh(stats.norm.logpdf(z) + logs + math.log(z[1] - z[0]))
    covs = np.linalg.inv(design.T @ design / s[:, None, None] ** 2 + np.eye(width) / 4)
    means = covs @ (design.T @ y) / s[:, None] ** 2
    truth = {f"b{i}": mesh.moments(means[:, i], covs[:, i, i]) for i in range(width)}
    seen = model.observe(y, **{f"z{i}": column for i, column in enumerate(design.T)})
    return priors, seen, truth | {"log_evidence": mesh.log_evidence, "s": mesh.moments(s)}


@BOTH
def test_a_wide_regression_has_only_its_scatter_numerical(make, tolerance):
    priors, seen, truth = regression()
    for final in make(priors).update(seen), sb.run(make(priors), seen).final:
        assert filter_of(final).split.outer == ("s",)
        assert_agrees(summary(final), truth, tolerance)


def test_an_observation_of_the_outer_unknowns_alone_may_have_any_form():
    gauge = dist.StudentT(df=3, loc="noise", scale=0.3)
    belief = looped(sb.Grid(LEVEL_PRIORS), WALK, READING, LEVELS[:4]).update(gauge.observe(sb.above(1.2)))
    final = looped(belief, WALK, READING, LEVELS[4:9])
    truth = LocalLevel(LEVELS[:9], log_extra=lambda noise, drift: stats.t.logsf(1.2, 3, noise, 0.3))
    assert filter_of(final).form == "nested-grid"
    assert_agrees(summary(final), truth.summary)


@BOTH
def test_a_bound_hands_over_with_nothing_lost(make, tolerance):
    belief = looped(make(LEVEL_PRIORS), WALK, READING, LEVELS[:6]).update(READING.observe(sb.above(11)))
    before = LocalLevel(LEVELS[:6])
    sd = np.sqrt(before.var + before.noise**2)
    z = (11 - before.level) / sd
    mesh, ratio = (
        Mesh(before.log_masses - before.log_evidence + stats.norm.logsf(z)),
        np.exp(stats.norm.logpdf(z) - stats.norm.logsf(z)),
    )
    share = before.var / sd
    level = mesh.moments(before.level + share * ratio, before.var - share**2 * ratio * (ratio - z))
    truth = {
        "log_evidence": before.log_evidence + mesh.log_evidence,
        "level": level,
        "noise": mesh.moments(before.noise),
    }
    assert type(belief) is make and belief.unknowns == tuple(LEVEL_PRIORS)
    assert list(filter_of(belief).priors) == ["noise", "drift"]
    assert_agrees(summary(belief), truth, tolerance)


def test_a_bound_in_a_wide_regression_hands_a_grid_over_to_particles():
    priors, seen, truth = regression()
    harmless = seen.distribution.observe(sb.above(-1000), **{f"z{i}": 1 for i in range(6)})
    final = sb.Grid(priors).update(seen).update(harmless)
    assert final.kind == "particle"
    assert_agrees(summary(final), truth, PARTICLE)


def test_a_parameter_that_starts_to_move_hands_a_chain_over_to_particles():
    belief, truth = looped(sb.Grid(CHAIN_PRIORS), SWITCH, COUNT, COUNTS[:10]), TwoRegimes(COUNTS[:10])
    later = belief.predict({"extra": dist.LogNormal(mean="extra", sd=1e-6)})
    assert later.kind == "particle"
    assert_agrees(summary(later), truth.summary, PARTICLE)
    assert summary(later)["regime_busy"] == approx(truth.mean(truth.busy), abs=0.02)


@pytest.mark.parametrize("make", [sb.Grid, sb.Particle])
@pytest.mark.parametrize("model", [(LEVEL_PRIORS, WALK, READING, LEVELS), (CHAIN_PRIORS, SWITCH, COUNT, COUNTS)])
def test_a_series_gives_the_same_wherever_it_is_split_or_saved(make, model):
    priors, transition, reading, values = model
    whole = sb.run(make(priors), reading.observe(values[:16]), transition=transition).final
    first = sb.run(make(priors), reading.observe(values[:7]), transition=transition).final
    for copy in first, sb.loads(sb.dumps(first)), pickle.loads(pickle.dumps(first)):
        rest = sb.run(copy, reading.observe(values[7:16]), transition=transition).final
        assert summary(rest) == approx(summary(whole), rel=1e-8, abs=1e-10)


def test_steps_of_many_shapes_are_taken_again_in_their_order():
    """A new lattice replays them all, and the last reading forces one."""
    priors = {"s": LEVEL_PRIORS["noise"], "x": dist.Normal(mean=0, sd=1)}
    s = np.exp(z := np.linspace(-4, 6, 4001))
    belief, logs, mean, var = sb.Grid(priors), stats.norm.logpdf(z, 0, 0.7) + math.log(z[1] - z[0]), 0.0, 1.0
    for i, y in enumerate([*np.sin(np.arange(90)), 60.0]):
        keep, gain, copies = 0.5 + i % 11 / 20, 1 + i % 3, 1 + i % 2
        belief = belief.predict({"x": dist.Normal(mean=f"{keep} * x + 0.1", sd=0.3)})
        belief = belief.update(dist.Normal(mean="gain * x", sd="s").observe([y] * copies, gain=gain))
        mean, var = keep * mean + 0.1, keep**2 * var + 0.09
        for _ in range(copies):
            spread = gain**2 * var + s**2
            logs = logs + stats.norm.logpdf(y, gain * mean, np.sqrt(spread))
            mean, var = mean + gain * var / spread * (y - gain * mean), var * s**2 / spread
    mesh = Mesh(logs)
    assert_agrees(summary(belief), {"log_evidence": mesh.log_evidence, "x": mesh.moments(mean, var)})


def test_memory_keeps_the_rows_but_not_rows_times_cells():
    values = np.random.default_rng(0).normal(10, size=3000)
    sb.run(sb.Grid(LEVEL_PRIORS), READING.observe(values[:300]), transition=WALK)
    tracemalloc.start()
    final = sb.run(sb.Grid(LEVEL_PRIORS), READING.observe(values), transition=WALK).final
    gc.collect()
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 3000 * len(filter_of(final).outer.logs) * 8 / 4


@pytest.mark.parametrize("make", [sb.Grid, sb.Particle])
def test_a_move_that_a_likely_parameter_makes_senseless_is_an_error(make):
    with pytest.raises(sb.ModelError, match="outside its domain"):
        make({"d": dist.Uniform(low=-1, high=3), "x": dist.Normal(mean=0, sd=1)}).predict({"x": sb.RandomWalk("d")})
    table = {"calm": {"calm": "p", "busy": "p"}, "busy": {"busy": 1}}
    with pytest.raises(sb.ModelError, match="sum to 1"):
        make(CHAIN_PRIORS).predict({"regime": sb.Markov(table)})


@pytest.mark.parametrize("make", [sb.Grid, sb.Particle])
def test_what_is_impossible_or_undefined_is_named(make):
    belief = make(CHAIN_PRIORS).predict(SWITCH)
    with pytest.raises(sb.ImpossibleObservationError, match="observing 5 from Uniform"):
        belief.update(dist.Uniform(low=0, high="p if regime == 'busy' else 1").observe(5))
    with pytest.raises(sb.ModelError, match="log"):
        make(LEVEL_PRIORS).predict(WALK).update(dist.Normal(mean="level + log(noise - 1)", sd=1).observe(3))


@BOTH
def test_a_flat_start_is_a_prior_of_density_one(make, tolerance):
    priors = LEVEL_PRIORS | {"level": dist.Flat()}
    start = sb.prior(priors) if make is sb.Grid else {"prior": {k: str(v) for k, v in priors.items()}}
    if make is sb.Grid:
        table = sb.run(start, READING.observe([None, *LEVELS[:8]]), transition=WALK).table
    else:
        model = {"predict": [{"level": "RandomWalk(drift)"}], "update": [{"value": "y", "dist": str(READING)}]}
        scenario = sb.Scenario.from_dict(start | model | {"belief": {"kind": "particle"}})
        table = scenario.run([{"n": 1, "y": y} for y in [None, *LEVELS[:8]]]).table
    truth = LocalLevel(LEVELS[:8], start=(10.0, 1e12)).summary
    assert table["level_mean"][0] is None and table["log_evidence"].is_null().all()
    assert_agrees(table.row(-1, named=True), {name: truth[name] for name in priors}, tolerance)


def test_what_a_flat_start_leaves_undetermined_has_no_answer():
    priors = {name: dist.Flat() for name in "abc"} | {"s": dist.Uniform(low=1, high=2)}
    belief = sb.prior(priors).update(dist.Normal(mean="a + b", sd="s").observe(3))
    assert (belief.mean("a + b"), belief.sd("a + b")) == approx((3, math.sqrt(7 / 3)), rel=1e-4)
    for ask in lambda: belief.mean("a"), lambda: belief.prob("a * c > 0"):
        with pytest.warns(sb.AccuracyWarning, match="do not yet determine"):
            assert math.isnan(ask())
    with pytest.raises(sb.ModelError, match="cannot be sampled"):
        belief.sample(1)


def test_a_flat_walk_may_open_with_a_reading_that_has_no_closed_form():
    priors, seen = (
        {"s": dist.Uniform(low=1, high=2), "x": dist.Flat()},
        dist.StudentT(df=5, loc="x", scale=1).observe(3),
    )
    walk = {"x": sb.RandomWalk("s")}
    for belief in sb.Grid(priors).predict(walk).update(seen), sb.run(sb.Grid(priors), seen, transition=walk).final:
        assert belief.mean("x") == approx(3, abs=1e-4)


def test_an_autoregression_that_is_read_exactly():
    priors = {"keep": dist.Uniform(low=-1, high=1), "x": dist.Normal(mean=0, sd=1)}
    y, keep = LEVELS[:15] - 9, (np.arange(20_000) + 0.5) / 10_000 - 1
    step = {"x": dist.Normal(mean="keep * x", sd=1)}
    final = sb.run(sb.Grid(priors), dist.Normal(mean="x", sd=0).observe(y), transition=step, times=range(15)).final
    mesh = Mesh(
        stats.norm.logpdf(y[1:, None], keep * y[:-1, None]).sum(axis=0) + stats.norm.logpdf(y[0]) - math.log(20_000)
    )
    assert_agrees(summary(final), {"log_evidence": mesh.log_evidence, "keep": mesh.moments(keep)})
    assert (summary(final)["x_sd"], final.marginal("x").quantile(0.3)) == approx((0, y[-1]), abs=1e-9)
    assert final.predict(step).prob("x > 1") == approx(mesh.mean(stats.norm.sf(1 - keep * y[-1])), abs=1e-4)


def test_particles_take_over_an_inner_unknown_that_is_known_exactly():
    priors = {"k": dist.Normal(mean=2, sd=0), "a": dist.Normal(mean=0, sd=1), "s": dist.Uniform(low=0.999, high=1.001)}
    belief = sb.Particle(priors).update(dist.Normal(mean="a + k", sd="s").observe(4))
    assert belief.mean("k * a**2") == approx(2 * 1.5, rel=0.1)
    assert summary(belief.update(dist.Normal(mean="k", sd=1).observe(sb.above(0))))["a_mean"] == approx(1, abs=0.05)


def test_a_model_that_is_exact_throughout_stays_numerical_if_that_was_asked_for():
    pair = {"a": dist.Normal(mean=0, sd=1), "x": dist.Normal(mean=0, sd=1)}
    assert filter_of(sb.Grid(pair).predict({"x": sb.RandomWalk(1)})).form == "moving-grid"


LINE = dist.Normal(mean="a + b * x", sd="exp(s)")
XS = np.linspace(-1, 1, 30)


def test_an_inner_moment_is_infinite_though_its_filters_overflow_first():
    """Under Jeffreys' prior a coefficient is Student's t, with a degree of freedom for each row past the second."""
    x, y = XS[:25:5], LEVELS[:5]
    table = sb.run(sb.Grid(dict.fromkeys("abs", dist.Flat())), LINE.observe(y, x=x)).table
    fit = stats.linregress(x, y)
    assert table["b_mean"].to_list()[2:] == [None, approx(stats.linregress(x[:4], y[:4]).slope), approx(fit.slope)]
    assert table["b_sd"].to_list()[2:] == [None, None, approx(fit.stderr * math.sqrt(3), rel=1e-4)]
    assert table["warning"].is_null().all()


@pytest.mark.filterwarnings("ignore:the posterior has mass beyond")
@pytest.mark.parametrize("way", ["update", "scenario", "bound"])
def test_a_prior_too_wide_for_a_grid_leaves_no_trace_once_there_are_data(way):
    priors = dict.fromkeys("ab", dist.Normal(mean=0, sd=9)) | {"v": dist.LogNormal(log_mean=0, log_sd=100)}
    model, z = dist.Normal(mean="a + b * x", sd="sqrt(v)"), np.linspace(-3, 4, 141)
    spread = 81 * (1 + np.outer(XS, XS))
    logs = [stats.multivariate_normal.logpdf(LEVELS, cov=spread + v * np.eye(30)) for v in np.exp(z)]
    if way == "scenario":
        text = {"prior": {k: str(v) for k, v in priors.items()}, "update": [{"value": "y", "dist": str(model)}]}
        rows = [{"x": x, "y": y} for x, y in zip(XS, LEVELS, strict=True)]
        final = sb.Scenario.from_dict(text).run(rows).final
    else:
        final = sb.Grid(priors).update(model.observe(LEVELS, x=XS))
        final = final.update(model.observe(sb.above(-1000), x=0)) if way == "bound" else final
    truth = Mesh(stats.norm.logpdf(z, 0, 100) + logs + math.log(0.05))
    assert final.warning is None and final.log_evidence == approx(truth.log_evidence, abs=1e-4)


@pytest.mark.parametrize("make", [sb.Grid, sb.Particle])
def test_the_impossible_one_of_many_observations_is_named(make):
    seen = dist.Uniform(low=0, high="p if regime == 'busy' else 1").observe([0.5, None, 5, 0.5])
    with pytest.raises(sb.ImpossibleObservationError, match="observing 5 from Uniform") as caught:
        make(CHAIN_PRIORS).update(seen)
    assert caught.value.row == 2


def test_rival_models_nest_in_a_run():
    priors, seen, truth = regression(width=2)
    final = sb.run(sb.Mixture({"one": sb.Grid(priors), "other": sb.Grid(priors)}), seen).final
    assert {member.form for member in filter_of(final).members.values()} == {"nested-grid"}
    assert_agrees(summary(final), truth)


def test_a_query_of_an_infinite_inner_moment_is_loud():
    belief = sb.Grid(dict.fromkeys("abs", dist.Flat())).update(LINE.observe(LEVELS[:4], x=XS[:20:5]))
    with pytest.warns(sb.AccuracyWarning, match="tails"):
        belief.sd("a + b")


@pytest.mark.parametrize(
    ("query", "form"),
    [
        ("prob(a + b * x > 1)", "nested-grid"),
        ("median(exp(a))", "nested-grid"),
        ("prob(Normal(mean=a, sd=exp(s)) > 1)", "nested-grid"),
        ("mean(a * b)", "still-grid"),
        ("prob(a > 1 and b > 2)", "still-grid"),
    ],
)
def test_a_report_with_no_closed_form_keeps_three_still_unknowns_on_one_lattice(query, form):
    text = {"prior": dict.fromkeys("abs", "Normal(mean=0, sd=0.2)"), "update": [{"value": "y", "dist": str(LINE)}]}
    final = sb.Scenario.from_dict(text | {"report": {"answer": query}}).run([{"x": 1, "y": 0.5}]).final
    assert filter_of(final).form == form
