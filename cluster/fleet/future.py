"""The future of a submitted task."""

import _thread
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, _base
from typing import Any, NamedTuple, Protocol

import numpy as np
import ray
from ray.exceptions import GetTimeoutError, ObjectLostError, RayActorError

from passport.cluster.fleet.own_copy import own_copy
from passport.cluster.runtime.connect import require_connection
from passport.cluster.tasks.values import Packed, repack, whole
from passport.model.errors import TaskLostError
from passport.placement.graph import Graph
from passport.placement.values import Value

NOTHING: Any = object()
_CHECK_S, _SLOWEST_BYTES_PER_S = 0.5, 5e7


class Placement(NamedTuple):
    """Where a task ran. Both times cover computing and copies, but not the wait for a lane."""

    node: str
    device_id: str
    device_kind: str
    predicted_s: float | None  # None for a task that Ray placed
    actual_s: float | None  # None until it has run


class InStore(NamedTuple):
    ref: Any  # None while it lies on a GPU alone
    size_bytes: int

    @property
    def patience_s(self) -> float:
        """Even `result(timeout=0)` must work on a future that is done, so a first try takes this long."""
        return _CHECK_S + self.size_bytes / _SLOWEST_BYTES_PER_S


class Lost(NamedTuple):
    """A result that was there, and could not be made again."""

    error: BaseException


class Owner(Protocol):
    """What a future needs of its Fleet. Any thread may call these."""

    stopped: threading.Event
    awaited: set["TaskFuture"]  # those with callbacks, which the caller need not hold

    def reading(self, value: Value) -> None: ...
    def cancelled(self, future: "TaskFuture") -> None: ...
    def force_cancel(self, task: Value) -> None: ...
    def fetching(self, value: Value) -> Callable[[float | None], None]: ...
    def unreadable(self, value: Value, ref: Any) -> None: ...
    def call_back(self, function: Callable[[Any], object], future: Any, for_asyncio: bool) -> None: ...


class _Condition(_thread.RLock):  # type: ignore[misc]
    """A `threading.Condition` in two objects, not ten: collecting garbage is much of a tiny task's cost."""

    __slots__ = ("_waiters",)
    wait, notify = threading.Condition.wait, threading.Condition.notify

    def __init__(self) -> None:
        self._waiters: list[Any] = []

    def notify_all(self) -> None:
        if self._waiters:
            self.notify(len(self._waiters))  # type: ignore[misc]


