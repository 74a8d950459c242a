"""The progress of a `map` or `map_batches` on stderr: a bar on a screen, a line now and then in a log."""

import contextlib
import math
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache
from typing import Any

from passport.cluster.fleet.future import TaskFuture

_DRAW_S = 0.2
_LOG_S = 10.0


class Progress:
    """Any thread may count. A thread of its own draws, so a slow stderr holds up no task."""

    def __init__(self, function: str, unit: str, is_open: Callable[[], bool]) -> None:
        """`is_open` says whether the Fleet still runs."""
        self._name, self._unit = function.rpartition(".")[2], f" {unit}s"
        self._is_open = is_open
        self._counted = self._reached = 0
        self._total: float = math.inf
        self._is_total_final = False
        self._closed = threading.Event()
        # Both are reentrant, since a dropped map submits or closes from within any allocation.
        self._counting, self._drawing = threading.RLock(), threading.RLock()

    def start(self, total: float) -> None:
        """`total` is an upper limit, which may be infinite."""
        self._total, self._stream, self._began = total, sys.stderr, time.monotonic()
        self._logged: tuple[float, Any] = -math.inf, None  # when, and what
        self._bar, bar_class = None, _bar_class()
        with _ignoring_broken_stream():
            if _is_screen(self._stream):
                self._bar = bar_class(
                    desc=self._name,
                    total=total,
                    unit=self._unit,
                    file=self._stream,
                    dynamic_ncols=self._stream.isatty(),
                )
        threading.Thread(target=self._keep_drawing, name="passport-progress", daemon=True).start()

    def set_total(self, total: int) -> None:
        self._total, self._is_total_final = total, True
        if self._counted >= total:
            self.close()

    def count(self, done: int) -> None:
        with self._counting:
            self._counted += done

    def follow(self, future: TaskFuture) -> None:
        """Count it once it is done. The dispatcher does that itself: the callbacks' thread is too slow."""
        Future.add_done_callback(future, self._count_future)

    def _count_future(self, future: Any) -> None:
        self.count(not future.cancelled())
        if self._is_total_final and self._counted >= self._total:
            future.owner.call_back(lambda _: self.close(), None, False)  # shutdown waits for that thread

    def reach(self, done: int) -> None:
        """At least so many are done, whatever has been counted."""
        self._reached = done

    def close(self) -> None:
        with self._drawing:
            if not self._closed.is_set():
                self._closed.set()
                self._draw(is_last=True)

    def _keep_drawing(self) -> None:
        while not self._closed.wait(_DRAW_S) and self._is_open():
            with self._drawing:
                if not self._closed.is_set():
                    self._draw(is_last=False)
        self.close()

    def _draw(self, is_last: bool) -> None:
        done, now = max(self._counted, self._reached), time.monotonic()
        total = None if math.isinf(self._total) else int(self._total)
        with _ignoring_broken_stream():
            if (bar := self._bar) is not None:
                bar.n, bar.total = done, total
                (bar.close if is_last else bar.refresh)()
            elif (done, total) != self._logged[1] and (is_last or now - self._logged[0] >= _LOG_S):
                self._logged = now, (done, total)
                line = _bar_class().format_meter(
                    done, total, now - self._began, 0, self._name, unit=self._unit
                )
                self._stream.write(line + "\n")
                self._stream.flush()


def _ignoring_broken_stream() -> contextlib.suppress:
    """stderr may be closed, or None."""
    return contextlib.suppress(OSError, ValueError, AttributeError)


def _is_screen(stream: Any) -> bool:
    """A notebook's stream is no terminal, but it too can write over a line."""
    return stream.isatty() or type(stream).__module__.startswith("ipykernel.")


@cache
def _bar_class() -> Any:
    from tqdm import tqdm

    # tqdm's own lock would start a helper process of multiprocessing, and its monitor a lasting thread.
    return type("Bar", (tqdm,), {"monitor_interval": 0, "_lock": threading.RLock()})
