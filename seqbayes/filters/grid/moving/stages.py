"""A move, cut into stages that a sheet can take one after another.

Every transition reads the old state. So the unknowns move one at a time, each before those that it reads. Where they
read each other in a circle, a linear move is a change of coordinates and then noise, and any other is one joint sum.
"""

import functools
import itertools
import math
from collections.abc import Iterable
from typing import Any

import attrs
import numpy as np

from seqbayes.arrays import Array, Numbers
from seqbayes.dist import Distribution, Normal
from seqbayes.dist.law import zero_where_invalid
from seqbayes.errors import ModelError, shorten
from seqbayes.expr import Constant, Expr, Name, call
from seqbayes.filters.grid.moving.draws import Draw, Stage
from seqbayes.filters.grid.moving.interpolation import blocks
from seqbayes.filters.grid.moving.placing import SMALL, Quality, thinned
from seqbayes.filters.grid.moving.quadrature import Operator, plain_weights
from seqbayes.filters.grid.moving.sheet import (
    BentAxis,
    Box,
    Ruler,
    Sheet,
    log_volumes,
    points_of,
    resampled,
    shape_of,
    with_ruler,
)
from seqbayes.numerics.lattice import Axis
from seqbayes.transitions import Jump, Linear, LinearStep, Move, Transition

Constants = tuple[tuple[str, Any], ...]


@attrs.frozen
class Leap(Stage):
    """A jump: the unknown stays, or else is drawn anew."""

    jump: Jump
    draw: Draw

    def log_chances(self, box: Box) -> tuple[Numbers, Numbers]:
        log_stay = self.jump.log_stay({**dict(self.draw.constants), **points_of(box)})
        return log_stay, np.log(-np.expm1(log_stay))

    def _axis_after(self, sheet: Sheet, quality: Quality) -> Axis:
        """The old bounds and the new together, unless the old value is as good as certain to lie within the new."""
        k = self.draw.k
        old, new, values = sheet.box[k].support, self.draw.axis_after(sheet.box), sheet.box[k].values
        if old == new:
            return old
        held = values[np.nonzero(sheet.log_mass > -0.4 * quality.depth)[k]]
        low = new.low if held.min() > new.low else old.low
        return Axis(old.name, low, new.high if held.max() < new.high else old.high)

    def start(self, sheet: Sheet, quality: Quality) -> Box:
        stays = self._axis_after(sheet, quality) == sheet.box[self.draw.k].support
        return sheet.box if stays else self.guess(sheet, quality)

    def guess(self, sheet: Sheet, quality: Quality) -> Box:
        k, axis = self.draw.k, self._axis_after(sheet, quality)
        here = Draw(k, axis.name, Normal(mean=axis.name, sd=0), ()).ruler_on(axis, sheet, quality)
        there = self.draw.ruler_on(axis, sheet, quality)
        low, high = min(here.start, there.start), max(here.end, there.end)
        both = Ruler.spanning(axis, low, high, min(here.step, there.step))
        if both.size > 5 * SMALL and axis == Axis(axis.name):
            sharp = min(here, there, key=lambda ruler: ruler.step)
            axis = BentAxis(axis.name, centre=(sharp.start + sharp.end) / 2, scale=8 * sharp.step)
            bent = Ruler.spanning(axis, float(axis.coordinate(low)), float(axis.coordinate(high)), 1 / 8)
            if max(here.step, there.step) > abs(here.start + here.end - there.start - there.end) / 16:
                both = bent  # the wider part lies near enough to be resolved too
        return with_ruler(sheet.box, k, both)

    def is_dense(self, box: Box) -> bool:
        return self.draw.is_dense(box)

    def operator(self, box: Box, quality: Quality) -> Operator | None:
        return _leap_operator(self, box, quality)

    def forward(self, sheet: Sheet, box: Box, quality: Quality) -> Array:
        leaving = attrs.evolve(sheet, log_mass=sheet.log_mass + self.log_chances(sheet.box)[1])
        staying = sheet.log_mass_on(box) + self.log_chances(box)[0]
        return np.asarray(np.logaddexp(staying, self.draw.forward(leaving, box, quality)))

    def backward(self, logs: Array, later: Sheet, box: Box, quality: Quality) -> Array:
        log_stay, log_leave = self.log_chances(box)
        staying = log_stay + resampled(logs, later.box, box, masses=False)
        return np.asarray(np.logaddexp(staying, log_leave + self.draw.backward(logs, later, box, quality)))


