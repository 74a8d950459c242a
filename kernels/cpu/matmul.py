"""Matrix products through BLAS, and by plain loops."""

from functools import partial

import numpy as np
from numba import prange

from passport.kernels.backend import Call, Run
from passport.kernels.declare import kernel
from passport.kernels.workloads import Array
from passport.model.compiling import jit

_DEPTH = 64  # rows of B that one pass keeps in the cache


@kernel("gemm", "blas", family="library", boost=10)
@kernel("gemv", "blas", family="library", boost=10)
def matmul_blas(call: Call) -> Run:
    return partial(np.matmul, *call.inputs, out=call.out)


@kernel("gemm", "blas_widened", family="library", dtypes=("float16",), emulated=("float16",))
def matmul_widened(call: Call) -> Run:
    a, b = call.inputs
    return lambda: np.copyto(call.out, a.astype(np.float32) @ b.astype(np.float32))


@jit()
def _rows(a: Array, b: Array, out: Array, start: int, stop: int) -> None:
    depth, width = b.shape
    if width == 1:
        column = b.reshape(depth)
        for i in range(start, stop):
            row, total = a[i], out.dtype.type(0)
            for k in range(depth):
                total += row[k] * column[k]
            out[i, 0] = total
        return
    out[start:stop] = 0
    for band in range(0, depth, _DEPTH):
        for i in range(start, stop):
            target = out[i]
            for k in range(band, min(band + _DEPTH, depth)):
                factor, source = a[i, k], b[k]
                for j in range(width):
                    target[j] += factor * source[j]


@jit(parallel=True)
def _all_rows(a: Array, b: Array, out: Array, threads: int) -> None:
    for part in prange(threads):
        _rows(a, b, out, len(a) * np.intp(part) // threads, len(a) * (np.intp(part) + 1) // threads)


@kernel("gemm", "loop")
@kernel("gemv", "loop")
def matmul_loop(call: Call) -> Run:
    if call.threads == 1:
        return partial(_rows, *call.inputs, call.out, 0, len(call.out))
    return partial(_all_rows, *call.inputs, call.out, call.threads)
