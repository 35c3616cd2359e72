"""Find the top of a log density by Newton's method, in units that the density itself sets.

The search carries a frame: one direction for each unknown, each about one standard deviation long. Differences are
taken within the frame, and the curvature found there gives the next frame. So neither the units of the unknowns nor
their correlation matters. The density is evaluated at many points at once, which makes wide line searches cheap.
"""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import attrs
import numpy as np

from seqbayes.arrays import Array

Height: TypeAlias = Callable[[Array], Array]
"""The log density at each row of an array of points. It is `-inf` where there is none, and never NaN."""

_MOST_STEPS = 200
_STRIDES = 4.0 ** np.arange(-7, 8)
_LEAPS = np.outer([1, -1], 10.0 ** np.arange(-4, 5)).ravel()
_DAMPINGS = np.array([0.0, 0.03, 1.0])
_DIP = 1e-2
"""How far the height falls over one step of a difference: a seventh of an sd, where rounding is still far away."""
_FINAL_DIPS = _DIP, 1e-4, 1e-6, 1e-8, 1.0  # tried in turn: smaller for a sharp bend, larger for noisy arithmetic
_QUADRATIC = 2e-3  # a disagreement between two step sizes that leaves about its square once extrapolated
_LAST_STEP = 1e-4  # of the frame: the next would be about its square
_MOST_PLAIN_STEPS = 6
_ROUGHLY_QUADRATIC = 0.2  # a corner gives 0.43, and a flat top far more


@attrs.frozen(eq=False)
class Quadratic:
    """The shape of the density around a point, within a frame whose rows are the steps that were taken."""

    point: Array
    height: float
    frame: Array
    slope: Array
    curvature: Array
    """Positive definite at a maximum."""
    sharpening: Array
    """The curvature seen with half steps, less that seen with whole ones: zero for a quadratic."""

    @property
    def misfit(self) -> float:
        """How far this is from a smooth maximum, as a share of the curvature in the worst direction."""
        if not np.isfinite(self.curvature).all():
            return math.inf
        sizes = np.linalg.eigvalsh(self.curvature)
        if sizes[0] <= abs(sizes[-1]) / 20:  # in a frame this skewed, the least curvature may be mere rounding
            return math.inf
        return float(np.abs(np.linalg.eigvals(np.linalg.solve(self.curvature, self.sharpening))).max())

    @property
    def is_peak(self) -> bool:
        return self.misfit < _ROUGHLY_QUADRATIC

    @property
    def is_settled(self) -> bool:
        """Whether it is a peak that one more Newton step reaches, to rounding."""
        return self.is_peak and bool(np.abs(np.linalg.solve(self.curvature, self.slope)).max() < _LAST_STEP)

    @property
    def root(self) -> Array:
        """A frame in which the curvature is 1 in every direction, whatever its sign."""
        if not np.isfinite(self.curvature).all() or not self.curvature.any():
            return self.frame
        sizes, directions = np.linalg.eigh(self.curvature)
        sizes = np.maximum(np.abs(sizes), 1e-8 * np.abs(sizes).max())
        return np.asarray((directions / np.sqrt(sizes)).T @ self.frame)

    def sds_to(self, point: Array) -> float:
        scales = np.abs(root := self.root).max(axis=0)
        return float(np.linalg.norm((point - self.point) / scales @ np.linalg.pinv(root / scales)))

    def newton_steps(self, dampings: Array) -> Array:
        """Uphill steps, even where the curvature has the wrong sign. More damping turns them toward the slope."""
        if not np.isfinite(self.curvature).all() or not self.curvature.any():
            return np.zeros((0, len(self.point)))
        sizes, directions = np.linalg.eigh(self.curvature)
        sizes = np.abs(sizes) + (dampings[:, None] + 1e-12) * np.abs(sizes).max()
        return np.asarray((self.slope @ directions / sizes) @ directions.T @ self.frame)


def _fitted(height_at: Height, point: Array, height: float, frame: Array, dip: float) -> Array:
    """The frame, with each direction stretched until the density bends by about `dip` over it."""
    size = len(frame)
    logs, short, long = np.zeros(size), np.full(size, -np.inf), np.full(size, np.inf)
    for _ in range(24):
        steps = np.exp(logs)[:, None] * frame
        bends = np.abs(height - height_at(point + np.r_[steps, -steps]).reshape(2, size).mean(axis=0))
        wanted = np.clip(np.log(dip / bends) / 2, -7, 7)
        if (settled := (np.abs(wanted) < 0.4) | (long - short < 0.1)).all():
            break
        short, long = np.where(wanted > 0, logs, short), np.where(wanted > 0, long, logs)
        guess = logs + wanted
        inside = (guess > short + 0.02) & (guess < long - 0.02) & (np.isinf(long - short) | (np.abs(wanted) < 2))
        logs = np.where(settled, logs, np.where(inside, guess, (short + long) / 2))
    # Beside the edge of the support, settle for the longest step that stays inside.
    logs = np.where(np.isinf(bends) & np.isfinite(short), short, logs)
    return np.asarray(np.exp(logs)[:, None] * frame)


