"""The order in which a free lane considers the sorts of queued tasks.

Priority comes first. Then comes a score with three parts: the device's advantage at the task, the task's
urgency in the graph, and whether running it frees a large result.
"""

import numpy as np

from passport.cost.estimator import Vector
from passport.placement.backlog import Backlog
from passport.placement.critical_path import CriticalPath
from passport.placement.lanes import Pool, Pools
from passport.placement.link_queues import LinkQueues
from passport.placement.sorts import Sort
from passport.placement.streaming import Streaming
from passport.placement.tuning import Tuning


class Ranking:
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

    def offers(self) -> list[tuple[Sort, Pool]]:
        """The best few sorts, each with the quickest of the idle devices."""
        backlog, pools = self._backlog, self._pools
        if len(pools.with_idle) == 1:
            (pool,) = pools.with_idle
            return [(sort, pool) for sort in self.favourites(pool)]
        rows = np.fromiter(backlog.waiting, int)
        cost_s = backlog.cost_s[rows] * (pools.toll if self._stream.active else 1) + pools.unless_idle
        best = cost_s.argmin(axis=1)
        scores = np.where(
            cost_s.min(axis=1) < np.inf, backlog.rank[rows, best] + self._bonus()[rows], -np.inf
        )
        offers = []
        for i in self._best(scores):
            sort = backlog.waiting[rows[i]]
            index = (cost_s[i] + self._links.margins_s(sort)).argmin() if sort.routes else best[i]
            offers.append((sort, pools.all[index]))
        return offers

    def favourites(self, pool: Pool) -> list[Sort]:
        scores = self._backlog.rank[:, pool.index] + self._bonus()
        return [self._backlog.waiting[row] for row in self._best(scores)]

    def _best(self, scores: Vector) -> list[int]:
        return [i for i in (-scores).argsort()[: self._tuning.tries].tolist() if scores[i] > -np.inf]

    def _bonus(self) -> Vector:
        """By row: what a sort adds to its rank on any device."""
        backlog, tuning = self._backlog, self._tuning
        if self._path.foreseen:
            spare_s = np.maximum(self._path.remaining_s() - backlog.tail_s, 1e-6)
            return backlog.gate - tuning.urgency * np.log(spare_s)
        # Long tasks first end a batch soonest. Short ones first keep waits low while more keep coming.
        return backlog.gate + backlog.length * (
            -tuning.short_first if self._stream.active else tuning.long_first
        )
