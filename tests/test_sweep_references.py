"""The sweep's known answers come from independent methods, which must agree wherever two of them apply."""

import numpy as np
import pytest
from scipy import special, stats

from benchmarks.sweep import references
from benchmarks.sweep.references import Axis, quadrature

Y = np.array([4.2, 3.1, 9.5, 4.4, 2.0, 3.7])
COUNTS = np.array([3, 0, 5, 21, 17, 2])


def assert_agree(answer, other):
    """`answer` may cover fewer rows than `other`, which covers all."""
    assert answer.log_evidence == pytest.approx(other.log_evidence[answer.rows], abs=2e-6)
    for name, (mean, sd) in other.moments.items():
        truth = np.array([mean, sd])[:, answer.rows]
        assert (abs(np.array(answer.moments[name]) - truth) < 2e-6 * truth[1]).all()
    sd = next(iter(other.moments.values()))[1][-1]
    for p in (0.05, 0.5, 0.95):
        assert answer.quantile(p) == pytest.approx(other.quantile(p), abs=1e-4 * sd)


def on_log_scale(prior):
    return Axis(np.exp, lambda u: prior.logpdf(np.exp(u)) + u, reach=30)


def test_quadrature_finds_a_regression_ridge_far_from_its_prior():
    w = 1 + 0.05 * np.sin(np.arange(6))
    axes = {"a": Axis(lambda z: 2 * z - 30), "b": Axis(lambda z: 3 * z)}
    summed = quadrature(lambda y, w, a, b: stats.norm.logpdf(y, a + b * w, 0.5), [Y, w], **axes)
    assert_agree(summed, references.kalman("ab", Y, np.column_stack([np.ones(6), w]), 0.5, [-30, 0], [2, 3]))


def test_quadrature_matches_the_gamma_posterior():
    summed = quadrature(stats.poisson.logpmf, [COUNTS], x=on_log_scale(stats.gamma(0.5, scale=1 / 2)))
    assert_agree(summed, references.gamma(0.5, 2, COUNTS, np.ones(6), -special.gammaln(COUNTS + 1)))


def test_quadrature_matches_the_beta_posterior():
    axis = Axis(special.expit, lambda u: 2 * special.log_expit(u) + 3 * special.log_expit(-u) + np.log(12), reach=30)
    summed = quadrature(lambda k, p: stats.binom.logpmf(k, 400, p), [COUNTS], x=axis)
    assert_agree(summed, references.beta(2, 3, COUNTS, np.full(6, 400)))


def test_quadrature_matches_the_normal_inverse_gamma_posterior():
    sigma = Axis(np.exp, lambda u: stats.invgamma.logpdf(np.exp(2 * u), 2.5, scale=10) + 2 * u + np.log(2), reach=8)

    def log_likelihood(y, sigma, a):  # The prior of `a` depends on sigma, so each row carries a share of it.
        return stats.norm.logpdf(y, a, sigma) + stats.norm.logpdf(a, 1, 3 * sigma) / len(Y)

    summed = quadrature(
        log_likelihood, [Y], sigma=sigma, a=Axis(lambda u: 4 + np.sinh(u), lambda u: np.log(np.cosh(u)), 9)
    )
    assert_agree(summed, references.normal_inverse_gamma("a", Y, 1.0, [1], [3], df=5, scale=2))


def test_the_lattice_matches_the_kalman_filter():
    summed = references.lattice_walk(stats.norm.logpdf, Y, 1, 2, 0.3, -20, 30, 0.1)
    assert_agree(summed, references.kalman("x", Y, 1.0, 1.0, [1], [2], step_variance=0.09))


def test_a_walk_with_unknown_noise_matches_quadrature_when_it_stands_still():
    axes = {"sigma": Axis(lambda z: 2 * np.exp(z / 2), reach=15), "x": Axis(lambda z: 1 + 3 * z, reach=15)}
    summed = quadrature(lambda y, sigma, x: stats.norm.logpdf(y, x, sigma), [Y], **axes)
    assert_agree(summed, references.walk_with_unknown_noise(Y, 1, 3, 0, 2, 0.5))


def test_a_walk_with_unknown_noise_matches_the_kalman_filter_when_it_is_known():
    known = references.kalman("x", Y, 1.0, 2.0, [1], [3], step_variance=0.25)
    assert_agree(references.walk_with_unknown_noise(Y, 1, 3, 0.5, 2, 1e-9)._replace(quantile=known.quantile), known)


def test_change_points_match_a_dense_filter():
    u = np.linspace(-12, 5, 2000)
    prior = special.softmax(2 * u - 0.3 * np.exp(u))
    masses, history = prior, []
    for count in COUNTS:
        masses = (0.9 * masses + 0.1 * masses.sum() * prior) * stats.poisson.pmf(count, np.exp(u))
        history.append(masses)
    totals = np.sum(history, axis=1)
    moments = references.mixed(history / totals[:, None], np.exp(u))
    summed = references.every_row(np.log(totals), references.lattice_quantile(u, masses, np.exp), x=moments)
    assert_agree(summed, references.change_points(2.0, 0.3, 0.1, COUNTS))
