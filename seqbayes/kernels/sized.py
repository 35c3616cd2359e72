"""Helpers whose loops run over a size that becomes a constant only once they are inlined in a kernel.

Numba optimises each helper alone first, which prepares its loops for any length. That code outlives the inlining, and
at the sizes of a filter it costs more than the arithmetic. Left for the kernel, they run and compile a fifth quicker.
"""

from typing import Any

from seqbayes.kernels.compiler import helper


def _unoptimised(typing: Any, target: Any, _: None, *rest: Any) -> Any:
    from numba.core.compiler import Compiler

    library = target.codegen().create_library("sized")
    library._optimize_final_module = lambda: None  # noqa: SLF001 (numba has no option; without this it is only slower)
    return Compiler(typing, target, library, *rest)


sized = helper(forceinline=True, pipeline_class=_unoptimised)
in_order = helper(forceinline=True, pipeline_class=_unoptimised, fastmath={"contract", "nsz"})
"""Likewise, but sums keep their order. Vectors gain nothing on a few numbers that were just written one by one."""
