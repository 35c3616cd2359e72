"""Saved beliefs of format 1, which listed the fields of that release's own classes.

Here they are plain data. Each part is rewritten as format 2 would have it, and the result is read as any record is.
"""

import math
from typing import Any

import numpy as np

from seqbayes.saving.cache import read_objects
from seqbayes.saving.records import from_plain, scipy_recipe, to_plain

Fields = dict[str, Any]

_PARAMETERS = {
    "beta": ("a", "b"),
    "gamma": ("shape", "rate"),
    "normal-inverse-gamma": ("n", "df", "mean", "sum_of_squares"),
}
_RELATIONS = ("exact", "below", "at_most", "above", "at_least", "between")
_ALARMING = 5e-5  # the doubt past which that release's moving grid had a warning
_UNCONFIRMED = "the grid could not confirm its accuracy before it was saved. Check the data, or compare with Particle."


def read_format_1(objects: list[Any]) -> Any:
    """The record, as format 2 has it."""
    record = read_objects(objects, _rewritten)
    return to_plain(record | {"seen": str(record["seen"])})


def _rewritten(tag: str, old: Fields) -> Any:
    """Parts come before what holds them, so those in `old` have been rewritten already."""
    match tag:
        case "name":
            return old["name"]
        case "constant":
            return {"text": old["value"]} if isinstance(old["value"], str) else old["value"]
        case "call":
            return [old["function"], *old["arguments"]]
        case "labels":
            return np.array([*old["levels"], None], object)[old["codes"]].tolist()
        case "chances":
            entries = old["numbers"].tolist()
            for row, column, formula in old["formulas"]:
                entries[row][column] = formula
            return {"rows": old["rows"], "columns": old["columns"], "entries": entries}
        case "observed":
            return _observed(old)
        case "history":
            return [*(old["earlier"] or ()), *old["newest"]]
        case "categorical":
            chances = {"log_probabilities" if old["in_logs"] else "probabilities": old["weights"]}
            return {"form": tag, "unknown": old["name"], "states": old["labels"], **chances, **_kept(old)}
        case "beta" | "gamma" | "normal-inverse-gamma":
            numbers = dict(zip(("log_evidence", *_PARAMETERS[tag]), old["state"], strict=True))
            return {"form": tag, "unknowns": old["unknowns"], "names": old["roles"], **numbers, "seen": old["seen"]}
        case "gaussian":
            mean, variances, lower = np.split(np.array(old["state"]), np.array([1, 2]) * len(old["unknowns"]))
            return {
                "form": tag,
                "unknowns": old["unknowns"],
                "mean": mean,
                "variances": variances,
                "lower": lower,
                **_kept(old),
            }
        case "mixture":
            members = old["members"].items()
            models = [{"name": k, "log_prior_weight": old["log_priors"][k], "belief": each} for k, each in members]
            return {"form": tag, "models": models, "seen": old["seen"]}
        case "grid" | "gaussian-grid":
            grid = (_still_grid if "target" in old["engine"] else _moving_grid)(old["engine"])
            return grid | {"seen": old["seen"], "shorthand": tag != "grid"}
        case "particle":
            return _particles(old)
    folder, _, name = tag.partition(".")
    return _part_of_a_model(folder, name, old) if name and folder in ("dist", "move") else old


def _kept(old: Fields) -> Fields:
    return {"log_evidence": old["log_evidence"], "seen": old["seen"]}


def _part_of_a_model(folder: str, name: str, old: Fields) -> Any:
    title = name.title().replace("-", "")
    match name:
        case "categorical":
            return {"family": title, "given": old["given"], **old["table"]}
        case "truncated":
            return {"family": title, "distribution": old["whole"], "low": old["low"], "high": old["high"]}
        case "scipy":
            return {
                "family": "from_scipy",
                **dict(zip(("name", "arguments", "keywords"), scipy_recipe(old["frozen"]), strict=True)),
            }
        case "redraw":
            return old["distribution"]
        case "markov":
            return {"transition": title, "rates": old["continuous"], **old["table"]}
        case "linear":
            return {"transition": title, "matrix": old["matrix"], "cov_root": old["noise_root"]}
    return {"family": title, **old["parameters"]} if folder == "dist" else {"transition": title, **old}


