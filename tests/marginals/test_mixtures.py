"""Weighted points, the predictions that they make, and averages over models."""

import math

import numpy as np
import pytest
from public_marginals import of_law, of_mixed_laws, of_mixture, of_points, undefined
from pytest import approx
from scipy import optimize, stats

import seqbayes as sb
from seqbayes import dist
from seqbayes.errors import UndefinedWarning
from seqbayes.expr import pack

Z = np.linspace(-10, 10, 201)


def normal(mean, sd=1):
    return of_law(dist.Normal(mean=mean, sd=sd).law())


def test_states_in_any_order_with_repeats():
    marginal = of_points(np.array([3.0, 1, 3, 2, 9]), np.array([1.0, 3, 4, 2, 0]), True)
    assert marginal.pmf([1, 2, 3, 9, 2.5]) == approx([0.3, 0.2, 0.5, 0, 0])
    assert marginal.quantile([0, 0.3, 0.31, 0.5, 1]).tolist() == [1, 1, 2, 2, 3]
    assert [marginal.mean(), marginal.var(), marginal.mode(), marginal.cdf(2)] == approx([2.2, 0.76, 3, 0.5])
    with pytest.raises(sb.ModelError, match="Use pmf"):
        marginal.pdf(1)


def test_a_tiny_upper_tail_survives():
    assert of_points(np.array([0.0, 1]), np.array([1, 1e-200]), True)._source.sf(0) == approx(1e-200, abs=0)


def test_a_large_offset_costs_no_precision():
    assert of_points(1e12 + np.array([-1.0, 0, 1]), np.ones(3), False).var() == approx(2 / 3, rel=1e-12)


def test_labels_that_differ_only_in_case_are_one_state():
    assert of_points(pack(["a", "B", "A "]), np.array([0.3, 0.4, 0.3]), True).pmf("a") == approx(0.6)


@pytest.mark.parametrize("n", [3000, 50_000])
def test_particles_have_a_smoothed_density(n):
    levels = (np.arange(n) + 0.5) / n
    skewed = of_points(stats.gamma.ppf(levels, 5), np.ones(n), False)
    assert skewed.mode() == approx(4, abs=0.1)
    assert skewed.pdf([3, 5, 8]) == approx(stats.gamma.pdf([3, 5, 8], 5), rel=0.03)
    assert of_points(levels, np.ones(n), False).pdf([-0.01, 0.01, 0.5]) == approx([0, 1, 1], abs=0.01)
    apart = of_points(np.r_[stats.norm.ppf(levels), stats.norm.ppf(levels, 100)], np.repeat([1.0, 2.0], n), False)
    assert (apart.mode(), apart.pdf(100)) == (approx(100, abs=0.05), approx(stats.norm.pdf(0) * 2 / 3, rel=0.05))


def test_a_normal_mixed_over_its_mean():
    marginal = of_mixed_laws(dist.Normal(mean="x", sd=2), {"x": Z}, stats.norm.pdf(Z))
    truth, levels = stats.norm(0, math.sqrt(5)), [0, 1e-15, 0.05, 0.5, 1 - 1e-12, 1]
    assert marginal.quantile(levels) == approx(truth.ppf(levels), abs=1e-7)
    assert [marginal.sd(), marginal.pdf(1), marginal.mode()] == approx([truth.std(), truth.pdf(1), 0], abs=1e-4)


@pytest.mark.parametrize("scale", [0.02, 3, 400])
def test_a_poisson_mixed_over_a_gamma_rate(scale):
    logs = np.linspace(-9, 4, 6000)
    marginal = of_mixed_laws(dist.Poisson(mean="x"), {"x": scale * np.exp(logs)}, stats.loggamma.pdf(logs, 3.5))
    truth, levels = stats.nbinom(3.5, 1 / (1 + scale)), [1e-4, 0.05, 0.5, 0.999]
    assert marginal.quantile(levels).tolist() == truth.ppf(levels).tolist()
    assert marginal.pmf([0, 2, 2.5]) == approx(truth.pmf([0, 2, 2.5]), abs=1e-10)
    assert truth.pmf(marginal.mode()) == approx(truth.pmf(math.floor(2.5 * scale)), rel=1e-9)
    assert marginal.var() == approx(truth.var())


