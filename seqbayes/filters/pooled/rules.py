"""Cubature rules: a few weighted points that stand for the posterior of the shared unknowns.

A key's answer is an average over that posterior. In a large fleet it changes little and smoothly across it, so some
dozens of points do what all the cells would. Each key climbs a ladder of ever larger rules until one is confirmed.
"""

import functools
from collections.abc import Iterator
from typing import Self

import attrs
import numpy as np
from scipy import special

from seqbayes.arrays import Array, dot, quiet
from seqbayes.filters.grid.still.error import parity_patterns
from seqbayes.filters.grid.still.layout import grown
from seqbayes.filters.nested.inner import Points
from seqbayes.filters.pooled import thresholds
from seqbayes.marginals.densities import on_faces
from seqbayes.numerics.polynomials import basis, count_terms, recombined


@attrs.frozen(eq=False, slots=False)
class Rule(Points):
    weights: Array
    scores: Array
    """The points' coordinates, in which it is exact for polynomials of its degree."""
    degree: int

    def mean(self, terms: Array) -> Array:
        """The points are on the last axis."""
        return np.asarray(dot(terms, self.weights))

    @quiet
    def doubt(self, terms: Array, before: Array) -> Array:
        """The error of their mean, given that by the rule before.

        The two might agree by chance. But if a polynomial of half the degree leaves some share of the terms' scatter,
        one of the full degree leaves about the square of that share.
        """
        residuals = terms - (mean := self.mean(terms))[..., None]
        whole = self.mean(np.square(residuals))
        left = np.maximum(whole - np.square(residuals @ self._projection).sum(axis=-1), 0)
        return np.asarray(np.maximum(np.abs(mean - before), np.where(whole > 0, left / np.sqrt(whole), whole)))

    @functools.cached_property
    def _projection(self) -> Array:
        roots = np.sqrt(self.weights)[:, None]
        return np.asarray(roots * np.linalg.qr(roots * basis(self.scores, self.degree // 2).T).Q)


@attrs.frozen(eq=False, slots=False)
class Cells(Rule):
    """The last rung on a grid is the lattice itself, with the checks that a grid makes of its own moments."""

    signs: Array
    """A column for each set of axes along which the sign alternates."""
    beyond: Array
    """The probability that each cell has beyond it, if it is on a face."""

    def doubt(self, terms: Array, before: Array) -> Array:
        residuals = terms - self.mean(terms)[..., None]
        aliases = np.abs((residuals * self.weights) @ self.signs).max(axis=-1)
        return np.asarray(np.maximum(aliases, np.abs(residuals) @ self.beyond))


@attrs.frozen(eq=False, slots=False)
class Draws(Rule):
    """On particles, it is all the draws, with their Monte Carlo error."""

    def doubt(self, terms: Array, before: Array) -> Array:
        errors = np.linalg.norm((terms - self.mean(terms)[..., None]) * self.weights, axis=-1)
        return np.asarray(thresholds.STANDARD_ERRORS * errors)


@attrs.frozen(eq=False, slots=False)
class Ladder:
    """Its rules are made as they are needed."""

    points: Points
    weights: Array
    scores: Array
    last: Rule | None = None
    _rules: dict[int, Rule] = attrs.field(factory=dict, init=False)

    @classmethod
    def of(cls, points: Points, weights: Array, coordinates: Array) -> Self:
        """The points must depend smoothly on the coordinates, which have a row for each unknown."""
        weights = weights / weights.sum()
        residuals = coordinates - dot(coordinates, weights)[:, None]
        residuals /= np.maximum(np.sqrt(dot(np.square(residuals), weights)), 1e-300)[:, None]
        variances, directions = np.linalg.eigh((residuals * weights) @ residuals.T)
        spread = variances > 1e-12
        return cls(points, weights, (directions[:, spread] / np.sqrt(variances[spread])).T @ residuals)

    @classmethod
    def of_lattice(cls, cells: Points, mass: Array) -> Self:
        """The lightest cells are left out, so those beside them count as faces too."""
        kept = mass > thresholds.WEIGHTLESS
        index, on_face = np.array(np.nonzero(kept)), (on_faces(mass.shape) | grown(~kept))[kept]
        ladder = cls.of(cells.take(np.flatnonzero(kept)), mass[kept], index.astype(float))
        signs, beyond = (-1.0) ** (parity_patterns(mass.ndim)[1:] @ index).T, on_face * (1 + max(mass.shape) / 8)
        last = Cells(ladder.points.scope, ladder.weights, ladder.scores, 0, signs, beyond * ladder.weights)
        return attrs.evolve(ladder, last=last)

    @functools.cached_property
    def rim(self) -> Rule:
        """The point nearest the centre, and then the furthest along each axis: one way, and then the other."""
        squares = np.square(self.scores)
        aside = np.sqrt(np.maximum(squares.sum(axis=0) - squares, 0))
        ends = (np.r_[self.scores - aside, -self.scores - aside]).argmax(axis=1)
        kept = np.r_[squares.sum(axis=0).argmin(), ends]
        return Rule(self.points.take(kept).scope, 1.0 * (np.arange(len(kept)) == 0), self.scores[:, kept], 0)

    @quiet
    def highest(self, rule: Rule, logs: Array, on_rim: Array) -> Array:
        """How large a tiny probability could be, from its logs at a rule's points and on the rim.

        Its normal score is taken to rise on every side as fast as it does on the steepest, among those points or on
        the way to the rim.
        """
        scores, (masses, radii) = special.ndtri_exp(logs), self._shells
        level = rule.mean(scores)[:, None]
        rises = (special.ndtri_exp(on_rim) - level)[:, 1:] / np.linalg.norm(self.rim.scores[:, 1:], axis=0)
        far = np.linalg.norm(rises.reshape(len(logs), 2, -1).max(axis=1, initial=0), axis=1)
        slopes = np.maximum(far, np.sqrt(rule.mean(np.square(scores - level))))
        return np.asarray(special.ndtr(level + slopes[:, None] * radii[1:]) @ masses)

    @functools.cached_property
    def _shells(self) -> tuple[Array, Array]:
        """The probability at each distance from the centre, and the edges between those."""
        return np.histogram(np.linalg.norm(self.scores, axis=0), 48, weights=self.weights)

    def rules(self, *, only_last: bool = False) -> Iterator[Rule]:
        size = len(self.scores)
        fitting = ([p for p in range(13) if count_terms(size, p) <= most] for most in thresholds.RULE_SIZES)
        for degree in sorted({min(each[-1], 4 + 2 * rung) for rung, each in enumerate(fitting)} - {0}):
            if only_last or not size or 2 * count_terms(size, degree) >= len(self.weights):
                break
            if degree not in self._rules:
                kept, weights = recombined(self.scores, self.weights, degree)
                self._rules[degree] = Rule(self.points.take(kept).scope, weights, self.scores[:, kept], degree)
            yield self._rules[degree]
        if self.last:
            yield self.last
