"""Polynomials of several variables: fitted to values, or integrated by a few weighted points.

Points have a row for each variable. The basis is Hermite's, so they should be scaled like standard normal draws.
"""

import functools
import itertools
import math
from typing import Self

import attrs
import numpy as np
from scipy import special

from seqbayes.arrays import Array, dot

_BLOCK = 2**19  # values of the basis that are held at once


def count_terms(variables: int, degree: int) -> int:
    return math.comb(variables + degree, degree)


@functools.cache
def exponents(variables: int, degree: int) -> Array:
    """A row for each term, in order of degree."""
    factors = itertools.combinations_with_replacement(range(variables + 1), degree)
    table = np.array([np.bincount(np.array(each, int), minlength=variables + 1)[1:] for each in factors])
    return np.asarray(table[np.argsort(table.sum(axis=1), kind="stable")])


def basis(points: Array, degree: int) -> Array:
    """A row for each term, and a column for each point."""
    terms = np.ones((count_terms(len(points), degree), points.shape[1]))
    norms = np.sqrt(special.factorial(np.arange(degree + 1)))[:, None]
    for values, powers in zip(points, exponents(len(points), degree).T, strict=True):
        terms *= (np.polynomial.hermite_e.hermevander(values, degree).T / norms)[powers]
    return terms


def _halves(points: Array, degree: int) -> list[Array]:
    """The basis of each half of the variables. Few terms are then formed, and the rest is a product of matrices."""
    return [basis(half, degree) for half in np.split(points, [len(points) // 2])]


@functools.cache
def _places_in_halves(variables: int, degree: int) -> list[list[int]]:
    """For each half, which of its terms is a factor of each term of the whole."""
    halves = np.split(exponents(variables, degree), [variables // 2], axis=1)
    places = [{tuple(term): i for i, term in enumerate(exponents(half.shape[1], degree))} for half in halves]
    return [[known[tuple(term)] for term in half] for known, half in zip(places, halves, strict=True)]


@attrs.frozen(eq=False)
class Polynomial:
    degree: int
    coefficients: Array
    """A row for each term of the first half of the variables, and a column for each of the rest."""

    @classmethod
    def fitted(cls, points: Array, values: Array, weights: Array, degree: int) -> tuple[Self, Array]:
        """By least squares; and how far it misses each value if that one is left out, times its weight."""
        orthogonal, triangle = np.linalg.qr((basis(points, degree) * weights).T)
        projected = (values * weights) @ orthogonal
        misses = (values * weights - orthogonal @ projected) / (1 - dot(orthogonal, orthogonal))
        first, second = _places_in_halves(len(points), degree)
        coefficients = np.zeros((max(first) + 1, max(second) + 1))
        coefficients[first, second] = np.linalg.solve(triangle, projected)
        return cls(degree, coefficients), misses

    def __call__(self, points: Array) -> Array:
        values, step = np.empty(points.shape[1]), max(1, _BLOCK // self.coefficients.shape[1])
        for part in (slice(first, first + step) for first in range(0, len(values), step)):
            first, second = _halves(points[:, part], self.degree)
            values[part] = np.einsum("tp,tp->p", first, self.coefficients @ second)
        return values


def recombined(points: Array, weights: Array, degree: int) -> tuple[Array, Array]:
    """The positions of a few of the points, and positive weights that give every such polynomial the same sum.

    No more are needed than it has terms (Caratheodory). Each round thins groups of points, and so halves their number.
    The weights must be above about 1e-100.
    """
    size, kept = count_terms(len(points), degree), np.arange(len(weights))
    while len(kept) > size:
        groups = min(2 * size, len(kept))
        # A row for each group, filled out with points of no weight.
        members, shares = (np.pad(each, (0, -len(kept) % groups)).reshape(-1, groups).T for each in (kept, weights))
        parts = np.array_split(np.arange(groups), min(groups, 1 + members.size * size // _BLOCK))
        sums = np.vstack([_sums(points[:, members[part]], shares[part], degree) for part in parts])
        weights = weights * np.resize(_thinning(sums), len(kept))
        kept, weights = kept[weights > 0], weights[weights > 0]
    return kept, weights


def _sums(points: Array, weights: Array, degree: int) -> Array:
    """Of each term, over each row of weighted points."""
    first, second = (each.reshape(-1, *weights.shape) for each in _halves(points.reshape(len(points), -1), degree))
    products = (first * weights).transpose(1, 0, 2) @ second.transpose(1, 2, 0)
    return np.asarray(products[:, *_places_in_halves(len(points), degree)])


def _thinning(rows: Array) -> Array:
    """Factors that leave the sum of the rows as it is. None is negative, and only as many as the columns are not 0.

    Each direction that changes no sum empties one row. Crout's elimination keeps those rows out of later directions.
    """
    scales = np.linalg.norm(rows, axis=1)
    idle = np.linalg.qr(rows / scales[:, None], "complete").Q[:, rows.shape[1] :].T.copy()
    amounts, free, multiples = scales.copy(), np.ones(len(rows)), np.zeros((len(idle), len(idle)))
    least = 1e-12 * scales  # a row that a tie has emptied must still stop a step that would make it negative
    for i in range(len(idle)):
        idle[i] = direction = (idle[i] - multiples[i, :i] @ idle[:i]) * free
        spent = int(np.argmax(np.abs(direction) / np.maximum(amounts, least)))
        if pivot := direction[spent]:
            amounts = np.maximum(amounts - direction * (amounts[spent] / pivot), 0.0)
            multiples[i + 1 :, i] = (idle[i + 1 :, spent] - multiples[i + 1 :, :i] @ idle[:i, spent]) / pivot
        amounts[spent] = free[spent] = 0.0
    return np.asarray(amounts / scales)
