"""The classes that memory bounds: elementwise, stencil, reduction and scan."""

from functools import partial
from typing import Any

import numpy as np
from numba import prange

from passport.kernels.backend import Call, Run
from passport.kernels.cpu.simd import (
    LINE_BYTES,
    add,
    fence,
    first,
    lanes,
    load,
    multiply_add,
    running_sum,
    splat,
    splat_last,
    store,
)
from passport.kernels.declare import kernel
from passport.kernels.workloads import AXPB_A, AXPB_B, Array, stencil_by_slices
from passport.model.compiling import jit

_STREAM_BYTES = 2**24  # an output this large would only push the input out of the cache
_SUM_BLOCK = 4096  # partial sums move to float64 this often
_SCAN_BLOCK = 2**16  # a thread's share of one round: it must stay cached between two passes


@jit()
def share(count: int, part: int, parts: int) -> tuple[int, int]:
    """One thread's stretch of `count` items. It starts on a cache line."""
    step = (count + 64 * parts - 1) // (64 * parts) * 64
    return min(part * step, count), min((part + 1) * step, count)


def _streams(out: Array) -> bool:
    return out.nbytes >= _STREAM_BYTES and out.ctypes.data % LINE_BYTES == 0


def _bind(serial: Any, threaded: Any, call: Call, *options: object) -> Run:
    """One thread bypasses the thread pool, whose wake-up would swamp a small problem."""
    (x,), out = call.inputs, call.out
    if call.threads == 1:
        return partial(serial, x, out, 0, x.size, *options)
    return partial(threaded, x, out, call.threads, *options)


@jit()
def _axpb(x: Array, out: Array, start: int, stop: int, vectors: bool, streaming: bool) -> None:
    if vectors:
        a, b = splat(x, AXPB_A), splat(x, AXPB_B)
        while start + lanes(x) <= stop:
            store(out, start, multiply_add(a, load(x, start), b), streaming)
            start += lanes(x)
        if streaming:
            fence()
    x, out = x[start:stop], out[start:stop]
    for i in range(x.size):
        out[i] = x.dtype.type(AXPB_A) * x[i] + x.dtype.type(AXPB_B)


@jit(parallel=True)
def _axpb_threads(x: Array, out: Array, threads: int, vectors: bool, streaming: bool) -> None:
    for part in prange(threads):
        start, stop = share(x.size, np.intp(part), threads)
        _axpb(x, out, start, stop, vectors, streaming)


@kernel("axpb", "numpy", family="library", threaded=False)
def axpb_numpy(call: Call) -> Run:
    return lambda: np.add(np.multiply(call.inputs[0], AXPB_A, out=call.out), AXPB_B, out=call.out)


@kernel("axpb", "loop")
def axpb_loop(call: Call) -> Run:
    return _bind(_axpb, _axpb_threads, call, False, False)


@kernel("axpb", "simd", family="tuned", boost=2)
def axpb_simd(call: Call) -> Run:
    return _bind(_axpb, _axpb_threads, call, True, _streams(call.out))


@jit()
def _stencil_loop(x: Array, out: Array, start: int, stop: int) -> None:
    two, last = x.dtype.type(2), x.size - 1
    if start == 0 < stop:
        out[0] = (x[1] if last else 0) - two * x[0]
        start = 1
    if start <= last < stop:
        out[last] = x[last - 1] - two * x[last]
        stop = last
    left, middle, right, out = x[start - 1 :], x[start:], x[start + 1 :], out[start:stop]
    for i in range(out.size):
        out[i] = left[i] + right[i] - two * middle[i]


@jit()
def _stencil(x: Array, out: Array, start: int, stop: int, vectors: bool, streaming: bool) -> None:
    if vectors and start + lanes(x) < stop:
        _stencil_loop(x, out, start, start + lanes(x))
        start += lanes(x)
        minus_two = splat(x, -2)
        while start + lanes(x) < stop:
            sides = add(load(x, start - 1), load(x, start + 1))
            store(out, start, multiply_add(minus_two, load(x, start), sides), streaming)
            start += lanes(x)
        if streaming:
            fence()
    _stencil_loop(x, out, start, stop)


@jit(parallel=True)
def _stencil_threads(x: Array, out: Array, threads: int, vectors: bool, streaming: bool) -> None:
    for part in prange(threads):
        start, stop = share(x.size, np.intp(part), threads)
        _stencil(x, out, start, stop, vectors, streaming)


@kernel("stencil3", "numpy", family="library", threaded=False)
def stencil_numpy(call: Call) -> Run:
    return partial(stencil_by_slices, call.inputs[0], call.out)


@kernel("stencil3", "loop")
def stencil_loop(call: Call) -> Run:
    return _bind(_stencil, _stencil_threads, call, False, False)


@kernel("stencil3", "simd", family="tuned", boost=2)
def stencil_simd(call: Call) -> Run:
    return _bind(_stencil, _stencil_threads, call, True, _streams(call.out))


