"""Tracks how busy each node's network link is. All lanes of a node share that link.

Each node has a link in and a link out. A task books them for its inputs and its result, and a later task
counts the wait.
"""

from collections import defaultdict

import numpy as np

from passport.cost.estimator import Vector
from passport.placement.lanes import Pool, Pools
from passport.placement.messages import Run
from passport.placement.sorts import Sort

Port = tuple[str, bool]  # a node, and whether it is the link out of it


class LinkQueues:
    def __init__(self, pools: Pools, doubt: float) -> None:
        self._doubt = doubt
        self._pools = pools
        self.clear()

    def clear(self) -> None:
        """After the devices or the links' speeds changed."""
        self._free_at: dict[Port, float] = {}
        self._by_device = np.zeros((2, len(self._pools.all)))  # when its node's links in and out are free
        self._booked: dict[int, list[tuple[Port, float, float]]] = {}  # by a run's id: seconds, and their end
        self._devices: defaultdict[str, list[int]] = defaultdict(list)  # by node

    def delays_s(self, sort: Sort) -> Vector:
        """By device: how much longer than its cost a task would take, if it started now."""
        now, free_at = self._pools.now, np.zeros(len(sort.busy_s))
        for hub, outward, seconds, _ in sort.routes:
            at = np.maximum(self._by_device[int(not outward)], self._free_at.get((hub, outward), 0.0))
            free_at = np.maximum(free_at, (seconds > 0) * at - (0 if outward else sort.busy_s))
        # The first task waits for the whole of a shared input. Time lost by not moving it offsets that.
        return np.maximum(free_at - now, 0) + np.maximum(sort.upfront_s - sort.forgone_s, 0)

    def margins_s(self, sort: Sort) -> Vector:
        """What to add to its cost when choosing a device: the delays, and what its transfers may overrun."""
        own_s = sum(route.seconds for route in sort.routes) * (sort.upfront_s <= 0)  # a shared one moves once
        return self.delays_s(sort) + self._doubt * own_s

    def book(self, sort: Sort, pool: Pool, run: Run) -> float:
        """Reserve the links for a run's transfers. Returns how long its lane waits for other transfers."""
        now, node, count = self._pools.now, pool.profile.ray_node_id, len(run.tickets)
        input_end, own_total_s = now, 0.0
        for hub, outward, seconds, hub_s in sort.routes:
            if own_s := float(seconds[pool.index]):
                for port, each_s in ((node, not outward), own_s), ((hub, outward), min(hub_s, own_s)):
                    end = max(self._free_at.get(port, now), now) + count * each_s
                    self._set(port, end)
                    if outward:
                        self._booked.setdefault(id(run), []).append((port, count * each_s, end))
                        input_end = max(input_end, end)
                own_total_s += outward * count * own_s
        is_paid = sort.upfront_s[pool.index] > 0
        lost_s = count * float(sort.busy_s[pool.index] - sort.busy_s[sort.best])
        sort.forgone_s = 0.0 if is_paid else sort.forgone_s + max(lost_s, 0.0)
        return max(input_end - now - own_total_s, 0.0)

    def release(self, run: Run) -> None:
        """Its inputs have come, so any time that is still booked for them is free."""
        for port, seconds, end in self._booked.pop(id(run), ()):
            self._set(port, self._free_at[port] - min(max(end - self._pools.now, 0), seconds))

    def _set(self, port: Port, free_at: float) -> None:
        for pool in () if self._devices else self._pools.all:
            self._devices[pool.profile.ray_node_id].append(pool.index)
        self._free_at[port] = self._by_device[int(port[1]), self._devices[port[0]]] = free_at
