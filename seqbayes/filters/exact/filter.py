"""What the exact filters share: each is a batch of one, and a continuous one can restate itself as priors."""

from abc import abstractmethod

import numpy as np

from seqbayes.dist import Distribution
from seqbayes.filters.grid.still.filter import StillGrid
from seqbayes.filters.protocol import Batch, Filter, Scan
from seqbayes.filters.steps import Steps
from seqbayes.likelihoods import Likelihood


class ExactFilter(Filter):
    __slots__ = ()

    @abstractmethod
    def batch(self) -> Batch: ...

    def summary(self) -> dict[str, float]:
        return {name: float(column[0]) for name, column in self.batch().summaries().items()}

    def scan(self, steps: Steps) -> Scan | None:
        rows, _ = self.batch().scan(steps, np.array([0, len(steps)]), latest=False)
        return Scan(rows.summaries(), rows) if len(rows) else None


class ContinuousFilter(ExactFilter):
    __slots__ = ()

    @abstractmethod
    def as_priors(self) -> tuple[dict[str, Distribution], list[Likelihood]]:
        """Priors, and any likelihoods, whose product is this belief: where another filter can take over."""

    def as_grid(self) -> StillGrid:
        return StillGrid.of(*self.as_priors(), self.log_evidence)
