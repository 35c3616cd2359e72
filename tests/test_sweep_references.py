"""The sweep's known answers come from independent methods, which must agree wherever two of them apply."""

import itertools

import numpy as np
import pytest
from scipy import special, stats

from benchmarks.sweep import mixtures, references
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


def test_the_mixtures_kalman_filter_and_smoother_match_one_joint_normal():
    keep, y = np.array([[1.0, 1.0], [0.0, 0.8]]), np.where(np.arange(6) == 3, np.nan, Y)
    shocks = np.eye(14) * [3, 2, *[0.5, 0.2] * 6]  # Each state is a linear map of 14 standard normals.
    maps = list(itertools.accumulate(shocks.reshape(7, 2, 14), lambda before, shock: keep @ before + shock))[1:]
    seen, read = y[~np.isnan(y)], np.array(maps)[~np.isnan(y), 0]
    cov = read @ read.T + 1.5**2 * np.eye(5)
    log_likelihood, now, then = mixtures.kalman("ab", y, [1, 0], 1.5, [0, 0], [3, 2], 1, keep, [0.5, 0.2])
    assert log_likelihood == pytest.approx(stats.multivariate_normal.logpdf(seen, cov=cov))
    for found, state in (now, maps[-1]), (then, maps[1]):
        gain = state @ read.T @ np.linalg.inv(cov)
        truth = np.transpose([gain @ seen, np.diag(state @ state.T - gain @ read @ state.T)])
        assert np.squeeze(list(found.values())) == pytest.approx(truth)


def test_the_forward_algorithm_matches_a_sum_over_every_path():
    table, likelihoods = np.array([[0.9, 0.1], [0.3, 0.7]]), stats.poisson.pmf(COUNTS[:, None], [5, 9])
    paths = np.array(list(itertools.product([0, 1], repeat=7)))
    masses = 0.5 * (table[paths[:, :-1], paths[:, 1:]] * likelihoods[np.arange(6), paths[:, 1:]]).prod(axis=1)
    log_likelihood, now, then = mixtures.forward("ab", [0.5, 0.5], likelihoods[..., None], 2, table[..., None])
    assert log_likelihood == pytest.approx(np.log(masses.sum()))
    assert np.ravel([now["b"][0], then["b"][0]]) == pytest.approx(masses @ paths[:, [6, 3]] / masses.sum())


def test_a_mixture_matches_the_normal_inverse_gamma_posterior_far_into_its_tail():
    sigma = Axis(np.exp, lambda u: stats.invgamma.logpdf(np.exp(2 * u), 2.5, scale=10) + 2 * u + np.log(2), reach=8)
    found = mixtures.solve(lambda sigma: mixtures.kalman("a", Y, 1.0, sigma, [1], [3 * sigma], 0), {"sigma": sigma})
    truth = references.normal_inverse_gamma("a", Y, 1.0, [1], [3], df=5, scale=2)
    last = {name: np.array(columns)[:, -1] for name, columns in truth.moments.items()}
    assert found.log_evidence == pytest.approx(truth.log_evidence[-1], abs=2e-6)
    assert all(moments == pytest.approx(last[name]) for name, moments in found.moments(found.now).items())
    student = stats.t(11, last["a"][0], last["a"][1] * np.sqrt(9 / 11))
    assert found.quantile("a")(1e-9) == pytest.approx(student.ppf(1e-9))
