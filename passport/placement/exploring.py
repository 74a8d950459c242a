"""Corrects wrong estimates, which would otherwise keep a device unused for ever.

Now and then a task goes to the idle device that ran its function longest ago. Finished work earns a budget of
time, and each such trial spends what it is expected to lose.
"""

import numpy as np

from passport.placement.backlog import Backlog
from passport.placement.critical_path import CriticalPath
from passport.placement.lanes import Pool, Pools
from passport.placement.sorts import Sort
from passport.placement.tuning import Tuning


class Exploring:
    def __init__(self, pools: Pools, backlog: Backlog, path: CriticalPath, tuning: Tuning) -> None:
        self._pools = pools
        self._backlog = backlog
        self._path = path
        self._tuning = tuning
        self.step = 0  # counts decisions
        self._earned_s = 0.0  # the budget: wall-clock time of finished work, less what trials have spent
        self._last_tried: dict[tuple[int, int], int] = {}  # function and device -> step

    def started(self, sort: Sort, pool: Pool) -> None:
        self._last_tried[id(sort.function), pool.index] = self.step

    def earn(self, seconds: float) -> None:
        self._earned_s += seconds / max(self._pools.running, 1)

    def choose(self, sort: Sort) -> Pool | None:
        """A device to try, if the budget covers the time that the trial may lose."""
        pools, tuning, function = self._pools, self._tuning, sort.function
        if self.step % tuning.explore_every or sort.count > pools.ready.sum() * tuning.explore_queue:
            return None
        if not sort.timed.any():
            return None
        if self._path.involves(sort.work):
            share, loss_s = tuning.explore_known, sort.cautious_s - sort.least_s
        else:
            share, loss_s = tuning.explore_doubted, self._backlog.cost_s[sort.row] - sort.least_s
        if sort.routes:
            loss_s = loss_s + sort.upfront_s
        affordable = np.flatnonzero(loss_s + pools.unless_idle < share * self._earned_s)
        stalest, stalest_step, spent_s = None, self.step - tuning.explore_among, 0.0
        for index in affordable[:: len(affordable) // tuning.explore_among + 1].tolist():
            step = self._last_tried.get((id(function), index), -1)
            doubted = not sort.timed[index] or index not in function.offsets or function.pace(index) > 0
            price_s = loss_s[index] / (share if doubted else tuning.explore_known)
            if step < stalest_step and price_s <= self._earned_s and pools.all[index].has_room(sort.work):
                stalest, stalest_step, spent_s = pools.all[index], step, price_s
        self._earned_s -= spent_s
        return stalest
