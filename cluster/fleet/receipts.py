"""Reading a lane's receipts, one for each call: they settle tasks, and correct the cost estimates."""

from functools import partial
from typing import Any, NamedTuple

from passport.cluster.fleet.cards import Cards, OnCard
from passport.cluster.fleet.copies import Copies
from passport.cluster.fleet.forecasts import Forecasts
from passport.cluster.fleet.future import Placement
from passport.cluster.fleet.graph_driver import GraphDriver, on_cpu
from passport.cluster.fleet.history import Taken
from passport.cluster.fleet.job import Job
from passport.cluster.fleet.lane_manager import Process
from passport.cluster.tasks import messages as wire
from passport.cluster.tasks.failures import Failure, add_note
from passport.cluster.tasks.values import INLINE_BYTES, Packed
from passport.cost import Profile, Work
from passport.model.classes import size_class
from passport.model.errors import TaskTimeoutError
from passport.placement import graph_messages as g
from passport.placement import messages as m
from passport.placement.values import Facts, State, Value

_MOST_SORTS = 10_000
_LOST = "its result was lost with its lane"


class Origin(NamedTuple):
    """Where a batch ran."""

    profile: Profile
    process: Process
    predicted_s: float
    eager: bool  # a GPU was told to cache all its inputs
    key: bytes

    def placement(self, actual_s: float | None) -> Placement:
        profile = self.profile
        return Placement(profile.node, profile.device_id, profile.device_kind, self.predicted_s, actual_s)


def timeout_error(task: Value) -> TaskTimeoutError:
    return TaskTimeoutError(f"{task.name} ran longer than its timeout of {task.job.settings.timeout_s:g} s")


def _likeness(receipt: wire.Receipt) -> Any:
    """A small result, or the outline of a large one."""
    return receipt[1][0] if receipt[0] == wire.PARKED else receipt[1]


def _sort_of(work: Work) -> tuple[str, str, int]:
    return work.function, work.code_hash, size_class(work.size or 1)


