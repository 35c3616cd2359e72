"""The integral of a density, from particles that follow it: bridge sampling (Meng and Wong).

The particles are compared with fresh draws from a Student's t that is fitted to them. The estimate owes nothing to the
path by which they came, so it is free of the lag that builds up along that path, and is a check on it.
"""

import math

import numpy as np
from scipy import special

from seqbayes.arrays import Array, dot, quiet
from seqbayes.errors import SeqbayesError
from seqbayes.filters.particle.cloud import Cloud, relative_error
from seqbayes.filters.particle.still.metropolis import Chains
from seqbayes.filters.particle.still.target import LogDensity, Target
from seqbayes.filters.particle.thresholds import BRIDGE_DF, BRIDGE_ROUNDS, RIVAL_SCALES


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
        fresh = importance_draws(chains)[0]
    except SeqbayesError:  # the model need not make sense so far out
        return 0.0, math.inf
    kept = weights > 0
    own, weights = (chains.logs - _log_student(chains, chains.points))[kept], weights[kept] / weights.sum()
    estimate = float(np.median(own))
    for _ in range(BRIDGE_ROUNDS):
        from_own, from_fresh = special.expit(estimate - own), special.expit(fresh - estimate)
        estimate += float(np.log(from_fresh.mean() / dot(weights, from_own))) / 2  # a whole step can overshoot
    error = math.hypot(
        relative_error(from_own, weights, cloud.genealogy.ancestors[kept]),
        from_fresh.std() / from_fresh.mean() / math.sqrt(len(fresh)),
    )
    return (estimate, error) if math.isfinite(estimate + error) else (0.0, math.inf)


def importance_draws(chains: Chains, scale: float = 1.0, stretch: float = 1.0) -> tuple[Array, Array]:
    """Log importance weights and rows of draws from the Student's t, made wider; and wider still along one row each."""
    count, size = chains.points.shape
    points = _student(chains, size) * scale
    axes = _axes(chains)[np.arange(size) % count].T
    points += (stretch - 1) * axes * (axes * points).sum(axis=0)
    logs, rows = chains.evaluate(points)
    return np.fmax(logs - _log_student(chains, points, scale, stretch), -np.inf), rows


def draws_around(chains: Chains, centres: Array, size: int) -> tuple[Array, Array]:
    """As `importance_draws`, from a mixture: ever wider ones at the cloud, and one moved to each of these points."""
    parts = [(0.0, scale) for scale in RIVAL_SCALES] + [(centre[:, None], 1.0) for centre in centres.T]
    points = np.hstack([centre + scale * _student(chains, size // len(parts)) for centre, scale in parts])
    logs, rows = chains.evaluate(points)
    each = [_log_student(chains, points - centre, scale) for centre, scale in parts]
    return np.fmax(logs - special.logsumexp(each, axis=0) + math.log(len(parts)), -np.inf), rows


def _student(chains: Chains, size: int) -> Array:
    normals = chains.rng.standard_normal((len(chains.points), size))
    return normals * np.sqrt(BRIDGE_DF / chains.rng.chisquare(BRIDGE_DF, size))


def _axes(chains: Chains) -> Array:
    """For each row, the direction in which it rises fastest."""
    return np.asarray(chains.whitening.root / np.linalg.norm(chains.whitening.root, axis=1, keepdims=True))


def _log_student(chains: Chains, points: Array, scale: float = 1.0, stretch: float = 1.0) -> Array:
    power = (BRIDGE_DF + len(points)) / 2
    constant = math.lgamma(power) - math.lgamma(BRIDGE_DF / 2) - len(points) / 2 * math.log(BRIDGE_DF * math.pi)
    log_volume = np.linalg.slogdet(chains.whitening.root * scale)[1] + math.log(stretch)
    squares = np.square(points).sum(axis=0, keepdims=True)
    if stretch != 1:
        squares = squares - (1 - stretch**-2) * np.square(_axes(chains) @ points)
    logs = np.logaddexp.reduce(-power * np.log1p(squares / (BRIDGE_DF * scale**2))) - math.log(len(squares))
    return np.asarray(constant - log_volume + logs)
