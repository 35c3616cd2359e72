"""The normal and log-normal families, which a Kalman filter can absorb."""

import functools
import math
from abc import abstractmethod
from typing import ClassVar

import attrs
import numpy as np
from scipy import special

from seqbayes.arrays import Array, Numbers, everywhere, quiet, side_by_side
from seqbayes.dist.distribution import Family
from seqbayes.dist.domains import NON_NEGATIVE, POSITIVE, REAL, Domain
from seqbayes.dist.law import Law
from seqbayes.dist.transformed import LogScaleLaw
from seqbayes.errors import ModelError
from seqbayes.expr import Constant, Expr, Name, Parameter, Scope, as_affine, as_numbers, evaluate_numbers, spread
from seqbayes.likelihoods import Observations, Reading, Readings, Relation, Sample

LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2
_ROOT_HALF = math.sqrt(0.5)
ZERO = Constant(0.0)


@attrs.frozen(eq=False)
class NormalLaw(Law):
    """With a scale of zero, all the probability is at `loc`."""

    loc: Numbers
    scale: Numbers

    @quiet
    def log_pdf(self, y: Numbers) -> Numbers:
        return self._log_pdf(y)

    def _log_pdf(self, y: Numbers) -> Numbers:
        return (-LOG_ROOT_TWO_PI - np.log(self.scale)) - np.square((y - self.loc) * np.divide(_ROOT_HALF, self.scale))

    def _standard(self, y: Numbers) -> Numbers:
        if everywhere(self.scale != 0):
            return np.divide(y - self.loc, self.scale)
        scale = self.scale + 0.0  # -0.0, as `x * (x > 0)` gives, would swap the tails
        return np.where((scale == 0) & (y == self.loc), np.inf, np.divide(y - self.loc, scale))

    @quiet
    def cdf(self, y: Numbers) -> Numbers:
        """Twice as quick as by its log, and as accurate until it underflows."""
        return special.ndtr(self._standard(y))

    @quiet
    def sf(self, y: Numbers) -> Numbers:
        return special.ndtr(-self._standard(y))

    def just_below(self, y: Numbers) -> Numbers:
        return np.nextafter(y, -np.inf) if isinstance(self.scale, float) and self.scale == 0 else y

    def _log_cdf(self, y: Numbers) -> Numbers:
        return special.log_ndtr(self._standard(y))

    def _log_sf(self, y: Numbers) -> Numbers:
        return special.log_ndtr(-self._standard(y))

    def _quantile(self, p: Numbers) -> Numbers:
        return self.from_normal(special.ndtri(p))

    def _upper_quantile(self, q: Numbers) -> Numbers:
        return self.from_normal(-special.ndtri(q))

    def from_normal(self, z: Numbers) -> Numbers:
        return self.loc + self.scale * z

    def sample(self, rng: np.random.Generator, shape: int | tuple[int, ...]) -> Numbers:
        return self.from_normal(rng.standard_normal(shape))

    def mean(self) -> Numbers:
        return self.loc

    def var(self) -> Numbers:
        return np.square(self.scale)

    def mode(self) -> Numbers:
        return self.loc


@attrs.frozen(eq=False)
class LogNormalLaw(LogScaleLaw):
    log: NormalLaw

    @quiet
    def cdf(self, y: Numbers) -> Numbers:
        return self.log.cdf(np.log(np.maximum(y, 0)))

    @quiet
    def sf(self, y: Numbers) -> Numbers:
        return self.log.sf(np.log(np.maximum(y, 0)))

    @quiet
    def from_normal(self, z: Numbers) -> Numbers:
        return np.exp(self.log.from_normal(z))

    @quiet
    def mean(self) -> Numbers:
        return np.exp(self.log.loc + self.log.var() / 2)

    @quiet
    def var(self) -> Numbers:
        return np.square(self.mean()) * np.expm1(self.log.var())

    def mode(self) -> Numbers:
        return np.exp(self.log.loc - self.log.var())


