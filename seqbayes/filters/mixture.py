"""Rival models. Each keeps its own belief, and its probability is its prior weight times its evidence.

No weight is ever updated: the members carry their evidence, so a model at 1e-400 can come back. A query is put to
each member with `model` set to that member's name, and the answers are averaged.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import attrs
import numpy as np

from seqbayes import marginals
from seqbayes.arrays import Array, log_sum_exp
from seqbayes.beliefs.belief import AnyTransition, Belief, check_states, read_gap, read_prediction
from seqbayes.dist import Distribution
from seqbayes.dist.categorical import TableLaw
from seqbayes.dist.distribution import require_distribution
from seqbayes.dist.observed import Observed
from seqbayes.errors import ImpossibleObservationError, ModelError, SeqbayesError, UndefinedWarning, suggest, warn
from seqbayes.expr import Expr, Label, Labels, Value, as_expr, check_functions, evaluate, label_key, label_text, pack
from seqbayes.filters.rivals import (
    MODEL,
    averaged_columns,
    in_model,
    pooled_states,
    read_log_weights,
    read_models,
    require_comparable,
)
from seqbayes.likelihoods import Likelihood
from seqbayes.marginals import Marginal
from seqbayes.transitions import Move

Answer = TypeVar("Answer")

_NEGLIGIBLE = math.log(1e-9)  # a doubtful model this unlikely spoils no answer, even if its evidence is far out


@attrs.frozen(init=False, eq=False, repr=False)
class Mixture(Belief):
    """Rival models, weighted by their evidence. The unknown `model` names them.

    A step is one for all the models, or `{model: step}`. The `weights` are the prior ones: equal unless given.

    >>> from seqbayes import Beta, dist
    >>> coins = Mixture({"fair": Beta(100, 100), "bent": Beta(1, 1)})
    >>> round(coins.update(dist.Binomial(n=10, p="x").observe(9)).prob("model == 'bent'"), 3)
    0.891
    """

    kind: ClassVar[str] = "mixture"

    _members: dict[str, Belief]
    _log_priors: dict[str, float]
    """`-inf` for a model that an observation has ruled out. Its belief stays as it was then."""

    def __init__(self, models: Mapping[str, Belief], weights: Mapping[str, float] | Sequence[float] | None = None):
        members = read_models(models)
        log_priors = read_log_weights(weights, tuple(members))
        self._set(_members=members, _log_priors=log_priors, _seen=require_comparable(members))

    @property
    def unknowns(self) -> tuple[str, ...]:
        """`model`, and the unknowns that every model has."""
        first, *others = self._members.values()
        return MODEL, *(name for name in first.unknowns if all(name in other.unknowns for other in others))

    @property
    def _live(self) -> dict[str, Belief]:
        return {name: member for name, member in self._members.items() if self._log_priors[name] > -math.inf}

    @property
    def _log_joint(self) -> Array:
        return np.array([self._log_priors[name] + member.log_evidence for name, member in self._live.items()])

    @property
    def _weights(self) -> Array:
        """The probability of each live model."""
        weights = np.exp((logs := self._log_joint) - logs.max())
        return np.asarray(weights / weights.sum())

    @property
    def log_evidence(self) -> float:
        return float(log_sum_exp(self._log_joint))

    @property
    def error(self) -> float:
        pairs = zip(self._weights, self._live.values(), strict=True)
        return float(sum(weight * member.error for weight, member in pairs if weight))

    @property
    def warning(self) -> str | None:
        for (name, member), log_weight in zip(self._live.items(), self._log_joint - self.log_evidence, strict=True):
            if member.warning and not log_weight + 4 * member.error < _NEGLIGIBLE:
                return f'model "{name}": {member.warning}'
        return None

    @property
    def _states(self) -> dict[str, tuple[Label, ...]]:
        return {MODEL: tuple(self._members)} | pooled_states(self._members)

    # The steps.

    def update(self, likelihood: Any) -> Belief:
        """As for any belief, or with `{model: likelihood}`. A model that cannot explain the data drops out."""
        if isinstance(likelihood, list | tuple):
            belief = self
            for each in likelihood:
                belief = belief._observing(each)
            return self._announce(belief)
        return self._announce(self._observing(likelihood))

    def _observing(self, given: Any) -> "Mixture":
        of_states = isinstance(given, Mapping) and all(isinstance(p, float | int | np.number) for p in given.values())
        steps = dict.fromkeys(self._members, given) if of_states else self._for_each(given)
        lists = {name: step if isinstance(step, list | tuple) else [step] for name, step in steps.items()}

        def step(name: str, member: Belief) -> Belief:
            for each in lists[name]:
                likelihood = each if isinstance(each, Likelihood) else member._read_likelihood(each)
                member = member._updated(in_model(likelihood, name))
            if all(isinstance(each, Observed) for each in lists[name]):
                return member
            # A function does not show what it observed, so it is taken to stand for what the other models saw.
            shown = (each for each in lists.values() if all(isinstance(one, Observed) for one in each))
            return member._having_seen(self._seen + sum(one.checksum() for one in next(shown, ())))

        return self._each(step)

    def predict(self, transition: AnyTransition | Mapping[str, Any], dt: float = 1) -> Belief:
        """As for any belief, or with `{model: transition}`. Models that are not named stay still."""
        gap, steps = read_gap(dt), self._transitions(transition)

        def step(name: str, member: Belief) -> Belief:
            return member if steps[name] is None else member._moved(Move.read(steps[name], member.unknowns, gap))

        return self._announce(self._each(step))

    def _transitions(self, given: Any) -> dict[str, Any]:
        """`{model: transition}`, with None for those that stay still."""
        if not isinstance(given, Mapping):
            return dict.fromkeys(self._members, given)
        if MODEL in given and MODEL not in self._members:
            raise ModelError("which model is true cannot change. For switching, give a Particle a discrete unknown.")
        if self._members.keys().isdisjoint(map(label_text, given)):
            return dict.fromkeys(self._members, given)
        return self._for_each(dict.fromkeys(self._members) | dict(given))

    def _each(self, step: Callable[[str, Belief], Belief]) -> "Mixture":
        """Apply a step to every live model, and check that they can still be compared."""
        moved, ruled_out = {}, {}
        for name, member in self._live.items():
            try:
                moved[name] = _blaming(name, step, name, member)
            except ImpossibleObservationError as error:
                ruled_out[name] = error
        if not moved:
            raise next(reversed(ruled_out.values()))
        log_priors = self._log_priors | dict.fromkeys(ruled_out, -math.inf)
        return self._replace(_members=self._members | moved, _log_priors=log_priors, _seen=require_comparable(moved))

    def _updated(self, likelihood: Likelihood) -> Belief:
        return self._observing(likelihood)

    def _update(self, likelihood: Likelihood) -> Belief:
        return self._observing(likelihood)

    def _predict(self, move: Move) -> Belief:
        return self._each(lambda _, m: m._moved(Move.read(move.transitions, m.unknowns, move.dt, move.covariates)))

    def _for_each(self, given: Any) -> dict[str, Any]:
        """`{model: target}`, from that or from one target for all."""
        if not isinstance(given, Mapping):
            return dict.fromkeys(self._members, given)
        names = {label_key(name): name for name in self._members}
        for stray in (key for key in given if label_key(key) not in names):
            raise ModelError(f'"{stray}" is not one of the models. {suggest(stray, self._members)}')
        targets = {names[label_key(key)]: target for key, target in given.items()}
        for name in (name for name in self._live if name not in targets):
            raise ModelError(f'the model "{name}" is left out. Rivals must all answer for the same data: give it one.')
        return targets

    # The queries.

    def marginal(self, quantity: str | None = None) -> Marginal:
        return super().marginal(self.unknowns[1] if quantity is None and len(self.unknowns) == 2 else quantity)

    def predictive(self, distribution: Any, /, **covariates: float | str) -> Marginal:
        """The next observation, averaged over the models: from one distribution, or from `{model: distribution}`."""
        given = {
            k: require_distribution(v, "the argument of predictive") for k, v in self._for_each(distribution).items()
        }
        used = frozenset[str]().union(*(target.names for target in given.values()))
        for stray in sorted(covariates.keys() - used):
            raise ModelError(f'no model uses the covariate "{stray}". {suggest(stray, sorted(used))}')

        def read(name: str, member: Belief) -> Distribution:
            own = in_model(given[name], name)
            return read_prediction(own, {k: v for k, v in covariates.items() if k in own.names}, member.unknowns)

        return self._predictive({name: _blaming(name, read, name, member) for name, member in self._live.items()})

    def _read_quantity(self, quantity: Any) -> Expr:
        """Any model's unknown may be named, as in `model == 'a' and k > 1`."""
        expr = check_functions(as_expr(quantity))
        if not expr.names <= {MODEL, *(name for member in self._members.values() for name in member.unknowns)}:
            return super()._read_quantity(expr)
        check_states(expr, self._states)
        return expr

    def _ask(self, target: Any, ask: Callable[[Belief, Any], Answer]) -> list[Answer]:
        """Each live model's answer about its own form of the target."""
        targets = self._for_each(target)

        def answer(name: str, member: Belief) -> Answer:
            own = in_model(targets[name], name)
            for stray in sorted(own.names.difference(member.unknowns)):
                guard = f"Guard it with a condition on {MODEL}, such as \"{MODEL} != '{name}' and ...\"."
                raise ModelError(f'"{stray}" is not an unknown there. {suggest(stray, member.unknowns)} {guard}')
            return ask(member, own)

        return [_blaming(name, answer, name, member) for name, member in self._live.items()]

    def _marginal(self, quantity: Expr | Mapping[str, Expr]) -> Marginal:
        if not isinstance(quantity, Mapping) and quantity.names <= {MODEL}:
            chances = dict.fromkeys(self._members, 0.0) | dict(zip(self._live, self._weights, strict=True))
            table: dict[Label, float] = {}
            for name, chance in chances.items():
                label = _value(in_model(quantity, name))
                table[label] = table.get(label, 0.0) + chance
            return marginals.of_law(TableLaw(tuple(table), np.array(list(table.values()))))
        return marginals.of_mixture(self._ask(quantity, _marginal_in), self._weights)

    def _predictive(self, distribution: Distribution | Mapping[str, Distribution]) -> Marginal:
        def ask(member: Belief, own: Distribution) -> Marginal:
            own.require_proper("describe an observation")
            return member._predictive(own)

        return marginals.of_mixture(self._ask(distribution, ask), self._weights)

    def _prob(self, condition: Expr | Mapping[str, Expr]) -> float:
        chances = self._ask(condition, lambda member, own: member._prob(own) if own.names else _value(own) != 0)
        return float(np.minimum(self._weights @ np.array(chances, float), 1.0))

    def _corr(self, a: Expr, b: Expr) -> float:
        """The covariance is the average one within the models, plus that between their means."""
        weights, pair = self._weights, [self._ask(quantity, _marginal_in) for quantity in (a, b)]
        means, sds = np.array([[(m.mean(), m.sd()) for m in each] for each in pair]).transpose(2, 0, 1)
        within = [
            spread * member._corr(in_model(a, name), in_model(b, name)) if 0 < spread < math.inf else spread
            for (name, member), spread in zip(self._live.items(), sds.prod(axis=0), strict=True)
        ]
        with np.errstate(all="ignore"):
            offsets = means - (means @ weights)[:, None]
            corr = weights @ (within + offsets.prod(axis=0)) / np.sqrt((sds**2 + offsets**2) @ weights).prod()
        if math.isnan(corr):
            warn(f"{a} and {b} have no correlation, because an sd is zero or infinite.", UndefinedWarning)
        return float(np.clip(corr, -1, 1))

    def _sample(self, n: int, rng: np.random.Generator) -> dict[str, Value]:
        counts, order = rng.multinomial(n, self._weights), rng.permutation(n)
        parts = [member._sample(int(count), rng) for member, count in zip(self._live.values(), counts, strict=True)]
        models = Labels(np.repeat(np.arange(len(counts)), counts), tuple(self._live))
        draws = {MODEL: models} | {name: _joined([part[name] for part in parts]) for name in self.unknowns[1:]}
        return {name: values[order] for name, values in draws.items()}

    def _summary(self) -> dict[str, float]:
        summaries = {name: member._summary() for name, member in self._live.items()}
        columns = averaged_columns(self.unknowns[1:], self._members, self._log_priors, summaries)
        return {name: float(value) for name, value in columns.items()}


def _blaming(name: str, function: Callable[..., Answer], *arguments: Any) -> Answer:
    try:
        return function(*arguments)
    except SeqbayesError as error:
        raise type(error)(f'in the model "{name}", {error}', error.row) from None


def _value(constant: Expr) -> Label:
    value = evaluate(constant, {})
    label = (
        value if isinstance(value, str) else value.levels[value.codes] if isinstance(value, Labels) else float(value)
    )
    if label != label or (isinstance(value, Labels) and value.codes < 0):
        raise ModelError(f'"{constant}" has no value. Give one for every model.')
    return label


def _marginal_in(member: Belief, quantity: Expr) -> Marginal:
    return member._marginal(quantity) if quantity.names else marginals.of_law(TableLaw((_value(quantity),), np.ones(1)))


def _joined(columns: list[Value]) -> Value:
    if not any(isinstance(column, Labels) for column in columns):
        return np.concatenate(columns)
    return pack(label for c in columns for label in ([c.levels[i] for i in c.codes] if isinstance(c, Labels) else c))
