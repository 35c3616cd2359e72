import math
import pickle

import numpy as np
import pytest
from inside import summary
from pytest import approx
from scipy import stats

import seqbayes as sb
from seqbayes import dist

COV = np.array([[4, 1, 0.5], [1, 2, -0.3], [0.5, -0.3, 1]])
MEAN = np.array([1.0, -2.0, 0.5])
TRIO = sb.Gaussian(mean=dict(zip("abc", MEAN, strict=True)), cov=COV)
MANY = sb.Gaussian(mean=dict.fromkeys("abcdefgh", 0.1), cov=np.eye(8) / 8)


def means(belief):
    return np.array([belief.mean(name) for name in belief.unknowns])


def exactly(quantity, value):
    return dist.Normal(mean=quantity, sd=0).observe(value)


def test_an_update_is_the_conditional_normal():
    slopes = np.array([2, 0, -1])
    belief = TRIO.update(dist.Normal(mean="2 * a - c + 3", sd=0.3, noise=0.4).observe(7))
    variance = slopes @ COV @ slopes + 0.25
    assert means(belief) == approx(MEAN + COV @ slopes * (4 - slopes @ MEAN) / variance)
    assert belief.cov == approx(COV - np.outer(COV @ slopes, COV @ slopes) / variance)
    assert belief.log_evidence == approx(stats.norm.logpdf(4, slopes @ MEAN, variance**0.5))


def test_log_normal_values_with_covariates_one_at_a_time_or_at_once():
    model, y, doses = dist.LogNormal(log_mean="a + b * dose", log_sd=0.5), [2.0, None, 0.3, 9.0], [1, 5, 2, -1]
    stepwise = TRIO
    for value, dose in zip(y, doses, strict=True):
        stepwise = stepwise.update(model.observe(value, dose=dose))
    design, logs = np.array([[1, 1, 0], [1, 2, 0], [1, -1, 0]]), np.log([2, 0.3, 9])
    expected = stats.multivariate_normal.logpdf(logs, design @ MEAN, design @ COV @ design.T + np.eye(3) / 4)
    for belief in stepwise, TRIO.update(model.observe(y, dose=doses)):
        assert belief.log_evidence == approx(expected - logs.sum())
        assert belief.cov == approx(np.linalg.inv(np.linalg.inv(COV) + 4 * design.T @ design))


def test_one_sensor_serves_beliefs_with_other_unknowns():
    sensor = dist.Normal(mean="a", sd=1)
    assert sb.Gaussian(name="a").update(sensor.observe(2.0)).mean() == approx(1)
    assert sb.Gaussian(mean={"b": 0, "a": 0}, cov=np.eye(2)).update(sensor.observe(2.0)).mean("a") == approx(1)


def test_all_right_hand_sides_read_the_old_state():
    steps = {"a": dist.Normal(mean="b * dt + 1", sd=0), "b": dist.Normal(mean="a", sd=2), "c": sb.RandomWalk(3)}
    matrix, noise = np.array([[0, 4, 0], [1, 0, 0], [0, 0, 1]]), np.diag([0, 4, 36])
    for belief, push in (TRIO.predict(steps, dt=4), 1), (TRIO.predict(sb.Linear(matrix, noise), dt=7), 0):
        assert means(belief) == approx(matrix @ MEAN + [push, 0, 0])
        assert belief.cov == approx(matrix @ COV @ matrix.T + noise)


def test_forgetting_mixes_the_precisions():
    toward = {"a": dist.Normal(mean=3, sd=2), "b": dist.Normal(mean="a / 2 + 1", sd=1), "c": dist.Normal(mean=0, sd=5)}
    target_mean, target_cov = np.array([3, 2.5, 0]), np.array([[4, 2, 0], [2, 2, 0], [0, 0, 25]])
    for dt in 2, 400, 1e5:
        kept, faded = 0.8**dt, TRIO.predict(sb.Forget(0.8, toward), dt=dt)
        old, new = kept * np.linalg.inv(COV), (1 - kept) * np.linalg.inv(target_cov)
        assert faded.cov == approx(np.linalg.inv(old + new))
        assert means(faded) == approx(np.linalg.solve(old + new, old @ MEAN + new @ target_mean))
        assert faded.log_evidence == 0


