"""Jointly normal unknowns, alone or in a batch. They stay exact while the steps are linear with normal noise."""

import functools
import math
from collections.abc import Sequence
from typing import Self

import attrs
import numpy as np

from seqbayes import marginals
from seqbayes.arrays import Array, Numbers
from seqbayes.dist import Distribution, Flat, LogNormal, Normal
from seqbayes.dist.law import Law
from seqbayes.dist.normal import LogNormalLaw, NormalLaw
from seqbayes.errors import Answer, ImpossibleObservationError, ModelError, shorten
from seqbayes.expr import Call, Expr, Name, Scope, Value, substitute
from seqbayes.filters.exact.blocks import refuse_smoothing_forgetfulness
from seqbayes.filters.exact.filter import ExactBatch, ExactFilter
from seqbayes.filters.exact.kalman.factors import Normals
from seqbayes.filters.exact.kalman.plan import (
    check_priors,
    moving,
    plan_each,
    plan_move,
    reading,
    unit_inverse,
)
from seqbayes.filters.exact.kalman.priors import normals_of
from seqbayes.filters.exact.kalman.reduction import affine_expr, affine_parts, ask_of_normals, reduce_to_normals
from seqbayes.filters.exact.kalman.smoother import smooth, smooth_diffuse
from seqbayes.filters.exact.tiles import scan_in_tiles
from seqbayes.filters.protocol import Declined, Reason, Record
from seqbayes.filters.steps import Steps
from seqbayes.hidden import is_hidden
from seqbayes.kernels import diffuse, kalman, square_root
from seqbayes.likelihoods import Likelihood
from seqbayes.marginals.correlation import corr_of_deviations
from seqbayes.marginals.ranges import chance_of_range
from seqbayes.transitions import LinearStep, Move

OUT_OF_RANGE = "a Gaussian belief holds variances, so an sd must be 0, or from 1e-150 to 1e150. Change the units."
UNDETERMINED = "the observations do not yet determine this, after a Flat prior. Add more, or use proper priors."
STANDARD = NormalLaw(0.0, 1.0)
_TILE = 2**21  # numbers in the arguments of the operations that are planned at once: 16 MB
# Up to six unknowns, one step is quicker on lists than on arrays. A state is longer while it is diffuse, and then
# takes the general way.
_LIST_LENGTHS = {size: square_root.state_size(size) for size in range(1, 7)}


