"""The integral of a density, from particles that follow it: bridge sampling (Meng and Wong).

The particles are compared with fresh draws from patches that are fitted to them. The estimate owes nothing to the
path by which they came, so it is free of the lag that builds up along that path, and is a check on it.
"""

import math

import numpy as np

from seqbayes.arrays import Array, dot, quiet
from seqbayes.errors import SeqbayesError
from seqbayes.filters.particle.cloud import Cloud, relative_error
from seqbayes.filters.particle.still.metropolis import Chains
from seqbayes.filters.particle.still.patches import Patches
from seqbayes.filters.particle.still.target import LogDensity, Target
from seqbayes.filters.particle.thresholds import BRIDGE_ROUNDS


@quiet
def log_integral(target: Target, density: LogDensity, cloud: Cloud, rng: np.random.Generator) -> tuple[float, float]:
    """With its standard error, which is infinite if there is no estimate."""
    # One half is fitted and the other compared, since a fit flatters its own points.
    fitted = cloud.weights * (np.arange(len(cloud)) % 2)
    weights = cloud.weights - fitted
    if not (fitted.any() and weights.any()):
        return 0.0, math.inf
    try:
        chains = Chains(target, density, cloud.rows, fitted / fitted.sum(), rng)
        patches = chains.patches(fitted)
        fresh = importance_draws(chains, patches, len(cloud))[0]
    except SeqbayesError:  # the model need not make sense so far out
        return 0.0, math.inf
    kept = weights > 0
    own, weights = _log_weights(chains, patches, chains.points, chains.logs)[kept], weights[kept] / weights.sum()
    middle, ratio = float(np.median(own)), 1.0
    own_odds, fresh_odds = np.exp(own - middle), np.exp(middle - fresh)
    for _ in range(BRIDGE_ROUNDS):
        from_own, from_fresh = 1 / (1 + own_odds / ratio), 1 / (1 + fresh_odds * ratio)
        ratio *= np.sqrt(from_fresh.sum() / len(fresh) / dot(weights, from_own))  # a whole step can overshoot
    estimate = middle + float(np.log(ratio))
    error = math.hypot(
        relative_error(from_own, weights, cloud.genealogy.ancestors[kept]),
        from_fresh.std() / from_fresh.mean() / math.sqrt(len(fresh)),
    )
    return (estimate, error) if math.isfinite(estimate + error) else (0.0, math.inf)


def importance_draws(chains: Chains, patches: Patches, size: int) -> tuple[Array, Array]:
    """Log importance weights and rows of draws from patches in the chains' coordinates."""
    logs, rows = chains.evaluate(points := patches.draws(chains.rng, size))
    return _log_weights(chains, patches, points, logs), rows


def _log_weights(chains: Chains, patches: Patches, points: Array, logs: Array) -> Array:
    log_volume = np.linalg.slogdet(chains.whitening.root)[1]
    return np.asarray(np.fmax(logs + log_volume - patches.log_density(points), -np.inf))
