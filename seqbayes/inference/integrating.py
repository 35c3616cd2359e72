"""Which unknowns a fit integrates out: those that move or are discrete. They need a closed form, given the rest."""

from collections.abc import Sequence

import attrs
import numpy as np

from seqbayes.dist import Distribution
from seqbayes.dist.base import Observed
from seqbayes.dist.counts import outcomes
from seqbayes.errors import ModelError, shorten
from seqbayes.expr import Scope
from seqbayes.filters.exact.kalman.filter import KalmanBatch
from seqbayes.filters.nested.inner import Inner
from seqbayes.filters.nested.split import Split
from seqbayes.filters.steps import Steps
from seqbayes.hidden import owner_of, shown

_INSTEAD = "Or use run, which learns every unknown and needs no closed form."


def to_fit(priors: dict[str, Distribution], series: Sequence[Steps]) -> list[str]:
    """An unknown that has a transition counts as moving even on rows where none acts, so all keys fit the same."""
    moving = {name for steps in series for move in steps.moves for name in move.transitions}
    return [name for name, prior in priors.items() if not (name in moving or prior.discrete)]


def split_for_fit(priors: dict[str, Distribution], series: Sequence[Steps]) -> Split:
    """Its outer unknowns are those to fit."""
    fitted = to_fit(priors, series)
    split = Split(priors, tuple(name for name in priors if name not in fitted))
    for name in (name for name in split.inner if priors[name].discrete):
        if not outcomes(priors[name]):
            raise ModelError(
                f'"{name}" is discrete, so a fit must sum over its values. List them in a Categorical. {_INSTEAD}'
            )
        for other in (other for other in shown(split.inner) if other != name):
            raise ModelError(
                f'a fit can sum over the discrete "{name}", but cannot integrate out "{other}" as well. '
                f"Fix one of them, or fit a model for each value. {_INSTEAD}"
            )
    if split.inner:
        _require_closed_form(split, series)
    return split


def _require_closed_form(split: Split, series: Sequence[Steps]) -> None:
    names = shorten(", ".join(shown(split.inner)), 100)

    def refusal(what: str, remedy: str, row: int | None = None) -> ModelError:
        return ModelError(f"a fit must integrate out {names}, but {what} has no closed form. {remedy} {_INSTEAD}", row)

    linear = f"Make it a Normal whose mean is linear in {names}, and whose sd is free of that."
    for name in (*split.inner, *split.outer):
        if not attrs.evolve(split, priors=split.priors_of([split.inner[0], name])).holds([]):
            remedy = linear if name in split.inner else f"Write it without {names}."
            raise refusal(f'the prior of "{owner_of(name)}", {shorten(split.priors[name], 100)},', remedy)
    for steps in series:
        for move in steps.moves:
            for name, step in move.transitions.items():
                if not split.holds([Steps(len(steps), (attrs.evolve(move, transitions={name: step}),))]):
                    raise refusal(f"the transition {shorten(step, 100)}", "Use a Markov." if split.is_chain else linear)
        for each in steps.likelihoods:
            alone = Steps(len(steps), (), (each,))
            if not split.holds([alone]) and np.any(each.weights):
                raise refusal(shorten(each.distribution, 100) if isinstance(each, Observed) else "a function", linear)
            if (row := split.closed_rows(alone)) < len(steps):
                raise refusal(f"observing {each.describe(row)}", "Give an exact value, or leave it blank.", row)


def refuse_moves(inner: Inner, at: Scope) -> None:
    """Say why a move cannot be made at this point, if one cannot. The likelihood there is merely zero."""
    for steps in inner.past.blocks:
        for move in steps.acting_moves:
            Inner(inner.split).refuse_moves(inner.points(at)[0], steps.take(np.flatnonzero(move.dt)[:1]))


def refuse_undetermined(inner: Inner, at: Scope) -> None:
    """The integral over a `Flat` prior is infinite unless the observations determine that unknown."""
    if all(inner.split.priors[name].proper for name in inner.split.inner):
        return
    batch = inner.at(inner.points(at)[0]).batch
    assert isinstance(batch, KalmanBatch)
    for name in (name for i, name in enumerate(batch.unknowns) if np.isnan(batch.sds(i)).any()):
        raise ModelError(
            f'the observations do not determine "{owner_of(name)}", so under a Flat prior it cannot be integrated out. '
            "Add data, or give it a Normal prior."
        )
