"""Improper priors and infinite moments: never a plausible number, and a recovery once the data allow it."""

import math

import numpy as np
import pytest
from inside import summary
from pytest import approx
from scipy import stats

import seqbayes as sb
from seqbayes import dist

VALUES = 40 + 3 * np.random.default_rng(0).normal(size=6)
READING = dist.Normal(mean="x", sd=1)


def test_vague_priors_gain_one_moment_with_each_reading():
    prior = sb.Grid({"m": dist.Flat(), "s": dist.LogFlat()})
    table = sb.run(prior, dist.Normal(mean="m", sd="s").observe(VALUES)).table
    assert table["m_mean"].is_null().to_list() == [True, True, False, False, False, False]
    assert table["m_sd"].is_null().to_list() == [True, True, True, False, False, False]
    assert table["log_evidence"].null_count() == 6
    for n in 4, 6:
        exact = stats.t(n - 1, VALUES[:n].mean(), stats.sem(VALUES[:n]))
        assert (table["m_mean"][n - 1], table["m_sd"][n - 1]) == approx((exact.mean(), exact.std()), abs=1e-4)


def test_an_improper_belief_answers_nan_with_the_reason():
    belief = sb.Grid({"x": dist.Flat()}).update(READING.observe(sb.above(3)))
    for ask in belief.mean, lambda: belief.prob("x > 0"), lambda: belief.predictive(READING).quantile(0.5):
        with pytest.warns(sb.AccuracyWarning, match="improper"):
            assert math.isnan(ask())
    with pytest.raises(sb.ModelError, match="improper"):
        belief.sample(1)
    proper = belief.update(READING.observe(1e9))
    assert (proper.mean() - 1e9, proper.sd()) == approx((0, 1), abs=1e-4)
    assert math.isnan(proper.log_evidence)


def test_a_rate_is_improper_until_the_first_event():
    table = sb.run(sb.Grid({"x": dist.LogFlat()}), dist.Poisson(mean="x").observe([0, 0, 0, 2])).table
    assert table["x_mean"].to_list() == [None, None, None, approx(0.5)]


def test_a_line_needs_two_points():
    prior = sb.Grid({"a": dist.Flat(), "b": dist.Flat()})
    table = sb.run(prior, dist.Normal(mean="a + b * w", sd=1).observe([1, 2, 6], w=[1.7, 1.7, 2.7])).table
    assert table["b_mean"].to_list() == [None, None, approx(4.5, abs=1e-4)]
    assert table["b_sd"][2] == approx(math.sqrt(1.5), abs=1e-4)


def test_a_flat_prior_is_unchanged_by_a_random_walk():
    belief = sb.Grid({"x": dist.Flat()}).predict(sb.RandomWalk(1)).update(READING.observe(5.0))
    assert belief.predict(sb.RandomWalk(1)).sd() == approx(math.sqrt(2), abs=1e-4)


@pytest.mark.parametrize(("df", "mean"), [(2, 5.0), (1, math.nan)])
def test_an_infinite_moment_is_not_a_number(df, mean):
    belief = sb.Grid({"x": dist.StudentT(df=df, loc=5, scale=2)})
    assert summary(belief)["x_mean"] == approx(mean, abs=1e-4, nan_ok=True)
    with pytest.warns(sb.AccuracyWarning):
        assert not math.isfinite(belief.sd())
    assert belief.marginal().quantile(0.9) == approx(stats.t.ppf(0.9, df, 5, 2), abs=4e-3)
    assert math.isfinite(belief.update(READING.observe(7.0)).sd())
