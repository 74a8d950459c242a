"""Calls under way to lanes, and what their receipts mean."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import ray
from ray.exceptions import RayTaskError

from passport.cluster.fleet.arguments import Facts
from passport.cluster.fleet.future import Placement
from passport.cluster.fleet.job import Job
from passport.cluster.fleet.lane_manager import Process, Slot
from passport.cluster.fleet.threads import Errands, when_ready
from passport.cluster.runtime.remote import release, reserve
from passport.cluster.tasks import messages as wire
from passport.cluster.tasks.ray_tasks import RayTask
from passport.cost import Profile, Work
from passport.model.classes import size_class
from passport.model.errors import TaskLostError, one_line
from passport.placement import messages as m

if TYPE_CHECKING:
    from passport.cluster.fleet.dispatcher import Dispatcher

_MOST_SORTS = 10_000


@dataclass(eq=False, slots=True)
class Flight:
    run: m.Run
    slot: Slot
    process: Process
    profile: Profile
    jobs: list[Job]
    function: str
    results: dict[Job, tuple[Facts, Any]] = field(default_factory=dict)  # of those that have a slot
    memory: Any = None  # a reservation


class Flights:
    def __init__(self, dispatcher: "Dispatcher", tell: Callable[[m.Event], None], janitor: Errands) -> None:
        self._dispatcher = dispatcher
        self._ledger = dispatcher.ledger
        self._keeper = dispatcher.keeper
        self._tell = tell
        self._janitor = janitor
        self._flying: set[Flight] = set()
        self._small: set[Any] = set()  # sorts of task whose last result came inline
        self._on_ray: dict[Job, Any] = {}
        self._limbo: dict[str, list[tuple[Job, str]]] = {}  # by node
        self.out_of_memory: dict[Job, BaseException] = {}

    @property
    def count(self) -> int:
        return len(self._flying)

    def send(self, run: m.Run, now: float) -> None:
        slot, jobs = self._keeper.slots[run.lane], [job for job in run.tickets if self._ledger.start(job)]
        if not jobs:
            self._tell(m.Finished(run))
            return
        assert slot.process and jobs[0].work
        profile = self._dispatcher.planner.pools.by_id[run.lane[0]].profile
        flight = Flight(run, slot, slot.process, profile, jobs, jobs[0].work.function)
        self._flying.add(flight)
        slot.process.flights.append(flight)
        placement = Placement(profile.node, profile.device_id, profile.device_kind, run.predicted_s, None)
        for job in jobs:
            if job.future:
                job.future.placement = placement
        if run.memory_bytes and slot.kind == "cpu":
            flight.memory = reserve({"memory": run.memory_bytes}, profile.ray_node_id)
            when_ready(flight.memory.ready(), self._dispatcher.post, lambda answer: self._take_off(flight))
        else:
            self._take_off(flight)
        if self._dispatcher.neighbours.expects_nesting(flight.function, now):
            self._dispatcher.neighbours.lend(slot)

    def _take_off(self, flight: Flight) -> None:
        if flight not in self._flying:
            return
        kind, remote, jobs = flight.slot.kind, flight.process.remote, flight.jobs
        eager = self._dispatcher.planner.backlog.total < 4
        if _sort_of(jobs[0].work) in self._small:
            receipts = remote.send("run", [job.call(kind, None, eager) for job in jobs], flight.run.cores)
        else:
            facts = [Facts() for _ in jobs]
            calls = [job.call(kind, fact.key, eager) for job, fact in zip(jobs, facts, strict=True)]
            receipts, *refs = remote.send_for(1 + len(jobs), "run", calls, flight.run.cores)
            flight.results = dict(zip(jobs, zip(facts, refs, strict=True), strict=True))
        when_ready(receipts, self._dispatcher.post, self._landed, flight, eager)

    def _end(self, flight: Flight) -> None:
        self._flying.remove(flight)
        flight.process.flights.remove(flight)
        if flight.memory:
            self._janitor.add(release, flight.memory)

    def _landed(self, flight: Flight, eager: bool, receipts: Any) -> None:
        if flight not in self._flying:
            return
        if isinstance(receipts, BaseException):
            cause = (
                one_line(receipts.cause) if isinstance(receipts, RayTaskError) else "its lane's process died"
            )
            self.crash(flight.slot, cause)
            return
        self._end(flight)
        place, timed, broken = flight.profile, [], False
        where = place.node, place.device_id, place.device_kind, flight.run.predicted_s
        for job, receipt in zip(flight.jobs, receipts, strict=True):
            outcome, payload, _, actual_s, _ = receipt
            if job.future:
                job.future.placement = Placement(*where, actual_s if outcome < wire.INPUT_MISSING else None)
            if outcome <= wire.PARKED:
                timed.append((job.work, receipt))
                if job.indirect:
                    _note_copies(job, place, eager)
                self._deliver(flight, job, receipt)
            else:
                broken |= outcome == wire.BROKE_LANE
                self._mishap(job, outcome, payload, place)
        self._tell(m.Finished(flight.run, self._timings(flight, timed)))
        if broken:
            self.crash(flight.slot, "another task broke its GPU's context")
        for slot in self._lent(flight):
            self._keeper.reclaim(slot)

    def _lent(self, flight: Flight) -> list[Slot]:
        if not flight.slot.lent:
            return []
        lane = self._dispatcher.planner.pools.by_id[flight.slot.id[0]].lanes[flight.slot.id[1]]
        return [slot for each in (lane, *lane.guests) if (slot := self._keeper.slots[each.id]).lent]

    def _deliver(self, flight: Flight, job: Job, receipt: wire.Receipt) -> None:
        (outcome, payload, _, _, size_bytes), datum, place = receipt, job.output, flight.profile
        self.out_of_memory.pop(job, None)
        if datum is None:
            return
        if outcome == wire.VALUE:
            datum.inline, datum.facts, datum.ref = payload, None, None
            self._ledger.succeed(job)
            return
        datum.facts, datum.ref = flight.results.get(job) or (Facts(), None)
        facts = datum.facts
        facts.size_bytes, facts.origin, facts.nodes = (
            size_bytes,
            place.ray_node_id,
            frozenset([place.ray_node_id]),
        )
        facts.uses = len(datum.waiters)
        if outcome == wire.IN_SLOT:
            facts.stand_in = payload
            facts.gpus = frozenset([place.device_id] if place.device_kind == "gpu" else [])
            self._ledger.succeed(job)
        elif member := self._dispatcher.roster.members.get(place.ray_node_id):
            facts.stand_in, parked = payload
            done, datum.ref = member.scout.send_for(2, "hand_over", [parked])
            datum.maker = job
            when_ready(done, self._dispatcher.post, self._handed_over, job)
        else:
            self._ledger.retry(job, "its node stopped answering")

    def _handed_over(self, job: Job, answer: Any) -> None:
        if isinstance(answer, BaseException):
            self._ledger.retry(job, "its lane's process died")
        else:
            self._ledger.succeed(job)

    def _mishap(self, job: Job, outcome: int, payload: Any, place: Profile) -> None:
        if outcome == wire.NOT_STARTED:
            self._ledger.advance(job)
        elif outcome == wire.INPUT_MISSING:
            key, lost = payload
            datum = next((datum for datum in job.inputs() if datum.facts and datum.facts.key == key), None)
            if lost and datum:
                self._ledger.remake(datum, datum.ref, partial(self._ledger.advance, job))
            else:
                self._ledger.advance(job)
        elif outcome == wire.OUT_OF_MEMORY and job.task.retries and job.work:
            self.out_of_memory[job] = payload.rebuild(place.device_id)  # raised if no other device fits
            job.work = job.work._replace(avoid=job.work.avoid | {place.device_id})
            self._ledger.advance(job)
        else:
            self.out_of_memory.pop(job, None)
            self._ledger.fail(job, payload.rebuild(f"{place.node} ({place.device_id})"))

    def _timings(self, flight: Flight, timed: list[tuple[Any, wire.Receipt]]) -> tuple[m.Timing, ...]:
        if not timed:
            return ()
        work, timings = timed[0][0], []
        sort, seen = _sort_of(work), flight.process.seen
        if len(self._small) > _MOST_SORTS:
            self._small.clear()
        (self._small.add if all(r[0] == wire.VALUE for _, r in timed) else self._small.discard)(sort)
        # A GPU plans and allocates anew for each size. On a CPU only the function's first run is slow.
        if (novelty := sort if flight.slot.kind == "gpu" else sort[:2]) not in seen:
            seen.add(novelty)
            _, (_, _, compute_s, _, size_bytes) = timed.pop(0)
            timings.append(m.Timing(work, compute_s, 1, True, size_bytes))
        if timed:
            seconds = [receipt[2] for _, receipt in timed]
            timings.append(
                m.Timing(
                    work, sum(seconds) / len(seconds), len(seconds), False, timed[-1][1][4], max(seconds)
                )
            )
        return tuple(timings)

    def crash(self, slot: Slot, cause: str) -> None:
        """Its jobs wait for the node's next pulse, or they could spend their retries on other dead lanes."""
        for flight in list(slot.process.flights) if slot.process else ():
            self._end(flight)
            self._limbo.setdefault(slot.node.ray_node_id, []).extend((job, cause) for job in flight.jobs)
            for guest in self._lent(flight):
                if guest is not slot:
                    self._keeper.reclaim(guest)
        self._keeper.discard(slot)

    def retry(self, node_id: str) -> None:
        for job, cause in self._limbo.pop(node_id, ()):
            self._ledger.retry(job, cause)

    def abandon(self) -> None:
        for flight in list(self._flying):
            self._end(flight)
        for ref in self._on_ray.values() if self._dispatcher.upkeep.connected else ():
            self._janitor.add(partial(ray.cancel, ref, force=True))

    def launch_on_ray(self, job: Job) -> None:
        assert isinstance(job.task, RayTask)
        if not self._ledger.start(job):
            return
        try:
            receipt, value = job.task.launch(
                job.programs, *job.plain_arguments(), self._dispatcher.upkeep.shunned_nodes()
            )
        except Exception as error:
            self._ledger.fail(job, error)
            return
        self._on_ray[job] = receipt
        when_ready(receipt, self._dispatcher.post, self._ray_finished, job, value)

    def _ray_finished(self, job: Job, value: Any, answer: Any) -> None:
        del self._on_ray[job]
        if isinstance(answer, RayTaskError):
            answer.cause.__cause__ = wire.RemoteTracebackError(answer.traceback_str)
            self._ledger.fail(job, answer.cause)
        elif isinstance(answer, BaseException):
            self._ledger.fail(job, TaskLostError(one_line(answer)))
        elif job.output:
            node_id, tokens, actual_s = answer
            member = self._dispatcher.roster.members.get(node_id)
            if job.future and member and member.node and member.node.devices:
                device = member.node.devices[member.node.gpu_tokens.get(tokens[0], 0) if tokens else 0]
                job.future.placement = Placement(
                    member.node.name, device.device_id, device.device_kind, None, actual_s
                )
            job.output.ref, job.output.facts = value, Facts(stand_in=None)
            self._ledger.succeed(job)


def _sort_of(work: Work | None) -> tuple[str, str, int]:
    assert work
    return work.function, work.code_hash, size_class(work.size or 1)


def _note_copies(job: Job, place: Profile, eager: bool) -> None:
    for datum in job.inputs():
        if facts := datum.facts:
            if facts.nodes and place.ray_node_id not in facts.nodes:
                facts.nodes |= {place.ray_node_id}
            if place.device_kind == "gpu" and (eager or facts.uses > 1) and job.task.arrays != "numpy":
                facts.gpus |= {place.device_id}
