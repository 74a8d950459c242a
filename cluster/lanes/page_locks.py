"""Page-locking the node's object store, so that a GPU reads inputs straight from it.

Ray uses the same pages again and again, so each stretch is locked once: when an input first lies in it, or
during a pause. Ray fills the store from the bottom, so the stretches below an input take no more memory.
The locks are on a second mapping of those pages: CUDA refuses a copy that runs past the end of a locked
range, and a task's own copies must not meet that.
"""

import ctypes
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Executor
from pathlib import Path
from typing import Any

_STRETCH_BYTES, _PART_BYTES = 2**25, 2**23
_MOST_AHEAD_BYTES = 2**34  # unlocking more would keep an ended lane on its GPU for seconds
_PAUSE_S = 0.05
_MAY_MOVE, _POPULATE_READ = 1, 22
_LIBC = ctypes.CDLL(None)


class PageLocks:
    def __init__(self, runtime: Any, store_bytes: float, helpers: Executor) -> None:
        """`store_bytes` tells the store's own mapping from those of objects that overflowed to disk."""
        self._runtime = runtime
        self._store_bytes = store_bytes
        self._store: range | None = None  # its addresses, once a value from it has been seen
        self._twin = 0
        self._locked: set[int] = set()
        self._refused = False
        self._helpers = helpers
        self._locking = threading.Lock()
        self._asked = threading.Event()

    def pieces(self, address: int, size_bytes: int) -> list[tuple[int, int, int]] | None:
        """The same bytes in the page-locked mapping, as (offset, address, bytes). None if not lockable."""
        if self._store is None and not self._refused:
            self._find(address)
        if not self._store or address not in self._store or address + size_bytes > self._store.stop:
            return None
        self._asked.set()
        start = address - self._store.start
        parts = list(_stretches(start, start + size_bytes))
        if not all(self._lock(begin - begin % _STRETCH_BYTES) for begin, _ in parts):
            return None
        return [(begin - start, self._twin + begin, end - begin) for begin, end in parts]

    def _find(self, address: int) -> None:
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            if b"plasma" not in line:
                continue
            span = range(*(int(end, 16) for end in line.split()[0].split(b"-")))
            if address in span and len(span) >= self._store_bytes:
                remap = _LIBC.mremap
                remap.restype = ctypes.c_ssize_t
                remap.argtypes = [ctypes.c_size_t] * 3 + [ctypes.c_int]
                self._twin = remap(span.start, 0, len(span), _MAY_MOVE)  # an old size of 0 maps it twice
                self._store, self._refused = (None, True) if self._twin == -1 else (span, False)
                threading.Thread(target=self._lock_ahead, name="passport-locks", daemon=True).start()

    def _lock_ahead(self) -> None:
        while not self._refused:
            self._asked.wait()
            self._asked.clear()
            time.sleep(_PAUSE_S)
            with self._locking:
                top = min(max(self._locked, default=0), _MOST_AHEAD_BYTES)
            for begin in range(0, top, _STRETCH_BYTES):
                if self._asked.is_set():
                    break
                self._lock(begin)

    def _lock(self, begin: int) -> bool:
        assert self._store
        with self._locking:
            if begin not in self._locked and not self._refused:
                size_bytes = min(_STRETCH_BYTES, len(self._store) - begin)
                start = self._twin + begin
                try:
                    # The driver would map the pages one by one, and hold up all kernels meanwhile.
                    list(self._helpers.map(_map_pages, range(start, start + size_bytes, _PART_BYTES)))
                    self._runtime.hostRegister(start, size_bytes, 0)
                    self._locked.add(begin)
                except RuntimeError:  # a limit on locked memory, or a store on disk
                    self._refused = True
        return begin in self._locked


def _map_pages(address: int) -> None:
    """Only a hint: it does nothing before Linux 5.14."""
    _LIBC.madvise(ctypes.c_void_p(address), ctypes.c_size_t(_PART_BYTES), _POPULATE_READ)


def _stretches(start: int, stop: int) -> Iterator[tuple[int, int]]:
    for edge in range(start - start % _STRETCH_BYTES, stop, _STRETCH_BYTES):
        yield max(edge, start), min(edge + _STRETCH_BYTES, stop)
