"""Chooses tasks to send ahead: to the lane that is making their inputs, before those inputs exist.

Such a task is a follower. If the lane does not make its inputs after all, the task comes back and waits as
usual. `sending_ahead.py` decides whether sending one pays.
"""

import heapq
import math
import weakref
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sized
from typing import Protocol

from passport.cost import Work
from passport.placement.messages import LaneId, Run
from passport.placement.planner import BATCH_S, GPU_BATCH_S, MOST_BATCHED, Planner
from passport.placement.values import State, Value

_MOST_INPUTS = 16  # a task is looked at whenever one of its inputs moves on
_MOST_DECLINED = 8  # in one go
Heap = list[tuple[int, int, "weakref.ref[Value]"]]  # the highest priority first, and then the oldest


class Batch(Protocol):
    """A run that its lane has been sent."""

    run: Run
    turn: int  # its place in that lane's order

    @property
    def tasks(self) -> Sized: ...


class Following[B: Batch](ABC):
    """A subclass stands for the lanes: real ones, or simulated ones."""

    def __init__(self, planner: Planner, places: Mapping[Value, tuple[B, int]]) -> None:
        """`places` has the batch of each task that is at a lane, and its place in it."""
        self._planner = planner
        self._places = places
        self._candidates: dict[B, Heap] = {}  # by a batch that makes one of their inputs

    @abstractmethod
    def priority(self, task: Value) -> int | None:
        """The task's priority. None if it may not be sent ahead."""

    @abstractmethod
    def is_at_lane(self, batch: B) -> bool: ...

    @abstractmethod
    def held(self, lane: LaneId) -> Collection[B]:
        """The lane's batches, the oldest first. Empty if nothing may follow them."""

    @abstractmethod
    def can_read(self, value: Value, lane: LaneId) -> bool:
        """Whether the value exists where this lane can get it: not only on another GPU."""

    @abstractmethod
    def work(self, task: Value, lane: LaneId) -> Work | None:
        """The task's work as it will be on that lane. None if that cannot be known yet."""

    @abstractmethod
    def start(self, task: Value) -> bool:
        """Mark the task as running. False if it is no longer wanted."""

    @abstractmethod
    def dispatch(self, run: Run) -> B: ...

    def consider(self, task: Value) -> None:
        """Call it when a task begins to wait, and when one of its inputs is sent or made."""
        if (priority := self._priority_if_eligible(task)) is not None:
            places = filter(None, map(self._places.get, task.inputs))
            if latest := max((batch for batch, _ in places), key=lambda batch: batch.turn, default=None):
                _push(self._candidates.setdefault(latest, []), task, priority)

    def send(self) -> None:
        """Send at most one batch to each lane. The planner must have been given all events so far."""
        lanes: dict[LaneId, list[Heap]] = {}
        for batch, heap in list(self._candidates.items()):
            if heap and self.is_at_lane(batch):
                lanes.setdefault(batch.run.lane, []).append(heap)
            else:
                del self._candidates[batch]
        for lane, heaps in lanes.items():
            if held := self.held(lane):
                self._send_to(lane, held, heaps)

    def _priority_if_eligible(self, task: Value) -> int | None:
        if task.state is not State.WAITING or task.faults or len(task.inputs) > _MOST_INPUTS:
            return None
        return self.priority(task)

    def _send_to(self, lane: LaneId, held: Collection[B], heaps: list[Heap]) -> None:
        planner = self._planner
        if (least_priority := planner.least_priority_behind(lane)) == math.inf:
            return
        ends_s: dict[B, float] = {}  # from now
        now, held_s, added_s = planner.pools.now, 0.0, 0.0
        for batch in held:
            ends_s[batch] = held_s = held_s + batch.run.predicted_s * len(batch.tasks)
        chosen: dict[Value, float] = {}  # and when each ends
        next_ones: Heap = []
        heaps.append(next_ones)
        declined, most_s = 0, BATCH_S if planner.pools.lane(lane).pool.is_cpu else GPU_BATCH_S
        while added_s < most_s and len(chosen) < MOST_BATCHED and declined < _MOST_DECLINED:
            heap = min(filter(None, heaps), key=lambda each: each[0][:2], default=None)
            if heap is None or -heap[0][0] < least_priority:
                break
            task = heapq.heappop(heap)[2]()
            if task is None or task.state is not State.WAITING or task in chosen:
                continue
            if (ready_s := self._ready_s(task, lane, ends_s, chosen)) is None:
                continue
            work = self.work(task, lane)
            cost_s = work and planner.quote_behind(lane, work, now + ready_s, added_s, task)
            if not isinstance(cost_s, float):
                declined += 1
            elif self.start(task):
                added_s += cost_s
                chosen[task] = held_s + added_s
                for reader in task.readers:
                    if (priority := self._priority_if_eligible(reader)) is not None:
                        _push(next_ones, reader, priority)
        if chosen:
            run = Run(lane, list(chosen), added_s / len(chosen), ahead=True)
            self._candidates[self.dispatch(run)] = next_ones

    def _ready_s(
        self, task: Value, lane: LaneId, ends_s: dict[B, float], chosen: dict[Value, float]
    ) -> float | None:
        """When its last input will be there. None if this lane cannot count on one of them."""
        ready_s = 0.0
        for value in task.inputs:
            if value in chosen:
                ready_s = max(ready_s, chosen[value])
            elif value.state is State.ACTIVE and (place := self._places.get(value)) and place[0] in ends_s:
                ready_s = max(ready_s, ends_s[place[0]])
            elif not self.can_read(value, lane):
                return None
        return ready_s


def _push(heap: Heap, task: Value, priority: int) -> None:
    heapq.heappush(heap, (-priority, task.serial, weakref.ref(task)))
