"""Each kind of work through the public interface of seqbayes.

A function takes the data and returns the job to time. The job gives the log evidence, read from the finished table.
"""

import tempfile
from pathlib import Path

import numpy as np
import polars as pl

import seqbayes as sb
from seqbayes import dist

LEVEL = """
[prior]
x = "Normal(mean=0, sd={prior_sd})"
[[predict]]
x = "RandomWalk(sd={step_sd})"
[[update]]
value = "y"
dist = "Normal(mean=x, sd={noise_sd})"
"""

COUNTS = """
[prior]
x = "Normal(mean={centre}, sd={prior_sd})"
[[predict]]
x = "RandomWalk(sd={step_sd})"
[[update]]
value = "y"
dist = "Poisson(mean=exp(x))"
"""


def evidence(belief, observed, transition=None, times=None):
    return sb.run(belief, observed, transition=transition, times=times).table["log_evidence"][-1]


def scenario_run(text, frame):
    """The file is written beforehand, since that can wait on the disk. Loading it is timed."""
    folder = tempfile.TemporaryDirectory()
    Path(folder.name, "model.toml").write_text(text)
    return lambda: sb.Scenario.load(Path(folder.name, "model.toml")).run(frame).table["log_evidence"]


def log_normals(**priors):
    return {name: dist.LogNormal(mean=mean, sd=sd) for name, (mean, sd) in priors.items()}


def chain(moves, signals, y):
    states = [f"s{i}" for i in range(len(moves))]
    belief = sb.Categorical(dict.fromkeys(states, 1 / len(states)))
    markov = sb.Markov({s: dict(zip(states, row, strict=True)) for s, row in zip(states, moves.tolist(), strict=True)})
    table = {s: dict(enumerate(row)) for s, row in zip(states, signals.tolist(), strict=True)}
    signal = dist.Categorical(table, given="x")
    return lambda: evidence(belief, signal.observe(y), markov)


def level(prior_sd, step_sd, noise_sd, y):
    reading = dist.Normal(mean="x", sd=noise_sd)
    return lambda: evidence(sb.Gaussian(mean=0, sd=prior_sd), reading.observe(y), sb.RandomWalk(step_sd))


def track(prior_sd, matrix, cov, noise_sd, y):
    belief = sb.Gaussian(mean=dict.fromkeys(["east", "north", "u", "v"], 0), cov=prior_sd**2 * np.eye(4))
    east, north = dist.Normal(mean="east", sd=noise_sd), dist.Normal(mean="north", sd=noise_sd)
    return lambda: evidence(belief, [east.observe(y[:, 0]), north.observe(y[:, 1])], sb.Linear(matrix, cov))


def loop(prior_sd, step_sd, noise_sd, y):
    walk, reading = sb.RandomWalk(step_sd), dist.Normal(mean="x", sd=noise_sd)

    def job():
        belief = sb.Gaussian(mean=0, sd=prior_sd)
        for value in y.tolist():
            belief = belief.predict(walk).update(reading.observe(value))
        return belief.log_evidence

    return job


def reverting(centre, keep, step_sd, particles, reading, y):
    prior = {"x": dist.Normal(mean=centre, sd=step_sd / (1 - keep**2) ** 0.5)}
    move = dist.Normal(mean=f"{centre} + {keep} * (x - {centre})", sd=step_sd)
    return lambda: evidence(sb.Particle(prior, n=particles), reading.observe(y), move)


def volatility(centre, keep, step_sd, particles, y):
    return reverting(centre, keep, step_sd, particles, dist.Normal(mean=0, sd="exp(x / 2)"), y)


def heavy_tails(keep, step_sd, df, particles, y):
    return reverting(0, keep, step_sd, particles, dist.StudentT(df=df, loc="x", scale=1), y)


