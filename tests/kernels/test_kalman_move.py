"""The Kalman kernel's move, against exact fractions."""

from fractions import Fraction

import numpy as np
import pytest
from pytest import approx

from seqbayes.kernels import square_root

exact = np.vectorize(Fraction, otypes=[object])


def conditional_variances(cov):
    """Of each unknown, given those before it."""
    while len(cov):
        yield float(cov[0, 0])
        cov = cov[1:, 1:] - np.outer(cov[1:, 0], cov[0, 1:]) / (cov[0, 0] or 1)


@pytest.mark.parametrize("size", [2, 4, 5, 8])
@pytest.mark.parametrize("filled", [0.2, 0.5, 1])
def test_a_move_keeps_each_variance_however_small_beside_the_others(size, filled):
    rng, below = np.random.default_rng(size), np.triu_indices(size, 1)[::-1]
    for _ in range(10):
        matrix, root, lower = rng.normal(size=(3, size, size)) * (rng.random((3, size, size)) < filled)
        root, lower = root * 10 ** rng.uniform(-6, 2, size), np.tril(lower, -1) + np.eye(size)
        mean, offset = rng.normal(size=(2, size))
        variances = 10 ** rng.uniform(-6, 12, size) * (rng.random(size) < 0.8)
        state, work = np.r_[mean, variances, lower[below]], np.zeros(square_root.work_size(size))
        square_root.factor(noise := np.empty(len(state)), root.ravel(), work, size)
        square_root.move(state, matrix.ravel(), offset, noise, work, size)

        turned = exact(matrix) @ exact(lower)
        cov = turned * exact(variances) @ turned.T + exact(root) @ exact(root).T
        found, lower[below] = state[size : 2 * size], state[2 * size :]
        sds = np.sqrt(np.diag(cov).astype(float))
        assert state[:size] == approx(matrix @ mean + offset)
        assert found == approx(list(conditional_variances(cov)), rel=1e-9, abs=0)
        assert (abs(lower * found @ lower.T - cov.astype(float)) <= 1e-12 * np.outer(sds, sds)).all()
