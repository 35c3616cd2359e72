"""The moving grid's thresholds. They work together, so check any change with `benchmarks/sweep`.

A depth is in nats under the peak. A triple has an entry for one, two and three unknowns.
"""

import functools
import math

import attrs

# When to replay, and when to warn. A discrepancy is in nats of log evidence, in sds, or a share of the mass.
PROMISE = 1e-4  # the accuracy that the manual states
SUSPECT = PROMISE / 5  # a discrepancy that is worth a replay
ALARMING = PROMISE / 2  # worth a warning: where cells converge slowly, the twins differ by less than either is off
CLEAR_GAIN, LEAST_GAIN = 4, 1.5  # by what factor a replay must shrink it to be taken at once, or to be taken at all
GROSS = 5e-3  # a replay that leaves more has not helped
MOST_LEAK = 1e-6  # the share of the mass that a move may lose or gain before its cells are suspect
NEGLIGIBLE = 1e-9  # a cell with less mass may lie at a support edge, or where a likelihood is undefined
CHECKPOINT_STEPS = 400  # moves and updates; two checkpoints are kept, so a replay reaches back 200 to 400 rows
FIRST_TRIM = 24  # moves and updates, after which most cells that the prior needed can go
MOST_PENDING = 16  # likelihoods since the last move that are kept to be evaluated again, in place of being interpolated
SMOOTHING_STRIDE = 200  # rows filtered at once: too few for the depth that an outlier called for to be let go unseen
SMOOTHING_TRIES = (1, 1), (2, 1.5), (4, 2.2)  # how much deeper and finer, until the smoothed twins agree

# How deep and how fine the cells are.
DEPTHS = (100.0, 56.0, 40.0)  # depth is cheap with one unknown and dear with three
LEAST_DEPTHS = (20.0, 12.0)  # to which long tails are cut to spare cells, and to stay under the cap
TAIL_DEPTH = 40.0  # of a step with long tails. A reading further out takes the move again.
QUERY_DEPTH = 60.0  # deeper cells would slow every query, and hold next to nothing
WIDEST_CELL = (0.42, 0.48, 0.55)  # in sds of the density's sharpest feature
AIM = 0.8  # of the widest cell, for new ones, so that they last some rows
IN_SIGHT = 3  # with a face above this depth, the bulk is not yet in sight, so its width is unknown
BLURRED = 0.8  # a peak whose sd is under this many cells is not summed correctly
BOUNDED_CAUTION = 1.3  # on a log scale a density's variance lies on its steep side; one unknown has cells to spare
DEEPENING = ((3.2, 6), (2.4, 4), (1.8, 2))  # for a replay: by what factor, and how many times at most
REFINEMENT = ((2.0, 4), (1.5, 3), (1.3, 2))  # the same for finer cells

# How many cells there are.
FEWEST_CELLS = 24  # on an axis, so that differences and polynomials have room
SMALL = 768  # a line of this many cells costs less than moving its cells would
ROOMY_MARGIN = 0.5  # of the cells that are needed: so many more on such a line put off the next move of its cells
AMPLE_CELLS = (900, 60_000, 400_000)  # past these, long tails are cut short
MOST_CELLS = (2**19, 2**20, 2**20)  # at 8 MB an array, all that is held at once stays under 1 GB
LEAST_USE, GOOD_USE = 0.2, 0.7  # needed shares of the cells: less calls for a new lattice, more is not worth a trim
DENSE = (64, 6, 2)  # how much lower the cap is for a step in which every cell reaches every other
ROUNDS, SEARCH_ROUNDS = 60, 12  # of one placement, and of those, how many may look for any mass at all

# Bent axes.
MANY_CELLS = (20_000, 450, 200)  # up to here, the simpler steps that even cells allow repay their number
GROWTH = 0.28  # the widest step of a bent axis, as a share of the widest cell: it then resolves a peak of any width
DEEPEST_ZOOM = 1e-7  # the neck of a funnel is followed to this share of its sharpest visible peak
OFFSET = 0.37  # of a cell. A spike that sat on a cell would count for far more than it holds.
BENDS = 8  # how many times one placement may change a bend

