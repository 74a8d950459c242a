"""The queue of ready tasks, grouped into sorts (see `sorts.py`).

Each sort has a row in tables that give its cost, load and rank on every device. Ranks are counted in bands:
one band is a step of `Tuning.band` in the log of load times price.
"""

import math
from collections import deque
from collections.abc import Callable, Hashable

import numpy as np
from numpy.typing import NDArray

from passport.cost import Estimator, Work
from passport.cost.estimator import Estimate, Vector
from passport.placement.eligibility import Eligibility
from passport.placement.lanes import Pools
from passport.placement.prices import balance
from passport.placement.sorts import Entry, Sort, coarse
from passport.placement.tuning import Tuning

_PRIORITY_STEP = 1e4  # bands for each level of priority, enough to outweigh every other part of a score
_MOST_REMEMBERED = 4096


class Backlog:
    def __init__(self, pools: Pools, estimator: Estimator, eligibility: Eligibility, tuning: Tuning) -> None:
        self._pools = pools
        self._estimator = estimator
        self._eligibility = eligibility
        self._tuning = tuning
        self.total = 0
        self.serial = 0  # of the newest ticket
        self.waiting: dict[int, Sort] = {}  # by row: the sorts that have tickets
        self.prices: Vector = np.ones(0)
        self.supply = 1.0  # the sum of all lanes' prices: the priced work that the fleet does in a second
        self._by_work: dict[Work, Sort] = {}
        self._by_key: dict[Hashable, Sort] = {}
        self._spare_rows: list[int] = []
        self._withdrawn: set[int] = set()
        self._places: dict[Hashable, tuple[Sort, int]] = {}
        self._value = 0.0  # the priced work of all queued tasks
        self._churn = 0  # tickets in or out since the prices were balanced
        self._priced_total = 0
        self._unrefreshed = 0  # calls of `update` since the estimates were refreshed
        self._foreseen: tuple[Vector, Vector] | None = None
        self._most_lost_s = math.inf
        self._allocate(8)

    def _allocate(self, rows: int) -> None:
        devices = len(self._pools.all)
        self.cost_s: Vector = np.full((rows, devices), np.inf)  # inf where it may not run
        self.load_s: Vector = np.zeros((rows, devices))  # lane-seconds; 0 where it may not run
        self.rank: Vector = np.full((rows, devices), -np.inf)  # in bands, from 0 where it is cheapest
        self._table = np.zeros((5, rows))
        self._table[1] = -np.inf
        (
            self.counts,
            self.gate,  # -inf for an empty sort; else its priority, in bands
            self.length,  # the log of its least cost
            self._least_s,  # 0 if it can run nowhere
            self.tail_s,  # of its most urgent task
        ) = self._table
        self._spare_rows = list(range(rows))[::-1]
        self.prices = np.append(self.prices, np.ones(devices - len(self.prices)))

    @property
    def horizon_s(self) -> float:
        """No schedule can finish the queue sooner."""
        return self._value / self.supply

    def longest_tail_s(self) -> float:
        return float(self.tail_s.max()) if self.total else 0.0

    def longest_path_s(self) -> float:
        """The longest path through the graph that begins with a queued task."""
        return float((self.tail_s + self._least_s)[self.counts > 0].max()) if self.total else 0.0

    # Tickets

    def push(self, ticket: Hashable, work: Work, tail_s: float = 0.0) -> Sort:
        self.serial += 1
        return self._enter((tail_s, -self.serial, ticket), work)

    def quote(self, work: Work) -> Sort:
        """The sort that this work belongs to, with its costs up to date. Nothing is queued."""
        sort = self._by_work.get(work) or self._classify(work)
        self._refresh(sort)
        return sort

    def ranks(self, sort: Sort) -> Vector:
        """The sort's rank on each device, at the present prices. It need not have tasks in the queue."""
        if not sort.is_priced:
            self._price(sort)
        return self.rank[sort.row]

    def has_advantage(self, sort: Sort) -> NDArray[np.bool_]:
        """By device: whether its priced cost there is nearly the least."""
        return self.ranks(sort) * self._tuning.band >= -math.log(self._tuning.suited)

    def withdraw(self, ticket: Hashable) -> None:
        if place := self._places.pop(ticket, None):
            self._withdrawn.add(place[1])
            self._count(place[0], -1)

    def take(self, sort: Sort, count: int, urgent: bool = True) -> list[Entry]:
        """Remove `count` of the sort's tasks: the most urgent ones, or else the least urgent."""
        queue, urgent = sort.queue, urgent or not sort.has_slacker_end
        entries: list[Entry] = []
        while len(entries) < count:
            entry = queue.pop() if urgent else queue.popleft()
            sort.overdue = min(max(sort.overdue - urgent, 0), len(queue))
            if entry[1] in self._withdrawn:
                self._withdrawn.remove(entry[1])
            else:
                del self._places[entry[2]]
                entries.append(entry)
        self._count(sort, -count)
        return entries

    def revise(self, review: Callable[[Hashable, Work], tuple[Work, float]]) -> None:
        """Give every queued task the work and the tail that `review` finds for it. Overdue ones stay put."""
        moved, churn = [], self._churn
        for sort in [sort for sort in self.waiting.values() if not sort.overdue]:
            kept = []
            for _, key, ticket in sort.queue:
                if key in self._withdrawn:
                    self._withdrawn.remove(key)
                    continue
                work, tail_s = review(ticket, sort.work)
                if work is sort.work:
                    kept.append((tail_s, key, ticket))
                else:
                    moved.append(((tail_s, key, ticket), work))
            sort.queue = deque(sorted(kept))
            self._count(sort, len(kept) - sort.count)
        for entry, work in sorted(moved, reverse=True):
            self._enter(entry, work)
        self._churn = churn

    def promote(self, sort: Sort, serial: int) -> None:
        """Move its tasks up to that serial number to the urgent end."""
        old = [entry for entry in sort.queue if -entry[1] <= serial]
        sort.queue = deque(sorted(entry for entry in sort.queue if -entry[1] > serial) + sorted(old))
        sort.overdue = len(old)
        self._count(sort, 0)

    def _enter(self, entry: Entry, work: Work) -> Sort:
        sort = self._by_work.get(work) or self._classify(work)
        sort.add(entry)
        self._places[entry[2]] = sort, entry[1]
        if not sort.count:
            self.waiting[sort.row] = sort
            self._refresh(sort)
            if not sort.is_priced and self._pools.all:
                self._price(sort)
            self.gate[sort.row] = _PRIORITY_STEP * sort.work.priority
        self._count(sort, 1)
        return sort

    def _count(self, sort: Sort, change: int) -> None:
        queue, withdrawn = sort.queue, self._withdrawn
        sort.count += change
        self.counts[sort.row] = sort.count
        self.total += change
        self._churn += abs(change)
        self._value = self._value + change * sort.value if self.total else 0.0
        while withdrawn and queue and queue[-1][1] in withdrawn:
            withdrawn.remove(queue.pop()[1])
            sort.overdue = max(sort.overdue - 1, 0)
        while withdrawn and queue and queue[0][1] in withdrawn:
            withdrawn.remove(queue.popleft()[1])
            sort.overdue = min(sort.overdue, len(queue))
        self.tail_s[sort.row] = queue[-1][0] if queue else 0.0
        if not sort.count:
            del self.waiting[sort.row]
            self.gate[sort.row] = -np.inf

    # Sorts

    def _classify(self, work: Work) -> Sort:
        if len(self._by_work) >= _MOST_REMEMBERED:
            self._by_work.clear()
        allowed = self._eligibility.allowed(work)
        key = (coarse(work), allowed.tobytes())
        if key not in self._by_key:
            row = self._free_row()
            self._by_key[key] = Sort(work, self._estimator.function(work), row, allowed)
        sort = self._by_work[work] = self._by_key[key]
        return sort

    def _free_row(self) -> int:
        rows = len(self.counts)
        if not self._spare_rows and rows >= 64 and len(self.waiting) < rows / 2:
            self._spare_rows = [sort.row for sort in self._by_key.values() if not sort.count]
            self._by_key = {key: sort for key, sort in self._by_key.items() if sort.count}
            self._by_work.clear()
        if not self._spare_rows:
            old = self.cost_s, self.load_s, self.rank, self._table
            self._allocate(2 * rows)
            self.cost_s[:rows], self.load_s[:rows], self.rank[:rows], self._table[:, :rows] = old
            del self._spare_rows[-rows:]
        return self._spare_rows.pop()

    def reconsider(self) -> None:
        """After the devices changed. The tickets stay where they are."""
        self._by_work.clear()
        self._by_key.clear()
        table, self._foreseen, self._most_lost_s = self._table, None, math.inf
        self._allocate(len(self.counts))
        self._table[:] = table
        self._spare_rows = [row for row in self._spare_rows if row not in self.waiting]
        for row, sort in self.waiting.items():
            sort.allowed = self._eligibility.allowed(sort.work)
            key = (coarse(sort.work), sort.allowed.tobytes())
            self._by_key[(key, row) if key in self._by_key else key] = sort
            sort.version = (-1, -1)
            self._refresh(sort)
        self._rebalance()

    # Costs and prices

    def update(self) -> None:
        """Bring estimates and prices up to date, as often as that repays its cost."""
        tuning = self._tuning
        # A refresh costs as much as one decision for every few hundred estimates.
        self._unrefreshed += 1
        if self._unrefreshed > len(self.waiting) * (len(self._pools.all) + 8) // 256:
            self._unrefreshed = 0
            for sort in self.waiting.values():
                self._refresh(sort)
        due = max(tuning.least_repriced, min(self.total, self._priced_total) * tuning.repriced_share)
        if self._churn > due and len(self.waiting) > 1 and not self._foreseen:
            self._churn = 0
            if self._repays_balancing(self.horizon_s):
                self._rebalance()

    def foresee(self, loads_s: Vector, counts: Vector, most_lost_s: float) -> Vector:
        """Make prices also count tasks that are not ready yet. `loads_s` is by kind of task and by device.

        A device is left out for a task that would lose more than `most_lost_s` there. Returns, for each
        kind, the time that one task would take if it were spread over the whole fleet.
        """
        self._most_lost_s = most_lost_s
        loads_s = self._in_time(loads_s, loads_s)
        self._foreseen = loads_s, counts
        self._rebalance(self._repays_balancing(self.horizon_s + float(counts @ loads_s.min(axis=1))))
        return np.nan_to_num((loads_s * self.prices).min(axis=1), posinf=0) / self.supply

    def foresee_nothing(self) -> None:
        self._foreseen, self._most_lost_s = None, math.inf
        self._rebalance(False)

    def _in_time(self, loads_s: Vector, costs_s: Vector) -> Vector:
        """The loads, made infinite where a task cannot run or would end too late."""
        most_s = costs_s.min(axis=-1, keepdims=True) * self._tuning.suited + self._most_lost_s
        return np.where((loads_s > 0) & (costs_s <= most_s), loads_s, np.inf)

    def _repays_balancing(self, length_s: float) -> bool:
        return length_s > self._tuning.least_priced_s * (1 + self.cost_s.size / 4000)

    def _rebalance(self, anew: bool = True) -> None:
        self._churn, self._priced_total = 0, self.total
        rows, lanes = list(self.waiting), self._pools.size
        loads_s, counts = self._in_time(self.load_s[rows], self.cost_s[rows]), self.counts[rows]
        if self._foreseen:
            loads_s, counts = np.vstack([loads_s, self._foreseen[0]]), np.append(counts, self._foreseen[1])
            lanes = lanes * np.isfinite(loads_s).any(axis=0)
        if anew and len(counts) > 1 and self._tuning.least_priced_s < math.inf:
            self.prices = balance(loads_s, counts, lanes, self.prices)
        self.supply = float(self.prices @ lanes) or 1.0
        for sort in self._by_key.values():
            sort.is_priced = False
            if sort.count:
                self._price(sort)
        self._value = sum(sort.count * sort.value for sort in self.waiting.values())

    def _refresh(self, sort: Sort) -> None:
        version = (self._estimator.version, sort.function.version)
        if sort.work.reader:
            version = (version[0], version[1] + self._estimator.function(sort.work.reader).version)
        if sort.version == version or not self._pools.all:
            return
        estimate, row = self._estimator.estimate(sort.work), sort.row
        usable = sort.allowed & (self._pools.size > 0)
        sort.compute_s = np.where(usable, estimate.compute_s + self._tuning.task_s, np.inf)
        sort.busy_s = sort.compute_s + (estimate.copy_s - estimate.return_s)
        cost_s = self.cost_s[row] = sort.compute_s + estimate.copy_s + estimate.onward_s
        self.load_s[row] = np.where(usable, cost_s, 0)
        if sort.work.cores > 1:
            self.load_s[row] *= self._pools.lanes_taken(sort.work)
        self._share_links(sort, estimate, usable)
        sort.version, sort.timed, sort.best = version, estimate.timed, int(cost_s.argmin())
        sort.least_s = float(cost_s[sort.best])
        may_mislead = self._pools.is_cpu & ~sort.timed & ~self._pools.is_cpu[sort.best]
        sort.doubt = np.where(may_mislead, self._tuning.doubt, 1.0)
        sort.cautious_s = cost_s * sort.doubt
        self._least_s[row] = sort.least_s if usable.any() else 0.0
        self.length[row] = math.log(self._least_s[row] or 1)
        self._value -= sort.count * sort.value
        self._price(sort)
        self._value += sort.count * sort.value

    def _share_links(self, sort: Sort, estimate: Estimate, usable: NDArray[np.bool_]) -> None:
        """A device whose link is full can start no task, so the link's time counts for each of its lanes."""
        sort.routes, sort.upfront_s = [], estimate.upfront_s
        if estimate.routes:
            inputs_s = sum(route.seconds for route in estimate.routes if route.outward)
            link_s = np.maximum(inputs_s, estimate.return_s) * usable
            if (
                (link_s + estimate.upfront_s) * self._pools.size.sum()
                > self._tuning.link_share * sort.compute_s
            ).any():
                sort.routes = estimate.routes
                self.load_s[sort.row] = np.maximum(self.load_s[sort.row], link_s * self._pools.size)

    def _price(self, sort: Sort) -> None:
        sort.is_priced = True
        if sort.least_s == math.inf:
            sort.value, self.rank[sort.row] = 0.0, -np.inf
            return
        load_s, tuning = self.load_s[sort.row], self._tuning
        timely = priced = np.where(load_s > 0, load_s * self.prices, np.inf)
        if self._foreseen:
            priced = priced * sort.doubt
            timely = self._in_time(priced, sort.cautious_s)
        sort.value = float(timely.min())
        self.rank[sort.row] = -np.floor(np.log(np.maximum(priced / sort.value, 1)) / tuning.band)
        if sort.work.consumes:
            self.rank[sort.row] += tuning.consumer_first * (timely <= tuning.suited * sort.value)
