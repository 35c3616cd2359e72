"""What scenario files add to the expression language: `[let]` names, columns, distributions and transitions."""

import contextlib
import inspect
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import attrs

from seqbayes import dist, transitions
from seqbayes.dist import Distribution
from seqbayes.dist.distribution import SHIFT_WORDS, SHIFTING
from seqbayes.errors import ModelError, ScenarioError, SeqbayesError, shorten, suggest
from seqbayes.expr import (
    Call,
    Constant,
    Expr,
    as_expr,
    as_one_table,
    call,
    check_functions,
    check_name,
    check_size,
    substitute,
    table_entries,
)
from seqbayes.scenario.columns import ColumnFinder, Use
from seqbayes.transitions import Process, Transition

FAMILIES = {name: getattr(dist, name) for name in dist.__all__ if name not in ("Distribution", "from_scipy")}
_MOVERS = ("Markov", "RandomWalk", "Linear", "Jump", "Forget", "UpperBound", "LowerBound")
TRANSITIONS = {name: getattr(transitions, name) for name in _MOVERS}
PROCESSES = {name: getattr(transitions, name) for name in ("Trend", "Seasonal", "Reverting")}
ORDERINGS = ("<", "<=", ">", ">=")
_STEPPING = (
    "To add a random step, make it an unknown of its own, with a prior too: "
    'step = "Gamma(...)" and x = "Normal(mean=x + step, sd=0)".'
)


@contextlib.contextmanager
def blaming(file: str, place: str) -> Iterator[None]:
    """Give any error inside the file and the key that caused it."""
    try:
        yield
    except ScenarioError:
        raise
    except SeqbayesError as error:
        raise ScenarioError(f"{file}, {shorten(place, 100)}: {error}") from None


def parts(expr: Expr) -> Iterator[Call]:
    """Every call in an expression, outermost first."""
    if isinstance(expr, Call):
        yield expr
        for child in expr.children:
            yield from parts(child)


def rewrite(expr: Expr, replace: Callable[[Expr], Expr | None]) -> Expr:
    """The expression with each outermost part that `replace` has something for replaced."""
    if isinstance(expr, Constant):
        return expr
    if (replacement := replace(expr)) is not None or not isinstance(expr, Call):
        return replacement or expr
    arguments = tuple(rewrite(argument, replace) for argument in expr.arguments)
    keywords = tuple((key, rewrite(value, replace)) for key, value in expr.keywords)
    unchanged = arguments == expr.arguments and keywords == expr.keywords
    return expr if unchanged else Call(expr.function, arguments, keywords)


@attrs.define
class Reader:
    """Reads the expressions of one model. A name that is nothing else is taken for a column, and noted in `uses`."""

    file: str
    lets: Mapping[str, tuple[str, Any]]
    """The key and the value of each `[let]` entry."""
    unknowns: list[str]
    uses: dict[str, Use]
    keys: Collection[str] = ()
    """The columns that are text even where they look like numbers."""
    mentioned: set[str] = attrs.field(factory=set)
    """Every name in the expressions so far."""
    numerals: dict[str, str] = attrs.field(factory=dict)
    """Numbers that would be meant as columns if the data had such headers, each with the key that has it."""
    _expanded: dict[str, Expr] = attrs.field(factory=dict)
    _pending: list[str] = attrs.field(factory=list)

    def check_lets(self) -> None:
        for name, (place, _) in self.lets.items():
            with blaming(self.file, place):
                if check_name(name) in self.unknowns:
                    raise ModelError(f'"{name}" is an unknown too. Rename one of them.')
                self._let(name)

    def read(self, text: Any, place: str, known: Collection[str] = (), time: str | None = None) -> Expr:
        """The expression with its `[let]` names written out, and a plain name for each use of a column.

        `known` are names that are not columns. `time` is the column that the name "time" stands for, if any.
        """
        finder = ColumnFinder(self.uses, place, {*self.unknowns, *known}, self.keys, time)
        return rewrite(self._expand(text), finder.replace)

    def read_of_row(self, text: Any, place: str, if_shifted: str = "") -> Expr:
        """An expression of the row alone. There a name means the column, even if `[let]` gives it to a distribution."""
        hidden = {name for name in as_expr(text).names & self.lets.keys() if is_distribution(self._let(name))}
        expr = self.read(substitute(as_expr(text), {name: call("col", Constant(name)) for name in hidden}), place)
        for name in sorted(expr.names.intersection(self.unknowns)):
            is_shift = any(part.function in ("+", "-") and name in part.names for part in parts(expr))
            remedy = (is_shift and if_shifted) or "If it is a column too, rename it."
            raise ModelError(f'"{name}" is an unknown, but only columns can be used here. {remedy}')
        # Beside a column, a number is just that; but a value is seldom worked out from a year.
        source = str(self.lets[text][1] if text in self.lets else text).strip()
        number = r"\d+(?:\.\d+)?" if not expr.names else r"(?:19|20)\d\d" if if_shifted else None
        found = re.findall(rf"""(?<![\w.'"]){number}(?![\w.'"])""", re.sub(r"col\(.*?\)", "", source)) if number else []
        self.numerals |= dict.fromkeys(found if expr.names else [source, *found], place)
        return expr

    def _expand(self, value: Any) -> Expr:
        expr = as_expr(value)
        self.mentioned |= expr.names
        return check_size(substitute(expr, {name: self._let(name) for name in expr.names & self.lets.keys()}))

    def _let(self, name: str) -> Expr:
        if name not in self._expanded:
            place, value = self.lets[name]
            with blaming(self.file, place):
                if name in self._pending:
                    raise ModelError(
                        f"\"{name}\" is defined by itself. For a column of that name, write col('{name}')."
                    )
                if len(self._pending) > 100:
                    raise ModelError("names are defined by one another more than 100 deep. Simplify them.")
                self._pending.append(name)
                self._expanded[name] = self._expand(value)
                self._pending.pop()
        return self._expanded[name]


