"""What is to be run: rows sorted by key and time, the steps that they stand for, and a prior for each key."""

from collections.abc import Callable, Mapping
from typing import Any

import attrs
import numpy as np

from seqbayes.arrays import Array
from seqbayes.beliefs.belief import Belief
from seqbayes.dist.observed import Observed
from seqbayes.filters.mixture import Mixture
from seqbayes.filters.protocol import Stack
from seqbayes.filters.steps import Steps
from seqbayes.runner.clock import Clock


@attrs.frozen(eq=False)
class RivalSteps:
    """The same rows, as each of the rival models in a `Mixture` reads them."""

    by_model: dict[str, Steps]

    def __len__(self) -> int:
        return len(next(iter(self.by_model.values())))

    def take(self, rows: slice | Array) -> "RivalSteps":
        return RivalSteps({model: steps.take(rows) for model, steps in self.by_model.items()})

    def apply(self, belief: Belief, row: int) -> Belief:
        assert isinstance(belief, Mixture)
        return belief._each(lambda model, member: self.by_model[model].apply(member, row))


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
    steps: Steps | RivalSteps
    starts: Array
    """Key `k` has the rows from `starts[k]` up to `starts[k + 1]`, and at least one."""
    priors: Stack | Callable[[int], Belief]
    """A stack of them if they have a closed form; otherwise each is made when its turn comes."""
    captions: Captions = Captions()

    def prior(self, key: int) -> Belief:
        return self.priors.belief(key) if isinstance(self.priors, Stack) else self.priors(key)

    def rows_of(self, key: int) -> slice:
        return slice(int(self.starts[key]), int(self.starts[key + 1]))

    @property
    def first_steps(self) -> Steps:
        """The steps, as the first model reads them if there are rivals. All of them see the same observations."""
        return self.steps if isinstance(self.steps, Steps) else next(iter(self.steps.by_model.values()))


def in_parts(steps: Steps | RivalSteps) -> list[Steps | RivalSteps]:
    """The moves alone, and then each update that can be left out by itself."""
    if isinstance(steps, Steps):
        return [Steps(len(steps), steps.moves), *(Steps(len(steps), (), (each,)) for each in steps.likelihoods)]
    without: tuple[dict[str, Any], ...] = ({"likelihoods": ()}, {"moves": ()})
    return [RivalSteps({model: attrs.evolve(s, **part) for model, s in steps.by_model.items()}) for part in without]


def leaving_out(steps: Steps, skipped: list[tuple[int, int]]) -> Steps:
    """The steps without some observations, each given as its row and the position of its update."""
    likelihoods = list(steps.likelihoods)
    for position in {position for _, position in skipped}:
        observed = likelihoods[position]
        assert isinstance(observed, Observed)
        counts = np.array(observed.weights)
        counts[[row for row, other in skipped if other == position]] = 0
        likelihoods[position] = attrs.evolve(observed, observations=attrs.evolve(observed.observations, counts=counts))
    return attrs.evolve(steps, likelihoods=tuple(likelihoods))
