"""`sb.Beta` is a belief and `dist.Beta` a distribution. Whoever uses one for the other is told which is wanted."""

from typing import Any, NoReturn

from seqbayes.errors import ModelError

_BELIEF_OF = {"Beta": "Beta", "Gamma": "Gamma", "Categorical": "Categorical", "Normal": "Gaussian"}
_FAMILY_OF = {belief: family for family, belief in _BELIEF_OF.items()} | {"GaussianGrid": "Normal"}


class NamesakeError(ModelError, AttributeError, TypeError):
    """Also what Python itself would raise for a missing method or a wrong argument, so that `hasattr` works."""


def is_belief(value: object) -> bool:
    return hasattr(value, "unknowns")


def belief_for(kind: type) -> str:
    """The call that makes a belief in place of this family."""
    name = _BELIEF_OF.get(kind.__name__)
    return f"sb.{name}(...)" if name else "sb.prior({name: distribution})"


def family_for(kind: type) -> str:
    """The call that makes a distribution in place of this belief."""
    name = _FAMILY_OF.get(kind.__name__)
    return f"dist.{name}(...)" if name else "a family from dist"


def only_of_beliefs() -> Any:
    """Stands, in a distribution, for a method that only a belief has."""

    def refuse(self: object) -> NoReturn:
        kind = type(self)
        raise NamesakeError(f"dist.{kind.__name__} is a distribution, and this needs a belief. Use {belief_for(kind)}.")

    return property(refuse)


def only_of_distributions() -> Any:
    """Stands, in a belief, for a method that only a distribution has."""

    def refuse(self: object) -> NoReturn:
        kind = type(self)
        raise NamesakeError(f"sb.{kind.__name__} is a belief, and this needs a distribution. Use {family_for(kind)}.")

    return property(refuse)
