import polars as pl
import pytest

import seqbayes as sb
from seqbayes.filters.pooled.pool import Pool


@pytest.fixture
def pooled():
    """Run a fleet whose keys are in column `k`, and whose own unknown is `x`. An update may be given as its `dist`."""

    def run(shared, prior, update, columns, *, move=None, report=(), kind="auto", on_bad="stop", **options):
        scenario = {
            "data": {"key": "k", "on_bad": on_bad} | ({"time": "t"} if "t" in columns else {}),
            "belief": {"kind": kind},
            "shared": shared,
            "prior": {"x": prior},
            "predict": [{"x": move}] if isinstance(move, str) else move or [],
            "update": [{"value": "y", "dist": update}] if isinstance(update, str) else update,
            "report": dict(report),
        }
        return sb.Scenario.from_dict(scenario).run(pl.DataFrame(columns, strict=False), **options).table

    return run


@pytest.fixture
def alone(monkeypatch):
    """The keys that no rule answered for, and that became nested filters."""
    keys, member = set(), Pool.member
    monkeypatch.setattr(Pool, "member", lambda pool, key, **more: keys.add(key) or member(pool, key, **more))
    return keys
