"""What the conjugate beliefs share: a few numbers as state, and a Grid to hand over to when a step has no closed form.

A family says which priors and likelihoods have its shape, and which laws answer its queries. It does so for
parameters that may be arrays, so that the same lines serve one belief and a stack of a million.
"""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self, TypeAlias

import attrs
import numpy as np

from seqbayes import marginals
from seqbayes.arrays import Array, Numbers
from seqbayes.beliefs.belief import Belief
from seqbayes.dist import Distribution
from seqbayes.dist.domains import Domain
from seqbayes.dist.law import Law
from seqbayes.errors import DataError, ModelError, shorten
from seqbayes.expr import Expr, Scope, Value
from seqbayes.filters.exact.conjugate.batch import ConjugateStack
from seqbayes.filters.exact.conjugate.queries import chance_of, law_of
from seqbayes.filters.grid import Grid
from seqbayes.filters.protocol import Stack
from seqbayes.filters.steps import Steps
from seqbayes.kernels import conjugate as kernels
from seqbayes.likelihoods import Likelihood
from seqbayes.marginals import Marginal
from seqbayes.transitions import Move

Parameters: TypeAlias = Sequence[Numbers]
Priors: TypeAlias = Mapping[str, Distribution]
Rows: TypeAlias = tuple[Array, Array, Array, Array]
"""A likelihood's closed-form shape: which rows fit, their log constants, and the two numbers that `absorb` takes."""


