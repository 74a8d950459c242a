"""A lane that owns a GPU. One batch's inputs are copied in while the batch before it computes."""

import contextlib
import io
import os
import pickle
import sys
import threading
import time
from collections import OrderedDict
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import ray
from ray import cloudpickle

from passport.cluster.lanes.cpu import CpuLane, is_numeric, map_arrays
from passport.cluster.lanes.transfers import Transfers
from passport.cluster.tasks import messages as wire
from passport.cluster.tasks.messages import Call, Failure, Receipt, Stored
from passport.kernels import gpus
from passport.kernels.cuda.backend import import_cupy

CACHE_SHARE = 0.25  # of the GPU's memory


class _Cached(NamedTuple):
    """The cache's own array. A task gets a copy, so that writing to its argument harms no other."""

    array: Any


class GpuLane(CpuLane):
    device = "cuda:0"

    def __init__(
        self, gpu_ids: dict[str, str], share: bool, excused: Collection[int], copy_threads: int
    ) -> None:
        """`gpu_ids` maps Ray's names for the node's GPUs to ours."""
        super().__init__()
        self._token = str(ray.get_gpu_ids()[0])
        self._outsider = None if share else gpus.outside_use(gpu_ids[self._token], excused)
        self._cupy: Any = None
        self._cache: OrderedDict[bytes, Any] = OrderedDict()
        self._cache_lock = threading.Lock()
        self._copying = threading.Lock()
        self._broken = False
        # Always the same thread: cuFFT's plans, cuBLAS's handles and a setup's thread state hang on it.
        self._computer = ThreadPoolExecutor(1, "passport-compute")
        if not self._outsider and find_spec("cupy"):
            self._cupy = import_cupy()
            self._transfers = Transfers(self._cupy, copy_threads)
            self._cache_bytes = CACHE_SHARE * self._cupy.cuda.runtime.memGetInfo()[1]

    def hello(self) -> tuple[int, str | None, str | None]:
        return os.getpid(), self._token, self._outsider

    def _run(self, calls: list[Call], threads: int, slots: list[Any]) -> list[Receipt]:
        with self._copying:
            prepared = self._prepare_all(calls, self._cache)
            computing = self._computer.submit(self._compute, prepared, threads, slots)
        del prepared
        return computing.result()

    def _compute(self, prepared: list[Any], threads: int, slots: list[Any]) -> list[Receipt]:
        if self._broken:
            prepared = [(entry[0], None, (wire.NOT_STARTED, None, 0.0, 0.0, 0), 0.0) for entry in prepared]
        return self._execute(prepared, threads, slots)

    def _argument(self, value: Any, arrays: str, fetched: dict[bytes, Any]) -> Any:
        if arrays == "numpy":
            return super()._argument(value, arrays, fetched)
        stored = value if type(value) is Stored else None
        if stored:
            with self._cache_lock:
                if stored.key in self._cache:
                    self._cache.move_to_end(stored.key)
                    return _Cached(self._cache[stored.key])
        value = super()._argument(value, "numpy", fetched)
        if not self._cupy:
            return value
        if stored and stored.keep and is_numeric(value) and value.nbytes <= self._cache_bytes:
            return self._remember(stored.key, self._transfers.upload(value))
        return map_arrays(lambda item: self._transfers.upload(item) if is_numeric(item) else item, value)

    def _remember(self, key: bytes, array: Any) -> _Cached:
        with self._cache_lock:
            self._cache[key] = array
            while (
                len(self._cache) > 4096
                or sum(kept.nbytes for kept in self._cache.values()) > self._cache_bytes
            ):
                self._cache.popitem(last=False)
        return _Cached(array)

    def _call(
        self, function: Any, state: tuple[Any, ...], args: Any, kwargs: dict[str, Any], call: Call
    ) -> tuple[Any, float]:
        start, arrays = time.perf_counter(), call[0][2]

        def own(value: Any) -> Any:
            value = value.array.copy("A") if type(value) is _Cached else value
            return map_arrays(self._to_torch, value) if arrays == "torch" else value

        try:
            value = function(*state, *map(own, args), **{name: own(item) for name, item in kwargs.items()})
        finally:
            self._synchronize()
        compute_s = time.perf_counter() - start
        on_host = self._to_host(value)
        # The next task of a pipeline need not copy this result in again. A copy: the function may keep it.
        is_array = self._cupy and isinstance(value, self._cupy.ndarray)
        if call[4] and is_array and wire.INLINE_BYTES <= value.nbytes <= self._cache_bytes / 4:
            with contextlib.suppress(MemoryError):
                self._remember(call[4], value.copy("A"))
        return on_host, compute_s

    def _synchronize(self) -> None:
        if self._cupy:
            self._cupy.cuda.Stream.null.synchronize()
        elif (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            torch.cuda.synchronize()

    def _to_torch(self, value: Any) -> Any:
        torch = import_module("torch")
        if self._cupy and isinstance(value, self._cupy.ndarray):
            return torch.from_dlpack(value)
        if is_numeric(value):
            return torch.tensor(value, device=self.device)
        return value.to(self.device) if isinstance(value, torch.Tensor) else value

    def _to_host(self, value: Any) -> Any:
        """The value with every array in it moved to the host, however deep in whatever object."""
        if wire.is_scalar(value) or isinstance(value, np.ndarray | np.generic):
            return value
        if (moved := self._move(value)) is not None:
            return moved
        file, buffers, arrays = io.BytesIO(), list[pickle.PickleBuffer](), list[Any]()

        class Mover(cloudpickle.CloudPickler):
            def persistent_id(_, item: Any) -> int | None:
                if (moved := self._move(item)) is None:
                    return None
                arrays.append(moved)
                return len(arrays) - 1

        class Restorer(pickle.Unpickler):
            def persistent_load(self, index: int) -> Any:
                return arrays[index]

        Mover(file, 5, buffer_callback=buffers.append).dump(value)
        return Restorer(io.BytesIO(file.getvalue()), buffers=buffers).load() if arrays else value

    def _move(self, value: Any) -> Any:
        if self._cupy and isinstance(value, self._cupy.ndarray):
            return self._transfers.download(value)
        torch = sys.modules.get("torch")
        return value.detach().cpu() if torch and isinstance(value, torch.Tensor) and value.is_cuda else None

    def _failed(self, error: BaseException, seconds: float) -> Receipt:
        outcome, failure = wire.RAISED, Failure.of(error)
        if type(error).__name__ == "OutOfMemoryError" or "ALLOC_FAILED" in str(error):
            outcome, error.__traceback__ = wire.OUT_OF_MEMORY, None  # its frames hold the arrays
            self._free_memory()
        try:
            self._synchronize()
        except Exception:  # after an illegal access, every later call would fail too
            outcome, self._broken = wire.BROKE_LANE, True
        return outcome, failure, 0.0, seconds, 0

    def _free_memory(self) -> None:
        with self._cache_lock:
            self._cache.clear()
        if self._cupy:
            self._cupy.fft.config.get_plan_cache().clear()
            self._cupy.get_default_memory_pool().free_all_blocks()
        if torch := sys.modules.get("torch"):
            torch.cuda.empty_cache()
