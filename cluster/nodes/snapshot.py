"""The live nodes and their passports, for callers that have no Fleet to follow them."""

import time
from dataclasses import dataclass, field
from typing import Any

from passport.cluster.nodes.describe import offers_devices
from passport.cluster.nodes.inspector import ask_nodes
from passport.cluster.nodes.profiles import live_profiles, load_profiles
from passport.cluster.runtime.connect import live_nodes
from passport.cluster.runtime.remote import Remote
from passport.cost import Profile
from passport.model.nodes import Node, name_apart

_FRESH_S = 2.0
_DESCRIBE_S = 20


@dataclass
class Snapshot:
    registry: Remote
    nodes: dict[str, Node | None] = field(default_factory=dict)  # None: it would not describe itself
    profiles: dict[str, list[Profile]] = field(default_factory=dict)  # by node
    version: Any = None
    swept: bool = False
    read_at: float = -_FRESH_S
    met_at: float = 0.0
    patience_s: float = _DESCRIBE_S  # until a node that did not describe itself is asked again
    loads_s: dict[Any, dict[str, float]] = field(default_factory=dict)

    def refresh(self, *, now: bool = False) -> None:
        if not now and time.monotonic() - self.read_at < _FRESH_S:
            return
        alive = {id_: node for id_, node in live_nodes().items() if offers_devices(node)}
        version = (self.registry.ask("read", "version", []), sorted(alive))
        asks_again = None in self.nodes.values() and time.monotonic() > self.met_at + self.patience_s
        if version != self.version or asks_again:
            if asks_again:
                self.nodes = {id_: node for id_, node in self.nodes.items() if node}
                self.patience_s *= 2  # a node that hangs costs the caller each time
            self.nodes = {id_: node for id_, node in self.nodes.items() if id_ in alive}
            self._meet({id_: node for id_, node in alive.items() if id_ not in self.nodes})
            nodes = [node for node in self.nodes.values() if node]
            stored = load_profiles(self.registry)
            self.profiles = {node.ray_node_id: live_profiles(node, stored) for node in nodes}
            self.version = version
        self.read_at = time.monotonic()

    def _meet(self, ray_nodes: dict[str, dict[str, Any]]) -> None:
        answers, errors = ask_nodes(
            "describe", {id_: (node,) for id_, node in ray_nodes.items()}, _DESCRIBE_S
        )
        described = [node for node, _ in answers.values()]
        self.nodes |= dict.fromkeys(errors)
        self.met_at = time.monotonic() if errors else self.met_at
        self.nodes |= {
            node.ray_node_id: node for node in name_apart(described, filter(None, self.nodes.values()))
        }
