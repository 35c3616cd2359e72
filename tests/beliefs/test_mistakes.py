"""What users plausibly get wrong, and the corners of the questions that they ask."""

import datetime
import math

import numpy as np
import pytest
from pytest import approx
from scipy import stats

import seqbayes as sb
from seqbayes import dist

READING = dist.Normal(mean="x", sd=1)
TOSSES = dist.Bernoulli(p="x").observe([1, 0, 1, 1, 0, 1])
STANDARD = dist.Normal(mean=0, sd=1)
RIVALS = sb.Mixture({"a": sb.Gaussian(0, 1), "b": sb.Gaussian(3, 1)})
NAMESAKES = [
    (sb.Beta(1, 1), dist.Beta(a=1, b=1)),
    (sb.Gamma(1, 1), dist.Gamma(shape=1, rate=1)),
    (sb.Gaussian(), STANDARD),
    (sb.Categorical({0: 0.5, 1: 0.5}), dist.Categorical({0: 0.5, 1: 0.5})),
]


@pytest.mark.parametrize(("belief", "distribution"), NAMESAKES)
def test_a_namesake_in_the_wrong_place_names_the_other(belief, distribution):
    for mistake in (
        lambda: distribution.update(TOSSES),
        lambda: distribution.predict(sb.RandomWalk(1)),
        lambda: sb.run(distribution, TOSSES),
        lambda: sb.criteria(distribution, TOSSES),
        lambda: sb.dumps(distribution),
        lambda: sb.Mixture({"a": distribution}),
    ):
        with pytest.raises(sb.ModelError, match=rf"sb\.{type(belief).__name__}\("):
            mistake()
    for mistake in (
        lambda: belief.observe(1),
        lambda: belief.update(belief),
        lambda: belief.predict(belief),
        lambda: belief.predictive(belief),
        lambda: sb.Grid(belief),
        lambda: sb.prior({"x": belief}),
    ):
        with pytest.raises(sb.ModelError, match=rf"dist\.{type(distribution).__name__}\("):
            mistake()
    assert not hasattr(belief, "observe")
    assert not hasattr(distribution, "update")


def test_positional_parameters_are_pointed_to_their_names():
    with pytest.raises(TypeError, match=r"by name \(a, b\).*sb\.Beta"):
        dist.Beta(1, 1)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: sb.Gaussian().sample(3, seed=-1), "seed"),
        (lambda: sb.Gaussian().sample(10**12), "number of draws"),
        (lambda: sb.Gaussian().predict(sb.RandomWalk(1), dt=np.timedelta64(3, "h")), "duration"),
        (lambda: sb.Gaussian().predict(sb.RandomWalk(1), dt=datetime.timedelta(3)), "duration"),
        (lambda: READING.observe(np.array([5], "m8[ns]")), "durations"),
        (lambda: READING.observe(np.datetime64(5, "ns")), "dates"),
        (lambda: sb.Gaussian().update(sb.LogLikelihood(lambda x: -math.cosh(x))), "arrays"),
        (lambda: sb.Gaussian().update(sb.LogLikelihood(lambda x: 0 if x > 0 else -1)), "arrays"),
        (lambda: sb.Gaussian().update(sb.LogLikelihood(lambda x: "low")), "number"),
        (lambda: sb.Gaussian().mean("log(x)"), r'"log\(x\)"'),
        (lambda: sb.Gaussian().marginal().estimate(lambda miss: miss != 0), "hit-or-miss"),
        (lambda: sb.Gaussian().predictive(dist.Normal(mean="x * t", sd=1), t=None), "blank"),
        (lambda: sb.Categorical({"a": 0.5, "b": 0.5}).prob("x == 1"), "not a state"),
        (lambda: RIVALS.predictive(READING, x=3), "both an unknown and a covariate"),
        (lambda: RIVALS.predictive(READING, t=3), "no model uses"),
        (lambda: sb.run(RIVALS, {"a": READING.observe([1])}), "left out"),
    ],
)
def test_a_mistake_is_explained(mistake, words):
    with pytest.raises(sb.SeqbayesError, match=words):
        mistake()


def test_a_fault_inside_a_likelihood_function_is_not_disguised():
    with pytest.raises(ValueError, match="invalid literal"):
        sb.Gaussian().update(sb.LogLikelihood(lambda x: x * int("one")))


def test_a_rival_may_stay_still_in_a_loop_as_in_a_run():
    moves = {"a": None, "b": sb.RandomWalk(1)}
    assert RIVALS.predict(moves).sd() == approx(math.sqrt(3.75))
    assert sb.run(RIVALS, READING.observe([None]), transition=moves).final.sd() == approx(math.sqrt(3.75))


def test_rivals_may_each_use_their_own_covariates():
    shapes = {"a": dist.Normal(mean="x + t", sd=1), "b": READING}
    assert RIVALS.predictive(shapes, t=5).mean() == approx(4)


