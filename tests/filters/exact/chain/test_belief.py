import math
import pickle

import numpy as np
import pytest
from pytest import approx
from scipy import special, stats

import seqbayes as sb
from seqbayes import dist

COIN = sb.Categorical({0: 0.5, 1: 0.5})
READING = dist.Normal(mean="x", sd=1)
DICE = sb.Categorical({1: 0.2, 2: 0.3, 4: 0.5, 0: 0})


def test_bayes_rule_from_a_table_of_likelihoods():
    part = sb.Categorical({"Sound": 0.8, "cracked": 0.2}, name="weld").update({"cracked": 0.9, " sound": 0.1})
    assert dict(part.probabilities) == approx({"Sound": 8 / 26, "cracked": 18 / 26})
    assert part.log_evidence == approx(math.log(0.26))
    assert part.prob("weld == 'sound'") == approx(8 / 26)
    assert part.marginal().mode() == "cracked"


def test_the_prior_is_kept_as_it_was_typed():
    assert sb.Categorical({"a": 0.01, "b": 0.99}).probabilities == {"a": 0.01, "b": 0.99}


def test_any_likelihood_is_evaluated_at_each_state():
    counts = dist.Poisson(mean="x * years").observe([3, None, ">2"], years=[2, 1, 0.5])
    belief = DICE.update([counts, sb.LogLikelihood(lambda x: -x)])
    x = np.array([1, 2, 4])
    joint = np.log([0.2, 0.3, 0.5]) + stats.poisson.logpmf(3, 2 * x) + stats.poisson.logsf(2, x / 2) - x
    assert list(belief.probabilities.values()) == approx([*special.softmax(joint), 0])
    assert belief.log_evidence == approx(special.logsumexp(joint))


def test_a_state_comes_back_from_beyond_underflow():
    far = COIN.update(READING.observe(5000.5))
    assert far.probabilities[0] == 0
    assert pickle.loads(pickle.dumps(far)).update(READING.observe(-4999.5)).probabilities[0] == approx(0.5)


@pytest.mark.parametrize(
    ("step", "log_stay"),
    [
        (sb.Markov({0: {0: 0.5, 1: 0.5}, 1: {1: 1}}), math.log(0.5)),
        (sb.Markov(rates={0: {1: 2}}), -2),
        (sb.Jump(0.5, dist.Bernoulli(p=1)), math.log(0.5)),
    ],
)
def test_a_state_comes_back_after_a_long_gap(step, log_stay):
    back = COIN.predict(step, dt=2000).predict(step, dt=1000).update({0: 1, 1: 0})
    assert back.probabilities == {0: 1, 1: 0}
    assert back.log_evidence == approx(math.log(0.5) + 3000 * log_stay, rel=1e-12)


def test_forgetting_fades_toward_its_target():
    faded = sb.Categorical({0: 0.9, 1: 0.1}).predict(sb.Forget(0.5, dist.Bernoulli(p=0.8)), dt=2)
    assert faded.probabilities[1] / faded.probabilities[0] == approx((1 / 9) ** 0.25 * 4**0.75)
    assert faded.log_evidence == 0
    reset = sb.Categorical({0: 1, 1: 0}).predict(sb.Forget(0, dist.Bernoulli(p=0.8)))
    assert reset.probabilities[1] == approx(0.8)


def test_queries_leave_out_states_that_are_ruled_out():
    assert DICE.mean("1 / x") == approx(0.2 + 0.15 + 0.125)
    assert DICE.sd() == approx(math.sqrt(9.4 - 2.8**2))
    assert DICE.marginal("min(x, 2)").pmf(2) == approx(0.8)
    assert DICE.prob("log(x) > 0.5") == approx(0.8)
    cov = np.cov([1, 2, 4], [1, 4, 16], aweights=[0.2, 0.3, 0.5])
    assert DICE.corr("x", "x * x") == approx(cov[0, 1] / math.sqrt(cov[0, 0] * cov[1, 1]))
    assert DICE.predictive(READING).cdf(2) == approx(stats.norm.cdf(2, [1, 2, 4]) @ [0.2, 0.3, 0.5])
    assert set(DICE.sample(200, seed=0)["x"]) == {1, 2, 4}


def test_labels_can_be_looked_up_and_drawn():
    weather = sb.Categorical({"wet": 0.25, "dry": 0.75})
    assert weather.mean("{'wet': 8, 'dry': 4}[x]") == approx(5)
    assert weather.marginal("'umbrella' if x == 'wet' else 'hat'").pmf("hat") == approx(0.75)
    assert (weather.sample(4000, seed=1)["x"] == "wet").mean() == approx(0.25, abs=0.03)


def test_a_constant_has_no_correlation():
    with pytest.warns(sb.AccuracyWarning, match="no correlation"):
        assert math.isnan(DICE.corr("x", "0.1"))


def test_an_impossible_observation_is_named():
    with pytest.raises(sb.ImpossibleObservationError, match="observing 0 from") as caught:
        COIN.update(dist.Bernoulli(p="x").observe([1, 1, 0, 1]))
    assert caught.value.row == 2


@pytest.mark.parametrize(
    ("act", "words"),
    [
        (lambda: sb.Categorical(dist.Categorical({0: 1})), "dist.Categorical.*sb.prior"),
        (lambda: sb.Categorical([0.5, 0.5]), "state: probability"),
        (lambda: sb.Categorical({}), "must be a table"),
        (lambda: sb.Categorical({"a": 0.5, "b": 0.6}), "sums to 1.1"),
        (lambda: sb.Categorical({"a": -0.5, "b": 1.5}), "0 or more"),
        (lambda: sb.Categorical({"a": math.nan, "b": 1}), "0 or more"),
        (lambda: sb.Categorical({"a": "half", "b": 0.5}), "not a probability"),
        (lambda: sb.Categorical({"a": 0.5, "A": 0.5}), "twice"),
        (lambda: COIN.update({0: 1}), "leaves out"),
        (lambda: COIN.update({0: 1, 1: 1, 2: 1}), "not a state"),
        (lambda: COIN.update({0: 1, 1: math.nan}), "from 0 up"),
        (lambda: COIN.predict(sb.RandomWalk(1)), "Gaussian, Grid or Particle"),
        (lambda: COIN.predict(sb.Forget(0.5, dist.Flat())), "discrete"),
        (lambda: COIN.update({0: 1, 1: 0}).predict(sb.Forget(0.5, dist.Bernoulli(p=1))), "rules out"),
        (lambda: COIN.mean("sqrt(x - 1)"), "not a number"),
        (lambda: COIN.prob("sqrt(x - 1) > 0"), "not a number"),
    ],
)
def test_a_bad_model_is_refused(act, words):
    with pytest.raises(sb.ModelError, match=words):
        act()
