"""Information criteria: how well a model would predict new data, judged from the data that it has seen.

All are on the deviance scale, so lower is better. Unlike the evidence, they make sense under vague priors.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from seqbayes.arrays import Array, log_sum_exp, quiet
from seqbayes.beliefs.belief import Belief, require_belief
from seqbayes.errors import ModelError, SeqbayesError, UndefinedWarning, warn
from seqbayes.expr import Name
from seqbayes.filters.mixture import Mixture
from seqbayes.filters.rivals import MODEL, in_model
from seqbayes.inference.fit import read_observed
from seqbayes.inference.pointwise import Pointwise, pointwise, saw_only
from seqbayes.likelihoods import Likelihood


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
    require_belief(posterior, "the first argument of criteria")
    if isinstance(posterior, Mixture):
        each = posterior._for_each(observed)
        likelihoods = {name: _read(_in_model(each[name], name), member) for name, member in posterior._live.items()}
        scores = _averaged(posterior, [pointwise(posterior._members[name], own) for name, own in likelihoods.items()])
        first, *others = likelihoods.values()
        common = first if all(own == first for own in others) else None
    else:
        common = _read(observed, posterior)
        scores = pointwise(posterior, common)
    counts = scores.counts
    dic = 2 * _log_likelihood_at_mean(posterior, common) - 4 * counts @ scores.mean
    waic, loo = -2 * counts @ (scores.log_fit - scores.variance), -2 * counts @ scores.log_left_out
    if scores.doubt:
        warn(scores.doubt)
    elif math.isnan(dic):
        warn("DIC is undefined: the likelihood has no value at a posterior mean. Use waic or loo.", UndefinedWarning)
    return Criteria(float(dic), float(waic), float(loo))


def _read(observed: Any, belief: Belief) -> list[Likelihood]:
    listed = observed if isinstance(observed, list | tuple) else [observed]
    read = [belief._read_likelihood(each) if isinstance(each, Mapping) else each for each in listed]
    likelihoods = read_observed(read, belief.unknowns)
    if not belief._seen and any(each.checksum() for each in likelihoods):
        raise ModelError("this belief has seen no observations. Give the posterior: prior.update(observed).")
    if saw_only(belief, likelihoods) is False:
        warn("these are not just the observations that the belief has seen. The criteria hold only if it saw them all.")
    return likelihoods


def _in_model(observed: Any, model: str) -> list[Any]:
    listed = observed if isinstance(observed, list | tuple) else [observed]
    return [in_model(each, model) for each in listed]


def _log_likelihood_at_mean(posterior: Belief, likelihoods: list[Likelihood] | None) -> float:
    """NaN if there is no such point: the mean is infinite, the states are text, or the models differ."""
    names = [name for name in posterior.unknowns if name != MODEL or not isinstance(posterior, Mixture)]
    try:
        summary = posterior._summary()
        means = {
            n: summary[f"{n}_mean"] if f"{n}_mean" in summary else posterior._marginal(Name(n))._mean() for n in names
        }
        at = {name: np.array([mean]) for name, mean in means.items()}
        for each in likelihoods or ():
            each.check(tuple(names))
        total = sum(float(each.log_value(at)[0]) for each in likelihoods) if likelihoods else math.nan
    except SeqbayesError:
        return math.nan
    return total if math.isfinite(total) else math.nan


def _averaged(mixture: Mixture, parts: list[Pointwise]) -> Pointwise:
    """Each score is an average over the posterior, so the models' own scores combine by their probabilities."""
    if any(not np.array_equal(part.counts, parts[0].counts) for part in parts):
        raise ModelError("the models were given different observations. Give each the same rows, in the same order.")

    def across(score: str) -> Array:
        return np.array([getattr(part, score) for part in parts])

    weights, log_weights = mixture._weights, (mixture._log_joint - mixture.log_evidence)[:, None]
    mean = weights @ across("mean")
    variance = weights @ (across("variance") + np.square(across("mean") - mean))
    log_fit = log_sum_exp(log_weights + across("log_fit"), axis=0)
    log_left_out = -log_sum_exp(log_weights - across("log_left_out"), axis=0)
    doubt = next((part.doubt for part in parts if part.doubt), None)
    if len(parts) < len(mixture._members):
        doubt = "a model has dropped out, and might return without one observation, so loo may be too low. Use waic."
    return Pointwise(parts[0].counts, mean, variance, log_fit, log_left_out, doubt)
