"""Arrays on a lane's GPU: getting them there and back, and keeping those that are used again."""

import contextlib
import sys
import threading
from importlib import import_module
from typing import Any, NamedTuple

from passport.cluster.lanes.inputs import Fetcher, is_numeric
from passport.cluster.lanes.transfers import Transfers
from passport.cluster.tasks.messages import Stored
from passport.cluster.tasks.values import INLINE_BYTES, SCALARS, read_only
from passport.model.lru import ByteLru

CACHE_SHARE = 0.25  # of the GPU's memory
DEVICE = "cuda:0"
_ENTRY_BYTES = 2**20  # charged at least, to bound their number too


class Cached(NamedTuple):
    """The cache's own array. A task gets a copy, so that writing to its argument harms no other."""

    array: Any


class GpuValues:
    def __init__(self, cupy: Any, copy_threads: int) -> None:
        """`cupy` is None where it is not installed."""
        self._cupy = cupy
        self._lock = threading.Lock()
        self._cache_bytes = CACHE_SHARE * cupy.cuda.runtime.memGetInfo()[1] if cupy else 0
        self.cache: ByteLru[Any] = ByteLru(self._cache_bytes)
        self._transfers: Any = cupy and Transfers(cupy, copy_threads)

    def is_array(self, value: Any) -> bool:
        return self._cupy is not None and isinstance(value, self._cupy.ndarray)

    def stage(self, argument: Any, fetcher: Fetcher, scalars_stay: bool) -> Any:
        """`scalars_stay` leaves 0-d arrays on the host, where they behave as NumPy's."""
        if type(argument) is Stored:
            with self._lock:
                if (array := self.cache.get(argument.key)) is not None:
                    return Cached(array)

        def upload(array: Any) -> Any:
            stays = not self._cupy or not is_numeric(array) or (scalars_stay and not array.ndim)
            return read_only(array) if stays else self._transfers.upload(array)

        staged = fetcher.stage(argument, upload)
        if type(argument) is Stored and argument.keep and self.is_array(staged):
            return Cached(self._keep(argument.key, staged)) if staged.nbytes <= self._cache_bytes else staged
        return staged

    def keep_result(self, key: bytes, value: Any) -> None:
        """The next task of a pipeline need not copy it in again. A copy: the function may hold on to it."""
        if self.is_array(value) and INLINE_BYTES <= value.nbytes <= self._cache_bytes / 4:
            with contextlib.suppress(MemoryError):
                self._keep(key, value.copy("A"))

    def _keep(self, key: bytes, array: Any) -> Any:
        with self._lock:
            return self.cache.put(key, array, max(array.nbytes, _ENTRY_BYTES))

    def to_host(self, value: Any) -> Any:
        """None if it is not on the GPU."""
        if self.is_array(value):
            return self._transfers.download(value)
        torch = sys.modules.get("torch")
        return value.detach().cpu() if torch and isinstance(value, torch.Tensor) and value.is_cuda else None

    def to_torch(self, value: Any) -> Any:
        """Also within tuples, lists and dicts. A long list of plain things is passed over."""
        torch, kind = import_module("torch"), type(value)
        if kind is dict:
            return {key: self.to_torch(item) for key, item in value.items()}
        if isinstance(value, tuple) and hasattr(value, "_make"):
            return value._make(map(self.to_torch, value))
        if kind in (list, tuple):
            return value if len(value) > 64 and type(value[0]) in SCALARS else kind(map(self.to_torch, value))
        if self.is_array(value):
            return torch.from_dlpack(value)
        if is_numeric(value):
            return torch.tensor(value, device=DEVICE)
        return value.to(DEVICE) if isinstance(value, torch.Tensor) else value

    def used_bytes(self) -> int:
        torch = sys.modules.get("torch")
        by_torch = torch.cuda.memory_allocated() if torch and torch.cuda.is_initialized() else 0
        return by_torch + (self._cupy.get_default_memory_pool().used_bytes() if self._cupy else 0)

    def synchronize(self) -> None:
        if self._cupy:
            self._cupy.cuda.Stream.null.synchronize()
        elif (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            torch.cuda.synchronize()

    def free_memory(self) -> None:
        with self._lock:
            self.cache.clear()
        if self._cupy:
            self._cupy.fft.config.get_plan_cache().clear()
            self._cupy.get_default_memory_pool().free_all_blocks()
        if torch := sys.modules.get("torch"):
            torch.cuda.empty_cache()
