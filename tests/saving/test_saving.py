import json
import math
import shutil

import numpy as np
import pytest
from inside import summary
from pytest import approx
from saved_examples import FOLDER, READING, SIGNAL, beliefs
from scipy import stats

import seqbayes as sb
from seqbayes import dist
from seqbayes.filters.protocol import Filter
from seqbayes.saving.records import FORMS

NORMAL = {"x": dist.Normal(mean=0, sd=2)}
POSITIVE = {"x": dist.LogNormal(mean=3, sd=1)}
TWO = {"x": dist.Normal(mean=0, sd=2), "s": dist.LogNormal(mean=1, sd=0.3)}
SPREAD = dist.Normal(mean="x", sd="s")
WALK = sb.RandomWalk(0.3)
JOURNEYS = {
    "gaussian": (lambda: sb.Gaussian(0, 2), WALK, READING),
    "still grid": (lambda: sb.GaussianGrid(0, 2), None, dist.StudentT(df=4, loc="x", scale=1)),
    "grid of two": (lambda: sb.Grid(TWO), None, SPREAD),
    "improper grid": (lambda: sb.Grid({"x": dist.Flat()}), None, READING),
    "heavy grid": (lambda: sb.Grid({"x": dist.StudentT(df=1, loc=0, scale=1)}), None, READING),
    "nested grid": (lambda: sb.Grid({"s": TWO["s"], "x": dist.Uniform(low=0, high="5 * s")}), None, SPREAD),
    "walking grid": (lambda: sb.Grid(NORMAL), WALK, READING),
    "walking grid of two": (lambda: sb.Grid(TWO), {"x": WALK}, SPREAD),
    "jumping grid": (lambda: sb.Grid(NORMAL), sb.Jump(0.1, NORMAL["x"]), READING),
    "forgetting grid": (lambda: sb.Grid(NORMAL), sb.Forget(0.9, NORMAL["x"]), READING),
    "redrawn grid": (lambda: sb.Grid(NORMAL), dist.Normal(mean="0.9 * x", sd=0.5), READING),
    "linear grid": (lambda: sb.Grid(NORMAL), sb.Linear([[0.9]], [[0.2]]), READING),
    "bounded grid": (lambda: sb.Grid(POSITIVE), sb.UpperBound(), READING),
    "handed over": (lambda: sb.Gamma(3, 1), None, READING),
    "scipy": (lambda: sb.Grid({"x": dist.from_scipy(stats.norm(1, scale=2))}), None, READING),
    "still particles": (lambda: sb.Particle(TWO, n=500), None, SPREAD),
    "walking particles": (lambda: sb.Particle(NORMAL, n=500, seed=2**63), WALK, READING),
    "proposal": (lambda: sb.Particle(NORMAL, n=500, proposal={"x": dist.Normal(mean=1, sd=3)}), None, READING),
    "mixture": (lambda: sb.Mixture({"a": sb.Gaussian(0, 2), "b": sb.Grid(NORMAL)}), WALK, READING),
}


def through_other_hands(belief):
    """Saved, then read and written by a strict program that sorts keys and indents."""
    document = json.loads(sb.dumps(belief), parse_constant=pytest.fail)
    return sb.loads(json.dumps(document, sort_keys=True, indent=1))


@pytest.mark.filterwarnings("ignore::seqbayes.errors.AccuracyWarning")
@pytest.mark.parametrize("name", JOURNEYS)
def test_a_belief_saved_at_every_step_goes_on_bit_for_bit(name):
    make, transition, model = JOURNEYS[name]
    original = copy = make()
    for value in [1.2, 0.4, sb.above(1), 2.5]:
        original, copy = (each.update(model.observe(value)) for each in (original, through_other_hands(copy)))
        if transition:
            original, copy = (each.predict(transition) for each in (original, through_other_hands(copy)))
        np.testing.assert_equal(summary(copy), summary(original))
    assert type(copy) is type(original)
    assert (copy.marginal("x").quantile(0.1), copy.warning) == (original.marginal("x").quantile(0.1), original.warning)


def test_a_belief_from_a_whole_series_can_be_saved():
    for belief in sb.Grid(NORMAL), sb.Particle(NORMAL, n=500):
        final = sb.run(belief, READING.observe(np.sin(np.arange(40))), transition=WALK).final
        assert sb.loads(sb.dumps(final)).update(READING.observe(1)).mean() == final.update(READING.observe(1)).mean()


