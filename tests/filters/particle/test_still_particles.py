import itertools
import math

import numpy as np
import pytest
from pytest import approx
from scipy import special, stats

import seqbayes as sb
from seqbayes import dist

STANDARD = {"x": dist.Normal(mean=0, sd=1)}
READING = dist.Normal(mean="x", sd=1)


def assert_near(belief, log_evidence, **moments):
    assert belief.warning is None
    assert belief.log_evidence == approx(log_evidence, abs=4 * belief.error + 0.01)
    for name, (mean, sd) in moments.items():
        assert (belief.mean(name), belief.sd(name)) == approx((mean, sd), abs=0.1 * sd)


def on_points(x, logs):
    weights = special.softmax(logs)
    mean = weights @ x
    return special.logsumexp(logs) + math.log(x[1] - x[0]), (mean, math.sqrt(weights @ (x - mean) ** 2))


@pytest.mark.parametrize(("centre", "sd", "noise", "y"), [(0, 1, 1, 50), (0, 1e4, 1e-3, 3), (1e9, 10, 1, 1e9 + 40)])
def test_a_constant_is_found_however_far_or_sharp(centre, sd, noise, y):
    belief = sb.Particle({"x": dist.Normal(mean=centre, sd=sd)}).update(dist.Normal(mean="x", sd=noise).observe(y))
    gain = sd**2 / (sd**2 + noise**2)
    exact = stats.norm.logpdf(y, centre, math.hypot(sd, noise))
    assert_near(belief, exact, x=(centre + gain * (y - centre), noise * math.sqrt(gain)))


def test_two_narrow_modes_keep_their_shares():
    y, x = 4 + 0.3 * np.cos(np.arange(40)), np.linspace(-3, 3, 6001)
    exact, moments = on_points(x, stats.norm.logpdf(x, 1, 2) + stats.norm.logpdf(y[:, None], x**2, 0.3).sum(axis=0))
    prior = sb.Particle({"x": dist.Normal(mean=1, sd=2)})
    assert_near(sb.run(prior, dist.Normal(mean="x**2", sd=0.3).observe(y)).final, exact, x=moments)


def test_a_thin_ridge_between_bounds():
    prior = sb.Particle({"a": dist.Uniform(low=0, high=1), "b": dist.Uniform(low=0, high=1)})
    belief = prior.update(dist.Normal(mean="a + b", sd=1e-4).observe(0.6))
    assert_near(belief, math.log(0.6), a=(0.3, 0.6 / math.sqrt(12)))
    assert belief.sd("a + b") == approx(1e-4, rel=0.1)
    assert belief.corr("a", "b") < -0.9999


def test_twelve_coefficients_of_a_regression():
    rng, names = np.random.default_rng(1), [f"b{i}" for i in range(12)]
    design, y = rng.normal(size=(12, 40)), rng.normal(size=40)
    model = dist.Normal(mean=" + ".join(f"{name} * for_{name}" for name in names), sd=1)
    observed = model.observe(y, **{f"for_{name}": column for name, column in zip(names, design, strict=True)})
    belief = sb.Particle(dict.fromkeys(names, dist.Normal(mean=0, sd=2)), n=2000).update(observed)
    cov = np.linalg.inv(design @ design.T + np.eye(12) / 4)
    exact = stats.multivariate_normal.logpdf(y, cov=4 * design.T @ design + np.eye(40))
    assert_near(belief, exact, b0=((cov @ design @ y)[0], math.sqrt(cov[0, 0])))


def test_a_probability_of_one_in_a_billion():
    belief = sb.Particle({"p": dist.Beta(a=1, b=1)}).update(dist.Binomial(n=4e9, p="p").observe(3))
    assert_near(belief, -math.log(4e9), p=(1e-9, 0.5e-9))


def test_a_likelihood_with_a_cliff():
    belief = sb.Particle({"x": dist.Uniform(low=0, high=10)}).update(dist.Uniform(low=0, high="x").observe([8] * 9))
    x = np.linspace(8, 10, 20001)
    exact, moments = on_points(x, -9 * np.log(x) - math.log(10))
    assert_near(belief, exact, x=moments)


def test_a_prior_that_depends_on_another_is_never_evaluated_where_that_is_impossible():
    priors = {"v": dist.Uniform(low=0, high=4), "x": dist.Normal(mean=0, sd="sqrt(v)")}
    belief = sb.Particle(priors).update(dist.Normal(mean="x", sd=0.01).observe(0.5))
    v = np.linspace(1e-4, 4, 40000)
    exact, moments = on_points(v, stats.norm.logpdf(0.5, 0, np.sqrt(v + 1e-4)) - math.log(4))
    assert_near(belief, exact, v=moments)


