"""The search for an objective's modes, in coordinates that have no bounds.

It starts from the best of many scattered points, and then from each that seems to lie under another mode. Of many rows
it uses a few, and only the last Newton steps see them all.
"""

import itertools
import math

import numpy as np

from seqbayes.arrays import Array
from seqbayes.inference.objective import Objective
from seqbayes.numerics.newton import Quadratic, maximise, peak_near

_MOST_STARTS = 6
_SECOND_LOOKS = 8
_ACROSS = 8  # starts along the range of a loose unknown
_SEARCH_ROWS = 2000  # enough to show where the modes are
_STRETCH_ROWS = 500  # about where a row's work passes the fixed cost of a call
_BORNE_OUT_SDS = 6.0  # further than chance moves a peak, even a skewed one
_HOPELESS_NATS = 20.0  # a plateau this far under the peak is slow to follow, and only sinks with more rows


def find_tops(objective: Objective) -> list[Quadratic]:
    """The top of each mode that can be found, highest first."""
    if not objective.axes:
        only = maximise(lambda _: objective.log_likelihood({})[None], np.empty(0))
        return [only] if only.height > -math.inf else []
    # A series cannot be sampled. Its first rows show where the modes are, if they have a peak that more rows bear out.
    # The rows grow by stages, since a peak may split as it sharpens: that of an unknown period does.
    tops: list[Quadratic] = []
    for stretch in *objective.stretches(_STRETCH_ROWS), objective:
        rough = [top for top in tops if top.is_peak or top.height > tops[0].height - _HOPELESS_NATS]
        tops = _refined(stretch, rough) if rough and rough[0].is_peak else []
        if not (tops and rough[0].sds_to(tops[0].point) < _BORNE_OUT_SDS):
            tops = _search(stretch)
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
    if tops and not tops[0].is_peak and objective.has_regimes:
        tops = _maxima(thinned, _partings(objective, tops[0].point, rng), tops[:1])
    if not tops or not tops[0].is_peak:  # look harder before refusing: this may be a plateau beside the true mode
        starts = np.concatenate([objective.scattered(rng) for _ in range(_SECOND_LOOKS)])
        mixed = np.where(rng.random(starts.shape) < 0.4, tops[0].point, starts) if tops else starts
        tops = _maxima(thinned, mixed, tops[:1])
    if peaks := [top for top in tops if top.is_peak]:
        tops = _ranked([*tops, *_maxima(thinned, _swaps(objective, peaks[0].point), peaks)])
    if tops and tops[0].is_peak and not objective.has_regimes:
        others = (maximise(thinned.height, start, tops) for start in _across_ranges(thinned, tops[0]))
        tops = _ranked([*tops, *(top for top in others if top.height > tops[0].height + 1)])
    if thinned is not objective:
        return (tops and _refined(objective, tops)) or _maxima(objective, starts, [])
    return tops


def _across_ranges(objective: Objective, top: Quadratic) -> Array:
    """Starts all along the range of each bounded unknown that the top leaves loose.

    A change point before the first row is such: nothing there leads toward the rows, among which it would matter.
    """
    starts = np.empty((0, len(top.point)))
    for k, (axis, sd) in enumerate(zip(objective.axes, np.linalg.norm(top.root, axis=0), strict=True)):
        if sd > 1 and math.isfinite(width := axis.high - axis.low):
            along = np.tile(top.point, (_ACROSS, 1))
            along[:, k] = axis.coordinate(axis.low + width * (np.arange(_ACROSS) + 0.5) / _ACROSS)
            starts = np.r_[starts, along[np.isfinite(objective.height(along))]]
    return starts


def _partings(objective: Objective, point: Array, rng: np.random.Generator) -> Array:
    """Starts beside a top at which one regime explains everything: the regimes nearly alike, and any probabilities."""
    ranges, shape = [(axis.low, axis.high) for axis in objective.axes], (256 * len(point), len(point))
    donors = {each: rng.choice([i for i, r in enumerate(ranges) if r == each], shape[0]) for each in ranges}
    alike = np.where(rng.random(shape) < 0.8, np.transpose([point[donors[each]] for each in ranges]), point)
    bounds, nudges = np.isfinite(ranges).sum(axis=1), rng.standard_normal(shape)
    units = np.where(bounds, 1.0, np.abs(alike) * 10 ** rng.uniform(-5, 0, (shape[0], 1)))
    return np.asarray(np.where(bounds == 2, nudges, alike + units * nudges / 2))


def _swaps(objective: Objective, point: Array) -> Array:
    """The point with each two unknowns of the same range exchanged: regimes that can swap names have a peak there."""
    ranges = [(axis.low, axis.high) for axis in objective.axes]
    pairs = [[i, j] for i, j in itertools.combinations(range(len(point)), 2) if ranges[i] == ranges[j]]
    swaps = np.tile(point, (len(pairs), 1))
    for swap, pair in zip(swaps, pairs, strict=True):
        swap[pair] = point[pair[::-1]]
    return swaps


def _refined(objective: Objective, rough: list[Quadratic]) -> list[Quadratic]:
    """The tops near those that some of the rows gave."""
    peaks = {guess: peak_near(objective.height, guess) for guess in rough}
    starts = np.array([guess.point for guess in rough])[[peak is None for peak in peaks.values()]]
    return _maxima(objective, starts, list(filter(None, peaks.values())))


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
        # A start from which some way to this top never leads down is under the same mode.
        for bent in (True, False)[not objective.scales.any() :]:
            way = _way(starts[left], tops[index].point, objective.scales & bent)
            profile = objective.height(way.reshape(-1, way.shape[-1])).reshape(way.shape[:2])
            profile = np.vstack([heights[left], profile, np.full(len(left), tops[index].height)])
            left = left[(profile[1:] < profile[:-1] - 1e-6).any(axis=0)]
    return _ranked(tops)


def _ranked(tops: list[Quadratic]) -> list[Quadratic]:
    """Between equals, prefer a true peak, and then the place nearer home: it shows best what is wrong."""
    return sorted(
        dict.fromkeys(tops), key=lambda top: -top.height - 1e-6 * top.is_peak + 1e-8 * np.log1p(np.abs(top.point).max())
    )


def _way(starts: Array, end: Array, scales: Array) -> Array:
    """Points between each start and the end. Logs of scales go straight in their squares, since variances trade off."""
    shares = np.array([0.2, 0.4, 0.6, 0.8])[:, None, None]
    bent = np.logaddexp(2 * starts + np.log1p(-shares), 2 * end + np.log(shares)) / 2
    return np.asarray(np.where(scales, bent, starts + shares * (end - starts)))
