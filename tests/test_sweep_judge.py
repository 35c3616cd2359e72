"""The sweep's judge must notice a small fault, or its counts mean nothing."""

from types import SimpleNamespace

import numpy as np
import polars as pl
import pytest

from benchmarks.sweep import draws, judge, references

ANSWER = references.kalman("x", np.array([1.0, 2.0, 0.5]), 1.0, 1.0, [0], [2])


def verdict(nudge=None, by=0.0, warning=(None, None, None)):
    """Judge the true answer, with the second row of one column or the final quantile nudged."""
    mean, sd = ANSWER.moments["x"]
    columns = {"x_mean": mean, "x_sd": sd, "log_evidence": ANSWER.log_evidence, "error": np.zeros(3)}
    columns = {name: values + np.array([0, by if name == nudge else 0, 0]) for name, values in columns.items()}
    marginal = SimpleNamespace(quantile=lambda p: ANSWER.quantile(p) + (by if nudge == "quantile" else 0))
    final = SimpleNamespace(
        marginal=lambda name: marginal, prob=lambda _: 1e-8 * (1 + 15 * by if nudge == "prob" else 1)
    )
    timeline = SimpleNamespace(table=pl.DataFrame({**columns, "warning": warning}), final=final)
    return judge.assess(timeline, ANSWER, judge.BELIEFS["grid"][1], [0.05], [draws.condition("x > 5", 1e-8)])[0]


def test_the_truth_is_right():
    assert verdict() == judge.RIGHT


@pytest.mark.parametrize("nudge", ["x_mean", "x_sd", "log_evidence", "quantile", "prob"])
@pytest.mark.parametrize("by", [2e-3, -2e-3, np.nan])
def test_a_small_or_undefined_miss_is_wrong(nudge, by):
    assert verdict(nudge, by) == judge.WRONG


def test_a_warning_covers_only_its_own_row():
    assert verdict("x_mean", 1, warning=(None, "doubt", None)) == judge.LOUD
    assert verdict("x_mean", 1, warning=(None, None, "doubt")) == judge.WRONG
