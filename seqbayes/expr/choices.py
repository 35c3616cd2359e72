"""A choice among tables, such as `decay[material]`, is one table that makes the choice in each of its entries."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

from seqbayes.expr.labels import label_key
from seqbayes.expr.tree import Call, Constant, Expr, call, table_entries


def as_one_table(expr: Expr) -> Expr:
    """The expression with any choice among tables moved inside them. An entry that one of them leaves out is 0.

    >>> from seqbayes.expr import parse
    >>> print(as_one_table(parse("{'a': 1} if c else {'a': 0.5, 'b': 0.5}")))
    {'a': 1 if c else 0.5, 'b': 0 if c else 0.5}
    """
    if not isinstance(expr, Call):
        return expr
    if (entries := table_entries(expr)) is not None:
        inner = list(map(as_one_table, entries.values()))
        return expr if all(map(operator.is_, inner, entries.values())) else _table(entries, inner)
    match expr:
        case Call("if", (condition, yes, no)):
            chosen = _entrywise([as_one_table(yes), as_one_table(no)], lambda options: call("if", condition, *options))
        case Call("lookup", (table, key)) if choices := table_entries(as_one_table(table)):
            if isinstance(key, Constant):  # nothing to choose row by row
                choices = {k: v for k, v in choices.items() if label_key(k) == label_key(key.value)} or choices
            chosen = _entrywise(list(choices.values()), lambda options: call("lookup", _table(choices, options), key))
        case _:
            return expr
    return expr if table_entries(chosen) is None else chosen  # a single number that is left out stays an error


def _entrywise(options: list[Expr], choose: Callable[[list[Expr]], Expr]) -> Expr:
    tables = [table_entries(option) for option in options]
    if all(table is None for table in tables):
        return choose(options)
    spellings = {label_key(key): key for table in tables for key in table or ()}
    found = [{label_key(key): entry for key, entry in (table or {}).items()} for table in tables]
    entries = (_entrywise([table.get(key, Constant(0.0)) for table in found], choose) for key in spellings)
    return _table(spellings.values(), entries)


def _table(keys: Iterable[Any], entries: Iterable[Expr]) -> Expr:
    return call("{}", *(part for pair in zip(map(Constant, keys), entries, strict=True) for part in pair))
