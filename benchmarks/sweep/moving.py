"""Families of models whose unknowns move."""

import numpy as np
from scipy import stats

import seqbayes as sb
from benchmarks.sweep import references
from benchmarks.sweep.draws import Model
from benchmarks.sweep.still import log_normal
from seqbayes import dist


def walk(draw):
    """A drifting level, in steps far smaller or larger than the noise, often over irregular gaps and tied times."""
    rows, unit = draw.rows(), draw.unit()
    mean, sd = unit * draw.origin(), unit * draw.between(0.5, 100)
    step_sd, gaps, times = unit * draw.noted("step", draw.between(0.01, 10)), np.ones(rows), None
    if draw.chance(0.5):
        times = np.cumsum(draw.lognormal(0, 1.2, rows) * (draw.random(rows) > 0.1))
        gaps = np.diff(times, prepend=times[0])
    path = mean + sd * draw.truth() + np.cumsum(draw.normal(0, step_sd * np.sqrt(gaps)))
    y = draw.blanked(path + unit * draw.noise(rows))
    answer = references.kalman("x", y, 1.0, unit, [mean], [sd], step_variance=step_sd**2 * gaps[:, None])
    observed = dist.Normal(mean="x", sd=unit).observe(y)
    return Model({"x": dist.Normal(mean=mean, sd=sd)}, observed, answer, sb.RandomWalk(step_sd), times)


def reverting(draw):
    """A level that is pulled back to zero, written as a general next-state distribution."""
    rows, unit, keep = draw.rows(150), draw.unit(), 1 - draw.between(0.01, 0.7)
    sd, step_sd = unit * draw.between(0.5, 20), unit * draw.noted("step", draw.between(0.05, 3))
    path = [sd * draw.truth()]
    for shock in draw.normal(0, step_sd, rows):
        path.append(keep * path[-1] + shock)
    y = draw.blanked(path[1:] + unit * draw.noise(rows))
    answer = references.kalman("x", y, 1.0, unit, [0], [sd], keep=keep, step_variance=step_sd**2)
    observed, move = dist.Normal(mean="x", sd=unit).observe(y), dist.Normal(mean=f"{keep} * x", sd=step_sd)
    return Model({"x": dist.Normal(mean=0, sd=sd)}, observed, answer, move)


def trend(draw):
    """A level and its slope, both drifting: settlement, corrosion, wear."""
    rows, unit = draw.rows(40), draw.unit()
    sds = [unit * draw.between(1, 10), unit * draw.between(0.1, 1)]
    steps = [unit * draw.between(0.1, 1), unit * draw.between(0.02, 0.3)]
    slopes = sds[1] * draw.normal() + np.cumsum([0, *draw.normal(0, steps[1], rows - 1)])
    y = sds[0] * draw.truth() + np.cumsum(draw.normal(slopes, steps[0])) + unit * draw.noise(rows)
    dynamics = {"keep": np.array([[1.0, 1.0], [0.0, 1.0]]), "step_variance": np.square(steps)}
    return Model(
        {"level": dist.Normal(mean=0, sd=sds[0]), "slope": dist.Normal(mean=0, sd=sds[1])},
        dist.Normal(mean="level", sd=unit).observe(y),
        references.kalman(["level", "slope"], y, [1.0, 0.0], unit, [0, 0], sds, **dynamics),
        {"level": dist.Normal(mean="level + slope", sd=steps[0]), "slope": sb.RandomWalk(steps[1])},
    )


def drift_and_scatter(draw):
    """A still unknown beside a moving one."""
    rows, unit = draw.rows(100), draw.unit()
    mean, sd, step_sd = unit * draw.origin(), unit * draw.between(1, 10), unit * draw.between(0.05, 1)
    path = mean + sd * draw.truth(10) + np.cumsum(draw.normal(0, step_sd, rows))
    y = path + unit * np.exp(0.5 * draw.normal()) * draw.noise(rows)
    return Model(
        {"sigma": log_normal(unit, 0.5), "x": dist.Normal(mean=mean, sd=sd)},
        dist.Normal(mean="x", sd="sigma").observe(y),
        references.walk_with_unknown_noise(y, mean, sd, step_sd, unit, 0.5),
        {"x": sb.RandomWalk(step_sd)},
    )


def drifting_counts(draw):
    """Poisson counts whose log rate wanders."""
    rows, mean, sd, step_sd = draw.rows(200), draw.uniform(-1, 4), draw.uniform(0.3, 1), draw.between(0.02, 0.2)
    path = mean + sd * draw.truth(5) + np.cumsum(draw.normal(0, step_sd, rows)) + draw.shift(rows, 2)
    y = draw.poisson(np.exp(path))
    lattice = min(mean, path.min()) - 14, max(mean, path.max()) + 10, min(step_sd, (y.max() + 1) ** -0.5) / 3
    answer = references.lattice_walk(lambda y, x: stats.poisson.logpmf(y, np.exp(x)), y, mean, sd, step_sd, *lattice)
    observed = dist.Poisson(mean="exp(x)").observe(y)
    return Model({"x": dist.Normal(mean=mean, sd=sd)}, observed, answer, sb.RandomWalk(step_sd))


def robust_walk(draw):
    """A drifting level read with Student-t errors. After a shift, a faint far mode must grow to take over."""
    rows, df, sd, step_sd = draw.rows(150), draw.between(2, 8), draw.between(1, 10), draw.between(0.1, 1)
    y = sd * draw.truth(10) + np.cumsum(draw.normal(0, step_sd, rows)) + draw.standard_t(df, rows) + draw.shift(rows)
    reach = abs(y).max() + 10 * sd + 30
    lattice = -reach, reach, min(step_sd, 0.3) / 3
    answer = references.lattice_walk(lambda y, x: stats.t.logpdf(y, df, x), y, 0, sd, step_sd, *lattice)
    observed = dist.StudentT(df=df, loc="x", scale=1).observe(y)
    return Model({"x": dist.Normal(mean=0, sd=sd)}, observed, answer, sb.RandomWalk(step_sd))


def change_points(draw):
    """A rate that is now and then redrawn."""
    rows, shape, prob = draw.rows(150), draw.between(1, 10), draw.between(0.003, 0.1)
    rate, regimes = shape / draw.between(0.5, 100), np.cumsum(draw.random(rows) < prob)
    y = draw.poisson(draw.gamma(shape, 1 / rate, rows + 1)[regimes] * np.exp(draw.shift(rows, 2)))
    prior, answer = dist.Gamma(shape=shape, rate=rate), references.change_points(shape, rate, prob, y)
    return Model({"x": prior}, dist.Poisson(mean="x").observe(y), answer, sb.Jump(prob, prior))


FAMILIES = [walk, reverting, trend, drift_and_scatter, drifting_counts, robust_walk, change_points]