def test_the_target_of_forgetting_may_list_the_unknowns_in_another_order():
    forget = sb.Forget(0.5, {"b": dist.Normal(mean=0, sd=1), "a": dist.Normal(mean="b", sd=1)})
    pair = sb.Gaussian(mean={"a": 0, "b": 1}, cov=np.eye(2))
    assert pair.predict(forget).cov == approx(np.linalg.inv([[1, -0.5], [-0.5, 1.5]]))
    assert pair.predict(forget, dt=1e4).cov == approx(np.array([[2, 1], [1, 1]]))


def test_what_is_known_exactly_takes_any_likelihood():
    known = sb.Gaussian(2, 0).update(dist.Poisson(mean="x").observe(0))
    assert (known.kind, known.mean(), known.log_evidence) == ("gaussian", 2, approx(-2))
    with pytest.raises(sb.ImpossibleObservationError):
        known.update(dist.Uniform(low=0, high="x").observe(3))


def test_forgetting_toward_flat_only_widens():
    faded = sb.Gaussian(3, 2).predict(sb.Forget(0.25, dist.Flat()))
    assert (faded.mean(), faded.sd()) == approx((3, 4))


@pytest.mark.parametrize("unit", [1e-100, 1e-9, 1, 1e9, 1e100])
def test_a_vague_prior_meets_a_precise_sensor_in_any_unit(unit):
    belief = sb.Gaussian(mean={"a": 0, "b": 0}, cov=np.eye(2) * (1e10 * unit) ** 2)
    for quantity, value in ("a + b", 5), ("a - b", 1), ("a + b", 5):
        belief = belief.update(dist.Normal(mean=quantity, sd=1e-6 * unit).observe(value * unit))
    assert means(belief) / unit == approx([3, 2], rel=1e-12)
    assert belief.cov / (1e-6 * unit) ** 2 == approx(np.linalg.inv([[3, 1], [1, 3]]), rel=1e-9)


def test_an_offset_of_a_billion_costs_only_its_rounding():
    y = np.round(np.sin(np.arange(50)) * 64) / 64
    near, far = (sb.Gaussian(o, 3).update(dist.Normal(mean="x", sd=0.5).observe(y + o)) for o in (0, 1e9))
    assert far.mean() - 1e9 == approx(near.mean(), abs=1e-6)
    assert (far.sd(), far.log_evidence) == approx((near.sd(), near.log_evidence), rel=1e-6)


@pytest.mark.parametrize("seed", range(20))
def test_exact_observations_can_be_repeated_but_not_contradicted(seed):
    rng = np.random.default_rng(seed)
    sums = [
        " + ".join(f"{s} * {name}" for s, name in zip(rng.normal(size=3).round(2), "abc", strict=True))
        for _ in range(3)
    ]
    belief, values = TRIO, rng.normal(size=3)
    for known in range(1, 4):
        belief = belief.update(exactly(sums[known - 1], values[known - 1]))
        for quantity, value in zip(sums[:known], values, strict=False):
            assert belief.sd(quantity) == 0
            assert summary(belief.update(exactly(quantity, value))) == approx(summary(belief), rel=1e-12)
            with pytest.raises(sb.ImpossibleObservationError):
                belief.update(exactly(quantity, value + 1e-8))


@pytest.mark.parametrize("value", [0.0, 0.1])
def test_an_exact_value_far_from_the_prior_is_held_exactly(value):
    belief = sb.Gaussian(1e9 / 3, 7e8).update(exactly("3 * x", [value, value]))
    assert belief.mean() == approx(value / 3, rel=1e-15, abs=0)


