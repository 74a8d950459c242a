"""Waiting for a Fleet's threads to end, without waiting for ever on a cluster that has stopped answering."""

import threading
import time

from passport.cluster.fleet.dispatcher import Dispatcher
from passport.cluster.runtime.connect import knock
from passport.model.errors import ClusterError

_GLANCE_S = 2
_SILENT_S = 12
_TIDYING_S = 90


def join(dispatcher: Dispatcher, head: str | None) -> None:
    """`head` is its address, if this program reaches it directly."""
    try:
        _join(dispatcher.thread, dispatcher, head, None)
        tidy_by = time.monotonic() + _TIDYING_S
        for thread in (dispatcher.parts.janitor.thread, dispatcher.parts.helper.thread):
            _join(thread, dispatcher, head, tidy_by)
        for worker in dispatcher.callbacks:
            _join(worker.thread, dispatcher, None, None)
    except KeyboardInterrupt:
        dispatcher.post(dispatcher.abort)
        dispatcher.stopped.wait(5)
        raise


def _join(thread: threading.Thread, dispatcher: Dispatcher, head: str | None, give_up: float | None) -> None:
    heard_at = time.monotonic()
    while thread is not threading.current_thread():
        thread.join(_GLANCE_S)
        if not thread.is_alive():
            return
        silence = head and knock(head)
        if not silence:
            heard_at = time.monotonic()
        elif time.monotonic() - heard_at > _SILENT_S:
            error = ClusterError(
                f"the Fleet could not be closed: its head at {head} does not answer ({silence})"
            )
            dispatcher.post(dispatcher.abort, error)
            dispatcher.stopped.wait(1)
            raise error
        if give_up is not None and time.monotonic() > give_up:
            raise ClusterError(f"the Fleet could not give its resources back within {_TIDYING_S} s")