# Taking a step.
BULK = 18.0  # a deeper cell has no say in how a step is taken
GUIDE = 4.0  # how many sds out the new density is tried, to guess where its cells should be
RESOLVED = 1.3  # a kernel whose sd is this many cells can be sampled on them: the sum is then off by about 1e-12
MOST_PARTS, MOST_DENSE_PARTS = 4, 16  # of a cell, for a normal kernel and for any; past these, sum over the noise
FOLD_SCORES = (-4.0, -2.0, 2.0, 4.0)  # normal scores of the noise at which a step is checked for folds
MOST_TERMS = 2e7  # in one sum over cells
NO_BLUR = 1e-6  # in cells: a million such steps add under 1e-6 to a variance
UNSURE = 8.0  # nats under a sum, past which it does not matter that some terms are only roughly right
WILD = 2.0  # a sixth difference past which an interpolating polynomial would ring
LEAST_TOTAL = 1e-12  # under it, a reading is so surprising that a scan's plain masses will not do

_NORMAL_EIGHTH = 116.0  # the integral of the standard normal density's absolute eighth derivative


@attrs.frozen
class Quality:
    """How deep and fine a filter's cells are, as multiples of the usual."""

    unknowns: int
    deeper: float = 1.0
    finer: float = 1.0
    share: float = 1.0
    """Under 1 for the coarse twin, which must fall short of the fine filter at every limit too."""

    @functools.cached_property
    def coarse(self) -> "Quality":
        return Quality(self.unknowns, self.deeper * 0.55, self.finer * 0.78, 0.7)

    def deepened(self, times: int = 1) -> "Quality":
        """A negative number goes back, but never past the usual."""
        factor, most = DEEPENING[self.unknowns - 1]
        deeper = factor ** min(max(round(math.log(self.deeper, factor)) + times, 0), most)
        # With one unknown, depth comes with a closer look at faint modes: they are what it brings within reach.
        paired = self.unknowns == 1 and self.finer <= 2 and deeper != self.deeper
        return attrs.evolve(self, deeper=deeper, finer=(2.0 if deeper > 1 else 1.0) if paired else self.finer)

    def refined(self) -> "Quality":
        factor, most = REFINEMENT[self.unknowns - 1]
        return attrs.evolve(self, finer=factor ** min(round(math.log(self.finer, factor)) + 1, most))

    @property
    def depth(self) -> float:
        return DEPTHS[self.unknowns - 1] * self.deeper

    @property
    def reach(self) -> float:
        """How many sds of a normal density lie within the depth."""
        return math.sqrt(2 * self.depth)

    @property
    def widest_cell(self) -> float:
        return WIDEST_CELL[self.unknowns - 1] / self.finer

    @property
    def most_variation(self) -> float:
        """The same limit, on the sum of the masses' absolute eighth differences."""
        return _NORMAL_EIGHTH * self.widest_cell**8

    @property
    def faint(self) -> float:
        """A line of cells with less mass may have a peak too sharp for them: 4e-8 with two unknowns, as a rule."""
        return math.exp(-12 - 0.09 * min(self.depth, 80 * self.share))

    @property
    def most_cells(self) -> float:
        return float(MOST_CELLS[self.unknowns - 1] * self.share**self.unknowns)

    @property
    def most_dense_cells(self) -> float:
        return self.most_cells / DENSE[self.unknowns - 1]

    @property
    def ample_cells(self) -> float:
        growth = (math.sqrt(self.deeper) * self.finer) ** self.unknowns
        return float(min(AMPLE_CELLS[self.unknowns - 1] * growth * self.share, self.most_cells))

    @property
    def is_shallow(self) -> bool:
        """Whether plain masses, which underflow 700 nats down, can stand in for their logs."""
        return self.depth <= 330
