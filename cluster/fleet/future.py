"""The future of a submitted task."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, NamedTuple

import ray
from ray.exceptions import GetTimeoutError, ObjectLostError

from passport.cluster.fleet.arguments import NOTHING, Datum
from passport.model.errors import TaskLostError

if TYPE_CHECKING:
    from passport.cluster.fleet.dispatcher import Dispatcher
    from passport.cluster.fleet.job import Job

_CHECK_S = 0.5


class Placement(NamedTuple):
    """Where a task ran. Both times cover computing and copies, but not the wait for a lane."""

    node: str
    device_id: str
    device_kind: str
    predicted_s: float | None  # None for a task that Ray placed
    actual_s: float | None  # None until it has run


class TaskFuture(Future[Any]):
    """A large result stays on its node until `result` asks for it."""

    def __init__(self, dispatcher: "Dispatcher") -> None:
        super().__init__()
        self.datum = Datum()
        self.placement: Placement | None = None  # None until it starts
        self.job: Job | None = None  # None once it is settled
        self.input_bytes = 0  # that its submission put in the object store
        self.dispatcher = dispatcher

    def __reduce__(self) -> Any:
        raise TypeError(
            "a future can be an argument, but not lie inside one: pass a list of them as *futures"
        )

    def cancel(self) -> bool:
        job = self.job
        if not super().cancel():
            return False
        if job:
            self.dispatcher.post(self.dispatcher.withdraw, job)
        return True

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        """It runs in a thread for callbacks, so it may block, submit, or wait for another future."""
        super().add_done_callback(lambda future: self.dispatcher.call_back(fn, future))

    def result(self, timeout: float | None = None) -> Any:
        give_up = None if timeout is None else time.monotonic() + timeout
        super().result(timeout)
        datum = self.datum
        if datum.fetched is NOTHING:
            value = self._fetch(give_up)
            if datum.fetched is NOTHING:
                datum.fetched, datum.maker = value, None
        return datum.fetched

    def ref(self, timeout: float | None = None) -> Any:
        """The result as Ray's ObjectRef, without fetching it. Waits until the task is done."""
        super().result(timeout)
        if self.datum.ref is None:
            self.datum.ref = ray.put(self.result())
        elif self.dispatcher.is_lost(self.datum):
            self._redo(self.datum.ref, None)
        return self.datum.ref

    def _fetch(self, give_up: float | None) -> Any:
        datum = self.datum
        while datum.facts is not None:
            ref = datum.ref
            try:
                # Even `result(timeout=0)` must work on a future that is done, so the first try ignores it.
                return ray.get(ref, timeout=_CHECK_S + datum.facts.size_bytes / 5e7)
            except GetTimeoutError:
                if self.dispatcher.is_lost(datum):
                    self._redo(ref, give_up)
                elif give_up is not None and time.monotonic() > give_up:
                    raise TimeoutError from None
            except (ObjectLostError, ray.exceptions.RayActorError):
                self._redo(ref, give_up)
        return datum.likeness()

    def _redo(self, lost: Any, give_up: float | None) -> None:
        remade = threading.Event()
        self.dispatcher.post(self.dispatcher.remake, self.datum, lost, remade.set)
        while not remade.wait(_CHECK_S):
            if self.dispatcher.stopped.is_set():
                raise TaskLostError("the result was lost with its node, after the Fleet was shut down")
            if give_up is not None and time.monotonic() > give_up:
                raise TimeoutError
        if self.datum.error:
            raise self.datum.error
