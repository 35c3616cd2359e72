"""Beliefs as text: versioned JSON, with a checksum, from which a belief goes on exactly as the original would."""

import hashlib
import json
from typing import Any

from seqbayes.beliefs.belief import Belief, require_belief
from seqbayes.errors import DataError, shorten

FORMAT, VERSION = "seqbayes belief", 1
_compact = json.JSONEncoder(allow_nan=False, sort_keys=True, separators=(",", ":"), check_circular=False).encode


def dumps(belief: Belief) -> str:
    """A belief as JSON, random state included.

    >>> from seqbayes import Beta
    >>> loads(dumps(Beta(2, 6))).mean()
    0.25
    """
    return write_belief(require_belief(belief, "what is saved"), fold=False)


def write_belief(belief: Belief, *, fold: bool) -> str:
    from seqbayes.saving.cache import encode

    objects = _compact(encode(belief, fold=fold))
    head = {"format": FORMAT, "version": VERSION, "kind": belief.kind, "checksum": _checksum(objects)}
    return f'{json.dumps(head, separators=(",", ":"))[:-1]},"objects":{objects}}}'


def loads(text: str | bytes) -> Belief:
    """The belief that `dumps` wrote. The text is only ever data: nothing in it is imported or run."""
    from seqbayes.saving.cache import decode

    document = _read_document(text)
    try:
        if document["version"] != VERSION or _checksum(_compact(document["objects"])) != document["checksum"]:
            raise ValueError("it does not match its checksum")
        if not isinstance(belief := decode(document["objects"]), Belief):
            raise TypeError("it holds no belief")
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
        raise DataError(f"the saved belief is damaged ({shorten(error, 100)}). Load an unedited copy.") from None
    return belief


def _read_document(text: str | bytes) -> dict[str, Any]:
    remedy = "Give the whole text that sb.dumps returned."
    try:
        document = json.loads(text)
    except (ValueError, TypeError, RecursionError) as error:
        raise DataError(f"the saved belief is not JSON ({shorten(error, 100)}). {remedy}") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise DataError(f"{shorten(repr(text))} is not a saved belief. {remedy}")
    if isinstance(version := document.get("version"), int) and version > VERSION:
        raise DataError(f"the belief was saved in format {version}, which is newer than {VERSION}. Upgrade seqbayes.")
    return document


def _checksum(objects: str) -> str:
    return hashlib.sha256(objects.encode()).hexdigest()
