"""The keys of a scenario file, and their types. Nothing here knows what they mean."""

import datetime
import math
import re
import tomllib
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NewType

import attrs
import cattrs
from cattrs.cols import list_structure_factory
from cattrs.gen import make_mapping_structure_fn

from seqbayes.errors import ScenarioError, shorten, suggest
from seqbayes.filters.planner import Asked
from seqbayes.tables.header import folded
from seqbayes.tables.options import joint_name
from seqbayes.tables.text import encoding_of, file_blocks

MAX_BYTES = 5_000_000
MAX_ENTRIES = 1000  # of any one kind: names, unknowns, blocks, reports, alerts or models

Formula = NewType("Formula", str)
"""An expression. A bare number will do."""
Names = NewType("Names", tuple[str, ...])
"""A list of texts. A single one will do."""
Moment = NewType("Moment", object)
"""A number, or a `datetime` in UTC."""
Sheet = NewType("Sheet", str)
"""A title. A number counts from 1."""


class Time(str):
    """The name of the time's column. If it is spread over several, they are its `parts`."""

    parts: tuple[str, ...]


@attrs.frozen
class Unpivot:
    names: str
    values: str
    columns: Names | None = None

    def __attrs_post_init__(self) -> None:
        if len({folded(self.names), folded(self.values)} - {""}) < 2:
            raise TypeError('each new column needs a name of its own, as in { names = "year", values = "rating" }.')
        if self.columns == ():
            raise TypeError("columns is empty. List the headers, or leave it out.")


@attrs.frozen
class Data:
    path: str | None = None
    rows: list[dict[str, Any]] | None = None
    time: Time | None = None
    unit: Literal["second", "minute", "hour", "day", "week", "month", "year"] = "day"
    start: Moment | None = None
    where: Formula | None = None
    key: Names = Names(())
    join: str | None = None
    id: str | None = None
    missing: Names = Names(())
    on_bad: Literal["stop", "skip"] = "stop"
    sheet: Sheet | None = None
    encoding: str | None = None
    decimal: Literal[".", ","] | None = None
    date_format: str | None = None
    unpivot: Unpivot | None = None

    @property
    def naming(self) -> tuple[str, ...]:
        """The columns that name things, and so are text however they are spelt."""
        return self.key if self.id is None else (*self.key, self.id)


@attrs.frozen
class Update:
    value: Formula
    dist: Formula
    when: Formula | None = None
    count: Formula | None = None


@attrs.frozen
class Alert:
    name: str
    when: Formula
    clear: Formula | None = None


@attrs.frozen
class Rival:
    weight: float = 1.0
    let: dict[str, Any] = attrs.field(factory=dict)
    prior: dict[str, Formula] = attrs.field(factory=dict)
    predict: list[dict[str, Formula]] | None = None
    update: list[Update] | None = None


@attrs.frozen
class Method:
    kind: Asked = "auto"
    particles: int = 4000
    seed: int = 0


@attrs.frozen
class Document:
    title: str | None = None
    data: Data = Data()
    let: dict[str, Any] = attrs.field(factory=dict)
    shared: dict[str, Formula] = attrs.field(factory=dict)
    prior: dict[str, Formula] = attrs.field(factory=dict)
    predict: list[dict[str, Formula]] = attrs.field(factory=list)
    update: list[Update] = attrs.field(factory=list)
    report: dict[str, Formula] = attrs.field(factory=dict)
    alert: list[Alert] = attrs.field(factory=list)
    model: dict[str, Rival] = attrs.field(factory=dict)
    belief: Method = Method()
    labels: dict[str, str] = attrs.field(factory=dict)


def read_text(path: Path) -> str:
    if path.suffix.lower() in (".csv", ".tsv", ".xlsx", ".xls", ".parquet", ".jsonl"):
        raise ScenarioError(
            f"{path} is data, but a scenario is needed: a TOML file with the model, which names its data. "
            "To start from an example, see: seqbayes list, and seqbayes new."
        )
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ScenarioError(f"{path} cannot be read: {error.strerror}. Check the path.") from None
    if len(content) > MAX_BYTES:
        raise ScenarioError(f"{path} is over the limit of {MAX_BYTES:,} bytes. Keep data in a file of its own.")
    if (encoding := encoding_of(content)) is None:
        raise ScenarioError(f"{path} is not text. Save the scenario as UTF-8.")
    return "".join(file_blocks(content, str(path), encoding))


