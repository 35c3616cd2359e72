"""Marginals of one law, of expressions of it, and their estimates."""

import math

import numpy as np
import pytest
from public_marginals import of_law, of_transformed, prob_of, undefined
from pytest import approx
from scipy import integrate, optimize, special, stats

import seqbayes as sb
from seqbayes import dist
from seqbayes.errors import UndefinedWarning
from seqbayes.expr import parse

STANDARD = dist.Normal(mean=0, sd=1)
LEVELS = np.array([1e-9, 0.01, 0.3, 0.5, 0.9, 1 - 1e-6])


def derived(distribution, text):
    return of_transformed(distribution.law(), "x", parse(text))


@pytest.mark.parametrize(
    ("distribution", "text", "truth", "mode"),
    [
        (dist.Beta(a=3, b=9), "x", stats.beta(3, 9), 0.2),
        (dist.Beta(a=3, b=9), "1 - x", stats.beta(9, 3), 0.8),
        (dist.Beta(a=3, b=9), "x / (1 - x)", stats.betaprime(3, 9), 0.2),
        (dist.Gamma(shape=4, rate=1), "1 / x", stats.invgamma(4), 0.2),
        (dist.Gamma(shape=0.5, rate=1), "log(x)", stats.loggamma(0.5), math.log(0.5)),
        (dist.Exponential(rate=1), "sqrt(x)", stats.weibull_min(2), math.sqrt(0.5)),
        (STANDARD, "exp(2 * x)", stats.lognorm(2), math.exp(-4)),
        (STANDARD, "x * x", stats.chi2(1), 0),
        (STANDARD, "abs(x + 2)", stats.foldnorm(2), 1.998651),
    ],
)
def test_an_expression_follows_the_change_of_variable(distribution, text, truth, mode):
    marginal, x = derived(distribution, text), truth.ppf(LEVELS[1:])
    assert [marginal.mean(), marginal.sd(), marginal.var()] == approx([truth.mean(), truth.std(), truth.var()])
    assert marginal.quantile(LEVELS) == approx(truth.ppf(LEVELS), rel=1e-6, abs=1e-8)
    assert marginal.interval(0.9) == approx(truth.interval(0.9))
    assert marginal.cdf(x) == approx(LEVELS[1:], rel=1e-6)
    assert marginal._source.sf(x) == approx(1 - LEVELS[1:], rel=1e-5)
    assert marginal.pdf(x) == approx(truth.pdf(x), rel=1e-4)
    assert marginal.mode() == approx(mode, abs=1e-4)
    assert marginal.quantile([0, 1]) == approx(truth.support(), abs=1e-8)


def test_answers_have_the_shape_of_the_question():
    marginal = derived(STANDARD, "exp(x)")
    for query in marginal.quantile, marginal.cdf, marginal.pdf:
        assert type(query(0.5)) is float
        assert query([[0.5, 0.2], [0.5, 0.7]]).shape == (2, 2)
        assert query([]).shape == (0,)
    assert marginal.cdf([-math.inf, -1, math.inf]) == approx([0, 0, 1])


def test_a_kink_leaves_a_value_with_a_probability_of_its_own():
    excess = derived(STANDARD, "max(x - 1, 0)")
    assert excess.mean() == approx(stats.norm.pdf(1) - stats.norm.sf(1), rel=1e-7)
    assert (excess.median(), excess.mode()) == (0, 0)
    assert excess.cdf([-1e-9, 0]) == approx([0, stats.norm.cdf(1)])
    assert excess.quantile(0.99) == approx(stats.norm.ppf(0.99) - 1)
    assert excess.estimate(abs) == approx(0, abs=1e-3)


def test_sharp_and_singular_expressions_have_accurate_means():
    assert derived(STANDARD, "log(abs(x))").mean() == approx(-(np.euler_gamma + math.log(2)) / 2, abs=1e-6)
    assert derived(STANDARD, "cos(25 * x)").mean() == approx(0, abs=1e-6)
    assert derived(STANDARD, "logistic(300 * (x - 0.3))").mean() == approx(stats.norm.sf(0.3), abs=1e-5)
    assert derived(STANDARD, "logistic(300 * x)").quantile(0.501) == approx(special.expit(300 * special.ndtri(0.501)))
    assert derived(STANDARD, "exp(10 * x)").mean() == approx(math.exp(50))


def test_a_pattern_too_fine_to_follow_is_loud():
    with pytest.warns(sb.AccuracyWarning, match="too fine"):
        derived(STANDARD, "sin(1e5 * x)").mean()
    assert prob_of(STANDARD.law(), "x", parse("sin(60 * x) > 0.5")) == approx(1 / 3, abs=1e-6)


