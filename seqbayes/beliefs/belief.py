"""What every belief can do. The mathematics is in the filter that it holds."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import attrs
import numpy as np

from seqbayes.arrays import Array
from seqbayes.beliefs.arguments import (
    check_states,
    read_draws,
    read_gap,
    read_likelihood,
    read_prediction,
    require_condition,
)
from seqbayes.beliefs.marginal import Marginal
from seqbayes.dist import Distribution
from seqbayes.dist.namesakes import belief_for, only_of_distributions
from seqbayes.errors import AccuracyWarning, Answer, ModelError, inaccuracies, raise_warnings, shorten, suggest
from seqbayes.expr import Expr, Labels, as_expr, check_functions
from seqbayes.filters import planner
from seqbayes.filters.protocol import Filter
from seqbayes.filters.steps import RivalStep, Step
from seqbayes.hidden import is_hidden, shown
from seqbayes.likelihoods import Likelihood
from seqbayes.likelihoods.observations import CHECKSUM_MODULUS
from seqbayes.plots.text import Glossary
from seqbayes.transitions import Move, Process, Transition

if TYPE_CHECKING:
    from matplotlib.figure import Figure

AnyTransition = Transition | Distribution | Process
_CLASSES: dict[str, type["Belief"]] = {}


@attrs.define(eq=False, repr=False)  # no public name can be set, and a frozen class is slow to make
class Belief:
    """An immutable distribution over named unknowns."""

    _filter: Filter
    _checksum: int = 0
    """Of the observations so far, by which rival models and criteria can tell that they were given the same."""
    _labels: Glossary | None = None
    """Of the scenario that it came from, for its figure."""

    observe = only_of_distributions()

    def __init_subclass__(cls) -> None:
        if isinstance(kind := vars(cls).get("kind"), str):
            _CLASSES.setdefault(kind, cls)

    @property
    def kind(self) -> str:
        """Its name in a timeline's `belief` column."""
        return self._filter.kind

    @property
    def unknowns(self) -> tuple[str, ...]:
        return shown(self._filter.unknowns)

    @property
    def log_evidence(self) -> float:
        """The log density of all observations so far; NaN after an improper prior."""
        return self._filter.log_evidence

    @property
    def error(self) -> float:
        """The estimated numerical error of `log_evidence`, in nats."""
        return self._filter.error

    @property
    def warning(self) -> str | None:
        """Why this belief may be less accurate than promised, and what to do."""
        return self._filter.warning

    def update(self, likelihood: Likelihood | Sequence[Likelihood] | Mapping[Any, Any]) -> Self:
        """The belief given an observation: `distribution.observe(...)`, a `LogLikelihood`, or a list of those."""
        later, checksum = self._filter, self._checksum
        for each in likelihood if isinstance(likelihood, (list, tuple)) else (likelihood,):
            if (step := self._read_update(each)) is not None:
                later, checksum = planner.advance(later, step), checksum + step.checksum()
        return self._followed_by(later, checksum)

    def predict(self, transition: AnyTransition | Mapping[Any, Any], dt: float = 1) -> Self:
        """The belief a time `dt` later, under one transition or `{unknown: transition}`."""
        step = self._read_move(transition, read_gap(dt))
        return self if step is None else self._followed_by(planner.advance(self._filter, step), self._checksum)

    def marginal(self, quantity: str | None = None) -> Marginal:
        """The distribution of an unknown, or of an expression of the unknowns."""
        if quantity is None and len(self.unknowns) > 1:
            raise ModelError(f"say which quantity is meant: this belief is about {', '.join(self.unknowns)}.")
        return Marginal(self._filter.marginal(self._read_quantity(self.unknowns[0] if quantity is None else quantity)))

    def predictive(self, distribution: Distribution, /, **covariates: float | str) -> Marginal:
        """The distribution of the next observation, with the doubt about the unknowns included."""
        return Marginal(self._filter.predictive(read_prediction(distribution, covariates, self.unknowns)))

    def mean(self, quantity: str | None = None) -> float:
        return self.marginal(quantity).mean()

    def sd(self, quantity: str | None = None) -> float:
        return self.marginal(quantity).sd()

    def prob(self, condition: str) -> float:
        """The probability of a condition such as `"mu - 2 * sigma < 35"`."""
        return _warned(self._filter.prob(require_condition(self._read_quantity(condition))))

    def corr(self, a: str, b: str) -> float:
        """The correlation of two quantities."""
        return _warned(self._filter.corr(self._read_quantity(a), self._read_quantity(b)))

    def sample(self, n: int, seed: int | None = None) -> dict[str, Array]:
        """Random draws of every unknown."""
        draws = {k: v for k, v in self._filter.sample(*read_draws(n, seed)).items() if not is_hidden(k)}
        return {k: np.array(v.levels)[v.codes] if isinstance(v, Labels) else v for k, v in draws.items()}

    def plot(self, prior: "Belief | None" = None) -> "Figure":
        """A matplotlib figure of each unknown and of pairs of them, set against an earlier belief if one is given."""
        from seqbayes.plots.figures import figure, require_extra
        from seqbayes.views.belief_figure import belief_panels

        require_extra("matplotlib")
        if prior is not None and not (isinstance(prior, Belief) and set(prior.unknowns) & set(self.unknowns)):
            about = ", ".join(self.unknowns)
            raise ModelError(f"the prior is {shorten(repr(prior))}. Give an earlier belief about {shorten(about)}.")
        before, found = None if prior is None else filter_of(prior), list[AccuracyWarning]()
        panels = belief_panels(self._filter, before, self._labels or Glossary(), found)
        raise_warnings(inaccuracies(found))
        return figure(panels, warning=self.warning, stacked=False)

    def _repr_html_(self) -> str:
        from seqbayes.views.card import as_html

        html = as_html(self._filter, type(self).__name__, found := list[AccuracyWarning]())
        raise_warnings(inaccuracies(found))
        return html

    def __repr__(self) -> str:
        summary = self._filter.summary()
        numbers = (f"{name}={summary[name]:.6g}" for name in shown(summary) if name != "error")
        return f"{type(self).__name__}({shorten(', '.join(numbers), 400)})"

    def _begin(self, start: Filter) -> None:
        """How a subclass's constructor ends."""
        Belief.__init__(self, start)
        if start.warning:
            raise_warnings([AccuracyWarning(start.warning)])

    def _followed_by(self, later: Filter, checksum: int) -> Self:
        """The class changes at a hand-over, which no type can foresee. `Self` lets `b = b.update(...)` be checked."""
        if later is self._filter and checksum == self._checksum:
            return self
        if (warning := later.warning) and warning != self.warning:
            raise_warnings([AccuracyWarning(warning)])
        return self._holding(class_after(self, later), later, checksum)

    def _holding(self, kind: type["Belief"], later: Filter, checksum: int) -> Self:
        belief: Any = object.__new__(kind)
        belief._filter, belief._checksum, belief._labels = later, checksum, self._labels  # noqa: SLF001 (of this class)
        return belief  # type: ignore[no-any-return]

    def _read_update(self, given: Any) -> Likelihood | RivalStep | None:
        """None if there is nothing to do, as in `_read_move`."""
        likelihood = read_likelihood(given, self._filter)
        return None if likelihood.is_empty else likelihood

    def _read_move(self, given: Any, dt: float) -> Step | None:
        move = Move.recall(given, self._filter.unknowns, dt)
        return move if dt and move.transitions else None

    def _read_quantity(self, quantity: Any) -> Expr:
        """Any model's unknown may be named, as in `model == 'a' and k > 1`."""
        expr, states = check_functions(as_expr(quantity)), self._filter.states
        if strays := expr.names.difference(self.unknowns):
            for name in sorted(strays.difference(*(member.unknowns for member, _ in self._filter.models.values()))):
                quotes = f" Write a state in quotes: '{name}'." if states else ""
                raise ModelError(f'"{shorten(name)}" is not an unknown. {suggest(name, self.unknowns)}{quotes}')
        check_states(expr, states)
        return expr


