"""Objects of the catalogue's classes to strict JSON, and back, bit for bit.

They become a list in which each object appears once, after its parts, and is referred to by its position. What JSON
has no spelling for (a tuple aside, which is a JSON list) is an object with one key that says what it is.
"""

import base64
import functools
import math
from typing import Any

import attrs
import numpy as np

from seqbayes.arrays import Array
from seqbayes.errors import ModelError
from seqbayes.likelihoods import LogLikelihood
from seqbayes.likelihoods.history import History
from seqbayes.saving.catalogue import CLASSES, TAGS

_EXACT_INTEGERS = 2**53  # past this, other programs' JSON readers round


def encode(root: object, *, fold: bool) -> list[Any]:
    """The root comes last. `fold` merges each history first, which is shorter but may change the rounding."""
    writer = _Writer(fold)
    writer.value(root)
    return writer.objects


def decode(objects: list[Any]) -> Any:
    """The root. Malformed input raises one of Python's own errors."""
    made: list[Any] = []
    for entry in objects:
        ((tag, content),) = entry.items()
        made.append(_read_array(**content) if tag == "array" else _read_object(CLASSES[tag], content, made))
    return made[-1]


@functools.cache
def _fields(kind: type) -> dict[str, str]:
    """Each stored field's name in the text, and in the class."""
    return {field.name.lstrip("_"): field.name for field in attrs.fields(kind) if field.init}


class _Writer:
    def __init__(self, fold: bool) -> None:
        self.fold = fold
        self.objects: list[Any] = []
        self.written: dict[int, tuple[int, object]] = {}  # holding the object keeps its id from being used again

    def value(self, value: Any) -> Any:
        kind = type(value)
        if kind in TAGS or kind is np.ndarray:
            return {"ref": self.position(value)}
        match value:
            case np.number() | np.bool_():
                return {"scalar": [value.dtype.name, self.value(value.item())]}
            case None | bool() | str():
                return value
            case int():
                return int(value) if abs(value) < _EXACT_INTEGERS else {"int": str(value)}
            case float():
                return value if math.isfinite(value) else {"float": str(value)}
            case tuple() if kind is tuple:
                return [self.value(each) for each in value]
            case list():
                return {"list": [self.value(each) for each in value]}
            case dict():
                return {"dict": [[self.value(key), self.value(each)] for key, each in value.items()]}
            case LogLikelihood():
                raise ModelError(
                    "this belief cannot be saved: it holds the Python function of a LogLikelihood, which it must be "
                    "able to call again, and text cannot hold a function. Write the likelihood as "
                    "distribution.observe(...), or pickle the belief."
                )
        if kind.__module__.startswith("scipy.") and hasattr(value, "dist"):
            return {"scipy": self.value(_scipy_recipe(value))}
        raise ModelError(f"this belief cannot be saved: it holds a {kind.__name__}, which has no form as text.")

    def position(self, value: Any) -> int:
        if id(value) not in self.written:
            source: Any = self.flattened(value) if isinstance(value, History) else value
            if isinstance(source, np.ndarray):
                entry = {"array": _write_array(source)}
            else:
                kind: type = type(source)
                entry = {TAGS[kind]: {name: self.value(getattr(source, own)) for name, own in _fields(kind).items()}}
            self.written[id(value)] = len(self.objects), value
            self.objects.append(entry)
        return self.written[id(value)][0]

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


def _read_object(kind: type, content: dict[str, Any], made: list[Any]) -> Any:
    if content.keys() != (fields := _fields(kind)).keys():
        raise KeyError(*sorted(content.keys() ^ fields.keys()))
    values = {name: _read_value(value, made) for name, value in content.items()}
    if not hasattr(kind, "__attrs_init__"):
        return kind(**values)
    # Its constructor was written by hand, and takes something else than its fields: a prior, say.
    new: Any = object.__new__(kind)
    for name, own in fields.items():
        object.__setattr__(new, own, values[name])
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


def _scipy_recipe(frozen: Any) -> tuple[Any, ...]:
    from scipy import stats

    name = frozen.dist.name
    if type(getattr(stats, name, None)) is not type(frozen.dist):
        raise ModelError(
            "this belief cannot be saved: from_scipy was given a family that is not one of those named in scipy.stats, "
            "so it is Python code, which text cannot hold. Use a named family, or pickle the belief."
        )
    return name, frozen.args, frozen.kwds


def _from_scipy_recipe(recipe: tuple[Any, ...]) -> Any:
    from scipy import stats

    name, arguments, keywords = recipe
    families = {
        key: each for key, each in vars(stats).items() if isinstance(each, stats.rv_continuous | stats.rv_discrete)
    }
    return families[name](*arguments, **keywords)


_READERS: dict[str, Any] = {
    "int": int,
    "float": float,
    "list": list,
    "dict": dict,
    "scalar": lambda pair: _plain_type(pair[0]).type(pair[1]),
    "scipy": _from_scipy_recipe,
}
