"""Nodes without passports get work at once, and are probed when the Fleet has no use for them."""

import threading
from collections.abc import Collection

from passport.cluster.fleet.admission import Admission
from passport.model.nodes import Node

_QUIET_S = 3.0  # a program may only be between two steps. It doubles whenever a task interrupts a probe


class IdleProbing:
    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._lock = threading.Lock()  # the dispatcher tells of use, and the membership thread probes
        self._waiting: dict[str, Node] = {}
        self._used_at: dict[str, float] = {}
        self._probed: dict[str, Node] = {}
        self._stop = threading.Event()  # of the latest probe
        self._quiet_s = _QUIET_S

    def add(self, node: Node, now: float) -> None:
        with self._lock:
            self._waiting[node.ray_node_id], self._used_at[node.ray_node_id] = node, now

    def note_use(self, node_ids: Collection[str], now: float) -> None:
        """These nodes have lanes, or wait for them."""
        with self._lock:
            if self._admission.is_probing and any(id_ in node_ids for id_ in self._probed):
                self._stop.set()
                self._waiting, self._probed, self._quiet_s = (
                    self._waiting | self._probed,
                    {},
                    2 * self._quiet_s,
                )
            self._used_at = {
                id_: now if id_ in node_ids else self._used_at.get(id_, now) for id_ in self._waiting
            }

    def probe_idle(self, alive: Collection[str], now: float) -> None:
        with self._lock:
            if self._admission.is_probing or self._quiet_s == float("inf"):
                return
            self._waiting = {id_: node for id_, node in self._waiting.items() if id_ in alive}
            idle = [id_ for id_ in self._waiting if now - self._used_at[id_] > self._quiet_s]
            self._probed = {id_: self._waiting.pop(id_) for id_ in idle}
            if idle:
                self._stop = threading.Event()
                self._admission.begin(list(self._probed.values()), self._stop)

    def stop(self) -> None:
        with self._lock:
            self._quiet_s = float("inf")
            self._stop.set()
