"""The planner: events in, instructions out.

Tasks stay in one queue until a lane is free. That lane takes the sort of task that it is relatively best at,
and declines one that would end sooner by waiting for a faster device.
"""

import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from passport.cost import Estimator, Work
from passport.cost.estimator import Estimate, Vector
from passport.model.classes import size_class
from passport.model.errors import one_line
from passport.placement import messages as m
from passport.placement.backlog import Backlog, Sort
from passport.placement.fit import UNUSABLE, misfit, no_fit_message
from passport.placement.lanes import BLOCKED, CLOSED, OPENING, READY, Lane, Pool, Pools
from passport.placement.policy import Candidate, Earliest, Policy

CALL_S = 300e-6  # to a lane and back
BATCH_S, MOST_BATCHED = 8e-3, 512
GPU_BATCH_S = 20e-3  # in a long queue. Taking a call holds up the lane's launches, as both need the GIL
RUNS_HELD = {"cpu": 2, "gpu": 3}  # by a lane: one computes, one is on its way, and on a GPU one is copied
RUNS_AHEAD = 2  # beside those: runs of tasks that read the lane's own results
_ROUND_TRIP_S = 1e-3  # from the end of a task, through the caller, to the start of its reader
_TIE = 1.03
_TRIES = 6  # sorts that a free lane considers
_PREFETCH_S = 0.1  # behind a longer run, a second one would save too little to be worth binding early
# Opening a lane serves later tasks too, so one task is charged only this share of it.
_OPENING_SHARE = 0.05
# The share of time that may go to trying a device: one that is untried or was found slow, and any other.
_EXPLORE_DOUBTED, _EXPLORE_KNOWN = 0.1, 0.01


