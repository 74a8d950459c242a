"""The one thread that owns a Fleet's state. It turns what happens into events for the graph and the planner,
and has their instructions carried out. Other threads only post to it, so Ctrl-C can corrupt nothing."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from passport.cluster.fleet.future import TaskFuture
from passport.cluster.fleet.parts import Options, Parts
from passport.cluster.fleet.threads import Worker, log
from passport.cluster.runtime.remote import Remote
from passport.model.errors import ClusterError, PlacementError, one_line
from passport.placement import graph_messages as g
from passport.placement import messages as m
from passport.placement.values import Value

_BUSY_TICK_S, _IDLE_TICK_S = 0.02, 0.1
_MOST_POSTS = 4096  # in one turn, so that a flood of submissions does not keep the lanes idle
_SAVE_S = 60
_WARN_S = 30
_RESCUE_S = 3  # after Ctrl-C, for results to leave the GPUs


class Dispatcher:
    def __init__(self, registry: Remote, options: Options) -> None:
        self._inbox: queue.SimpleQueue[tuple[Callable[..., Any], tuple[Any, ...]]] = queue.SimpleQueue()
        self._events: list[m.Event] = []
        self.stopped = threading.Event()
        self.parts = Parts(registry, options, self.post, self._events.append, self.abort)
        self.callbacks = Worker("callbacks"), Worker("asyncio")  # two, as a user's callback may block
        self._closing = self._cancelling = self._aborted = self._interrupted = False
        self.awaited: set[TaskFuture] = set()
        self._tick_at = self._progress_at = self._saved_at = time.monotonic()
        self.thread = threading.Thread(target=self._run, name="passport-dispatcher", daemon=True)
        self.thread.start()

    # For any thread

    def post(self, function: Callable[..., Any], /, *arguments: Any) -> None:
        if not self.stopped.is_set():
            self._inbox.put((function, arguments))

    def ask(self, function: Callable[[], Any]) -> Any:
        """Call a function in the dispatcher's thread, after all that was posted before has been planned."""
        answer: queue.SimpleQueue[Any] = queue.SimpleQueue()

        def reply() -> None:
            self._plan()
            answer.put(function())

        self.post(reply)
        while not (self.stopped.is_set() and answer.empty()):
            try:
                return answer.get(timeout=_IDLE_TICK_S)
            except queue.Empty:
                continue
        raise ClusterError("the Fleet has been shut down")

    def read[T](self, function: Callable[[], T]) -> T:
        """Like `ask`, for state that is still there once the dispatcher has stopped changing it."""
        if threading.current_thread() is not self.thread:
            with contextlib.suppress(ClusterError):
                return self.ask(function)
        return function()

    def submit(self, future: TaskFuture) -> None:
        self._inbox.put((self._admit, (future,)))
        if self.stopped.is_set():
            self._refuse_the_rest()

    def cancelled(self, future: TaskFuture) -> None:
        self.post(lambda: self.parts.driver.withdraw(future.value))  # the lambda keeps the future alive

    def force_cancel(self, task: Value) -> None:
        try:
            self.ask(lambda: self.parts.driver.withdraw(task))
        except ClusterError:
            return  # the Fleet has stopped, so the task has ended too

    def fetching(self, value: Value) -> Callable[[float | None], None]:
        """The caller begins to fetch a result. It then tells how long it waited, or None if that failed."""
        parts, fetches = self.parts, list[Any]()

        def ended(seconds: float | None) -> None:
            if seconds is not None:
                parts.driver.report(g.Copied(value, parts.home))
            if fetches[0]:
                parts.transfers.end(fetches[0], seconds)

        self.post(lambda: fetches.append(parts.transfers.begin([value], parts.home)))
        return lambda seconds: self.post(ended, seconds)

    def reading(self, value: Value) -> None:
        self.post(self.parts.cards.note_read, value)

    def unreadable(self, value: Value, ref: Any) -> None:
        self.post(self.parts.driver.report, g.Unreadable(value, ref))

    def call_back(self, function: Callable[[Any], object], future: Any, for_asyncio: bool) -> None:
        if threading.current_thread() is self.thread:
            self.callbacks[for_asyncio].add(function, future)
        else:
            function(future)

    # Only for the dispatcher's thread: other threads post these

    def close(self, cancel: bool) -> None:
        """Stop once every submitted task has ended. `cancel` first cancels those that have not begun."""
        self._closing = True
        self.parts.side_lanes.end_all()  # a side lane may be stuck on a batch that another lane has done
        if cancel:
            self._plan()  # as in other executors, what a free lane could take at submission counts as begun
            self._cancelling = True
            self.parts.driver.cancel_pending()

    def abort(self, error: BaseException | None = None) -> None:
        """Stop now. Without an error, the caller was interrupted."""
        self._closing = self._aborted = True
        self._interrupted = error is None
        if error is None:
            self.parts.driver.cancel_pending()
        self.parts.driver.fail_all(error)

    def open_all(self) -> None:
        self._events.append(m.OpenAll())

    def close_idle(self) -> None:
        self._events.append(m.CloseIdle())

    def _admit(self, future: TaskFuture) -> None:
        self.parts.driver.submit(future)

    # The thread

    def _run(self) -> None:
        try:
            while not (self._aborted or self._is_finished()):
                self._turn()
            if self._interrupted:
                self._rescue()
        except BaseException as error:
            if not isinstance(error, ClusterError):
                log.exception("the Fleet's dispatcher failed")
            self.abort(ClusterError(f"the Fleet has stopped: {one_line(error)}"))
        finally:
            self.stopped.set()
            self._refuse_the_rest()
            self._events.clear()
            for worker in self.callbacks:
                worker.finish()
            self.parts.close()

    def _is_finished(self) -> bool:
        if not (self._closing and self.parts.graph.is_idle and self._inbox.empty()):
            return False
        parts = self.parts
        parts.driver.report(g.CardClosing(None))
        if not parts.graph.is_idle:
            return False
        if self._cancelling or all(device.down for device in parts.view.devices()):
            return True
        return parts.unread.secure() and parts.graph.is_idle

    def _rescue(self) -> None:
        """After Ctrl-C, move finished results off the GPUs, so that the caller can still read them."""
        give_up, parts = time.monotonic() + _RESCUE_S, self.parts
        parts.driver.report(g.CardClosing(None))
        while parts.graph.uses_cards and self._interrupted and time.monotonic() < give_up:
            with contextlib.suppress(queue.Empty):
                function, arguments = self._inbox.get(timeout=_BUSY_TICK_S)
                function(*arguments)
        parts.driver.fail_all(None)

    def _refuse_the_rest(self) -> None:
        while True:
            try:
                function, arguments = self._inbox.get_nowait()
            except queue.Empty:
                return
            if function == self._admit and arguments[0].set_running_or_notify_cancel():
                arguments[0].set_exception(ClusterError("the Fleet has stopped"))

    def _turn(self) -> None:
        inbox = self._inbox
        try:
            function, arguments = inbox.get(
                timeout=_BUSY_TICK_S if self.parts.view.is_undecided else _IDLE_TICK_S
            )
        except queue.Empty:
            pass
        else:
            function(*arguments)
            # Twice as many as are waiting: handling them may drop futures, which posts again. The planner
            # should hear of that first, since it shows which values are read for the last time.
            for _ in range(min(2 * inbox.qsize() + 1, _MOST_POSTS)):
                if self._aborted or inbox.empty():
                    break
                function, arguments = inbox.get()
                function(*arguments)
        if not self._aborted:
            self._plan()

    def _plan(self) -> None:
        now, parts = time.monotonic(), self.parts
        if self._cancelling:  # lanes may have handed tasks back
            parts.driver.cancel_pending()
        if self._closing:
            parts.unread.limit_remakes(now, self._cancelling)
        if now >= self._tick_at:
            self._tick_at = now + _IDLE_TICK_S
            self._tick(now)
        while True:
            events = self._events[:]
            self._events.clear()
            for instruction in parts.planner.handle(events, now):
                if type(instruction) is m.Run:
                    self._progress_at = now
                    parts.side_lanes.before(instruction)
                    dispatch = parts.dispatches.send(instruction)
                    if dispatch and parts.sharing.expects_nesting(dispatch.function, now):
                        parts.sharing.lend(dispatch.lane)
                    if not self._events:
                        parts.followers.send()
                elif type(instruction) is m.Open:
                    parts.lanes.open(instruction.lane)
                elif type(instruction) is m.Close:
                    parts.lanes.close(instruction.lane)
                elif type(instruction) is m.Reject:
                    for task in instruction.tickets:
                        cause = task.job and task.job.gpu_error
                        error = PlacementError(instruction.reason) if cause is None else cause
                        parts.driver.report(g.Failed(task, error))
            if not self._events:
                parts.followers.send()
            if not self._events:
                return

    def _tick(self, now: float) -> None:
        parts = self.parts
        parts.tick(now)
        if not parts.view.queued or parts.dispatches.count:
            self._progress_at = now
        elif why := parts.devices.why_all_are_broken():
            parts.driver.fail_all(ClusterError(why))
        elif now - self._progress_at > _WARN_S:
            self._progress_at, devices = now, parts.view.devices()
            paused = "; ".join(
                f"{device.profile.device_id}: {device.down}" for device in devices if device.down
            )
            why = paused or ("Ray has given its resources to others" if devices else "no node has joined")
            log.warning("%d tasks are waiting for a device (%s)", parts.view.queued, why)
        if now - self._saved_at > _SAVE_S:
            self._saved_at = now
            parts.save_costs()
