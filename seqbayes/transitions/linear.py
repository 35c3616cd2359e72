"""Unknowns that move together, by a matrix, with normal noise that they may share."""

import contextlib
import functools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

import attrs
import numpy as np
from numpy.typing import ArrayLike

from seqbayes.arrays import Array, Numbers, frozen_array, quiet, side_by_side
from seqbayes.dist import Distribution, Normal
from seqbayes.dist.domains import NON_NEGATIVE, REAL
from seqbayes.dist.faults import Fault
from seqbayes.errors import ModelError, shorten
from seqbayes.expr import (
    Call,
    Constant,
    Expr,
    Name,
    Parameter,
    Scope,
    as_expr,
    call,
    evaluate_numbers,
    label_text,
    pick,
)
from seqbayes.transitions.base import Transition
from seqbayes.transitions.covariance import COVARIANCE, covariance_root, covariance_roots, square_matrix

Entries: TypeAlias = tuple[tuple[float | Expr, ...], ...]
"""A square matrix, by rows. An entry is a number unless it has names."""

Square: TypeAlias = ArrayLike | Sequence[Sequence[Parameter]]


class Coefficients(NamedTuple):
    """`x` becomes `matrix @ x + noise_root @ z`. Entries are numbers or arrays, so only those that vary take room."""

    matrix: list[list[Numbers]]
    noise_root: list[list[Numbers]]
    valid: Numbers


@attrs.frozen(init=False, repr=False, slots=False)
class Linear(Transition):
    """Some unknowns, `x`, become `matrix @ x` plus normal noise of covariance `cov`: once, whatever the gap.

    An entry may be an expression of `dt`, covariates and unknowns that stay still.

    >>> Linear([[1, "dt"], [0, 1]], [["dt**3 / 3", "dt**2 / 2"], ["dt**2 / 2", "dt"]])
    Linear(2 x 2)
    """

    slopes: Entries
    noise: Entries
    is_root: bool
    """Whether `noise` is a square root of the covariance, as it is whenever it has only numbers."""
    names: tuple[str, ...]
    """The unknown of each row, once a move has said."""

    def __init__(self, matrix: Square, cov: Square) -> None:
        slopes, noise = read_entries(matrix, "Linear's matrix"), read_entries(cov, "Linear's cov")
        if len(slopes) != len(noise):
            raise ModelError(
                f"Linear's matrix has {len(slopes)} rows and its cov {len(noise)}. Make them the same size."
            )
        if is_root := not _formulas(noise):
            noise = read_entries(covariance_root(np.array(noise), "Linear's cov"), "Linear's cov")
        self.__attrs_init__(slopes, noise, is_root, ())

    @classmethod
    def of(cls, *fields: Any) -> Self:
        linear = object.__new__(cls)
        linear.__attrs_init__(*fields)
        return linear

    def on(self, names: tuple[str, ...]) -> "Linear":
        return Linear.of(self.slopes, self.noise, self.is_root, names)

    @functools.cached_property
    def matrix(self) -> Array:
        """NaN where an entry is an expression."""
        return _numbers(self.slopes)

    @functools.cached_property
    def noise_root(self) -> Array:
        """All NaN if the covariance has an expression."""
        return _numbers(self.noise) if self.is_root else frozen_array(np.full(self.matrix.shape, np.nan))

    @functools.cached_property
    def expressions(self) -> tuple[Expr, ...]:
        return _formulas((*self.slopes, *self.noise))

    @functools.cached_property
    def uses(self) -> frozenset[str]:
        return frozenset[str]().union(*(expr.names for expr in self.expressions))

    @quiet
    def at(self, scope: Scope) -> Coefficients:
        """Nothing is raised. Unless a full covariance must be factored, only ufuncs are called."""
        values: dict[float | Expr, Numbers] = {expr: evaluate_numbers(expr, scope) for expr in self.expressions}
        matrix, noise = ([[values.get(e, e) for e in row] for row in each] for each in (self.slopes, self.noise))
        valid = all_of(map(REAL.holds, values.values()))
        if self.is_root:
            return Coefficients(matrix, noise, valid)
        size = len(noise)
        if not any(self.noise[i][j] for i in range(size) for j in range(size) if i != j):
            valid = valid & all_of(NON_NEGATIVE.holds(noise[i][i]) for i in range(size))
            return Coefficients(matrix, [list(map(np.sqrt, row)) for row in noise], valid)
        covs = as_matrices(noise)
        if covs.ndim == 3 and [name for name in self.uses if getattr(scope[name], "shape", ())] == ["dt"]:
            _, firsts, kinds = np.unique(scope["dt"], return_index=True, return_inverse=True)  # gaps often repeat
            roots, sound = (each[kinds] for each in covariance_roots(covs[firsts]))
        else:
            roots, sound = covariance_roots(covs)
        return Coefficients(matrix, [[roots[..., i, j] for j in range(size)] for i in range(size)], valid & sound)

    def parameter_faults(self, name: str, covariates: Scope) -> Iterator[Fault]:
        if name == self.names[0] and self.uses <= covariates.keys():
            shape = np.shape(covariates["dt"])
            yield np.logical_not(self.at(covariates).valid), functools.partial(self._complaint, covariates, shape)

    def error(self, scope: Scope, valid: Numbers) -> ModelError:
        """About the first point at which the coefficients are not valid."""
        shape = np.broadcast_shapes(np.shape(valid), *(getattr(scope[name], "shape", ()) for name in self.uses))
        index = np.unravel_index(np.argmin(np.broadcast_to(valid, shape)), shape)
        return ModelError(self._complaint(scope, shape, index))

    def _complaint(self, scope: Scope, shape: tuple[int, ...], index: Any) -> str:
        point = {name: pick(scope[name], shape, index) for name in sorted(self.uses)}
        return f"at {', '.join(f'{name} = {label_text(value)}' for name, value in point.items())}, {self.fault(point)}"

    def fault(self, point: Scope) -> str:
        for expr in self.expressions:
            if not REAL.holds(value := evaluate_numbers(expr, point)):
                return REAL.complaint(f"Linear's entry {shorten(expr)}", value)
        return f"Linear's cov is not a covariance matrix. {COVARIANCE}"

    def in_two(self) -> tuple["Linear", "Linear"]:
        """The matrix alone, and then the noise alone."""
        ones, zeros = (read_entries(scale * np.eye(len(self.slopes)), "") for scale in (1, 0))
        return Linear.of(self.slopes, zeros, True, self.names), Linear.of(ones, self.noise, self.is_root, self.names)

    def cov(self, i: int, j: int) -> Expr:
        return dot(self.noise[i], self.noise[j]) if self.is_root else as_expr(self.noise[i][j])

    def as_distribution(self, name: str) -> Distribution | None:
        """Of an unknown that moves alone."""
        if len(self.slopes) > 1:
            return None
        return Normal(mean=dot(self.slopes[0], [Name(name)]), sd=call("sqrt", self.cov(0, 0)))

    def __repr__(self) -> str:
        return f"Linear({len(self.slopes)} x {len(self.slopes)})"