def test_what_is_known_exactly_stays_known_through_a_motion():
    belief, turn = sb.Gaussian(mean={"a": 0, "b": 0}, cov=[[2, 0.3], [0.3, 1]]).update(exactly("a", 1)), 0.3
    rotation = sb.Linear([[math.cos(turn), -math.sin(turn)], [math.sin(turn), math.cos(turn)]], np.zeros((2, 2)))
    for _ in range(7):
        belief = belief.predict(rotation)
    assert belief.update(exactly("cos(2.1) * a + sin(2.1) * b", 1)).log_evidence == belief.log_evidence


def test_a_path_known_exactly_may_pass_through_zero():
    belief = sb.Gaussian().update(exactly("x", -10))
    for step in range(1, 121):
        belief = belief.predict(dist.Normal(mean="x + 0.3 / 3", sd=0)).update(exactly("x", (step - 100) / 10))
    assert belief.log_evidence == approx(stats.norm.logpdf(10))


def test_a_singular_covariance_is_held():
    twins = sb.Gaussian(mean={"a": 1, "b": 3, "c": 0}, cov=np.outer([0.1, 0.3, 0.7], [0.1, 0.3, 0.7]))
    assert twins.sd("3 * a - b") == twins.sd("7 * a - c") == 0
    assert twins.corr("a", "b") == approx(1)
    assert twins.update(exactly("a", 2)).mean("b") == approx(6)
    assert (twins.prob("3 * a <= b"), twins.prob("3 * a < b")) == (1, 0)


def test_affine_queries_are_exact_for_any_number_of_unknowns():
    total = " + ".join(MANY.unknowns)
    assert MANY.marginal(total).quantile(0.05) == approx(stats.norm.ppf(0.05, 0.8))
    assert MANY.mean(f"exp({total})") == approx(math.exp(1.3))
    assert MANY.prob(f"{total} > 30") == approx(stats.norm.sf(29.2), rel=1e-9, abs=0)
    assert MANY.prob(f"exp({total}) < 2") == approx(stats.norm.cdf(math.log(2), 0.8))
    assert MANY.prob(f"1 < {total} <= 2") == approx(stats.norm.cdf(1.2) - stats.norm.cdf(0.2))
    assert MANY.prob(f"abs({total}) < 1") == approx(stats.norm.cdf(0.2) - stats.norm.cdf(-1.8))
    assert MANY.prob(f"abs({total}) < -1") == MANY.prob(f"exp({total}) < 0") == 0
    assert MANY.corr(total, "a") == approx(8**-0.5)
    assert MANY.predictive(dist.Normal(mean=total, sd="s"), s=3).sd() == approx(10**0.5)
    assert MANY.predictive(dist.LogNormal(log_mean=total, log_sd=1)).cdf(1) == approx(stats.norm.cdf(0, 0.8, 2**0.5))


def test_other_queries_go_through_the_combinations_that_they_use():
    assert MANY.mean("(a + b + c + d) ** 2") == approx(0.16 + 0.5, abs=1e-4)
    assert MANY.mean("(a + b + c + d) * (a + e + f)") == approx(0.12 + 1 / 8, abs=1e-4)
    assert MANY.prob("abs(a + b - c - d) < 1") == approx(math.erf(1), abs=1e-4)
    assert MANY.prob("a + b > 0.2 and b + c > 0.2") == approx(1 / 3, abs=1e-3)
    assert MANY.predictive(dist.Poisson(mean="exp(a + b + c + d)")).mean() == approx(math.exp(0.65), abs=1e-4)
    assert MANY.corr("a", "exp(a)") == approx(math.sqrt(0.125 / math.expm1(0.125)), abs=1e-4)
    assert sb.Gaussian(2, 0).mean("x * x") == 4
    conditions = "x == 2", "x >= 2", "x > 2", "abs(x) <= 2", "abs(-x) <= 2", "abs(-x) < 2", "1 < x < 3", "3 < x < 4"
    assert [sb.Gaussian(2, 0).prob(condition) for condition in conditions] == [1, 1, 0, 1, 1, 0, 1, 0]
    assert sb.Gaussian(2, 0).predictive(dist.Poisson(mean="x")).pmf(0) == approx(math.exp(-2))


