"""Turn random numbers into draws: from a law, and from a whole move.

These functions call little but NumPy's ufuncs, so they serve arrays of particles and the symbols of a trace alike.
"""

from typing import Any, Protocol

import attrs
import numpy as np

from seqbayes.arrays import Array, Numbers, is_whole, quiet
from seqbayes.dist.categorical import TableLaw
from seqbayes.dist.law import Law
from seqbayes.errors import ModelError, shorten
from seqbayes.expr import Scope, Value
from seqbayes.filters.particle.cloud import Layout
from seqbayes.filters.particle.thresholds import FEW_IN_STATE
from seqbayes.kernels.elementary import positive_log
from seqbayes.kernels.noise import PAIRS, normal_pair, radial_uniform, random_bits, uniform
from seqbayes.marginals.points import in_blocks
from seqbayes.transitions import Jump, Linear, Markov, Move, Transition


class Noise(Protocol):
    """Each call gives one fresh number for each particle."""

    def normal(self) -> Numbers: ...

    def uniform(self) -> Numbers: ...

    def sample(self, law: Law) -> Value: ...


@attrs.define
class Stream:
    """The random numbers of one step. Each call advances the counter by one, which the next belief keeps."""

    key: int
    counter: int
    size: int

    @quiet  # the hash overflows by design
    def _next_key(self) -> Numbers:
        self.counter += 1
        return random_bits(np.uint64(self.key), np.uint64(self.counter))

    def _bits(self, count: int) -> Array:
        return np.asarray(random_bits(self._next_key(), np.arange(count, dtype=np.uint64)))

    def normal(self) -> Array:
        return self._normals(self.size, PAIRS)

    def twins(self, factor: float) -> Array:
        """A normal for each two neighbours, the second of which has it times a factor."""
        scores = self._normals(self.size // 2, PAIRS // 2)
        return np.stack([scores, scores * factor], 1).ravel()

    def _normals(self, count: int, pairs: int) -> Array:
        runs = -(-count // (2 * pairs))
        bits = self._bits(runs * pairs).reshape(runs, pairs)
        return np.hstack(normal_pair(bits, positive_log(radial_uniform(bits)))).ravel()[:count]

    def uniform(self) -> Array:
        return np.asarray(uniform(self._bits(self.size)))

    def fraction(self) -> float:
        """One uniform number for the whole cloud."""
        return float(uniform(self._next_key()))

    def branch(self, size: int) -> "Stream":
        """Another, which may be drawn from any number of times without advancing this one."""
        return Stream(int(self._next_key()), 0, size)

    def generator(self) -> np.random.Generator:
        return np.random.default_rng(int(self._next_key()))

    def sample(self, law: Law) -> Value:
        return law.sample(self.generator(), self.size)


def key_of(seed: Any) -> int:
    """A key in which near seeds have nothing in common."""
    if not is_whole(seed) or seed < 0:
        raise ModelError(f"the seed is {shorten(seed)}. Give a whole number, 0 or more.")
    return int(np.random.SeedSequence(int(seed)).generate_state(1, np.uint64)[0])


def draw(law: Law, noise: Noise) -> Value:
    """From one normal or uniform number where that is the law's own way, and otherwise by its sampler."""
    if isinstance(law, TableLaw):
        return law.draw(noise.uniform())
    if type(law).from_normal is not Law.from_normal:
        return law.from_normal(noise.normal())
    if type(law).sample is Law.sample:
        return law.quantile(noise.uniform())
    return noise.sample(law)


def moved_rows(move: Move, layout: Layout, rows: Array, noise: Noise) -> Array:
    """As `moved`, in one array, every number of which is finite."""
    if not np.isfinite(rows := stacked(moved(move, layout, rows, noise), rows.shape[1])).all():
        steps = shorten(", ".join(map(str, dict.fromkeys(move.transitions.values()))))
        raise ModelError(f"{steps} takes an unknown to infinity, or to what is not a number. Check its parameters.")
    return rows


@quiet
def moved(move: Move, layout: Layout, rows: Array, noise: Noise) -> list[Numbers]:
    """The rows of the particles after a move."""
    scope, new = {**layout.scope(rows), **move.scope}, dict[str, Numbers]()
    for name, row in zip(layout.names, rows, strict=True):
        if name in new:
            continue
        if isinstance(step := move.transitions.get(name), Linear):
            new |= _together(step, layout, scope, noise)
        else:
            new[name] = row if step is None else _stepped(move, name, row, layout, scope, noise)
    return [new[name] for name in layout.names]


def _together(step: Linear, layout: Layout, scope: Scope, noise: Noise) -> dict[str, Numbers]:
    if any(map(layout.is_discrete, step.names)):
        raise ModelError(f"{step} moves continuous unknowns only. Give each unknown a transition of its own.")
    matrix, root, valid = step.at(scope)
    if not np.all(valid):
        raise step.error(scope, valid)
    inputs = [*(scope[name] for name in step.names), *(noise.normal() for _ in step.names)]
    return {
        name: sum((a * x for a, x in zip(slopes + sds, inputs, strict=True) if not isinstance(a, float) or a), 0.0)
        for name, slopes, sds in zip(step.names, matrix, root, strict=True)
    }


def _stepped(move: Move, name: str, row: Array, layout: Layout, scope: Scope, noise: Noise) -> Numbers:
    step = move.transitions[name]
    if isinstance(step, Markov) and name in layout.states:
        return _next_states(step, name, row.astype(np.intp), layout, scope, noise.uniform())
    distribution = step.to if isinstance(step, Jump) else step.as_distribution(name)
    if distribution is None:
        raise _refusal(name, step)
    if layout.is_discrete(name) and not distribution.discrete:
        raise ModelError(
            f"{name} is discrete, but {shorten(step)} is continuous. Use Markov or a discrete distribution."
        )
    if isinstance(step, Jump) and isinstance(noise, Stream):
        return _jumped(step, name, row, layout, scope, noise)
    fresh = layout.row(name, draw(distribution.law(scope), noise))
    return np.where(noise.uniform() < np.exp(step.log_stay(scope)), row, fresh) if isinstance(step, Jump) else fresh


def _jumped(step: Jump, name: str, row: Array, layout: Layout, scope: Scope, stream: Stream) -> Array:
    """Few particles jump, and chance could leave a gap where they land. So their draws are stratified."""
    jumps, later = np.flatnonzero(stream.uniform() >= np.exp(step.log_stay(scope))), row.copy()
    levels = (stream.generator().permutation(len(jumps)) + stream.fraction()) / len(jumps)
    if len(jumps):
        law = step.to.law({**scope, **{used: scope[used][jumps] for used in step.to.names.intersection(layout.names)}})
        later[jumps] = layout.row(name, law.draw(levels) if isinstance(law, TableLaw) else law.quantile(levels))
    return later


@quiet
def few_jump(move: Move, layout: Layout, rows: Array) -> bool:
    """Whether it has a jump that can happen, but that hardly any of these particles will take."""
    stays = (
        step.log_stay({**layout.scope(rows), **move.scope})
        for step in move.transitions.values()
        if isinstance(step, Jump)
    )
    return any(0 < -np.expm1(logs).mean() * rows.shape[1] < FEW_IN_STATE for logs in stays)


def _refusal(name: str, step: Transition) -> ModelError:
    if isinstance(step, Markov):
        return ModelError(f"{shorten(step)} moves between listed states. Give {name} a dist.Categorical prior.")
    return step.refusal("Particle")


def _next_states(step: Markov, name: str, codes: Array, layout: Layout, scope: Scope, uniforms: Array) -> Array:
    states = layout.states[name]
    own = {used for expr in step.expressions for used in expr.names}.intersection(layout.names)
    shared = None if own else step.as_matrix(name, states, scope)

    def following(part: Array) -> Array:
        if shared is None:
            matrices = step.as_matrix(name, states, {**scope, **{used: scope[used][part] for used in own}})
            assert matrices is not None
            chances = matrices[np.arange(len(matrices)), codes[part]]
        else:
            chances = shared[codes[part]]
        return np.asarray(TableLaw(tuple(map(float, range(len(states)))), chances).draw(uniforms[part]))

    return in_blocks(following, np.arange(len(codes)), len(states) ** (2 if own else 1), most=2**20)


def stacked(rows: list[Numbers], size: int) -> Array:
    """One array, from rows of which some may be constants."""
    whole = np.empty((len(rows), size))
    for index, row in enumerate(rows):
        whole[index] = row
    return whole
