"""One discrete unknown, alone or in a batch. It takes any likelihood, since it can evaluate that at every state."""

import math
from collections.abc import Sequence
from typing import Self

import attrs
import numpy as np

from seqbayes import dist
from seqbayes.arrays import Array, frozen_array, log_sum_exp, quiet
from seqbayes.dist.categorical import TableLaw
from seqbayes.dist.counts import outcomes
from seqbayes.dist.law import Law
from seqbayes.errors import ImpossibleObservationError, ModelError
from seqbayes.expr import Expr, Label, Scope, as_labels, evaluate, evaluate_numbers, label_key, label_text, pack
from seqbayes.filters.exact import blocks, tiles
from seqbayes.filters.exact.chain.blend import Blend
from seqbayes.filters.exact.chain.forward import Forward, empty_trail
from seqbayes.filters.exact.chain.plan import across_states, log_matrix, plan_each, read_fading, scaled
from seqbayes.filters.exact.filter import ExactBatch, ExactFilter
from seqbayes.filters.points import PointFilter
from seqbayes.filters.protocol import Record
from seqbayes.filters.steps import Steps
from seqbayes.kernels import chain, chains
from seqbayes.kernels.lanes import lane_scratch, seconds_uncompiled
from seqbayes.likelihoods import Likelihood
from seqbayes.transitions import Move

_TILE = 2**18  # likelihoods worked out at once: few enough to stay in the processor's cache
_FEW_STATES = 4  # with more, a vector of chains gains nothing by a kernel compiled for their number


@attrs.frozen(eq=False)
class ChainFilter(ExactFilter, PointFilter):
    kind = form = "categorical"

    name: str
    labels: tuple[Label, ...]
    weights: Array
    """The probabilities, or their logs if `in_logs`, as the chain kernel holds them."""
    in_logs: bool
    log_evidence: float

    @property
    def unknowns(self) -> tuple[str, ...]:
        return (self.name,)

    @property
    def states(self) -> dict[str, tuple[Label, ...]]:
        return {self.name: self.labels}

    @property
    def chances(self) -> Array:
        return np.exp(self.weights) if self.in_logs else self.weights

    def points(self) -> tuple[Scope, Array]:
        """A query need make no sense at the states that are ruled out."""
        kept = self.weights > (-np.inf if self.in_logs else 0.0)
        return {self.name: pack(self.labels)[kept]}, self.chances[kept]

    @quiet
    def update(self, likelihood: Likelihood) -> Self:
        at, weights = {self.name: pack(self.labels)}, self.weights.copy()
        peaks, logs = scaled(likelihood.log_value(at)[None])
        in_logs, gain = chain.weigh(weights, self.in_logs, chain.as_table(logs), 0, len(weights))
        if gain == -math.inf:
            ruled_out = (np.cumsum(likelihood.log_rows(at), axis=0) + self.batch().log_chances.T).max(axis=1) == gain
            row = int(np.argmax(ruled_out))
            raise ImpossibleObservationError(
                f"observing {likelihood.describe(row)} is impossible in every state that {self.name} can be in. "
                "Correct the value, or give the model a small chance of it.",
                row,
            )
        return self._with(weights, in_logs, float(gain + peaks[0]))

    @quiet
    def predict(self, move: Move) -> Self:
        weights, size = self.weights.copy(), len(self.labels)
        if fading := read_fading(move, self.name, self.labels):
            in_logs, log_total = chain.fade(weights, self.in_logs, fading[0][0], fading[1], 0, size)
            if log_total == -math.inf:
                raise ModelError("Forget's toward rules out every state that is still possible. Give those a chance.")
            return self._with(weights, in_logs)
        table = chain.as_table(log_matrix(move, self.name, self.labels))
        work = np.empty(size), np.empty(chain.padded(size))
        return self._with(weights, chain.move(weights, self.in_logs, table, 0, *work, size, 0))

    def _with(self, weights: Array, in_logs: bool, gain: float = 0.0) -> Self:
        return type(self)(self.name, self.labels, frozen_array(weights), bool(in_logs), self.log_evidence + gain)

    def batch(self) -> "ChainBatch":
        return ChainBatch.of([self])

    def smooth(self, steps: Steps) -> "ChainBatch":
        if (smoothed := self.batch().smooth(steps, np.array([0, len(steps)]))) is None:
            raise ModelError("a Categorical belief cannot smooth this series. Run without smoothing.")
        return smoothed

    def record(self) -> Record:
        chances = {"log_probabilities" if self.in_logs else "probabilities": self.weights}
        return {"unknown": self.name, "states": self.labels, **chances, "log_evidence": self.log_evidence}

    @classmethod
    def from_record(cls, record: Record) -> Self:
        in_logs = "log_probabilities" in record
        weights = frozen_array(record["log_probabilities" if in_logs else "probabilities"])
        return cls(record["unknown"], tuple(record["states"]), weights, in_logs, record["log_evidence"])


