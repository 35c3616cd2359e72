"""What the conjugate filters share: a few numbers as state, which a batch holds as the rows of one array.

A family says which priors and likelihoods have its shape, and which laws answer its queries. It does so for
parameters that may be arrays, so that the same lines serve one filter and a batch of a million.
"""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self, TypeAlias

import attrs
import numpy as np

from seqbayes import marginals
from seqbayes.arrays import Array, Numbers, quiet
from seqbayes.dist import Distribution
from seqbayes.dist.law import Law
from seqbayes.errors import Answer, DataError, ModelError, shorten
from seqbayes.expr import Expr, Scope, Value
from seqbayes.filters.exact.conjugate.laws import chance_of, law_of
from seqbayes.filters.exact.conjugate.plan import Rows, plan_each
from seqbayes.filters.exact.filter import ExactBatch, ExactFilter
from seqbayes.filters.exact.tiles import log_fates
from seqbayes.filters.grid.still.filter import StillGrid
from seqbayes.filters.protocol import Batch, Declined, Filter, Reason, Record, smooth_still
from seqbayes.filters.steps import Steps
from seqbayes.kernels import conjugate as kernels
from seqbayes.likelihoods import Likelihood
from seqbayes.marginals import Univariate
from seqbayes.transitions import Move

Parameters: TypeAlias = Sequence[Numbers]
Priors: TypeAlias = Mapping[str, Distribution]


