"""Snapshots of a grid. They answer for a smooth quantity that is monotone along some axis, and for a prediction."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Self

import attrs
import numpy as np
from scipy import special

from seqbayes.arrays import Array, Numbers, quiet
from seqbayes.dist import Distribution
from seqbayes.expr import Expr, Scope, evaluate_numbers
from seqbayes.marginals import integrals, thresholds
from seqbayes.marginals.densities import beyond_faces, carried_outward, parity_classes
from seqbayes.marginals.mixtures import Formula, chances_by
from seqbayes.marginals.points import in_blocks
from seqbayes.marginals.predictive import is_smooth
from seqbayes.marginals.ranges import range_of
from seqbayes.marginals.snapshots.base import Marginals, Predictions, Snapshots
from seqbayes.marginals.snapshots.lines import STENCIL_CELLS, Lines, Rising, Tail, aliasing
from seqbayes.marginals.thresholds import LEAST_SHARE, MOMENT_ACCURACY, SETTLED, SMALL, TAIL_SHARE, TINY
from seqbayes.marginals.univariate import Delegating, Univariate
from seqbayes.numerics.lattice import Lattice


@attrs.frozen(eq=False)
class LatticeSnapshots(Snapshots):
    lattice: Lattice
    weights: Array
    heavy: frozenset[str] = frozenset()
    """The unknowns that have no variance."""
    strays: tuple[Array, Array] | None = None
    """Points off the lattice, with a row for each unknown; and their log masses on each row."""
    _lines: dict[tuple[object, ...], Lines] = attrs.field(factory=dict, init=False)

    @functools.cached_property
    def points(self) -> Scope:
        return {name: values[None] for name, values in self.lattice.points.items()}

    def take(self, rows: Array) -> Self:
        strays = self.strays and (self.strays[0], self.strays[1][rows])
        return attrs.evolve(self, weights=self.weights[rows], strays=strays)

    @property
    def kin(self) -> object:
        return self.lattice, self.heavy, self.strays and self.strays[0].tobytes()

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        first, logs = parts[0], [part.strays[1] for part in parts if part.strays]
        weights, strays = np.concatenate([part.weights for part in parts]), first.strays
        return attrs.evolve(first, weights=weights, strays=strays and (strays[0], np.concatenate(logs)))

    def prob(self, condition: Expr, covariates: Scope) -> Array | None:
        if (found := range_of(condition, self.lattice.names, covariates)) is None:
            return None
        quantity, low, high = found
        marginals = self.marginals(quantity, covariates)
        return None if marginals is None else marginals.between(np.full(len(self), low), np.full(len(self), high))

    def marginals(self, quantity: Expr, covariates: Scope) -> "LatticeMarginals | None":
        is_fit = not (quantity.names.isdisjoint(self.lattice.names) or integrals.is_stepwise(quantity))
        return LatticeMarginals(self, quantity, covariates) if is_fit else None

    def predictive(self, distribution: Distribution, covariates: Scope) -> Marginals | None:
        return LatticePredictions(self, distribution, covariates).if_plain()

    def quickened(self, marginal: Univariate, quantity: Expr) -> Univariate:
        """A single row's marginal, with the tails and quantiles that it would have among many rows."""
        quick = self.marginals(quantity, {})
        return marginal if quick is None else QuickFirst(marginal, quick, self.weights.size)

    def lines(self, ignored: tuple[int, ...], axis: int, way: int) -> Lines:
        """Along one of the axes that are left when some have been summed away."""
        if (key := (ignored, axis, way)) not in self._lines:
            axes = list(range(self.weights.ndim))
            mass = np.einsum(self.weights, axes, [k for k in axes if k not in ignored])  # far quicker than `sum`
            self._lines[key] = Lines(np.moveaxis(mass, axis, 0)[::way])
        return self._lines[key]

    @quiet
    def are_smooth(self, exprs: Sequence[Expr], covariates: Scope) -> Numbers:
        """On which rows the expressions have no jump, kink or wave among the cells."""
        unknowns, scope = self.points.keys(), self.scope(covariates)
        smooth: Numbers = not any(phase.names & unknowns for expr in exprs for phase in integrals.phases(expr))
        for switch in (each for expr in exprs for each in integrals.switches(expr) if each.names & unknowns):
            values = evaluate_numbers(switch, scope)
            smooth = smooth & (_everywhere(values > 0) | _everywhere(values < 0))
        return smooth

    @functools.cached_property
    def _unseen(self) -> Array:
        return beyond_faces(self.weights)

    @functools.cached_property
    def _aliasing(self) -> Array:
        return aliasing(self.weights)

    @quiet
    def confirms(self, p: Array, error: Numbers, chance: Callable[[Scope], Numbers], share: float) -> Array:
        """Whether `p`, the mean of a chance, is right; and if it is small, right to this share of itself."""
        room = np.minimum(np.maximum(share * p, TINY - p) - thresholds.TAIL_CAUTION * error, SETTLED - error)
        if (small := (p < SMALL) & (room > 0)).any():
            lacks = self._unseen
            if (far := small & (lacks > room / 4)).any():
                lacks = np.where(far, carried_outward(self.weights, self.lattice, chance), lacks)
            lacks = lacks + self.average(self._aliasing * np.nan_to_num(chance(self.points)))
            if self.strays and (masses := np.exp(self.strays[1])).size:
                points = self.strays[0].reshape(self.lattice.ndim, *[1] * self.lattice.ndim, -1)
                chances = chance(dict(zip(self.lattice.names, points, strict=True)))
                lacks = lacks + np.nansum(masses * chances.reshape(len(chances), -1), 1)
            room = np.where(small, room - lacks, room)
        return np.asarray(room >= 0)

    @quiet
    def checked_moments(
        self, exprs: Sequence[Expr], covariates: Scope, means: Numbers, variances: Numbers = 0.0
    ) -> tuple[Array, Array]:
        """As `moments`, where interleaved lattices agree on them and next to nothing of them lies beyond the cells."""
        mean, var = self.moments(means, variances)
        scores = (means - self.by_row(mean)) / self.by_row(np.sqrt(var))
        squares, classes = (
            self.weights * (scores * scores + variances / self.by_row(var)),
            parity_classes(self.lattice.shape),
        )
        members = np.eye(2**self.lattice.ndim)[classes.ravel()]
        masses, firsts, seconds = (
            a.reshape(len(self), -1) @ members for a in (self.weights, self.weights * scores, squares)
        )
        sure = (np.abs(firsts) <= SETTLED * masses).all(1) & (np.abs(seconds - masses) <= 2 * SETTLED * masses).all(1)
        sure &= beyond_faces(self.weights * np.abs(scores) + squares) <= MOMENT_ACCURACY / 2
        sure &= self.are_smooth(exprs, covariates) & all(expr.names.isdisjoint(self.heavy) for expr in exprs)
        return np.where(sure, mean, np.nan), np.where(sure, var, np.nan)


