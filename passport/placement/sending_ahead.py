"""Whether it pays to send a task to the lane that is making its inputs, before those inputs exist."""

import math

import numpy as np

from passport.cost import Work
from passport.placement.aging import Aging
from passport.placement.backlog import Backlog
from passport.placement.critical_path import CriticalPath
from passport.placement.lanes import READY, Lane, Pools
from passport.placement.sorts import Sort
from passport.placement.tuning import Tuning
from passport.placement.values import Value


class SendingAhead:
    def __init__(
        self, pools: Pools, backlog: Backlog, path: CriticalPath, aging: Aging, tuning: Tuning
    ) -> None:
        self._pools = pools
        self._backlog = backlog
        self._path = path
        self._aging = aging
        self._tuning = tuning

    def quote(
        self, lane: Lane, work: Work, ready_at: float, added_s: float, task: Value | None
    ) -> float | None:
        backlog, pools, path, tuning = self._backlog, self._pools, self._path, self._tuning
        index = lane.pool.index
        work, tail_s = path.review(task, work)
        sort = backlog.quote(work)
        costs_s = backlog.cost_s[sort.row]
        cost_s, delay_s = float(costs_s[index]), max(lane.until, pools.now) + added_s - ready_at
        if cost_s > min(tuning.tie * sort.least_s + tuning.round_trip_s, tuning.prefetch_s):
            return None
        if not sort.is_plain(index):
            return None
        queued_s = backlog.horizon_s  # how long the task can afford to wait
        if task and path.foreseen:
            start_s = ready_at - pools.now
            is_urgent = tail_s + cost_s >= backlog.longest_path_s() and path.is_next(task)
            if not is_urgent and (
                start_s + delay_s + cost_s > path.leeway_s(lane) or self._belongs_elsewhere(sort, index)
            ):
                return None
            if delay_s > tuning.round_trip_s:
                queued_s = min(queued_s, path.may_lose_s(cost_s, tail_s, start_s))
        if delay_s > tuning.round_trip_s + queued_s:
            elsewhere_s = costs_s[pools.size > (np.arange(len(costs_s)) == index)].min(initial=math.inf)
            if delay_s + cost_s > tuning.round_trip_s + queued_s + elsewhere_s:
                return None
        return float(sort.busy_s[index])

    def _belongs_elsewhere(self, sort: Sort, index: int) -> bool:
        """Whether another device has the advantage, and handing it over takes less than running it here."""
        if self._backlog.has_advantage(sort)[index]:
            return False
        other = int(self._backlog.ranks(sort).argmax())
        return self._tuning.call_s + sort.busy_s[other] - sort.compute_s[other] < sort.busy_s[index]

    def least_priority(self, lane: Lane) -> float:
        pool, runs, backlog = lane.pool, lane.runs, self._backlog
        if pool.is_shrinking or pool.gathering or lane.state is not READY or lane.guests or not runs:
            return math.inf
        if sum(run.ahead for run in runs) >= self._tuning.runs_ahead or self._aging.waits_for(pool):
            return math.inf
        if abs(lane.until - self._pools.now) > self._tuning.prefetch_s:
            return math.inf
        least = -math.inf
        for sort in backlog.waiting.values():
            if backlog.cost_s[sort.row, pool.index] < math.inf:
                # A queued task that needs an idle lane would otherwise wait for a whole chain.
                needs_idle = sort.best == pool.index and not sort.is_plain(pool.index)
                least = max(least, sort.work.priority + needs_idle)
        return least
