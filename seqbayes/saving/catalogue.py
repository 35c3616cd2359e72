"""Every class that a saved belief may hold, under the tag by which the text names it.

Text can build these and nothing else. Tags and the names of the classes' fields are the format: a class may move or
be renamed freely, but a change to its fields needs a new `saving.VERSION`.
"""

from seqbayes import dist, transitions
from seqbayes.dist.chances import ChanceTable
from seqbayes.dist.foreign import Foreign
from seqbayes.dist.observed import Observed
from seqbayes.expr import Call, Constant, Labels, Name
from seqbayes.filters.exact.chain import Categorical
from seqbayes.filters.exact.conjugate import Beta, Gamma, NormalInverseGamma
from seqbayes.filters.exact.kalman import Gaussian
from seqbayes.filters.grid import GaussianGrid, Grid
from seqbayes.filters.grid.moving import draws, pair, placing, sheet, stages, track
from seqbayes.filters.grid.moving import filter as engine
from seqbayes.filters.grid.still import error as gauge
from seqbayes.filters.grid.still import filter as still
from seqbayes.filters.grid.still import tail, target
from seqbayes.filters.mixture import Mixture
from seqbayes.filters.particle import Particle, cloud, layout
from seqbayes.filters.particle.still import probes as scouts
from seqbayes.filters.particle.still import target as source
from seqbayes.filters.steps import Steps
from seqbayes.likelihoods import Observations
from seqbayes.likelihoods.base import StateLikelihood
from seqbayes.likelihoods.history import History
from seqbayes.numerics import lattice
from seqbayes.transitions.base import Redraw

CLASSES: dict[str, type] = {
    "categorical": Categorical,
    "beta": Beta,
    "gamma": Gamma,
    "normal-inverse-gamma": NormalInverseGamma,
    "gaussian": Gaussian,
    "mixture": Mixture,
    "particle": Particle,
    "particle.layout": layout.Layout,
    "particle.cloud": cloud.Cloud,
    "particle.lineage": cloud.Lineage,
    "particle.scouts": scouts.Scouts,
    "particle.source": source.Source,
    "grid": Grid,
    "gaussian-grid": GaussianGrid,
    "grid.axis": lattice.Axis,
    "grid.bend": lattice.Bend,
    "grid.lattice": lattice.Lattice,
    "grid.masses": lattice.Masses,
    "grid.still": still.Still,
    "grid.target": target.Target,
    "grid.tail": tail.Tail,
    "grid.gauge": gauge.Gauge,
    "grid.scouts": gauge.Scouts,
    "grid.moving": engine.Moving,
    "grid.chapter": engine.Chapter,
    "grid.pair": pair.Pair,
    "grid.quality": placing.Quality,
    "grid.track": track.Track,
    "grid.sheet": sheet.Sheet,
    "grid.ruler": sheet.Ruler,
    "grid.bent-axis": sheet.BentAxis,
    "grid.moved": track.Moved,
    "grid.draw": draws.Draw,
    "grid.leap": stages.Leap,
    "grid.fade": stages.Fade,
    "steps": Steps,
    "move": transitions.Move,
    "move.forget": transitions.Forget,
    "move.jump": transitions.Jump,
    "move.linear": transitions.Linear,
    "move.lower-bound": transitions.LowerBound,
    "move.markov": transitions.Markov,
    "move.random-walk": transitions.RandomWalk,
    "move.redraw": Redraw,
    "move.upper-bound": transitions.UpperBound,
    "history": History,
    "observed": Observed,
    "observations": Observations,
    "state-likelihood": StateLikelihood,
    "chances": ChanceTable,
    "dist.bernoulli": dist.Bernoulli,
    "dist.beta": dist.Beta,
    "dist.binomial": dist.Binomial,
    "dist.categorical": dist.Categorical,
    "dist.exponential": dist.Exponential,
    "dist.flat": dist.Flat,
    "dist.gamma": dist.Gamma,
    "dist.gumbel": dist.Gumbel,
    "dist.half-normal": dist.HalfNormal,
    "dist.log-flat": dist.LogFlat,
    "dist.log-normal": dist.LogNormal,
    "dist.negative-binomial": dist.NegativeBinomial,
    "dist.normal": dist.Normal,
    "dist.poisson": dist.Poisson,
    "dist.scaled-inverse-chi": dist.ScaledInverseChi,
    "dist.scipy": Foreign,
    "dist.student-t": dist.StudentT,
    "dist.truncated": dist.Truncated,
    "dist.uniform": dist.Uniform,
    "dist.weibull": dist.Weibull,
    "call": Call,
    "constant": Constant,
    "name": Name,
    "labels": Labels,
}
TAGS = {kind: tag for tag, kind in CLASSES.items()}
