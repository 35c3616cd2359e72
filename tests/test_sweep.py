"""A slice of the accuracy sweep: one random model of each family."""

import pytest

from benchmarks.sweep import moving, nested, pooled
from benchmarks.sweep.judge import BELIEFS, FAMILIES, LOUD, RIGHT, family_of, judge


@pytest.mark.parametrize("belief", BELIEFS)
@pytest.mark.parametrize("index", range(len(FAMILIES)), ids=lambda index: family_of(index).__name__)
def test_a_random_model_is_right(index, belief):
    """Only particles may warn instead, and only after a move."""
    (outcome,) = judge(index, [belief])
    may_warn = belief == "particle" and family_of(index) in moving.FAMILIES
    assert outcome.verdict in ((RIGHT, LOUD) if may_warn else (RIGHT,)), outcome.detail


@pytest.mark.parametrize("belief", BELIEFS)
@pytest.mark.parametrize(
    "index", [24, 25, 32, 27, 22, 29], ids=lambda index: family_of(index, nested.FAMILIES).__name__
)
def test_a_random_nested_model_is_right(index, belief):
    """A quick model of each family."""
    (outcome,) = judge(index, [belief], nested.FAMILIES)
    assert outcome.verdict == RIGHT, outcome.detail


@pytest.mark.parametrize(
    ("index", "belief"),
    [(42, "grid"), (31, "grid"), (8, "grid"), (51, "grid"), (40, "grid"), (29, "grid"), (21, "particle")],
)
def test_a_random_pooled_fleet_is_right(index, belief):
    """A quick fleet of each family. In 51, two rules agree by chance."""
    (outcome,) = pooled.judge(index, [belief])
    assert outcome.verdict == RIGHT, outcome.detail


@pytest.mark.parametrize(
    ("index", "belief", "verdicts"),
    [
        pytest.param(54220, "grid", (RIGHT,), id="a rare event that cuts across a thin ridge", marks=pytest.mark.slow),
        pytest.param(54985, "particle", (RIGHT,), id="a faint narrow mode far from the first posterior"),
        pytest.param(54682, "particle", (RIGHT,), id="a predicted tail from the end of a curved ridge"),
        pytest.param(55014, "particle", (RIGHT,), id="a tail that looks resolved because it is too large"),
        pytest.param(55059, "particle", (RIGHT,), id="a rare jump to a narrow place"),
        pytest.param(56067, "particle", (RIGHT, LOUD), id="a median among the few that jumped"),
        pytest.param(59731, "particle", (RIGHT,), id="the tail of a mode that only light particles hold"),
        pytest.param(54722, "particle", (RIGHT, LOUD), id="a shift that revives the end of a long tail"),
    ],
)
def test_a_hard_model_is_not_silently_wrong(index, belief, verdicts):
    (outcome,) = judge(index, [belief])
    assert outcome.verdict in verdicts, outcome.detail
