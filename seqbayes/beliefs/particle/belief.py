"""The particle belief: which algorithm takes each step, and when to warn.

While nothing has moved, the posterior can be evaluated anywhere, so a sharp observation is tempered and copies are
parted by Metropolis steps. After a transition that density is no longer at hand, and this is a bootstrap filter.
"""

import contextlib
import math
from collections.abc import Mapping
from typing import Any, ClassVar

import attrs
import numpy as np

from seqbayes.arrays import Array, Numbers
from seqbayes.beliefs import marginals
from seqbayes.beliefs.belief import Belief, read_priors
from seqbayes.beliefs.marginals import Marginal
from seqbayes.beliefs.particle import doubts
from seqbayes.beliefs.particle.cloud import RESAMPLE_BELOW, Cloud
from seqbayes.beliefs.particle.drawing import Stream, moved
from seqbayes.beliefs.particle.layout import Layout
from seqbayes.beliefs.particle.scan import scan
from seqbayes.beliefs.particle.source import NeedsSampler, Scores, Source, draw_jointly, stacked
from seqbayes.beliefs.particle.tempering import absorb
from seqbayes.beliefs.steps import Steps, Stretch
from seqbayes.dist import Distribution
from seqbayes.dist.distribution import require_distribution
from seqbayes.dist.law import quiet
from seqbayes.errors import ModelError, UndefinedWarning, shorten, suggest, warn
from seqbayes.expr import Call, Expr, Label, Labels, Name, Value, as_numbers, evaluate, explain_nan
from seqbayes.likelihoods import Likelihood
from seqbayes.transitions import Move

MAX_PARTICLES = 10_000_000
MAX_NUMBERS = 50_000_000  # particles times unknowns: 400 MB for one copy of the cloud

MOST_RETRIES = 256
"""How many times as many particles a move may be redrawn with, when an observation leaves too few."""