@jit()
def _total(x: Array, start: int, stop: int, vectors: bool) -> float:
    total = 0.0
    if vectors:
        # Four distant streams keep more reads in flight than one does.
        quarter = (stop - start) // (4 * _SUM_BLOCK) * _SUM_BLOCK
        for block in range(start, start + quarter, _SUM_BLOCK):
            a = b = splat(x, 0)
            for i in range(block, block + _SUM_BLOCK, lanes(x)):
                a = add(a, add(load(x, i), load(x, i + quarter)))
                b = add(b, add(load(x, i + 2 * quarter), load(x, i + 3 * quarter)))
            total += first(splat_last(running_sum(add(a, b))))
        start += 4 * quarter
    for block in range(start, stop, _SUM_BLOCK):
        part, subtotal = x[block : min(block + _SUM_BLOCK, stop)], x.dtype.type(0)
        for i in range(part.size):
            subtotal += part[i]
        total += subtotal
    return total


@jit()
def _sum(x: Array, out: Array, start: int, stop: int, vectors: bool) -> None:
    out[0] = _total(x, start, stop, vectors)


@jit(parallel=True)
def _sum_threads(x: Array, out: Array, threads: int, vectors: bool) -> None:
    total = 0.0
    for part in prange(threads):
        start, stop = share(x.size, np.intp(part), threads)
        total += _total(x, start, stop, vectors)
    out[0] = total


@kernel("sum", "numpy", family="library", threaded=False)
def sum_numpy(call: Call) -> Run:
    return partial(np.sum, call.inputs[0], keepdims=True, out=call.out)


@kernel("sum", "loop")
def sum_loop(call: Call) -> Run:
    return _bind(_sum, _sum_threads, call, False)


@kernel("sum", "simd", family="tuned", boost=2)
def sum_simd(call: Call) -> Run:
    return _bind(_sum, _sum_threads, call, True)


@jit(exact=True)
def _scan(
    x: Array, out: Array, start: int, stop: int, vectors: bool, streaming: bool, before: float, ahead: int
) -> float:
    """Scans one stretch on top of `before`. Returns the sum of the stretch that lies `ahead` further on."""
    coming = 0.0
    if vectors:
        carry, next_sum = splat(x, before), splat(x, 0)
        while start + lanes(x) <= stop:
            scanned = running_sum(load(x, start))
            store(out, start, add(scanned, carry), streaming)
            carry = add(carry, splat_last(scanned))
            if ahead:
                next_sum = add(next_sum, load(x, start + ahead))
            start += lanes(x)
        before, coming = first(carry), first(splat_last(running_sum(next_sum)))
        if streaming:
            fence()
    running, part, out = x.dtype.type(before), x[start:stop], out[start:stop]
    for i in range(part.size):
        running += part[i]
        out[i] = running
    return coming + (_total(x, start + ahead, stop + ahead, False) if ahead else 0.0)


@jit(parallel=True)
def _scan_round(
    x: Array, out: Array, base: int, step: int, vectors: bool, streaming: bool, sums: Array, carry: float
) -> None:
    """Each thread scans its block of this round while it sums, and so fetches, its block of the next.

    `sums[0]` holds this round's block sums, and `sums[1]` receives the next round's.
    """
    threads = sums.shape[1]
    for part in prange(threads):
        start: Any = base + np.intp(part) * step
        stop, ahead = min(start + step, x.size), threads * step
        fused = start >= 0 and stop + ahead <= x.size
        coming = 0.0
        if 0 <= start < stop:
            before = carry + _total(sums[0], 0, np.intp(part), False)
            coming = _scan(x, out, start, stop, vectors, streaming, before, ahead if fused else 0)
        sums[1, part] = coming if fused else _total(x, start + ahead, min(stop + ahead, x.size), False)


@jit()
def _scan_threads(x: Array, out: Array, threads: int, vectors: bool, streaming: bool) -> None:
    step = min(_SCAN_BLOCK, max(share(x.size, 0, threads)[1], 64))
    sums, carry = np.zeros((2, threads)), 0.0
    for base in range(-threads * step, x.size, threads * step):
        _scan_round(x, out, base, step, vectors, streaming, sums, carry)
        for part in range(threads):
            carry += sums[0, part]
            sums[0, part] = sums[1, part]


def _bind_scan(call: Call, vectors: bool) -> Run:
    (x,), streaming = call.inputs, vectors and _streams(call.out)
    if call.threads > 1:
        return partial(_scan_threads, x, call.out, call.threads, vectors, streaming)

    def run() -> None:
        _scan(x, call.out, 0, x.size, vectors, streaming, 0.0, 0)

    return run


@kernel("prefix_sum", "numpy", family="library", threaded=False)
def scan_numpy(call: Call) -> Run:
    return partial(np.cumsum, call.inputs[0], out=call.out)


@kernel("prefix_sum", "loop")
def scan_loop(call: Call) -> Run:
    return _bind_scan(call, False)


@kernel("prefix_sum", "simd", family="tuned", boost=2)
def scan_simd(call: Call) -> Run:
    return _bind_scan(call, True)
