"""Arrays on a lane's GPU: getting them there and back, and into the form that a task expects."""

import contextlib
import math
import sys
from functools import cache, partial
from importlib import import_module
from typing import Any

from passport.cluster.lanes.card import Borrowed, Card
from passport.cluster.lanes.gpu_results import bare, is_gpu_tensor
from passport.cluster.lanes.inputs import Fetcher, Staged, is_numeric
from passport.cluster.lanes.transfers import Transfers
from passport.cluster.tasks.messages import Program, Stored
from passport.cluster.tasks.values import SCALARS, Packed, copied, read_only

DEVICE = "cuda:0"
_CROWDED_SHARE = 0.6  # of the GPU's memory


class GpuValues:
    def __init__(self, cupy: Any, copy_threads: int) -> None:
        """`cupy` is None where it is not installed."""
        self._cupy = cupy
        self.transfers: Any = cupy and Transfers(cupy, copy_threads)
        self._total_bytes = cache(self._ask_total_bytes)
        self.written: Any = None  # an event, after which no kernel writes to anything on the card
        self.card = Card(self._capacity_bytes, self._to_storable)
        if cupy:
            self._pool = cupy.get_default_memory_pool()
            cupy.cuda.set_allocator(self._allocate)

    def is_array(self, value: Any) -> bool:
        return self._cupy is not None and isinstance(value, self._cupy.ndarray)

    # To the GPU

    def stage(self, argument: Any, fetcher: Fetcher, program: Program) -> Any:
        if type(argument) is Stored and (found := self.card.copy_of(argument.key)):
            return found
        staged = fetcher.stage(argument, partial(self._upload, program))
        worth_keeping = type(argument) is Stored and argument.keep and self.is_array(staged)
        if worth_keeping and self.card.add(argument.key, packed := bare(staged), original=False):
            return Borrowed(packed)
        return staged

    def _upload(self, program: Program, array: Any) -> Any:
        """A body that serves CPUs too gets 0-d arrays on the host, where they behave as NumPy's."""
        wanted = self._cupy and program.arrays != "numpy" and (array.ndim or not program.like_numpy)
        return self.transfers.upload(array) if wanted and is_numeric(array) else read_only(array)

    def lend(self, borrowed: Borrowed, program: Program) -> Staged:
        """Make an argument of a value on the GPU. The task sees the same as if it had been uploaded."""
        packed = borrowed.packed
        parts = packed.converted(partial(self._upload, program), copied)
        for index, part in enumerate(packed.parts):
            if self.is_array(part):
                if program.arrays == "numpy":
                    parts[index] = read_only(self.to_host(part))
                elif not borrowed.given:
                    parts[index] = part.copy("A")
            elif is_gpu_tensor(part):
                if program.arrays != "torch":
                    parts[index] = self.to_host(part)
                elif not borrowed.given:
                    parts[index] = part.clone()
        return Staged(packed, parts)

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

    # To the host

    def to_host(self, value: Any) -> Any:
        """None if it is not on the GPU."""
        if self.is_array(value):
            return self.transfers.download(value)
        return value.detach().cpu() if is_gpu_tensor(value) else None

    def _to_storable(self, packed: Packed) -> Any:
        if self.written:
            self.written.synchronize()
        with self.transfers.beside_kernels() if self._cupy else contextlib.nullcontext():
            parts = tuple(part if (moved := self.to_host(part)) is None else moved for part in packed.parts)
        # A sealed value stays pickled: unpickling it would reset user classes that the running task uses.
        return packed._replace(parts=parts).storable(None if packed.needs_seal else packed.open(parts))

    def synchronize(self) -> None:
        if self._cupy:
            self._cupy.cuda.Stream.null.synchronize()
        elif (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            torch.cuda.synchronize()

    # Memory

    def _ask_total_bytes(self) -> int:
        return (
            self._cupy.cuda.runtime.memGetInfo() if self._cupy else import_module("torch").cuda.mem_get_info()
        )[1]

    def _capacity_bytes(self) -> float:
        return min(self._total_bytes(), (self._cupy and self._pool.get_limit()) or math.inf)

    def _allocate(self, size_bytes: int) -> Any:
        while True:
            try:
                return self._pool.malloc(size_bytes)
            except MemoryError:
                if size_bytes > self._capacity_bytes() or not self.card.evict_one():
                    raise

    def used_bytes(self) -> int:
        torch = sys.modules.get("torch")
        by_torch = torch.cuda.memory_allocated() if torch and torch.cuda.is_initialized() else 0
        return by_torch + (self._pool.used_bytes() if self._cupy else 0)

    def is_crowded(self) -> bool:
        return bool(self._cupy) and self._pool.used_bytes() > _CROWDED_SHARE * self._capacity_bytes()

    def free_memory(self) -> bool:
        """Empty the GPU's caches. Returns whether any result had to be moved off it."""
        crowded = self.card.evict_all()
        if self._cupy:
            self._cupy.fft.config.get_plan_cache().clear()
            self._pool.free_all_blocks()
        if torch := sys.modules.get("torch"):
            torch.cuda.empty_cache()
        return crowded
