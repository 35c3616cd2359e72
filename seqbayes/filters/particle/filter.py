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

from seqbayes import marginals
from seqbayes.arrays import Array, Numbers, quiet
from seqbayes.beliefs.belief import Belief, read_priors
from seqbayes.dist import Distribution
from seqbayes.dist.observed import Observed
from seqbayes.errors import ModelError, UndefinedWarning, shorten, warn
from seqbayes.expr import Call, Expr, Label, Labels, Name, Value, as_numbers, evaluate, explain_nan
from seqbayes.filters.particle import doubts, sizes, tails
from seqbayes.filters.particle.arguments import importance_weighted, read_proposal, read_seed, read_size
from seqbayes.filters.particle.cloud import RESAMPLE_BELOW, Cloud
from seqbayes.filters.particle.drawing import Stream, moved
from seqbayes.filters.particle.layout import Layout
from seqbayes.filters.particle.scan import scan
from seqbayes.filters.particle.still.probes import Scouts
from seqbayes.filters.particle.still.target import NeedsSampler, Scores, Source, draw_jointly, stacked
from seqbayes.filters.particle.still.tempering import absorb, enlarged
from seqbayes.filters.steps import Steps, Stretch
from seqbayes.likelihoods import Likelihood
from seqbayes.marginals import Marginal
from seqbayes.marginals.mixtures import MixedLaws
from seqbayes.marginals.points import Points
from seqbayes.transitions import Move

MOST_RETRIES = 256
"""How many times as many particles a move may be redrawn with, when an observation leaves too few."""

RETRY_NUMBERS = 2_500_000  # but no more particles times unknowns than this, which takes a fraction of a second
TAIL_DISCOUNT = 0.6  # such an observation favours the cloud's thin edge, whose worth a survey overrates

