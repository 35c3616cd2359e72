"""Read `log(p)` and `log(1 - p)` off the tree of a probability, so that neither passes through a float near 0 or 1.

`logistic(40)` is 1 as a float, yet its form says that `log(1 - p)` is -40. A log that the form does not give is NaN.
"""

import math
from collections.abc import Callable
from typing import TypeAlias

import attrs
import numpy as np
from scipy import special

from seqbayes.arrays import Numbers, log_complement
from seqbayes.expr.affine import ONE
from seqbayes.expr.labels import Scope
from seqbayes.expr.tree import Call, Constant, Expr, Name, call, table_entries

Logs: TypeAlias = tuple[Numbers, Numbers]
"""`log(p)` and `log(1 - p)`."""

_LOG_ROUNDING = -40.0  # below this, `1 - (1 - q)**k` is `k * q`
_LOG_CANCELLING = -1e-6  # with a log ratio above this, a difference has lost six digits


@attrs.frozen(eq=False)
class LogReader:
    evaluate: Callable[[Expr, Scope], Numbers]
    scope: Scope

    def logs(self, expr: Expr) -> Logs:
        match expr:
            case Call("logistic", (z,)):
                return _logistic(self._value(z))
            case Call("normal_cdf", (z,)):
                score = self._value(z)
                return special.log_ndtr(score), special.log_ndtr(-score)
            case Call("exp", (z,)):
                return (log_p := self._value(z)), log_complement(log_p)
            case Call("-", (Constant(1.0), a)):
                return self.logs(a)[::-1]
            case Call("-", (a, b)):
                return _difference(self.logs(a), self.logs(b))
            case Call("+", (a, b)):
                return self._sum(a, b)
            case Call("*", (a, b)):
                (log_a, rest_a), (log_b, rest_b) = self.logs(a), self.logs(b)
                return log_a + log_b, _log_add(rest_a, log_a + rest_b)
            case Call("/", (a, Call("+", (first, second)))) if a in (first, second):
                return _logistic(self.logs(a)[0] - self.logs(second if a == first else first)[0])
            case Call("/", (a, b)) if expr.names:
                return self.logs(a)[0] - self.logs(b)[0], math.nan
            case Call("**", (Call("+", terms) as base, k)) if ONE in terms:
                return _power(self.logs(call("/", ONE, base)), -self._value(k))
            case Call("**", (a, k)):
                return _power(self.logs(a), self._value(k))
            case Call("sqrt", (a,)):
                return _power(self.logs(a), 0.5)
            case Call("min" | "max" as extreme, options):
                opposite = "max" if extreme == "min" else "min"
                return self._among(options, lambda *p: call(extreme, *p), lambda *q: call(opposite, *q))
            case Call("if", (condition, *branches)):
                return self._among(tuple(branches), *[lambda *logs: call("if", condition, *logs)] * 2)
            case Call("lookup", (table, key)) if (entries := table_entries(table)) and not _has_tables(table):
                keys = list(map(Constant, entries))

                def look_up(*logs: Expr) -> Expr:
                    return call("lookup", call("{}", *(x for pair in zip(keys, logs, strict=True) for x in pair)), key)

                return self._among(tuple(entries.values()), look_up, look_up)
            case Call() if expr.names:
                return math.nan, math.nan
        p = self._value(expr)
        return np.log(p), np.log1p(-p)

    def _value(self, expr: Expr) -> Numbers:
        return self.evaluate(expr, self.scope)

    def _sum(self, a: Expr, b: Expr) -> Logs:
        """Both logs of a weighted average, `w * u + (1 - w) * v`. Of any other sum, only the first."""
        for weight, u in _factorings(a):
            for other, v in _factorings(b):
                if _add_to_one(weight, other):
                    (first, second), sides = self.logs(weight), zip(self.logs(u), self.logs(v), strict=True)
                    log_p, log_q = (_log_add(first + of_u, second + of_v) for of_u, of_v in sides)
                    return log_p, log_q
        return _log_add(self.logs(a)[0], self.logs(b)[0]), math.nan

    def _among(self, options: tuple[Expr, ...], *choices: Callable[..., Expr]) -> Logs:
        """Make a choice among the options' `log(p)`, and one among their `log(1 - p)`."""
        names = [f"option {position}" for position in range(len(options))]
        known = {name: self.scope[name] for name in choices[0](*[ONE] * len(options)).names}
        log_p, log_q = (
            self.evaluate(choose(*map(Name, names)), {**known, **dict(zip(names, side, strict=True))})
            for choose, side in zip(choices, zip(*map(self.logs, options), strict=True), strict=True)
        )
        return log_p, log_q


def never_rounds(expr: Expr) -> bool:
    """Whether the form alone shows that both logs will be read."""
    match expr:
        case Call("-", (Constant(1.0), a)):
            return never_rounds(a)
        case Call("/", (a, Call("+", terms))) if a in terms:
            return all(map(never_rounds, terms))
        case Call("if", (_, *branches)):
            return all(map(never_rounds, branches))
    return not isinstance(expr, Call) or expr.function in ("logistic", "normal_cdf", "exp")


def _has_tables(table: Expr) -> bool:
    return isinstance(table, Call) and any(getattr(part, "function", "") in ("{}", "[]") for part in table.arguments)


def _factorings(term: Expr) -> list[tuple[Expr, ...]]:
    both = [term.arguments, term.arguments[::-1]] if isinstance(term, Call) and term.function == "*" else []
    return [*both, (term, ONE)]


def _add_to_one(a: Expr, b: Expr) -> bool:
    match a, b:
        case Constant(float(first)), Constant(float(second)):
            return first + second == 1
    return a == call("-", ONE, b) or b == call("-", ONE, a)


def _log_add(a: Numbers, b: Numbers) -> Numbers:
    """As `np.logaddexp`, which is slower and cannot be traced."""
    return np.maximum(a, b) + np.log1p(np.exp(np.where(a == b, 0.0, -np.abs(a - b))))


def _logistic(z: Numbers) -> Logs:
    shared = np.log1p(np.exp(-np.abs(z)))
    return np.minimum(z, 0.0) - shared, np.minimum(-z, 0.0) - shared


def _difference(a: Logs, b: Logs) -> Logs:
    """Taken on the side where the two are small. If even there they all but cancel, the form has not helped."""
    low = a[0] < b[1]
    larger = np.where(low, a[0], b[1])
    log_ratio = np.subtract(np.where(low, b[0], a[1]), larger)
    return np.where(log_ratio < _LOG_CANCELLING, larger + log_complement(log_ratio), np.nan), _log_add(a[1], b[0])


def _power(base: Logs, exponent: Numbers) -> Logs:
    log_base, log_rest = base
    log_p = exponent * np.where(log_rest < log_base, log_complement(log_rest), log_base)
    log_q = np.where(log_rest < _LOG_ROUNDING, np.log(exponent) + log_rest, 0.0)
    return log_p, np.where(log_q < _LOG_ROUNDING, log_q, np.where(np.isnan(log_rest), np.nan, log_complement(log_p)))
