"""The thresholds of pooling. Check any change with `benchmarks/sweep --pooled`."""

from typing import NamedTuple


class Tolerance(NamedTuple):
    """What a rule or a polynomial may add to the outer filter's own error."""

    moment: float  # in sds
    chance: float
    share: float  # of a small probability
    placing: float  # of the tail beyond a quantile
    nats: float  # of the log likelihood at any one point; its errors largely cancel in a sum


TOLERANCES = {"grid": Tolerance(3e-5, 2e-4, 4e-3, 5e-4, 1e-4), "particle": Tolerance(0.01, 3e-3, 0.05, 0.05, 0.02)}

# A row is called impossible only if it is so at every one of some draws of the shared priors.
TRIED = 128
MOST_STRETCH = 8.0  # of their distances from the centre, in coordinates that have no bounds
MOST_SHRINK = 1e9  # of those coordinates themselves

# Rules.
RULE_SIZES = 10, 36, 91, 170, 330  # the most points on each rung; larger ones take seconds to make
WEIGHTLESS = 1e-14  # a cell this light cannot move an answer that is smooth
FAR_SHORT = 0.1  # of a level: a probability that is bounded by so little is surely under it

# The draws that are added to particles.
WIDE_DRAWS = 12_000
WIDTHS = 1.0, 1.5, 2.2, 3.3  # in the cloud's sds: a tail of 1e-9 is within two of the last
STANDARD_ERRORS = 0.5  # that count as their doubt, so a small probability may have one of 10%, and a mean of 0.02 sd

# The polynomial in place of a large fleet's log likelihood. A depth is in nats under the posterior's peak.
EVALUATIONS = {1: 2000, 2: 10_000, 3: 100_000}  # about how many a grid makes, by its number of unknowns
EVALUATIONS_OF_PARTICLES = 500_000
WORTH_A_POLYNOMIAL = 2e7  # rows times evaluations, which then take over a second
DEPTH, LEAST_DEPTH = 30.0, 25.0  # at the ends of the region's axes, and anywhere on its edge: beyond is under 1e-10
FULL_ACCURACY, SLACKENING = 6.0, 3.0  # down to this depth; and the nats over which the tolerance then grows by e
MOST_TERMS = 1100  # a fit of more takes seconds
MOST_WIDENINGS = 3
