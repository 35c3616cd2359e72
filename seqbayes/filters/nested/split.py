"""Which unknowns have a closed form given the others, which must stay still. This is read off the model's trees."""

import math
from collections.abc import Iterable, Sequence
from typing import Self, TypeAlias

import attrs
import numpy as np

from seqbayes import dist
from seqbayes.dist import Distribution
from seqbayes.dist.base import Observed
from seqbayes.dist.counts import outcomes
from seqbayes.expr import Call, Expr, Label, Scope, as_affine
from seqbayes.filters.exact.chain.filter import ChainBatch
from seqbayes.filters.exact.conjugate.filter import ConjugateBatch
from seqbayes.filters.exact.kalman.filter import KalmanBatch
from seqbayes.filters.protocol import MOST_UNKNOWNS
from seqbayes.filters.steps import Steps
from seqbayes.likelihoods import Likelihood, Relation
from seqbayes.transitions import Jump, Linear, Transition

Exact: TypeAlias = KalmanBatch | ChainBatch | ConjugateBatch

# In the filter of each cell of a grid, by its number of axes. More would not fit in memory.
_MOST_NUMBERS = {0: math.inf, 1: 20_000, 2: 2000, 3: 300}
_MOST_NUMBERS_OF_A_PARTICLE = 20_000


