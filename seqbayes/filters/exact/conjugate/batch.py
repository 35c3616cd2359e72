"""Many conjugate beliefs of one family, as the rows of one array."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

import attrs
import numpy as np

from seqbayes.arrays import Array
from seqbayes.dist import Distribution
from seqbayes.dist.law import Law
from seqbayes.errors import ModelError
from seqbayes.expr import Expr, Scope
from seqbayes.filters.exact.conjugate.queries import chance_of, law_of
from seqbayes.filters.protocol import Stack
from seqbayes.filters.steps import Steps
from seqbayes.kernels import conjugate as kernels

if TYPE_CHECKING:
    from seqbayes.filters.exact.conjugate.filter import Conjugate


@attrs.frozen(eq=False)
class ConjugateStack(Stack):
    template: "Conjugate"
    """Gives the family and the names. Its own state is not used."""
    states: Array

    def __len__(self) -> int:
        return len(self.states)

    def belief(self, index: int) -> "Conjugate":
        return self.template._with(self.states[index])

    def take(self, indices: slice | Array) -> Self:
        return attrs.evolve(self, states=self.states[indices])

    @classmethod
    def of(cls, beliefs: Sequence[Any]) -> Self:
        return cls(beliefs[0], np.array([belief._state for belief in beliefs]))

    def summaries(self) -> dict[str, Array]:
        return self.template._columns(list(self.states.T))

    def scan(self, steps: Steps, starts: Array, *, latest: bool) -> tuple[Self, Array]:
        usable = np.ones(len(steps), bool)
        kept, toward = self._fadings(steps, usable)
        data = np.zeros((len(steps.likelihoods), 3, len(steps)))
        for columns, likelihood in zip(data, steps.likelihoods, strict=True):
            if (rows := self.template._rows(likelihood)) is None:
                usable &= likelihood.weights == 0
            else:
                usable &= rows[0]
                columns[0], columns[1], columns[2] = rows[1:]
        states, taken = np.array(self.states, order="C"), np.zeros(len(self), np.int64)
        trail = np.empty((0 if latest else len(steps), states.shape[1]))
        if len(self):
            scan = kernels.scan.choose(len(steps) * (len(kept) + len(data)) * kernels.PLAIN_SECONDS_PER_ROW)
            scan(self.template._family, states, np.array(starts, np.int64), usable, kept, toward, data, taken, trail)
        return attrs.evolve(self, states=states if latest else trail[: taken.sum()]), taken

    def _fadings(self, steps: Steps, usable: Array) -> tuple[Array, Array]:
        """The moves as the kernel takes them. Rows on which one has no closed form are struck from `usable`."""
        kept, width = np.ones((len(steps.moves), len(steps))), self.states.shape[1] - 1
        targets: list[tuple[int, Array, Array]] = []
        for index, move in enumerate(steps.moves):
            rows = np.flatnonzero(move.dt)
            try:
                fading = self.template._fading(move.take(rows))
            except ModelError:  # the plain way finds the row that is to blame
                fading = None
            if fading is None:
                usable[rows] = False
            else:
                kept[index, rows] = fading[0]
                targets.append((index, rows, np.stack(np.broadcast_arrays(*fading[1]), axis=-1)))
        varies = any(target.ndim > 1 for _, _, target in targets)
        toward = np.zeros((len(kept), len(steps) if varies else 1, width))
        for index, rows, target in targets:
            toward[index, rows if varies else 0] = target
        return kept, toward

    def law(self, target: Expr | Distribution, covariates: Scope) -> Law | None:
        parameters = list(self.states.T[1:])
        if isinstance(target, Distribution):
            return self.template._next(parameters, target, covariates)
        return law_of(self.template._laws(parameters), target, covariates)

    def prob(self, condition: Expr, covariates: Scope) -> Array | None:
        return chance_of(self.template._laws(list(self.states.T[1:])), condition, covariates)
