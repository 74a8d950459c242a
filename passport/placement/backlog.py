"""The queue. Alike tasks form a sort, so that a decision's cost does not grow with their number."""

import math
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from passport.cost import Estimator, Work
from passport.cost.estimator import Estimate, Function, Vector
from passport.model.classes import CLASSES
from passport.placement.lanes import Pools
from passport.placement.prices import balance

TASK_OVERHEAD_S = 30e-6
_BAND = 0.08  # advantages closer than this are ties
_PRIORITY_STEP = 1e4  # outweighs any rank and any tie-break
_MOST_REMEMBERED = 4096

# For a task and its estimate: the devices that it may take, and a value that is equal for alike verdicts.
Permit = Callable[[Work, Callable[[], Estimate]], tuple[NDArray[np.bool_], Hashable]]


@dataclass(eq=False, slots=True)
class Sort:
    """Tasks of one function and nearly one size, with the same choice of devices. First in, first out."""

    work: Work
    function: Function
    row: int
    allowed: NDArray[np.bool_]
    queue: deque[tuple[int, Hashable]] = field(default_factory=deque)  # may hold withdrawn tickets
    count: int = 0
    version: tuple[int, int] = (-1, -1)
    timed: NDArray[np.bool_] = field(default_factory=lambda: np.zeros(0, bool))
    least_s: float = 0.0
    best: int = 0  # the device with that cost
    value: float = 0.0  # its least priced load
    on_trial_since: float = -math.inf  # when a GPU that had not timed it last took one


def _coarse(work: Work) -> Work:
    """Sizes whose times differ by less than a fifth fall together."""

    def step(value: float, exponent: float = 1) -> int:
        return round(4 * exponent * math.log2(max(value, 1)))

    entry = CLASSES.get(work.kernel_class or "")
    return work._replace(
        size=None if work.size is None else step(work.size, entry.exponent if entry else 1),
        sources=tuple(source._replace(size_bytes=step(source.size_bytes)) for source in work.sources),
    )


