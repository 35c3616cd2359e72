"""The tuned numbers of the switching filter and its smoother, each with its reason."""

ISLANDS = 8  # independent filters: fewer would tell their own error too roughly, and more would each be too small
MOST_REGIMES = 64  # each particle has a child in every one, so beyond this a row takes too long
MOST_NUMBERS = 5000  # in the filters of one particle's children; more would not fit in memory
LEAST_PER_GROUP = 4  # particles, on average, which makes it certain that resampling leaves one in every group
AGREED = 0.1  # the islands' relative error of a small probability: they tell it so roughly that 1.5 must be 4 of these
DRAWS = (
    16,
    256,
)  # for each particle asked for, in a hand-over: the second is for a step that leaves too few of the first

# Strata, whose particles are kept however light they are.
STRATA_PER_NAT = 2.0  # of a particle's sd, and of its distance from the mean
LEVELS = 33  # of each, so the last holds all that is some thousand times as far out or as wide as the whole
REFUTED = 1e-20  # of its group's weight: a stratum fades under this, far below the 1e-9 that is promised

# Smoothing.
BACKWARD_SHARE = 1 / 16  # of the particles: each is paired with all the forward ones of its group, which is dear
SMOOTHED_SHARE = 1 / 4  # of the particles: the pairs that every row keeps
TEMPERED = 0.5  # both are too few for strata, so they are kept by this power of their weights (best for chi-squared)
# A probability in these ranges may lie on paths that every island has dropped, so it is not confirmed.
DOUBTFUL_TAILS = 0.0, 1e-3  # of a Gaussian unknown
DOUBTFUL_REGIMES = 1e-12, 1e-8  # each regime keeps paths of its own, so these go much further
