"""Placement for plain Ray tasks and actors, which Ray then runs itself."""

import os
import threading
import time
from dataclasses import dataclass, field
from typing import Any

from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from passport.cluster.connect import connect, connection, live_nodes
from passport.cluster.describe import offers_devices
from passport.cluster.head import StorePath, start_head
from passport.cluster.profiles import live_profiles, load_profiles
from passport.cluster.remote import Remote, fetch
from passport.cluster.scout import Scout
from passport.cluster.sweep import probe_nodes
from passport.cost import Profile
from passport.model.classes import find_class, find_dtype
from passport.model.errors import ClusterError, PlacementError, UsageError
from passport.model.nodes import Node, find_device, name_apart
from passport.model.units import parse_size
from passport.placement.fit import UNUSABLE

_FRESH_S = 2.0
_DESCRIBE_S = 20


@dataclass
class _Picture:
    """The live nodes and their passports, as of a moment ago."""

    registry: Remote
    nodes: dict[str, Node | None] = field(default_factory=dict)  # None: it would not describe itself
    profiles: dict[str, list[Profile]] = field(default_factory=dict)  # by node
    version: Any = None
    read_at: float = -_FRESH_S
    loads_s: dict[Any, dict[str, float]] = field(default_factory=dict)

    def refresh(self) -> None:
        if time.monotonic() - self.read_at < _FRESH_S:
            return
        alive = {id_: node for id_, node in live_nodes().items() if offers_devices(node)}
        version = (self.registry.ask("read", "version", []), sorted(alive))
        if version != self.version:
            self.nodes = {id_: node for id_, node in self.nodes.items() if id_ in alive}
            self._meet({id_: node for id_, node in alive.items() if id_ not in self.nodes})
            nodes = [node for node in self.nodes.values() if node]
            stored = load_profiles(self.registry)
            if nodes and not any(device.device_id in stored for node in nodes for device in node.devices):
                probe_nodes(self.registry, nodes)
                stored = load_profiles(self.registry)
            self.profiles = {node.ray_node_id: live_profiles(node, stored) for node in nodes}
            self.version = version
        self.read_at = time.monotonic()

    def _meet(self, ray_nodes: dict[str, dict[str, Any]]) -> None:
        scouts = {id_: Remote(Scout, where=id_) for id_ in ray_nodes}
        asked = {id_: scout.send("describe", ray_nodes[id_]) for id_, scout in scouts.items()}
        give_up, described = time.monotonic() + _DESCRIBE_S, []
        for id_, answer in asked.items():
            try:
                described.append(fetch(answer, give_up - time.monotonic())[0])
            except ClusterError:
                self.nodes[id_] = None
            scouts[id_].kill()
        self.nodes |= {
            node.ray_node_id: node for node in name_apart(described, filter(None, self.nodes.values()))
        }


_pictures: dict[tuple[Any, ...], _Picture] = {}
_lock = threading.Lock()


def _picture(store: StorePath) -> _Picture:
    connect()
    key = (connection(), str(store), os.environ.get("PASSPORT_STORE"))
    if key not in _pictures:
        for old in [old for old in _pictures if old[0] != key[0]]:
            del _pictures[old]
        _pictures[key] = _Picture(start_head(store))
    _pictures[key].refresh()
    return _pictures[key]


def ray_options(
    kernel_class: str,
    size: int | str | None = None,
    *,
    device: str = "cpu",
    dtype: str = "float32",
    store: StorePath = None,
) -> dict[str, Any]:
    """Options for `.options(**...)` of a Ray task or actor: the node that suits this work.

    Successive calls spread over the nodes in proportion to their speed, the fastest first. `device` is
    "cpu", "gpu" (which also asks Ray for one), or a device's id.
    """
    entry, dtype = find_class(kernel_class), find_dtype(dtype)
    size = entry.reference_size if size is None else parse_size(size)
    with _lock:
        picture = _picture(store)
        usable = {
            id_: own for id_, own in picture.profiles.items() if not any(p.state in UNUSABLE for p in own)
        }
        kind = device.lower()
        if kind not in ("cpu", "gpu"):
            try:
                forced = find_device(device, (profile for own in usable.values() for profile in own))
            except UsageError as error:
                raise PlacementError(str(error)) from None
            usable, kind = {forced.ray_node_id: [forced]}, forced.device_kind
        rates, least_s = {}, {}
        for id_, own in usable.items():
            fit = [p for p in own if p.device_kind == kind and entry.name not in p.wrong_classes]
            if times := [p.latency(entry.name, dtype, size).seconds * p.slowdown for p in fit]:
                rates[id_], least_s[id_] = (
                    sum(p.cores / s for p, s in zip(fit, times, strict=True)),
                    min(times),
                )
        if not rates:
            raise PlacementError(f"no live node has a usable {kind.upper()}")
        # Each node's next task would end at its share of work so far, plus its own time for one more.
        loads = picture.loads_s.setdefault((entry.name, kind, dtype, size.bit_length()), {})
        floor = min((loads[id_] for id_ in rates if id_ in loads), default=0.0)
        node = min(rates, key=lambda id_: loads.setdefault(id_, floor) + least_s[id_])
        loads[node] += 1 / rates[node]
    # Soft, so that the task survives that node's death; not spilling, or a busy fast node would lose it.
    options: dict[str, Any] = {"scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=True)}
    return options | {"num_gpus": 1} if kind == "gpu" else options
