"""Compressed files: gzip, and a zip of one table. A workbook is a zip too, and is held to the same limit."""

import gzip
import io
import re
import zipfile
import zlib
from pathlib import PurePosixPath

from seqbayes.errors import DataError, shorten

LARGEST = 10**9
"""The bytes to which a file may expand. A few kilobytes can stand for more than any machine holds."""

ZIP, _GZIP = b"PK\x03\x04", b"\x1f\x8b"
_OTHERS = re.compile(
    rb"(?s)\x1f\x8b|BZh[1-9]1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!\x1a|.{257}ustar(?:\x00|  \x00)"
)
_WORKBOOK_PARTS = {"[Content_Types].xml", "xl/workbook.xml", "content.xml"}
_CLUTTER = re.compile(r"(?i)\..*|thumbs\.db|desktop\.ini")  # What a Mac or Windows packs unasked.


def unpacked(content: bytes, name: str) -> bytes:
    """The file inside, if this one is compressed; or else itself."""
    try:
        if content.startswith(_GZIP):
            content = _from_gzip(content, name)
        elif content.startswith(ZIP):
            content = _from_zip(content, name)
        if content.startswith(ZIP):
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                _check_size(sum(member.file_size for member in archive.infolist()), name)
    except (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error):
        raise DataError(
            f"{name} is an archive or a workbook that is damaged, has a password, or is packed in an unusual way. "
            "Fetch it again, or unpack it."
        ) from None
    if _OTHERS.match(content):
        raise DataError(f"{name} is an archive, but neither a gzip nor a zip of one table. Unpack it.")
    return content


def is_archive(content: bytes) -> bool:
    return content.startswith(ZIP) or bool(_OTHERS.match(content))


def _from_gzip(content: bytes, name: str) -> bytes:
    with gzip.open(io.BytesIO(content)) as file:
        _check_size(file.seek(LARGEST), name)  # seeking keeps nothing of what it expands
        file.seek(0)
        return file.read()


def _from_zip(content: bytes, name: str) -> bytes:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if not _WORKBOOK_PARTS.isdisjoint(archive.namelist()):
            return content
        members = [member for member in archive.infolist() if not (member.is_dir() or _is_clutter(member.filename))]
        if len(members) != 1:
            listed = shorten(", ".join(member.filename for member in members), 200) or "none"
            raise DataError(f"{name} holds {len(members)} files ({listed}), not one table. Unpack the one to be read.")
        _check_size(members[0].file_size, name)
        with archive.open(members[0]) as file:
            return file.read(members[0].file_size + 1)  # with no size, all is expanded before the size is checked


def _is_clutter(path: str) -> bool:
    return path.startswith("__MACOSX/") or bool(_CLUTTER.fullmatch(PurePosixPath(path).name))


def _check_size(size: int, name: str) -> None:
    if size >= LARGEST:
        raise DataError(f"{name} expands past the limit of {LARGEST:,} bytes. Unpack it, or save it as CSV or Parquet.")
