"""The tuned numbers of both particle filters, each with its reason."""

# Resampling, and the genealogy that it leaves.
RESAMPLE_BELOW = 0.5  # the share of the particles that must be effective for the weights to be left as they are
DECORRELATED = 0.2  # a correlation between descendants of one ancestor, low enough for them to count as independent
SLIGHT = 1e-3  # but common descent must also add less than this to the variance of a mean, or less than the weights do

# Warnings, in effective numbers. Someone who asks for few particles has accepted their error, so limits shrink with n.
WARN_BELOW = 200  # independent draws, under which a mean or an sd is uncertain by more than 0.07 sd
WARN_MOVING_BELOW = 500  # a moving cloud that no replay mends stays poor for many rows, so it is held to 0.045 sd
COLLAPSE_BELOW = 30  # ancestors, under which they cannot even tell their own error
POOR_PROPOSAL_BELOW = 50  # first draws, under which a few of them hold all the weight

# Heavy tails. One that falls as x**(-1 / heaviness) has no mean from 1 up, and no variance from 0.5 up.
HEAVINESS_LIMITS = 0.8, 0.42  # lower than those, since estimates are noisy
TAIL_SHARE, TAIL_POINTS = 0.02, 20  # Hill's estimate uses this share of the particles, but at least this many
LONG_KURTOSIS = 10  # an exponential has 9; past that, the sd of plain draws rests on the farthest few

# The size of a moving cloud.
ENOUGH, AMPLE = 1000, 3000  # independent draws, under which it grows (an error of 0.03 sd) and over which it halves
MOST_GROWTH = 4  # at one resampling
MOST_PARTICLES, MOST_NUMBERS = 64_000, 256_000  # growth stops here, where a row takes a few milliseconds
FOR_COPIES = 32_000  # where a move leaves copies alike (a `Jump`, or a still unknown), growth would come too late

# Making a move again, when an observation leaves too few particles.
RETRY_BELOW = 700  # effective particles
MOST_RETRIES = 256  # how many times as many particles the move may be redrawn with
RETRY_NUMBERS = 2_500_000  # but no more particles times unknowns than this, which takes a fraction of a second
RETRY_MARGIN = 3  # times as many are then aimed for
TAIL_DISCOUNT = 0.6  # such an observation favours the cloud's thin edge, whose worth the genealogy overrates

# The trail, and its replays.
STRETCHES = 3  # two whole ones are long enough for the tails to fill, down to 1e-9
LEAST_STEPS, MOST_STEPS = (
    8,
    1000,
)  # moves and updates: the least in a stretch, which is all that a recent one has; and the most in the trail
REPLAY_BELOW = 600  # independent draws: an ordinary series falls under this once in a few hundred rows
QUICK_REPLAY = 4000  # particles, which is enough for those rows
REPLAYS = 16_000, 80_000  # for a real outlier or shift
QUERY_REPLAYS = *REPLAYS, 320_000  # for a small probability
QUICK_QUERY_REPLAYS = 4000, 16_000  # but first of the latest stretch alone, which is enough down to about 1e-5
RECENT_REPLAY = 3200  # and before that of a few rows, for a tail that the cloud nearly resolves by itself
NEARLY_HELD = 2  # particles' share of the weight, which the cloud must have in such a tail
MOST_REPLAYED = 25_000_000  # particles times steps, which takes a few seconds
NEAR_BOUND = 0.05  # of the way from the farthest particle to the mean; only so near it is depth told by that gap
HOPELESS = 1.5  # a relative error at which one ancestor is all there is, so a larger replay is not tried
REACH = 4  # times as far as the cloud's farthest particle: some 14 sds, past which an event is not sought
WIDENED = 4  # importance draws for each particle of a replay from the start
WIDTHS = {1.5: 0.9, 8: 0.05, 40: 0.05}  # their share at each width in sds: later rows may favour the end of a long tail

