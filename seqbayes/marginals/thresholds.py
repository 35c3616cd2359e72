"""The tuned numbers of the integrators and the searches, each with its reason."""

NEGLIGIBLE = 1e-6  # a probability that can be left out without moving any answer by its stated accuracy
UNSEEN = 1e-12  # a weight so small that an infinite moment there says nothing about the model

# Quadrature along lines.
SETTLED = 2e-4  # groups of lines that differ by this much are together right to a third of it, and usually to far less
TOO_ROUGH = 10 * SETTLED  # a disagreement that is left at the finest level, and calls for a warning
SETTLED_SHARE = 0.02  # a small probability must also agree to this share of itself
MOST_SEGMENTS = 300_000  # bounds the time that any answer takes
MOST_TRIED = 32  # times as many may be tried and found empty, which bounds the memory to about 500 MB
INSET = 1e-9  # how far inside its ends a segment is read, in cells, so as to be on its own side of a jump
CUT_RESOLUTION = 1e-11  # of a cut, in cells: well inside the inset
STRAIGHT = 0.03  # a quartic whose last coefficient is a smaller share of its rise than this is faithful
ERROR_PER_BEND = 1e-3  # about how far a quartic strays from a function, given its last coefficient

# Small probabilities.
SMALL = 0.03  # above this, the absolute accuracy of the lines is within the share below
TINY = 3e-10  # of anything less, it is only promised that it is under 1e-9
TAIL_SHARE = 0.008  # of a small probability: the most that its estimated errors may add up to, of the 2% promised
QUANTILE_ACCURACY, LEAST_SHARE = 1e-3, 5e-4  # in sds, half the promise; and the least share of a tail that this may ask
ROUGH_SHARE = 0.25  # of a tail, by which particles may miss it and still place its quantile within their promise
STEEPEST = 3.0  # nats along one segment, over which Gauss's rule is right to 0.04%
FEWEST_LINES = {2: 24, 3: 100}  # that must meet a region of an event, or their groups could agree by chance
EDGE_POWER = -1.5  # even then, a sum over n lines can be off by n to this power at a rounded edge
HIDING_PARTS, LEAST_HIDING_WIDTH = 4, 0.02  # of a cell, on each axis: three rounds tell a near miss from a small region

# Moments.
MOMENT_ACCURACY = 1e-4  # of a mean or an sd, in sds
NO_POLE = 1e-9  # a division by zero with less probability than this nearby is not held against a moment
NO_MEAN_POWER, NO_VARIANCE_POWER = 0.9, 0.45  # of a pole: 1 and 1/2, less what the estimate of the power may miss by

# Quantiles, densities and losses.
NEAR_SCORE = 1e-6  # from a normal score this near its target, one more secant is right to about the square of it
SCORE_TIE = 1e-13  # so that rounding cannot push a discrete quantile one step past an exact tie
QUANTILE_MARGIN = 100  # a tail this many times the probability that is missing from it is placed accurately
SLIVER_GAPS = 30  # the outermost cells are not to be trusted, so a sliver is this many times the gap that they leave
THINNEST_SLIVER, THICKEST_SLIVER = 1e-9, 1e-3  # in interquartile ranges
LEVEL_POWER = 5e-3  # a power under this is rounding: the density meets the bound at a height of its own
OUTLINE_TAIL, OUTLINE_TOLERANCE = 1e-12, 1e-5  # the probability that an outline leaves out, and may misplace
OUTLINE_COUNTS = 500  # whole numbers that spread wider than this are outlined as if they were continuous
LOSS_MISSES = 16_001  # enough to place a jump in a loss to about a thousandth of an sd
LOSS_TAIL = 1e-10  # the probability of the outermost values, which should add next to nothing to an expected loss

# Predictions from a lattice.
SMOOTH_RIPPLE = 3e-4  # a ripple this large in a probability means an error of at most a third of it
RIPPLE_SHARE = 3e-3  # of a small tail, likewise: a quantile in an exponential tail is then within 1e-3 sd
MOST_FINER_CELLS = 400_000  # a finer lattice than this costs more than lines do
MOST_PREDICTIVE_SEGMENTS = 60_000  # fewer than for other queries, since each value is integrated afresh
LOGIT_STEP = 1.5  # how much the log odds of a tail may change along one segment
CERTAIN = 1e-8  # a tail this near 0 or 1 needs no more cuts

# Many rows at once.
BLOCK = 2**18  # weights that are worked on together: enough to repay the analysis, and few enough for the cache
MOST_LINED_CELLS = 2**18  # with more, lines that skip the light cells are quicker than totals over them all
ALIAS_EXPONENT = 12.0  # a sum over a normal is off by 2 exp(-2 pi^2 / bend); other shapes call for this smaller number
TAIL_CAUTION = 5.0  # in a tail that falls ever faster, the error of lines can be this many times its estimate
NEWTON_STEPS = 8  # from a start within a cell, two or three reach a quantile
GUESS_GAP = 0.2  # in normal score, between the two first guesses at a quantile
LAST_STEP = 1e-3  # in normal score: after one this short, a quantile is right to under the square of it
WEIGHT_TIE = 1e-10  # so that rounding in a sum of many equal weights cannot push a quantile one particle on
