import hashlib
import json
import warnings

import numpy as np
import pytest
from inside import summary
from pytest import approx
from saved_examples import READING
from scipy import stats

import seqbayes as sb
from seqbayes import dist
from seqbayes.beliefs.belief import checksum_of
from seqbayes.dist.distribution import Family
from seqbayes.expr import Constant, Name, call
from seqbayes.filters.protocol import Filter
from seqbayes.saving.records import FORMS, from_plain, to_plain

NORMAL = {"x": dist.Normal(mean=0, sd=2)}
POSITIVE = {"x": dist.LogNormal(mean=3, sd=1)}
TWO = {"x": dist.Normal(mean=0, sd=2), "s": dist.LogNormal(mean=1, sd=0.3)}
SPREAD = dist.Normal(mean="x", sd="s")
FAMILIES = [each for each in vars(dist).values() if isinstance(each, type) and issubclass(each, Family)]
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
def test_a_belief_saved_at_every_step_goes_on_as_the_original(name):
    make, transition, model = JOURNEYS[name]
    original = copy = make()
    for value in [1.2, 0.4, sb.above(1), 2.5]:
        original, copy = (each.update(model.observe(value)) for each in (original, through_other_hands(copy)))
        if transition:
            original, copy = (each.predict(transition) for each in (original, through_other_hands(copy)))
        np.testing.assert_equal(summary(copy), summary(original))
    assert type(copy) is type(original)
    assert (copy.marginal("x").quantile(0.1), copy.warning) == (original.marginal("x").quantile(0.1), original.warning)


def from_its_record(belief):
    """Through a program that drops the cache, and writes 2.0 as 2."""
    document = json.loads(sb.dumps(belief), parse_float=lambda text: int(x) if (x := float(text)) % 1 == 0 else x)
    document.pop("cache", None)
    return sb.loads(json.dumps(document, sort_keys=True))


@pytest.mark.filterwarnings("ignore::seqbayes.errors.AccuracyWarning")
@pytest.mark.parametrize("name", JOURNEYS)
def test_a_belief_rebuilt_from_its_record_at_every_step_keeps_its_promise(name):
    make, transition, model = JOURNEYS[name]
    original = copy = make()
    for value in [1.2, 0.4, sb.above(1), 2.5]:
        original, copy = original.update(model.observe(value)), from_its_record(copy).update(model.observe(value))
        if transition:
            original, copy = original.predict(transition), from_its_record(copy).predict(transition)
    rough = original.kind == "particle"
    assert (copy.kind, copy.warning, checksum_of(copy)) == (original.kind, original.warning, checksum_of(original))
    assert copy.log_evidence == approx(original.log_evidence, abs=0.3 if rough else 1e-4, nan_ok=True)
    assert (copy.mean("x"), copy.sd("x")) == approx((original.mean("x"), original.sd("x")), abs=0.15 if rough else 1e-4)


@pytest.mark.parametrize(
    "transition",
    [
        sb.Linear([[1, 1], [0, 1]], [[1, 0.5], [0.5, 1]]),
        {"x": WALK, "s": sb.Jump(0.2, TWO["s"])},
        {"x": dist.Normal(mean="x + s * dt", sd=1)},
    ],
    ids=["linear", "walk and jump", "distribution"],
)
def test_particles_that_moved_before_any_reading_are_rebuilt_with_that_move(transition):
    original = sb.Particle(TWO, n=2000).predict(transition, dt=2)
    copy, reading = from_its_record(original), dist.Normal(mean="x", sd=0.05).observe(3)
    assert copy.update(reading).mean("s") == approx(original.update(reading).mean("s"), abs=0.05)


def test_particles_keep_their_error_and_their_random_numbers_in_the_record():
    original = sb.run(sb.Particle(NORMAL, n=2000), READING.observe(np.sin(np.arange(30))), transition=WALK).final
    copy = from_its_record(original)
    assert (copy.error, copy.ess) == approx((original.error, original.ess), rel=1e-9)
    assert copy.predict(WALK).mean() == approx(original.predict(WALK).mean(), rel=1e-9)


