"""Text to tree, by precedence climbing. The grammar is a small part of Python's, but nothing is run."""

import functools
import itertools
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from seqbayes.errors import ModelError, shorten
from seqbayes.expr.labels import label_key
from seqbayes.expr.tree import COMPARISONS, MEMBERSHIPS, PRECEDENCE, Call, Constant, Expr, Name, call, compare

Parameter: TypeAlias = float | str | Expr

MAX_LENGTH = 100_000
MAX_DEPTH = 100
MAX_SIZE = 1_000_000  # numbers, names and operations, once every name for an expression is written out

_TOKEN = re.compile(
    r"""(?P<number>([0-9]+(_[0-9]+)*\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?)
      | (?P<name>[^\W\d]\w*) | (?P<text>'[^']*'|"[^"]*") | (?P<symbol>\*\*|[<>=!]=|\S)""",
    re.VERBOSE,
)
_CONSTANTS = {"pi": math.pi, "true": 1.0, "True": 1.0, "false": 0.0, "False": 0.0}
_KEYWORDS = {"and", "or", "not", "if", "else"}  # "in" is an operator only after a value, so it can be a name too
_INFIX = {symbol: rank for symbol, rank in PRECEDENCE.items() if symbol not in ("not", "negate", "lookup")}
_HINTS = {
    "^": "Write powers with **.",
    "=": "Write == to compare.",
    "&": "Write 'and'.",
    "|": "Write 'or'.",
    "!": "Write 'not'.",
    "%": "Write a percentage as a fraction, such as 0.05.",
    ",": "Write decimals with a point.",
    "'": "Close the quotation.",
    '"': "Close the quotation.",
    ".": "Write a column whose header has dots or spaces as col('Header').",
}
_TOO_DEEP = f"an expression is nested more than {MAX_DEPTH} deep, which is the limit. Simplify it."


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> Expr:
    """The tree of an expression.

    >>> print(parse("a+b*-c**2"))
    a + b * -c ** 2
    """
    if len(text) > MAX_LENGTH:
        raise ModelError(f"an expression has {len(text):,} characters; the limit is {MAX_LENGTH:,}. Shorten it.")
    parser = _Parser(text)
    expr = parser.expression()
    parser.expect("")
    return check_size(expr)


def check_size(expr: Expr) -> Expr:
    if expr.depth > MAX_DEPTH:
        raise ModelError(_TOO_DEEP)
    if expr.size > MAX_SIZE:
        raise ModelError(f"an expression has more than {MAX_SIZE:,} parts, which is the limit. Simplify it.")
    return expr


def check_name(name: Any) -> str:
    """The name, if an expression can refer to it."""
    if not (isinstance(name, str) and re.fullmatch(r"[^\W\d]\w*", name)):
        raise ModelError(f'"{shorten(name)}" cannot be a name. Use letters, digits and _, starting with a letter.')
    if name in _KEYWORDS or name in _CONSTANTS or name == "dt":
        raise ModelError(f'"{name}" already has a meaning in expressions. Choose another name.')
    return name


def as_expr(value: Any, depth: int = 0) -> Expr:
    """An expression from its text, a number, a mapping (a table) or a list."""
    if isinstance(value, Constant | Name | Call):
        return value
    if isinstance(value, str):
        return parse(value)
    if isinstance(value, float | int | np.number | np.bool_):
        try:
            return Constant(float(value))
        except OverflowError:
            raise ModelError("a number is larger than 1e308, which is the limit. Use a larger unit.") from None
    if depth > MAX_DEPTH:
        raise ModelError(_TOO_DEEP)
    if isinstance(value, Mapping):
        keys = [Constant(key if isinstance(key, str) else label_key(key)) for key in value]
        return _table(list(zip(keys, (as_expr(entry, depth + 1) for entry in value.values()), strict=True)))
    if isinstance(value, np.ndarray):
        return as_expr(value.tolist())
    if isinstance(value, list | tuple):
        return call("[]", *(as_expr(item, depth + 1) for item in value))
    raise ModelError(f"{shorten(repr(value))} is neither a number nor an expression. Give a number, or text.")


def _table(entries: list[tuple[Constant, Expr]]) -> Call:
    seen = set()
    for key, _ in entries:
        if label_key(key.value) in seen:
            raise ModelError(f"a table lists {shorten(key)} twice (case and outer spaces do not count). Remove one.")
        seen.add(label_key(key.value))
    return call("{}", *itertools.chain.from_iterable(entries))


def _chain(operands: list[Expr], symbols: list[str]) -> Expr:
    """Join operands of equal precedence. A long run is split in halves, so that its tree stays shallow."""
    if symbols and symbols[0] in COMPARISONS + MEMBERSHIPS:
        links = [compare(s, *pair) for s, pair in zip(symbols, itertools.pairwise(operands), strict=True)]
        return _chain(links, ["and"] * (len(links) - 1))
    if len(operands) > 16:
        middle = len(operands) // 2
        symbol, rest = symbols[middle - 1], symbols[middle:]
        if symbol in "-/":
            rest = [{"+": "-", "-": "+", "*": "/", "/": "*"}[other] for other in rest]
        return call(symbol, _chain(operands[:middle], symbols[: middle - 1]), _chain(operands[middle:], rest))
    expr = operands[0]
    for symbol, operand in zip(symbols, operands[1:], strict=True):
        expr = call(symbol, expr, operand)
    return expr


