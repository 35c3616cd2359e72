"""Instructions spelled out for LLVM: what `lanes.py` and `atomic.py` compile to, and a vector times a matrix.

Importing this module imports numba.
"""

import operator
from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typeconv import Conversion
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, lower_cast, models, register_model
from numba.np.arrayobj import populate_array

from seqbayes.kernels import atomic, lanes
from seqbayes.kernels.lanes import FRACTION, FRACTION_BITS, LANES, ONE, ROOT_HALF, TWO_TO_52

_FLAT = types.float64[::1]


class _Lanes(types.Type):  # type: ignore[misc]  # numba has no annotations
    """A float or a truth value in each lane. A plain one converts, by filling them all."""

    def __init__(self, scalar: Any) -> None:
        self.scalar = scalar
        super().__init__(f"lanes of {scalar}")

    def can_convert_from(self, context: Any, other: Any) -> Any:
        alike = types.Boolean if self.scalar == types.boolean else (types.Float, types.Integer)
        return Conversion.safe if isinstance(other, alike) else None


_REALS, _TRUTHS = _Lanes(types.float64), _Lanes(types.boolean)


@register_model(_Lanes)
class _Model(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: _Lanes) -> None:
        super().__init__(manager, kind, ir.VectorType(manager.lookup(kind.scalar).get_value_type(), LANES))


def _fill(builder: Any, value: Any, count: int = LANES) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, count)(None), value, cgutils.int32_t(0))
    return builder.shuffle_vector(first, first, ir.VectorType(cgutils.int32_t, count)(None))


def _convert(context: Any, builder: Any, given: Any, kind: _Lanes, value: Any) -> Any:
    return _fill(builder, context.cast(builder, value, given, kind.scalar))


def _define(function: Any, signature: Any, generate: Callable[..., Any]) -> None:
    """Give numba a function with this signature. One that takes lanes is only for calls that have some."""

    def has_lanes(kinds: Any) -> bool:
        return any(isinstance(kind, _Lanes) for kind in kinds)

    class Template(AbstractTemplate):  # type: ignore[misc]
        key = function

        def generic(self, given: Any, _: Any) -> Any:
            return signature if has_lanes(given) == has_lanes(signature.args) else None

    infer_global(function)(Template)
    lower_builtin(function, *signature.args)(lambda context, builder, _, values: generate(context, builder, *values))


def _binary(instruction: str) -> Callable[..., Any]:
    return lambda _, builder, a, b: getattr(builder, instruction)(a, b)


def _comparison(sign: str) -> Callable[..., Any]:
    """NaN is unequal to everything, and no other comparison with it holds."""
    return lambda _, builder, a, b: (builder.fcmp_unordered if sign == "!=" else builder.fcmp_ordered)(sign, a, b)


def _absolute(_: Any, builder: Any, x: Any) -> Any:
    name = f"llvm.fabs.v{LANES}f64" if isinstance(x.type, ir.VectorType) else "llvm.fabs.f64"
    return builder.call(cgutils.get_or_insert_function(builder.module, ir.FunctionType(x.type, [x.type]), name), [x])


def _snap(_: Any, builder: Any, value: Any, limit: Any) -> Any:
    small = builder.fcmp_ordered("<", _absolute(_, builder, value), _absolute(_, builder, limit))
    return builder.select(small, value.type(None), value)


def _ratio(_: Any, builder: Any, a: Any, b: Any, otherwise: Any) -> Any:
    return builder.select(builder.fcmp_ordered("==", b, b.type(None)), otherwise, builder.fdiv(a, b))


def _anywhere(_: Any, builder: Any, truths: Any) -> Any:
    return cgutils.is_true(builder, builder.bitcast(truths, ir.IntType(LANES)))


def _bits(builder: Any, x: Any) -> tuple[Any, Callable[[Any], Any]]:
    """The bits of one float or of several, and a way to make constants of their type."""
    whole = ir.VectorType(ir.IntType(64), LANES) if isinstance(x.type, ir.VectorType) else ir.IntType(64)
    return builder.bitcast(x, whole), lambda constant: whole(int(constant))


def _split(_: Any, builder: Any, x: Any) -> Any:
    bits, whole = _bits(builder, x)
    bits = builder.add(bits, whole(ONE - ROOT_HALF))
    k = builder.bitcast(builder.or_(builder.lshr(bits, whole(FRACTION_BITS)), whole(TWO_TO_52)), x.type)
    m = builder.bitcast(builder.add(builder.and_(bits, whole(FRACTION)), whole(ROOT_HALF)), x.type)
    return cgutils.pack_array(builder, [builder.fsub(k, x.type(2.0**52 + 1023)), m])


def _two_to(_: Any, builder: Any, rounded: Any) -> Any:
    bits, whole = _bits(builder, rounded)
    return builder.bitcast(builder.add(builder.shl(bits, whole(FRACTION_BITS)), whole(ONE)), rounded.type)


