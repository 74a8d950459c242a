"""Batches under way to lanes: sending them, and taking them back."""

import itertools
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from ray.exceptions import RayTaskError

from passport.cluster.fleet.cards import Cards, card_of
from passport.cluster.fleet.dispatch import Dispatch, Places
from passport.cluster.fleet.future import Placement
from passport.cluster.fleet.graph_driver import GraphDriver
from passport.cluster.fleet.history import History, Taken
from passport.cluster.fleet.job import new_key
from passport.cluster.fleet.lane_manager import Lane, LaneManager
from passport.cluster.fleet.memory import MemoryReservations
from passport.cluster.fleet.receipts import Origin, Receipts, timeout_error
from passport.cluster.fleet.threads import Post, when_ready
from passport.cluster.fleet.timeline import LOST, STOPPED
from passport.cluster.fleet.transfers import Transfers
from passport.cluster.tasks import messages as wire
from passport.model.errors import one_line
from passport.placement import graph_messages as g
from passport.placement import messages as m
from passport.placement.values import State, Value
from passport.placement.view import PlannerView

_GRACE_S = 0.05  # for a call and its answer to travel
_SILENT_S = 2.5, 15  # a timeout is put off while the node's silence is in this range: it may be frozen
_SPARING_S = 1.0  # how long a forced cancel waits to hear which task of a batch is the running one
_RESCUE_S = 2.0  # how long a lane that must end may take to hand over what lies on its card