@attrs.frozen(eq=False)
class ConjugateFilter(ExactFilter):
    family: ClassVar[int]
    parameter_names: ClassVar[tuple[str, ...]]

    unknowns: tuple[str, ...]
    roles: tuple[str, ...]
    """The same names, in the family's own order."""
    state: tuple[float, ...]
    """The log evidence and the parameters, as the kernels lay them out."""

    # What a family supplies.

    @classmethod
    @abstractmethod
    def recognise(cls, priors: Priors, covariates: Scope) -> tuple[tuple[str, ...], Parameters] | None:
        """The roles and the parameters, if the priors have this family's shape. They may be improper."""

    @abstractmethod
    def rows(self, likelihood: Likelihood) -> Rows | None: ...

    @abstractmethod
    def laws(self, parameters: Parameters) -> dict[str, Law]:
        """The marginal law of each unknown."""

    @abstractmethod
    def next_law(self, parameters: Parameters, distribution: Distribution, covariates: Scope) -> Law | None:
        """The law of the next observation, if it has a closed form."""

    @abstractmethod
    def _total(self, log_constant: Array, u: Array, v: Array) -> tuple[float, float, float, float]:
        """Many rows as one, in the terms that `absorb` takes."""

    def given_totals(self, states: Array, steps: Steps, parameters: Scope, firsts: Array) -> Array | None:
        """A batch's last states in `scan_each`, if nothing moves and they follow from each key's totals."""
        return None

    @classmethod
    def batch_of(cls, priors: Priors, covariates: Scope, count: int) -> Batch | None:
        """A filter for each of `count` keys, if the priors have this family's shape."""
        if (found := cls.recognise(priors, covariates)) is None:
            return None
        proper = all(prior.proper for prior in priors.values())
        if not proper and cls.family != kernels.NORMAL:
            return None
        columns = [np.broadcast_to(value, count) for value in (0.0 if proper else np.nan, *found[1])]
        return ConjugateBatch(cls(tuple(priors), found[0], ()), np.stack(columns, axis=1, dtype=float))

    @quiet
    def state_of(self, prior: Distribution, scope: Scope) -> Parameters:
        """The state at a prior of this family. Where its parameters are unsound, that is a dead filter's."""
        if found := self.recognise({self.roles[0]: prior}, scope):
            return 0.0, *found[1]
        law, sound = prior.bind(scope)
        parameters = (np.where(sound, getattr(law, name), 1.0) for name in self.parameter_names)
        return log_fates(sound, prior.expressions, scope), *parameters

    # The steps.

    @property
    def log_evidence(self) -> float:
        return self.state[0]

    def with_state(self, state: Sequence[float]) -> Self:
        return type(self)(self.unknowns, self.roles, tuple(map(float, state)))

    def update(self, likelihood: Likelihood) -> Self:
        rows = self.rows(likelihood)
        if rows is None or not rows.fits.all():
            raise Declined(Reason.NO_CLOSED_FORM)
        state = list(self.state)
        kernels.absorb(self.family, state, *self._total(rows.log_constant, rows.u, rows.v))
        if not math.isfinite(state[-1]):
            raise DataError(f"{shorten(likelihood)} is so large that the arithmetic overflows. Use larger units.")
        return self.with_state(state)

    def fading(self, move: Move) -> tuple[Numbers, Parameters] | None:
        """The power that is kept and the parameters to fade toward, if the move forgets within the family."""
        forgetting = move.as_forgetting()
        found = forgetting and self.recognise(forgetting[1], move.scope)
        return (forgetting[0], found[1]) if forgetting and found and found[0] == self.roles else None

    def predict(self, move: Move) -> Self:
        state, fading = list(self.state), self.fading(move)
        if fading and kernels.fade(self.family, state, float(fading[0]), fading[1]):
            return self.with_state(state)
        raise Declined(Reason.NO_CLOSED_FORM)

    def batch(self) -> "ConjugateBatch":
        return ConjugateBatch.of([self])

    def smooth(self, steps: Steps) -> Batch | Sequence[Filter]:
        if steps.acting_moves:
            raise Declined(Reason.NO_CLOSED_FORM)
        return smooth_still(self, steps)

    # The queries.

    def _as_grid(self) -> StillGrid:
        return StillGrid.of(*self.as_priors(), self.log_evidence)

    def marginal(self, quantity: Expr) -> Univariate:
        laws = self.laws(self.state[1:])
        if (law := law_of(laws, quantity, {})) is not None:
            return marginals.of_law(law)
        name = min(quantity.names, default=self.roles[0])
        return marginals.of_transformed(laws[name], name, quantity)

    def predictive(self, distribution: Distribution) -> Univariate:
        law = self.next_law(self.state[1:], distribution, {}) if distribution.names else distribution.law()
        return self._as_grid().predictive(distribution) if law is None else marginals.of_law(law)

    def prob(self, condition: Expr) -> Answer:
        laws = self.laws(self.state[1:])
        if (chance := chance_of(laws, condition, {})) is not None:
            return Answer(float(chance))
        name = min(condition.names, default=self.roles[0])
        return marginals.prob_of(laws[name], name, condition)

    def corr(self, a: Expr, b: Expr) -> Answer:
        return self._as_grid().corr(a, b)

    def sample(self, n: int, rng: np.random.Generator) -> dict[str, Value]:
        return {name: law.sample(rng, n) for name, law in self.laws(self.state[1:]).items()}

    def columns(self, state: Sequence[Numbers]) -> dict[str, Numbers]:
        laws, columns = self.laws(state[1:]), {}
        for name in self.unknowns:
            columns[f"{name}_mean"], columns[f"{name}_sd"] = laws[name].mean(), laws[name].sd()
        return columns | {"log_evidence": state[0], "error": np.zeros_like(state[0])}

    def summary(self) -> dict[str, float]:
        return {name: float(value) for name, value in self.columns(self.state).items()}

    def record(self) -> Record:
        named = dict(zip(("log_evidence", *self.parameter_names), self.state, strict=True))
        return {"unknowns": self.unknowns, "names": self.roles, **named}

    @classmethod
    def from_record(cls, record: Record) -> Self:
        state = tuple(record[name] for name in ("log_evidence", *cls.parameter_names))
        return cls(tuple(record["unknowns"]), tuple(record["names"]), state)


