"""A maximum on a bound: the end of a prior's range, or a cliff past which the data are impossible.

The search has coordinates with no bounds, so it only runs toward one. Such an unknown is then pinned there, and the
others are fitted again.
"""

import math
from collections.abc import Callable, Iterator

import attrs
import numpy as np

from seqbayes.arrays import Array, Numbers
from seqbayes.inference.objective import Objective
from seqbayes.numerics.newton import Quadratic, maximise

_DISTANCES = 10.0 ** np.arange(-30, 30, 0.5)  # from a bound, at which to look at the density
_NEAREST = 1e-100  # to a bound at 0, where the density itself may be undefined; its square is still a float
_LEVEL = 1e-6  # nats within which two heights are the same
_SETTLED = 1e-2  # the rise over the last factor of 16 toward a bound; a pole like 1 / x**0.01 has thrice that
_NUDGE = 1e-6  # a relative step that is far above rounding, and too short to meet anything new


@attrs.frozen
class Pin:
    name: str
    bound: float
    width: float
    """How far in from the bound the density has fallen by half a nat, as a normal one has at one sd."""


def pin_to_bounds(objective: Objective, top: Quadratic) -> tuple[Objective, Quadratic, list[Pin]]:
    """The objective of the unknowns that are not highest on a bound, its top, and the others."""
    for index, axis in enumerate(() if objective.is_summit(top) else objective.axes):
        line = _Line(objective, objective.values(top.point), axis.name)
        for bound, nearest, inward in line.ends(axis.low, axis.high):
            edge, near, far = line.height(nearest + inward * _gap(bound) * np.array([0, 15, 255]))
            is_pole = edge - near > max(_SETTLED, (near - far) / 2)  # it rises as much with each step nearer
            if is_pole or edge < top.height - _LEVEL:
                continue
            heights = line.height(nearest + inward * _DISTANCES)
            if heights.max() > edge + _LEVEL:  # the search was stranded on the plateau beside the bound
                point = top.point.copy()
                point[index] = axis.coordinate(nearest + inward * _DISTANCES[heights.argmax()])
                return pin_to_bounds(objective, maximise(objective.height, point))
            if not (np.isfinite(heights) & (heights < edge - _LEVEL)).any():
                continue
            width = line.width(nearest, inward, edge)
            # Arithmetic that overflows makes a cliff too: at the end of a plateau, or of an endless rise.
            is_plateau = line.height(nearest + inward * width / 100)[0] > edge - _LEVEL
            if objective.overflows(line.through) or (is_plateau and axis.low < bound < axis.high):
                continue
            axes = objective.axes[:index] + objective.axes[index + 1 :]
            rest = attrs.evolve(objective, axes=axes, pinned=objective.pinned | {axis.name: nearest})
            rest, top, pins = pin_to_bounds(rest, maximise(rest.height, np.delete(top.point, index)))
            return rest, top, [Pin(axis.name, bound, width), *pins]
    return objective, top, []


@attrs.frozen(eq=False)
class _Line:
    """The objective along one unknown, in its own units, with the others held."""

    objective: Objective
    through: dict[str, Array]
    name: str

    def height(self, values: Numbers) -> Array:
        values = np.atleast_1d(values)
        held = {name: np.full(len(values), value) for name, value in self.through.items()}
        return self.objective.height_at(held | {self.name: values})

    def ends(self, low: float, high: float) -> Iterator[tuple[float, float, int]]:
        """Each bound, the value that stands for it, and the way in from it."""
        here = float(self.through[self.name])
        for bound, inward in (low, 1), (high, -1):
            if math.isfinite(bound) and self.height(nearest := bound + inward * _gap(bound))[0] > -math.inf:
                yield bound, nearest, inward
            elif (cliff := self._cliff(here, inward)) is not None:
                yield 0.0 if abs(cliff) < _NEAREST else cliff, cliff, inward

    def width(self, nearest: float, inward: int, edge: float) -> float:
        def holds(distance: Numbers) -> Array:
            return np.asarray(self.height(nearest + inward * distance) > edge - 0.5)

        return _last(holds, 0.0, _DISTANCES[np.argmin(np.r_[holds(_DISTANCES[:-1]), False])])

    def _cliff(self, here: float, inward: int) -> float | None:
        """The last possible value, if it is near and does not move with the other unknowns."""
        reach = _DISTANCES[: len(_DISTANCES) // 2 + 2] * max(abs(here), _NUDGE)
        if not (impossible := np.isinf(self.height(beyond := here - inward * reach))).any():
            return None
        cliff = _last(lambda values: np.isfinite(self.height(values)), here, beyond[impossible.argmax()])
        sides = np.array([cliff, cliff - inward * _gap(cliff)])
        for name in (axis.name for axis in self.objective.axes if axis.name != self.name):
            value = self.through[name]
            nudged = [self.through | {name: value + way * _NUDGE * (abs(value) or 1.0)} for way in (-1, 1)]
            inside, outside = np.isfinite([attrs.evolve(self, through=each).height(sides) for each in nudged]).T
            if outside.any() or not inside.any():
                return None
        return cliff


def _gap(bound: float) -> float:
    return max(math.ulp(bound), _NEAREST)


def _last(holds: Callable[[Array], Array], inside: float, outside: float) -> float:
    """Where a condition stops holding, to the last digit."""
    while abs(outside - inside) > _gap(min(abs(inside), abs(outside))):
        values = np.linspace(inside, outside, 17)
        first = int(np.argmin(np.r_[True, holds(values[1:-1]), False]))
        inside, outside = values[first - 1 : first + 1].tolist()
    return inside