class _Parser:
    def __init__(self, text: str) -> None:
        self.text = text
        self.tokens = list(_TOKEN.finditer(text))
        self.position = 0
        self.depth = 0

    def peek(self, ahead: int = 0) -> str:
        index = self.position + ahead
        return self.tokens[index][0] if index < len(self.tokens) else ""

    def take(self) -> str:
        self.position += 1
        return self.peek(-1)

    def operator(self) -> str:
        return "not in" if (self.peek(), self.peek(1)) == ("not", "in") else self.peek()

    def accept(self, token: str) -> bool:
        found = self.peek() == token
        self.position += found
        return found

    def expect(self, token: str) -> None:
        if not self.accept(token):
            raise self.error(f'"{token}"' if token else "an operator")

    def error(self, wanted: str) -> ModelError:
        found = self.peek()
        if not found:
            return ModelError(f'"{shorten(self.text)}" ends too soon. Add {wanted}.')
        place = self.tokens[self.position].start() + 1
        remedy = _HINTS.get(found, f"Expected {wanted}.")
        if found not in _HINTS and wanted == "an operator" and found.lstrip(".")[:1].isalnum():
            remedy += " Write text in quotes, as 'Elm St', and a header with spaces or dots as col('Header')."
        return ModelError(f'"{shorten(self.text)}" has an unexpected "{shorten(found)}" at character {place}. {remedy}')

    def expression(self, least: int = 1) -> Expr:
        """Read on for as long as the operators have at least this precedence."""
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise ModelError(_TOO_DEEP)
        expr = self.operand()
        while (rank := _INFIX.get(self.operator(), 0)) >= least:
            if self.accept("if"):
                condition = self.expression(rank + 1)
                self.expect("else")
                expr = call("if", condition, expr, self.expression(rank))
            elif self.accept("**"):
                expr = call("**", expr, self.expression(PRECEDENCE["negate"]))
            else:
                operands, symbols = [expr], []
                while _INFIX.get(symbol := self.operator()) == rank:
                    symbols.append(symbol)
                    self.position += len(symbol.split())
                    if symbol in MEMBERSHIPS and self.peek() != "[" and not self.peek().isidentifier():
                        raise self.error("a list, such as ['this', 'that']")
                    operands.append(self.expression(rank + 1))
                expr = _chain(operands, symbols)
        self.depth -= 1
        return expr

    def operand(self) -> Expr:
        if self.accept("not"):
            return call("not", self.expression(PRECEDENCE["not"]))
        if self.accept("+"):
            return self.expression(PRECEDENCE["negate"])
        if self.accept("-"):
            inner = self.expression(PRECEDENCE["negate"])
            if isinstance(inner, Constant) and isinstance(inner.value, float):
                return Constant(-inner.value)
            return call("negate", inner)
        expr = self.atom()
        while self.accept("["):
            expr = check_size(call("lookup", expr, self.expression()))
            self.expect("]")
        return expr

    def atom(self) -> Expr:
        if self.accept("("):
            expr = self.expression()
            self.expect(")")
            return expr
        if self.accept("["):
            return call("[]", *self.items(self.expression, "]"))
        if self.accept("{"):
            return _table(self.items(self.entry, "}"))
        kind = self.tokens[self.position].lastgroup if self.peek() else "symbol"
        if kind == "symbol" or self.peek() in _KEYWORDS:
            raise self.error("a number or a name")
        token = self.take()
        if kind != "name":
            return Constant(float(token) if kind == "number" else token[1:-1])
        if self.accept("("):
            return self.function_call(token)
        return Constant(_CONSTANTS[token]) if token in _CONSTANTS else Name(token)

    def items(self, read: Callable[[], Any], closer: str) -> list[Any]:
        items = []
        while not self.accept(closer):
            items.append(read())
            if self.peek() != closer and not self.accept(","):
                raise self.error(f'"{closer}"')
        return items

    def entry(self) -> tuple[Constant, Expr]:
        key = self.expression()
        if not isinstance(key, Constant):
            raise ModelError(f"a table's key must be a number or quoted text. Write '{shorten(key)}' in quotes.")
        self.expect(":")
        return key, self.expression()

    def argument(self) -> tuple[str, Expr]:
        keyword = ""
        if self.peek(1) == "=" and self.peek().isidentifier():
            keyword, _ = self.take(), self.take()
        return keyword, self.expression()

    def function_call(self, function: str) -> Call:
        if function in MEMBERSHIPS:
            raise ModelError("in is not a function. Write x in ['this', 'that'].")
        arguments = self.items(self.argument, ")")
        keywords = tuple((key, value) for key, value in arguments if key)
        if len(dict(keywords)) < len(keywords):
            raise ModelError(f"{shorten(function)}(...) is given the same argument twice. Remove one.")
        return Call(function, tuple(value for key, value in arguments if not key), keywords)
