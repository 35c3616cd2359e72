"""Scenario files, from Python: the user's own, and those that ship with seqbayes as NAME.toml beside their data."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs

from seqbayes.errors import ScenarioError, suggest
from seqbayes.hangs import refuse_broken_fork
from seqbayes.inference.timeline import Timeline, announce

if TYPE_CHECKING:
    from seqbayes.scenario.plan import Plan

# A wheel holds them inside the package; a checkout, at its top.
FOLDERS = (Path(__file__).parent / "bundled", Path(__file__).parents[2] / "scenarios")


@attrs.frozen(eq=False, repr=False)
class Scenario:
    """A model, and how to read its data, from a TOML file or a dict.

    >>> round(Scenario.load("nile").run().final.log_evidence, 4)
    -641.5856
    """

    _plan: "Plan"

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Scenario":
        """Read and check a scenario file, or a bundled scenario by its name."""
        from seqbayes.scenario.plan import Plan  # it loads polars, which `import seqbayes` must not

        return cls(Plan.read(find(Path(path)), os.fspath(path)))

    @classmethod
    def from_dict(cls, mapping: Mapping[str, Any]) -> "Scenario":
        """Check a scenario that has the structure of the TOML file. Its paths are relative to the working folder.

        >>> coin = {"prior": {"p": "Beta(a=1, b=1)"}, "update": [{"value": "heads", "dist": "Bernoulli(p=p)"}]}
        >>> Scenario.from_dict(coin).run([{"heads": 1}, {"heads": 1}]).final.mean()
        0.75
        """
        from seqbayes.scenario.plan import Plan

        return cls(Plan.from_dict(mapping, "the scenario"))

    def run(
        self,
        data: Any = None,
        *,
        latest: bool = False,
        smooth: bool = False,
        forecast: int = 0,
        every: float = 1,
        progress: bool = False,
    ) -> Timeline:
        """Run the scenario's own data, or else a path or a data frame. `latest` keeps only each key's last row.

        `forecast` adds that many rows with no data after each key's last, `every` apart.
        """
        from seqbayes.scenario.execution import Job
        from seqbayes.scenario.outlook import horizon_of
        from seqbayes.scenario.page import describe_run

        refuse_broken_fork()
        horizon = horizon_of(self._plan, forecast, every)
        source, stamps = self._plan.source, self._plan.stamps(data)
        job = Job.prepare(self._plan, source.arrange(source.read(data)), horizon=horizon)
        timeline = job.run(latest=latest, smooth=smooth, progress=progress)
        announce(timeline.table)
        return attrs.evolve(timeline, run=describe_run(job, timeline.table, stamps))

    def __repr__(self) -> str:
        return f"Scenario({self._plan.title!r})"


def plan_of(scenario: Scenario | str | os.PathLike[str]) -> "Plan":
    """What a scenario holds, for the rest of the package."""
    loaded = scenario if isinstance(scenario, Scenario) else Scenario.load(scenario)
    return loaded._plan  # noqa: SLF001 (in its own module)


def bundled() -> dict[str, Path]:
    folder = next(folder for folder in FOLDERS if folder.is_dir())
    return {path.stem: path for path in sorted(folder.glob("*.toml"), key=lambda path: path.stem)}


def find(scenario: str | Path) -> Path:
    """A file, or failing that the bundled scenario of that name."""
    path = Path(scenario)
    if path.exists() and not path.is_dir():
        return path
    names = bundled()
    if str(scenario) in names:
        return names[str(scenario)]
    hint = "Check the path." if path.suffix or len(path.parts) > 1 else suggest(scenario, names)
    raise ScenarioError(f'"{scenario}" is neither a file nor a bundled scenario. {hint}')
