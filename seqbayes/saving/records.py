"""A filter's record as plain JSON values, and back. This is the saved format, which docs/saving.md describes.

Every number is a float, and what has an order is a list, so that other programs can read and rewrite the text. A JSON
object that stands for something else has a key that says so: `number`, `form`, `family`, `transition` or `observed`.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from seqbayes import dist, transitions
from seqbayes.dist.base import Observed
from seqbayes.dist.chances import ChanceTable
from seqbayes.dist.distribution import Family
from seqbayes.dist.foreign import Foreign
from seqbayes.errors import ModelError
from seqbayes.expr import Call, Constant, Expr, Labels, Name, pack
from seqbayes.filters.exact.chain.filter import ChainFilter
from seqbayes.filters.exact.conjugate.beta import BetaFilter
from seqbayes.filters.exact.conjugate.gamma import GammaFilter
from seqbayes.filters.exact.conjugate.normal import NormalInverseGammaFilter
from seqbayes.filters.exact.kalman.filter import KalmanFilter
from seqbayes.filters.grid.moving.filter import MovingGrid
from seqbayes.filters.grid.still.filter import StillGrid
from seqbayes.filters.mixture import MixtureFilter
from seqbayes.filters.nested.grid import NestedGrid
from seqbayes.filters.nested.likelihoods import Joint
from seqbayes.filters.nested.particles import NestedParticles
from seqbayes.filters.nested.switching.filter import Switching
from seqbayes.filters.particle.bootstrap.filter import Bootstrap
from seqbayes.filters.particle.still.filter import StillParticles
from seqbayes.filters.pooled.likelihood import Pooled
from seqbayes.filters.protocol import Filter
from seqbayes.inference.pooling import quickened
from seqbayes.likelihoods import LogLikelihood, Observations, Relation
from seqbayes.transitions.base import Redraw
from seqbayes.transitions.linear import read_entries
from seqbayes.transitions.processes import Evolution

_EXACT = ChainFilter, BetaFilter, GammaFilter, NormalInverseGammaFilter, KalmanFilter
_NESTED = NestedGrid, NestedParticles, Switching
_FILTERS: tuple[type[Filter], ...] = (
    *_EXACT,
    StillGrid,
    MovingGrid,
    StillParticles,
    Bootstrap,
    *_NESTED,
    MixtureFilter,
)
FORMS = {each.form: each for each in _FILTERS}
_FAMILIES = {name: getattr(dist, name) for name in dist.__all__}


def to_plain(value: Any) -> Any:
    match value:
        case None | bool() | str():
            return value
        case float() | int() | np.number():
            return float(value) + 0.0 if math.isfinite(value) else {"number": str(float(value))}
        case np.ndarray():
            return (value + 0.0).tolist() if np.isfinite(value).all() else to_plain(value.tolist())
        case list() | tuple():
            return list(map(to_plain, value))
        case Mapping():
            return {key: to_plain(each) for key, each in value.items()}
        case Labels():
            return to_plain(np.array([*value.levels, None], object)[value.codes].tolist())
        case Filter() if FORMS.get(value.form) is type(value):
            return to_plain({"form": value.form, **value.record()})
        case Observed():
            return to_plain(_observations(value))
        case Joint() | Pooled():
            return to_plain(value.record())
        case Constant() | Name() | Call():
            return _tree(value)
    return to_plain(_part_of_a_model(value))


def from_plain(value: Any) -> Any:
    """Malformed input raises one of Python's own errors, or one of the package's."""
    if isinstance(value, list):
        return [each if type(each) is float else from_plain(each) for each in value]
    if not isinstance(value, dict):
        return value
    if "number" in value:
        return float(value["number"])
    parts = {key: from_plain(each) for key, each in value.items()}
    if "form" in parts:
        return FORMS[parts["form"]].from_record(parts)
    if "stand_ins" in parts:
        return Joint.from_record(parts)
    if "starts" in parts:
        return quickened(Pooled.from_record(parts))
    if "observed" in parts:
        return _read_observations(parts)
    return _read_part_of_a_model(parts) if "family" in parts or "transition" in parts else parts


def _tree(expr: Expr) -> Any:
    """A number, a name, `{"text": ...}`, or a list of an operation and its operands."""
    if isinstance(expr, Call):
        return [expr.function, *map(_tree, expr.arguments)]
    if isinstance(expr, Name):
        return expr.name
    return {"text": expr.value} if isinstance(expr.value, str) else to_plain(expr.value)


def _expr(tree: Any) -> Expr:
    if isinstance(tree, list):
        return Call(tree[0], tuple(map(_expr, tree[1:])))
    return Name(tree) if isinstance(tree, str) else Constant(tree["text"] if isinstance(tree, dict) else tree)


def _part_of_a_model(part: Any) -> Any:
    """A distribution or a transition, by its name and its arguments."""
    match part:
        case Family() if _FAMILIES.get(type(part).__name__) is type(part):
            return {"family": type(part).__name__, **part.parameters}
        case dist.Categorical():
            return {"family": "Categorical", "given": part.given, **_table(part.table)}
        case dist.Truncated():
            return {"family": "Truncated", "distribution": part.whole, "low": part.low, "high": part.high}
        case Foreign():
            name, arguments, keywords = scipy_recipe(part.frozen)
            return {"family": "from_scipy", "name": name, "arguments": arguments, "keywords": keywords}
        case Redraw():
            return part.distribution
        case transitions.RandomWalk():
            return {"transition": "RandomWalk", "sd": part.sd}
        case transitions.Jump():
            return {"transition": "Jump", "prob": part.prob, "to": part.to}
        case transitions.Markov():
            return {"transition": "Markov", "rates": part.continuous, **_table(part.table)}
        case Evolution():
            return {"transition": type(part.process).__name__, "unknown": part.name, **part.process.arguments}
        case transitions.Linear():
            noise = {"cov_root" if part.is_root else "cov": part.noise}
            return {"transition": "Linear", "unknowns": part.names, "matrix": part.slopes, **noise}
    raise unsaveable(part)


def _read_part_of_a_model(parts: dict[str, Any]) -> Any:
    name = parts.pop("family", None) or parts["transition"]
    match name:
        case "Categorical" if parts["given"] is None:
            return dist.Categorical(_read_table(parts)[""])
        case "Categorical":
            return dist.Categorical(_read_table(parts), given=_expr(parts["given"]))
        case "Truncated":
            return dist.Truncated(parts["distribution"], low=_expr(parts["low"]), high=_expr(parts["high"]))
        case "from_scipy":
            return dist.from_scipy(from_scipy_recipe((parts["name"], parts["arguments"], parts["keywords"])))
        case "RandomWalk":
            return transitions.RandomWalk(_expr(parts["sd"]))
        case "Jump":
            return transitions.Jump(_expr(parts["prob"]), parts["to"])
        case "Markov":
            return transitions.Markov(**{"rates" if parts["rates"] else "table": _read_table(parts)})
        case "Trend" | "Seasonal":
            maker, unknown = getattr(transitions, parts.pop("transition")), parts.pop("unknown")
            arguments = {key: each if key in ("level", "slope") else _expr(each) for key, each in parts.items()}
            return maker(**arguments).transition(unknown)
        case "Linear":
            # It keeps the very root that it had. Another would turn the same random numbers into other noise.
            matrices = parts["matrix"], parts["cov_root" if (is_root := "cov_root" in parts) else "cov"]
            entries = (read_entries([list(map(_expr, row)) for row in each], "Linear") for each in matrices)
            return transitions.Linear.of(*entries, is_root, tuple(parts.get("unknowns", ())))
    return _FAMILIES[name](**{key: _expr(tree) for key, tree in parts.items()})


def _table(table: ChanceTable) -> dict[str, Any]:
    return {"rows": table.rows, "columns": table.columns, "entries": table.entries}


def _read_table(parts: Mapping[str, Any]) -> dict[Any, Any]:
    rows = zip(parts["rows"], parts["entries"], strict=True)
    return {row: dict(zip(parts["columns"], map(_expr, entries), strict=True)) for row, entries in rows}


def _observations(observed: Observed) -> dict[str, Any]:
    seen = observed.observations
    relations = None if seen.relations is None else [Relation(each).name.lower() for each in seen.relations.tolist()]
    columns = {"relations": relations, "uppers": seen.uppers, "counts": seen.counts}
    given = {name: column for name, column in columns.items() if column is not None}
    return {
        "distribution": observed.distribution,
        "observed": seen.values,
        "covariates": [*observed.covariates.items()],
        **given,
    }


def _read_observations(parts: Mapping[str, Any]) -> Observed:
    relations = (
        np.array([Relation[each.upper()] for each in parts["relations"]], np.int8) if "relations" in parts else None
    )
    uppers, counts = (np.array(parts[name]) if name in parts else None for name in ("uppers", "counts"))
    covariates = {name: pack(column) for name, column in parts["covariates"]}
    return Observed(parts["distribution"], Observations(pack(parts["observed"]), relations, uppers, counts), covariates)


def unsaveable(value: object) -> ModelError:
    if isinstance(value, LogLikelihood):
        return ModelError(
            "this belief cannot be saved: it holds the Python function of a LogLikelihood, which it must be able to "
            "call again, and text cannot hold a function. Write the likelihood as distribution.observe(...), or "
            "pickle the belief."
        )
    return ModelError(f"this belief cannot be saved: it holds a {type(value).__name__}, which has no form as text.")


def scipy_recipe(frozen: Any) -> tuple[Any, ...]:
    from scipy import stats

    name = frozen.dist.name
    if type(getattr(stats, name, None)) is not type(frozen.dist):
        raise ModelError(
            "this belief cannot be saved: from_scipy was given a family that is not one of those named in scipy.stats, "
            "so it is Python code, which text cannot hold. Use a named family, or pickle the belief."
        )
    return name, frozen.args, frozen.kwds


def from_scipy_recipe(recipe: tuple[Any, ...]) -> Any:
    from scipy import stats

    name, arguments, keywords = recipe
    families = {
        key: each for key, each in vars(stats).items() if isinstance(each, stats.rv_continuous | stats.rv_discrete)
    }
    return families[name](*arguments, **keywords)
