"""A distribution is data: a family, and an expression for each parameter. With values for the names, it is a `Law`."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, Self, TypeAlias

import attrs
import numpy as np

from seqbayes.arrays import Array, Numbers
from seqbayes.dist.domains import REAL, Domain
from seqbayes.arrays import quiet
from seqbayes.dist.law import Law, zero_where_invalid
from seqbayes.dist.namesakes import NamesakeError, belief_for, family_for, only_of_beliefs
from seqbayes.dist.observed import Observed
from seqbayes.errors import DataError, ModelError, shorten, suggest
from seqbayes.expr import (
    Constant,
    Expr,
    Label,
    Scope,
    Value,
    as_numbers,
    evaluate_numbers,
    explain_nan,
    label_key,
    pick,
    substitute,
)
from seqbayes.likelihoods import (
    Counts,
    Events,
    Observations,
    Reading,
    Readings,
    Relation,
    Sample,
    read_covariate,
    read_observations,
)

Fault: TypeAlias = tuple[Numbers, Callable[[int], str]]
"""The rows on which something is wrong, and what to say about one of them."""

_NON_DETECTS = {"nd", "n.d.", "bdl", "lod", "loq", "not detected", "non-detect"}


class Distribution(ABC):
    """The base of every family. Users need only `observe`; the rest is for the beliefs."""

    update = predict = marginal = predictive = prob = only_of_beliefs()

    @property
    def discrete(self) -> bool:
        return False

    @property
    def proper(self) -> bool:
        return True

    @property
    def labels(self) -> tuple[Label, ...]:
        """The values of a distribution that lists them."""
        return ()

    def observe(self, value: Any, /, **covariates: Any) -> Observed:
        """The likelihood of a value, a bound or a blank, or of a sequence of those.

        Covariates give values to the names that are not unknowns: one for all rows, or one for each.
        """
        observations = read_observations(value, self.labels)
        if not covariates and isinstance(value, (float, int)) and self.takes_any_number and not math.isinf(value):
            return Observed(self, observations, covariates)
        for name in covariates.keys() - self.names:
            raise ModelError(
                f'{shorten(self)} does not use the covariate "{name}". {suggest(name, sorted(self.names))}'
            )
        columns = {name: read_covariate(name, given, len(observations)) for name, given in covariates.items()}
        observed = Observed(self, observations, columns)
        for row, message in observed.faults():
            raise DataError(f"observation {row + 1}: {message}" if len(observed) > 1 else message, row)
        return observed

    @functools.cached_property
    def takes_any_number(self) -> bool:
        self.require_proper("describe an observation")
        return not self.discrete

    def require_proper(self, purpose: str) -> None:
        if not self.proper:
            raise ModelError(f"{self} is improper, so it cannot {purpose}. Use a proper distribution.")

    @property
    @abstractmethod
    def expressions(self) -> tuple[Expr, ...]: ...

    @functools.cached_property
    def names(self) -> frozenset[str]:
        return frozenset[str]().union(*(expr.names for expr in self.expressions))

    @abstractmethod
    def substitute(self, replacements: Mapping[str, Expr]) -> Self:
        """The distribution with some of its names replaced, and checked again."""

    @abstractmethod
    def bind(self, scope: Scope) -> tuple[Law, Numbers]:
        """The law, and where its parameters are in their domains. Nothing is checked, and only ufuncs are called."""

    def at(self, scope: Scope) -> tuple[Law, Numbers]:
        """As `bind`, but a parameter that is NaN is an error."""
        law, valid = self.bind(scope)
        if not np.all(valid):
            self.refuse_nan(scope)
        return law, valid

    @functools.cached_property
    def constant_law(self) -> Law:
        """The law of a distribution that has no names."""
        return self.bind({})[0]

    def undefined_at(self, scope: Scope) -> Numbers:
        """Where a parameter is NaN."""
        return functools.reduce(np.logical_or, (np.isnan(evaluate_numbers(e, scope)) for e in self.expressions), False)

    def refuse_nan(self, scope: Scope) -> None:
        for expr in self.expressions:
            if np.any(np.isnan(evaluate_numbers(expr, scope))):
                raise ModelError(f"in {shorten(self)}, {explain_nan(expr, scope)}")

    def law(self, scope: Scope | None = None) -> Law:
        """The law, for uses such as drawing, which need the parameters in their domains everywhere."""
        scope = {name: value for name, value in (scope or {}).items() if name in self.names}
        law, valid = self.at(scope)
        if not np.all(valid):
            shape = np.broadcast_shapes(np.shape(valid), *(getattr(value, "shape", ()) for value in scope.values()))
            index = np.unravel_index(np.argmin(np.broadcast_to(valid, shape)), shape)
            where = ", ".join(f"{name} = {pick(value, shape, index)}" for name, value in sorted(scope.items()))
            raise ModelError(f"{shorten(self)} has a parameter outside its domain at {where}. Keep it inside.")
        return law

    @quiet
    def log_density(self, y: Value, scope: Scope) -> Numbers:
        """The log density at `y`: never NaN, and `-inf` where a parameter is outside its domain."""
        law, valid = self.at(scope)
        return zero_where_invalid(law.log_pdf(y if self.labels else as_numbers(y)), valid)

    def value_faults(self, observations: Observations) -> Iterator[Fault]:
        """Values that are not of the kind that this distribution describes."""
        y = as_numbers(observations.values)

        def not_a_number(row: int) -> str:
            text = observations.describe(row)
            if label_key(text) in _NON_DETECTS:
                return f'"{text}" is a non-detect with no limit. Write it with its detection limit, such as "<0.5".'
            return f'"{text}" is not a finite number. Give a number, a bound such as "<5", or a blank.'

        yield ~np.isfinite(y), not_a_number
        if self.discrete:
            fraction = observations.having(Relation.EXACT) & (np.floor(y) != y)
            yield (
                fraction,
                lambda row: f"{observations.describe(row)} is not a whole number, as {self} needs. Correct it.",
            )

    def parameter_faults(self, covariates: Scope) -> Iterator[Fault]:
        """Rows whose covariates alone put a parameter outside its domain."""
        return iter(())

    def rules_out(self, y: Array, covariates: Scope) -> Numbers:
        """Exact values that are impossible whatever the unknowns are."""
        return False

    def lacks_density(self, covariates: Scope) -> Numbers:
        """Rows on which all the probability is at one point, whatever the unknowns are."""
        return False

    def summarise(self, y: Array, counts: Array) -> tuple[Array, Array] | None:
        """A few values and counts with the same likelihood as these, if the family has sufficient statistics."""
        return None

    def as_counts(self, name: str, seen: Observations, covariates: Scope) -> Counts | None:
        return None

    def as_events(self, name: str, seen: Observations, covariates: Scope) -> Events | None:
        return None

    def as_readings(self, unknowns: tuple[str, ...], seen: Observations, covariates: Scope) -> Readings | None:
        return None

    def as_reading(self, unknowns: tuple[str, ...], y: float, covariates: Scope) -> Reading | None:
        return None

    def as_sample(self, mean: str, sd: str, seen: Observations, covariates: Scope) -> Sample | None:
        return None


def require_distribution(value: Any, what: str) -> Distribution:
    """The value, if it is a distribution. A belief in its place is pointed to its namesake."""
    if isinstance(value, Distribution):
        return value
    kind = type(value).__name__
    if hasattr(value, "unknowns"):
        raise ModelError(f"{what} must be a distribution, but sb.{kind} is a belief. Use {family_for(type(value))}.")
    remedy = (
        "Wrap it in dist.from_scipy(...)" if hasattr(value, "logcdf") else "Use one such as dist.Normal(mean=0, sd=1)"
    )
    raise ModelError(f"{what} must be a distribution, not {shorten(repr(value))}. {remedy}.")


@attrs.frozen(slots=False, init=False, repr=False)
class Family(Distribution):
    """A distribution with named numeric parameters. A subclass declares their domains and makes the law."""

    domains: ClassVar[dict[str, Domain]]
    values: ClassVar[Domain] = REAL
    """Where an observation can lie, for some parameters or other."""

    parameters: dict[str, Expr] = attrs.field(eq=lambda parameters: tuple(parameters.items()))

    def __new__(cls, *positional: Any, **_: Any) -> Self:
        if positional:
            raise NamesakeError(
                f"dist.{cls.__name__} takes its arguments by name ({', '.join(cls.domains) or 'it has none'}). "
                f"For a belief, use {belief_for(cls)}."
            )
        return super().__new__(cls)

    def __init__(self, **parameters: Any) -> None:
        name = type(self).__name__
        read = {key: self.domains[key].read(f"{name}'s {key}", value) for key, value in parameters.items()}
        object.__setattr__(self, "parameters", read)

    @abstractmethod
    def _law(self, *args: Any, **parameters: Any) -> Law: ...

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return tuple(self.parameters.values())

    def substitute(self, replacements: Mapping[str, Expr]) -> Self:
        return type(self)(**{key: substitute(expr, replacements) for key, expr in self.parameters.items()})

    @quiet
    def bind(self, scope: Scope) -> tuple[Law, Numbers]:
        numbers = {key: evaluate_numbers(expr, scope) for key, expr in self.parameters.items()}
        valid: Numbers = True
        for key, expr in self.parameters.items():
            if expr.names:
                valid = valid & self.domains[key].holds(numbers[key])
        return self._law(**numbers), valid

    def parameter_faults(self, covariates: Scope) -> Iterator[Fault]:
        for key, expr in self.parameters.items():
            if expr.names and expr.names <= covariates.keys():
                numbers = evaluate_numbers(expr, covariates)
                what = f"{type(self).__name__}'s {key} ({shorten(expr)})"
                yield ~self.domains[key].holds(numbers), functools.partial(_complaint, self.domains[key], what, numbers)

    def rules_out(self, y: Array, covariates: Scope) -> Numbers:
        return self.values is not REAL and ~self.values.holds(y)

    def __repr__(self) -> str:
        shown = (f"{key}={expr}" for key, expr in self.parameters.items() if (key, expr) != ("noise", Constant(0.0)))
        return f"{type(self).__name__}({', '.join(shown)})"


def _complaint(domain: Domain, what: str, numbers: Array, row: int) -> str:
    return domain.complaint(what, numbers[row])
