"""Threads that take their work from a queue."""

import logging
import queue
import threading
from collections.abc import Callable
from typing import Any, Protocol

from passport.cluster.runtime.ray_internals import on_completed

log = logging.getLogger("passport")


class Post(Protocol):
    """Have a function called in the dispatcher's thread, which alone touches a Fleet's state."""

    def __call__(self, function: Callable[..., Any], /, *arguments: Any) -> None: ...


def when_ready(ref: Any, post: Post, function: Callable[..., Any], *arguments: Any) -> None:
    """Post `function(*arguments, value)` once an object is there. An error arrives as the value."""
    on_completed(ref, lambda value: post(function, *arguments, value))


class Worker:
    """Runs functions one after the other. Unlike a ThreadPoolExecutor, it still works while Python exits."""

    def __init__(self, name: str) -> None:
        self._queue: queue.SimpleQueue[tuple[Callable[..., Any], tuple[Any, ...]] | None] = (
            queue.SimpleQueue()
        )
        self.thread = threading.Thread(target=self._run, name=f"passport-{name}", daemon=True)
        self.thread.start()

    def add(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._queue.put((function, arguments))

    def finish(self) -> None:
        """Stop after those that were added so far."""
        self._queue.put(None)

    def _run(self) -> None:
        while item := self._queue.get():
            try:
                item[0](*item[1])
            except BaseException:
                log.exception("error in %r", item[0])
            del item
