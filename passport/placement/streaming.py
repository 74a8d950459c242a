"""Whether tasks keep coming while others finish. Then waits matter, not the end of the queue."""

from passport.placement.lanes import Pools
from passport.placement.tuning import Tuning


class Streaming:
    def __init__(self, pools: Pools, tuning: Tuning) -> None:
        self._pools = pools
        self._tuning = tuning
        self.active = False
        self._finished = 0  # runs since the last arrival

    def arrived(self) -> None:
        self.active = self.active or (self._finished > 0 and self._pools.running > 0)
        self._finished = 0

    def finished(self) -> None:
        self._finished += 1
        self.active = self.active and self._finished < self._tuning.stream_ends_after

    def update_tolls(self) -> None:
        """A toll makes a crowded device cost more, since work there also delays tasks yet to arrive."""
        if self.active and not self._finished:
            pools, tuning = self._pools, self._tuning
            pools.crowding += tuning.forgetting * ((pools.idle == 0) - pools.crowding)
            pools.toll[:] = 1 / (1 - tuning.most_crowded * pools.crowding)