_CONDITIONS = "<", "<=", ">", ">=", "==", "!=", "and", "or", "not"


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
    _asked: int
    _least: int
    """The size that the cloud never falls under: the one asked for, or more once it has met a `Jump`."""
    _key: int
    _counter: int
    _source: Source | None
    """The density that the particles are drawn from, until they move."""
    _scouts: Scouts | None
    """From the first observation until the particles move."""
    _before: tuple[Cloud, Move] | None
    """The latest move and the cloud that it started from, until something is observed."""
    _limit: float
    """The concentration of the weights at which still particles are refreshed."""
    _improper: bool
    _owed: float
    """How many more observations an improper prior needs before it can be a distribution."""
    _orders: dict[str, int]
    """The unknowns that have no variance (1), or no mean either (0)."""
    _doubt: str | None
    """A warning about the first draws."""

    def __init__(
        self,
        priors: Mapping[str, Distribution],
        n: int = sizes.DEFAULT,
        seed: int = 0,
        proposal: Mapping[str, Distribution] | None = None,
    ) -> None:
        priors = read_priors(priors)
        layout, size = Layout.of(priors), read_size(n, len(priors))
        source = Source(layout, priors, read_proposal(proposal, priors))
        stream = Stream(read_seed(seed), 0, size)
        cloud = Cloud.of(draw_jointly(source.proposal or priors, layout, stream))
        improper, doubt = sum(not prior.proper for prior in priors.values()), None
        if source.proposal:
            cloud = importance_weighted(source, source.proposal, cloud)
            doubt = None if improper else doubts.about_proposal(cloud)
            cloud = attrs.evolve(cloud, log_evidence=0.0)
        orders = tails.prior_orders(priors, layout, cloud.rows)
        layout = attrs.evolve(layout, heavy=tuple(orders))
        source = attrs.evolve(source, layout=layout)
        limit = (1 / size if improper else cloud.concentration) / RESAMPLE_BELOW
        if not source.proposal and tails.are_long(cloud, layout):
            limit = 0.0  # the first observation will then post guards in them
        self._set(_layout=layout, _cloud=cloud, _key=stream.key, _counter=stream.counter, _source=source, _before=None)
        self._set(_limit=limit, _improper=bool(improper), _owed=float(improper), _doubt=doubt)
        self._set(_asked=size, _least=size, _scouts=None, _orders=orders)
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
        return min(self._asked, 1 / self._cloud.concentration, self._cloud.lineage.independent)

    @property
    def warning(self) -> str | None:
        return self._doubt or doubts.about_lineage(
            self._cloud, self.unknowns, self._least, still=self._source is not None
        )

    @property
    def _states(self) -> dict[str, tuple[Label, ...]]:
        return self._layout.states

    @property
    def _rows(self) -> Array:
        return self._source.unknowns_at(self._cloud.rows) if self._source else self._cloud.rows

    def _stream(self) -> Stream:
        return Stream(self._key, self._counter, len(self._cloud))

    def _update(self, likelihood: Likelihood) -> "Particle":
        source, start = self._source, self._cloud.without_dead()
        scope = source.scope(start.rows) if source else self._layout.scope(start.rows)
        stream, cloud = self._stream(), start.weighed(likelihood.log_value(scope))
        if self._before and (cloud is None or cloud.concentration * doubts.retry_below(len(start)) > 1):
            cloud = self._retried(*self._before, likelihood, cloud, stream)
        elif cloud and not source and (cloud.is_uneven or len(cloud) > self._least):
            cloud = cloud.surveyed(self._layout, doubts.collapse_below(len(cloud)))
        if cloud is None:
            raise doubts.impossible(likelihood, scope)
        if source:
            return self._still_given(likelihood, source, start, cloud, stream)
        return self._following(stream, _cloud=cloud, _before=None)

    def _still_given(
        self, likelihood: Likelihood, source: Source, start: Cloud, cloud: Cloud, stream: Stream
    ) -> "Particle":
        """From the cloud before the likelihood and after it: temper if that was too sharp, and consult the scouts."""
        following, limit = source.given(likelihood), self._limit
        # A function may stand for any number of observations.
        if self._owed and isinstance(likelihood, Observed) and (owed := self._owed - likelihood.weights.sum()) > 0:
            return self._following(stream, _cloud=cloud, _source=following, _owed=float(owed))
        scouts = None
        if cloud.concentration > limit:
            cloud = absorb(source := source.folded(), start, likelihood, stream)
            following = attrs.evolve(source, proposal=None).given(likelihood).folded()
            limit = 1 / (len(cloud) * RESAMPLE_BELOW)
        elif self._scouts:
            scouts = self._scouts.after(likelihood, source, start, cloud)
        about_to_move = source.opening and not source.history.newest
        if scouts.are_ahead if scouts else not about_to_move:
            climb = scouts is not None and not cloud.lineage.collapsed
            scouts = Scouts.sent(following, cloud, stream.generator(), climb=climb)
            cloud = cloud.as_collapsed() if scouts.are_ahead else cloud
        return self._following(stream, _cloud=cloud, _source=following, _scouts=scouts, _owed=0.0, _limit=limit)

    def _following(self, stream: Stream, **changes: Any) -> "Particle":
        belief = self._replace(_counter=stream.counter, **changes)
        if not self._orders or belief._owed:
            return belief
        return belief._replace(_orders=tails.revised(self._orders, self._layout, belief._rows, belief._cloud.weights))

    def _retried(
        self, start: Cloud, move: Move, likelihood: Likelihood, failed: Cloud | None, stream: Stream
    ) -> Cloud | None:
        """Make the latest move again with many more particles, and keep some of those that fit."""
        size = len(start)
        wanted = 2 * doubts.retry_below(size) * failed.concentration * len(failed) / size if failed else math.inf
        most = 4 if start.lineage.collapsed else min(MOST_RETRIES, RETRY_NUMBERS // start.rows.size)
        many = start.resampled(stream.fraction(), size * max(1, math.ceil(min(wanted, most))))
        many = _advanced(many, move, self._layout, stream)
        cloud = many.weighed(likelihood.log_value(self._layout.scope(many.rows))) or failed
        if cloud is None:
            return None
        cloud = cloud.surveyed(self._layout, doubts.collapse_below(size))
        lineage = attrs.evolve(cloud.lineage, independent=cloud.lineage.independent * TAIL_DISCOUNT)
        cloud = attrs.evolve(cloud, lineage=lineage)
        return cloud.resampled(stream.fraction(), sizes.next_size(cloud, self._least, size))

    def _predict(self, move: Move) -> "Particle":
        if self._owed:
            raise ModelError("an improper belief cannot move. Observe something first, or give proper priors.")
        stream, source, cloud = self._stream(), self._source, self._cloud.without_dead()
        if source and not (source.history.newest or source.opening or source.proposal):
            with contextlib.suppress(NeedsSampler):
                scores = Scores([], stream)
                _finite(stacked(moved(move, self._layout, cloud.rows, scores), len(cloud)), move)
                opened = attrs.evolve(cloud, rows=np.vstack([cloud.rows, *scores.rows]))
                return self._following(stream, _cloud=opened, _source=attrs.evolve(source, opening=move))
        least = sizes.least_for(move, self._least, len(self.unknowns))
        if source and least > len(cloud):
            stream.size = least
            cloud = enlarged(source, cloud, stream)
        cloud = start = attrs.evolve(cloud, rows=source.unknowns_at(cloud.rows)) if source else cloud
        if start.is_uneven or least > len(start):
            cloud = start.resampled(stream.fraction(), sizes.next_size(start, least, len(start)))
        cloud = _advanced(cloud, move, self._layout, stream)
        return self._following(stream, _cloud=cloud, _least=least, _source=None, _scouts=None, _before=(start, move))

    def _weighted_scope(self) -> tuple[dict[str, Value], Array]:
        """The particles that have any weight."""
        rows, weights = self._rows, self._cloud.weights
        if not weights.all():
            rows, weights = rows[:, weights > 0], weights[weights > 0]
        return self._layout.scope(rows), weights / weights.sum()

    def _marginal(self, quantity: Expr) -> Marginal:
        if self._owed:
            return marginals.undefined(doubts.IMPROPER)
        scope, weights = self._weighted_scope()
        values, discrete = _values(quantity, scope, len(weights)), self._is_discrete(quantity)
        if not (discrete or quantity.names.isdisjoint(self._orders)):
            values = _numbers(quantity, scope, len(weights))
            order = self._orders[quantity.name] if isinstance(quantity, Name) else tails.order_of(values, weights)
            if order < 2:
                return tails.HeavyPoints(values, weights, order)
        marginal = marginals.of_points(values, weights, discrete)
        if isinstance(marginal, Points) and not discrete and tails.may_have_pole(quantity):
            return tails.WatchedPoints(*marginal._given, discrete=False)
        return marginal

    def _is_discrete(self, quantity: Expr) -> bool:
        if isinstance(quantity, Name):
            return self._layout.is_discrete(quantity.name)
        if not isinstance(quantity, Call) or quantity.function in _CONDITIONS:
            return True
        return all(map(self._is_discrete, quantity.arguments[quantity.function == "if" :]))

    def _predictive(self, distribution: Distribution) -> Marginal:
        if self._owed:
            return marginals.undefined(doubts.IMPROPER)
        smooth = not any(map(self._layout.is_discrete, distribution.names))  # a rare state is not a heavy tail
        return marginals.of_mixed_laws(
            distribution, *self._weighted_scope(), tails.WatchedLaws if smooth else MixedLaws
        )

    def _prob(self, condition: Expr) -> float:
        if self._owed:
            return self._marginal(condition).mean()
        scope, weights = self._weighted_scope()
        return min(1.0, float(weights @ _numbers(condition, scope, len(weights))))

    def _corr(self, a: Expr, b: Expr) -> float:
        if self._owed:
            return self._marginal(a).mean()
        scope, weights = self._weighted_scope()
        x, y = (values - values[0] for values in (_numbers(each, scope, len(weights)) for each in (a, b)))
        x, y = x - weights @ x, y - weights @ y
        if not (scale := math.sqrt(weights @ (x * x)) * math.sqrt(weights @ (y * y))):
            warn(f"{shorten(a)} and {shorten(b)} have no correlation, since one does not vary.", UndefinedWarning)
            return math.nan
        return float(np.clip(weights @ (x * y) / scale, -1, 1))

    def _sample(self, n: int, rng: np.random.Generator) -> dict[str, Value]:
        if self._owed:
            raise ModelError(doubts.IMPROPER)
        scope, weights = self._weighted_scope()
        chosen = rng.choice(len(weights), n, p=weights)
        return {name: values[chosen] for name, values in scope.items()}

    @property
    def _priors(self) -> Mapping[str, Distribution]:
        return self._source.priors if self._source and self._source.opening is None else {}

    @quiet
    def _summary(self) -> dict[str, float]:
        columns = self._layout.summaries(self._rows, self._cloud.weights[None])
        moments = {name: math.nan if self._owed else float(column[0]) for name, column in columns.items()}
        for name, order in self._orders.items():
            moments |= dict.fromkeys([f"{name}_mean", f"{name}_sd"][order:], math.nan)
        return moments | self._evidence_columns(self._cloud.log_evidence, self.error)

    def _evidence_columns(self, log_evidence: Numbers, error: Numbers) -> dict[str, Numbers]:
        return {"log_evidence": log_evidence * math.nan if self._improper else log_evidence, "error": error}

    def _scan(self, steps: Steps) -> Stretch | None:
        return scan(self, steps)


def _advanced(cloud: Cloud, move: Move, layout: Layout, stream: Stream) -> Cloud:
    stream.size = len(cloud)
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
