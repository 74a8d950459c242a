"""The planner's record of the lanes: the work that each holds, and when it should be free.

A task that needs several cores is called wide. It runs in one lane, the host, and borrows the cores of other
lanes, its guests.
"""

import math
from dataclasses import dataclass, field

import numpy as np

from passport.cost import Profile, Work
from passport.cost.estimator import Vector
from passport.placement.messages import LaneId, LaneState, Run

CLOSED, OPENING, BLOCKED, READY = LaneState


@dataclass(eq=False, slots=True)
class Lane:
    id: LaneId
    pool: "Pool"
    open_s: float
    state: LaneState = CLOSED
    runs: list[Run] = field(default_factory=list)  # the one running, and those behind it
    until: float = 0.0  # when it should be free. For an idle lane: when it became idle
    host: "Lane | None" = None  # the lane whose wide task uses this core
    guests: list["Lane"] = field(default_factory=list)

    @property
    def is_idle(self) -> bool:
        return self.state is READY and not self.runs and self.host is None


@dataclass(eq=False, slots=True)
class Pool:
    """The lanes of one device."""

    index: int
    profile: Profile
    lanes: list[Lane] = field(default_factory=list)
    idle: list[Lane] = field(default_factory=list)  # the most recently used comes last. Empty while down
    down: str | None = None  # why it gets no work
    gone: bool = False
    departed: bool = False
    most_lanes: int = 0
    held: int = 0  # lanes that are not closed
    memory_bytes: float = math.inf
    used_bytes: int = 0
    forgone_s: float = 0.0  # what opening it would have saved so far
    gathering: bool = False  # it keeps idle lanes unused until a wide task has enough

    @property
    def is_cpu(self) -> bool:
        return self.profile.device_kind == "cpu"

    @property
    def is_shrinking(self) -> bool:
        return bool(self.down) or self.held > self.most_lanes

    def has_room(self, work: Work) -> bool:
        cores = work.cores if self.is_cpu else 1
        return len(self.idle) >= cores and self.used_bytes + work.memory_bytes <= self.memory_bytes


class Pools:
    """All pools, with the facts that decisions range over kept as vectors, by the pools' index."""

    def __init__(self) -> None:
        self.all: list[Pool] = []
        self.by_id: dict[str, Pool] = {}
        self.with_idle: set[Pool] = set()
        self.openable: set[Pool] = set()
        self.busy: set[Lane] = set()
        self.cpu_lanes = 0  # ready or opening
        self.nodes = 0
        self.is_cpu = np.zeros(0, bool)
        self.now = 0.0
        self.running = 0  # runs in flight
        self.started = 0  # tasks, ever
        self._table = np.zeros((10, 0))
        self._bind()

    def _bind(self) -> None:
        (
            self.size,  # lanes that may be used
            self.ready,
            self.opening,
            self.idle,
            self.free_at,  # the soonest among the ready lanes; inf if there is none
            self.opened_at,  # the soonest among the opening lanes
            self.open_s,  # the least among the closed lanes
            self.unless_idle,  # 0 if a lane is idle, else inf. Added to costs, it rules out busy devices
            self.crowding,  # the share of recent arrivals that found no lane idle
            self.toll,  # a factor on costs: the total waiting that one second of work there causes
        ) = self._table

    def add(self, profile: Profile) -> Pool:
        """Reuses the index of a departed device, so that the tables do not grow as nodes come and go."""
        old = next((pool for pool in self.all if pool.departed and not pool.held), None)
        pool = self.by_id[profile.device_id] = Pool(old.index if old else len(self.all), profile)
        if old:
            del self.by_id[old.profile.device_id]
            self.all[pool.index], self._table[:, pool.index] = pool, 0
        else:
            self.all.append(pool)
            self._table = np.hstack([self._table, np.zeros((10, 1))])
            self._bind()
        self.toll[pool.index] = 1
        self.is_cpu = np.array([each.is_cpu for each in self.all])
        self.nodes = len({each.profile.ray_node_id for each in self.all})
        return pool

    def lane(self, lane_id: LaneId) -> Lane:
        return self.by_id[lane_id[0]].lanes[lane_id[1]]

    def lanes_taken(self, work: Work) -> Vector:
        return np.where(self.is_cpu, float(work.cores), 1.0)

    def hold(self, lane: Lane, run: Run) -> None:
        lane.runs.append(run)
        self.busy.add(lane)
        lane.until = max(lane.until, self.now) + run.predicted_s * len(run.tickets)
        lane.pool.used_bytes += run.memory_bytes
        self.running += 1
        self.started += len(run.tickets)
        self.retime(lane.pool)

    def drop(self, lane: Lane, run: Run) -> None:
        lane.runs = [held for held in lane.runs if held is not run]
        lane.pool.used_bytes -= run.memory_bytes
        self.running -= 1
        if not lane.runs:
            self.busy.discard(lane)

    def dismiss_guests(self, lane: Lane) -> list[Lane]:
        guests, lane.guests = lane.guests, []
        for guest in guests:
            guest.host, guest.until = None, self.now
        return guests

    def recount(self, pool: Pool) -> None:
        """After any change of a lane's state, or of the pool's."""
        states = {state: [lane for lane in pool.lanes if lane.state is state] for state in LaneState}
        index, before = pool.index, self.ready[pool.index] + self.opening[pool.index]
        pool.held = len(pool.lanes) - len(states[CLOSED])
        if pool.down:
            states = {state: [] for state in LaneState}
        pool.idle = sorted((lane for lane in states[READY] if lane.is_idle), key=lambda lane: lane.until)
        self.size[index] = 0 if pool.down else pool.most_lanes
        self.ready[index], self.opening[index] = len(states[READY]), len(states[OPENING])
        self.opened_at[index] = min((lane.until for lane in states[OPENING]), default=math.inf)
        closed = states[CLOSED] if pool.held < pool.most_lanes else []
        self.open_s[index] = min((lane.open_s for lane in closed), default=math.inf)
        (self.openable.add if closed else self.openable.discard)(pool)
        if pool.is_cpu:
            self.cpu_lanes += int(self.ready[index] + self.opening[index] - before)
        self.retime(pool)

    def retime(self, pool: Pool) -> None:
        """After a lane took or finished work."""
        index = pool.index
        self.idle[index] = len(pool.idle)
        if pool.idle:
            self.with_idle.add(pool)
            self.free_at[index] = self.unless_idle[index] = 0
        else:
            self.with_idle.discard(pool)
            self.unless_idle[index] = math.inf
            soonest = min([lane.until for lane in pool.lanes if lane.state is READY], default=math.inf)
            self.free_at[index] = math.inf if pool.down else soonest
