"""Families of models whose unknowns stay still."""

import numpy as np
from scipy import special, stats

import seqbayes as sb
from benchmarks.sweep import references
from benchmarks.sweep.draws import Model
from benchmarks.sweep.references import Axis, quadrature
from seqbayes import dist


def normal_axis(mean, sd):
    return Axis(lambda z: mean + sd * z)


def log_normal_axis(median, log_sd):
    return Axis(lambda z: median * np.exp(log_sd * z), reach=25)


def log_normal(median, log_sd):
    return dist.LogNormal(log_mean=float(np.log(median)), log_sd=log_sd)


def gamma_truth(draw, shape, rate):
    stretch = 1 + abs(z := draw.truth()) / shape**0.5
    return shape / rate * (stretch if z > 0 else 1 / stretch)


def censored(y, hidden, bound):
    return [bound(value) if unseen else value for value, unseen in zip(y.tolist(), hidden, strict=True)]


def constant(draw):
    """Repeated readings of one quantity."""
    rows, unit = draw.rows(1000), draw.unit()
    mean, sd = unit * draw.origin(), unit * draw.between(0.3, 1000)
    y = draw.blanked(mean + sd * draw.truth() + unit * draw.noise(rows))
    answer = references.kalman("x", y, 1.0, unit, [mean], [sd])
    return Model({"x": dist.Normal(mean=mean, sd=sd)}, dist.Normal(mean="x", sd=unit).observe(y), answer)


def regression(draw):
    """Two or three coefficients. Covariates that hardly vary leave a thin ridge."""
    rows, unit, size = draw.rows(100), draw.unit(), draw.choice([2, 2, 3])
    names, sds = "abc"[:size], [unit * draw.between(1, 30) for _ in range(size)]
    design = 1 + draw.noted("spread", draw.between(0.01, 3)) * draw.normal(size=(rows, size)) * (np.arange(size) > 0)
    y = design @ (np.array([draw.truth(), *draw.normal(size=size - 1)]) * sds) + unit * draw.noise(rows)
    reading = dist.Normal(mean=" + ".join(f"{name} * for_{name}" for name in names), sd=unit)
    return Model(
        {name: dist.Normal(mean=0, sd=sd) for name, sd in zip(names, sds, strict=True)},
        reading.observe(y, **{f"for_{name}": column for name, column in zip(names, design.T, strict=True)}),
        references.kalman(names, y, design, unit, np.zeros(size), sds),
    )


def scatter(draw):
    """A mean, perhaps a slope, and an unknown scatter. Early posteriors are funnels with heavy tails."""
    rows, unit, size, df = draw.rows(), draw.unit(), draw.choice([1, 1, 2]), draw.between(4, 20)
    mean, relative_sd, w = unit * draw.origin(), draw.between(0.3, 10), draw.normal(size=rows)
    sigma, design = unit * np.sqrt(df / draw.chisquare(df)), np.column_stack([np.ones(rows), w])[:, :size]
    y = mean + sigma * (relative_sd * design @ [draw.truth(), draw.normal()][:size] + draw.noise(rows))
    centres = dict(list({"a": mean, "b": 0.0}.items())[:size])
    priors = {name: dist.Normal(mean=centre, sd=f"{relative_sd} * sigma") for name, centre in centres.items()}
    formula, covariates = ("a", {}) if size == 1 else ("a + b * w", {"w": w})
    return Model(
        {"sigma": dist.ScaledInverseChi(df=df, scale=unit), **priors},
        dist.Normal(mean=formula, sd="sigma").observe(y, **covariates),
        references.normal_inverse_gamma(centres, y, design, list(centres.values()), [relative_sd] * size, df, unit),
    )