@attrs.define(eq=False)  # never changed, but a frozen class is slow to make
class KalmanFilter(ExactFilter):
    kind = form = "gaussian"
    warning = None

    unknowns: tuple[str, ...]
    state: tuple[float, ...]
    """The mean and the factors of the covariance, as the Kalman kernel holds them."""
    log_evidence: float

    @staticmethod
    def from_root(unknowns: tuple[str, ...], means: Array, root: Array) -> "KalmanFilter":
        """With the covariance `root @ root.T`. Adding it to a state of zero makes the kernel do the factoring."""
        size = len(unknowns)
        zero = KalmanBatch.from_factors(unknowns, np.zeros((size, 1)), np.zeros((size, 1)), np.eye(size))
        batch, (taken,) = zero.apply([moving(LinearStep(np.eye(size), means, root), True)])
        if not taken:
            raise ModelError(OUT_OF_RANGE)
        return batch[0]

    def batch(self) -> "KalmanBatch":
        return KalmanBatch.of([self])

    def quick_update(self, likelihood: Likelihood) -> "KalmanFilter | None":
        """On lists, if this is one plain reading of a few unknowns and nothing goes wrong."""
        size = len(self.unknowns)
        if _LIST_LENGTHS.get(size) == len(self.state) and (one := likelihood.as_reading(self.unknowns)):
            state, (value, slopes, sd, log_constant) = [*self.state], one
            gain = square_root.read(state, value, slopes, sd, log_constant, [0.0] * size, size)
            if math.isfinite(sum(state, gain)):
                return KalmanFilter(self.unknowns, tuple(state), self.log_evidence + gain)
        return None

    def update(self, likelihood: Likelihood) -> "KalmanFilter":
        if (later := self.quick_update(likelihood)) is not None:
            return later
        readings = likelihood.as_readings(self.unknowns)
        if readings is None:
            return self.update_without_closed_form(likelihood)
        # The order of updates does not matter, so a grid is left only the rows that need it.
        others = np.flatnonzero(~readings.fits)
        exact = attrs.evolve(readings, fits=np.array(True), value=np.where(readings.fits, readings.value, np.nan))
        batch, (taken,) = self.batch().apply([reading(exact)], len(likelihood))
        if taken < len(likelihood):
            raise _impossible(likelihood.describe(taken), int(taken))
        return batch[0].update_without_closed_form(likelihood.take(others)) if len(others) else batch[0]

    def update_without_closed_form(self, likelihood: Likelihood) -> "KalmanFilter":
        batch = self.batch()
        if batch.variances.any():
            raise Declined(Reason.NO_CLOSED_FORM, (self, likelihood))
        gain = likelihood.log_value(dict(zip(self.unknowns, batch.means, strict=True))).item()
        if gain == -math.inf:
            raise _impossible(likelihood.describe(int(np.argmax(likelihood.weights > 0))))
        return attrs.evolve(self, log_evidence=self.log_evidence + gain)

    def quick_predict(self, move: Move) -> "KalmanFilter | None":
        """As `quick_update`."""
        size = len(self.unknowns)
        if _LIST_LENGTHS.get(size) == len(self.state) and (step := _listed_step(move, self.unknowns)):
            state, (matrix, offset, noise, work) = [*self.state], step
            square_root.move(state, matrix, offset, noise, work.copy(), size)
            if math.isfinite(sum(state)):
                return KalmanFilter(self.unknowns, tuple(state), self.log_evidence)
        return None

    def predict(self, move: Move) -> "KalmanFilter":
        if (later := self.quick_predict(move)) is not None:
            return later
        if (operations := plan_move(move, self.unknowns)) is None:
            raise Declined(Reason.NO_CLOSED_FORM)
        batch, (taken,) = self.batch().apply(operations)
        if not taken:
            raise ModelError(
                f"after {shorten(next(iter(move.transitions.values())))}, the mean or the variance is not finite. "
                "Check the transition, or use units that keep the unknowns nearer 1."
            )
        return batch[0]

    def _lacks(self, *expressions: Expr) -> bool:
        """Whether they need something that is not yet determined."""
        return math.isnan(self.log_evidence) and self.batch().lacks(expressions, {})

    def as_priors(self) -> tuple[dict[str, Distribution], list[Likelihood]]:
        """Each unknown is normal given those before it, or else flat."""
        batch = self.batch()
        means, slopes = batch.means[:, 0], np.eye(len(self.unknowns)) - unit_inverse(batch.lower.transpose(2, 0, 1))[0]
        return {
            name: Normal(mean=affine_expr(mean - row @ means, row, self.unknowns), sd=math.sqrt(variance))
            if variance >= 0
            else Flat()
            for name, row, mean, variance in zip(self.unknowns, slopes, means, batch.variances[:, 0], strict=True)
        }, []

    def smooth(self, steps: Steps) -> "KalmanBatch":
        if (smoothed := self.batch().smooth(steps, np.array([0, len(steps)]))) is None:
            raise Declined(Reason.NO_CLOSED_FORM)
        return smoothed

    def _exact_law(self, target: Expr | Distribution) -> Law | None:
        law = self.batch().law(target, {})
        normal = law.log if isinstance(law, LogNormalLaw) else law
        if not isinstance(normal, NormalLaw):
            return None
        normal = NormalLaw(float(normal.loc[0]), float(normal.scale[0]))
        return LogNormalLaw(normal) if isinstance(law, LogNormalLaw) else normal

    def _law_of(self, name: str) -> NormalLaw:
        i, size, state = self.unknowns.index(name), len(self.unknowns), self.state
        if _LIST_LENGTHS.get(size) != len(state):
            return NormalLaw(*(float(moment[0]) for moment in self.batch().moments(i)))
        terms = ((state[square_root.column(j, size) + i], state[size + j]) for j in range(i))
        return NormalLaw(state[i], math.sqrt(sum((slope * d * slope for slope, d in terms), state[size + i])))

    def marginal(self, quantity: Expr) -> marginals.Univariate:
        if self._lacks(quantity):
            return marginals.Undefined(UNDETERMINED)
        if isinstance(quantity, Name):  # a loop asks this at every step, so it takes a short way
            return marginals.of_law(self._law_of(quantity.name))
        if law := self._exact_law(quantity):
            return marginals.of_law(law)
        names, forms = reduce_to_normals(self.batch(), [quantity])
        reduced = substitute(quantity, forms)
        if len(quantity.names) == 1 and names:  # in its own name and units, so that a message about it makes sense
            (name,) = quantity.names
            return marginals.of_transformed(self._law_of(name), name, quantity)
        if len(names) == 1:
            return marginals.of_transformed(STANDARD, names[0], reduced)
        return ask_of_normals(names, lambda plain: plain.marginal(reduced))

    def predictive(self, distribution: Distribution) -> marginals.Univariate:
        if self._lacks(*distribution.expressions):
            return marginals.Undefined(UNDETERMINED)
        if law := self._exact_law(distribution):
            return marginals.of_law(law)
        names, forms = reduce_to_normals(self.batch(), distribution.expressions)
        if not names:
            return marginals.of_law(distribution.substitute(forms).law())
        return ask_of_normals(names, lambda plain: plain.predictive(distribution.substitute(forms)))

    def prob(self, condition: Expr) -> Answer:
        if (exact := self.batch().prob(condition, {})) is not None and not np.isnan(exact[0]):
            return Answer(float(exact[0]))
        if self._lacks(condition):
            return Answer.undefined(UNDETERMINED)
        names, forms = reduce_to_normals(self.batch(), [condition])
        if len(names) <= 1:
            return marginals.prob_of(STANDARD, "z1", substitute(condition, forms))
        return ask_of_normals(names, lambda plain: plain.prob(substitute(condition, forms)))

    def corr(self, a: Expr, b: Expr) -> Answer:
        if self._lacks(a, b):
            return Answer.undefined(UNDETERMINED)
        batch = self.batch()
        first, second = batch.combination(a, {}), batch.combination(b, {})
        if first and second:
            return corr_of_deviations(np.hstack([first[1], second[1]]).T, a, b)
        names, forms = reduce_to_normals(batch, [a, b])
        return ask_of_normals(names, lambda plain: plain.corr(substitute(a, forms), substitute(b, forms)))

    def sample(self, n: int, rng: np.random.Generator) -> dict[str, Value]:
        if (batch := self.batch()).diffuse.any():
            raise ModelError("a belief cannot be sampled while it is improper. Update it first, or use proper priors.")
        draws = batch.means + batch.roots[0] @ rng.standard_normal((len(self.unknowns), n))
        return dict(zip(self.unknowns, draws, strict=True))

    def record(self) -> Record:
        batch = self.batch()
        factors = {"mean": batch.means[:, 0], "variances": np.abs(batch.variances[:, 0]), "lower": batch.lower[..., 0]}
        if batch.diffuse.any():
            factors["diffuse"] = np.flatnonzero(batch.variances < 0)
        return {"unknowns": self.unknowns, **factors, "log_evidence": self.log_evidence}

    @classmethod
    def from_record(cls, record: Record) -> Self:
        mean, variances, lower = (np.array(record[key], float)[..., None] for key in ("mean", "variances", "lower"))
        variances[np.array(record.get("diffuse", ()), int)] *= -1
        *state, _ = Normals.from_factors(record["unknowns"], mean, variances, lower).columns[:, 0].tolist()
        return cls(tuple(record["unknowns"]), tuple(state), record["log_evidence"])


