"""A file as it was when a run read it. Its checksum waits until a page is written, since most runs write none."""

import contextlib
import hashlib
import os
from pathlib import Path

import attrs


@attrs.frozen
class Stamp:
    path: Path
    version: tuple[int, ...] | None
    """None for a pipe, which can be read only once; or for a missing file, which is the reader's to explain."""

    @classmethod
    def of(cls, path: Path) -> "Stamp":
        with contextlib.suppress(OSError, ValueError):
            if path.is_file():
                return cls(path.absolute(), _version(path.stat()))
        return cls(path.absolute(), None)

    def checksum(self) -> str:
        """A file that has grown or been replaced must not lend its name to other rows."""
        if self.version is None:
            return "no checksum: this is not a regular file"
        with contextlib.suppress(OSError), self.path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
            if _version(os.fstat(file.fileno())) == self.version:
                return f"SHA-256 {digest}"
        return "no checksum: the file has changed since it was read"


def _version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_size, status.st_mtime_ns
