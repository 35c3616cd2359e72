"""Queries on lattices made by hand, as coarse as a grid may leave them."""

import math

import numpy as np
import pytest
from public_marginals import corr_on, marginal_on, predictive_on, prob_on
from pytest import approx
from scipy import integrate, special, stats

import seqbayes as sb
from seqbayes import dist
from seqbayes.errors import UndefinedWarning
from seqbayes.expr import parse
from seqbayes.marginals import on_lattice
from seqbayes.numerics.lattice import Axis, Lattice, Masses, Transform

LEVELS = np.array([1e-4, 0.05, 0.3, 0.5, 0.8, 0.99])


def masses_of(log_density, transforms, low, high, step, turn=0.0):
    size = len(transforms)
    rotation = np.eye(size)
    if turn:
        rotation[:2, :2] = [[math.cos(turn), -math.sin(turn)], [math.sin(turn), math.cos(turn)]]
    shape = tuple(int(n) + 1 for n in np.broadcast_to(np.subtract(high, low) / step, size))
    sides = zip(transforms, np.broadcast_to(low, size), np.broadcast_to(step, size), shape, strict=True)
    lattice = Lattice(tuple(Axis(*side) for side in sides), shear=rotation)
    logs = log_density(**lattice.points) + lattice.log_volume(lattice.cells) + np.zeros(shape)
    return Masses(lattice, logs - special.logsumexp(logs))


def normals(names, step=1.0, turn=0.0):
    return masses_of(lambda **x: -sum(v * v for v in x.values()) / 2, [*map(Transform, names)], -7.3, 7.8, step, turn)


LINE, PLANE, TURNED, SPACE = normals("a"), normals("ab"), normals("ab", turn=0.4), normals("abc", turn=0.4)
ALL = pytest.mark.parametrize("masses", [LINE, PLANE, TURNED, SPACE], ids=["line", "plane", "turned", "space"])
JOINT = pytest.mark.parametrize("masses", [PLANE, TURNED, SPACE], ids=["plane", "turned", "space"])


def marginal(masses, text):
    return marginal_on(masses, parse(text))


def prob(masses, text):
    return prob_on(masses, parse(text))


def assert_matches(found, truth, mode=None):
    sd, x = truth.std(), truth.ppf(LEVELS)
    assert [found.mean(), found.sd()] == approx([truth.mean(), sd], abs=1e-4 * sd)
    assert found.quantile(LEVELS) == approx(x, abs=1e-3 * sd)
    assert found.cdf(x) == approx(LEVELS, abs=2e-4)
    if mode is not None:
        assert found.pdf(x) == approx(truth.pdf(x), rel=2e-3)
        assert found.mode() == approx(mode, abs=1e-3 * sd)


@ALL
def test_one_cell_per_sd_is_enough(masses):
    assert_matches(marginal(masses, "a"), stats.norm(), 0)
    assert_matches(marginal(masses, "exp(a / 2)"), stats.lognorm(0.5), math.exp(-0.25))
    assert_matches(marginal(masses, "a * a"), stats.chi2(1))


@ALL
def test_kinks_and_jumps_have_accurate_moments(masses):
    excess, beyond = marginal(masses, "max(a - 1.2, 0)"), stats.norm.sf(1.2)
    mean = stats.norm.pdf(1.2) - 1.2 * beyond
    assert [excess.mean(), excess.var()] == approx([mean, beyond - 1.2 * mean - mean**2], abs=3e-6)
    assert (excess.median(), excess.mode()) == (0, 0)
    assert marginal(masses, "a if a > 1.2 else 0").mean() == approx(stats.norm.pdf(1.2), abs=1e-5)
    assert marginal(masses, "logistic(200 * (a - 1.2))").mean() == approx(beyond, abs=3e-5)


@ALL
def test_small_probabilities_are_relatively_accurate(masses):
    assert [prob(masses, "a > 5"), prob(masses, "exp(a) < 0.02")] == approx(stats.norm.sf([5, math.log(50)]), rel=2e-3)
    assert prob(masses, "1 < a < 1.001") == approx(0.001 * stats.norm.pdf(1.0005), rel=1e-3)


@JOINT
@pytest.mark.parametrize(
    ("condition", "truth"),
    [
        ("a > b + 1", stats.norm.sf(1 / math.sqrt(2))),
        ("a > 0.3 and b > 1", stats.norm.sf(0.3) * stats.norm.sf(1)),
        ("a * a + b * b < 0.05", stats.chi2.cdf(0.05, 2)),
        ("a > 2 or (0 < a < 0.2 and 0 < b < 0.2)", stats.norm.sf(2) + (stats.norm.cdf(0.2) - 0.5) ** 2),
    ],
)
def test_compound_conditions(masses, condition, truth):
    assert prob(masses, condition) == approx(truth, abs=2e-4)


