"""Check a model against its data: set each observation beside what the belief predicted just before seeing it.

The surprise of a number is its two-sided tail probability. That of a label is the probability of all the labels that
were no likelier. A bound is given the benefit of the doubt: it is as surprising as its least surprising value.
"""

import math
from collections.abc import Iterator

import attrs
import numpy as np

from seqbayes.arrays import Array
from seqbayes.dist import Distribution
from seqbayes.dist.base import Observed
from seqbayes.dist.counts import outcomes
from seqbayes.errors import AccuracyWarning, SeqbayesError
from seqbayes.expr import Constant, Label, as_numbers, label_key, label_text, pick
from seqbayes.filters.particle.checks import Checked
from seqbayes.filters.protocol import Filter
from seqbayes.filters.steps import ALONE, Steps
from seqbayes.likelihoods import Observations, Relation
from seqbayes.marginals import Univariate
from seqbayes.marginals.univariate import Undefined
from seqbayes.runner.series import Series
from seqbayes.views.replay import Moment

_LEVELS = np.array([0.05, 0.5, 0.95])


@attrs.frozen
class Prediction:
    row: int
    sensor: int
    """The position of the update."""
    observed: str
    tail: float
    """The probability of an observation at least as surprising."""
    quantiles: tuple[float, ...] = ()
    """For a number: 5%, 50% and 95%."""
    chance: float = math.nan
    """For a label: its own probability."""
    expected: str = ""
    """For a label: the likeliest one."""


def predictions(series: Series, moment: Moment, warnings: list[AccuracyWarning]) -> Iterator[Prediction]:
    """One for each of the row's observations, except those that the belief cannot yet predict."""
    row, models = moment.row, series.steps.by_model
    for readings in zip(*(_readings(each, row) for each in models.values()), strict=False):
        sensor, observed = readings[0]
        if len({each.checksum() for _, each in readings}) > 1:  # rival models that read the row in different orders
            continue
        by_model = dict(zip(models, (_distribution(each) for _, each in readings), strict=True))
        try:
            predictive = moment.expecting.predictive(by_model.get(ALONE, by_model))  # type: ignore[arg-type]
            if isinstance(predictive, Undefined):
                continue
            labels = outcomes(observed.distribution)
            found = _of_label(predictive, observed, labels) if labels else _of_number(predictive, observed)
            warnings += predictive.take_warnings()
        except SeqbayesError:  # a row that the run skipped, or a belief with no predictive of this form
            continue
        if math.isfinite(found.tail):
            yield attrs.evolve(found, row=row, sensor=sensor)


def expected(
    steps: Steps, row: int, sensor: int, belief: Filter, levels: Array, warnings: list[AccuracyWarning]
) -> Array:
    """Quantiles of what a sensor would read on a row with no data; NaN if that cannot be said."""
    try:
        own = {model: each.likelihoods[sensor].take(slice(row, row + 1)) for model, each in steps.by_model.items()}
        by_model = {model: _distribution(each) for model, each in own.items() if isinstance(each, Observed)}
        predictive = belief.predictive(by_model.get(ALONE, by_model))  # type: ignore[arg-type]
        quantiles = predictive.quantile(levels)
    except (SeqbayesError, IndexError):  # a blank covariate, or a rival model with fewer updates
        return np.full(len(levels), np.nan)
    warnings += predictive.take_warnings()
    return quantiles


def ends(seen: Observations, *, whole: bool = False) -> tuple[Array, Array]:
    """The least and the greatest that each value can have been. If `whole`, "below 3" is "at most 2"."""
    y = np.where(seen.present, as_numbers(seen.values), np.nan)
    if (relations := seen.relations) is None:
        return y, y
    low = np.where(np.isin(relations, [Relation.BELOW, Relation.AT_MOST]), -np.inf, y)
    high = np.where(np.isin(relations, [Relation.ABOVE, Relation.AT_LEAST]), np.inf, y)
    if seen.uppers is not None:
        high = np.where(relations == Relation.BETWEEN, seen.uppers, high)
    if whole:
        low = np.where(relations == Relation.ABOVE, np.floor(low) + 1, np.ceil(low))
        high = np.where(relations == Relation.BELOW, np.ceil(high) - 1, np.floor(high))
    return low, high


def _readings(steps: Steps, row: int) -> list[tuple[int, Observed]]:
    taken = enumerate(each.take(slice(row, row + 1)) for each in steps.likelihoods)
    return [(sensor, each) for sensor, each in taken if isinstance(each, Observed) and not each.is_empty]


def _distribution(observed: Observed) -> Distribution:
    constants = {name: Constant(pick(values, (1,), 0)) for name, values in observed.covariates.items()}
    return observed.distribution.substitute(constants) if constants else observed.distribution


def _of_number(predictive: Univariate, observed: Observed) -> Prediction:
    whole = observed.distribution.discrete
    low, high = ends(observed.observations, whole=whole)
    under = predictive.tail(high, upper=False)[0] if high[0] < np.inf else 1.0
    over = predictive.tail(low - whole, upper=True)[0] if low[0] > -np.inf else 1.0
    tail = min(2 * float(np.minimum(under, over + (0 if whole else predictive.chance(low[0])))), 1.0)
    return Prediction(0, 0, observed.observations.describe(0), tail, tuple(predictive.quantile(_LEVELS).tolist()))


def _of_label(predictive: Univariate, observed: Observed, labels: tuple[Label, ...]) -> Prediction:
    # A label that is too rare for particles to resolve is a surprise whatever its exact probability.
    pmf = predictive.unchecked_pmf if isinstance(predictive, Checked) else predictive.pmf
    seen, chances = observed.observations, np.asarray(pmf(list(labels)))
    if seen.having(Relation.EXACT)[0]:
        fits = np.array([label_key(label) == label_key(pick(seen.values, (1,), 0)) for label in labels])
    else:
        (low, high), numbers = ends(seen, whole=True), np.array([as_numbers(label) for label in labels])
        fits = (numbers >= low) & (numbers <= high)
    tail = min(float(chances[chances <= chances[fits].max(initial=0) * (1 + 1e-9)].sum()), 1.0)
    text = label_text(labels[fits.argmax()]) if fits.sum() == 1 else seen.describe(0)
    return Prediction(0, 0, text, tail, (), float(chances[fits].sum()), label_text(labels[chances.argmax()]))
