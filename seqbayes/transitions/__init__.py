"""How unknowns move. A transition is data; each belief asks it for a form that it can work with."""

from seqbayes.transitions.base import Redraw, Transition
from seqbayes.transitions.continuous import LowerBound, RandomWalk, UpperBound
from seqbayes.transitions.linear import Linear
from seqbayes.transitions.markov import Markov
from seqbayes.transitions.move import LinearStep, Move
from seqbayes.transitions.processes import Process, Reverting, Seasonal, Trend
from seqbayes.transitions.renewal import Forget, Jump

__all__ = [
    "Forget",
    "Jump",
    "Linear",
    "LinearStep",
    "LowerBound",
    "Markov",
    "Move",
    "Process",
    "RandomWalk",
    "Redraw",
    "Reverting",
    "Seasonal",
    "Transition",
    "Trend",
    "UpperBound",
]
