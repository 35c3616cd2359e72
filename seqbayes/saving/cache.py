"""The cache of a saved belief: a filter's objects as they are, for the very code that wrote them.

They become a list in which each object appears once, after its parts, and is referred to by its position. What JSON
has no spelling for (a tuple aside, which is a JSON list) is an object with one key that says what it is.
"""

import base64
import functools
import hashlib
import json
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from seqbayes.arrays import Array
from seqbayes.errors import ModelError
from seqbayes.filters.protocol import Filter
from seqbayes.likelihoods import LogLikelihood
from seqbayes.likelihoods.history import History
from seqbayes.saving.records import from_scipy_recipe, scipy_recipe, unsaveable

_DATA_FOLDERS = tuple(
    f"seqbayes.{each}." for each in ("filters", "transitions", "dist", "likelihoods", "expr", "numerics")
)


@functools.cache
def stamp() -> str:
    """A checksum of the package's source. Any change to the code changes it, so no field of a class is a format."""
    digest = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes().replace(b"\r\n", b"\n"))  # a clone on Windows is the same code
    return digest.hexdigest()


def write_cache(held: Filter, *, fold: bool) -> str:
    """`fold` merges each history first, which is shorter but may change the rounding."""
    writer = _Writer(fold)
    writer.value(held)
    return json.dumps(writer.objects, allow_nan=False, separators=(",", ":"), check_circular=False)


def read_cache(text: str) -> Filter:
    if not isinstance(held := read_objects(json.loads(text), _instance), Filter):
        raise TypeError("its cache holds no filter")
    return held


def read_objects(objects: list[Any], make: Callable[[str, dict[str, Any]], Any]) -> Any:
    """The last object, with each made from its tag and its fields. Malformed input raises one of Python's own errors.

    Format 1 was such a list too, so this must go on reading what it does.
    """
    made: list[Any] = []
    for entry in objects:
        ((tag, content),) = entry.items()
        if tag == "array":
            made.append(_read_array(**content))
        else:
            made.append(make(tag, {name: _read_value(value, made) for name, value in content.items()}))
    return made[-1]


@functools.cache
def _fields(kind: type) -> tuple[str, ...] | None:
    """None unless it is one of the package's own classes of plain data, which are all that text can build."""
    if not (attrs.has(kind) and kind.__module__.startswith(_DATA_FOLDERS)):
        return None
    return tuple(field.name for field in attrs.fields(kind) if field.init)


class _Writer:
    def __init__(self, fold: bool) -> None:
        self.fold = fold
        self.objects: list[Any] = []
        self.written: dict[int, tuple[int, object]] = {}  # holding the object keeps its id from being used again

    def value(self, value: Any) -> Any:
        kind: type = type(value)
        if kind is np.ndarray or (_fields(kind) is not None and kind is not LogLikelihood):
            return {"ref": self.position(value)}
        match value:
            case np.number() | np.bool_():
                return {"scalar": [value.dtype.name, self.value(value.item())]}
            case None | int() | str():
                return value
            case float():
                return value if math.isfinite(value) else {"float": str(value)}
            case tuple() if kind is tuple:
                return [self.value(each) for each in value]
            case list():
                return {"list": [self.value(each) for each in value]}
            case dict():
                return {"dict": [[self.value(key), self.value(each)] for key, each in value.items()]}
        if kind.__module__.startswith("scipy.") and hasattr(value, "dist"):
            return {"scipy": self.value(scipy_recipe(value))}
        raise unsaveable(value)

    def position(self, value: Any) -> int:
        if id(value) not in self.written:
            source: Any = self.flattened(value) if isinstance(value, History) else value
            if isinstance(source, np.ndarray):
                entry = {"array": _write_array(source)}
            else:
                kind: type = type(source)
                fields = {name: self.field(source, name) for name in _fields(kind) or ()}
                entry = {f"{kind.__module__}:{kind.__name__}": fields}
            self.written[id(value)] = len(self.objects), value
            self.objects.append(entry)
        return self.written[id(value)][0]

    def field(self, source: Any, name: str) -> Any:
        """One that the filter can do without is left at its default, if it has no form as text."""
        try:
            return self.value(getattr(source, name))
        except ModelError:
            if not (field := attrs.fields_dict(type(source))[name]).metadata.get("dispensable"):
                raise
            return self.value(field.default)

    def flattened(self, history: History) -> History:
        """The history, with no long chain of links left to recurse down."""
        if self.fold:
            return history.folded()
        links, link = [], history.earlier
        while link is not None and id(link) not in self.written:
            links.append(link)
            link = link.earlier
        for link in reversed(links):
            self.position(link)
        return history


def _instance(tag: str, values: dict[str, Any]) -> Any:
    module, name = tag.split(":")
    kind = vars(sys.modules[module])[name]  # nothing is imported
    if _fields(kind) != tuple(values):
        raise TypeError(f"its cache holds a {tag}")
    if not hasattr(kind, "__attrs_init__"):
        return kind(**values)
    # Its constructor was written by hand, and takes something else than its fields: a table, say.
    new = object.__new__(kind)
    new.__attrs_init__(**values)
    return new


def _read_value(value: Any, made: list[Any]) -> Any:
    if isinstance(value, list):
        return tuple(_read_value(each, made) for each in value)
    if not isinstance(value, dict):
        return value
    ((tag, content),) = value.items()
    if tag == "ref":
        return made[content]
    return _READERS[tag](_read_value(content, made))


def _plain_type(name: str) -> np.dtype[Any]:
    if (kind := np.dtype(name)).kind not in "biuf":
        raise TypeError(f"an array of {name}")
    return kind.newbyteorder("<")


def _write_array(array: Array) -> dict[str, Any]:
    # The layout in memory decides the order of a sum, and so its rounding; compiled kernels are cached by both flags.
    order: Any = "F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C"
    content = array.astype(_plain_type(array.dtype.name), copy=False).tobytes(order)
    about = {"type": array.dtype.name, "shape": array.shape, "order": order, "writable": array.flags.writeable}
    return about | {"data": base64.b64encode(content).decode()}


def _read_array(type: str, shape: list[int], order: Any, writable: bool, data: str) -> Array:
    array = np.frombuffer(base64.b64decode(data), _plain_type(type)).astype(type).reshape(shape, order=order)
    array.flags.writeable = writable
    return array


_READERS: dict[str, Any] = {
    "int": int,
    "float": float,
    "list": list,
    "dict": dict,
    "scalar": lambda pair: _plain_type(pair[0]).type(pair[1]),
    "scipy": from_scipy_recipe,
}