def test_an_expression_with_few_values_is_discrete():
    grade = derived(STANDARD, "'high' if x > 1 else 'low'")
    assert (grade.mode(), grade.pmf("HIGH")) == ("low", approx(stats.norm.sf(1)))
    assert derived(STANDARD, "(x > 0) + (x > 1)").pmf([0, 2, 5]) == approx([0.5, stats.norm.sf(1), 0])
    assert derived(STANDARD, "7").interval() == (7, 7)
    assert derived(dist.Poisson(mean=3), "min(x, 2)").pmf(2) == approx(stats.poisson.sf(1, 3))


@pytest.mark.parametrize(
    ("distribution", "text", "mean"),
    [
        (dist.StudentT(df=1, loc=0, scale=1), "x", math.nan),
        (dist.Gamma(shape=1, rate=1), "1 / x", math.inf),
        (dist.Gamma(shape=0.5, rate=1), "-1 / x", -math.inf),
        (dist.Beta(a=1, b=1), "x / (1 - x)", math.inf),
        (dist.StudentT(df=5, loc=0, scale=1), "exp(x)", math.inf),
        (dist.StudentT(df=2, loc=0, scale=1), "x * x", math.inf),
        (dist.Normal(mean=0.3, sd=1), "1 / x", math.nan),
        (STANDARD, "x ** -2", math.inf),
    ],
)
def test_a_mean_that_does_not_exist_is_loud(distribution, text, mean):
    marginal = derived(distribution, text)
    with pytest.warns(UndefinedWarning):
        assert marginal.mean() == approx(mean, nan_ok=True)
    assert marginal.cdf(marginal.median()) == approx(0.5)


def test_a_mean_may_exist_where_the_sd_does_not():
    return_period = derived(dist.Gamma(shape=2, rate=30), "1 / x")
    assert return_period.mean() == approx(30)
    with pytest.warns(UndefinedWarning, match="sd is infinite"):
        assert return_period.sd() == math.inf


def test_a_pole_with_no_probability_near_it_is_left_out():
    truth = stats.norm(45, 6).expect(lambda x: 1 / x, lb=5, ub=90)
    inverse = derived(dist.Normal(mean=45, sd=6), "1 / x")
    assert inverse.mean() == approx(truth)
    assert inverse.var() == approx(stats.norm(45, 6).expect(lambda x: (1 / x - truth) ** 2, lb=5, ub=90), rel=1e-4)


def test_values_lost_to_underflow_are_loud():
    with pytest.warns(sb.AccuracyWarning):
        derived(dist.Gamma(shape=0.001, rate=1), "log(x)").mean()


def test_nan_is_an_error_unless_it_is_negligible():
    with pytest.raises(sb.ModelError, match=r"log\(x\).*NaN"):
        derived(STANDARD, "1 + log(x)")
    with pytest.raises(sb.ModelError, match="NaN"):
        prob_of(STANDARD.law(), "x", parse("sqrt(x) > 1"))
    logged = derived(dist.Normal(mean=10, sd=1), "log(x)")
    assert logged.mean() == approx(stats.norm(10).expect(np.log, lb=1))


@pytest.mark.parametrize(
    ("condition", "truth"),
    [
        ("x > 30", stats.norm.sf(30)),
        ("-5 >= 2 * x", stats.norm.cdf(-2.5)),
        ("x * x > 100", 2 * stats.norm.sf(10)),
        ("exp(x) > 1000", stats.norm.sf(math.log(1000))),
        ("6 < x < 6.5", stats.norm.sf(6) - stats.norm.sf(6.5)),
        ("abs(x - 1) < 1e-4", 2e-4 * stats.norm.pdf(1)),
        ("(x - 1) * (x - 1) < 1e-6", 2e-3 * stats.norm.pdf(1)),
        ("1 / x > 20", stats.norm.cdf(0.05) - 0.5),
        ("x > 0 and log(x) > 0", stats.norm.sf(1)),
        ("not (x < -1 or x > 1)", 1 - 2 * stats.norm.sf(1)),
        ("max(x, 0.3) == 0.3", stats.norm.cdf(0.3)),
        ("x == 0.125", 0),
        ("2 > 1", 1),
    ],
)
def test_a_condition_is_relatively_accurate(condition, truth):
    assert prob_of(STANDARD.law(), "x", parse(condition)) == approx(truth, rel=1e-6, abs=0)


def test_a_condition_on_a_count_tells_strict_from_loose():
    law = dist.Poisson(mean=3).law()
    assert [prob_of(law, "x", parse(c)) for c in ("x > 3", "x >= 3")] == approx(stats.poisson.sf([3, 2], 3))