@attrs.frozen(init=False, eq=False, repr=False)
class Particle(Belief):
    """Weighted random draws of any number of unknowns, continuous or discrete. The same seed gives the same result.

    `proposal` gives distributions to draw from in place of some priors, which is importance sampling.

    >>> from seqbayes import dist
    >>> belief = Particle({"x": dist.Normal(mean=0, sd=1)}).update(dist.Normal(mean="x", sd=1).observe(2))
    >>> round(belief.mean(), 1), belief.error < 0.05
    (1.0, True)
    """

    kind: ClassVar[str] = "particle"

    _layout: Layout
    _cloud: Cloud
    _key: int
    _counter: int
    _source: Source | None
    """The density that the particles are drawn from, until they move."""
    _before: tuple[Cloud, Move] | None
    """The latest move and the cloud that it started from, until something is observed."""
    _limit: float
    """The concentration of the weights at which still particles are refreshed."""
    _improper: bool
    _owed: float
    """How many more observations an improper prior needs before it can be a distribution."""
    _doubt: str | None
    """A warning about the first draws."""

    def __init__(
        self,
        priors: Mapping[str, Distribution],
        n: int = 4000,
        seed: int = 0,
        proposal: Mapping[str, Distribution] | None = None,
    ) -> None:
        priors = read_priors(priors)
        layout, size = Layout.of(priors), _read_size(n, len(priors))
        source = Source(layout, priors, _read_proposal(proposal, priors))
        stream = Stream(_read_seed(seed), 0, size)
        cloud = Cloud.of(draw_jointly(source.proposal or priors, layout, stream))
        improper, doubt = sum(not prior.proper for prior in priors.values()), None
        if source.proposal:
            cloud = _importance_weighted(source, source.proposal, cloud)
            doubt = None if improper else doubts.about_proposal(cloud)
            cloud = attrs.evolve(cloud, log_evidence=0.0)
        limit = (1 / size if improper else cloud.concentration) / RESAMPLE_BELOW
        self._set(_layout=layout, _cloud=cloud, _key=stream.key, _counter=stream.counter, _source=source, _before=None)
        self._set(_limit=limit, _improper=bool(improper), _owed=float(improper), _doubt=doubt)
        if doubt:
            warn(doubt)

    @property
    def unknowns(self) -> tuple[str, ...]:
        return self._layout.names

    @property
    def log_evidence(self) -> float:
        return math.nan if self._improper else self._cloud.log_evidence

    @property
    def error(self) -> float:
        """One standard error of `log_evidence`, estimated from this run alone."""
        return float(self._cloud.error(self._cloud.concentration))

    @property
    def ess(self) -> float:
        """The effective sample size: how many independent draws the particles are worth. Copies do not count."""
        return min(len(self._cloud), 1 / self._cloud.concentration, self._cloud.lineage.independent)

    @property
    def warning(self) -> str | None:
        return self._doubt or doubts.about_lineage(self._cloud, self.unknowns, still=self._source is not None)

    @property
    def _states(self) -> dict[str, tuple[Label, ...]]:
        return self._layout.states

    @property
    def _rows(self) -> Array:
        return self._source.unknowns_at(self._cloud.rows) if self._source else self._cloud.rows

    def _stream(self) -> Stream:
        return Stream(self._key, self._counter, len(self._cloud))

    def _update(self, likelihood: Likelihood) -> "Particle":
        stream, source, size = self._stream(), self._source, len(self._cloud)
        cloud = self._cloud.weighed(likelihood.log_value(self._layout.scope(self._rows)))
        if self._before and (cloud is None or cloud.concentration * doubts.retry_below(size) > 1):
            cloud = self._retried(*self._before, likelihood, cloud, stream)
        elif cloud and not source and cloud.is_uneven:
            cloud = cloud.surveyed(doubts.collapse_below(size))
        if cloud is None:
            raise doubts.impossible(likelihood, self._layout.scope(self._rows))
        owed = max(0.0, self._owed - float(likelihood.weights.sum())) if self._owed else 0.0
        limit = self._limit
        if source and cloud.concentration > limit and not owed:
            cloud = absorb(source, self._cloud, likelihood, stream, doubts.collapse_below(size))
            source, limit = attrs.evolve(source, proposal=None), 1 / (size * RESAMPLE_BELOW)
        source = source and attrs.evolve(source, history=source.history.add(likelihood))
        return self._replace(
            _cloud=cloud, _source=source, _counter=stream.counter, _before=None, _owed=owed, _limit=limit
        )

    def _retried(
        self, start: Cloud, move: Move, likelihood: Likelihood, failed: Cloud | None, stream: Stream
    ) -> Cloud | None:
        """Make the latest move again with many more particles, and keep the usual number of those that fit."""
        size = len(start)
        wanted = 2 * doubts.retry_below(size) * failed.concentration if failed else math.inf
        most = 4 if start.lineage.collapsed else min(MOST_RETRIES, MAX_NUMBERS // 20 // start.rows.size)
        stream.size = size * max(1, math.ceil(min(wanted, most)))
        many = _advanced(start.resampled(stream.fraction(), stream.size), move, self._layout, stream)
        cloud = many.weighed(likelihood.log_value(self._layout.scope(many.rows))) or failed
        return cloud and cloud.surveyed(doubts.collapse_below(size)).resampled(stream.fraction(), size)

    def _predict(self, move: Move) -> "Particle":
        if self._owed:
            raise ModelError("an improper belief cannot move. Observe something first, or give proper priors.")
        stream, source, cloud = self._stream(), self._source, self._cloud
        if source and not (source.history.newest or source.opening or source.proposal):
            with contextlib.suppress(NeedsSampler):
                scores = Scores([], stream)
                _finite(stacked(moved(move, self._layout, cloud.rows, scores), len(cloud)), move)
                opened = attrs.evolve(cloud, rows=np.vstack([cloud.rows, *scores.rows]))
                return self._replace(_cloud=opened, _source=attrs.evolve(source, opening=move), _counter=stream.counter)
        start = attrs.evolve(cloud, rows=self._rows) if source else cloud
        cloud = _advanced(start.resampled(stream.fraction()) if start.is_uneven else start, move, self._layout, stream)
        return self._replace(_cloud=cloud, _source=None, _before=(start, move), _counter=stream.counter)

    def _weighted_scope(self) -> tuple[dict[str, Value], Array]:
        """The particles that have any weight."""
        if self._owed:
            warn(doubts.IMPROPER, UndefinedWarning)
        rows, weights = self._rows, self._cloud.weights
        if not weights.all():
            rows, weights = rows[:, weights > 0], weights[weights > 0]
        return self._layout.scope(rows), weights / weights.sum()

    def _marginal(self, quantity: Expr) -> Marginal:
        scope, weights = self._weighted_scope()
        return marginals.of_points(_values(quantity, scope, len(weights)), weights, self._is_discrete(quantity))

    def _is_discrete(self, quantity: Expr) -> bool:
        if isinstance(quantity, Name):
            return self._layout.is_discrete(quantity.name)
        if not isinstance(quantity, Call) or quantity.function in (
            "<",
            "<=",
            ">",
            ">=",
            "==",
            "!=",
            "and",
            "or",
            "not",
        ):
            return True
        return all(map(self._is_discrete, quantity.arguments[quantity.function == "if" :]))

    def _predictive(self, distribution: Distribution) -> Marginal:
        return marginals.of_mixed_laws(distribution, *self._weighted_scope())

    def _prob(self, condition: Expr) -> float:
        scope, weights = self._weighted_scope()
        return min(1.0, float(weights @ _numbers(condition, scope, len(weights))))

    def _corr(self, a: Expr, b: Expr) -> float:
        scope, weights = self._weighted_scope()
        x, y = (values - values[0] for values in (_numbers(each, scope, len(weights)) for each in (a, b)))
        x, y = x - weights @ x, y - weights @ y
        if not (scale := math.sqrt(weights @ (x * x)) * math.sqrt(weights @ (y * y))):
            warn(f"{shorten(a)} and {shorten(b)} have no correlation, since one does not vary.", UndefinedWarning)
            return math.nan
        return float(np.clip(weights @ (x * y) / scale, -1, 1))

    def _sample(self, n: int, rng: np.random.Generator) -> dict[str, Value]:
        scope, weights = self._weighted_scope()
        chosen = rng.choice(len(weights), n, p=weights)
        return {name: values[chosen] for name, values in scope.items()}

    @quiet
    def _summary(self) -> dict[str, float]:
        columns = self._layout.summaries(self._rows, self._cloud.weights[None])
        moments = {name: math.nan if self._owed else float(column[0]) for name, column in columns.items()}
        return moments | self._evidence_columns(self._cloud.log_evidence, self.error)

    def _evidence_columns(self, log_evidence: Numbers, error: Numbers) -> dict[str, Numbers]:
        return {"log_evidence": log_evidence * math.nan if self._improper else log_evidence, "error": error}

    def _scan(self, steps: Steps) -> Stretch | None:
        return scan(self, steps)


def _advanced(cloud: Cloud, move: Move, layout: Layout, stream: Stream) -> Cloud:
    return attrs.evolve(cloud, rows=_finite(stacked(moved(move, layout, cloud.rows, stream), len(cloud)), move))


def _finite(rows: Array, move: Move) -> Array:
    if not np.isfinite(rows).all():
        steps = shorten(", ".join(map(str, dict.fromkeys(move.transitions.values()))))
        raise ModelError(f"{steps} takes an unknown to infinity, or to what is not a number. Check its parameters.")
    return rows


def _values(quantity: Expr, scope: dict[str, Value], size: int) -> Value:
    """A quantity's value at each particle: numbers, or labels."""
    value = evaluate(quantity, scope)
    if isinstance(value, str):
        value = Labels(np.array(0), (value,))
    if np.any(value.codes < 0 if isinstance(value, Labels) else np.isnan(value)):
        raise ModelError(explain_nan(quantity, scope))
    if isinstance(value, Labels):
        return Labels(np.broadcast_to(value.codes, size), value.levels)
    return np.broadcast_to(np.asarray(value, float), size)


def _numbers(quantity: Expr, scope: dict[str, Value], size: int) -> Array:
    numbers: Array = as_numbers(_values(quantity, scope, size))
    if np.isnan(numbers).any():
        raise ModelError(f'"{shorten(quantity)}" is text, not a number. Compare it with a state, as in "x == \'a\'".')
    return numbers


def _is_whole(value: Any) -> bool:
    return isinstance(value, int | np.integer) or (isinstance(value, float) and value.is_integer())


def _read_size(n: Any, unknowns: int) -> int:
    if not _is_whole(n) or n < 2:
        raise ModelError(f"the number of particles is {shorten(n)}. Give a whole number, 2 or more, such as 4000.")
    if n > (most := min(MAX_PARTICLES, MAX_NUMBERS // unknowns)):
        raise ModelError(f"the number of particles is {shorten(n)}; the limit for this model is {most:,}. Use fewer.")
    return int(n)


def _read_seed(seed: Any) -> int:
    """A key in which near seeds have nothing in common."""
    if not _is_whole(seed) or seed < 0:
        raise ModelError(f"the seed is {shorten(seed)}. Give a whole number, 0 or more.")
    return int(np.random.SeedSequence(int(seed)).generate_state(1, np.uint64)[0])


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
    whole = read_priors({**priors, **proposal})
    for name, distribution in whole.items():
        if not distribution.proper:
            raise ModelError(
                f'particles cannot be drawn from {distribution}, the improper prior of "{name}". '
                f"Give a proper prior, or proposal={{{name!r}: distribution}} to draw from, or use a Grid."
            )
    return whole if proposal else None


def _importance_weighted(source: Source, proposal: dict[str, Distribution], cloud: Cloud) -> Cloud:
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
