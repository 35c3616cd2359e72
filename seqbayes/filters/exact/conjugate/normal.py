"""A filter for the mean and the scatter of normal data, or of the logs of log-normal data.

The prior acts as an imagined sample: `n` results that averaged `mean`, and `df` that scattered by `scale`. Real results
are pooled with it. With no imagined results at all it is the vague prior, `Flat` with `LogFlat`, and the belief is
improper until two results differ.
"""

import math

import numpy as np

from seqbayes import dist, marginals
from seqbayes.arrays import Array, quiet
from seqbayes.dist.domains import POSITIVE, REAL
from seqbayes.dist.gamma import InverseChiLaw, exposure_in
from seqbayes.dist.law import Law
from seqbayes.dist.normal import ZERO
from seqbayes.dist.student import StudentLaw
from seqbayes.errors import Answer, ModelError
from seqbayes.expr import Constant, Expr, Name, Scope, Value, as_affine, evaluate_numbers
from seqbayes.filters.exact.conjugate.filter import ConjugateFilter, Parameters, Priors, known_law
from seqbayes.filters.exact.conjugate.joint import Joint
from seqbayes.filters.exact.conjugate.laws import ExpLaw, chance_of, law_of
from seqbayes.filters.exact.conjugate.plan import Rows
from seqbayes.kernels.conjugate import NORMAL, is_proper
from seqbayes.likelihoods import Likelihood, above
from seqbayes.marginals import Univariate
from seqbayes.marginals.correlation import no_correlation

IMPROPER = (
    "the belief is still improper: vague priors need at least two different results. Add data, or give proper priors."
)