def _everywhere(flags: Array) -> Array:
    return np.asarray(flags.reshape(len(flags), -1).all(1))


class LatticeMarginals(Marginals):
    """With a single row, its arguments may have any number of entries."""

    def __init__(self, snapshots: LatticeSnapshots, expr: Expr, covariates: Scope) -> None:
        self._snapshots, self._expr, self._covariates = snapshots, expr, covariates

    @quiet
    def _at(self, points: Scope) -> Array:
        return np.asarray(evaluate_numbers(self._expr, self._snapshots.scope(self._covariates, points)))

    @functools.cached_property
    def _values(self) -> Array:
        return self._at(self._snapshots.points)

    def moments(self) -> tuple[Array, Array]:
        return self._snapshots.checked_moments([self._expr], self._covariates, self._values)

    def _ways(self) -> Iterator[tuple[Rising, Array]]:
        """Lines along which it rises, and the rows on which it does. An axis that it ignores is summed away."""
        snapshots, values = self._snapshots, self._values
        ignored = tuple(axis for axis in range(1, values.ndim) if values.shape[axis] == 1)
        values, smooth = values.squeeze(ignored), snapshots.are_smooth([self._expr], self._covariates)
        fits = values[0].size <= thresholds.MOST_LINED_CELLS and min(values.shape[1:], default=0) > STENCIL_CELLS
        for axis in range(1, values.ndim) if fits else ():
            for way in 1, -1:
                along = np.moveaxis(values, axis, -1)[..., ::way]
                rises = _everywhere(along[..., 1:] >= along[..., :-1]) & _everywhere(along[..., -1] > along[..., 0])
                if (rows := rises & smooth).any():
                    yield Rising(snapshots.lines(ignored, axis, way), np.moveaxis(along, -1, 0)), rows

    def _by_some_way(self, answer: Callable[[Rising], Array], count: int) -> Array:
        answers = np.full(count, np.nan)
        for lines, rows in self._ways():
            if (wanted := rows & np.isnan(answers)).any():
                answers = np.where(wanted, answer(lines), answers)
            if not np.isnan(answers).any():
                break
        return answers

    def _chance(self, low: Array, high: Array, inside: Array) -> Callable[[Scope], Numbers]:
        """Of being in a range, or on the rows where `inside` is false, of being out of it."""
        low, high, inside = map(self._snapshots.by_row, (low, high, inside))
        return lambda points: (((values := self._at(points)) > low) & (values <= high)) == inside

    @quiet
    def between(self, low: Array, high: Array) -> Array:
        """`P(low < X <= high)`"""

        def answer(lines: Rising) -> Array:
            none = np.zeros(len(low))
            first = lines.tail(low) if (low > -np.inf).any() else Tail(none, none > 0, none, none.copy)
            last = (
                lines.tail(np.maximum(low, high)) if (high < np.inf).any() else Tail(none, none == 0, none, none.copy)
            )
            within = np.abs(first.side(upper=first.upper) - last.side(upper=first.upper))
            outside = first.side(upper=False) + last.side(upper=True)
            chance, error = self._chance(low, high, inside := within < 0.5), first.error() + last.error()
            sure = self._snapshots.confirms(np.where(inside, within, outside), error, chance, TAIL_SHARE)
            return np.where(sure & ~np.isnan(np.maximum(low, high)), np.where(inside, within, 1 - outside), np.nan)

        return self._by_some_way(answer, len(low))

    @quiet
    def quantile(self, p: Array) -> Array:
        levels, targets = np.minimum(p, 1 - p), special.ndtri(p)

        def answer(lines: Rising) -> Array:
            """By Newton's method on the normal score, which is nearly straight."""
            x, settled = lines.rough_quantile(p), levels < TINY
            for _ in range(thresholds.NEWTON_STEPS):
                tail = lines.tail(x)
                scores = np.where(tail.upper, -1, 1) * special.ndtri(tail.chance)
                scale = np.exp(-scores * scores / 2) / np.sqrt(2 * np.pi) / tail.density  # of x, for each unit of score
                x = np.where(settled, x, x + (targets - scores) * scale)
                settled |= ~(np.abs(targets - scores) > thresholds.LAST_STEP)
                if settled.all():
                    break
            spread = (lines.rough_quantile(np.array([0.84])) - lines.rough_quantile(np.array([0.16]))) / 2
            placed = (error := tail.error()) / tail.density <= thresholds.QUANTILE_ACCURACY * np.minimum(
                spread, scale
            ) / 2
            chance = self._chance(np.full(len(p), -np.inf), x, p <= 0.5)
            share = np.clip(thresholds.QUANTILE_ACCURACY * spread * tail.density / levels, LEAST_SHARE, TAIL_SHARE)
            sure = settled & placed & (levels >= TINY) & self._snapshots.confirms(levels, error, chance, share)
            return np.where(sure, x, np.nan)

        return self._by_some_way(answer, len(p))


