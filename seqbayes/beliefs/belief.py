"""What every belief can do. This class reads and checks what users pass in; each subclass supplies the mathematics."""

import datetime
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import attrs
import numpy as np

from seqbayes.arrays import Array
from seqbayes.dist import Distribution
from seqbayes.dist.distribution import require_distribution
from seqbayes.dist.namesakes import belief_for, family_for, only_of_distributions
from seqbayes.errors import DataError, ModelError, shorten, suggest, warn
from seqbayes.expr import (
    Call,
    Constant,
    Expr,
    Label,
    Labels,
    Name,
    Value,
    as_expr,
    call,
    check_functions,
    check_name,
    label_key,
    label_text,
    pick,
)
from seqbayes.filters.protocol import Stack
from seqbayes.filters.steps import Steps, Stretch
from seqbayes.likelihoods import Likelihood
from seqbayes.likelihoods.observations import CHECKSUM_MODULUS
from seqbayes.marginals import Marginal
from seqbayes.transitions import Move, Transition

if TYPE_CHECKING:
    from matplotlib.figure import Figure

AnyTransition = Transition | Distribution
_NUMBERS = (float, int, np.integer, np.floating)
MOST_DRAWS = 10**8  # 800 MB for each unknown


@attrs.frozen(eq=False, repr=False)
class Belief(ABC):
    """An immutable distribution over named unknowns. All of its state is in attrs fields."""

    kind: ClassVar[str]
    """Its name in a timeline's `belief` column."""

    _seen: int
    """A checksum of the observations so far, by which rival models can tell that they saw the same."""

    observe = only_of_distributions()

    @property
    @abstractmethod
    def unknowns(self) -> tuple[str, ...]: ...

    @property
    @abstractmethod
    def log_evidence(self) -> float:
        """The log density of all observations so far; NaN after an improper prior."""

    @property
    def error(self) -> float:
        """The estimated numerical error of `log_evidence`, in nats."""
        return 0.0

    @property
    def warning(self) -> str | None:
        """Why this belief may be less accurate than promised, and what to do."""
        return None

    def update(self, likelihood: Likelihood | Sequence[Likelihood] | Mapping[Any, Any]) -> "Belief":
        """The belief given an observation: `distribution.observe(...)`, a `LogLikelihood`, or a list of those."""
        belief = self
        for each in likelihood if isinstance(likelihood, (list, tuple)) else (likelihood,):
            belief = belief._updated(each if isinstance(each, Likelihood) else belief._read_likelihood(each))
        return self._announce(belief)

    def predict(self, transition: AnyTransition | Mapping[str, Any], dt: float = 1) -> "Belief":
        """The belief a time `dt` later, under one transition or `{unknown: transition}`."""
        return self._announce(self._moved(Move.recall(transition, self.unknowns, read_gap(dt))))

    def marginal(self, quantity: str | None = None) -> Marginal:
        """The distribution of an unknown, or of an expression of the unknowns."""
        if quantity is None and len(self.unknowns) > 1:
            raise ModelError(f"say which quantity is meant: this belief is about {', '.join(self.unknowns)}.")
        return self._marginal(self._read_quantity(self.unknowns[0] if quantity is None else quantity))

    def predictive(self, distribution: Distribution, /, **covariates: float | str) -> Marginal:
        """The distribution of the next observation, with the doubt about the unknowns included."""
        return self._predictive(read_prediction(distribution, covariates, self.unknowns))

    def mean(self, quantity: str | None = None) -> float:
        return self.marginal(quantity).mean()

    def sd(self, quantity: str | None = None) -> float:
        return self.marginal(quantity).sd()

    def prob(self, condition: str) -> float:
        """The probability of a condition such as `"mu - 2 * sigma < 35"`."""
        return self._prob(require_condition(self._read_quantity(condition)))

    def corr(self, a: str, b: str) -> float:
        """The correlation of two quantities."""
        return self._corr(self._read_quantity(a), self._read_quantity(b))

    def sample(self, n: int, seed: int | None = None) -> dict[str, Array]:
        """Random draws of every unknown."""
        if not (isinstance(n, int | np.integer) and 0 <= n <= MOST_DRAWS):
            raise ModelError(f"the number of draws is {shorten(n)}. Give a whole number from 0 to {MOST_DRAWS:,}.")
        try:
            rng = np.random.default_rng(seed)
        except (TypeError, ValueError):
            raise ModelError(f"the seed is {shorten(repr(seed))}. Give a whole number, 0 or more.") from None
        draws = self._sample(int(n), rng)
        return {k: np.array(v.levels)[v.codes] if isinstance(v, Labels) else v for k, v in draws.items()}

    def plot(self, prior: "Belief | None" = None) -> "Figure":
        """A matplotlib figure of each unknown and of pairs of them, set against an earlier belief if one is given."""
        from seqbayes.plots.figures import figure, require_extra
        from seqbayes.views.belief_figure import portrait

        require_extra("matplotlib")
        if prior is not None and not (isinstance(prior, Belief) and set(prior.unknowns) & set(self.unknowns)):
            about = ", ".join(self.unknowns)
            raise ModelError(f"the prior is {shorten(repr(prior))}. Give an earlier belief about {shorten(about)}.")
        return figure(portrait(self, prior), warning=self.warning, stacked=False)

    def _repr_html_(self) -> str:
        from seqbayes.views.card import as_html

        return as_html(self)

    def __repr__(self) -> str:
        summary = ", ".join(f"{name}={value:.6g}" for name, value in self._summary().items() if name != "error")
        return f"{type(self).__name__}({shorten(summary, 400)})"

    # What a subclass supplies. The arguments have been checked.

    @abstractmethod
    def _update(self, likelihood: Likelihood) -> "Belief":
        """A new belief, given any number of rows of which at least one is not missing."""

    @abstractmethod
    def _predict(self, move: Move) -> "Belief":
        """The belief after a move over one `dt`, which is more than 0."""

    @abstractmethod
    def _marginal(self, quantity: Expr) -> Marginal: ...

    @abstractmethod
    def _predictive(self, distribution: Distribution) -> Marginal: ...

    @abstractmethod
    def _prob(self, condition: Expr) -> float: ...

    @abstractmethod
    def _corr(self, a: Expr, b: Expr) -> float: ...

    @abstractmethod
    def _sample(self, n: int, rng: np.random.Generator) -> dict[str, Value]: ...

    @abstractmethod
    def _summary(self) -> dict[str, float]:
        """A timeline's numbers: `NAME_mean` and `NAME_sd`, or `NAME_STATE`; then `log_evidence` and `error`.

        What is undefined is NaN or infinite, with no warning.
        """

    @property
    def _states(self) -> dict[str, tuple[Label, ...]]:
        """The states of each discrete unknown."""
        return {}

    @property
    def _priors(self) -> Mapping[str, Distribution]:
        """The priors, if the belief still holds them."""
        return {}

    def _stack(self) -> Stack | None:
        """A closed-form belief as a stack of one."""
        return None

    def _scan(self, steps: Steps) -> Stretch | None:
        """Take as many of the first rows at once as is easy. It must not raise: stop short of a row that would."""
        return None

    def _smooth(self, steps: Steps) -> Stack | Sequence["Belief"]:
        """Starting from this belief, the belief on each row given all the rows."""
        raise ModelError(f"a {self.kind} belief cannot be smoothed. Categorical, Gaussian and Grid can.")

    def _read_likelihood(self, given: Any) -> Likelihood:
        remedy = "Give distribution.observe(value), sb.LogLikelihood(function), or a list of those."
        if isinstance(given, Mapping):
            remedy = "Only a Categorical belief takes {state: probability}. " + remedy
        elif isinstance(given, Belief):
            remedy = f"sb.{type(given).__name__} is a belief. Use {family_for(type(given))} and its observe(value)."
        raise ModelError(f"{shorten(repr(given))} is not a likelihood. {remedy}")

    # What the runner calls: the same steps, with no Python warning.

    def _updated(self, likelihood: Likelihood) -> "Belief":
        likelihood.check(self.unknowns)
        if likelihood.is_empty:
            return self
        likelihood.refuse_impossible()
        return self._update(likelihood)._having_seen(self._seen + likelihood.checksum())

    def _moved(self, move: Move) -> "Belief":
        return self._predict(move)._having_seen(self._seen) if move.dt and move.transitions else self

    def _having_seen(self, checksum: int) -> Self:
        checksum %= CHECKSUM_MODULUS
        return self if checksum == self._seen else self._replace(_seen=checksum)

    def _announce(self, successor: "Belief") -> "Belief":
        if successor.warning and successor.warning != self.warning:
            warn(successor.warning)
        return successor

    def _read_quantity(self, quantity: Any) -> Expr:
        expr = check_functions(as_expr(quantity))
        for name in sorted(expr.names.difference(self.unknowns)):
            quotes = f" Write a state in quotes: '{name}'." if self._states else ""
            raise ModelError(f'"{shorten(name)}" is not an unknown. {suggest(name, self.unknowns)}{quotes}')
        check_states(expr, self._states)
        return expr

    def _set(self, **fields: Any) -> None:
        """For `__init__` alone."""
        for name, value in {"_seen": 0, **fields}.items():
            object.__setattr__(self, name, value)

    def _replace(self, **changes: Any) -> Self:
        """A copy with some fields changed, which does not pass through the public constructor."""
        copy = object.__new__(type(self))
        for field in self.__attrs_attrs__:
            name = field.name
            object.__setattr__(copy, name, changes[name] if name in changes else getattr(self, name))
        return copy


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


