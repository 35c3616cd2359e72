"""The queries of any filter that holds its belief as weighted points: the states of a chain, or particles."""

from abc import abstractmethod

import numpy as np

from seqbayes import marginals
from seqbayes.arrays import Array
from seqbayes.dist import Distribution
from seqbayes.errors import Answer, ModelError, shorten
from seqbayes.expr import Call, Expr, Labels, Name, Scope, Value, as_numbers, evaluate, explain_nan
from seqbayes.expr.tree import CONDITIONS
from seqbayes.filters.protocol import Filter
from seqbayes.marginals import Univariate
from seqbayes.marginals.correlation import corr_of_deviations


class PointFilter(Filter):
    __slots__ = ()

    @abstractmethod
    def points(self) -> tuple[Scope, Array]:
        """The unknowns at each point that has any weight, and those weights, which sum to 1."""

    def is_discrete(self, quantity: Expr) -> bool:
        if isinstance(quantity, Name):
            return quantity.name in self.states
        if not isinstance(quantity, Call) or quantity.function in CONDITIONS:
            return True
        return all(map(self.is_discrete, quantity.arguments[quantity.function == "if" :]))

    def marginal(self, quantity: Expr) -> Univariate:
        scope, weights = self.points()
        return marginals.of_points(values_at(quantity, scope, len(weights)), weights, self.is_discrete(quantity))

    def predictive(self, distribution: Distribution) -> Univariate:
        return marginals.of_mixed_laws(distribution, *self.points())

    def prob(self, condition: Expr) -> Answer:
        scope, weights = self.points()
        return Answer(min(1.0, float(weights @ numbers_at(condition, scope, len(weights)))))

    def corr(self, a: Expr, b: Expr) -> Answer:
        scope, weights = self.points()
        parts = np.array([numbers_at(quantity, scope, len(weights)) for quantity in (a, b)])
        parts -= parts[:, [np.argmax(weights)]]  # so that a constant has no spread at all
        parts -= (parts @ weights)[:, None]
        return corr_of_deviations(parts * np.sqrt(weights), a, b)

    def sample(self, n: int, rng: np.random.Generator) -> dict[str, Value]:
        scope, weights = self.points()
        chosen = rng.choice(len(weights), n, p=weights)
        return {name: values[chosen] for name, values in scope.items()}


def values_at(quantity: Expr, scope: Scope, size: int) -> Value:
    """A quantity's value at each point: numbers, or labels."""
    value = evaluate(quantity, scope)
    if isinstance(value, str):
        value = Labels(np.array(0), (value,))
    if np.any(value.codes < 0 if isinstance(value, Labels) else np.isnan(value)):
        raise ModelError(explain_nan(quantity, scope))
    if isinstance(value, Labels):
        return Labels(np.broadcast_to(value.codes, size), value.levels)
    return np.broadcast_to(np.asarray(value, float), size)


def numbers_at(quantity: Expr, scope: Scope, size: int) -> Array:
    numbers: Array = as_numbers(values_at(quantity, scope, size))
    if np.isnan(numbers).any():
        raise ModelError(f'"{shorten(quantity)}" is text, not a number. Compare it with a state, as in "x == \'a\'".')
    return numbers
