"""Keeps a call that was misjudged as short from holding up the others that its lane was sent."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import ray

from passport.cluster.tasks import messages as wire
from passport.cluster.tasks.messages import Batch, Overrun, Receipt
from passport.cluster.tasks.values import Packed

_PATIENCE_S, _GLANCE_S = 0.25, 0.1


@dataclass(slots=True)
class Progress:
    batch: Batch
    since: float  # when its present call began
    excused_s: float = 0.0  # spent waiting for uploads. It does not count toward the batch's time limit
    waited_s: float | None = None  # for the inputs from other nodes, if all came
    receipts: list[Receipt] = field(default_factory=list)
    slots: dict[int, Any] = field(default_factory=dict)  # large results, by the number of their call
    large: dict[int, Packed] = field(default_factory=dict)  # the same, for later calls to read
    arrived: float = field(default_factory=time.perf_counter)

    def stamps(self) -> wire.Stamps:
        return self.arrived, time.perf_counter()


class Watchdog:
    """It has a thread of its own, so it is helpless while a call holds Python's lock in compiled code."""

    def __init__(self, relay_prefix: str, on_idle: Callable[[], None]) -> None:
        """The name of the node's inspector starts with `relay_prefix`."""
        self._on_idle, self._ended_at = on_idle, 0.0
        self.overruns = 0
        self._relay_prefix = relay_prefix
        self._lock = threading.Lock()
        self._current: Progress | None = None
        self._begun: deque[int] = deque(maxlen=8)
        threading.Thread(target=self._watch, name="passport-watchdog", daemon=True).start()

    def may_start(self, progress: Progress, now: float) -> bool:
        """Ask before each call."""
        with self._lock:
            if progress.batch.overruns < self.overruns:
                return False
            if self._current is not progress:
                self._begun.append(progress.batch.number)
            self._current, progress.since = progress, now
            return True

    def end(self) -> int:
        """Returns the count of overruns for the batch's answer."""
        with self._lock:
            self._current, self._ended_at = None, time.perf_counter()
            return self.overruns

    def _is_late(self) -> bool:
        progress = self._current
        return bool(
            progress
            and progress.batch.short
            and progress.batch.overruns == self.overruns
            and time.perf_counter() - progress.since > _PATIENCE_S
        )

    def _watch(self) -> None:
        while True:
            time.sleep(_GLANCE_S)
            if self._is_late():
                with contextlib.suppress(Exception):  # the inspector may be starting, or gone
                    self._report()
            elif not self._current and time.perf_counter() - self._ended_at > _PATIENCE_S:
                self._on_idle()

    def _report(self) -> None:
        names = [str(name) for name in ray.util.list_named_actors()]
        relay = ray.get_actor(max(name for name in names if name.startswith(self._relay_prefix)))
        with self._lock:
            if not (self._current and self._is_late()):
                return
            self.overruns += 1
            progress, receipts, begun = self._current, self._current.receipts[:], tuple(self._begun)
            overruns = self.overruns
        for index, (outcome, outline, *rest) in enumerate(receipts):
            if outcome == wire.IN_SLOT:
                receipts[index] = (wire.PARKED, (outline, ray.put(progress.slots[index])), *rest)  # type: ignore[assignment]
        relay.call.remote(
            "relay", Overrun(progress.batch.number, receipts, overruns, begun, progress.stamps())
        )