def _quadratic(height_at: Height, point: Array, frame: Array) -> Quadratic:
    """Central differences with whole and half steps, extrapolated to no step at all."""
    i, j = np.triu_indices(size := len(frame), 1)
    steps = np.r_[frame, (frame[i] + frame[j]) / 2]
    strides = np.array([[1.0, -1.0], [0.5, -0.5]])
    heights = height_at(np.vstack([point, (point + strides[..., None, None] * steps).reshape(-1, size)]))
    rises = heights[1:].reshape(2, 2, -1) - (height := float(heights[0]))
    whole, half = (rises[:, 0, :size] - rises[:, 1, :size]) / (2 * strides[:, :1])
    bends = -rises.sum(axis=1) / strides[:, :1] ** 2
    curvatures = bends[:, :size, None] * np.eye(size)
    curvatures[:, i, j] = curvatures[:, j, i] = 2 * bends[:, size:] - (bends[:, i] + bends[:, j]) / 2
    sharpening = curvatures[1] - curvatures[0]
    return Quadratic(point, height, frame, half + (half - whole) / 3, curvatures[1] + sharpening / 3, sharpening)


def _rise_as_foreseen(height_at: Height, here: Quadratic) -> tuple[Array, float] | None:
    """A point and its height, if about Newton's step rises about as it should. That spares a wide search."""
    foreseen = float(here.slope @ np.linalg.solve(here.curvature, here.slope)) / 2
    if foreseen < 1e-9 + 1e-13 * abs(here.height):
        return None
    heights = height_at(
        trials := here.point + np.array([[0.25], [0.5], [1], [2], [4]]) * here.newton_steps(np.zeros(1))
    )
    best = int(heights.argmax())
    return (trials[best], float(heights[best])) if best < 4 and heights[best] > here.height + foreseen / 4 else None


@np.errstate(all="ignore")
def maximise(height_at: Height, point: Array, known: Sequence[Quadratic] = ()) -> Quadratic:
    """The local maximum above the point, which may be one that is known; or, if none, where the search stopped."""
    height, size = float(height_at(point[None])[0]), len(point)
    if not size:
        return Quadratic(point, height, np.eye(0), point, np.eye(0), np.eye(0))
    axes = np.diag(1e-3 * np.abs(point) + 1e-3)
    frame, stalls, was_peak = axes, 0, False
    for _ in range(_MOST_STEPS):
        for top in (top for top in known if top.is_peak and top.sds_to(point) < 1 and height <= top.height):
            return top
        dip = max(_DIP, 1e-7 * abs(height))
        frame = frame * math.sqrt(2 * dip)
        here = _quadratic(height_at, point, frame if was_peak else _fitted(height_at, point, height, frame, dip))
        frame, was_peak = here.root, here.is_peak
        if was_peak and (rise := _rise_as_foreseen(height_at, here)):
            (point, height), stalls = rise, 0
            continue
        steps = [*np.multiply.outer(_STRIDES, here.newton_steps(_DAMPINGS)), *np.multiply.outer(_LEAPS, here.frame)]
        trials = point + np.concatenate(steps)
        heights = height_at(trials)
        if heights.max() > height + 1e-10 + 1e-14 * abs(height):
            point, height, stalls = trials[heights.argmax()], float(heights.max()), 0
        elif was_peak or (stalls := stalls + 1) > 3:
            break
        elif stalls == 1 and size > 1:  # a frame that came from rough ground may have lost a direction
            frame = axes
    return _polished(height_at, point, height, frame)


@np.errstate(all="ignore")
def peak_near(height_at: Height, guess: Quadratic) -> Quadratic | None:
    """From the peak of a density that is much like this one, by plain Newton steps, if those reach it."""
    if not guess.is_peak or (height := float(height_at(guess.point[None])[0])) == -math.inf:
        return None
    return top if (top := _polished(height_at, guess.point, height, guess.root)).is_settled else None


def _polished(height_at: Height, point: Array, height: float, frame: Array) -> Quadratic:
    """The best quadratic at the top, after the last Newton steps, which are too small for the heights to confirm."""
    fits = []
    for dip in _FINAL_DIPS:
        frame = _fitted(height_at, point, height, frame * math.sqrt(2 * dip), dip)
        fits.append(here := _quadratic(height_at, point, frame))
        if here.misfit < _QUADRATIC:
            break
        frame = here.root
    best = min(fits, key=lambda each: min(each.misfit, _ROUGHLY_QUADRATIC))
    for _ in range(_MOST_PLAIN_STEPS * best.is_peak):
        again = _quadratic(height_at, best.point + best.newton_steps(np.zeros(1))[0], best.frame)
        if again.height < height - 1e-6:
            break
        if best.is_settled:
            return attrs.evolve(best, point=again.point, height=again.height)
        if not again.is_peak:
            break
        best = again
    return best
