"""Many categorical beliefs over the same states, as the columns of one array."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Self, cast

import attrs
import numpy as np

from seqbayes import dist
from seqbayes.arrays import Array, frozen_array, log_sum_exp, quiet
from seqbayes.dist.categorical import TableLaw
from seqbayes.dist.law import Law
from seqbayes.errors import ModelError
from seqbayes.expr import Expr, Label, Scope, as_labels, evaluate, evaluate_numbers, label_key, label_text, pack
from seqbayes.filters.exact.blocks import (
    Keys,
    later_rows,
    refuse_smoothing_forgetfulness,
    rows_taken,
    scan_in_blocks,
    scratch,
    unrolled,
)
from seqbayes.filters.exact.chain.blend import Blend
from seqbayes.filters.exact.chain.plan import Plan, across_states
from seqbayes.filters.protocol import Stack
from seqbayes.filters.steps import Steps
from seqbayes.kernels import chain

if TYPE_CHECKING:
    from seqbayes.beliefs.belief import Belief
    from seqbayes.filters.exact.chain.filter import Categorical


@attrs.frozen(eq=False)
class CategoricalStack(Stack):
    name: str
    states: tuple[Label, ...]
    weights: Array
    """A row for each state and a column for each belief: probabilities, or their logs where `in_logs`."""
    in_logs: Array
    log_evidence: Array

    @classmethod
    @quiet
    def from_priors(cls, priors: dict[str, dist.Distribution], covariates: Scope, count: int) -> Self | None:
        """A belief for each key, if there is one prior and it lists its states. Covariates have an entry for each."""
        (name, prior), *others = priors.items()
        if others or not isinstance(prior, dist.Categorical | dist.Bernoulli):
            return None
        law, states = prior.law(covariates), prior.labels or (0.0, 1.0)
        chances = law.chances if isinstance(law, TableLaw) else np.exp(law.log_pdf(np.array(states)[:, None])).T
        weights = np.atleast_2d(chances / chances.sum(axis=-1, keepdims=True)).T
        in_logs = ((weights > 0) & (weights < chain.FAINT)).any(axis=0)
        weights = np.broadcast_to(np.where(in_logs, np.log(weights), weights), (len(states), count))
        return cls(name, states, weights, np.broadcast_to(in_logs, count), np.zeros(count))

    @classmethod
    def of(cls, beliefs: Sequence["Belief"]) -> Self:
        chains = cast(Sequence["Categorical"], beliefs)
        weights, in_logs = np.stack([b._weights for b in chains], axis=1), np.array([b._in_logs for b in chains])
        return cls(chains[0]._name, chains[0]._labels, weights, in_logs, np.array([b.log_evidence for b in chains]))

    def __len__(self) -> int:
        return len(self.in_logs)

    def belief(self, index: int) -> "Categorical":
        from seqbayes.filters.exact.chain.filter import Categorical

        belief = object.__new__(Categorical)
        belief._set(
            _name=self.name,
            _labels=self.states,
            _weights=frozen_array(self.weights[:, index]),
            _in_logs=bool(self.in_logs[index]),
            _log_evidence=float(self.log_evidence[index]),
        )
        return belief

    def take(self, indices: slice | Array) -> Self:
        parts = self.weights[:, indices], self.in_logs[indices], self.log_evidence[indices]
        return type(self)(self.name, self.states, *parts)

    @property
    def chances(self) -> Array:
        return np.where(self.in_logs, np.exp(self.weights), self.weights) if self.in_logs.any() else self.weights

    @property
    @quiet
    def log_chances(self) -> Array:
        return np.where(self.in_logs, self.weights, np.log(self.weights))

    def summaries(self) -> dict[str, Array]:
        columns = {f"{self.name}_{label_text(s)}": row for s, row in zip(self.states, self.chances, strict=True)}
        return columns | {"log_evidence": self.log_evidence, "error": np.zeros(len(self))}

    def scan(self, steps: Steps, starts: Array, *, latest: bool, backward: bool = False) -> tuple[Self, Array]:
        size, length = len(self.states), 0 if latest else len(steps)
        beliefs = np.array(self.weights, order="C"), np.array(self.in_logs), np.array(self.log_evidence)
        trail = np.empty((size, length)), np.empty(length, bool), np.empty(length)
        operations = len(steps) * (1 + len(steps.moves) + len(steps.likelihoods))
        forward = chain.forward.choose(operations * (2e-6 + 6e-7 * size), unrolled(size))

        def prepare(rows: slice) -> Plan:
            return Plan.of(steps.take(rows), self.name, self.states, backward=backward)

        def advance(plan: Plan, rows: slice, keys: Keys) -> None:
            work = scratch(size), scratch(size), scratch(chain.padded(size))
            forward(unrolled(size), *plan, rows.start, *keys, beliefs, trail, work)

        # A block may need a likelihood for each row and state, and must be long enough to repay its matrices.
        taken = scan_in_blocks(starts, max(2**20 // max(size, 8), 2**12), prepare, advance)
        if latest:
            return type(self)(self.name, self.states, *beliefs), taken
        return type(self)(self.name, self.states, *trail).take(rows_taken(starts, taken)), taken

    def smooth(self, steps: Steps, starts: Array) -> Self | None:
        """The likelihood of the later rows obeys the forward recursion too, with everything reversed."""
        refuse_smoothing_forgetfulness(steps)
        filtered, _ = self.scan(steps, starts, latest=False)
        if len(filtered) < len(steps):
            return None
        flat = attrs.evolve(self, weights=np.ones(self.weights.shape), in_logs=np.zeros(len(self), bool))
        backward, _ = flat.scan(
            steps.take(slice(None, None, -1)), len(steps) - starts[::-1], latest=False, backward=True
        )
        logs, later = filtered.log_chances, later_rows(starts)
        logs[:, later - 1] += backward.take(len(steps) - 1 - later).log_chances
        logs -= logs.max(axis=0)
        return attrs.evolve(filtered, weights=logs - log_sum_exp(logs, axis=0), in_logs=np.ones(len(steps), bool))

    def _scope(self, covariates: Scope) -> Scope:
        return {**across_states(covariates), self.name: pack(self.states)}

    def prob(self, condition: Expr, covariates: Scope) -> Array | None:
        holds = evaluate_numbers(condition, self._scope(covariates))
        if np.isnan(holds).any():
            return None
        holds = np.broadcast_to(np.asarray(holds != 0, float), (len(self), len(self.states)))
        return np.asarray(np.einsum("sb,bs->b", self.chances, holds).clip(max=1.0))

    def law(self, target: Expr | dist.Distribution, covariates: Scope) -> Law | None:
        if isinstance(target, dist.Distribution):
            return self._predictive(target, covariates)
        if not target.names <= {self.name}:
            return None
        values = as_labels(evaluate(target, self._scope({})))
        if (values.codes < 0).any():
            return None
        labels = {label_key(level): level for level in values.levels}
        positions = values.positions({key: position for position, key in enumerate(labels)})
        chances = np.zeros((len(labels), len(self)))
        for position, row in zip(np.broadcast_to(positions, len(self.states)), self.chances, strict=True):
            chances[position] += row
        return TableLaw(tuple(labels.values()), chances.T)

    def _predictive(self, distribution: dist.Distribution, covariates: Scope) -> Law | None:
        scope = self._scope(covariates)
        try:
            parts = distribution.law(scope)
        except ModelError:  # perhaps only in a state that is ruled out, which a single belief can tell
            return None
        if not isinstance(parts, TableLaw):
            return Blend(distribution, scope, parts, self.log_chances.T)
        table = np.broadcast_to(parts.chances, (len(self), len(self.states), len(parts.labels)))
        return TableLaw(parts.labels, np.einsum("sb,bsl->bl", self.chances, table))
