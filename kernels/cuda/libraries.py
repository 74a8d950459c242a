"""The GPU kernels that cuBLAS, cuFFT and CuPy supply."""

from functools import partial

import numpy as np

from passport.kernels.backend import Call, Run
from passport.kernels.declare import kernel
from passport.kernels.workloads import AXPB_A, AXPB_B, stencil_by_slices

library = partial(kernel, backend="cuda", family="library", needs=("cupy",))

# dtype -> cudaDataType of the inputs and of the output, and cublasComputeType. The last is named outright,
# or CUPY_TF32 could turn a float32 probe into a TF32 one.
_GEMM_TYPES = {
    "float32": (0, 0, 68),
    "float64": (1, 1, 70),
    "float16": (2, 2, 68),
    "bfloat16": (14, 0, 68),
    "tf32": (0, 0, 77),
}


@library("gemm", "cublas", dtypes=("float32", "float64", "float16"), boost=10)
@library("gemm", "cublas_bfloat16", dtypes=("bfloat16",), output_dtypes=("float32",), compute_capability=8.0)
@library("gemm", "cublas_tf32", dtypes=("tf32",), output_dtypes=("float32",), compute_capability=8.0)
@library("gemv", "cublas", boost=10)
def matmul_cublas(call: Call) -> Run:
    import cupy
    from cupy_backends.cuda.libs import cublas

    (a, b), out = call.inputs, call.out
    (m, k), n = a.shape, b.shape[1]
    in_type, out_type, compute_type = _GEMM_TYPES[call.problem.dtype]
    scales = np.array([1, 0], "float64" if call.problem.dtype == "float64" else "float32")
    handle = cupy.cuda.device.get_cublas_handle()
    # cuBLAS is column-major, so it is asked for the transpose: Bt times At.
    operands = (b.data.ptr, in_type, n, a.data.ptr, in_type, k)
    result = (out.data.ptr, out_type, n, compute_type, cublas.CUBLAS_GEMM_DEFAULT)

    def run() -> None:
        one = scales.ctypes.data
        cublas.gemmEx(handle, 0, 0, n, m, k, one, *operands, one + scales.itemsize, *result)

    return run


@library("fft", "cufft", boost=10)
def fft_cufft(call: Call) -> Run:
    from cupy.cuda import cufft

    kind = cufft.CUFFT_Z2Z if call.problem.dtype == "float64" else cufft.CUFFT_C2C
    return partial(
        cufft.Plan1d(call.problem.size, kind, 1).fft, call.inputs[0], call.out, cufft.CUFFT_FORWARD
    )


@library("axpb", "cupy")
def axpb_cupy(call: Call) -> Run:
    import cupy

    return lambda: cupy.add(cupy.multiply(call.inputs[0], AXPB_A, out=call.out), AXPB_B, out=call.out)


@library("stencil3", "cupy")
def stencil_cupy(call: Call) -> Run:
    return partial(stencil_by_slices, call.inputs[0], call.out)


@library("sum", "cupy")
def sum_cupy(call: Call) -> Run:
    return call.inputs[0].sum


@library("prefix_sum", "cupy")
def scan_cupy(call: Call) -> Run:
    return call.inputs[0].cumsum