@functools.lru_cache(maxsize=8)
def _leap_operator(leap: Leap, box: Box, quality: Quality) -> Operator | None:
    if (redraw := leap.draw.operator(box, quality)) is None:
        return None
    stay, leave = map(np.exp, leap.log_chances(box))
    return lambda mass: stay * mass + redraw(leave * mass)


@attrs.frozen
class Fade(Stage):
    """Forgetting: a weighted mean of two log densities, which is zero wherever either is."""

    kept: float
    toward: tuple[Draw, ...]

    @property
    def conserves_mass(self) -> bool:
        return False

    def start(self, sheet: Sheet, quality: Quality) -> Box:
        box = sheet.box
        for draw in self.toward:
            old, new = box[draw.k].support, draw.axis_after(box)
            axis = Axis(old.name, max(old.low, new.low), min(old.high, new.high)) if self.kept else new
            if axis.low >= axis.high:
                raise ModelError(f'Forget\'s toward gives no probability to any value that "{old.name}" can take.')
            if axis != old:
                source = Draw(draw.k, old.name, Normal(mean=old.name, sd=0), ()) if self.kept else draw
                box = with_ruler(box, draw.k, source.ruler_on(axis, sheet, quality))
        return box

    def forward(self, sheet: Sheet, box: Box, quality: Quality) -> Array:
        points, volumes = points_of(box), log_volumes(box)
        logs = sum(d.distribution.log_density(points[d.name], {**dict(d.constants), **points}) for d in self.toward)
        logs = (1 - self.kept) * (logs + volumes)
        return np.asarray(logs + self.kept * sheet.log_mass_on(box) if self.kept else logs)

    def backward(self, logs: Array, later: Sheet, box: Box, quality: Quality) -> Array:
        raise ModelError("Forget does not say where each value goes, so it cannot be smoothed. Use RandomWalk or Jump.")


@attrs.frozen
class Swap(Stage):
    """Two unknowns change places."""

    i: int
    j: int

    def start(self, sheet: Sheet, quality: Quality) -> Box:
        return self._swapped(sheet.box)

    def _swapped(self, box: Box) -> Box:
        rulers = list(box)
        for to, source in (self.i, self.j), (self.j, self.i):
            rulers[to] = attrs.evolve(box[source], axis=attrs.evolve(box[source].axis, name=box[to].axis.name))
        return tuple(rulers)

    def forward(self, sheet: Sheet, box: Box, quality: Quality) -> Array:
        return sheet.log_mass_on(self._swapped(box)).swapaxes(self.i, self.j)

    def backward(self, logs: Array, later: Sheet, box: Box, quality: Quality) -> Array:
        return resampled(logs, later.box, self._swapped(box), masses=False).swapaxes(self.i, self.j)


