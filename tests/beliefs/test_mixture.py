import math

import numpy as np
import pytest
from inside import summary
from pytest import approx
from scipy import stats

import seqbayes as sb
from seqbayes import dist

READING = dist.Normal(mean="x", sd=1)


def rivals(weights=None):
    return sb.Mixture({"low": sb.Gaussian(mean=0, sd=1), "high": sb.Gaussian(mean=3, sd=2)}, weights)


def test_models_are_weighted_by_their_evidence_and_answers_are_averaged():
    belief = rivals({"low": 1, "high": 3}).update(READING.observe(1))
    joint = np.array([0.25, 0.75]) * stats.norm.pdf(1, [0, 3], np.sqrt([2, 5]))
    weights, means, variances = joint / joint.sum(), np.array([0.5, 1.4]), np.array([0.5, 0.8])
    mean = weights @ means
    sd = math.sqrt(weights @ (variances + (means - mean) ** 2))
    columns = {"model_low": weights[0], "model_high": weights[1], "x_mean": mean, "x_sd": sd}
    assert summary(belief) == approx(columns | {"log_evidence": math.log(joint.sum()), "error": 0})
    assert (belief.mean(), belief.sd("x"), belief.marginal("model").pmf("low")) == approx((mean, sd, weights[0]))
    assert belief.predictive(READING).cdf(2) == approx(weights @ stats.norm.cdf(2, means, np.sqrt(variances + 1)))
    above = stats.norm.sf(1, means, np.sqrt(variances))
    assert belief.prob("model == 'high' and x > 1") == approx(weights[1] * above[1])
    assert belief.prob("model == 'high' or x > 1") == approx(weights[1] + weights[0] * above[0])
    assert belief.mean("x if model == 'low' else 7") == approx(weights @ [0.5, 7])
    assert belief.corr("x", "model == 'high'") == approx(0.9 * math.sqrt(weights.prod()) / sd)
    draws = belief.sample(20_000, seed=0)
    assert draws["x"][draws["model"] == "high"].mean() == approx(1.4, abs=0.03)
    assert (draws["model"][:2000] == "low").mean() == approx(weights[0], abs=0.04)


def test_a_model_at_1e_minus_400_comes_back():
    coins = sb.Mixture({"a": sb.Beta(9e9, 1e9), "b": sb.Beta(1e9, 9e9)})
    tosses = dist.Binomial(n=1000, p="x")
    assert coins.update(tosses.observe(1000)).prob("model == 'b'") == 0
    assert coins.update([tosses.observe(1000), tosses.observe(0)]).prob("model == 'b'") == approx(0.5)


def test_members_may_differ_in_their_unknowns_and_their_steps():
    belief = sb.Mixture({"events": sb.Gamma(2, 1, name="rate"), "trials": sb.Beta(2, 3, name="p")})
    models = {"events": dist.Poisson(mean="rate * n / 5"), "trials": dist.Binomial(n="n", p="p")}
    chances = np.array([stats.nbinom.pmf(3, 2, 0.5), stats.betabinom.pmf(3, 5, 2, 3)])
    assert belief.predictive(models, n=5).pmf(3) == approx(chances.mean())
    belief = belief.update({name: model.observe(3, n=5) for name, model in models.items()})
    assert (belief.unknowns, list(summary(belief))[:3]) == (
        ("model",),
        ["model_events", "model_trials", "log_evidence"],
    )
    assert belief.prob("model == 'trials' and p > 0.5") == approx(chances[1] / chances.sum() / 2)
    assert belief.mean("{'events': rate, 'trials': 5 * p}[model]") == approx(2.5)
    with pytest.raises(sb.ModelError, match=r'"events".*"p" is not an unknown'):
        belief.mean("p")


def test_a_step_for_one_model_or_for_all():
    walk = sb.RandomWalk(1)
    for step in walk, {"x": walk}, {"low": walk, "high": {"x": walk}}:
        assert rivals().predict(step, dt=2).sd() ** 2 == approx(4.5 + 2.25)
    assert rivals().predict({"low": walk}, dt=2).sd() ** 2 == approx(3.5 + 2.25)
    noise = dist.Normal(mean="x", sd="1 if model == 'low' else 2")
    assert rivals().update(noise.observe(0)).log_evidence == approx(
        math.log(stats.norm.pdf([0, 3], 0, np.sqrt([2, 8])).mean())
    )


def test_a_run_reads_the_model_s_name_as_the_loop_does():
    observed = dist.Normal(mean="x", sd="1 if model == 'low' else 2").observe([0.5, 2])
    assert summary(sb.run(rivals(), observed).final) == approx(summary(rivals().update(observed)))


