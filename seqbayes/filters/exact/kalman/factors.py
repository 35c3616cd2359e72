"""Many Gaussian beliefs over the same unknowns, as the columns of one array."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Self, cast

import attrs
import numpy as np

from seqbayes.arrays import Array, Numbers, quiet
from seqbayes.dist import Distribution, LogNormal, Normal
from seqbayes.dist.law import Law
from seqbayes.dist.normal import LogNormalLaw, NormalLaw
from seqbayes.errors import ModelError
from seqbayes.expr import Call, Expr, Scope, as_affine, evaluate_numbers
from seqbayes.filters.exact.blocks import (
    Keys,
    refuse_smoothing_forgetfulness,
    rows_taken,
    scan_in_blocks,
    scratch,
    unrolled,
)
from seqbayes.filters.exact.kalman.plan import Operation, flatten, plan_steps, read_conditionals, unit_inverse
from seqbayes.filters.exact.ranges import chance_of_range
from seqbayes.filters.protocol import Stack
from seqbayes.filters.steps import Steps
from seqbayes.kernels import kalman

if TYPE_CHECKING:
    from seqbayes.beliefs.belief import Belief
    from seqbayes.filters.exact.kalman.filter import Gaussian

SMALLEST_SD = 1e-150
OUT_OF_RANGE = "a Gaussian belief holds variances, so an sd must be 0, or from 1e-150 to 1e150. Change the units."


@attrs.frozen(eq=False)
class GaussianStack(Stack):
    unknowns: tuple[str, ...]
    columns: Array
    """For each belief, a state of the Kalman kernel and then the log evidence."""

    @classmethod
    def from_factors(cls, unknowns: tuple[str, ...], means: Array, variances: Array, lower: Array) -> Self:
        """With the covariances `lower @ diag(variances) @ lower.T`. The beliefs lie along the last axis."""
        count = means.shape[-1]
        return cls(unknowns, np.concatenate([means, variances, lower.reshape(-1, count), np.zeros((1, count))]))

    @classmethod
    @quiet
    def from_priors(cls, priors: dict[str, Distribution], covariates: Scope, count: int) -> Self | None:
        """A belief for each key, if the priors are Normal with means that are affine in earlier unknowns."""
        unknowns = tuple(priors)
        if (conditionals := read_conditionals(priors, unknowns, covariates)) is None:
            return None
        slopes, offsets, sds = conditionals
        if np.isinf(sds).any() or np.triu(slopes).any():
            return None
        lower = unit_inverse(np.eye(len(unknowns)) - slopes)
        columns = cls.from_factors(unknowns, np.matvec(lower, offsets).T, sds.T**2, lower.transpose(1, 2, 0)).columns
        if not np.isfinite(columns).all() or np.min(sds, where=sds > 0, initial=1.0) < SMALLEST_SD:
            raise ModelError(OUT_OF_RANGE)
        return cls(unknowns, np.broadcast_to(columns, (len(columns), count)))

    @classmethod
    def of(cls, beliefs: Sequence["Belief"]) -> Self:
        columns = [(*belief._state, belief.log_evidence) for belief in cast(Sequence["Gaussian"], beliefs)]
        return cls(beliefs[0].unknowns, np.array(columns).T)

    def __len__(self) -> int:
        return int(self.columns.shape[1])

    def belief(self, index: int) -> "Gaussian":
        from seqbayes.filters.exact.kalman.filter import Gaussian

        *state, log_evidence = self.columns[:, index].tolist()
        return Gaussian._of(self.unknowns, tuple(state), log_evidence)

    def take(self, indices: slice | Array) -> Self:
        return type(self)(self.unknowns, self.columns[:, indices])

    @property
    def means(self) -> Array:
        return self.columns[: len(self.unknowns)]

    @property
    def variances(self) -> Array:
        """Of each unknown, given those before it."""
        return self.columns[len(self.unknowns) : 2 * len(self.unknowns)]

    @property
    def lower(self) -> Array:
        size = len(self.unknowns)
        return self.columns[2 * size : -1].reshape(size, size, len(self))

    @property
    def roots(self) -> Array:
        """For each belief in turn, a matrix such that the state is `mean + root @ z`, with `z` standard normal."""
        return np.asarray(self.lower * np.sqrt(self.variances)).transpose(2, 0, 1)

    def sds(self, i: int) -> Array:
        """Of the `i`-th unknown."""
        row, variances = self.lower[i], self.variances
        return np.asarray(np.sqrt(sum((row[j] * variances[j] * row[j] for j in range(i)), variances[i])))

    def summaries(self) -> dict[str, Array]:
        columns: dict[str, Array] = {}
        for i, name in enumerate(self.unknowns):
            columns |= {f"{name}_mean": self.means[i], f"{name}_sd": self.sds(i)}
        return columns | {"log_evidence": self.columns[-1], "error": np.zeros(len(self))}

    def scan(self, steps: Steps, starts: Array, *, latest: bool) -> tuple[Self, Array]:
        def plan(rows: slice) -> list[Operation]:
            return plan_steps(steps.take(rows), self.unknowns)

        return self.follow(plan, starts, latest=latest, moves=len(steps.moves))

    def apply(self, operations: list[Operation], rows: int = 1) -> tuple[Self, Array]:
        """Take each belief through its own run of this many rows. Returns the last beliefs, and the rows taken."""

        def plan(block: slice) -> list[Operation]:
            return [operation.take(block) for operation in operations]

        moves = sum(operation.kind == kalman.MOVE for operation in operations)
        return self.follow(plan, np.arange(len(self) + 1) * rows, latest=True, moves=moves)

    def follow(
        self, plan: Callable[[slice], list[Operation]], starts: Array, *, latest: bool, moves: int
    ) -> tuple[Self, Array]:
        """As `scan`, with the operations that `plan` gives for a block of rows. About `moves` of them are moves."""
        size, beliefs = len(self.unknowns), np.array(self.columns, order="C")
        trail = np.empty((len(beliefs), 0 if latest else starts[-1]))
        forward = kalman.forward.choose(starts[-1] * (1e-5 + 2e-6 * size**2 * (1 + moves * size)), unrolled(size))

        def advance(block: tuple[Array, Array], rows: slice, keys: Keys) -> None:
            work = scratch(len(beliefs) - 1), scratch(kalman.work_size(size))
            forward(unrolled(size), size, block[0], block[1], rows.start, rows.stop, *keys, beliefs, trail, *work)

        # A block may need two matrices for each row.
        taken = scan_in_blocks(starts, max(2**20 // max(size, 4) ** 2, 16), lambda rows: flatten(plan(rows)), advance)
        return type(self)(self.unknowns, beliefs if latest else trail[:, rows_taken(starts, taken)]), taken

    def smooth(self, steps: Steps, starts: Array) -> Self | None:
        from seqbayes.filters.exact.kalman.smoother import smooth_back

        refuse_smoothing_forgetfulness(steps)
        filtered, _ = self.scan(steps, starts, latest=False)
        return cast(Self, smooth_back(filtered, steps, starts)) if len(filtered) == len(steps) else None

    @quiet
    def combination(self, quantity: Expr, covariates: Scope) -> tuple[Array, Array] | None:
        """An affine quantity as `mean + deviations @ z`, with `z` standard normal: a row of deviations for each `z`."""
        if (form := as_affine(quantity, self.unknowns)) is None:
            return None
        size, slopes = len(self.unknowns), [evaluate_numbers(slope, covariates) for slope in form.slopes]
        mean: Numbers = evaluate_numbers(form.offset, covariates) + np.zeros(len(self))
        loadings, bulk = np.zeros((2, size, len(self)))
        for i, slope in enumerate(slopes):
            if np.any(slope):
                terms = slope * self.lower[i]
                mean, loadings, bulk = mean + slope * self.means[i], loadings + terms, bulk + np.abs(terms)
        loadings[np.abs(loadings) < kalman.ROUNDING * bulk] = 0.0
        deviations = loadings * np.sqrt(self.variances)
        return (mean, deviations) if np.isfinite(mean).all() and np.isfinite(deviations).all() else None

    def _normal(self, quantity: Expr, covariates: Scope, scatter: Numbers = 0.0) -> NormalLaw | None:
        if (combination := self.combination(quantity, covariates)) is None:
            return None
        return NormalLaw(combination[0], np.sqrt(np.square(combination[1]).sum(axis=0) + np.square(scatter)))

    def law(self, target: Expr | Distribution, covariates: Scope) -> Law | None:
        if isinstance(target, Normal | LogNormal):
            parts, scatter = target.location_and_scatter, target.scatter(covariates)
            if parts is None or scatter is None or not np.all(target.bind({**covariates, **self._centre})[1]):
                return None
            law = self._normal(parts[0], covariates, scatter)
            return LogNormalLaw(law) if law and isinstance(target, LogNormal) else law
        if isinstance(target, Distribution):
            return None
        if isinstance(target, Call) and target.function == "exp":
            law = self._normal(target.arguments[0], covariates)
            return law and LogNormalLaw(law)
        return self._normal(target, covariates)

    @property
    def _centre(self) -> Scope:
        return dict(zip(self.unknowns, self.means, strict=True))

    def prob(self, condition: Expr, covariates: Scope) -> Array | None:
        return chance_of_range(condition, self.unknowns, covariates, lambda quantity: self.law(quantity, covariates))
