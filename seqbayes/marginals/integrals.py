"""Means and probabilities over a joint density. The expression's own tree says where its jumps and kinks can be."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from seqbayes.arrays import Array, Numbers, dot, quiet
from seqbayes.errors import AccuracyWarning, Answer, ModelError
from seqbayes.expr import (
    Call,
    Constant,
    Expr,
    Labels,
    Name,
    Scope,
    as_affine,
    as_labels,
    call,
    evaluate,
    evaluate_numbers,
    explain_nan,
)
from seqbayes.expr.tree import COMPARISONS, CONDITIONS
from seqbayes.marginals import thresholds
from seqbayes.marginals.conditions import hidden_mass
from seqbayes.marginals.densities import Density
from seqbayes.marginals.points import of_points, pooled_moments
from seqbayes.marginals.segments import Function, Segments, lay_lines, quartic
from seqbayes.marginals.thresholds import ERROR_PER_BEND, INSET, MOMENT_ACCURACY, NEGLIGIBLE, NO_POLE, SETTLED, STRAIGHT
from seqbayes.marginals.univariate import Univariate

ROUGH = "this quantity has too fine a pattern to be worked out to the usual accuracy. Check it with belief.sample."
EDGE = (
    "comes partly from tails beyond the grid's reach, and may be far off or infinite. Use the median and an interval."
)

T = TypeVar("T")


def function_of(expr: Expr) -> Function:
    return functools.partial(evaluate_numbers, expr)


def switches(expr: Expr) -> Iterator[Expr]:
    """The expressions at whose zeros this one may jump, bend sharply or blow up: the inner ones first."""
    if not (isinstance(expr, Call) and expr.names):
        return
    for argument in expr.arguments:
        yield from switches(argument)
    found: Sequence[Expr] = ()
    if expr.function in (*COMPARISONS, "min", "max"):
        found = [call("-", a, b) for a, b in itertools.combinations(expr.arguments, 2)]
    elif expr.function in ("abs", "sqrt", "log", "log10", "**"):
        found = expr.arguments[:1]
    elif expr.function == "/":
        found = expr.arguments[1:]
    yield from (switch for switch in found if switch.names)


def phases(expr: Expr) -> Iterator[Expr]:
    """The arguments of sines and cosines."""
    if isinstance(expr, Call) and expr.names:
        for argument in expr.arguments:
            yield from phases(argument)
        if expr.function in ("sin", "cos"):
            yield expr.arguments[0]


def is_stepwise(expr: Expr) -> bool:
    """Whether the expression takes only a few values, whatever the unknowns are."""
    if not isinstance(expr, Call):
        return not expr.names
    if expr.function in (*COMPARISONS, "and", "or", "not"):
        return True
    passed_on = {"if": expr.arguments[1:], "lookup": expr.arguments[:1]}.get(expr.function, expr.arguments)
    return all(map(is_stepwise, passed_on))


def refuse_nan(joint: Density, expr: Expr) -> None:
    blank = np.broadcast_to(np.isnan(evaluate_numbers(expr, joint.points)), joint.mass.shape)
    if joint.mass[blank].sum() > NEGLIGIBLE:
        worst = np.unravel_index(np.argmax(joint.mass * blank), blank.shape)
        point = {name: np.broadcast_to(value, blank.shape)[worst] for name, value in joint.points.items()}
        raise ModelError(explain_nan(expr, point))


class LineQuadrature:
    """Ever more lines over a joint density, cut so that some expressions are smooth on each segment.

    The lines cross the contours of a guide, which can be made monotone on each segment too. What cannot be
    integrated well enough is noted in `warnings`.
    """

    def __init__(
        self,
        joint: Density,
        exprs: Sequence[Expr],
        warnings: list[AccuracyWarning],
        guide: Function | None = None,
        *,
        monotone: bool = False,
        most: int = thresholds.MOST_SEGMENTS,
    ) -> None:
        self.joint, self._guide, self._monotone, self._most = joint, guide, monotone, most
        self._names = frozenset[str]().union(*(expr.names for expr in exprs))
        self._switches = list(dict.fromkeys(switch for expr in exprs for switch in switches(expr)))
        self._made: dict[int, Segments] = {}
        self._phases = list(dict.fromkeys(phase for expr in exprs for phase in phases(expr)))
        self._turned = self._waves_unresolved = False
        self.warnings = warnings

    @functools.cached_property
    def crossed(self) -> list[Expr]:
        """The switches that change sign between cells."""
        live = self.joint.live
        return [switch for switch, sign in self._signs() if (live & (sign <= 0)).any() and (live & (sign >= 0)).any()]

    def _signs(self) -> Iterator[tuple[Expr, Array]]:
        for switch in self._switches:
            yield switch, np.broadcast_to(np.sign(evaluate_numbers(switch, self.joint.points)), self.joint.mass.shape)

    @property
    def needed(self) -> bool:
        """Whether a sum over cells could be wrong with no sign of it. A wave may keep step with the cells."""
        return bool(self._phases or self.crossed)

    @functools.cached_property
    def _ways(self) -> list[Callable[[], Segments]]:
        functions = [*map(function_of, self.crossed or self._switches[-1:]), *([self._guide] if self._guide else [])]
        ways = list(lay_lines(self.joint, functions, self._most))
        if len(ways) > 1 and len(self._names) > 1:
            # A corner or a turn can hide a small region between two lines, which no comparison of lines would show.
            sides = (
                min(self.joint.mass[sign <= 0].sum(), self.joint.mass[sign >= 0].sum()) for _, sign in self._signs()
            )
            cornered = sum(side > NEGLIGIBLE for side in sides) + self._monotone > 1
            if not cornered:
                self._made[0] = self._cut(ways[0]())
            if cornered or self._turned:
                self._made.clear()
                return ways[min(2, len(ways) - 1) :]
        return ways

    def _cut(self, segments: Segments) -> Segments:
        for phase in self._phases:
            segments = self._split_waves(segments, function_of(phase))
        for switch in self._switches:
            if len(switch.names) > 1 or as_affine(switch, tuple(switch.names)) is None:
                segments = self._cut_at_turns(segments, function_of(switch))
            segments = segments.cut_at_zeros(function_of(switch))
        return self._cut_at_turns(segments, self._guide) if self._guide and self._monotone else segments

    @quiet
    def _split_waves(self, segments: Segments, phase: Function) -> Segments:
        """A radian to a segment, since only one turn can be found in each."""
        radians = np.nan_to_num(np.ptp(segments.trace(phase), axis=0)).clip(1, self._most)
        parts = np.where(segments.mass > 1e-15 * segments.mass.sum(), np.ceil(radians), 1).astype(int)
        if parts.sum() > len(segments) + self._most / 4:
            self._waves_unresolved = True
            return segments
        return segments.split(parts)

    def _cut_at_turns(self, segments: Segments, function: Function) -> Segments:
        cut = segments.cut_at_turns(function)
        if len(cut) > len(segments) and not self._turned:
            turns = cut.take(np.arange(len(segments), len(cut)))
            highest = self.joint.log_density(turns.index(turns.low)).max()
            self._turned = bool(highest > math.log(1e-4 * self.joint.mass.max()))
        return cut

    def __len__(self) -> int:
        return len(self._ways)

    def __getitem__(self, level: int) -> Segments:
        way = self._ways[level]
        if level not in self._made:
            self._made[level] = self._cut(way())
        if self._waves_unresolved:  # for every answer that uses the lines, not only the one that made them
            self.warnings.append(AccuracyWarning(ROUGH))
        return self._made[level]

    def settle(self, attempt: Callable[[int], tuple[T, float]]) -> T:
        """The first level's attempt whose groups of lines agree, or else the last."""
        for level in range(len(self)):
            result, disagreement = attempt(level)
            if disagreement <= SETTLED:
                return result
        if disagreement > thresholds.TOO_ROUGH:
            self.warnings.append(AccuracyWarning(ROUGH))
        return result


