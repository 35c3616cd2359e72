"""The beliefs that take any likelihood, and `prior`, which picks a belief."""

from collections.abc import Mapping
from typing import Any

from seqbayes import dist
from seqbayes.beliefs.arguments import in_order, read_priors
from seqbayes.beliefs.belief import Belief, belief_of
from seqbayes.dist import Distribution
from seqbayes.dist.base import require_distribution
from seqbayes.errors import AccuracyWarning, ModelError, raise_warnings, shorten, suggest
from seqbayes.filters.nested.particles import NestedParticles
from seqbayes.filters.particle import sizes
from seqbayes.filters.particle.filter import ParticleFilter
from seqbayes.filters.particle.still.filter import StillParticles
from seqbayes.filters.planner import Planner
from seqbayes.transitions import Process


def prior(priors: Mapping[str, Distribution | Process]) -> Belief:
    """The best belief for `{name: distribution}`. A prior may use the unknowns listed before it.

    >>> prior({"p": dist.Uniform(low=0, high=1)}).kind
    'beta'
    >>> prior({"mu": dist.Flat(), "sigma": dist.LogFlat()}).kind
    'normal-inverse-gamma'
    """
    start = Planner(read_priors(priors)).start()
    raise_warnings([AccuracyWarning(start.warning)] if start.warning else [])
    return belief_of(start)


class Grid(Belief):
    """One to three continuous unknowns, with any priors and any likelihood. It places itself, so it takes no bounds.

    >>> belief = Grid({"x": dist.Normal(mean=0, sd=1)}).update(dist.Normal(mean="x", sd=1).observe(100.0))
    >>> belief
    Grid(x_mean=50, x_sd=0.707107, log_evidence=-2501.27)
    """

    __slots__ = ()
    kind = "grid"

    def __init__(self, priors: Mapping[str, Distribution | Process]) -> None:
        self._begin(Planner(read_priors(priors), asked="grid").start())


class GaussianGrid(Grid):
    """Shorthand for the `Grid` of one unknown with a normal prior."""

    __slots__ = ()

    def __init__(self, mean: float, sd: float, *, name: str = "x") -> None:
        super().__init__({name: dist.Normal(mean=mean, sd=sd)})


class Particle(Belief):
    """Weighted random draws of any number of unknowns, continuous or discrete. The same seed gives the same result.

    `proposal` gives distributions to draw from in place of some priors, which is importance sampling.

    >>> belief = Particle({"x": dist.Normal(mean=0, sd=1)}).update(dist.Normal(mean="x", sd=1).observe(2))
    >>> round(belief.mean(), 1), belief.error < 0.05
    (1.0, True)
    """

    __slots__ = ()
    kind = "particle"
    _filter: ParticleFilter | NestedParticles

    def __init__(
        self,
        priors: Mapping[str, Distribution | Process],
        n: int = sizes.DEFAULT,
        seed: int = 0,
        proposal: Mapping[str, Distribution] | None = None,
    ) -> None:
        read = read_priors(priors)
        self._begin(StillParticles.start(read, n, seed, _read_proposal(proposal, read)))

    @property
    def ess(self) -> float:
        """The effective sample size: how many independent draws the particles are worth. Copies do not count."""
        return self._filter.ess


def _read_proposal(proposal: Any, priors: dict[str, Distribution]) -> dict[str, Distribution] | None:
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
    return in_order({**priors, **proposal}) if proposal else None