def test_a_long_chain_of_likelihoods_does_not_overflow_the_stack():
    belief = sb.Grid(NORMAL).update(READING.observe(np.sin(np.arange(6000))))
    for value in np.cos(np.arange(1200)):
        belief = belief.update(READING.observe(value))
    assert sb.loads(sb.dumps(belief)).update(READING.observe(50)).mean() == belief.update(READING.observe(50)).mean()


def test_every_filter_is_listed():
    def leaves(kind):
        return [leaf for child in kind.__subclasses__() for leaf in leaves(child)] or [kind]

    own = {leaf.form for leaf in leaves(Filter) if leaf.__module__.startswith("seqbayes.") and hasattr(leaf, "form")}
    assert own == FORMS.keys()


def test_code_says_why_it_cannot_be_saved():
    with pytest.raises(sb.ModelError, match="Python function of a LogLikelihood"):
        sb.dumps(sb.Grid(NORMAL).update(sb.LogLikelihood(lambda x: -(x**2))))
    histogram = stats.rv_histogram(([1, 1], [0, 1, 2]), density=True)()
    with pytest.raises(sb.ModelError, match="from_scipy"):
        sb.dumps(sb.Particle({"x": dist.from_scipy(histogram)}, n=200))


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda text: text[:-9], "not JSON"),
        (lambda text: "[1]", "not a saved belief"),
        (lambda text: None, "not JSON"),
        (lambda text: text.replace('"version":2', '"version":3'), "Upgrade"),
        (lambda text: text.replace("6.0", "7.0"), "damaged"),
        (lambda text: text.replace("record", "things"), "damaged"),
    ],
)
def test_spoilt_text_is_refused(spoil, complaint):
    with pytest.raises(sb.DataError, match=complaint):
        sb.loads(spoil(sb.dumps(sb.Beta(2, 6))))


def normal_answer(variance_added):
    """The mean after readings of 1 and 2, a step of a walk, and a reading of 3."""
    variance = 1 / 2.25 + variance_added
    return (3 / 2.25 / variance + 3) / (1 / variance + 1)


@pytest.mark.parametrize(
    ("name", "likelihood", "quantity", "mean", "tolerance"),
    [
        ("categorical", SIGNAL.observe("rain"), "x == 'wet'", 0.64 / 0.65, 1e-12),
        ("beta", dist.Bernoulli(p="x").observe(1), "x", 5 / 13, 1e-12),
        ("gamma", dist.Poisson(mean="x").observe(1), "x", 7 / 3, 1e-12),
        ("normal-inverse-gamma", dist.Normal(mean="mu", sd="sigma").observe(6), "mu", 3, 1e-12),
        ("gaussian", READING.observe(3), "x", normal_answer(0), 1e-12),
        ("grid", READING.observe(3), "x", normal_answer(0), 5e-5),
        ("moving-grid", READING.observe(3), "x", normal_answer(1), 5e-5),
        ("particle", READING.observe(3), "x", normal_answer(0), 0.08),
        ("mixture", READING.observe(3), "x", normal_answer(0), 5e-5),
    ],
)
def test_beliefs_of_format_1_go_on_to_the_right_answer(name, likelihood, quantity, mean, tolerance):
    belief = sb.loads((FOLDER / "1" / f"{name}.json").read_bytes())
    assert belief.update(likelihood).mean(quantity) == approx(mean, abs=tolerance)


def test_every_kind_of_belief_has_a_saved_example():
    assert {belief.kind for belief in beliefs().values()} == {kind.kind for kind in FORMS.values()}


def test_a_state_of_format_1_goes_on_to_the_right_answer(tmp_path):
    with sb.Monitor(FOLDER / "1" / "gauges.toml", shutil.copy(FOLDER / "1" / "gauges.state", tmp_path)) as monitor:
        (onward,) = monitor.add({"id": 4, "gauge": "007", "day": "2025-03-02", "y": 0}).to_dicts()
        assert (onward["step"], onward["high"], onward["x_mean"]) == (2, True, approx(3 / 2.25))
        replayed = monitor.add({"id": 3, "gauge": "7", "day": "2025-03-02", "y": 2})
        assert replayed["x_mean"].to_list() == approx([1 / 1.25, 3 / 2.25])
        assert monitor.belief("7").sd() == approx(1 / math.sqrt(2.25))
