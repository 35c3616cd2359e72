import pytest
from hypothesis import HealthCheck, settings

import seqbayes as sb
from seqbayes.kernels.compiler import Kernel

# Seeded and quick by default. `pytest --hypothesis-profile thorough` searches harder, at random.
common = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", derandomize=True, max_examples=25, **common)
settings.register_profile("thorough", derandomize=False, max_examples=500, **common)
settings.load_profile("quick")


@pytest.fixture
def scenario(tmp_path):
    """Load a scenario from its text. Keyword arguments become CSV files beside it: `data` is data.csv."""

    def load(text, **files):
        for name, content in files.items():
            (tmp_path / f"{name}.csv").write_text(content, encoding="utf-8")
        (tmp_path / "model.toml").write_text(text, encoding="utf-8")
        return sb.Scenario.load(tmp_path / "model.toml")

    return load


@pytest.fixture
def play(scenario, tmp_path):
    """Run a scenario's text on CSV text, and give the timeline's table."""

    def run(text, data, *, latest=False, smooth=False, **files):
        return scenario(text, data=data, **files).run(tmp_path / "data.csv", latest=latest, smooth=smooth).table

    return run


@pytest.fixture(params=["plain", "compiled"])
def either_way(request, monkeypatch):
    """Run the test with every kernel as plain Python, and again with every kernel compiled."""
    monkeypatch.setattr(Kernel, "choose", lambda kernel, *_: getattr(kernel, request.param))
