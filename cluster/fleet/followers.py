"""Sending a lane the tasks that read its own results, before those results exist.

Such a task is a follower. If the lane does not make its inputs after all, it comes back and waits as usual.
"""

import heapq
import math
import weakref
from collections.abc import Callable, Collection

from passport.cluster.fleet.cards import card_of
from passport.cluster.fleet.dispatch import Dispatch
from passport.cluster.fleet.dispatches import Dispatches
from passport.cluster.fleet.forecasts import Forecasts
from passport.cluster.fleet.graph_driver import GraphDriver
from passport.cluster.fleet.lane_manager import Lane
from passport.cluster.tasks.values import INLINE_BYTES
from passport.cost import Source, Work
from passport.placement import Planner
from passport.placement import messages as m
from passport.placement.graph import Graph
from passport.placement.planner import BATCH_S, GPU_BATCH_S, MOST_BATCHED
from passport.placement.values import State, Value

_MOST_INPUTS = 16  # a task is looked at whenever one of its inputs moves on
_MOST_DECLINED = 8  # in one go
Heap = list[tuple[int, int, "weakref.ref[Value]"]]  # the highest priority first, and then the oldest


class Followers:
    def __init__(
        self,
        planner: Planner,
        driver: GraphDriver,
        dispatches: Dispatches,
        forecasts: Forecasts,
        tell: Callable[[m.Event], None],
    ) -> None:
        self._planner = planner
        self._driver = driver
        self._dispatches = dispatches
        self._places = dispatches.places
        self._forecasts = forecasts
        self._tell = tell
        self._candidates: dict[Dispatch, Heap] = {}  # by a batch that makes one of their inputs

    def consider(self, task: Value) -> None:
        """Call it when a task begins to wait, and when one of its inputs is sent or made."""
        if _may_follow(task):
            places = filter(None, map(self._places.get, task.inputs))
            if latest := max((dispatch for dispatch, _ in places), key=lambda d: d.turn, default=None):
                _push(self._candidates.setdefault(latest, []), task)

    def send(self) -> None:
        """At most one batch to each lane. The planner must have heard all events so far."""
        lanes: dict[Lane, list[Heap]] = {}
        for dispatch, heap in list(self._candidates.items()):
            if heap and dispatch.number in dispatch.process.dispatches:
                lanes.setdefault(dispatch.lane, []).append(heap)
            else:
                del self._candidates[dispatch]
        for lane, heaps in lanes.items():
            assert lane.process
            if not lane.lent and not any(dispatch.solo for dispatch in lane.process.dispatches.values()):
                self._send_to(lane, lane.process.dispatches.values(), heaps)

    def _send_to(self, lane: Lane, held: Collection[Dispatch], heaps: list[Heap]) -> None:
        if (least_priority := self._planner.least_priority_behind(lane.id)) == math.inf:
            return
        ends_s: dict[Dispatch, float] = {}  # from now
        now, held_s, added_s = self._planner.pools.now, 0.0, 0.0
        for dispatch in held:
            ends_s[dispatch] = held_s = held_s + dispatch.run.predicted_s * len(dispatch.tasks)
        chosen: dict[Value, float] = {}  # and when each ends
        next_ones: Heap = []
        heaps.append(next_ones)
        declined, most_s = 0, BATCH_S if lane.kind == "cpu" else GPU_BATCH_S
        while added_s < most_s and len(chosen) < MOST_BATCHED and declined < _MOST_DECLINED:
            heap = min(filter(None, heaps), key=lambda each: each[0][:2], default=None)
            if heap is None or -heap[0][0] < least_priority:
                break
            task = heapq.heappop(heap)[2]()
            if task is None or task.state is not State.WAITING or task in chosen:
                continue
            if (ready_s := self._ready_s(task, lane, ends_s, chosen)) is None:
                continue
            work = self._work(task, lane)
            cost_s = work and self._planner.quote_behind(lane.id, work, now + ready_s, added_s, task)
            if not isinstance(cost_s, float):
                declined += 1
            elif self._driver.start_ahead(task):
                added_s += cost_s
                chosen[task] = held_s + added_s
                for reader in filter(_may_follow, task.readers):
                    _push(next_ones, reader)
        if chosen:
            run = m.Run(lane.id, list(chosen), added_s / len(chosen), ahead=True)
            self._tell(m.Followed(run))
            self._candidates[self._dispatches.send_ahead(run)] = next_ones

    def _ready_s(
        self, task: Value, lane: Lane, ends_s: dict[Dispatch, float], chosen: dict[Value, float]
    ) -> float | None:
        """When its last input will be there. None if this lane cannot count on one of them."""
        ready_s = 0.0
        for value in task.inputs:
            if value in chosen:
                ready_s = max(ready_s, chosen[value])
            elif value.state is State.ACTIVE and (place := self._places.get(value)) and place[0] in ends_s:
                ready_s = max(ready_s, ends_s[place[0]])
            elif not Graph.is_readable(value) or card_of(value) not in (None, lane.process):
                return None
        return ready_s

    def _work(self, task: Value, lane: Lane) -> Work | None:
        work = self._forecasts.work(task)
        if work is None or (self._driver.is_cpu_only(work) and lane.kind == "gpu"):
            return None
        task.job.work, task.job.guessed = work, True
        nodes, gpus = frozenset([lane.node.ray_node_id]), frozenset([lane.id[0]] * (lane.kind == "gpu"))
        sources = []
        for value in task.inputs:
            if value.state is State.DONE:
                sources += [value.facts.source()] if value.facts else []
            elif result := self._forecasts.result(value):
                sources.append(Source(result.size_bytes, nodes, gpus, len(value.readers) > 1, bool(gpus)))
        return work._replace(sources=tuple(source for source in sources if source.size_bytes >= INLINE_BYTES))


def _may_follow(task: Value) -> bool:
    job = task.job
    if task.state is not State.WAITING or task.faults or len(task.inputs) > _MOST_INPUTS:
        return False
    return job.gpu_error is None and job.settings.ray_options is None and not job.settings.sizing.blank.solo


def _push(heap: Heap, task: Value) -> None:
    heapq.heappush(heap, (-task.job.settings.sizing.blank.priority, task.serial, weakref.ref(task)))
