"""A grid finds the posterior wherever it is, to the promised accuracy and with no warning."""

import itertools
import math

import numpy as np
import pytest
from inside import summary
from pytest import approx
from scipy import integrate, special, stats

import seqbayes as sb
from seqbayes import dist
from seqbayes.filters.grid.still import probes

NOISE = np.random.default_rng(0).normal(size=200)


def normal(mean, sd):
    return dist.Normal(mean=mean, sd=sd)


def assert_moments(belief, name, mean, sd):
    numbers = summary(belief)
    assert (numbers[f"{name}_mean"] - mean, numbers[f"{name}_sd"] - sd) == approx((0, 0), abs=1e-4 * sd)


def assert_matches(belief, density, *edges):
    """Against adaptive quadrature of a density of `x`, piece by piece."""
    pieces = list(itertools.pairwise(edges))
    total, first, second = (
        sum(integrate.quad(lambda x, k=k: x**k * density(x), *piece, epsabs=0)[0] for piece in pieces) for k in range(3)
    )
    assert belief.log_evidence == approx(math.log(total), abs=1e-4)
    assert_moments(belief, "x", first / total, math.sqrt(second / total - (first / total) ** 2))


@pytest.mark.parametrize(
    ("centre", "prior_sd", "noise_sd", "reading"),
    [(0, 1, 1, 100), (0, 1, 1, -1e5), (0, 1e4, 1e-3, 3), (1e9, 10, 0.01, 1e9 + 4), (0, 1e-9, 1e-11, 3e-9)],
)
def test_a_posterior_far_from_the_prior_or_far_sharper(centre, prior_sd, noise_sd, reading):
    belief = sb.GaussianGrid(centre, prior_sd).update(normal("x", noise_sd).observe(reading))
    spread = math.hypot(prior_sd, noise_sd)
    assert_moments(belief, "x", centre + (reading - centre) * (prior_sd / spread) ** 2, prior_sd * noise_sd / spread)
    assert belief.log_evidence == approx(stats.norm.logpdf(reading, centre, spread), abs=1e-4)
    assert belief.error < 1e-4


@pytest.mark.parametrize(
    ("a", "b", "events", "trials"),
    [(0.5, 0.5, 0, 1), (0.01, 0.02, 1, 1), (1, 1, 3, 2e9), (1, 1, 2e9, 2e9), (0.5, 0.5, 0, 50)],
)
def test_mass_against_the_bounds_of_a_probability(a, b, events, trials):
    belief = sb.Grid({"x": dist.Beta(a=a, b=b)}).update(dist.Binomial(n=trials, p="x").observe(events))
    exact = stats.beta(float(a + events), float(b + trials - events))
    assert_moments(belief, "x", exact.mean(), exact.std())
    assert belief.log_evidence == approx(stats.betabinom.logpmf(events, trials, a, b), abs=1e-4)


@pytest.mark.parametrize("shape", [0.01, 0.001])
def test_a_prior_with_mass_nearer_to_zero_than_floats_go(shape):
    belief = sb.Grid({"x": dist.Gamma(shape=shape, rate=shape)}).update(dist.Poisson(mean="x").observe([0, 0]))
    assert_moments(belief, "x", shape / (shape + 2), math.sqrt(shape) / (shape + 2))
    assert belief.log_evidence == approx(shape * math.log(shape / (shape + 2)), abs=1e-6)


@pytest.mark.parametrize(
    ("prior", "exact"),
    [
        (dist.StudentT(df=3, loc=5, scale=2), stats.t(3, 5, 2)),
        (dist.LogNormal(log_mean=0, log_sd=5), stats.lognorm(5)),
        (dist.Truncated(normal(0, 1), low=8), stats.truncnorm(8, np.inf)),
        (dist.Truncated(normal(0, 1), high=-1), stats.truncnorm(-np.inf, -1)),
    ],
)
def test_priors_with_long_or_cut_tails(prior, exact):
    assert_moments(sb.Grid({"x": prior}), "x", exact.mean(), exact.std())


def test_two_needles_are_both_kept():
    belief = sb.GaussianGrid(0.5, 2).update(normal("x**2", 1e-3).observe(4.0))
    assert_moments(belief, "x", 2 * math.tanh(0.25), 2 / math.cosh(0.25))


@pytest.mark.parametrize("beside", [{}, {"y": normal(0, 1)}])
def test_a_mode_that_was_left_behind_comes_back(beside):
    belief = sb.Grid({"x": normal(0, 2), **beside}).update(normal("x**2", 0.01).observe(4.0))
    for reading in [2.0] * 30 + [-2.0] * 30:
        belief = belief.update(normal("x", 1).observe(reading))
    assert summary(belief)["x_mean"] == approx(0, abs=1e-4)
    assert summary(belief)["x_sd"] == approx(2, abs=1e-3)