def event_rate(draw):
    """Counts over uneven exposure. With few events and a shape under one, the density is infinite at zero."""
    rows, unit, shape = draw.rows(), draw.unit(), draw.between(0.5, 30)
    exposure = draw.between(0.02, 100) / unit * draw.uniform(0.5, 2, rows)
    y = draw.poisson(gamma_truth(draw, shape, shape / unit) * exposure * np.exp(draw.shift(rows, 2)))
    return Model(
        {"x": dist.Gamma(shape=shape, rate=shape / unit)},
        dist.Poisson(mean="x * exposure").observe(y, exposure=exposure),
        references.gamma(shape, shape / unit, y, exposure, y * np.log(exposure) - special.gammaln(y + 1)),
    )


def proportion(draw):
    """Failures among trials, down to one in a billion, or all but a few."""
    rows, a, b = draw.rows(50), draw.between(0.5, 5), draw.between(0.5, 50)
    p = draw.noted("p", draw.between(1e-9, 1e-2) if draw.chance(0.5) else draw.uniform(0.01, 0.99))
    trials = np.ceil(draw.between(0.05, 30) / p * draw.uniform(0.5, 2, rows)).astype(int)
    y = draw.binomial(trials, p)
    if p > 1e-5 and draw.chance(0.25):
        a, b, y = b, a, trials - y
    observed = dist.Binomial(n="trials", p="x").observe(y, trials=trials)
    return Model({"x": dist.Beta(a=a, b=b)}, observed, references.beta(a, b, y, trials))


def waiting_times(draw):
    """Exponential lives, some still running when the test ends."""
    rows, unit, shape = draw.rows(), draw.unit(), draw.between(0.5, 30)
    life = 1 / gamma_truth(draw, shape, shape * unit)
    lives, end = draw.exponential(life, rows), life * draw.between(0.05, 5)
    y, running = np.minimum(lives, end), lives > end
    return Model(
        {"x": dist.Gamma(shape=shape, rate=shape * unit)},
        dist.Exponential(rate="x").observe(censored(y, running, sb.above)),
        references.gamma(shape, shape * unit, ~running, y, np.zeros(rows)),
    )


def heavy_tails(draw):
    """Student-t readings. Outliers, conflict and shifts make rival modes."""
    rows, unit, df, width = draw.rows(100), draw.unit(), draw.between(1, 8), draw.between(1, 30)
    y = unit * (width * draw.truth(30) + draw.standard_t(df, rows) + draw.shift(rows))
    answer = quadrature(lambda y, x: stats.t.logpdf(y, df, x, unit), [y], x=normal_axis(0, width * unit))
    observed = dist.StudentT(df=df, loc="x", scale=unit).observe(y)
    return Model({"x": dist.Normal(mean=0, sd=width * unit)}, observed, answer)


def two_modes(draw):
    """The square is measured, so the sign stays open, unless a faint linear term settles it in the end."""
    rows, unit, noise = draw.rows(100), draw.unit(), draw.between(0.1, 2)
    mean, tilt = draw.uniform(-1, 1), draw.between(0.01, 1) * draw.chance(0.5)
    z, w = mean + draw.truth(5), tilt * draw.normal(size=rows)
    y = z**2 + w * z + noise * draw.normal(size=rows)

    def log_likelihood(y, w, x):
        return stats.norm.logpdf(y, (x / unit) ** 2 + w * x / unit, noise)

    return Model(
        {"x": dist.Normal(mean=mean * unit, sd=unit)},
        dist.Normal(mean=f"(x / {unit}) ** 2 + w * x / {unit}", sd=noise).observe(y, w=w),
        quadrature(log_likelihood, [y, w], x=normal_axis(mean * unit, unit)._replace(reach=12)),
    )


