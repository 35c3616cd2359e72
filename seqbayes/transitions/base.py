"""What every transition can be asked, and the most general one: a distribution of the new value."""

from typing import ClassVar

import attrs
import numpy as np

from seqbayes.arrays import Array
from seqbayes.dist import Distribution
from seqbayes.errors import ModelError, shorten
from seqbayes.expr import Expr, Label, Scope, label_text, pack


class Transition:
    __slots__ = ()

    takers: ClassVar[str]
    """The beliefs that can take it, for the message of one that cannot."""

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return ()

    def as_distribution(self, name: str) -> Distribution | None:
        """The distribution of the new value, in terms of the old state and `dt`."""
        return None

    def as_matrix(self, name: str, states: tuple[Label, ...], scope: Scope) -> Array | None:
        """`P(to | from)` among the states of a discrete unknown. The scope holds one `dt`."""
        return None


def chances_among(distribution: Distribution, name: str, states: tuple[Label, ...], scope: Scope) -> Array | None:
    """The matrix of a discrete distribution that draws the new state given the old."""
    if not distribution.discrete:
        return None
    values = pack(states)
    distribution.law({**scope, name: values})
    logs = distribution.log_density(values[None, :], {**scope, name: values[:, None]})
    matrix = np.exp(np.broadcast_to(logs, (len(states), len(states))))
    for row in np.flatnonzero(matrix.sum(axis=1) < 1 - 1e-9):
        raise ModelError(
            f'from "{label_text(states[row])}", {shorten(distribution)} can reach a value that is not a state. '
            "Add every such state to the prior, with probability 0 if need be."
        )
    return np.asarray(matrix / matrix.sum(axis=1, keepdims=True))


@attrs.frozen(repr=False)
class Redraw(Transition):
    """A distribution used as a transition."""

    distribution: Distribution

    takers = "Grid or Particle (or Categorical, if it is discrete)"

    def __attrs_post_init__(self) -> None:
        self.distribution.require_proper("be a transition")

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return self.distribution.expressions

    def as_distribution(self, name: str) -> Distribution:
        return self.distribution

    def as_matrix(self, name: str, states: tuple[Label, ...], scope: Scope) -> Array | None:
        return chances_among(self.distribution, name, states, scope)

    def __repr__(self) -> str:
        return repr(self.distribution)
