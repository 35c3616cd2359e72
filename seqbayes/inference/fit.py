"""The most likely values of the unknowns, and the normal approximation around them.

The search runs in coordinates that have no bounds, but maximises the density in the unknowns' own coordinates, with no
Jacobian. It starts from the best of many scattered points, and then from each that seems to lie under another mode.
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
from seqbayes.inference.integrating import split_for_fit
from seqbayes.inference.objective import Objective, check_maximum
from seqbayes.inference.schedule import Schedule
from seqbayes.likelihoods import Likelihood, LogLikelihood
from seqbayes.numerics.lattice import Transform
from seqbayes.numerics.newton import Quadratic, maximise, peak_near
from seqbayes.transitions import Process

_MOST_STARTS = 6
_SECOND_LOOKS = 8
_WAYPOINTS = np.linspace(0, 1, 6)[1:-1, None]
_SEARCH_ROWS = 2000  # enough to show where the modes are; only the last searches see every row
_STRETCH_ROWS = 500  # about where a row's work passes the fixed cost of a call
_BORNE_OUT_SDS = 6.0  # further than chance moves a peak, even a skewed one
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
def best_fit(split: Split, series: Sequence[Steps], method: str, warnings: list[AccuracyWarning]) -> Fit:
    observed = read_observed([each for steps in series for each in steps.likelihoods], tuple(split.priors))
    likelihoods = [Integrated(Inner(split, functools.reduce(Past.add, series, Past())))] if split.inner else observed
    objective = Objective.of(split.priors_of(split.outer), likelihoods, with_priors=method == "map")
    free, top, pins = _highest(objective, warnings)
    at, bounds = free.values(top.point[None]), {pin.name: pin.bound for pin in pins}
    values = {name: float(bounds.get(name, at[name][0])) for name in split.outer}
    rounded = (each.rounding_warning(values, np.ones(1)) for each in likelihoods)
    warnings += [AccuracyWarning(message) for message in rounded if message]
    log_likelihood, size = float(free.log_likelihood(at)[0]), len(values)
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


def _highest(objective: Objective, warnings: list[AccuracyWarning]) -> tuple[Objective, Quadratic, list[Pin]]:
    best, *others = _tops(objective)
    free, top, pins = pin_to_bounds(objective, best)
    try:
        warnings += check_maximum(free, top) if free.axes else []
    except ModelError:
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
    if not likelihood.is_summit(start := _tops(likelihood)[0]):
        return None
    radius = _NEARBY_SDS * np.linalg.norm(start.root, axis=0)

    def nearby(points: Array) -> Array:
        return np.where((np.abs(points - start.point) < radius).all(axis=1), objective.height(points), -np.inf)

    return peak if objective.is_summit(peak := maximise(nearby, start.point)) else None


def _tops(objective: Objective) -> list[Quadratic]:
    """The top of each mode that can be found, highest first."""
    # A series cannot be sampled. Its first rows show where the modes are, if they have a peak that the rest bear out.
    for stretch in objective.stretches(_STRETCH_ROWS):
        if (rough := _search(stretch)) and rough[0].is_peak:
            tops = _refined(objective, rough)
            if tops and rough[0].sds_to(tops[0].point) < _BORNE_OUT_SDS:
                return tops
    if not (tops := _search(objective)):
        raise ImpossibleObservationError(
            "the observations are impossible at every value of the unknowns that was tried. "
            "Check them, and the ranges of the priors."
        )
    return tops


def _search(objective: Objective) -> list[Quadratic]:
    rng = np.random.default_rng(0)
    thinned = objective.thinned(_SEARCH_ROWS, rng)
    starts = objective.scattered(rng)
    tops = _maxima(thinned, starts, [])
    if tops:  # vague priors say nothing of where other modes may be, but the first one's breadth does
        size = len(objective.axes)
        reach = rng.standard_normal((128 * size, size)) * 10 ** rng.uniform(0.5, 3.5, (128 * size, 1))
        tops = _maxima(thinned, np.r_[tops[0].point + reach @ tops[0].root, -tops[0].point[None]], tops)
    if not tops or not tops[0].is_peak:  # look harder before refusing: this may be a plateau beside the true mode
        starts = np.concatenate([objective.scattered(rng) for _ in range(_SECOND_LOOKS)])
        mixed = np.where(rng.random(starts.shape) < 0.4, tops[0].point, starts) if tops else starts
        tops = _maxima(thinned, mixed, tops[:1])
    if thinned is not objective:
        return (tops and _refined(objective, tops)) or _maxima(objective, starts, [])
    return tops


def _refined(objective: Objective, rough: list[Quadratic]) -> list[Quadratic]:
    """The tops near those that some of the rows gave."""
    best, starts = peak_near(objective.height, rough[0]), np.array([top.point for top in rough])
    return _maxima(objective, starts[1:], [best]) if best else _maxima(objective, starts, [])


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


def _maxima(objective: Objective, starts: Array, known: list[Quadratic]) -> list[Quadratic]:
    """The known tops and those of the other modes that the starts lie under, highest first."""
    heights = objective.height(starts)
    left, tops = np.argsort(-heights)[: min(np.isfinite(heights).sum(), 32 * starts.shape[1])], list(known)
    for index in range(_MOST_STARTS):
        if index == len(tops):
            if not len(left) or sum(not top.is_peak for top in tops) > _MOST_STARTS // 2:
                break
            tops.append(maximise(objective.height, starts[left[0]], tops))
            left = left[1:]
        # A start from which some way to this top never leads down is under the same mode. A way that is straight in
        # the unknowns' own coordinates gets off the plateau beside a bound at once.
        for between in objective.between, _between:
            way = between(starts[left], tops[index].point, _WAYPOINTS)
            profile = objective.height(way.reshape(-1, way.shape[-1])).reshape(way.shape[:2])
            profile = np.vstack([heights[left], profile, np.full(len(left), tops[index].height)])
            left = left[(profile[1:] < profile[:-1] - 1e-6).any(axis=0)]
    # Between equals, prefer a true peak, and then the place nearer home: it shows best what is wrong.
    return sorted(
        dict.fromkeys(tops), key=lambda top: -top.height - 1e-6 * top.is_peak + 1e-8 * np.log1p(np.abs(top.point).max())
    )


def _between(starts: Array, end: Array, shares: Array) -> Array:
    return np.asarray(starts + shares[..., None] * (end - starts))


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