@attrs.frozen(eq=False)
class ConjugateBatch(ExactBatch):
    template: ConjugateFilter
    """Gives the family and the names. Its own state is not used."""
    states: Array

    @classmethod
    def for_each(cls, template: ConjugateFilter, prior: Distribution, parameters: Scope, count: int) -> Self:
        """As `KalmanBatch.for_each`, from a prior of the template's family."""
        columns = template.state_of(prior, parameters)
        return cls(template, np.stack([np.broadcast_to(each, count) for each in columns], axis=1, dtype=float))

    @property
    def unknowns(self) -> tuple[str, ...]:
        return self.template.unknowns

    @property
    def _parameters(self) -> Parameters:
        """In the shape of the indices that it was taken at."""
        return list(np.moveaxis(self.states, -1, 0)[1:])

    @property
    def laws(self) -> dict[str, Law]:
        return self.template.laws(self._parameters)

    @property
    def log_likelihoods(self) -> Array:
        return self.states[:, 0]

    def moments(self, i: int) -> tuple[Array, Array]:
        law = self.laws[self.unknowns[i]]
        return law.mean(), law.sd()

    def __len__(self) -> int:
        return len(self.states)

    def __getitem__(self, index: int) -> ConjugateFilter:
        return self.template.with_state(self.states[index])

    def take(self, indices: slice | Array) -> Self:
        return attrs.evolve(self, states=self.states[indices])

    @classmethod
    def of(cls, filters: Sequence[ConjugateFilter]) -> Self:
        return cls(filters[0], np.array([each.state for each in filters]))

    def summaries(self) -> dict[str, Array]:
        return self.template.columns(list(self.states.T))

    def scan(self, steps: Steps, starts: Array, *, latest: bool) -> tuple[Self, Array]:
        usable = np.ones(len(steps), bool)
        kept, toward = self._fadings(steps, usable)
        data = np.zeros((len(steps.likelihoods), 3, len(steps)))
        for columns, likelihood in zip(data, steps.likelihoods, strict=True):
            if (rows := self.template.rows(likelihood)) is None:
                usable &= likelihood.weights == 0
            else:
                usable &= rows.fits
                columns[0], columns[1], columns[2] = rows.log_constant, rows.u, rows.v
        states, taken = self._through(self.states, starts, usable, (kept, toward, data), latest=latest)
        return attrs.evolve(self, states=states), taken

    def scan_each(self, steps: Steps, parameters: Scope, starts: Array, *, latest: bool) -> Self:
        """To the kernel, each key at each value of the parameters is one more key."""
        firsts, template = starts[:-1], self.template
        count, width = len(self) // len(firsts), self.states.shape[1]
        still = latest and not steps.acting_moves
        if still and (states := template.given_totals(self.states, steps, parameters, firsts)) is not None:
            return attrs.evolve(self, states=states)
        tables = plan_each(steps, self.unknowns[0], parameters, count, template.rows, template.state_of)
        starts = np.append(np.add.outer(np.arange(count) * len(steps), firsts), count * len(steps))
        states = self.states.reshape(-1, count, width).swapaxes(0, 1).reshape(-1, width)
        states, _ = self._through(states, starts, np.ones(starts[-1], bool), tables, latest=latest)
        return attrs.evolve(self, states=states.reshape(count, -1, width).swapaxes(0, 1).reshape(-1, width))

    def _through(
        self, states: Array, starts: Array, usable: Array, tables: tuple[Array, Array, Array], *, latest: bool
    ) -> tuple[Array, Array]:
        states, taken, (kept, toward, data) = np.array(states, order="C"), np.zeros(len(states), np.int64), tables
        trail = np.empty((0 if latest else len(usable), states.shape[1]))
        if len(states):
            scan = kernels.scan.choose(len(usable) * (len(kept) + len(data)) * kernels.PLAIN_SECONDS_PER_ROW)
            scan(self.template.family, states, np.array(starts, np.int64), usable, kept, toward, data, taken, trail)
        return states if latest else trail[: taken.sum()], taken

    def _fadings(self, steps: Steps, usable: Array) -> tuple[Array, Array]:
        """The moves as the kernel takes them. Rows on which one has no closed form are struck from `usable`."""
        kept, width = np.ones((len(steps.moves), len(steps))), self.states.shape[1] - 1
        targets: list[tuple[int, Array, Array]] = []
        for index, move in enumerate(steps.moves):
            rows = np.flatnonzero(move.dt)
            try:
                fading = self.template.fading(move.take(rows))
            except ModelError:  # the plain way finds the row that is to blame
                fading = None
            if fading is None:
                usable[rows] = False
            else:
                kept[index, rows] = fading[0]
                targets.append((index, rows, np.stack(np.broadcast_arrays(*fading[1]), axis=-1)))
        varies = any(target.ndim > 1 for _, _, target in targets)
        toward = np.zeros((len(kept), len(steps) if varies else 1, width))
        for index, rows, target in targets:
            toward[index, rows if varies else 0] = target
        return kept, toward

    def law(self, target: Expr | Distribution, covariates: Scope) -> Law | None:
        if isinstance(target, Distribution):
            return self.template.next_law(self._parameters, target, covariates)
        return law_of(self.laws, target, covariates)

    def prob(self, condition: Expr, covariates: Scope) -> Array | None:
        return chance_of(self.laws, condition, covariates)


def known_law(distribution: Distribution, covariates: Scope) -> Any:
    """The law, if the covariates settle it and keep every parameter in its domain; or else None."""
    if not distribution.names <= covariates.keys():
        return None
    law, valid = distribution.bind(covariates)
    return law if np.all(valid) else None