def read_tables(text: str, name: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise ScenarioError(f"{name} is not valid TOML: {shorten(error, 200)}. {_remedy(text, str(error))}") from None


def as_document(tables: Any, name: str) -> Document:
    try:
        return _converter.structure(tables, Document)
    except cattrs.BaseValidationError as errors:
        raise ScenarioError(f"{name}{_first_complaint(errors)}") from None


def _remedy(text: str, fault: str) -> str:
    """What to do about a fault in the TOML, going by the line that it names."""
    at = re.search(r"at line (\d+)", fault)
    line = text.split("\n")[int(at[1]) - 1].strip() if at else ""
    if "\\" in line:
        remedy = "Write a path with /, or in single quotes."
    elif re.search("[\u2018\u2019\u201c\u201d\u201e]", line):
        remedy = 'Use straight quotes (").'
    elif re.search(r'''= *"[^"]*[ (=\[{]"\w.*"''', line):
        remedy = "Inside double quotes, put text in single ones, as in \"flag == 'ND'\"."
    elif re.search("twice|overwrite|[Dd]uplicate", fault):
        remedy = "Give each key and each [table] once; blocks that repeat take double brackets, as [[update]] does."
    else:
        remedy = "Put expressions and text in quotes."
    return f"The line is: {shorten(line)}. {remedy}" if line else remedy


def _first_complaint(error: BaseException, key: str = "") -> str:
    """Follow cattrs' notes down to the first fault. An unknown key comes first, as it explains a missing one."""
    if isinstance(error, BaseExceptionGroup):
        inner = min(error.exceptions, key=lambda each: not isinstance(each, cattrs.ForbiddenExtraKeysError))
        for note in getattr(inner, "__notes__", ()):
            part = note.name if isinstance(note, cattrs.AttributeValidationNote) else getattr(note, "index", "")
            key = f"{key}[{part + 1}]" if isinstance(part, int) else f"{key}.{part}".lstrip(".")
        return _first_complaint(inner, key)
    if isinstance(error, cattrs.ForbiddenExtraKeysError):
        stray = min(error.extra_fields)
        complaint = f'there is no key "{shorten(stray)}". {suggest(stray, attrs.fields_dict(error.cl))}'
    else:
        complaint = "this key is missing. Add it." if isinstance(error, KeyError) else str(error)
    return f", {shorten(key, 100)}: {complaint}" if key else f": {complaint}"


def _require(value: Any, kinds: Any, wanted: str) -> Any:
    if not isinstance(value, kinds) or isinstance(value, bool):
        raise TypeError(f"{shorten(repr(value))} is not {wanted}. Correct it.")
    return value


def _choice(value: Any, kind: Any) -> Any:
    choices = typing.get_args(kind)
    spelt = str(value).strip().lower().removesuffix("s")
    if spelt not in choices:
        raise TypeError(f'"{shorten(value)}" is not one of {", ".join(map(repr, choices))}. Choose one of those.')
    return spelt


def _moment(value: Any, _: Any) -> float | datetime.datetime:
    wanted = "a number or a date such as 2024-01-31"
    if isinstance(value, str) and re.fullmatch(r"\d{4}-\d\d", value):
        value += "-01"
    elif not isinstance(value, str | datetime.date) and math.isfinite(_require(value, int | float, wanted)):
        return float(value)
    try:
        moment = datetime.datetime.fromisoformat(str(value))
    except ValueError:
        raise TypeError(f'"{shorten(value)}" is not {wanted}. Correct it.') from None
    return moment.astimezone(datetime.UTC).replace(tzinfo=None) if moment.tzinfo else moment


def _whole(value: Any, _: Any) -> Any:
    """TOML takes 1e5 for a float."""
    return int(value) if isinstance(value, float) and value.is_integer() else _require(value, int, "a whole number")


def _names(value: Any, _: Any) -> tuple[str, ...]:
    listed = value if isinstance(value, list) else [value]
    return tuple(str(_require(each, str | int | float, "text in quotes")) for each in listed)


def _time(value: Any, _: Any) -> Time:
    parts = tuple(_require(each, str, "text in quotes") for each in (value if isinstance(value, list) else [value]))
    if not 0 < len(parts) <= 6 or len(set(parts)) < len(parts):
        raise TypeError("list a date and a time of day; or year, month, day, and any of hour, minute and second.")
    time = Time(joint_name(parts))
    time.parts = parts
    return time


def _checked(kinds: type, wanted: str, make_hook: Any) -> Any:
    """Wrap cattrs' own hook for a container, which would take any iterable, in a check of the TOML type."""

    def factory(kind: Any) -> Any:
        hook = make_hook(kind)

        def structure(value: Any, _: Any) -> Any:
            if len(_require(value, kinds, wanted)) > MAX_ENTRIES and "Any" not in str(kind):
                raise TypeError(f"there are {len(value):,} entries; the limit is {MAX_ENTRIES:,}. Use fewer.")
            return hook(value, kind)

        return structure

    return factory


def _made_of(origin: object) -> Callable[[object], bool]:
    return lambda kind: typing.get_origin(kind) is origin


def _make_converter() -> cattrs.Converter:
    converter = cattrs.Converter(forbid_extra_keys=True)
    hooks: dict[Any, Any] = {
        str: lambda value, _: _require(value, str, "text in quotes"),
        int: _whole,
        Sheet: lambda value, _: _require(value, str | int, "a title in quotes, or a number"),
        float: lambda value, _: float(_require(value, int | float, "a number")),
        Formula: lambda value, _: str(_require(value, str | int | float, "an expression in quotes")),
        Names: _names,
        Time: _time,
        Moment: _moment,
    }
    for kind, hook in hooks.items():
        converter.register_structure_hook(kind, hook)
    converter.register_structure_hook_func(_made_of(Literal), _choice)
    table = "a table under single brackets, such as [data]"
    blocks = "a list of tables under double brackets, such as [[update]]"
    lists = _checked(list, blocks, lambda kind: list_structure_factory(kind, converter))
    # The converter's own maker registers what it makes, so a second table of the same type would go unchecked.
    mappings = _checked(dict, table, lambda kind: make_mapping_structure_fn(kind, converter))
    converter.register_structure_hook_factory(attrs.has, _checked(dict, table, converter.gen_structure_attrs_fromdict))
    converter.register_structure_hook_factory(_made_of(dict), mappings)
    converter.register_structure_hook_factory(_made_of(list), lists)
    return converter


_converter = _make_converter()
