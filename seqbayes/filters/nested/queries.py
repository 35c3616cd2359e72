"""Answers about inner unknowns: at each outer point the exact filter gives a law, and the outer filter averages those.

That is what it does for the next observation too. So each such quantity is put to it as a distribution, and gets the
same checks: of the cells, of the tails, and of the particles' number.
"""

import functools
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np
from scipy import special

from seqbayes import marginals
from seqbayes.dist import Distribution
from seqbayes.dist.categorical import TableLaw
from seqbayes.dist.distribution import Family
from seqbayes.errors import AccuracyWarning, Answer, ModelError
from seqbayes.expr import (
    Call,
    Constant,
    Expr,
    Name,
    Scope,
    Value,
    call,
    evaluate_numbers,
    label_text,
    pack,
    substitute,
)
from seqbayes.expr.tree import COMPARISONS
from seqbayes.filters.exact.chain.filter import ChainBatch
from seqbayes.filters.exact.conjugate.filter import ConjugateBatch
from seqbayes.filters.exact.kalman.filter import KalmanBatch
from seqbayes.filters.exact.kalman.reduction import DRAWN, affine_parts
from seqbayes.filters.grid.still.filter import StillGrid
from seqbayes.filters.nested.conditional import Conditional, ConjugateConditional
from seqbayes.filters.nested.conjugate import ConjugateSplit
from seqbayes.filters.nested.inner import Inner
from seqbayes.filters.nested.likelihoods import InStates
from seqbayes.filters.nested.split import Split
from seqbayes.filters.particle.still.filter import StillParticles
from seqbayes.filters.points import values_at
from seqbayes.filters.protocol import Filter
from seqbayes.likelihoods import Likelihood
from seqbayes.marginals import Undefined, Univariate
from seqbayes.marginals.correlation import corr_of_marginals
from seqbayes.marginals.integrals import EDGE
from seqbayes.marginals.ranges import range_of
from seqbayes.marginals.univariate import Delegating, MomentsFirst

Target = TypeVar("Target", Expr, Distribution)

_NEGLIGIBLE = 1e-13  # a state with less probability cannot change one of 1e-9 by much


class _Unreached(Delegating):
    """Of a quantity that uses an inner unknown with so few finite moments. The lattice does not follow that tail."""

    def __init__(self, inner: Univariate, order: int) -> None:
        super().__init__(inner)
        self._order = order

    def mean(self) -> float:
        return self._doubted(self._inner.mean(), "mean") if self._order == 0 else self._inner.mean()

    def var(self) -> float:
        return self._doubted(self._inner.var(), "sd")

    def _doubted(self, value: float, what: str) -> float:
        if np.isfinite(value):
            self.warn(f"the {what} {EDGE}")
        return value


