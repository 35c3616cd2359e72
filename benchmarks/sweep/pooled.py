"""Fleets whose keys share unknowns. Each key's own is `x`, and a plain exact filter follows it at every point.

Such a filter gives its log likelihood, and the mean and variance of `x` in some views: after the last row, a forecast
`AHEAD` of that, and if it can be smoothed, on the first row given all.
"""

import time
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import polars as pl
from scipy import special, stats

import seqbayes as sb
from benchmarks.sweep import mixtures
from benchmarks.sweep.draws import Draw
from benchmarks.sweep.judge import BELIEFS, CRASHED, Outcome, family_of, verdict_of
from benchmarks.sweep.nested import Parameters
from benchmarks.sweep.references import Axis, mixed
from seqbayes import dist

AHEAD = 2
JUDGED = 6  # keys
MOST_SMOOTHED = 3000  # rows, which keeps a model cheap
LEAST = 1e-9  # of a smaller probability, it is promised only that it is smaller


class Fleet(NamedTuple):
    shared: Parameters
    keys: list[dict]  # each one's columns
    prior: str
    move: str | None
    reading: str
    follow: Callable  # from a key's columns and the shared unknowns
    law: Callable  # of `x`, from its mean and variance
    next_law: Callable  # of a reading with an `n` of 1, from those and the shared unknowns


