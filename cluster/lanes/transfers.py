"""Moving arrays between the host and a GPU at the link's speed.

A plain copy from ordinary memory is staged by the driver on one thread, at a seventh of that speed.
What cannot be page-locked where it lies is staged here, on several.
"""

import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import ray

from passport.cluster.lanes.page_locks import PageLocks
from passport.cluster.runtime.connect import live_nodes

_CHUNK_BYTES = 2**22
_SMALL_BYTES = 2**20
_MOST_PINNED_BYTES = 2**30  # for one result


class Transfers:
    def __init__(self, cupy: Any, threads: int) -> None:
        self._cupy = cupy
        self._threads = threads
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._download_stream = cupy.cuda.Stream(non_blocking=True)
        self._helpers = ThreadPoolExecutor(threads, "passport-copy")
        self._stages = threading.local()
        node = live_nodes()[ray.get_runtime_context().get_node_id()]
        self._locks = PageLocks(cupy.cuda.runtime, node["Resources"]["object_store_memory"], self._helpers)

    def upload(self, array: Any) -> Any:
        """Returns once the data is there, except within `without_waiting`. Kernels run on meanwhile."""
        order = _order(array)
        # From this stream's own pool: a kernel may still be using a block of the default stream's.
        with self._stream:
            target = self._cupy.empty(array.shape, array.dtype, order)
        source = np.ravel(array, order).view(np.uint8)
        # Only what is read-only can lie in the object store.
        stored = source.size > _SMALL_BYTES and not source.flags.writeable
        if stored and (pieces := self._locks.pieces(source.ctypes.data, source.size)):
            for offset, address, size_bytes in pieces:
                (target.data + offset).copy_from_host_async(address, size_bytes, self._stream)
            if (sources := getattr(self._stages, "sources", None)) is None:
                self._stream.synchronize()
            else:
                sources.append(source)
        elif source.size > _SMALL_BYTES:
            self._stream.synchronize()  # an abandoned upload may still write to that memory
            # Shared, so that a delayed thread holds up no other.
            starts = iter(range(0, source.size, _CHUNK_BYTES))
            count = min(self._threads, -(-source.size // _CHUNK_BYTES))
            for job in [self._helpers.submit(self._stage, source, target.data, starts) for _ in range(count)]:
                job.result()
        elif source.size:
            target.data.copy_from_host_async(source.ctypes.data, source.size, self._stream)
            self._stream.synchronize()
        return target

    @contextlib.contextmanager
    def without_waiting(self) -> Iterator[None]:
        """So that the link stays busy while this thread prepares the next upload. See `mark`."""
        self._stages.sources = []  # held, or Ray could reuse their pages
        try:
            yield
        finally:
            self.mark().synchronize()
            self._stages.sources = None

    def mark(self) -> Any:
        """An event for the end of all uploads so far."""
        return self._stream.record(self._cupy.cuda.Event(disable_timing=True))

    def _stage(self, source: Any, target: Any, starts: Any) -> None:
        """Fill one page-locked buffer while the other is being sent."""
        cuda, stage = self._cupy.cuda, self._stages
        if not hasattr(stage, "stream"):
            stage.stream = cuda.Stream(non_blocking=True)
            stage.buffers = [(self._pinned(_CHUNK_BYTES), cuda.Event(disable_timing=True)) for _ in range(2)]
        for turn, start in enumerate(starts):
            (buffer, sent), chunk = stage.buffers[turn % 2], source[start : start + _CHUNK_BYTES]
            sent.synchronize()
            np.copyto(buffer[: chunk.size], chunk)
            (target + start).copy_from_host_async(buffer.ctypes.data, chunk.size, stage.stream)
            sent.record(stage.stream)
        stage.stream.synchronize()

    def download(self, array: Any) -> Any:
        """A 0-d array comes back as a scalar, which is what NumPy's reductions return."""
        if not _SMALL_BYTES < array.nbytes <= _MOST_PINNED_BYTES:
            return array.get(order="A")[()] if not array.ndim else array.get(order="A")
        order = _order(array)
        target = self._pinned(array.nbytes).view(array.dtype).reshape(array.shape, order=order)
        return self._cupy.asarray(array, order=order).get(out=target)

    def beside_kernels(self) -> Any:
        """A context in which this thread's downloads wait for no kernel."""
        return self._download_stream

    def _pinned(self, size_bytes: int) -> Any:
        return np.frombuffer(self._cupy.cuda.alloc_pinned_memory(size_bytes), np.uint8, size_bytes)


def _order(array: Any) -> Any:
    return "F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C"
