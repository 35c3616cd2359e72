"""The arguments that several commands share."""

import enum
from typing import TYPE_CHECKING, Annotated, Any

import attrs
import typer

from seqbayes.filters.planner import Asked
from seqbayes.scenario.scenario import plan_of

if TYPE_CHECKING:
    from seqbayes.scenario.plan import Plan

STANDARD_INPUT = "-"


class Format(enum.StrEnum):
    table = "table"
    csv = "csv"
    jsonl = "jsonl"


ScenarioName = Annotated[str, typer.Argument(metavar="SCENARIO", help="A TOML file, or a bundled scenario's name.")]
DataOption = Annotated[str | None, typer.Option(metavar="FILE", help="The data, in place of the scenario's own.")]
FormatOption = Annotated[Format | None, typer.Option("--format", case_sensitive=False, help="[default: table]")]
KindOption = Annotated[Asked | None, typer.Option(case_sensitive=False, help="The kind of belief.")]
ParticlesOption = Annotated[int | None, typer.Option(metavar="N", help="The number of particles.")]
SeedOption = Annotated[int | None, typer.Option(metavar="N", min=0, help="The seed of the particles.")]


def _gap(text: str) -> float:
    """A number or a fraction, since half an hour is no tidy number of days."""
    top, slash, bottom = str(text).partition("/")
    try:
        return float(top) / float(bottom if slash else 1)
    except (ValueError, ZeroDivisionError):
        raise typer.BadParameter(f'"{text}" is not a time. Give a number, or a fraction such as 1/48.') from None


EveryOption = Annotated[float, typer.Option(metavar="DT", parser=_gap, help="The time between those rows: 0.5, 1/48.")]


def load(scenario: str, kind: Asked | None = None, particles: int | None = None, seed: int | None = None) -> "Plan":
    """The scenario, with options in place of its `[belief]`."""
    plan = plan_of(scenario)
    given = {"kind": kind, "particles": particles, "seed": seed}
    changes: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
    return attrs.evolve(plan, method=attrs.evolve(plan.method, **changes))