def rows_of_keys(draw, longest, *, whole=False):
    """The times of each key's rows, and their sizes `n`. The second key may be far the longest."""
    count = round(draw.noted("keys", draw.between(300, 3000) if draw.chance(0.25) else draw.between(3, 60)))
    lengths = draw.integers(1, 1 + min(longest, 1 + 4000 // count), count + 1)
    lengths[1] *= 10 if draw.chance(0.2) else 1
    gaps = [
        draw.integers(1, 4, length) if whole else draw.between(0.3, 3) * draw.exponential(1, length)
        for length in lengths
    ]
    return [{"t": each.cumsum(), "n": draw.lognormal(0, 0.5, len(each))} for each in gaps]


def gaps_of(key):
    return np.diff(key["t"], prepend=key["t"][0])


def fill(draw, keys, values):
    """The first key is blank."""
    for i, key in enumerate(keys):
        key["y"] = draw.blanked(np.array(values(key), float)) * (1 if i else np.nan)


def conjugate(draw, shared, keys, prior, start, evidence, moments):
    """The move and the filter of a Gamma or a Beta, whose parameters `start` gives. It may forget."""
    has_room = len(shared.priors) == 1 or len(keys) < 12  # three shared unknowns are slow for the reference
    kind = str(draw.choice(["still", "still", "forgets", "learns to forget"][: 3 + has_room]))
    draw.notes.append(kind)
    if kind == "learns to forget":
        shared.share("keep", 8, 2)

    def follow(key, keep=1.0 if kind == "still" else 0.8, **values):
        total, first = 0.0, np.array(np.broadcast_arrays(*start(**values), keep)[:2])
        now = first
        for y, n, gap in zip(key["y"], key["n"], gaps_of(key), strict=True):
            now = first + keep**gap * (now - first)
            if not np.isnan(y):
                gain, now = evidence(y, n, *now)
                total = total + gain
        views = {"last": now, "ahead": first + keep**AHEAD * (now - first)} | (
            {"first": now} if kind == "still" else {}
        )
        return total, {view: moments(*each) for view, each in views.items()}

    return None if kind == "still" else f"Forget({0.8 if kind == 'forgets' else 'keep'}, toward={prior})", follow


def gamma_rates(draw):
    """Counts, whose rates scatter about an unknown mean. They may not scatter at all."""
    shared, keys, usual, likeness = (
        Parameters(draw),
        rows_of_keys(draw, 5),
        draw.between(0.3, 30),
        draw.between(0.7, 20),
    )
    spread = draw.noted("scatters", draw.chance(0.8))
    fill(draw, keys, lambda key: draw.poisson(key["n"] * usual * (draw.gamma(likeness) / likeness) ** spread))
    shared.log_normal("m", usual)
    if draw.chance(0.6):
        shared.log_normal("k", likeness)
    k = "k" if "k" in shared.priors else likeness

    def evidence(y, n, a, b):
        ways = special.gammaln(a + y) - special.gammaln(a) - special.gammaln(y + 1)
        return ways - a * np.log1p(n / b) - y * np.log1p(b / n), np.array([a + y, b + n])

    prior = f"Gamma(shape={k}, rate={k} / m)"
    move, follow = conjugate(
        draw, shared, keys, prior, lambda m, k=likeness: (k, k / m), evidence, lambda a, b: (a / b, a / b**2)
    )
    return Fleet(
        *(shared, keys, prior, move, "Poisson(mean=x * n)", follow),
        lambda mean, variance: stats.gamma(mean**2 / variance, scale=variance / mean),
        lambda mean, variance, **_: stats.nbinom(mean**2 / variance, mean / (mean + variance)),
    )


def beta_shares(draw):
    """Successes in some trials, whose chances scatter about an unknown mean."""
    shared, keys, usual, likeness = (
        Parameters(draw),
        rows_of_keys(draw, 4),
        draw.between(0.05, 0.8),
        draw.between(3, 50),
    )
    trials = round(draw.noted("trials", draw.between(1, 60)))
    for key in keys:
        key["n"] = np.ceil(key["n"])
    fill(draw, keys, lambda key: draw.binomial(trials * key["n"].astype(int), draw.beta(*parameters(usual, likeness))))
    shared.share("m", draw.between(2, 4), draw.between(2, 4))
    if draw.chance(0.6):
        shared.log_normal("k", likeness)
    k = "k" if "k" in shared.priors else likeness

    def evidence(y, n, a, b):
        misses = trials * n - y
        ways = -np.log(trials * n + 1) - special.betaln(y + 1, misses + 1)
        return ways + special.betaln(a + y, b + misses) - special.betaln(a, b), np.array([a + y, b + misses])

    def moments(a, b):
        return a / (a + b), a * b / (a + b) ** 2 / (a + b + 1)

    def of_moments(mean, variance):
        return np.maximum(parameters(mean, np.fmax(mean * (1 - mean) / variance - 1, 0)), 1e-30)

    prior = f"Beta(a={k} * m, b={k} * (1 - m))"
    move, follow = conjugate(draw, shared, keys, prior, lambda m, k=likeness: parameters(m, k), evidence, moments)
    return Fleet(
        *(shared, keys, prior, move, f"Binomial(n={trials} * n, p=x)", follow),
        lambda *both: stats.beta(*of_moments(*both)),
        lambda *both, **_: Listed(stats.betabinom.pmf(np.arange(trials + 1)[:, None], trials, *of_moments(*both))),
    )


def parameters(mean, likeness):
    return mean * likeness, (1 - mean) * likeness


class Listed:
    """The chances of 0, 1, 2, ... at each point. Each tail is summed for itself, as those of scipy.stats are not."""

    def __init__(self, chances):
        self.chances, self.values = np.array(chances), np.arange(len(chances))

    def cdf(self, x):
        return self.chances[self.values <= x].sum(axis=0)

    def sf(self, x):
        return self.chances[self.values > x].sum(axis=0)

    def ppf(self, p):
        return (self.chances.cumsum(axis=0)[:-1] < p).sum(axis=0)

    def isf(self, p):
        return self.ppf(1 - p)


def normal(draw, shared, keys, prior, move, start, step, unit, noise):
    """`start` gives the mean and sd of `x`; and `step` the slope, the offset and the variance of a move over a gap."""

    def follow(key, noise=unit, **values):
        mean, sd = start(**values)
        total, variance, first, first_variance, cross = 0.0, sd**2, mean, sd**2, sd**2
        for y, n, gap in zip(key["y"], key["n"], gaps_of(key), strict=True):
            slope, offset, added = step(gap, **values)
            mean, variance, cross = slope * mean + offset, slope**2 * variance + added, slope * cross
            if not np.isnan(y):
                residual, spread = y - mean, variance + (own := (noise * n) ** 2)
                total = total - (residual**2 / spread + np.log(2 * np.pi * spread)) / 2
                first, first_variance = first + cross / spread * residual, first_variance - cross**2 / spread
                mean, variance, cross = (
                    mean + variance / spread * residual,
                    variance * own / spread,
                    cross * own / spread,
                )
        slope, offset, added = step(AHEAD, **values)
        ahead = slope * mean + offset, slope**2 * variance + added
        return total, {"last": (mean, variance), "ahead": ahead, "first": (first, first_variance)}

    def values(key):
        path = [draw.normal(*start())]
        for slope, offset, added in map(step, gaps_of(key)):
            path.append(draw.normal(slope * path[-1] + offset, added**0.5))
        return draw.normal(path[1:], unit * key["n"])

    fill(draw, keys, values)
    if draw.chance(0.15):
        keys[2]["y"][-1] += unit * draw.noted("outlier", draw.signed(4, 15))
    return Fleet(
        *(shared, keys, prior, move, f"Normal(mean=x, sd={noise} * n)", follow),
        lambda mean, variance: stats.norm(mean, np.sqrt(np.maximum(variance, 1e-300))),
        lambda mean, variance, noise=unit, **_: stats.norm(mean, np.sqrt(variance + noise**2)),
    )


def normal_means(draw):
    """As in the eight schools, where the scatter may be zero."""
    shared, keys, unit = Parameters(draw), rows_of_keys(draw, 3), draw.unit()
    centre, scatter = unit * draw.origin(), unit * draw.between(0.1, 5)
    truth, mean = scatter * draw.noted("scatters", draw.chance(0.7)), centre
    sd = shared.sd("tau", scatter)
    if draw.chance(0.6):
        mean, width = "mu", unit * draw.between(1, 10)
        shared.priors[mean], shared.axes[mean] = dist.Normal(mean=centre, sd=width), Axis(lambda z: centre + width * z)

    def start(mu=centre, tau=truth):
        return mu, tau

    prior = f"Normal(mean={mean}, sd={sd})"
    return normal(draw, shared, keys, prior, None, start, lambda gap, **_: (1, 0, 0), unit, unit)


def walking_levels(draw):
    """Random walks with a shared drift, which may be zero, and perhaps a shared noise."""
    shared, keys, unit = Parameters(draw), rows_of_keys(draw, 10), draw.unit()
    centre, sd, speed = unit * draw.origin(), unit * draw.between(1, 30), unit * draw.between(0.1, 3)
    truth, move = speed * draw.noted("drifts", draw.chance(0.75)), f"RandomWalk(sd={shared.sd('drift', speed, df=5)})"
    noise = shared.sd("noise", unit, df=5) if draw.chance(0.5) else unit

    def step(gap, drift=truth):
        return 1, 0, drift**2 * gap

    return normal(
        draw, shared, keys, f"Normal(mean={centre}, sd={sd})", move, lambda **_: (centre, sd), step, unit, noise
    )


def reverting_levels(draw):
    """A process, with a shared timescale and perhaps a shared sd."""
    shared, keys, unit = Parameters(draw), rows_of_keys(draw, 10), draw.unit()
    centre, size, memory = unit * draw.origin(), unit * draw.between(0.5, 5), draw.between(0.5, 10)
    shared.log_normal("timescale", memory)
    prior = (
        f"Reverting(mean={centre}, timescale=timescale, sd={shared.sd('sd', size, df=5) if draw.chance(0.5) else size})"
    )

    def step(gap, timescale=memory, sd=size):
        return np.exp(-gap / timescale), -centre * np.expm1(-gap / timescale), -(sd**2) * np.expm1(-2 * gap / timescale)

    return normal(draw, shared, keys, prior, None, lambda sd=size, **_: (centre, sd), step, unit, unit)


def hidden_states(draw):
    """Two states, read through counts. They stay still, or move by a table or at rates."""
    kind, shared, low = str(draw.choice(["still", "table", "rates"])), Parameters(draw), draw.between(0.3, 3)
    keys, chance, back = rows_of_keys(draw, 8, whole=kind != "rates"), draw.between(0.05, 0.5), draw.choice([0, 0.2])
    draw.notes.append(kind)
    rise = low * draw.between(1, 8)
    shared.log_normal("p", chance) if kind == "rates" else shared.share("p", 2, draw.between(2, 8))
    if draw.chance(0.5):
        shared.log_normal("rise", rise)

    def moves(gap, p):
        """The chance of the upper state from each state, and then that of the lower."""
        left = {"still": 1.0, "table": (1 - p - back) ** round(gap), "rates": np.exp(-(p + back) * gap)}[kind]
        up, down = p * (1 - left) / (p + back), back * (1 - left) / (p + back)
        return mixtures.matrix([[down + left if back == 0 else 1 - up, up], [down, 1 - down]])

    def follow(key, p, rise=rise):
        total, start = 0.0, p if kind == "still" else 0.3
        chances = mixtures.matrix([[1 - start, 0], [0, start]])  # a line for each state on the first row
        for y, n, gap in zip(key["y"], key["n"], gaps_of(key), strict=True):
            (seen,) = mixtures.poisson([y], n * mixtures.matrix([[low, low + rise]]))
            chances = mixtures.times(chances, moves(gap, p)) * seen
            total, chances = total + np.log(scale := chances.sum(axis=(0, 1))), chances / scale
        views = {
            "last": chances.sum(0),
            "ahead": mixtures.times(chances, moves(AHEAD, p)).sum(0),
            "first": chances.sum(1),
        }
        return total, {view: (upper, upper * lower) for view, (lower, upper) in views.items()}

    def values(key):
        path = [int(draw.chance(chance if kind == "still" else 0.3))]
        for gap in gaps_of(key):
            path.append(int(draw.chance(moves(gap, chance)[path[-1], 1, 0])))
        return draw.poisson(key["n"] * (low + rise * np.array(path[1:])))

    def law(mean, variance):
        return Listed([np.where(mean > 0.5, variance / np.maximum(mean, 0.5), 1 - mean), mean])

    def next_law(mean, variance, rise=rise, **_):
        counts, (lower, upper) = np.arange(400)[:, None], law(mean, variance).chances
        return Listed(lower * stats.poisson.pmf(counts, low) + upper * stats.poisson.pmf(counts, low + rise))

    fill(draw, keys, values)
    prior = "Categorical({0: 1 - p, 1: p})" if kind == "still" else "Categorical({0: 0.7, 1: 0.3})"
    table = f"Markov({{0: {{0: 1 - p, 1: p}}, 1: {{0: {back}, 1: {1 - back}}}}})"
    move = {"table": table, "rates": f"Markov(rates={{0: {{1: p}}, 1: {{0: {back}}}}})"}.get(kind)
    reading = f"Poisson(mean=n * ({low} + x * {'rise' if 'rise' in shared.priors else rise}))"
    return Fleet(shared, keys, prior, move, reading, follow, law, next_law)


FAMILIES = [gamma_rates, beta_shares, normal_means, walking_levels, reverting_levels, hidden_states]


def solve(fleet, judged):
    """The posterior of the shared unknowns, with the views of some keys."""

    def given(**values):
        total, views = 0.0, {}
        for i, key in enumerate(fleet.keys):
            own, moments = fleet.follow(key, **fleet.shared.natural(values))
            total = total + own
            views |= {(i, view): each for view, each in moments.items() if i in judged}
        return total, views, {}

    truth = mixtures.solve(given, fleet.shared.axes)
    return over_the_mean(truth) if "mu" in truth.now else truth


def over_the_mean(truth):
    """With little scatter, a key's tail is nearly a step in `mu`. But given `tau` alone, a key is normal too."""
    _, groups = np.unique(truth.now["tau"][0], return_inverse=True)

    def average(values):
        return (np.bincount(groups, truth.weights * values) / np.bincount(groups, truth.weights))[groups]

    def pooled(means, variances):
        return average(means), average((means - average(means)) ** 2 + variances)

    return truth._replace(now={k: part if isinstance(k, str) else pooled(*part) for k, part in truth.now.items()})


class Question(NamedTuple):
    """A report that takes its number from a column; and for each key that is judged, that and the true laws."""

    text: str
    column: str
    numbers: dict
    laws: dict


def questions(draw, fleet, truth, judged):
    """Both tails and a quantile: of `x`, of `x` ahead, and of the next reading."""
    shared = fleet.shared.natural({name: truth.now[name][0] for name in fleet.shared.priors})
    top, reading = truth.weights.argmax(), fleet.reading.replace("* n", "* 1").replace("n *", "1 *")
    for name, target, view in ("own", "x", "last"), ("later", "x", "ahead"), ("next", reading, "last"):
        make = (lambda *both: fleet.next_law(*both, **shared)) if name == "next" else fleet.law
        laws, ahead = {i: make(*truth.now[i, view]) for i in judged}, f", ahead={AHEAD}" * (view == "ahead")
        for side, sign, inverse in ("below", "<=", "ppf"), ("above", ">", "isf"):
            limits = {i: getattr(law, inverse)(draw.between(1e-15, 0.5))[top] for i, law in laws.items()}
            yield Question(f"prob({target} {sign} {name}_{side}{ahead})", f"{name}_{side}", limits, laws)
        levels = {i: abs(draw.chance(0.5) - draw.between(1e-4, 0.5)) for i in judged}
        yield Question(f"quantile({target}, {name}_level{ahead})", f"{name}_level", levels, laws)


def moment_misses(row, truth, key, view, tolerance):
    """Yield how many tolerances off each summary on a row is, and what it is."""
    room = max(tolerance.nats, tolerance.errors * row["error"])
    checks = {"log_evidence": (truth.log_evidence, room)}
    for name, part in truth.now.items():
        if isinstance(name, str) or name == (key, view):
            name, (mean, sd) = name if isinstance(name, str) else "x", mixed(truth.weights, *part)
            if f"{name}_1" in row:
                checks[f"{name}_1"] = mean, tolerance.chance
            else:
                checks |= {f"{name}_mean": (mean, tolerance.moments * sd), f"{name}_sd": (sd, tolerance.moments * sd)}
    for name, (true, room) in checks.items():
        got = np.nan if row[name] is None else row[name]
        yield abs(got - true) / room, f"{view} {name} is {got:.9g}, not {true:.9g}"


def answer_miss(got, question, key, weights, tolerance):
    law, number = question.laws[key], question.numbers[key]
    what, got = f"{question.text} at {number:.9g}", np.nan if got is None else got
    if question.text.startswith("prob"):
        inside, outside = (weights @ law.cdf(number), weights @ law.sf(number))[:: -1 if " > " in question.text else 1]
        small, true = (got, inside) if inside < outside else (1 - got, outside)
        ratio = max(small, LEAST / tolerance.factor) / max(true, LEAST / tolerance.factor)
        off = max(abs(np.log(ratio)) / np.log(tolerance.factor), abs(got - inside) / tolerance.chance)
        return off, f"{what} is {got:.9g}, not {inside:.9g}"
    is_whole = isinstance(law, Listed) or isinstance(law.dist, stats.rv_discrete)
    room = 0.5 if is_whole else tolerance.quantile * mixed(weights, law.mean(), law.var())[1]
    low, high = weights @ law.cdf(got - room), weights @ law.cdf(got + room)
    slack = min(
        tolerance.chance if is_whole else tolerance.probability, min(number, 1 - number) * (1 - 1 / tolerance.factor)
    )
    return max(low - number, number - high, 0) / slack, f"{what} is {got:.9g}, which has {low:.6g} to {high:.6g} below"


def assess(fleet, truth, judged, asked, small, belief, tolerance):
    """A tail of the first shared unknown is asked for too, whose probability is `small`."""
    scenario = {
        "data": {"key": "key", "time": "t"},
        "belief": belief,
        "shared": {name: repr(prior) for name, prior in fleet.shared.priors.items()},
        "prior": {"x": fleet.prior},
        "predict": [{"x": fleet.move}] if fleet.move else [],
        "update": [{"value": "y", "dist": fleet.reading}],
    }
    owners = np.repeat(np.arange(len(fleet.keys)), [len(key["t"]) for key in fleet.keys]).tolist()
    columns = {name: np.concatenate([key[name] for key in fleet.keys]) for name in fleet.keys[0]}
    columns |= {each.column: np.array([each.numbers.get(i, 0.5) for i in owners], float) for each in asked}
    frame, found = pl.DataFrame({"key": owners, "judged": np.isin(owners, judged) * 1, **columns}, nan_to_null=True), []

    def rows_of(table):
        return {i: table.filter(pl.col("key").cast(int) == i).to_dicts() for i in judged}.items()

    def judge_moments(key, row, view):
        found.extend((key, *miss, row["warning"]) for miss in moment_misses(row, truth, key, view, tolerance))

    report = {f"ask_{each.column}": f"{each.text} if judged > 0 else 0" for each in asked}
    report["tail"] = f"prob({next(iter(fleet.shared.priors))} > {truth.first_quantile(1 - small)})"
    for key, (row,) in rows_of(sb.Scenario.from_dict(scenario | {"report": report}).run(frame).table):
        judge_moments(key, row, "last")
        off = abs(np.log(max(row["tail"], 1e-300) / small)) / np.log(tolerance.factor)
        found.append((key, off, f"{report['tail']} is {row['tail']:.6g}, not {small:.6g}", row["warning"]))
        for each in asked:
            found.append(
                (key, *answer_miss(row[f"ask_{each.column}"], each, key, truth.weights, tolerance), row["warning"])
            )
    if len(frame) <= MOST_SMOOTHED:
        smooth = (0, "first") in truth.now
        for key, rows in rows_of(sb.Scenario.from_dict(scenario).run(frame, smooth=smooth, forecast=AHEAD).table):
            judge_moments(key, rows[-1], "ahead")
            judge_moments(key, rows[0], "first" if smooth else "last")
    return verdict_of(found, [], "key")


def judge(index, kinds=tuple(BELIEFS), families=FAMILIES):
    """The outcome of the fleet with this index on each kind of belief."""
    draw, family, outcomes = Draw(index), family_of(index, families), []
    fleet = family(draw)
    judged = range(min(JUDGED, len(fleet.keys)))
    truth = solve(fleet, judged)
    with np.errstate(all="ignore"):
        asked, small = list(questions(draw, fleet, truth, judged)), draw.small()
    for kind in kinds:
        belief, start = {"kind": kind} | ({"seed": index} if kind == "particle" else {}), time.process_time()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", sb.AccuracyWarning)  # The table has them, row by row.
            warnings.simplefilter("error", RuntimeWarning)
            try:
                verdict, detail, needless = assess(fleet, truth, judged, asked, small, belief, BELIEFS[kind][1])
            except Exception as error:  # Every model here is valid, so even a polite refusal counts.
                verdict, detail, needless = CRASHED, f"{type(error).__name__}: {error}", False
        detail = f"[{', '.join(draw.notes)}] {detail}"
        outcomes.append(Outcome(index, family.__name__, kind, verdict, detail, needless, time.process_time() - start))
    return outcomes