def relative_disagreement(deviations: Numbers, chances: Numbers, share: float = thresholds.SETTLED_SHARE) -> float:
    """On the scale of `SETTLED`, for probabilities too small to show otherwise. It never calls for a warning."""
    return SETTLED * min(float(np.max(deviations / (share * np.maximum(chances, thresholds.TINY)))), 2)


@quiet
def pool(sums: Array, totals: Array) -> tuple[Array, Array]:
    """The ratios over all groups, which are in rows, and how far any one group strays from each."""
    pooled = sums.sum(axis=0) / totals.sum()
    return pooled, np.fmax.reduce(np.abs(sums / totals - pooled), axis=0, initial=0)


@quiet
def straighten(
    quadrature: LineQuadrature, level: int, function: Function, *, for_mean: bool = False
) -> tuple[Segments, Array]:
    """A level's segments, cut short enough for a quartic to follow the function, and its trace on them.

    A quantile needs each quartic to be faithful on its own scale; a mean, only on the scale of the whole spread.
    """
    segments = quadrature[level]
    trace, mass, spare = segments.trace(function), segments.mass, 2 * len(segments) + 4000
    floor = for_mean * NO_POLE * mass.max()  # closing in on a remote pole would let it swamp a moment
    total, sound = mass.sum(), np.isfinite(trace[2])
    spread = mass[sound] @ np.abs(trace[2, sound] - trace[2, np.argmax(mass * sound)]) / total
    for rounds_left in range(8, -1, -1):
        third, fourth = quartic(trace)[3:]
        bend = np.maximum(np.abs(fourth), np.abs(third + 2 * fourth) / 5)  # the odd part counts too, from the middle
        bend -= 1e-12 * np.abs(trace[2])  # what rounding alone could cause
        rise = np.abs(trace[4] - trace[0])
        rows = np.flatnonzero((bend > STRAIGHT * rise) & (mass > floor))
        errors = ERROR_PER_BEND * bend[rows]
        errors = mass[rows] / total * (errors / spread if for_mean else np.fmin(errors / rise[rows], 1))
        rows = rows[np.argsort(-errors)[: min(np.count_nonzero(errors > (1e-9 if for_mean else 1e-30)), spare // 6)]]
        if not (len(rows) and rounds_left):
            break
        parts = np.ones(len(segments), int)
        parts[rows] = 4
        segments, new = segments.split(parts), np.repeat(parts > 1, parts)
        trace, mass, fresh = np.repeat(trace, parts, axis=1), np.repeat(mass, parts), segments.take(new)
        trace[:, new], mass[new] = fresh.trace(function), fresh.mass
        spare -= 3 * len(rows)
    if errors.sum() > SETTLED:
        quadrature.warnings.append(AccuracyWarning(ROUGH))
    return segments, trace


class StepChances(NamedTuple):
    """The values of an expression that takes only a few. Those of a condition are always 0 and 1."""

    labels: Labels
    chances: Array
    errors: Array
    warnings: list[AccuracyWarning]


def event_of(expr: Expr, value: float | str) -> Expr:
    """The condition that an expression has this value."""
    if isinstance(expr, Call) and expr.function in CONDITIONS:
        return expr if value else call("not", expr)
    return call("==", expr, Constant(value))


def chances_of_steps(
    joint: Density, expr: Expr, share: float = thresholds.TAIL_SHARE, *, rare: bool = False
) -> StepChances:
    """On ever more lines, until each chance seems right to this share of itself.

    A `rare` condition is checked as a small chance is, even if this density has been made to favour it.
    """
    quadrature = LineQuadrature(joint, [expr], [])
    of_condition = isinstance(expr, Call) and expr.function in CONDITIONS

    def attempt(level: int) -> tuple[StepChances, float]:
        segments = quadrature[level]
        values = evaluate(expr, joint.values(segments.index(segments.at(0.5))))
        labels = Labels(np.nan_to_num(values, nan=-1).astype(int), (0.0, 1.0)) if of_condition else as_labels(values)
        codes, count = np.broadcast_to(labels.codes, len(segments)) + 1, len(labels.levels)
        totals = np.bincount(codes, segments.mass)
        # Gauss's rule falls short on a steep slope: in a tail, or across a ridge that is thinner than a segment.
        are_long = rare or np.max(segments.high - segments.low, initial=0) * joint.sharpness > 1
        steep = are_long | (totals < thresholds.SMALL * totals.sum())[codes]
        if (parts := segments.parts_for_tail(steep & (segments.mass > 1e-7 * totals[codes]))).max(initial=1) > 1:
            segments, codes = segments.split(parts), np.repeat(codes, parts)
        sums = segments.by_group(segments.mass, codes, count + 1)
        chances, deviations = pool(sums, sums.sum(axis=1, keepdims=True))
        if chances[0] > NEGLIGIBLE:  # between cells, a little may lie beyond the edge of the support
            refuse_nan(joint, expr)
        errors = deviations / 3
        for code in range(1, count + 1) if joint.mass.ndim > 1 else ():  # one line meets everything
            value = labels.levels[code - 1]
            if chances[code] < thresholds.SMALL or (rare and value):
                errors[code] = max(errors[code], _between_lines(segments, codes == code, event_of(expr, value)))
        found = StepChances(Labels(np.arange(count), labels.levels), chances[1:], errors[1:], warnings)
        return found, max(deviations.max(), relative_disagreement(errors[1:], chances[1:], share / 2))

    warnings = quadrature.warnings
    return quadrature.settle(attempt)


def _between_lines(segments: Segments, inside: Array, event: Expr) -> float:
    """How much of an event the lines may misjudge, whether or not their groups agree.

    Each separate region counts on its own, or one that many lines meet would vouch for one that few meet, or none.
    """
    from scipy import ndimage

    joint, met = segments.joint, segments.take(inside)
    cells = np.ravel_multi_index(np.rint(met.index(met.at(0.5))).astype(int), joint.mass.shape, "clip")
    near = np.zeros(joint.mass.shape, bool)
    near.flat[cells] = True
    reach = math.ceil(np.max(segments.high - segments.low))  # no two lines are further apart than a segment is long
    regions, count = ndimage.label(ndimage.maximum_filter(near, 1 + 2 * reach))
    region = regions.flat[cells]
    lines = np.bincount(np.unique(met.line * (count + 1) + region) % (count + 1))[region]
    doubts = np.where(lines < thresholds.FEWEST_LINES[near.ndim], 1, lines**thresholds.EDGE_POWER)
    return float(dot(segments.mass[inside], doubts) / segments.mass.sum() + hidden_mass(joint, event, regions == 0))


def stepwise(joint: Density, expr: Expr) -> Univariate:
    """The distribution of an expression that takes only a few values, such as a condition."""
    if not expr.names:
        return of_points(evaluate(expr, {}), np.ones(1), True)
    steps = chances_of_steps(joint, expr)
    return of_points(steps.labels, steps.chances, True).with_warnings(steps.warnings)


Conditional = Callable[[Scope], tuple[Numbers, Numbers]]
"""The mean and the variance of a quantity, given the unknowns."""


@quiet
def moments(quadrature: LineQuadrature, conditional: Conditional, *, plain: bool = False) -> tuple[Answer, Answer]:
    """The mean and the variance, each with all the warnings of its integral. A plain quantity needs only the cells."""
    joint, rough = quadrature.joint, quadrature.warnings
    means, variances, mass = np.broadcast_arrays(*conditional(joint.points), joint.mass)
    mean, var, disagreement = _pooled(mass, means, variances, None if plain else joint.classes)
    poles = _poles(quadrature[0], lambda scope: conditional(scope)[0]) if quadrature.crossed else (0.0, 0.0)
    if poles[0] != 0:
        return Answer(poles[0], rough), Answer(poles[1], rough)
    if quadrature.needed or disagreement > SETTLED:

        def attempt(level: int) -> tuple[tuple[float, float], float]:
            segments = straighten(quadrature, level, lambda scope: conditional(scope)[0], for_mean=True)[0]
            found = conditional(joint.values(segments.index(segments.nodes)))
            mean, var, disagreement = _pooled(segments.weights, *found, segments.groups)
            return (mean, var), disagreement

        mean, var = quadrature.settle(attempt)
    var += poles[1]
    if not math.isfinite(mean):
        return Answer(mean, rough), Answer(var, rough)
    # The edges are judged from a typical value, since they may have dragged the mean far away.
    typical = means.flat[np.argmax(mass * np.isfinite(means))]
    misses = np.where((mass > 0) & ~np.isnan(means), means - typical, 0.0)
    if quadrature.crossed:  # a cell may sit exactly on a mild singularity
        misses[np.isinf(misses) & (mass > thresholds.UNSEEN)] = 0
    lacks_mean = joint.beyond(mass * np.abs(misses))
    lacks_var = joint.beyond(np.square(np.sqrt(mass) * misses) + np.where(mass > 0, mass * np.fmax(variances, 0), 0.0))
    if math.isinf(lacks_mean):
        up, down = (math.isinf(joint.beyond(mass * np.maximum(side * misses, 0))) for side in (1, -1))
        return Answer(math.nan if up == down else math.inf if up else -math.inf, rough), Answer(math.inf, rough)
    # Where the variance is itself uncertain, it is no yardstick for the mean.
    mean_miss = float(np.nansum(np.where(np.isinf(misses), 0, mass * np.abs(misses))))
    scale = math.sqrt(var) if lacks_var < var < math.inf else 10 * mean_miss
    of_mean = [AccuracyWarning(f"the mean {EDGE}")] if lacks_mean > MOMENT_ACCURACY * scale else []
    of_var = [AccuracyWarning(f"the sd {EDGE}")] if 2 * MOMENT_ACCURACY * var < lacks_var < math.inf else []
    return Answer(mean, rough + of_mean), Answer(math.inf if math.isinf(lacks_var) else var, rough + of_var)


def _pooled(weights: Array, means: Numbers, variances: Numbers, groups: Array | None) -> tuple[float, float, float]:
    """The mean and the variance, and how far interleaved groups of the points disagree on them, in sds."""
    means, variances, weights = np.broadcast_arrays(means, variances, weights)
    share = weights / weights.sum()
    undefined = np.isnan(means) & (variances == 0)
    kept = (share > 0) & (np.isfinite(means) & np.isfinite(variances) | (share > thresholds.UNSEEN)) & ~undefined
    means, variances, share = means[kept], variances[kept], share[kept] / share[kept].sum()
    mean, var = pooled_moments(share, means, variances)
    if groups is None or not 0 < var < math.inf:
        return mean, var, 0.0
    groups, z = np.broadcast_to(groups, kept.shape)[kept], (means - mean) / math.sqrt(var)
    sums = [np.bincount(groups, terms) for terms in (share * z, (share * z * z + share * variances / var) / 2)]
    return mean, var, float(pool(np.transpose(sums), np.bincount(groups, share)[:, None])[1].max())


def _poles(segments: Segments, function: Function) -> tuple[float, float]:
    """What poles add to the two moments: nothing, or an infinity. Near one, the function grows as a power."""
    trace, length = segments.trace(function), segments.high - segments.low
    ends = trace[[0, 4]]
    power = np.log(np.abs(ends) / np.abs(trace[1:4]).max(axis=0)) / np.log(0.1 * length / INSET)
    power[:, (length < 1e-3) | ~trace[1:4].any(axis=0)] = 0
    nearby = segments.mass / length / segments.mass.sum()
    if ((steep := power > thresholds.NO_MEAN_POWER) @ nearby).sum() > NO_POLE:
        return float(np.sum(np.sign(ends[steep]) * np.inf)), math.inf
    return 0.0, math.inf if ((power > thresholds.NO_VARIANCE_POWER) @ nearby).sum() > NO_POLE else 0.0


def is_plain(expr: Expr) -> bool:
    """Whether it is affine, so that a lattice that was placed for the unknowns' moments serves for its own."""
    return isinstance(expr, Name) or as_affine(expr, tuple(sorted(expr.names))) is not None
