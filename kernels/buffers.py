"""Random inputs and outputs for a whole panel. Problems share memory, so all can stay ready at once."""

import math
from collections.abc import Iterable
from concurrent.futures import Executor
from typing import Any

import numpy as np

from passport.kernels.backend import Session
from passport.kernels.workloads import STORAGE, WORKLOADS, Array, Shape
from passport.model.classes import ITEM_BYTES, Problem

_ALIGN = 64  # bytes, and also the padding between inputs in elements
_STRETCH = 2**20


def aligned(size_bytes: int, offset: int = 0) -> Array:
    raw = np.empty(size_bytes + 4096 + offset, np.uint8)
    return raw[-raw.ctypes.data % 4096 + offset :][:size_bytes]


def _reals(problem: Problem, shape: Shape) -> int:
    count = math.prod(shape) * (2 if WORKLOADS[problem.op].is_complex else 1)
    return -(-count // _ALIGN) * _ALIGN


def input_elements(problem: Problem) -> int:
    return sum(_reals(problem, shape) for shape in WORKLOADS[problem.op].inputs(problem))


def output_bytes(problem: Problem) -> int:
    return _reals(problem, WORKLOADS[problem.op].output(problem)) * max(ITEM_BYTES[problem.dtype], 4)


def data_bytes(problem: Problem) -> int:
    return input_elements(problem) * ITEM_BYTES[problem.dtype] + output_bytes(problem)


def _view(flat: Array, problem: Problem, shape: Shape) -> Array:
    if WORKLOADS[problem.op].is_complex:
        flat = flat[: 2 * math.prod(shape)].view(np.result_type(flat.dtype, np.complex64))
    return flat[: math.prod(shape)].reshape(shape)


class HostBuffers:
    """One random pool per dtype, of which each input is a stretch, and one space for all outputs."""

    def __init__(self, problems: Iterable[Problem], copy_bytes: int, helpers: Executor) -> None:
        lengths = {"float32": copy_bytes // 4}
        out_bytes = copy_bytes
        for problem in problems:
            storage = STORAGE.get(problem.dtype, problem.dtype)
            lengths[storage] = max(lengths.get(storage, 0), input_elements(problem))
            out_bytes = max(out_bytes, output_bytes(problem))
        self._pools = {storage: _random(storage, length, helpers) for storage, length in lengths.items()}
        # Off by half a page: equal offsets in a page make loads wait for unrelated stores.
        self._out = aligned(out_bytes, 2048)
        self.copy_source = self._pools["float32"][: copy_bytes // 4]
        self.copy_target = self._out[:copy_bytes].view(np.float32)

    def inputs(self, problem: Problem) -> list[Array]:
        pool, arrays = self._pools[STORAGE.get(problem.dtype, problem.dtype)], []
        for shape in WORKLOADS[problem.op].inputs(problem):
            arrays.append(_view(pool, problem, shape))
            pool = pool[_reals(problem, shape) :]
        return arrays

    def output(self, problem: Problem) -> Array:
        dtype = "float32" if problem.dtype in STORAGE else problem.dtype
        return _view(
            self._out[: output_bytes(problem)].view(dtype), problem, WORKLOADS[problem.op].output(problem)
        )


def _random(storage: str, length: int, helpers: Executor) -> Array:
    """Seeded, so that every device of a fleet gets the same numbers."""
    pool = aligned(length * np.dtype(storage).itemsize).view(storage)

    def fill(start: int) -> None:
        part = pool[start : start + _STRETCH]
        values = np.random.default_rng(start).random(
            part.size, np.float64 if storage == "float64" else np.float32
        )
        values *= 2
        values -= 1
        part[:] = values.view(np.uint32) >> 16 if storage == "uint16" else values

    list(helpers.map(fill, range(0, length, _STRETCH)))
    return pool


class DeviceBuffers:
    """The device's twin of each host array, made once."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self._twins: dict[tuple[int, Shape, str], Any] = {}

    def twin(self, array: Array) -> Any:
        key = (array.ctypes.data, array.shape, array.dtype.str)
        if key not in self._twins:
            self._twins[key] = self.session.put(array)
        return self._twins[key]
