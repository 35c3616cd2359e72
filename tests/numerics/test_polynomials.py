"""Polynomials are held to plain monomials, and to numpy's least squares."""

import itertools

import numpy as np
import pytest
from pytest import approx

from seqbayes.numerics.polynomials import Polynomial, basis, count_terms, recombined

SHAPES = pytest.mark.parametrize(("variables", "degree"), [(1, 8), (2, 5), (3, 4), (5, 2)])


def monomials(points, degree):
    powers = (each for each in itertools.product(range(degree + 1), repeat=len(points)) if sum(each) <= degree)
    return np.array([np.prod(points.T**each, axis=1) for each in powers])


def test_the_basis_is_orthonormal_under_a_standard_normal():
    nodes, weights = np.polynomial.hermite_e.hermegauss(8)
    terms = basis(np.reshape(np.meshgrid(nodes, nodes), (2, -1)), 5)
    assert (terms * np.outer(weights, weights).ravel() / (2 * np.pi)) @ terms.T == approx(np.eye(21), abs=1e-12)


@SHAPES
def test_a_fit_and_its_misses_are_those_of_least_squares(variables, degree):
    rng = np.random.default_rng(0)
    points, others = rng.normal(size=(2, variables, 3 * count_terms(variables, degree)))
    values, weights, terms = np.sin(points.sum(axis=0)), rng.uniform(0.5, 2, points.shape[1]), monomials(points, degree)

    def plain(first):
        return np.linalg.lstsq((terms * weights).T[first:], (values * weights)[first:])[0]

    polynomial, misses = Polynomial.fitted(points, values, weights, degree)
    assert polynomial(others) == approx(plain(0) @ monomials(others, degree), abs=1e-8)
    assert misses[0] == approx(weights[0] * (values[0] - plain(1) @ terms[:, 0]), abs=1e-8)


@SHAPES
@pytest.mark.parametrize("repeated", [False, True])
def test_a_few_points_keep_every_moment(variables, degree, repeated):
    rng = np.random.default_rng(1)
    points = rng.integers(-1, 2, (variables, 2000)).astype(float) if repeated else rng.normal(size=(variables, 2000))
    weights, terms = rng.dirichlet(np.full(2000, 0.3)), monomials(points, degree)
    kept, own = recombined(points, weights, degree)
    assert len(kept) <= len(terms) and (own > 0).all()
    assert terms[:, kept] @ own == approx(terms @ weights, abs=1e-9)


def test_ties_between_repeated_points_lose_no_weight():
    points = np.random.default_rng(3).normal(size=(2, 8))[:, np.arange(1000) % 8]
    kept, own = recombined(points, np.full(1000, 1e-3), 10)
    assert monomials(points[:, kept], 10) @ own == approx(monomials(points, 10).mean(axis=1), rel=1e-8)