def concrete_grid(mu_prior, sigma_prior, noise, y):
    priors, strength = log_normals(mu=mu_prior, sigma=sigma_prior), dist.LogNormal(mean="mu", sd="sigma", noise=noise)
    return lambda: evidence(sb.Grid(priors), strength.observe(y))


def concrete_particle(mu_prior, sigma_prior, noise, particles, y):
    priors, strength = log_normals(mu=mu_prior, sigma=sigma_prior), dist.LogNormal(mean="mu", sd="sigma", noise=noise)
    return lambda: evidence(sb.Particle(priors, n=particles), strength.observe(y))


def lifetimes(shape_prior, scale_prior, hours, failed):
    priors, life = log_normals(k=shape_prior, life=scale_prior), dist.Weibull(shape="k", scale="life")
    records = list(zip(hours.tolist(), failed.tolist(), strict=True))
    return lambda: evidence(sb.Grid(priors), life.observe([t if ended else sb.above(t) for t, ended in records]))


def counts(centre, prior_sd, step_sd, y):
    count = dist.Poisson(mean="exp(x)")
    return lambda: evidence(sb.GaussianGrid(centre, prior_sd), count.observe(y), sb.RandomWalk(step_sd))


def fleet(y, **constants):
    series, steps = y.shape
    frame = pl.DataFrame({"series": np.repeat(np.arange(series), steps), "y": y.ravel()})
    run = scenario_run('[data]\nkey = "series"' + LEVEL.format(**constants), frame)
    return lambda: run().gather_every(steps, offset=steps - 1).sum()


def scenario(text, y):
    run = scenario_run(text, pl.DataFrame({"y": y}))
    return lambda: run()[-1]


def from_scenario(template):
    return lambda y, **constants: scenario(template.format(**constants), y)


level_scenario, counts_scenario = from_scenario(LEVEL), from_scenario(COUNTS)
counts_report = from_scenario(COUNTS + '[report]\nbusy = "prob(exp(x) > 10)"\nhigh = "quantile(exp(x), 0.95)"')


def level_posterior(prior_sd, step_sd, noise_sd, y):
    priors = {name: dist.LogNormal(log_mean=np.log(sd), log_sd=1) for name, sd in [("step", step_sd), ("sd", noise_sd)]}
    priors["x"], reading = dist.Normal(mean=0, sd=prior_sd), dist.Normal(mean="x", sd="sd")
    return lambda: evidence(sb.prior(priors), reading.observe(y), {"x": sb.RandomWalk("step")})


def level_fit(y, **_):
    priors, reading = {"step": dist.LogFlat(), "sd": dist.LogFlat(), "x": dist.Flat()}, dist.Normal(mean="x", sd="sd")
    return lambda: sb.fit(priors, reading.observe(y), "mle", {"x": sb.RandomWalk("step")}).log_likelihood


def structure(prior_sd, period, keep, step_sd, rest_sd, noise_sd):
    vague = dist.Normal(mean=0, sd=prior_sd)
    parts = {
        "trend": sb.Trend(level=vague, slope=vague, level_sd=step_sd),
        "season": sb.Seasonal(period=period, size=prior_sd, harmonics=2),
        "rest": sb.Reverting(sd=rest_sd, timescale=-1 / np.log(keep)),
    }
    return parts, dist.Normal(mean="trend + season + rest", sd=noise_sd)


def structural(prior_sd, period, keep, sds, times, y):
    step_sd, shock_sd, noise_sd = sds
    parts, reading = structure(prior_sd, period, keep, step_sd, shock_sd / np.sqrt(1 - keep**2), noise_sd)
    return lambda: evidence(sb.prior(parts), reading.observe(y), parts, times)


def structural_fit(prior_sd, period, keep, times, y, **_):
    parts, reading = structure(prior_sd, period, keep, *"abc")
    priors = dict.fromkeys("abc", dist.LogFlat()) | parts
    return lambda: sb.fit(priors, reading.observe(y), "mle", parts, times).log_likelihood
