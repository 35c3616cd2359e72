import numpy as np
import pytest
from scipy import special, stats

import seqbayes as sb
from seqbayes import dist
from seqbayes.numerics.roots import find_edge, find_root, peak


def solve(function, targets, low, high, **options):
    """The roots of `function(x) = target`, and the number of calls that they took."""
    targets, calls = np.asarray(targets, float), []
    ends = np.array([[low], [high]], float) * np.ones(len(targets))

    def miss(x, which):
        calls.append(len(x))
        return function(x) - targets[which]

    with np.errstate(all="ignore"):
        return find_root(miss, ends, function(ends) - targets, **options), len(calls)


@pytest.mark.parametrize("sign", [1, -1])
def test_smooth_functions_take_few_steps_whether_they_rise_or_fall(sign):
    targets = np.linspace(1.1, 2.7, 50)
    roots, calls = solve(lambda x: sign * np.exp(x), sign * targets, 0, 1, resolution=1e-11)
    assert roots == pytest.approx(np.log(targets), abs=1e-14)
    assert calls <= 8


@pytest.mark.parametrize(
    ("function", "target", "root"),
    [
        (lambda x: np.exp(600 * x), 2, np.log(2) / 600),
        (lambda x: 1 / x, 3, 1 / 3),
        (np.log, -20, np.exp(-20)),
        (lambda x: (x - 0.3) ** 3, 0, 0.3),
        (lambda x: np.sign(x - 0.7), 0.5, 0.7),
        (lambda x: x, 0, 0),
        (lambda x: x, 1, 1),
    ],
)
def test_poles_jumps_flat_roots_and_roots_at_an_end_are_found(function, target, root):
    assert solve(function, [target], 0, 1, resolution=1e-11)[0] == pytest.approx([root], abs=1e-11)


@pytest.mark.parametrize("scale", [1e-200, 1, 1e200])
def test_open_ends_reach_roots_far_outside_at_any_scale(scale):
    levels = np.array([1e-12, 0.01, 0.5, 0.9])
    truth = stats.t(2, scale=scale)
    roots, _ = solve(lambda x: special.ndtri(truth.cdf(x)), special.ndtri(levels), scale, 2 * scale, open_ends=True)
    assert roots / scale == pytest.approx(truth.ppf(levels) / scale, rel=1e-9, abs=1e-7)


@pytest.mark.parametrize("mean", [0.1, 7, 1e6])
def test_whole_roots_are_the_quantiles_of_a_count(mean):
    levels, truth = np.array([1e-9, 0.2, 0.5, 0.999]), stats.poisson(mean)
    roots, _ = solve(truth.cdf, levels, 3, 5, whole=True, open_ends=True)
    assert roots.tolist() == truth.ppf(levels).tolist()


def test_a_jump_is_found_to_the_last_float():
    assert solve(lambda x: 1.0 * (x >= 0.1), [0.5], -5, 5)[0].tolist() == [0.1]


def test_no_functions_have_no_roots():
    assert solve(np.exp, [], 0, 1)[0].shape == (0,)


@pytest.mark.parametrize("sections", [2, 3, 128])
@pytest.mark.parametrize("edge", [-1e300, -2.5, 1e-300, 0.1])
def test_an_edge_is_found_to_the_last_float_from_either_side(edge, sections):
    above, below = np.nextafter(edge, np.inf), np.nextafter(edge, -np.inf)
    assert find_edge(lambda x: x <= edge, -np.inf, np.inf, sections=sections) == (edge, above)
    assert find_edge(lambda x: x >= edge, 7.0, -1e305, sections=sections) == (edge, below)


def test_many_edges_are_found_at_once():
    edges = np.array([[1.0, 2.0, 3.0], [40.0, 500.0, 6000.0]])
    inside, outside = find_edge(lambda n: n <= edges, np.zeros((2, 3)), 8192, whole=True)
    assert (inside.tolist(), outside.tolist()) == (edges.tolist(), (edges + 1).tolist())


def test_the_highest_of_two_peaks_is_found():
    def height(x):
        return stats.norm.pdf(x, -2, 1) + stats.norm.pdf(x, 9.03, 0.5)

    assert peak(height, np.linspace(-10, 10, 21)) == pytest.approx(9.03, abs=1e-4)


def test_a_count_far_in_a_heavy_tail_is_found():
    """Where the mean is over 3000, a Poisson count is as good as its mean: so this is the quantile of `abs(x)`."""
    belief = sb.Grid({"x": dist.StudentT(df=2, loc=0, scale=1)})
    found = belief.predictive(dist.Poisson(mean="abs(x)")).quantile(1 - 1e-7)
    assert found == pytest.approx(stats.t(2).isf(0.5e-7), rel=1e-3)


def test_a_search_along_a_line_does_not_step_over_a_pole():
    inverse = sb.GaussianGrid(0, 1).marginal("1 / x")
    assert inverse.cdf(-1e8) == pytest.approx(stats.norm.pdf(0) / 1e8, rel=1e-4)
    assert inverse.quantile(1e-9) == pytest.approx(-stats.norm.pdf(0) * 1e9, rel=1e-4)


@pytest.mark.parametrize(("chance", "estimate"), [(1e-300, 1), (0.2, 1.125), (0.8, np.inf)])
@pytest.mark.parametrize("sign", [1, -1])
def test_an_infinite_value_pulls_a_huber_estimate_no_harder_than_a_far_one(chance, estimate, sign):
    inverse = sb.Categorical({0: chance, 1: 1 - chance}).marginal(f"{sign} / x")
    assert inverse.estimate(sb.Huber(0.5)) == pytest.approx(sign * estimate)