def test_labels_and_counts_beside_a_continuous_unknown():
    priors = {"kind": dist.Categorical({"wet": 0.3, "dry": 0.7}), "k": dist.Poisson(mean=5), **STANDARD}
    model = dist.Normal(mean="3 * k + x + (1.5 if kind == 'wet' else 0)", sd=0.1)
    timeline = sb.run(sb.Particle(priors), model.observe([28.0]))
    k, shifts = np.arange(40), np.array([[1.5], [0.0]])
    joint = np.array([[0.3], [0.7]]) * stats.poisson.pmf(k, 5) * stats.norm.pdf(28, 3 * k + shifts, math.sqrt(1.01))
    belief, chances = timeline.final, joint / joint.sum()
    assert_near(belief, math.log(joint.sum()))
    assert timeline.table["kind_wet"][0] == approx(chances[0].sum(), abs=0.04)
    assert timeline.table["k_mean"][0] == approx(chances.sum(axis=0) @ k, abs=0.04)
    assert belief.marginal("k").pmf(9) == approx(chances[:, 9].sum(), abs=0.04)
    assert set(belief.sample(100, seed=0)["kind"]) == {"wet", "dry"}


def test_one_run_knows_its_own_error():
    y = 3 + np.cos(np.arange(30))
    exact = stats.multivariate_normal.logpdf(y, cov=100 + np.eye(30))
    priors = [sb.Particle({"x": dist.Normal(mean=0, sd=10)}, n=500, seed=seed) for seed in range(25)]
    beliefs = [sb.run(prior, READING.observe(y)).final for prior in priors]
    actual = math.sqrt(np.mean([(belief.log_evidence - exact) ** 2 for belief in beliefs]))
    assert 0.6 < np.mean([belief.error for belief in beliefs]) / actual < 1.6


def test_a_mode_that_every_particle_has_left_is_taken_up_once_probes_find_it():
    y, x = np.r_[np.cos(np.arange(30)), 20 + np.cos(np.arange(45))], np.linspace(-5, 25, 3001)
    model = dist.StudentT(df=3, loc="x", scale=1)
    belief = sb.Particle({"x": dist.Normal(mean=0, sd=10)}).update(model.observe(y[:30])).update(model.observe(y[30:]))
    logs = stats.norm.logpdf(x, 0, 10) + stats.t.logpdf(y[:, None], 3, x).sum(axis=0)
    log_evidence, moments = on_points(x, logs)
    assert_near(belief, log_evidence, x=moments)


@pytest.mark.filterwarnings("ignore::seqbayes.AccuracyWarning")
@pytest.mark.parametrize(("distance", "df"), [(300, 2), (70, 1.5)])
def test_a_far_mode_that_grows_while_the_weights_stay_even_is_right_or_loud(distance, df):
    y, x = distance + np.cos(np.arange(30)), np.linspace(-100, 400, 20001)
    logs = stats.norm.logpdf(x, 0, 15) + stats.t.logpdf(y[:, None], df, x).cumsum(axis=0)
    table = sb.run(
        sb.Particle({"x": dist.Normal(mean=0, sd=15)}), dist.StudentT(df=df, loc="x", scale=1).observe(y)
    ).table
    for row, (mean, sd, warning) in zip(logs, table.select("x_mean", "x_sd", "warning").rows(), strict=True):
        _, truth = on_points(x, row)
        assert warning or (mean, sd) == approx(truth, abs=0.15 * truth[1])
    far = special.softmax(logs, axis=1)[:, x > distance - 5].sum(axis=1)
    assert table["warning"].is_null().to_numpy()[far < 1e-9].all()


@pytest.mark.parametrize("seed", range(3))
def test_a_mode_just_beyond_the_first_draws_counts_in_the_sd(seed):
    x, prior = np.linspace(-100, 150, 20001), sb.Particle({"x": dist.Normal(mean=0, sd=21)}, seed=seed)
    log_evidence, moments = on_points(x, stats.norm.logpdf(x, 0, 21) + stats.t.logpdf(98, 1.5, x))
    assert_near(prior.update(dist.StudentT(df=1.5, loc="x", scale=1).observe(98)), log_evidence, x=moments)