@pytest.mark.parametrize("ever_likely", [True, False])
@pytest.mark.parametrize("slope", [0, 5])
def test_a_mode_comes_back_though_another_unknown_is_far_sharper_than_the_probes(slope, ever_likely):
    belief = sb.Grid({"x": normal(0, 2), "y": normal(0, 5)})
    steps = [normal(f"y + {slope} * x", 0.002).observe(0.0), normal("x**2", 0.04).observe(4.0)]
    steps.insert(2 * ever_likely, normal("x", 1).observe([2.0] * 10))
    belief = belief.update(steps).update(normal("x", 1).observe([-2.0] * 10))
    assert summary(belief)["x_mean"] == approx(0, abs=1e-4)


@pytest.mark.parametrize("names", ["ab", "abc"])
def test_a_thin_straight_ridge(names):
    belief = sb.Grid(dict.fromkeys(names, normal(0, 10))).update(normal("+".join(names), 1e-5).observe(3.0))
    n = len(names)
    assert_moments(belief, "b", 3 / n, 10 * math.sqrt(1 - 1 / n))
    assert belief.log_evidence == approx(stats.norm.logpdf(3, 0, 10 * math.sqrt(n)), abs=1e-4)


def test_a_ring():
    belief = sb.Grid({"a": normal(0, 1), "b": normal(0, 1)}).update(normal("a * a + b * b", 0.05).observe(2.0))
    # The squared radius is exponential with mean 2, so the reading shifts by half its variance.
    assert_moments(belief, "a", 0, math.sqrt((2 - 0.05**2 / 2) / 2))
    assert belief.log_evidence == approx(-math.log(2) - 1 + 0.05**2 / 8, abs=1e-4)


def test_the_funnel_after_one_reading_of_unknown_scatter():
    belief = sb.Grid({"m": normal(0, 10), "x": dist.HalfNormal(sd=5)}).update(normal("m", "x").observe(3.0))
    assert_matches(belief, lambda x: stats.halfnorm.pdf(x, 0, 5) * stats.norm.pdf(3, 0, math.hypot(10, x)), 0, 50)


def test_a_likelihood_that_ends_at_the_largest_reading():
    belief = sb.GaussianGrid(5, 3)
    for reading in (values := 4 * special.ndtr(NOISE[:40])).tolist():
        belief = belief.update(dist.Uniform(low=0, high="x").observe(reading))
    assert_matches(belief, lambda x: stats.norm.pdf(x, 5, 3) * x**-40, values.max(), 9)


def test_a_support_edge_on_each_of_two_unknowns():
    belief = sb.Grid({"a": dist.Flat(), "b": dist.Flat()}).update(dist.Uniform(low="a", high="b").observe([1, 3] * 5))
    # The range is 2 / Beta(8, 2), and its excess is shared uniformly between the two ends.
    excess, square = 2 * 9 / 7 - 2, 4 * (9 * 8 / 42 - 2 * 9 / 7 + 1)
    assert_moments(belief, "b", 3 + excess / 2, math.sqrt(square / 3 - excess**2 / 4))


def test_a_parameter_that_leaves_its_domain_has_no_likelihood():
    belief = sb.GaussianGrid(1, 2).update(dist.Poisson(mean="x").observe([0, 0]))
    assert_matches(belief, lambda x: stats.norm.pdf(x, 1, 2) * math.exp(-2 * x), 0, 20)


def test_a_window_narrower_than_any_cell():
    belief = sb.GaussianGrid(0, 10).update(dist.Uniform(low="x - 0.001", high="x + 0.001").observe(3.0))
    assert_moments(belief, "x", 3, 0.002 / math.sqrt(12))


@pytest.mark.parametrize("log_likelihood", [lambda x: -3 * abs(x - 0.4), lambda x: 0.3 * (x > 0.4)])
def test_a_kink_or_a_jump(log_likelihood):
    belief = sb.GaussianGrid(0, 1).update(sb.LogLikelihood(log_likelihood))
    assert_matches(belief, lambda x: stats.norm.pdf(x) * math.exp(log_likelihood(x)), -9, 0.4, 9)


def test_a_prior_whose_support_depends_on_an_earlier_unknown():
    belief = sb.Grid({"a": dist.Uniform(low=0, high=1), "b": dist.Uniform(low=0, high="a")})
    assert_moments(belief, "b", 1 / 4, math.sqrt(7) / 12)
    assert belief.prob("b < a / 4") == approx(0.25, abs=1e-3)


