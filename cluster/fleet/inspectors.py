"""A Fleet's inspectors: the actors that describe a node and report that it is alive.

A node has one only while it is needed, since the autoscaler never removes a node that has an actor.
"""

import itertools
import secrets
import threading
import time

from passport.cluster.nodes.inspector import Inspector
from passport.cluster.runtime.remote import Remote
from passport.model.errors import ClusterError

_UNUSED_S = 4


class Inspectors:
    """Any thread may use it."""

    def __init__(self) -> None:
        self._prefix, self._numbers = f"passport-{secrets.token_hex(8)}", itertools.count()
        self._lock = threading.Lock()
        self._live: dict[str, tuple[Remote, float]] = {}  # by node, with when it was last wanted
        self._closed = False

    def name_prefix(self, node_id: str) -> str:
        """A later inspector of that node has a greater name."""
        return f"{self._prefix}-{node_id}-"

    def get(self, node_id: str) -> Remote:
        with self._lock:
            if self._closed:
                raise ClusterError("the Fleet has been shut down")
            if node_id in self._live:
                inspector = self._live[node_id][0]
            else:
                name = f"{self.name_prefix(node_id)}{next(self._numbers):09}"
                inspector = Remote(Inspector, where=node_id, max_concurrency=8, name=name)
            self._live[node_id] = inspector, time.monotonic()
            return inspector

    def end(self, node_id: str) -> None:
        with self._lock:
            entry = self._live.pop(node_id, None)
        if entry:
            entry[0].kill()

    def end_unused(self) -> None:
        with self._lock:
            since = time.monotonic() - _UNUSED_S
            unused = [self._live.pop(id_)[0] for id_, (_, at) in list(self._live.items()) if at < since]
        for inspector in unused:
            inspector.kill()

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for node_id in list(self._live):
            self.end(node_id)
