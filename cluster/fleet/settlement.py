"""The futures of a Fleet's tasks: starting and settling them, and noticing when the caller drops one."""

import weakref
from collections.abc import Callable
from typing import Any

from passport.cluster.fleet.future import InStore, Lost, Placement, TaskFuture
from passport.cluster.fleet.history import History
from passport.cluster.fleet.threads import Post
from passport.placement.values import State, Value


class Settlement:
    def __init__(self, post: Post, on_dropped: Callable[[Value], None], history: History) -> None:
        self._history = history
        self._post = post
        self._on_dropped = on_dropped
        self._unsettled: dict[Value, TaskFuture | None] = {}  # None: held weakly, in `_watched`
        self._started: dict[Value, Placement | None] = {}  # those of them that run, and where
        # Weak references, which tell when the caller drops a future. They cost a tiny task too much, so only
        # futures that are arguments of other tasks, or have a large result, get one.
        self._watched: dict[Value, weakref.ref[TaskFuture]] = {}
        self._keeps_refs = False

    @property
    def has_unsettled(self) -> bool:
        return bool(self._unsettled)

    def held(self) -> list[Value]:
        """The values of the futures that are watched."""
        return list(self._watched)

    def unread(self) -> list[Value]:
        return [value for value, ref in self._watched.items() if (future := ref()) and not future.is_read]

    def keep_refs(self) -> None:
        """From now on a future keeps its ref if its result cannot be made again: its node may come back."""
        self._keeps_refs = True

    def add(self, future: TaskFuture) -> None:
        self._unsettled[future.value] = future
        for value in future.value.inputs:
            if passed_on := self._unsettled.get(value):
                self._watch(passed_on)
                self._unsettled[value] = None

    def not_started(self) -> list[Value]:
        return [task for task in self._unsettled if task not in self._started]

    def start(self, task: Value, placement: Placement | None) -> bool:
        """False if its future was cancelled. From here on only force cancels it."""
        if task not in self._unsettled:
            return True
        future = self._find(task)
        if task not in self._started and future and not future.set_running_or_notify_cancel():
            del self._unsettled[task]
            self._history.cancelled(task.name, None)
            return False
        self._started[task] = placement
        if future:
            future.placement = placement
        return True

    def undo_start(self, task: Value) -> None:
        if task in self._started:
            del self._started[task]
            if future := self._find(task):
                future.placement = None
                future.mark_pending()

    def place(self, task: Value, placement: Placement) -> None:
        if task in self._started:
            self._started[task] = placement
            if future := self._find(task):
                future.placement = placement

    def note_retry(self, task: Value) -> None:
        self._history.retried(task.name, self._started.get(task))

    def cancel(self, task: Value) -> bool | None:
        """Returns whether the task had started, or None if its future is already done."""
        if task not in self._unsettled:
            return None
        self._history.cancelled(task.name, self._started.get(task))
        if future := self._find(task):
            future.mark_cancelled()
        return self._remove(task)

    def publish(self, value: Value) -> None:
        future, facts = self._find(value), value.facts
        data = InStore(None if facts.on_card else value.data, facts.size_bytes) if facts else value.data
        if value.state is State.FAILED:  # its error's traceback may come to hold the future
            self._watched.pop(value, None)
        if value not in self._unsettled:
            if future and type(future.data) is InStore and (value.error is None or not self._keeps_refs):
                future.publish(data if value.error is None else Lost(value.error))
            return
        placement = self._started.get(value)
        if not (self._remove(value) or future is None or future.set_running_or_notify_cancel()):
            self._history.cancelled(value.name, None)
            return
        self._history.ended(value.name, placement, value.state is State.FAILED)
        if future is None:
            return
        if value.state is State.FAILED:
            future.set_exception(value.error)
            return
        if facts and value not in self._watched:
            self._watch(future)
        future.settle(data)

    def close(self) -> None:
        self._watched.clear()

    def _find(self, value: Value) -> TaskFuture | None:
        return self._unsettled.get(value) or (ref() if (ref := self._watched.get(value)) else None)

    def _remove(self, task: Value) -> bool:
        """Returns whether it had started."""
        del self._unsettled[task]
        return self._started.pop(task, False) is not False

    def _watch(self, future: TaskFuture) -> None:
        value = future.value

        def dropped(_: Any) -> None:
            self._post(self._dropped, value)

        self._watched[value] = weakref.ref(future, dropped)

    def _dropped(self, value: Value) -> None:
        self._watched.pop(value, None)
        self._on_dropped(value)
