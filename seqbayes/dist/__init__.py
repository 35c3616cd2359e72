"""The families of distributions. Arguments are keyword-only, and each is a number or an expression.

>>> LogNormal(mean="mu", sd=2)
LogNormal(mean=mu, sd=2)
"""

from seqbayes.dist.base import Distribution
from seqbayes.dist.beta import Beta
from seqbayes.dist.categorical import Categorical
from seqbayes.dist.counts import Bernoulli, Binomial, NegativeBinomial, Poisson
from seqbayes.dist.extremes import Gumbel, Weibull
from seqbayes.dist.flat import Flat, LogFlat, Uniform
from seqbayes.dist.foreign import from_scipy
from seqbayes.dist.gamma import Exponential, Gamma, HalfNormal, ScaledInverseChi
from seqbayes.dist.normal import LogNormal, Normal
from seqbayes.dist.student import StudentT
from seqbayes.dist.truncated import Truncated

__all__ = [
    "Bernoulli",
    "Beta",
    "Binomial",
    "Categorical",
    "Distribution",
    "Exponential",
    "Flat",
    "Gamma",
    "Gumbel",
    "HalfNormal",
    "LogFlat",
    "LogNormal",
    "NegativeBinomial",
    "Normal",
    "Poisson",
    "ScaledInverseChi",
    "StudentT",
    "Truncated",
    "Uniform",
    "Weibull",
    "from_scipy",
]
