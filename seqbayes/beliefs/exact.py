"""The beliefs that have a closed form. A step that has none gives a `Grid`."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from seqbayes import dist
from seqbayes.arrays import Array, frozen_array
from seqbayes.beliefs.arguments import read_gap, read_number
from seqbayes.beliefs.belief import AnyTransition, Belief
from seqbayes.dist.base import Observed
from seqbayes.dist.chances import is_table
from seqbayes.dist.domains import NON_NEGATIVE, POSITIVE, REAL, Domain
from seqbayes.errors import ModelError, shorten
from seqbayes.expr import Label, check_name
from seqbayes.filters.exact.chain.filter import ChainFilter
from seqbayes.filters.exact.conjugate.beta import BetaFilter
from seqbayes.filters.exact.conjugate.gamma import GammaFilter
from seqbayes.filters.exact.conjugate.normal import NormalInverseGammaFilter
from seqbayes.filters.exact.kalman.filter import OUT_OF_RANGE, KalmanFilter
from seqbayes.filters.exact.kalman.priors import SMALLEST_SD
from seqbayes.filters.planner import Planner
from seqbayes.likelihoods import Likelihood
from seqbayes.transitions import Move
from seqbayes.transitions.covariance import covariance_root, square_matrix


class Categorical(Belief):
    """A probability for each state of one discrete unknown. However small one gets, it can come back.

    >>> building = Categorical({"fire": 0.01, "safe": 0.99}).update({"fire": 0.95, "safe": 0.05})
    >>> round(building.probabilities["fire"], 4)
    0.161
    """

    __slots__ = ()
    kind = "categorical"
    _filter: ChainFilter

    def __init__(self, probabilities: Mapping[Any, float], *, name: str = "x") -> None:
        if isinstance(probabilities, dist.Distribution):
            raise ModelError(
                f"sb.Categorical takes a table, but dist.{shorten(probabilities)} is a distribution. "
                "Give {state: probability}, or use sb.prior({name: distribution})."
            )
        if not isinstance(probabilities, Mapping) or any(map(is_table, probabilities.values())):
            raise ModelError(f"sb.Categorical takes {{state: probability}}, not {shorten(repr(probabilities))}.")
        prior = dist.Categorical(probabilities)
        for text in sorted(prior.names):
            raise ModelError(f'"{shorten(text)}" is not a probability. Give a number for each state.')
        self._begin(Planner({check_name(name): prior}).start())

    @property
    def probabilities(self) -> Mapping[Label, float]:
        """The probability of each state."""
        return MappingProxyType(dict(zip(self._filter.labels, self._filter.chances.tolist(), strict=True)))


class Beta(Belief):
    """A probability, with a density proportional to `x**(a - 1) * (1 - x)**(b - 1)`. Exact for Bernoulli and Binomial.

    >>> belief = Beta(1, 1).update(dist.Binomial(n=10, p="x").observe(7))
    >>> belief.a, belief.b
    (8.0, 4.0)
    """

    __slots__ = ()
    kind = "beta"
    _filter: BetaFilter

    def __init__(self, a: float, b: float, *, name: str = "x") -> None:
        state = 0.0, read_number(POSITIVE, "Beta's a", a), read_number(POSITIVE, "Beta's b", b)
        self._begin(BetaFilter((check_name(name),), (name,), state))

    @property
    def a(self) -> float:
        return self._filter.state[1]

    @property
    def b(self) -> float:
        return self._filter.state[2]


class Gamma(Belief):
    """A rate, with a density proportional to `x**(shape - 1) * exp(-rate * x)`.

    Exact for Poisson counts with any exposure, and for Exponential lives, ended or not.

    >>> belief = Gamma(2, 4).update(dist.Poisson(mean="x * years").observe(3, years=2))
    >>> belief.shape, belief.rate
    (5.0, 6.0)
    """

    __slots__ = ()
    kind = "gamma"
    _filter: GammaFilter

    def __init__(self, shape: float, rate: float, *, name: str = "x") -> None:
        state = 0.0, read_number(POSITIVE, "Gamma's shape", shape), read_number(POSITIVE, "Gamma's rate", rate)
        self._begin(GammaFilter((check_name(name),), (name,), state))

    @property
    def shape(self) -> float:
        return self._filter.state[1]

    @property
    def rate(self) -> float:
        return self._filter.state[2]


class NormalInverseGamma(Belief):
    """`sigma ~ ScaledInverseChi(df, scale)`, and given that, `mu ~ Normal(mean, sigma / sqrt(n))`.

    Exact for `Normal(mean=mu, sd=sigma)` and `LogNormal(log_mean=mu, log_sd=sigma)`.

    >>> belief = NormalInverseGamma(mean=40, n=1, scale=3, df=4)
    >>> belief.update(dist.Normal(mean="mu", sd="sigma").observe([42, 44, 46])).mean("mu")
    43.0
    """

    __slots__ = ()
    kind = "normal-inverse-gamma"

    def __init__(self, mean: float, n: float, scale: float, df: float, names: Sequence[str] = ("mu", "sigma")) -> None:
        if not isinstance(names, tuple | list) or len(names) != 2 or names[0] == names[1]:
            raise ModelError(f"names is {shorten(repr(names))}. Give two names: of the mean, and of the sd.")
        mean = read_number(REAL, "NormalInverseGamma's mean", mean)
        given = {"n": n, "scale": scale, "df": df}
        n, scale, df = (read_number(POSITIVE, f"NormalInverseGamma's {key}", value) for key, value in given.items())
        roles = tuple(map(check_name, names))
        self._begin(NormalInverseGammaFilter(roles, roles, (0.0, n, df, mean, df * scale * scale)))


class Gaussian(Belief):
    """A Kalman filter: `Gaussian(mean, sd)` for one unknown, or `Gaussian(mean={name: m}, cov=matrix)` for several.

    >>> level = Gaussian(mean=0, sd=2).update(dist.Normal(mean="x", sd=2).observe(3))
    >>> level.mean(), level.cov
    (1.5, array([[2.]]))
    """

    __slots__ = ()
    kind = "gaussian"
    _filter: KalmanFilter

    def __init__(
        self,
        mean: float | Mapping[str, float] = 0,
        sd: float | None = None,
        *,
        cov: ArrayLike | None = None,
        name: str | None = None,
    ) -> None:
        if isinstance(mean, Mapping) and (name is not None or not mean):
            raise ModelError(
                "Gaussian's mean={name: number} names the unknowns. List one or more, and leave out name=."
            )
        named = mean if isinstance(mean, Mapping) else {"x" if name is None else name: mean}
        unknowns, size = tuple(map(check_name, named)), len(named)
        means = np.array([_read_moment(REAL, "mean", value) for value in named.values()])
        if (cov is None and size > 1) or (cov is not None and sd is not None):
            raise ModelError(
                "Gaussian takes sd= for one unknown, or else cov= with a row for each. Give one of the two."
            )
        if cov is None:
            root = np.array([[_read_moment(NON_NEGATIVE, "sd", 1 if sd is None else sd)]])
        else:
            root = covariance_root(square_matrix(cov, "Gaussian's cov"), "Gaussian's cov")
        if len(root) != size:
            raise ModelError(f"Gaussian's cov has {len(root)} rows for {size} unknowns. Give a row for each.")
        if 0 < (sd or 0) < SMALLEST_SD:
            raise ModelError(OUT_OF_RANGE)
        self._begin(KalmanFilter.from_root(unknowns, means, root))

    # A loop takes one plain number after another, and would spend a quarter of its time on the way to the planner.

    def update(self, likelihood: Likelihood | Sequence[Likelihood] | Mapping[Any, Any]) -> Self:
        if type(likelihood) is Observed:
            likelihood.check(self._filter.unknowns)
            likelihood.refuse_impossible()
            if (later := self._filter.quick_update(likelihood)) is not None:
                return self._holding(type(self), later, self._checksum + likelihood.observations.checksum())
        return super().update(likelihood)

    def predict(self, transition: AnyTransition | Mapping[Any, Any], dt: float = 1) -> Self:
        move = Move.recall(transition, self._filter.unknowns, read_gap(dt))
        if dt and move.transitions and (later := self._filter.quick_predict(move)) is not None:
            return self._holding(type(self), later, self._checksum)
        return super().predict(transition, dt)

    @property
    def cov(self) -> Array:
        """The covariance matrix, in the order of `unknowns`. What is not yet determined has NaN."""
        batch = self._filter.batch()
        lower = batch.lower[list(map(batch.unknowns.index, self.unknowns)), :, 0]
        lower[lower[:, batch.variances[:, 0] < 0].any(axis=1)] = np.nan
        cov = lower * batch.variances[:, 0] @ lower.T
        return frozen_array((cov + cov.T) / 2)


def _read_moment(domain: Domain, what: str, value: Any) -> float:
    if isinstance(value, dist.Distribution):
        raise ModelError(f"sb.Gaussian takes numbers, but dist.{value} is a distribution. Give that to sb.prior.")
    if not isinstance(value, float | int | np.number):
        remedy = "Give a number; for several unknowns, mean={name: number} and cov=."
        raise ModelError(f"Gaussian's {what} is {shorten(repr(value))}. {remedy}")
    domain.read(f"Gaussian's {what}", value)
    return float(value)