@pytest.mark.parametrize("outlier", [6, 12, 25, 60, 400])
@pytest.mark.parametrize("prior", [NORMAL["x"], dist.StudentT(df=3, loc=0, scale=1), dist.Gumbel(loc=0, scale=1)])
def test_a_rebuilt_moving_grid_is_right_or_loud_beyond_its_recorded_cells(prior, outlier):
    belief = from_its_record(sb.Grid({"x": prior}).update(READING.observe(1)).predict(WALK))
    with warnings.catch_warnings(action="ignore"):
        belief = belief.update(READING.observe(outlier))
    # The walk only widens the last reading's noise, as far as the old value is concerned.
    still = sb.Grid({"x": prior}).update([READING.observe(1), dist.Normal(mean="x", sd=1.09**0.5).observe(outlier)])
    assert belief.warning or belief.log_evidence == approx(still.log_evidence, abs=1e-4)


def test_a_rebuilt_still_grid_finds_a_sliver_that_the_rows_led_it_to():
    belief = sb.GaussianGrid(0, 1000)
    for width in 300, 10, 0.3, 1e-2, 3e-4, 1e-5:
        belief = belief.update(dist.Uniform(low=f"x - {width}", high=f"x + {width}").observe(777.7))
    copy = from_its_record(belief)
    assert (copy.mean(), copy.sd(), copy.warning) == (approx(777.7, abs=1e-8), approx(1e-5 / 3**0.5, rel=1e-4), None)


ODD = Constant('it\'s \\ "odd"')
PARTS = [
    *(family(**dict.fromkeys(family.domains, "2 * x")) for family in FAMILIES if family is not dist.LogNormal),
    dist.LogNormal(mean=3, sd="-x ** 2 if x < 0 and not y else {'a': 1, 2: 3}[k]", noise=0.1),
    dist.LogNormal(log_mean=call("==", Name("col('a b')"), ODD), log_sd=1),
    dist.Categorical({"b": 0.25, 2: 0.75, "a": 0}),
    dist.Categorical({"on": {"y": "p", "n": "1 - p"}, "off": {"n": 1}}, given="k"),
    dist.Truncated(dist.Truncated(READING, low=0), high="x + 1"),
    sb.RandomWalk("s"),
    sb.Jump(0.1, READING),
    sb.Markov({"b": {"a": 1}, "a": {"a": 0.5, "b": 0.5}}),
    sb.Markov(rates={2: {1: "r"}}),
]


@pytest.mark.parametrize("part", PARTS, ids=repr)
def test_each_part_of_a_model_comes_back_from_a_record_as_it_was(part):
    assert from_plain(json.loads(json.dumps(to_plain(part), sort_keys=True, allow_nan=False))) == part


@pytest.mark.parametrize("spoil", ["stamp", "bit", "swapped", "shape", "foreign class"])
def test_a_cache_that_cannot_be_trusted_gives_way_to_the_record(spoil):
    belief = sb.Grid(NORMAL).update(READING.observe(3))
    document, other = json.loads(sb.dumps(belief)), json.loads(sb.dumps(sb.Grid(NORMAL)))["cache"]
    objects = json.dumps([{"seqbayes.scenario.page:ReportFile": {"path": "p", "stamps": []}}])
    signed = hashlib.sha256((document["checksum"] + objects).encode()).hexdigest()
    document["cache"] = {
        "stamp": other | {"stamp": "another release"},
        "bit": document["cache"] | {"objects": document["cache"]["objects"].replace("2.0", "3.0")},
        "swapped": other,
        "shape": [1],
        "foreign class": other | {"objects": objects, "checksum": signed},
    }[spoil]
    assert sb.loads(json.dumps(document)).update(READING.observe(0)).mean() == approx(3 / 2.25, abs=1e-4)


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
