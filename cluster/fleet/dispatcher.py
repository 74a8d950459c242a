"""The one thread that owns a Fleet's state. It turns what happens into the planner's events, and carries out
the planner's instructions. Other threads only post to it, so Ctrl-C in the caller can corrupt nothing."""

import queue
import threading
import time
from collections.abc import Callable, Collection
from concurrent.futures import CancelledError
from typing import Any

from passport.cluster.fleet.arguments import Datum
from passport.cluster.fleet.calls import Flights
from passport.cluster.fleet.devices import Upkeep
from passport.cluster.fleet.job import Job
from passport.cluster.fleet.lane_manager import Keeper
from passport.cluster.fleet.ledger import Ledger
from passport.cluster.fleet.membership import Roster
from passport.cluster.fleet.ref_watcher import Resolver
from passport.cluster.fleet.sharing import Neighbours
from passport.cluster.fleet.threads import Errands, log
from passport.cluster.runtime.remote import Remote
from passport.model.errors import ClusterError, PassportError, PlacementError, one_line
from passport.placement import Planner
from passport.placement import messages as m

_BUSY_TICK_S, _IDLE_TICK_S = 0.02, 0.1
_MOST_POSTS = 4096  # in one turn, so that a flood of submissions does not keep the lanes idle
_SAVE_S = 60
_WARN_S = 30


