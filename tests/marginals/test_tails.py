"""Small probabilities on a grid are right in proportion to their size, or come with a warning."""

import math

import numpy as np
import pytest
from pytest import approx
from scipy import integrate, stats

import seqbayes as sb
from seqbayes import dist
from seqbayes.expr import parse
from seqbayes.filters.grid.still.density import StillDensity
from seqbayes.filters.grid.still.error import ErrorEstimator
from seqbayes.filters.grid.still.layout import Spacing, build
from seqbayes.filters.grid.still.target import Target
from seqbayes.marginals.integrals import chances_of_steps
from seqbayes.numerics.lattice import Masses

STANDARD, WAIT = dist.Normal(mean=0, sd=1), dist.Exponential(rate=1)
PLANE, DELAYS = sb.Grid(dict.fromkeys("xy", STANDARD)), sb.Grid(dict.fromkeys("abc", WAIT))
NEAR_MISS = "(x - 2)**2 + (y - 1)**2 < 0.001**2", stats.ncx2.cdf(1e-6, 2, 5)
TWO_MISSES = "min((x - 2)**2 + (y - 1)**2, (x + 1)**2 + y**2) < 1e-8", stats.ncx2.cdf(1e-8, 2, [5, 1]).sum()


def close(p):
    return approx(p, rel=0.02, abs=0)


@pytest.mark.parametrize(
    ("belief", "condition", "p"),
    [
        (DELAYS, "a > 20", math.exp(-20)),
        (DELAYS, "a > 20 or b > 19", math.exp(-20) + math.exp(-19)),
        (DELAYS, "a + b + c > 26", stats.gamma.sf(26, 3)),
        (PLANE, *NEAR_MISS),
        (PLANE, f"x < -5.5 or {NEAR_MISS[0]}", stats.norm.cdf(-5.5) + NEAR_MISS[1]),
        (PLANE, *TWO_MISSES),
        (PLANE, "((x - 1)**2 + y**2 - 0.002) * (3.4 - x) < 0", stats.ncx2.cdf(0.002, 2, 1) + stats.norm.sf(3.4)),
        (PLANE, "abs(x + y) > 5 and abs(x - y) > 5", (2 * stats.norm.sf(5 / 2**0.5)) ** 2),
        (PLANE, "(20 if x > 0 else 5) + y < 0", stats.norm.cdf(-5) / 2),
        (PLANE, "x > 4 and not y < 4", stats.norm.sf(4) ** 2),
        (PLANE, "abs(x - y) < 1e-7", 2e-7 * stats.norm.pdf(0, 0, 2**0.5)),
        (sb.Gaussian({"x": 0, "y": 0}, cov=np.eye(2)), *NEAR_MISS),
    ],
)
def test_a_rare_event_and_its_complement_are_right_in_proportion(belief, condition, p):
    assert belief.prob(condition) == close(p)
    assert 1 - belief.prob(f"not ({condition})") == close(p)


@pytest.mark.parametrize("condition", ["a < 0", "a > 200", "a * a + b * b < -1", "a == 2"])
def test_an_event_that_is_impossible_or_far_under_the_promise_is_quiet(condition):
    assert sb.Grid({"a": WAIT, "b": WAIT}).prob(condition) < 1e-9


def test_a_closed_form_of_two_unknowns_finds_a_near_miss():
    """The region is so small that the density is level across it."""
    belief = sb.NormalInverseGamma(mean=0, n=1, scale=1, df=6)
    density = stats.norm.pdf(1, 0, 1.5) * stats.invgamma.pdf(1.5**2, 3, scale=3) * 2 * 1.5
    assert belief.prob("(mu - 1)**2 + (sigma - 1.5)**2 < 0.001**2") == close(density * math.pi * 1e-6)


def test_a_faint_mode_that_the_lattice_left_out_is_found():
    values = [0, 0.1, -0.1, 0, 6, 6, 6.1]
    belief = sb.Grid({"x": dist.Normal(mean=0, sd=10)}).update(dist.StudentT(df=4, loc="x", scale=0.1).observe(values))
    x = np.linspace(-10, 20, 30_001)
    mass = stats.norm.pdf(x, 0, 10) * stats.t.pdf(np.array(values)[:, None], 4, x, 0.1).prod(axis=0)
    assert 1e-9 < (p := mass[x > 3].sum() / mass.sum()) < 1e-6
    assert belief.prob("x > 3") == close(p)


def test_a_ridge_that_is_thinner_than_the_cells_is_not_interpolated():
    """`x` and `y - x**2` are independent, so a reading of the one leaves the other as it was."""
    belief = sb.Grid({"x": STANDARD, "y": dist.Normal(mean="x**2", sd=1)})
    belief = belief.update(dist.Normal(mean="y - x**2", sd=0.1).observe(0.5))
    assert belief.prob("x > 5") == close(stats.norm.sf(5))
    assert belief.marginal("x").quantile([1e-4, 0.01]) == approx(stats.norm.ppf([1e-4, 0.01]), abs=2e-3)


