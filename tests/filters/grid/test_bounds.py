import math

import numpy as np
import pytest
from inside import summary
from pytest import approx
from scipy import integrate, stats

import seqbayes as sb
from seqbayes import dist


def test_an_exponential_is_its_own_upper_bound_however_often():
    belief = sb.Grid({"x": dist.Exponential(rate=2)})
    for _ in range(4):
        belief = belief.predict(sb.UpperBound())
    assert (belief.mean(), belief.sd(), belief.log_evidence) == approx((0.5, 0.5, 0), abs=1e-6)


def test_each_lower_bound_raises_the_power_of_a_uniform():
    belief = sb.Grid({"x": dist.Uniform(low=0, high=1)}).predict(sb.LowerBound()).predict(sb.LowerBound())
    assert (belief.mean(), belief.sd()) == approx((stats.beta.mean(3, 1), stats.beta.std(3, 1)), abs=1e-6)


@pytest.mark.parametrize("events", [1, 300])
def test_data_after_a_bound_may_even_contradict_it(events):
    count, old = dist.Poisson(mean="x"), stats.gamma(50, scale=1 / 11)
    before = sb.Grid({"x": dist.Gamma(shape=2, rate=1)}).update(dist.Poisson(mean="10 * x").observe(48))
    after = before.predict(sb.UpperBound()).update(count.observe(events))
    x = np.linspace(0, 45, 20_001)
    joint = np.exp(old.logsf(x) + stats.poisson.logpmf(events, x)) / old.mean()
    total = integrate.simpson(joint, x=x)
    assert after.log_evidence - before.log_evidence == approx(math.log(total), abs=1e-4)
    assert after.mean() == approx(integrate.simpson(x * joint, x=x) / total, abs=1e-4 * after.sd())


def test_a_bound_that_is_far_sharper_than_its_distance_from_zero():
    belief = sb.Grid({"x": dist.LogNormal(mean=100, sd=0.01)}).predict(sb.UpperBound())
    assert (belief.mean(), belief.sd()) == approx((50, 100 / math.sqrt(12)), abs=1e-3)


def test_a_bound_with_no_end_beyond_it_is_improper_until_the_next_reading():
    belief = sb.GaussianGrid(0, 1).predict(sb.UpperBound())
    assert math.isnan(summary(belief)["x_mean"])
    belief = belief.update(dist.Normal(mean="x", sd=1).observe(0.0))
    assert belief.mean() == approx(stats.skewnorm.mean(-1), abs=1e-4)
    assert math.isnan(belief.log_evidence)


def test_a_bound_after_the_unknown_has_moved():
    moved = sb.Grid({"x": dist.Gamma(shape=5, rate=1)}).predict(dist.Gamma(shape=10, rate="10 / x"))
    # The density 1 - F has the mean E[x**2] / (2 E[x]).
    assert moved.predict(sb.UpperBound()).mean() == approx(30 * 1.1 / 10, abs=3e-4)


def test_a_bound_on_one_of_several_unknowns_says_what_to_do_instead():
    belief = sb.Grid(dict.fromkeys("ab", dist.Exponential(rate=1)))
    with pytest.raises(sb.ModelError, match="Uniform"):
        belief.predict({"a": sb.UpperBound()})
