import numpy as np
import pytest
from pytest import approx

import seqbayes as sb
from seqbayes import dist
from seqbayes.transitions import Move, Transition

PAIR = ("p", "v")
UNIT = dist.Normal(mean=0, sd=1)


def test_affine_normals_and_walks_make_a_linear_step_for_each_row():
    steps = {"p": dist.Normal(mean="p + v * dt + push", sd=3, noise=4), "v": sb.RandomWalk(2)}
    step = Move.read(steps, PAIR, np.array([1.0, 9.0]), {"push": np.array([0.0, 7.0])}).as_linear(PAIR)
    assert step.matrix[1] == approx(np.array([[1, 9], [0, 1]]))
    assert step.offset[1] == approx([7, 0])
    assert step.noise_root[1] == approx(np.diag([5, 6]))


@pytest.mark.parametrize(
    "step", [dist.Normal(mean="p * v", sd=1), sb.RandomWalk("abs(v)"), sb.Jump(0.1, UNIT), sb.UpperBound()]
)
def test_other_transitions_are_not_linear(step):
    assert Move.read({"p": step}, PAIR).as_linear(PAIR) is None


def test_a_bad_covariate_is_blamed_only_on_a_row_that_moves():
    move = Move.read(sb.RandomWalk("s"), ("x",), np.array([0.0, 1, 1]), {"s": np.array([np.nan, 1, -1])})
    with pytest.raises(sb.ModelError, match="domain") as caught:
        move.as_linear(("x",))
    assert caught.value.row == 2


def test_a_remembered_move_follows_a_table_that_changes():
    steps = {"p": sb.RandomWalk(1)}
    first = Move.recall(steps, PAIR, 1.0)
    assert Move.recall(steps, PAIR, 1.0) is first
    steps["p"] = sb.RandomWalk(2)
    assert Move.recall(steps, PAIR, 4.0).as_linear(PAIR).noise_root[0, 0] == 4


def test_noise_in_very_different_units_keeps_its_correlation():
    cov = np.array([[1e18, 0.5], [0.5, 1e-18]])
    root = sb.Linear(np.eye(2), cov).noise_root
    assert root @ root.T == approx(cov, rel=1e-12, abs=0)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: sb.RandomWalk(1), "say which unknown moves"),
        (lambda: {"q": sb.RandomWalk(1)}, "not an unknown"),
        (lambda: {"p": sb.RandomWalk("s")}, '"s", which is not known'),
        (lambda: {"p": [3]}, "not a transition"),
        (lambda: {"p": sb.Gaussian()}, "dist.Normal"),
        (lambda: {"p": dist.Flat()}, "improper"),
        (lambda: sb.RandomWalk(-1), "0 or more"),
        (lambda: sb.Linear(np.eye(3), np.eye(3)), "whole state"),
        (lambda: sb.Linear(np.eye(2), np.eye(3)), "same size"),
        (lambda: sb.Linear(np.eye(2), [[1, 2], [2, 1]]), "not a covariance"),
        (lambda: sb.Linear([[1, np.nan], [0, 1]], np.eye(2)), "finite"),
        (lambda: {"p": sb.Forget(0.9, UNIT)}, "joint density"),
        (lambda: sb.Forget("logistic(p)", {"p": UNIT, "v": UNIT}), "depends on an unknown"),
    ],
)
def test_a_bad_move_is_refused(make, words):
    with pytest.raises(sb.ModelError, match=words):
        Move.recall(make(), PAIR, 1.0)


def test_a_steady_move_outside_its_domain_is_blamed_every_time():
    move = Move.read(sb.RandomWalk("2 - dt"), ("x",), np.array([0.0, 3, 3]))
    for _ in range(2):
        with pytest.raises(sb.ModelError, match="domain") as caught:
            move.as_linear(("x",))
        assert caught.value.row == 1


def test_a_users_transition_that_changes_is_read_again():
    class Drift(Transition):
        speed = 1

        def as_distribution(self, name):
            return dist.Normal(mean=f"{name} + {self.speed}", sd=1)

    drift = Drift()
    for speed in 1, 2:
        drift.speed = speed
        assert Move.read(drift, ("x",)).as_linear(("x",)).offset == [speed]
