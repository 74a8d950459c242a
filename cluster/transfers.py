"""Moving arrays between the host and a GPU at the link's speed.

A plain copy from ordinary memory is staged by the driver on one thread, at a seventh of that speed.
"""

import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

_CHUNK_BYTES = 2**22
_SMALL_BYTES = 2**20
_MOST_PINNED_BYTES = 2**30  # for one result


class Transfers:
    def __init__(self, cupy: Any, threads: int) -> None:
        self._cupy = cupy
        self._threads = threads
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._helpers = ThreadPoolExecutor(threads, "passport-copy")
        self._stages = threading.local()

    def upload(self, array: Any) -> Any:
        """Returns once the data is there. Kernels on the default stream run on meanwhile."""
        order = "F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C"
        # Memory from this stream's own pool: a block from the default stream's may still be in a kernel's use.
        with self._stream:
            target = self._cupy.empty(array.shape, array.dtype, order)
        source = np.ravel(array, order).view(np.uint8)
        if source.size > _SMALL_BYTES:
            starts = iter(
                range(0, source.size, _CHUNK_BYTES)
            )  # shared, so a delayed thread holds up no other
            count = min(self._threads, -(-source.size // _CHUNK_BYTES))
            for job in [self._helpers.submit(self._stage, source, target.data, starts) for _ in range(count)]:
                job.result()
        elif source.size:
            target.data.copy_from_host_async(source.ctypes.data, source.size, self._stream)
            self._stream.synchronize()
        return target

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
        order = "F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C"
        target = self._pinned(array.nbytes).view(array.dtype).reshape(array.shape, order=order)
        return self._cupy.asarray(array, order=order).get(out=target)

    def _pinned(self, size_bytes: int) -> Any:
        return np.frombuffer(self._cupy.cuda.alloc_pinned_memory(size_bytes), np.uint8, size_bytes)