def is_distribution(expr: Expr) -> bool:
    return isinstance(expr, Call) and expr.function in FAMILIES


def check_plain(expr: Expr) -> Expr:
    """The expression, if it stands for a value."""
    for part in parts(expr):
        if part.function in FAMILIES | TRANSITIONS | PROCESSES:
            raise ModelError(
                f"{shorten(part)} stands where a value is needed. "
                "If a [let] name hides a column of the same name, write the column as col('name')."
            )
    try:
        return check_functions(expr)
    except ModelError as error:
        raise ModelError(f"{error} Write a header with brackets as col('Header (unit)').") from None


def make_distribution(expr: Expr) -> Distribution:
    made: Distribution = _make(expr, FAMILIES, "a distribution")
    return made


def make_prior(expr: Expr) -> Distribution | Process:
    made: Distribution | Process = _make(expr, FAMILIES | PROCESSES, "a distribution")
    return made


def make_transition(expr: Expr) -> Transition | Distribution:
    made: Transition | Distribution = _make(expr, TRANSITIONS | FAMILIES, "a transition or a distribution")
    return made


def _make(expr: Expr, makers: Mapping[str, Any], wanted: str) -> Any:
    if not (isinstance(expr, Call) and expr.function in makers):
        if isinstance(expr, Call) and expr.function in PROCESSES:
            raise ModelError(f"{expr.function} is a process, which evolves by itself. Give it alone, under [prior].")
        if isinstance(expr, Call) and expr.function in ("if", "lookup"):
            raise ModelError(
                f'"{shorten(expr)}" chooses {wanted} row by row. Choose among its parameters instead, '
                "or write a block for each, with its own when."
            )
        if isinstance(expr, Call) and expr.function in ("+", "-") and any(map(is_distribution, parts(expr))):
            remedy = _STEPPING if "RandomWalk" in makers else SHIFTING
            raise ModelError(f'"{shorten(expr)}" does arithmetic on a distribution. {remedy}')
        word = expr.function if isinstance(expr, Call) and expr.function.isidentifier() else str(expr)
        raise ModelError(f'"{shorten(word)}" is not {wanted}. {suggest(word, makers)}')
    maker = makers[expr.function]
    signature = inspect.signature(maker)
    for key, _ in expr.keywords:
        if key not in signature.parameters:
            is_shift = key in SHIFT_WORDS and is_distribution(expr)
            remedy = suggest(key, signature.parameters) + f" {SHIFTING}" * is_shift
            raise ModelError(f'{expr.function} has no argument "{shorten(key)}". {remedy}')
    try:
        bound = signature.bind(*map(_argument, expr.arguments), **{key: _argument(v) for key, v in expr.keywords})
    except TypeError as error:
        form = ", ".join(name + "=..." * (p.kind == p.KEYWORD_ONLY) for name, p in signature.parameters.items())
        raise ModelError(f"{shorten(expr)}: {error}. Write {expr.function}({form}).") from None
    return maker(*bound.args, **bound.kwargs)


def _argument(expr: Expr) -> Any:
    if isinstance(expr, Call) and expr.function[0].isupper():
        return make_distribution(expr)
    entries = table_entries(expr)
    if entries and all(map(is_distribution, entries.values())):
        return {name: make_distribution(entry) for name, entry in entries.items()}
    return as_one_table(expr)
