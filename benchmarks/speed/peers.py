"""The same work on each peer, as its own documentation advises, under the names that ours.py uses.

Each environment holds only some of the peers, so a function imports its own. seqbayes moves the state once before the
first observation and most peers do not, so they start from the prior after that move.
"""

import math

import numpy as np

LOG_2PI = math.log(2 * math.pi)


def normal_log_pdf(x, mean, variance):
    return -((x - mean) ** 2 / variance + np.log(variance) + LOG_2PI) / 2


def log_moments(mean, sd):
    """The mean and variance of the logarithm of a log-normal."""
    variance = np.log1p((sd / mean) ** 2)
    return np.log(mean) - variance / 2, variance


def log_normal_log_pdf(x, mean, sd, noise=0.0):
    centre, variance = log_moments(mean, sd)
    return normal_log_pdf(np.log(x), centre, variance + noise**2) - np.log(x)


def log_normal_prior(first, second):
    return lambda a, b: np.exp(log_normal_log_pdf(a, *first) + log_normal_log_pdf(b, *second))


def chain(moves, signals, y):
    from hmmlearn.hmm import CategoricalHMM

    model = CategoricalHMM(len(moves), implementation="scaling")
    model.startprob_, model.transmat_, model.emissionprob_ = moves.mean(axis=0), moves, signals
    return lambda: model.score(y[:, None])


def track(prior_sd, matrix, cov, noise_sd, y):
    from statsmodels.tsa.statespace.kalman_filter import KalmanFilter

    states, sensors = len(matrix), y.shape[1]
    model = KalmanFilter(sensors, states, transition=matrix, state_cov=cov, selection=np.eye(states))
    model["design"], model["obs_cov"] = np.eye(sensors, states), noise_sd**2 * np.eye(sensors)
    model.bind(y)
    model.initialize_known(np.zeros(states), prior_sd**2 * matrix @ matrix.T + cov)
    return lambda: model.filter().llf


def level(prior_sd, step_sd, noise_sd, y):
    return track(prior_sd, np.eye(1), np.array([[step_sd**2]]), noise_sd, y[:, None])


def loop(prior_sd, step_sd, noise_sd, y):
    from filterpy.kalman import KalmanFilter

    def job():
        model, total = KalmanFilter(dim_x=1, dim_z=1), 0.0
        model.H, model.P, model.Q, model.R = (np.array([[sd**2]]) for sd in (1.0, prior_sd, step_sd, noise_sd))
        for value in y.tolist():
            model.predict()
            model.update(value)
            total += model.log_likelihood
        return total

    return job


def fleet(prior_sd, step_sd, noise_sd, y):
    from simdkalman import KalmanFilter

    model = KalmanFilter(1, step_sd**2, 1, noise_sd**2)
    start = {"initial_value": [0.0], "initial_covariance": [[prior_sd**2 + step_sd**2]]}
    wanted = {"smoothed": False, "filtered": True, "observations": False, "log_likelihood": True}
    # simdkalman leaves the normal density's constant out.
    return lambda: model.compute(y, 0, **start, **wanted).log_likelihood.sum() - y.size * LOG_2PI / 2


def smc(problem, count):
    """Run `particles` with its default resampling, collecting each step's moments as a timeline does."""
    from particles import SMC, collectors

    def job():
        np.random.seed(0)  # noqa: NPY002 (it draws from the global generator)
        sampler = SMC(fk=problem, N=count, collect=[collectors.Moments()])
        sampler.run()
        return sampler.logLt

    return job


def volatility(centre, keep, step_sd, particles, y):
    from particles.state_space_models import Bootstrap, StochVol

    return smc(Bootstrap(ssm=StochVol(mu=centre, rho=keep, sigma=step_sd), data=y), particles)


def heavy_tails(keep, step_sd, df, particles, y):
    from particles.distributions import Student
    from particles.state_space_models import Bootstrap, StochVol

    class HeavyTails(StochVol):
        def PY(self, t, xp, x):
            return Student(df=df, loc=x)

    return smc(Bootstrap(ssm=HeavyTails(mu=0.0, rho=keep, sigma=step_sd), data=y), particles)


