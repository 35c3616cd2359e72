"""Transitions of continuous unknowns."""

import functools

import attrs

from seqbayes.dist import Distribution, Normal
from seqbayes.dist.domains import NON_NEGATIVE
from seqbayes.expr import Expr, Name, Parameter, call
from seqbayes.transitions.base import Transition


@attrs.frozen(init=False, repr=False)
class RandomWalk(Transition):
    """Drift: over a time `dt`, add normal noise of variance `sd**2 * dt`."""

    sd: Expr

    def __init__(self, sd: Parameter) -> None:
        object.__setattr__(self, "sd", NON_NEGATIVE.read("RandomWalk's sd", sd))

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (self.sd,)

    def as_distribution(self, name: str) -> Distribution:
        return _walk(name, self.sd)

    def __repr__(self) -> str:
        return f"RandomWalk(sd={self.sd})"


@functools.lru_cache(maxsize=256)
def _walk(name: str, sd: Expr) -> Normal:
    return Normal(mean=Name(name), sd=call("*", sd, call("sqrt", Name("dt"))))


@attrs.frozen
class UpperBound(Transition):
    """The old value is only an upper bound on the new: the density becomes proportional to `1 - F(x)`."""

    takers = "a model of at most three unknowns, all continuous, on a Grid"


@attrs.frozen
class LowerBound(Transition):
    """The old value is only a lower bound on the new: the density becomes proportional to `F(x)`."""

    takers = "a model of at most three unknowns, all continuous, on a Grid"
