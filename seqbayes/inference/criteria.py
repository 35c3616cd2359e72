"""Information criteria: how well a model would predict new data, judged from the data that it has seen.

All are on the deviance scale, so lower is better. Unlike the evidence, they make sense under vague priors.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from seqbayes.arrays import Array, log_sum_exp, quiet
from seqbayes.beliefs.arguments import as_list, read_likelihood
from seqbayes.beliefs.belief import Belief, checksum_of, filter_of, require_belief
from seqbayes.errors import AccuracyWarning, ModelError, SeqbayesError, UndefinedWarning, raise_warnings
from seqbayes.expr import Name
from seqbayes.filters.protocol import Filter
from seqbayes.filters.rivals import MODEL, for_each, in_model, live_models
from seqbayes.filters.steps import ALONE
from seqbayes.inference.fit import read_observed
from seqbayes.inference.pointwise import Pointwise, pointwise, saw_only
from seqbayes.likelihoods import Likelihood

_OTHERS = "these are not just the observations that the belief has seen. The criteria hold only if it saw them all."
_NO_DIC = "DIC is undefined: the likelihood has no value at a posterior mean. Use waic or loo."


@attrs.frozen
class Criteria:
    dic: float
    """The mean deviance, plus its excess over the deviance at the posterior mean."""
    waic: float
    """With the variance of each observation's log likelihood as the penalty."""
    loo: float
    """-2 times the summed log density of each observation given all the others."""


@quiet
def criteria(posterior: Belief, observed: Likelihood | Sequence[Likelihood] | Mapping[str, Any]) -> Criteria:
    """Score a belief on the observations that it was updated with. Its unknowns must have stayed still.

    >>> import seqbayes as sb
    >>> tosses = sb.dist.Bernoulli(p="x").observe([1, 1, 0])
    >>> round(criteria(sb.Beta(1, 1).update(tosses), tosses).loo, 3)  # -2 log(1/2 * 1/2 * 1/4)
    5.545
    """
    held, checksum = filter_of(require_belief(posterior, "the first argument of criteria")), checksum_of(posterior)
    each, members = for_each(held, observed), live_models(held)
    likelihoods = {name: _read(each[name], member, name, checksum) for name, member in members.items()}
    if any(saw_only(checksum, own) is False for own in likelihoods.values()):
        raise_warnings([AccuracyWarning(_OTHERS)])
    scores = _averaged(held, [pointwise(members[name], own, checksum) for name, own in likelihoods.items()])
    first, *others = likelihoods.values()
    common = first if all(own == first for own in others) else None
    counts = scores.counts
    dic = 2 * _log_likelihood_at_mean(held, common) - 4 * counts @ scores.mean
    waic, loo = -2 * counts @ (scores.log_fit - scores.variance), -2 * counts @ scores.log_left_out
    if scores.warning or math.isnan(dic):
        raise_warnings([AccuracyWarning(scores.warning) if scores.warning else UndefinedWarning(_NO_DIC)])
    return Criteria(float(dic), float(waic), float(loo))


def _read(observed: Any, member: Filter, model: str, checksum: int) -> list[Likelihood]:
    read = [
        read_likelihood(one, member) if isinstance(one, Mapping) else in_model(one, model) for one in as_list(observed)
    ]
    likelihoods = read_observed(read, member.unknowns)
    if not checksum and any(each.checksum() for each in likelihoods):
        raise ModelError("this belief has seen no observations. Give the posterior: prior.update(observed).")
    return likelihoods


def _log_likelihood_at_mean(posterior: Filter, likelihoods: list[Likelihood] | None) -> float:
    """NaN if there is no such point: the mean is infinite, the states are text, or the models differ."""
    names = [name for name in posterior.unknowns if name != MODEL or ALONE in posterior.models]
    try:
        summary = posterior.summary()
        means = {
            n: summary[f"{n}_mean"] if f"{n}_mean" in summary else posterior.marginal(Name(n)).mean() for n in names
        }
        at = {name: np.array([mean]) for name, mean in means.items()}
        for each in likelihoods or ():
            each.check(tuple(names))
        total = sum(float(each.log_value(at)[0]) for each in likelihoods) if likelihoods else math.nan
    except SeqbayesError:
        return math.nan
    return total if math.isfinite(total) else math.nan


def _averaged(posterior: Filter, parts: list[Pointwise]) -> Pointwise:
    """Each score is an average over the posterior, so the models' own scores combine by their probabilities."""
    if any(not np.array_equal(part.counts, parts[0].counts) for part in parts):
        raise ModelError("the models were given different observations. Give each the same rows, in the same order.")

    def across(score: str) -> Array:
        return np.array([getattr(part, score) for part in parts])

    log_weights = np.array([[log] for _, log in posterior.models.values() if log > -math.inf])
    weights = np.exp(log_weights[:, 0])
    mean = weights @ across("mean")
    variance = weights @ (across("variance") + np.square(across("mean") - mean))
    log_fit = log_sum_exp(log_weights + across("log_fit"), axis=0)
    log_left_out = -log_sum_exp(log_weights - across("log_left_out"), axis=0)
    warning = next((part.warning for part in parts if part.warning), None)
    if len(parts) < len(posterior.models):
        warning = "a model has dropped out, and might return without one observation, so loo may be too low. Use waic."
    return Pointwise(parts[0].counts, mean, variance, log_fit, log_left_out, warning)
