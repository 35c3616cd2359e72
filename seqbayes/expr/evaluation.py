"""Evaluate a tree on arrays.

Whatever has no answer (a blank, text in a sum, the log of a negative number, a key that a table lacks) is NaN, and
so is all that depends on it; a branch that is not taken passes nothing on. Conditions are 1, 0 or NaN for that
reason. Whoever meets a NaN in a result asks `culprit` where it came from.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from seqbayes.arrays import Numbers, quiet
from seqbayes.errors import ModelError, shorten, suggest
from seqbayes.expr.labels import Labels, Scope, Value, as_labels, as_numbers, label_key
from seqbayes.expr.probabilities import LogReader
from seqbayes.expr.tree import MEMBERSHIPS, Call, Constant, Expr, Name

FUNCTIONS: dict[str, Callable[..., Numbers]] = {
    "exp": np.exp,
    "log": np.log,
    "log10": np.log10,
    "sqrt": np.sqrt,
    "abs": np.abs,
    "sin": np.sin,
    "cos": np.cos,
    "logistic": special.expit,
    "normal_cdf": special.ndtr,
    "probit": special.ndtri,
    "min": lambda *values: functools.reduce(np.minimum, values),
    "max": lambda *values: functools.reduce(np.maximum, values),
}

# `1 - f(z)`, which as written would lose its digits where `f(z)` is near 1.
_COMPLEMENTS: dict[str, Callable[[Numbers], Numbers]] = {
    "exp": lambda z: 0.0 - np.expm1(z),
    "logistic": lambda z: special.expit(-z),
    "normal_cdf": lambda z: special.ndtr(-z),
}

ROUNDING = "what rounding may have taken"
"""In a scope: an amount that `evaluate_probability` adds to `p` or `1 - p` where the form does not give its log."""


def _ordering(compare: np.ufunc) -> Callable[[Numbers, Numbers], Numbers]:
    def ordering(a: Numbers, b: Numbers) -> Numbers:
        holds, blank = compare(a, b), np.isnan(a) | np.isnan(b)
        return (
            holds.astype(float) if isinstance(blank, np.ndarray) and not blank.any() else np.where(blank, np.nan, holds)
        )

    return ordering


def _power(base: Numbers, exponent: Numbers) -> Numbers:
    """NumPy takes `NaN ** 0` and `1 ** NaN` for 1, which would hide a blank."""
    if isinstance(exponent, float) and abs(exponent) > 0:
        return np.power(base, exponent)
    return np.where(np.isnan(base) | np.isnan(exponent), np.nan, np.power(base, exponent))


def _truth(value: Numbers) -> Numbers:
    return np.abs(np.sign(value))


_NUMERIC: dict[str, Callable[..., Numbers]] = {
    **FUNCTIONS,
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "**": _power,
    "%": np.fmod,  # only the package itself writes this
    "negate": np.negative,
    "<": _ordering(np.less),
    "<=": _ordering(np.less_equal),
    ">": _ordering(np.greater),
    ">=": _ordering(np.greater_equal),
    "not": lambda a: 1.0 - _truth(a),
    "and": lambda a, b: np.where((a == 0) | (b == 0), 0.0, _truth(a) * _truth(b)),
    "or": lambda a, b: np.where((_truth(a) == 1) | (_truth(b) == 1), 1.0, a + b),
}


def _is_text(value: Value) -> bool:
    return isinstance(value, str | Labels)


def _equal(a: Value, b: Value) -> Numbers:
    if not (_is_text(a) and _is_text(b)):
        return np.where(np.equal(as_numbers(a), as_numbers(b)), 1.0, 0.0)
    a, b = as_labels(a), as_labels(b)
    keys = {label_key(level): position for position, level in enumerate(b.levels)}
    positions = a.positions(keys)
    return np.where((positions >= 0) & (positions == b.positions(keys)), 1.0, 0.0)


def _choose(positions: Numbers, options: list[Value]) -> Value:
    """For each element, the option at its position; -1 gives a blank."""
    if any(isinstance(option, dict) for option in options):
        tables = [option if isinstance(option, dict) else {} for option in options]
        keys = dict.fromkeys(key for table in tables for key in table)
        return {key: _choose(positions, [table.get(key, math.nan) for table in tables]) for key in keys}
    if any(map(_is_text, options)):
        parts = [as_labels(option) for option in options]
        starts = np.cumsum([0] + [len(part.levels) for part in parts[:-1]])
        shifted = [np.where(p.codes < 0, -1, p.codes + start) for p, start in zip(parts, starts, strict=True)]
        codes = np.nan_to_num(_choose(positions, shifted), nan=-1).astype(int)
        return Labels(np.asarray(codes), tuple(level for part in parts for level in part.levels))
    if all(isinstance(option, float) for option in options):
        return np.array([*options, math.nan])[positions]
    chosen: Numbers = math.nan
    for position, option in enumerate(options):
        chosen = np.where(positions == position, option, chosen)
    return chosen


def _branch(condition: Value, yes: Value, no: Value) -> Value:
    condition = as_numbers(condition)
    if any(_is_text(side) or isinstance(side, dict) for side in (yes, no)):
        return _choose(np.where(np.isnan(condition), -1, condition == 0), [yes, no])
    return np.where(np.isnan(condition), np.nan, np.where(condition == 0, no, yes))


def _lookup(table: Any, key: Value) -> Value:
    if not isinstance(table, dict):
        raise ModelError("only a table can be looked up with [...]. Write it as {'label': value, ...}.")
    return _choose(as_labels(key).positions({k: position for position, k in enumerate(table)}), list(table.values()))


_GENERAL: dict[str, Callable[..., Value]] = {
    "==": _equal,
    "!=": lambda a, b: 1.0 - _equal(a, b),
    "if": _branch,
    "lookup": _lookup,
    "{}": lambda *flat: dict(zip(map(label_key, flat[::2]), flat[1::2], strict=True)),
    "[]": lambda *items: {float(position): item for position, item in enumerate(items)},
}


def check_functions(expr: Expr) -> Expr:
    """The expression, if it calls only functions that exist, and calls them rightly."""
    if not isinstance(expr, Call):
        return expr
    function, count = expr.function, len(expr.arguments)
    if function in MEMBERSHIPS:
        raise ModelError(f"\"{shorten(expr)}\" needs a list of one or more values, such as ['this', 'that'].")
    if function not in _NUMERIC and function not in _GENERAL:
        raise ModelError(f'there is no function "{shorten(function)}" here. {suggest(function, FUNCTIONS)}')
    several = function in ("min", "max")
    if function in FUNCTIONS and (expr.keywords or (count < 2 if several else count != 1)):
        wanted = "two or more plain arguments" if several else "one plain argument"
        raise ModelError(f'"{shorten(expr)}": {function} takes {wanted}.')
    for argument in expr.arguments:
        check_functions(argument)
    return expr


def _evaluate(expr: Expr, scope: Scope) -> Value:
    if isinstance(expr, Constant):
        return expr.value
    if isinstance(expr, Name):
        if expr.name not in scope:
            raise ModelError(f'"{shorten(expr)}" is not known here. {suggest(expr.name, scope)}')
        return scope[expr.name]
    if expr.function in ("-", "probit"):
        match expr:
            case Call("-", (Constant(1.0), Call(function, (z,)))) if function in _COMPLEMENTS:
                return _COMPLEMENTS[function](_one_number(z, scope))
            case Call("probit", (p,)):
                _, log_p, log_q = evaluate_probability(p, scope)
                return np.where(log_p < log_q, 1.0, -1.0) * special.ndtri_exp(np.minimum(log_p, log_q)) + 0.0
    arguments = [_evaluate(argument, scope) for argument in expr.arguments]
    if expr.function in ("if", "lookup", "{}", "[]"):
        _refuse_tables(expr, {"if": arguments[:1], "lookup": arguments[1:]}.get(expr.function, []))
        return _GENERAL[expr.function](*arguments)
    _refuse_tables(expr, arguments)
    if expr.function in _GENERAL:
        return _GENERAL[expr.function](*arguments)
    return _NUMERIC[expr.function](*map(as_numbers, arguments))


_evaluate_quietly = quiet(_evaluate)


def _one_number(expr: Expr, scope: Scope) -> Numbers:
    _refuse_tables(expr, [value := _evaluate(expr, scope)])
    return as_numbers(value)


def _refuse_tables(expr: Expr, values: list[Value]) -> None:
    for value in values:
        if isinstance(value, dict):
            raise ModelError(f'"{shorten(expr)}" has a whole table where one value is needed. Look one up: table[key].')


def evaluate(expr: Expr, scope: Scope) -> Value:
    """The value of an expression that has passed `check_functions`.

    >>> from seqbayes.expr import parse
    >>> evaluate(parse("2 * x if x > 1 else 0"), {"x": np.array([1.0, 2.0])})
    array([0., 4.])
    """
    if not isinstance(expr, Call):
        return _evaluate(expr, scope)
    _refuse_tables(expr, [value := _evaluate_quietly(expr, scope)])
    return value


def evaluate_numbers(expr: Expr, scope: Scope) -> Numbers:
    return as_numbers(evaluate(expr, scope))


@quiet
def evaluate_probability(expr: Expr, scope: Scope) -> tuple[Numbers, Numbers, Numbers]:
    """`p`, `log(p)` and `log(1 - p)`.

    >>> from seqbayes.expr import parse
    >>> [float(each) for each in evaluate_probability(parse("1 / (1 + exp(-x))"), {"x": 800.0})]
    [1.0, 0.0, -800.0]
    """
    p = _one_number(expr, scope)
    if not isinstance(expr, Call):
        return p, np.log(p), np.log1p(-p)
    log_p, log_q = LogReader(_one_number, scope).logs(expr)
    if expr.function in _COMPLEMENTS:
        return p, log_p, log_q
    # With both logs it is a probability, even if on the way its value has overflowed or been rounded past 1.
    p = np.where(((p >= 0) & (p <= 1)) | np.isnan(log_p + log_q), p, np.minimum(np.exp(log_p), 1.0))
    slack = scope.get(ROUNDING, 0.0)
    return p, np.where(np.isnan(log_p), np.log(p + slack), log_p), np.where(np.isnan(log_q), np.log1p(slack - p), log_q)
