"""A whole series as data, so that a belief can take many rows at once."""

from typing import TYPE_CHECKING

import attrs
import numpy as np

from seqbayes.arrays import Array
from seqbayes.dist.observed import Observed
from seqbayes.likelihoods import Likelihood
from seqbayes.transitions import Move

if TYPE_CHECKING:
    from seqbayes.beliefs.belief import Belief


@attrs.frozen(eq=False)
class Steps:
    """On each row, the moves happen in order and then the updates.

    Each move and likelihood has an entry for every row, and has been checked against the unknowns. A move does
    nothing where its `dt` is 0, and a likelihood where its value is missing; its covariates may be blank there.
    """

    length: int
    moves: tuple[Move, ...] = ()
    likelihoods: tuple[Likelihood, ...] = ()

    def __len__(self) -> int:
        return self.length

    def take(self, rows: slice | Array) -> "Steps":
        length = len(range(self.length)[rows]) if isinstance(rows, slice) else len(rows)
        return Steps(length, tuple(m.take(rows) for m in self.moves), tuple(o.take(rows) for o in self.likelihoods))

    def with_first_row_idle(self) -> "Steps | None":
        """The same rows, for a belief that has already taken the first. None if a likelihood cannot be blanked."""
        later, likelihoods = np.arange(self.length) > 0, []
        for each in self.likelihoods:
            if not isinstance(each, Observed):
                return None
            seen = attrs.evolve(each.observations, counts=each.weights * later)
            likelihoods.append(attrs.evolve(each, observations=seen))
        return Steps(self.length, tuple(attrs.evolve(m, dt=m.dt * later) for m in self.moves), tuple(likelihoods))

    def checksum(self) -> int:
        return sum(likelihood.checksum() for likelihood in self.likelihoods)

    def apply(self, belief: "Belief", row: int) -> "Belief":
        """The belief after one row, the plain way. Every quicker way must agree with this one."""
        for move in self.moves:
            belief = belief._moved(move.row(row))
        for likelihood in self.likelihoods:
            belief = belief._updated(likelihood.take(slice(row, row + 1)))
        return belief


@attrs.frozen(eq=False)
class Stretch:
    """What a belief made of the first rows of some steps. All of them share the final belief's kind and warning."""

    columns: dict[str, Array]
    """As `Belief._summary`, with an entry for each row taken: at least one."""
    final: "Belief"

    def __len__(self) -> int:
        return len(self.columns["log_evidence"])
