"""Plain references for a grid whose unknowns move."""

import numpy as np
import pytest
from scipy import stats


def kalman(mean, cov, steps, smooth=False):
    """Log evidences, means and sds, a row for each step `(matrix, offset, noise_cov, slopes, variance, value)`."""
    mean, cov, rows, total = np.atleast_1d(mean) * 1.0, np.atleast_2d(cov) * 1.0, [], 0.0
    for matrix, offset, noise, slopes, variance, value in steps:
        matrix, slopes = np.atleast_2d(matrix), np.atleast_1d(slopes)
        mean, cov = ahead = matrix @ mean + offset, matrix @ cov @ matrix.T + noise
        if not np.isnan(value):
            spread = slopes @ cov @ slopes + variance
            total += stats.norm.logpdf(value, slopes @ mean, spread**0.5)
            gain = cov @ slopes / spread
            kept = np.eye(len(mean)) - np.outer(gain, slopes)
            mean, cov = mean + gain * (value - slopes @ mean), kept @ cov @ kept.T + np.outer(gain, gain) * variance
        rows.append([total, mean, cov, matrix, *ahead])
    for row, (_, mean, cov, matrix, mean_ahead, cov_ahead) in zip(rows[-2::-1], rows[::-1] * smooth, strict=False):
        gain = row[2] @ matrix.T @ np.linalg.inv(cov_ahead)
        row[1:3] = row[1] + gain @ (mean - mean_ahead), row[2] + gain @ (cov - cov_ahead) @ gain.T
    return [np.array(column) for column in zip(*((r[0], r[1], np.diag(r[2]) ** 0.5) for r in rows), strict=True)]


def dense(x, mass, matrix, likelihoods, smooth=False):
    """The same for one unknown on fixed points, where `matrix[i, j]` is the chance of going from i to j."""
    masses, gains = [], []
    for likelihood in likelihoods:
        mass = mass @ matrix * likelihood
        gains.append(np.log(mass.sum()))
        masses.append(mass := mass / mass.sum())
    message = np.ones(len(x))
    for row in range(len(masses) - 2, -1, -1) if smooth else ():
        message = matrix @ (likelihoods[row + 1] * message)
        message /= masses[row] @ message
        masses[row] = masses[row] * message
    means = np.array(masses) @ x
    return np.cumsum(gains), means[:, None], np.sqrt((masses * (x - means[:, None]) ** 2).sum(1))[:, None]


def agrees(timeline, truth, names="x"):
    """Every row is quiet, and within the promised accuracy."""
    table, (log_evidences, means, sds) = timeline.table, truth
    assert table["warning"].null_count() == len(table)
    assert np.abs(table["log_evidence"].to_numpy() - log_evidences).max() < 1e-4
    for k, name in enumerate(names):
        assert np.abs((table[f"{name}_mean"].to_numpy() - means[:, k]) / sds[:, k]).max() < 1e-4
        assert np.abs(table[f"{name}_sd"].to_numpy() / sds[:, k] - 1).max() < 1e-4


@pytest.fixture(name="kalman")
def kalman_fixture():
    return kalman


@pytest.fixture(name="dense")
def dense_fixture():
    return dense


@pytest.fixture(name="agrees")
def agrees_fixture():
    return agrees