class _NormalOnSomeScale(Family):
    """What Normal and LogNormal share: on some scale, an observation is a location plus normal scatter."""

    @property
    @abstractmethod
    def location_and_scatter(self) -> tuple[Expr, Expr] | None:
        """The mean and the sd on that scale, if they are parameters as they stand."""

    @abstractmethod
    def _rescale(self, y: Numbers) -> tuple[Numbers, Numbers]:
        """The values on that scale, and the log of its Jacobian."""

    def scatter(self, covariates: Scope) -> Numbers | None:
        """The whole sd, if it depends on no unknown."""
        parts = self.expressions[1:]
        if any(not part.names <= covariates.keys() for part in parts):
            return None
        sd, noise = (evaluate_numbers(part, covariates) for part in parts)
        # Where one is negative so is the result, which a caller that has not checked them can then tell.
        return np.asarray(sd)[()] if parts[1] == ZERO else np.hypot(sd, noise) * (1 - 2 * ((sd < 0) | (noise < 0)))

    def lacks_density(self, covariates: Scope) -> Numbers:
        scatter = self.scatter(covariates)
        return scatter is not None and scatter == 0

    def _residuals(self, offset: Expr, seen: Observations, covariates: Scope) -> tuple[Array, Array, Array]:
        """Which rows have a closed form, their values less the offset (NaN if missing), and their log Jacobians."""
        value, log_jacobian = self._rescale(as_numbers(seen.values))
        if offset != ZERO:
            value = value - evaluate_numbers(offset, covariates)
        present = seen.present
        fits = np.isfinite(value) if seen.relations is None else np.isfinite(value) & seen.having(Relation.EXACT)
        value = value if seen.counts is None else np.where(present, value, np.nan)
        varies = isinstance(log_jacobian, np.ndarray)
        log_jacobian = np.where(present, log_jacobian, 0.0) if varies else spread(0.0, present.shape)
        return fits | ~present, value, log_jacobian

    @quiet
    def as_readings(self, unknowns: tuple[str, ...], seen: Observations, covariates: Scope) -> Readings | None:
        parts, sd = self.location_and_scatter, self.scatter(covariates)
        if parts is None or sd is None or (mean := as_affine(parts[0], unknowns)) is None:
            return None
        fits, value, log_constant = self._residuals(mean.offset, seen, covariates)
        slopes = side_by_side([evaluate_numbers(slope, covariates) for slope in mean.slopes])
        if not (np.isfinite(slopes).all() and (sd >= 0).all()):
            fits = fits & ((np.isfinite(slopes).all(axis=-1) & (sd >= 0)) | np.isnan(value))
        if seen.counts is not None:  # n identical readings are one reading with a smaller sd, times a constant
            n = np.where(seen.present, seen.counts, 1.0)
            surplus = (1 - n) * (np.log(sd) + LOG_ROOT_TWO_PI) - np.log(n) / 2
            log_constant, sd = n * log_constant + np.where(sd > 0, surplus, 0.0), sd / np.sqrt(n)
        if value.ndim == 1:
            slopes, sd = spread(slopes, (len(seen), len(unknowns))), spread(sd, (len(seen),))
        return Readings(fits, log_constant, value, slopes, sd)

    @functools.cached_property
    def _sensors(self) -> dict[tuple[str, ...], tuple[float, list[float], float]]:
        """The offset, slopes and sd that each belief's unknowns give, where there are no covariates to change them."""
        return {}

    def as_reading(self, unknowns: tuple[str, ...], y: float, covariates: Scope) -> Reading | None:
        if covariates or not (sensor := self._sensors.get(unknowns)):
            parts, sd = self.location_and_scatter, self.scatter(covariates)
            if parts is None or sd is None or (mean := as_affine(parts[0], unknowns)) is None:
                return None
            offset, *slopes = (np.asarray(evaluate_numbers(e, covariates)).item() for e in (mean.offset, *mean.slopes))
            sensor = offset, slopes, sd.item()
            if not covariates:
                self._sensors[unknowns] = sensor
        value, log_jacobian = self._rescale(y)
        return float(value) - sensor[0], sensor[1], sensor[2], float(log_jacobian)

    @quiet
    def as_sample(self, mean: str, sd: str, seen: Observations, covariates: Scope) -> Sample | None:
        parts = self.location_and_scatter
        if parts is None or parts[1] != Name(sd) or self.parameters["noise"] != ZERO:
            return None
        location = as_affine(parts[0], (mean, sd))
        if location is None or location.slopes != (Constant(1.0), ZERO):
            return None
        fits, value, log_jacobian = self._residuals(location.offset, seen, covariates)
        return Sample(fits, seen.weights * log_jacobian, np.where(seen.present, value, 0.0), seen.weights)