def read_prediction(distribution: Any, covariates: Mapping[str, Any], unknowns: tuple[str, ...]) -> Distribution:
    """The distribution of the next observation, checked, with its covariates written in."""
    checked = require_distribution(distribution, "the argument of predictive")
    checked.require_proper("describe an observation")
    observed = checked.observe(None, **covariates)
    observed.check(unknowns)
    constants = {name: pick(column, (1,), 0) for name, column in observed.covariates.items()}
    for name in (name for name, value in constants.items() if value != value):
        raise DataError(f'the covariate "{name}" is blank, but a value is needed. Fill it in.')
    return checked.substitute({name: Constant(value) for name, value in constants.items()}) if constants else checked


def read_gap(dt: Any) -> float:
    if isinstance(dt, np.timedelta64 | datetime.timedelta):
        raise ModelError(f"dt is the duration {shorten(dt)}. Give a number, in the unit of time of the transition.")
    if not (isinstance(dt, _NUMBERS) and 0 <= dt < math.inf):
        raise ModelError(f"dt is {shorten(dt)}. Give a finite number, 0 or more: time does not run backwards.")
    return float(dt)


def require_condition(expr: Expr) -> Expr:
    """The expression as one that is 1 or 0. A bare unknown counts as true where it is not zero."""
    if isinstance(expr, Call) and expr.function in ("<", "<=", ">", ">=", "==", "!=", "and", "or", "not"):
        return expr
    if isinstance(expr, Call) and expr.function not in ("if", "lookup"):
        raise ModelError(f'"{shorten(expr)}" is not a condition. Compare it with something, as in "x > 5".')
    return call("not", call("not", expr))


