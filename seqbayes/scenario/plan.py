"""A scenario file, read and checked as far as it can be without its data."""

from pathlib import Path

import attrs

from seqbayes.errors import ScenarioError
from seqbayes.scenario import schema
from seqbayes.scenario.columns import Use
from seqbayes.scenario.model import Model, read_models, read_row_expression, refuse_stray_overrides
from seqbayes.scenario.reports import Alert, Report, read_reports
from seqbayes.scenario.rows import Source


@attrs.frozen(eq=False)
class Plan:
    path: Path
    text: str
    title: str
    source: Source
    models: tuple[Model, ...]
    reports: list[Report]
    alerts: list[Alert]
    method: schema.Method

    @classmethod
    def read(cls, path: Path, name: str) -> "Plan":
        """`name` is what messages call the file."""
        text = schema.read_text(path)
        document = schema.read_document(text, name)
        data, uses = document.data, dict[str, Use]()
        _check_data(data, name)
        models = read_models(document, name, uses)
        reports, alerts = read_reports(document, models)
        where = None if data.where is None else read_row_expression(models[0].reader, data.where, "data.where")
        refuse_stray_overrides(document, models)
        unknowns = frozenset(unknown for model in models for unknown in model.priors)
        others = frozenset([*document.report, *(let for model in models for let in model.reader.lets)])
        numerals = {text: place for model in models for text, place in model.reader.numerals.items()}
        source = Source(name, path.parent, data, uses, where, unknowns, others, numerals)
        return cls(path, text, document.title or path.stem, source, models, reports, alerts, document.belief)

    @property
    def all_reports(self) -> list[Report]:
        """The reports, and then the conditions of the alerts."""
        return [*self.reports, *(part for alert in self.alerts for part in (alert.when, alert.clear) if part)]

    def inputs(self, data: str | Path | None = None) -> list[Path]:
        """The files that a run reads or that the scenario names, which no output may replace."""
        named = (self.source.data.path, self.source.data.join)
        return [self.path, *(self.path.parent / name for name in named if name), *([Path(data)] if data else [])]


def _check_data(data: schema.Data, file: str) -> None:
    if data.path is not None and data.rows is not None:
        raise ScenarioError(f"{file}, data: both path and rows are given. Keep one.")
    if data.join is not None and not data.key:
        raise ScenarioError(f"{file}, data.join: a join is looked up by the key. Add data.key.")
    if data.unit != "day" and data.time is None:
        raise ScenarioError(
            f"{file}, data.unit: without times, each row is one step. Add data.time, or remove the unit."
        )
    if data.start is not None and data.time is None:
        raise ScenarioError(f"{file}, data.start: a start needs times to count from it. Add data.time.")
