"""Particles of the shared unknowns, with draws added that reach far into their tails.

Each key has rare events of its own, and a search for one costs a million evaluations of the fleet's likelihood. One
wide importance sample serves most of them. Its weights are by the balance heuristic, so where it fits the posterior
badly, the particles take over.
"""

import math

import attrs
import numpy as np
from scipy import special

from seqbayes.arrays import Array, dot, quiet
from seqbayes.dist import Distribution
from seqbayes.expr import Scope, Value
from seqbayes.filters.nested.inner import Points
from seqbayes.filters.particle.still.filter import StillParticles
from seqbayes.filters.pooled import thresholds
from seqbayes.filters.pooled.likelihood import Pooled
from seqbayes.filters.pooled.rules import Draws, Ladder
from seqbayes.numerics.lattice import Transform
from seqbayes.numerics.roots import find_root


def axes_of(priors: dict[str, Distribution], scope: Scope) -> dict[str, Transform]:
    """Of the continuous unknowns. A bound that moves with another unknown is left to the density."""
    axes = {}
    for name, prior in priors.items():
        if not prior.discrete:
            ends = zip(prior.bind(scope)[0].support(), (-math.inf, math.inf), strict=True)
            low, high = (float(end) if np.ndim(end) == 0 else none for end, none in ends)
            axes[name] = Transform(name, low, high)
    return axes


@quiet
def ladder_of(outer: StillParticles, likelihood: Pooled) -> Ladder:
    """The continuous unknowns are drawn from normals like the cloud but wider, and the others from their priors."""
    (scope, weights), priors = outer.points(), likelihood.fleet.split.outer_priors
    axes, rng, count = axes_of(priors, scope), np.random.default_rng(0), thresholds.WIDE_DRAWS
    known = np.reshape([axis.coordinate(scope[name]) for name, axis in axes.items()], (len(axes), len(weights)))
    known = np.nan_to_num(known, posinf=0.0, neginf=0.0)  # a particle may have rounded to a bound
    residuals = known - (centre := dot(known, weights)[:, None])
    variances, directions = np.linalg.eigh((residuals * weights) @ residuals.T)
    sds, widths = np.sqrt(np.maximum(variances, 1e-300))[:, None], np.array(thresholds.WIDTHS)
    fresh = rng.standard_normal((len(axes), count)) * np.resize(widths, count)
    scores = np.hstack([directions.T @ residuals / sds, fresh])
    coordinates = dict(zip(axes, centre + directions @ (sds * scores), strict=True))

    drawn, values = dict[str, Value](), dict[str, Value]()
    for name, prior in priors.items():
        own = axes[name].value(coordinates[name][-count:]) if name in axes else prior.bind(drawn)[0].sample(rng, count)
        row = np.r_[outer.layout.row(name, scope[name]), outer.layout.row(name, own)]
        drawn[name], values[name] = own, outer.layout.value(name, row)
        coordinates.setdefault(name, row)

    logs = likelihood.at(points := Points(values))
    for name, axis in axes.items():
        law, valid = priors[name].bind(values)
        logs = logs + np.where(valid, law.log_pdf(values[name]), -np.inf) + axis.log_stretch(coordinates[name])
    normals = -np.square(scores).sum(axis=0) / (2 * widths[:, None] ** 2) - len(axes) * np.log(widths)[:, None]
    weights = _balanced(weights, np.fmax(logs - special.logsumexp(normals, axis=0), -np.inf))
    kept = np.flatnonzero(weights > thresholds.WEIGHTLESS)
    ladder = Ladder.of(points.take(kept), weights[kept], np.array(list(coordinates.values()))[:, kept])
    return attrs.evolve(ladder, last=Draws(ladder.points.scope, ladder.weights, ladder.scores, 0))


def _balanced(weights: Array, log_ratios: Array) -> Array:
    """For the particles and then the draws, from the posterior's density over that of the draws at each.

    That lacks a constant, which makes the weights sum to 1, as in bridge sampling.
    """
    shares = np.r_[weights, np.full(len(log_ratios) - len(weights), dot(weights, weights))]
    log_ratios = log_ratios - np.median(log_ratios[: len(weights)])

    def excess(constants: Array, _: object = None) -> Array:
        return np.asarray(dot(special.expit(log_ratios + constants[:, None]), shares) - 1)

    ends = np.array([-30.0, 30.0])
    constant = find_root(excess, ends[:, None], excess(ends)[:, None], resolution=1e-9)
    return np.asarray(shares * special.expit(log_ratios + constant))
