"""Search a long series or a fleet for its most surprising rows, without stopping at each.

Closed-form beliefs predict all their rows at once, which gives each observation's tail probability. Otherwise the log
evidence is a screen: a row adds to it the log of the density that was predicted for its data.
"""

import attrs
import numpy as np

from seqbayes.arrays import Array
from seqbayes.dist.base import Observed
from seqbayes.dist.counts import outcomes
from seqbayes.errors import SeqbayesError
from seqbayes.filters.protocol import Batch
from seqbayes.filters.steps import Steps
from seqbayes.likelihoods import Relation
from seqbayes.runner import engine
from seqbayes.runner.series import Series
from seqbayes.views.predictions import ends
from seqbayes.views.replay import AS_BEFORE

_MOST_SUSPECTS, MOST_FIRST_ROWS = 20, 3
_BLOCK = 2**17  # rows predicted at once, which bounds the working memory
_CHEAP_ROWS = 2000  # a belief with no closed form is run again only for this many rows


@attrs.frozen(eq=False)
class Search:
    rows: Array
    """Those that deserve a close look. There are none if the search would be dear."""
    tails: Array | None
    """If tail probabilities chose them: the least on each row that has an observation."""


def search(series: Series, log_evidence: Array | None) -> Search:
    tails = _log_tails(series) if isinstance(series.priors, Batch) else None
    if (scores := _gains(series, log_evidence) if tails is None else tails) is None:
        return Search(np.empty(0, int), None)
    observed = np.any([each.weights > 0 for each in series.steps.likelihoods], axis=0) & ~np.isnan(scores)
    # A vague prior makes every key's first row look odd, and those must not crowd out the others.
    first = np.zeros(len(scores), bool)
    first[series.starts[:-1]] = True
    rows = np.r_[_lowest(scores, observed & first, MOST_FIRST_ROWS), _lowest(scores, observed & ~first, _MOST_SUSPECTS)]
    return Search(np.sort(rows), None if tails is None else np.exp(tails[observed]))


def _lowest(scores: Array, among: Array, most: int) -> Array:
    rows = np.flatnonzero(among)
    return rows if len(rows) <= most else rows[np.argpartition(scores[rows], most)[:most]]


def _gains(series: Series, log_evidence: Array | None) -> Array | None:
    if log_evidence is None:
        if not isinstance(series.priors, Batch) and len(series.steps) > _CHEAP_ROWS:
            return None
        log_evidence = np.empty(len(series.steps))
        for piece in engine.follow(series, AS_BEFORE):
            log_evidence[np.asarray(piece.rows)] = piece.columns["log_evidence"]
    gains, firsts = np.diff(log_evidence, prepend=0.0), series.starts[:-1]
    gains[firsts] = log_evidence[firsts]
    return gains


def _log_tails(series: Series) -> Array | None:
    """The least log tail probability among each row's observations, if every row has a closed form."""
    assert isinstance(series.priors, Batch)
    steps, starts, scores = series.steps, series.starts, np.zeros(len(series.steps))
    carried: Batch | None = None  # the belief of a key that goes on from the block before
    for begin in range(0, len(steps), _BLOCK):
        stop = min(begin + _BLOCK, len(steps))
        first, last = np.searchsorted(starts, [begin, stop - 1], "right") - 1
        for keys in ([first], range(first + 1, last + 1)) if starts[first] < begin else (range(first, last + 1),):
            if not len(keys):
                continue
            cuts = np.clip(starts[keys[0] : keys[-1] + 2], begin, stop)
            priors = carried if carried and starts[keys[0]] < begin else series.priors.take(np.asarray(keys))
            block = steps.take(slice(int(cuts[0]), int(cuts[-1])))
            after, _ = priors.scan(block, cuts - cuts[0], latest=False)
            if len(after) < len(block):
                return None
            heads = cuts[:-1] - cuts[0]
            rest = np.delete(np.arange(len(block)), heads)
            for rows, before in ((heads, priors), (rest, after.take(rest - 1))):
                if len(rows):
                    if (tails := _against(before, block.take(rows))) is None:
                        return None
                    scores[cuts[0] + rows] = tails
            carried = after.take(np.array([len(block) - 1]))
    return scores


def _against(before: Batch, steps: Steps) -> Array | None:
    """`before` has the belief that meets each row."""
    moved, taken = before.scan(Steps(len(steps), steps.moves), np.arange(len(steps) + 1), latest=True)
    if not taken.all():
        return None
    scores = np.zeros(len(steps))
    for likelihood in steps.likelihoods:
        if not isinstance(likelihood, Observed):
            return None
        if not len(rows := np.flatnonzero(likelihood.weights)):
            continue
        observed = likelihood.take(rows)
        try:
            law = moved.take(rows).law(observed.distribution, observed.covariates)
        except SeqbayesError:
            return None
        if law is None:
            return None
        if labels := outcomes(observed.distribution):
            own = observed.log_under(law, Relation.EXACT, slice(None))
            others = (law.log_pdf(label) for label in labels)
            tails = np.log(sum(np.where(other <= own, np.exp(other), 0.0) for other in others))
        else:
            low, high = ends(observed.observations, whole=law.discrete)
            tails = np.log(2) + np.minimum(law.log_cdf(high), law.log_sf(law.just_below(low)))
        scores[rows] = np.fmin(scores[rows], tails)
    return scores
