"""Run a plain Python function as it is, or through numba once there is enough work to repay that."""

import contextlib
import contextvars
import functools
import hashlib
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

import numpy as np

Function = TypeVar("Function", bound=Callable[..., Any])

PATIENCE_SECONDS = 0.5
"""About what it costs to import numba and load a cached kernel."""

LOADED_SHARE = 0.1
"""About how much of that is left once numba is running."""

# Reordering sums lets loops vectorise. NaN and infinity keep their meaning, since the kernels rely on both.
_OPTIONS = {"error_model": "numpy", "fastmath": {"reassoc", "contract", "nsz"}, "no_cfunc_wrapper": True}
_unregistered: list[tuple[Callable[..., Any], dict[str, Any]]] = []
_looped: list[tuple[Callable[..., Any], Callable[..., Any], dict[str, Any]]] = []
_repeats = contextvars.ContextVar("repeats", default=0.0)

# All that a kernel can call. It is read on import, since an upgrade may replace the files while this code runs.
_FILES = (*sorted(Path(__file__).parent.rglob("*.py")), Path(__file__).parents[1] / "arrays.py")
_SOURCE = hashlib.sha256(b"".join(map(Path.read_bytes, _FILES))).hexdigest()


def helper(**options: Any) -> Callable[[Function], Function]:
    """Mark a function that kernels call. It stays an ordinary function for everyone else."""

    def mark(function: Function) -> Function:
        _unregistered.append((function, options))
        return function

    return mark


def compiled_as(make_loop: Callable[[], Function], **options: Any) -> Callable[[Function], Function]:
    """Mark a helper that is one NumPy call. Compiled kernels run a loop in its place, which is made on first use."""

    def mark(function: Function) -> Function:
        _looped.append((function, make_loop, {"forceinline": True} | options))
        return function

    return mark


@contextlib.contextmanager
def to_be_repeated(times: float) -> Iterator[None]:
    """The jobs within will come about so many more times. So a kernel can tell early that it will be needed."""
    token = _repeats.set(times)
    try:
        yield
    finally:
        _repeats.reset(token)


class Kernel(Generic[Function]):
    """One loop, with a plain and a compiled way to run it."""

    def __init__(self, function: Function, options: dict[str, Any]) -> None:
        self.plain = np.errstate(all="ignore")(function)
        self._function = function
        self._options = options
        self._plain_seconds: defaultdict[Hashable, float] = defaultdict(float)

    def choose(self, plain_seconds: float, variant: Hashable = None) -> Function:
        """The quicker way for a job that would take about this long uncompiled. Many short jobs add up.

        Argument types that are compiled apart are different variants: each has to earn its own compiling.
        """
        patience = PATIENCE_SECONDS * (LOADED_SHARE if "numba" in sys.modules else 1)
        self._plain_seconds[variant] += plain_seconds
        # The first jobs of a series may be its largest, so they are a poor guide to the rest.
        if self._plain_seconds[variant] > patience / 5 and plain_seconds * _repeats.get() > 2 * patience:
            self._plain_seconds[variant] = math.inf
        return self.compiled if self._plain_seconds[variant] > patience else self.plain

    @functools.cached_property
    def compiled(self) -> Function:
        import numba
        from numba.extending import overload, register_jitable

        from seqbayes.kernels import vectors  # noqa: F401 (it teaches numba about lanes)
        from seqbayes.kernels.cache import CheckedCache

        while _unregistered:
            function, options = _unregistered.pop()
            register_jitable(**_OPTIONS | options)(function)
        while _looped:
            function, make_loop, options = _looped.pop()
            overload(function, jit_options=_OPTIONS | options, strict=False)(_always(make_loop()))
        compiled = numba.njit(self._function, nogil=True, **_OPTIONS | self._options)
        with contextlib.suppress(RuntimeError):  # neither the install nor the user's cache folder is writable
            compiled._cache = CheckedCache(self._function, _SOURCE)  # noqa: SLF001 (as `cache=True` would set it)
        return cast(Function, compiled)


def _always(loop: Function) -> Callable[..., Function]:
    return lambda *_: loop


def kernel(**options: Any) -> Callable[[Function], Kernel[Function]]:
    """Declare a kernel. The options go to `numba.njit`."""
    return lambda function: Kernel(function, options)
