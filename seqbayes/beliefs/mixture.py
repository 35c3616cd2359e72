"""Rival models. Steps and predictions may differ between them, so here each is read once for every model."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from seqbayes.arrays import log_sum_exp
from seqbayes.beliefs.arguments import as_list, read_likelihood, read_prediction, transitions_by_model
from seqbayes.beliefs.belief import Belief, checksum_of, filter_of, require_belief
from seqbayes.beliefs.marginal import Marginal
from seqbayes.dist.base import require_distribution
from seqbayes.errors import ModelError, shorten, suggest
from seqbayes.expr import label_key, label_text
from seqbayes.filters.mixture import MixtureFilter
from seqbayes.filters.rivals import MODEL, blaming, for_each, in_model, live_models, require_same_observations
from seqbayes.filters.steps import RivalStep
from seqbayes.transitions import Move


class Mixture(Belief):
    """Rival models, weighted by their evidence. The unknown `model` names them.

    A step is one for all the models, or `{model: step}`. A model that cannot explain the data drops out, and one
    that a transition does not name stays still. The `weights` are the prior ones: equal unless given.

    >>> from seqbayes import Beta, dist
    >>> coins = Mixture({"fair": Beta(100, 100), "bent": Beta(1, 1)})
    >>> round(coins.update(dist.Binomial(n=10, p="x").observe(9)).prob("model == 'bent'"), 3)
    0.891
    """

    __slots__ = ()
    kind = "mixture"
    _filter: MixtureFilter

    def __init__(self, models: Mapping[str, Belief], weights: Mapping[str, float] | Sequence[float] | None = None):
        members = _read_models(models)
        log_priors = _read_log_weights(weights, tuple(members))
        for name in (name for name, member in members.items() if math.isnan(member.log_evidence)):
            raise ModelError(
                f'the model "{name}" has an improper prior, so its evidence is arbitrary and cannot be compared. '
                "Give proper priors, or compare the models by sb.criteria."
            )
        require_same_observations(checksums := {name: checksum_of(member) for name, member in members.items()})
        filters = {name: filter_of(member) for name, member in members.items()}
        super().__init__(MixtureFilter(filters, log_priors), next(iter(checksums.values())))

    def marginal(self, quantity: str | None = None) -> Marginal:
        return super().marginal(self.unknowns[1] if quantity is None and len(self.unknowns) == 2 else quantity)

    def predictive(self, distribution: Any, /, **covariates: float | str) -> Marginal:
        """The next observation, averaged over the models: from one distribution, or from `{model: distribution}`."""
        given = for_each(self._filter, distribution)
        used = set[str]().union(*(require_distribution(v, "the argument of predictive").names for v in given.values()))
        for stray in sorted(covariates.keys() - used):
            raise ModelError(f'no model uses the covariate "{stray}". {suggest(stray, sorted(used))}')
        read = {}
        for name, member in live_models(self._filter).items():
            with blaming(name):
                own = in_model(given[name], name)
                read[name] = read_prediction(
                    own, {k: covariates[k] for k in own.names & {*covariates}}, member.unknowns
                )
        return Marginal(self._filter.predictive(read))

    def _read_update(self, given: Any) -> RivalStep:
        of_states = isinstance(given, Mapping) and all(isinstance(p, float | int | np.number) for p in given.values())
        each, read = for_each(self._filter, [given] if of_states else given), {}
        for name, member in live_models(self._filter).items():
            with blaming(name):
                likelihoods = [read_likelihood(one, member, name) for one in as_list(each[name])]
                read[name] = [likelihood for likelihood in likelihoods if not likelihood.is_empty]
        return RivalStep(read)

    def _read_move(self, given: Any, dt: float) -> RivalStep:
        each, read = transitions_by_model(self._filter, given), {}
        for name, member in live_models(self._filter).items():
            with blaming(name):
                move = Move({}) if each[name] is None else Move.read(each[name], member.unknowns, dt)
                read[name] = [move] if dt and move.transitions else []
        return RivalStep(read)


def _read_models(models: Any) -> dict[str, Belief]:
    if not (isinstance(models, Mapping) and models):
        raise ModelError(f"the models are {shorten(repr(models))}. Give {{name: belief}} for each.")
    if len(set(map(label_key, models))) < len(models):
        raise ModelError("two models have the same name (case and outer spaces do not count). Rename one.")
    for name, member in models.items():
        require_belief(member, f'the model "{name}"')
        if MODEL in member.unknowns:
            raise ModelError(f'the model "{name}" has an unknown called "{MODEL}", which names the rivals. Rename it.')
    return {label_text(name).strip(): member for name, member in models.items()}


def _read_log_weights(weights: Any, models: tuple[str, ...]) -> dict[str, float]:
    """The logs of the prior weights, scaled to sum to 1."""
    if weights is None:
        weights = [1.0] * len(models)
    if isinstance(weights, Mapping):
        by_key = {label_key(name): weight for name, weight in weights.items()}
        for stray in (name for name in weights if label_key(name) not in map(label_key, models)):
            raise ModelError(f'there is a weight for "{stray}", which is not a model. {suggest(stray, models)}')
        weights = [by_key.get(label_key(name), "missing") for name in models]
    if not isinstance(weights, list | tuple | np.ndarray) or np.ndim(weights) != 1 or len(weights) != len(models):
        raise ModelError(f"the weights are {shorten(repr(weights))}. Give one for each of {', '.join(models)}.")
    numbers = list(map(label_key, weights))
    for name, number in zip(models, numbers, strict=True):
        if isinstance(number, str) or not 0 <= number < math.inf:
            raise ModelError(f'the weight of the model "{name}" is {label_text(number)}. Give a number, 0 or more.')
    if not any(numbers):
        raise ModelError("every model has a weight of 0. Give at least one of them more.")
    with np.errstate(divide="ignore"):
        logs = np.log(numbers)
    return dict(zip(models, (logs - log_sum_exp(logs)).tolist(), strict=True))
