"""Simulated data for each kind of work, with the model's constants, so that both sides get the very same numbers."""

import numpy as np

SEED = 7


def autoregression(rng, steps, keep, step_sd):
    """A stationary series around zero."""
    series, x = [], rng.normal() * step_sd / np.sqrt(1 - keep**2)
    for shock in rng.normal(0, step_sd, steps):
        x = keep * x + shock
        series.append(x)
    return np.array(series)


def chain(steps, states=8, symbols=10):
    rng = np.random.default_rng(SEED)
    return {
        "moves": rng.dirichlet(np.ones(states), states),
        "signals": rng.dirichlet(np.ones(symbols), states),
        "y": rng.integers(symbols, size=steps),
    }


def level(shape):
    """One local-level series, or a row for each of many."""
    rng, step_sd, noise_sd = np.random.default_rng(SEED), 0.5, 2.0
    y = rng.normal(0, step_sd, shape).cumsum(axis=-1) + rng.normal(0, noise_sd, shape)
    return {"prior_sd": 10.0, "step_sd": step_sd, "noise_sd": noise_sd, "y": y}


def track(steps):
    """Two positions, which are measured, and their two velocities."""
    rng, step_sd, noise_sd = np.random.default_rng(SEED), 0.1, 2.0
    velocities = rng.normal(0, step_sd, (steps, 2)).cumsum(axis=0)
    return {
        "prior_sd": 10.0,
        "matrix": np.eye(4) + np.eye(4, k=2),
        "cov": step_sd**2 * np.kron([[1 / 3, 1 / 2], [1 / 2, 1]], np.eye(2)),
        "noise_sd": noise_sd,
        "y": velocities.cumsum(axis=0) + rng.normal(0, noise_sd, (steps, 2)),
    }


def volatility(steps, particles):
    rng, centre, keep, step_sd = np.random.default_rng(SEED), -1.0, 0.97, 0.18
    y = rng.normal(0, np.exp((centre + autoregression(rng, steps, keep, step_sd)) / 2))
    return {"centre": centre, "keep": keep, "step_sd": step_sd, "particles": particles, "y": y}


def heavy_tails(steps, particles):
    rng, keep, step_sd, df = np.random.default_rng(SEED), 0.9, 0.5, 4.0
    y = autoregression(rng, steps, keep, step_sd) + rng.standard_t(df, steps)
    return {"keep": keep, "step_sd": step_sd, "df": df, "particles": particles, "y": y}


def concrete(tests, **settings):
    """Each prior is the (mean, sd) of a log-normal."""
    y = np.random.default_rng(SEED).lognormal(np.log(42), 2 / 42, tests).round(2)
    return {"mu_prior": [45.0, 7.0], "sigma_prior": [5.0, 2.0], "noise": 0.01, "y": y, **settings}


def lifetimes(units):
    """Weibull lives, each unit watched for its own time; about half outlast the watch."""
    rng = np.random.default_rng(SEED)
    lives, watched = 1000 * rng.weibull(2, units), rng.uniform(200, 1500, units)
    return {
        "shape_prior": [2.0, 1.0],
        "scale_prior": [1200.0, 600.0],
        "hours": np.minimum(lives, watched),
        "failed": lives < watched,
    }


def counts(steps):
    """The true log rate is drawn back a little, so that it stays on the peer's fixed grid."""
    rng, centre, step_sd = np.random.default_rng(SEED), 2.0, 0.05
    y = rng.poisson(np.exp(centre + autoregression(rng, steps, 0.995, step_sd)))
    return {"centre": centre, "prior_sd": 1.0, "step_sd": step_sd, "y": y}


def structural(steps, uneven=False):
    """A level that walks about a slope, two harmonics, noise that reverts and noise that does not.

    With `uneven`, the same readings are given at times whose gaps all differ.
    """
    rng, period, keep, t = np.random.default_rng(SEED), 12, 0.8, np.arange(steps)
    step_sd, shock_sd, noise_sd = sds = 0.2, 0.6, 0.5
    waves = 3 * np.sin(2 * np.pi * t / period) + np.cos(4 * np.pi * t / period)
    reverting = np.convolve(rng.normal(0, shock_sd, steps), keep ** np.arange(200))[:steps]
    y = rng.normal(0.01, step_sd, steps).cumsum() + waves + reverting + rng.normal(0, noise_sd, steps)
    times = t + rng.uniform(0, 1, steps) if uneven else t
    return {"prior_sd": 1000.0, "period": period, "keep": keep, "sds": sds, "times": times, "y": y}