def test_a_curved_query_of_many_combinations_comes_from_particles_and_says_so():
    squares, truth = " + ".join(f"8 * {name} ** 2" for name in "abcde"), stats.ncx2(5, 5 * 8 * 0.1**2)
    with pytest.warns(sb.AccuracyWarning, match="comes from particles"):
        assert MANY.prob(f"{squares} > {truth.isf(1e-7)}") == approx(1e-7, rel=0.3)
    with pytest.warns(sb.AccuracyWarning, match="comes from particles"):
        assert MANY.mean(squares) == approx(truth.mean(), abs=0.05 * truth.std())


def test_draws_have_the_covariance():
    draws = np.array(list(pickle.loads(pickle.dumps(TRIO)).sample(40_000, seed=0).values()))
    assert np.cov(draws) == approx(COV, abs=0.08)
    assert draws.mean(axis=1) == approx(MEAN, abs=0.04)


def test_a_bound_hands_over_to_a_grid():
    pair = sb.Gaussian(mean={"a": 0, "b": 1}, cov=[[1, 0.6], [0.6, 2]])
    sensor = dist.Normal(mean="a", sd=1)
    belief = pair.update(sensor.observe([sb.above(0), 0.0]))
    assert belief.kind == "grid"
    assert belief.log_evidence == approx(stats.norm.logpdf(0, 0, 2**0.5) + math.log(0.5), abs=1e-4)
    assert belief.mean("b") == approx(1 + 0.3 * math.sqrt(2 / math.pi / 1.5), abs=1e-4)


def test_a_jump_hands_over_to_a_grid():
    belief = sb.Gaussian().predict(sb.Jump(0.25, dist.Normal(mean=4, sd=1)))
    assert (belief.kind, belief.mean()) == ("grid", approx(1, abs=1e-4))


@pytest.mark.parametrize(
    ("act", "words"),
    [
        (lambda: sb.Gaussian(sd=-1), "0 or more"),
        (lambda: sb.Gaussian(mean=math.nan), "finite"),
        (lambda: sb.Gaussian(mean=[0, 1], cov=np.eye(2)), "name: number"),
        (lambda: sb.Gaussian(dist.Normal(mean=0, sd=1)), "sb.prior"),
        (lambda: sb.Gaussian(mean={"a": 0, "b": 0}), "cov="),
        (lambda: sb.Gaussian(sd=1, cov=[[1]]), "one of the two"),
        (lambda: sb.Gaussian(mean={"a": 0}, cov=np.eye(2)), "2 rows for 1"),
        (lambda: sb.Gaussian(mean={"a": 0, "b": 0}, cov=[[1, 0.5], [0, 1]]), "not a covariance"),
        (lambda: sb.Gaussian(sd=1e200), "1e150"),
        (lambda: sb.Gaussian(sd=1e-200), "1e-150"),
        (lambda: sb.prior({"x": dist.Normal(mean=0, sd=1e-200)}), "1e-150"),
        (lambda: sb.Gaussian().predict(sb.RandomWalk(1e200)), "not finite"),
        (lambda: sb.Gaussian().predict(sb.Markov({0: {0: 1}})), "Categorical"),
        (lambda: sb.Gaussian().update({0: 1}), "Only a Categorical"),
        (lambda: TRIO.update([exactly("a", 1), dist.Poisson(mean="exp(b)").observe(1)]), "known exactly"),
    ],
)
def test_a_bad_model_is_refused(act, words):
    with pytest.raises(sb.ModelError, match=words):
        act()