# Surprise, in nats by which an observation's evidence falls short of the usual.
USUAL_ROWS = 20  # over which the usual is averaged
MOST_SENSORS = 8  # any more share one average, as they must if a loop writes a new distribution for each row
SLIGHT_SURPRISE = 1.5  # forgiven on each row: a normal reading has this much at 2 sds
MOST_SURPRISE, LASTING_SURPRISE = 5.0, 4.5  # for one row, and in all: so one outlier is not lasting, but two are

# Splitting.
BODY_SHARE = 0.3  # of the particles, shared by weight; the rest are shared by depth
MIDDLE_DEPTH = 8  # nats: half of those lie deeper than this
SHALLOW = 1e-3  # a recent trail spends little on a tail under this, and so needs a third fewer particles for the rest
WEIGHT_WINDOW = 2  # a factor of the weight for its place, within which a particle is left alone
WIDE_NOISE = 2.5  # times the ordinary, so that a step of 6 sds is commonly drawn
SPLIT_RETRY_SHARE, MOST_SPLIT_RETRIES = 0.1, 8  # with a smaller share effective, up to so many times the particles move
FAR, FAINT = 8, 1e-5  # sds, and a share of the variance beyond them: a mode on a few ancestors can be 30,000 times low

# Tempering.
MOST_STAGES = 1000  # each moves the cloud by about 0.8 of its sd; what is then left is taken at once
MOST_COLLAPSED_STAGES = 20  # nothing mends a collapse, so little is spent after one
LAST_STAGE_SHARE = 0.3  # the rest of a likelihood is taken whole if it leaves this share of the particles effective
SURPRISE = 6.0  # moves keep the density, so they should not shift the cloud's mean by this many standard errors

# Metropolis moves.
MIXED = 0.12  # a correlation with the starting points at which they may stop
WIDE_SHARE, WIDE_SCALE = 0.1, 2.0  # some fresh draws are wider, so that particles in a heavy tail are not stuck there
PLAIN_DRAWS = 2  # enough to renew nearly every particle of a roughly normal posterior
GOOD_ACCEPTANCE = 0.3  # of fresh draws; above it, no other move does better
POOR_ACCEPTANCE = 0.05  # below it, they are seldom worth a turn
LEAP_SHARE = 0.2  # of differential steps: these take a whole difference, to leap between modes

# Defensive samples.
FIRST_EDGE, EDGE_RATIO, SHELLS = 2.5, 1.4, 24  # in sds; the last shell is all that lies beyond some 4,000
SHELL_SHARE = 0.02  # of the particles, for each faint shell
VARIANCE_SHARE = 0.25  # more of them, shared among the shells as the variance is
DEFENSIVE_SHARE = 0.3  # the most for all of them together, since they are nearly weightless
MOST_COPIES = 8  # of a particle: a shell's mass is barely known from one or two, so its samples grow by stages
MOST_DEFENDED = 2  # unknowns; with more, moves are too slow to even out the shells, and a funnel's tails drain
FAINTEST = 1e-12  # a shell with less probability than this is let go

# Probes.
PROBES, NEAREST, FARTHEST = 400, 5, 1000  # how many, and their range of distances in sds
STRETCH_BIAS = 0.5  # nats of misfit; on a log scale, probes reach the room between the cloud and a nearby bound
HIGHER = 2.0  # a place this many nats denser than any particle is a mode that they have missed
MATTERS = 8.0  # nats under the cloud's own variance, at which that of a far mode is worth weighing
WATCHED = 2.0  # the most slack for a probe on such a mode, in nats
RIVALS, RIVAL_DRAWS = 4, 24_000  # the best of those probes, and the importance draws around them and the cloud
TRUSTED_DRAWS = 400  # effective ones, which weigh the modes to within 5%
RIVAL_SCALES = 1, 1.5, 3, 10, 30  # in sds, of those around the cloud: the wide ones are for a broad mode
MISPLACED = 0.02  # sds, beyond two standard errors, by which they must shift a mean or widen an sd to replace the cloud
ASTRAY = 1.0  # sds: a shift so large shows that the cloud is lost, even from draws too few to replace it
CLIMBS = 30  # steps, each from a tenth to a thousandth of a probe's distance, since a far mode may be narrow

