"""Threads that take their work from a queue."""

import logging
import queue
import threading
from collections.abc import Callable
from typing import Any, Protocol

log = logging.getLogger("passport")


class Post(Protocol):
    """Have a function called in the dispatcher's thread, which alone touches a Fleet's state."""

    def __call__(self, function: Callable[..., Any], /, *arguments: Any) -> None: ...


def when_ready(ref: Any, post: Post, function: Callable[..., Any], *arguments: Any) -> None:
    """Post `function(*arguments, value)` once an object is there. An error arrives as the value."""
    # `ref.future()` is built on this, and costs a lock and a Future more for every call to a lane.
    # The callback keeps the ref: should a value over 100 kB arrive for none, Ray would abort the process.
    ref._on_completed(lambda value, kept=ref: post(function, *arguments, value))


class Errands:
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
        while errand := self._queue.get():
            try:
                errand[0](*errand[1])
            except BaseException:
                log.exception("error in %r", errand[0])
            del errand
