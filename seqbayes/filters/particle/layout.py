"""Particles are one array of floats, with a row for each unknown. A listed state is held as its position."""

from collections.abc import Mapping
from typing import Self

import attrs
import numpy as np

from seqbayes.arrays import Array, Numbers, dot
from seqbayes.dist import Bernoulli, Distribution
from seqbayes.dist.categorical import positions_among
from seqbayes.errors import ModelError, shorten
from seqbayes.expr import Label, Value, as_numbers, label_text, pack, pick


@attrs.frozen(eq=False)
class Layout:
    names: tuple[str, ...]
    states: dict[str, tuple[Label, ...]]
    counts: tuple[str, ...]
    """The unknowns that are whole numbers, with no list of states."""
    heavy: tuple[str, ...] = ()
    """The unknowns whose priors have no variance."""

    @classmethod
    def of(cls, priors: Mapping[str, Distribution]) -> Self:
        listed = {name: (0.0, 1.0) if isinstance(prior, Bernoulli) else prior.labels for name, prior in priors.items()}
        states = {name: labels for name, labels in listed.items() if labels}
        return cls(tuple(priors), states, tuple(k for k, prior in priors.items() if prior.discrete and k not in states))

    def is_discrete(self, name: str) -> bool:
        return name in self.states or name in self.counts

    def spreads(self, count: int) -> Array:
        """Which of so many rows have an sd worth judging: not that of a rare state, nor one that may be infinite."""
        judged = [not (self.is_discrete(name) or name in self.heavy) for name in self.names]
        return np.array(judged + [False] * (count - len(judged)))

    def value(self, name: str, row: Array) -> Value:
        """A row as expressions see it."""
        return pack(self.states[name])[row.astype(np.intp)] if name in self.states else row

    def scope(self, rows: Array) -> dict[str, Value]:
        return {name: self.value(name, row) for name, row in zip(self.names, rows, strict=True)}

    def row(self, name: str, value: Value) -> Numbers:
        """Drawn values as they are held."""
        if name not in self.states:
            return as_numbers(value)
        positions = positions_among(self.states[name], value)
        if (positions < 0).any():
            stray = shorten(label_text(pick(value, positions.shape, np.argmin(positions))))
            raise ModelError(
                f'{name} can reach "{stray}", which is not one of its states. '
                "Add every such state to the prior, with probability 0 if need be."
            )
        return positions.astype(float)

    def summaries(self, rows: Array, weights: Array) -> dict[str, Array]:
        """A timeline's columns, with an entry for each set of normalised weights."""
        columns: dict[str, Array] = {}
        for name, row in zip(self.names, rows, strict=True):
            if states := self.states.get(name):
                codes = row.astype(np.intp)
                shares = np.array([np.bincount(codes, each, len(states)) for each in weights])
                columns |= {f"{name}_{label_text(s)}": share for s, share in zip(states, shares.T, strict=True)}
            else:
                centre = dot(weights[0], row)  # residuals, since the values may be far from zero
                residuals = row - centre
                shift, square = dot(weights, residuals), dot(weights, np.square(residuals))
                columns |= {f"{name}_mean": centre + shift, f"{name}_sd": np.sqrt(np.maximum(square - shift**2, 0))}
        return columns
