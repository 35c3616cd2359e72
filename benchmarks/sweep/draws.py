"""The mix of circumstances that every family draws from: mostly ordinary, sometimes awkward, now and then extreme."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from benchmarks.sweep.references import Answer


class Query(NamedTuple):
    """A question to the final belief, whose answer is the small probability `p`."""

    text: str
    ask: Callable
    p: float


def condition(text, p):
    return Query(f"prob({text})", lambda belief: belief.prob(text), p)


def prediction(distribution, limit, p, upper=False):
    def ask(belief):
        below = belief.predictive(distribution).cdf(limit)
        return 1 - below if upper else below

    return Query(f"the tail of {distribution} at {limit}", ask, p)


class Model(NamedTuple):
    priors: dict
    observed: Any
    answer: Answer
    transition: Any = None
    times: np.ndarray | None = None
    queries: Sequence[Query] = ()
    smoothed: Answer | None = None


class Draw(np.random.Generator):
    """A random generator that notes each awkward thing it draws."""

    def __init__(self, seed):
        super().__init__(np.random.PCG64(seed))
        self.notes = []

    def chance(self, p):
        return self.random() < p

    def between(self, low, high):
        """Uniform on a log scale."""
        return float(np.exp(self.uniform(np.log(low), np.log(high))))

    def signed(self, low, high):
        return float(self.choice([-1, 1])) * self.between(low, high)

    def noted(self, label, value):
        self.notes.append(f"{label} {value:.3g}")
        return value

    def small(self):
        return self.noted("p", self.between(1e-9, 1e-2))

    def rows(self, most=300):
        return self.noted("rows", round(self.between(3, most)))

    def unit(self):
        return self.noted("unit", self.between(1e-9, 1e9) if self.chance(0.5) else self.between(0.1, 100))

    def origin(self):
        """Where the prior is centred, in units: at zero, nearby, or far off like a map coordinate."""
        return [0.0, self.signed(1, 100), self.signed(1e3, 1e6)][self.choice(3, p=[0.4, 0.5, 0.1])]

    def truth(self, most=50):
        """How many prior sds the truth lies from the prior's centre."""
        return self.noted("conflict", self.signed(3, most)) if self.chance(0.2) else float(self.normal())

    def shift(self, rows, most=30):
        """Zero, or a step partway through."""
        size = self.noted("shift", self.signed(most / 10, most)) if self.chance(0.15) else 0
        return size * (np.arange(rows) >= self.integers(1, rows))

    def noise(self, rows):
        """Standard normal errors, perhaps with outliers and a level shift that the model knows nothing of."""
        errors = self.normal(size=rows) + self.shift(rows)
        if self.chance(0.15):
            errors[self.integers(rows, size=1 + rows // 100)] += self.noted("outlier", self.signed(4, 50))
        return errors

    def blanked(self, y):
        return np.where(self.random(len(y)) < 0.15, np.nan, y) if self.chance(0.2) else y
