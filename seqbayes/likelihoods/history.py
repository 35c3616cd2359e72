"""The likelihoods that a belief has absorbed, kept so that they can be evaluated again at new points."""

from collections.abc import Hashable, Mapping
from typing import Any, TypeVar

import attrs
import numpy as np

from seqbayes.arrays import Array
from seqbayes.expr import Scope
from seqbayes.likelihoods.base import Integrating, Likelihood, Moments, shape_of

Prior = TypeVar("Prior")

_FEWEST_FOLDED = 64  # new rows: enough to repay a merge


@attrs.frozen(eq=False, repr=False)
class History:
    """A linked list that successive beliefs share. It is folded into batches whenever it has grown by a fair part."""

    newest: tuple[Likelihood, ...] = ()
    earlier: "History | None" = None
    loose_rows: int = 0
    folded_rows: int = 0
    may_round: bool = attrs.field()

    @may_round.default
    def _any_may_round(self) -> bool:
        return bool(self.earlier and self.earlier.may_round) or any(each.may_round for each in self.newest)

    def add(self, likelihood: Likelihood) -> "History":
        longer = History((likelihood,), self, self.loose_rows + len(likelihood), self.folded_rows)
        return longer.folded() if longer.loose_rows > _FEWEST_FOLDED + self.folded_rows // 4 else longer

    def folded(self) -> "History":
        """The same history with no links: the form to evaluate many times, and to store."""
        batches = self.batches
        return History(batches, None, 0, sum(map(len, batches)))

    @property
    def batches(self) -> tuple[Likelihood, ...]:
        """The same product in the fewest rows: what has sufficient statistics is merged."""
        if self.earlier is None:
            return self.newest
        backwards: list[Likelihood] = []
        node: History | None = self
        while node:
            backwards.extend(reversed(node.newest))
            node = node.earlier
        groups: dict[Hashable, list[Likelihood]] = {}
        for likelihood in reversed(backwards):
            groups.setdefault(likelihood.batch_key, []).append(likelihood)
        return tuple(batch for first, *others in groups.values() for batch in first.merged(others))

    def log_value(self, at: Scope, *, or_nan: bool = False) -> Array:
        return sum((batch.log_value(at, or_nan=or_nan) for batch in self.batches), np.zeros(shape_of(at)))

    @property
    def inner(self) -> Integrating | None:
        """The latest likelihood, if it has inner unknowns."""
        return next((last for last in self.newest[-1:] if isinstance(last, Integrating)), None)

    def inner_moments(self, at: Scope) -> Moments | None:
        return self.inner.moments(at) if self.inner else None

    def real(self, priors: Mapping[str, Prior]) -> dict[str, Prior]:
        """Those of the priors that are not stand-ins."""
        return {name: each for name, each in priors.items() if not any(name in b.stand_ins for b in self.batches)}

    def rounding_warning(self, at: Scope, weights: Array) -> str | None:
        batches = self.batches if self.may_round else ()
        return next(filter(None, (batch.rounding_warning(at, weights) for batch in batches)), None)

    def __reduce__(self) -> tuple[Any, ...]:
        return History, attrs.astuple(self.folded(), recurse=False)

    def __repr__(self) -> str:
        return f"History({self.loose_rows + self.folded_rows} rows)"