def test_quantities_of_two_unknowns():
    assert_matches(marginal(TURNED, "3 * a - 4 * b"), stats.norm(0, 5), 0)
    assert_matches(marginal(TURNED, "max(a, b)"), stats.skewnorm(1))
    assert marginal(PLANE, "max(a, b)").pdf(1) == approx(stats.skewnorm.pdf(1, 1), rel=1e-3)
    assert marginal(TURNED, "a / b").quantile(0.75) == approx(1, abs=1e-3)
    assert corr_on(TURNED, parse("a"), parse("a + b")) == approx(math.sqrt(0.5))
    assert corr_on(TURNED, parse("a"), parse("a > 0")) == approx(math.sqrt(2 / math.pi), abs=1e-5)
    with pytest.warns(UndefinedWarning, match="no correlation"):
        assert math.isnan(corr_on(TURNED, parse("a"), parse("3")))


def test_densities_are_in_the_unknowns_own_units():
    rate = masses_of(lambda x: stats.gamma.logpdf(x, 4), [Transform("x", 0.0)], -6, 4, 0.3)
    assert_matches(marginal(rate, "x"), stats.gamma(4), 3)
    assert_matches(marginal(rate, "log(x)"), stats.loggamma(4), math.log(4))
    x = np.array([-1, 0, 0.7, 6, 1e9])
    assert on_lattice.log_density(rate, {"x": x}) == approx(
        [-np.inf, -np.inf, *stats.gamma.logpdf(x[2:4], 4), -np.inf], abs=1e-4
    )
    share = masses_of(lambda x: stats.beta.logpdf(x, 3, 9), [Transform("x", 0.0, 1.0)], -5, 3, 0.25)
    assert_matches(marginal(share, "x"), stats.beta(3, 9), 0.2)
    assert marginal(share, "x").interval(1) == (0, 1)


@pytest.mark.parametrize("gap", [2.5, 4, 6, 12])
def test_two_modes_on_a_coarse_lattice(gap):
    masses = masses_of(
        lambda x: np.log(0.4 * stats.norm.pdf(x) + 0.6 * stats.norm.pdf(x, gap)), [Transform("x")], -8, 21, 0.7
    )
    x, found = np.linspace(-3, gap + 3, 41), marginal(masses, "x")
    assert found.cdf(x) == approx(0.4 * stats.norm.cdf(x) + 0.6 * stats.norm.cdf(x, gap), abs=1e-4)
    fine = np.linspace(1, gap + 1, 100_001)
    assert found.mode() == approx(
        fine[np.argmax(0.4 * stats.norm.pdf(fine) + 0.6 * stats.norm.pdf(fine, gap))], abs=4e-3
    )


def test_a_support_edge_does_not_ring():
    masses = masses_of(lambda x: np.where(x > 0.5, -x * x / 2, -np.inf), [Transform("x")], -0.995, 7, 0.01)
    found, truth = marginal(masses, "x"), stats.truncnorm(0.5, np.inf)
    assert_matches(found, truth)
    assert found.pdf([0.49, 0.52, 1]) == approx(truth.pdf([0.49, 0.52, 1]), rel=1e-3)
    assert prob(masses, "x < 0.5") == approx(0, abs=1e-9)
    assert marginal(masses, "sqrt(x - 0.5)").mean() == approx(truth.expect(lambda x: np.sqrt(x - 0.5)), abs=1e-4)
    assert on_lattice.sample(masses, 5000, np.random.default_rng(0))["x"].min() >= 0.5


def test_what_comes_from_the_edge_is_loud():
    for ask in marginal(TURNED, "exp(6 * a)").mean, marginal(LINE, "exp(3 * a)").sd:
        with pytest.warns(sb.AccuracyWarning, match="beyond"):
            ask()
    for far in marginal(LINE, "a"), predictive_on(LINE, dist.Normal(mean="a", sd=0.1)):
        with pytest.warns(sb.AccuracyWarning, match="far out"):
            far.quantile(1e-14)
    with pytest.warns(UndefinedWarning):
        assert math.isnan(marginal(PLANE, "a / b").mean())
    with pytest.raises(sb.ModelError, match="NaN"):
        marginal(PLANE, "log(a)")