def test_each_loss_has_its_estimate():
    marginal, truth = of_law(dist.Gamma(shape=3, rate=2).law()), stats.gamma(3, scale=0.5)
    named = [marginal.estimate(loss) for loss in ("squared", "absolute", "hit-or-miss")]
    assert named == approx([1.5, truth.median(), 1])
    huber = optimize.brentq(lambda e: integrate.quad(truth.cdf, e - 0.4, e + 0.4)[0] - 0.4, 0, 5)
    assert marginal.estimate(sb.Huber(0.4)) == approx(huber, abs=1e-4)
    assert marginal.estimate(lambda miss: sb.Huber(0.4)(miss)) == approx(huber, abs=1e-4)
    assert marginal.estimate(lambda miss: 19 * miss if miss > 0 else -miss) == approx(truth.ppf(0.05), abs=1e-4)
    assert marginal.estimate(lambda miss: np.exp(miss) - miss) == approx(3 * math.log(1.5), abs=1e-4)
    window = optimize.brentq(lambda e: truth.pdf(e + 0.5) - truth.pdf(e - 0.5), 0.6, 3)
    assert marginal.estimate(lambda miss: np.abs(miss) > 0.5) == approx(window, abs=1e-3)


def test_estimates_do_not_depend_on_units():
    for mean, sd in (1e9, 1), (0, 1e-12), (5e20, 1e20):
        marginal = of_law(dist.Normal(mean=mean, sd=sd).law())
        estimate = marginal.estimate(lambda miss: np.where(miss > 0, 9 * miss, -miss))
        assert (estimate - mean) / sd == approx(special.ndtri(0.1), abs=1e-3)


def test_the_best_estimate_of_a_count_is_a_count():
    marginal = of_law(dist.Poisson(mean=4.5).law())
    assert marginal.estimate(lambda miss: np.where(miss > 0, miss, -9 * miss)) == stats.poisson.ppf(0.9, 4.5)
    assert marginal.estimate(lambda miss: miss != 0) == 4


def test_an_infinite_expected_loss_is_loud():
    with pytest.warns(sb.AccuracyWarning, match="may be infinite"):
        of_law(dist.StudentT(df=1.5, loc=0, scale=1).law()).estimate(np.square)


@pytest.mark.parametrize(
    "ask",
    [
        lambda m: m.quantile(95),
        lambda m: m.quantile(math.nan),
        lambda m: m.quantile("low"),
        lambda m: m.interval(95),
        lambda m: m.interval([0.5]),
        lambda m: m.cdf(None),
        lambda m: m.pdf([1, math.nan]),
        lambda m: m.pmf(1),
        lambda m: m.estimate("square"),
        lambda m: m.estimate(3),
        lambda m: m.estimate(sb.Huber),
        lambda m: m.estimate(sb.Huber(0)),
        lambda m: m.estimate(np.log),
        lambda m: m.estimate(lambda miss: miss),
        lambda m: m.estimate(lambda a, b: a - b),
    ],
)
def test_a_bad_argument_is_refused(ask):
    with pytest.raises(sb.ModelError):
        ask(of_law(STANDARD.law()))


def test_text_states_have_a_mode_but_no_moments():
    marginal = of_law(dist.Categorical({"Fire": 0.3, "safe": 0.7}).law())
    assert (marginal.estimate("hit-or-miss"), marginal.pmf(" fire")) == ("safe", approx(0.3))
    assert marginal.pmf(["safe", "fire"]) == approx([0.7, 0.3])
    for ask in marginal.mean, marginal.median, lambda: marginal.cdf(1), lambda: marginal.estimate(abs):
        with pytest.raises(sb.ModelError, match="not all numbers"):
            ask()
    with pytest.raises(sb.ModelError, match='Did you mean "Fire"'):
        marginal.pmf("fier")


@pytest.mark.parametrize("marginal", [undefined("it is improper."), of_law(dist.Flat().law())])
def test_every_answer_about_an_improper_belief_is_nan_and_loud(marginal):
    asks = [marginal.mean, marginal.sd, marginal.var, marginal.median, marginal.mode, marginal.interval]
    for ask in *asks, lambda: marginal.cdf(1), lambda: marginal.pdf([1, 2]), lambda: marginal.estimate(abs):
        with pytest.warns(UndefinedWarning, match="improper"):
            assert np.isnan(ask()).all()


@pytest.mark.parametrize("query", [lambda m: m.cdf(0.5), lambda m: m.median(), lambda m: m.sd()])
def test_every_answer_that_rests_on_rough_work_warns(query):
    marginal = derived(STANDARD, "sin(1e6 * x)")
    for _ in range(2):
        with pytest.warns(sb.AccuracyWarning, match="too fine a pattern"):
            query(marginal)