def test_grouped_data_may_have_open_classes():
    for bound in sb.between(-math.inf, 1), sb.between(-1, math.inf):
        evidence = sb.Gaussian().update(READING.observe(bound)).log_evidence
        assert evidence == approx(stats.norm.logcdf(1, scale=math.sqrt(2)), abs=1e-4)


def test_a_known_start_can_move_with_heavy_tails():
    known = sb.Gaussian(0, 1).update(dist.Normal(mean="x", sd=0).observe(2))
    moved = known.predict(dist.StudentT(df=5, loc="x + dt", scale=1), dt=3)
    assert [moved.mean(), moved.sd(), moved.log_evidence] == approx([5, math.sqrt(5 / 3), known.log_evidence], abs=1e-4)


@pytest.mark.parametrize(
    ("prior", "exact", "places"),
    [
        (dist.Uniform(low=0, high=2), stats.uniform(0, 2), [-1, 0, 1e-14, 1, 2, 3]),
        (dist.Exponential(rate=1e6), stats.expon(scale=1e-6), [0, 1e-20, 1e-6]),
        (dist.HalfNormal(sd=3), stats.halfnorm(scale=3), [0, 1]),
        (dist.Gamma(shape=0.5, rate=1), stats.gamma(0.5), [0, 1e-12, 1]),
        (dist.Beta(a=1, b=3), stats.beta(1, 3), [0, 0.5, 1]),
    ],
)
def test_a_grid_s_density_reaches_a_bound(prior, exact, places):
    assert sb.Grid({"x": prior}).marginal().pdf(places) == approx(exact.pdf(places), rel=2e-3, abs=1e-6)


def test_particles_doubt_a_moment_that_does_not_exist():
    rate = sb.Particle({"x": dist.Gamma(shape=1, rate=1)})
    scatter = sb.Particle({"s": dist.ScaledInverseChi(df=2, scale=1)})
    for question in (
        lambda: rate.mean("1 / x"),
        lambda: rate.sd("x ** -1"),
        lambda: rate.predictive(dist.Exponential(rate="x")).mean(),
        lambda: scatter.predictive(dist.Normal(mean=0, sd="s")).sd(),
    ):
        with pytest.warns(sb.AccuracyWarning, match="infinite"):
            question()


@pytest.mark.filterwarnings("error")
def test_particles_do_not_doubt_a_sound_moment():
    rate = sb.Particle({"x": dist.Gamma(shape=12, rate=1)})
    assert rate.sd("1 / x") == approx(stats.invgamma(12).std(), rel=0.1)
    assert rate.predictive(dist.Exponential(rate="x")).sd() == approx(stats.lomax(12).std(), rel=0.1)
    assert sb.Particle({"x": STANDARD}).sd("x**2") == approx(math.sqrt(2), rel=0.1)


@pytest.mark.parametrize(
    ("prior", "observed", "transition"),
    [
        (sb.Gaussian(), READING.observe([1, 2, 4, 3]), sb.RandomWalk(1)),
        (sb.Beta(1, 1), TOSSES, sb.Forget(0.5, dist.Beta(a=1, b=1))),
        (sb.Categorical({0.1: 0.5, 0.9: 0.5}), TOSSES, sb.Jump(0.3, dist.Categorical({0.1: 0.5, 0.9: 0.5}))),
    ],
)
def test_criteria_refuse_a_closed_form_belief_that_has_moved(prior, observed, transition):
    with pytest.raises(sb.ModelError, match="stay still"):
        sb.criteria(sb.run(prior, observed, transition=transition).final, observed)


def test_criteria_notice_other_observations():
    with pytest.warns(sb.AccuracyWarning, match="has seen"):
        sb.criteria(sb.Gaussian().update(READING.observe([1, 2])), READING.observe([1, 3]))


def test_a_grid_doubts_a_mean_whose_variance_overflows():
    strength = dist.LogNormal(log_mean="mu", log_sd="sigma")
    batch = sb.Grid({"mu": dist.Flat(), "sigma": dist.LogFlat()}).update(strength.observe([40, 41, 43, 39, 45]))
    with pytest.warns(sb.AccuracyWarning, match="infinite"):
        batch.mean("exp(mu)")


@pytest.mark.parametrize("times", [None, [0, 1]])
def test_a_level_with_a_flat_prior_can_be_smoothed(times):
    level, readings = sb.prior({"x": dist.Flat()}), READING.observe([1, 2])
    table = sb.run(level, readings, transition=sb.RandomWalk(1), times=times, smooth=True).table
    assert table["x_mean"].to_list() == approx([4 / 3, 5 / 3], abs=1e-4)
    assert table["x_sd"].to_list() == approx([math.sqrt(2 / 3)] * 2, abs=1e-4)


def test_a_masked_limit_is_refused():
    with pytest.raises(sb.ModelError, match="argument of cdf"):
        sb.Gaussian().marginal("x").cdf(np.ma.array([0.0, 1.0], mask=[False, True]))
