"""The tree. There are three kinds of node, because operators, tables and look-ups are calls too.

`a + b` is `Call("+", (a, b))`, `a if c else b` is `Call("if", (c, a, b))`, `t[k]` is `Call("lookup", (t, k))`,
`{k: v}` is `Call("{}", (k, v))` and `[a, b]` is `Call("[]", (a, b))`. `x in [a, b]` is `x == a or x == b`.
"""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import attrs

from seqbayes.expr.labels import label_text

COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
MEMBERSHIPS = ("in", "not in")
CONDITIONS = (*COMPARISONS, "and", "or", "not")
PRECEDENCE = {"if": 1, "or": 2, "and": 3, "not": 4, **dict.fromkeys(COMPARISONS + MEMBERSHIPS, 5)}
PRECEDENCE |= {"+": 6, "-": 6, "*": 7, "/": 7, "negate": 8, "**": 9, "lookup": 10}


@attrs.frozen
class Constant:
    value: float | str

    names = frozenset[str]()
    depth = size = 1

    def __str__(self) -> str:
        # Infinity has no name in the language, so it is written as a number that reads back as it.
        return repr(self.value) if isinstance(self.value, str) else label_text(self.value).replace("inf", "1e999")


@attrs.frozen
class Name:
    name: str
    names: frozenset[str] = attrs.field(init=False, eq=False, repr=False)

    depth = size = 1

    def __attrs_post_init__(self) -> None:
        object.__setattr__(self, "names", frozenset([self.name]))

    def __str__(self) -> str:
        return self.name


@attrs.frozen(cache_hash=True)
class Call:
    function: str
    arguments: tuple["Expr", ...]
    keywords: tuple[tuple[str, "Expr"], ...] = ()
    names: frozenset[str] = attrs.field(init=False, eq=False, repr=False)
    depth: int = attrs.field(init=False, eq=False, repr=False)
    size: int = attrs.field(init=False, eq=False, repr=False)

    def __attrs_post_init__(self) -> None:
        children = self.children
        object.__setattr__(self, "names", frozenset[str]().union(*(child.names for child in children)))
        object.__setattr__(self, "depth", 1 + max((child.depth for child in children), default=0))
        object.__setattr__(self, "size", 1 + sum(child.size for child in children))

    @property
    def children(self) -> tuple["Expr", ...]:
        return (*self.arguments, *(value for _, value in self.keywords))

    def __str__(self) -> str:
        rank = PRECEDENCE.get(self.function, 0)
        parts = [f"({part})" if _rank(part) <= rank else str(part) for part in self.arguments]
        match self.function:
            case "if":
                return f"{parts[1]} if {parts[0]} else {parts[2]}"
            case "not":
                return f"not {parts[0]}"
            case "negate":
                return f"-{parts[0]}"
            case "lookup":
                return f"{parts[0]}[{self.arguments[1]}]"
            case "{}":
                return "{" + ", ".join(f"{k}: {v}" for k, v in zip(parts[::2], parts[1::2], strict=True)) + "}"
            case "[]":
                return f"[{', '.join(parts)}]"
            case symbol if rank:
                return f" {symbol} ".join(parts)
        return f"{self.function}({', '.join(parts + [f'{key}={value}' for key, value in self.keywords])})"


Expr: TypeAlias = Constant | Name | Call


def _rank(expr: Expr) -> int:
    if isinstance(expr, Constant) and str(expr).startswith("-"):
        return PRECEDENCE["negate"]
    return PRECEDENCE.get(expr.function, 99) if isinstance(expr, Call) else 99


def call(function: str, *arguments: Expr) -> Call:
    return Call(function, arguments)


def compare(sign: str, left: Expr, right: Expr) -> Expr:
    """A comparison. Membership is written out as soon as its list is, so that no reader of trees need know it."""
    if not (sign in MEMBERSHIPS and isinstance(right, Call) and right.function == "[]" and right.arguments):
        return call(sign, left, right)
    each, join = ("==", "or") if sign == "in" else ("!=", "and")
    return _joined(join, [call(each, left, item) for item in right.arguments])


def _joined(join: str, parts: Sequence[Expr]) -> Expr:
    half = (len(parts) + 1) // 2
    return parts[0] if len(parts) == 1 else call(join, _joined(join, parts[:half]), _joined(join, parts[half:]))


def table_entries(expr: Expr) -> dict[float | str, Expr] | None:
    """The entries of a written table, or None for any other expression."""
    if not (isinstance(expr, Call) and expr.function == "{}"):
        return None
    keys = [key.value for key in expr.arguments[::2] if isinstance(key, Constant)]
    return dict(zip(keys, expr.arguments[1::2], strict=True))


def substitute(expr: Expr, replacements: Mapping[str, Expr]) -> Expr:
    """The expression with some of its names replaced."""
    if expr.names.isdisjoint(replacements) or isinstance(expr, Constant):
        return expr
    if isinstance(expr, Name):
        return replacements[expr.name]
    arguments = tuple(substitute(argument, replacements) for argument in expr.arguments)
    if expr.function in MEMBERSHIPS:
        return compare(expr.function, *arguments)
    return Call(expr.function, arguments, tuple((k, substitute(v, replacements)) for k, v in expr.keywords))