def test_quantiles_across_many_orders_of_magnitude():
    marginal = of_mixed_laws(dist.LogNormal(log_mean="8 * x", log_sd=6), {"x": Z}, stats.norm.pdf(Z))
    levels = [1e-12, 0.01, 0.5, 1 - 1e-9]
    assert np.log(marginal.quantile(levels)) == approx(stats.norm.ppf(levels, 0, 10), abs=1e-5)


def test_a_labelled_prediction_from_labelled_states():
    alarm = dist.Categorical({"fire": {"rings": 0.9, "quiet": 0.1}, "safe": {"rings": 0.2, "quiet": 0.8}}, given="x")
    assert of_mixed_laws(alarm, {"x": pack(["fire", "safe"])}, np.array([0.1, 0.9])).pmf("rings") == approx(0.27)


def test_parameters_outside_their_domain_are_loud_unless_negligible():
    counts, weights = dist.Poisson(mean="x"), stats.norm.pdf(Z)
    assert of_mixed_laws(counts, {"x": Z + 8}, weights).mean() == approx(8)
    with pytest.warns(sb.AccuracyWarning, match="outside its domain"):
        of_mixed_laws(counts, {"x": Z + 2}, weights)
    with pytest.raises(sb.ModelError, match="outside its domain"):
        of_mixed_laws(counts, {"x": Z - 20}, weights)
    with pytest.raises(sb.ModelError, match="NaN"):
        of_mixed_laws(dist.Poisson(mean="sqrt(x)"), {"x": Z}, weights)


def test_an_average_of_distant_models():
    marginal = of_mixture([normal(0, 0.1), normal(100)], [1, 3])
    assert [marginal.mean(), marginal.var()] == approx([75, 0.0025 + 0.75 + 1875])
    assert marginal.quantile([0.125, 0.625]) == approx([0, 100], abs=1e-8)
    assert marginal.mode() == approx(0, abs=1e-4)
    assert marginal.estimate(np.square) == approx(75, abs=0.01)
    huber = optimize.brentq(
        lambda e: 0.25 * 2 + 0.75 * stats.norm(100).expect(lambda x: np.clip(e - x, -2, 2)), 95, 105
    )
    assert marginal.estimate(sb.Huber(2)) == approx(huber, abs=1e-3)


def test_an_average_of_a_fixed_value_and_a_continuum():
    marginal = of_mixture([normal(0.5, 0), normal(0)], [0.4, 0.6])
    assert (marginal.median(), marginal.mode(), marginal.pdf(0)) == (0.5, 0.5, approx(0.6 * stats.norm.pdf(0)))


def test_an_average_of_discrete_models():
    counts = of_mixture([of_law(dist.Poisson(mean=mean).law()) for mean in (2.5, 30)], [0.5, 0.5])
    cdf = (stats.poisson.cdf(np.arange(99), 2.5) + stats.poisson.cdf(np.arange(99), 30)) / 2
    assert (counts.mode(), counts.quantile(0.7)) == (2, np.searchsorted(cdf, 0.7))
    tables = [of_law(dist.Categorical(table).law()) for table in ({"a": 1}, {"A": 0.5, "b": 0.5})]
    assert of_mixture(tables, [0.2, 0.8]).pmf("a") == approx(0.6)


def test_an_undefined_model_spoils_the_average_unless_it_has_no_weight():
    parts = [undefined("no."), normal(3)]
    assert of_mixture(parts, [0, 1]).mean() == 3
    with pytest.warns(UndefinedWarning):
        assert math.isnan(of_mixture(parts, [1, 1]).median())


def test_a_rare_count_among_rival_clouds_is_checked():
    priors = {"k": dist.Poisson(mean=3), "z": dist.Normal(mean=0, sd=1)}
    count = sb.Mixture({"a": sb.Particle(priors, seed=1), "b": sb.Particle(priors, seed=2)}).marginal("k")
    assert 2 / 3 < count.pmf(14) / stats.poisson.pmf(14, 3) < 1.5
    assert 2 / 3 < (1 - count.cdf(13)) / stats.poisson.sf(13, 3) < 1.5
    assert count.pmf([2, 3]) == pytest.approx(stats.poisson.pmf([2, 3], 3), abs=0.03)
    with pytest.warns(sb.AccuracyWarning, match="among the models"):
        count.quantile(1 - 1e-6)