def test_a_ridge_is_followed_where_it_leaps_many_cells_from_one_slice_to_the_next():
    """`x` and the score of `y` are independent standard normals. The event is the outside of a circle."""
    target = Target.of({"x": STANDARD, "y": dist.Normal(mean="0.33 * x**2", sd=0.05)})
    lattice = build(target.support, [Spacing(-9, 9, 36), Spacing(-1, 28, 800)])
    logs = target.log_mass(lattice)
    density = StillDensity(Masses(lattice, logs), target, ErrorEstimator.around(lattice, logs, (2, 2)), logs.ravel(), 0)
    steps = chances_of_steps(density, parse("(x + 3)**2 + ((y - 0.33 * x**2) / 0.05)**2 > 64"))

    def outside(x):
        return stats.norm.pdf(x) * 2 * stats.norm.sf(max(64 - (x + 3) ** 2, 0) ** 0.5)

    assert steps.chances[1] == close(integrate.quad(outside, -12, 12, points=[4, 5, 6], epsabs=0, epsrel=1e-4)[0])


@pytest.mark.parametrize(("moves", "size", "limit"), [(True, 1e-7, 6), (False, 4e-5, 4.2)])
def test_a_large_region_of_an_event_does_not_vouch_for_one_that_few_lines_meet(moves, size, limit):
    belief = PLANE.predict({"x": sb.RandomWalk(0.5)}) if moves else PLANE
    with pytest.warns(sb.AccuracyWarning, match="could not be confirmed"):
        belief.prob(f"((x - 1)**2 + y**2 - {size}) * ({limit} - x) < 0")


def test_two_small_regions_of_three_unknowns_are_both_found():
    space = sb.Grid(dict.fromkeys("xyz", STANDARD))
    found = space.prob("min((x - 2)**2 + y**2 + z**2 - 0.01, x**2 + (y + 1)**2 + z**2 - 0.004) < 0")
    assert found == close(stats.ncx2.cdf([0.01, 0.004], 3, [4, 1]).sum())


@pytest.mark.parametrize("level", [1e-7, 0.01, 1 - 1e-4, 1 - 1e-8])
def test_the_far_quantiles_and_tails_of_an_expression(level):
    streams = sb.Grid({"a": dist.Gamma(shape=3, rate=1), "b": dist.Gamma(shape=6, rate=1)})
    share, truth = (
        streams.update(dist.Normal(mean="a + b", sd=0.4).observe(11)).marginal("a / (a + b)"),
        stats.beta(3, 6),
    )
    assert share.quantile(level) == approx(truth.ppf(level), abs=2e-3 * truth.std())
    below = share.cdf(truth.ppf(level))
    assert min(below, 1 - below) == close(min(level, 1 - level))


def test_the_tail_of_a_prediction_may_lie_beyond_the_lattice():
    values = np.sin(np.arange(400.0))
    belief = sb.run(PLANE, dist.Normal(mean="x + y", sd=1).observe(values)).final
    exact = sb.Gaussian({"x": 0, "y": 0}, cov=np.eye(2)).update(dist.Normal(mean="x + y", sd=1).observe(values))
    ours, truth = (each.predictive(dist.Normal(mean="x", sd=0.2)) for each in (belief, exact))
    assert ours.cdf(truth.quantile(2e-9)) == close(2e-9)
    assert ours.quantile(1e-8) == approx(truth.quantile(1e-8), abs=0.01 * truth.sd())


@pytest.mark.parametrize("level", [1e-4, 0.01, 0.99, 0.995, 0.9999])
def test_a_prediction_that_is_sharper_than_the_cells_has_its_far_quantiles(level):
    reading, truth = dist.Normal(mean="x", sd=1e-6), stats.gamma(3)
    found = sb.Grid({"x": dist.Gamma(shape=3, rate=1)}).predictive(reading).quantile(level)
    assert found == approx(truth.ppf(level), abs=2e-3 * truth.std())


def test_a_rare_outcome_of_the_next_observation():
    assert DELAYS.predictive(dist.Bernoulli(p="1 if a > 20 else 0")).pmf(1) == close(math.exp(-20))


def test_a_grid_that_has_moved_warns_of_an_event_that_its_lines_may_have_missed():
    moved = PLANE.predict({"x": sb.RandomWalk(0.5)})
    assert moved.prob("x > 6") == close(stats.norm.sf(6 / 1.25**0.5))
    with pytest.warns(sb.AccuracyWarning, match="could not be confirmed"):
        moved.prob(NEAR_MISS[0])


def test_rival_models_pass_on_the_checks_of_their_particles():
    rivals = sb.Mixture({"a": sb.Particle({"x": STANDARD}), "b": sb.Gaussian(3, 1)}).marginal("x")
    assert rivals.cdf(-5) == approx(stats.norm.cdf(-5) / 2, rel=1 / 3, abs=0)
    with pytest.warns(sb.AccuracyWarning, match="among the models"):
        rivals.quantile(1e-7)


@pytest.mark.parametrize("moves", [False, True])
@pytest.mark.parametrize("kind", [sb.Grid, sb.Particle])
def test_a_probability_that_rounds_in_an_unknown_form_is_loud(kind, moves):
    trials = dist.Binomial(n="n", p="abs(logistic(x * load))")
    belief = kind({"x": dist.Normal(mean=0, sd=5)})
    if moves:
        belief = belief.update(dist.Normal(mean="x", sd=0.1).observe(0.9)).predict(sb.RandomWalk(0.1))
    with pytest.warns(sb.AccuracyWarning, match="round"):
        belief.update(trials.observe([380, 0], n=[400, 1], load=[1, 40]))
