"""`Fleet.map`: results in order, with a bounded number of tasks and bytes under way."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from itertools import islice
from typing import Any

from passport.cluster.fleet.future import TaskFuture
from passport.model.errors import UsageError

_WHOLE = 100_000  # a collection up to this long is submitted at once, as by any Executor
_WINDOW, _WINDOW_BYTES = 2048, 2**30


def stream(
    submit: Callable[[tuple[Any, ...]], TaskFuture],
    iterables: tuple[Iterable[Any], ...],
    timeout_s: float | None,
    buffersize: int | None,
    lanes: int,
) -> Iterator[Any]:
    if buffersize is not None and buffersize < 1:
        raise UsageError(f"buffersize must be at least 1, not {buffersize}")
    give_up = None if timeout_s is None else time.monotonic() + timeout_s
    calls = zip(*iterables, strict=False)
    whole = buffersize is None and any(isinstance(each, Sized) and len(each) <= _WHOLE for each in iterables)
    least = min(2 * lanes + 2, buffersize or _WINDOW)
    window = deque(map(submit, calls if whole else islice(calls, least)))

    def extend() -> bool:
        args = next(calls, None)
        if args is not None:
            window.append(submit(args))
        return args is not None

    def results() -> Iterator[Any]:
        most = buffersize or least  # until a first result tells how large they are
        try:
            while window:
                # Far ahead only while the next result is not there, so that a slow source delays none.
                while len(window) < (least if window[0].done() else most) and extend():
                    pass
                value = window[0].result(None if give_up is None else give_up - time.monotonic())
                most = buffersize or max(
                    least, min(_WINDOW, _WINDOW_BYTES // _size_bytes(window[0], window[-1]))
                )
                window.popleft()
                yield value
                if not window:
                    extend()
        finally:
            for future in window:
                future.cancel()

    return results()


def _size_bytes(oldest: TaskFuture, newest: TaskFuture) -> int:
    """What one task holds in the object store, going by the latest result and the latest input."""
    facts = oldest.datum.facts
    return 1 + (facts.size_bytes if facts else 0) + newest.input_bytes
