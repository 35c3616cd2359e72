"""Tails along a line of cells, for many rows at once."""

import numpy as np
from pytest import approx
from scipy import stats

from seqbayes.marginals.snapshots.lines import Lines, Rising

CELLS, MEANS = np.arange(-40, 40, 0.3), np.array([-12.0, 0.1, 9.0])


def tails(means, limit):
    mass = 0.3 * stats.norm.pdf(CELLS[:, None], means)
    return Rising(Lines(mass), CELLS[:, None]).tail(np.full(len(means), limit))


def test_tails_match_a_normal_within_their_own_error():
    for score in -7, -2.2, 0.4, 3, 8:
        tail, exact = tails(MEANS[1:2], MEANS[1] + score), stats.norm.sf(abs(score))
        assert tail.upper == (score > 0) and tail.chance == approx(exact, rel=1e-3, abs=0)
        assert abs(tail.chance - exact) <= 2 * tail.error()


def test_a_row_has_the_same_tails_whatever_rows_are_beside_it():
    for limit in np.linspace(-45, 45, 61):
        alone = [tails(mean[None], limit).chance[0] for mean in MEANS]
        assert tails(MEANS, limit).chance == approx(alone, rel=1e-12, abs=0)