def _warned(answer: Answer) -> float:
    raise_warnings(answer.warnings)
    return answer.value


# How the rest of the package passes between a belief and its filter. As functions, they add no name to a belief.


def belief_of(
    held: Filter, checksum: int = 0, cls: type[Belief] | None = None, labels: Glossary | None = None
) -> Belief:
    """The belief that holds a filter: of the class for its kind, unless one is given."""
    belief = object.__new__(cls or _CLASSES.get(held.kind, Belief))
    Belief.__init__(belief, held, checksum, labels)
    return belief


def class_after(earlier: Belief | None, later: Filter) -> type[Belief]:
    """A user's subclass lasts as long as its kind does. A `GaussianGrid` is that only until its first step."""
    if earlier is not None and earlier.kind == later.kind != "grid":
        return type(earlier)
    return _CLASSES.get(later.kind, Belief)


def filter_of(belief: Belief) -> Filter:
    return belief._filter  # noqa: SLF001 (in its own module)


def checksum_of(belief: Belief) -> int:
    return belief._checksum % CHECKSUM_MODULUS  # noqa: SLF001 (in its own module)


def require_belief(value: Any, what: str) -> Belief:
    """The value, if it is a belief. A distribution in its place is pointed to its namesake."""
    if isinstance(value, Belief):
        return value
    if isinstance(value, Distribution):
        kind = type(value)
        raise ModelError(
            f"{what} must be a belief, but dist.{kind.__name__} is a distribution. Use {belief_for(kind)}."
        )
    raise ModelError(f"{what} must be a belief, not {shorten(repr(value))}. Make one with sb.prior({{...}}).")
