"""At shutdown, making sure of the results that the caller holds and has not read.

Every future is done by then, so this must neither hold the caller up for ever nor cost it a result.
"""

import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from typing import Any

from passport.cluster.fleet.dispatches import Dispatches
from passport.cluster.fleet.graph_driver import GraphDriver
from passport.cluster.fleet.inspectors import Inspectors
from passport.cluster.fleet.threads import Post, log, when_ready
from passport.cluster.nodes.demand import ClusterState
from passport.cluster.runtime.remote import Remote
from passport.placement import graph_messages as g
from passport.placement.graph import Graph

PATIENCE_S = 30  # for a node's answer, and for a lane


@dataclass
class UnreadResults:
    _graph: Graph
    _driver: GraphDriver
    _dispatches: Dispatches
    _inspectors: Inspectors
    _registry: Remote
    _post: Post
    _on_state: Callable[[ClusterState], None]
    _awaited: dict[str | None, float] = field(default_factory=dict)  # until when. By node; None for Ray
    _stalled_at: float | None = None

    def secure(self) -> bool:
        """Have the lost ones made again. False while a node that holds some has yet to show that it lives."""
        values = self._driver.futures.unread()
        self._driver.report(g.LastChance(values))
        # A node's death takes seconds to be noticed, and a drain up to one.
        nodes = {value.host.node_id for value in values if value.host and not value.host.lost}
        if not nodes:
            return True
        now = time.monotonic()
        for key in {None, *nodes} - self._awaited.keys():
            self._awaited[key] = now + PATIENCE_S
            asked = (
                self._inspectors.get(key).send("pulse", ()) if key else self._registry.send("cluster_state")
            )
            when_ready(asked, self._post, self._answered, key)
        return all(self._awaited[key] <= now for key in (None, *nodes))

    def _answered(self, node_id: str | None, answer: Any) -> None:
        self._awaited[node_id] = 0
        if isinstance(answer, ClusterState):
            self._on_state(answer)
        elif node_id and isinstance(answer, BaseException):
            self._driver.report(g.NodeLost(node_id, False))

    def limit_remakes(self, now: float, cancelling: bool) -> None:
        """While the Fleet closes: give up making lost results again, if cancelled or no lane takes them."""
        if self._driver.futures.has_unsettled:
            return
        self._driver.futures.keep_refs()
        if self._stalled_at is None or self._dispatches.count or not self._graph.open_tasks:
            self._stalled_at = now
        if is_late := now - self._stalled_at > PATIENCE_S:
            log.warning("lost results are not made again: no device took the work within %g s", PATIENCE_S)
        if cancelling or is_late:
            waiting = [task for task in self._graph.open_tasks if task not in self._dispatches.places]
            self._driver.fail(waiting, CancelledError())
