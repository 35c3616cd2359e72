"""A distribution is data: a family, and an expression for each parameter. Observing one makes a likelihood.

With values for its names, a distribution is a `Law`. `Distribution` and `Observed` share this module because each needs
the other: the first makes the second, which asks it for laws and shapes.
"""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, Self

import attrs
import numpy as np

from seqbayes.arrays import Array, Numbers, everywhere, quiet
from seqbayes.dist.faults import (
    Fault,
    any_undefined,
    covariate_gaps,
    faulty_rows,
    not_numbers,
    not_whole,
    rounding_matters,
)
from seqbayes.dist.law import Law, zero_where_invalid
from seqbayes.dist.namesakes import family_for, is_belief, only_of_beliefs
from seqbayes.dist.thresholds import MOST_COPIES
from seqbayes.errors import DataError, ImpossibleObservationError, ModelError, shorten, suggest
from seqbayes.expr import (
    Expr,
    Label,
    Scope,
    Value,
    as_numbers,
    evaluate_numbers,
    explain_nan,
    never_rounds,
    pick,
)
from seqbayes.likelihoods import (
    Counts,
    Events,
    Likelihood,
    Observations,
    Reading,
    Readings,
    Relation,
    Sample,
    read_covariate,
    read_observations,
    shape_of,
)
from seqbayes.likelihoods.base import blocks_of
from seqbayes.likelihoods.merging import merged_rows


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

    @property
    def probabilities(self) -> tuple[Expr, ...]:
        """Those of its expressions that are probabilities."""
        return ()

    @functools.cached_property
    def rounded(self) -> Expr | None:
        """A probability whose form may let it round to 0 or 1, if it has one."""
        return next((p for p in self.probabilities if not never_rounds(p)), None)

    def observe(self, value: Any, /, **covariates: Any) -> "Observed":
        """The likelihood of a value, a bound or a blank, or of a sequence of those.

        Covariates give values to the names that are not unknowns: one for all rows, or one for each.
        """
        if not covariates and isinstance(value, (float, int)) and self.takes_any_number and not math.isinf(value):
            return Observed(self, Observations(np.array([float(value)])), covariates)
        observations = read_observations(value, self.labels)
        for name in covariates.keys() - self.names:
            raise ModelError(
                f'{shorten(self)} does not use the covariate "{name}". {suggest(name, sorted(self.names))}'
            )
        rows, present = len(observations), observations.present if covariates else None
        columns = {name: read_covariate(name, given, rows, present) for name, given in covariates.items()}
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
        if not everywhere(valid):
            self.refuse_nan(scope)
        return law, valid

    @functools.cached_property
    def constant_law(self) -> Law:
        """The law of a distribution that has no names."""
        return self.bind({})[0]

    def undefined_at(self, scope: Scope) -> Numbers:
        """Where a parameter is NaN."""
        return any_undefined(self.expressions, scope)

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
        law, valid = self.at(scope) if self.names else (self.constant_law, True)
        return zero_where_invalid(law.log_pdf(y if self.labels else as_numbers(y)), valid)

    def value_faults(self, observations: Observations) -> Iterator[Fault]:
        """Values that are not of the kind that this distribution describes."""
        yield not_numbers(observations)
        if self.discrete:
            yield not_whole(observations, self)

    def parameter_faults(self, covariates: Scope) -> Iterator[Fault]:
        """Rows whose covariates alone put a parameter outside its domain."""
        return iter(())

    @functools.cached_property
    def is_unbounded(self) -> bool:
        """Whether it rules out no value at all, unless covariates do."""
        return self.rules_out(np.empty(0), {}) is False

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
    if is_belief(value):
        raise ModelError(f"{what} must be a distribution, but sb.{kind} is a belief. Use {family_for(type(value))}.")
    remedy = (
        "Wrap it in dist.from_scipy(...)" if hasattr(value, "logcdf") else "Use one such as dist.Normal(mean=0, sd=1)"
    )
    shown = value if isinstance(value, Expr) else repr(value)
    raise ModelError(f"{what} must be a distribution, not {shorten(shown)}. {remedy}.")


