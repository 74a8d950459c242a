"""What others may read of the planner. Only events change it."""

from typing import NamedTuple

from passport.cost import Profile, Work
from passport.placement.explain import Verdict, explain
from passport.placement.lanes import Pool
from passport.placement.messages import LaneId
from passport.placement.planner import Planner
from passport.placement.values import Value


class DeviceStatus(NamedTuple):
    profile: Profile
    down: str | None  # why it gets no work
    lanes: int
    held: int  # lanes that are not closed
    idle: int
    used_bytes: int


def _status(pool: Pool) -> DeviceStatus:
    return DeviceStatus(pool.profile, pool.down, len(pool.lanes), pool.held, len(pool.idle), pool.used_bytes)


class PlannerView:
    def __init__(self, planner: Planner) -> None:
        self._planner, self._pools, self._backlog = planner, planner.pools, planner.backlog

    @property
    def queued(self) -> int:
        return self._backlog.total

    @property
    def is_undecided(self) -> bool:
        """A lane stands by while tasks wait, so time alone can change a decision."""
        return bool(self._backlog.total and (self._pools.with_idle or self._pools.openable))

    def devices(self) -> list[DeviceStatus]:
        return [_status(pool) for pool in self._pools.all if not (pool.departed or pool.profile.beside)]

    def device(self, device_id: str) -> DeviceStatus | None:
        pool = self._pools.by_id.get(device_id)
        return _status(pool) if pool else None

    def profile(self, device_id: str) -> Profile:
        return self._pools.by_id[device_id].profile

    def bytes_per_s(self, from_node: str, to_node: str) -> float:
        return self._planner.estimator.network.bytes_per_s(from_node, to_node)

    def lanes_taken_with(self, lane_id: LaneId) -> list[LaneId]:
        """The lane, and those whose cores its wide task uses."""
        lane = self._pools.by_id[lane_id[0]].lanes[lane_id[1]]
        return [each.id for each in (lane, *lane.guests)]

    def laggards(self) -> dict[str, float]:
        """Devices on which tasks keep running long, with how many times longer."""
        found = self._planner.estimator.laggards().items()
        return {self._pools.all[index].profile.device_id: ratio for index, ratio in found}

    def shortage(self, after_s: float) -> tuple[Work, int] | None:
        """What to ask the autoscaler for: the kind of task with the most work queued, and a number of lanes.

        None unless the queue is longer than `after_s`, or has tasks that no open lane can take.
        """
        backlog, pools = self._backlog, self._pools
        starved = [sort for sort in backlog.waiting.values() if not (backlog.load_s[sort.row] @ pools.ready)]
        if pools.cpu_lanes >= self._planner.max_cpus or not (starved or backlog.horizon_s > after_s):
            return None
        sort = max(starved or backlog.waiting.values(), key=lambda sort: sort.count * sort.value)
        return sort.work, min(backlog.total, max(int(pools.size.sum()), 2))

    def explain(self, work: Work, task: Value | None = None) -> list[Verdict]:
        return explain(self._planner, work, task)
