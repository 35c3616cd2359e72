"""What was observed, and what it says about the unknowns."""

from seqbayes.likelihoods.base import Integrating, Likelihood, LogLikelihood, Moments, StateLikelihood, shape_of
from seqbayes.likelihoods.bounds import Bound, Relation, above, at_least, at_most, below, between
from seqbayes.likelihoods.history import History
from seqbayes.likelihoods.observations import Observations, censored, read_covariate, read_observations
from seqbayes.likelihoods.shapes import Counts, Events, Reading, Readings, Sample

__all__ = [
    "Bound",
    "Counts",
    "Events",
    "History",
    "Integrating",
    "Likelihood",
    "LogLikelihood",
    "Moments",
    "Observations",
    "Reading",
    "Readings",
    "Relation",
    "Sample",
    "StateLikelihood",
    "above",
    "at_least",
    "at_most",
    "below",
    "between",
    "censored",
    "read_covariate",
    "read_observations",
    "shape_of",
]