def _in_lanes(context: Any, builder: Any, scratch: Any) -> Any:
    """It starts where a vector can be read in one piece."""
    floats, size = context.make_array(_FLAT)(context, builder, scratch), cgutils.intp_t(8 * LANES)
    start = builder.add(builder.ptrtoint(floats.data, size.type), size.type(8 * LANES - 1))
    array = context.make_array(_REALS[::1])(context, builder)
    data = builder.inttoptr(builder.and_(start, builder.neg(size)), array.data.type)
    length = builder.sub(builder.udiv(floats.nitems, size.type(LANES)), size.type(1))
    populate_array(array, data, [length], [size], size, meminfo=None)
    return array._getvalue()  # noqa: SLF001 (numba's way to finish a struct)


def _each_lane(builder: Any, first: Any, stride: Any, used: Any) -> Iterator[tuple[Any, Any]]:
    """Each lane's number and its place in memory."""
    last = builder.sub(used, used.type(1))
    for lane in map(last.type, range(LANES)):
        step = builder.select(builder.icmp_signed("<", lane, last), lane, last)
        yield lane, builder.gep(first, [builder.mul(step, stride)])


def _load(context: Any, builder: Any, array: Any, at: Any, stride: Any, used: Any) -> Any:
    first = builder.gep(context.make_array(_FLAT)(context, builder, array).data, [at])
    result = cgutils.alloca_once_value(builder, vector := _fill(builder, builder.load(first)))
    together = builder.and_(
        builder.icmp_signed("==", stride, at.type(1)), builder.icmp_signed("==", used, at.type(LANES))
    )
    with builder.if_then(cgutils.is_true(builder, stride)), builder.if_else(together) as (at_once, one_by_one):
        with at_once:
            builder.store(builder.load(builder.bitcast(first, vector.type.as_pointer()), align=8), result)
        with one_by_one:
            for lane, place in _each_lane(builder, first, stride, used):
                vector = builder.insert_element(vector, builder.load(place), lane)
            builder.store(vector, result)
    return builder.load(result)


def _store(context: Any, builder: Any, array: Any, at: Any, vector: Any, used: Any) -> Any:
    first = builder.gep(context.make_array(_FLAT)(context, builder, array).data, [at])
    for lane, place in _each_lane(builder, first, at.type(1), used):
        builder.store(builder.extract_element(vector, lane), place)
    return context.get_dummy_value()


def _tail(context: Any, builder: Any, array: Any, start: Any) -> Any:
    floats, size = context.make_array(_FLAT)(context, builder, array), cgutils.intp_t(8)
    populate_array(floats, builder.gep(floats.data, [start]), [builder.sub(floats.nitems, start)], [size], size, None)
    return floats._getvalue()  # noqa: SLF001


def _fetch_add(context: Any, builder: Any, counts: Any, at: Any, amount: Any) -> Any:
    place = builder.gep(context.make_array(types.intp[::1])(context, builder, counts).data, [at])
    return builder.atomic_rmw("add", place, amount, "seq_cst")


for _scalar in types.Number, types.Boolean:
    lower_cast(_scalar, _Lanes)(_convert)
for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define(getattr(operator, _name), _REALS(_REALS, _REALS), _binary(_instruction))
for _name in "and_", "or_":
    _define(getattr(operator, _name), _TRUTHS(_TRUTHS, _TRUTHS), _binary(_name))
for _name, _sign in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}.items():
    _define(getattr(operator, _name), _TRUTHS(_REALS, _REALS), _comparison(_sign))
for _real, _truth in (types.float64, types.boolean), (_REALS, _TRUTHS):
    _define(lanes.where, _real(_truth, _real, _real), lambda _, builder, *values: builder.select(*values))
    _define(lanes.ratio, _real(_real, _real, _real), _ratio)
    _define(lanes.snap, _real(_real, _real), _snap)
    _define(lanes.two_to, _real(_real), _two_to)
    _define(lanes.split, types.UniTuple(_real, 2)(_real), _split)
_define(abs, _REALS(_REALS), _absolute)
_define(lanes.anywhere, types.boolean(types.boolean), lambda _, __, truth: truth)
_define(lanes.anywhere, types.boolean(_TRUTHS), _anywhere)
_define(lanes.width, types.intp(), lambda *_: cgutils.intp_t(LANES))
_define(lanes.in_lanes, _REALS[::1](_FLAT), _in_lanes)
_define(lanes.load, _REALS(_FLAT, types.intp, types.intp, types.intp), _load)
_define(lanes.tail, _FLAT(_FLAT, types.intp), _tail)
_define(lanes.store, types.void(_FLAT, types.intp, _REALS, types.intp), _store)
_define(atomic.fetch_add, types.intp(types.intp[::1], types.intp, types.intp), _fetch_add)


def multiplier(lanes: int) -> Any:
    """A function `(weights, matrix, out, rows)` for contiguous arrays whose columns are a multiple of `lanes`.

    LLVM does not keep the running sums of this loop in registers, since for all it knows the arrays overlap. Spelling
    that out makes the product two to three times as quick, and still quicker than a call to BLAS at these sizes.
    """
    vector = ir.VectorType(ir.DoubleType(), lanes)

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
                entries = lanes_at(matrix, builder.add(builder.mul(row.index, out.nitems), column))
                terms = builder.fmul(_fill(builder, weight, lanes), builder.load(entries, align=8))
                builder.store(builder.fadd(builder.load(sums), terms), sums)
            builder.store(builder.load(sums), lanes_at(out, column), align=8)

    return intrinsic(lambda _, weights, matrix, out, rows: (types.void(weights, matrix, out, types.intp), generate))