def bounded(draw):
    """A uniform prior, with the truth inside, at a bound or beyond it."""
    rows, unit = draw.rows(100), draw.unit()
    low, width = unit * draw.uniform(-10, 10) * draw.chance(0.5), unit * draw.between(1, 100)
    edge = draw.choice([low, low + width]) + unit * draw.truth(10)
    y = (edge if draw.chance(0.6) else low + width * draw.random()) + unit * draw.noise(rows)
    axis = Axis(lambda u: low + width * special.expit(u), stats.logistic.logpdf)
    answer = quadrature(lambda y, x: stats.norm.logpdf(y, x, unit), [y], x=axis)
    return Model({"x": dist.Uniform(low=low, high=low + width)}, dist.Normal(mean="x", sd=unit).observe(y), answer)


def weibull(draw):
    """Shape and scale from a life test in which few units may fail."""
    rows, unit, log_sd = draw.rows(100), draw.unit(), draw.uniform(0.3, 1.2)
    shape, scale = 2 * np.exp(0.4 * draw.normal()), unit * np.exp(log_sd * draw.truth(6))
    lives, ends = scale * draw.weibull(shape, rows), scale * draw.between(0.3, 3) * draw.uniform(0.5, 1, rows)
    y, running = np.minimum(lives, ends), lives > ends

    def log_likelihood(y, running, life, k):
        log_hazard = k * np.log(y / life)
        return ~running * (np.log(k / y) + log_hazard) - np.exp(log_hazard)

    return Model(
        {"life": log_normal(unit, log_sd), "k": log_normal(2, 0.4)},
        dist.Weibull(shape="k", scale="life").observe(censored(y, running, sb.above)),
        quadrature(log_likelihood, [y, running], life=log_normal_axis(unit, log_sd), k=log_normal_axis(2, 0.4)),
    )


def non_detects(draw):
    """Log-normal concentrations, from a few to nearly all of them under the detection limit."""
    rows, centre, sd = draw.rows(100), float(np.log(draw.unit())), draw.uniform(0.5, 3)
    m, s = centre + sd * draw.truth(8), 0.7 * np.exp(0.5 * draw.normal())
    logs, limit = m + s * draw.normal(size=rows), m + s * draw.uniform(-1.5, 2)
    hidden, logs = logs < limit, np.maximum(logs, limit)

    def log_likelihood(logs, hidden, m, s):
        seen = logs[~hidden]
        middle = seen.sum() / max(len(seen), 1)
        detects = len(seen) * stats.norm.logpdf(middle, m, s) - np.sum((seen - middle) ** 2) / (2 * s**2) - seen.sum()
        return detects + hidden.sum() * special.log_ndtr((limit - m) / s)

    return Model(
        {"m": dist.Normal(mean=centre, sd=sd), "s": log_normal(0.7, 0.5)},
        dist.LogNormal(log_mean="m", log_sd="s").observe(censored(np.exp(logs), hidden, sb.below)),
        quadrature(
            log_likelihood, [logs, hidden], m=normal_axis(centre, sd)._replace(reach=25), s=log_normal_axis(0.7, 0.5)
        ),
    )


def dose_response(draw):
    """A logistic curve from passes and failures. In small samples the doses may separate them perfectly."""
    rows, unit, sd = draw.rows(100), draw.unit(), draw.between(1, 5)
    dose = unit * (draw.normal(size=rows) + draw.uniform(0, 2))
    y = (draw.random(rows) < special.expit(draw.normal() + draw.truth(6) * dose / unit)).astype(int)
    axes = {"b": normal_axis(0, sd / unit)._replace(reach=15), "a": normal_axis(0, sd)._replace(reach=15)}
    return Model(
        {"b": dist.Normal(mean=0, sd=sd / unit), "a": dist.Normal(mean=0, sd=sd)},
        dist.Bernoulli(p="logistic(a + b * dose)").observe(y, dose=dose),
        quadrature(lambda y, dose, b, a: special.log_expit((2 * y - 1) * (a + b * dose)), [y, dose], **axes),
    )


FAMILIES = [
    *(constant, regression, scatter, event_rate, proportion, waiting_times),
    *(heavy_tails, two_modes, bounded, weibull, non_detects, dose_response),
]
