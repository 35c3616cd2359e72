"""The most likely values of the unknowns, and the normal approximation around them.

It is the density in the unknowns' own coordinates that is maximised, with no Jacobian.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, cast

import attrs
import numpy as np
from numpy.typing import ArrayLike

from seqbayes.arrays import Array, quiet
from seqbayes.beliefs.arguments import as_list, read_priors
from seqbayes.beliefs.belief import AnyTransition, belief_of
from seqbayes.beliefs.exact import Gaussian
from seqbayes.dist import Distribution
from seqbayes.dist.normal import LOG_ROOT_TWO_PI
from seqbayes.errors import (
    AccuracyWarning,
    DataError,
    ImpossibleObservationError,
    ModelError,
    raise_warnings,
    shorten,
    suggest,
)
from seqbayes.filters.exact.kalman.filter import KalmanBatch, KalmanFilter
from seqbayes.filters.nested.inner import Inner
from seqbayes.filters.nested.likelihoods import Integrated
from seqbayes.filters.nested.past import Past
from seqbayes.filters.nested.split import Split
from seqbayes.filters.steps import Steps
from seqbayes.inference.bounds import Pin, pin_to_bounds
from seqbayes.inference.integrating import refuse_moves, refuse_undetermined, split_for_fit
from seqbayes.inference.modes import find_tops
from seqbayes.inference.objective import Objective, check_maximum
from seqbayes.inference.schedule import Schedule
from seqbayes.likelihoods import Likelihood, LogLikelihood
from seqbayes.numerics.lattice import Transform
from seqbayes.numerics.newton import Quadratic, maximise
from seqbayes.transitions import Process

_RIVAL_NATS = 3.0  # a second peak this near the first holds a share of the probability that matters
_NEARBY_SDS = 10.0  # a prior that moves the peak further than this is in conflict with the data
_ONLY_LOCAL = (
    "this is only a local maximum: far from it, a prior makes the posterior rise without end. "
    'Use method="mle", or fit the log of a scale with a Flat prior.'
)


@attrs.frozen(eq=False)
class Fit:
    """What `fit` found."""

    values: dict[str, float]
    log_likelihood: float
    aic: float
    bic: float
    """NaN with a `LogLikelihood`, which does not say how many observations it stands for."""
    laplace: Gaussian
    """The normal approximation at the maximum, as a belief that can go on being updated.

    Its `log_evidence` is Laplace's estimate. That is NaN for "mle", with improper priors and on a bound.
    """


def fit(
    priors: Mapping[str, Distribution | Process],
    observed: Likelihood | Sequence[Likelihood],
    method: str = "map",
    transition: AnyTransition | Mapping[Any, Any] | None = None,
    times: ArrayLike | None = None,
) -> Fit:
    """The mode of the posterior ("map"), or of the likelihood ("mle"), for which the priors give only the ranges.

    `transition` and `times` are as in `run`. The continuous unknowns that never move are fitted. The others are
    integrated out under their priors, so they must be linear-Gaussian, or one that is discrete.

    >>> from seqbayes import dist
    >>> best = fit({"p": dist.Beta(a=1, b=1)}, dist.Binomial(n=100, p="p").observe(30))
    >>> round(best.values["p"], 6), round(best.laplace.sd(), 4)
    (0.3, 0.0458)
    """
    written = read_priors(priors)
    if method not in ("map", "mle"):
        raise ModelError(f'there is no method "{shorten(method)}". {suggest(method, ["map", "mle"])}')
    sensors = read_observed(observed, tuple(written))
    if transition is None and times is None:  # no row need meet another, so their numbers may differ
        split = split_for_fit(written, series := list(map(Steps.of_step, sensors)))
    else:
        with (schedule := Schedule.read(sensors, times)).placing_errors():
            split = split_for_fit(written, series := [schedule.steps(sensors, transition, tuple(written))])
    for name in (name for name in split.outer if isinstance(priors.get(name), Process)):
        raise ModelError(f'"{name}" is a process, but does not move. Give it in transition= as well as in the priors.')
    best = best_fit(split, series, method, found := list[AccuracyWarning]())
    raise_warnings(found)
    return best


@quiet
def best_fit(
    split: Split, series: Sequence[Steps], method: str, warnings: list[AccuracyWarning], fleet: Likelihood | None = None
) -> Fit:
    """If the rows are those of many keys, `fleet` is their likelihood."""
    observed = read_observed([each for steps in series for each in steps.likelihoods], tuple(split.priors))
    inner = Inner(split, functools.reduce(Past.add, series, Past()))
    likelihoods = [fleet or Integrated(inner)] if split.inner else observed
    objective = Objective.of(split.priors_of(split.outer), likelihoods, with_priors=method == "map")
    if not (tops := find_tops(objective)):
        if not fleet:
            refuse_moves(inner, objective.typical())
        raise ImpossibleObservationError(
            "the observations are impossible at every value of the unknowns that was tried. "
            "Check them, and the ranges of the priors."
        )
    free, top, pins = _highest(objective, tops, warnings)
    at, bounds = free.values(top.point[None]), {pin.name: pin.bound for pin in pins}
    values = {name: float(bounds.get(name, at[name][0])) for name in split.outer}
    if not fleet:
        refuse_undetermined(inner, at)
    warnings += map(AccuracyWarning, objective.rounding_warnings(values))
    log_likelihood, size = free.log_likelihood(at).item(), len(values)
    # A function may stand for any number of observations.
    count = sum(math.nan if isinstance(each, LogLikelihood) else float(each.weights.sum()) for each in observed)
    has_evidence = method == "map" and not pins and all(prior.proper for prior in split.priors.values())
    normal = _laplace(values, free.axes, top, pins, has_evidence)
    laplace = cast(Gaussian, belief_of(normal, sum(each.checksum() for each in observed)))
    deviance = -2 * log_likelihood
    return Fit(values, log_likelihood, deviance + 2 * size, deviance + size * math.log(count), laplace)


def read_observed(observed: Any, unknowns: tuple[str, ...]) -> list[Likelihood]:
    """One likelihood or a list of them, checked, without those that hold no observation."""
    likelihoods = as_list(observed)
    for each in likelihoods:
        if not isinstance(each, Likelihood):
            raise ModelError(f"{shorten(repr(each))} is not a likelihood. Give distribution.observe(values).")
        each.check(unknowns)
        each.refuse_impossible()
    if all(each.is_empty for each in likelihoods):
        raise DataError("there are no observations, or all of them are blank. Give at least one value.")
    return [each for each in likelihoods if not each.is_empty]


def _highest(
    objective: Objective, tops: list[Quadratic], warnings: list[AccuracyWarning]
) -> tuple[Objective, Quadratic, list[Pin]]:
    best, *others = tops
    free, top, pins = pin_to_bounds(objective, best)
    try:
        warnings += check_maximum(free, top) if free.axes else []
    except ModelError:
        for message in objective.rounding_warnings(objective.values(best.point)):
            raise ModelError(f"{objective.what} has no smooth maximum: {message}") from None
        if (peak := _peak_of_the_data(objective)) is None:
            raise
        warnings.append(AccuracyWarning(_ONLY_LOCAL))
        return objective, peak, []
    warnings += [_on_bounds(objective, pins)] if pins else []
    warnings += _other_peak(objective, best, others, pinned=bool(pins))
    return free, top, pins


def _peak_of_the_data(objective: Objective) -> Quadratic | None:
    """The posterior's peak beside the likelihood's. `LogFlat` on a scale can rise without end far from it."""
    if not objective.with_priors:
        return None
    likelihood = attrs.evolve(objective, with_priors=False)
    if not likelihood.is_summit(start := find_tops(likelihood)[0]):
        return None
    radius = _NEARBY_SDS * np.linalg.norm(start.root, axis=0)

    def nearby(points: Array) -> Array:
        return np.where((np.abs(points - start.point) < radius).all(axis=1), objective.height(points), -np.inf)

    return peak if objective.is_summit(peak := maximise(nearby, start.point)) else None


def _on_bounds(objective: Objective, pins: list[Pin]) -> AccuracyWarning:
    where = ", ".join(f"{pin.name} = {pin.bound:.6g}" for pin in pins)
    return AccuracyWarning(
        f"{objective.what} is highest on a bound, at {where}, where the normal approximation and its sds do not hold. "
        f"Take intervals from {objective.belief}."
    )


def _other_peak(
    objective: Objective, best: Quadratic, others: list[Quadratic], *, pinned: bool
) -> list[AccuracyWarning]:
    for other in others:
        if other.height > best.height - _RIVAL_NATS and other.is_peak and (pinned or best.sds_to(other.point) > 1):
            where = ", ".join(f"{name} = {value:.6g}" for name, value in objective.values(other.point).items())
            remedy = f"A fit describes one; {objective.belief} holds both."
            return [AccuracyWarning(f"there is another peak about as high, at {where}. {remedy}")]
    return []


def _laplace(
    values: dict[str, float], axes: Sequence[Transform], top: Quadratic, pins: list[Pin], has_evidence: bool
) -> KalmanFilter:
    """At a maximum the slope is zero, so the curvature changes coordinates by the stretch alone."""
    stretches = np.exp([axis.log_stretch(u) for axis, u in zip(axes, top.point, strict=True)])
    names, means = tuple(values), np.array(list(values.values()))
    widths, free = {pin.name: pin.width for pin in pins}, [names.index(axis.name) for axis in axes]
    root = np.diag([widths.get(name, 0.0) for name in names])
    root[np.ix_(free, free)] = top.root * stretches
    lower = np.linalg.qr(root).R.T  # never form the covariance: it would square the rounding
    sds = np.diag(lower)
    normal = KalmanBatch.from_factors(names, means[:, None], sds[:, None] ** 2, lower / sds)[0]
    log_evidence = top.height + float(np.sum(np.log(np.abs(sds)) + LOG_ROOT_TWO_PI))
    return attrs.evolve(normal, log_evidence=log_evidence if has_evidence else math.nan)
