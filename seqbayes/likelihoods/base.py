"""A likelihood is a column of observations that can give its log value at arrays of unknowns.

That is all that Categorical, Grid and Particle need. A closed-form belief asks instead for the one shape that it
absorbs, and the likelihood answers or declines.
"""

import inspect
from abc import abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from seqbayes.arrays import Array, Numbers, frozen_array
from seqbayes.errors import ModelError, shorten, suggest
from seqbayes.expr import Label, Labels, Scope, as_labels, label_key, label_text
from seqbayes.hidden import shown
from seqbayes.likelihoods.shapes import Counts, Events, Reading, Readings, Sample

Moments: TypeAlias = tuple[Array, Array]
"""The means and the sds of inner unknowns, given the others. Those inner ones are on the first axis."""

_BLOCK = 2**15  # values evaluated at once: few enough to stay in the processor's cache


def shape_of(at: Scope) -> tuple[int, ...]:
    shapes = {getattr(value, "shape", ()) for value in at.values()}
    return shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)


def blocks_of(rows: int, points: int) -> list[slice]:
    step = max(1, _BLOCK // max(points, 1))
    return [slice(start, start + step) for start in range(0, rows, step)]


class Likelihood:  # an ABC would make isinstance slow, which a Python loop feels
    __slots__ = ()

    @abstractmethod
    def check(self, unknowns: tuple[str, ...]) -> None:
        """Raise unless this is a likelihood of these unknowns."""

    def among(self, unknowns: Sequence[str]) -> list[str]:
        """Those of the unknowns that it may use."""
        return list(unknowns)

    @abstractmethod
    def log_rows(self, at: Scope) -> Array:
        """The log likelihood of each row at each point, in the shape `(rows, *points)`. Never NaN; maybe read-only."""

    def log_rows_or_nan(self, at: Scope) -> Array:
        """As `log_rows`, but NaN in place of an error where the model is undefined: for points that may not matter."""
        return self.log_rows(at)

    def log_value(self, at: Scope, *, or_nan: bool = False) -> Array:
        """The log likelihood of all rows together, in the shape of the points."""
        total = np.zeros(shape_of(at))
        for rows in (blocks := blocks_of(len(self), total.size)):
            block = self if len(blocks) == 1 else self.take(rows)
            total += (block.log_rows_or_nan(at) if or_nan else block.log_rows(at)).sum(axis=0)
        return total

    def __len__(self) -> int:
        return 1

    def take(self, rows: slice | Array) -> "Likelihood":
        return self

    @property
    def weights(self) -> Array:
        """How many observations each row stands for: zero where it is missing."""
        return np.ones(len(self))

    @property
    def is_empty(self) -> bool:
        return False

    def describe(self, row: int) -> str:
        return "what was given"

    def refuse_impossible(self) -> None:
        """Raise if a row is impossible whatever the unknowns are."""
        return

    @property
    def may_round(self) -> bool:
        """Whether `rounding_warning` can ever have something to say."""
        return False

    def rounding_warning(self, at: Scope, weights: Array) -> str | None:
        """Why the log value cannot be trusted where a posterior lies, if so. `at` broadcasts to the weights' shape."""
        return None

    @property
    def stand_ins(self) -> Mapping[str, Any]:
        """The priors that it divides out again. They are no part of the model, so no figure should draw them."""
        return {}

    def checksum(self) -> int:
        return 0

    @property
    def batch_key(self) -> Hashable:
        """Equal for likelihoods that `merged` can join."""
        return id(self)

    def merged(self, others: Sequence[Any]) -> list["Likelihood"]:
        """Likelihoods with the same product as this one and the others, in as few rows as may be."""
        return [self, *others]

    def as_counts(self, name: str) -> Counts | None:
        return None

    def as_events(self, name: str) -> Events | None:
        return None

    def as_readings(self, unknowns: tuple[str, ...]) -> Readings | None:
        return None

    def as_reading(self, unknowns: tuple[str, ...]) -> Reading | None:
        """As `as_readings`, for one row that is not missing."""
        return None

    def as_sample(self, mean: str, sd: str) -> Sample | None:
        return None


class Integrating(Likelihood):
    """One from which some inner unknowns have been integrated out. A filter's points must serve their moments too."""

    @abstractmethod
    def moments(self, at: Scope) -> Moments: ...

    @property
    @abstractmethod
    def shape(self) -> tuple[int, int]:
        """How many moments of each kind there are, and how many numbers it keeps for each point."""


@attrs.frozen(eq=False)
class LogLikelihood(Likelihood):
    """Any log likelihood, as a function that takes the unknowns as keyword arrays.

    >>> LogLikelihood(lambda x: -abs(x - 2)).log_value({"x": np.array([1.0, 4.0])})
    array([-1., -2.])
    """

    function: Callable[..., Numbers]

    def check(self, unknowns: tuple[str, ...]) -> None:
        try:
            inspect.signature(self.function).bind(**dict.fromkeys(self.among(unknowns)))
        except (TypeError, ValueError) as error:
            raise ModelError(
                f"LogLikelihood needs a function whose arguments are unknowns ({', '.join(shown(unknowns))}): {error}."
            ) from None

    def among(self, unknowns: Sequence[str]) -> list[str]:
        parameters = inspect.signature(self.function).parameters
        takes_all = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
        return [name for name in shown(unknowns) if takes_all or name in parameters]

    def log_rows(self, at: Scope) -> Array:
        logs = self._call(at)
        if not (fine := logs < np.inf).all():
            index = np.unravel_index(np.argmin(fine), logs.shape)
            point = {name: np.broadcast_to(_plain(at[name]), logs.shape)[index] for name in self.among(list(at))}
            where = ", ".join(f"{name} = {value}" for name, value in point.items())
            raise ModelError(f"a LogLikelihood is {logs[index]} at {where}. Return -inf where a value is impossible.")
        return logs

    def log_rows_or_nan(self, at: Scope) -> Array:
        logs = self._call(at)
        return np.where(logs < np.inf, logs, np.nan)

    def _call(self, at: Scope) -> Array:
        shape = shape_of(at)
        # Flat copies: the function need not broadcast, and cannot change a belief's arrays.
        columns = {name: np.broadcast_to(_plain(at[name]), shape).flatten() for name in self.among(list(at))}
        with np.errstate(all="ignore"):
            try:
                returned = self.function(**columns)
            except (TypeError, ValueError) as error:
                self.function(**{name: column[0] for name, column in columns.items()})  # its own fault shows here
                raise ModelError(
                    "a LogLikelihood works for one point but not for arrays of them. "
                    "Write it with numpy (np.log, np.where), or wrap it in np.vectorize."
                ) from error
        if (logs := np.asarray(returned)).dtype.kind not in "fiub":
            raise ModelError(f"a LogLikelihood returned {shorten(repr(returned))}. Return a number for each point.")
        size = int(np.prod(shape))
        if logs.shape != (size,) and (logs.ndim or (columns and size > 1)):
            raise ModelError(f"a LogLikelihood returned the shape {logs.shape}. Return one value for each point.")
        return np.broadcast_to(logs.astype(float, copy=False), size).reshape(1, *shape)


def _plain(value: Any) -> Array:
    return np.asarray(np.array(value.levels)[value.codes] if isinstance(value, Labels) else value)


@attrs.frozen(eq=False)
class StateLikelihood(Likelihood):
    """`{state: P(observed given state)}` for one discrete unknown."""

    name: str
    states: tuple[Label, ...]
    chances: Array

    @classmethod
    def read(cls, name: str, table: Mapping[Any, Any]) -> "StateLikelihood":
        for state, chance in table.items():
            if isinstance(number := label_key(chance), str) or not 0 <= number < np.inf:
                raise ModelError(f'the likelihood of "{shorten(state)}" is {shorten(chance)}. Give a number from 0 up.')
        return cls(name, tuple(map(label_key, table)), frozen_array(list(table.values())))

    def check(self, unknowns: tuple[str, ...]) -> None:
        return

    def log_rows(self, at: Scope) -> Array:
        states = as_labels(at[self.name])
        known = dict.fromkeys(map(label_key, states.levels))
        for state in self.states:
            if state not in known:
                raise ModelError(f'"{shorten(label_text(state))}" is not a state. {suggest(state, states.levels)}')
        for state in known.keys() - set(self.states):
            raise ModelError(f'the likelihood leaves out the state "{label_text(state)}". Give it one, 0 if need be.')
        with np.errstate(divide="ignore"):
            logs = np.log(self.chances)[states.positions({state: i for i, state in enumerate(self.states)})]
        return np.broadcast_to(logs, (1, *shape_of(at)))
