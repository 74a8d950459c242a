"""The tasks that are not ready yet: the path behind each task, and how long the graph will take.

A task's tail is the longest path of tasks that wait for it, each on its quickest device. A new task can
lengthen the tails of all before it, so they are worked out in one walk now and then, not at each submission.
"""

import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from weakref import ref

import numpy as np

from passport.cost import Source, Work
from passport.cost.estimator import Vector
from passport.placement.backlog import Backlog
from passport.placement.lanes import Lane, Pools
from passport.placement.messages import Run
from passport.placement.sorts import coarse
from passport.placement.tuning import Tuning
from passport.placement.values import State, Value

_MOST_REMEMBERED = 4096


@dataclass(eq=False, slots=True)
class _Kind:
    """Foreseen tasks of one function and nearly one size."""

    work: Work
    is_sized: bool
    step_s: float = 0.0  # its length on a path
    share_s: float = 0.0  # one task's time, if it were spread over the whole fleet


class CriticalPath:
    def __init__(self, pools: Pools, backlog: Backlog, tuning: Tuning) -> None:
        self._pools = pools
        self._backlog = backlog
        self._tuning = tuning
        # Held weakly, since a task may fail or be cancelled with no event.
        self._foreseen: dict[ref[Value], _Kind] = {}  # in order: each task comes before its readers
        self._tails: dict[ref[Value], tuple[float, ref[Value]]] = {}  # a tail, and the first task on it
        self._kinds: dict[Hashable, _Kind] = {}  # by work, and by coarse work
        self._latest: dict[Hashable, Work] = {}  # by function: the last task whose size was known
        self._running: dict[int, tuple[float, float]] = {}  # by a run's id: its path's end, and its tail
        self._foreseen_s = 0.0  # the fleet's time for all that is foreseen
        self._held: tuple[Hashable, float] = None, 0.0  # a cache: its key, and the time for lanes' work
        self._changes = 0.0  # since the last walk
        self._walked_at = self._grew_at = -math.inf
        self._rest_s = 0.0  # until the next walk, if the graph stays as it is
        self._walked = 0

    @property
    def foreseen(self) -> int:
        return len(self._foreseen)

    # What happens

    def foresee(self, task: Value, work: Work) -> None:
        if (kind := self._kinds.get(work)) is None:
            if len(self._kinds) > _MOST_REMEMBERED:
                self._kinds.clear()
            bare = work._replace(sources=())
            kind = self._kinds.setdefault(coarse(bare), _Kind(bare, work.size is not None))
            self._kinds[work] = kind
        self._foreseen[ref(task)] = kind
        self._foreseen_s += kind.share_s
        self._changes += 1

    def release(self, ticket: Hashable) -> bool:
        """Note that a task no longer waits for others. Returns whether it was foreseen."""
        kind = self._foreseen.pop(ref(ticket), None) if self._foreseen and type(ticket) is Value else None
        if kind:
            self._foreseen_s = max(self._foreseen_s - kind.share_s, 0.0)
        return kind is not None

    def started(self, run: Run, end: float, tail_s: float) -> None:
        if tail_s:
            self._running[id(run)] = end + tail_s, tail_s

    def ended(self, run: Run) -> None:
        self._running.pop(id(run), None)

    # What it means for a task

    def review(self, ticket: Hashable, work: Work) -> tuple[Work, float]:
        """A task's work with what the graph adds to it, and its tail."""
        if type(ticket) is not Value or not (ticket.inputs or ticket.readers or work.reader):
            return work, 0.0
        if work.size is not None:
            if len(self._latest) > _MOST_REMEMBERED:
                self._latest.clear()
            self._latest[work[:2]] = work
        few = self._tuning.few_readers
        consumes = any(v.name and v.facts and len(v.readers) <= few for v in ticket.inputs)
        tail_s, reader = 0.0, None
        if ticket.readers:
            tail_s, following = self._tails.get(ref(ticket)) or (0.0, ref(next(iter(ticket.readers))))
            if (
                self._tuning.counts_reader
                and (kind := self._foreseen.get(following))
                and (task := following())
            ):
                reader = self._as_reader(task, kind)
        if (reader, consumes) != (work.reader, work.consumes):
            work = work._replace(reader=reader, consumes=consumes)
        return work, tail_s

    def _as_reader(self, task: Value, kind: _Kind) -> Work:
        """A reader's work, with its largest input so far. Other inputs are best made on that input's node."""
        work = self._work_of(kind)
        if self._pools.nodes > 1 and len(task.inputs) <= self._tuning.few_readers:
            made = [value.facts for value in task.inputs if value.facts and value.facts.uses <= 1]
            if facts := max(made, key=lambda facts: facts.size_bytes, default=None):
                return work._replace(sources=(Source(facts.size_bytes, facts.nodes),))
        return work

    def _work_of(self, kind: _Kind) -> Work:
        """A task whose size is not known yet is assumed to be as large as its function's latest task."""
        work = kind.work
        if not kind.is_sized and (like := self._latest.get(work[:2])) and like.size != work.size:
            kind.work = work._replace(size=like.size, dtype=like.dtype)
        return kind.work

    def involves(self, work: Work) -> bool:
        """Whether a task may be part of a graph. Its readers may have come since the last walk."""
        return bool(self._foreseen) or work.consumes

    def tail_s(self, ticket: Hashable) -> float:
        return self._tails.get(ref(ticket), (0.0,))[0] if type(ticket) is Value else 0.0

    def is_next(self, task: Value) -> bool:
        """Whether the task is the most urgent reader of some input that it still waits for."""
        key = ref(task)
        lacking = (value for value in task.inputs if value.state is not State.DONE)
        return any(self._tails.get(ref(value), (0.0, key))[1] is key for value in lacking)

    def remaining_s(self) -> float:
        """The graph cannot end sooner: its longest path, or all the work left, spread over the fleet."""
        pools, backlog = self._pools, self._backlog
        if self._held[0] != (moment := (pools.now, pools.started, pools.running)):
            prices = backlog.prices.tolist()
            held_s = sum(max(lane.until - pools.now, 0) * prices[lane.pool.index] for lane in pools.busy)
            self._held = moment, held_s / backlog.supply
        return max(self._longest_s(), self._held[1] + backlog.horizon_s + self._foreseen_s)

    def _longest_s(self) -> float:
        running_s = max(self._running.values(), default=(0.0,))[0] - self._pools.now
        return max(self._backlog.longest_path_s(), running_s)

    def ahead_of_s(self, tail_s: float) -> float:
        """Roughly, the fleet's time for the foreseen tasks that will go before a task with that tail."""
        return self._foreseen_s * (1 - tail_s / max(self._longest_s(), tail_s, 1e-9))

    def may_lose_s(self, length_s: float, tail_s: float, start_s: float = 0.0) -> float:
        """A task's part of the slack of its path, if it can start in `start_s`."""
        share = max(self._tuning.slack_share, length_s / (length_s + tail_s))
        return share * max(self.remaining_s() - start_s - length_s - tail_s, 0.0)

    def leeway_s(self, lane: Lane) -> float:
        """For how long the lane may be kept busy before readers of running or queued tasks must start."""
        if not self._foreseen or not self._tuning.keeps_leeway:
            return math.inf
        tails = [self._running[id(run)][1] for run in lane.runs if id(run) in self._running]
        longest_s = max([self._backlog.longest_tail_s(), *tails])
        return self.remaining_s() - longest_s + self._tuning.round_trip_s

    # The walk

    def update(self, at_once: bool = False) -> None:
        tuning, count = self._tuning, self._walked + self._backlog.total
        if not self._foreseen:
            if self._walked:
                self._backlog.foresee_nothing()
                self._foreseen, self._tails, self._foreseen_s, self._walked = {}, {}, 0.0, 0
        elif (
            at_once
            or self._changes > max(tuning.walked_share * count, tuning.least_repriced)
            or self._pools.now - self._walked_at
            > max(tuning.walk_s * (count + tuning.walk_overhead), 0 if self._changes else self._rest_s)
        ):
            self._walk()

    def _walk(self) -> None:
        foreseen = {
            key: kind
            for key, kind in self._foreseen.items()
            if (task := key()) and task.state is State.WAITING
        }
        counts = Counter(foreseen.values())
        loads_s = np.array([self._weigh(kind) for kind in counts]).reshape(-1, len(self._pools.all))
        tails: dict[ref[Value], tuple[float, ref[Value]]] = {}
        none = (0.0,)
        for key, kind in reversed(foreseen.items()):
            path = kind.step_s + tails.get(key, none)[0], key
            for value in task.inputs if (task := key()) else ():
                if value.state is not State.DONE and path[0] >= tails.get(earlier := ref(value), none)[0]:
                    tails[earlier] = path
        self._foreseen, self._tails = foreseen, tails
        self._backlog.revise(self.review)
        for lane in self._pools.busy:
            end = lane.until
            for run in reversed(lane.runs):
                self.started(run, end, self.tail_s(run.tickets[-run.ahead]))
                end -= run.predicted_s * len(run.tickets)
        self._price(counts, loads_s)
        if self._changes:
            self._grew_at = self._pools.now
        self._rest_s = self._tuning.rest_share * min(self._pools.now - self._grew_at, self.remaining_s())
        self._changes, self._walked, self._walked_at = 0, len(foreseen) + 1, self._pools.now

    def _weigh(self, kind: _Kind) -> Vector:
        """Set the kind's length on a path. Returns its load on each device."""
        sort = self._backlog.quote(self._work_of(kind))
        least_s, kind.step_s = float(sort.compute_s.min()), self._tuning.round_trip_s
        if least_s == math.inf:
            return sort.compute_s
        # With no size and no timing, the estimate is a wild guess, and is ignored. An overestimate
        # would give tasks false slack, and let slow devices take them.
        if kind.work.size is not None or sort.timed.any():
            kind.step_s = least_s
        return sort.compute_s * sort.doubt * self._pools.lanes_taken(kind.work) * (kind.step_s / least_s)

    def _price(self, counts: Counter[_Kind], loads_s: Vector) -> None:
        """Which devices can help depends on the graph's length, and the reverse. So it may take two goes."""
        numbers = np.array(list(counts.values()), float)
        for _ in range(2):
            length_s = self.remaining_s()
            shares_s = self._backlog.foresee(loads_s, numbers, self._tuning.slack_share * length_s)
            self._foreseen_s = float(numbers @ shares_s)
            if length_s / 2 <= self.remaining_s() <= 2 * length_s:
                break
        for kind, share_s in zip(counts, shares_s.tolist(), strict=True):
            kind.share_s = share_s
