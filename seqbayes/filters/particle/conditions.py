"""Read a condition: whether the supports rule it out, the ways in which it can come true, and how near a point is."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping

import attrs
import numpy as np

from seqbayes.arrays import Array, quiet
from seqbayes.expr import Call, Constant, Expr, Label, Name, Scope, call, evaluate_numbers, substitute
from seqbayes.expr.tree import COMPARISONS
from seqbayes.filters.particle.thresholds import MOST_CASES, MOST_COMBINATIONS

LINE = -math.inf, math.inf
HOLDS = float(np.finfo(float).tiny)
"""The least margin at which a condition holds."""

_SMOOTH = {"+", "-", "*", "/", "**", "negate", "abs", "exp", "log", "log10", "sqrt", "logistic", "normal_cdf", "probit"}
_MONOTONE = _SMOOTH | {"min", "max", "<", "<=", ">", ">=", "and", "or", "not", "if"}  # on each side of 0 and of 1


@attrs.frozen
class Supports:
    """The values that each unknown can take. One that is not mentioned can take any."""

    states: Mapping[str, tuple[Label, ...]]
    counts: tuple[str, ...]
    ends: Mapping[str, tuple[float, float]] = attrs.field(factory=dict)

    def rule_out(self, condition: Expr) -> bool:
        """By interval arithmetic, in each combination of the listed states."""
        listed = {name: states for name, states in self.states.items() if name in condition.names}
        if math.prod(map(len, listed.values())) > MOST_COMBINATIONS:
            return False
        choices = (dict(zip(listed, map(Constant, each), strict=True)) for each in itertools.product(*listed.values()))
        return all(self._span(substitute(condition, choice)) == (0, 0) for choice in choices)

    def _span(self, expr: Expr) -> tuple[float, float]:
        if isinstance(expr, Name):
            return self.ends.get(expr.name, LINE)
        if isinstance(expr, Constant) or not expr.names:
            return _hull(evaluate_numbers(expr, {}))
        function = expr.function
        if function in COMPARISONS:
            low, high = self._span(difference := call("-", *expr.arguments))
            if low > 0 or high < 0 or self._has_density(difference):  # then the two sides are never equal
                signs = np.array([-1.0, 1.0])[[low < 0, high > 0]]
                return _hull(evaluate_numbers(call(function, Name("sign"), Constant(0.0)), {"sign": signs}))
        if function not in _MONOTONE or (function == "**" and expr.arguments[1].names):
            return (-1, 1) if function in ("sin", "cos") else LINE
        turns = [_turns(*self._span(argument)) for argument in expr.arguments]
        rising = function in ("min", "max")  # these may have too many arguments for every combination
        corners = [np.array(each[:2]) for each in turns] if rising else np.meshgrid(*turns)
        scope = {str(position): values for position, values in enumerate(corners)}
        return _hull(evaluate_numbers(call(function, *map(Name, scope)), scope))

    def _has_density(self, expr: Expr) -> bool:
        if isinstance(expr, Call) and expr.names:
            return expr.function in _SMOOTH and all(map(self._has_density, expr.arguments))
        return expr.names.isdisjoint(self.counts)


def _turns(low: float, high: float) -> list[float]:
    """The ends, and the places between them where a function may turn or end. Zero is reached from either side."""
    return [low, high, *[-0.0] * (low < 0 <= high), *[0.0] * (low <= 0 < high), *[1.0] * (low < 1 < high)]


def _hull(values: Array | float) -> tuple[float, float]:
    numbers = np.extract(~np.isnan(values), values)
    return (float(numbers.min()), float(numbers.max())) if len(numbers) else LINE


def cases(condition: Expr) -> list[Expr]:
    """Conditions whose union is this one. Each is sought on its own, lest the search for one lose sight of another."""
    found = list(itertools.islice(_cases(condition, holds=True), MOST_CASES + 1))
    return found if len(found) <= MOST_CASES else [condition]


def _cases(condition: Expr, *, holds: bool) -> Iterator[Expr]:
    match condition:
        case Call("not", (inner,)):
            yield from _cases(inner, holds=not holds)
        case Call("and" | "or" as joint, (first, second)) if (joint == "or") == holds:
            yield from _cases(first, holds=holds)
            yield from _cases(second, holds=holds)
        case Call("and" | "or", (first, second)):
            yield from (call("and", a, b) for a in _cases(first, holds=holds) for b in _cases(second, holds=holds))
        case _ if kink := _kink(condition):
            sides = kink.arguments if kink.function != "abs" else (*kink.arguments, call("negate", *kink.arguments))
            for side in sides:
                rivals = [other for other in sides if other is not side]
                chosen = [call("<=" if kink.function == "min" else ">=", side, other) for other in rivals]
                for case in _cases(_replaced(condition, kink, side), holds=holds):
                    yield functools.reduce(functools.partial(call, "and"), chosen, case)
        case _:
            yield condition if holds else call("not", condition)


def _kink(expr: Expr) -> Call | None:
    """The outermost choice of the least, the greatest or the positive one."""
    if not (isinstance(expr, Call) and expr.names):
        return None
    return expr if expr.function in ("min", "max", "abs") else next(filter(None, map(_kink, expr.arguments)), None)


def _replaced(expr: Expr, old: Expr, new: Expr) -> Expr:
    if expr == old or not isinstance(expr, Call):
        return new if expr == old else expr
    return call(expr.function, *(_replaced(argument, old, new) for argument in expr.arguments))


@attrs.frozen
class Margin:
    """A safety margin in reverse: it rises toward the condition, and is `HOLDS` or more just where that is true."""

    condition: Expr
    _scales: dict[Expr, float] = attrs.field(factory=dict)
    """Each comparison is measured by its spread at the first points that it is given, so units do not matter."""

    @quiet
    def __call__(self, scope: Scope) -> Array:
        return self._of(self.condition, scope, holds=True)

    def _of(self, condition: Expr, scope: Scope, *, holds: bool) -> Array:
        sizes: Array | float = math.inf
        match condition:
            case Call("not", (inner,)):
                return self._of(inner, scope, holds=not holds)
            case Call("and" | "or" as joint, parts):
                join = np.maximum if (joint == "or") == holds else np.minimum
                return np.asarray(join(*(self._of(part, scope, holds=holds) for part in parts)))
            case Call(function, sides) if function in COMPARISONS:
                gaps = evaluate_numbers(call("-", *sides), scope)
                if condition not in self._scales:
                    self._scales[condition] = float(np.median(np.abs(gaps - np.median(gaps)))) or 1.0
                sizes = np.fmin(np.abs(gaps) / np.nan_to_num(self._scales[condition], nan=1.0), math.inf) + HOLDS
        truth = evaluate_numbers(condition, scope)
        return np.where(np.abs(truth) > 0 if holds else truth == 0, sizes, -sizes)
