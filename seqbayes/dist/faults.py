"""What can be wrong with the rows that a distribution observes: their values, their covariates, or rounding."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from seqbayes.arrays import Array, Numbers, quiet
from seqbayes.dist.thresholds import MOST_ROUNDING, ROUNDING_ERROR
from seqbayes.expr import (
    ROUNDING,
    Expr,
    Scope,
    as_numbers,
    culprit,
    evaluate_numbers,
    explain_nan,
    gaps,
    label_key,
    pack,
    pick,
)
from seqbayes.likelihoods import Likelihood, Observations, Relation

Fault: TypeAlias = tuple[Numbers, Callable[[int], str]]
"""The rows on which something is wrong, and what to say about one of them."""

_NON_DETECTS = {"nd", "n.d.", "bdl", "lod", "loq", "not detected", "non-detect"}
_PROBED_LEVELS = np.r_[1e-4, 1e-3, (np.arange(28) + 0.5) / 28, 1 - 1e-3, 1 - 1e-4]


def faulty_rows(faults: Sequence[Fault], seen: Observations) -> Iterator[tuple[int, str]]:
    """Each row that is present and has a fault, with what to say about its first."""
    bad = np.zeros(len(seen), bool)
    for rows, _ in faults:
        bad |= rows
    for row in np.flatnonzero(bad & seen.present).tolist() if bad.any() else ():
        yield row, next(say(row) for rows, say in faults if np.broadcast_to(rows, bad.shape)[row])


def not_numbers(seen: Observations) -> Fault:
    def say(row: int) -> str:
        text = seen.describe(row)
        if label_key(text) in _NON_DETECTS:
            return f'"{text}" is a non-detect with no limit. Write it with its detection limit, such as "<0.5".'
        return f'"{text}" is not a finite number. Give a number, a bound such as "<5", or a blank.'

    return ~np.isfinite(as_numbers(seen.values)), say


def not_whole(seen: Observations, distribution: object) -> Fault:
    y = as_numbers(seen.values)
    rows = seen.having(Relation.EXACT) & (np.floor(y) != y)
    return rows, lambda row: f"{seen.describe(row)} is not a whole number, as {distribution} needs. Correct it."


def covariate_gaps(expressions: Sequence[Expr], covariates: Scope) -> Iterator[Fault]:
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


def any_undefined(expressions: Sequence[Expr], scope: Scope) -> Numbers:
    """Where one of them is NaN."""
    return functools.reduce(np.logical_or, (np.isnan(evaluate_numbers(e, scope)) for e in expressions), False)


@quiet
def rounding_matters(likelihood: Likelihood, at: Scope, weights: Array) -> bool:
    """Whether an error of rounding in its probabilities would change it, at points spread through a posterior."""
    picks = np.searchsorted(np.cumsum(weights), np.sum(weights) * _PROBED_LEVELS)
    index = np.unravel_index(picks, np.shape(weights))
    points = {name: pack(pick(at[name], weights.shape, i) for i in zip(*index, strict=True)) for name in at}
    nudged = likelihood.log_value({**points, ROUNDING: ROUNDING_ERROR}, or_nan=True)
    return bool(np.any(nudged - likelihood.log_value(points, or_nan=True) > MOST_ROUNDING))
