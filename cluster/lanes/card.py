"""The values that a lane keeps on its GPU, and what becomes of them when that fills up.

A result that exists nowhere else moves to the object store. A copy of a stored value is just dropped.
"""

import contextlib
import math
import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import ray

from passport.cluster.tasks.messages import Stored
from passport.cluster.tasks.values import Packed, pack
from passport.model.lru import ByteLru

# Of the GPU's memory. The rest is for the running task, which may use a library that cannot ask for room.
_KEPT_SHARE, _COPIES_SHARE = 0.5, 0.25
_ENTRY_BYTES = 2**17  # each value counts as at least this large, which bounds their number too


class Borrowed(NamedTuple):
    """A value with arrays on the GPU. A task gets copies, so that writing to them harms no other."""

    packed: Packed
    given: bytes | None = None  # its key, if the card has let go of it, so that the task needs no copies
    is_copy: bool = False  # of a value in the object store


class Card:
    """Any thread may call it."""

    def __init__(self, capacity_bytes: Callable[[], float], to_storable: Callable[[Packed], Any]) -> None:
        self._capacity_bytes = capacity_bytes
        self._to_storable = to_storable
        self._lock = threading.RLock()
        self._originals: ByteLru[Packed] = ByteLru(math.inf)
        self._copies: ByteLru[Packed] = ByteLru(math.inf)
        self._moved: dict[bytes, Stored] = {}  # originals that had to leave
        self._exporting: set[bytes] = set()

    def __contains__(self, key: object) -> bool:
        return key in self._copies

    def add(self, key: bytes, packed: Packed, *, original: bool) -> bool:
        """Whether it was taken. A copy may be too large."""
        capacity_bytes, originals, copies = self._capacity_bytes(), self._originals, self._copies
        if not original and packed.size_bytes > _COPIES_SHARE * capacity_bytes:
            return False
        with self._lock:
            (originals if original else copies).put(key, packed, max(packed.size_bytes, _ENTRY_BYTES))
            while copies.size_bytes > _COPIES_SHARE * capacity_bytes:
                copies.pop_oldest()
            # The newest is the likeliest to be read next, however large it is.
            while originals.size_bytes + copies.size_bytes > _KEPT_SHARE * capacity_bytes and (
                copies or (original and len(originals) > 1)
            ):
                self.evict_one()
        return True

    def copy_of(self, key: bytes) -> Borrowed | None:
        with self._lock:
            packed = self._copies.get(key)
        return packed and Borrowed(packed, is_copy=True)

    def take(self, key: bytes, last: bool) -> Borrowed | Stored | None:
        """`last`: no other task will read it."""
        with self._lock:
            if last and key not in self._exporting and (packed := self._originals.pop(key)):
                return Borrowed(packed, key)
            if packed := self._originals.get(key):
                return Borrowed(packed)
            return self.copy_of(key) or self._moved.get(key)

    def export(self, key: bytes) -> Any:
        """What to put in the object store, after which the card has only a copy. None if it is gone."""
        with self._lock:
            packed, moved = self._originals.get(key), self._moved.get(key)
            self._exporting.add(key)
        try:
            if moved:
                return pack(value := ray.get(moved.ref)).storable(value)
            return packed and self._to_storable(packed)
        finally:
            with self._lock:
                self._exporting.discard(key)
                self._moved.pop(key, None)
                if packed and self._originals.pop(key):
                    self.add(key, packed, original=False)

    def drop(self, keys: Iterable[bytes]) -> None:
        with self._lock:
            for key in keys:
                self._originals.pop(key)
                self._copies.pop(key)
                self._moved.pop(key, None)

    def evict_one(self) -> bool:
        """False if the card is empty."""
        with self._lock:
            if self._copies:
                self._copies.pop_oldest()
            elif self._originals:
                key, packed = self._originals.pop_oldest()
                with contextlib.suppress(Exception):  # then it is lost, and the Fleet has it made again
                    self._moved[key] = Stored(
                        ray.put(self._to_storable(packed)), key, packed.size_bytes, False
                    )
            else:
                return False
        return True

    def evict_all(self) -> bool:
        """Whether it held any original."""
        with self._lock:
            crowded = bool(self._originals)
            while self.evict_one():
                pass
        return crowded