class NormalInverseGammaFilter(ConjugateFilter):
    __slots__ = ()
    kind = form = "normal-inverse-gamma"
    family = NORMAL
    parameter_names = "n", "df", "mean", "sum_of_squares"

    @classmethod
    @quiet
    def recognise(cls, priors: Priors, covariates: Scope) -> tuple[tuple[str, ...], Parameters] | None:
        if len(priors) != 2:
            return None
        mu, sigma = sorted(priors, key=lambda name: isinstance(priors[name], dist.ScaledInverseChi | dist.LogFlat))
        location, scatter = priors[mu], priors[sigma]
        if isinstance(scatter, dist.ScaledInverseChi) and (law := known_law(scatter, covariates)):
            df, squares = law.df, law.df * np.square(law.scale)
        elif isinstance(scatter, dist.LogFlat):
            df = squares = 0.0
        else:
            return None
        if isinstance(location, dist.Flat):
            return (mu, sigma), (0.0, df - 1, 0.0, squares)  # it lacks the normal density's factor of 1 / sigma
        if not isinstance(location, dist.Normal) or location.parameters["noise"] != ZERO:
            return None
        centre, sd = location.location_and_scatter
        if not (centre.names | (sd.names - {sigma})) <= covariates.keys():
            return None
        mean, factor = evaluate_numbers(centre, covariates), exposure_in(sd, sigma, covariates)
        if factor is None or not np.all(REAL.holds(mean) & POSITIVE.holds(factor)):
            return None
        return (mu, sigma), (1 / np.square(factor), df, mean, squares)

    def rows(self, likelihood: Likelihood) -> Rows | None:
        sample = likelihood.as_sample(*self.roles)
        return Rows(sample.fits, sample.log_constant, sample.count, sample.value) if sample else None

    @quiet
    def _total(self, log_constant: Array, u: Array, v: Array) -> tuple[float, float, float, float]:
        count, first = float(u.sum()), v[np.argmax(u > 0)]
        residuals = np.where(u > 0, v - first, 0.0)
        shift = u @ residuals / count
        return float(log_constant.sum()), count, float(first + shift), float(u @ np.square(residuals - shift))

    @quiet
    def _pair(self, parameters: Parameters) -> tuple[StudentLaw, InverseChiLaw]:
        """The laws of the mean and of the sd. Their parameters are NaN while the belief is improper."""
        n, df, mean, squares = parameters
        df = np.where((n > 0) & (df > 0) & (squares > 0), df, np.nan)[()]
        scale = np.sqrt(squares / df)
        return StudentLaw(df, mean + 0 * df, scale / np.sqrt(n)), InverseChiLaw(df, scale)

    def laws(self, parameters: Parameters) -> dict[str, Law]:
        return dict(zip(self.roles, self._pair(parameters), strict=True))

    def next_law(self, parameters: Parameters, distribution: dist.Distribution, covariates: Scope) -> Law | None:
        if not isinstance(distribution, dist.Normal | dist.LogNormal) or distribution.parameters["noise"] != ZERO:
            return None
        parts = distribution.location_and_scatter
        location = parts and parts[1] == Name(self.roles[1]) and as_affine(parts[0], self.roles)
        if not location or location.slopes != (Constant(1.0), ZERO):
            return None
        if not np.all(np.isfinite(offset := evaluate_numbers(location.offset, covariates))):
            return None
        mu, sigma = self._pair(parameters)
        law = StudentLaw(mu.df, mu.loc + offset, np.hypot(mu.scale, sigma.scale))
        return law if isinstance(distribution, dist.Normal) else ExpLaw(law)

    @property
    def _proper(self) -> bool:
        return is_proper(NORMAL, self.state)

    def as_priors(self) -> tuple[dict[str, dist.Distribution], list[Likelihood]]:
        (mu, sigma), (_, n, df, mean, squares) = self.roles, self.state
        given_sigma = dist.Normal(mean=mean, sd=f"{sigma} / {math.sqrt(n) or 1!r}")
        if not self._proper:
            vague = {mu: dist.Flat(), sigma: dist.LogFlat()}
            return {name: vague[name] for name in self.unknowns}, self._imagined_data()
        if self.unknowns[0] == sigma:
            scatter = dist.ScaledInverseChi(df=df, scale=math.sqrt(squares / df))
            return {sigma: scatter, mu: given_sigma}, []
        # The same density, factored the other way, so that the unknowns keep their order.
        location = dist.StudentT(df=df, loc=mean, scale=math.sqrt(squares / df / n))
        scale = f"sqrt(({squares!r} + {n!r} * ({mu} - {mean!r})**2) / {df + 1!r})"
        return {mu: location, sigma: dist.ScaledInverseChi(df=df + 1, scale=scale)}, []

    def _imagined_data(self) -> list[Likelihood]:
        """Observations that turn the vague prior into this belief: one for each factor of the density."""
        (mu, sigma), (_, n, df, mean, squares) = self.roles, self.state
        data: list[Likelihood] = []
        if n:
            data.append(dist.Normal(mean=mu, sd=f"{sigma} / {math.sqrt(n)!r}").observe(mean))
        if power := df + (n == 0):
            data.append(dist.Exponential(rate=f"{sigma} ** {-power!r}").observe(0.0))
        if squares:
            data.append(dist.Exponential(rate=f"0.5 / {sigma}**2").observe(above(squares)))
        return data

    @property
    def _joint(self) -> Joint:
        (mu, sigma), (_, n, df, mean, squares) = self.roles, self.state
        return Joint(mu, sigma, n, df, mean, math.sqrt(squares / df))

    def marginal(self, quantity: Expr) -> Univariate:
        if not self._proper:
            return marginals.Undefined(IMPROPER)
        if law := law_of(self.laws(self.state[1:]), quantity, {}):
            return marginals.of_law(law)
        return self._joint.marginal(quantity, super().marginal(quantity) if len(quantity.names) < 2 else None)

    def predictive(self, distribution: dist.Distribution) -> Univariate:
        if not self._proper:
            return marginals.Undefined(IMPROPER)
        law = self.next_law(self.state[1:], distribution, {})
        return marginals.of_law(law) if law else self._joint.predictive(distribution)

    def prob(self, condition: Expr) -> Answer:
        if not self._proper:
            return Answer.undefined(IMPROPER)
        if len(condition.names) < 2:
            return super().prob(condition)
        chance = chance_of(self.laws(self.state[1:]), condition, {})
        answer = self._joint.prob(condition) if chance is None else Answer(float(chance))
        return self._as_grid().prob(condition) if answer.warnings else answer  # a grid can look for a rare event

    def corr(self, a: Expr, b: Expr) -> Answer:
        for quantity in a, b:
            if not 0 < (sd := (marginal := self.marginal(quantity)).sd()) < math.inf:
                return no_correlation(quantity, sd, marginal.take_warnings())
        return self._joint.corr(a, b)

    def sample(self, n: int, rng: np.random.Generator) -> dict[str, Value]:
        if not self._proper:
            raise ModelError(f"nothing can be drawn, because {IMPROPER}")
        location, scatter = self._pair(self.state[1:])
        sigma = scatter.sample(rng, n)
        mu = location.loc + sigma / math.sqrt(self.state[1]) * rng.standard_normal(n)
        draws = dict(zip(self.roles, (mu, sigma), strict=True))
        return {name: draws[name] for name in self.unknowns}
