"""A family: a distribution with named numeric parameters. A new distribution is written as one."""

import functools
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self

import attrs

from seqbayes.arrays import Array, Numbers, quiet
from seqbayes.dist.base import Distribution
from seqbayes.dist.domains import REAL, Domain
from seqbayes.dist.faults import Fault
from seqbayes.dist.law import Law
from seqbayes.dist.namesakes import NamesakeError, belief_for
from seqbayes.errors import shorten
from seqbayes.expr import Constant, Expr, Scope, evaluate_numbers, substitute

SHIFT_WORDS = frozenset({"loc", "location", "shift", "threshold", "offset", "gamma"})
SHIFTING = (
    "To shift a family, use its mean or loc if it has one, or take a known threshold from the value: "
    'value = "life - 10". An unknown threshold needs Python: sb.LogLikelihood(lambda x: '
    "sum(scipy.stats.weibull_min.logpdf(y, shape, x, scale) for y in lives))."
)


@attrs.frozen(slots=False, init=False, repr=False)
class Family(Distribution):
    """A subclass declares the domains of its parameters and makes the law."""

    domains: ClassVar[dict[str, Domain]]
    values: ClassVar[Domain] = REAL
    """Where an observation can lie, for some parameters or other."""

    parameters: dict[str, Expr] = attrs.field(eq=lambda parameters: tuple(parameters.items()))

    def __new__(cls, *positional: Any, **named: Any) -> Self:
        if positional:
            raise NamesakeError(
                f"dist.{cls.__name__} takes its arguments by name ({', '.join(cls.domains) or 'it has none'}). "
                f"For a belief, use {belief_for(cls)}."
            )
        for word in SHIFT_WORDS.intersection(named).difference(cls.domains):
            if cls.__module__.startswith("seqbayes."):  # a user's own family may take any argument
                raise NamesakeError(f'dist.{cls.__name__} has no argument "{word}". {SHIFTING}')
        return super().__new__(cls)

    def __init__(self, **parameters: Any) -> None:
        name = type(self).__name__
        read = {key: self.domains[key].read(f"{name}'s {key}", value) for key, value in parameters.items()}
        object.__setattr__(self, "parameters", read)

    @abstractmethod
    def _law(self, *args: Any, **parameters: Any) -> Law:
        """From the parameters, by name. A law's class will do, if its fields have those names."""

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
                holds = self.domains[key].holds(numbers[key])
                valid = holds if valid is True else valid & holds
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
