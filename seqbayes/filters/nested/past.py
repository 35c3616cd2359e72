"""The steps that a nested filter has taken, kept in order and in few blocks, so that they are quick to take again."""

import functools
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np

from seqbayes.arrays import Array
from seqbayes.dist.base import Observed
from seqbayes.expr import Value, pack
from seqbayes.filters.protocol import Record
from seqbayes.filters.steps import Steps
from seqbayes.likelihoods import Likelihood, Observations
from seqbayes.likelihoods.merging import joined_columns
from seqbayes.transitions import Move
from seqbayes.transitions.reading import read_transitions

_MOST_LOOSE = 64  # parts that wait to be joined
_FULL = 4096  # rows in a block that is not joined to another again, which keeps the copying linear
_MOST_SLOTS = 8  # moves and likelihoods in one block, each of which costs a little on every row


@attrs.frozen(eq=False, slots=False)
class Past:
    settled: tuple[Steps, ...] = ()
    loose: tuple[Steps, ...] = ()
    may_round: bool = attrs.Factory(lambda self: any(steps.may_round for steps in self.settled), takes_self=True)

    def add(self, steps: Steps) -> "Past":
        may_round = self.may_round or steps.may_round
        if "blocks" in vars(self) or len(self.loose) >= _MOST_LOOSE:
            return Past(self.blocks, (steps,), may_round)
        return Past(self.settled, (*self.loose, steps), may_round)

    @functools.cached_property
    def blocks(self) -> tuple[Steps, ...]:
        kept = len(self.settled) - bool(self.settled and len(self.settled[-1]) < _FULL)
        return *self.settled[:kept], *map(_joined, _groups([*self.settled[kept:], *self.loose]))

    @property
    def has_moved(self) -> bool:
        return any(steps.acting_moves for steps in self.blocks)

    @property
    def likelihoods(self) -> list[Likelihood]:
        return [each for steps in self.blocks for each in steps.likelihoods if not each.is_empty]

    def record(self) -> list[Record]:
        def of_move(move: Move) -> Record:
            return {"transitions": [*move.transitions.items()], "dt": move.dt, "covariates": [*move.covariates.items()]}

        return [
            {"rows": len(steps), "moves": [*map(of_move, steps.moves)], "observations": steps.likelihoods}
            for steps in self.blocks
        ]

    @classmethod
    def from_record(cls, blocks: Sequence[Record]) -> "Past":
        def move(record: Record) -> Move:
            covariates = {name: pack(column) for name, column in record["covariates"]}
            steps = dict(record["transitions"])
            return Move(read_transitions(steps, tuple(steps)), np.array(record["dt"]), covariates)

        return cls(tuple(Steps(int(b["rows"]), tuple(map(move, b["moves"])), tuple(b["observations"])) for b in blocks))


def _slots(steps: Steps) -> dict[Hashable, Any]:
    """Its moves and likelihoods, by a key that is equal for those which can go in one column."""
    slots: dict[Hashable, Any] = {}
    seen = Counter[Hashable]()
    both: list[Move | Likelihood] = [*steps.moves, *steps.likelihoods]
    for step in both:
        kind = (
            (tuple(step.transitions.items()), frozenset(step.covariates)) if isinstance(step, Move) else step.batch_key
        )
        seen[kind] += 1
        slots[kind, seen[kind]] = step
    return slots


def _groups(parts: Sequence[Steps]) -> Iterator[list[Steps]]:
    """Runs of parts that can be one block. A function cannot be left blank, and moves must keep their order."""
    group: list[Steps] = []
    slots: dict[Hashable, Any] = {}
    for part in parts:
        own = _slots(part)
        moves = list(own)[: len(part.moves)]
        both = slots | own
        is_plain = all(isinstance(step, Move | Observed) for step in both.values())
        if group and not (is_plain and len(both) <= _MOST_SLOTS and [k for k in both if k in moves] == moves):
            yield group
            group, both = [], own
        group, slots = [*group, part], both
    if group:
        yield group


def _joined(parts: list[Steps]) -> Steps:
    """One after another. Where a part lacks a move its `dt` is 0, and where it lacks a likelihood that is blank."""
    if len(parts) == 1:
        return parts[0]
    each = [_slots(part) for part in parts]
    moves, likelihoods = [], []
    for key, example in {key: step for slots in each for key, step in slots.items()}.items():
        pieces = [(slots.get(key), len(part)) for slots, part in zip(each, parts, strict=True)]
        covariates = {
            name: _column([(step and step.covariates[name], rows) for step, rows in pieces], np.nan)
            for name in example.covariates
        }
        if isinstance(example, Move):
            dt = _column([(step and step.dt, rows) for step, rows in pieces], 0.0)
            moves.append(Move(example.transitions, dt, covariates))
        else:
            likelihoods.append(Observed(example.distribution, _observations(pieces), covariates))
    return Steps(sum(map(len, parts)), tuple(moves), tuple(likelihoods))


def _observations(pieces: list[tuple[Any, int]]) -> Observations:
    def column(name: str, usual: float) -> Array | None:
        parts = [(step and getattr(step.observations, name), rows) for step, rows in pieces]
        return None if all(part is None for part, _ in parts) else _column(parts, usual)

    return Observations(
        column("values", np.nan), column("relations", 0), column("uppers", np.nan), column("counts", 1.0)
    )


def _column(parts: list[tuple[Value | None, int]], usual: float) -> Any:
    return joined_columns([np.full(rows, usual) if part is None else part for part, rows in parts])
