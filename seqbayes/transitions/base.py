"""What every transition can be asked, and the most general one: a distribution of the new value."""

from collections.abc import Iterator
from typing import ClassVar

import attrs
import numpy as np

from seqbayes.arrays import Array, Numbers, log_sum_exp, quiet
from seqbayes.dist import Distribution
from seqbayes.dist.faults import Fault
from seqbayes.errors import ModelError, shorten
from seqbayes.expr import Expr, Label, Scope, as_numbers, label_text, pack

_LOG_WHOLE = -1e-9  # chances that sum to this have left out nothing but rounding


class Transition:
    __slots__ = ()

    takers: ClassVar[str] = "a continuous unknown, in a Gaussian, Grid or Particle"
    """The beliefs that can take it, for the message of one that cannot."""
    between_states: ClassVar[bool] = False
    """Whether only an unknown with listed states can take it."""

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return ()

    def as_distribution(self, name: str) -> Distribution | None:
        """The distribution of the new value, in terms of the old state and `dt`."""
        return None

    def parameter_faults(self, name: str, covariates: Scope) -> Iterator[Fault]:
        """Rows whose covariates alone put a parameter outside its domain."""
        if draw := self.as_distribution(name):
            yield from draw.parameter_faults(covariates)

    def as_log_matrix(self, name: str, states: tuple[Label, ...], scope: Scope) -> Array | None:
        """`log P(to | from)` among the states of a discrete unknown.

        Arrays in the scope (`dt` too) give leading axes, a matrix for each point, if the transition uses them.
        """
        return None

    def has_matrix(self, name: str, states: tuple[Label, ...], scope: Scope) -> Numbers:
        """The points of the scope at which `as_log_matrix` finds no fault with the values of the expressions."""
        return True

    def as_matrix(self, name: str, states: tuple[Label, ...], scope: Scope) -> Array | None:
        logs = self.as_log_matrix(name, states, scope)
        return None if logs is None else np.exp(logs)

    def refusal(self, belief: str) -> ModelError:
        """The error for a belief that cannot take it."""
        return ModelError(f"a {belief} belief cannot take {shorten(self)}. It needs {self.takers}.")


def from_each_state(name: str, states: tuple[Label, ...], scope: Scope) -> Scope:
    """The scope with two more axes, those of a matrix, and with the old state down its rows."""
    spread = {key: value[..., None, None] if getattr(value, "shape", ()) else value for key, value in scope.items()}
    return {**spread, name: pack(states)[:, None]}


def log_chances_among(distribution: Distribution, states: tuple[Label, ...], scope: Scope) -> Array | None:
    """The log probabilities that a discrete distribution gives to the states, along the last axis."""
    if not distribution.discrete:
        return None
    distribution.law(scope)
    logs = distribution.log_density(pack(states), scope)
    log_totals = np.expand_dims(log_sum_exp(logs, axis=-1), -1)
    if log_totals.min() < _LOG_WHOLE:
        listed = shorten(", ".join(map(label_text, states)))
        raise ModelError(
            f"{shorten(distribution)} can reach a value that is not a state ({listed}). "
            "Add every such state to the prior, with probability 0 if need be."
        )
    return np.asarray(logs - log_totals)


@quiet
def stays_among(distribution: Distribution, name: str, states: tuple[Label, ...], scope: Scope) -> Array:
    """The points at which a discrete distribution is sound and can reach only the states, from each of them."""
    law, valid = distribution.bind(from_each_state(name, states, scope))
    logs = np.where(valid, law.log_pdf(pack(states) if distribution.labels else as_numbers(pack(states))), -np.inf)
    return np.asarray(np.all(log_sum_exp(np.atleast_2d(logs), axis=-1) >= _LOG_WHOLE, axis=-1))


@attrs.frozen(repr=False)
class Redraw(Transition):
    """A distribution used as a transition."""

    distribution: Distribution

    takers = "a prior for the unknown that is discrete if the transition is, and continuous if not"

    def __attrs_post_init__(self) -> None:
        self.distribution.require_proper("be a transition")

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return self.distribution.expressions

    def as_distribution(self, name: str) -> Distribution:
        return self.distribution

    def as_log_matrix(self, name: str, states: tuple[Label, ...], scope: Scope) -> Array | None:
        logs = log_chances_among(self.distribution, states, from_each_state(name, states, scope))
        return None if logs is None else logs + np.zeros((len(states), 1))

    def has_matrix(self, name: str, states: tuple[Label, ...], scope: Scope) -> Numbers:
        return stays_among(self.distribution, name, states, scope)

    def __repr__(self) -> str:
        return repr(self.distribution)
