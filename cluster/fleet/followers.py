"""Sends tasks ahead: to the lane that will make their inputs, before those exist.

Such a task is a follower. `passport.placement.following` chooses them, and this ties it to real lanes.
"""

from collections.abc import Callable, Collection

from passport.cluster.fleet.cards import card_of
from passport.cluster.fleet.dispatch import Dispatch
from passport.cluster.fleet.dispatches import Dispatches
from passport.cluster.fleet.forecasts import Forecasts
from passport.cluster.fleet.graph_driver import GraphDriver
from passport.cluster.fleet.lane_manager import LaneManager
from passport.cluster.tasks.values import INLINE_BYTES
from passport.cost import Source, Work
from passport.placement import Planner
from passport.placement import messages as m
from passport.placement.following import Following
from passport.placement.graph import Graph
from passport.placement.values import State, Value


class Followers(Following[Dispatch]):
    def __init__(
        self,
        planner: Planner,
        driver: GraphDriver,
        lanes: LaneManager,
        dispatches: Dispatches,
        forecasts: Forecasts,
        tell: Callable[[m.Event], None],
    ) -> None:
        super().__init__(planner, dispatches.places)
        self._driver = driver
        self._lanes = lanes.by_id
        self._dispatches = dispatches
        self._forecasts = forecasts
        self._tell = tell

    def priority(self, task: Value) -> int | None:
        job, blank = task.job, task.job.settings.sizing.blank
        is_plain = job.gpu_error is None and job.settings.ray_options is None and not blank.solo
        return blank.priority if is_plain else None

    def is_at_lane(self, batch: Dispatch) -> bool:
        return batch.number in batch.process.dispatches

    def held(self, lane: m.LaneId) -> Collection[Dispatch]:
        process = self._lanes[lane].process
        assert process
        held = process.dispatches.values()
        return () if self._lanes[lane].lent or any(dispatch.solo for dispatch in held) else held

    def can_read(self, value: Value, lane: m.LaneId) -> bool:
        return Graph.is_readable(value) and card_of(value) in (None, self._lanes[lane].process)

    def work(self, task: Value, lane: m.LaneId) -> Work | None:
        work, on_gpu = self._forecasts.work(task), self._lanes[lane].kind == "gpu"
        if work is None or (on_gpu and self._driver.is_cpu_only(work)):
            return None
        task.job.work, task.job.guessed = work, True
        nodes, gpus = frozenset([self._lanes[lane].node.ray_node_id]), frozenset([lane[0]] * on_gpu)
        sources = []
        for value in task.inputs:
            if value.state is State.DONE:
                sources += [value.facts.source()] if value.facts else []
            elif result := self._forecasts.result(value):
                sources.append(Source(result.size_bytes, nodes, gpus, len(value.readers) > 1, on_gpu))
        return work._replace(sources=tuple(source for source in sources if source.size_bytes >= INLINE_BYTES))

    def start(self, task: Value) -> bool:
        return self._driver.start_ahead(task)

    def dispatch(self, run: m.Run) -> Dispatch:
        self._tell(m.Followed(run))
        return self._dispatches.send_ahead(run)
