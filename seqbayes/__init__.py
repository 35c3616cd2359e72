"""Sequential Bayesian filtering that is right or loud, with no tuning."""

from seqbayes import dist
from seqbayes.beliefs.belief import Belief
from seqbayes.beliefs.exact import Beta, Categorical, Gamma, Gaussian, NormalInverseGamma
from seqbayes.beliefs.marginal import Marginal
from seqbayes.beliefs.mixture import Mixture
from seqbayes.beliefs.numerical import GaussianGrid, Grid, Particle, prior
from seqbayes.errors import (
    AccuracyWarning,
    DataError,
    ImpossibleObservationError,
    ModelError,
    ScenarioError,
    SeqbayesError,
)
from seqbayes.inference.criteria import criteria
from seqbayes.inference.fit import fit
from seqbayes.inference.run import run
from seqbayes.inference.timeline import Timeline
from seqbayes.likelihoods import LogLikelihood, above, at_least, at_most, below, between, censored
from seqbayes.marginals.losses import Huber
from seqbayes.monitor.monitor import Monitor
from seqbayes.saving.text import dumps, loads
from seqbayes.scenario.scenario import Scenario
from seqbayes.transitions import (
    Forget,
    Jump,
    Linear,
    LowerBound,
    Markov,
    RandomWalk,
    Reverting,
    Seasonal,
    Trend,
    UpperBound,
)

__all__ = [
    "AccuracyWarning",
    "Belief",
    "Beta",
    "Categorical",
    "DataError",
    "Forget",
    "Gamma",
    "Gaussian",
    "GaussianGrid",
    "Grid",
    "Huber",
    "ImpossibleObservationError",
    "Jump",
    "Linear",
    "LogLikelihood",
    "LowerBound",
    "Marginal",
    "Markov",
    "Mixture",
    "ModelError",
    "Monitor",
    "NormalInverseGamma",
    "Particle",
    "RandomWalk",
    "Reverting",
    "Scenario",
    "ScenarioError",
    "Seasonal",
    "SeqbayesError",
    "Timeline",
    "Trend",
    "UpperBound",
    "above",
    "at_least",
    "at_most",
    "below",
    "between",
    "censored",
    "criteria",
    "dist",
    "dumps",
    "fit",
    "loads",
    "prior",
    "run",
]
