"""The still grid's thresholds. They work together, so check any change with `benchmarks/sweep`.

A depth is in nats under the peak. A table has an entry for each number of unknowns.
"""

import math

import attrs

# When a lattice still holds the posterior.
ALIAS_LIMIT = 3e-5  # for a smooth density the true error is far smaller; at a jump it is about this, within the promise
HUGE, ALIAS_LIMIT_IF_HUGE = 1_000_000, 8e-5  # near the cap, a margin is not worth a warning
FACE_LIMIT = 3e-6  # of the mass or a moment beyond one face: six such are still within the promise
SHAPELESS_ALIAS = 0.1  # past this, the cells are too coarse to show the posterior's shape
PROBE_CEILING = math.log(1e-6)  # the share of the mass at which a probe calls for a new lattice
DEEP, LEAST_RISE, RISE_SHARE = -30.0, 9.0, 1 / 6  # of a probe; above that log mass, the cells show a new mode
NEGLIGIBLE = math.log(1e-9)  # where there is less mass than this, it does not matter that a model is undefined
BESIDE_NAN = 10.0  # a cell above this depth must not have a neighbour where the model is undefined
MOST_LOST = 2e-4  # nats of the integral that two placements may differ by, when both keep the promise

# What a placement may cost.
MOST_CELLS = 2_500_000  # with the arrays that are made along the way, this stays under 1 GB
MOST_KEPT = 20_000_000  # numbers in the exact filters of all the cells, if they have such
MOST_SPENT = 5  # caps, over all the passes
PASSES, MOST_TRIES = 90, 4  # a try is a pass at the cap, or one that takes in a mode that was missed
PATIENCE = 1.25  # after a placement has failed, the rows grow by this factor before it is tried again
PLACING_COST = 300_000  # a placement takes about as long as updating this many cells
LONG_SERIES = 30  # from this row on, a lattice serves so many rows that its cells cost more than placing it


@attrs.frozen
class Budget:
    """Spare cells put off the next placement, but each further unknown makes them dearer."""

    depth: float  # to which the window reaches
    headroom: float  # how much finer than it must be a new lattice is
    fewest: int  # cells on each axis
    searching: int  # cells in all that a lattice may have before it has found the posterior
    refinement: float  # how much finer an axis becomes when nothing says how fine it must be
    probes: int = 3000  # how many of the survey's cells, the heaviest, are updated along with the lattice


BUDGET = {1: Budget(40, 3.0, 96, 2**11, 3.0), 2: Budget(23, 1.6, 32, 2**15, 1.7), 3: Budget(22, 1.35, 24, 2**17, 1.4)}
LONG_BUDGET = {1: BUDGET[1], 2: Budget(17, 1.35, 24, 2**15, 1.7, 200), 3: Budget(20, 1.25, 24, 2**17, 1.4)}

# Laying out a better lattice.
RESOLVED_DEPTH = 15.0  # cells above it must be resolved
LARGE, LEAST_DEPTH = 400_000, 17.0  # a lattice this large keeps no more of a window than its faces need
ZOOM = 8.0  # curvature is not trusted to make a step more than this much finer at once
RIDGE_SAMPLE = 20_000  # cells that are enough to fit a ridge to
SHARPEST = 1000.0  # no cell counts as more than this many times narrower than its step
SHORTEST_BEND = 5.0  # cells for each factor of e; fewer would bring an error of their own

# Changing the transforms.
EDGE_DEPTH = 25.0  # a support edge further down does no harm
EDGE_LINES = 16  # of cells, on which a support edge must be at the same value
THIN_RIDGE = 10.0  # a ridge is worth straightening if it is this many times longer than wide
RIDGE_GAIN = 1.5  # and if that makes it this many times thinner, or its softness is this many times too large
LONGEST_LINEAR = 1e8  # softnesses between two bounds; with more, a coordinate beside one would lose too many digits
RIDGE_STEP = 0.45  # in sds across the ridge, which is fine enough with some rows to spare

# Looking for mass elsewhere.
SURVEY_CELLS = {1: 500, 2: 25, 3: 13}  # on each axis; updated with every row, they cost as much as a small lattice
SURVEY_REACH = 60.0  # in widths of the prior, so that data in sharp conflict with it are still found
LAST_RESORT = 2**19  # cells that are tried before an observation is called impossible
LINE_POINTS = 200  # on each line through the mode: far finer than the survey, and still cheap
RIVALS = 12  # local maxima taken from each lattice, since each must be climbed
RIVAL_STEPS = 4, 6, 12, 24, 48  # most starts are on the slopes of the main mode, which a few steps show
ABOVE_THE_TOP = 0.2  # nats by which a resolved peak can stand over its highest cell
LONGEST_CLIMB = 400  # steps, from 1e100 down a funnel

# The divergence test.
FARTHEST = 1e100  # a tail that is still heavy this far out counts as infinite; squares of such values do not overflow
FAR_CELLS = {1: 1000, 2: 120, 3: 40}  # on each axis of the one lattice that reaches so far
FAR_LIMITS = {1: -14.0, 2: -25.0, 3: -40.0}  # of a heavy face; coarser cells can miss the top of a tail by more nats
EMPTY_FACE = -1000.0  # nats under the peak; not even the square of 1e200 scales makes such a face count
TAIL_FALL = 10.0  # a row that makes a tail finite lowers its far end by hundreds of nats
LONGEST_RIDGE = 1e12  # in steps across it; any longer, and it is lost to rounding

# Queries.
MOST_MISFIT = 2e-4  # of the mass; past this, queries evaluate the posterior between the cells and do not interpolate
TILT_SHARE = 0.12  # of its shortfall: a comparison's next scale, which reaches a normal tail of 1e-9 in a few steps
MOST_TILTS = 16  # each can close in on an event by a factor of 8
FAIR_SHARE = 0.01  # of a tilted posterior that the event must hold to be worth integrating
TAIL_FLOOR = 1e-7  # of the heaviest cell; lighter ones need no lines, so that the others can have more
TAIL_ERROR = 3e-3  # a lattice that was not confirmed to the usual accuracy serves a tail if its error is under this
