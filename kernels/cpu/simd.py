"""Explicit vectors for numba, for what its vectoriser cannot do: scans, register tiles, streaming stores.

A vector is one cache line. LLVM splits it into the registers that the CPU has, so this is portable.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

LINE_BYTES = 64
_I32 = ir.IntType(32)


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        self.lanes = LINE_BYTES * 8 // dtype.bitwidth
        super().__init__(f"Vector({dtype})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: Vector) -> None:
        element = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(element, vector.lanes))


def _address(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    vector = context.get_value_type(Vector(array_type.dtype))
    return builder.bitcast(builder.gep(data, [index]), vector.as_pointer())


def _shuffle(builder: Any, first: Any, second: Any, picks: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_I32, len(picks)), picks))


@intrinsic
def lanes(typing: Any, array: Any) -> Any:
    count = Vector(array.dtype).lanes
    return types.intp(array), lambda context, builder, signature, args: context.get_constant(
        types.intp, count
    )


@intrinsic
def load(typing: Any, array: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, array, *args), align=array.dtype.bitwidth // 8)

    return Vector(array.dtype)(array, types.intp), emit


@intrinsic
def store(typing: Any, array: Any, index: Any, value: Any, streaming: Any) -> Any:
    """A streaming store skips the cache, and so the read that a plain one costs. It needs an aligned line."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = _address(context, builder, array, args[0], args[1])
        with builder.if_else(args[3]) as (past_cache, plain):
            with past_cache:
                hint = builder.module.add_metadata([_I32(1)])
                builder.store(args[2], address, align=LINE_BYTES).set_metadata("nontemporal", hint)
                # Keeps LLVM from merging the two stores into a plain one.
                builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)
            with plain:
                builder.store(args[2], address, align=array.dtype.bitwidth // 8)

    return types.void(array, types.intp, value, types.boolean), emit


@intrinsic
def fence(typing: Any) -> Any:
    """Makes streaming stores visible to other threads."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), emit


@intrinsic
def splat(typing: Any, like: Any, scalar: Any) -> Any:
    """A scalar in every lane, in the dtype of the array `like`."""
    vector = Vector(like.dtype)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        empty = ir.Constant(context.get_value_type(vector), ir.Undefined)
        return _shuffle(builder, builder.insert_element(empty, args[1], _I32(0)), empty, [0] * vector.lanes)

    return vector(like, like.dtype), emit


@intrinsic
def add(typing: Any, a: Any, b: Any) -> Any:
    return a(a, a), lambda context, builder, signature, args: builder.fadd(*args)


@intrinsic
def multiply_add(typing: Any, a: Any, b: Any, c: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = args[0].type
        name = f"llvm.fmuladd.v{a.lanes}f{a.dtype.bitwidth}"
        return builder.call(
            cgutils.get_or_insert_function(builder.module, ir.FunctionType(kind, [kind] * 3), name), args
        )

    return a(a, a, a), emit


@intrinsic
def running_sum(typing: Any, v: Any) -> Any:
    """The inclusive scan across lanes. It starts within 16-byte groups, where shuffles are cheapest."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value, zero, step = args[0], ir.Constant(args[0].type, None), 1
        group = v.lanes // 4
        while step < v.lanes:
            if step < group:
                picks = [i - step if i % group >= step else v.lanes for i in range(v.lanes)]
            else:
                picks = [i // step * step - 1 if i & step else v.lanes for i in range(v.lanes)]
            value = builder.fadd(value, _shuffle(builder, value, zero, picks))
            step *= 2
        return value

    return v(v), emit


@intrinsic
def splat_last(typing: Any, v: Any) -> Any:
    picks = [v.lanes - 1] * v.lanes
    return v(v), lambda context, builder, signature, args: _shuffle(builder, args[0], args[0], picks)


@intrinsic
def first(typing: Any, v: Any) -> Any:
    return v.dtype(v), lambda context, builder, signature, args: builder.extract_element(args[0], _I32(0))
