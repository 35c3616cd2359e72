"""Families in which some unknowns have a closed form given a few parameters, which are learned too."""

import numpy as np
from scipy import special, stats

import seqbayes as sb
from benchmarks.sweep import mixtures
from benchmarks.sweep.draws import Model, condition, prediction
from benchmarks.sweep.references import Answer, Axis
from benchmarks.sweep.still import log_normal
from seqbayes import dist

MOST_SMOOTHED = 20  # rows, which keeps a model cheap


def positive_axis(log_density, scale):
    """Logarithmic above `scale`, and far quicker below, since the posterior of an sd may reach down to zero."""

    def log_prior(u):
        return log_density(scale * np.exp(u - np.exp(-u))) + np.log(scale) + u - np.exp(-u) + np.log1p(np.exp(-u))

    return Axis(lambda u: scale * np.exp(u - np.exp(-u)), log_prior, reach=24)


class Parameters:
    """The outer unknowns of a model: as priors for seqbayes, and as axes for the reference."""

    def __init__(self, draw):
        self.draw, self.priors, self.axes, self.logged = draw, {}, {}, set()

    def sd(self, name, truth, df=3):
        """Add an unknown sd, under one of the priors that people use for one. Gives its expression."""
        draw, guess = self.draw, truth * np.exp(self.draw.normal())
        kind, width = draw.choice(["log-normal", "log", "half-normal", "half-t"]), draw.between(0.3, 2)
        draw.notes.append(f"{name} {kind}")
        if kind == "log":
            self.priors[name] = dist.Normal(mean=np.log(guess), sd=width)
            self.axes[name] = Axis(lambda z: np.log(guess) + width * z, reach=30)
            self.logged.add(name)
            return f"exp({name})"
        if kind == "log-normal":
            self.priors[name] = log_normal(guess, width)
            self.axes[name] = Axis(lambda z: guess * np.exp(width * z), reach=30)
        elif kind == "half-normal":
            self.priors[name] = dist.HalfNormal(sd=(wide := guess * draw.between(2, 100)))
            self.axes[name] = positive_axis(stats.halfnorm(0, wide).logpdf, truth / 10)
        else:
            self.priors[name] = dist.Truncated(dist.StudentT(df=df, loc=0, scale=guess), low=0)
            self.axes[name] = positive_axis(lambda x: np.log(2) + stats.t.logpdf(x, df, 0, guess), truth / 10)
        return name

    def log_normal(self, name, truth):
        width = self.draw.between(0.3, 1.2)
        guess = truth * np.exp(width * self.draw.normal())
        self.priors[name], self.axes[name] = (
            log_normal(guess, width),
            Axis(lambda z: guess * np.exp(width * z), reach=16),
        )

    def rate(self, name, mean):
        shape = self.draw.between(2, 10)
        self.priors[name] = dist.Gamma(shape=shape, rate=shape / mean)
        self.axes[name] = positive_axis(stats.gamma(shape, scale=mean / shape).logpdf, mean / 3)._replace(reach=5)

    def share(self, name, a, b):
        def log_prior(u):
            x = np.sinh(u)
            return a * special.log_expit(x) + b * special.log_expit(-x) - special.betaln(a, b) + np.log(np.cosh(u))

        self.priors[name] = dist.Beta(a=a, b=b)
        self.axes[name] = Axis(lambda u: special.expit(np.sinh(u)), log_prior, reach=4.5)

    def natural(self, values):
        return {name: np.exp(value) if name in self.logged else value for name, value in values.items()}

    def solve(self, given, rows):
        """The posteriors after an early row and after the last. `given(count, then, **parameters)` is a filter."""
        early = min(int(self.draw.between(2, rows)), rows - 1)

        def after(count):
            return mixtures.solve(lambda **values: given(count, early - 1, **self.natural(values)), self.axes)

        return np.array([early - 1, rows - 1]), [after(early), after(rows)]


