"""The kernels that are written in CUDA here."""

from functools import partial
from typing import Any

from passport.kernels.backend import Call, Run
from passport.kernels.cuda.program import Program
from passport.kernels.declare import kernel
from passport.kernels.workloads import AXPB_A, AXPB_B, WALK_GROUP, WALK_MAX_STEPS

# Atomic addition of doubles came with compute capability 6.0.
portable = partial(kernel, backend="cuda", needs=("cupy",), compute_capability=6.0)
tuned = partial(portable, family="tuned", boost=2)

AXPB, STENCIL, SUM = Program("axpb.cu"), Program("stencil.cu"), Program("sum.cu", 512)
SMALL_SCAN = Program("scan.cu", ROWS=1, BLOCKS=1, AHEAD=0)
LARGE_SCAN = Program("scan.cu", 128, ROWS=24, BLOCKS=3, AHEAD=64)
SMALL_PAIRS = Program("potential.cu", 128, HELD=1, STRIPS=1)
LARGE_PAIRS = Program("potential.cu", 128, HELD=4, STRIPS=2)
WALKS = Program("walks.cu", WALK_GROUP, EACH=1, MAX_STEPS=WALK_MAX_STEPS)
REFILLED_WALKS = Program("walks.cu", WALK_GROUP // 8, EACH=8, MAX_STEPS=WALK_MAX_STEPS)
MATMUL, FFT = Program("matmul.cu"), Program("fft.cu")


def _zeros(words: int) -> Any:
    import cupy

    return cupy.zeros(words, "uint64")


def _lanes(call: Call) -> int:
    return 16 // call.out.itemsize


def _over_elements(program: Program, function: str, call: Call, *more: Any, most_blocks: int = 2**31) -> Run:
    size = call.problem.size
    blocks = min(program.blocks(size, _lanes(call) if function == "packed" else 1), most_blocks)
    return program.launcher(function, call.problem.dtype, blocks, *call.inputs, call.out, size, *more)


def _axpb(function: str, call: Call) -> Run:
    real = call.out.dtype.type
    return _over_elements(AXPB, function, call, real(AXPB_A), real(AXPB_B))


@portable("axpb", "scalar", parameters=AXPB)
def axpb_scalar(call: Call) -> Run:
    return _axpb("scalar", call)


@tuned("axpb", "packed", parameters=AXPB)
def axpb_packed(call: Call) -> Run:
    return _axpb("packed", call)


@portable("stencil3", "scalar", parameters=STENCIL)
def stencil_scalar(call: Call) -> Run:
    return _over_elements(STENCIL, "scalar", call)


@tuned("stencil3", "packed", parameters=STENCIL)
def stencil_packed(call: Call) -> Run:
    return _over_elements(STENCIL, "packed", call)


def _sum(function: str, call: Call) -> Run:
    card = call.out.device.attributes
    resident = card["MultiProcessorCount"] * (card["MaxThreadsPerMultiProcessor"] // SUM.threads)
    return _over_elements(SUM, function, call, _zeros(2), most_blocks=resident)


@portable("sum", "scalar", parameters=SUM)
def sum_scalar(call: Call) -> Run:
    return _sum("scalar", call)


@tuned("sum", "packed", parameters=SUM)
def sum_packed(call: Call) -> Run:
    return _sum("packed", call)


def bind_scan(program: Program, call: Call) -> Run:
    size = call.problem.size
    tiles = program.blocks(size, program.defines["ROWS"] * _lanes(call))
    posts = _zeros(tiles + 1)
    launch = program.launcher("scan", call.problem.dtype, tiles, *call.inputs, call.out, size, posts)

    def run() -> None:
        posts.data.memset_async(0, posts.nbytes)
        launch()

    return run


@portable("prefix_sum", "small_tiles", parameters=SMALL_SCAN)
def scan_small_tiles(call: Call) -> Run:
    return bind_scan(SMALL_SCAN, call)


@tuned("prefix_sum", "large_tiles", parameters=LARGE_SCAN)
def scan_large_tiles(call: Call) -> Run:
    return bind_scan(LARGE_SCAN, call)


def bind_potential(program: Program, call: Call) -> Run:
    size = call.problem.size
    side = program.blocks(size, program.defines["HELD"])
    tiles = side * (side + 1) // 2 * program.defines["STRIPS"]
    return program.launcher("potential", call.problem.dtype, tiles, *call.inputs, call.out, size, _zeros(2))


@portable("potential", "small_tiles", parameters=SMALL_PAIRS)
def potential_small_tiles(call: Call) -> Run:
    return bind_potential(SMALL_PAIRS, call)


@tuned("potential", "large_tiles", parameters=LARGE_PAIRS)
def potential_large_tiles(call: Call) -> Run:
    return bind_potential(LARGE_PAIRS, call)


@portable("monte_carlo", "one_each", parameters=WALKS)
def walks_one_each(call: Call) -> Run:
    return WALKS.launcher("walks", call.problem.dtype, call.out.size, call.out, call.problem.size)


@tuned("monte_carlo", "refilled", parameters=REFILLED_WALKS)
def walks_refilled(call: Call) -> Run:
    return REFILLED_WALKS.launcher("walks", call.problem.dtype, call.out.size, call.out, call.problem.size)


@portable("gemm", "shared_tiles", parameters=MATMUL)
def gemm_shared_tiles(call: Call) -> Run:
    (m, k), n = call.inputs[0].shape, call.out.shape[1]
    return MATMUL.launcher(
        "gemm", call.problem.dtype, -(-m // 16) * -(-n // 16), *call.inputs, call.out, m, k, n
    )


@portable("gemv", "warp_rows", parameters=MATMUL)
def gemv_warp_rows(call: Call) -> Run:
    m, k = call.inputs[0].shape
    return MATMUL.launcher("gemv", call.problem.dtype, MATMUL.blocks(32 * m), *call.inputs, call.out, m, k)


@portable("fft", "stockham", parameters=FFT, powers_of_two=True)
def fft_stockham(call: Call) -> Run:
    (source,), half = call.inputs, call.problem.size // 2
    if not half:
        return source.copy
    targets, passes = (call.out, call.out.copy()), []
    for step in range(half.bit_length()):
        target = targets[(half.bit_length() - 1 - step) % 2]  # so that the last pass lands in the output
        passes.append(
            FFT.launcher("pass", call.problem.dtype, FFT.blocks(half), source, target, half, 2**step)
        )
        source = target

    def run() -> None:
        for launch in passes:
            launch()

    return run
