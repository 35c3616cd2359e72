"""The exact filters of one key in a pooled fleet. What the others say of the shared unknowns comes with its prior."""

import functools

import attrs
import numpy as np

from seqbayes.arrays import quiet
from seqbayes.filters.nested.conjugate import split_of_keys
from seqbayes.filters.nested.inner import Filters, Inner, Points
from seqbayes.filters.nested.past import Past
from seqbayes.filters.protocol import Record
from seqbayes.likelihoods import Likelihood


@attrs.frozen(eq=False, slots=False)
class Member(Inner):
    from_priors = False

    whole: Likelihood = attrs.field(kw_only=True)
    """Of every key, this one too."""
    alone: Inner = attrs.field(kw_only=True)
    """This key's own part in that."""

    def laws_at(self, points: Points) -> Filters:
        """It spares the other keys' rows."""
        return self.memo.find(points) or self._plain.at(points)

    @functools.cached_property
    def _plain(self) -> Inner:
        return Inner(self.split, self.past)

    @quiet
    def start(self, points: Points) -> Filters:
        own, whole = self.alone.at(points).log_likelihoods, self.whole.log_rows_or_nan(points.scope)[0]
        return Filters(self.alone.start(points).batch, np.where(own > -np.inf, whole - own, own))

    def record(self) -> Record:
        return {**self._plain.record(), "fleet": self.whole, "steps_in_fleet": self.alone.past.record()}


def inner_from_record(record: Record) -> Inner:
    inner = Inner.from_record(record)
    if "fleet" not in record:
        return inner
    split = split_of_keys(inner.split.priors, inner.split.inner)
    alone = Inner(split, Past.from_record(record["steps_in_fleet"]))
    return Member(split, inner.past, whole=record["fleet"], alone=alone)
