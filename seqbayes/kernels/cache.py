"""Compiled kernels on disk. Numba's own cache looks only at a kernel's file, and trusts whatever it finds.

Here a kernel is loaded only if it is whole and was compiled from this very source. Otherwise it is compiled again.
"""

import contextlib
import hashlib
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, serialize

_DIGEST_BYTES = hashlib.sha256().digest_size


class CheckedCache(caching.FunctionCache):  # type: ignore[misc]
    """Numba still chooses the folder. `source` is a checksum of all that the function may call."""

    def __init__(self, function: Callable[..., Any], source: str) -> None:
        super().__init__(function)
        self._cache_file = _Files(Path(self.cache_path, self._impl.filename_base), source + numba.__version__)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with contextlib.suppress(OSError):  # a full disk costs only the time to compile again
            super().save_overload(signature, compiled)


class _Files:
    """A file for each signature and processor: a checksum, and then the code. One that is torn fails its checksum."""

    def __init__(self, stem: Path, stamp: str) -> None:
        self.stem, self.stamp = stem, stamp

    def load(self, key: object) -> Any:
        try:
            content = self._path(key).read_bytes()
        except OSError:
            return None
        checksum, code = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
        return pickle.loads(code) if checksum == self._checksum(key, code) else None

    def save(self, key: object, compiled: Any) -> None:
        code = serialize.dumps(compiled)
        self._path(key).write_bytes(self._checksum(key, code) + code)

    def _path(self, key: object) -> Path:
        return Path(f"{self.stem}.{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.nbc")

    def _checksum(self, key: object, code: bytes) -> bytes:
        return hashlib.sha256(f"{self.stamp}{key!r}".encode() + code).digest()
