"""The complex 1-D FFT."""

import math
from functools import partial

import numpy as np

from passport.kernels.backend import Call, Run
from passport.kernels.declare import kernel


@kernel("fft", "scipy", family="library", boost=2)
def fft_scipy(call: Call) -> Run:
    import scipy.fft

    return partial(scipy.fft.fft, call.inputs[0], workers=call.threads)


@kernel("fft", "four_step", family="tuned")
def fft_four_step(call: Call) -> Run:
    """As two batches of short transforms, which fit the cache and which SciPy can spread over threads."""
    import scipy.fft

    (x,), size = call.inputs, call.problem.size
    rows = next(d for d in range(math.isqrt(size), 0, -1) if size % d == 0)
    grid = x.reshape(rows, -1)
    twiddles = np.empty_like(grid)
    for row in range(rows):
        twiddles[row] = np.exp(-2j * np.pi * row / size * np.arange(grid.shape[1]))
    transposed = call.out.reshape(-1, rows)

    def run() -> None:
        columns = scipy.fft.fft(grid, axis=0, workers=call.threads)
        columns *= twiddles
        done = scipy.fft.fft(columns, axis=1, workers=call.threads, overwrite_x=True)
        for row in range(0, rows, 16):  # in bands, so that every cache line written is written whole
            transposed[:, row : row + 16] = done[row : row + 16].T

    return run