def read_entries(values: Any, what: str) -> Entries:
    with contextlib.suppress(ModelError):
        return tuple(map(tuple, square_matrix(values, what).tolist()))
    rows = [_items(row) for row in _items(values)]
    if not rows or any(len(row) != len(rows) for row in rows):
        raise ModelError(
            f"{what} is {shorten(values)}. Give a square matrix of numbers or expressions, a row for each unknown."
        )
    exprs = [[REAL.read(f"an entry of {what}", entry) for entry in row] for row in rows]
    return tuple(tuple(e if e.names else float(evaluate_numbers(e, {})) for e in row) for row in exprs)


def _items(listed: Any) -> Sequence[Any]:
    if isinstance(listed, Call):
        return listed.arguments if listed.function == "[]" else ()
    listed = listed.tolist() if isinstance(listed, np.ndarray) else listed
    return listed if isinstance(listed, list | tuple) else ()


def _formulas(entries: Entries) -> tuple[Expr, ...]:
    return tuple(dict.fromkeys(entry for row in entries for entry in row if not isinstance(entry, float)))


def _numbers(entries: Entries) -> Array:
    return frozen_array([[entry if isinstance(entry, float) else math.nan for entry in row] for row in entries])


def dot(first: Iterable[float | Expr], second: Iterable[float | Expr]) -> Expr:
    """The sum of the products, with no term for one that is zero."""
    terms: list[Expr] = [call("*", as_expr(a), as_expr(b)) for a, b in zip(first, second, strict=True) if a and b]
    return functools.reduce(functools.partial(call, "+"), terms or [Constant(0.0)])


def all_of(conditions: Iterable[Numbers]) -> Numbers:
    return functools.reduce(operator.and_, conditions, True)


def as_matrices(rows: list[list[Numbers]]) -> Array:
    """A matrix for each point of the entries' common shape."""
    flat = side_by_side([entry for row in rows for entry in row])
    return flat.reshape(*flat.shape[:-1], len(rows), len(rows))
