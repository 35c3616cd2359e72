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
        halves = np.split(exponents(len(points), degree), [len(points) // 2], axis=1)
        places = [{tuple(term): i for i, term in enumerate(exponents(half.shape[1], degree))} for half in halves]
        coefficients = np.zeros(list(map(len, places)))
        index = tuple([known[tuple(term)] for term in half] for known, half in zip(places, halves, strict=True))
        coefficients[index] = np.linalg.solve(triangle, projected)
        return cls(degree, coefficients), misses

    def __call__(self, points: Array) -> Array:
        """With the variables in halves, few terms are formed, and the rest is one product of matrices."""
        values, step = np.empty(points.shape[1]), max(1, _BLOCK // self.coefficients.shape[1])
        for part in (slice(first, first + step) for first in range(0, len(values), step)):
            first, second = (basis(half, self.degree) for half in np.split(points[:, part], [len(points) // 2]))
            values[part] = np.einsum("tp,tp->p", first, self.coefficients @ second)
        return values


def recombined(points: Array, weights: Array, degree: int) -> tuple[Array, Array]:
    """The positions of a few of the points, and positive weights that give every such polynomial the same sum.

    No more are needed than it has terms (Caratheodory). Each round thins groups of points, and so halves their number.
    """
    size, kept = count_terms(len(points), degree), np.arange(len(weights))
    while len(kept) > size:
        groups, step = np.arange(len(kept)) % (2 * size), 2 * size * max(1, _BLOCK // (2 * size * size))
        sums = np.zeros((size, 2 * size))
        for part in (slice(first, first + step) for first in range(0, len(kept), step)):
            terms = basis(points[:, kept[part]], degree) * weights[part]
            sums += np.pad(terms, [(0, 0), (0, -terms.shape[1] % (2 * size))]).reshape(size, -1, 2 * size).sum(axis=1)
        weights = weights * _thinning(sums[:, : len(kept)])[groups]
        kept, weights = kept[weights > 0], weights[weights > 0]
    return kept, weights


def _thinning(columns: Array) -> Array:
    """Factors that leave the sum of the columns as it is. None is negative, and only as many as the rows are not 0."""
    scales = np.linalg.norm(columns, axis=0)
    idle = np.linalg.qr((columns / scales).T, "complete").Q[:, len(columns) :].T.copy()
    amounts = scales.copy()
    for i, direction in enumerate(idle):
        spent = int(np.argmax(np.abs(direction) / np.where(amounts > 0, amounts, np.inf)))
        if direction[spent]:
            amounts = np.maximum(amounts - direction * (amounts[spent] / direction[spent]), 0.0)
            idle[i + 1 :] -= np.outer(idle[i + 1 :, spent] / direction[spent], direction)
        amounts[spent] = idle[i + 1 :, spent] = 0.0
    return np.asarray(amounts / scales)
