"""Transitions that let go of the past: all at once by chance, or little by little."""

from collections.abc import Mapping

import attrs
import numpy as np
from scipy import special

from seqbayes.arrays import Array, Numbers, quiet
from seqbayes.dist import Distribution
from seqbayes.dist.base import require_distribution
from seqbayes.dist.domains import PROBABILITY
from seqbayes.errors import ModelError, shorten
from seqbayes.expr import Expr, Label, Parameter, Scope, evaluate_numbers
from seqbayes.transitions.base import Transition, from_each_state, log_chances_among, stays_among


def _probability(expr: Expr, what: str, scope: Scope) -> Numbers:
    value = evaluate_numbers(expr, scope)
    if not np.all(inside := PROBABILITY.holds(value)):
        raise ModelError(PROBABILITY.complaint(f"{what} ({shorten(expr)})", np.ravel(value)[np.argmin(inside)]))
    return value


@attrs.frozen(init=False, repr=False)
class Jump(Transition):
    """A change point: with probability `1 - (1 - prob)**dt`, the unknown is drawn afresh from `to`."""

    prob: Expr
    to: Distribution

    takers = "Categorical (to a discrete distribution), Grid or Particle"

    def __init__(self, prob: Parameter, to: Distribution) -> None:
        object.__setattr__(self, "prob", PROBABILITY.read("Jump's prob", prob))
        object.__setattr__(self, "to", require_distribution(to, "Jump's to"))
        to.require_proper("be jumped to")

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return self.prob, *self.to.expressions

    def log_stay(self, scope: Scope) -> Numbers:
        """The log probability of no jump within `dt`."""
        return special.xlog1py(scope["dt"], -_probability(self.prob, "Jump's prob", scope))

    @quiet
    def as_log_matrix(self, name: str, states: tuple[Label, ...], scope: Scope) -> Array | None:
        scope = from_each_state(name, states, scope)
        if (fresh := log_chances_among(self.to, states, scope)) is None:
            return None
        log_stay = self.log_stay(scope)
        return np.asarray(np.logaddexp(log_stay + np.log(np.eye(len(states))), np.log(-np.expm1(log_stay)) + fresh))

    def has_matrix(self, name: str, states: tuple[Label, ...], scope: Scope) -> Numbers:
        return PROBABILITY.holds(evaluate_numbers(self.prob, scope)) & stays_among(self.to, name, states, scope)

    def __repr__(self) -> str:
        return f"Jump(prob={self.prob}, to={self.to})"


@attrs.frozen(init=False, repr=False)
class Forget(Transition):
    """Old evidence fades: the density becomes `current**k * toward**(1 - k)`, with `k = keep**dt`.

    It acts on the joint density, so with several unknowns `toward` is `{name: distribution}`, like a prior.
    """

    keep: Expr
    toward: Distribution | dict[str, Distribution] = attrs.field(hash=False)

    takers = "a model with a closed form, or one of at most three continuous unknowns on a Grid"

    def __init__(self, keep: Parameter, toward: Distribution | Mapping[str, Distribution]) -> None:
        object.__setattr__(self, "keep", PROBABILITY.read("Forget's keep", keep))
        what = "Forget's toward"
        if isinstance(toward, Mapping):
            object.__setattr__(self, "toward", {k: require_distribution(v, what) for k, v in toward.items()})
        else:
            object.__setattr__(self, "toward", require_distribution(toward, what))

    @property
    def expressions(self) -> tuple[Expr, ...]:
        targets = self.toward.values() if isinstance(self.toward, dict) else [self.toward]
        return self.keep, *(expr for target in targets for expr in target.expressions)

    def toward_of(self, name: str) -> Distribution:
        return self.toward[name] if isinstance(self.toward, dict) else self.toward

    def kept(self, scope: Scope) -> Numbers:
        """The power `k`."""
        return np.power(_probability(self.keep, "Forget's keep", scope), scope["dt"])

    def __repr__(self) -> str:
        return f"Forget(keep={self.keep}, toward={self.toward})"
