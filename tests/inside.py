"""What tests need to know of the filter inside a belief."""

import numpy as np

from seqbayes.beliefs.belief import Belief, belief_of, filter_of
from seqbayes.filters import planner
from seqbayes.runner import engine
from seqbayes.runner.series import Series


def summary(belief):
    return (filter_of(belief) if isinstance(belief, Belief) else belief).summary()


def batch_of(belief):
    return filter_of(belief).batch()


def after_row(steps, belief, row):
    """The plain way, with which every quicker one must agree."""
    return belief_of(planner.advance_all(filter_of(belief), steps.on(row)))


def scanned(belief, steps):
    return batch_of(belief).scan(steps, np.array([0, len(steps)]), latest=False)[0]


def smoothed_batch(belief, steps):
    (piece,) = engine.smooth(Series.alone(filter_of(belief), steps), engine.Needs())
    return piece.filters
