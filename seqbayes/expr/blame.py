"""Find out why an expression is NaN, so that a message can name the cause."""

import functools
import math
from collections.abc import Iterator

import numpy as np

from seqbayes.arrays import Numbers
from seqbayes.errors import ModelError, shorten
from seqbayes.expr.evaluation import check_functions, evaluate, evaluate_numbers
from seqbayes.expr.labels import Label, Scope, as_labels, label_key, label_text, pick
from seqbayes.expr.tree import Call, Expr, table_entries


def gaps(expr: Expr, known: Scope, needed: Numbers = True) -> Iterator[tuple[Expr, Numbers]]:
    """Each part that the known names alone settle, with the places where it is needed and yet NaN."""
    if expr.names.isdisjoint(known):
        return
    if not isinstance(expr, Call) or _settles(known, expr):
        yield expr, needed & np.isnan(evaluate_numbers(expr, known))
        return
    first, *rest = expr.arguments or [expr]
    if expr.function == "if" and _settles(known, first):
        condition = evaluate_numbers(first, known)
        yield first, needed & np.isnan(condition)
        yield from gaps(rest[0], known, needed & (np.abs(condition) > 0))
        yield from gaps(rest[1], known, needed & (condition == 0))
    elif expr.function in ("and", "or") and _settles(known, first):
        condition = evaluate_numbers(first, known)
        yield first, needed & np.isnan(condition)
        yield from gaps(rest[0], known, needed & (np.abs(condition) > 0 if expr.function == "and" else condition == 0))
    elif expr.function == "lookup":
        if _settles(known, rest[0]):
            yield rest[0], needed & (as_labels(evaluate(rest[0], known)).codes < 0)
    elif expr.function not in ("==", "!=", "{}", "[]"):
        for argument in (*expr.arguments, *(value for key, value in expr.keywords if key != "given")):
            yield from gaps(argument, known, needed)


def _settles(known: Scope, expr: Expr) -> bool:
    """Whether it can be evaluated: its names are known, it is not a table, and it holds no distribution or query."""
    return all(name in known for name in expr.names) and _has_value(expr)


@functools.lru_cache(maxsize=256)
def _has_value(expr: Expr) -> bool:
    if isinstance(expr, Call) and expr.function in ("{}", "[]"):
        return False
    try:
        return check_functions(expr) is expr
    except ModelError:
        return False


def culprit(expr: Expr, point: Scope) -> Expr:
    """The innermost part to blame for an expression that is not a number at one point."""
    if not isinstance(expr, Call):
        return expr
    suspects = expr.arguments
    if expr.function == "if" and not math.isnan(condition := evaluate_numbers(suspects[0], point)):
        suspects = (suspects[1] if condition else suspects[2],)
    elif expr.function == "lookup":
        key = pick(evaluate(suspects[1], point), (), ())
        entries = {label_key(k): entry for k, entry in (table_entries(suspects[0]) or {}).items()}
        suspects = (suspects[1],) if key != key else tuple(e for k, e in entries.items() if k == label_key(key))
    return next((culprit(part, point) for part in suspects if math.isnan(evaluate_numbers(part, point))), expr)


def explain_nan(expr: Expr, scope: Scope) -> str:
    """A sentence on why an expression is NaN somewhere in the scope."""
    used = {name: scope[name] for name in sorted(expr.names)}
    shape = np.broadcast_shapes(*(getattr(value, "shape", ()) for value in used.values()))
    index = np.unravel_index(np.argmax(np.broadcast_to(np.isnan(evaluate_numbers(expr, used)), shape)), shape)
    point: dict[str, Label] = {name: pick(value, shape, index) for name, value in used.items()}
    part = culprit(expr, point)
    if isinstance(part, Call) and part.function == "lookup":
        key = label_text(pick(evaluate(part.arguments[1], point), (), ()))
        return f'the table {shorten(part.arguments[0])} has no number for "{shorten(key)}". Add an entry for it.'
    where = ", ".join(f"{name} = {shorten(label_text(point[name]))}" for name in sorted(part.names))
    return f'"{shorten(part)}" is not a number (NaN){" at " + where if where else ""}. Rewrite it so that it is.'
