"""What is to be run: rows sorted by key and time, the steps that they stand for, and a prior for each key."""

from collections.abc import Callable, Mapping

import attrs
import numpy as np

from seqbayes.arrays import Array
from seqbayes.filters.protocol import Batch, Filter
from seqbayes.filters.steps import Steps
from seqbayes.runner.clock import Clock


@attrs.frozen(eq=False)
class Captions:
    """What a picture says about the rows. No result depends on it."""

    clock: Clock | None = None
    time: str = "time"
    sensors: tuple[str, ...] = ()
    """What each update observes."""
    events: Mapping[str, Array] = attrs.field(factory=dict)
    """For each event, an array that is not zero on the rows where it happens."""
    alerts: tuple[str, ...] = ()


@attrs.frozen(eq=False)
class Series:
    steps: Steps
    starts: Array
    """Key `k` has the rows from `starts[k]` up to `starts[k + 1]`, and at least one."""
    priors: Batch | Callable[[int], Filter]
    """A batch of them if they have a closed form; otherwise each is made when its turn comes."""
    captions: Captions = Captions()

    @classmethod
    def alone(cls, prior: Filter, steps: Steps, captions: Captions | None = None) -> "Series":
        """One key."""
        return cls(steps, np.array([0, len(steps)]), prior.batch() or (lambda _: prior), captions or Captions())

    def prior(self, key: int) -> Filter:
        return self.priors[key] if isinstance(self.priors, Batch) else self.priors(key)

    def rows_of(self, key: int) -> slice:
        return slice(int(self.starts[key]), int(self.starts[key + 1]))

    def checksum(self, key: int) -> int:
        """Of a key's observations."""
        return self.steps.take(self.rows_of(key)).checksum()