def test_the_evidence_does_not_lag_over_many_short_updates_down_a_funnel():
    y = -7.5 + 0.7 * np.cos(np.arange(18))
    priors = {"m": dist.Normal(mean=0, sd=1), "s": dist.LogNormal(log_mean=-0.35, log_sd=0.5)}
    m, u = np.meshgrid(np.linspace(-9, 3, 601), np.linspace(-2.5, 3, 111))
    logs = stats.norm.logpdf(m) + stats.norm.logpdf(u, -0.35, 0.5) + sum(stats.norm.logpdf(v, m, np.exp(u)) for v in y)
    final = sb.run(sb.Particle(priors, seed=1), dist.Normal(mean="m", sd="s").observe(y)).final
    assert_near(final, special.logsumexp(logs) + math.log(0.02 * 0.05))


@pytest.mark.parametrize("seed", range(3))
def test_an_sd_that_rests_on_a_faint_second_mode(seed):
    x = np.linspace(-4, 4, 8001)
    exact, moments = on_points(x, stats.norm.logpdf(x, 1, 1) + stats.norm.logpdf(9, x**2, 0.3))
    belief = sb.Particle({"x": dist.Normal(mean=1, sd=1)}, seed=seed).update(
        dist.Normal(mean="x**2", sd=0.3).observe(9)
    )
    assert_near(belief, exact, x=moments)


@pytest.mark.parametrize("seed", range(3))
def test_an_sd_that_rests_on_a_long_tail(seed):
    prior = sb.Particle({"x": dist.LogNormal(log_mean=0, log_sd=1.1)}, seed=seed)
    belief = prior.update(dist.Normal(mean="log(x)", sd=10).observe(0))
    exact = stats.lognorm((1.1**-2 + 10**-2) ** -0.5)
    assert belief.sd() == approx(exact.std(), rel=0.1)


def test_the_evidence_keeps_up_with_a_posterior_that_travels_for_many_rows():
    y = np.r_[np.full(100, -10.0), np.full(100, 10.0)]
    prior = sb.Particle({"x": dist.Normal(mean=0, sd=10)}, n=2000)
    exact = stats.multivariate_normal.logpdf(y, cov=100 + np.eye(200))
    assert_near(sb.run(prior, READING.observe(y)).final, exact, x=(0, 200**-0.5))


def test_a_funnel_is_no_cause_for_alarm():
    priors = {"s": dist.HalfNormal(sd=5)} | {f"x{i}": dist.Normal(mean=0, sd="s") for i in range(3)}
    belief = sb.Particle(priors)
    for i, y in enumerate([3, -4, 1] * 3):
        belief = belief.update(dist.Normal(mean=f"x{i % 3}", sd=3).observe(y))
    s = np.linspace(1e-3, 30, 3000)
    logs = stats.halfnorm.logpdf(s, scale=5) + stats.norm.logpdf([[3], [-4], [1]], 0, np.sqrt(s**2 + 3)).sum(axis=0)
    mean, sd = on_points(s, logs)[1]
    assert belief.mean("s") == approx(mean, abs=0.1 * sd)


def test_a_proposal_reaches_a_far_tail():
    belief = sb.Particle(STANDARD, n=20_000, proposal={"x": dist.Normal(mean=0, sd=4)})
    assert belief.log_evidence == 0
    assert belief.prob("x > 5") == approx(stats.norm.sf(5), rel=0.2)
    assert_near(belief.update(READING.observe(9)), stats.norm.logpdf(9, 0, math.sqrt(2)), x=(4.5, math.sqrt(0.5)))


def test_a_proposal_may_stray_outside_the_prior():
    belief = sb.Particle({"x": dist.Exponential(rate=1)}, proposal={"x": dist.Normal(mean=1, sd=3)})
    assert belief.mean("sqrt(x)") == approx(math.gamma(1.5), abs=0.04)
    assert_near(belief.update(dist.Poisson(mean="x").observe(20)), -21 * math.log(2), x=(10.5, math.sqrt(21) / 2))


@pytest.mark.parametrize("proposal", [dist.Uniform(low=1, high=5), dist.Normal(mean=9, sd=1)])
def test_a_poor_proposal_is_announced(proposal):
    with pytest.warns(sb.AccuracyWarning, match="proposal"):
        sb.Particle(STANDARD, proposal={"x": proposal})


