"""What the exact filters share: each is a batch of one."""

from abc import abstractmethod

import numpy as np

from seqbayes.filters.protocol import Batch, Filter, Scan
from seqbayes.filters.steps import Steps


class ExactFilter(Filter):
    __slots__ = ()

    @abstractmethod
    def batch(self) -> Batch: ...

    def summary(self) -> dict[str, float]:
        return {name: float(column[0]) for name, column in self.batch().summaries().items()}

    def scan(self, steps: Steps, *, keep: bool = False) -> Scan | None:
        rows, _ = self.batch().scan(steps, np.array([0, len(steps)]), latest=False)
        return Scan(rows.summaries(), rows) if len(rows) else None