class Dispatcher:
    def __init__(
        self, registry: Remote, planner: Planner, exclude: Collection[str], share_gpus: bool
    ) -> None:
        self._registry = registry
        self._inbox: queue.SimpleQueue[tuple[Callable[..., Any], tuple[Any, ...]]] = queue.SimpleQueue()
        self._events: list[m.Event] = []
        self._janitor, self._callbacks = Errands("janitor"), Errands("callbacks")
        self.planner = planner
        self.tell = tell = self._events.append
        self.keeper = Keeper(
            self.post, tell, self._janitor, share_gpus, lambda id_: not planner.pools.by_id[id_].down
        )
        self.neighbours = Neighbours(planner, self.keeper, self.post, tell, self._janitor)
        self.upkeep = Upkeep(self, tell, self._janitor, share_gpus)
        self.roster = Roster(registry, self.post, self.upkeep, exclude)
        self.ledger = Ledger(tell, self.upkeep.lost_nodes)
        self.flights = Flights(self, tell, self._janitor)
        self._resolver = Resolver(self.roster, self.post, self.ledger.resolve)
        self.ledger.describe, self.ledger.launch = self._resolver.add, self.flights.launch_on_ray
        self.stopped = threading.Event()
        self._closing = False
        self._tick_at = self._progress_at = self._saved_at = time.monotonic()
        self._thread = threading.Thread(target=self._run, name="passport-dispatcher", daemon=True)
        self._thread.start()

    # For any thread

    def post(self, function: Callable[..., Any], /, *arguments: Any) -> None:
        self._inbox.put((function, arguments))

    def ask(self, function: Callable[[], Any]) -> Any:
        """Call a function in the dispatcher's thread, after all that was posted before has been planned."""
        answer: queue.SimpleQueue[Any] = queue.SimpleQueue()

        def reply() -> None:
            self._plan()
            answer.put(function())

        self.post(reply)
        while not self.stopped.is_set():
            try:
                return answer.get(timeout=_IDLE_TICK_S)
            except queue.Empty:
                continue
        raise ClusterError("the Fleet has been shut down")

    def call_back(self, function: Callable[[Any], object], future: Any) -> None:
        if threading.current_thread() is self._thread:
            self._callbacks.add(function, future)
        else:
            function(future)

    def is_lost(self, datum: Datum) -> bool:
        return self.ledger.is_lost(datum)

    def join(self) -> None:
        for thread in (self._thread, self._janitor.thread, self._callbacks.thread):
            if thread is not threading.current_thread():
                thread.join()

    # To be posted

    def withdraw(self, job: Job) -> None:
        self.ledger.withdraw(job)

    def remake(self, datum: Datum, lost: Any, then: Callable[[], None]) -> None:
        self.ledger.remake(datum, lost, then)

    def close(self, cancel: bool) -> None:
        """Stop once nothing is left to do."""
        self._closing = True
        for job in list(self.ledger.open) if cancel else ():
            if job.future:
                job.future.cancel()

    def abort(self, error: BaseException | None = None) -> None:
        """Stop now. Without an error, the caller was interrupted."""
        self._closing = True
        self._events.clear()
        for job in list(self.ledger.open):
            if job.future and error is None:
                job.future.cancel()
            self.ledger.fail(job, error or CancelledError())

    # The thread

    def _run(self) -> None:
        try:
            while not (self._closing and not self.ledger.open and self._inbox.empty()):
                self._turn()
        except BaseException as error:
            log.exception("the Fleet's dispatcher failed")
            self.abort(ClusterError(f"the Fleet's dispatcher failed: {one_line(error)}"))
        self.stopped.set()
        while not self._inbox.empty():
            function, arguments = self._inbox.get()
            if function == self.ledger.admit:
                self.ledger.fail(arguments[0], ClusterError("the Fleet has stopped"))
        self._clean_up()

    def _turn(self) -> None:
        inbox, pools = self._inbox, self.planner.pools
        # Time alone changes a decision only where a lane stands by while tasks wait.
        undecided = self.planner.backlog.total and (pools.with_idle or pools.openable)
        try:
            function, arguments = inbox.get(timeout=_BUSY_TICK_S if undecided else _IDLE_TICK_S)
            function(*arguments)
            for _ in range(min(inbox.qsize(), _MOST_POSTS)):
                function, arguments = inbox.get()
                function(*arguments)
        except queue.Empty:
            pass
        if self.ledger.open or not self._closing:
            self._plan()

    def _plan(self) -> None:
        now = time.monotonic()
        if now >= self._tick_at:
            self._tick_at = now + _IDLE_TICK_S
            self._tick(now)
        while True:
            events = self._events[:]
            self._events.clear()
            for instruction in self.planner.handle(events, now):
                if type(instruction) is m.Run:
                    self._progress_at = now
                    self.flights.send(instruction, now)
                elif type(instruction) is m.Open:
                    self.keeper.open(instruction.lane)
                elif type(instruction) is m.Close:
                    self.keeper.close(instruction.lane)
                elif type(instruction) is m.Reject:
                    for job in instruction.tickets:
                        refusal = PlacementError(instruction.reason)
                        self.ledger.fail(job, self.flights.out_of_memory.pop(job, refusal))
            if not self._events:
                return

    def _tick(self, now: float) -> None:
        self.keeper.tick(now)
        if not self.planner.backlog.total or self.flights.count:
            self._progress_at = now
        elif now - self._progress_at > _WARN_S:
            self._progress_at = now
            paused = (f"{p.profile.device_id}: {p.down}" for p in self.planner.pools.all if p.down)
            why = "; ".join(paused) or (
                "Ray has given its resources to others" if self.planner.pools.all else "no node has joined"
            )
            log.warning("%d tasks are waiting for a device (%s)", self.planner.backlog.total, why)
        if now - self._saved_at > _SAVE_S:
            self._saved_at = now
            self._save()

    def _save(self) -> None:
        if rows := self.planner.estimator.unsaved():
            self._janitor.add(self._store, "what the tasks cost", "record_runs", rows)

    def doubt(self, device_id: str, reason: str) -> None:
        self._janitor.add(self._store, f"that {device_id} seems slow", "act", "doubt", device_id, reason)

    def _store(self, what: str, *call: Any) -> None:
        try:
            if self.upkeep.connected:
                self._registry.ask(*call, timeout_s=30)
        except PassportError as error:
            log.warning("%s was not saved: %s", what, error)

    def _clean_up(self) -> None:
        self.roster.stop()
        self._resolver.stop()
        self._save()
        self.neighbours.stop_wishing()
        self.flights.abandon()
        for slot in self.keeper.slots.values():
            self.keeper.discard(slot)
        for member in self.roster.members.values():
            self._janitor.add(member.scout.kill)
        self._janitor.add(self._registry.kill)
        self._janitor.finish()
        self._callbacks.finish()
