"""The algebra of many normal distributions over the same unknowns, each held as the factors of its covariance."""

from collections.abc import Callable
from typing import Self

import attrs
import numpy as np

from seqbayes.arrays import Array, Numbers, quiet
from seqbayes.expr import Expr, Scope, as_affine, evaluate_numbers
from seqbayes.filters.exact.blocks import Keys, rows_taken, scan_in_blocks, scratch, unrolled
from seqbayes.filters.exact.kalman.plan import Operation, flatten
from seqbayes.kernels import kalman


def plain_seconds(size: int, moves: int) -> float:
    """About how long the kernel takes over one row, uncompiled."""
    return 1e-5 + 2e-6 * size**2 * (1 + moves * size)


@attrs.frozen(eq=False)
class Normals:
    unknowns: tuple[str, ...]
    columns: Array
    """For each one, a state of the Kalman kernel and then the log evidence."""

    @classmethod
    def from_factors(cls, unknowns: tuple[str, ...], means: Array, variances: Array, lower: Array) -> Self:
        """With the covariances `lower @ diag(variances) @ lower.T`. The ones lie along the last axis."""
        count = means.shape[-1]
        return cls(unknowns, np.concatenate([means, variances, lower.reshape(-1, count), np.zeros((1, count))]))

    def __len__(self) -> int:
        return int(self.columns.shape[1])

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
        """For each one in turn, a matrix such that the state is `mean + root @ z`, with `z` standard normal."""
        return np.asarray(self.lower * np.sqrt(self.variances)).transpose(2, 0, 1)

    def bury(self) -> None:
        """Overwrite the states of those that are dead with standard normals, which no query can stumble on."""
        if not (alive := self.columns[-1] > -np.inf).all():
            size = len(self.unknowns)
            self.columns[:-1, ~alive] = np.r_[np.zeros(size), np.ones(size), np.eye(size).ravel()][:, None]

    def sds(self, i: int) -> Array:
        """Of the `i`-th unknown."""
        row, variances = self.lower[i], self.variances
        return np.asarray(np.sqrt(sum((row[j] * variances[j] * row[j] for j in range(i)), variances[i])))

    def apply(self, operations: list[Operation], rows: int = 1) -> tuple[Self, Array]:
        """Take each through its own run of this many rows. Returns where they end, and the rows taken."""

        def plan(block: slice) -> list[Operation]:
            return [operation.take(block) for operation in operations]

        moves = sum(operation.kind == kalman.MOVE for operation in operations)
        return self.follow(plan, np.arange(len(self) + 1) * rows, latest=True, moves=moves)

    def follow(
        self, plan: Callable[[slice], list[Operation]], starts: Array, *, latest: bool, moves: int
    ) -> tuple[Self, Array]:
        """As `Batch.scan`, with the operations that `plan` gives for some rows. About `moves` of them are moves."""
        size, states = len(self.unknowns), np.array(self.columns, order="C")
        trail = np.empty((len(states), 0 if latest else starts[-1]))
        forward = kalman.forward.choose(starts[-1] * plain_seconds(size, moves), unrolled(size))

        def advance(block: tuple[Array, Array], rows: slice, keys: Keys) -> None:
            work = scratch(len(states) - 1), scratch(kalman.work_size(size))
            forward(unrolled(size), size, block[0], block[1], rows.start, rows.stop, *keys, states, trail, *work)

        # A block may need two matrices for each row.
        taken = scan_in_blocks(starts, max(2**20 // max(size, 4) ** 2, 16), lambda rows: flatten(plan(rows)), advance)
        return type(self)(self.unknowns, states if latest else trail[:, rows_taken(starts, taken)]), taken

    def combination(self, quantity: Expr, covariates: Scope) -> tuple[Array, Array] | None:
        """Its `loadings`, if the quantity is affine and they are all finite."""
        found = as_affine(quantity, self.unknowns) and self.loadings(quantity, covariates)
        return found if found and all(np.isfinite(each).all() for each in found) else None

    @quiet
    def loadings(self, quantity: Expr, covariates: Scope) -> tuple[Array, Array]:
        """An affine quantity as `mean + deviations @ z`, with `z` standard normal: a row of deviations for each `z`."""
        form = as_affine(quantity, self.unknowns)
        assert form is not None
        size, slopes = len(self.unknowns), [evaluate_numbers(slope, covariates) for slope in form.slopes]
        mean: Numbers = evaluate_numbers(form.offset, covariates) + np.zeros(len(self))
        loadings, bulk = np.zeros((2, size, len(self)))
        for i, slope in enumerate(slopes):
            if np.any(slope):
                terms = slope * self.lower[i]
                mean, loadings, bulk = mean + slope * self.means[i], loadings + terms, bulk + np.abs(terms)
        loadings[np.abs(loadings) < kalman.ROUNDING * bulk] = 0.0
        return mean, loadings * np.sqrt(self.variances)