@attrs.frozen(eq=False, repr=False)
class Observed(Likelihood):
    distribution: Distribution
    observations: Observations
    covariates: dict[str, Value]
    """An entry for each row."""

    def __len__(self) -> int:
        return len(self.observations)

    def __repr__(self) -> str:
        values = [self.observations.describe(row) for row in range(min(len(self), 5))] + ["..."] * (len(self) > 5)
        return f"{self.distribution}.observe([{', '.join(values)}])"

    def take(self, rows: slice | Array) -> "Observed":
        covariates = {name: values[rows] for name, values in self.covariates.items()}
        return Observed(self.distribution, self.observations.take(rows), covariates)

    def across(self, parameters: Scope) -> "Observed":
        """With its rows down one axis, and values of some parameters along a second. It is for `as_readings`."""
        covariates = {name: values[:, None] for name, values in self.covariates.items()}
        return Observed(self.distribution, self.observations.take(np.s_[:, None]), {**covariates, **parameters})

    def counting(self, counts: Array | None) -> "Observed":
        """The same rows, each standing for this many observations; or for one."""
        return attrs.evolve(self, observations=attrs.evolve(self.observations, counts=counts))

    @property
    def weights(self) -> Array:
        return self.observations.weights

    @property
    def is_empty(self) -> bool:
        value = self.observations.single
        return not self.observations.present.any() if value is None else value != value

    def describe(self, row: int) -> str:
        return f"{self.observations.describe(row)} from {shorten(self.distribution)}"

    def checksum(self) -> int:
        return self.observations.checksum()

    def check(self, unknowns: tuple[str, ...]) -> None:
        for name in self.distribution.names:
            if name in unknowns:
                if name in self.covariates:
                    raise ModelError(f'"{name}" is both an unknown and a covariate. Rename the covariate.')
            elif name not in self.covariates:
                raise ModelError(
                    f'{shorten(self.distribution)} uses "{name}", which is not an unknown of this belief. '
                    f"{suggest(name, unknowns)} A covariate is given as observe(value, {name}=...)."
                )

    def among(self, unknowns: Sequence[str]) -> list[str]:
        return [name for name in unknowns if name in self.distribution.names]

    def faults(self) -> Iterator[tuple[int, str]]:
        """Each row that cannot be used, with the reason."""
        distribution = self.distribution
        distribution.require_proper("describe an observation")
        found = [*distribution.value_faults(self.observations)]
        if self.covariates:
            found += covariate_gaps(distribution.expressions, self.covariates)
            found += distribution.parameter_faults(self.covariates)
        yield from faulty_rows(found, self.observations)

    def refuse_impossible(self) -> None:
        if (self.distribution.is_unbounded and not self.covariates) or self.distribution.labels:
            return
        ruled_out = self.distribution.rules_out(as_numbers(self.observations.values), self.covariates)
        if ruled_out is not False and (rows := ruled_out & self.observations.having(Relation.EXACT)).any():
            row = int(np.argmax(rows))
            message = f"observing {self.describe(row)} is impossible. Correct the value, or choose another family."
            raise ImpossibleObservationError(message, row)

    @property
    def may_round(self) -> bool:
        return self.distribution.rounded is not None

    def rounding_warning(self, at: Scope, weights: Array) -> str | None:
        if not (self.may_round and rounding_matters(self, at, weights)):
            return None
        return (
            f'the probability "{shorten(self.distribution.rounded)}" comes so near 0 or 1 that rounding changes '
            "the result. Write it with logistic(z), normal_cdf(z) or 1 - exp(-z), which keep their precision."
        )

    def log_rows(self, at: Scope) -> Array:
        return self._log_rows(at, or_nan=False)

    def log_rows_or_nan(self, at: Scope) -> Array:
        return self._log_rows(at, or_nan=True)

    @quiet
    def log_value(self, at: Scope, *, or_nan: bool = False) -> Array:
        """Without covariates all rows have one law, which is made and checked once."""
        if self.covariates or not self._groups:
            return Likelihood.log_value(self, at, or_nan=or_nan)
        total, counts = np.zeros(shape_of(at)), self.multipliers
        law, valid = self.distribution.bind(at) if or_nan else self.distribution.at(at)
        for relation, rows in self._groups:
            summed: Numbers = 0.0
            for block in blocks_of(len(rows), total.size):
                index = (rows[block], *[None] * total.ndim)
                logs = self.log_under(law, relation, index)
                summed = summed + (logs if counts is None else logs * counts[index]).sum(axis=0)
            total += self._checked(summed, valid, relation, at, {}, or_nan=or_nan)
        return total

    @functools.cached_property
    def multipliers(self) -> Array | None:
        """The rows' counts, unless a log likelihood times those would be rounded too coarsely to compare points."""
        if (counts := self.observations.counts) is not None and (total := self.weights.sum()) > MOST_COPIES:
            raise DataError(
                f"the counts of {shorten(self.distribution)} come to {total:.3g}, and without a closed form the limit "
                f"is {MOST_COPIES:.0e}. Observe their total instead, as one Binomial or Poisson value."
            )
        return counts

    @functools.cached_property
    def _groups(self) -> list[tuple[Relation, Array]]:
        """The rows that hold a value in each relation that occurs."""
        seen = self.observations
        relations = [Relation.EXACT] if seen.relations is None else map(Relation, sorted(set(seen.relations.tolist())))
        return [(relation, rows) for relation in relations if len(rows := np.flatnonzero(seen.having(relation)))]

    @quiet
    def _log_rows(self, at: Scope, or_nan: bool) -> Array:
        seen, shape = self.observations, shape_of(at)
        if seen.relations is None and seen.present.all():
            logs = self._log_group(Relation.EXACT, slice(None), at, len(shape), or_nan)
            return np.broadcast_to(logs, (len(self), *shape))
        logs = np.zeros((len(self), *shape))
        for relation, rows in self._groups:
            logs[rows] = self._log_group(relation, rows, at, len(shape), or_nan)
        return logs

    def _log_group(self, relation: Relation, rows: slice | Array, at: Scope, axes: int, or_nan: bool) -> Numbers:
        """The log likelihood of rows that all hold a value in one relation."""
        index = (rows, *[None] * axes)
        covariates = {name: values[index] for name, values in self.covariates.items()}
        scope = {**at, **covariates}
        law, valid = self.distribution.bind(scope) if or_nan else self.distribution.at(scope)
        logs = self._checked(self.log_under(law, relation, index), valid, relation, scope, covariates, or_nan=or_nan)
        return logs if (counts := self.multipliers) is None else logs * counts[index]

    def _checked(
        self, logs: Numbers, valid: Numbers, relation: Relation, scope: Scope, covariates: Scope, *, or_nan: bool
    ) -> Numbers:
        if not (everywhere(valid) and np.maximum.reduce(logs, None, initial=-np.inf) < np.inf):
            logs = zero_where_invalid(logs, valid)
            if or_nan:  # far out, an infinite density may be mere overflow
                logs = np.where(self.distribution.undefined_at(scope) | (logs == np.inf), np.nan, logs)
            self._require_density(logs, covariates, relation)
        return logs

    def log_under(self, law: Law, relation: Relation, index: Any) -> Numbers:
        """The log probability under a law of some rows that hold a value in one relation. Nothing is checked."""
        seen = self.observations
        y = seen.values[index]
        if relation == Relation.EXACT:
            return law.log_pdf(y if self.distribution.labels else as_numbers(y))
        return _log_bound(law, relation, as_numbers(y), None if seen.uppers is None else seen.uppers[index])

    def _require_density(self, logs: Array, covariates: Scope, relation: Relation) -> None:
        if relation == Relation.EXACT and np.any(self.distribution.lacks_density(covariates)):
            raise ModelError(
                f"{shorten(self.distribution)} is an exact observation, which only a Gaussian belief can take. "
                "Give it an sd above 0."
            )
        if np.max(logs, initial=-np.inf) == np.inf:
            raise DataError(
                f"{shorten(self.distribution)} has an infinite density at a value on the edge of its range. "
                "Give that value as a bound, such as below(0.01)."
            )

    @property
    def batch_key(self) -> Hashable:
        return self.distribution, frozenset(self.covariates)

    def merged(self, others: Sequence[Any]) -> list[Likelihood]:
        parts: list[Observed] = [self, *others]
        seen, covariates = [part.observations for part in parts], [part.covariates for part in parts]
        return [Observed(self.distribution, *merged_rows(seen, covariates, self.distribution.summarise))]

    def as_counts(self, name: str) -> Counts | None:
        return self.distribution.as_counts(name, self.observations, self.covariates)

    def as_events(self, name: str) -> Events | None:
        return self.distribution.as_events(name, self.observations, self.covariates)

    def as_readings(self, unknowns: tuple[str, ...]) -> Readings | None:
        return self.distribution.as_readings(unknowns, self.observations, self.covariates)

    def as_reading(self, unknowns: tuple[str, ...]) -> Reading | None:
        value = self.observations.single
        return None if value is None else self.distribution.as_reading(unknowns, value, self.covariates)

    def as_sample(self, mean: str, sd: str) -> Sample | None:
        return self.distribution.as_sample(mean, sd, self.observations, self.covariates)


def _log_bound(law: Law, relation: Relation, limit: Array, upper: Array | None) -> Numbers:
    if relation in (Relation.BELOW, Relation.AT_LEAST, Relation.BETWEEN):
        limit = law.just_below(limit)
    if relation == Relation.BETWEEN:
        return law.log_between(limit, upper)
    return law.log_cdf(limit) if relation in (Relation.BELOW, Relation.AT_MOST) else law.log_sf(limit)