@attrs.frozen(eq=False)
class KalmanBatch(Normals, ExactBatch):
    @classmethod
    def from_priors(cls, priors: dict[str, Distribution], covariates: Scope, count: int) -> Self | None:
        """A filter for each key, if the priors are Flat, or Normal with means that are affine in earlier unknowns."""
        batch = cls.for_each(priors, covariates, count)
        if batch is not None and batch.log_likelihoods.any():
            check_priors(priors, covariates)
            raise ModelError(OUT_OF_RANGE)
        return batch

    @classmethod
    def for_each(cls, priors: dict[str, Distribution], parameters: Scope, count: int) -> Self | None:
        """A filter for each entry of some parameters, if the priors have this batch's form given those.

        A filter whose prior has a parameter outside its domain, or overflows, is dead: see `log_likelihoods`.
        """
        if not all(isinstance(prior, Normal | Flat) for prior in priors.values()):
            return None
        varies = any(not prior.names.isdisjoint(parameters) for prior in priors.values())
        start = normals_of(priors, parameters) if varies else _fixed_start(*priors.items())
        if start is None:
            return None
        return cls(start.unknowns, np.broadcast_to(start.columns, (len(start.columns), count)), start.proper)

    @classmethod
    def of(cls, filters: Sequence[KalmanFilter]) -> Self:
        height = max(len(each.state) for each in filters)  # those that are settled are shorter
        columns = [each.state + (0.0,) * (height - len(each.state)) + (each.log_evidence,) for each in filters]
        return cls(filters[0].unknowns, np.array(columns).T)

    def __getitem__(self, index: int) -> KalmanFilter:
        *state, log_evidence = self.columns[:, index].tolist()
        flag = diffuse.parts(len(self.unknowns))[0]
        state = state if any(state[flag : flag + 1]) else state[:flag]
        return KalmanFilter(self.unknowns, tuple(state), log_evidence if self.proper else math.nan)

    def summaries(self) -> dict[str, Array]:
        columns: dict[str, Array] = {}
        for i, name in enumerate(self.unknowns):
            if not is_hidden(name):
                columns[f"{name}_mean"], columns[f"{name}_sd"] = self.moments(i)
        log_evidence = self.columns[-1] if self.proper else np.full(len(self), np.nan)
        return columns | {"log_evidence": log_evidence, "error": np.broadcast_to(0.0, len(self))}

    def scan_each(self, steps: Steps, parameters: Scope, starts: Array, *, latest: bool) -> Self:
        size, states, count = len(self.unknowns), np.array(self.columns, order="C"), len(self) // (len(starts) - 1)
        trail = np.empty((len(states), 0 if latest else len(steps) * count))
        seconds = self.seconds_in_lanes(
            len(steps) * len(steps.moves), len(steps) * len(steps.likelihoods), len(starts) - 1
        )
        variant = *self.variant, True if steps.moves else None
        forward = kalman.forward_each.choose(seconds, variant)

        def advance(steps: Steps, parameters: Scope, rows: slice, filters: slice) -> None:
            layout, pool, entries = plan_each(steps, self.unknowns, parameters)
            span, work = (filters.start, filters.stop), self.scratch_for(layout)
            forward(*variant, layout, pool, entries, starts - rows.start, span, states, trail, *work)

        scan_in_tiles(steps, parameters, count, size, _TILE, advance, compiled=forward is not kalman.forward_each.plain)
        later = self.holding(states if latest else trail)
        later.bury()
        return later

    @property
    def log_likelihoods(self) -> Array:
        return np.asarray(self.columns[-1])

    def smooth(self, steps: Steps, starts: Array) -> Self | None:
        refuse_smoothing_forgetfulness(steps)
        smoothed = smooth_diffuse(self, steps, starts) if self.unsettled else smooth(self, steps, starts)
        if smoothed is None:
            return None
        columns, spare = smoothed.columns, len(self.columns) - len(smoothed.columns)
        if spare:  # as tall as this batch's, so that the two can be joined
            columns = np.insert(columns, [-1] * spare, 0.0, axis=0)
        return self.holding(columns)

    def lacks(self, expressions: Sequence[Expr], covariates: Scope) -> bool:
        """Whether they need something that is not yet determined."""
        parts = (part for expr in expressions for part in affine_parts(expr, self.unknowns))
        return bool(self.diffuse.any()) and any(np.isnan(self.loadings(part, covariates)[0]).any() for part in parts)

    def _normal(self, quantity: Expr, covariates: Scope, scatter: Numbers = 0.0) -> NormalLaw | None:
        if (combination := self.combination(quantity, covariates)) is None:
            return None
        return NormalLaw(combination[0], np.sqrt(np.square(combination[1]).sum(axis=0) + np.square(scatter)))

    def law(self, target: Expr | Distribution, covariates: Scope) -> Law | None:
        if isinstance(target, Normal | LogNormal):
            parts, scatter = target.location_and_scatter, target.scatter(covariates)
            if parts is None or scatter is None or not np.all(target.bind({**covariates, **self._centre})[1]):
                return None
            law = self._normal(parts[0], covariates, scatter)
            return LogNormalLaw(law) if law and isinstance(target, LogNormal) else law
        if isinstance(target, Distribution):
            return None
        if isinstance(target, Call) and target.function == "exp":
            law = self._normal(target.arguments[0], covariates)
            return law and LogNormalLaw(law)
        return self._normal(target, covariates)

    @property
    def _centre(self) -> Scope:
        return dict(zip(self.unknowns, self.means, strict=True))

    def prob(self, condition: Expr, covariates: Scope) -> Array | None:
        return chance_of_range(condition, self.unknowns, covariates, lambda quantity: self.law(quantity, covariates))


@functools.lru_cache(maxsize=32)
def _fixed_start(*priors: tuple[str, Distribution]) -> Normals | None:
    """Newton's method or a grid's search asks for the same one many times."""
    return normals_of(dict(priors), {})


@functools.lru_cache(maxsize=32)
def _listed_step(move: Move, unknowns: tuple[str, ...]) -> tuple[list[float], ...] | None:
    if (step := move.as_linear(unknowns)) is None:
        return None
    noise = [0.0] * square_root.state_size(size := len(unknowns))
    square_root.factor(noise, step.noise_root.ravel().tolist(), [0.0] * square_root.work_size(size), size)
    return step.matrix.ravel().tolist(), step.offset.tolist(), noise, [0.0] * square_root.work_size(size)


def _impossible(observation: str, row: int | None = None) -> ImpossibleObservationError:
    remedy = "Correct the value, or allow for more noise."
    return ImpossibleObservationError(f"observing {observation} is impossible, given what is known. {remedy}", row)
