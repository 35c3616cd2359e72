"""A slice of the accuracy sweep: one random model of each family."""

import pytest

from benchmarks.sweep.judge import BELIEFS, FAMILIES, LOUD, RIGHT, family_of, judge


@pytest.mark.parametrize("belief", BELIEFS)
@pytest.mark.parametrize("index", range(len(FAMILIES)), ids=lambda index: family_of(index).__name__)
def test_a_random_model_is_right_or_loud(index, belief):
    (outcome,) = judge(index, [belief])
    assert outcome.verdict in (RIGHT, LOUD), outcome.detail
