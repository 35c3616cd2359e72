"""The public face of a grid. One of two engines does the work: `Still` until an unknown moves, and then `Moving`."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from seqbayes.arrays import Array
from seqbayes.beliefs.belief import Belief, read_priors
from seqbayes.dist import Distribution, Normal
from seqbayes.errors import ModelError, warn
from seqbayes.expr import Expr, Value
from seqbayes.filters.grid import moving
from seqbayes.filters.grid.bounds import bounded, side_of
from seqbayes.filters.grid.moving import Moving
from seqbayes.filters.grid.still.filter import Still
from seqbayes.filters.grid.still.placing import Doubt
from seqbayes.filters.steps import Steps, Stretch
from seqbayes.likelihoods import Likelihood
from seqbayes.marginals import Marginal, on_lattice, undefined
from seqbayes.numerics.lattice import Lattice, Masses
from seqbayes.transitions import Move

MOST_UNKNOWNS = 3


@attrs.frozen(init=False, eq=False, repr=False)
class Grid(Belief):
    """One to three continuous unknowns, with any priors and any likelihood. It places itself, so it takes no bounds.

    >>> from seqbayes import dist
    >>> belief = Grid({"x": dist.Normal(mean=0, sd=1)}).update(dist.Normal(mean="x", sd=1).observe(100.0))
    >>> belief
    Grid(x_mean=50, x_sd=0.707107, log_evidence=-2501.27)
    """

    kind = "grid"

    _engine: Still | Moving

    def __init__(self, priors: Mapping[str, Distribution]) -> None:
        self._set(_engine=Still.of(_read_priors(priors), 0.0, ()))
        if self.warning:
            warn(self.warning)

    @classmethod
    def _taking_over(
        cls, priors: dict[str, Distribution], log_evidence: float, history: Sequence[Likelihood] = ()
    ) -> "Grid":
        """The belief that is the priors times the history, with the log evidence so far."""
        return _holding(Still.of(_read_priors(priors), log_evidence, history), 0)

    @property
    def unknowns(self) -> tuple[str, ...]:
        return tuple(axis.name for axis in self._engine.support)

    @property
    def log_evidence(self) -> float:
        return self._engine.log_evidence

    @property
    def error(self) -> float:
        return self._engine.error

    @property
    def warning(self) -> str | None:
        return self._engine.warning

    @property
    def _priors(self) -> Mapping[str, Distribution]:
        priors = self._engine.target.priors if isinstance(self._engine, Still) else ()
        return {name: p for name, p in zip(self.unknowns, priors, strict=False) if isinstance(p, Distribution)}

    def _summary(self) -> dict[str, float]:
        return self._engine.summary()

    def _update(self, likelihood: Likelihood) -> "Grid":
        return _holding(self._engine.update(likelihood), self._seen)

    def _predict(self, move: Move) -> "Grid":
        if isinstance(self._engine, Still) and self._engine.target.is_unchanged_by(move):
            return self
        if side := side_of(move, self.unknowns):
            return _holding(self._bounded(self._proper("move"), side), self._seen)
        if isinstance(engine := self._engine, Still):
            self._proper("move")
            engine = Moving.start(engine)
        return _holding(engine.predict(move), self._seen)

    def _bounded(self, masses: Masses, side: int) -> Still:
        engine, chart = self._engine, Lattice.chart(masses.lattice.axes)

        def log_density(u: Array) -> Array:
            if isinstance(engine, Still):
                return engine.target.log_mass(chart, [u])
            return np.asarray(on_lattice.log_density(masses, chart.values([u])) + chart.log_volume([u]))

        still = Still.start(bounded(masses, log_density, engine.support[0], side), engine.log_evidence)
        return attrs.evolve(
            still, inherited_error=engine.error, inherited_warning=engine.warning or still.inherited_warning
        )

    def _scan(self, steps: Steps) -> Stretch | None:
        if (scanned := self._engine.scan(steps)) is None:
            return None
        return Stretch(scanned[0], _holding(scanned[1], self._seen))

    def _smooth(self, steps: Steps) -> Sequence["Grid"]:
        moves = [move for move in steps.moves if move.transitions and np.any(move.dt)]
        if not moves:
            final = self._engine
            for likelihood in steps.likelihoods:
                final = final if likelihood.is_empty else final.update(likelihood)
            return [_holding(final, self._seen)] * len(steps)
        if any(side_of(move, self.unknowns) for move in moves):
            raise ModelError(
                "a series with UpperBound or LowerBound cannot be smoothed, since a bound does not say how the new "
                "value depends on the old. Give a distribution such as Uniform(low=0, high=x), or do not smooth."
            )
        if self._masses is None and (rest := steps.with_first_row_idle()):  # the first row may settle a vague prior
            first = steps.apply(self, 0)
            if isinstance(first, Grid) and first._masses is not None:
                return first._smooth(rest)
        self._proper("smooth over moves")
        return [_holding(engine, self._seen) for engine in moving.smooth(self._engine, steps)]

    @property
    def _masses(self) -> Masses | None:
        """None while the posterior is improper."""
        return None if isinstance(self._engine, Still) and self._engine.improper else self._engine.masses

    def _proper(self, verb: str) -> Masses:
        if (masses := self._masses) is None:
            raise ModelError(f"a grid cannot {verb} while it is improper. Update it first, or use proper priors.")
        return masses

    def _marginal(self, quantity: Expr) -> Marginal:
        masses = self._masses
        return on_lattice.marginal(masses, quantity) if masses else _IMPROPER

    def _predictive(self, distribution: Distribution) -> Marginal:
        masses = self._masses
        return on_lattice.predictive(masses, distribution) if masses else _IMPROPER

    def _prob(self, condition: Expr) -> float:
        masses = self._masses
        return on_lattice.prob(masses, condition) if masses else _IMPROPER.mean()

    def _corr(self, a: Expr, b: Expr) -> float:
        masses = self._masses
        return on_lattice.corr(masses, a, b) if masses else _IMPROPER.mean()

    def _sample(self, n: int, rng: np.random.Generator) -> dict[str, Value]:
        return dict(on_lattice.sample(self._proper("be sampled"), n, rng))


_IMPROPER = undefined(Doubt.IMPROPER.value)


@attrs.frozen(init=False, eq=False, repr=False)
class GaussianGrid(Grid):
    """Shorthand for the `Grid` of one unknown with a normal prior."""

    def __init__(self, mean: float, sd: float, *, name: str = "x") -> None:
        super().__init__({name: Normal(mean=mean, sd=sd)})


def _holding(engine: Still | Moving, seen: int) -> Grid:
    grid = object.__new__(Grid)
    grid._set(_engine=engine, _seen=seen)
    return grid


def _read_priors(given: Any) -> dict[str, Distribution]:
    priors = read_priors(given)
    if len(priors) > MOST_UNKNOWNS:
        raise ModelError(f"a Grid holds at most {MOST_UNKNOWNS} unknowns, and this has {len(priors)}. Use Particle.")
    for name, prior in priors.items():
        if prior.discrete:
            raise ModelError(
                f'a Grid holds continuous unknowns, but "{name}" is discrete. Use Categorical or Particle.'
            )
        if np.any(prior.lacks_density({})):
            raise ModelError(
                f'the prior of "{name}" has no spread. Give it an sd above 0, or write the number instead.'
            )
    return priors
