"""A polynomial in place of a large fleet's log likelihood, which is dear at each point but smooth about its peak.

It is fitted over a region that holds the whole posterior, and checked at each point by the fit to all the others.
"""

from typing import Self

import attrs
import numpy as np

from seqbayes.arrays import Array, quiet
from seqbayes.dist import Distribution
from seqbayes.expr import Scope
from seqbayes.filters.nested.inner import Points
from seqbayes.filters.pooled import thresholds
from seqbayes.filters.pooled.likelihood import Pooled
from seqbayes.numerics.lattice import Transform
from seqbayes.numerics.polynomials import Polynomial, count_terms

_STRIDES = np.array([6.0, 9, 14, 24, 48])  # sds from the peak, at which its depth is tried
_LOOKS = 4000  # cheap points at which the polynomial's posterior is looked over
_OUTSIDE = (
    "the shared unknowns are now far from where the fleet put them, and its likelihood is only approximate there. "
    "Add this observation to the fleet's rows, and run those again."
)


@attrs.frozen(eq=False)
class Region:
    """An ellipsoid about the peak, with its own reach on each side of each axis. Scores are in sds along those."""

    priors: dict[str, Distribution]
    transforms: tuple[Transform, ...]
    centre: Array
    frame: Array
    """A column for each axis."""
    reach: Array

    def points(self, scores: Array) -> Points:
        coordinates = self.centre[:, None] + self.frame @ scores
        return Points({each.name: each.value(u) for each, u in zip(self.transforms, coordinates, strict=True)})

    def coordinates(self, points: Points) -> Array:
        return np.array([each.coordinate(points.scope[each.name]) for each in self.transforms])

    def scores(self, points: Points) -> Array:
        return np.asarray(np.linalg.inv(self.frame) @ (self.coordinates(points) - self.centre[:, None]))

    def sides(self, signs: Array) -> Array:
        return np.where(signs < 0, self.reach[:, :1], self.reach[:, 1:])

    def radii(self, scores: Array) -> Array:
        return np.asarray(np.hypot.reduce(scores / self.sides(scores), axis=0, initial=0))

    def draws(self, count: int, rng: np.random.Generator, *, on_edge: bool = False) -> Array:
        """Scores, from the centre to the edge, where a fit is least sure and so has most of them."""
        directions = rng.standard_normal((len(self.centre), count))
        radii = 1.0 if on_edge else np.sin(np.pi / 2 * rng.random(count))
        return np.asarray(directions * self.sides(directions) * (radii / np.linalg.norm(directions, axis=0)))

    def scaled(self, scores: Array, degree: int) -> Array:
        """For a polynomial, whose basis is best where its own roots are."""
        low, high = self.reach.T[..., None]
        return np.asarray((2 * scores + low - high) / (low + high) * np.sqrt(2 * degree))

    def log_prior(self, points: Points) -> Array:
        """In the coordinates."""
        logs = [prior.bind(points.scope)[0].log_pdf(points.scope[name]) for name, prior in self.priors.items()]
        stretches = map(Transform.log_stretch, self.transforms, self.coordinates(points))
        return np.asarray(np.fmax(sum(logs) + sum(stretches), -np.inf))


@attrs.frozen(eq=False, slots=False)
class Surrogate(Pooled):
    region: Region = attrs.field(kw_only=True)
    polynomial: Polynomial = attrs.field(kw_only=True)
    peak: float = attrs.field(kw_only=True)
    """The log likelihood at the centre, from which the polynomial is counted."""

    @classmethod
    @quiet
    def of(cls, exact: Pooled, region: Region, nats: float) -> Self | None:
        """None unless a polynomial is right to so many nats. The region's reach is yet to be found."""
        size, rng = len(region.centre), np.random.default_rng(0)
        centre = region.points(np.zeros((size, 1)))
        peak, top = float(exact.at(centre)[0]), float(region.log_prior(centre)[0])

        def depths(scores: Array, values: Array) -> Array:
            return np.asarray(top - region.log_prior(region.points(scores)) - values)

        scores = (np.eye(size)[..., None, None] * np.multiply.outer([-1, 1], _STRIDES)).reshape(size, -1)
        fallen = depths(scores, values := exact.at(region.points(scores)) - peak).reshape(2 * size, -1)
        if not (fallen[:, -1] > thresholds.DEPTH).all():
            return None
        reach = [np.interp(thresholds.DEPTH**0.5, np.sqrt([0, *each]), [0, *_STRIDES]) for each in fallen]
        region, widenings = attrs.evolve(region, reach=np.reshape(reach, (size, 2))), 0
        degrees = (p for p in (3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20) if count_terms(size, p) <= thresholds.MOST_TERMS)
        for degree in degrees:
            while widenings <= thresholds.MOST_WIDENINGS:
                inside = region.radii(scores) < 1 + 1e-9
                wanted = max(2 * count_terms(size, degree) + 10 * size - inside.sum(), 0)
                fresh = region.draws(wanted, rng)
                scores = np.hstack([scores[:, inside], fresh])
                values = np.r_[values[inside], exact.at(region.points(fresh)) - peak if wanted else []]
                deep = depths(scores, values)
                if not (np.isfinite(values).all() and deep.min() > -1):
                    return None
                slack = nats * np.exp(np.maximum(deep - thresholds.FULL_ACCURACY, 0) / thresholds.SLACKENING)
                weights = 1 / np.minimum(slack, np.clip(deep - thresholds.LEAST_DEPTH, 1, 1e6) / 4)
                polynomial, misses = Polynomial.fitted(region.scaled(scores, degree), values, weights, degree)
                if not np.abs(misses).max() < 1:
                    break
                edge = region.draws(_LOOKS, rng, on_edge=True)
                if (least := depths(edge, polynomial(region.scaled(edge, degree))).min()) > thresholds.LEAST_DEPTH:
                    return cls(exact.fleet, exact.scale, region=region, polynomial=polynomial, peak=peak)
                widenings += 1
                region = attrs.evolve(region, reach=region.reach * np.sqrt(thresholds.DEPTH / max(least, 10)))
                scores, values = (scores[:, ::2], values[::2])  # to leave room for points in the new part
        return None

    @quiet
    def summed(self, points: Points) -> Array:
        """Outside the region, the posterior goes on falling from the edge as a normal would."""
        region = self.region
        radii = np.maximum(region.radii(scores := region.scores(points)), 1)
        logs = self.peak + self.polynomial(region.scaled(nearest := scores / radii, self.polynomial.degree))
        if (far := radii > 1).any():
            gain = region.log_prior(region.points(nearest[:, far])) - region.log_prior(points.take(far))
            logs[far] += np.fmin(gain, 0) - thresholds.DEPTH * (np.square(radii[far]) - 1)
        return np.asarray(np.fmax(logs, -np.inf))

    @property
    def may_round(self) -> bool:
        return True

    @quiet
    def rounding_warning(self, at: Scope, weights: Array) -> str | None:
        points, shape = Points.of(at, self.fleet.split.outer)
        outside = (self.region.radii(self.region.scores(points)) > 0.7).reshape(shape)
        return (
            _OUTSIDE
            if np.sum(weights * outside) > 0.05 * np.sum(weights)
            else Pooled.rounding_warning(self, at, weights)
        )