class NestedQueries(Filter):
    __slots__ = ()

    outer: StillGrid | StillParticles
    inner: Inner

    @abstractmethod
    def holding(self, quantities: Mapping[str, Expr]) -> Filter:
        """A plain filter of the outer unknowns and of these inner quantities, which are affine."""

    def why_undefined(self, *expressions: Expr) -> str | None:
        """After improper priors, the observations may not yet determine what these need."""
        return None

    def marginal(self, quantity: Expr) -> Univariate:
        split = self.inner.split
        if quantity.names.isdisjoint(split.inner):
            return self.outer.marginal(quantity)
        if reason := self.why_undefined(quantity):
            return Undefined(reason)
        if split.is_chain:
            if quantity.names.isdisjoint(split.outer):
                values_at(quantity, {split.inner[0]: pack(split.states)}, len(split.states))  # which refuses NaN
                return self.outer.predictive(Conditional(self.inner, quantity))
            return self._by_state(quantity, lambda outer, own: outer.marginal(own))
        if split.has_law(quantity):
            return self._averaged_law(quantity)
        joint, own, warnings = self._reduced(quantity)
        return joint.marginal(own).with_warnings(warnings)

    def predictive(self, distribution: Distribution) -> Univariate:
        split = self.inner.split
        if distribution.names.isdisjoint(split.inner):
            return self.outer.predictive(distribution)
        if reason := self.why_undefined(*distribution.expressions):
            return Undefined(reason)
        if split.is_chain:
            return self._by_state(distribution, lambda outer, own: outer.predictive(own))
        if split.has_law(distribution):
            return self._averaged_law(distribution)
        joint, law, warnings = self._reduced(distribution)
        return joint.predictive(law).with_warnings(warnings)

    def prob(self, condition: Expr) -> Answer:
        split = self.inner.split
        if condition.names.isdisjoint(split.inner):
            return self.outer.prob(condition)
        if self.why_undefined(condition) or (split.is_chain and condition.names.isdisjoint(split.outer)):
            return self.marginal(condition).truth()
        if split.is_chain:
            cases, warnings = self._cases(condition, self.outer.update)
            answers = [(chance, outer.prob(own)) for chance, outer, own in cases]
            warnings += [each for _, answer in answers for each in answer.warnings]
            return Answer(min(1.0, sum(chance * answer.value for chance, answer in answers)), warnings)
        match range_of(condition, self.unknowns, {}):
            case quantity, low, high if split.has_law(quantity) and low <= high:
                marginal = self.marginal(quantity)
                one_sided = marginal.sf(low) if high == np.inf else marginal.cdf(high) if low == -np.inf else None
                p = marginal.between(low, high) if one_sided is None else one_sided
                return Answer(float(p), marginal.take_warnings())
        joint, own, warnings = self._reduced(condition)
        answer = joint.prob(own)
        return Answer(answer.value, [*answer.warnings, *warnings])

    def corr(self, a: Expr, b: Expr) -> Answer:
        if (a.names | b.names).isdisjoint(self.inner.split.inner):
            return self.outer.corr(a, b)
        return corr_of_marginals(self.marginal, a, b)

    def sample(self, n: int, rng: np.random.Generator) -> dict[str, Value]:
        drawn = self.outer.sample(n, rng)
        drawn |= self.draws_given(drawn, rng)
        return {name: drawn[name] for name in self.unknowns}

    def draws_given(self, outer: Scope, rng: np.random.Generator) -> dict[str, Value]:
        """A draw of the inner unknowns at each of some points."""
        if reason := self.why_undefined(*map(Name, self.inner.split.inner)):
            raise ModelError(f"the belief cannot be sampled: {reason}")
        batch = self.inner.laws_at(self.inner.points(outer)[0]).batch
        if isinstance(batch, ChainBatch):
            return {batch.name: TableLaw(batch.states, batch.chances.T).sample(rng, len(batch))}
        if isinstance(batch, ConjugateBatch):
            return {name: law.sample(rng, len(batch)) for name, law in batch.laws.items()}
        scores = rng.standard_normal(batch.variances.shape) * np.sqrt(batch.variances)
        return dict(zip(batch.unknowns, batch.means + np.einsum("ijn,jn->in", batch.lower, scores), strict=True))

    def _averaged_law(self, target: Expr | Distribution) -> Univariate:
        split = self.inner.split
        given = ConjugateConditional if isinstance(split, ConjugateSplit) else Conditional
        answer = self.outer.predictive(given(self.inner, target))
        orders = self.outer.estimator.orders[len(split.outer) :] if isinstance(self.outer, StillGrid) else ()
        heavy = [order for name, order in zip(split.inner, orders, strict=False) if name in target.names and order < 2]
        return _Unreached(answer, min(heavy)) if heavy else answer

    def _cases(
        self, target: Target, update: Callable[[Likelihood], Any]
    ) -> tuple[list[tuple[float, Filter, Target]], list[AccuracyWarning]]:
        """For each form that the states give a target: its probability, the outer filter given it, and that form."""
        split, summary = self.inner.split, self.summary()
        (name,), forms = split.inner, dict[Target, list[int]]()
        for position, state in enumerate(split.states):
            if summary[f"{name}_{label_text(state)}"] > _NEGLIGIBLE:
                forms.setdefault(_rewritten(_substituted(target, {name: Constant(state)}), _folded), []).append(
                    position
                )
        given = [update(InStates(self.inner, np.array(states))) for states in forms.values()]
        chances = special.softmax([each.log_integral for each in given])
        warnings = [AccuracyWarning(each.warning) for each in given if each.warning and each.warning != self.warning]
        return list(zip(chances.tolist(), given, forms, strict=True)), warnings

    def _by_state(self, target: Target, ask: Callable[[Filter, Target], Univariate]) -> Univariate:
        def mixed(update: Callable[[Likelihood], Any], *, checked: bool = True) -> Univariate:
            cases, warnings = self._cases(target, update)
            parts = [ask(outer, form) for _, outer, form in cases]
            return marginals.of_mixture(parts, [chance for chance, *_ in cases]).with_warnings(warnings * checked)

        if isinstance(outer := self.outer, StillGrid):
            return mixed(outer.update)
        # A rare state hardly counts toward a mean, so particles are tempered toward it only for other answers.
        return MomentsFirst(mixed(outer.reweighed, checked=False), lambda: mixed(outer.update))

    def _reduced(self, target: Target) -> tuple[Filter, Target, list[AccuracyWarning]]:
        """For a query with no closed form: a plain filter of as few inner quantities as it needs, and it in those."""
        inner = self.inner.split.inner
        quantities: dict[str, Expr] = {name: Name(name) for name in inner if name in target.names}
        expressions = target.expressions if isinstance(target, Distribution) else [target]
        parts = {str(part): part for expr in expressions for part in affine_parts(expr, inner)}
        if len(parts) < len(quantities) and isinstance(target, Call | Family) and self._are_independent(parts.values()):
            quantities, names = parts, {part: Name(text) for text, part in parts.items()}
            target = _rewritten(target, functools.partial(_with_parts, names))
        joint = _holding(self, tuple(quantities.items()))
        said = [joint.warning != self.warning and joint.warning, joint.kind != self.kind and DRAWN]
        return joint, target, [AccuracyWarning(each) for each in said if each]

    def _are_independent(self, quantities: Iterable[Expr]) -> bool:
        point = self.inner.points(self.outer.sample(1, np.random.default_rng(0)))[0]
        batch = self.inner.laws_at(point).batch
        assert isinstance(batch, KalmanBatch)
        rows = np.array([batch.loadings(each, point.scope)[1][:, 0] for each in quantities])
        return bool(np.linalg.matrix_rank(rows / (np.abs(rows).max(axis=1, keepdims=True) + 1e-300), 1e-8) == len(rows))


