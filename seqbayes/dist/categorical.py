"""A distribution over a list of labels."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, Self

import attrs
import numpy as np

from seqbayes.arrays import Array, Numbers, quiet
from seqbayes.dist.base import Distribution
from seqbayes.dist.chances import ChanceTable, entries_of, is_table, sums_to_one
from seqbayes.dist.faults import Fault
from seqbayes.dist.law import TIE, Law
from seqbayes.errors import ModelError, shorten, suggest
from seqbayes.expr import (
    Expr,
    Label,
    Labels,
    Parameter,
    Scope,
    Value,
    as_expr,
    as_labels,
    as_numbers,
    call,
    check_functions,
    evaluate,
    evaluate_probability,
    label_key,
    label_text,
    pack,
    pick,
    substitute,
)
from seqbayes.likelihoods import Observations, Relation


def positions_among(labels: tuple[Label, ...], y: Value) -> Array:
    """Where each value stands among the labels, or -1."""
    if isinstance(y, Labels | str):
        return as_labels(y).positions({label_key(label): i for i, label in enumerate(labels)})
    numbers = np.array([as_numbers(label) for label in labels])
    if np.array_equal(numbers, numbers[0] + np.arange(len(numbers))):  # 0, 1, 2, ... needs no search
        with np.errstate(invalid="ignore"):  # what no integer can hold fails the comparison below
            found: Array = np.asarray(y - numbers[0] if numbers[0] else y).astype(np.int32)
        listed = (found.view(np.uint32) < len(numbers)) & (found + numbers[0] == y if numbers[0] else found == y)
        return found if listed.all() else np.where(listed, found, -1)
    order = np.argsort(numbers)
    found = order[np.minimum(np.searchsorted(numbers[order], y), len(numbers) - 1)]
    return np.where(numbers[found] == y, found, -1)


@attrs.frozen(eq=False, slots=False)
class TableLaw(Law):
    """Labels with their chances, along the last axis. Only labels that are all numbers have moments and tails."""

    labels: tuple[Label, ...]
    chances: Array
    log_chances: Array | None = None
    """If they are known better than as the logs of `chances`."""

    discrete = True

    @functools.cached_property
    def values(self) -> Value:
        return pack(self.labels)

    @property
    def numbers(self) -> Array:
        if isinstance(self.values, Labels):
            listed = shorten(", ".join(map(label_text, self.labels)))
            raise ModelError(f"the states {listed} are not all numbers. Ask for a state's probability instead.")
        return np.asarray(self.values)

    def support(self) -> tuple[Numbers, Numbers]:
        return self.numbers.min(), self.numbers.max()

    @quiet
    def log_pdf(self, y: Value) -> Numbers:
        return self._log_pdf(y)

    def _log_pdf(self, y: Value) -> Numbers:
        positions = positions_among(self.labels, y)
        table = np.log(self.chances) if self.log_chances is None else self.log_chances
        logs = table[(*np.indices(self.chances.shape[:-1], sparse=True), positions)]
        return logs if (positions >= 0).all() else np.where(positions < 0, -np.inf, logs)

    def _log_cdf(self, y: Numbers) -> Numbers:
        return np.log(np.vecdot(self.chances, self.numbers <= np.expand_dims(y, -1)))

    def _log_sf(self, y: Numbers) -> Numbers:
        return np.log(np.vecdot(self.chances, self.numbers > np.expand_dims(y, -1)))

    def _quantile(self, p: Numbers) -> Numbers:
        order = np.argsort(self.numbers)
        below = np.cumsum(self.chances[..., order], axis=-1)
        short = (below < np.expand_dims(p, -1) * (1 - TIE)) | (below == 0)
        return self.numbers[order][np.minimum(short.sum(axis=-1), len(order) - 1)]

    def draw(self, uniforms: Array) -> Value:
        """The labels at which the running total of the chances passes these fractions."""
        totals = np.cumsum(self.chances, axis=-1)
        return self.values[(totals[..., :-1] <= uniforms[..., None] * totals[..., -1:]).sum(axis=-1)]

    def sample(self, rng: np.random.Generator, shape: int | tuple[int, ...]) -> Value:
        return self.draw(rng.random(shape))

    def mean(self) -> Numbers:
        return self.chances @ self.numbers

    def var(self) -> Numbers:
        return np.vecdot(self.chances, np.square(self.numbers - np.expand_dims(self.mean(), -1)))

    def mode(self) -> Value:
        return self.values[np.argmax(self.chances, axis=-1)]


@attrs.frozen(slots=False, init=False, repr=False)
class Categorical(Distribution):
    """Labels with their probabilities: `{label: p}`, or `{state: {label: p}}` with `given=` naming the unknown."""

    table: ChanceTable
    given: Expr | None

    discrete = True

    def __init__(self, table: Mapping[Any, Any] | Expr | str, /, *, given: Parameter | None = None) -> None:
        what = "Categorical's table"
        entries = entries_of(table, what)
        if any(map(is_table, entries.values())) != (given is not None):
            raise ModelError(
                "Categorical takes {label: p}, or else {state: {label: p}} with given= naming the unknown."
            )
        chances = ChanceTable.read({"": entries} if given is None else entries, what).summing_to_one(what)
        self._set(chances, None if given is None else check_functions(as_expr(given)))

    def _set(self, table: ChanceTable, given: Expr | None) -> Self:
        object.__setattr__(self, "table", table)
        object.__setattr__(self, "given", given)
        if table.formulas and not self.names and not np.all(self.bind({})[1]):
            raise ModelError("the probabilities in Categorical's table do not sum to 1. Correct them.")
        return self

    @property
    def labels(self) -> tuple[Label, ...]:
        return self.table.columns

    @property
    def expressions(self) -> tuple[Expr, ...]:
        """A state may be text, so it appears as the key of a look-up, which needs no number."""
        if self.given is None:
            return self.table.expressions
        return *self.table.expressions, self._has_row

    @property
    def probabilities(self) -> tuple[Expr, ...]:
        return self.table.expressions

    @functools.cached_property
    def _has_row(self) -> Expr:
        assert self.given is not None
        return call("lookup", as_expr(dict.fromkeys(self.table.rows, 1.0)), self.given)

    def substitute(self, replacements: Mapping[str, Expr]) -> Self:
        given = None if self.given is None else substitute(self.given, replacements)
        return Categorical._set(object.__new__(type(self)), self.table.substitute(replacements), given)

    @quiet
    def bind(self, scope: Scope) -> tuple[Law, Numbers]:
        matrix = self.table.matrix(scope)
        rows: Numbers = 0
        if self.given is not None:
            state = evaluate(self.given, scope)
            rows = positions_among(self.table.rows, state)
            if (rows < 0).any():
                missing = pick(state, rows.shape, np.unravel_index(np.argmin(rows), rows.shape))
                raise ModelError(
                    f"Categorical's table has no row for {self.given} = {shorten(label_text(missing))}. "
                    f"{suggest(missing, map(label_text, self.table.rows))}"
                )
        index = (*np.indices(matrix.shape[:-2], sparse=True), rows)
        chances = matrix[index]
        if not self.table.formulas:
            return TableLaw(self.labels, chances), True
        logs = np.log(matrix)
        for row, column, expr in self.table.formulas:
            logs[..., row, column] = evaluate_probability(expr, scope)[1]
        return TableLaw(self.labels, chances, logs[index]), sums_to_one(chances)

    def value_faults(self, observations: Observations) -> Iterator[Fault]:
        def unlisted(row: int) -> str:
            value = observations.describe(row)
            return f'"{value}" is not a label in the table. {suggest(value, map(label_text, self.labels))}'

        exact = observations.having(Relation.EXACT)
        yield exact & (positions_among(self.labels, observations.values) < 0), unlisted
        if isinstance(pack(self.labels), Labels):
            yield ~exact, unlisted

    def __repr__(self) -> str:
        labels = ", ".join(map(label_text, self.labels))
        return f"Categorical({shorten(labels, 40)}{'' if self.given is None else f'; given={self.given}'})"
