"""Bytes to lines of text, for files and streams alike."""

import codecs
import io
import math
from collections.abc import Iterator
from typing import IO

from seqbayes.errors import DataError
from seqbayes.tables.archives import is_archive

_USUAL_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_BLOCK = 4_000_000  # Bytes cut up at once: the cells of unwanted columns live no longer than their block.


def encoding_of(content: bytes, stated: str | None = None) -> str | None:
    """The encoding of a whole file; or None if it is not text."""
    from charset_normalizer import from_bytes

    # The first of these that fits is taken: left to judge by looks, the library reads a short Western file as Chinese.
    encodings = [codecs.lookup(stated).name.removesuffix("-sig")] if stated else _USUAL_ENCODINGS
    match = from_bytes(
        content, steps=1, chunk_size=1, threshold=math.inf, cp_isolation=encodings, preemptive_behaviour=False
    ).best()
    return None if match is None or str(match).count("\0", 0, 20) > 1 else codecs.lookup(match.encoding).name


def file_blocks(content: bytes, name: str, encoding: str) -> Iterator[str]:
    """A file's text in blocks of whole lines, each ending in a line feed."""
    for block in text_blocks(io.BytesIO(content), name, encoding, _BLOCK):
        yield block if block.endswith("\n") else block + "\n"


def text_blocks(stream: IO[bytes], name: str, encoding: str, size: int, longest: float = math.inf) -> Iterator[str]:
    """The whole lines that each read completes, ending in line feeds; and at last any text that no line break ends."""
    # Undecodable bytes become lone surrogates, so that the lines before them are still handed on.
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)("surrogateescape"), translate=True)
    read = getattr(stream, "read1", stream.read)
    pending, line, more = "", 1, True
    while more:
        chunk, fault = read(size), None
        more = bool(chunk)
        if line == 1 and is_archive(chunk):
            raise DataError(f"{name} is an archive or a workbook, not text. Unpack it, or give it as a file.")
        try:
            pending += decoder.decode(chunk, final=not more)
            end = pending.rfind("\n") + 1
            pending[:end].encode()
        except UnicodeError as error:
            fault = f"the text is not {encoding}. Set data.encoding."
            end = pending.rfind("\n", 0, error.start) + 1 if isinstance(error, UnicodeEncodeError) else 0
        block, pending = pending[:end].removeprefix("\ufeff"), pending[end:]
        if block:
            yield block
            line += block.count("\n")
        if len(pending) > longest:
            fault = f"the line is longer than the limit of {longest:,} characters. End each row with a line break."
        if fault:
            raise DataError(f"{name}, line {line}: {fault}")
    if pending := pending.removeprefix("\ufeff"):
        yield pending