def answer(rows, log_evidence, summaries, quantile=None, chances=()):
    columns = {name: np.transpose([each[name] for each in summaries]) for name in summaries[0]}
    moments = {name: column for name, column in columns.items() if name not in chances}
    return Answer(rows, log_evidence, moments, quantile, {name: columns[name][0] for name in chances})


def answers(rows, posteriors, quantile, chances=()):
    """The filtered answer, and the early row's smoothed one."""
    last, summaries = posteriors[-1], [each.moments(each.now) for each in posteriors]
    filtered = answer(rows, np.array([each.log_evidence for each in posteriors]), summaries, quantile, chances)
    smoothed = answer(rows[:1], None, [last.moments(last.now | last.then)], chances=chances)
    return filtered, smoothed if rows[-1] < MOST_SMOOTHED else None


def linear(outer, inner, given, observed, noise, transition=None, times=None):
    """A model whose inner unknowns are normal. The first is asked for its tails, and for those of a reading of it."""
    rows, posteriors = outer.solve(given, len(observed))
    last, name, p, q = posteriors[-1], next(iter(inner)), outer.draw.small(), outer.draw.small()
    noise_sd = outer.natural({"noise": last.now["noise"][0]})["noise"] if "noise" in outer.priors else noise
    queries = [
        prediction(dist.Normal(mean=name, sd=noise), last.quantile(name, noise_sd**2)(p), p),
        condition(f"{next(iter(outer.priors))} > {last.first_quantile(1 - q)}", q),
    ]
    filtered, smoothed = answers(rows, posteriors, last.quantile(name))
    return Model(outer.priors | inner, observed, filtered, transition, times, queries, smoothed)


def readings(draw, path, unit):
    """Some may be blank, but not the first two: a heavy-tailed prior needs them to have an sd."""
    y = path + unit * draw.noise(len(path))
    return np.append(y[:2], draw.blanked(y[2:]))


def local_level(draw):
    """A level whose noise, drift or both are unknown. It may not drift at all."""
    rows, unit, outer = draw.rows(150), draw.unit(), Parameters(draw)
    mean, sd, step_sd = unit * draw.origin(), unit * draw.between(1, 1000), unit * draw.between(0.03, 3)
    gaps, times, learned = np.ones(rows), None, draw.choice(["noise", "drift", "both", "both"])
    if draw.chance(0.5):
        times = np.cumsum(draw.lognormal(0, 1.2, rows) * (draw.random(rows) > 0.1))
        gaps = np.diff(times, prepend=times[0])
    steps = draw.normal(0, step_sd * np.sqrt(gaps)) * draw.noted("drifts", draw.chance(0.75))
    y = readings(draw, mean + sd * draw.truth(5) + np.cumsum(steps), unit)
    drift = step_sd if learned == "noise" else outer.sd("drift", step_sd)
    noise = unit if learned == "drift" else outer.sd("noise", unit, df=1)

    def given(count, then, noise=unit, drift=step_sd):
        return mixtures.kalman("x", y[:count], 1.0, noise, [mean], [sd], then, step_sd=[drift], gaps=gaps[:count])

    observed, inner = dist.Normal(mean="x", sd=noise).observe(y), {"x": dist.Normal(mean=mean, sd=sd)}
    return linear(outer, inner, given, observed, noise, {"x": sb.RandomWalk(drift)}, times)