@attrs.frozen
class Together(Stage):
    """Draws that read each other: given the old state they are independent, so the joint sum is a matrix product."""

    draws: tuple[Draw, ...]

    def is_dense(self, box: Box) -> bool:
        return True

    def start(self, sheet: Sheet, quality: Quality) -> Box:
        same = all(draw.axis_after(sheet.box) == sheet.box[draw.k].support for draw in self.draws)
        return sheet.box if same else self.guess(sheet, quality)

    def guess(self, sheet: Sheet, quality: Quality) -> Box:
        rulers = {draw.k: draw.guess(sheet, quality)[draw.k] for draw in self.draws}
        return tuple(rulers.get(k, ruler) for k, ruler in enumerate(sheet.box))

    def _source(self, old: Box, new: Box, quality: Quality) -> Box:
        """Old cells so fine that no kernel changes much from one to the next, as far as that can be afforded."""
        moving = {draw.k for draw in self.draws}
        parts = np.ones(len(old))
        for draw in self.draws:
            law, _ = draw.distribution.bind({**dict(draw.constants), **points_of(old)})
            low, high = (np.broadcast_to(law.from_normal(z), shape_of(old)) for z in (-1.0, 1.0))
            for k in moving:
                rates = np.nan_to_num(np.abs(np.gradient(low + high, axis=k)) / (high - low), nan=0.0, posinf=99.0)
                parts[k] = max(parts[k], 1.5 * quality.finer * np.quantile(rates, 0.9))
        fine = tuple(old[k].subdivided(math.ceil(min(parts[k], 99))) for k in sorted(moving))
        still = math.prod(ruler.size for k, ruler in enumerate(new) if k not in moving)
        rulers = dict(zip(sorted(moving), thinned(fine, max(quality.ample_cells * 4 / still, 3e4)), strict=True))
        return tuple(rulers.get(k, ruler) for k, ruler in enumerate(new))

    def _factors(self, source: Box, new: Box, cells: tuple[Array, ...]) -> list[Array]:
        """For each unknown, the chance of each new cell from each of these old ones."""
        scope = {ruler.axis.name: ruler.values[at, None] for ruler, at in zip(source, cells, strict=True)}
        factors = [(at[:, None] == np.arange(ruler.size)) * 1.0 for ruler, at in zip(new, cells, strict=True)]
        for draw in self.draws:
            law, valid = draw.distribution.bind({**dict(draw.constants), **scope})
            logs = zero_where_invalid(law.log_pdf(new[draw.k].values), valid) + new[draw.k].log_widths
            factors[draw.k] = np.broadcast_to(plain_weights(logs), factors[draw.k].shape)
        return factors

    def forward(self, sheet: Sheet, box: Box, quality: Quality) -> Array:
        source = self._source(sheet.box, box, quality)
        logs, total = sheet.log_mass_on(source), np.zeros(shape_of(box))
        heavy = np.nonzero(logs > logs.max() - min(quality.depth, 300))
        for block in blocks(len(heavy[0]), total.size // box[-1].size):
            cells = tuple(at[block] for at in heavy)
            *first, last = self._factors(source, box, cells)
            total += (_outer(first).T * np.exp(logs[cells]) @ last).reshape(total.shape)
        return np.asarray(np.log(total))

    def backward(self, logs: Array, later: Sheet, box: Box, quality: Quality) -> Array:
        moving = {draw.k for draw in self.draws}
        new = tuple(later.box[k].subdivided(2) if k in moving else ruler for k, ruler in enumerate(box))
        logs = resampled(logs, later.box, new, masses=False)
        values = np.exp(logs - logs.max()).reshape(-1, new[-1].size)
        every, sums = np.indices(shape_of(box)).reshape(len(box), -1), []
        for block in blocks(every.shape[1], len(values)):
            *first, last = self._factors(box, new, tuple(every[:, block]))
            sums.append((_outer(first) @ values * last).sum(-1))
        return np.asarray(np.log(np.concatenate(sums)).reshape(shape_of(box)) + logs.max())


def _outer(factors: list[Array]) -> Array:
    return functools.reduce(lambda a, b: (a[:, :, None] * b[:, None]).reshape(len(a), -1), factors)


def stages_of(move: Move, unknowns: tuple[str, ...]) -> tuple[Stage, ...]:
    return _stages(tuple(move.transitions.items()), tuple(move.scope.items()), unknowns)


@functools.lru_cache(maxsize=256)
def _stages(
    steps: tuple[tuple[str, Transition], ...], constants: Constants, unknowns: tuple[str, ...]
) -> tuple[Stage, ...]:
    covariates = dict(constants)
    move = Move(dict(steps), covariates.pop("dt"), covariates)

    def draw(name: str, distribution: Distribution | None) -> Draw:
        if distribution is None or distribution.discrete:
            raise move.transitions[name].refusal("Grid") if distribution is None else _discrete(name, distribution)
        return Draw(unknowns.index(name), name, distribution, constants)

    if forgetting := move.as_forgetting():
        kept, toward = forgetting
        return () if kept == 1 else (Fade(float(kept), tuple(draw(*item) for item in toward.items())),)
    if isinstance(steps[0][1], Linear):
        return _linear_stages(move.as_linear(unknowns), unknowns)
    waiting: dict[str, Stage] = {}
    for name, step in steps:
        if isinstance(step, Jump):
            if step.prob != Constant(0.0):
                waiting[name] = Leap(step, draw(name, step.to))
        elif not _is_identity(stage := draw(name, step.as_distribution(name)), move):
            waiting[name] = stage
    reads = {name: {n for expr in step.expressions for n in expr.names} - {name} for name, step in steps}
    ordered: list[Stage] = []
    while free := [name for name in waiting if not any(name in reads[other] for other in waiting)]:
        ordered.append(waiting.pop(free[0]))
    copies = any(isinstance(s, Draw) and s.name not in s.distribution.names for s in ordered)
    if (waiting or copies) and (linear := move.as_linear(unknowns)) and _is_invertible(linear.matrix):
        return _linear_stages(linear, unknowns)
    draws = tuple(stage for stage in waiting.values() if isinstance(stage, Draw))
    if len(draws) < len(waiting):
        raise ModelError(
            f"a Grid cannot take a Jump among moves that read each other ({', '.join(waiting)}). Use Particle."
        )
    return (*ordered, Together(draws)) if draws else tuple(ordered)


def _discrete(name: str, distribution: Distribution) -> ModelError:
    return ModelError(
        f'a Grid holds continuous unknowns, but {shorten(distribution)} makes "{name}" discrete. Use Particle.'
    )


def _is_identity(draw: Draw, move: Move) -> bool:
    normal = draw.distribution
    return isinstance(normal, Normal) and normal.expressions[0] == Name(draw.name) and normal.scatter(move.scope) == 0


def _is_invertible(matrix: Array) -> bool:
    """Judged against the terms that the determinant sums, so that units do not matter."""
    orders = itertools.permutations(range(len(matrix)))
    terms = sum(abs(matrix[range(len(matrix)), order].prod()) for order in orders)
    return bool(abs(np.linalg.det(matrix)) > 1e-9 * terms > 0)


def _linear_stages(step: LinearStep | None, unknowns: tuple[str, ...]) -> tuple[Stage, ...]:
    """`A x + b + G z` is `L (B x + c + D z)`, where `L` is triangular and the noise `D z` is independent."""
    assert step is not None
    size, cov = len(unknowns), step.noise_root @ step.noise_root.T
    lower, sds, scale = np.eye(size), np.zeros(size), np.diag(cov).copy()
    for k in range(size):
        if cov[k, k] > 1e-12 * scale[k]:
            sds[k], lower[k + 1 :, k] = math.sqrt(cov[k, k]), cov[k + 1 :, k] / cov[k, k]
            cov = cov - np.outer(lower[:, k], lower[:, k]) * cov[k, k]
    matrix, offset = np.linalg.solve(lower, step.matrix), np.linalg.solve(lower, step.offset)

    def draws(rows: Iterable[tuple[int, Array, float, float]]) -> list[Draw]:
        made = []
        for k, slopes, shift, sd in rows:
            if shift or sd or (slopes != np.eye(size)[k]).any():
                terms: list[Expr] = [
                    call("*", Constant(float(a)), Name(name)) for a, name in zip(slopes, unknowns, strict=True) if a
                ]
                mean = functools.reduce(functools.partial(call, "+"), [Constant(float(shift)), *terms])
                made.append(Draw(k, unknowns[k], Normal(mean=mean, sd=float(sd)), ()))
        return made

    mixing = draws((k, lower[k], 0.0, 0.0) for k in reversed(range(size)))
    for order in map(list, itertools.permutations(range(size))):
        if not np.tril(matrix[order][:, order], -1).any() and (np.diag(matrix) != 0)[sds == 0].all():
            return (*draws((k, matrix[k], offset[k], sds[k]) for k in order), *mixing)
    if not _is_invertible(matrix):
        if not sds.all():
            raise ModelError(
                "this linear move flattens the state onto a line, which a Grid cannot hold. Use Gaussian or Particle."
            )
        return (Together(tuple(draws((k, matrix[k], offset[k], sds[k]) for k in range(size)))), *mixing)
    stages: list[Stage] = []
    for k in range(size):  # Gaussian elimination: each new value in turn replaces an old one that it depends on
        minors = [np.delete(matrix[k + 1 :, k:], j, 1) for j in range(size - k)]
        j = k + int(np.argmax([abs(matrix[k, k + j] * np.linalg.det(minor)) for j, minor in enumerate(minors)]))
        if j != k:
            stages.append(Swap(k, j))
            matrix[:, [k, j]] = matrix[:, [j, k]]
        taken = np.eye(size)
        taken[k] = matrix[k]
        stages += draws([(k, taken[k], 0.0, 0.0)])
        matrix = matrix @ np.linalg.inv(taken)
    return (*stages, *draws((k, np.eye(size)[k], offset[k], sds[k]) for k in range(size)), *mixing)
