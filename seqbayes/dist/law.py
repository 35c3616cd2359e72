"""A law is a distribution whose parameters have become numbers, or arrays of them: the mathematics, with no names."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

import numpy as np
from scipy import special

from seqbayes.arrays import Numbers, everywhere, quiet
from seqbayes.dist.stirling import are_small
from seqbayes.dist.tails import log_difference
from seqbayes.dist.thresholds import QUANTILE_MISS
from seqbayes.numerics.roots import find_edge

TIE = 1e-14  # so that rounding cannot push a discrete quantile one step past an exact tie


class Law(ABC):
    """Subclasses give each formula inside the support; the public methods extend it to the whole line."""

    includes_low: ClassVar[bool] = True

    @property
    def discrete(self) -> bool:
        return False

    def support(self) -> tuple[Numbers, Numbers]:
        return -math.inf, math.inf

    @quiet
    def log_pdf(self, y: Numbers) -> Numbers:
        """The log density, or for a discrete law the log probability."""
        low, high = self.support()
        return unless((y < low if self.includes_low else y <= low) | (y > high), -np.inf, self._log_pdf(y))

    @quiet
    def log_cdf(self, y: Numbers) -> Numbers:
        """`log P(Y <= y)`, accurate however small the probability."""
        low, high = self.support()
        return unless(y >= high, 0.0, unless((y < low) | (y == -np.inf), -np.inf, self._log_cdf(y)))

    @quiet
    def log_sf(self, y: Numbers) -> Numbers:
        """`log P(Y > y)`, accurate however small the probability."""
        low, high = self.support()
        return unless(y >= high, -np.inf, unless((y < low) | (y == -np.inf), 0.0, self._log_sf(y)))

    def pdf(self, y: Numbers) -> Numbers:
        return np.exp(self.log_pdf(y))

    def cdf(self, y: Numbers) -> Numbers:
        return np.exp(self.log_cdf(y))

    def sf(self, y: Numbers) -> Numbers:
        return np.exp(self.log_sf(y))

    @quiet
    def log_between(self, low: Numbers, high: Numbers) -> Numbers:
        """`log P(low < Y <= high)`, taken from the nearer tail."""
        under, over = self.log_cdf(low), self.log_sf(high)
        logs = np.where(under < over, log_difference(self.log_cdf(high), under), log_difference(self.log_sf(low), over))
        return np.where(np.isnan(under + over), np.nan, logs)  # an undefined law is not an impossible interval

    def just_below(self, y: Numbers) -> Numbers:
        """A limit such that `Y <= limit` means `Y < y`. For counts, the two differ."""
        return np.nextafter(y, -np.inf) if self.discrete else y

    @quiet
    def quantile(self, p: Numbers) -> Numbers:
        """The least `y` with `P(Y <= y) >= p`."""
        return self._quantile(p)

    @quiet
    def upper_quantile(self, q: Numbers) -> Numbers:
        """The least `y` with `P(Y > y) <= q`: accurate where `1 - q` would round to 1."""
        return self._upper_quantile(q)

    def from_normal(self, z: Numbers) -> Numbers:
        """The value at the same quantile as the standard normal `z`."""
        tail = special.ndtr(-np.abs(z))
        return np.where(z < 0, self.quantile(tail), self.upper_quantile(tail))

    def sample(self, rng: np.random.Generator, shape: int | tuple[int, ...]) -> Numbers:
        return self.quantile(rng.random(shape))

    def sd(self) -> Numbers:
        return np.sqrt(self.var())

    @abstractmethod
    def mean(self) -> Numbers:
        """Infinite or NaN where the integral is."""

    @abstractmethod
    def var(self) -> Numbers: ...

    @abstractmethod
    def mode(self) -> Numbers: ...

    @abstractmethod
    def _log_pdf(self, y: Numbers) -> Numbers: ...

    @abstractmethod
    def _log_cdf(self, y: Numbers) -> Numbers: ...

    @abstractmethod
    def _log_sf(self, y: Numbers) -> Numbers: ...

    def _quantile(self, p: Numbers) -> Numbers:
        return self._least(lambda y: self.log_cdf(y) >= np.log(p) * (1 + TIE))

    def _upper_quantile(self, q: Numbers) -> Numbers:
        return self._least(lambda y: self.log_sf(y) <= np.log(q) * (1 - TIE))

    def _confirmed(self, guess: Numbers, tail: Numbers, shape: Numbers, *, upper: bool) -> Numbers:
        """A quantile from SciPy. With a large shape it may be far out, and a search then takes its place."""
        if are_small(shape):
            return guess
        logs = self.log_sf(guess) if upper else self.log_cdf(guess)
        right = (np.abs(logs - np.log(tail)) < QUANTILE_MISS * (1 - tail)) | (tail == 0) | (tail == 1)
        search = Law._upper_quantile if upper else Law._quantile
        return guess if np.all(right) else np.where(right | np.isnan(shape + tail), guess, search(self, tail))

    def _least(self, holds: Callable[[Numbers], Numbers]) -> Numbers:
        """The least value in the support at which a rising condition holds."""
        low, high = self.support()
        at_low = holds(np.asarray(low, float))
        sections = 16 if np.size(at_low) <= 32 else 2  # a call costs as much as some hundreds of values do
        edge, _ = find_edge(holds, high, np.where(at_low, high, low), sections=sections)
        return np.add(np.where(at_low, low, edge), 0.0)  # never -0.0


class PositiveLaw(Law):
    def support(self) -> tuple[Numbers, Numbers]:
        return 0.0, math.inf


def unless(outside: Numbers, limit: float, logs: Numbers) -> Numbers:
    """`np.where`, without a copy when the exception applies to none."""
    if type(outside) is type(logs) is np.ndarray and outside.size <= logs.size and not np.count_nonzero(outside):
        return np.broadcast_to(logs, shape) if (shape := np.broadcast(outside, logs).shape) != logs.shape else logs
    return np.where(outside, limit, logs)


def zero_where_invalid(logs: Numbers, valid: Numbers) -> Numbers:
    """With valid parameters, NaN comes only from a limit such as `inf - inf` in a density that has vanished."""
    return np.fmax(logs if everywhere(valid) else np.where(valid, logs, -np.inf), -np.inf)