def check_states(expr: Expr, states: Mapping[str, tuple[Label, ...]]) -> None:
    """Refuse a comparison with a state that does not exist, which would be silently false."""
    if not isinstance(expr, Call) or expr.names.isdisjoint(states):
        return
    match expr.function, expr.arguments:
        case "==" | "!=", (Name(name), Constant(label)) | (Constant(label), Name(name)) if name in states:
            keys = list(map(label_key, states[name]))
            # A number that is not among numbered states is merely a value with no probability.
            if label_key(label) not in keys and (isinstance(label, str) or all(isinstance(key, str) for key in keys)):
                known = map(label_text, states[name])
                raise ModelError(f'"{shorten(label_text(label))}" is not a state of {name}. {suggest(label, known)}')
    for child in expr.children:
        check_states(child, states)


def read_priors(priors: Any) -> dict[str, Distribution]:
    """A checked copy of `{name: distribution}`, in which each may use the unknowns before it."""
    if isinstance(priors, Belief):
        kind = type(priors)
        raise ModelError(f"sb.{kind.__name__} is a belief, not priors. Give {{name: {family_for(kind)}}}.")
    if not (isinstance(priors, Mapping) and priors):
        raise ModelError(f"the priors are {shorten(repr(priors))}. Give {{name: distribution}} for each unknown.")
    read: dict[str, Distribution] = {}
    for name, prior in priors.items():
        prior = require_distribution(prior, f'the prior of "{check_name(name)}"')
        for stray in sorted(prior.names - read.keys()):
            remedy = "List that one first." if stray in priors and stray != name else suggest(stray, read)
            raise ModelError(f'the prior of "{name}" uses "{stray}", which is not an unknown before it. {remedy}')
        read[name] = prior
    return read
