"""What each op computes: its inputs, a float64 reference, and how far from it a right answer may lie.

The references use NumPy and SciPy alone, so they share no code with the kernels that they judge.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from passport.model.classes import Problem

Array = NDArray[Any]
Shape = tuple[int, ...]
Piece = Callable[[], tuple[int, Array]]  # computes part of a reference: its offset in the output, and values

AXPB_A, AXPB_B = 1.5, 0.25
WALK_GROUP = 256  # samples per output element: few enough that one wrong sample shows
WALK_MAX_STEPS = 255
_PIECE = 2**18  # elements: few enough to keep memory flat, and enough that threads seldom meet at the GIL

# NumPy has no bfloat16, so it travels as its bit pattern.
STORAGE = {"tf32": "float32", "bfloat16": "uint16"}


@dataclass(frozen=True)
class Workload:
    """Inputs are uniform on [-1, 1), in the shapes given."""

    inputs: Callable[[Problem], list[Shape]]
    output: Callable[[Problem], Shape]
    reference: Callable[..., Array | Iterable[Piece]]  # (problem, *inputs); in pieces if it is large
    bound: Callable[[Problem], float]  # on max|difference| / max|reference|
    # The usual size of the result. A result that cancels to less has its bound widened to match.
    magnitude: Callable[[Problem], float] = lambda problem: 0.0
    is_complex: bool = False
    additive: bool = False  # the pieces are terms of a sum, not stretches of an array
    remembered: bool = False  # the answer is short and slow to find, so the node keeps it


def epsilon(problem: Problem) -> float:
    return float(np.finfo(np.float64 if problem.dtype == "float64" else np.float32).eps)


def widen(x: Array) -> Array:
    if x.dtype == np.uint16:
        x = (x.astype(np.uint32) << 16).view(np.float32)
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)


def stencil_by_slices(x: Any, out: Any) -> None:
    """The second difference with zeros beyond both ends, on NumPy or CuPy arrays."""
    np.multiply(x, -2, out=out)
    out[1:] += x[:-1]
    out[:-1] += x[1:]


def _pieces(size: int, values: Callable[[int, int], Array], step: int = _PIECE) -> Iterator[Piece]:
    for start in range(0, size, step):
        yield lambda start=start: (start, values(start, min(start + step, size)))  # type: ignore[misc]


def _axpb(problem: Problem, x: Array) -> Iterator[Piece]:
    return _pieces(x.size, lambda a, b: AXPB_A * widen(x[a:b]) + AXPB_B)


def _stencil(problem: Problem, x: Array) -> Iterator[Piece]:
    def values(start: int, stop: int) -> Array:
        padded = np.empty(stop - start + 2)
        padded[[0, -1]] = 0
        inside = x[max(start - 1, 0) : stop + 1]
        padded[start == 0 :][: inside.size] = inside
        return np.diff(padded, 2)

    return _pieces(x.size, values)


def _scan(problem: Problem, x: Array) -> Iterator[Piece]:
    before = np.cumsum([0, *(x[a : a + _PIECE].sum(dtype=np.float64) for a in range(0, x.size, _PIECE))])
    return _pieces(x.size, lambda a, b: np.cumsum(widen(x[a:b])) + before[a // _PIECE])


def _potential(problem: Problem, points: Array) -> Iterator[Piece]:
    from scipy.spatial.distance import cdist, pdist

    wide = widen(points)

    def rows(start: int, stop: int) -> Array:
        later = cdist(wide[start:stop], wide[stop:])
        return np.reciprocal(later, out=later).sum() + (1 / pdist(wide[start:stop])).sum()

    return _pieces(len(wide), rows, max(2 * _PIECE // len(wide), 1))


def _mix(x: Array) -> Array:
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def _walks(problem: Problem) -> Iterator[Piece]:
    """Each sample walks until its random stream ends it, which takes 8 draws on average."""

    def groups(first: int, last: int) -> Array:
        count = min(last * WALK_GROUP, problem.size) - first * WALK_GROUP
        counter = _mix(np.arange(count, dtype=np.uint32) + np.uint32(first * WALK_GROUP))
        final = np.zeros((last - first) * WALK_GROUP)
        walking, position = np.arange(count), np.zeros(count)
        for _ in range(WALK_MAX_STEPS):
            counter = counter + np.uint32(0x9E3779B9)
            draw = _mix(counter)
            going = np.flatnonzero(draw & 7 != 0)
            if not going.size:
                break
            walking, counter, draw, position = walking[going], counter[going], draw[going], position[going]
            step, back = (draw >> 8) * 2.0**-24, (draw >> 3 & 1).astype(np.float64)
            position = position + step - back * (0.5 * position + 2 * step)
            final[walking] = position
        return np.square(final).reshape(-1, WALK_GROUP).sum(axis=1)

    return _pieces(-(-problem.size // WALK_GROUP), groups, _PIECE // WALK_GROUP)


def _fft(problem: Problem, x: Array) -> Array:
    wide = widen(x)
    # In place saves memory, but NumPy 1 cannot.
    return np.fft.fft(wide) if np.__version__.startswith("1.") else np.fft.fft(wide, out=wide)


def _matmul_bound(problem: Problem) -> float:
    if problem.dtype in ("float16", "bfloat16", "tf32"):
        return 2e-3  # two units in the last of ten bits
    return epsilon(problem) * (4 + 2 * math.sqrt(problem.k or 1))


def _vector(problem: Problem) -> Shape:
    return (problem.size,)


def _one_vector(problem: Problem) -> list[Shape]:
    return [(problem.size,)]


def _running_bound(problem: Problem) -> float:
    """Rounding errors of n additions in a row grow as the root of n."""
    return epsilon(problem) * (4 + 2 * math.sqrt(problem.size))


def _running_magnitude(problem: Problem) -> float:
    return math.sqrt(problem.size / 3)


_MATMUL = Workload(
    lambda p: [(p.m or 0, p.k or 0), (p.k or 0, p.n or 0)],
    lambda p: (p.m or 0, p.n or 0),
    lambda p, a, b: widen(a) @ widen(b),
    _matmul_bound,
    lambda p: math.sqrt(p.k or 1) / 3,
)

WORKLOADS: dict[str, Workload] = {
    "gemm": _MATMUL,
    "gemv": _MATMUL,
    "axpb": Workload(_one_vector, _vector, _axpb, lambda p: 4 * epsilon(p), lambda p: 1),
    "stencil3": Workload(_one_vector, _vector, _stencil, lambda p: 4 * epsilon(p), lambda p: 2),
    "prefix_sum": Workload(_one_vector, _vector, _scan, _running_bound, _running_magnitude),
    "sum": Workload(
        _one_vector, lambda p: (1,), lambda p, x: x.sum(dtype=np.float64), _running_bound, _running_magnitude
    ),
    "potential": Workload(
        lambda p: [(p.size, 3)], lambda p: (1,), _potential, _running_bound, additive=True, remembered=True
    ),
    "fft": Workload(
        _one_vector, _vector, _fft, lambda p: 8 * epsilon(p) * (1 + math.log2(p.size)), is_complex=True
    ),
    "monte_carlo": Workload(
        lambda p: [],
        lambda p: (-(-p.size // WALK_GROUP),),
        _walks,
        lambda p: 64 * epsilon(p),
        lambda p: 1,
        remembered=True,
    ),
}
