"""The likelihood that `distribution.observe(...)` makes."""

import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from seqbayes.arrays import Array, Numbers
from seqbayes.arrays import quiet
from seqbayes.dist.law import Law, zero_where_invalid
from seqbayes.errors import DataError, ImpossibleObservationError, ModelError, shorten, suggest
from seqbayes.expr import Expr, Labels, Scope, Value, as_labels, as_numbers, culprit, explain_nan, gaps, pick
from seqbayes.likelihoods import Counts, Events, Likelihood, Observations, Reading, Readings, Relation, Sample, shape_of
from seqbayes.likelihoods.base import blocks_of

if TYPE_CHECKING:
    from seqbayes.dist.distribution import Distribution, Fault


@attrs.frozen(eq=False, repr=False)
class Observed(Likelihood):
    distribution: "Distribution"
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
            if name in self.covariates and name in unknowns:
                raise ModelError(f'"{name}" is both an unknown and a covariate. Rename the covariate.')
            if name not in self.covariates and name not in unknowns:
                raise ModelError(
                    f'{shorten(self.distribution)} uses "{name}", which is not an unknown of this belief. '
                    f"{suggest(name, unknowns)} A covariate is given as observe(value, {name}=...)."
                )

    def faults(self) -> Iterator[tuple[int, str]]:
        """Each row that cannot be used, with the reason."""
        distribution = self.distribution
        distribution.require_proper("describe an observation")
        found = [*distribution.value_faults(self.observations)]
        if self.covariates:
            found += [*covariate_gaps(distribution.expressions, self.covariates)]
            found += distribution.parameter_faults(self.covariates)
        bad = np.zeros(len(self), bool)
        for rows, _ in found:
            bad |= rows
        for row in np.flatnonzero(bad & self.observations.present).tolist():
            yield row, next(say(row) for rows, say in found if np.broadcast_to(rows, bad.shape)[row])

    def refuse_impossible(self) -> None:
        if self.distribution.labels:
            return
        ruled_out = self.distribution.rules_out(as_numbers(self.observations.values), self.covariates)
        if ruled_out is not False and (rows := ruled_out & self.observations.having(Relation.EXACT)).any():
            row = int(np.argmax(rows))
            message = f"observing {self.describe(row)} is impossible. Correct the value, or choose another family."
            raise ImpossibleObservationError(message, row)

    def log_rows(self, at: Scope) -> Array:
        return self._log_rows(at, or_nan=False)

    def log_rows_or_nan(self, at: Scope) -> Array:
        return self._log_rows(at, or_nan=True)

    @quiet
    def log_value(self, at: Scope, *, or_nan: bool = False) -> Array:
        """Without covariates all rows have one law, which is made and checked once."""
        if self.covariates or not self._groups:
            return Likelihood.log_value(self, at, or_nan=or_nan)
        total, counts = np.zeros(shape_of(at)), self.observations.counts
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
        seen, index = self.observations, (rows, *[None] * axes)
        covariates = {name: values[index] for name, values in self.covariates.items()}
        scope = {**at, **covariates}
        law, valid = self.distribution.bind(scope) if or_nan else self.distribution.at(scope)
        logs = self._checked(self.log_under(law, relation, index), valid, relation, scope, covariates, or_nan=or_nan)
        return logs if seen.counts is None else logs * seen.counts[index]

    def _checked(
        self, logs: Numbers, valid: Numbers, relation: Relation, scope: Scope, covariates: Scope, *, or_nan: bool
    ) -> Numbers:
        if not (np.all(valid) and np.max(logs, initial=-np.inf) < np.inf):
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
        weights = np.concatenate([part.weights for part in parts])
        columns = [
            _join([part.observations.values for part in parts]),
            np.concatenate([_filled(part.observations.relations, len(part)) for part in parts]),
            np.concatenate([_filled(part.observations.uppers, len(part)) for part in parts]),
            *(_join([part.covariates[name] for part in parts]) for name in self.covariates),
        ]
        rows, counts = _distinct(columns, weights)
        values, relations, uppers, *covariates = (column[rows] for column in columns)
        exact = relations == Relation.EXACT
        if not covariates and exact.sum() > 2:
            summary = self.distribution.summarise(as_numbers(values)[exact], counts[exact])
            if summary is not None:
                values, counts = np.r_[summary[0], as_numbers(values)[~exact]], np.r_[summary[1], counts[~exact]]
                relations, uppers = (np.r_[np.zeros(len(summary[0])), rest[~exact]] for rest in (relations, uppers))
        seen = Observations(values, counts=None if (counts == 1).all() else counts)
        seen = seen if exact.all() else attrs.evolve(seen, relations=relations.astype(np.int8), uppers=uppers)
        return [Observed(self.distribution, seen, dict(zip(self.covariates, covariates, strict=True)))]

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


def covariate_gaps(expressions: Sequence[Expr], covariates: Scope) -> Iterator["Fault"]:
    """Rows on which an expression needs a covariate that is blank, or is text in place of a number."""
    for expr in expressions:
        for part, rows in gaps(expr, covariates):

            def say(row: int, part: Expr = part) -> str:
                point = {name: pick(covariates[name], covariates[name].shape, row) for name in part.names}
                name = str(culprit(part, point))
                if name in point and not isinstance(point[name], str):
                    return f'"{name}" is blank, but a value is needed. Fill it in.'
                return explain_nan(part, point)

            yield rows, say


def _log_bound(law: Law, relation: Relation, limit: Array, upper: Array | None) -> Numbers:
    if relation in (Relation.BELOW, Relation.AT_LEAST, Relation.BETWEEN):
        limit = law.just_below(limit)
    if relation == Relation.BETWEEN:
        return law.log_between(limit, upper)
    return law.log_cdf(limit) if relation in (Relation.BELOW, Relation.AT_MOST) else law.log_sf(limit)


def _filled(values: Array | None, rows: int) -> Array:
    return np.zeros(rows) if values is None else np.nan_to_num(values)


def _join(columns: list[Value]) -> Value:
    if not any(isinstance(column, Labels) for column in columns):
        return np.concatenate(columns)
    parts = [as_labels(column) for column in columns]
    positions = {level: i for i, level in enumerate(dict.fromkeys(level for part in parts for level in part.levels))}
    codes = [np.array([*(positions[level] for level in part.levels), -1])[part.codes] for part in parts]
    return Labels(np.concatenate(codes), tuple(positions))


def _distinct(columns: list[Value], weights: Array) -> tuple[Array, Array]:
    """One row of each set of identical rows that have any weight, and the set's total weight."""
    keys = np.array([column.codes if isinstance(column, Labels) else column for column in columns], float)
    order = np.flatnonzero(weights)
    order = order[np.lexsort(keys[:, order])]
    starts = np.flatnonzero(np.diff(keys[:, order], prepend=np.nan).any(axis=0))
    return order[starts], np.add.reduceat(weights[order], starts)
