"""The planner: events in, instructions out.

Tasks stay in one queue until a lane is free. That lane takes a task from the group that ranks highest for its
device, unless the task would end sooner by waiting. Each mechanism has a file of its own, and their constants
are in `tuning.py`. The package's `__init__.py` defines the terms.
"""

import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from passport.cost import Estimator, Work
from passport.placement import messages as m
from passport.placement.aging import Aging
from passport.placement.backlog import Backlog
from passport.placement.critical_path import CriticalPath
from passport.placement.declining import Declining
from passport.placement.eligibility import Eligibility
from passport.placement.exploring import Exploring
from passport.placement.fit import no_fit_message
from passport.placement.lanes import CLOSED, OPENING, READY, Lane, Pools
from passport.placement.link_queues import LinkQueues
from passport.placement.opening import Opening
from passport.placement.policy import Earliest, Policy
from passport.placement.prefetching import Prefetching
from passport.placement.ranking import Ranking
from passport.placement.sending_ahead import SendingAhead
from passport.placement.sorts import Sort
from passport.placement.starting import Starting
from passport.placement.streaming import Streaming
from passport.placement.tuning import DEFAULT, Tuning
from passport.placement.values import Value

# Limits on batches that code outside the planner needs too.
BATCH_S, GPU_BATCH_S, MOST_BATCHED = DEFAULT.batch_s, DEFAULT.gpu_batch_s, DEFAULT.most_batched


