"""Opening lanes when the queue would end sooner for it, and closing those that are not needed."""

import math
from collections.abc import Callable

import numpy as np

from passport.placement import messages as m
from passport.placement.backlog import Backlog
from passport.placement.declining import Declining
from passport.placement.fit import UNUSABLE
from passport.placement.lanes import BLOCKED, CLOSED, OPENING, READY, Lane, Pool, Pools
from passport.placement.tuning import Tuning


class Opening:
    def __init__(
        self,
        pools: Pools,
        backlog: Backlog,
        declining: Declining,
        emit: Callable[[m.Instruction], None],
        max_cpus: float,
        idle_s: tuple[float, float],
        tuning: Tuning,
    ) -> None:
        self._pools = pools
        self._backlog = backlog
        self._declining = declining
        self._emit = emit
        self._max_cpus = max_cpus
        self._idle_s = idle_s
        self._tuning = tuning
        self._sweep_at = 0.0

    def may_open(self, pool: Pool) -> bool:
        return pool in self._pools.openable and not (pool.is_cpu and self._pools.cpu_lanes >= self._max_cpus)

    def open_all(self) -> None:
        for pool in self._pools.all:
            while pool.profile.state not in UNUSABLE and self.may_open(pool):
                self.open(pool)

    def note_waiting(self, seconds: float) -> None:
        """Count the time that tasks wait for a device towards opening another lane on it.

        Otherwise a busy lane could always seem about to be free, and yet go to other tasks each time.
        """
        backlog, pools = self._backlog, self._pools
        if backlog.total and pools.openable:
            cost_s = backlog.cost_s[list(backlog.waiting)]
            suits = (cost_s < self._tuning.suited * cost_s.min(axis=1, keepdims=True)).any(axis=0)
            for index in np.flatnonzero(suits & (pools.idle + pools.opening == 0)).tolist():
                pools.all[index].forgone_s += seconds * self.may_open(pools.all[index])

    def open_needed(self) -> None:
        while self._pools.openable and (pool := self._needed()):
            self.open(pool)

    def _needed(self) -> Pool | None:
        backlog, pools, tuning = self._backlog, self._pools, self._tuning
        entry_s = np.full(len(pools.all), np.inf)
        for pool in filter(self.may_open, pools.openable):
            saved_s = pool.forgone_s * tuning.remembers_forgone
            entry_s[pool.index] = tuning.opening_share * pools.open_s[pool.index] - saved_s
        rows = np.fromiter(backlog.waiting, int)
        ends_s = backlog.cost_s[rows] + entry_s
        best, least_s = ends_s.argmin(axis=1), ends_s.min(axis=1)
        order = [i for i in np.argsort(-backlog.rank[rows, best]).tolist() if least_s[i] < np.inf]
        if not order:
            return None
        spare = pools.idle + pools.opening
        waits_s = np.where(spare > 0, 0.0, self._declining.waits_s())
        for i in order[: tuning.tries]:
            if (sort := backlog.waiting[rows[i]]).routes:
                now_s = self._declining.costs_now_s(sort) + entry_s
                best[i], least_s[i] = now_s.argmin(), now_s.min()
            pool = pools.all[best[i]]
            awaited = pool.held - pools.ready[pool.index]
            if awaited < backlog.counts @ (backlog.load_s[:, pool.index] > 0) and (
                tuning.tie * least_s[i] < self._declining.end_by_waiting_s(sort, math.inf, waits_s, spare)
            ):
                return pool
        return None

    def open(self, pool: Pool) -> Lane:
        lane = min((lane for lane in pool.lanes if lane.state is CLOSED), key=lambda lane: lane.open_s)
        lane.state, lane.until, pool.forgone_s = OPENING, self._pools.now + lane.open_s, 0.0
        self._emit(m.Open(lane.id))
        self._pools.recount(pool)
        return lane

    def close(self, lane: Lane) -> None:
        if lane.state is not CLOSED:
            lane.state = CLOSED
            self._emit(m.Close(lane.id))
            self._pools.recount(lane.pool)

    def shed(self, pool: Pool, keep: int) -> None:
        """Close lanes that do nothing. Busy ones follow as they finish."""
        for state in (BLOCKED, OPENING, READY):
            for lane in pool.lanes:
                if pool.held > keep and lane.state is state and not lane.runs and lane.host is None:
                    self.close(lane)
        self._pools.recount(pool)

    def close_idle(self) -> None:
        now = self._pools.now
        if now < self._sweep_at:
            return
        self._sweep_at = now + min(self._idle_s) / 4
        wanted = self._backlog.counts @ (self._backlog.load_s > 0)
        for pool in self._pools.all:
            pool.gathering = pool.gathering and bool(wanted[pool.index])
            if pool.held and not pool.gathering:
                since = now - self._idle_s[not pool.is_cpu]
                for lane in pool.lanes:
                    unwanted = lane.state is BLOCKED and not wanted[pool.index]
                    if unwanted or (lane.is_idle and lane.until < since):
                        self.close(lane)