class QuickFirst(Delegating):
    """The inner marginal is asked only for what the quick way cannot confirm."""

    def __init__(self, inner: Univariate, quick: LatticeMarginals, cells: int) -> None:
        super().__init__(inner)
        self._quick, self._cells = quick, cells

    def _either(self, quick: Callable[[Array], Array], slow: Callable[[Array], Array], x: Array) -> Array:
        answers: Array = in_blocks(quick, x, self._cells, thresholds.BLOCK) if len(x) else x
        if (rest := np.isnan(answers)).any():
            answers[rest] = slow(x[rest])
        return answers

    def tail(self, x: Array, *, upper: bool) -> Array:
        def quick(x: Array) -> Array:
            far = np.full(len(x), np.inf)
            return self._quick.between(x, far) if upper else self._quick.between(-far, x)

        return self._either(quick, functools.partial(self._inner.tail, upper=upper), x)

    def quantile(self, p: Array) -> Array:
        return self._either(self._quick.quantile, self._inner.quantile, p)


class LatticePredictions(Predictions):
    _snapshots: LatticeSnapshots

    @quiet
    def moments(self) -> tuple[Array, Array]:
        exprs, law = self._distribution.expressions, self._law
        mean, var = self._snapshots.checked_moments(exprs, self._covariates, law.mean(), law.var())
        return np.where(self._valid, mean, np.nan), np.where(self._valid, var, np.nan)

    def _is_sure(self, formula: Formula, x: Array, terms: Array, chances: Array, share: float = TAIL_SHARE) -> Array:
        snapshots = self._snapshots

        def chance(points: Scope) -> Numbers:
            if points is snapshots.points:
                return terms
            law, valid = self._distribution.bind(snapshots.scope(self._covariates, points))
            return np.where(valid, chances_by(formula, law, snapshots.by_row(x)), 0.0)

        smooth = is_smooth(formula, self._law, x, terms, chances, snapshots.average)
        return smooth & snapshots.confirms(chances, 0.0, chance, share)

    def _has_placed(self, formula: Formula, x: Array, terms: Array, chances: Array) -> Array:
        return self._is_sure(formula, x, terms, chances, TAIL_SHARE if self.discrete else LEAST_SHARE)
