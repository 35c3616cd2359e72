"""One `predict`: which unknowns move, how, and over how long. With arrays for `dt` and covariates, one for each row."""

import functools
import itertools
from typing import Any

import attrs
import numpy as np

from seqbayes.arrays import Array, Numbers, compact, quiet, side_by_side
from seqbayes.dist import Distribution, Normal
from seqbayes.errors import ModelError, shorten, suggest
from seqbayes.expr import Scope, Value, as_affine, evaluate_numbers, pick
from seqbayes.hidden import owner_of
from seqbayes.transitions.base import Redraw, Transition
from seqbayes.transitions.continuous import RandomWalk
from seqbayes.transitions.linear import Linear, as_matrices
from seqbayes.transitions.processes import Process
from seqbayes.transitions.reading import read_transitions
from seqbayes.transitions.renewal import Forget

_FROZEN = (RandomWalk, Redraw, Linear)  # a user's own transition may change between calls


@attrs.frozen(eq=False)
class LinearStep:
    """`x` becomes `matrix @ x + offset + noise_root @ z`, with `z` standard normal.

    Each array has the leading axes of what it varies with in the scope, and no others.
    Rows where `dt` is 0 mean nothing.
    """

    matrix: Array
    offset: Array
    noise_root: Array


@attrs.frozen(eq=False)
class Move:
    """All the transitions read the old state. One that acts on several unknowns is listed under each."""

    transitions: dict[str, Transition]
    dt: Numbers = 1.0
    """Zero means that nothing happens: on a tied row, or on a row without the event."""
    covariates: dict[str, Value] = attrs.field(factory=dict)

    @classmethod
    def read(cls, given: Any, unknowns: tuple[str, ...], dt: Numbers = 1.0, covariates: Scope | None = None) -> "Move":
        """From what a user passed to `predict`, checked against the belief's unknowns."""
        move = cls(read_transitions(given, unknowns), dt, dict(covariates or {}))
        move._check(unknowns)
        return move

    @classmethod
    def recall(cls, given: Any, unknowns: tuple[str, ...], dt: float) -> "Move":
        """As `read`. A loop gets the very same move each time, so a belief can remember what it made of it."""
        if isinstance(given, (Transition, Process)):
            return _recall(unknowns, dt, None, given)
        if isinstance(given, Distribution) or (isinstance(given, dict) and all(map(_is_step, given.values()))):
            names, steps = (tuple(given), given.values()) if isinstance(given, dict) else (None, [given])
            return _recall(unknowns, dt, names, *steps)
        return cls.read(given, unknowns, dt)

    def _check(self, unknowns: tuple[str, ...]) -> None:
        known = {"dt", *unknowns, *self.covariates}
        for step in self.transitions.values():
            for expr in step.expressions:
                for stray in expr.names - known:
                    raise ModelError(f'{shorten(step)} uses "{stray}", which is not known. {suggest(stray, unknowns)}')
            if isinstance(step, Forget):
                self._check_forget(step, unknowns)

    def _check_forget(self, step: Forget, unknowns: tuple[str, ...]) -> None:
        for name in (owner_of(name) for name in unknowns if owner_of(name) != name):
            raise ModelError(f'Forget cannot act on a Seasonal, such as "{name}". Let that change by its own sd.')
        steps = [self.transitions.get(name) for name in unknowns]
        alike = all(isinstance(other, Forget) and other.keep == step.keep for other in steps)
        if not alike or (isinstance(step.toward, dict) and step.toward.keys() != set(unknowns)):
            raise ModelError(
                f"Forget acts on the joint density. Give it for every unknown ({', '.join(unknowns)}), with one keep."
            )
        if not step.keep.names.isdisjoint(unknowns):
            raise ModelError(f"Forget's keep ({step.keep}) depends on an unknown. Give a number.")

    @property
    def scope(self) -> dict[str, Value]:
        return {"dt": self.dt, **self.covariates}

    @property
    def names(self) -> frozenset[str]:
        """Those that its transitions' expressions use."""
        return frozenset(name for step in self.transitions.values() for e in step.expressions for name in e.names)

    def take(self, rows: slice | Array) -> "Move":
        return Move(self.transitions, self.dt[rows], {name: values[rows] for name, values in self.covariates.items()})

    def filled(self) -> "Move":
        """The same move, with usable covariates on the rows where it does nothing and they may be blank."""
        if not self.covariates or np.all(moving := self.dt != 0):
            return self
        return attrs.evolve(self.take(np.where(moving, np.arange(len(moving)), np.argmax(moving))), dt=self.dt)

    def across(self, parameters: Scope) -> "Move":
        """With its rows down one axis, and values of some parameters along a second."""
        covariates = {name: values[:, None] for name, values in self.covariates.items()}
        return Move(self.transitions, self.dt[:, None], {**covariates, **parameters})

    def row(self, row: int) -> "Move":
        covariates = {name: pick(values, values.shape, row) for name, values in self.covariates.items()}
        return Move(self.transitions, float(self.dt[row]), covariates)

    def as_forgetting(self) -> tuple[Numbers, dict[str, Distribution]] | None:
        """The power that is kept, and the prior that the belief fades toward."""
        steps = {name: step for name, step in self.transitions.items() if isinstance(step, Forget)}
        if not steps:
            return None
        toward = {name: step.toward_of(name) for name, step in steps.items()}
        return next(iter(steps.values())).kept(self.scope), toward

    @quiet
    def as_linear(self, unknowns: tuple[str, ...], *, strict: bool = True) -> LinearStep | None:
        """The move as a linear map with normal noise, if it is one. The arrays in its scope need only broadcast.

        A parameter outside its domain is an error if `strict`, and otherwise makes the noise infinite there.
        """
        first, scope, dt = next(iter(self.transitions.values()), None), self.scope, compact(self.dt)
        if isinstance(first, Linear) and first.names == unknowns and not first.expressions:
            return LinearStep(first.matrix, np.zeros(len(unknowns)), first.noise_root)
        if np.ndim(dt) and ((dt == (longest := dt.max(initial=0))) | (dt == 0)).all():
            scope["dt"] = float(longest)
        frozen = all(isinstance(step, _FROZEN) for step in self.transitions.values())
        steady = frozen and not self.covariates and isinstance(scope["dt"], float)
        known = _steady_step(unknowns, scope["dt"], *self.transitions.items()) if steady else None
        return known or self.linear_in(scope, unknowns, strict=strict)

    def linear_in(self, scope: Scope, unknowns: tuple[str, ...], *, strict: bool) -> LinearStep | None:
        """As `as_linear`, worked out afresh in a scope."""
        size, dt = len(unknowns), compact(self.dt)
        matrix: list[list[Numbers]] = np.eye(size).tolist()
        root: list[list[Numbers]] = np.zeros((size, size)).tolist()
        offsets: list[Numbers] = [0.0] * size
        for name, step in self.transitions.items():
            if isinstance(step, Linear):
                if not step.uses.isdisjoint(unknowns):
                    return None
                if name != step.names[0]:
                    continue
                slopes, noise, valid = step.at(scope)
                for (a, i), (b, j) in itertools.product(enumerate(map(unknowns.index, step.names)), repeat=2):
                    matrix[i][j], root[i][j] = slopes[a][b], noise[a][b]
            else:
                draw = step.as_distribution(name)
                if not isinstance(draw, Normal) or (mean := as_affine(draw.parameters["mean"], unknowns)) is None:
                    return None
                if (sd := draw.scatter(scope)) is None:
                    return None
                i = unknowns.index(name)
                matrix[i] = [evaluate_numbers(slope, scope) for slope in mean.slopes]
                offsets[i], root[i][i] = evaluate_numbers(mean.offset, scope), sd
                _, valid = draw.bind({**dict.fromkeys(unknowns, 0.0), **scope})
            if not np.all(fine := valid | (dt == 0)):
                if strict:
                    raise _invalid(step, scope, fine)
                root[i][i] = np.where(valid, root[i][i], np.inf)
        return LinearStep(as_matrices(matrix), side_by_side(offsets), as_matrices(root))


def _invalid(step: Transition, scope: Scope, fine: Numbers) -> ModelError:
    row = int(np.argmin(fine)) if np.ndim(fine) == 1 else None
    if isinstance(step, Linear):
        return ModelError(str(step.error(scope, fine)), row)
    used = ", ".join(sorted({name for expr in step.expressions for name in expr.names if name in scope})) or "dt"
    return ModelError(f"{shorten(step)} has a parameter outside its domain. Check the values of {used}.", row)


@functools.lru_cache(maxsize=32)
def _recall(unknowns: tuple[str, ...], dt: float, names: tuple[str, ...] | None, *steps: Any) -> Move:
    return Move.read(steps[0] if names is None else dict(zip(names, steps, strict=True)), unknowns, dt)


@functools.lru_cache(maxsize=32)
def _steady_step(unknowns: tuple[str, ...], dt: float, *steps: Any) -> LinearStep | None:
    """The linear step, if there is a sound one. A live feed asks for the same on every row."""
    step = Move(dict(steps), dt).linear_in({"dt": dt}, unknowns, strict=False)
    return step if step and np.isfinite(step.noise_root).all() else None


def _is_step(step: Any) -> bool:
    return isinstance(step, (Transition, Distribution, Process))