@attrs.frozen(init=False, eq=False, repr=False)
class Conjugate(Belief):
    _family: ClassVar[int]

    _unknowns: tuple[str, ...]
    _roles: tuple[str, ...]
    """The same names, in the family's own order."""
    _state: tuple[float, ...]
    """The log evidence and the parameters, as the kernels lay them out."""

    # What a family supplies.

    @classmethod
    @abstractmethod
    def _recognise(cls, priors: Priors, covariates: Scope) -> tuple[tuple[str, ...], Parameters] | None:
        """The roles and the parameters, if the priors have this family's shape. They may be improper."""

    @abstractmethod
    def _rows(self, likelihood: Likelihood) -> Rows | None: ...

    @abstractmethod
    def _laws(self, parameters: Parameters) -> dict[str, Law]:
        """The marginal law of each unknown."""

    @abstractmethod
    def _next(self, parameters: Parameters, distribution: Distribution, covariates: Scope) -> Law | None:
        """The law of the next observation, if it has a closed form."""

    @abstractmethod
    def _as_grid(self) -> Belief: ...

    def _total(self, u: Array, v: Array) -> tuple[float, float, float]:
        """Many rows as one."""
        return float(u.sum()), float(v.sum()), 0.0

    @classmethod
    def _stack_of(cls, priors: Priors, covariates: Scope, count: int) -> Stack | None:
        """A belief for each of `count` keys, if the priors have this family's shape."""
        if (found := cls._recognise(priors, covariates)) is None:
            return None
        proper = all(prior.proper for prior in priors.values())
        if not proper and cls._family != kernels.NORMAL:
            return None
        template = object.__new__(cls)
        template._set(_unknowns=tuple(priors), _roles=found[0], _state=())
        columns = [np.broadcast_to(value, count) for value in (0.0 if proper else np.nan, *found[1])]
        return ConjugateStack(template, np.stack(columns, axis=1, dtype=float))

    # The steps.

    @property
    def unknowns(self) -> tuple[str, ...]:
        return self._unknowns

    @property
    def log_evidence(self) -> float:
        return self._state[0]

    def _with(self, state: Sequence[float]) -> Self:
        return self._replace(_state=tuple(map(float, state)))

    def _update(self, likelihood: Likelihood) -> Belief:
        rows = self._rows(likelihood)
        if rows is None or not rows[0].all():
            return self._as_grid()._update(likelihood)
        _, log_constant, u, v = rows
        state = list(self._state)
        kernels.absorb(self._family, state, float(log_constant.sum()), *self._total(u, v))
        if not math.isfinite(state[-1]):
            raise DataError(f"{shorten(likelihood)} is so large that the arithmetic overflows. Use larger units.")
        return self._with(state)

    def _fading(self, move: Move) -> tuple[Numbers, Parameters] | None:
        """The power that is kept and the parameters to fade toward, if the move forgets within the family."""
        forgetting = move.as_forgetting()
        found = forgetting and self._recognise(forgetting[1], move.scope)
        return (forgetting[0], found[1]) if forgetting and found and found[0] == self._roles else None

    def _predict(self, move: Move) -> Belief:
        state, fading = list(self._state), self._fading(move)
        if fading and kernels.fade(self._family, state, float(fading[0]), fading[1]):
            return self._with(state)
        if any("Grid" not in step.takers for step in move.transitions.values()):
            raise move.refusal(type(self).__name__)
        return self._as_grid()._predict(move)

    def _stack(self) -> ConjugateStack:
        return ConjugateStack.of([self])

    def _smooth(self, steps: Steps) -> Stack | Sequence[Belief]:
        if any(np.any(move.dt) for move in steps.moves):
            return self._as_grid()._smooth(steps)
        final: Belief = self  # nothing moves, so every row is about the same unknowns
        for likelihood in steps.likelihoods:
            final = final._updated(likelihood)
        stack = final._stack()
        return [final] * len(steps) if stack is None else stack.take(np.zeros(len(steps), int))

    def _handing_over(self, priors: dict[str, Distribution], history: Sequence[Likelihood] = ()) -> Belief:
        return Grid._taking_over(priors, self.log_evidence, history)._having_seen(self._seen)

    # The queries.

    def _marginal(self, quantity: Expr) -> Marginal:
        laws = self._laws(self._state[1:])
        if (law := law_of(laws, quantity, {})) is not None:
            return marginals.of_law(law)
        name = min(quantity.names, default=self._roles[0])
        return marginals.of_transformed(laws[name], name, quantity)

    def _predictive(self, distribution: Distribution) -> Marginal:
        law = self._next(self._state[1:], distribution, {}) if distribution.names else distribution.law()
        return self._as_grid()._predictive(distribution) if law is None else marginals.of_law(law)

    def _prob(self, condition: Expr) -> float:
        laws = self._laws(self._state[1:])
        if (chance := chance_of(laws, condition, {})) is not None:
            return float(chance)
        name = min(condition.names, default=self._roles[0])
        return marginals.prob_of(laws[name], name, condition)

    def _corr(self, a: Expr, b: Expr) -> float:
        return self._as_grid()._corr(a, b)

    def _sample(self, n: int, rng: np.random.Generator) -> dict[str, Value]:
        return {name: law.sample(rng, n) for name, law in self._laws(self._state[1:]).items()}

    def _columns(self, state: Sequence[Numbers]) -> dict[str, Numbers]:
        laws, columns = self._laws(state[1:]), {}
        for name in self._unknowns:
            columns[f"{name}_mean"], columns[f"{name}_sd"] = laws[name].mean(), laws[name].sd()
        return columns | {"log_evidence": state[0], "error": np.zeros_like(state[0])}

    def _summary(self) -> dict[str, float]:
        return {name: float(value) for name, value in self._columns(self._state).items()}


def read_number(domain: Domain, what: str, value: Any) -> float:
    """A constructor's argument, which unlike a distribution's cannot be an expression."""
    if not isinstance(value, float | int | np.integer | np.floating):
        kind = what.partition("'")[0]
        hint = f" For a distribution whose parameters are expressions, use dist.{kind}." * (kind in ("Beta", "Gamma"))
        raise ModelError(f"{what} is {shorten(repr(value))}, but a belief needs a number.{hint}")
    if not domain.holds(value):
        raise ModelError(domain.complaint(what, float(value)))
    return float(value)


def known_law(distribution: Distribution, covariates: Scope) -> Any:
    """The law, if the covariates settle it and keep every parameter in its domain; or else None."""
    if not distribution.names <= covariates.keys():
        return None
    law, valid = distribution.bind(covariates)
    return law if np.all(valid) else None