class Dispatches:
    def __init__(
        self,
        driver: GraphDriver,
        receipts: Receipts,
        lanes: LaneManager,
        cards: Cards,
        memory: MemoryReservations,
        transfers: Transfers,
        history: History,
        view: PlannerView,
        post: Post,
        tell: Callable[[m.Event], None],
    ) -> None:
        self._driver = driver
        self._receipts = receipts
        self._lanes = lanes
        self._cards = cards
        self._memory = memory
        self._transfers = transfers
        self._history = history
        self._view = view
        self._post = post
        self._tell = tell
        self._numbers = itertools.count()
        self._open: dict[int, Dispatch] = {}
        self.places: Places = {}
        self._rescue_by: dict[Dispatch, float] = {}
        self._stop_at: dict[Dispatch, float] = {}
        self._heard_at: dict[str, float] = {}  # by node
        self._stranded: dict[str, list[tuple[Value, str]]] = {}  # by node: tasks whose lane died, and why

    @property
    def count(self) -> int:
        return len(self._open)

    def nodes_in_doubt(self) -> list[str]:
        return list(self._stranded)

    def send(self, run: m.Run) -> Dispatch | None:
        lane, profile = self._lanes.by_id[run.lane], self._view.profile(run.lane[0])
        placement = Placement(profile.node, profile.device_id, profile.device_kind, run.predicted_s, None)
        tasks = run.tickets
        if lane.kind == "gpu" and tasks[0].job and self._driver.is_cpu_only(tasks[0].job.work):
            for task in tasks:  # they were queued before the function was seen to fail on a GPU
                self._driver.report(g.Returned(task))
            tasks = []
        tasks = [task for task in tasks if self._driver.start(task, placement)]
        if not tasks:
            self._tell(m.Finished(run))
            return None
        dispatch = self._add(run, tasks, self._view.queued < 4)
        if run.memory_bytes and lane.kind == "cpu":
            dispatch.memory = self._memory.take(
                profile.ray_node_id, run.memory_bytes, partial(self._resume, dispatch)
            )
        else:
            self._begin(dispatch)
        return dispatch

    def send_ahead(self, run: m.Run) -> Dispatch:
        dispatch = self._add(run, run.tickets, False)
        for task in run.tickets:
            self._driver.futures.place(task, dispatch.origin.placement(None))
        self._run(dispatch)
        return dispatch

    def _add(self, run: m.Run, tasks: list[Value], eager: bool) -> Dispatch:
        lane, number = self._lanes.by_id[run.lane], next(self._numbers)
        assert lane.process
        origin = Origin(self._view.profile(run.lane[0]), lane.process, run.predicted_s, eager, new_key())
        name, solo = tasks[0].name, tasks[0].job.work.solo or bool(tasks[0].faults)
        dispatch = Dispatch(number, run, lane, lane.process, origin, name, solo, dict(enumerate(tasks)))
        self._open[number] = lane.process.dispatches[number] = dispatch
        return dispatch

    def _resume(self, dispatch: Dispatch) -> None:
        if self._can_go(dispatch):
            self._begin(dispatch)

    def _begin(self, dispatch: Dispatch) -> None:
        inputs = (value for task in dispatch.tasks.values() for value in task.inputs)
        if elsewhere := [value for value in inputs if card_of(value) not in (None, dispatch.process)]:
            self._cards.when_stored(elsewhere, partial(self._resume, dispatch))
        elif dispatch.tasks[0].job.settings.timeout_s is None:
            self._run(dispatch)
        else:
            self._begin_fetch(dispatch)
            answer = dispatch.process.remote.send("prepare", dispatch.batch({}, self.places, []))
            when_ready(answer, self._post, self._prepared, dispatch)

    def _can_go(self, dispatch: Dispatch) -> bool:
        """Whether any task is left to send. While it waited, some may have been cancelled or lost inputs."""
        if dispatch.number not in self._open:
            return False
        placement = dispatch.origin.placement(None)
        dispatch.tasks = dict(
            enumerate(t for t in dispatch.tasks.values() if self._driver.start(t, placement))
        )
        if not dispatch.tasks:
            self._finish(dispatch, ())
        return bool(dispatch.tasks)

    def _prepared(self, dispatch: Dispatch, answer: Any) -> None:
        if isinstance(answer, BaseException):
            self._landed(dispatch, answer)
            return
        if (receipt := answer[0]) is not None:
            self._landed(dispatch, (0, [receipt], None, (receipt[5], receipt[5])))
            return
        self._end_fetch(dispatch, answer[1])
        if self._can_go(dispatch):
            self._stop_at[dispatch] = time.monotonic() + dispatch.tasks[0].job.settings.timeout_s + _GRACE_S
            self._run(dispatch)

    def _begin_fetch(self, dispatch: Dispatch) -> None:
        if inputs := [value for task in dispatch.tasks.values() for value in task.inputs]:
            dispatch.fetch = self._transfers.begin(inputs, dispatch.lane.node.ray_node_id)

    def _end_fetch(self, dispatch: Dispatch, seconds: float | None) -> None:
        if fetch := dispatch.fetch:
            dispatch.fetch = None
            self._transfers.end(fetch, seconds)

    def _run(self, dispatch: Dispatch) -> None:
        process, tasks, on_gpu = dispatch.process, dispatch.tasks, dispatch.lane.kind == "gpu"
        dispatch.turn, dispatch.sent_at = next(process.turns), time.perf_counter()
        self.places.update({task: (dispatch, place) for place, task in tasks.items()})
        if on_gpu or dispatch.run.ahead:
            self._driver.report(g.Sent(list(tasks.values())))
            flags = {place: self._receipts.flags(task, on_gpu) for place, task in tasks.items()}
        else:
            flags = dict.fromkeys(tasks, self._receipts.flags(tasks[0], False))
        self._begin_fetch(dispatch)
        batch, process.dropped = dispatch.batch(flags, self.places, process.dropped), []
        if process.outlives:
            batch, process.outlives = batch._replace(outlives=tuple(process.outlives)), []
        if slots := [place for place, flag in flags.items() if flag & wire.HAS_SLOT]:
            answer, *refs = process.remote.send_for(1 + len(slots), "run", batch)
            dispatch.slots = dict(zip(slots, refs, strict=True))
        else:
            answer = process.remote.send("run", batch)
        when_ready(answer, self._post, self._landed, dispatch)
        if not dispatch.run.ahead:
            self._driver.note_progress(tasks.values())

    def _landed(self, dispatch: Dispatch, answer: Any) -> None:
        if dispatch.number not in self._open:
            return
        if isinstance(answer, BaseException):
            cause = one_line(answer.cause) if isinstance(answer, RayTaskError) else "its lane's process died"
            self.crash(dispatch.lane, cause)
            return
        overruns, receipts, waited_s, stamps = answer
        if dispatch.fetch and all(receipt[0] != wire.INPUT_MISSING for receipt in receipts):
            self._end_fetch(dispatch, waited_s)  # Ray calls a lost value ready, after a wait
        dispatch.process.overruns = max(dispatch.process.overruns, overruns)
        slots = dispatch.slots
        taken = [(task, place, receipts[place], slots.get(place)) for place, task in dispatch.tasks.items()]
        broken = any(receipt[0] == wire.BROKE_LANE for receipt in receipts)
        self._record(dispatch, stamps, taken)
        self._finish(dispatch, self._receipts.accept(dispatch.origin, taken))
        if broken:
            self.crash(dispatch.lane, "another task broke its GPU's context")

    def _record(self, dispatch: Dispatch, stamps: wire.Stamps, taken: Taken) -> None:
        if not dispatch.is_cut_short and any(each[2][0] < wire.INPUT_MISSING for each in taken):
            place = dispatch.origin.placement(None)
            offset = self._history.clocks.offset(place.node, dispatch.sent_at, *stamps, time.perf_counter())
            self._history.ran_on_lane(place, dispatch.lane.id[1], offset, taken)

    def _finish(self, dispatch: Dispatch, timings: tuple[m.Timing, ...]) -> None:
        self._end(dispatch)
        self._tell(m.Finished(dispatch.run, timings))
        for lane in self._lent_with(dispatch.lane):
            self._lanes.reclaim(lane)

    def _end(self, dispatch: Dispatch) -> None:
        del self._open[dispatch.number], dispatch.process.dispatches[dispatch.number]
        self._end_fetch(dispatch, None)
        self._stop_at.pop(dispatch, None)
        self._rescue_by.pop(dispatch, None)
        for task in dispatch.tasks.values():
            self.places.pop(task, None)
        dispatch.slots = {}
        if dispatch.memory:
            self._memory.give_back(dispatch.memory, time.monotonic())

    def _lent_with(self, lane: Lane) -> list[Lane]:
        taken = self._view.lanes_taken_with(lane.id) if lane.lent else ()
        return [each for id_ in taken if (each := self._lanes.by_id[id_]).lent]

    def overran(self, overruns: list[wire.Overrun]) -> None:
        """A task runs far longer than expected. Settle those before it, and queue those behind it again."""
        for number, receipts, count, begun, stamps in overruns:
            if (dispatch := self._open.get(number)) is None:  # its own answer was quicker
                continue
            process = dispatch.process
            process.overruns = max(process.overruns, count)
            done = [(self._take(dispatch, place), place, each, None) for place, each in enumerate(receipts)]
            returned = [
                self._take(dispatch, place) for place in list(dispatch.tasks) if place > len(receipts)
            ]
            for other in list(process.dispatches.values()):
                if other.turn >= 0 and other.overruns < count and other.number not in begun:
                    returned += other.tasks.values()
                    self._end(other)
            self._tell(m.Overran(dispatch.run))
            self._record(dispatch, stamps, done)
            self._receipts.accept(dispatch.origin, done)
            for task in returned:
                self._driver.take_back(task)
            if any(task.state is not State.ACTIVE for task in dispatch.tasks.values()):
                self._stop_at[dispatch] = 0
            elif not any(task.job.settings.timeout_s for task in dispatch.tasks.values()):
                self._stop_at.pop(dispatch, None)  # the cancelled one is not the one that runs

    def _take(self, dispatch: Dispatch, place: int) -> Value:
        del self.places[task := dispatch.tasks.pop(place)]
        return task

    # Stopping

    def stop(self, task: Value) -> None:
        """Stop a task that was cancelled by force. If its process holds other tasks, that waits a little."""
        for dispatch in self._open.values():
            if task in dispatch.tasks.values():
                alone = len(dispatch.tasks) == len(dispatch.process.dispatches) == 1
                soon = time.monotonic() + (0 if alone else _SPARING_S)
                self._stop_at[dispatch] = min(soon, self._stop_at.get(dispatch, math.inf))
        self.expire(time.monotonic())

    def expire(self, now: float) -> None:
        for dispatch in [dispatch for dispatch, at in self._stop_at.items() if at <= now]:
            silent_s = now - self._heard_at.get(dispatch.lane.node.ray_node_id, now)
            if dispatch.number not in self._open or _SILENT_S[0] < silent_s < _SILENT_S[1]:
                continue
            self._record_end(dispatch, STOPPED)  # now, since its lane may end only after its future has
            for task in dispatch.tasks.values():
                if task.state is State.ACTIVE and task.job.settings.timeout_s is not None:
                    self._driver.report(g.Failed(task, timeout_error(task)))
            self._driver.report(g.CardClosing(dispatch.process))
            if dispatch.process.handovers and now < self._rescue_by.setdefault(dispatch, now + _RESCUE_S):
                continue
            for task in self._discard(dispatch.lane):
                self._driver.retry(task)

    def _record_end(self, dispatch: Dispatch, outcome: int) -> None:
        """Its lane will not answer. The first task stands for the batch, as nothing tells which one ran."""
        if dispatch.tasks and not dispatch.is_cut_short:
            dispatch.is_cut_short = True
            name, place = next(iter(dispatch.tasks.values())).name, dispatch.origin.placement(None)
            self._history.cut_short(name, place, dispatch.lane.id[1], dispatch.sent_at, outcome)

    def _discard(self, lane: Lane) -> list[Value]:
        """End its process. Returns the tasks that it held."""
        tasks: list[Value] = []
        for dispatch in list(lane.process.dispatches.values()) if lane.process else ():
            self._end(dispatch)
            tasks += dispatch.tasks.values()
            for guest in self._lent_with(lane):
                if guest is not lane:
                    self._lanes.reclaim(guest)
        self._lanes.discard(lane)
        return tasks

    def crash(self, lane: Lane, cause: str) -> None:
        """The lane has died. Its tasks are retried only once its node is known to be alive or dead.

        Otherwise they could use up their retries on the other lanes of a dead node.
        """
        if lane.process and (oldest := next(iter(lane.process.dispatches.values()), None)):
            self._record_end(oldest, LOST)
        if tasks := self._discard(lane):
            self._stranded.setdefault(lane.node.ray_node_id, []).extend((task, cause) for task in tasks)

    def hear_of(self, node_id: str, alive: bool) -> None:
        """The node is known to be alive or dead, so the tasks of its crashed lanes can be retried."""
        self._heard_at[node_id] = time.monotonic()
        if not alive:
            del self._heard_at[node_id]
        for task, cause in self._stranded.pop(node_id, ()):
            self._driver.retry(task, cause)

    def abandon(self) -> None:
        for dispatch in list(self._open.values()):
            self._end(dispatch)
        self._stranded.clear()
