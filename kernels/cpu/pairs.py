"""All pairs: the sum of 1/distance."""

import numpy as np
from numba import prange

from passport.kernels.backend import Call, Run
from passport.kernels.declare import kernel
from passport.kernels.workloads import Array
from passport.model.compiling import jit


@jit()
def _inverse(dx: float, dy: float, dz: float, one: float) -> float:
    return one / np.sqrt(dx * dx + dy * dy + dz * dz)


@jit()
def _row(axes: Array, i: int, start: int, stop: int) -> float:
    x, y, z = axes[0][start:stop], axes[1][start:stop], axes[2][start:stop]
    xi, yi, zi, one = axes[0, i], axes[1, i], axes[2, i], axes.dtype.type(1)
    total = axes.dtype.type(0)
    for j in range(x.size):
        total += _inverse(x[j] - xi, y[j] - yi, z[j] - zi, one)
    return total


@jit()
def _two_rows(axes: Array, i: int) -> float:
    """Two points against all later ones, for one set of loads."""
    x, y, z = axes[0][i + 2 :], axes[1][i + 2 :], axes[2][i + 2 :]
    xa, ya, za, xb, yb, zb = (
        axes[0, i],
        axes[1, i],
        axes[2, i],
        axes[0, i + 1],
        axes[1, i + 1],
        axes[2, i + 1],
    )
    one, total = axes.dtype.type(1), axes.dtype.type(0)
    for j in range(x.size):
        total += _inverse(x[j] - xa, y[j] - ya, z[j] - za, one) + _inverse(
            x[j] - xb, y[j] - yb, z[j] - zb, one
        )
    return total + _inverse(xa - xb, ya - yb, za - zb, one)


@jit()
def _rows(axes: Array, part: int, parts: int, paired: bool) -> float:
    """Rows are dealt out in turn, since they get shorter."""
    count, total, height = axes.shape[1], 0.0, 2 if paired else 1
    for i in range(part * height, count - 1, parts * height):
        total += _two_rows(axes, i) if paired else _row(axes, i, i + 1, count)
    return total


@jit(parallel=True)
def _all_rows(axes: Array, threads: int, paired: bool) -> float:
    total = 0.0
    for part in prange(threads):
        total += _rows(axes, np.intp(part), threads, paired)
    return total


def _bind(call: Call, paired: bool) -> Run:
    def run() -> None:
        axes = np.ascontiguousarray(call.inputs[0].T)
        call.out[0] = (
            _rows(axes, 0, 1, paired) if call.threads == 1 else _all_rows(axes, call.threads, paired)
        )

    return run


@kernel("potential", "loop")
def potential_loop(call: Call) -> Run:
    return _bind(call, False)


@kernel("potential", "two_rows", family="tuned", boost=2)
def potential_two_rows(call: Call) -> Run:
    return _bind(call, True)


@kernel("potential", "scipy", family="library", threaded=False, emulated=("float32",))
def potential_scipy(call: Call) -> Run:
    from scipy.spatial.distance import cdist, pdist

    (points,) = call.inputs
    height = max(2**18 // len(points), 1)

    def run() -> None:
        bands = ((points[i : i + height], points[i + height :]) for i in range(0, len(points), height))
        call.out[0] = sum((1 / pdist(band)).sum() + (1 / cdist(band, later)).sum() for band, later in bands)

    return run
