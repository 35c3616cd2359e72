"""A belief as versioned JSON: a record, which every later release reads, and a cache for the code that wrote it."""

import contextlib
import hashlib
import json
from typing import Any

from seqbayes.beliefs.belief import Belief, belief_of, checksum_of, filter_of, require_belief
from seqbayes.beliefs.numerical import GaussianGrid
from seqbayes.errors import DataError, SeqbayesError, shorten
from seqbayes.filters.protocol import Filter
from seqbayes.saving.cache import read_cache, stamp, write_cache
from seqbayes.saving.format1 import read_format_1
from seqbayes.saving.records import from_plain, to_plain

FORMAT, VERSION = "seqbayes belief", 2
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError, SeqbayesError)
"""What reading text that is not as it was written can raise."""

_canonical = json.JSONEncoder(allow_nan=False, sort_keys=True, separators=(",", ":"), check_circular=False).encode


def dumps(belief: Belief) -> str:
    """A belief as JSON, random state included.

    >>> from seqbayes import Beta
    >>> loads(dumps(Beta(2, 6))).mean()
    0.25
    """
    held = filter_of(require_belief(belief, "what is saved"))
    shorthand = {"shorthand": True} if isinstance(belief, GaussianGrid) else {}
    record = _canonical(to_plain(held) | {"seen": str(checksum_of(belief))} | shorthand)
    head = {"format": FORMAT, "version": VERSION, "kind": held.kind, "checksum": (checksum := _checksum(record))}
    text = f'{json.dumps(head, separators=(",", ":"))[:-1]},"record":{record}'
    if held.batch() is not None:  # the record of an exact filter is all there is to it
        return text + "}"
    objects = write_cache(held, fold=False)
    cache = {"stamp": stamp(), "checksum": _checksum(checksum + objects), "objects": objects}
    return f'{text},"cache":{_canonical(cache)}}}'


def loads(text: str | bytes) -> Belief:
    """The belief that `dumps` wrote. The text is only ever data: nothing in it is imported or run."""
    document = _read_document(text)
    try:
        if document["version"] == 1:
            _verify(objects := json.loads(text)["objects"], document["checksum"])
            record = read_format_1(objects)
            held = from_plain(record)
        elif document["version"] == VERSION:
            _verify(record := document["record"], document["checksum"])
            held = _cached(document) or from_plain(record)
        else:
            raise ValueError("it has no known version")
        if not isinstance(held, Filter):
            raise TypeError("it holds no belief")
        return belief_of(held, int(record["seen"]), GaussianGrid if record.get("shorthand") else None)
    except _MALFORMED as error:
        raise DataError(f"the saved belief is damaged ({shorten(error, 100)}). Load an unedited copy.") from None


def _read_document(text: str | bytes) -> dict[str, Any]:
    remedy = "Give the whole text that sb.dumps returned."
    try:
        document = json.loads(text, parse_int=float)  # another program may have written 2.0 as 2
    except (ValueError, TypeError, RecursionError) as error:
        raise DataError(f"the saved belief is not JSON ({shorten(error, 100)}). {remedy}") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise DataError(f"{shorten(repr(text))} is not a saved belief. {remedy}")
    if isinstance(version := document.get("version"), float) and version > VERSION:
        raise DataError(f"the belief was saved in format {version:g}, which is newer than {VERSION}. Upgrade seqbayes.")
    return document


def _cached(document: dict[str, Any]) -> Filter | None:
    """None unless the cache is whole, of this record and by this code. Nothing is lost without it."""
    with contextlib.suppress(*_MALFORMED):
        cache = document["cache"]
        if cache["stamp"] == stamp() and cache["checksum"] == _checksum(document["checksum"] + cache["objects"]):
            return read_cache(cache["objects"])
    return None


def _verify(content: Any, checksum: Any) -> None:
    if _checksum(_canonical(content)) != checksum:
        raise ValueError("it does not match its checksum")


def _checksum(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
