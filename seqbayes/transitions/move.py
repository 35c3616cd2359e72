"""One `predict`: which unknowns move, how, and over how long. With arrays for `dt` and covariates, one for each row."""

import functools
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from seqbayes.arrays import Array, Numbers, compact, quiet, side_by_side
from seqbayes.dist import Distribution, Normal
from seqbayes.dist.base import require_distribution
from seqbayes.dist.namesakes import is_belief
from seqbayes.errors import ModelError, shorten, suggest
from seqbayes.expr import Scope, Value, as_affine, evaluate_numbers, pick
from seqbayes.transitions.base import Redraw, Transition
from seqbayes.transitions.continuous import Linear
from seqbayes.transitions.renewal import Forget


@attrs.frozen(eq=False)
class LinearStep:
    """`x` becomes `matrix @ x + offset + noise_root @ z`, with `z` standard normal.

    Each array has a leading axis for the rows only if it differs between them. Rows where `dt` is 0 mean nothing.
    """

    matrix: Array
    offset: Array
    noise_root: Array


@attrs.frozen(eq=False)
class Move:
    """All the transitions read the old state. `Linear` and `Forget` act on all of it, so every unknown has one."""

    transitions: dict[str, Transition]
    dt: Numbers = 1.0
    """Zero means that nothing happens: on a tied row, or on a row without the event."""
    covariates: dict[str, Value] = attrs.field(factory=dict)

    @classmethod
    def read(cls, given: Any, unknowns: tuple[str, ...], dt: Numbers = 1.0, covariates: Scope | None = None) -> "Move":
        """From what a user passed to `predict`, checked against the belief's unknowns."""
        if not isinstance(given, Mapping):
            whole = isinstance(given, Linear) or (isinstance(given, Forget) and isinstance(given.toward, dict))
            if len(unknowns) > 1 and isinstance(given, Forget) and not whole:
                raise ModelError(
                    f"Forget acts on the joint density. Give toward={{name: distribution}} for {', '.join(unknowns)}."
                )
            if len(unknowns) > 1 and not whole:
                raise ModelError(f"say which unknown moves: {{{unknowns[0]!r}: {shorten(_read_transition(given))}}}.")
            given = dict.fromkeys(unknowns, given)
        move = cls({name: _read_transition(step) for name, step in given.items()}, dt, dict(covariates or {}))
        move._check(unknowns)
        return move

    @classmethod
    def recall(cls, given: Any, unknowns: tuple[str, ...], dt: float) -> "Move":
        """As `read`. A loop gets the very same move each time, so a belief can remember what it made of it."""
        if isinstance(given, Transition):
            return _recall(unknowns, dt, None, given)
        if isinstance(given, Distribution) or (isinstance(given, dict) and all(map(_is_step, given.values()))):
            names, steps = (tuple(given), given.values()) if isinstance(given, dict) else (None, [given])
            return _recall(unknowns, dt, names, *steps)
        return cls.read(given, unknowns, dt)

    def _check(self, unknowns: tuple[str, ...]) -> None:
        known = {"dt", *unknowns, *self.covariates}
        for name, step in self.transitions.items():
            if name not in unknowns:
                raise ModelError(f'"{shorten(name)}" is not an unknown, so it cannot move. {suggest(name, unknowns)}')
            for expr in step.expressions:
                for stray in expr.names - known:
                    raise ModelError(f'{shorten(step)} uses "{stray}", which is not known. {suggest(stray, unknowns)}')
            if isinstance(step, Linear) and not (
                len(step.matrix) == len(unknowns) and all(self.transitions.get(other) is step for other in unknowns)
            ):
                raise ModelError(
                    f"{step} moves the whole state ({', '.join(unknowns)}). Give it alone, with a row for each unknown."
                )
            if isinstance(step, Forget):
                self._check_forget(step, unknowns)

    def _check_forget(self, step: Forget, unknowns: tuple[str, ...]) -> None:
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
        toward = {name: s.toward[name] if isinstance(s.toward, dict) else s.toward for name, s in steps.items()}
        return next(iter(steps.values())).kept(self.scope), toward

    @quiet
    def as_linear(self, unknowns: tuple[str, ...], *, strict: bool = True) -> LinearStep | None:
        """The move as a linear map with normal noise, if it is one.

        A parameter outside its domain is an error if `strict`, and otherwise makes the noise infinite there.
        """
        size, scope, dt = len(unknowns), self.scope, compact(self.dt)
        if np.ndim(dt) and ((dt == (longest := dt.max(initial=0))) | (dt == 0)).all():
            scope["dt"] = float(longest)
        slopes: list[Numbers] = np.eye(size).ravel().tolist()
        offsets: list[Numbers] = [0.0] * size
        sds: list[Numbers] = [0.0] * size
        for name, step in self.transitions.items():
            if isinstance(step, Linear):
                return LinearStep(step.matrix, np.zeros(size), step.noise_root)
            draw = step.as_distribution(name)
            if not isinstance(draw, Normal) or (mean := as_affine(draw.parameters["mean"], unknowns)) is None:
                return None
            if (sd := draw.scatter(scope)) is None:
                return None
            i = unknowns.index(name)
            slopes[i * size : (i + 1) * size] = [evaluate_numbers(slope, scope) for slope in mean.slopes]
            offsets[i], sds[i] = evaluate_numbers(mean.offset, scope), sd
            _, valid = draw.bind({**dict.fromkeys(unknowns, 0.0), **scope})
            if not strict:
                sds[i] = np.where(valid, sd, np.inf)
            elif not np.all(fine := valid | (dt == 0)):
                row = int(np.argmin(fine)) if np.ndim(fine) else None
                raise ModelError(f"{shorten(step)} has a parameter outside its domain. Check its covariates.", row)
        matrix, offset, sd = map(side_by_side, (slopes, offsets, sds))
        return LinearStep(matrix.reshape(*matrix.shape[:-1], size, size), offset, sd[..., None] * np.eye(size))


@functools.lru_cache(maxsize=32)
def _recall(unknowns: tuple[str, ...], dt: float, names: tuple[str, ...] | None, *steps: Any) -> Move:
    return Move.read(steps[0] if names is None else dict(zip(names, steps, strict=True)), unknowns, dt)


def _is_step(step: Any) -> bool:
    return isinstance(step, (Transition, Distribution))


def _read_transition(step: Any) -> Transition:
    if isinstance(step, Transition):
        return step
    if isinstance(step, Distribution) or is_belief(step):
        return Redraw(require_distribution(step, "a transition"))
    raise ModelError(
        f"{shorten(repr(step))} is not a transition. Give one such as RandomWalk(sd), Markov(table) or a distribution."
    )
