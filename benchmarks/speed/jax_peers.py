"""The strongest peers, which JAX compiles, under the names that ours.py uses. The warm-up run compiles them."""

import jax
import jax.numpy as jnp
import numpy as np

jax.config.update("jax_enable_x64", True)


def compiled(function, *arguments):
    """The job, which waits for the moments of every step, as a timeline has them. The log evidence comes first."""
    function, arguments = jax.jit(function), jax.device_put(arguments)
    return lambda: np.asarray(jax.block_until_ready(function(*arguments))[0]).sum()


def kalman(prior_sd, matrix, cov, noise_sd, sensors):
    from dynamax.linear_gaussian_ssm.inference import lgssm_filter, make_lgssm_params

    states = len(matrix)
    start = np.zeros(states), prior_sd**2 * matrix @ matrix.T + cov
    readings = np.eye(sensors, states), noise_sd**2 * np.eye(sensors)
    model = make_lgssm_params(*map(jnp.asarray, (*start, matrix, cov, *readings)))
    return lambda y: lgssm_filter(model, y)[:3]


def track(prior_sd, matrix, cov, noise_sd, y):
    return compiled(kalman(prior_sd, matrix, cov, noise_sd, y.shape[1]), y)


def level(prior_sd, step_sd, noise_sd, y):
    return track(prior_sd, np.eye(1), np.array([[step_sd**2]]), noise_sd, y[:, None])


def fleet(prior_sd, step_sd, noise_sd, y):
    return compiled(jax.vmap(kalman(prior_sd, np.eye(1), np.array([[step_sd**2]]), noise_sd, 1)), y[..., None])


def volatility(centre, keep, step_sd, particles, y):
    """A bootstrap filter, with systematic resampling whenever under half of the particles are effective."""
    equal = jnp.full(particles, 1 / particles)

    def resample(key, x, weights):
        ends = jnp.ceil(particles * weights.cumsum() - jax.random.uniform(key)).astype(int)
        return x[jnp.zeros(particles, int).at[ends[:-1]].add(1, mode="drop").cumsum()], equal

    def step(cloud, row):
        (resampling, moving), value = row
        x, weights = jax.lax.cond(cloud[1] @ cloud[1] > 2 / particles, resample, lambda *_: cloud, resampling, *cloud)
        x = centre + keep * (x - centre) + step_sd * jax.random.normal(moving, x.shape)
        weights *= jnp.exp(-(x + value**2 * jnp.exp(-x)) / 2) / np.sqrt(2 * np.pi)
        evidence = weights.sum()
        weights /= evidence
        mean = weights @ x
        return (x, weights), (jnp.log(evidence), mean, weights @ (x - mean) ** 2)

    def run(key, y):
        first, later = jax.random.split(key)
        x = centre + step_sd / np.sqrt(1 - keep**2) * jax.random.normal(first, (particles,))
        return jax.lax.scan(step, (x, equal), (jax.random.split(later, (len(y), 2)), y))[1]

    return compiled(run, jax.random.key(0), y)