def _observed(old: Fields) -> Fields:
    seen = old["observations"]
    columns = {name: seen[name] for name in ("relations", "uppers", "counts") if seen[name] is not None}
    if "relations" in columns:
        columns["relations"] = [_RELATIONS[each] for each in columns["relations"]]
    return {
        "distribution": old["distribution"],
        "observed": seen["values"],
        "covariates": [*old["covariates"].items()],
        **columns,
    }


def _still_grid(old: Fields) -> Fields:
    target, gauge = old["target"], old["gauge"]
    priors = [[axis["name"], prior] for axis, prior in zip(target["support"], target["priors"], strict=True)]
    if "nodes" in (tail := target["priors"][0]):
        (support,), (span,) = target["support"], target["spans"]
        table = {
            "coordinates": tail["nodes"],
            "log_densities": tail["logs"],
            "support": (support["low"], support["high"]),
        }
        ends = {"low": tail["axis"]["low"], "high": tail["axis"]["high"]}
        priors[0][1] = {**table, **ends, "span": span, **{key: tail[key] for key in ("side", "slopes", "proper")}}
    return {
        "form": "still-grid",
        "priors": priors,
        "observations": target["history"],
        "near": np.transpose([gauge["centres"], gauge["scales"]]),
        "log_integral": old["log_total"],
        "log_evidence": old["log_total"] + old["log_offset"],
        "error": old["inherited_error"],
        "warning": old["inherited_warning"],
    }


def _moving_grid(old: Fields) -> Fields:
    pair = old["pair"]
    main, twin = (_on_axes(pair[track]["sheet"]) for track in ("main", "twin"))
    plain = {"form": "moving-grid", "log_evidence": pair["log_evidence"], "error": 0.0, "warning": None}
    ours, theirs = (np.array([*from_plain(to_plain(plain | each)).summary().values()][:-2]) for each in (main, twin))
    disagreement = np.max(np.abs(ours - theirs) / np.repeat(ours[1::2], 2))
    alarmed = max(old["unsettled"], disagreement, pair["main"]["flaw"], abs(pair["drift"]) / 2) > _ALARMING
    error = old["earlier_error"] + max(abs(pair["drift"]), old["unsettled"])
    return plain | main | {"error": error, "warning": old["earlier_warning"] or (_UNCONFIRMED if alarmed else None)}


def _on_axes(sheet: Fields) -> Fields:
    axes = []
    for ruler in sheet["box"]:
        axis, cells = ruler["axis"], {"start": ruler["start"], "step": ruler["step"], "count": ruler["size"]}
        axes.append(
            {"unknown": axis["name"], **cells, **{k: axis[k] for k in ("low", "high", "centre", "scale") if k in axis}}
        )
    return {"axes": axes, "log_masses": sheet["log_mass"]}


def _particles(old: Fields) -> Fields:
    layout, cloud, source = old["layout"], old["cloud"], old["source"]
    lineage, states, orders = cloud["lineage"], layout["states"], old["orders"]
    variance = cloud["concentration"] + lineage["settled"] + lineage["current"] - 1 / len(cloud["log_weights"])
    record = {
        "form": "moving-particles",
        "unknowns": [
            {
                "name": name,
                "states": states.get(name),
                "whole": name in layout["counts"],
                "moments": orders.get(name, 2),
            }
            for name in layout["names"]
        ],
        "n": old["asked"],
        "random": {"key": str(old["key"]), "counter": old["counter"]},
        "points": cloud["rows"],
        "log_weights": cloud["log_weights"],
        "ancestors": lineage["founders"],
        "ess": lineage["independent"],
        "collapsed": lineage["collapsed"],
        "log_evidence": math.nan if old["improper"] else cloud["log_evidence"],
        "error": math.sqrt(max(variance, 0)),
        "warning": old["doubt"],
        "seen": old["seen"],
    }
    if source is None:
        return record
    if move := source["opening"]:
        move = {
            "transitions": [*move["transitions"].items()],
            "given": [("dt", move["dt"]), *move["covariates"].items()],
        }
    drawn = {"priors": [*source["priors"].items()], "proposal": source["proposal"] and [*source["proposal"].items()]}
    return record | drawn | {"form": "still-particles", "first_move": move, "observations": source["history"]}
