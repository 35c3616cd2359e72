"""Plain filters at every point of a fine mesh of the parameters. They use no code of the package."""

import math

import numpy as np
from scipy import special, stats

import seqbayes as sb
from seqbayes import dist

_rng = np.random.default_rng(7)
LEVELS = (10 + 0.5 * _rng.normal(size=30).cumsum() + _rng.normal(size=30)).round(2)  # simulated, as are the counts
COUNTS = _rng.poisson(np.repeat([3, 9, 3, 9], [8, 7, 9, 6])).astype(float)

LEVEL_PRIORS = {
    "noise": dist.LogNormal(log_mean=0, log_sd=0.7),
    "drift": dist.LogNormal(log_mean=-1, log_sd=0.7),
    "level": dist.Normal(mean=10, sd=3),
}
WALK, READING = {"level": sb.RandomWalk(sd="drift")}, dist.Normal(mean="level", sd="noise")

CHAIN_PRIORS = {
    "extra": dist.Gamma(shape=4, rate=0.7),
    "p": dist.Beta(a=2, b=8),
    "regime": dist.Categorical({"calm": 0.5, "busy": 0.5}),
}
SWITCH = {"regime": sb.Markov({"calm": {"calm": "1 - p", "busy": "p"}, "busy": {"calm": "p", "busy": "1 - p"}})}
COUNT = dist.Poisson(mean="3 + extra if regime == 'busy' else 3")


class Mesh:
    def __init__(self, log_masses):
        self.log_masses, self.log_evidence = log_masses, special.logsumexp(log_masses)
        self.mass = np.exp(log_masses - self.log_evidence)

    def mean(self, values):
        return float(np.sum(self.mass * values))

    def moments(self, means, variances=0.0):
        mean = self.mean(means)
        return mean, math.sqrt(self.mean(np.square(means - mean) + variances))


class LocalLevel(Mesh):
    """Each row is one move and then one reading, if it is not NaN."""

    def __init__(self, values, start=(10.0, 9.0), log_drift=(-1, 0.7), log_extra=lambda noise, drift: 0.0):
        z = np.linspace(-10, 10, 241)
        self.noise, self.drift = np.exp(0.7 * z)[:, None], np.exp(log_drift[0] + log_drift[1] * z)
        cell = stats.norm.logpdf(z) + math.log(z[1] - z[0])
        logs, (mean, var), self.filtered = cell[:, None] + cell + log_extra(self.noise, self.drift), start, []
        for y in values:
            var = var + self.drift**2
            if not math.isnan(y):
                spread = var + self.noise**2
                logs = logs + stats.norm.logpdf(y, mean, np.sqrt(spread))
                mean, var = mean + var / spread * (y - mean), var * self.noise**2 / spread
            self.filtered.append((mean, var))
        self.level, self.var = mean, var
        super().__init__(logs)

    def smoothed(self, row):
        mean, var = self.filtered[-1]
        for m, v in self.filtered[row:-1][::-1]:
            gain = v / (v + self.drift**2)
            mean, var = m + gain * (mean - m), v * self.drift**2 / (v + self.drift**2) + gain**2 * var
        return mean, var

    @property
    def summary(self):
        sds = {"noise": self.moments(self.noise), "drift": self.moments(self.drift)}
        return {"log_evidence": self.log_evidence, "level": self.moments(self.level, self.var), **sds}


class TwoRegimes(Mesh):
    def __init__(self, counts):
        self.extra, self.p = np.linspace(0, 30, 601)[1:, None], (np.arange(800) + 0.5) / 800
        logs = stats.gamma.logpdf(self.extra, 4, scale=1 / 0.7) + stats.beta.logpdf(self.p, 2, 8) + math.log(0.05 / 800)
        busy, self.filtered = 0.5, []
        for y in counts:
            before = busy * (1 - self.p) + (1 - busy) * self.p
            up, down = before * stats.poisson.pmf(y, 3 + self.extra), (1 - before) * stats.poisson.pmf(y, 3)
            logs, busy = logs + np.log(up + down), up / (up + down)
            self.filtered.append(busy)
        self.busy = busy
        super().__init__(logs)

    def smoothed(self, row):
        busy = self.busy
        for now in self.filtered[row:-1][::-1]:
            then = now * (1 - self.p) + (1 - now) * self.p
            busy = now * ((1 - self.p) * busy / then + self.p * (1 - busy) / (1 - then))
        return busy

    @property
    def summary(self):
        return {"log_evidence": self.log_evidence, "extra": self.moments(self.extra), "p": self.moments(self.p)}


GRID, PARTICLE = (1e-4, 1e-4), (0.3, 0.12)


def assert_agrees(row, truth, tolerance=GRID):
    """The evidence in nats; means and sds in sds."""
    assert row.get("warning") is None
    for name, expected in truth.items():
        if name == "log_evidence":
            assert abs(row[name] - expected) < tolerance[0], name
        else:
            found = np.array([row[f"{name}_mean"], row[f"{name}_sd"]])
            assert np.abs(found - expected).max() < tolerance[1] * expected[1], (name, found, expected)
