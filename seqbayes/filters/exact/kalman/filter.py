"""The belief about jointly normal unknowns. It stays exact while the steps are linear with normal noise."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Self

import attrs
import numpy as np
from numpy.typing import ArrayLike

from seqbayes import marginals
from seqbayes.arrays import Array, frozen_array
from seqbayes.beliefs.belief import Belief
from seqbayes.dist import Distribution, Normal
from seqbayes.dist.law import Law
from seqbayes.dist.normal import LogNormalLaw, NormalLaw
from seqbayes.errors import ImpossibleObservationError, ModelError, shorten
from seqbayes.expr import Constant, Expr, Name, Value, substitute
from seqbayes.filters.exact.blocks import past_first_stop
from seqbayes.filters.exact.kalman.factors import GaussianStack
from seqbayes.filters.exact.kalman.moments import read_moments
from seqbayes.filters.exact.kalman.plan import plan_move, reading, unit_inverse
from seqbayes.filters.exact.kalman.reduction import affine_expr, reduce_to_normals
from seqbayes.filters.grid import MOST_UNKNOWNS, Grid
from seqbayes.filters.protocol import Stack
from seqbayes.filters.steps import Steps
from seqbayes.kernels import kalman
from seqbayes.likelihoods import Likelihood
from seqbayes.marginals.correlation import correlation
from seqbayes.transitions import Move

STANDARD = NormalLaw(0.0, 1.0)
_SMALL = 6  # up to this many unknowns, one step is quicker on lists than by way of arrays and the compiled kernel


@attrs.frozen(init=False, eq=False, repr=False)
class Gaussian(Belief):
    """A Kalman filter: `Gaussian(mean, sd)` for one unknown, or `Gaussian(mean={name: m}, cov=matrix)` for several.

    >>> level = Gaussian(mean=0, sd=2).update(Normal(mean="x", sd=2).observe(3))
    >>> level.mean(), level.cov
    (1.5, array([[2.]]))
    """

    kind = "gaussian"

    _unknowns: tuple[str, ...]
    _state: tuple[float, ...]
    """The mean and the factors of the covariance, as the Kalman kernel holds them."""
    _log_evidence: float

    def __init__(
        self,
        mean: float | Mapping[str, float] = 0,
        sd: float | None = None,
        *,
        cov: ArrayLike | None = None,
        name: str | None = None,
    ) -> None:
        self._set(**attrs.asdict(read_moments(mean, sd, cov, name).belief(0), recurse=False))

    @property
    def unknowns(self) -> tuple[str, ...]:
        return self._unknowns

    @property
    def log_evidence(self) -> float:
        return self._log_evidence

    @property
    def cov(self) -> Array:
        """The covariance matrix, in the order of `unknowns`."""
        stack = self._stack()
        cov = stack.lower[..., 0] * stack.variances[:, 0] @ stack.lower[..., 0].T
        return frozen_array((cov + cov.T) / 2)

    def _stack(self) -> GaussianStack:
        return GaussianStack.of([self])

    def _summary(self) -> dict[str, float]:
        return {name: float(column[0]) for name, column in self._stack().summaries().items()}

    def _update(self, likelihood: Likelihood) -> Belief:
        size = len(self._unknowns)
        if size <= _SMALL and (one := likelihood.as_reading(self._unknowns)):
            state = list(self._state)
            gain = kalman.read(state, *one, [0.0] * size, size)
            if math.isfinite(gain + sum(state)):
                return self._with(state, gain)
        readings = likelihood.as_readings(self._unknowns)
        if readings is None:
            return self._update_without_closed_form(likelihood)
        # The order of updates does not matter, so a grid is left only the rows that need it.
        others = np.flatnonzero(~readings.fits)
        exact = attrs.evolve(readings, fits=np.array(True), value=np.where(readings.fits, readings.value, np.nan))
        stack, (taken,) = self._stack().apply([reading(exact)], len(likelihood))
        if taken < len(likelihood):
            raise _impossible(likelihood.describe(taken), int(taken))
        return stack.belief(0)._update_without_closed_form(likelihood.take(others)) if len(others) else stack.belief(0)

    def _update_without_closed_form(self, likelihood: Likelihood) -> Belief:
        stack, observation = self._stack(), likelihood.describe(int(np.argmax(likelihood.weights > 0)))
        if stack.variances.any():
            return self._as_grid(observation)._update(likelihood)
        gain = likelihood.log_value(dict(zip(self._unknowns, stack.means, strict=True))).item()
        if gain == -math.inf:
            raise _impossible(observation)
        return self._with(list(self._state), gain)

    def _predict(self, move: Move) -> Belief:
        size = len(self._unknowns)
        if size <= _SMALL and (step := _listed_step(move, self._unknowns)):
            state = list(self._state)
            kalman.move(state, *step, [0.0] * kalman.work_size(size), size)
            if math.isfinite(sum(state)):
                return self._with(state, 0.0)
        if (operations := plan_move(move, self._unknowns)) is None:
            if any("Grid" not in step.takers for step in move.transitions.values()):
                raise move.refusal("Gaussian")
            if priors := self._drawn_from_a_point(move):
                return Grid._taking_over(priors, self._log_evidence)
            return self._as_grid(", ".join(map(str, move.transitions.values())))._predict(move)
        stack, (taken,) = self._stack().apply(operations)
        if not taken:
            raise ModelError(
                f"after {shorten(next(iter(move.transitions.values())))}, the mean or the variance is not finite. "
                "Check the transition, or use units that keep the unknowns nearer 1."
            )
        return stack.belief(0)

    def _drawn_from_a_point(self, move: Move) -> dict[str, Distribution] | None:
        """From a state that is known exactly, which no grid can hold, the transitions themselves are the new priors."""
        if self._stack().variances.any() or not len(move.transitions) == len(self._unknowns) <= MOST_UNKNOWNS:
            return None
        known = {**move.scope, **dict(zip(self._unknowns, self._state, strict=False))}
        constants = {name: Constant(value) for name, value in known.items()}
        priors = {}
        for name in self._unknowns:
            if (draw := move.transitions[name].as_distribution(name)) is None or draw.discrete:
                return None
            priors[name] = draw.substitute(constants)
        return priors

    def _with(self, state: list[float], gain: float) -> "Gaussian":
        return Gaussian._of(self._unknowns, tuple(state), self._log_evidence + gain, self._seen)

    @classmethod
    def _of(cls, unknowns: tuple[str, ...], state: tuple[float, ...], log_evidence: float, seen: int = 0) -> Self:
        belief = object.__new__(cls)
        belief.__attrs_init__(seen, unknowns, state, log_evidence)
        return belief

    def _as_grid(self, step: str) -> Belief:
        """The same belief as a grid: each unknown is normal given those before it."""
        if len(self._unknowns) > MOST_UNKNOWNS:
            raise ModelError(
                f"a Gaussian belief has no closed form for {shorten(step, 100)}, and its {len(self._unknowns)} "
                f"unknowns are more than a Grid's {MOST_UNKNOWNS}. Use Particle."
            )
        stack, priors = self._stack(), dict[str, Distribution]()
        slopes = np.eye(len(self._unknowns)) - unit_inverse(stack.lower.transpose(2, 0, 1))[0]
        for name, row, mean, variance in zip(
            self._unknowns, slopes, stack.means[:, 0], stack.variances[:, 0], strict=True
        ):
            if variance == 0:
                raise ModelError(
                    f'a Gaussian belief has no closed form for {shorten(step, 100)}, and a Grid cannot hold "{name}", '
                    "which is known exactly. Give it an sd above 0."
                )
            location = affine_expr(mean - row @ stack.means[:, 0], row, self._unknowns)
            priors[name] = Normal(mean=location, sd=math.sqrt(variance))
        return Grid._taking_over(priors, self._log_evidence)

    def _smooth(self, steps: Steps) -> Stack | Sequence[Belief]:
        if (smoothed := self._stack().smooth(steps, np.array([0, len(steps)]))) is not None:
            return smoothed
        past_first_stop(self._stack(), steps)  # it raises, unless that row only needs a grid
        return self._as_grid("this series")._smooth(steps)

    def _exact_law(self, target: Expr | Distribution) -> Law | None:
        law = self._stack().law(target, {})
        normal = law.log if isinstance(law, LogNormalLaw) else law
        if not isinstance(normal, NormalLaw):
            return None
        normal = NormalLaw(float(normal.loc[0]), float(normal.scale[0]))
        return LogNormalLaw(normal) if isinstance(law, LogNormalLaw) else normal

    def _law_of(self, name: str) -> NormalLaw:
        i = self._unknowns.index(name)
        return NormalLaw(self._state[i], float(self._stack().sds(i)[0]))

    def _marginal(self, quantity: Expr) -> marginals.Marginal:
        if isinstance(quantity, Name):  # a loop asks this at every step, so it takes a short way
            return marginals.of_law(self._law_of(quantity.name))
        if law := self._exact_law(quantity):
            return marginals.of_law(law)
        names, forms = reduce_to_normals(self._stack(), [quantity])
        reduced = substitute(quantity, forms)
        if len(quantity.names) == 1 and names:  # in its own name and units, so that a message about it makes sense
            (name,) = quantity.names
            return marginals.of_transformed(self._law_of(name), name, quantity)
        if len(names) == 1:
            return marginals.of_transformed(STANDARD, names[0], reduced)
        return _standard_normals(names, quantity)._marginal(reduced)

    def _predictive(self, distribution: Distribution) -> marginals.Marginal:
        if law := self._exact_law(distribution):
            return marginals.of_law(law)
        names, forms = reduce_to_normals(self._stack(), distribution.expressions)
        if not names:
            return marginals.of_law(distribution.substitute(forms).law())
        return _standard_normals(names, distribution)._predictive(distribution.substitute(forms))

    def _prob(self, condition: Expr) -> float:
        if (exact := self._stack().prob(condition, {})) is not None:
            return float(exact[0])
        names, forms = reduce_to_normals(self._stack(), [condition])
        if len(names) <= 1:
            return marginals.prob_of(STANDARD, "z1", substitute(condition, forms))
        return _standard_normals(names, condition)._prob(substitute(condition, forms))

    def _corr(self, a: Expr, b: Expr) -> float:
        stack = self._stack()
        first, second = stack.combination(a, {}), stack.combination(b, {})
        if first and second:
            return correlation(np.hstack([first[1], second[1]]).T, a, b)
        names, forms = reduce_to_normals(stack, [a, b])
        return _standard_normals(names, a)._corr(substitute(a, forms), substitute(b, forms))

    def _sample(self, n: int, rng: np.random.Generator) -> dict[str, Value]:
        stack = self._stack()
        draws = stack.means + stack.roots[0] @ rng.standard_normal((len(self._unknowns), n))
        return dict(zip(self._unknowns, draws, strict=True))


@functools.lru_cache(maxsize=32)
def _listed_step(move: Move, unknowns: tuple[str, ...]) -> tuple[list[float], list[float], list[float]] | None:
    if (step := move.as_linear(unknowns)) is None:
        return None
    return step.matrix.ravel().tolist(), step.offset.tolist(), step.noise_root.ravel().tolist()


def _impossible(observation: str, row: int | None = None) -> ImpossibleObservationError:
    remedy = "Correct the value, or allow for more noise."
    return ImpossibleObservationError(f"observing {observation} is impossible, given what is known. {remedy}", row)


def _standard_normals(names: tuple[str, ...], query: object) -> Belief:
    """A belief that can answer any query about these independent standard normals."""
    priors = dict.fromkeys(names or ("z1",), Normal(mean=0, sd=1))
    if len(priors) <= MOST_UNKNOWNS:
        return Grid(priors)
    raise ModelError(
        f'"{shorten(query)}" depends on {len(names)} combinations of the unknowns, and a Gaussian belief can '
        f"integrate over {MOST_UNKNOWNS}. Work it out from the draws of sample(n), or use Particle."
    )