def concrete_particle(mu_prior, sigma_prior, noise, particles, y):
    from particles.distributions import LogNormal, StructDist
    from particles.smc_samplers import IBIS, StaticModel

    class Concrete(StaticModel):
        def logpyt(self, theta, t):
            return log_normal_log_pdf(self.data[t], theta["mu"], theta["sigma"], noise)

    moments = {"mu": log_moments(*mu_prior), "sigma": log_moments(*sigma_prior)}
    prior = StructDist({name: LogNormal(centre, variance**0.5) for name, (centre, variance) in moments.items()})
    return smc(IBIS(Concrete(data=y, prior=prior), wastefree=False), particles)


def bayesloop_study(y, likelihood, prior, axes, step_sd=None):
    """Filter on a grid of {name: (low, high, points)}. The bounds are chosen knowing the answer."""
    import bayesloop as bl

    lattice = [part for name, axis in axes.items() for part in (name, bl.cint(*axis))]

    def job():
        study = bl.Study(silent=True)
        study.load_data(y, silent=True)
        move = bl.tm.GaussianRandomWalk("sd", step_sd, target=lattice[0]) if step_sd else bl.tm.Static()
        study.set(bl.om.NumPy(likelihood, *lattice, prior=prior), move, silent=True)
        study.fit(forward_only=True, silent=True)
        # bayesloop renormalises the prior to its grid; this undoes that.
        return study.log_evidence + np.log(prior(*study.grid).sum() * np.prod(study.lattice_constant))

    return job


def concrete_grid(mu_prior, sigma_prior, noise, y):
    def likelihood(data, mu, sigma):
        return np.exp(log_normal_log_pdf(data, mu, sigma, noise))

    axes = {"mu": (37, 47, 200), "sigma": (0.5, 7, 200)}
    return bayesloop_study(y, likelihood, log_normal_prior(mu_prior, sigma_prior), axes)


def lifetimes(shape_prior, scale_prior, hours, failed):
    def likelihood(data, shape, scale):
        time, ended = data
        hazard = (time / scale) ** shape
        return np.exp(-hazard) * (shape * hazard / time if ended else 1)

    axes = {"shape": (0.5, 5, 200), "scale": (500, 2500, 200)}
    records = np.column_stack([hours, failed])
    return bayesloop_study(records, likelihood, log_normal_prior(shape_prior, scale_prior), axes)


def counts(centre, prior_sd, step_sd, y):
    def likelihood(data, x):
        return np.exp(data * x - np.exp(x) - math.lgamma(data + 1))

    def prior(x):
        return np.exp(normal_log_pdf(x, centre, prior_sd**2 + step_sd**2))

    return bayesloop_study(y, likelihood, prior, {"x": (centre - 5, centre + 5, 1000)}, step_sd)


level_scenario, counts_scenario, counts_report = level, counts, counts


def level_fit(y, **_):
    from statsmodels.tsa.statespace.structural import UnobservedComponents

    return lambda: UnobservedComponents(y, "llevel").fit(disp=False).llf


def level_posterior(prior_sd, step_sd, noise_sd, y):
    """Only the point estimate is timed. The evidence to check ours against is a sum over the filter's likelihoods."""
    width = 0.06  # of a cell, in both logs
    cells = np.mgrid[-4:2:width, -1:1:width].reshape(2, -1).T
    logs = [level(prior_sd, *np.exp(cell) * [step_sd, noise_sd], y)() for cell in cells]
    log_evidence = np.logaddexp.reduce(logs + normal_log_pdf(cells, 0, 1).sum(axis=1)) + 2 * math.log(width)
    fit = level_fit(y)
    return lambda: (fit(), log_evidence)[1]


def structure(prior_sd, period, y):
    from statsmodels.tsa.statespace.structural import UnobservedComponents

    parts = {"level": True, "stochastic_level": True, "trend": True, "irregular": True, "autoregressive": 1}
    season = {"freq_seasonal": [{"period": period, "harmonics": 2}], "stochastic_freq_seasonal": [False]}
    return UnobservedComponents(y, **parts, **season, initial_variance=prior_sd**2, loglikelihood_burn=0)


def structural(prior_sd, period, keep, sds, y, **_):
    (step_sd, shock_sd, noise_sd), model = sds, structure(prior_sd, period, y)
    # Without "none" it would also work out the parameters' covariance, which takes several more passes.
    return lambda: model.filter([noise_sd**2, step_sd**2, shock_sd**2, keep], cov_type="none").llf


def structural_fit(prior_sd, period, keep, y, **_):
    return lambda: structure(prior_sd, period, y).fit_constrained({"ar.L1": keep}, disp=False).llf
