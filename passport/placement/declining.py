"""A lane declines a task that would end sooner by waiting for a faster device, or that would end too late
for the tasks that wait for it."""

import math

import numpy as np

from passport.cost.estimator import Vector
from passport.placement.backlog import Backlog
from passport.placement.critical_path import CriticalPath
from passport.placement.lanes import Pool, Pools
from passport.placement.link_queues import LinkQueues
from passport.placement.sorts import Sort
from passport.placement.streaming import Streaming
from passport.placement.tuning import Tuning


class Declining:
    def __init__(
        self,
        pools: Pools,
        backlog: Backlog,
        path: CriticalPath,
        stream: Streaming,
        links: LinkQueues,
        tuning: Tuning,
    ) -> None:
        self._pools = pools
        self._backlog = backlog
        self._path = path
        self._stream = stream
        self._links = links
        self._tuning = tuning

    def accepts(self, sort: Sort, pool: Pool, delay_s: float = 0.0, urgent: bool = True) -> bool:
        """Whether the device should take the sort's most urgent task; or its least, if not `urgent`."""
        backlog, pools, tie = self._backlog, self._pools, self._tuning.tie
        in_graph = self._path.involves(sort.work)
        cost_s = sort.cautious_s if in_graph else backlog.cost_s[sort.row]
        if sort.routes:
            cost_s = cost_s + self._links.margins_s(sort)
        end_s = delay_s + float(cost_s[pool.index])
        if end_s <= tie * sort.least_s or not self._tuning.declines:
            return True
        # A GPU may prove many times quicker than it was guessed to be, and a task once begun stays put.
        if pools.now - sort.on_trial_since < self._tuning.trial_share * end_s and not sort.timed[sort.best]:
            return False
        if in_graph:
            if self._is_tied(sort, pool) and self.waits_s()[sort.best] < self._tuning.prefetch_s:
                return False
            tail_s = sort.queue[-urgent][0]
            if end_s > sort.least_s + self._path.may_lose_s(sort.least_s, tail_s):
                return bool(end_s <= tie * (self.waits_s() + cost_s).min())
            if end_s <= backlog.horizon_s + self._path.ahead_of_s(tail_s):
                return True
        if end_s <= backlog.horizon_s:  # the queue will last that long anyway
            return True
        if self._stream.active:
            tolled_s = cost_s * pools.toll
            if delay_s + tolled_s[pool.index] <= tie * tolled_s.min():
                return True
        return end_s <= tie * self.end_by_waiting_s(sort, end_s / tie, self.waits_s(), pools.idle)

    def _is_tied(self, sort: Sort, pool: Pool) -> bool:
        """Whether handing its inputs to a core would cost their GPU more than running it."""
        if not pool.is_cpu or self._pools.is_cpu[sort.best]:
            return False
        copy_s = sort.busy_s[pool.index] - sort.compute_s[pool.index]
        return copy_s > sort.least_s and any(source.on_card for source in sort.work.sources)

    def costs_now_s(self, sort: Sort) -> Vector:
        """The sort's cost on each device, including the wait for links."""
        cost_s = self._backlog.cost_s[sort.row]
        return cost_s + self._links.margins_s(sort) if sort.routes else cost_s

    def waits_s(self) -> Vector:
        """For each device, the time until a ready or opening lane is free."""
        pools, lateness = self._pools, self._tuning.lateness
        ahead_s = pools.free_at - pools.now
        waits_s = np.where(pools.idle > 0, 0.0, np.maximum(ahead_s, lateness * np.maximum(-ahead_s, 0)))
        if pools.opening.any():
            share = self._tuning.opening_share if self._backlog.total == 1 else 1
            ahead_s = share * (pools.opened_at - pools.now)
            waits_s = np.minimum(waits_s, np.maximum(ahead_s, lateness * np.maximum(-ahead_s, 0)))
        return waits_s

    def end_by_waiting_s(self, sort: Sort, below_s: float, waits_s: Vector, spare: Vector) -> float:
        """When the sort's last task would end if only devices with a cost under `below_s` ran the queue."""
        backlog, pools = self._backlog, self._pools
        cost_s = self.costs_now_s(sort)
        others = np.flatnonzero((cost_s < below_s) & (waits_s < np.inf))
        if not others.size:
            return math.inf
        first_s = float((waits_s + cost_s)[others].min())
        behind = backlog.total - max(float(spare[others].sum()), 1)
        if behind <= 0:
            return first_s
        rate = float(
            ((pools.ready + pools.opening)[others] / (backlog.counts @ backlog.load_s)[others]).sum()
        )
        return first_s + behind / backlog.total / rate
