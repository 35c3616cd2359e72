"""Rival models. Each keeps its own filter, and its probability is its prior weight times its evidence.

No weight is ever updated: the members carry their evidence, so a model at 1e-400 can come back. A query is put to
each member with `model` set to that member's name, and the answers are averaged. It may be `{model: query}` too.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, Self, TypeVar

import attrs
import numpy as np

from seqbayes import marginals
from seqbayes.arrays import Array, log_sum_exp, quiet
from seqbayes.dist import Distribution
from seqbayes.dist.categorical import TableLaw
from seqbayes.errors import Answer, ImpossibleObservationError, ModelError, suggest
from seqbayes.expr import Expr, Label, Labels, Value, evaluate, pack, pick
from seqbayes.filters import planner
from seqbayes.filters.protocol import USUAL, Filter, Record, Sampling, Scan
from seqbayes.filters.rivals import (
    MODEL,
    averaged_columns,
    blaming,
    for_each,
    in_model,
    pooled_states,
    require_same_observations,
)
from seqbayes.filters.steps import RivalStep, Step, Steps
from seqbayes.likelihoods import Likelihood
from seqbayes.marginals import Univariate
from seqbayes.transitions import Move

T = TypeVar("T")

_NEGLIGIBLE = math.log(1e-9)  # a doubtful model this unlikely spoils no answer, even if its evidence is far out


@attrs.frozen(eq=False)
class MixtureFilter(Filter):
    kind = form = "mixture"

    members: dict[str, Filter]
    log_priors: dict[str, float]
    """`-inf` for a model that an observation has ruled out. Its filter stays as it was then."""

    @property
    def unknowns(self) -> tuple[str, ...]:
        """`model`, and the unknowns that every model has."""
        first, *others = self.members.values()
        return MODEL, *(name for name in first.unknowns if all(name in other.unknowns for other in others))

    @property
    def _live(self) -> dict[str, Filter]:
        return {name: member for name, member in self.members.items() if self.log_priors[name] > -math.inf}

    @property
    def _log_joint(self) -> Array:
        return np.array([self.log_priors[name] + member.log_evidence for name, member in self._live.items()])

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
    def states(self) -> dict[str, tuple[Label, ...]]:
        return {MODEL: tuple(self.members)} | pooled_states(self.members)

    @property
    def models(self) -> dict[str, tuple[Filter, float]]:
        log_weights = dict(zip(self._live, (self._log_joint - self.log_evidence).tolist(), strict=True))
        return {name: (member, log_weights.get(name, -math.inf)) for name, member in self.members.items()}

    def summary(self) -> dict[str, float]:
        summaries = {name: member.summary() for name, member in self._live.items()}
        columns = averaged_columns(self.unknowns[1:], self.members, self.log_priors, summaries)
        return {name: float(value) for name, value in columns.items()}

    # The steps.

    def update(self, likelihood: Likelihood) -> Self:
        return self.after(RivalStep({name: [in_model(likelihood, name)] for name in self.members}))

    def predict(self, move: Move) -> Self:
        return self.after(RivalStep(dict.fromkeys(self.members, (move,))))

    def after(self, step: Step, sampling: Sampling = USUAL) -> Self:
        """A model that cannot explain the data drops out. The others must have seen the same."""
        if not isinstance(step, RivalStep):
            return self.predict(step) if isinstance(step, Move) else self.update(step)
        moved, ruled_out = {}, {}
        for name, member in self._live.items():
            try:
                with blaming(name):
                    moved[name] = planner.advance_all(member, step.by_model[name], sampling)
            except ImpossibleObservationError as error:
                ruled_out[name] = error
        if not moved:
            raise next(reversed(ruled_out.values()))
        for name in (name for name, member in moved.items() if math.isnan(member.log_evidence)):
            raise ModelError(
                f'the model "{name}" has become improper, so its evidence is arbitrary and cannot be compared. '
                "Give it a transition that keeps it proper, or compare the models by sb.criteria."
            )
        require_same_observations({name: seen for name, seen in step.checksums().items() if name in moved})
        return type(self)(self.members | moved, self.log_priors | dict.fromkeys(ruled_out, -math.inf))

    def scan(self, steps: Steps, *, keep: bool = False) -> Scan | None:
        """As many rows as every model can take at once. A model's warning counts by its weight, which varies by row."""
        if keep:
            return None
        scans: dict[str, Scan] = {}
        for name, member in self._live.items():
            if (scan := member.scan(steps.rivals[name])) is None or scan.final.warning:
                return None
            if len(scan) < len(steps):
                return self.scan(steps.take(slice(len(scan))))
            scans[name] = scan
        require_same_observations({name: steps.rivals[name].checksum() for name in scans})
        final = type(self)(self.members | {name: scan.final for name, scan in scans.items()}, self.log_priors)
        summaries = {name: scan.columns for name, scan in scans.items()}
        return Scan(averaged_columns(self.unknowns[1:], self.members, self.log_priors, summaries), final)

    def smooth(self, steps: Steps) -> NoReturn:
        raise ModelError("a mixture of rival models cannot be smoothed. Run one model by itself, or do not smooth.")

    # The queries.

    def _ask(self, target: Any, ask: Callable[[Filter, Any], T]) -> list[T]:
        """Each live model's answer about its own form of the target."""
        targets, answers = for_each(self, target), []
        for name, member in self._live.items():
            with blaming(name):
                own = in_model(targets[name], name)
                for stray in sorted(own.names.difference(member.unknowns)):
                    guard = f"Guard it with a condition on {MODEL}, such as \"{MODEL} != '{name}' and ...\"."
                    raise ModelError(f'"{stray}" is not an unknown there. {suggest(stray, member.unknowns)} {guard}')
                answers.append(ask(member, own))
        return answers

    def marginal(self, quantity: Expr | Mapping[str, Expr]) -> Univariate:
        if not isinstance(quantity, Mapping) and quantity.names <= {MODEL}:
            chances = dict.fromkeys(self.members, 0.0) | dict(zip(self._live, self._weights, strict=True))
            table: dict[Label, float] = {}
            for name, chance in chances.items():
                label = _value(in_model(quantity, name))
                table[label] = table.get(label, 0.0) + chance
            return marginals.of_law(TableLaw(tuple(table), np.array(list(table.values()))))
        return marginals.of_mixture(self._ask(quantity, _marginal_in), self._weights)

    def predictive(self, distribution: Distribution | Mapping[str, Distribution]) -> Univariate:
        def ask(member: Filter, own: Distribution) -> Univariate:
            own.require_proper("describe an observation")
            return member.predictive(own)

        return marginals.of_mixture(self._ask(distribution, ask), self._weights)

    def prob(self, condition: Expr | Mapping[str, Expr]) -> Answer:
        answers = self._ask(condition, lambda member, own: member.prob(own) if own.names else Answer(_value(own) != 0))
        chance = self._weights @ np.array([answer.value for answer in answers], float)
        return Answer(float(np.minimum(chance, 1.0)), [each for answer in answers for each in answer.warnings])

    @quiet
    def corr(self, a: Expr, b: Expr) -> Answer:
        """The covariance is the average one within the models, plus that between their means."""
        weights, pair = self._weights, [self._ask(quantity, _marginal_in) for quantity in (a, b)]
        means, sds = np.array([[(m.mean(), m.sd()) for m in each] for each in pair]).transpose(2, 0, 1)
        warnings, within = [each for part in (*pair[0], *pair[1]) for each in part.take_warnings()], sds.prod(axis=0)
        for k, (name, member) in enumerate(self._live.items()):
            if 0 < within[k] < math.inf:
                answer = member.corr(in_model(a, name), in_model(b, name))
                within[k] *= answer.value
                warnings += answer.warnings
        offsets = means - (means @ weights)[:, None]
        corr = weights @ (within + offsets.prod(axis=0)) / np.sqrt((sds**2 + offsets**2) @ weights).prod()
        if math.isnan(corr):
            return Answer.undefined(f"{a} and {b} have no correlation, because an sd is zero or infinite.")
        return Answer(float(np.clip(corr, -1, 1)), warnings)

    def sample(self, n: int, rng: np.random.Generator) -> dict[str, Value]:
        counts, order = rng.multinomial(n, self._weights), rng.permutation(n)
        parts = [member.sample(int(count), rng) for member, count in zip(self._live.values(), counts, strict=True)]
        models = Labels(np.repeat(np.arange(len(counts)), counts), tuple(self._live))
        draws = {MODEL: models} | {name: _joined([part[name] for part in parts]) for name in self.unknowns[1:]}
        return {name: values[order] for name, values in draws.items()}

    def record(self) -> Record:
        models = self.members.items()
        return {"models": [{"name": k, "log_prior_weight": self.log_priors[k], "belief": each} for k, each in models]}

    @classmethod
    def from_record(cls, record: Record) -> Self:
        models = {each["name"]: each for each in record["models"]}
        return cls({k: m["belief"] for k, m in models.items()}, {k: m["log_prior_weight"] for k, m in models.items()})


def _value(constant: Expr) -> Label:
    label = pick(evaluate(constant, {}), (), ())
    if label != label:
        raise ModelError(f'"{constant}" has no value. Give one for every model.')
    return label


def _marginal_in(member: Filter, quantity: Expr) -> Univariate:
    return member.marginal(quantity) if quantity.names else marginals.of_law(TableLaw((_value(quantity),), np.ones(1)))


def _joined(columns: list[Value]) -> Value:
    if not any(isinstance(column, Labels) for column in columns):
        return np.concatenate(columns)
    return pack(label for c in columns for label in ([c.levels[i] for i in c.codes] if isinstance(c, Labels) else c))
