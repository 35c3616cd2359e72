"""Two tracks side by side, and the signs that the better of them may be wrong."""

import functools

import attrs
import numpy as np

from seqbayes.arrays import Array, Numbers
from seqbayes.errors import SeqbayesError
from seqbayes.filters.grid.moving.axes import unbent
from seqbayes.filters.grid.moving.placing import Quality
from seqbayes.filters.grid.moving.stages import stages_of
from seqbayes.filters.grid.moving.track import Track
from seqbayes.likelihoods import Likelihood
from seqbayes.numerics.lattice import Axis
from seqbayes.transitions import Move

_SCOUT_DISTANCES = np.r_[0, 2 ** np.arange(-3, 8.5, 0.5)]  # beyond each end, in lengths of the axis


@attrs.frozen(eq=False)
class Pair:
    main: Track
    twin: Track
    log_evidence: float
    drift: float = 0.0
    """The main track's log evidence less the twin's."""
    pulls: tuple[float, float] = (0.0, 0.0)
    """With one unknown: how many nats recent readings have favoured values below and above all the cells.

    A mode that both tracks have trimmed can have risen by that much, as one does after a shift under heavy tails.
    """

    @property
    def unknowns(self) -> tuple[str, ...]:
        return self.main.masses.lattice.names

    def at(self, quality: Quality) -> "Pair":
        return attrs.evolve(self, main=self.main.at(quality), twin=self.twin.at(quality.twin))

    def cropped(self) -> "Pair":
        return attrs.evolve(self, main=self.main.trimmed(), twin=self.twin.trimmed())

    def after(self, step: Move | Likelihood, quality: Quality) -> "Pair":
        main, twin = self.main, self.twin
        if isinstance(step, Move):
            for stage in stages_of(step, self.unknowns):
                main, twin = main.moved(stage, quality), twin.moved(stage, quality.twin)
            return Pair(main, twin, self.log_evidence, self.drift, self.pulls)
        (main, gain), (twin, twin_gain) = main.updated(step, quality), twin.updated(step, quality.twin)
        pulls = self.pulls
        if (lattice := self.main.masses.lattice).ndim == 1:
            low, high = np.maximum(pulls + scouted(step, lattice[0]).sum(0) - gain, 0).tolist()
            pulls = low, high
        return Pair(main, twin, self.log_evidence + gain, self.drift + (gain - twin_gain), pulls)

    @functools.cached_property
    def disagreement(self) -> float:
        """How far apart the means and sds are, in sds."""
        return float(np.max([*map(apart, self.main.masses.moments, self.twin.masses.moments)]))

    @property
    def revival(self) -> float:
        return float(revival(max(self.pulls), self.main.masses.depth))


def apart(one: tuple[Numbers, Numbers], other: tuple[Numbers, Numbers]) -> Numbers:
    """The distance between two pairs of mean and sd, in sds. It is at most 1."""
    return np.fmin(np.maximum(np.abs(one[0] - other[0]), np.abs(one[1] - other[1])) / one[1], 1.0)


def revival(pull: Numbers, depth: float) -> Numbers:
    """The share of the mass that a trimmed mode could now hold."""
    return np.exp(np.minimum(pull - depth, 0))


@functools.lru_cache(maxsize=16)
def _scouts(axis: Axis) -> Array:
    axis = unbent(axis)
    reach = _SCOUT_DISTANCES * (axis.end - axis.start)
    values = axis.transform.value(np.array([axis.start - reach, axis.end + reach]))
    return np.asarray(np.where((values > axis.transform.low) & (values < axis.transform.high), values, values[:, :1]))


def scouted(likelihood: Likelihood, axis: Axis) -> Array:
    """For each row, the highest log likelihood found below the axis, and above it."""
    try:
        logs = likelihood.log_rows_or_nan({axis.name: _scouts(axis)})
    except SeqbayesError:  # the model has no meaning so far out, so no mode can be there
        return np.full((len(likelihood), 2), -np.inf)
    return np.asarray(np.fmax.reduce(logs, -1, initial=-np.inf))
