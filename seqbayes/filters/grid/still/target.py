"""What a still grid approximates: priors times history, which can be evaluated exactly at any point."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from seqbayes.arrays import Array, Numbers, log_sum_exp, quiet
from seqbayes.dist import Distribution, Flat
from seqbayes.dist.law import unless, zero_where_invalid
from seqbayes.errors import ModelError, shorten
from seqbayes.expr import Scope
from seqbayes.filters.grid.still import thresholds
from seqbayes.filters.protocol import Record
from seqbayes.likelihoods import History, Likelihood
from seqbayes.numerics.lattice import Index, Lattice, Transform, least_margin
from seqbayes.transitions import Move, RandomWalk

_NODES = 600  # across the lattice, at the least: cubic interpolation between them is then good to about 1e-8
_BEYOND = np.cumsum(1.03 ** np.arange(400))  # further nodes, in steps that grow, for data that contradict the bound
_GAUSS_POINTS = 24  # enough for a density that falls by 100 nats between two nodes


@attrs.frozen(eq=False)
class Tail:
    """The prior that follows `UpperBound` or `LowerBound`: a tail probability of the belief before, as a table.

    It is `1 - F(x)` if `side` is 1, and `F(x)` if it is -1. The table runs along `side * coordinate`, so it falls.
    """

    transform: Transform
    side: int
    nodes: Array
    logs: Array
    slopes: Array
    proper: bool

    @classmethod
    @quiet
    def of(cls, lattice: Lattice, log_density: Callable[[Array], Array], side: int, *, proper: bool) -> "Tail":
        """From a lattice that resolves a density, and that density in the lattice's one coordinate."""
        (cells,) = lattice.shape
        (inner,) = lattice.coordinates([np.linspace(0, cells - 1, min(max(_NODES, 4 * cells), 20_000))])
        before, after = inner[0] - (inner[1] - inner[0]) * _BEYOND, inner[-1] + (inner[-1] - inner[-2]) * _BEYOND
        nodes = np.unique(side * np.concatenate([before, inner, after]))
        roots, weights = np.polynomial.legendre.leggauss(_GAUSS_POINTS)
        halves = np.diff(nodes)[:, None] / 2
        samples = np.fmax(log_density(side * (nodes[:-1, None] + halves * (1 + roots))), -np.inf)
        pieces = log_sum_exp(samples + np.log(halves * weights), axis=1)
        logs = np.logaddexp.accumulate(pieces[::-1])[::-1]
        nodes, logs = nodes[:-1][logs > -1e12], logs[logs > -1e12]
        slopes = -np.exp(np.fmax(log_density(side * nodes), -np.inf) - logs)
        secants = np.diff(logs) / np.diff(nodes)
        gentlest = np.maximum(np.r_[secants[0], secants], np.r_[secants, secants[-1]])
        return cls(lattice[0].transform, side, nodes, logs - logs[0], np.maximum(slopes, 3 * gentlest), proper)

    @quiet
    def log_density(self, y: Numbers, scope: Scope) -> Numbers:
        """By cubic Hermite interpolation, which the limit on the slopes keeps falling."""
        inside = np.clip(y, self.transform.low, self.transform.high)
        u = np.maximum(self.side * self.transform.coordinate(inside), self.nodes[0])
        i = np.clip(np.searchsorted(self.nodes, u) - 1, 0, len(self.nodes) - 2)
        width, fall = self.nodes[i + 1] - self.nodes[i], self.logs[i + 1] - self.logs[i]
        t = (u - self.nodes[i]) / width
        bow = (1 - t) * (width * self.slopes[i] - fall) - t * (width * self.slopes[i + 1] - fall)
        return np.where(t <= 1, self.logs[i] + t * (fall + (1 - t) * bow), -np.inf)


Prior: TypeAlias = Distribution | Tail


