"""The law of an inner quantity or of the next observation, as a distribution given the outer unknowns."""

import functools
from collections.abc import Mapping
from typing import Self

import attrs
import numpy as np

from seqbayes import dist
from seqbayes.arrays import Array, Numbers, quiet
from seqbayes.dist import Distribution
from seqbayes.dist.categorical import TableLaw
from seqbayes.dist.law import Law
from seqbayes.dist.normal import LogNormalLaw, NormalLaw
from seqbayes.errors import ModelError, shorten
from seqbayes.expr import Expr, Label, Name, Scope, as_affine, evaluate_numbers
from seqbayes.filters.exact.chain.filter import ChainBatch, ChainFilter
from seqbayes.filters.exact.kalman.filter import KalmanBatch
from seqbayes.filters.nested.inner import Inner, Points
from seqbayes.filters.nested.split import exponent_of


@attrs.frozen(eq=False, slots=False, repr=False)
class Conditional(Distribution):
    """The law of a quantity or of the next observation, given the outer unknowns. It must have a closed form."""

    inner: Inner
    target: Expr | Distribution

    @property
    def discrete(self) -> bool:
        return self.inner.split.is_chain

    @functools.cached_property
    def labels(self) -> tuple[Label, ...]:
        if not self.discrete:
            return ()
        (name,), states = self.inner.split.inner, self.inner.split.states
        return self._table(ChainFilter(name, states, np.ones(len(states)), False, 0.0).batch()).labels

    @functools.cached_property
    def expressions(self) -> tuple[Expr, ...]:
        """Those of the outer unknowns, whose jumps and kinks a grid looks for."""
        form = None if self.inner.split.is_chain else as_affine(self._location, self.inner.split.inner)
        scatter = self.target.expressions[1:] if isinstance(self.target, Distribution) else ()
        return *map(Name, self.inner.split.outer), *((form.offset, *form.slopes) if form else ()), *scatter

    @property
    def _location(self) -> Expr:
        target = self.target
        return target.expressions[0] if isinstance(target, Distribution) else exponent_of(target) or target

    def substitute(self, replacements: Mapping[str, Expr]) -> Self:
        raise TypeError("its names are those at which the inner filters are run, so they cannot be replaced")

    def bind(self, scope: Scope) -> tuple[Law, Numbers]:
        (points, shape), kept = self.inner.points(scope), self.inner.memo.kept
        where = kept and kept[0].find(points)
        numbers, valid = self._at(points) if where is None else (each[where] for each in self._at_kept)
        numbers, valid = numbers.reshape(*shape, -1), valid.reshape(shape)
        if self.discrete:
            return TableLaw(self.labels, numbers), valid
        law, target = NormalLaw(numbers[..., 0], numbers[..., 1]), self.target
        is_log = isinstance(target, dist.LogNormal) if isinstance(target, Distribution) else exponent_of(target)
        return LogNormalLaw(law) if is_log else law, valid

    @functools.cached_property
    def _at_kept(self) -> tuple[Array, Array]:
        """One answer asks for the law at these points, or at some of them, many times."""
        assert self.inner.memo.kept
        return self._at(self.inner.memo.kept[0])

    @quiet
    def _at(self, points: Points) -> tuple[Array, Array]:
        """A row for each point, with the chance of each label or else a mean and an sd; and where those are valid."""
        filters, target = self.inner.laws_at(points), self.target
        batch, valid = filters.batch, filters.log_likelihoods > -np.inf
        if isinstance(batch, ChainBatch):
            return self._table(batch).chances, valid
        assert isinstance(batch, KalmanBatch)
        mean, deviations = batch.loadings(self._location, points.scope)
        variance = np.square(deviations).sum(axis=0)
        if isinstance(target, dist.Normal | dist.LogNormal):
            variance = variance + np.square(np.asarray(target.scatter(points.scope)))
            valid = valid & target.bind({**points.scope, **dict.fromkeys(batch.unknowns, 0.0)})[1]
        return np.array([mean, np.sqrt(variance)]).T, valid & np.isfinite(mean + variance)

    def _table(self, batch: ChainBatch) -> TableLaw:
        law = batch.law(self.target, {})
        assert isinstance(law, TableLaw)
        return law

    def __repr__(self) -> str:
        return str(self.target)


@attrs.frozen(eq=False, slots=False, repr=False)
class ConjugateConditional(Conditional):
    """Its laws come in many families, so the batch makes them."""

    @property
    def discrete(self) -> bool:
        return isinstance(self.target, Distribution) and self.target.discrete

    labels = ()

    @quiet
    def bind(self, scope: Scope) -> tuple[Law, Numbers]:
        (points, shape), names = self.inner.points(scope), self.inner.split.inner
        filters, form = self.inner.laws_at(points), as_affine(self._location, names)
        valid = filters.log_likelihoods > -np.inf
        if isinstance(self.target, Distribution):
            valid &= self.target.bind({**points.scope, names[0]: 0.5})[1]
        elif form:
            offset, slope = (evaluate_numbers(each, points.scope) for each in (form.offset, *form.slopes))
            valid &= np.isfinite(offset + slope) & (slope != 0)
        if not valid.any():
            return NormalLaw(0.0, 1.0), valid.reshape(shape)
        sound = np.where(valid, np.arange(len(points)), valid.argmax()).reshape(shape)  # a batch gives all laws or none
        if (law := filters.batch.take(sound).law(self.target, points.take(sound).scope)) is None:
            raise ModelError(f"{shorten(self.target)} cannot be worked out on so many cells. Use --belief particle.")
        return law, valid.reshape(shape)
