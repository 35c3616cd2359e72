"""What users can ask about one quantity. This checks their arguments, and raises the warnings of the answers."""

import math
from collections.abc import Callable, Collection
from typing import Any, Literal, TypeAlias, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from seqbayes.arrays import Array, Numbers
from seqbayes.beliefs.arguments import read_draws
from seqbayes.errors import ModelError, UndefinedWarning, raise_warnings, shorten, suggest
from seqbayes.marginals import Univariate
from seqbayes.marginals.losses import Huber
from seqbayes.marginals.univariate import at_each

T = TypeVar("T")
Many: TypeAlias = Collection[Any]
"""A list, an array or a column, of any shape."""
Floats: TypeAlias = NDArray[np.float64]


class Marginal:
    """The distribution of one quantity, in its own units. Get one from `belief.marginal` or `belief.predictive`."""

    def __init__(self, source: Univariate) -> None:
        self._source = source
        self._warned(None)

    def mean(self) -> float:
        return self._moment("mean", self._source.mean())

    def var(self) -> float:
        return self._moment("variance", self._source.var())

    def sd(self) -> float:
        return self._moment("sd", self._source.sd())

    def median(self) -> float:
        return self.quantile(0.5)

    def mode(self) -> Any:
        """The value with the highest density, or the most probable one: a number, or a state's label."""
        return self._warned(self._source.mode())

    @overload
    def quantile(self, p: float | np.floating[Any]) -> float: ...
    @overload
    def quantile(self, p: Many) -> Floats: ...
    def quantile(self, p: Numbers) -> Numbers:
        """The least value with a probability of at least `p` at or below it."""

        def checked(levels: Array) -> Array:
            if not ((levels >= 0) & (levels <= 1)).all():
                raise ModelError(f"the quantile's level is {shorten(p)}. Give a fraction from 0 to 1, such as 0.05.")
            self._source.check_levels(levels)
            return self._source.quantile(levels)

        return self._warned(at_each(checked, p, "the quantile's level"))

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        """The central interval that holds this much of the probability."""
        if not (isinstance(level, float | int | np.number) and 0 <= level <= 1):
            raise ModelError(f"the interval's level is {shorten(level)}. Give a fraction from 0 to 1, such as 0.95.")
        low, high = self.quantile([(1 - level) / 2, (1 + level) / 2])
        return float(low), float(high)

    @overload
    def cdf(self, x: float | np.floating[Any]) -> float: ...
    @overload
    def cdf(self, x: Many) -> Floats: ...
    def cdf(self, x: Numbers) -> Numbers:
        """The probability of `x` or less."""
        return self._warned(self._source.cdf(x))

    @overload
    def pdf(self, x: float | np.floating[Any]) -> float: ...
    @overload
    def pdf(self, x: Many) -> Floats: ...
    def pdf(self, x: Numbers) -> Numbers:
        """The density of a continuous quantity."""
        if self._source.discrete:
            raise ModelError("this quantity is discrete, so it has no density. Use pmf.")
        return self._warned(at_each(self._source.density, x, "the argument of pdf"))

    @overload
    def pmf(self, x: float | str) -> float: ...
    @overload
    def pmf(self, x: Many) -> Floats: ...
    def pmf(self, x: Any) -> Numbers:
        """The probability of one value of a discrete quantity."""
        return self._warned(self._source.pmf(x))

    def sample(self, n: int, seed: int | None = None) -> Array:
        """Independent random draws: numbers, or the labels of states. The same seed gives the same ones.

        >>> import seqbayes as sb
        >>> sb.Gamma(2, 1).predictive(sb.dist.Poisson(mean="x")).sample(1000, seed=1).shape
        (1000,)
        """
        return self._warned(self._source.sample(*read_draws(n, seed)))

    @overload
    def estimate(self, loss: Literal["squared", "absolute"] | Callable[[Any], Any] = ...) -> float: ...
    @overload
    def estimate(self, loss: str) -> Any: ...
    def estimate(self, loss: str | Callable[[Any], Any] = "squared") -> Any:
        """The number to report if a miss costs `loss(estimate - truth)`.

        "squared" gives the mean, "absolute" the median and "hit-or-miss" the mode. `Huber(delta)` lies between the
        first two. Any other function should take an array of misses.
        """
        named = {"squared": self.mean, "absolute": self.median, "hit-or-miss": self.mode}
        if isinstance(loss, str) and loss in named:
            return named[loss]()
        if not callable(loss) or loss is Huber:
            raise ModelError(
                f"{shorten(repr(loss))} is not a loss. {suggest(loss, named)} "
                "Or give sb.Huber(delta), or a function of estimate - truth."
            )
        return self._warned(self._source.least_loss(loss))

    def __repr__(self) -> str:
        text = self._source.describe()
        return self._warned(f"Marginal({text})")

    def _warned(self, answer: T) -> T:
        raise_warnings(self._source.take_warnings())
        return answer

    def _moment(self, what: str, value: float) -> float:
        found = self._source.take_warnings()
        if not (math.isfinite(value) or any(isinstance(each, UndefinedWarning) for each in found)):
            state = "does not exist" if math.isnan(value) else "is infinite"
            found.append(
                UndefinedWarning(f"the {what} {state}: the tails are too heavy. Use the median and an interval.")
            )
        raise_warnings(found)
        return float(value)