def test_improper_priors_need_a_proposal_and_data():
    priors = {"m": dist.Flat(), "s": dist.LogFlat()}
    with pytest.raises(sb.ModelError, match="proposal"):
        sb.Particle(priors)
    prior = sb.Particle(priors, proposal={"m": dist.Normal(mean=0, sd=10), "s": dist.LogNormal(log_mean=0, log_sd=1)})
    with pytest.warns(sb.AccuracyWarning, match="improper"):
        assert math.isnan(prior.mean("m"))
    y = 3 + np.cos(np.arange(20))
    timeline = sb.run(prior, dist.Normal(mean="m", sd="s").observe(y))
    exact = stats.t(19, y.mean(), stats.sem(y))
    assert timeline.table["m_mean"][0] is None
    assert math.isnan(timeline.final.log_evidence)
    assert (timeline.final.mean("m"), timeline.final.sd("m")) == approx((exact.mean(), exact.std()), abs=0.015)


def test_moments_that_do_not_exist_are_not_made_up():
    prior = sb.Particle({"x": dist.StudentT(df=1, loc=0, scale=1)})
    with pytest.warns(sb.AccuracyWarning, match="does not exist"):
        assert math.isnan(prior.mean())
    assert prior.marginal().quantile(0.75) == approx(1, abs=0.15)
    table = sb.run(prior, READING.observe([None, sb.above(0), 1])).table
    assert [value is None for value in table["x_sd"]] == [True, True, False]


def test_an_observation_that_no_particle_allows_names_its_row():
    prior = sb.Particle({"x": dist.Uniform(low=0, high=1)})
    with pytest.raises(sb.ImpossibleObservationError, match="observing 7") as caught:
        prior.update(dist.Uniform(low=0, high="x").observe([0.5, 7, 0.2]))
    assert caught.value.row == 1


def test_seeds_differ_and_queries_leave_the_randomness_alone():
    means = [sb.Particle(STANDARD, n=100, seed=seed).mean() for seed in (0, 1, 2**63, 2**64)]
    assert all(a != b for a, b in itertools.combinations(means, 2))
    asked, quiet = sb.Particle(STANDARD), sb.Particle(STANDARD)
    asked.sample(10)
    assert asked.update(READING.observe(5)).mean() == quiet.update(READING.observe(5)).mean()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 10**12}, "limit"),
        ({"n": 1}, "2 or more"),
        ({"n": 2.5}, "whole"),
        ({"seed": -1}, "seed"),
        ({"proposal": {"y": dist.Normal(mean=0, sd=1)}}, "not an unknown"),
        ({"proposal": {"x": dist.Poisson(mean=1)}}, "continuous"),
        ({"proposal": {"x": dist.Flat()}}, "improper"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(sb.ModelError, match=message):
        sb.Particle(STANDARD, **options)


@pytest.mark.filterwarnings("ignore::seqbayes.errors.AccuracyWarning")
@pytest.mark.parametrize("seed", range(6))
def test_a_narrow_mode_that_a_tempered_reading_raises_is_found_or_loud(seed):
    values, x = [-106.2, -106.3], np.linspace(-130, 60, 40_001)
    weights = stats.norm.pdf(x, 0, 14) * stats.t.pdf(values[0], 4, x) * stats.t.pdf(values[1], 4, x)
    prior, seen = sb.Particle({"x": dist.Normal(mean=0, sd=14)}, seed=seed), dist.StudentT(df=4, loc="x", scale=1)
    belief = sb.run(prior, seen.observe(values)).final
    assert belief.warning or belief.mean() == approx(np.average(x, weights=weights), abs=0.6)


def test_a_peak_far_nearer_to_zero_than_any_draw_brings_a_warning():
    """At nearly every draw the curve has levelled off before the first reading."""
    t = np.linspace(100, 3000, 8)
    readings = dist.Normal(mean="a * (1 - exp(-k * t))", sd=8).observe(250 * -np.expm1(-t / 900), t=t)
    with pytest.warns(sb.AccuracyWarning, match="could not follow"):
        belief = sb.Particle(dict.fromkeys("ak", dist.Normal(mean=0, sd=1000))).update(readings)
    assert belief.mean("k") > 1  # so the warning was needed, since the truth is 1 / 900


def test_a_weibull_scale_that_all_but_underflows_has_no_infinite_density():
    lives = dist.Weibull(shape=0.5, scale="exp(x)").observe([3.0, 5.0])
    belief = sb.Particle({"x": dist.Normal(mean=0, sd=1000)}).update(lives)
    x = np.linspace(-8, 30, 2001)
    logs = stats.weibull_min.logpdf([[3.0], [5.0]], 0.5, scale=np.exp(x)).sum(axis=0) + stats.norm.logpdf(x, 0, 1000)
    assert belief.log_evidence == approx(special.logsumexp(logs) + math.log(x[1] - x[0]), abs=0.2)
