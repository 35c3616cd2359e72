"""The belief about one discrete unknown. It takes any likelihood, since it can evaluate that at every state."""

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Self

import attrs
import numpy as np

from seqbayes import dist, marginals
from seqbayes.arrays import Array, frozen_array, quiet
from seqbayes.beliefs.belief import Belief
from seqbayes.dist.chances import is_table
from seqbayes.errors import ImpossibleObservationError, ModelError, shorten
from seqbayes.expr import (
    Expr,
    Label,
    Scope,
    Value,
    as_labels,
    check_name,
    evaluate,
    evaluate_numbers,
    explain_nan,
    pack,
)
from seqbayes.filters.exact.blocks import past_first_stop
from seqbayes.filters.exact.chain.batch import CategoricalStack
from seqbayes.filters.exact.chain.plan import log_matrix, read_fading, scaled
from seqbayes.filters.steps import Steps
from seqbayes.kernels import chain
from seqbayes.likelihoods import Likelihood, StateLikelihood
from seqbayes.marginals.correlation import correlation
from seqbayes.transitions import Move


@attrs.frozen(init=False, eq=False, repr=False)
class Categorical(Belief):
    """A probability for each state of one discrete unknown. However small one gets, it can come back.

    >>> building = Categorical({"fire": 0.01, "safe": 0.99}).update({"fire": 0.95, "safe": 0.05})
    >>> round(building.probabilities["fire"], 4)
    0.161
    """

    kind = "categorical"

    _name: str
    _labels: tuple[Label, ...]
    _weights: Array
    """The probabilities, or their logs if `_in_logs`, as the chain kernel holds them."""
    _in_logs: bool
    _log_evidence: float

    def __init__(self, probabilities: Mapping[Any, float], *, name: str = "x") -> None:
        if isinstance(probabilities, dist.Distribution):
            raise ModelError(
                f"sb.Categorical takes a table, but dist.{shorten(probabilities)} is a distribution. "
                "Give {state: probability}, or use sb.prior({name: distribution})."
            )
        if not isinstance(probabilities, Mapping) or any(map(is_table, probabilities.values())):
            raise ModelError(f"sb.Categorical takes {{state: probability}}, not {shorten(repr(probabilities))}.")
        prior = dist.Categorical(probabilities)
        for text in sorted(prior.names):
            raise ModelError(f'"{shorten(text)}" is not a probability. Give a number for each state.')
        stack = CategoricalStack.from_priors({check_name(name): prior}, {}, 1)
        assert stack is not None
        self._set(**attrs.asdict(stack.belief(0), recurse=False))

    @property
    def probabilities(self) -> Mapping[Label, float]:
        """The probability of each state."""
        return MappingProxyType(dict(zip(self._labels, self._chances.tolist(), strict=True)))

    @property
    def unknowns(self) -> tuple[str, ...]:
        return (self._name,)

    @property
    def log_evidence(self) -> float:
        return self._log_evidence

    @property
    def _states(self) -> dict[str, tuple[Label, ...]]:
        return {self._name: self._labels}

    @property
    def _chances(self) -> Array:
        return np.exp(self._weights) if self._in_logs else self._weights

    @property
    def _possible(self) -> tuple[Scope, Array]:
        """The states that are not ruled out, and their probabilities. A query need make no sense at the others."""
        kept = self._weights > (-np.inf if self._in_logs else 0.0)
        return {self._name: pack(self._labels)[kept]}, self._chances[kept]

    def _read_likelihood(self, given: Any) -> Likelihood:
        return (
            StateLikelihood.read(self._name, given) if isinstance(given, Mapping) else super()._read_likelihood(given)
        )

    @quiet
    def _update(self, likelihood: Likelihood) -> Self:
        at, weights = {self._name: pack(self._labels)}, self._weights.copy()
        peaks, logs = scaled(likelihood.log_value(at)[None])
        in_logs, gain = chain.weigh(weights, self._in_logs, chain.as_table(logs), 0, len(weights))
        if gain == -math.inf:
            ruled_out = (np.cumsum(likelihood.log_rows(at), axis=0) + self._stack().log_chances.T).max(axis=1) == gain
            row = int(np.argmax(ruled_out))
            raise ImpossibleObservationError(
                f"observing {likelihood.describe(row)} is impossible in every state that {self._name} can be in. "
                "Correct the value, or give the model a small chance of it.",
                row,
            )
        return self._with(weights, in_logs, float(gain + peaks[0]))

    @quiet
    def _predict(self, move: Move) -> Self:
        weights, size = self._weights.copy(), len(self._labels)
        if fading := read_fading(move, self._name, self._labels):
            in_logs, log_total = chain.fade(weights, self._in_logs, fading[0][0], fading[1], 0, size)
            if log_total == -math.inf:
                raise ModelError("Forget's toward rules out every state that is still possible. Give those a chance.")
            return self._with(weights, in_logs)
        table = chain.as_table(log_matrix(move, self._name, self._labels))
        work = np.empty(size), np.empty(chain.padded(size))
        return self._with(weights, chain.move(weights, self._in_logs, table, 0, *work, size))

    def _with(self, weights: Array, in_logs: bool, gain: float = 0.0) -> Self:
        log_evidence = self._log_evidence + gain
        return self._replace(_weights=frozen_array(weights), _in_logs=bool(in_logs), _log_evidence=log_evidence)

    def _stack(self) -> CategoricalStack:
        return CategoricalStack.of([self])

    def _smooth(self, steps: Steps) -> CategoricalStack:
        if (smoothed := self._stack().smooth(steps, np.array([0, len(steps)]))) is None:
            past_first_stop(self._stack(), steps)
            raise ModelError("a Categorical belief cannot smooth this series. Run without smoothing.")
        return smoothed

    def _summary(self) -> dict[str, float]:
        return {name: float(column[0]) for name, column in self._stack().summaries().items()}

    def _numbers(self, quantity: Expr) -> Array:
        """The quantity in each possible state."""
        scope, chances = self._possible
        values = np.broadcast_to(evaluate_numbers(quantity, scope), chances.shape)
        if np.isnan(values).any():
            raise ModelError(explain_nan(quantity, scope))
        return values

    def _marginal(self, quantity: Expr) -> marginals.Marginal:
        scope, chances = self._possible
        values = as_labels(evaluate(quantity, scope))
        if (values.codes < 0).any():
            raise ModelError(explain_nan(quantity, scope))
        codes = np.broadcast_to(values.codes, chances.shape)
        return marginals.of_points(pack(values.levels)[codes], chances, True)

    def _predictive(self, distribution: dist.Distribution) -> marginals.Marginal:
        return marginals.of_mixed_laws(distribution, *self._possible)

    def _prob(self, condition: Expr) -> float:
        return min(1.0, float(self._possible[1] @ self._numbers(condition)))

    def _corr(self, a: Expr, b: Expr) -> float:
        chances = self._possible[1]
        parts = np.array([self._numbers(a), self._numbers(b)])
        parts -= parts[:, [np.argmax(chances)]]  # so that a constant has no spread at all
        parts -= (parts @ chances)[:, None]
        return correlation(parts * np.sqrt(chances), a, b)

    def _sample(self, n: int, rng: np.random.Generator) -> dict[str, Value]:
        return {self._name: pack(self._labels)[rng.choice(len(self._labels), n, p=self._chances)]}
