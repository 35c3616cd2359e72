"""Check what a particle belief is made from, and weigh draws from a proposal."""

from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from seqbayes.beliefs.belief import read_priors
from seqbayes.dist import Distribution
from seqbayes.dist.distribution import require_distribution
from seqbayes.errors import ModelError, shorten, suggest
from seqbayes.filters.particle.cloud import Cloud
from seqbayes.filters.particle.still.target import Source

MAX_PARTICLES = 10_000_000
MAX_NUMBERS = 50_000_000  # particles times unknowns: 400 MB for one copy of the cloud


def _is_whole(value: Any) -> bool:
    return isinstance(value, int | np.integer) or (isinstance(value, float) and value.is_integer())


def read_size(n: Any, unknowns: int) -> int:
    if not _is_whole(n) or n < 2:
        raise ModelError(f"the number of particles is {shorten(n)}. Give a whole number, 2 or more, such as 4000.")
    if n > (most := min(MAX_PARTICLES, MAX_NUMBERS // unknowns)):
        raise ModelError(f"the number of particles is {shorten(n)}; the limit for this model is {most:,}. Use fewer.")
    return int(n)


def read_seed(seed: Any) -> int:
    """A key in which near seeds have nothing in common."""
    if not _is_whole(seed) or seed < 0:
        raise ModelError(f"the seed is {shorten(seed)}. Give a whole number, 0 or more.")
    return int(np.random.SeedSequence(int(seed)).generate_state(1, np.uint64)[0])


def read_proposal(proposal: Any, priors: dict[str, Distribution]) -> dict[str, Distribution] | None:
    """What to draw each unknown from, if that is not always its prior."""
    if not isinstance(proposal := {} if proposal is None else proposal, Mapping):
        raise ModelError(f"the proposal is {shorten(repr(proposal))}. Give {{name: distribution}}.")
    for name, given in proposal.items():
        if name not in priors:
            raise ModelError(f'the proposal names "{shorten(name)}", which is not an unknown. {suggest(name, priors)}')
        require_distribution(given, f'the proposal for "{name}"').require_proper("be a proposal")
        if given.discrete != priors[name].discrete:
            kind = "discrete" if priors[name].discrete else "continuous"
            raise ModelError(f'the prior of "{name}" is {kind}, but its proposal is not. Give a {kind} one.')
    whole = read_priors({**priors, **proposal})
    for name, distribution in whole.items():
        if not distribution.proper:
            raise ModelError(
                f'particles cannot be drawn from {distribution}, the improper prior of "{name}". '
                f"Give a proper prior, or proposal={{{name!r}: distribution}} to draw from, or use a Grid."
            )
    return whole if proposal else None


def importance_weighted(source: Source, proposal: dict[str, Distribution], cloud: Cloud) -> Cloud:
    """Draws from the proposal, weighted to stand for the priors. An impossible draw becomes a weightless copy."""
    possible = np.ones(len(cloud), bool)
    for count, (name, prior) in enumerate(source.priors.items(), 1):
        alive = np.flatnonzero(possible)
        scope = {
            known: source.layout.value(known, row[alive])
            for known, row in zip(source.priors, cloud.rows[:count], strict=False)
        }
        possible[alive] = np.isfinite(prior.log_density(scope[name], scope))
        if not possible.any():
            raise ModelError(f'no draw from the proposal is possible under the prior of "{name}". Make them overlap.')
    spare = cloud.rows[:, [np.argmax(possible)]]
    log_prior, rows = source.log_joint(source.priors, cloud.rows, spare)
    weighed = attrs.evolve(cloud, rows=rows).weighed(log_prior - source.log_joint(proposal, rows, rows)[0])
    assert weighed is not None
    return weighed