@attrs.frozen(eq=False)
class Target:
    support: tuple[Transform, ...]
    priors: tuple[Prior, ...]
    spans: tuple[tuple[float, float], ...]
    """Where to start looking: a centre and a width in each coordinate."""
    history: History = attrs.field(factory=History)
    provisional: bool = False
    """Whether a Kalman filter could hold the priors, and is to if they must move while they are improper."""

    @classmethod
    def of(cls, priors: Mapping[str, Distribution]) -> "Target":
        transforms, spans = [], []
        medians: dict[str, Numbers] = {}
        for name, prior in priors.items():
            law = prior.law(medians)
            transform = _support(name, prior, medians)
            here = transform.given(medians)
            centre, width = 0.0, 1.0
            if prior.proper:
                far = np.array([-thresholds.FARTHEST, thresholds.FARTHEST])
                inside = np.clip(law.from_normal(np.array([-1.0, 0.0, 1.0])), *here.value(far))
                low, centre, high = here.coordinate(np.clip(inside, *far)).tolist()
                width = (high - low) / 2 or (1.0 if any(here.bounded) else float(least_margin(centre)))
            transforms.append(transform)
            spans.append((centre, width))
            medians[name] = np.float64(here.value(centre))
        return cls(tuple(transforms), tuple(priors.values()), tuple(spans))

    @property
    def distributions(self) -> dict[str, Distribution]:
        pairs = zip(self.support, self.priors, strict=True)
        return {transform.name: prior for transform, prior in pairs if isinstance(prior, Distribution)}

    def recorded_priors(self) -> list[tuple[str, Distribution | Record]]:
        """For a record. After a bound the one prior is a table, which needs its support and its span beside it."""
        if not isinstance(tail := self.priors[0], Tail):
            return list(self.distributions.items())
        support, own = self.support[0], tail.transform
        ends = {"support": (support.low, support.high), "span": self.spans[0], "low": own.low, "high": own.high}
        table = {"coordinates": tail.nodes, "log_densities": tail.logs, "slopes": tail.slopes}
        return [(support.name, {**ends, "side": tail.side, **table, "proper": tail.proper})]

    @classmethod
    def from_priors(cls, recorded: Sequence[tuple[str, Any]]) -> "Target":
        name, first = recorded[0]
        if isinstance(first, Distribution):
            return cls.of(dict(recorded))
        nodes, logs, slopes = (np.array(first[key]) for key in ("coordinates", "log_densities", "slopes"))
        own = Transform(name, first["low"], first["high"])
        tail = Tail(own, int(first["side"]), nodes, logs, slopes, first["proper"])
        return cls((Transform(name, *first["support"]),), (tail,), (tuple(first["span"]),))

    @property
    def proper(self) -> bool:
        return all(prior.proper for prior in self.priors)

    @property
    def is_normalised(self) -> bool:
        return bool(self.distributions) and not any(each.weights.any() for each in self.history.batches)

    def given(self, likelihood: Likelihood) -> "Target":
        return Target(self.support, self.priors, self.spans, self.history.add(likelihood), self.provisional)

    def folded(self) -> "Target":
        return attrs.evolve(self, history=self.history.folded())

    def is_unchanged_by(self, move: Move) -> bool:
        """Before any observation, a random walk leaves a flat prior flat."""
        priors = self.distributions
        return not self.history.newest and all(
            isinstance(step, RandomWalk)
            and isinstance(priors.get(name), Flat)
            and not any(name in each.names for each in (step.sd, *priors.values()))
            for name, step in move.transitions.items()
        )

    def limits(self, transforms: tuple[Transform, ...]) -> Array:
        """The least and the greatest coordinate that a lattice may reach under each of these transforms."""
        far, limits, ones = math.log(thresholds.FARTHEST), [], {each.name: np.ones(1) for each in transforms}
        for transform, own, prior in zip(transforms, self.support, self.priors, strict=True):
            # A proper prior has finite mass beside a bound, however many orders of magnitude that takes.
            near = 1e8 if prior.proper else far
            low, high = (own.given(ones) if own.within else transform).bounded
            if transform.softness or not (low or high):
                limits.append((-thresholds.FARTHEST, thresholds.FARTHEST))
            elif low and high:
                limits.append((-math.sqrt(2 * near), math.sqrt(2 * near)))
            else:
                limits.append((-near, far) if low else (-far, near))
        return np.array(limits)

    @quiet
    def log_density(self, values: Scope) -> Array:
        """Not normalised. NaN where the model is undefined."""
        total = self.history.log_value(values, or_nan=True)
        for transform, prior in zip(self.support, self.priors, strict=True):
            logs = _log_prior(prior, values[transform.name], values)
            total = unless(logs == -np.inf, -np.inf, total + logs)
        return total

    @quiet
    def log_mass(self, lattice: Lattice, index: Index | None = None) -> Array:
        """The density times the size of a cell: at every cell, or at an index."""
        coordinates = lattice.coordinates(where := lattice.cells if index is None else index)
        values = lattice.points if index is None else lattice.values_of(coordinates)
        logs = self.log_density(values) + lattice.log_volume(where, coordinates)
        for transform, prior, u in zip(lattice.transforms, self.priors, coordinates, strict=True):
            if any((here := transform.given(values)).bounded):
                logs = logs + _lost_to_rounding(here, prior, u, values)
        return np.where(logs == np.inf, np.nan, logs)

    def refuse_undefined(self, point: Scope) -> None:
        """Raise the error that names what is NaN at a point."""
        for transform, prior in zip(self.support, self.priors, strict=True):
            prior.log_density(point[transform.name], point)
        self.history.log_value(point)
        raise ModelError(f"the model has no finite density at {shorten(point, 200)}. Narrow the priors.")


@quiet
def _support(name: str, prior: Distribution, medians: Scope) -> Transform:
    """A bound that takes the shape of the earlier unknowns depends on them."""
    ends = prior.bind({key: np.full(2, value) for key, value in medians.items()})[0].support()
    low, high = (far if np.ndim(end) else float(end) for end, far in zip(ends, (-math.inf, math.inf), strict=True))
    return Transform(name, low, high, prior if any(map(np.ndim, ends)) else None)


def _log_prior(prior: Prior, y: Numbers, scope: Scope) -> Numbers:
    if isinstance(prior, Tail):
        return prior.log_density(y, scope)
    if not prior.names:
        return np.fmax(prior.constant_law.log_pdf(y), -np.inf)
    law, valid = prior.bind(scope)
    logs = zero_where_invalid(law.log_pdf(y), valid)
    return logs if np.all(valid) else np.where(prior.undefined_at(scope), np.nan, logs)


def _lost_to_rounding(transform: Transform, prior: Prior, u: Numbers, values: Scope) -> Numbers:
    """A prior such as Gamma(0.01, 0.01) has real mass nearer to its bound than floats go. There it is a power law."""
    total: Numbers = 0.0
    for bound, side, finite in zip((transform.low, transform.high), (1, -1), transform.bounded, strict=True):
        if not finite:
            continue
        margin, near = side * (values[transform.name] - bound), 16 * least_margin(bound)
        if (rounded := np.less(margin, 1e8 * near)).any():
            exact = transform.log_margin(side * u)
            inner, outer = (_log_prior(prior, bound + side * near * factor, values) for factor in (1, 16))
            power = (outer - inner) / math.log(16)
            total = total + np.where(rounded & (power > -2) & (power < 0), power * (exact - np.log(margin)), 0.0)
    return total
