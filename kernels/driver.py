"""Deadlines for calls into a GPU's driver. When a card hangs, they never return and cannot be interrupted."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

from passport.model.errors import PassportError

PATIENCE_S = 15.0
_HANG = "the NVIDIA driver gave no answer"  # the store knows a hang by these words


# By subject, the last call that missed its deadline. Until it returns, a new call would hang a thread too.
_overdue: dict[str, Future[Any]] = {}


class DriverHangError(PassportError):
    """A call into the driver missed its deadline."""


def is_hang(reason: str) -> bool:
    return _HANG in reason


class DriverCall[T]:
    """Starts at once, in a thread that does not keep the program from ending."""

    def __init__(self, subject: str, function: Callable[[], T], patience_s: float | None = None) -> None:
        """`subject` names what is asked about, for the error."""
        self._subject = subject
        self._patience_s = patience_s or PATIENCE_S
        self._give_up = time.monotonic() + self._patience_s
        self._answer: Future[T] | None = None
        if subject not in _overdue or _overdue[subject].done():
            self._answer = Future()
            threading.Thread(
                target=_fulfil, args=(self._answer, function), name="passport-driver", daemon=True
            ).start()

    def result(self) -> T:
        if self._answer:
            if wait([self._answer], max(self._give_up - time.monotonic(), 0)).done:
                return self._answer.result()
            _overdue[self._subject] = self._answer
        raise DriverHangError(f"{_HANG} about {self._subject} in {self._patience_s:g} s")


def _fulfil[T](answer: Future[T], function: Callable[[], T]) -> None:
    try:
        answer.set_result(function())
    except Exception as error:
        answer.set_exception(error)
