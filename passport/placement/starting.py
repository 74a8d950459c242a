"""Handing queued tasks to a lane, with the cores and the memory that they need."""

import math
from collections.abc import Callable

from passport.placement import messages as m
from passport.placement.backlog import Backlog
from passport.placement.batching import batch_size
from passport.placement.critical_path import CriticalPath
from passport.placement.exploring import Exploring
from passport.placement.lanes import OPENING, READY, Lane, Pool, Pools
from passport.placement.link_queues import LinkQueues
from passport.placement.opening import Opening
from passport.placement.sorts import Sort
from passport.placement.tuning import Tuning


class Starting:
    def __init__(
        self,
        pools: Pools,
        backlog: Backlog,
        path: CriticalPath,
        opening: Opening,
        exploring: Exploring,
        links: LinkQueues,
        emit: Callable[[m.Instruction], None],
        tuning: Tuning,
    ) -> None:
        self._pools = pools
        self._backlog = backlog
        self._path = path
        self._opening = opening
        self._exploring = exploring
        self._links = links
        self._emit = emit
        self._tuning = tuning
        self.roomy: dict[Lane, None] = {}  # lanes with short runs, and room for another

    def start(self, sort: Sort, pool: Pool, urgent: bool = True) -> bool:
        """Start on an idle lane. If too few cores are idle, the pool begins to set them aside instead."""
        cores = sort.work.cores if pool.is_cpu else 1
        if not pool.has_room(sort.work):
            coming = [lane for lane in pool.lanes if lane.state in (READY, OPENING)]
            while len(coming) < cores and self._opening.may_open(pool):
                coming.append(self._opening.open(pool))
            pool.gathering = len(coming) >= cores > len(pool.idle)
            return False
        lane = pool.idle.pop()
        pool.gathering, lane.until = False, self._pools.now + self._tuning.call_s
        lane.guests = [pool.idle.pop() for _ in range(cores - 1)]
        self.send(sort, lane, urgent)
        for guest in lane.guests:
            guest.host, guest.until = lane, lane.until
        return True

    def start_elsewhere(self, sort: Sort, crowded: Pool) -> bool:
        """Try another device, because the quickest idle one lacks the cores or the memory just now."""
        cost_s, now = self._backlog.cost_s[sort.row], self._pools.now
        roomy = [p for p in self._pools.with_idle if cost_s[p.index] < math.inf and p.has_room(sort.work)]
        pool = min(roomy, key=lambda p: (cost_s[p.index], p.index), default=None)
        if pool is None:
            return False
        busy = [lane.until for lane in crowded.lanes if lane.runs]
        end_there_s = abs(max(busy, default=now) - now) + cost_s[crowded.index] * sort.count
        return cost_s[pool.index] <= self._tuning.tie * end_there_s and self.start(sort, pool)

    def send(self, sort: Sort, lane: Lane, urgent: bool = True) -> None:
        backlog, pool, work = self._backlog, lane.pool, sort.work
        if not pool.is_cpu and not sort.timed[pool.index]:
            sort.on_trial_since = self._pools.now
        entries = backlog.take(
            sort, batch_size(sort, pool, backlog.horizon_s, self._path.leeway_s(lane), self._tuning), urgent
        )
        tickets, busy_s = [entry[2] for entry in entries], float(sort.busy_s[pool.index])
        run = m.Run(lane.id, tickets, busy_s, 1 + len(lane.guests), work.memory_bytes)
        self._emit(run)
        if sort.routes:
            lane.until = max(lane.until, self._pools.now + self._links.book(sort, pool, run))
        self._pools.hold(lane, run)
        self._path.started(run, lane.until, entries[0][0])
        self._exploring.started(sort, pool)
        if sort.is_plain(pool.index):
            self.note_room(lane, busy_s)
        if (best := self._pools.all[sort.best]).held == 0:
            best.forgone_s += (backlog.cost_s[sort.row, pool.index] - sort.least_s) * len(tickets)

    def note_room(self, lane: Lane, busy_s: float) -> None:
        most = self._tuning.cpu_runs if lane.pool.is_cpu else self._tuning.gpu_runs
        if busy_s < self._tuning.prefetch_s and sum(not run.ahead for run in lane.runs) < most:
            self.roomy[lane] = None