class Backlog:
    def __init__(self, pools: Pools, estimator: Estimator, permit: Permit) -> None:
        self._pools = pools
        self._estimator = estimator
        self._permit = permit
        self.total = 0
        self.serial = 0  # of the newest ticket
        self.waiting: dict[int, Sort] = {}  # by row: the sorts that have tickets
        self._by_work: dict[Work, Sort] = {}
        self._by_key: dict[Hashable, Sort] = {}
        self._spare_rows: list[int] = []
        self._withdrawn: set[int] = set()
        self._places: dict[Hashable, tuple[Sort, int]] = {}
        self._value = 0.0  # of all tickets
        self._supply = 1.0  # priced lane-seconds for each second
        self._churn = 0  # tickets in or out since the prices were balanced
        self._priced_total = 0
        self._longest_first = True
        self._prices: Vector = np.ones(0)
        self._allocate(8)

    def _allocate(self, rows: int) -> None:
        devices = len(self._pools.all)
        self.cost_s: Vector = np.full((rows, devices), np.inf)  # inf where it may not run
        self.load_s: Vector = np.zeros((rows, devices))  # lane-seconds; 0 where it may not run
        self.rank: Vector = np.full((rows, devices), -np.inf)  # 0 where it is cheapest, then by bands down
        self.counts: Vector = np.zeros(rows)
        self.gate: Vector = np.full(rows, -np.inf)  # -inf for an empty sort; else its priority and tie-break
        self._spare_rows = list(range(rows))[::-1]
        self._prices = np.append(self._prices, np.ones(devices - len(self._prices)))

    @property
    def horizon_s(self) -> float:
        """No schedule can finish the queue sooner."""
        return self._value / self._supply

    def push(self, ticket: Hashable, work: Work) -> Sort:
        self.serial += 1
        sort = self._by_work.get(work) or self._classify(work)
        sort.queue.append((self.serial, ticket))
        self._places[ticket] = sort, self.serial
        if not sort.count:
            self.waiting[sort.row] = sort
            self._refresh(sort)
            self.gate[sort.row] = self._tie_break(sort)
        self._count(sort, 1)
        return sort

    def quote(self, work: Work) -> Sort:
        """With its costs up to date. Nothing is queued."""
        sort = self._by_work.get(work) or self._classify(work)
        self._refresh(sort)
        return sort

    def withdraw(self, ticket: Hashable) -> None:
        if place := self._places.pop(ticket, None):
            self._withdrawn.add(place[1])
            self._count(place[0], -1)

    def take(self, sort: Sort, count: int) -> list[Hashable]:
        tickets = []
        for _ in range(count):
            self.oldest(sort)
            tickets.append(sort.queue.popleft()[1])
            del self._places[tickets[-1]]
        self._count(sort, -count)
        return tickets

    def oldest(self, sort: Sort) -> int:
        while sort.queue[0][0] in self._withdrawn:
            self._withdrawn.remove(sort.queue.popleft()[0])
        return sort.queue[0][0]

    def _count(self, sort: Sort, change: int) -> None:
        sort.count += change
        self.counts[sort.row] = sort.count
        self.total += change
        self._churn += abs(change)
        self._value = self._value + change * sort.value if self.total else 0.0
        if not sort.count:
            del self.waiting[sort.row]
            self.gate[sort.row] = -np.inf
            self._withdrawn.difference_update(serial for serial, _ in sort.queue)
            sort.queue.clear()

    def _classify(self, work: Work) -> Sort:
        if len(self._by_work) >= _MOST_REMEMBERED:
            self._by_work.clear()
        allowed, verdict = self._permit(work, lambda: self._estimator.estimate(work))
        key = (_coarse(work), verdict)
        if key not in self._by_key:
            row = self._free_row()
            self._by_key[key] = Sort(work, self._estimator.function(work), row, allowed)
        self._by_work[work] = self._by_key[key]
        return self._by_key[key]

    def _free_row(self) -> int:
        rows = len(self.counts)
        if not self._spare_rows and rows >= 64 and len(self.waiting) < rows / 2:
            self._spare_rows = [sort.row for sort in self._by_key.values() if not sort.count]
            self._by_key = {key: sort for key, sort in self._by_key.items() if sort.count}
            self._by_work.clear()
        if not self._spare_rows:
            old = self.cost_s, self.load_s, self.rank, self.counts, self.gate
            self._allocate(2 * rows)
            self.cost_s[:rows], self.load_s[:rows], self.rank[:rows], self.counts[:rows], self.gate[:rows] = (
                old
            )
            del self._spare_rows[-rows:]
        return self._spare_rows.pop()

    def reconsider(self) -> None:
        """After the devices changed. The tickets stay where they are."""
        self._by_work.clear()
        self._by_key.clear()
        self._allocate(len(self.counts))
        self._spare_rows = [row for row in self._spare_rows if row not in self.waiting]
        for row, sort in self.waiting.items():
            sort.allowed, verdict = self._permit(sort.work, lambda: self._estimator.estimate(sort.work))  # noqa: B023
            key = (_coarse(sort.work), verdict)
            self._by_key[(key, row) if key in self._by_key else key] = sort
            sort.version, self.counts[row] = (-1, -1), sort.count
            self._refresh(sort)
        self._rebalance()

    def update(self, longest_first: bool, estimates: bool) -> None:
        """Bring prices, and if asked estimates, up to date where they have moved enough to matter."""
        if estimates:
            for sort in self.waiting.values():
                self._refresh(sort)
        if longest_first != self._longest_first:
            self._longest_first = longest_first
            for row, sort in self.waiting.items():
                self.gate[row] = self._tie_break(sort)
        # Balancing takes a millisecond, which only a queue of some length can repay.
        if self._churn > max(8, min(self.total, self._priced_total) / 4) and len(self.waiting) > 1:
            if self.horizon_s > 5e-3 * (1 + self.cost_s.size / 4000):
                self._rebalance()
            else:
                self._churn = 0

    def _rebalance(self) -> None:
        self._churn, self._priced_total = 0, self.total
        rows = list(self.waiting)
        if len(rows) > 1:
            loads_s = np.where(self.load_s[rows] > 0, self.load_s[rows], np.inf)
            self._prices = balance(loads_s, self.counts[rows], self._pools.size, self._prices)
        self._supply = float(self._prices @ self._pools.size) or 1.0
        for sort in self._by_key.values():
            if sort.count:
                self._price(sort)
            else:
                sort.version = (-1, -1)
        self._value = sum(sort.count * sort.value for sort in self.waiting.values())

    def _refresh(self, sort: Sort) -> None:
        version = (self._estimator.version, sort.function.version)
        if sort.version == version or not self._pools.all:
            return
        estimate = self._estimator.estimate(sort.work)
        usable = sort.allowed & (self._pools.size > 0)
        cost_s = self.cost_s[sort.row] = np.where(
            usable, estimate.compute_s + estimate.copy_s + TASK_OVERHEAD_S, np.inf
        )
        self.load_s[sort.row] = np.where(usable, cost_s, 0)
        if sort.work.cores > 1:
            self.load_s[sort.row] *= [sort.work.cores if pool.is_cpu else 1 for pool in self._pools.all]
        sort.version, sort.timed, sort.best = version, estimate.timed, int(cost_s.argmin())
        sort.least_s = float(cost_s[sort.best])
        self._value -= sort.count * sort.value
        self._price(sort)
        self._value += sort.count * sort.value

    def _price(self, sort: Sort) -> None:
        if sort.least_s == math.inf:
            sort.value, self.rank[sort.row] = 0.0, -np.inf
        else:
            priced = np.where(self.load_s[sort.row] > 0, self.load_s[sort.row] * self._prices, np.inf)
            sort.value = float(priced.min())
            self.rank[sort.row] = -np.floor(np.log(priced / sort.value) / _BAND)
        if sort.count:
            self.gate[sort.row] = self._tie_break(sort)

    def _tie_break(self, sort: Sort) -> float:
        """Long tasks first end a batch soonest. Short ones first keep waits low while more keep coming."""
        length = math.log(min(sort.least_s, 1e9) or 1)
        return _PRIORITY_STEP * sort.work.priority + (length / 50 if self._longest_first else -4 * length)