def autoregression(draw):
    """A level that keeps an unknown share of itself, and perhaps has an unknown noise."""
    rows, unit, outer, share = draw.rows(150), draw.unit(), Parameters(draw), 1 - draw.between(0.01, 0.9)
    sd, step_sd = unit * draw.between(0.5, 20), unit * draw.noted("step", draw.between(0.3, 5))
    path = [sd * draw.truth(5)]
    for shock in draw.normal(0, step_sd, rows):
        path.append(share * path[-1] + shock)
    y = readings(draw, np.array(path[1:]), unit)
    outer.share("keep", draw.between(1, 8), draw.between(1, 3))
    noise = outer.sd("noise", unit) if draw.chance(0.5) else unit

    def given(count, then, keep, noise=unit):
        return mixtures.kalman("x", y[:count], 1.0, noise, [0], [sd], then, [[keep]], [step_sd])

    observed, move = dist.Normal(mean="x", sd=noise).observe(y), {"x": dist.Normal(mean="keep * x", sd=step_sd)}
    return linear(outer, {"x": dist.Normal(mean=0, sd=sd)}, given, observed, noise, move)


def local_trend(draw):
    """A level and a slope that wanders by an unknown amount."""
    rows, unit, outer = draw.rows(80), draw.unit(), Parameters(draw)
    means, sds = [unit * draw.origin(), 0], [unit * draw.between(1, 1000), unit * draw.between(0.1, 100)]
    step_sd, bend_sd = unit * draw.between(0.05, 1), unit * draw.between(0.01, 0.5)
    slopes = sds[1] * draw.normal() + np.cumsum(draw.normal(0, bend_sd, rows))
    y = readings(draw, means[0] + sds[0] * draw.truth(5) + np.cumsum(draw.normal(slopes, step_sd)), unit)
    bend, noise = outer.sd("bend", bend_sd), outer.sd("noise", unit) if draw.chance(0.6) else unit
    inner = {name: dist.Normal(mean=m, sd=s) for name, m, s in zip(["level", "slope"], means, sds, strict=True)}

    def given(count, then, bend, noise=unit):
        return mixtures.kalman(inner, y[:count], [1, 0], noise, means, sds, then, [[1, 1], [0, 1]], [step_sd, bend])

    move = {"level": dist.Normal(mean="level + slope", sd=step_sd), "slope": sb.RandomWalk(bend)}
    return linear(outer, inner, given, dist.Normal(mean="level", sd=noise).observe(y), noise, move)


def wide_regression(draw):
    """Three to eight coefficients and an unknown scatter. Two columns may be nearly or wholly the same."""
    rows, unit, outer, size = draw.rows(200), draw.unit(), Parameters(draw), draw.integers(3, 9)
    names, sds = [f"b{i}" for i in range(size)], [unit * draw.between(0.3, 300) for _ in range(size)]
    design = 1 + draw.noted("spread", draw.between(0.03, 3)) * draw.normal(size=(rows, size)) * (np.arange(size) > 0)
    if draw.chance(0.4):
        design[:, 2] = design[:, 1] + draw.noted("apart", draw.choice([0, 1e-6, 1e-2])) * draw.normal(size=rows)
    y = readings(draw, design @ (np.array([draw.truth(5), *draw.normal(size=size - 1)]) * sds), unit)
    noise = outer.sd("noise", unit)

    def given(count, then, noise):
        return mixtures.kalman(names, y[:count], design[:count], noise, np.zeros(size), sds, then)

    reading = dist.Normal(mean=" + ".join(f"{name} * for_{name}" for name in names), sd=noise)
    observed = reading.observe(y, **{f"for_{name}": column for name, column in zip(names, design.T, strict=True)})
    inner = {name: dist.Normal(mean=0, sd=sd) for name, sd in zip(names, sds, strict=True)}
    return linear(outer, inner, given, observed, noise)