def has_closed_form(split: Split, target: Expr | Distribution) -> bool:
    """Whether a query about a quantity, a condition or the next observation can do without a plain filter."""
    if split.is_chain or target.names.isdisjoint(split.inner):
        return True
    limited = None if isinstance(target, Distribution) else range_of(target, target.names, {})
    return split.has_law(limited[0] if limited else target)


@functools.lru_cache(maxsize=4)  # a row of a timeline may ask several things of one quantity
def _holding(nested: NestedQueries, quantities: tuple[tuple[str, Expr], ...]) -> Filter:
    return nested.holding(dict(quantities))


def _substituted(target: Target, given: Mapping[str, Expr]) -> Target:
    return target.substitute(given) if isinstance(target, Distribution) else substitute(target, given)


def _rewritten(target: Any, rewrite: Callable[[Expr], Expr]) -> Any:
    """Of the distributions, only a family can be made again from its expressions."""
    if isinstance(target, Family):
        return type(target)(**{key: rewrite(expr) for key, expr in target.parameters.items()})
    return target if isinstance(target, Distribution) else rewrite(target)


def _with_parts(replacements: Mapping[Expr, Expr], expr: Expr) -> Expr:
    if expr in replacements or not isinstance(expr, Call):
        return replacements.get(expr, expr)
    return call(expr.function, *(_with_parts(replacements, each) for each in expr.arguments))


def _folded(expr: Expr) -> Expr:
    """With each choice made whose condition is known, so that states which lead to one form share it."""
    if not isinstance(expr, Call):
        return expr
    if expr.function == "if" and not expr.arguments[0].names:
        return _folded(expr.arguments[1 if evaluate_numbers(expr.arguments[0], {}) else 2])
    if expr.function in COMPARISONS and not expr.names:
        return call("==", Constant(1.0), Constant(float(evaluate_numbers(expr, {}))))
    return call(expr.function, *map(_folded, expr.arguments))
