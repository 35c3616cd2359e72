"""A move, cut into stages that a lattice can take one after another.

Every transition reads the old state. So the unknowns move one at a time, each before those that it reads. Where they
read each other in a circle, a linear move is a change of coordinates and then noise, and any other is one joint sum.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import attrs
import numpy as np

from seqbayes.arrays import Array, Numbers
from seqbayes.dist import Distribution, Normal
from seqbayes.dist.law import zero_where_invalid
from seqbayes.errors import ModelError, shorten
from seqbayes.expr import Constant, Name, call
from seqbayes.filters.grid.moving import thresholds
from seqbayes.filters.grid.moving.axes import spanning, thinned
from seqbayes.filters.grid.moving.draws import Draw, Stage
from seqbayes.filters.grid.moving.interpolation import blocks, regridded, resampled
from seqbayes.filters.grid.moving.quadrature import Operator, plain_weights
from seqbayes.filters.grid.moving.thresholds import Quality
from seqbayes.hidden import shown
from seqbayes.numerics.lattice import Axis, Bend, Lattice, Masses, Transform
from seqbayes.transitions import Jump, Linear, LinearStep, Move, Transition
from seqbayes.transitions.linear import dot

Constants = tuple[tuple[str, Any], ...]


@attrs.frozen
class JumpStage(Stage):
    """A jump: the unknown stays, or else is drawn anew."""

    jump: Jump
    draw: Draw

    def log_chances(self, lattice: Lattice) -> tuple[Numbers, Numbers]:
        log_stay = self.jump.log_stay({**dict(self.draw.constants), **lattice.points})
        return log_stay, np.log(-np.expm1(log_stay))

    def _transform_after(self, masses: Masses, quality: Quality) -> Transform:
        """The old bounds and the new together, unless the old value is as good as certain to lie within the new."""
        k = self.draw.k
        old, new = masses.lattice[k].transform, self.draw.transform_after(masses.lattice)
        if old == new:
            return old
        held = masses.lattice[k].values[np.nonzero(masses.log_mass > -0.4 * quality.depth)[k]]
        low = new.low if held.min() > new.low else old.low
        return Transform(old.name, low, new.high if held.max() < new.high else old.high)

    def start(self, masses: Masses, quality: Quality) -> Lattice:
        stays = self._transform_after(masses, quality) == masses.lattice[self.draw.k].transform
        return masses.lattice if stays else self.guess(masses, quality)

    def guess(self, masses: Masses, quality: Quality) -> Lattice:
        k, transform = self.draw.k, self._transform_after(masses, quality)
        here = Draw(k, transform.name, Normal(mean=transform.name, sd=0), ()).axis_on(transform, masses, quality)
        there = self.draw.axis_on(transform, masses, quality)
        low, high = min(here.start, there.start), max(here.end, there.end)
        both = spanning(transform, low, high, min(here.step, there.step))
        if both.size > 5 * thresholds.SMALL and transform == Transform(transform.name):
            sharp = min(here, there, key=lambda axis: axis.step)
            bend = Bend((sharp.start + sharp.end) / 2, 8 * sharp.step)
            bent = spanning(transform, bend.inverse(low), bend.inverse(high), 1 / 8, bend)
            if max(here.step, there.step) > abs(here.start + here.end - there.start - there.end) / 16:
                both = bent  # the wider part lies near enough to be resolved too
        return masses.lattice.with_axis(k, both)

    def is_dense(self, lattice: Lattice) -> bool:
        return self.draw.is_dense(lattice)

    @functools.lru_cache(maxsize=8)  # noqa: B019, as so few are kept
    def operator(self, lattice: Lattice, quality: Quality) -> Operator | None:
        if (redraw := self.draw.operator(lattice, quality)) is None:
            return None
        stay, leave = map(np.exp, self.log_chances(lattice))
        return lambda mass: stay * mass + redraw(leave * mass)

    def forward(self, masses: Masses, lattice: Lattice, quality: Quality) -> Array:
        leaving = attrs.evolve(masses, log_mass=masses.log_mass + self.log_chances(masses.lattice)[1])
        staying = resampled(masses, lattice) + self.log_chances(lattice)[0]
        return np.asarray(np.logaddexp(staying, self.draw.forward(leaving, lattice, quality)))

    def backward(self, logs: Array, later: Masses, lattice: Lattice, quality: Quality) -> Array:
        log_stay, log_leave = self.log_chances(lattice)
        staying = log_stay + regridded(logs, later.lattice, lattice)
        return np.asarray(np.logaddexp(staying, log_leave + self.draw.backward(logs, later, lattice, quality)))


@attrs.frozen
class ForgetStage(Stage):
    """Forgetting: a weighted mean of two log densities, which is zero wherever either is."""

    kept: float
    toward: tuple[Draw, ...]
    conserves_mass = False

    def start(self, masses: Masses, quality: Quality) -> Lattice:
        lattice = masses.lattice
        for draw in self.toward:
            old, new = lattice[draw.k].transform, draw.transform_after(lattice)
            transform = Transform(old.name, max(old.low, new.low), min(old.high, new.high)) if self.kept else new
            if transform.low >= transform.high:
                raise ModelError(f'Forget\'s toward gives no probability to any value that "{old.name}" can take.')
            if transform != old:
                source = Draw(draw.k, old.name, Normal(mean=old.name, sd=0), ()) if self.kept else draw
                lattice = lattice.with_axis(draw.k, source.axis_on(transform, masses, quality))
        return lattice

    def forward(self, masses: Masses, lattice: Lattice, quality: Quality) -> Array:
        points, volumes = lattice.points, sum(np.ix_(*(axis.log_widths for axis in lattice.axes)))
        logs = sum(d.distribution.log_density(points[d.name], {**dict(d.constants), **points}) for d in self.toward)
        logs = (1 - self.kept) * (logs + volumes)
        return np.asarray(logs + self.kept * resampled(masses, lattice) if self.kept else logs)

    def backward(self, logs: Array, later: Masses, lattice: Lattice, quality: Quality) -> Array:
        raise ModelError("Forget does not say where each value goes, so it cannot be smoothed. Use RandomWalk or Jump.")


@attrs.frozen
class Swap(Stage):
    """Two unknowns change places."""

    i: int
    j: int

    def start(self, masses: Masses, quality: Quality) -> Lattice:
        return self._swapped(masses.lattice)

    def _swapped(self, lattice: Lattice) -> Lattice:
        def renamed(old: Axis, to: int) -> Axis:
            return attrs.evolve(old, transform=attrs.evolve(old.transform, name=lattice[to].name))

        return lattice.with_axes({self.i: renamed(lattice[self.j], self.i), self.j: renamed(lattice[self.i], self.j)})

    def forward(self, masses: Masses, lattice: Lattice, quality: Quality) -> Array:
        return resampled(masses, self._swapped(lattice)).swapaxes(self.i, self.j)

    def backward(self, logs: Array, later: Masses, lattice: Lattice, quality: Quality) -> Array:
        return regridded(logs, later.lattice, self._swapped(lattice)).swapaxes(self.i, self.j)


@attrs.frozen
class JointDraw(Stage):
    """Draws that read each other: given the old state they are independent, so the joint sum is a matrix product."""

    draws: tuple[Draw, ...]

    def is_dense(self, lattice: Lattice) -> bool:
        return True

    def start(self, masses: Masses, quality: Quality) -> Lattice:
        same = all(draw.keeps_bounds(masses.lattice) for draw in self.draws)
        return masses.lattice if same else self.guess(masses, quality)

    def guess(self, masses: Masses, quality: Quality) -> Lattice:
        return masses.lattice.with_axes({draw.k: draw.guess(masses, quality)[draw.k] for draw in self.draws})

    def _source(self, old: Lattice, new: Lattice, quality: Quality) -> Lattice:
        """Old cells so fine that no kernel changes much from one to the next, as far as that can be afforded."""
        moving = {draw.k for draw in self.draws}
        parts = np.ones(old.ndim)
        for draw in self.draws:
            law, _ = draw.distribution.bind({**dict(draw.constants), **old.points})
            low, high = (np.broadcast_to(law.from_normal(z), old.shape) for z in (-1.0, 1.0))
            for k in moving:
                rates = np.nan_to_num(np.abs(np.gradient(low + high, axis=k)) / (high - low), nan=0.0, posinf=99.0)
                parts[k] = max(parts[k], 1.5 * quality.finer * np.quantile(rates, 0.9))
        fine = Lattice(tuple(old[k].subdivided(math.ceil(min(parts[k], 99))) for k in sorted(moving)))
        still = math.prod(axis.size for k, axis in enumerate(new.axes) if k not in moving)
        fine = thinned(fine, max(quality.ample_cells * 4 / still, 3e4))
        return new.with_axes(dict(zip(sorted(moving), fine.axes, strict=True)))

    def _factors(self, source: Lattice, new: Lattice, cells: tuple[Array, ...]) -> list[Array]:
        """For each unknown, the chance of each new cell from each of these old ones."""
        scope = source.values([at[:, None] for at in cells])
        factors = [(at[:, None] == np.arange(axis.size)) * 1.0 for axis, at in zip(new.axes, cells, strict=True)]
        for draw in self.draws:
            law, valid = draw.distribution.bind({**dict(draw.constants), **scope})
            logs = zero_where_invalid(law.log_pdf(new[draw.k].values), valid) + new[draw.k].log_widths
            factors[draw.k] = np.broadcast_to(plain_weights(logs), factors[draw.k].shape)
        return factors

    def forward(self, masses: Masses, lattice: Lattice, quality: Quality) -> Array:
        source = self._source(masses.lattice, lattice, quality)
        logs, total = resampled(masses, source), np.zeros(lattice.shape)
        heavy = np.nonzero(logs > logs.max() - min(quality.depth, 300))
        for block in blocks(len(heavy[0]), total.size // lattice[-1].size):
            cells = tuple(at[block] for at in heavy)
            *first, last = self._factors(source, lattice, cells)
            total += (_outer(first).T * np.exp(logs[cells]) @ last).reshape(total.shape)
        return np.asarray(np.log(total))

    def backward(self, logs: Array, later: Masses, lattice: Lattice, quality: Quality) -> Array:
        new = lattice.with_axes({draw.k: later.lattice[draw.k].subdivided(2) for draw in self.draws})
        logs = regridded(logs, later.lattice, new)
        values = np.exp(logs - logs.max()).reshape(-1, new[-1].size)
        every, sums = np.indices(lattice.shape).reshape(lattice.ndim, -1), []
        for block in blocks(every.shape[1], len(values)):
            *first, last = self._factors(lattice, new, tuple(every[:, block]))
            sums.append((_outer(first) @ values * last).sum(-1))
        return np.asarray(np.log(np.concatenate(sums)).reshape(lattice.shape) + logs.max())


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
        if distribution is None:
            raise move.transitions[name].refusal("Grid")
        if distribution.discrete:
            raise ModelError(
                f'a Grid holds continuous unknowns, but {shorten(distribution)} makes "{name}" discrete. Use Particle.'
            )
        return Draw(unknowns.index(name), name, distribution, constants)

    if forgetting := move.as_forgetting():
        kept, toward = forgetting
        return () if kept == 1 else (ForgetStage(float(kept), tuple(draw(*item) for item in toward.items())),)
    for _, step in steps:
        if isinstance(step, Linear):
            return _beside_linear(step, move, unknowns)
    waiting: dict[str, Stage] = {}
    for name, step in steps:
        if isinstance(step, Jump):
            if step.prob != Constant(0.0):
                waiting[name] = JumpStage(step, draw(name, step.to))
        elif not _is_identity(stage := draw(name, step.as_distribution(name)), move):
            waiting[name] = stage
    reads = {name: {n for expr in step.expressions for n in expr.names} - {name} for name, step in steps}
    ordered: list[Stage] = []
    while free := [name for name in waiting if not any(name in reads[other] for other in waiting)]:
        ordered.append(waiting.pop(free[0]))
    copies = any(isinstance(s, Draw) and s.is_fresh for s in ordered)
    if (waiting or copies) and (linear := move.as_linear(unknowns)) and _is_invertible(linear.matrix):
        return _linear_stages(linear, unknowns)
    draws = tuple(stage for stage in waiting.values() if isinstance(stage, Draw))
    if len(draws) < len(waiting):
        raise ModelError(
            f"a Grid cannot take a Jump among moves that read each other ({', '.join(waiting)}). Use Particle."
        )
    if any(each.distribution.lacks_density(move.scope) for each in draws):
        raise ModelError(
            f"a Grid cannot take moves with no noise that read each other ({', '.join(shown(waiting))}), unless they "
            "are linear. Use Particle."
        )
    return (*ordered, JointDraw(draws)) if draws else tuple(ordered)


def _beside_linear(step: Linear, move: Move, unknowns: tuple[str, ...]) -> tuple[Stage, ...]:
    """The stages of a `Linear`, and before or after them those of the rest of the move."""

    def stages(steps: Mapping[str, Transition | Distribution]) -> tuple[Stage, ...]:
        return stages_of(Move.read(steps, unknowns, move.dt, move.covariates), unknowns)

    def as_linear(part: Linear) -> LinearStep | None:
        return attrs.evolve(move, transitions=dict.fromkeys(step.names, part)).as_linear(unknowns)

    turn, scatter = step.in_two()
    if linear := as_linear(step):
        own = _linear_stages(linear, unknowns)
    elif (linear := as_linear(turn)) and _is_invertible(linear.matrix):  # which spares a joint sum
        own = sum(map(stages, _as_draws(scatter)), _linear_stages(linear, unknowns))
    else:
        own = sum(map(stages, _as_draws(step)), ())
    rest = {name: other for name, other in move.transitions.items() if name not in step.names}
    if step.uses.isdisjoint(rest):
        return *stages(rest), *own
    if all(expr.names.isdisjoint(step.names) for other in rest.values() for expr in other.expressions):
        return *own, *stages(rest)
    raise ModelError(f"a Grid cannot take {step} among moves that read each other. Use Particle.")


def _as_draws(step: Linear) -> list[dict[str, Distribution]]:
    """A `Linear` whose entries use an unknown, as moves in which the noise of each unknown is its own.

    Of a pair, one first gets its new value less the share of the other's that cancels their common noise, and then
    gets that share back. If the matrix is triangular, so is the first move.
    """
    if len(step.names) > 2:
        raise ModelError(f"a Grid cannot take {step} whose entries use the unknowns that it moves. Use Particle.")
    if alone := step.as_distribution(step.names[0]):
        return [{step.names[0]: alone}]
    (i, k), old = (1, 0) if step.slopes[1][0] else (0, 1), list(map(Name, step.names))
    means, common, variance = [dot(row, old) for row in step.slopes], step.cov(i, k), step.cov(k, k)
    share = call("if", variance, call("/", common, variance), Constant(0.0))
    left = call("-", dot([step.cov(i, i)], [1 + 1e-12]), call("*", share, common))  # not below 0 by rounding
    first: dict[str, Distribution] = {
        step.names[i]: Normal(mean=call("-", means[i], call("*", share, means[k])), sd=call("sqrt", left)),
        step.names[k]: Normal(mean=means[k], sd=call("sqrt", variance)),
    }
    return [first, {step.names[i]: Normal(mean=call("+", old[i], call("*", share, old[k])), sd=0)}]


def _is_identity(draw: Draw, move: Move) -> bool:
    normal = draw.distribution
    return isinstance(normal, Normal) and normal.expressions[0] == Name(draw.name) and normal.scatter(move.scope) == 0


def _is_invertible(matrix: Array) -> bool:
    """Judged against the terms that the determinant sums, so that units do not matter."""
    orders = itertools.permutations(range(len(matrix)))
    terms = sum(abs(matrix[range(len(matrix)), order].prod()) for order in orders)
    return bool(abs(np.linalg.det(matrix)) > 1e-9 * terms > 0)


def _linear_stages(step: LinearStep, unknowns: tuple[str, ...]) -> tuple[Stage, ...]:
    """`A x + b + G z` is `L (B x + c + D z)`, where `L` is triangular and the noise `D z` is independent."""
    size, cov = len(unknowns), step.noise_root @ step.noise_root.T
    lower, sds, scale = np.eye(size), np.zeros(size), np.diag(cov).copy()
    # A slope's noise comes before its level's. The other way, `L` shears by `1 / dt`, which a short gap makes huge.
    orders = list(map(list, itertools.permutations(range(size))))
    pivots = next((order for order in orders if not np.triu(step.matrix[order][:, order], 1).any()), orders[0])
    for i, k in enumerate(pivots, 1):
        if cov[k, k] > 1e-12 * scale[k]:
            sds[k], lower[pivots[i:], k] = math.sqrt(cov[k, k]), cov[pivots[i:], k] / cov[k, k]
            cov = cov - np.outer(lower[:, k], lower[:, k]) * cov[k, k]
    matrix, offset = np.linalg.solve(lower, step.matrix), np.linalg.solve(lower, step.offset)

    def draws(rows: Iterable[tuple[int, Array, float, float]]) -> list[Draw]:
        made = []
        for k, slopes, shift, sd in rows:
            if shift or sd or (slopes != np.eye(size)[k]).any():
                mean = dot([float(shift), *slopes.tolist()], [1.0, *map(Name, unknowns)])
                made.append(Draw(k, unknowns[k], Normal(mean=mean, sd=float(sd)), ()))
        return made

    mixing = draws((k, lower[k], 0.0, 0.0) for k in reversed(pivots))
    for order in orders:
        if not np.tril(matrix[order][:, order], -1).any() and (np.diag(matrix) != 0)[sds == 0].all():
            return (*draws((k, matrix[k], offset[k], sds[k]) for k in order), *mixing)
    if not _is_invertible(matrix):
        if not sds.all():
            raise ModelError(
                "this linear move flattens the state onto a line, which a Grid cannot hold. Use Gaussian or Particle."
            )
        return (JointDraw(tuple(draws((k, matrix[k], offset[k], sds[k]) for k in range(size)))), *mixing)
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
