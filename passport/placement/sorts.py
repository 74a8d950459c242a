"""A sort is a group of queued tasks with the same function and nearly the same size.

The planner decides between sorts, so the cost of a decision does not grow with the number of tasks.
"""

import math
from bisect import insort
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from passport.cost import Work
from passport.cost.estimator import Function, Route, Vector
from passport.model.classes import CLASSES

# A queued task: (its tail in seconds, minus its serial number, its ticket). A greater entry is more urgent.
Entry = tuple[float, int, Hashable]


@dataclass(eq=False, slots=True)
class Sort:
    """Tasks of one function and nearly one size, with the same choice of devices."""

    work: Work
    function: Function
    row: int
    allowed: NDArray[np.bool_]
    queue: deque[Entry] = field(
        default_factory=deque
    )  # the most urgent last. Withdrawn ones are never at an end
    count: int = 0
    version: tuple[int, int] = (-1, -1)
    timed: NDArray[np.bool_] = field(default_factory=lambda: np.zeros(0, bool))
    compute_s: Vector = field(default_factory=lambda: np.zeros(0))  # inf where it may not run
    busy_s: Vector = field(default_factory=lambda: np.zeros(0))  # computing and copies
    doubt: Vector = field(default_factory=lambda: np.zeros(0))  # a safety factor for untimed CPUs
    cautious_s: Vector = field(default_factory=lambda: np.zeros(0))  # its cost times `doubt`
    routes: list[Route] = field(default_factory=list)  # empty if transfers are too short to matter
    upfront_s: Vector = field(default_factory=lambda: np.zeros(0))  # see Estimate
    forgone_s: float = 0.0  # lost by tasks that stayed with their shared inputs
    least_s: float = 0.0
    best: int = 0  # the index of the device whose cost is `least_s`
    value: float = 0.0  # one task's load times price, on the device where that is least
    is_priced: bool = False  # whether its ranks reflect the present prices. An empty sort's may not
    overdue: int = 0  # the number of tasks that aging has moved to the urgent end of the queue
    on_trial_since: float = -math.inf  # when a GPU that had not timed it last took one

    @property
    def has_slacker_end(self) -> bool:
        return self.queue[0][0] < self.queue[-1][0]

    def add(self, entry: Entry) -> None:
        queue = self.queue
        if len(queue) <= self.overdue or entry < queue[0]:
            queue.appendleft(entry)
        else:
            insort(queue, entry, hi=len(queue) - self.overdue)

    def is_plain(self, index: int) -> bool:
        """Whether its tasks may share a call on that device, or queue behind one: only once timed."""
        work = self.work
        return bool(self.timed[index]) and not work.solo and work.cores == 1 and not work.memory_bytes


def coarse(work: Work) -> Hashable:
    """A key for grouping tasks. Sizes whose times differ by less than about a fifth share a key."""
    entry = CLASSES.get(work.kernel_class or "")
    size = None if work.size is None else _step(work.size, entry.exponent if entry else 1)
    sources = tuple((_step(source.size_bytes, 1), source[1:]) for source in work.sources)
    return work._replace(size=size, sources=(), reader=None), sources, work.reader and coarse(work.reader)


def _step(value: float, exponent: float) -> int:
    return round(4 * exponent * math.log2(max(value, 1)))