class Planner:
    def __init__(
        self,
        estimator: Estimator | None = None,
        policy: Policy | None = None,
        max_cpus: float = math.inf,
        idle_s: tuple[float, float] = (math.inf, math.inf),
        tuning: Tuning = DEFAULT,
    ) -> None:
        """`idle_s` is how long an idle lane is kept: on a CPU, and on a GPU."""
        self.estimator = estimator or Estimator()
        self.max_cpus = max_cpus
        self._tuning = tuning
        self._out: list[m.Instruction] = []
        self._devices_changed = False
        self._transferred_s = 0.0  # since the queue last learned where its inputs lie
        emit = self._out.append
        self.pools = pools = Pools()
        self.eligibility = Eligibility(pools, self.estimator, policy or Earliest(), max_cpus)
        self.backlog = backlog = Backlog(pools, self.estimator, self.eligibility, tuning)
        self.path = path = CriticalPath(pools, backlog, tuning)
        self._stream = Streaming(pools, tuning)
        self.links = links = LinkQueues(pools, tuning.link_doubt)
        self._ranking = Ranking(pools, backlog, path, self._stream, links, tuning)
        self.declining = Declining(pools, backlog, path, self._stream, links, tuning)
        self._aging = Aging(pools, backlog, path, tuning)
        self._exploring = Exploring(pools, backlog, path, tuning)
        self._opening = Opening(pools, backlog, self.declining, emit, max_cpus, idle_s, tuning)
        self._starting = Starting(pools, backlog, path, self._opening, self._exploring, links, emit, tuning)
        self._prefetching = Prefetching(
            pools, backlog, path, self._ranking, self.declining, self._aging, self._starting, tuning
        )
        self._ahead = SendingAhead(pools, backlog, path, self._aging, tuning)

    def handle(self, events: Iterable[m.Event], now: float) -> list[m.Instruction]:
        """Also call it with no events now and then: waiting changes what is best."""
        self._opening.note_waiting(now - self.pools.now)
        self.pools.now = now
        self.estimator.network.advance(now)
        for event in events:
            self._HANDLERS[type(event)](self, event)
        self._settle_devices()
        if self.pools.all:
            self.path.update()
        if self.backlog.total and self.pools.all:
            self._exploring.step += 1
            self.backlog.update()
            self._stream.update_tolls()
            self._opening.open_needed()
            while self.backlog.total and self.pools.with_idle and self._start_one():
                pass
            self._prefetching.fill_lanes()
        self._opening.close_idle()
        out = self._out.copy()
        self._out.clear()
        return out

    def quote_behind(
        self, lane_id: m.LaneId, work: Work, ready_at: float, added_s: float, task: Value | None = None
    ) -> float | None:
        """A task's time on the lane that makes its inputs, if it should be sent there before they exist.

        The inputs are expected at `ready_at`. Tasks that take `added_s` seconds are already chosen to go
        before it. If `task` is given, its urgency and its readers count too.
        """
        return self._ahead.quote(self.pools.lane(lane_id), work, ready_at, added_s, task)

    def least_priority_behind(self, lane_id: m.LaneId) -> float:
        """The least priority with which a task may be sent ahead to this lane now. Infinite if none may."""
        return self._ahead.least_priority(self.pools.lane(lane_id))

    # Deciding

    def _start_one(self) -> bool:
        starting, accepts, held_back = self._starting, self.declining.accepts, False
        self._aging.update()
        for sort, pool in self._aging.offers():
            if accepts(sort, pool):
                if starting.start(sort, pool):
                    return True
                held_back = True
        gathering = set()
        offers = [] if held_back and len(self.pools.with_idle) == 1 else self._ranking.offers()
        for sort, pool in offers:
            if pool in gathering:
                continue
            if accepts(sort, pool):
                if self._explore(sort) or starting.start(sort, pool) or starting.start_elsewhere(sort, pool):
                    return True
                if pool.gathering:
                    gathering.add(pool)
            elif sort.has_slacker_end and accepts(sort, pool, 0, False) and starting.start(sort, pool, False):
                return True
        return any(self._explore(sort) for sort, pool in offers[:1] if pool not in gathering)

    def _explore(self, sort: Sort) -> bool:
        pool = self._exploring.choose(sort)
        return pool is not None and self._starting.start(sort, pool, urgent=False)

    # Events

    def _submitted(self, event: m.Submitted) -> None:
        self._settle_devices()
        work, tail_s = self.path.review(*event)
        if not self.path.release(event.ticket):
            self._stream.arrived()
        sort = self.backlog.push(event.ticket, work, tail_s)
        if sort.count == 1:
            self._reject_if_hopeless(sort)

    def _foreseen(self, event: m.Foreseen) -> None:
        self.path.foresee(*event)

    def _followed(self, event: m.Followed) -> None:
        run, lane = event.run, self.pools.lane(event.run.lane)
        self.pools.hold(lane, run)
        self.path.started(run, lane.until, self.path.tail_s(run.tickets[-1]))
        for ticket in run.tickets:
            self.path.release(ticket)

    def _withdrawn(self, event: m.Withdrawn) -> None:
        self.backlog.withdraw(event.ticket)
        self.path.release(event.ticket)

    def _finished(self, event: m.Finished) -> None:
        run, pools = event.run, self.pools
        if run.lane[0] not in pools.by_id:
            return
        lane = pools.lane(run.lane)
        pool = lane.pool
        for work, seconds, runs, cold, output_bytes in event.timings:
            self.estimator.observe(work, pool.index, seconds, runs, cold, output_bytes)
            self._exploring.earn(seconds * runs)
        if not any(run is held for held in lane.runs):
            return
        self._drop(lane, run)
        self._stream.finished()
        lane.until = pools.now + sum(held.predicted_s * len(held.tickets) for held in lane.runs)
        if lane.runs:
            self._starting.note_room(lane, lane.until - pools.now)
        else:
            self._starting.roomy.pop(lane, None)
            for freed in (*pools.dismiss_guests(lane), lane):
                if pool.is_shrinking:
                    self._opening.close(freed)
                elif freed.state is READY:
                    pool.idle.append(freed)
        pools.retime(pool)

    def _overran(self, event: m.Overran) -> None:
        lane = self.pools.lane(event.run.lane)
        for run in [run for run in lane.runs if run is not event.run]:
            self._drop(lane, run)
        self._starting.roomy.pop(lane, None)

    def _links_measured(self, event: m.LinksMeasured) -> None:
        self.estimator.network.set_links(event.links)
        self.links.clear()

    def _transferred(self, event: m.Transferred) -> None:
        if event.transfer.from_node:
            self.estimator.network.observe(event.transfer, self.pools.now)
        # Queued tasks may read the values that moved. Checking may take a few percent of the transfers' time.
        self._transferred_s += event.transfer.seconds
        if self._transferred_s > self._tuning.walk_s * self.backlog.total:
            self._transferred_s = 0.0
            self._settle_devices()
            self.backlog.revise(self._review_inputs)

    def _review_inputs(self, ticket: Hashable, work: Work) -> tuple[Work, float]:
        if type(ticket) is Value and work.sources and (sources := ticket.sources()) != work.sources:
            work = work._replace(sources=sources)
        return self.path.review(ticket, work)

    def _lane_changed(self, event: m.LaneChanged) -> None:
        lane = self.pools.lane(event.lane)
        if lane.state is CLOSED and event.state is not CLOSED:
            # The lane changed while an order to close it was pending. Drop the order, so both sides agree.
            self._out[:] = [out for out in self._out if type(out) is not m.Close or out.lane != lane.id]
        unwanted = lane.pool.down or lane.pool.held + (lane.state is CLOSED) > lane.pool.most_lanes
        if lane.pool.is_cpu and lane.state is not OPENING and self.pools.cpu_lanes >= self.max_cpus:
            unwanted = True
        lane.state, lane.until = event.state, self.pools.now
        for run in lane.runs[:]:
            self._drop(lane, run)
        self.pools.dismiss_guests(lane)
        if lane.host:
            lane.host.guests.remove(lane)
            lane.host = None
        self._starting.roomy.pop(lane, None)
        if unwanted and event.state is READY:
            self._opening.close(lane)
        self.pools.recount(lane.pool)

    def _lane_cost(self, event: m.LaneCost) -> None:
        lane = self.pools.lane(event.lane)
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
        self._opening.shed(pool, 0)
        self._devices_changed = True

    def _capacity(self, event: m.Capacity) -> None:
        pool = self.pools.by_id[event.device_id]
        self._devices_changed |= bool(event.lanes) != bool(pool.most_lanes)
        pool.most_lanes, pool.memory_bytes = min(event.lanes, len(pool.lanes)), event.memory_bytes
        self._opening.shed(pool, pool.most_lanes)

    def _open_all(self, event: m.OpenAll) -> None:
        self._opening.open_all()

    def _close_idle(self, event: m.CloseIdle) -> None:
        for pool in self.pools.all:
            if pool.is_cpu and not self.backlog.total:
                self._opening.shed(pool, 0)

    _HANDLERS: dict[type, Callable[["Planner", Any], None]] = {
        m.Submitted: _submitted,
        m.Foreseen: _foreseen,
        m.Followed: _followed,
        m.Withdrawn: _withdrawn,
        m.Finished: _finished,
        m.Overran: _overran,
        m.LinksMeasured: _links_measured,
        m.Transferred: _transferred,
        m.LaneChanged: _lane_changed,
        m.LaneCost: _lane_cost,
        m.OpenAll: _open_all,
        m.CloseIdle: _close_idle,
        m.DeviceUp: _device_up,
        m.DeviceDown: _device_down,
        m.Capacity: _capacity,
    }

    def _drop(self, lane: Lane, run: m.Run) -> None:
        self.pools.drop(lane, run)
        self.path.ended(run)
        self.links.release(run)

    def _settle_devices(self) -> None:
        if self._devices_changed:
            self._devices_changed = False
            self.eligibility.forget()
            self.links.clear()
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
            reasons = {device: why or "" for device, why in self.eligibility.exclusions(sort.work).items()}
            tickets = [entry[2] for entry in self.backlog.take(sort, sort.count)]
            self._out.append(m.Reject(tickets, no_fit_message(sort.work, reasons)))