class Receipts:
    def __init__(self, driver: GraphDriver, copies: Copies, cards: Cards, forecasts: Forecasts) -> None:
        self._driver = driver
        self._report = driver.report
        self._copies = copies
        self._cards = cards
        self._forecasts = forecasts
        self._small: set[Any] = set()  # sorts (a function at one size) whose last results were small
        self._kept: set[Any] = set()  # sorts whose last results were small or stayed on a GPU

    def flags(self, task: Value, on_gpu: bool) -> int:
        """A slot is a return value in Ray for one call alone, which puts a large result in the object store.

        A call gets one if its result is likely to be large, or if it must not run twice.
        """
        sort, stays = _sort_of(task.job.work), on_gpu and task.may_stay
        no_slot = not task.job.work.solo and (sort in self._small or (stays and sort in self._kept))
        return wire.HAS_SLOT * (not no_slot) | wire.MAY_STAY * stays

    def accept(self, origin: Origin, taken: Taken) -> tuple[m.Timing, ...]:
        timed: dict[Work, list[wire.Receipt]] = {}
        alike: list[wire.Receipt] = []
        for task, index, receipt, slot in taken:
            outcome, job = receipt[0], task.job
            if task.state is not State.ACTIVE:
                if outcome == wire.KEPT:
                    origin.process.dropped.append(wire.result_key(origin.key, index))
                continue
            actual_s = receipt[3] if outcome < wire.INPUT_MISSING else None
            self._driver.futures.place(task, origin.placement(actual_s))
            if outcome > wire.PARKED:
                self._mishap(task, outcome, receipt[1], origin.profile)
                continue
            if job.guessed:
                job.work = self._forecasts.work(task) or job.work
            if job.guessed or not alike:  # only a batch that was sent ahead can mix kinds of work
                alike = timed.setdefault(job.work, [])
            if task.readers or not alike:
                self._forecasts.note_result(job.work, _likeness(receipt), receipt[4])
            alike.append(receipt)
            if job.settings.timeout_s is not None and receipt[2] > job.settings.timeout_s:
                origin.process.dropped += [wire.result_key(origin.key, index)] * (outcome == wire.KEPT)
                self._report(g.Failed(task, timeout_error(task)))
                continue
            if job.gpu_error is not None and job.work.devices != job.settings.sizing.blank.devices:
                self._driver.keep_on_cpu(job.work, f"{type(job.gpu_error).__name__}: {job.gpu_error}"[:300])
            if task.inputs:
                self._note_copies(task, origin)
            self._deliver(task, index, receipt, slot, origin)
        return tuple(timing for each in timed.items() for timing in self._timings(origin, *each))

    def _note_copies(self, task: Value, origin: Origin) -> None:
        place = origin.profile
        caches = place.device_kind == "gpu" and task.job.programs["gpu"].arrays != "numpy"
        for value in task.inputs:
            if value.facts and value.state is State.DONE:
                cached = caches and (origin.eager or value.facts.uses > 1)
                self._report(g.Copied(value, place.ray_node_id, place.device_id if cached else None))

    def _deliver(self, task: Value, index: int, receipt: wire.Receipt, slot: Any, origin: Origin) -> None:
        (outcome, payload, _, _, size_bytes, _), place, process = receipt, origin.profile, origin.process
        if outcome == wire.VALUE:
            if type(payload) is Packed and payload.parts and self._copies.foreign_refs(payload):
                process.handovers += 1
                self._copies.adopt_refs(payload, partial(self._adopted, task, process))
            else:
                self._report(g.Made(task, payload, None, None, size_bytes))
            return
        node_id, key = place.ray_node_id, wire.result_key(origin.key, index)
        gpus = frozenset([place.device_id] if place.device_kind == "gpu" and outcome != wire.PARKED else [])
        facts = Facts(
            key, size_bytes, _likeness(receipt), frozenset([node_id]), gpus, 0, outcome == wire.KEPT
        )
        if outcome == wire.KEPT:
            self._report(g.Made(task, OnCard(process, key, size_bytes), facts, node_id, card=process))
            self._cards.note_kept(task)
        elif outcome == wire.IN_SLOT:
            self._report(g.Made(task, slot, facts, node_id))
        else:
            process.handovers += 1
            made = g.Made(task, None, facts, node_id)
            self._copies.copy(payload[1], size_bytes, node_id, partial(self._copied, made, process))

    def _adopted(self, task: Value, process: Process, packed: Packed | None) -> None:
        process.handovers -= 1
        if packed:
            self._report(g.Made(task, packed, None, None, packed.size_bytes))
        else:
            self._driver.retry(task, _LOST)

    def _copied(self, made: g.Made, process: Process, copy: Any) -> None:
        process.handovers -= 1
        if copy is None:
            self._driver.retry(made.value, _LOST)
        else:
            self._report(made._replace(data=copy))

    def _mishap(self, task: Value, outcome: int, payload: Any, place: Profile) -> None:
        if outcome == wire.INPUT_MISSING:
            key, lost = payload
            for value in task.inputs:
                if value.facts and value.facts.key == key and (lost or value.facts.on_card):
                    self._report(g.Unreadable(value, value.data))
        if outcome in (wire.NOT_STARTED, wire.INPUT_MISSING):
            self._driver.take_back(task)
        else:
            self._raised(task, outcome, payload, place)

    def _raised(self, task: Value, outcome: int, failure: Failure, place: Profile) -> None:
        job: Job = task.job
        assert job.work
        error = failure.rebuild(f"{place.node} ({place.device_id})")
        if outcome == wire.CROWDED_OUT and task.retries:
            self._driver.retry(task)
            return
        if outcome == wire.OUT_OF_MEMORY and task.retries and not job.work.solo:
            job.work = job.work._replace(solo=True)  # the inputs of the tasks behind it took room too
        elif outcome == wire.OUT_OF_MEMORY and task.retries:
            job.work = job.work._replace(avoid=job.work.avoid | {place.device_id})
        elif outcome == wire.NOT_ON_GPU and task.retries:
            job.work = on_cpu(job.work)  # the CPU's answer counts, whether a value or an error
        else:
            if outcome == wire.NOT_ON_GPU:
                add_note(error, "This was on a GPU. With retries=0, the task was not run again on a CPU.")
            self._report(g.Failed(task, error))
            return
        job.gpu_error, job.guessed = error, False
        self._driver.retry(task)

    def _timings(self, origin: Origin, work: Work, timed: list[wire.Receipt]) -> tuple[m.Timing, ...]:
        sort, seen, timings = _sort_of(work), origin.process.seen, []
        for known in (self._small, self._kept, seen):
            if len(known) > _MOST_SORTS:
                known.clear()
        (self._small.add if all(r[4] < INLINE_BYTES for r in timed) else self._small.discard)(sort)
        if origin.profile.device_kind == "gpu":
            (self._kept.add if all(r[0] in (wire.KEPT, wire.VALUE) for r in timed) else self._kept.discard)(
                sort
            )
        # A GPU plans and allocates anew for each size. On a CPU only the function's first run is slow.
        if (novelty := sort if origin.profile.device_kind == "gpu" else sort[:2]) not in seen:
            seen.add(novelty)
            _, _, compute_s, _, size_bytes, _ = timed.pop(0)
            timings.append(m.Timing(work, compute_s, 1, True, size_bytes))
        if timed:
            seconds = [receipt[2] for receipt in timed]
            timings.append(m.Timing(work, sum(seconds) / len(seconds), len(seconds), False, timed[-1][4]))
        return tuple(timings)
