"""The closed-form shapes that a likelihood can offer, without knowing who asks.

Each holds one entry for each row, and equals that row's log likelihood at every point, constant included. A missing
row contributes nothing. A row where `fits` is false (a bound, say) has no such shape, and its entries mean nothing.
"""

from typing import TypeAlias

import attrs

from seqbayes.arrays import Array


@attrs.frozen(eq=False)
class Counts:
    """`successes * log(x) + failures * log(1 - x)`, plus the constant that makes its highest value `log_peak`.

    That constant itself would be as large as the counts, and would cancel in the evidence.
    """

    fits: Array
    log_peak: Array
    successes: Array
    failures: Array


@attrs.frozen(eq=False)
class Events:
    """`log_peak + events * (1 + log(x * exposure / events)) - exposure * x`, whose highest value is `log_peak`.

    With no exposure there is no highest value, and 1 takes its place inside the log.
    """

    fits: Array
    log_peak: Array
    events: Array
    exposure: Array


@attrs.frozen(eq=False)
class Readings:
    """`log_constant + log N(value; slopes @ x, sd**2)`. The value is NaN on a missing row, and `sd` may be zero.

    All but `value` may be read-only broadcast views, when they are the same on every row. Those of a likelihood that
    is taken `across` some parameters have only the axes that they need, of the rows and the parameters' values.
    """

    fits: Array
    log_constant: Array
    value: Array
    slopes: Array
    sd: Array


Reading: TypeAlias = tuple[float, list[float], float, float]
"""One row of `Readings` in plain floats, which are quicker than arrays of one: value, slopes, sd and log constant."""


@attrs.frozen(eq=False)
class Sample:
    """`log_constant + count * log N(value; mean, sd**2)`, where the mean and the sd are both unknowns."""

    fits: Array
    log_constant: Array
    value: Array
    count: Array
