"""Beliefs with features on many scales: funnels, long tails, and a sharp peak on a wide floor."""

import math

import numpy as np
import pytest
from pytest import approx
from scipy import special, stats

import seqbayes as sb
from seqbayes import dist

READINGS = np.array([37.5, 42.1, 41.6, 41.6, 39.8])
LEVEL = dist.Normal(mean=40, sd=4)


def over_scatters(prior, drift, noise, values):
    """Log evidences, means and sds of the level and the scatter `s`, from a Kalman filter for each scatter."""
    z = np.arange(-7, 7, 0.02)
    s, log_weights = prior.ppf(special.ndtr(z)), stats.norm.logpdf(z) + math.log(0.02)
    drift, noise = (s if each == "s" else each for each in (drift, noise))
    mean, variance, rows = 40 + 0 * s, 16 + 0 * s, []
    for value in values:
        variance = variance + drift**2
        log_weights = log_weights + stats.norm.logpdf(value, mean, np.sqrt(variance + noise**2))
        gain = variance / (variance + noise**2)
        mean, variance, weights = mean + gain * (value - mean), gain * noise**2, special.softmax(log_weights)
        means = weights @ mean, weights @ s
        squares = weights @ (variance + (mean - means[0]) ** 2), weights @ (s - means[1]) ** 2
        rows.append((special.logsumexp(log_weights), means, np.sqrt(squares)))
    return [np.array(column) for column in zip(*rows, strict=True)]


@pytest.mark.parametrize(
    ("prior", "reference", "drift", "noise"),
    [
        (dist.HalfNormal(sd=5), stats.halfnorm(0, 5), 0.3, "s"),
        (dist.Uniform(low=0, high=10), stats.uniform(0, 10), 0.3, "s"),
        (dist.Exponential(rate=0.5), stats.expon(0, 2), 2.0, "s"),
        (dist.HalfNormal(sd=1), stats.halfnorm(0, 1), "s", 2.0),
    ],
    ids=["half-normal", "uniform", "exponential", "drift"],
)
def test_a_scatter_beside_a_moving_level_may_be_near_zero(agrees, prior, reference, drift, noise):
    observed = dist.Normal(mean="x", sd=noise).observe(READINGS)
    timeline = sb.run(sb.Grid({"x": LEVEL, "s": prior}), observed, transition={"x": sb.RandomWalk(drift)})
    agrees(timeline, over_scatters(reference, drift, noise, READINGS), "xs")


def test_queries_read_a_funnel():
    prior = sb.Grid({"s": dist.HalfNormal(sd=5), "x": LEVEL})
    reading = dist.Normal(mean="x", sd="s").observe(37.5)
    moved = prior.predict({"x": sb.RandomWalk(3)}).update(reading)
    s = np.arange(0.0025, 40, 0.005)
    weights = stats.halfnorm.pdf(s, 0, 5) * stats.norm.pdf(37.5, 40, np.hypot(5, s))
    gains = 25 / (25 + s**2)
    below = np.average(stats.norm.cdf(37.7, 40 - 2.5 * gains, np.sqrt(gains) * s), weights=weights)
    assert moved.prob("x < 37.7") == approx(below, abs=1e-3)
    assert moved.marginal("x").quantile(below) == approx(37.7, abs=2e-3 * moved.sd("x"))


@pytest.mark.parametrize(("df", "smooth"), [(1, False), (4, True)])
def test_steps_with_long_tails_follow_a_shift(dense, agrees, df, smooth):
    values, x = np.array([0.3, -0.4, 7.0, 7.5]), np.arange(-12, 18, 0.02)
    matrix = stats.t.pdf(x, df, x[:, None], 0.2) * 0.02
    truth = dense(x, stats.norm.pdf(x) * 0.02, matrix, stats.norm.pdf(values[:, None], x), smooth)
    step, observed = dist.StudentT(df=df, loc="x", scale=0.2), dist.Normal(mean="x", sd=1).observe(values)
    agrees(sb.run(sb.GaussianGrid(0, 1), observed, transition=step, smooth=smooth), truth)


def test_a_cauchy_step_has_no_sd_to_vouch_for():
    with pytest.warns(sb.AccuracyWarning):
        sb.GaussianGrid(0, 1).predict(dist.StudentT(df=1, loc="x", scale=0.2))


def test_steps_that_go_one_way_add_up():
    belief, wear = sb.GaussianGrid(0, 1), dist.Truncated(dist.Normal(mean="x", sd=0.3), low="x")
    for _ in range(5):
        belief = belief.predict(wear)
    step = stats.halfnorm(0, 0.3)
    assert (belief.mean(), belief.sd()) == approx((5 * step.mean(), math.sqrt(1 + 5 * step.var())), abs=1e-5)


@pytest.mark.parametrize(
    "step", [sb.Jump(0.05, dist.Normal(mean=0, sd=1000)), dist.StudentT(df=5, loc="x", scale=0.1)], ids=["jump", "t"]
)
def test_a_prediction_on_bent_cells_is_saved_whole(step):
    belief, reading = sb.GaussianGrid(0, 0.1).predict(step), dist.Normal(mean="x", sd=0.1).observe(30.0)
    assert sb.loads(sb.dumps(belief)).update(reading).log_evidence == belief.update(reading).log_evidence
