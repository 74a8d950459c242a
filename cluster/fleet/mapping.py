"""`Fleet.map`: results in order, with a bounded number of tasks and bytes under way."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import wait
from typing import Any

import numpy as np

from passport.cluster.fleet.future import InStore, TaskFuture
from passport.cluster.fleet.progress import Progress
from passport.cluster.fleet.threads import log
from passport.model.errors import UsageError

# A lazy collection, such as a range, is submitted at once up to the first length, and counts as endless
# beyond the second.
_WHOLE, _ENDLESS = 100_000, 10_000_000
_WINDOW, _WINDOW_BYTES = 2048, 2**30


def _lazy_length(items: Iterable[Any]) -> float:
    """0 for a collection that is in memory already."""
    if isinstance(items, list | tuple | set | frozenset | dict | deque | np.ndarray):
        return 0
    return _length(items)


def _length(items: Iterable[Any]) -> float:
    try:
        return len(items) if isinstance(items, Sized) else math.inf
    except (OverflowError, TypeError):
        return math.inf


class Feed:
    """The calls of one map. The caller's iterators are only ever advanced in the caller's own threads."""

    def __init__(
        self,
        submit: Callable[[tuple[Any, ...]], TaskFuture],
        iterables: tuple[Iterable[Any], ...],
        buffersize: int | None,
        lanes: int,
        progress: Progress | None = None,
    ) -> None:
        if buffersize is not None and not isinstance(buffersize, int):
            raise TypeError("buffersize must be an integer or None")
        if buffersize is not None and buffersize < 1:
            raise UsageError(f"buffersize must be at least 1, not {buffersize}")
        self._submit: Any = submit  # None once there is no more to submit
        self._calls = zip(*iterables, strict=False)
        length = min(map(_lazy_length, iterables), default=0)
        self._is_finite = length <= _ENDLESS
        self._buffersize = buffersize
        self._least = min(2 * lanes + 2, buffersize or _WINDOW)
        self._most = buffersize or self._least  # until a first result tells how large they are
        self._window: deque[TaskFuture] = deque()
        self._lock = threading.RLock()
        self._error: Exception | None = None  # from the source, for the reader once it gets that far
        self._thread = threading.current_thread()
        self.begun = self.dropped = False
        self.on_exhausted: Callable[[Feed], None] | None = None  # set while its Fleet means to finish it
        self._progress, self._submitted = progress, 0
        if progress:
            progress.start(min(map(_length, iterables), default=0))
        while (len(self._window) < self._least or (length <= _WHOLE and not buffersize)) and self._extend():
            pass
        if self._error is not None:
            if progress:
                progress.close()
            raise self._error

    @property
    def is_exhausted(self) -> bool:
        return self._submit is None

    def _extend(self) -> bool:
        with self._lock:
            if self._submit is None:
                return False
            try:
                if (args := next(self._calls, None)) is not None:
                    self._window.append(future := self._submit(args))
                    if self._progress:
                        self._submitted += 1
                        self._progress.follow(future)
                    return True
                if self._progress:
                    self._progress.set_total(self._submitted)
            except Exception as error:
                self._error = error
                if self.dropped:
                    log.error("a map that nobody reads has stopped", exc_info=error)
            self._exhaust()
            return False

    def _exhaust(self) -> None:
        with self._lock:
            notify, self.on_exhausted, self._submit, self._calls = self.on_exhausted, None, None, zip()
        if notify:
            notify(self)

    def _resize(self, done: TaskFuture) -> None:
        """Choose how many tasks may be under way, from the sizes of the latest result and input."""
        size_bytes = (
            1 + self._window[-1].input_bytes + (done.data.size_bytes if type(done.data) is InStore else 0)
        )
        self._most = self._buffersize or max(self._least, min(_WINDOW, _WINDOW_BYTES // size_bytes))

    def results(self, give_up: float | None) -> Iterator[Any]:
        window, self.begun = self._window, True
        try:
            while window or self._extend():
                # Read far ahead only while the next result is not ready, so that a slow source delays none.
                while len(window) < (self._least if window[0].done() else self._most) and self._extend():
                    pass
                taken = [window[0].result(None if give_up is None else give_up - time.monotonic())]
                if self._submit:
                    self._resize(window[0])
                window.popleft()
                if self._progress:
                    self._progress.reach(self._submitted - len(window))  # the count may lag behind
                yield taken.pop()  # no name holds the value meanwhile
            if self._error is not None:
                raise self._error
        finally:
            self.cancel()

    def cancel(self) -> None:
        self._exhaust()
        while self._window:
            self._window.pop().cancel()
        if self._progress:
            self._progress.close()

    def drop(self) -> None:
        """The caller has dropped the map unread. Submit a window of it now, without waiting for any task."""
        self.dropped = True
        if self.on_exhausted and threading.current_thread() is self._thread and not self._buffersize:
            size_bytes = 0
            while len(self._window) < _WINDOW and size_bytes < _WINDOW_BYTES and self._extend():
                size_bytes += self._window[-1].input_bytes

    def finish(self, may_wait: bool) -> None:
        """At shutdown: submit the rest, unless the caller has begun to read what may be endless."""
        if self.begun and not self._is_finite:
            return
        under_way = deque(self._window)
        while self._extend():
            under_way.append(self._window[-1])
            while may_wait and len(under_way) >= self._most:
                wait([oldest := under_way.popleft()])
                if self._window:
                    self._resize(oldest)
            while self.dropped and len(self._window) > 1:
                self._window.popleft()


class Results(Iterator[Any]):
    """What `map` returns. Unlike a generator, it notices being dropped unread."""

    def __init__(self, feed: Feed, give_up: float | None) -> None:
        self._feed = feed
        self._results: Any = feed.results(give_up)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return next(self._results)

    def close(self) -> None:
        """Cancel the rest."""
        self._results.close()
        self._feed.cancel()

    def __del__(self) -> None:
        if not self._feed.begun:
            self._feed.drop()