def test_a_model_that_cannot_explain_an_observation_drops_out():
    models = {"low": dist.LogNormal(log_mean="x", log_sd=1), "high": READING}
    belief = rivals().update({name: model.observe(-1) for name, model in models.items()})
    assert (belief.prob("model == 'low'"), summary(belief)["model_high"]) == (0, 1)
    assert belief.log_evidence == approx(math.log(0.5) + stats.norm.logpdf(-1, 3, 5**0.5))
    assert belief.update(READING.observe(0)).mean() == approx(sb.Gaussian(3, 2).update(READING.observe([-1, 0])).mean())
    with pytest.raises(sb.ImpossibleObservationError):
        belief.update(models["low"].observe(-1))


def test_members_that_have_seen_the_same_data_bring_their_evidence():
    low, high = sb.Gaussian(0, 1).update(READING.observe([1, 2])), sb.Gaussian(3, 2).update(READING.observe(2))
    late = sb.Mixture({"low": low, "high": high.update(READING.observe(1))})
    assert summary(late) == approx(summary(rivals().update(READING.observe([1, 2]))))
    with pytest.raises(sb.ModelError, match="different observations"):
        sb.Mixture({"low": low, "high": high})


def test_a_function_may_stand_for_what_the_others_observe():
    function = sb.LogLikelihood(lambda x: stats.norm.logpdf(1, x))
    belief = rivals().update({"low": READING.observe(1), "high": function}).update(READING.observe(2))
    assert summary(belief) == approx(summary(rivals().update(READING.observe([1, 2]))), abs=1e-4)


def test_discrete_members_share_their_states():
    belief = sb.Mixture({"a": sb.Categorical({"ok": 0.9, "bad": 0.1}), "b": sb.Categorical({"OK": 0.5, "bad": 0.5})})
    belief = belief.update({"ok": 0.2, "bad": 0.8})
    assert [summary(belief)["x_ok"], belief.prob("x == 'ok'")] == approx([0.28 / 0.76] * 2)
    assert belief.marginal("x").mode() == "bad"


def test_a_member_s_warning_counts_only_while_its_weight_does():
    def after_an_outlier(exact):
        members = {"exact": exact, "rough": sb.Particle({"x": dist.Normal(mean=0, sd=1)}, n=200)}
        belief = sb.Mixture(members).predict(sb.RandomWalk(0.1)).update(dist.Normal(mean="x", sd=1e3).observe(0))
        return belief.predict(sb.RandomWalk(0.1)).update(dist.Normal(mean="x", sd=0.3).observe(30))

    assert after_an_outlier(sb.Gaussian(30, 1)).warning is None
    with pytest.warns(sb.AccuracyWarning, match='model "rough"'):
        after_an_outlier(sb.Gaussian(-500, 1))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: sb.Mixture({"a": sb.prior({"m": dist.Flat(), "s": dist.LogFlat()})}), "improper"),
        (lambda: rivals().update({"low": READING.observe(1), "high": READING.observe(2)}), "different observations"),
        (lambda: rivals().update({"low": READING.observe(1), "high": READING.observe(None)}), "different observations"),
        (lambda: rivals().update({"low": READING.observe(1)}), '"high" is left out'),
        (lambda: rivals().predict({"low": sb.RandomWalk(1), "hihg": sb.RandomWalk(1)}), 'mean "high"'),
        (lambda: rivals().prob("model == 'lwo'"), 'mean "low"'),
        (lambda: rivals().update(dist.Normal(mean="y", sd=1).observe(1)), 'in the model "low"'),
        (lambda: rivals({"low": 1}), "high"),
        (lambda: rivals([1, -1]), "0 or more"),
        (lambda: rivals([0, 0]), "weight of 0"),
        (lambda: sb.Mixture({"a": dist.Normal(mean=0, sd=1)}), "sb.Gaussian"),
        (lambda: sb.Mixture({"a": rivals()}), "names the rivals"),
        (lambda: sb.run(rivals(), READING.observe([1, 2]), smooth=True), "cannot be smoothed. Run one model"),
    ],
)
def test_what_cannot_be_compared_is_refused_with_the_reason(make, words):
    with pytest.raises(sb.ModelError, match=words):
        make()


def test_a_member_that_becomes_improper_is_refused():
    with pytest.raises(sb.ModelError, match='"b" has become improper'):
        sb.Mixture({"a": sb.Beta(2, 3), "b": sb.Gaussian(0.5, 0.2)}).predict(sb.UpperBound())
