"""Sends a busy lane its next run in advance.

That hides the round trip to the caller. On a GPU it also lets copies overlap with computing.
"""

from dataclasses import dataclass

from passport.placement.aging import Aging
from passport.placement.backlog import Backlog
from passport.placement.critical_path import CriticalPath
from passport.placement.declining import Declining
from passport.placement.lanes import Lane, Pools
from passport.placement.ranking import Ranking
from passport.placement.starting import Starting
from passport.placement.tuning import Tuning


@dataclass
class Prefetching:
    _pools: Pools
    _backlog: Backlog
    _path: CriticalPath
    _ranking: Ranking
    _declining: Declining
    _aging: Aging
    _starting: Starting
    _tuning: Tuning

    def fill_lanes(self) -> None:
        roomy = self._starting.roomy
        while roomy and self._backlog.total:
            lane = next(iter(roomy))
            if lane.pool.is_cpu and self._backlog.total <= lane.pool.held:  # leave these to idle lanes
                return
            del roomy[lane]
            self._aging.update()
            self._fill(lane)

    def _fill(self, lane: Lane) -> None:
        pool, delay_s = lane.pool, abs(lane.until - self._pools.now)
        if pool.is_shrinking or pool.gathering or pool.idle or self._aging.waits_for(pool):
            return
        for sort in self._ranking.favourites(pool)[:1] if delay_s < self._tuning.prefetch_s else ():
            if (
                sort.is_plain(pool.index)
                and delay_s + sort.busy_s[pool.index] <= self._path.leeway_s(lane)
                and self._declining.accepts(sort, pool, delay_s)
            ):
                self._starting.send(sort, lane)
