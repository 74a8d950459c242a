"""Page-locking the node's object store, so that a GPU reads inputs straight from it.

Ray uses the same pages again and again, so each stretch is locked once, when an input first lies in it.
The locks are on a second mapping of those pages: CUDA refuses a copy that runs past the end of a locked
range, and a task's own copies must not meet that.
"""

import ctypes
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_STRETCH_BYTES = 2**25
_MAY_MOVE = 1


class PageLocks:
    def __init__(self, runtime: Any, store_bytes: float) -> None:
        """`store_bytes` tells the store's own mapping from those of objects that overflowed to disk."""
        self._runtime = runtime
        self._store_bytes = store_bytes
        self._store: range | None = None  # its addresses, once a value from it has been seen
        self._twin = 0
        self._locked: set[int] = set()
        self._refused = False

    def pieces(self, address: int, size_bytes: int) -> list[tuple[int, int, int]] | None:
        """Page-locked twins of a range, as (offset in it, address, bytes). None if there are none."""
        if self._store is None and not self._refused:
            self._find(address)
        if not self._store or address not in self._store or address + size_bytes > self._store.stop:
            return None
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
                remap = ctypes.CDLL(None).mremap
                remap.restype = ctypes.c_ssize_t
                remap.argtypes = [ctypes.c_size_t] * 3 + [ctypes.c_int]
                self._twin = remap(span.start, 0, len(span), _MAY_MOVE)  # an old size of 0 maps it twice
                self._store, self._refused = (None, True) if self._twin == -1 else (span, False)

    def _lock(self, begin: int) -> bool:
        assert self._store
        if begin not in self._locked and not self._refused:
            try:
                self._runtime.hostRegister(
                    self._twin + begin, min(_STRETCH_BYTES, len(self._store) - begin), 0
                )
                self._locked.add(begin)
            except RuntimeError:  # a limit on locked memory, or a store on disk
                self._refused = True
        return begin in self._locked


def _stretches(start: int, stop: int) -> Iterator[tuple[int, int]]:
    for edge in range(start - start % _STRETCH_BYTES, stop, _STRETCH_BYTES):
        yield max(edge, start), min(edge + _STRETCH_BYTES, stop)
