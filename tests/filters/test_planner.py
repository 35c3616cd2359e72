import math

import numpy as np
import pytest
from inside import summary
from pytest import approx
from scipy import stats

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


FOUR = sb.prior(dict.fromkeys("abcd", dist.Normal(mean=0, sd=1)))
SUM = dist.Normal(mean="a + b + c + d", sd=1)


def test_four_normals_hand_over_to_particles_with_their_evidence():
    later = FOUR.update(SUM.observe(6)).update(SUM.observe(sb.above(7)))
    reading = stats.norm(4.8, math.sqrt(1.8))
    assert isinstance(later, sb.Particle)
    assert later.log_evidence == approx(stats.norm.logpdf(6, 0, math.sqrt(5)) + reading.logsf(7), abs=4 * later.error)
    assert later.mean("a") == approx((4.8 + 0.8 * reading.pdf(7) / reading.sf(7)) / 4, abs=0.1)


def test_four_normals_hand_a_curved_move_over_to_particles():
    later = FOUR.update(SUM.observe(0)).predict({"a": dist.Normal(mean="b**2", sd=0.1)})
    assert (later.kind, later.mean("a")) == ("particle", approx(0.8, abs=0.1))
    assert later.log_evidence == approx(stats.norm.logpdf(0, 0, math.sqrt(5)))


def test_evidence_that_has_no_meaning_gains_none_by_a_hand_over():
    best = sb.fit(dict.fromkeys("abcd", dist.Flat()), [dist.Normal(mean=name, sd=1).observe(0) for name in "abcd"])
    assert math.isnan(best.laplace.update(SUM.observe(sb.above(0))).log_evidence)


def test_smoothing_four_unknowns_does_not_advise_a_grid():
    with pytest.raises(sb.ModelError, match="without smoothing"):
        sb.run(FOUR, SUM.observe([1, ">2"]), transition={"a": sb.RandomWalk(1)}, smooth=True)


CURVED = "[prior]\n" + "".join(f'{name} = "Normal(mean=0, sd=1)"\n' for name in "abcd")
CURVED += '[[update]]\nvalue = "y"\ndist = "Normal(mean=a + b + c * d, sd=2)"\n'


@pytest.mark.parametrize("more", ["", '[data]\nkey = "site"', "[model.one]\n[model.two]"])
def test_a_hand_over_draws_the_particles_that_the_scenario_asks_for(play, more):
    curved = CURVED.replace("a + b + c * d", "sin(a + b + c * d)")
    text, data = f"{curved}{more}\n[belief]\nparticles = 900\nseed = 7\n", "site,y\np,1\nq,1"
    handed, asked = play(text, data), play(text + 'kind = "particle"', data)
    assert handed["a_mean"].to_list() == approx(asked["a_mean"].to_list(), rel=1e-9)


def test_a_query_that_needs_particles_says_so(play):
    text = CURVED.replace("c * d", "c") + '[report]\np = "prob(Normal(mean=a, sd=1) > d)"'
    with pytest.warns(sb.AccuracyWarning, match="comes from particles"):
        row = play(text, "y\n0").row(0, named=True)
    assert (row["belief"], row["p"]) == ("gaussian", approx(0.5, abs=0.03))