def _stand_ins(y: Array, counts: Array) -> tuple[Array, Array]:
    """A few values with the same count, mean and variance as these: all that a normal likelihood sees."""
    total, mean = counts.sum(), y[0] + np.average(y - y[0], weights=counts)
    first, second = (np.average((y - mean) ** power, weights=counts) for power in (1, 2))
    sd = math.sqrt(second)
    if not 100 * math.ulp(mean) < sd < 1e8 * total * math.ulp(mean):
        return np.array([mean - sd, mean + sd]), np.full(2, total / 2)
    # Far from zero, rounding two values would show in the likelihood. With a third, the counts can make up for it.
    values = mean + np.array([-2 * sd, 0, 2 * sd])
    low, _, high = values - mean
    under, over = (second - first * high) / (low * (low - high)), (second - first * low) / (high * (high - low))
    return values, total * np.array([under, 1 - under - over, over])


class Normal(_NormalOnSomeScale):
    """The normal distribution. `noise` is the sd of measurement error, so the whole sd is `hypot(sd, noise)`."""

    domains: ClassVar[dict[str, Domain]] = {"mean": REAL, "sd": NON_NEGATIVE, "noise": NON_NEGATIVE}

    def __init__(self, *, mean: Parameter, sd: Parameter, noise: Parameter = 0) -> None:
        super().__init__(mean=mean, sd=sd, noise=noise)

    def _law(self, mean: Numbers, sd: Numbers, noise: Numbers) -> NormalLaw:
        return NormalLaw(mean, sd if self.parameters["noise"] == ZERO else np.hypot(sd, noise))

    @property
    def location_and_scatter(self) -> tuple[Expr, Expr]:
        return self.parameters["mean"], self.parameters["sd"]

    def _rescale(self, y: Numbers) -> tuple[Numbers, Numbers]:
        return y, 0.0

    def summarise(self, y: Array, counts: Array) -> tuple[Array, Array]:
        return _stand_ins(y, counts)


class LogNormal(_NormalOnSomeScale):
    """A value whose log is normal. Give its own `mean` and `sd`, or those of its log: `log_mean` and `log_sd`.

    `noise` is the sd of measurement error on the log scale, so 0.01 is about 1%.
    """

    domains: ClassVar[dict[str, Domain]] = Normal.domains | {"mean": POSITIVE, "log_mean": REAL, "log_sd": NON_NEGATIVE}
    values = POSITIVE

    def __init__(
        self,
        *,
        mean: Parameter | None = None,
        sd: Parameter | None = None,
        log_mean: Parameter | None = None,
        log_sd: Parameter | None = None,
        noise: Parameter = 0,
    ) -> None:
        offered = {"mean": mean, "sd": sd, "log_mean": log_mean, "log_sd": log_sd}
        given = {key: value for key, value in offered.items() if value is not None}
        if list(given) not in (["mean", "sd"], ["log_mean", "log_sd"]):
            names = " and ".join(given) or "neither"
            raise ModelError(f"LogNormal was given {names}. Give mean and sd, or else log_mean and log_sd.")
        super().__init__(**given, noise=noise)

    def _law(self, noise: Numbers, **given: Numbers) -> LogNormalLaw:
        if "mean" in given:
            variance = np.log1p(np.square(np.divide(given["sd"], given["mean"])))
            return LogNormalLaw(NormalLaw(np.log(given["mean"]) - variance / 2, np.sqrt(variance + np.square(noise))))
        sd = given["log_sd"] if self.parameters["noise"] == ZERO else np.hypot(given["log_sd"], noise)
        return LogNormalLaw(NormalLaw(given["log_mean"], sd))

    @property
    def location_and_scatter(self) -> tuple[Expr, Expr] | None:
        return None if "mean" in self.parameters else (self.parameters["log_mean"], self.parameters["log_sd"])

    def _rescale(self, y: Numbers) -> tuple[Numbers, Numbers]:
        log_y = np.log(y)
        return log_y, -log_y

    def summarise(self, y: Array, counts: Array) -> tuple[Array, Array] | None:
        logs, counts = _stand_ins(np.log(y), counts)
        return np.exp(logs), counts