class TaskFuture(Future[Any]):
    """A large result stays on its node until `result` asks for it."""

    placement: Placement | None = None  # None until it starts
    input_bytes = 0  # that its submission put in the object store
    # The result as the task left it: a scalar, Packed, InStore or Lost. Only the dispatcher writes it.
    data: Any = NOTHING
    _copy: Any = NOTHING  # the caller's own, which it may change
    _own_ref: Any = None

    def __init__(self, owner: Owner, value: Value) -> None:
        # As `Future.__init__`, but for the condition.
        self._condition: Any = _Condition()
        self._state, self._result, self._exception = _base.PENDING, None, None
        self._waiters = []
        self._done_callbacks: list[Any] = []
        self.owner, self.value = owner, value

    def __reduce__(self) -> Any:
        raise TypeError(
            "a future can be an argument, but not lie inside one: pass a list of them as *futures"
        )

    def cancel(self, *, force: bool = False) -> bool:
        """`force` also stops a task that is running, by ending its process."""
        if super().cancel():
            self.owner.cancelled(self)
        elif force and not self.done():
            self.owner.force_cancel(self.value)
        return self.cancelled()

    def add_done_callback(self, fn: Callable[[Any], object]) -> None:
        """Callbacks take turns in a thread of their own, so one may submit, or wait for another future."""
        for_asyncio = getattr(fn, "__module__", None) == "asyncio.futures"
        callback = _after_loading(fn) if for_asyncio else fn
        owner = self.owner

        def done(future: Any) -> None:
            owner.awaited.discard(future)
            owner.call_back(callback, future, for_asyncio)

        owner.awaited.add(self)
        super().add_done_callback(done)

    def result(self, timeout: float | None = None) -> Any:
        if self._copy is not NOTHING:
            return self._copy
        give_up = None if timeout is None else time.monotonic() + timeout
        try:
            if super().exception(timeout) is None:
                self._load(give_up)
            if self._exception is not None:  # an exception may be falsy
                raise self._exception
            return self._copy
        finally:
            del self  # an exception's traceback would hold it

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """This fetches no large result, so `result` may still fail where this gives None."""
        if super().exception(timeout) is None and type(self.data) is not InStore:
            self._load(None)
        return self._exception

    def ref(self, timeout: float | None = None) -> Any:
        """The result as Ray's ObjectRef, without fetching or copying it. Waits until the task is done."""
        give_up = None if timeout is None else time.monotonic() + timeout
        if (error := super().exception(timeout)) is not None:
            raise error
        data = self._off_card(self.data, give_up)
        if type(data) is InStore and self.value.job and not Graph.is_readable(self.value):
            data = self._remade(data, give_up)
        if type(data) is Lost:
            raise data.error
        if type(data) is InStore:
            return data.ref
        if self._own_ref is None:
            self._own_ref = ray.put(whole(data.open()) if type(data) is Packed else data)
        return self._own_ref

    @property
    def is_read(self) -> bool:
        return self._copy is not NOTHING or self._exception is not None

    def settle(self, data: Any) -> None:
        """For the dispatcher."""
        self.data = data
        if type(data) in (Packed, InStore):
            self.set_result(None)
        else:
            with self._condition:  # so that whoever sees the copy also sees it done
                self.set_result(data)
                self._copy = data

    def publish(self, data: Any) -> None:
        """For the dispatcher: where a result is now, after it was moved or made again."""
        with self._condition:
            self.data = data
            self._condition.notify_all()

    def mark_pending(self) -> None:
        """For the dispatcher: it does not run after all."""
        with self._condition:
            if self.running():
                self._state = _base.PENDING

    def mark_cancelled(self) -> None:
        """For the dispatcher, also of a future that is running."""
        self.mark_pending()
        super().cancel()
        self.set_running_or_notify_cancel()

    def _load(self, give_up: float | None) -> None:
        """Only running out of time raises. Any other error becomes the future's."""
        if self.is_read:
            return
        value, error = NOTHING, None
        try:
            value = self._read(give_up)
        except _OutOfTimeError:
            raise TimeoutError from None
        except Exception as failure:
            error = failure
        with self._condition:
            if not self.is_read:
                self._copy, self._exception = value, error
                self._result = value if error is None else None

    def _read(self, give_up: float | None) -> Any:
        data = self._off_card(self.data, give_up)
        while type(data) is InStore:
            require_connection()
            try:
                value = self._fetch(data, give_up)
            except GetTimeoutError:
                if not Graph.is_readable(self.value):
                    data = self._remade(data, give_up)
                elif give_up is not None and time.monotonic() > give_up:
                    raise _OutOfTimeError from None
                else:
                    data = self._off_card(self.data, give_up)
            except (ObjectLostError, RayActorError):
                data = self._remade(data, give_up)
            else:
                if type(value) is np.ndarray and not value.dtype.hasobject:
                    return own_copy(value)
                return (
                    packed.open(packed.converted(own_copy, own_copy)) if (packed := repack(value)) else value
                )
        if type(data) is Lost:
            raise data.error
        return data.open() if type(data) is Packed else data

    def _fetch(self, data: InStore, give_up: float | None) -> Any:
        fetched, start, seconds = self.owner.fetching(self.value), time.monotonic(), None
        try:
            # A `get` that times out drops what has come so far, so over a slow link it would never end.
            while not ray.wait([data.ref], timeout=data.patience_s)[0]:
                is_late = give_up is not None and time.monotonic() > give_up
                if is_late or self.data is not data or not Graph.is_readable(self.value):
                    raise GetTimeoutError
            waited_s = time.monotonic() - start
            value, seconds = ray.get(data.ref, timeout=data.patience_s), waited_s
            return value
        finally:
            fetched(seconds)

    def _off_card(self, data: Any, give_up: float | None) -> Any:
        while type(data) is InStore:
            self.owner.reading(self.value)
            if data.ref is None:
                data = self._replaced(data, give_up and max(give_up, time.monotonic() + data.patience_s))
            if type(data) is InStore and data.ref is not None:
                break
        return data

    def _remade(self, lost: InStore, give_up: float | None) -> Any:
        self.owner.unreadable(self.value, lost.ref)
        return self._off_card(self._replaced(lost, give_up), give_up)

    def _replaced(self, old: InStore, give_up: float | None) -> Any:
        with self._condition:
            while self.data is old:
                if self.owner.stopped.is_set():
                    place = "GPU's lane" if old.ref is None else "node"
                    raise TaskLostError(
                        f"the result was lost with its {place}, and the Fleet has been shut down"
                    )
                if give_up is not None and time.monotonic() > give_up:
                    raise _OutOfTimeError
                self._condition.wait(_CHECK_S)
            return self.data


class _OutOfTimeError(TimeoutError):
    pass


def _after_loading(callback: Callable[[Any], object]) -> Callable[[Any], object]:
    """Fetch the result before asyncio's callback runs. If that failed later, asyncio would wait for ever."""

    def load_first(future: TaskFuture) -> None:
        if not future.cancelled():
            future._load(None)
        callback(future)

    return load_first