def hidden_chain(draw):
    """Counts from two regimes, with the table and one or both rates unknown. Twin regimes can swap names."""
    rows, base, outer = draw.rows(50), draw.between(1, 8), Parameters(draw)
    top, kind = base + base**0.5 * draw.between(0.5, 4), str(draw.choice(["one", "ordered", "twins"]))
    switch = draw.between(0.02, 0.4)
    regimes = np.cumsum(draw.random(rows) < switch) % 2
    y, states = draw.blanked(draw.poisson(np.where(regimes, top, base)).astype(float)), ["state_calm", "state_busy"]
    draw.notes.append(kind)
    outer.rate("high", top - base if kind == "ordered" else top)
    if kind == "ordered":
        outer.rate("low", base)
    elif kind == "twins":
        outer.priors["low"], outer.axes["low"] = outer.priors["high"], outer.axes["high"]
    if kind != "twins" or rows < 15:  # Two sharp modes in three dimensions are too much for the reference.
        outer.share("p", draw.between(1, 2), draw.between(1, 8))

    def rates(high, low=base):
        return mixtures.matrix([[low, high + low if kind == "ordered" else high]])[0]

    def given(count, then, p=switch, **others):
        table = mixtures.matrix([[1 - p, p], [p, 1 - p]])
        return mixtures.forward(states, [0.5, 0.5], mixtures.poisson(y[:count], rates(**others)), then, table)

    judged, posteriors = outer.solve(given, rows)
    last, low = posteriors[-1], "low" if "low" in outer.priors else base
    reading = dist.Poisson(mean=f"{'high + low' if kind == 'ordered' else 'high'} if state == 'busy' else {low}")
    masses = last.weights * [last.now[state][0] for state in states]
    means = rates(*(last.now[name][0] for name in outer.priors if name != "p"))
    limit = stats.poisson.isf(draw.between(1e-8, 1e-2), (masses * means).sum())
    queries = [prediction(reading, limit, (masses * special.pdtrc(limit, means)).sum(), upper=True)]
    if (rarer := masses.sum(axis=1).min()) > 1e-9:
        queries.append(condition(f"state == '{['calm', 'busy'][masses.sum(axis=1).argmin()]}'", rarer))
    filtered, smoothed = answers(judged, posteriors, last.first_quantile, states)
    stay, leave = ("1 - p", "p") if "p" in outer.priors else (1 - switch, switch)
    move = sb.Markov({"calm": {"calm": stay, "busy": leave}, "busy": {"calm": leave, "busy": stay}})
    priors = outer.priors | {"state": dist.Categorical({"calm": 0.5, "busy": 0.5})}
    return Model(priors, reading.observe(y), filtered, {"state": move}, None, queries, smoothed)


def one_change(draw):
    """A rate that changes once, on an unknown row; or, in truth, not at all."""
    rows, base, outer = draw.rows(40), draw.between(0.5, 20), Parameters(draw)
    steps, ratio = np.arange(rows), draw.noted("ratio", draw.between(0.3, 3) if draw.chance(0.8) else 1)
    y = draw.poisson(np.where(steps < draw.integers(1, rows), base, base * ratio)).astype(float)
    outer.rate("before", base * draw.between(0.5, 2))
    outer.rate("after", base * draw.between(0.5, 2))
    changes = steps[1:].tolist()
    states = [f"change_{row}" for row in changes]

    def given(count, then, before, after):
        both = mixtures.poisson(y[:count], np.array([before, after]))
        each = (pair[(row >= steps[1:]).astype(int)] for row, pair in enumerate(both))
        return mixtures.forward(states, np.full(rows - 1, 1 / (rows - 1)), each, then)

    judged, posteriors = outer.solve(given, rows)
    last = posteriors[-1]
    chances = {row: last.weights @ last.now[state][0] for row, state in zip(changes, states, strict=True)}
    rarest = min((row for row in changes if chances[row] > 1e-9), key=chances.get)
    filtered, smoothed = answers(judged, posteriors, last.first_quantile, states)
    return Model(
        outer.priors | {"change": dist.Categorical(dict.fromkeys(changes, 1 / (rows - 1)))},
        dist.Poisson(mean="before if row < change else after").observe(y, row=steps),
        filtered,
        queries=[condition(f"change == {rarest}", chances[rarest])],
        smoothed=smoothed,
    )


FAMILIES = [local_level, autoregression, local_trend, wide_regression, hidden_chain, one_change]