@attrs.frozen(eq=False)
class Split:
    """The inner unknowns are linear-Gaussian, or one that is discrete. The outer ones are the rest."""

    priors: dict[str, Distribution]
    inner: tuple[str, ...]

    @classmethod
    def best(cls, priors: dict[str, Distribution], series: Sequence[Steps]) -> Self | None:
        """One whose outer unknowns fit a grid if there is any, and then the one that leaves the fewest.

        Only the form of each step is looked at, so the answer is the same for any rows.
        """
        normals = [name for name, prior in priors.items() if isinstance(prior, dist.Normal | dist.Flat)]
        options = [cls(priors, (name,)) for name, prior in priors.items() if outcomes(prior)]
        options += [cls(priors, ()).grown(order, series) for order in (normals[::-1], normals)]
        sound = (each for each in options if each.inner and each.holds(series) and each.has_room)
        return max(sound, key=lambda each: (each.fits_a_grid, len(each.inner), each.numbers), default=None)

    def grown(self, normals: Sequence[str], series: Sequence[Steps]) -> Self:
        """With those of the normals that move, and as many more as can join them, tried in this order."""
        moving = {name for steps in series for move in steps.moves for name in move.transitions}
        everything = attrs.evolve(self, inner=tuple(name for name in self.priors if name in normals))
        if everything.holds(series):
            return everything
        split, before = attrs.evolve(self, inner=tuple(name for name in everything.inner if name in moving)), None
        while split is not before:
            before = split
            for new in (name for name in normals if name not in before.inner):
                wider = attrs.evolve(self, inner=tuple(name for name in self.priors if name in (*split.inner, new)))
                split = wider if wider.holds(series, lenient=normals) else split
        return split

    @property
    def outer(self) -> tuple[str, ...]:
        return tuple(name for name in self.priors if name not in self.inner)

    def priors_of(self, names: Iterable[str]) -> dict[str, Distribution]:
        return {name: self.priors[name] for name in names}

    @property
    def outer_priors(self) -> dict[str, Distribution]:
        return self.priors_of(self.outer)

    @property
    def is_chain(self) -> bool:
        return bool(self.states)

    @property
    def states(self) -> tuple[Label, ...]:
        """Of the inner unknown, if it is discrete."""
        return outcomes(self.priors[self.inner[0]]) if self.inner else ()

    @property
    def numbers(self) -> int:
        """That each exact filter holds."""
        return len(self.states) or (len(self.inner) + 1) ** 2

    @property
    def fits_a_grid(self) -> bool:
        continuous = not any(self.priors[name].discrete for name in self.outer)
        return continuous and self.numbers <= _MOST_NUMBERS.get(len(self.outer), 0)

    @property
    def has_room(self) -> bool:
        return self.numbers <= _MOST_NUMBERS_OF_A_PARTICLE

    @property
    def takes_bounds(self) -> bool:
        return self.is_chain

    def start(self, parameters: Scope, count: int) -> Exact:
        """An exact filter at its priors, for each entry of the names that those use."""
        batch = (ChainBatch if self.is_chain else KalmanBatch).for_each(self.priors_of(self.inner), parameters, count)
        assert batch is not None
        return batch

    def pays(self, series: Sequence[Steps]) -> bool:
        """Whether nesting beats a plain filter. Two unknowns that stay still are as quick on a plain grid."""
        if not self.outer:
            return False
        closed = series[0].take(slice(self.closed_rows(series[0])))
        is_spoilt = len(closed) < len(series[0]) and all(each.is_empty for each in closed.likelihoods)
        if is_spoilt and not all(prior.proper for prior in self.priors.values()):
            return False  # the very first observation would hand over what is not yet determined
        if any(move.transitions for steps in series for move in steps.moves):
            return True
        is_read = any(each.among(self.inner) for steps in series for each in steps.likelihoods)
        return is_read and (len(self.priors) >= MOST_UNKNOWNS or self.is_chain)

    def holds(self, series: Sequence[Steps], lenient: Sequence[str] = ()) -> bool:
        """Whether every step has the closed form. The priors of some outer unknowns may be let off for now."""
        for name, prior in self.priors.items():
            if name in self.inner:
                if not self.takes_prior(prior):
                    return False
            elif name not in lenient and self._uses_inner(prior.expressions):
                return False
        moves = (each for steps in series for move in steps.moves for each in move.transitions.items())
        likelihoods = (each for steps in series for each in steps.likelihoods)
        return all(self.takes_move(*each) for each in moves) and all(map(self.takes, likelihoods))

    def closed_rows(self, steps: Steps) -> int:
        """How many of the first rows have the closed form. A bound spoils it, on its own row."""
        spoilt = np.zeros(len(steps), bool)
        for move in steps.moves:
            if not all(self.takes_move(*each) for each in move.transitions.items()):
                spoilt |= move.dt != 0
        for each in steps.likelihoods:
            if not self.takes(each):
                spoilt |= each.weights > 0
            elif isinstance(each, Observed) and each.among(self.inner) and not self.takes_bounds:
                spoilt |= each.observations.present & ~each.observations.having(Relation.EXACT)
        return int(np.argmax(spoilt)) if spoilt.any() else len(steps)

    def is_closed(self, steps: Steps) -> bool:
        return self.closed_rows(steps) == len(steps)

    def is_linear(self, distribution: Distribution) -> bool:
        """Whether it is normal on some scale, about an affine function of the inner unknowns."""
        parts = distribution.location_and_scatter if isinstance(distribution, dist.Normal | dist.LogNormal) else None
        return bool(parts and as_affine(parts[0], self.inner) and not self._uses_inner(distribution.expressions[1:]))

    def has_law(self, target: Expr | Distribution) -> bool:
        """Whether a quantity or the next observation is normal given the outer unknowns, if only on the log scale."""
        if isinstance(target, Distribution):
            return self.is_linear(target)
        return as_affine(exponent_of(target) or target, self.inner) is not None

    def takes_prior(self, prior: Distribution) -> bool:
        return self.is_chain or isinstance(prior, dist.Flat) or self.is_linear(prior)

    def takes_move(self, name: str, step: Transition) -> bool:
        if name not in self.inner:
            return False
        draw = step.to if isinstance(step, Jump) and self.is_chain else step.as_distribution(name)
        if self.is_chain:
            return not self._uses_inner(step.expressions) if step.between_states else bool(draw and draw.discrete)
        if isinstance(step, Linear):
            return not self._uses_inner(step.expressions)
        return isinstance(draw, dist.Normal) and self.is_linear(draw)

    def takes(self, likelihood: Likelihood) -> bool:
        if self.is_chain or not likelihood.among(self.inner):
            return True
        return isinstance(likelihood, Observed) and self.is_linear(likelihood.distribution)

    def _uses_inner(self, expressions: Iterable[Expr]) -> bool:
        return any(not expr.names.isdisjoint(self.inner) for expr in expressions)


def exponent_of(quantity: Expr) -> Expr | None:
    return quantity.arguments[0] if isinstance(quantity, Call) and quantity.function == "exp" else None
