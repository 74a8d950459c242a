"""Keeps tasks from starving.

Time is divided into rounds, each of a certain number of task starts. A task that stays queued for a whole
round is overdue, and goes first.
"""

import math

import numpy as np
from numpy.typing import NDArray

from passport.placement.backlog import Backlog
from passport.placement.critical_path import CriticalPath
from passport.placement.lanes import Pool, Pools
from passport.placement.sorts import Sort
from passport.placement.tuning import Tuning


class Aging:
    def __init__(self, pools: Pools, backlog: Backlog, path: CriticalPath, tuning: Tuning) -> None:
        self._pools = pools
        self._backlog = backlog
        self._path = path
        self._tuning = tuning
        self._overdue: list[Sort] = []
        self._serial = 0  # of the newest task when the round began
        self._ends_at = 0.0  # the round ends once this many tasks have started in all

    def update(self) -> None:
        backlog, tuning, started = self._backlog, self._tuning, self._pools.started
        if started < self._ends_at:
            return
        if not self._overdue:
            for sort in backlog.waiting.values():
                backlog.promote(sort, self._serial)
        self._overdue = [sort for sort in self._overdue or backlog.waiting.values() if sort.overdue]
        starts = tuning.round_per_task * (backlog.total + self._path.foreseen) + tuning.least_round
        # Overdue tasks that cannot run for now must not hold up the next round.
        if started > self._ends_at + 2 * starts or all(sort.least_s == math.inf for sort in self._overdue):
            for sort in self._overdue:
                backlog.promote(sort, 0)
            self._overdue, self._serial, self._ends_at = [], backlog.serial, started + starts

    def offers(self) -> list[tuple[Sort, Pool]]:
        """Overdue sorts of the highest priority, each with the quickest idle device that suits it."""
        if not self._overdue:
            return []
        backlog, tuning, offers = self._backlog, self._tuning, []
        priority = max(sort.work.priority for sort in backlog.waiting.values())
        for sort in [sort for sort in self._overdue if sort.work.priority >= priority][: tuning.tries]:
            cost_s = np.where(self._suited(sort), backlog.cost_s[sort.row] + self._pools.unless_idle, np.inf)
            if cost_s.min() < np.inf:
                offers.append((sort, self._pools.all[cost_s.argmin()]))
        return offers

    def waits_for(self, pool: Pool) -> bool:
        """Whether an overdue task waits for this device, whose lanes must then take no work in advance."""
        return any(sort.overdue and self._suited(sort)[pool.index] for sort in self._overdue)

    def _suited(self, sort: Sort) -> NDArray[np.bool_]:
        backlog, tuning = self._backlog, self._tuning
        cost_s, cheap = backlog.cost_s[sort.row], backlog.has_advantage(sort)
        return cheap | ((cost_s <= tuning.suited * sort.least_s) & (cost_s < np.inf))
