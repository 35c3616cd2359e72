"""The makers of marginals, with what they make wrapped as users get it, so that its warnings are raised."""

import functools

from seqbayes import Marginal, marginals
from seqbayes.errors import raise_warnings
from seqbayes.marginals.correlation import corr_of_marginals


def public(maker):
    return lambda *arguments, **keywords: Marginal(maker(*arguments, **keywords))


def number(answer):
    raise_warnings(answer.warnings)
    return answer.value


of_law, of_transformed, undefined = map(public, (marginals.of_law, marginals.of_transformed, marginals.Undefined))
of_points, of_mixed_laws = map(public, (marginals.of_points, marginals.of_mixed_laws))
marginal_on, predictive_on = map(public, (marginals.on_lattice.marginal, marginals.on_lattice.predictive))


def of_mixture(parts, weights):
    return Marginal(marginals.of_mixture([part._source for part in parts], weights))


def prob_of(law, name, condition):
    return number(marginals.prob_of(law, name, condition))


def prob_on(masses, condition):
    return number(marginals.on_lattice.marginal(masses, condition).truth())


def corr_on(masses, a, b):
    return number(corr_of_marginals(functools.partial(marginals.on_lattice.marginal, masses), a, b))
