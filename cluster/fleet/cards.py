"""Results that lie on GPUs alone: having them moved to the object store, and freed."""

import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from passport.cluster.fleet.lane_manager import Process
from passport.cluster.fleet.threads import Post, when_ready
from passport.placement import graph_messages as g
from passport.placement.values import Value

EXPORTS_AT_ONCE = 4  # for each lane: storing a value takes several times as long as its download
_MOST_OBJECTS, _MOST_BYTES = 64, 2**24  # in one export
# For each result that the caller reads, so many more of the same function are fetched before it asks.
_READ_AHEAD, _MOST_READ_AHEAD = 3, 64


@dataclass(eq=False, slots=True)
class OnCard:
    """Stands in for a result that exists only on a GPU."""

    process: Process
    key: bytes
    size_bytes: int
    waiters: list[Callable[[], None]] | None = None  # a list while it is being exported


@dataclass
class _Exports:
    """Of one process."""

    queue: deque[OnCard] = field(default_factory=deque)
    values: dict[OnCard, Value] = field(default_factory=dict)  # queued or under way
    calls: int = 0


@dataclass
class _Reading:
    """Of one function's results."""

    unread: OrderedDict[int, "weakref.ref[Value]"] = field(default_factory=OrderedDict)  # by serial
    credit: int = 0


def card_of(value: Value) -> Process | None:
    return value.data.process if type(value.data) is OnCard else None


class Cards:
    def __init__(self, post: Post, report: Callable[[g.Event], None]) -> None:
        self._post = post
        self._report = report
        self._exports: dict[Process, _Exports] = {}
        self._readings: dict[str, _Reading] = {}

    def when_stored(self, values: Iterable[Value], then: Callable[[], None]) -> None:
        """`then` is called once none of them lies on a card alone. Some may have been lost instead."""
        pending = {value.data: value for value in values if card_of(value)}
        for value in pending.values():
            self._report(g.Wanted(value))
        count = len(pending)

        def arrived() -> None:
            nonlocal count
            if not (count := count - 1):
                then()

        for data in pending:
            assert data.waiters is not None
            data.waiters.append(arrived)
        if not pending:
            then()

    def export(self, value: Value, data: OnCard) -> None:
        exports = self._exports.setdefault(data.process, _Exports())
        if not exports.queue:
            self._post(self._send, data.process)  # later, so that others can share its call
        exports.queue.append(data)
        exports.values[data], data.waiters = value, []
        data.process.handovers += 1

    def _send(self, process: Process) -> None:
        exports = self._exports.get(process)
        while exports and exports.queue and exports.calls < EXPORTS_AT_ONCE:
            batch, size_bytes = list[OnCard](), 0
            while exports.queue and len(batch) < _MOST_OBJECTS and size_bytes < _MOST_BYTES:
                batch.append(exports.queue.popleft())
                size_bytes += batch[-1].size_bytes
            exports.calls += 1
            found, *refs = process.remote.send_for(1 + len(batch), "export", [data.key for data in batch])
            when_ready(found, self._post, self._exported, process, batch, refs)

    def _exported(self, process: Process, batch: list[OnCard], refs: list[Any], found: Any) -> None:
        if exports := self._exports.get(process):
            exports.calls -= 1
            for index, data in enumerate(batch):
                process.handovers -= 1
                stored = isinstance(found, list) and found[index]
                self._report(g.Saved(exports.values.pop(data), data, refs[index] if stored else None))
                self._wake(data)
            self._send(process)

    def _wake(self, data: OnCard) -> None:
        for waiter in data.waiters or ():
            self._post(waiter)
        data.waiters = None

    def lose(self, process: Process) -> None:
        """This process has ended, and the results on its GPU are lost."""
        self._report(g.CardLost(process))
        for data in self._exports.pop(process, _Exports()).values:
            self._wake(data)

    # Reading ahead

    def note_kept(self, value: Value) -> None:
        if card_of(value):
            reading = self._readings.setdefault(value.name, _Reading())
            if not value.readers:
                reading.unread[value.serial] = weakref.ref(value)
                self._read_ahead(reading)

    def note_read(self, value: Value) -> None:
        """The caller reads it, and so is likely to read the next ones too."""
        self._report(g.Wanted(value))
        if reading := self._readings.get(value.name):
            reading.credit = min(reading.credit + _READ_AHEAD, _MOST_READ_AHEAD)
            self._read_ahead(reading)

    def forget(self, value: Value) -> None:
        """The caller has dropped its future."""
        if reading := self._readings.get(value.name):
            reading.unread.pop(value.serial, None)

    def _read_ahead(self, reading: _Reading) -> None:
        while reading.credit and reading.unread:
            value = reading.unread.popitem(last=False)[1]()
            if value and card_of(value) and not value.readers and value.data.waiters is None:
                reading.credit -= 1
                self._report(g.Wanted(value))
