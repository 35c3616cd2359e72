"""Every kind of marginal can be sampled. The draws are set against laws that are known in closed form."""

import numpy as np
import pytest
from pytest import approx
from scipy import stats

import seqbayes as sb
from seqbayes import dist

DRAWS = 20_000
NORMAL, RATE = {"x": dist.Normal(mean=1, sd=2)}, {"x": dist.Gamma(shape=3, rate=1)}
PAIR = {"a": dist.Normal(mean=0, sd=1), "b": dist.Normal(mean=0, sd=1)}
READING, COUNT = dist.Normal(mean="x", sd=1.5), dist.Poisson(mean="x")
WEATHER = {"wet": 0.3, "dry": 0.7}


def rivals():
    return sb.Mixture({"low": sb.Gaussian(0, 1), "high": sb.Gaussian(5, 2)}, [0.25, 0.75])


def blend(low, high):
    return lambda x: 0.25 * low.cdf(x) + 0.75 * high.cdf(x)


CASES = {
    "a law": (lambda: sb.Beta(2, 5).marginal(), stats.beta(2, 5).cdf),
    "a falling line of a law": (lambda: sb.Beta(2, 5).marginal("1 - x"), stats.beta(5, 2).cdf),
    "a function of a law": (lambda: sb.Gaussian().marginal("x ** 2"), stats.chi2(1).cdf),
    "a function with an atom": (lambda: sb.Gaussian().marginal("max(x, 0)"), lambda x: stats.norm.cdf(x) * (x >= 0)),
    "a condition": (lambda: sb.Beta(1, 1).marginal("x > 0.7"), stats.bernoulli(0.3).cdf),
    "a function of two normals": (lambda: sb.prior(PAIR).marginal("a ** 2 + b ** 2"), stats.chi2(2).cdf),
    "heavy tails": (lambda: sb.NormalInverseGamma(0, 1, 1, 1).marginal("mu"), stats.cauchy.cdf),
    "numbered states": (lambda: sb.Categorical({0: 0.2, 1: 0.8}).marginal(), stats.bernoulli(0.8).cdf),
    "a grid": (lambda: sb.Grid(RATE).update(COUNT.observe(4)).marginal(), stats.gamma(7, scale=0.5).cdf),
    "a grid of two": (lambda: sb.Grid(PAIR).marginal("a - b"), stats.norm(0, 2**0.5).cdf),
    "a grid that moved": (lambda: sb.Grid(NORMAL).predict(sb.RandomWalk(1.5)).marginal(), stats.norm(1, 2.5).cdf),
    "particles": (lambda: sb.Particle(NORMAL, 200_000).marginal(), stats.norm(1, 2).cdf),
    "rival models": (lambda: rivals().marginal(), blend(stats.norm(0, 1), stats.norm(5, 2))),
    "the next reading": (lambda: sb.prior(NORMAL).predictive(READING), stats.norm(1, 2.5).cdf),
    "the next count": (lambda: sb.prior(RATE).predictive(COUNT), stats.nbinom(3, 0.5).cdf),
    "the next batch": (lambda: sb.Beta(2, 5).predictive(dist.Binomial(n=9, p="x")), stats.betabinom(9, 2, 5).cdf),
    "the next life": (lambda: sb.prior(RATE).predictive(dist.Exponential(rate="x")), stats.lomax(3).cdf),
    "the next reading on a grid": (lambda: sb.Grid(NORMAL).predictive(READING), stats.norm(1, 2.5).cdf),
    "a reading finer than the cells": (
        lambda: sb.Grid(NORMAL).predictive(dist.Normal(mean="x", sd=1e-6)),
        stats.norm(1, 2).cdf,
    ),
    "the next count on a grid": (lambda: sb.Grid(RATE).predictive(COUNT), stats.nbinom(3, 0.5).cdf),
    "the next count on particles": (lambda: sb.Particle(RATE, 200_000).predictive(COUNT), stats.nbinom(3, 0.5).cdf),
    "the next reading of states": (
        lambda: sb.Categorical({0: 0.25, 5: 0.75}).predictive(READING),
        blend(stats.norm(0, 1.5), stats.norm(5, 1.5)),
    ),
    "the next reading of rivals": (
        lambda: rivals().predictive(READING),
        blend(stats.norm(0, 3.25**0.5), stats.norm(5, 2.5)),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_draws_follow_the_law_in_no_order(case):
    make, cdf = CASES[case]
    marginal = make()
    draws = marginal.sample(DRAWS, seed=1)
    values, counts = np.unique(draws, return_counts=True)
    assert np.abs(counts.cumsum() / DRAWS - cdf(values)).max() < stats.kstwo(DRAWS).isf(1e-4)
    assert abs(stats.spearmanr(draws[1:], draws[:-1]).statistic) < 4 / DRAWS**0.5
    assert np.array_equal(marginal.sample(DRAWS, seed=1), draws)
    assert not np.array_equal(marginal.sample(100), marginal.sample(100))
    assert [marginal.sample(n).shape for n in (0, 1)] == [(0,), (1,)]


@pytest.mark.parametrize("start", [sb.prior, lambda priors: sb.Particle(priors, 200_000)])
def test_states_are_drawn_as_their_labels(start):
    belief = start({"x": dist.Categorical(WEATHER)})
    sky = dist.Categorical({"wet": {"grey": 1}, "dry": {"grey": 0.5, "blue": 0.5}}, given="x")
    assert (belief.marginal().sample(DRAWS, seed=1) == "wet").mean() == approx(0.3, abs=0.015)
    assert (belief.predictive(sky).sample(DRAWS, seed=1) == "blue").mean() == approx(0.35, abs=0.015)


def test_what_a_prediction_leaves_out_is_not_drawn():
    with pytest.warns(sb.AccuracyWarning, match="outside its domain"):
        marginal = sb.Grid(NORMAL).predictive(COUNT)
    draws = marginal.sample(DRAWS, seed=1)
    assert draws.mean() == approx(stats.truncnorm(-0.5, np.inf, 1, 2).mean(), abs=4 * draws.std() / DRAWS**0.5)


def test_an_improper_belief_gives_nan_with_a_warning():
    with pytest.warns(sb.AccuracyWarning, match="improper"):
        assert np.isnan(sb.prior({"x": dist.Flat()}).marginal().sample(3)).all()


@pytest.mark.parametrize(("n", "seed"), [(-1, 0), (2.5, 0), (10**9, 0), ("3", 0), (3, -1), (3, "a")])
def test_a_bad_request_is_refused(n, seed):
    with pytest.raises(sb.ModelError, match="Give a whole number"):
        sb.Beta(1, 1).marginal().sample(n, seed)