def test_a_prior_whose_scale_is_an_earlier_unknown():
    belief = sb.Grid({"s": dist.ScaledInverseChi(df=3, scale=2), "m": normal(3, "s")})
    assert_moments(belief, "m", 3, stats.t.std(3, scale=2))


def test_nan_where_there_is_no_mass_does_not_matter():
    belief = sb.GaussianGrid(10, 1).update(normal("sqrt(x)", 0.1).observe(3.0))
    assert_matches(belief, lambda x: stats.norm.pdf(x, 10) * stats.norm.pdf(3, math.sqrt(x), 0.1), 3, 16)


@pytest.mark.parametrize(("centre", "reading"), [(1, 1.0), (10, 0.0)])
def test_nan_beside_the_prior_or_the_posterior_is_an_error(centre, reading):
    with pytest.raises(sb.ModelError, match="sqrt"):
        sb.GaussianGrid(centre, 1).update(normal("sqrt(x)", 0.01).observe(reading))


def test_overflow_far_out_is_no_error_but_an_infinite_density_is():
    belief, share = sb.Grid({"a": dist.LogFlat(), "b": dist.Gamma(shape=2, rate=0.5)}), dist.Beta(a="a", b="b")
    belief = belief.update(share.observe(special.expit(NOISE[:6])))
    assert 0.1 < belief.mean("a / (a + b)") < 0.9
    with pytest.raises(sb.DataError, match="infinite density"):
        belief.update(share.observe(0.0))


def test_an_observation_that_is_impossible_everywhere():
    belief = sb.Grid({"x": dist.Uniform(low=0, high=1)})
    with pytest.raises(sb.ImpossibleObservationError, match="observing 2") as caught:
        belief.update(dist.Uniform(low=0, high="x").observe([0.5, 2, 0.1]))
    assert caught.value.row == 1
    assert belief.mean() == approx(0.5)


def test_a_grid_stops_at_its_cap_and_recovers_when_it_can(monkeypatch):
    monkeypatch.setattr("seqbayes.filters.grid.still.thresholds.MOST_CELLS", 50_000)
    with pytest.warns(sb.AccuracyWarning, match="cap"):
        ring = sb.Grid({"a": normal(0, 1), "b": normal(0, 1)}).update(normal("a * a + b * b", 1e-3).observe(2.0))
    assert ring.error > 1e-4
    spot = ring.update(normal("a", 1e-3).observe(math.sqrt(2)))
    assert spot.warning is None
    assert summary(spot)["b_mean"] == approx(0, abs=1e-5)


def test_a_posterior_narrower_than_floats_is_loud():
    with pytest.warns(sb.AccuracyWarning, match="floating-point"):
        sb.GaussianGrid(1e9, 10).update(normal("x", 1e-8).observe(1e9))


def test_mass_beyond_the_limits_is_loud_and_leaves_no_trace_in_the_evidence():
    with pytest.warns(sb.AccuracyWarning, match="1e100"):
        prior = sb.Grid({"x": dist.LogNormal(log_mean=0, log_sd=100)})
    belief = prior.update(normal("log(x)", 1).observe(3.0))
    assert belief.log_evidence == approx(stats.norm.logpdf(3, 0, math.hypot(100, 1)), abs=1e-4)


@pytest.mark.parametrize(
    ("priors", "remedy"),
    [
        (dict.fromkeys("abcd", dist.Exponential(rate=1)), "Particle"),
        ({"n": dist.Poisson(mean=3)}, "Particle"),
        ({"x": normal(0, 0)}, "sd above 0"),
    ],
)
def test_what_a_grid_cannot_hold_is_refused(priors, remedy):
    with pytest.raises(sb.ModelError, match=remedy):
        sb.Grid(priors)


def test_a_peak_that_stands_between_cells_is_no_rival_to_itself(monkeypatch):
    monkeypatch.setattr(probes, "climb", lambda *_: pytest.fail("there is one mode"))
    scatter = dist.LogNormal(log_mean=0, log_sd=1)
    belief = sb.Grid({"a": scatter, "b": scatter, "x": normal(0, 10)})
    assert_moments(belief, "a", stats.lognorm(1).mean(), stats.lognorm(1).std())


def test_a_spike_whose_foot_stands_just_above_the_top_cell_is_found():
    def log_likelihood(x):
        return np.log(0.9 * stats.norm.pdf(0.4, x, 0.005) + 0.1 * stats.norm.pdf(0.4, x, 10))

    belief = sb.Grid({"x": normal(0, 3)}).update(sb.LogLikelihood(log_likelihood))
    evidence = stats.norm.pdf(0.4, 0, np.hypot(3, [0.005, 10])) @ [0.9, 0.1]
    assert belief.log_evidence == approx(math.log(evidence), abs=1e-4)
