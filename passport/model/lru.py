"""A cache that is bounded in bytes."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Any


class ByteLru[T]:
    """Drops what was used longest ago. The newest entry stays, however large it is."""

    def __init__(self, most_bytes: float) -> None:
        self._most_bytes = most_bytes
        self._entries: OrderedDict[Hashable, tuple[T, float]] = OrderedDict()
        self.size_bytes = 0.0

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, key: Hashable) -> T | None:
        if (entry := self._entries.get(key)) is None:
            return None
        self._entries.move_to_end(key)
        return entry[0]

    def put(self, key: Hashable, value: T, size_bytes: float) -> T:
        self.size_bytes += size_bytes - self._entries.pop(key, (value, 0))[1]
        self._entries[key] = value, size_bytes
        while self.size_bytes > self._most_bytes and len(self._entries) > 1:
            self.pop_oldest()
        return value

    def pop(self, key: Hashable) -> T | None:
        value, size_bytes = self._entries.pop(key, (None, 0))
        self.size_bytes -= size_bytes
        return value

    def pop_oldest(self) -> tuple[Any, T]:
        key, (value, size_bytes) = self._entries.popitem(last=False)
        self.size_bytes -= size_bytes
        return key, value

    def clear(self) -> None:
        self._entries.clear()
        self.size_bytes = 0.0
