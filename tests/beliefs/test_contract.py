"""What must hold for every belief, after any sequence of steps."""

import functools
import math
import pickle

import attrs
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from inside import summary
from pytest import approx

import seqbayes as sb
from seqbayes import dist
from seqbayes.beliefs.belief import checksum_of

# Tolerances: in nats for the evidence, and in sds for means and sds. Two grids may each be off by their promise.
EXACT, GRID, PARTICLE = (1e-9, 1e-8), (2e-4, 2e-4), (0.5, 0.3)
FEW = settings(max_examples=max(5, settings.default.max_examples // 5))


@attrs.frozen
class Case:
    prior: sb.Belief
    model: dist.Distribution
    values: st.SearchStrategy
    transition: object
    tolerance: tuple[float, float] = EXACT
    twin: dict | None = None
    """The same priors, for a Grid."""

    @property
    def quantity(self):
        return self.prior.unknowns[-1]

    def draw_values(self, data, least=0):
        return data.draw(st.lists(self.values, min_size=least, max_size=5))

    def draw_belief(self, data):
        """The prior after some updates and predictions, in any order."""
        belief, gaps = self.prior, st.sampled_from([0, 0.5, 1, 3]).map(lambda dt: {"dt": dt})
        for step in data.draw(st.lists(self.values | gaps, max_size=4)):
            moves = isinstance(step, dict)
            belief = belief.predict(self.transition, **step) if moves else belief.update(self.model.observe(step))
        return belief


def tenths(low, high):
    return st.integers(10 * low, 10 * high).map(lambda k: k / 10)


@functools.cache
def case_of(kind):
    reading, walk, level = dist.Normal(mean="x", sd=1), sb.RandomWalk(0.5), {"x": dist.Normal(mean=0, sd=2)}
    readings = tenths(-2, 2)
    censored = readings | readings.map(sb.above) | readings.map(sb.below)
    chance, rate = {"x": dist.Beta(a=2, b=3)}, {"x": dist.Gamma(shape=2, rate=1)}
    sample = {"sigma": dist.ScaledInverseChi(df=8, scale=1), "mu": dist.Normal(mean=0, sd="sigma / 2")}
    pair = {"a": dist.Normal(mean=0, sd=1), "x": dist.Normal(mean="a / 2", sd=1)}
    match kind:
        case "categorical":
            wear = sb.Markov(rates={0: {1: 0.3}, 1: {0: 0.1, 2: 0.2}})
            return Case(sb.Categorical({0: 0.5, 1: 0.5, 2: 0}), reading, censored, wear)
        case "beta":
            return Case(
                sb.prior(chance), dist.Binomial(n=9, p="x"), st.integers(0, 9), sb.Forget(0.7, chance), twin=chance
            )
        case "gamma":
            return Case(sb.prior(rate), dist.Poisson(mean="2 * x"), st.integers(0, 30), sb.Forget(0.7, rate), twin=rate)
        case "normal-inverse-gamma":
            model = dist.Normal(mean="mu", sd="sigma")
            return Case(sb.prior(sample), model, tenths(-9, 9), sb.Forget(0.7, sample), twin=sample)
        case "gaussian":
            return Case(sb.prior(level), reading, tenths(-4, 4), walk, twin=level)
        case "gaussian pair":
            return Case(sb.prior(pair), dist.Normal(mean="a + x", sd=1), readings, {"x": walk}, twin=pair)
        case "grid":
            return Case(sb.GaussianGrid(0, 2), reading, censored, walk, GRID)
        case "particle":
            mild = tenths(-1, 1)  # a surprise after a move rightly makes particles warn
            return Case(sb.Particle(level, n=8000, seed=1), reading, mild | mild.map(sb.above), walk, PARTICLE)
        case "regimes":
            moves = {"k": sb.Markov(rates={0: {1: 0.3}, 1: {0: 0.5}}), "x": sb.RandomWalk("0.5 + k")}
            start = sb.Particle({"k": dist.Bernoulli(p=0.3)} | level).predict(moves).predict(moves)
            return Case(start, dist.Normal(mean="x + k", sd=1), readings, moves, PARTICLE)
    return Case(sb.Mixture({"wide": sb.Gaussian(0, 3), "narrow": sb.Gaussian(1, 1)}), reading, readings, walk)


CLOSED_FORMS = ["beta", "gamma", "normal-inverse-gamma", "gaussian", "gaussian pair"]
every_belief = pytest.mark.parametrize("kind", ["categorical", *CLOSED_FORMS, "grid", "particle", "regimes", "mixture"])


def agree(found, expected, tolerance):
    nats, sds = tolerance
    assert found["log_evidence"] == approx(expected["log_evidence"], abs=nats)
    for column in expected.keys() - {"log_evidence", "error"}:
        unit = expected.get(column.rpartition("_")[0] + "_sd", 1.0)
        assert found[column] == approx(expected[column], abs=sds * unit), column


@pytest.mark.filterwarnings("ignore:too few particles reach")  # a 99.9% interval is beyond moving particles
@every_belief
@FEW
@given(st.data())
def test_it_stays_normalised_and_non_negative(kind, data):
    case = case_of(kind)
    belief = case.draw_belief(data)
    marginal = belief.marginal(case.quantity)
    assert math.isfinite(belief.log_evidence) and belief.error >= 0
    if kind == "categorical":
        chances = np.array(list(belief.probabilities.values()))
        assert (chances >= 0).all() and chances.sum() == approx(1)
        return
    places = np.linspace(*marginal.interval(0.999), 801)
    density, below = marginal.pdf(places), marginal.cdf(places[::50])
    assert (density >= 0).all() and (np.diff(below) >= 0).all()
    assert np.trapezoid(density, places) == approx(0.999, abs=0.01 if kind == "particle" else 1e-3)
    middle = f"{case.quantity} < {marginal.median()!r}"
    assert [belief.prob(middle), belief.prob(f"not {middle}")] == approx([0.5, 0.5], abs=5e-3)


@every_belief
@FEW
@given(st.data())
def test_steps_and_queries_leave_the_old_belief_unchanged(kind, data):
    case = case_of(kind)
    belief, observed = case.draw_belief(data), case.model.observe(data.draw(case.values))
    before, after = summary(belief), summary(belief.update(observed))
    belief.predict(case.transition).sample(3)
    belief.sample(3)[case.quantity][:] = 0
    with pytest.raises(sb.ModelError):
        belief.update(dist.Normal(mean="nobody", sd=1).observe(0))
    assert (summary(belief), summary(belief.update(observed))) == (before, after)


@every_belief
@FEW
@given(st.data())
def test_a_missing_value_and_no_time_change_nothing(kind, data):
    case = case_of(kind)
    belief, value = case.draw_belief(data), data.draw(case.values)
    for blank in None, math.nan, [], [None, ""]:
        assert summary(belief.update(case.model.observe(blank))) == summary(belief)
    assert summary(belief.predict(case.transition, dt=0)) == summary(belief)
    padded, bare = (belief.update(case.model.observe(values)) for values in ([None, value, None], value))
    agree(summary(padded), summary(bare), case.tolerance)


@every_belief
@FEW
@given(st.data())
def test_one_at_a_time_equals_all_at_once_in_any_order(kind, data):
    case = case_of(kind)
    values = case.draw_values(data, 2)
    at_once = case.prior.update(case.model.observe(values))
    stepwise = case.prior.update([case.model.observe(value) for value in data.draw(st.permutations(values))])
    agree(summary(stepwise), summary(at_once), case.tolerance)
    assert checksum_of(stepwise) == checksum_of(at_once)


@every_belief
@FEW
@given(st.data(), tenths(0, 3), tenths(0, 3))
def test_predicting_a_then_b_equals_a_plus_b(kind, data, a, b):
    case = case_of(kind)
    belief = case.draw_belief(data)
    twice, once = belief.predict(case.transition, a).predict(case.transition, b), belief.predict(case.transition, a + b)
    agree(summary(twice), summary(once), case.tolerance)
    assert once.log_evidence == approx(belief.log_evidence, abs=case.tolerance[0])


@pytest.mark.parametrize("kind", CLOSED_FORMS)
@FEW
@given(st.data())
def test_exact_and_grid_agree(kind, data):
    case = case_of(kind)
    exact, grid = case.prior, sb.Grid(case.twin)
    for value in case.draw_values(data):
        moves = data.draw(st.booleans())
        exact, grid = (
            b.predict(case.transition, dt=int(moves)).update(case.model.observe(value)) for b in (exact, grid)
        )
    assert (exact.kind, grid.kind) == (case.prior.kind, "grid")
    agree(summary(grid), summary(exact), (1e-4, 1e-4))
    truth, found = exact.marginal(case.quantity), grid.marginal(case.quantity)
    assert found.quantile([0.05, 0.5]) == approx(truth.quantile([0.05, 0.5]), abs=2e-3 * truth.sd())
    assert grid.predictive(case.model).cdf(1) == approx(exact.predictive(case.model).cdf(1), abs=1e-3)


@every_belief
@FEW
@given(st.data(), st.booleans())
def test_run_equals_the_loop(kind, data, moves):
    case = case_of(kind)
    values = data.draw(st.lists(case.values | st.none(), min_size=1, max_size=5))
    gaps = [0, *data.draw(st.lists(st.sampled_from([0, 1, 2.5]), min_size=len(values) - 1, max_size=len(values) - 1))]
    belief, transition = case.prior, case.transition if moves else None
    timeline = sb.run(belief, case.model.observe(values), transition=transition, times=np.cumsum(gaps))
    for row, value, gap in zip(timeline.table.iter_rows(named=True), values, gaps, strict=True):
        belief = belief.predict(case.transition, gap * moves).update(case.model.observe(value))
        agree(row, summary(belief), case.tolerance)
    agree(summary(timeline.final), summary(belief), case.tolerance)
    assert checksum_of(timeline.final) == checksum_of(belief)


@every_belief
@FEW
@given(st.data())
def test_a_pickled_belief_goes_on_as_the_original(kind, data):
    case = case_of(kind)
    belief, observed = case.draw_belief(data), case.model.observe(data.draw(case.values))
    copy = pickle.loads(pickle.dumps(belief))
    ahead = [summary(each.predict(case.transition).update(observed)) for each in (copy, belief)]
    agree(*ahead, EXACT)


@every_belief
@FEW
@given(st.data())
def test_each_loss_has_its_estimate(kind, data):
    case = case_of(kind)
    marginal = case.draw_belief(data).marginal(case.quantity)
    close = {"abs": (0.05 if kind == "particle" else 4e-3) * marginal.sd() + 1e-6}
    named = [marginal.estimate(loss) for loss in ("squared", "absolute", "hit-or-miss")]
    assert named == [marginal.mean(), marginal.median(), marginal.mode()]
    assert marginal.estimate(np.square) == approx(marginal.mean(), **close)
    assert marginal.estimate(sb.Huber(1e4)) == approx(marginal.mean(), **close)
    assert marginal.estimate(lambda miss: np.maximum(7 * miss, -2 * miss)) == approx(marginal.quantile(2 / 9), **close)
