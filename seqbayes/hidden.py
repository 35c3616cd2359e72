"""Unknowns that a process needs, but that users are never shown. No name that a user can give is like theirs."""

from collections.abc import Iterable

_MARK = "~"


def hidden_name(owner: str, number: int) -> str:
    return f"{_MARK}{owner}.{number}"


def is_hidden(name: str) -> bool:
    """Also true of the name of a summary, such as `NAME_mean`, of a hidden unknown."""
    return name.startswith(_MARK)


def owner_of(name: str) -> str:
    """The name by which a message should speak of an unknown."""
    return name[1:].partition(".")[0] if is_hidden(name) else name


def shown(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(name for name in names if not is_hidden(name))
