"""Read off an expression whether it is affine in the unknowns. Nothing is probed with numbers."""

import functools
from collections.abc import Callable

import attrs

from seqbayes.expr.tree import Call, Constant, Expr, Name, call

ZERO, ONE = Constant(0.0), Constant(1.0)


@attrs.frozen
class Affine:
    """`offset + sum(slope * unknown)`. The offset and the slopes may use covariates, but no unknown."""

    offset: Expr
    slopes: tuple[Expr, ...]


@functools.lru_cache(maxsize=1024)
def as_affine(expr: Expr, unknowns: tuple[str, ...]) -> Affine | None:
    """The affine form, with a slope for each unknown in turn, or None.

    >>> from seqbayes.expr import parse
    >>> print(as_affine(parse("3 + x * km"), ("x",)).slopes[0], as_affine(parse("x * x"), ("x",)))
    km None
    """
    if expr.names.isdisjoint(unknowns):
        return Affine(expr, (ZERO,) * len(unknowns))
    if isinstance(expr, Name):
        return Affine(ZERO, tuple(ONE if name == expr.name else ZERO for name in unknowns))
    assert isinstance(expr, Call)

    def termwise(combine: Callable[..., Expr], *parts: Expr) -> Affine | None:
        forms = [form for part in parts if (form := as_affine(part, unknowns))]
        if len(forms) < len(parts):
            return None
        offset, *slopes = map(combine, *((form.offset, *form.slopes) for form in forms))
        return Affine(offset, tuple(slopes))

    match expr.function, expr.arguments:
        case "+", (a, b):
            return termwise(_add, a, b)
        case "-", (a, b):
            return termwise(lambda p, q: p if q == ZERO else call("-", p, q), a, b)
        case "negate", (a,):
            return termwise(lambda p: p if p == ZERO else call("negate", p), a)
        case "*", (a, factor) if factor.names.isdisjoint(unknowns):
            return termwise(lambda p: _multiply(p, factor), a)
        case "*", (factor, a) if factor.names.isdisjoint(unknowns):
            return termwise(lambda p: _multiply(p, factor), a)
        case "/", (a, divisor) if divisor.names.isdisjoint(unknowns):
            return termwise(lambda p: p if p == ZERO else call("/", p, divisor), a)
        case "if", (condition, a, b) if condition.names.isdisjoint(unknowns):
            return termwise(lambda p, q: p if p == q else call("if", condition, p, q), a, b)
    return None


def _add(a: Expr, b: Expr) -> Expr:
    return b if a == ZERO else a if b == ZERO else call("+", a, b)


def _multiply(a: Expr, factor: Expr) -> Expr:
    return ZERO if a == ZERO else factor if a == ONE else call("*", a, factor)
