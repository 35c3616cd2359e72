"""Many closed-form beliefs of one kind, held in arrays: the keys of a fleet, or the rows of a timeline."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

import attrs
import numpy as np

from seqbayes.arrays import Array
from seqbayes.dist import Distribution
from seqbayes.dist.law import Law
from seqbayes.expr import Expr, Scope
from seqbayes.filters.steps import Steps
from seqbayes.transitions import Move

if TYPE_CHECKING:
    from seqbayes.beliefs.belief import Belief


class Stack(ABC):
    """A method returns None where it has no closed form, and the caller then works a belief at a time.

    Covariates, and the `dt` of a move, have an entry for each belief.
    """

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def belief(self, index: int) -> "Belief": ...

    @abstractmethod
    def take(self, indices: slice | Array) -> Self: ...

    @classmethod
    @abstractmethod
    def of(cls, beliefs: Sequence["Belief"]) -> Self:
        """From beliefs of this stack's kind, with the same unknowns and states."""

    @abstractmethod
    def summaries(self) -> dict[str, Array]:
        """As `Belief._summary`, with an entry for each belief."""

    @abstractmethod
    def scan(self, steps: Steps, starts: Array, *, latest: bool) -> tuple[Self, Array] | None:
        """Take belief `k` through the rows from `starts[k]` up to `starts[k + 1]`.

        A key stops short of a row that has no closed form or would raise. This returns how many rows each key took,
        after a stack with the belief that follows each of those rows; or, if `latest`, with one belief for each key.
        """

    def smooth(self, steps: Steps, starts: Array) -> Self | None:
        """The belief on each row given all the rows of its key, if every key can take all of them."""
        return None

    def predict(self, move: Move) -> Self | None:
        move = attrs.evolve(move, dt=np.broadcast_to(move.dt, len(self)))
        scanned = self.scan(Steps(len(self), (move,)), np.arange(len(self) + 1), latest=True)
        return scanned[0] if scanned is not None and scanned[1].all() else None

    def law(self, target: Expr | Distribution, covariates: Scope) -> Law | None:
        """The law of a quantity, or of the next observation from a distribution, with an entry for each belief."""
        return None

    def prob(self, condition: Expr, covariates: Scope) -> Array | None:
        return None
