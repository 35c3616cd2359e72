"""A vector times a matrix, in vector instructions. Importing this module imports numba.

LLVM does not keep the running sums of this loop in registers, since for all it knows the arrays overlap. Spelling that
out makes the product two to three times as quick, and still quicker than a call to BLAS at these sizes.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


def multiplier(lanes: int) -> Any:
    """A function `(weights, matrix, out, rows)` for contiguous arrays whose columns are a multiple of `lanes`."""
    vector = ir.VectorType(ir.DoubleType(), lanes)
    first_lane = ir.Constant(ir.VectorType(ir.IntType(32), lanes), None)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        *arrays, rows = arguments
        weights, matrix, out = (
            context.make_array(kind)(context, builder, array)
            for kind, array in zip(signature.args, arrays, strict=False)
        )

        def lanes_at(array: Any, position: Any) -> Any:
            return builder.bitcast(builder.gep(array.data, [position]), vector.as_pointer())

        sums = cgutils.alloca_once(builder, vector)
        with cgutils.for_range_slice(builder, rows.type(0), out.nitems, rows.type(lanes)) as (column, _):
            builder.store(vector(None), sums)
            with cgutils.for_range(builder, rows) as row:
                weight = builder.load(builder.gep(weights.data, [row.index]))
                spread = builder.insert_element(vector(None), weight, rows.type(0))
                entries = lanes_at(matrix, builder.add(builder.mul(row.index, out.nitems), column))
                terms = builder.fmul(builder.shuffle_vector(spread, spread, first_lane), builder.load(entries, align=8))
                builder.store(builder.fadd(builder.load(sums), terms), sums)
            builder.store(builder.load(sums), lanes_at(out, column), align=8)

    return intrinsic(lambda _, weights, matrix, out, rows: (types.void(weights, matrix, out, types.intp), generate))