class Planner:
    def __init__(
        self,
        estimator: Estimator | None = None,
        policy: Policy | None = None,
        max_cpus: float = math.inf,
        idle_s: tuple[float, float] = (math.inf, math.inf),
    ) -> None:
        """`idle_s` is how long an idle lane is kept: on a CPU, and on a GPU."""
        self.estimator = estimator or Estimator()
        self.pools = Pools()
        self.backlog = Backlog(self.pools, self.estimator, self._permit)
        self._policy = policy or Earliest()
        self.max_cpus = max_cpus
        self._idle_s = idle_s
        self._out: list[m.Instruction] = []
        self.now = 0.0
        self._fits: dict[Work, NDArray[np.bool_]] = {}
        self._refusal = ""  # of the policy, about the task it saw last
        self._devices_changed = False
        self._running = 0  # runs in flight
        self._roomy: dict[Lane, None] = {}  # lanes with short runs, and room for another
        self._steps = self._refreshed_step = 0
        self._finished_since_submit = 0
        self._streaming = False  # tasks keep coming while others finish
        self._sweep_at = 0.0
        # No task starves: those queued at the start of a round go first once its allowance is spent.
        self._round_serial = self._round_allowance = 0
        self._overdue: list[Sort] = []
        self._unexplored_s = 0.0  # work done since the last trial, in time on the wall
        self._last_tried: dict[tuple[int, int], int] = {}  # function and device -> step

    def handle(self, events: Iterable[m.Event], now: float) -> list[m.Instruction]:
        """Also call it with no events now and then: waiting changes what is best."""
        self.now = now
        for event in events:
            self._HANDLERS[type(event)](self, event)
        self._settle_devices()
        if self.backlog.total and self.pools.all:
            self._steps += 1
            # A refresh costs as much as one decision for every few hundred estimates.
            due = (
                self._steps - self._refreshed_step
                > len(self.backlog.waiting) * (len(self.pools.all) + 8) // 256
            )
            self._refreshed_step = self._steps if due else self._refreshed_step
            self.backlog.update(not self._streaming, due)
            if self._streaming and not self._finished_since_submit:
                self.pools.note_arrival()
            self._open_lanes()
            while self.backlog.total and self.pools.with_idle and self._start_one():
                pass
            self._prefetch()
        if now >= self._sweep_at:
            self._sweep_at = now + min(self._idle_s) / 4
            self._close_idle()
        out, self._out = self._out, []
        return out

    def reasons(self, work: Work) -> dict[str, str | None]:
        """By device: why it cannot run the task, or None."""
        return {
            pool.profile.device_id: (pool.down if pool.gone else None)
            or misfit(work, pool.profile, int(min(len(pool.lanes), self.max_cpus)))
            for pool in self.pools.all
        }

    def exclusions(self, work: Work) -> dict[str, str | None]:
        """As `reasons`, with the policy's say."""
        allowed, _ = self._permit(work, lambda: self.estimator.estimate(work))
        pairs = zip(self.reasons(work).items(), allowed, strict=True)
        return {device: None if ok else why or self._refusal for (device, why), ok in pairs}

    def quote_behind(self, lane_id: m.LaneId, work: Work, ready_at: float, added_s: float) -> float | None:
        """A task's time on the lane that makes its inputs, if it should be sent there before they exist.

        They are expected at `ready_at`. `added_s` of such tasks are already chosen to go before it.
        """
        lane, backlog = self._lane(lane_id), self.backlog
        pool, sort = lane.pool, backlog.quote(work)
        costs_s = backlog.cost_s[sort.row]
        cost_s, delay_s = float(costs_s[pool.index]), max(lane.until, self.now) + added_s - ready_at
        if cost_s > min(_TIE * sort.least_s + _ROUND_TRIP_S, _PREFETCH_S) or not self._is_plain(sort, pool):
            return None
        if delay_s > _ROUND_TRIP_S + backlog.horizon_s:
            elsewhere_s = min(
                costs_s[self.pools.size > (np.arange(len(costs_s)) == pool.index)], default=math.inf
            )
            if delay_s + cost_s > _ROUND_TRIP_S + backlog.horizon_s + elsewhere_s:
                return None
        return cost_s

    def least_priority_behind(self, lane_id: m.LaneId) -> float:
        """What a task needs to be sent ahead to this lane now. Infinite if none may be."""
        lane = self._lane(lane_id)
        pool, runs = lane.pool, lane.runs
        leaving = pool.down or pool.gathering or pool.held > pool.most_lanes or lane.state is not READY
        if leaving or lane.guests or sum(run.ahead for run in runs) >= RUNS_AHEAD or self._overdue:
            return math.inf
        if not runs or abs(lane.until - self.now) > _PREFETCH_S:
            return math.inf
        least = -math.inf
        for sort in self.backlog.waiting.values():
            if self.backlog.cost_s[sort.row, pool.index] < math.inf:
                # One that needs an idle lane would otherwise wait for a whole chain.
                needs_idle = sort.best == pool.index and not self._is_plain(sort, pool)
                least = max(least, sort.work.priority + needs_idle)
        return least

    def queue_s(self) -> Vector:
        """By device: how long until a lane is free, or opened, and has done its share of the backlog."""
        backlog, drain_s = self.backlog, self.backlog.horizon_s
        helps = backlog.counts @ (backlog.cost_s <= drain_s) > 0
        if len(backlog.waiting) == 1 and helps.any():  # one sort has no prices, and its horizon is loose
            drain_s = 1 / (self.pools.size[helps] / (backlog.counts @ backlog.load_s)[helps]).sum()
        return np.minimum(self._waits_s(), self.pools.open_s) + helps * drain_s

    # Events

    def _submitted(self, event: m.Submitted) -> None:
        self._settle_devices()
        self._streaming = self._streaming or (self._finished_since_submit > 0 and self._running > 0)
        self._finished_since_submit = 0
        sort = self.backlog.push(*event)
        if sort.count == 1:
            self._reject_if_hopeless(sort)

    def _foreseen(self, event: m.Foreseen) -> None:
        pass

    def _followed(self, event: m.Followed) -> None:
        run, lane = event.run, self._lane(event.run.lane)
        lane.runs.append(run)
        lane.until = max(lane.until, self.now) + run.predicted_s * len(run.tickets)
        self._running += 1
        self._round_allowance -= len(run.tickets)
        self.pools.retime(lane.pool)

    def _withdrawn(self, event: m.Withdrawn) -> None:
        self.backlog.withdraw(event.ticket)

    def _finished(self, event: m.Finished) -> None:
        run = event.run
        if run.lane[0] not in self.pools.by_id:
            return
        lane = self._lane(run.lane)
        pool = lane.pool
        for work, seconds, runs, cold, output_bytes, longest_s in event.timings:
            self.estimator.observe(work, pool.index, seconds, runs, cold, output_bytes)
            self._unexplored_s += seconds * runs / max(self._running, 1)
            if not cold:
                peaks, key = self.estimator.function(work).peaks_s, size_class(work.size or 1)
                peaks[key] = max(longest_s, 0.5 * peaks.get(key, 0.0))
        if not any(run is held for held in lane.runs):
            return
        self._drop(lane, run)
        self._finished_since_submit += 1
        self._streaming = self._streaming and self._finished_since_submit < 16
        lane.until = self.now
        if lane.runs:
            lane.until += sum(held.predicted_s * len(held.tickets) for held in lane.runs)
            if lane.until - self.now < _PREFETCH_S and self._has_place(lane):
                self._roomy[lane] = None
        else:
            self._roomy.pop(lane, None)
            for freed in (*self._dismiss_guests(lane), lane):
                if pool.down or pool.held > pool.most_lanes:
                    self._close(freed)
                elif freed.state is READY:
                    pool.idle.append(freed)
        self.pools.retime(pool)

    def _overran(self, event: m.Overran) -> None:
        lane = self._lane(event.run.lane)
        for run in [run for run in lane.runs if run is not event.run]:
            self._drop(lane, run)
        self._roomy.pop(lane, None)

    def _lane_changed(self, event: m.LaneChanged) -> None:
        lane = self._lane(event.lane)
        if lane.state is CLOSED and event.state is not CLOSED:
            # The news crossed an order to close it, which would leave the two sides at odds.
            self._out = [out for out in self._out if type(out) is not m.Close or out.lane != lane.id]
        unwanted = lane.pool.down or lane.pool.held + (lane.state is CLOSED) > lane.pool.most_lanes
        if lane.pool.is_cpu and lane.state is not OPENING and self.pools.cpu_lanes >= self.max_cpus:
            unwanted = True
        lane.state, lane.until = event.state, self.now
        for run in lane.runs[:]:
            self._drop(lane, run)
        self._dismiss_guests(lane)
        if lane.host:
            lane.host.guests.remove(lane)
            lane.host = None
        self._roomy.pop(lane, None)
        if unwanted and event.state is READY:
            self._close(lane)
        self.pools.recount(lane.pool)

    def _lane_cost(self, event: m.LaneCost) -> None:
        lane = self._lane(event.lane)
        lane.open_s = event.open_s
        self.pools.recount(lane.pool)

    def _device_up(self, event: m.DeviceUp) -> None:
        profile = event.profile
        pool = self.pools.by_id.get(profile.device_id) or self.pools.add(profile)
        if pool.departed and not pool.held:
            pool.lanes = []
        pool.profile, pool.down, pool.gone, pool.departed = profile, None, False, False
        pool.lanes += [
            Lane((profile.device_id, n), pool, event.open_s) for n in range(len(pool.lanes), event.lanes)
        ]
        pool.most_lanes, pool.memory_bytes = event.lanes, profile.memory_bytes
        self.estimator.set_profile(pool.index, profile)
        self.pools.recount(pool)
        self._devices_changed = True

    def _device_down(self, event: m.DeviceDown) -> None:
        pool = self.pools.by_id[event.device_id]
        pool.down, pool.gone = event.reason, event.for_good
        pool.departed = event.departed
        self._shed(pool, 0)
        self._devices_changed = True

    def _capacity(self, event: m.Capacity) -> None:
        pool = self.pools.by_id[event.device_id]
        self._devices_changed |= bool(event.lanes) != bool(pool.most_lanes)
        pool.most_lanes, pool.memory_bytes = min(event.lanes, len(pool.lanes)), event.memory_bytes
        self._shed(pool, pool.most_lanes)

    def _open_all(self, event: m.OpenAll) -> None:
        for pool in self.pools.all:
            usable = pool.profile.state not in UNUSABLE
            while (
                usable
                and pool in self.pools.openable
                and not (pool.is_cpu and self.pools.cpu_lanes >= self.max_cpus)
            ):
                self._open(pool)

    _HANDLERS: dict[type, Callable[["Planner", Any], None]] = {
        m.Submitted: _submitted,
        m.Foreseen: _foreseen,
        m.Followed: _followed,
        m.Withdrawn: _withdrawn,
        m.Finished: _finished,
        m.Overran: _overran,
        m.LaneChanged: _lane_changed,
        m.LaneCost: _lane_cost,
        m.OpenAll: _open_all,
        m.DeviceUp: _device_up,
        m.DeviceDown: _device_down,
        m.Capacity: _capacity,
    }

    def _lane(self, lane_id: m.LaneId) -> Lane:
        return self.pools.by_id[lane_id[0]].lanes[lane_id[1]]

    def _drop(self, lane: Lane, run: m.Run) -> None:
        lane.runs = [held for held in lane.runs if held is not run]
        lane.pool.used_bytes -= run.memory_bytes
        self._running -= 1

    def _dismiss_guests(self, lane: Lane) -> list[Lane]:
        guests, lane.guests = lane.guests, []
        for guest in guests:
            guest.host, guest.until = None, self.now
        return guests

    # Which devices a task may take

    def _permit(self, work: Work, estimate: Callable[[], Estimate]) -> tuple[NDArray[np.bool_], Hashable]:
        # Small inputs fit any GPU, so most tasks of a function share one answer.
        needs = work._replace(size=None, sources=work.sources if work.input_bytes > 2**29 else ())
        if needs not in self._fits:
            if len(self._fits) > 1024:
                self._fits.clear()
            self._fits[needs] = np.array([reason is None for reason in self.reasons(work).values()], bool)
        allowed = self._fits[needs]
        if type(self._policy) is not Earliest and not work.forced and allowed.any():
            times = zip(self.estimator.profiles, *(column.tolist() for column in estimate()[:3]), strict=True)
            everyone = [Candidate(p.device_id, p.device_kind, p.node, *rest) for p, *rest in times]
            try:
                chosen = set(
                    self._policy.allow(work, [c for c, ok in zip(everyone, allowed, strict=True) if ok])
                )
                self._refusal = "the policy does not allow it"
            except Exception as error:
                chosen, self._refusal = set(), f"the policy raised {one_line(error)}"
            allowed = allowed & np.array([candidate.device_id in chosen for candidate in everyone])
        return allowed, allowed.tobytes()

    def _settle_devices(self) -> None:
        if self._devices_changed:
            self._devices_changed = False
            self._fits.clear()
            self.backlog.reconsider()
            for sort in list(self.backlog.waiting.values()):
                self._reject_if_hopeless(sort)

    def _reject_if_hopeless(self, sort: Sort) -> None:
        """With no device at all, tasks wait: an autoscaler may be about to add one."""
        if (
            sort.least_s == math.inf
            and not sort.allowed.any()
            and not all(pool.gone for pool in self.pools.all)
        ):
            reasons = {device: why or "" for device, why in self.exclusions(sort.work).items()}
            self._out.append(
                m.Reject(self.backlog.take(sort, sort.count), no_fit_message(sort.work, reasons))
            )

    # Waiting

    def _waits_s(self) -> Vector:
        """By device, until a ready or opening lane is free. A late one is thought half as far again."""
        pools = self.pools
        ahead_s = pools.free_at - self.now
        waits_s = np.where(pools.idle > 0, 0.0, np.maximum(ahead_s, -0.5 * ahead_s))
        if pools.opening.any():
            ahead_s = pools.opened_at - self.now
            share = _OPENING_SHARE if self.backlog.total == 1 else 1
            waits_s = np.minimum(waits_s, np.maximum(share * ahead_s, -0.5 * share * ahead_s))
        return waits_s

    def _end_by_waiting_s(self, sort: Sort, below_s: float, waits_s: Vector, spare: Vector) -> float:
        """When a sort's last task would end, were the queue left to devices quicker than `below_s`."""
        backlog, pools = self.backlog, self.pools
        cost_s = backlog.cost_s[sort.row]
        others = np.flatnonzero((cost_s < below_s) & (waits_s < np.inf))
        if not others.size:
            return math.inf
        first_s = float((waits_s + cost_s)[others].min())
        behind = backlog.total - max(float(spare[others].sum()), 1)
        if behind <= 0:
            return first_s
        rate = float(
            ((pools.ready + pools.opening)[others] / (backlog.counts @ backlog.load_s)[others]).sum()
        )
        return first_s + behind / backlog.total / rate

    def _accepts(self, sort: Sort, pool: Pool, delay_s: float = 0.0) -> bool:
        end_s = delay_s + float(self.backlog.cost_s[sort.row, pool.index])
        if end_s <= _TIE * sort.least_s:
            return True
        # A GPU may prove many times quicker than it was guessed to be, and a task once begun stays put.
        if self.now - sort.on_trial_since < _EXPLORE_DOUBTED * end_s and not sort.timed[sort.best]:
            return False
        if end_s <= self.backlog.horizon_s:
            return True
        if self._streaming:
            tolled_s = self.backlog.cost_s[sort.row] * self.pools.toll
            if delay_s + tolled_s[pool.index] <= _TIE * tolled_s.min():
                return True
        return end_s <= _TIE * self._end_by_waiting_s(sort, end_s / _TIE, self._waits_s(), self.pools.idle)

    # Starting tasks

    def _offers(self) -> list[tuple[Sort, Pool]]:
        """Each waiting sort with the quickest of the idle devices, the greatest advantage first."""
        backlog, pools = self.backlog, self.pools
        if len(pools.with_idle) == 1:
            (pool,) = pools.with_idle
            return [(sort, pool) for sort in self._favourites(pool)]
        rows = np.fromiter(backlog.waiting, int)
        cost_s = backlog.cost_s[rows] * (pools.toll if self._streaming else 1) + pools.unless_idle
        best = cost_s.argmin(axis=1)
        scores = np.where(cost_s.min(axis=1) < np.inf, backlog.rank[rows, best] + backlog.gate[rows], -np.inf)
        order = [i for i in np.argsort(-scores)[:_TRIES].tolist() if scores[i] > -np.inf]
        return [(backlog.waiting[rows[i]], pools.all[best[i]]) for i in order]

    def _favourites(self, pool: Pool) -> list[Sort]:
        scores = self.backlog.rank[:, pool.index] + self.backlog.gate
        return [
            self.backlog.waiting[row]
            for row in (-scores).argsort()[:_TRIES].tolist()
            if scores[row] > -np.inf
        ]

    def _start_one(self) -> bool:
        backlog = self.backlog
        held_back = False
        for sort in self._overdue_sorts():
            suited = (backlog.rank[sort.row] >= -2) | (backlog.cost_s[sort.row] <= 1.2 * sort.least_s)
            cost_s = np.where(suited, backlog.cost_s[sort.row] + self.pools.unless_idle, np.inf)
            if cost_s.min() < np.inf and self._accepts(sort, pool := self.pools.all[cost_s.argmin()]):
                if self._start(sort, pool):
                    return True
                held_back = True
        gathering = set()
        offers = [] if held_back and len(self.pools.with_idle) == 1 else self._offers()
        for sort, pool in offers:
            if pool in gathering or not self._accepts(sort, pool):
                continue
            if self._explore(sort) or self._start(sort, pool) or self._start_elsewhere(sort, pool):
                return True
            if pool.gathering:
                gathering.add(pool)
        return any(self._explore(sort) for sort, pool in offers[:1] if pool not in gathering)

    def _start_elsewhere(self, sort: Sort, crowded: Pool) -> bool:
        """The quickest idle device lacks the cores or the memory just now."""
        cost_s = self.backlog.cost_s[sort.row]
        roomy = [p for p in self.pools.with_idle if cost_s[p.index] < np.inf and self._has_room(sort, p)]
        pool = min(roomy, key=lambda p: cost_s[p.index], default=None)
        if pool is None:
            return False
        busy = [lane.until for lane in crowded.lanes if lane.runs]
        end_there_s = abs(max(busy, default=self.now) - self.now) + cost_s[crowded.index] * sort.count
        return cost_s[pool.index] <= _TIE * end_there_s and self._start(sort, pool)

    def _has_room(self, sort: Sort, pool: Pool) -> bool:
        cores = sort.work.cores if pool.is_cpu else 1
        return len(pool.idle) >= cores and pool.used_bytes + sort.work.memory_bytes <= pool.memory_bytes

    def _start(self, sort: Sort, pool: Pool) -> bool:
        cores = sort.work.cores if pool.is_cpu else 1
        if not self._has_room(sort, pool):
            coming = [lane for lane in pool.lanes if lane.state in (READY, OPENING)]
            while (
                len(coming) < cores and pool in self.pools.openable and self.pools.cpu_lanes < self.max_cpus
            ):
                coming.append(self._open(pool))
            pool.gathering = len(coming) >= cores > len(pool.idle)
            return False
        lane = pool.idle.pop()
        pool.gathering, lane.until = False, self.now + CALL_S
        lane.guests = [pool.idle.pop() for _ in range(cores - 1)]
        self._send(sort, lane)
        for guest in lane.guests:
            guest.host, guest.until = lane, lane.until
        return True

    def _send(self, sort: Sort, lane: Lane) -> None:
        backlog, pool, work = self.backlog, lane.pool, sort.work
        cost_s = float(backlog.cost_s[sort.row, pool.index])
        count, plain = 1, self._is_plain(sort, pool)
        longest_s = max(cost_s, sort.function.peaks_s.get(size_class(work.size or 1), 0.0))
        if plain and sort.count > 1 and 2 * longest_s < (BATCH_S if pool.is_cpu else GPU_BATCH_S):
            # No more than leaves the other lanes their share, unless a call would cost more than it saves.
            fair_s = max(backlog.horizon_s / 2, CALL_S if pool.is_cpu else 10 * CALL_S)
            most_s = BATCH_S if pool.is_cpu else min(max(fair_s / 4, BATCH_S), GPU_BATCH_S)
            count = max(1, min(sort.count, MOST_BATCHED, int(most_s / longest_s), int(fair_s / cost_s)))
        elif not pool.is_cpu and not sort.timed[pool.index]:
            sort.on_trial_since = self.now
        run = m.Run(lane.id, backlog.take(sort, count), cost_s, 1 + len(lane.guests), work.memory_bytes)
        self._out.append(run)
        lane.runs.append(run)
        lane.until += cost_s * count
        pool.used_bytes += work.memory_bytes
        self._running += 1
        self._round_allowance -= count
        self._last_tried[id(sort.function), pool.index] = self._steps
        if plain and self._has_place(lane) and longest_s < _PREFETCH_S:
            self._roomy[lane] = None
        if (best := self.pools.all[sort.best]).held == 0:
            best.forgone_s += (cost_s - sort.least_s) * count
        self.pools.retime(pool)

    @staticmethod
    def _has_place(lane: Lane) -> bool:
        return sum(not run.ahead for run in lane.runs) < RUNS_HELD[lane.pool.profile.device_kind]

    @staticmethod
    def _is_plain(sort: Sort, pool: Pool) -> bool:
        """Whether its tasks may share a call, or queue behind one: only once their length is known."""
        work = sort.work
        return bool(sort.timed[pool.index]) and not work.solo and work.cores == 1 and not work.memory_bytes

    def _prefetch(self) -> None:
        """A second run for each lane hides the round trip, and on a GPU overlaps copies with computing."""
        while self._roomy and self.backlog.total and not self._overdue:
            lane = next(iter(self._roomy))
            pool = lane.pool
            if pool.is_cpu and self.backlog.total <= pool.held:
                return
            del self._roomy[lane]
            if pool.down or pool.gathering or pool.held > pool.most_lanes or pool.idle:
                continue
            for sort in self._favourites(pool)[:1]:
                delay_s = abs(lane.until - self.now)
                if (
                    self._is_plain(sort, pool)
                    and delay_s < _PREFETCH_S
                    and self._accepts(sort, pool, delay_s)
                ):
                    lane.until = max(lane.until, self.now)
                    self._send(sort, lane)

    def _overdue_sorts(self) -> list[Sort]:
        backlog = self.backlog
        if self._round_allowance <= 0:
            pending = self._overdue or backlog.waiting.values()
            self._overdue = [s for s in pending if s.count and backlog.oldest(s) <= self._round_serial]
            # Those that cannot run for now must not hold up the next round.
            if self._round_allowance < -4 * backlog.total - 64 or all(
                s.least_s == math.inf for s in self._overdue
            ):
                self._overdue = []
                self._round_serial, self._round_allowance = backlog.serial, 2 * backlog.total + 32
        if not self._overdue:
            return []
        priority = max(sort.work.priority for sort in backlog.waiting.values())
        return [sort for sort in self._overdue if sort.work.priority >= priority][:_TRIES]

    def _explore(self, sort: Sort) -> bool:
        """Now and then, try the idle device that ran this function longest ago, so that no error sticks."""
        if self._steps % 4 or sort.count > self.pools.ready.sum() * 4 or not sort.timed.any():
            return False
        cost_s, function = self.backlog.cost_s[sort.row], id(sort.function)
        affordable = np.flatnonzero(
            cost_s + self.pools.unless_idle - sort.least_s <= _EXPLORE_DOUBTED * self._unexplored_s
        )
        stalest, stalest_step, spent_s = None, self._steps - 8, 0.0
        for index in affordable[:: len(affordable) // 8 + 1].tolist():
            step = self._last_tried.get((function, index), -1)
            doubted = (
                not sort.timed[index] or index not in sort.function.offsets or sort.function.pace(index) > 0
            )
            price_s = (cost_s[index] - sort.least_s) / (_EXPLORE_DOUBTED if doubted else _EXPLORE_KNOWN)
            if (
                step < stalest_step
                and price_s <= self._unexplored_s
                and self._has_room(sort, self.pools.all[index])
            ):
                stalest, stalest_step, spent_s = self.pools.all[index], step, price_s
        if stalest is None:
            return False
        self._unexplored_s -= spent_s
        return self._start(sort, stalest)

    # Opening and closing lanes

    def _open_lanes(self) -> None:
        backlog, pools = self.backlog, self.pools
        while pools.openable:
            entry_s = np.full(len(pools.all), np.inf)
            for pool in pools.openable:
                if not pool.is_cpu or pools.cpu_lanes < self.max_cpus:
                    entry_s[pool.index] = max(_OPENING_SHARE * pools.open_s[pool.index] - pool.forgone_s, 0)
            rows = np.fromiter(backlog.waiting, int)
            ends_s = backlog.cost_s[rows] + entry_s
            best, least_s = ends_s.argmin(axis=1), ends_s.min(axis=1)
            order = [
                i for i in np.argsort(-backlog.rank[rows, best])[: 4 * _TRIES].tolist() if least_s[i] < np.inf
            ]
            if not order:
                return
            spare = pools.idle + pools.opening
            waits_s = np.where(spare > 0, 0.0, self._waits_s())
            for i in order[:_TRIES]:
                sort, pool = backlog.waiting[rows[i]], pools.all[best[i]]
                awaited = pool.held - pools.ready[pool.index]
                if awaited < backlog.counts @ (backlog.load_s[:, pool.index] > 0) and (
                    _TIE * least_s[i] < self._end_by_waiting_s(sort, math.inf, waits_s, spare)
                ):
                    self._open(pool)
                    break
            else:
                return

    def _open(self, pool: Pool) -> Lane:
        lane = min((lane for lane in pool.lanes if lane.state is CLOSED), key=lambda lane: lane.open_s)
        lane.state, lane.until, pool.forgone_s = OPENING, self.now + lane.open_s, 0.0
        self._out.append(m.Open(lane.id))
        self.pools.recount(pool)
        return lane

    def _close(self, lane: Lane) -> None:
        if lane.state is not CLOSED:
            lane.state = CLOSED
            self._out.append(m.Close(lane.id))
            self.pools.recount(lane.pool)

    def _shed(self, pool: Pool, keep: int) -> None:
        """Close lanes that do nothing. Busy ones follow as they finish."""
        for state in (BLOCKED, OPENING, READY):
            for lane in pool.lanes:
                if pool.held > keep and lane.state is state and not lane.runs and lane.host is None:
                    self._close(lane)
        self.pools.recount(pool)

    def _close_idle(self) -> None:
        wanted = self.backlog.counts @ (self.backlog.load_s > 0)
        for pool in self.pools.all:
            pool.gathering = pool.gathering and bool(wanted[pool.index])
            if pool.held and not pool.gathering:
                since = self.now - self._idle_s[not pool.is_cpu]
                for lane in pool.lanes:
                    if (lane.is_idle and lane.until < since) or (
                        lane.state is BLOCKED and not wanted[pool.index]
                    ):
                        self._close(lane)
