import numpy as np
import pytest
from inside import summary
from pytest import approx

import seqbayes as sb
from seqbayes import dist
from seqbayes.filters.planner import Planner

SCATTER = dist.ScaledInverseChi(df=10, scale=2)
SKEWED = dist.Gumbel(loc=0, scale=1)


@pytest.mark.parametrize(
    ("priors", "kind"),
    [
        ({"x": dist.Categorical({"a": 0.5, "b": 0.5})}, "categorical"),
        ({"x": dist.Uniform(low=0, high=1)}, "beta"),
        ({"x": dist.Uniform(low=0, high=2)}, "grid"),
        ({"x": dist.Exponential(rate=2)}, "gamma"),
        ({"x": dist.LogFlat()}, "grid"),
        ({"a": dist.Normal(mean=0, sd=1), "b": dist.Normal(mean="2 * a", sd=1)}, "gaussian"),
        ({"s": dist.LogFlat(), "m": dist.Flat()}, "normal-inverse-gamma"),
        ({"m": dist.Flat(), "s": SCATTER}, "normal-inverse-gamma"),
        ({"s": SCATTER, "m": dist.Normal(mean=1, sd="s")}, "normal-inverse-gamma"),
        ({"s": SCATTER, "m": dist.Normal(mean=1, sd=2)}, "grid"),
        ({"s": SCATTER, "m": dist.Normal(mean="s", sd="s")}, "grid"),
        ({"s": SCATTER, "m": dist.Normal(mean=1, sd="s + 1")}, "grid"),
        ({"s": SCATTER, "t": SCATTER}, "grid"),
        (dict.fromkeys("abcd", SKEWED), "particle"),
        ({"k": dist.Bernoulli(p=0.5), "x": SKEWED}, "particle"),
    ],
)
def test_the_priors_shape_picks_the_belief(priors, kind):
    belief = sb.prior(priors)
    assert (belief.kind, belief.unknowns) == (kind, tuple(priors))


@pytest.mark.parametrize("sd", ["sigma / sqrt(4)", "0.5 * sigma", "sigma * 2 / 4"])
def test_any_multiple_of_sigma_is_recognised(sd):
    belief = sb.prior({"sigma": SCATTER, "mu": dist.Normal(mean=3, sd=sd)})
    assert summary(belief) == approx(summary(sb.NormalInverseGamma(3, 4, 2, 10)))


def test_a_key_whose_prior_is_invalid_is_left_to_the_plain_way():
    assert Planner({"x": dist.Gamma(shape=2, rate="c")}).batch({"c": np.array([1.0, np.nan])}, 2) is None