# Patches.
PATCH_DF = 6  # of each Student's t: wide enough for a skewed cloud, and still close to a normal one
MOST_FITTED = 2000  # particles, which are enough for some dozens of patches
PATCH_DRAWS = 3  # moves for each fit, which costs about as much as they do

# Bridge sampling.
BRIDGE_ROUNDS = 25  # each at least halves what is left, if the two samples overlap well
BRIDGED_STAGES = 3  # fewer stages of tempering leave too little lag to be worth the check
BRIDGED_ERROR = 0.03  # nats: but lag builds up over many short updates too, so it is checked whenever the error is this
AGREEMENT = 3.5  # standard errors, within which two estimates of one number agree

# Small probabilities.
RESOLVED = 0.14  # a relative error at which a factor of 1.5 is three standard errors
FAR_TAIL, FAR_RESOLVED = 0.0125, 0.08  # under the first, errors are skewed and moves may lag: so five standard errors
SECURE = 0.1  # four, for a replay or a carried search: a costlier one is then not made
NEAR_SCORE = 1e-2  # from a normal score this near its target, a last secant is far inside the cloud's own error
LIGHT = 0.05  # of an even weight: particles under it, such as defensive samples, may share an error that does not show
UNDRAWN = 4  # particles' share of the weight: a tail with less may be outweighed by a long step that none of them took
TAIL_DECADE = 0.03, 0.003  # two tails, from whose quantiles its growth is read: that overstates all but a power law's
HIDDEN = 0.1  # of a predicted tail: the share at which a region beyond the cloud is to show, with room for that reading
PLACED = 0.013  # a standard error of a quantile's level, which is 0.033 sd at the median: a replay is made to reach it
TOO_ROUGH = 1.25  # times that: if no replay mends a level so uncertain, the quantile has a warning
HEAVIEST = 2  # an average is uncertain by so many more of its heaviest term, since heavier ones may not have been drawn
FEW_IN_STATE = 10  # particles, under which a state may be far likelier than it looks, and hold all of a rare event
MOST_COMBINATIONS = 256  # of listed states, in which to try to rule a condition out
MOST_CASES = 12  # a condition that has more ways to come true is sought as one, since each way costs two runs

# Subset simulation.
RUN_SIZES = 1000, 1000, 4000, 16_000  # the first two are enough unless the event has an awkward shape
LEVEL_SHARE = 0.25  # of the particles, kept at each level: fewer would make the fitted moves poor in ten dimensions
LEAST_ROUNDS = 3  # of moves at each level: the body forgets its past sooner than the tail fills
LOOSELY_MIXED = 0.4  # a correlation that will do in directions other than the height's
MOST_LEVELS = 60  # twenty reach `VANISHING`, and ties can make them shorter
CONFIRMED = 0.07  # the relative error of two runs together: half of `RESOLVED`, since moves that mix poorly hide some
VANISHING = 1e-12  # the search stops here with a bound, a safe way under the 1e-9 that is promised
TRUSTED_BOUND = 0.5  # a relative error past which only a few ancestors are left, so not even a bound is trusted
MINOR_CASE = 1e-3  # a way to come true that is this much rarer than another is not followed to its end

# Carrying a search to later rows.
NEGLIGIBLE = 3e-10  # a bound may grow to this, which is still under the 1e-9 that is promised
DRIFTS = 2, 20, 0.2, 200  # factors by which a quantile's tail may have thinned since; the draws for each span tenfold
MOST_REMEMBERED = 64  # searches, which is ample for the queries of one row; then all are forgotten

# Scouts.
HEAT = 1 / 16  # the power of the posterior that they follow: an event of 1e-9 then holds one in fifteen of them
SPREADING = 1.15  # the growth of an sd over one sortie, under which they have gone as far as they will
MOST_SORTIES = 10  # enough for a ridge some 300 times as long as wide; in a heavy tail they would never stop
MISSED = 0.15  # nats by which their estimate must pass a run's to replace it: twice the run's own error
