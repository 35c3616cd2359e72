"""What the two grids share: a distribution on a lattice answers every query."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence

import attrs
import numpy as np

from seqbayes.arrays import Array, Numbers
from seqbayes.dist import Distribution
from seqbayes.errors import Answer, ModelError
from seqbayes.expr import Expr, Value
from seqbayes.filters.protocol import Batch, Filter, smooth_still
from seqbayes.filters.steps import Steps
from seqbayes.marginals import Undefined, Univariate, on_lattice
from seqbayes.marginals.correlation import corr_of_marginals
from seqbayes.marginals.densities import LatticeDensity
from seqbayes.marginals.snapshots.lattice import LatticeSnapshots
from seqbayes.numerics.lattice import Lattice, Masses, Transform
from seqbayes.transitions import LowerBound, Move, UpperBound

IMPROPER = "the posterior is improper so far, so it has no answers. Add observations, or use proper priors."


@attrs.frozen
class Inherited:
    """The error and the warning that came with a grid's starting point. They are in its log evidence for good."""

    error: float = 0.0
    warning: str | None = None


@attrs.frozen(eq=False)
class GridFilter(Filter):
    kind = "grid"

    inherited: Inherited = attrs.field(default=Inherited(), kw_only=True)

    @property
    @abstractmethod
    def support(self) -> tuple[Transform, ...]:
        """The values that each unknown can take."""

    @property
    @abstractmethod
    def masses(self) -> Masses:
        """They mean nothing while the posterior is improper."""

    @abstractmethod
    def smooth_over_moves(self, steps: Steps) -> Batch | Sequence[Filter]: ...

    @property
    def density(self) -> Masses | LatticeDensity:
        """What queries are put to: the masses, unless more is known."""
        return self.masses

    @property
    def improper(self) -> bool:
        return False

    @property
    def unknowns(self) -> tuple[str, ...]:
        return tuple(transform.name for transform in self.support)

    def columns(self, moments: Iterable[Numbers], log_evidence: Numbers, error: Numbers) -> dict[str, Numbers]:
        """As `summary`, from each unknown's mean and sd."""
        columns: dict[str, Numbers] = {}
        for name, (mean, sd) in zip(self.unknowns, moments, strict=True):
            columns |= {f"{name}_mean": mean, f"{name}_sd": sd}
        return columns | {"log_evidence": log_evidence, "error": error}

    def proper_masses(self, verb: str) -> Masses:
        if self.improper:
            raise ModelError(f"a grid cannot {verb} while it is improper. Update it first, or use proper priors.")
        return self.masses

    def log_mass(self, lattice: Lattice, index: Sequence[Array]) -> Array:
        """At some places on another lattice, up to a constant."""
        return np.asarray(on_lattice.log_density(self.masses, lattice.values(index)) + lattice.log_volume(index))

    def smooth(self, steps: Steps) -> Batch | Sequence[Filter]:
        if not (moves := steps.acting_moves):
            return smooth_still(self, steps)
        if any(side_of(move, self.unknowns) for move in moves):
            raise ModelError(
                "a series with UpperBound or LowerBound cannot be smoothed, since a bound does not say how the new "
                "value depends on the old. Give a distribution such as Uniform(low=0, high=x), or do not smooth."
            )
        return self.smooth_over_moves(steps)

    @abstractmethod
    def snapshot(self) -> LatticeSnapshots | None: ...

    def marginal(self, quantity: Expr) -> Univariate:
        if (snapshot := self.snapshot()) is None:
            return Undefined(IMPROPER)
        return snapshot.quickened(on_lattice.marginal(self.density, quantity), quantity)

    def predictive(self, distribution: Distribution) -> Univariate:
        return Undefined(IMPROPER) if self.improper else on_lattice.predictive(self.density, distribution)

    def prob(self, condition: Expr) -> Answer:
        if (snapshot := self.snapshot()) is None:
            return Undefined(IMPROPER).truth()
        if (quick := snapshot.prob(condition, {})) is not None and not np.isnan(quick[0]):
            return Answer(float(quick[0]))
        return on_lattice.marginal(self.density, condition).truth()

    def corr(self, a: Expr, b: Expr) -> Answer:
        return Answer.undefined(IMPROPER) if self.improper else corr_of_marginals(self.marginal, a, b)

    def sample(self, n: int, rng: np.random.Generator) -> dict[str, Value]:
        return dict(on_lattice.sample(self.proper_masses("be sampled"), n, rng))


def side_of(move: Move, unknowns: tuple[str, ...]) -> int:
    """1 for an upper bound, -1 for a lower one, and 0 for any other move."""
    for name, step in move.transitions.items():
        if isinstance(step, UpperBound | LowerBound):
            if len(unknowns) > 1:
                raise ModelError(
                    f"{step} needs a belief about one unknown, since a bound on {name} does not say what becomes of "
                    f"its link to the others. Give the new {name} a distribution, such as Uniform(low=0, high={name})."
                )
            return 1 if isinstance(step, UpperBound) else -1
    return 0
