"""The errors and warnings that seqbayes raises. A message says where, what, and what to do."""

import difflib
import inspect
import math
import traceback
import warnings
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from seqbayes.hidden import shown


class SeqbayesError(Exception):
    """The base of every error that bad input can cause."""

    def __init__(self, message: str, row: int | None = None) -> None:
        super().__init__(message)
        self.row = row
        """The position of the offending row in the series that was passed in, if one is to blame."""


class ModelError(SeqbayesError):
    """The model is malformed, or the belief cannot take the step."""


class DataError(SeqbayesError):
    """A file or a value cannot be used."""


class ImpossibleObservationError(DataError):
    """The belief gives the observation no probability at all."""


class ScenarioError(SeqbayesError):
    """A scenario file is malformed."""


class AccuracyWarning(UserWarning):
    """An answer may be less accurate than promised."""


class UndefinedWarning(AccuracyWarning):
    """An answer does not exist, so it is NaN or infinite. A timeline shows null instead."""


class Answer(NamedTuple):
    """A number, and the warnings that go with it."""

    value: float
    warnings: Sequence[AccuracyWarning] = ()

    @classmethod
    def undefined(cls, reason: str) -> "Answer":
        return cls(math.nan, [UndefinedWarning(reason)])

    def with_warnings(self, more: Sequence[AccuracyWarning]) -> "Answer":
        return Answer(self.value, [*self.warnings, *more])


def inaccuracies(found: Iterable[AccuracyWarning]) -> list[AccuracyWarning]:
    """The warnings that a table or a figure must pass on. What is undefined, it simply leaves out."""
    return [each for each in found if not isinstance(each, UndefinedWarning)]


def raise_warnings(found: Iterable[AccuracyWarning]) -> None:
    """Warn at the user's own line. Only public functions call this: inside the package, warnings are values."""
    for warning in {str(each): each for each in found}.values():
        level = 1
        for frame, _ in traceback.walk_stack(inspect.currentframe()):
            if not frame.f_globals.get("__name__", "").startswith("seqbayes."):
                break
            level += 1
        warnings.warn(warning, stacklevel=level)


def shorten(text: object, width: int = 60) -> str:
    """Users' text, cut to fit in a message."""
    whole = str(text)
    return whole if len(whole) <= width else whole[: width - 3] + "..."


def suggest(word: object, choices: Iterable[object]) -> str:
    """A sentence that offers the nearest of the choices, or else lists them."""
    by_lower = {choice.lower(): choice for choice in shown(map(str, choices))}
    if near := difflib.get_close_matches(shorten(word, 200).lower(), by_lower, n=1):
        return f'Did you mean "{shorten(by_lower[near[0]], 100)}"?'
    return f"Choose from: {shorten(', '.join(by_lower.values()), 300)}." if by_lower else ""
