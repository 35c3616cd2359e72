"""What the exact filters share: each is a batch of one, and a batch can run at many values of some parameters."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from seqbayes.arrays import Array
from seqbayes.expr import Scope
from seqbayes.filters.protocol import Batch, Filter, Scan
from seqbayes.filters.steps import Steps


class ExactBatch(Batch):
    @classmethod
    @abstractmethod
    def of(cls, filters: Sequence[Any]) -> Self:
        """From filters of this batch's kind, with the same unknowns and states."""

    @abstractmethod
    def scan_each(self, steps: Steps, parameters: Scope, starts: Array, *, latest: bool) -> Self:
        """Take each key through its rows, which all have the closed form, once for each entry of `parameters`.

        The batch holds the first key's filters, then the second's, and so on. So does the result, if `latest`; or else
        those after the first row, then after the second. Nothing is raised for one filter's sake: it dies on that row.
        """

    @property
    @abstractmethod
    def log_likelihoods(self) -> Array:
        """Each filter's log evidence, with `Flat` as a density of 1.

        A dead filter has `-inf`, or NaN if it died of an expression that is NaN. Its state is harmless, and no more.
        While the rows leave some flat values undetermined, those are held fixed. A batch `of` filters has their NaN.
        """


class ExactFilter(Filter):
    __slots__ = ()

    @abstractmethod
    def batch(self) -> ExactBatch: ...

    def summary(self) -> dict[str, float]:
        return {name: float(column[0]) for name, column in self.batch().summaries().items()}

    def scan(self, steps: Steps, *, keep: bool = False) -> Scan | None:
        rows, _ = self.batch().scan(steps, np.array([0, len(steps)]), latest=False)
        return Scan(rows.summaries(), rows) if len(rows) else None
