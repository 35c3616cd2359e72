"""A scenario, read and checked as far as it can be without its data."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from seqbayes.dist import Distribution
from seqbayes.errors import ScenarioError, shorten
from seqbayes.expr import Expr
from seqbayes.plots.text import Glossary
from seqbayes.report.stamp import Stamp
from seqbayes.scenario import schema
from seqbayes.scenario.columns import Use
from seqbayes.scenario.labels import read_labels
from seqbayes.scenario.model import Model, read_models, read_row_expression, refuse_stray_overrides
from seqbayes.scenario.reports import Alert, Report, read_reports
from seqbayes.scenario.rows import Source


@attrs.frozen(eq=False)
class Plan:
    file: Stamp | None
    """None if it came from Python."""
    text: str
    tables: dict[str, Any]
    """As written. The document has them checked, and their defaults filled in."""
    document: schema.Document
    title: str
    source: Source
    models: tuple[Model, ...]
    reports: list[Report]
    alerts: list[Alert]
    labels: Glossary
    method: schema.Method

    @classmethod
    def read(cls, path: Path, name: str) -> "Plan":
        """`name` is what messages call the file."""
        file, text = Stamp.of(path), schema.read_text(path)
        return cls._of(schema.read_tables(text, name), name, path, file, text)

    @classmethod
    def from_dict(cls, mapping: Mapping[str, Any], name: str) -> "Plan":
        """Its files are in the working folder, and its text is JSON."""
        if not isinstance(mapping, Mapping):
            raise ScenarioError(f"{name} is {shorten(repr(mapping))}. Give a dict; for a file, use Scenario.load.")
        try:
            tables = _as_toml_gives(mapping)
        except RecursionError:
            raise ScenarioError(f"{name} contains itself, or is nested too deeply. Give plain tables.") from None
        text = json.dumps(tables, indent=2, ensure_ascii=False, default=str)
        return cls._of(tables, name, Path("Scenario"), None, text)

    @classmethod
    def _of(cls, tables: dict[str, Any], name: str, path: Path, file: Stamp | None, text: str) -> "Plan":
        document = schema.as_document(tables, name)
        data, uses = document.data, dict[str, Use]()
        _check_data(data, name)
        models = read_models(document, name, uses)
        reports, alerts = read_reports(document, models)
        where = None if data.where is None else read_row_expression(models[0].reader, data.where, "data.where")
        refuse_stray_overrides(document, models)
        unknowns = frozenset(unknown for model in models for unknown in model.priors)
        others = frozenset([*document.report, *(let for model in models for let in model.reader.lets)])
        numerals = {text: place for model in models for text, place in model.reader.numerals.items()}
        moves = any(model.predicts for model in models)
        source = Source(name, path.parent, data, uses, where, unknowns, others, numerals, moves)
        title, labels = document.title or path.stem, read_labels(document, models, source)
        return cls(file, text, tables, document, title, source, models, reports, alerts, labels, document.belief)

    @property
    def shared(self) -> tuple[str, ...]:
        return self.models[0].shared

    @property
    def all_reports(self) -> list[Report]:
        """The reports, and then the conditions of the alerts."""
        return [*self.reports, *(part for alert in self.alerts for part in (alert.when, alert.clear) if part)]

    def queried(self, model: str) -> list[Expr | Distribution]:
        """What the reports and the alerts ask one model about."""
        queries = (query for report in self.all_reports for query in report.queries.values())
        targets = (target for query in queries for name, target in query.targets if name == model)
        return [each for t in targets for each in ([t.distribution] if t.distribution else t.quantities)]

    @property
    def has_queries(self) -> bool:
        return any(report.queries for report in self.all_reports)

    def inputs(self, data: str | Path | None = None) -> list[Path]:
        """The files that a run reads or that the scenario names, which no output may replace."""
        named = [self.source.folder / name for name in (self.source.data.path, self.source.data.join) if name]
        return [*([self.file.path] if self.file else []), *named, *([Path(data)] if data else [])]

    def stamps(self, data: Any = None) -> list[Stamp]:
        """Of the scenario's file, and of those that a run on this data is about to read."""
        own = self.source.data
        paths = [Path(data)] if isinstance(data, str | os.PathLike) else []
        paths += [self.source.folder / name for name in (own.path if data is None else None, own.join) if name]
        return [*filter(None, [self.file]), *map(Stamp.of, paths)]


def _as_toml_gives(value: Any) -> Any:
    """A copy in plain types, so that a dict and its file are one model to a state, and later edits change nothing."""
    if isinstance(value, np.ndarray | np.generic):
        value = (value.astype("datetime64[us]") if value.dtype.kind == "M" else value).tolist()
    if isinstance(value, Mapping):
        return {str(key): _as_toml_gives(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_toml_gives, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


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
