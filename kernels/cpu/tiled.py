"""Tiled matrix products: both inputs are packed into panels, and an mr × nr tile is summed in registers."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from passport.kernels.backend import Call, Run
from passport.kernels.buffers import aligned
from passport.kernels.declare import kernel
from passport.kernels.workloads import Array
from passport.model.compiling import jit
from passport.model.errors import UsageError, unknown

# Tile -> the instruction sets that have the registers for it.
_TILES: dict[tuple[int, int], tuple[str, ...]] = {
    (4, 8): (),
    (8, 8): (),
    (64, 1): (),
    (6, 16): ("avx2", "fma"),
    (16, 16): ("avx512f",),
    (8, 32): ("avx512f",),
    (4, 64): ("avx512f",),
}
TILES = {f"tiled_{mr}x{nr}": (mr, nr) for mr, nr in _TILES}


@intrinsic
def _sum_tile(typing: Any, a: Any, b: Any, tile: Any, rows: Any, columns: Any) -> Any:
    """tile = a.T @ b, for panels of shape (k, mr) and (k, nr). The lengths of two tuples give mr and nr."""
    swapped = len(columns) == 1  # then the vector runs down the one column
    count, width = (1, len(rows)) if swapped else (len(rows), len(columns))

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        left, right, out = (
            context.make_array(t)(context, builder, v) for t, v in zip((a, b, tile), args[:3], strict=True)
        )
        scalars, vectors = (right, left) if swapped else (left, right)
        kind, align = ir.VectorType(context.get_value_type(a.dtype), width), a.dtype.bitwidth // 8
        name, lane = f"llvm.fmuladd.v{width}f{a.dtype.bitwidth}", ir.IntType(32)
        fused = cgutils.get_or_insert_function(builder.module, ir.FunctionType(kind, [kind] * 3), name)
        zero, everywhere = ir.Constant(kind, None), ir.Constant(ir.VectorType(lane, width), None)
        sums = [cgutils.alloca_once_value(builder, zero) for _ in range(count)]

        def at(array: Any, step: Any, stride: int, offset: int = 0) -> Any:
            return builder.gep(
                array.data, [builder.add(builder.mul(step, step.type(stride)), step.type(offset))]
            )

        depth = builder.extract_value(left.shape, 0)
        with cgutils.for_range(builder, depth) as loop:
            vector = builder.load(
                builder.bitcast(at(vectors, loop.index, width), kind.as_pointer()), align=align
            )
            for i, total in enumerate(sums):
                scalar = builder.insert_element(
                    zero, builder.load(at(scalars, loop.index, count, i)), lane(0)
                )
                spread = builder.shuffle_vector(scalar, zero, everywhere)
                builder.store(builder.call(fused, [spread, vector, builder.load(total)]), total)
        for i, total in enumerate(sums):
            place = builder.bitcast(at(out, depth.type(i), width), kind.as_pointer())
            builder.store(builder.load(total), place, align=align)

    return types.void(a, b, tile, rows, columns), emit


@jit()
def _pack_rows(a: Array, panels: Array) -> None:
    height = panels.shape[2]
    for p in range(len(panels)):
        panel, part = panels[p], a[p * height : (p + 1) * height]
        for band in range(0, a.shape[1], 16):  # whole cache lines on both sides
            for i in range(len(part)):
                for k in range(band, min(band + 16, a.shape[1])):
                    panel[k, i] = part[i, k]


@jit()
def _pack_columns(b: Array, panels: Array) -> None:
    width = panels.shape[2]
    for k in range(len(b)):
        for p in range(len(panels)):
            source, target = b[k][p * width : (p + 1) * width], panels[p, k]
            for j in range(len(source)):
                target[j] = source[j]


@jit(exact=True)
def _multiply(a: Array, b: Array, out: Array, bias: Array, floor: Any, rows: Any, columns: Any) -> None:
    mr, nr = len(rows), len(columns)
    tile = np.empty((mr, nr), out.dtype)
    for q in range(len(b)):
        offsets = bias[q * nr : (q + 1) * nr]
        for p in range(len(a)):
            _sum_tile(a[p], b[q], tile, rows, columns)
            for i in range(min(mr, len(out) - p * mr)):
                target = out[p * mr + i][q * nr :]
                for j in range(len(offsets)):
                    value = tile[i, j] + offsets[j]
                    target[j] = floor if value < floor else value


def _plan(a: Array, b: Array, out: Array, tile: tuple[int, int], bias: Array | None, relu: bool) -> Run:
    def panels(length: int, side: int) -> Array:
        shape = (-(-length // side), len(b), side)
        space = aligned(int(np.prod(shape)) * out.itemsize)
        space[:] = 0
        return space.view(out.dtype).reshape(shape)

    left, right = panels(len(a), tile[0]), panels(b.shape[1], tile[1])
    offsets = np.zeros(b.shape[1], out.dtype) + (0 if bias is None else np.asarray(bias, out.dtype))
    rest = offsets, out.dtype.type(0 if relu else -np.inf), (0,) * tile[0], (0,) * tile[1]

    def run() -> None:
        # Packing is timed too, since the kernels that these are ranked with start from row-major inputs.
        _pack_rows(a, left)
        _pack_columns(b, right)
        _multiply(left, right, out, *rest)

    return run


def matmul(a: Array, b: Array, kernel: str, *, bias: Array | None = None, relu: bool = False) -> Array:
    """a @ b by one of TILES, on one thread. `bias` is added to each row, before the ReLU."""
    if kernel not in TILES:
        raise unknown("tiled kernel", kernel, TILES)
    a, b = (np.ascontiguousarray(x, np.result_type(a, b, np.float32)) for x in (a, b))
    if (a.ndim, b.ndim, a.shape[-1], a.dtype.kind) != (2, 2, len(b), "f"):
        raise UsageError(f"cannot multiply {a.dtype} arrays of shapes {a.shape} and {b.shape}")
    if bias is not None and np.shape(bias) not in ((), b.shape[1:]):
        raise UsageError(f"the bias must have one value for each of {b.shape[1]} columns")
    out = np.empty((len(a), b.shape[1]), a.dtype)
    _plan(a, b, out, TILES[kernel], bias, relu)()
    return out


def _declare(name: str, mr: int, nr: int) -> None:
    @kernel(
        "gemm",
        name,
        family="tiled",
        parameters=(mr, nr),
        mr=mr,
        nr=nr,
        arch="x86_64" if _TILES[mr, nr] else None,
        isa=_TILES[mr, nr],
        threaded=False,
        packings=(f"a_panels_{mr}", f"b_panels_{nr}"),
        epilogues=("bias", "relu"),
    )
    def bind(call: Call) -> Run:
        return _plan(call.inputs[0], call.inputs[1], call.out, (mr, nr), None, False)


for _name, _tile in TILES.items():
    _declare(_name, *_tile)
