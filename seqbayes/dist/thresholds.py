"""Where the families change from one formula to another, and how much rounding they let pass."""

# A difference of log-gammas has lost 1e-10 by here, and SciPy's incomplete gamma function and its inverse beta soon
# lose far more. Stirling's series is by now exact to rounding, and a saddle-point tail is right to about 1e-9.
LARGE = 1e5

# NumPy's samplers of counts work in 64-bit integers, and their rejection tests in log-gammas that cancel.
MOST_SAMPLED = 1e12

# A sum of this many log likelihoods is rounded to about 0.01, and any more would blur a posterior's shape.
MOST_COPIES = 1e13

# A truncated count with more values than this has its moments taken as if it were continuous.
MOST_SUMMED = 1e6

# Within this share of the mean, a saddle-point tail's correction is nearer to its limit than rounding lets it be found.
CENTRAL = 1e-4

# With a first shape over this, the continued fraction of a beta's far tail cancels, and its gamma limit has taken over.
GAMMA_LIMIT = 1e11

# A quantile from SciPy is kept if the log of its tail is this near to what was asked.
QUANTILE_MISS = 1e-7

# What a few operations may take from a probability near 1, and the change in a log likelihood that may come of it:
# a tenth of what a grid promises for its evidence.
ROUNDING_ERROR = 4e-16
MOST_ROUNDING = 1e-4
