"""What a filter is asked to take: one step, or a whole series as data, so that it can take many rows at once."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

import attrs
import numpy as np

from seqbayes.arrays import Array
from seqbayes.dist.base import Observed
from seqbayes.expr import pack
from seqbayes.likelihoods import Likelihood
from seqbayes.transitions import Move

ALONE = ""
"""The name of a model that has no rivals."""


@attrs.frozen(eq=False)
class RivalStep:
    """One step of a mixture: what each of its models takes."""

    by_model: Mapping[str, Sequence["Step"]]

    def checksums(self) -> dict[str, int]:
        """Of what each model observes. A function does not show that, so it stands for what the others see."""
        return {
            model: sum(step.checksum() for step in steps if isinstance(step, Observed))
            for model, steps in self.by_model.items()
            if all(isinstance(step, Move | Observed) for step in steps)
        }

    def checksum(self) -> int:
        return next(iter(self.checksums().values()), 0)


Step: TypeAlias = Move | Likelihood | RivalStep


def steps_of_models(by_model: Mapping[str, Sequence[Step]]) -> Sequence[Step]:
    """Each model's steps, as the filter that holds the model or the models takes them."""
    return by_model[ALONE] if ALONE in by_model else [RivalStep(by_model)]


@attrs.frozen(eq=False)
class Steps:
    """On each row, the moves happen in order and then the updates.

    Each move and likelihood has an entry for every row, and has been checked against the unknowns. A move does
    nothing where its `dt` is 0, and a likelihood where its value is missing; its covariates may be blank there.
    """

    length: int
    moves: tuple[Move, ...] = ()
    likelihoods: tuple[Likelihood, ...] = ()
    rivals: Mapping[str, "Steps"] = attrs.field(factory=dict)
    """The same rows as each rival model reads them. The moves and likelihoods above are then the first model's."""

    @classmethod
    def of_models(cls, by_model: Mapping[str, "Steps"]) -> "Steps":
        first = next(iter(by_model.values()))
        return first if ALONE in by_model else attrs.evolve(first, rivals=by_model)

    @classmethod
    def of_step(cls, step: Move | Likelihood) -> "Steps":
        if isinstance(step, Likelihood):
            return cls(len(step), (), (step,))
        covariates = {name: pack([value]) for name, value in step.covariates.items()}
        return cls(1, (attrs.evolve(step, dt=np.array([step.dt], float), covariates=covariates),))

    @property
    def by_model(self) -> Mapping[str, "Steps"]:
        return self.rivals or {ALONE: self}

    def __len__(self) -> int:
        return self.length

    def take(self, rows: slice | Array) -> "Steps":
        if isinstance(rows, slice) and rows.indices(self.length) == (0, self.length, 1):
            return self
        if self.rivals:
            return Steps.of_models({model: steps.take(rows) for model, steps in self.rivals.items()})
        length = len(range(self.length)[rows]) if isinstance(rows, slice) else len(rows)
        return Steps(length, tuple(m.take(rows) for m in self.moves), tuple(o.take(rows) for o in self.likelihoods))

    def on(self, row: int) -> Sequence[Step]:
        """What happens on one row."""
        return steps_of_models({model: list(steps.own_on(row)) for model, steps in self.by_model.items()})

    def own_on(self, row: int) -> Iterator[Move | Likelihood]:
        """The same for a model that has no rivals."""
        yield from (move.row(row) for move in self.moves if move.transitions and move.dt[row])
        yield from (seen for each in self.likelihoods if not (seen := each.take(slice(row, row + 1))).is_empty)

    @property
    def acting_moves(self) -> list[Move]:
        """The moves that do something on some row."""
        return [move for move in self.moves if move.transitions and np.any(move.dt)]

    @property
    def may_round(self) -> bool:
        """Whether each row must be checked for a probability that rounds, which a block of rows is not."""
        return any(each.may_round for each in self.likelihoods)

    def before(self, moves: Sequence[Move]) -> "Steps":
        """The rows that pass before any of these moves acts."""
        firsts = [int(np.argmax(move.dt != 0)) for move in moves if move.transitions and np.any(move.dt)]
        return self.take(slice(min(firsts))) if firsts else self

    def in_parts(self) -> list["Steps"]:
        """The moves alone, and then each update that can be left out by itself. Rivals must leave out the same."""
        if not self.rivals:
            return [Steps(len(self), self.moves), *(Steps(len(self), (), (each,)) for each in self.likelihoods)]
        moves = {model: Steps(len(self), steps.moves) for model, steps in self.rivals.items()}
        updates = {model: Steps(len(self), (), steps.likelihoods) for model, steps in self.rivals.items()}
        return [Steps.of_models(moves), Steps.of_models(updates)]

    def leaving_out(self, skipped: Sequence[tuple[int, int]]) -> "Steps":
        """Without some observations, each given as its row and the position of its update."""
        likelihoods = list(self.likelihoods)
        for position in {position for _, position in skipped}:
            observed = likelihoods[position]
            assert isinstance(observed, Observed)
            counts = np.array(observed.weights)
            counts[[row for row, other in skipped if other == position]] = 0
            likelihoods[position] = observed.counting(counts)
        return attrs.evolve(self, likelihoods=tuple(likelihoods))

    def with_first_row_idle(self) -> "Steps | None":
        """The same rows, for a filter that has already taken the first. None if a likelihood cannot be blanked."""
        if not all(isinstance(each, Observed) for each in self.likelihoods):
            return None
        moves = tuple(attrs.evolve(move, dt=move.dt * (np.arange(self.length) > 0)) for move in self.moves)
        return attrs.evolve(self, moves=moves).leaving_out([(0, k) for k in range(len(self.likelihoods))])

    def checksum(self) -> int:
        return sum(likelihood.checksum() for likelihood in self.likelihoods)