def test_a_grid_with_heavy_tails_has_quantiles_but_no_moments():
    cauchy = sb.Grid({"x": dist.StudentT(df=1, loc=0, scale=1)}).marginal()
    assert cauchy.quantile(0.75) == approx(1, abs=1e-4)
    with pytest.warns(UndefinedWarning):
        assert math.isnan(cauchy.mean())
    student = sb.Grid({"x": dist.StudentT(df=2, loc=3, scale=1)}).marginal("2 * x")
    assert student.mean() == approx(6, abs=1e-3)
    with pytest.warns(UndefinedWarning):
        assert student.sd() == math.inf


@pytest.mark.parametrize("masses", [LINE, TURNED], ids=["line", "turned"])
@pytest.mark.parametrize("sd", [3, 1, 0.3, 1e-3, 1e-8, 0])
def test_a_prediction_of_any_width(masses, sd):
    found, truth = predictive_on(masses, dist.Normal(mean="a", sd=sd)), stats.norm(0, math.hypot(1, sd))
    assert found.quantile([1e-4, 0.3]) == approx(truth.ppf([1e-4, 0.3]), abs=1e-4)
    assert [found.sd(), found.pdf(0.4), found._source.sf(4)] == approx(
        [truth.std(), truth.pdf(0.4), truth.sf(4)], rel=5e-4
    )


def test_predictions_with_edges_heavy_tails_and_kinks():
    def mixed(function):
        return integrate.quad(
            lambda a: function(a) * stats.norm.pdf(a), -8, 8, points=[-4.3, 0, 0.69, 0.7, 0.71], limit=200
        )[0]

    for distribution, truth in [
        (dist.Uniform(low="a", high="a + 5"), lambda a: stats.uniform(a, 5)),
        (dist.StudentT(df=1, loc="a", scale=0.01), lambda a: stats.cauchy(a, 0.01)),
        (dist.Normal(mean="max(a, 0)", sd=1), lambda a: stats.norm(max(a, 0))),
    ]:
        found = predictive_on(TURNED, distribution)
        expected = [mixed(lambda a, truth=truth, f=f: getattr(truth(a), f)(0.7)) for f in ("cdf", "pdf")]
        assert [found.cdf(0.7), found.pdf(0.7)] == approx(expected, abs=1e-4)
    assert found.mean() == approx(stats.norm.pdf(0), abs=1e-5)


@pytest.mark.parametrize("trials", [5, 100_000])
def test_a_predicted_count(trials):
    share = masses_of(lambda x: stats.beta.logpdf(x, 3, 9), [Transform("x", 0.0, 1.0)], -5, 3, 0.25)
    found, truth = predictive_on(share, dist.Binomial(n=trials, p="x")), stats.betabinom(trials, 3, 9)
    cdf = np.cumsum(truth.pmf(np.arange(trials + 1)))
    assert found.quantile([0.05, 0.9]) == approx(np.searchsorted(cdf, [0.05, 0.9]), rel=1e-4)
    assert [found.pmf(trials // 5), found.sd()] == approx([truth.pmf(trials // 5), truth.std()], rel=1e-4)


def test_a_predicted_label():
    sensor = dist.Categorical({1: {"wet": 0.9, "dry": 0.1}, 0: {"dry": 1}}, given="a > 0.4")
    assert predictive_on(TURNED, sensor).pmf("wet") == approx(0.9 * stats.norm.sf(0.4), abs=1e-5)
    smooth = dist.Categorical({"wet": "logistic(a - 1)", "dry": "logistic(1 - a)"})
    assert predictive_on(LINE, smooth).pmf("wet") == approx(stats.norm(-1).expect(special.expit), abs=1e-5)


def test_a_prediction_outside_its_domain_is_loud():
    with pytest.warns(sb.AccuracyWarning, match="outside its domain"):
        predictive_on(LINE, dist.Poisson(mean="a + 2"))


@ALL
def test_draws_follow_the_density_between_cells(masses):
    draws = on_lattice.sample(masses, 20_000, np.random.default_rng(1))
    assert all(stats.kstest(values, "norm").pvalue > 1e-3 for values in draws.values())
    assert on_lattice.sample(masses, 0, np.random.default_rng(1))["a"].shape == (0,)


def test_an_answer_does_not_depend_on_what_was_asked_before():
    first, second = marginal(TURNED, "a * exp(b)"), marginal(TURNED, "a * exp(b)")
    first.pdf(1), first.mean(), first.interval()
    assert first.quantile(0.2) == second.quantile(0.2)
