"""The values that a parameter may take. Declared once, they drive the checks, the messages and the tests."""

import math

import attrs
import numpy as np

from seqbayes.arrays import Numbers
from seqbayes.errors import ModelError, shorten
from seqbayes.expr import Expr, as_expr, check_functions, evaluate_numbers, label_text


@attrs.frozen
class Domain:
    words: str
    low: float = -math.inf
    high: float = math.inf
    closed: bool = False
    """Whether the finite ends belong."""
    whole: bool = False

    def holds(self, value: Numbers) -> Numbers:
        above = value >= self.low if self.closed else value > self.low
        inside = above & (value <= self.high if self.closed and self.high < math.inf else value < self.high)
        return inside & (np.floor(value) == value) if self.whole else inside

    def complaint(self, what: str, value: float) -> str:
        return f"{what} is {label_text(float(value))}, but it must be {self.words}."

    def read(self, what: str, value: object) -> Expr:
        """A parameter as an expression. One that is constant is checked at once."""
        expr = check_functions(as_expr(value))
        if not expr.names and not self.holds(number := evaluate_numbers(expr, {})):
            shown = f"{what} = {shorten(expr)}" if math.isnan(number) else what
            raise ModelError(self.complaint(shown, number))
        return expr


REAL = Domain("a finite number")
POSITIVE = Domain("more than 0", 0)
NON_NEGATIVE = Domain("0 or more", 0, closed=True)
PROBABILITY = Domain("from 0 to 1", 0, 1, closed=True)
COUNT = Domain("a whole number, 0 or more", 0, closed=True, whole=True)