@attrs.frozen(eq=False)
class ChainBatch(ExactBatch):
    name: str
    states: tuple[Label, ...]
    weights: Array
    """A row for each state and a column for each filter: probabilities, or their logs where `in_logs`."""
    in_logs: Array
    log_evidence: Array

    @classmethod
    def from_priors(cls, priors: dict[str, dist.Distribution], covariates: Scope, count: int) -> Self | None:
        """A filter for each key, if there is one prior and it lists its states. Covariates have an entry for each."""
        batch = cls.for_each(priors, covariates, count)
        if batch is not None and batch.log_evidence.any():
            priors[batch.name].law(covariates)  # which says what is wrong
        return batch

    @classmethod
    @quiet
    def for_each(cls, priors: dict[str, dist.Distribution], parameters: Scope, count: int) -> Self | None:
        """As `KalmanBatch.for_each`."""
        (name, prior), *others = priors.items()
        if others or not isinstance(prior, dist.Categorical | dist.Bernoulli):
            return None
        (law, sound), states = prior.bind(parameters), outcomes(prior)
        chances = law.chances if isinstance(law, TableLaw) else law.pdf(np.array(states)[:, None]).T
        log_evidence = np.zeros(count)
        if not np.all(sound):
            chances = np.where(np.expand_dims(sound, -1), chances, 1.0)
            log_evidence += tiles.log_fates(sound, prior.expressions, parameters)
        weights = np.atleast_2d(chances / chances.sum(axis=-1, keepdims=True)).T
        in_logs = ((weights > 0) & (weights < chain.FAINT)).any(axis=0)
        weights = np.broadcast_to(np.where(in_logs, np.log(weights), weights), (len(states), count))
        return cls(name, states, weights, np.broadcast_to(in_logs, count), log_evidence)

    @classmethod
    def of(cls, filters: Sequence[ChainFilter]) -> Self:
        weights, in_logs = np.stack([f.weights for f in filters], axis=1), np.array([f.in_logs for f in filters])
        return cls(filters[0].name, filters[0].labels, weights, in_logs, np.array([f.log_evidence for f in filters]))

    @property
    def unknowns(self) -> tuple[str, ...]:
        return (self.name,)

    def __len__(self) -> int:
        return len(self.in_logs)

    def __getitem__(self, index: int) -> ChainFilter:
        weights, in_logs = frozen_array(self.weights[:, index]), bool(self.in_logs[index])
        return ChainFilter(self.name, self.states, weights, in_logs, float(self.log_evidence[index]))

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
        return columns | {"log_evidence": self.log_evidence, "error": np.broadcast_to(0.0, len(self))}

    def scan(self, steps: Steps, starts: Array, *, latest: bool, backward: bool = False) -> tuple[Self, Array]:
        size, operations = len(self.states), len(steps) * (1 + len(steps.moves) + len(steps.likelihoods))
        filters = chain.Beliefs(np.array(self.weights, order="C"), np.array(self.in_logs), np.array(self.log_evidence))
        trail = empty_trail(size, 0 if latest else len(steps))
        kernel = chain.forward.choose(operations * (2e-6 + 6e-7 * size), blocks.unrolled(size))
        taken = Forward(kernel, self.name, self.states, steps, backward, trail).scan(filters, starts)
        if latest:
            return type(self)(self.name, self.states, *filters), taken
        return type(self)(self.name, self.states, *trail).take(blocks.rows_taken(starts, taken)), taken

    def scan_each(self, steps: Steps, parameters: Scope, starts: Array, *, latest: bool) -> Self:
        size, beliefs = len(self.states), np.ascontiguousarray(np.vstack([self.log_chances, self.log_evidence]))
        count, scratch = len(self) // (len(starts) - 1), lane_scratch(4 * size)
        trail = np.empty((size + 1, 0 if latest else len(steps) * count))
        on_a_row = 4 * len(steps.likelihoods) + (3 + size) * len(steps.moves)
        seconds = seconds_uncompiled(6 * size * (len(steps) * on_a_row + 2 * len(starts)), count)
        unrolled = blocks.unrolled(size) if size <= _FEW_STATES else ()
        forward = chains.forward_each.choose(seconds, unrolled)

        def advance(steps: Steps, parameters: Scope, rows: slice, filters: slice) -> None:
            plan = plan_each(steps, self.name, self.states, parameters)
            forward(unrolled, *plan, starts - rows.start, (filters.start, filters.stop), beliefs, trail, scratch)

        tiles.scan_in_tiles(
            steps, parameters, count, size, _TILE, advance, compiled=forward is not chains.forward_each.plain
        )
        found = beliefs if latest else trail
        return type(self)(self.name, self.states, found[:-1], np.ones(found.shape[1], bool), found[-1])

    @property
    def log_likelihoods(self) -> Array:
        return self.log_evidence

    def smooth(self, steps: Steps, starts: Array) -> Self | None:
        """The likelihood of the later rows obeys the forward recursion too, with everything reversed."""
        blocks.refuse_smoothing_forgetfulness(steps)
        filtered, _ = self.scan(steps, starts, latest=False)
        if len(filtered) < len(steps):
            return None
        flat = attrs.evolve(self, weights=np.ones(self.weights.shape), in_logs=np.zeros(len(self), bool))
        backward, _ = flat.scan(
            steps.take(slice(None, None, -1)), len(steps) - starts[::-1], latest=False, backward=True
        )
        logs, later = filtered.log_chances, blocks.later_rows(starts)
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
        except ModelError:  # perhaps only in a state that is ruled out, which a single filter can tell
            return None
        if not isinstance(parts, TableLaw):
            return Blend(distribution, scope, parts, self.log_chances.T)
        table = np.broadcast_to(parts.chances, (len(self), len(self.states), len(parts.labels)))
        return TableLaw(parts.labels, np.einsum("sb,bsl->bl", self.chances, table))
