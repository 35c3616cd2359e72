"""The algebra of many normal distributions over the same unknowns, each held as the factors of its covariance."""

import functools
from collections.abc import Callable
from typing import Self

import attrs
import numpy as np

from seqbayes.arrays import Array, Numbers, quiet
from seqbayes.expr import Expr, Scope, as_affine, evaluate_numbers
from seqbayes.filters.exact.blocks import Keys, rows_taken, scan_in_blocks, scratch, unrolled
from seqbayes.filters.exact.kalman.plan import Operation, flatten, is_steady, plan_steps
from seqbayes.filters.steps import Steps
from seqbayes.kernels import diffuse, kalman, lanes
from seqbayes.kernels.lanes import ROUNDING
from seqbayes.kernels.square_root import column, state_size

_WORTH_LANES = 8  # filters, which would take as long one by one


def plain_seconds(size: int, moves: int) -> float:
    """About how long the kernel takes over one row, uncompiled."""
    return 1e-5 + 2e-6 * size**2 * (1 + moves * size)


@attrs.frozen(eq=False)
class Normals:
    unknowns: tuple[str, ...]
    columns: Array
    """For each one, a state of the Kalman kernel and then the log evidence."""
    proper: bool = True
    """If not, that counts `Flat` priors as a density of 1, and is not for users."""

    @classmethod
    def from_factors(cls, unknowns: tuple[str, ...], means: Array, variances: Array, lower: Array) -> Self:
        """With the covariances `lower @ diag(variances) @ lower.T`. The ones lie along the last axis.

        A negative variance is diffuse, and that part is flat.
        """
        (size, count), flat = means.shape, variances < 0
        lower = lower.reshape(size, size, count)
        parts = [means, np.where(flat, 0.0, variances), *(lower[j + 1 :, j] for j in range(size))]
        if flat.any():
            information = np.zeros((state_size(size + 1), count))
            information[0], information[size + 1 :][:size] = flat.any(axis=0), flat - 1  # the others are known to be 0
            parts += [information, *(lower * np.sqrt(np.maximum(-variances, 0.0)))]
        return cls(unknowns, np.concatenate([*parts, np.zeros((1, count))]))

    def __len__(self) -> int:
        return int(self.columns.shape[1])

    def take(self, indices: slice | Array) -> Self:
        return self.holding(self.columns[:, indices])

    def holding(self, columns: Array) -> Self:
        return type(self)(self.unknowns, columns, self.proper)

    @property
    def unsettled(self) -> bool:
        """Whether any of them still holds the values that were flat apart."""
        flag = diffuse.parts(len(self.unknowns))[0]
        return len(self.columns) > flag + 1 and bool(self.columns[flag].any())

    @property
    def variant(self) -> tuple[tuple[int, ...], int, int | None]:
        """A kernel's first arguments. It is compiled apart for each small size, and for states that are unsettled."""
        size = len(self.unknowns)
        return unrolled(size), size, diffuse.parts(size)[0] if self.unsettled else None

    def seconds_in_lanes(self, moves: int, readings: int, keys: int) -> float:
        """About how long `kalman.forward_each` takes uncompiled, over so many operations of all the keys together."""
        size = len(self.unknowns)
        operations = moves * (12 + 4 * size**3) + readings * (28 + 8 * size**2) + keys * 6 * len(self.columns)
        return lanes.seconds_uncompiled(operations * (2.5 if self.unsettled else 1), len(self) // keys)

    def scratch_for(self, layout: Array) -> tuple[Array, Array]:
        """The last arguments of `kalman.forward_each`."""
        size = kalman.each_size(len(self.unknowns), len(self.columns), len(layout))
        return lanes.lane_scratch(size), np.empty(len(layout), np.int32)

    @functools.cached_property
    def _settled(self) -> Array:
        """The columns with those values folded in. That serves a query, but later rows would magnify its rounding."""
        if not self.unsettled:
            return self.columns
        settled, taken = self.apply([Operation(kalman.SETTLE, np.zeros(1))])
        return np.where(taken, settled.columns, np.nan)

    @property
    def means(self) -> Array:
        return self._settled[: len(self.unknowns)]

    @property
    def variances(self) -> Array:
        """Of each unknown, given those before it. A negative one is diffuse: it stands for an infinite one."""
        return self._settled[len(self.unknowns) : 2 * len(self.unknowns)]

    @property
    def lower(self) -> Array:
        size = len(self.unknowns)
        lower = np.zeros((size, size, len(self)))
        for j in range(size):
            lower[j, j], lower[j + 1 :, j] = 1.0, self._settled[column(j, size) :][j + 1 : size]
        return lower

    def _row(self, i: int) -> list[Array]:
        """Of `lower`, up to its diagonal. Unlike that, it copies nothing."""
        return [self._settled[column(j, len(self.unknowns)) + i] for j in range(i)]

    @property
    def roots(self) -> Array:
        """For each one in turn, a matrix such that the state is `mean + root @ z`, with `z` standard normal."""
        return np.asarray(self.lower * np.sqrt(np.maximum(self.variances, 0.0))).transpose(2, 0, 1)

    def bury(self) -> None:
        """Overwrite the states of those that are dead with standard normals, which no query can stumble on."""
        if not (alive := self.columns[-1] > -np.inf).all():
            size = len(self.unknowns)
            standard = np.r_[np.zeros(size), np.ones(size), np.zeros(len(self.columns))]
            self.columns[:-1, ~alive] = standard[: len(self.columns) - 1, None]

    @property
    def diffuse(self) -> Array:
        """Which of them have a part that is not yet determined."""
        return np.asarray((self.variances < 0).any(axis=0))

    @quiet
    def sds(self, i: int) -> Array:
        """Of the `i`-th unknown: NaN where it is not yet determined."""
        total, unsettled = self.variances[i], self.unsettled
        if unsettled:
            total = np.where(total < 0, np.nan, total)
        for slope, variance in zip(self._row(i), self.variances, strict=False):
            term = slope * variance * slope
            total = np.add(total, np.where(term < 0, np.nan, term) if unsettled else term, out=term)
        return np.asarray(np.sqrt(total))

    def moments(self, i: int) -> tuple[Array, Array]:
        """The mean and the sd of the `i`-th unknown, which are NaN where it is not yet determined."""
        sds = self.sds(i)
        return np.where(np.isnan(sds), np.nan, self.means[i]) if self.unsettled else self.means[i], sds

    def apply(self, operations: list[Operation], rows: int = 1) -> tuple[Self, Array]:
        """Take each through its own run of this many rows. Returns where they end, and the rows taken."""
        moves = sum(operation.kind == kalman.MOVE for operation in operations)
        if rows == 1 and len(self) >= _WORTH_LANES and all(np.isfinite(each.numbers).all() for each in operations):
            # The compiled kernel takes them one by one, and so saves only about half of the time.
            seconds = self.seconds_in_lanes(moves, len(operations) - moves, keys=1) / 2
            if kalman.forward.choose(seconds, self.variant) is kalman.forward.plain:
                return self._side_by_side(operations)

        def plan(block: slice) -> list[Operation]:
            return [operation.take(block) for operation in operations]

        return self.follow(plan, np.arange(len(self) + 1) * rows, latest=True, moves=moves)

    def _side_by_side(self, operations: list[Operation]) -> tuple[Self, Array]:
        """As `apply` for one row, in uncompiled lanes."""
        layout, (pool, *_) = flatten([operation.as_one_row() for operation in operations], each=True)
        states, entries = np.array(self.columns, order="C"), np.zeros((len(layout), 1), np.int32)
        states[-1] = 0.0
        work = self.scratch_for(layout)
        spans = np.array([0, 1]), (0, len(self))
        kalman.forward_each.plain(*self.variant, True, layout, pool, entries, *spans, states, states[:, :0], *work)
        taken = np.isfinite(states[-1])
        states[-1] += self.columns[-1]
        return self.holding(states if taken.all() else np.where(taken, states, self.columns)), taken.astype(int)

    def scan(self, steps: Steps, starts: Array, *, latest: bool) -> tuple[Self, Array]:
        """As `Batch.scan`."""

        def plan(rows: slice) -> list[Operation]:
            return plan_steps(steps.take(rows), self.unknowns)

        steady = len(self.unknowns) > 2 and all(map(is_steady, steps.moves))
        return self.follow(plan, starts, latest=latest, moves=len(steps.moves), steady=steady)

    def follow(
        self, plan: Callable[[slice], list[Operation]], starts: Array, *, latest: bool, moves: int, steady: bool = False
    ) -> tuple[Self, Array]:
        """As `Batch.scan`, with the operations that `plan` gives for some rows.

        About `moves` of them are moves. Unless those are `steady`, a block may need two matrices for each row.
        """
        size, states = len(self.unknowns), np.array(self.columns, order="C")
        trail = np.empty((len(states), 0 if latest else starts[-1]))
        forward = kalman.forward.choose(starts[-1] * plain_seconds(size, moves), variant := self.variant)

        def advance(block: tuple[Array, list[Array]], rows: slice, keys: Keys) -> None:
            layout, (pool, matrices, roots) = block
            work = scratch(len(states) - 1), scratch(kalman.forward_size(size, len(layout)))
            forward(*variant, layout, pool, matrices, roots, rows.start, rows.stop, *keys, states, trail, *work)

        numbers = max(size if steady else 2 * size**2, 16)
        taken = scan_in_blocks(starts, max(2**20 // numbers, 16), lambda rows: flatten(plan(rows)), advance)
        return self.holding(states if latest else trail[:, rows_taken(starts, taken)]), taken

    def combination(self, quantity: Expr, covariates: Scope) -> tuple[Array, Array] | None:
        """Its `loadings`, if the quantity is affine and they are all finite, or may be undetermined."""
        found = as_affine(quantity, self.unknowns) and self.loadings(quantity, covariates)
        return found if found and all((np.isfinite(each) | self.diffuse).all() for each in found) else None

    @quiet
    def loadings(self, quantity: Expr, covariates: Scope) -> tuple[Array, Array]:
        """An affine quantity as `mean + deviations @ z`, with `z` standard normal: a row of deviations for each `z`.

        The mean and some deviations are NaN where the quantity is not yet determined.
        """
        form = as_affine(quantity, self.unknowns)
        assert form is not None
        size, slopes = len(self.unknowns), [evaluate_numbers(slope, covariates) for slope in form.slopes]
        mean: Numbers = evaluate_numbers(form.offset, covariates) + np.zeros(len(self))
        loadings, bulk = np.zeros((2, size, len(self)))
        for i, slope in enumerate(slopes):
            if np.any(slope):
                terms = slope * np.vstack([*self._row(i), np.ones(len(self)), np.zeros((size - i - 1, len(self)))])
                mean, loadings, bulk = mean + slope * self.means[i], loadings + terms, bulk + np.abs(terms)
        loadings[np.abs(loadings) < np.where(self.variances < 0, diffuse.DETERMINED, ROUNDING) * bulk] = 0.0
        deviations = np.where(loadings == 0, 0.0, loadings * np.sqrt(self.variances))
        return np.where(np.isnan(deviations).any(axis=0), np.nan, mean), deviations
