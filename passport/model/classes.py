"""Kernel classes and problems. Plain tuples, so that a query never waits for pydantic's import."""

import math
from collections.abc import Callable
from typing import NamedTuple

from passport.model.errors import UsageError, unknown
from passport.model.units import format_size

# Bytes per real element in memory. TF32 is stored as float32 and rounded by the matrix units.
ITEM_BYTES = {"float32": 4, "float64": 8, "float16": 2, "bfloat16": 2, "tf32": 4}


class Problem(NamedTuple):
    """What is computed. Only matrix products have m, k and n."""

    kernel_class: str
    op: str
    dtype: str
    size: int
    m: int | None = None
    k: int | None = None
    n: int | None = None

    @property
    def volume(self) -> int:
        """Multiply-adds of a matrix product."""
        return (self.m or 0) * (self.k or 0) * (self.n or 0)

    @property
    def is_regular(self) -> bool:
        """Whether `size` alone describes it, so that it lies on its op's curve."""
        return self.m is None or self == make_problem(self.kernel_class, self.op, self.dtype, self.size)

    def __str__(self) -> str:
        shape = format_size(self.size) if self.m is None else f"{self.m}x{self.k}x{self.n}"
        return f"{self.op} {self.dtype} {shape}"


class KernelClass(NamedTuple):
    name: str
    ops: tuple[str, ...]  # the first one ranks the class
    size_unit: str
    reference_size: int  # frozen: history hangs on it
    throughput_unit: str
    work: Callable[[Problem], float]  # in the throughput's unit, times seconds
    exponent: float = 1.0  # time grows as size ** exponent
    returns_array: bool = True


def _bytes(passes: int) -> Callable[[Problem], float]:
    return lambda problem: passes * problem.size * ITEM_BYTES[problem.dtype] / 1e9


def _matmul(problem: Problem) -> float:
    return 2 * problem.volume / 1e9


def _pairs(problem: Problem) -> float:
    return problem.size * (problem.size - 1) / 2e9


def _fft(problem: Problem) -> float:
    return 5 * problem.size * math.log2(max(problem.size, 2)) / 1e9


def _samples(problem: Problem) -> float:
    return problem.size / 1e6


CLASSES = {
    entry.name: entry
    for entry in (
        KernelClass("dense_linear", ("gemm", "gemv"), "rows", 2048, "GFLOP/s", _matmul, 3),
        KernelClass("elementwise", ("axpb",), "elements", 2**26, "GB/s", _bytes(2)),
        KernelClass("reduction", ("sum",), "elements", 2**26, "GB/s", _bytes(1), 1, False),
        KernelClass("stencil", ("stencil3",), "elements", 2**26, "GB/s", _bytes(2)),
        KernelClass("scan", ("prefix_sum",), "elements", 2**26, "GB/s", _bytes(2)),
        KernelClass("all_pairs", ("potential",), "points", 2**14, "Gpairs/s", _pairs, 2, False),
        KernelClass("fft", ("fft",), "elements", 2**22, "GFLOP/s", _fft, 1.05),
        KernelClass("divergent", ("monte_carlo",), "samples", 2**22, "Msamples/s", _samples, 1, False),
    )
}
BUILT_IN_CLASSES = frozenset(CLASSES)


def add_class(entry: KernelClass) -> None:
    if entry.name in BUILT_IN_CLASSES:
        raise UsageError(f"class {entry.name!r} is built in, and frozen: choose another name")
    CLASSES[entry.name] = entry


def class_key(name: str) -> str:
    """A class name as people type it, in its stored form."""
    return str(name).strip().lower().replace("-", "_")


def find_class(name: str) -> KernelClass:
    """By its own name, or by that of one of its ops: `gemm` finds `dense_linear`."""
    named = {op: entry for entry in CLASSES.values() for op in entry.ops} | CLASSES
    if class_key(name) not in named:
        raise unknown("class", name, CLASSES)
    return named[class_key(name)]


def find_dtype(name: str) -> str:
    if name.lower() not in ITEM_BYTES:
        raise unknown("dtype", name, ITEM_BYTES)
    return name.lower()


def size_class(size: float) -> int:
    return max(int(size), 1).bit_length() - 1


def make_problem(kernel_class: str, op: str, dtype: str, size: int | tuple[int, int, int]) -> Problem:
    """The one place that derives a problem's key. A shape's size is the side of the cube of its volume."""
    if isinstance(size, tuple):
        return Problem(kernel_class, op, dtype, round(math.prod(size) ** (1 / 3)), *size)
    if kernel_class == "dense_linear":
        return Problem(kernel_class, op, dtype, size, size, size, 1 if op == "gemv" else size)
    return Problem(kernel_class, op, dtype, size)
