"""Devices that lack a passport, or seem slow, get work all the same. They are probed when they are idle."""

import math
import threading
from collections.abc import Collection

from passport.cluster.fleet.admission import Admission
from passport.model.nodes import Node

_QUIET_S = 3.0  # idle time before a probe, as a pause may be brief. It doubles if a task interrupts one
Devices = frozenset[str]  # of one node, to be probed together


class IdleProbing:
    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._lock = threading.Lock()  # the dispatcher tells of use, and the membership thread probes
        self._waiting: dict[Devices, Node] = {}
        self._used_at: dict[Devices, float] = {}
        self._probed: dict[Devices, Node] = {}
        self._stop = threading.Event()  # of the latest probe
        self._quiet_s = _QUIET_S

    def add(self, node: Node, device_ids: Collection[str]) -> None:
        with self._lock:
            self._waiting[frozenset(device_ids)] = node

    def note_use(self, device_ids: Collection[str], taken: Collection[str], now: float) -> None:
        """These devices have lanes, or wait for them. Ray has given out those `taken`, perhaps to a probe."""
        used = {*device_ids, *taken}
        with self._lock:
            if self._admission.is_probing and not all(ids.isdisjoint(device_ids) for ids in self._probed):
                self._stop.set()
                self._waiting, self._probed = self._waiting | self._probed, {}
                self._quiet_s *= 2
            self._used_at = {
                ids: self._used_at.get(ids, now) if ids.isdisjoint(used) else now for ids in self._waiting
            }

    def probe_idle(self, node_ids: Collection[str], now: float) -> None:
        """`node_ids` are those that are alive."""
        with self._lock:
            if self._admission.is_probing:
                return
            self._waiting = {ids: node for ids, node in self._waiting.items() if node.ray_node_id in node_ids}
            idle = [ids for ids in self._waiting if now - self._used_at.get(ids, now) > self._quiet_s]
            self._probed = {ids: self._waiting.pop(ids) for ids in idle}
            if idle:
                self._stop = threading.Event()
                nodes = {node.ray_node_id: node for node in self._probed.values()}
                self._admission.begin(list(nodes.values()), frozenset().union(*idle), self._stop)

    def stop(self) -> None:
        with self._lock:
            self._quiet_s = math.inf
            self._stop.set()
