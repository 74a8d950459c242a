"""Placement for plain Ray tasks and actors, which Ray then runs itself."""

import os
import threading
from operator import index
from typing import Any, SupportsIndex

from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from passport.cluster.fleet.threads import log
from passport.cluster.nodes.head import StorePath, start_head
from passport.cluster.nodes.snapshot import Snapshot
from passport.cluster.probing.sweep import probe_nodes
from passport.cluster.runtime.connect import connect
from passport.cluster.runtime.ray_internals import connection
from passport.cluster.runtime.reservations import NODE_ID
from passport.model.classes import find_class, find_dtype
from passport.model.errors import PlacementError, UsageError, unknown
from passport.model.nodes import find_device
from passport.model.units import parse_size
from passport.placement.fit import UNUSABLE
from passport.placement.gang import Gang, bad_device, choose_nodes

_KINDS = ("cpu", "gpu")
_snapshots: dict[tuple[Any, ...], Snapshot] = {}
_lock = threading.Lock()


def _snapshot(store: StorePath, *, fresh: bool = False) -> Snapshot:
    connect()
    key = (connection(), str(store), os.environ.get("PASSPORT_STORE"))
    if key not in _snapshots:
        for old in [old for old in _snapshots if old[0] != key[0]]:
            del _snapshots[old]
        _snapshots[key] = Snapshot(start_head(store))
    _snapshots[key].refresh(now=fresh)
    return _snapshots[key]


def _sweep_if_unmeasured(snapshot: Snapshot, kernel_class: str | None = None) -> None:
    """Once, and only if no live device has a passport; with a class, one that covers it."""
    profiles = [profile for own in snapshot.profiles.values() for profile in own]
    measured = (p.curves(kernel_class) if kernel_class else p.measured_at for p in profiles)
    if profiles and not snapshot.swept and not any(measured):
        snapshot.swept = True
        probe_nodes(snapshot.registry, [node for node in snapshot.nodes.values() if node])
        snapshot.refresh(now=True)


def label_selector(
    kernel_class: str | None = None,
    size: int | str | None = None,
    *,
    nodes: int | None = None,
    device: str = "cpu",
    dtype: str = "float32",
    degraded: bool = True,
    store: StorePath = None,
) -> dict[str, str]:
    """For Ray's `label_selector`: any node, also one that joins later, but those with a quarantined device.

    Ray picks the GPU within a node, so the whole node is ruled out. So is one with a degraded device, since
    a gang waits for its slowest member, unless `degraded` is False.

    With a class, it admits only the `nodes` nodes whose slowest `device` ("cpu" or "gpu") is fastest at it.
    """
    if kernel_class is None:
        if (size, nodes, device, dtype) != (None, None, "cpu", "float32"):
            raise UsageError('ranking nodes needs a class, as in label_selector("dense_linear", nodes=4)')
        return _all_but_bad_nodes(degraded, store)
    entry = find_class(kernel_class)
    if isinstance(nodes, bool) or not isinstance(nodes, SupportsIndex) or index(nodes) < 1:
        raise UsageError(f"nodes= is how many nodes to pick: give a whole number from 1, not {nodes!r}")
    if (kind := str(device).lower()) not in _KINDS:
        raise unknown("kind of device", device, _KINDS)
    size = entry.reference_size if size is None else parse_size(size)
    return _best_nodes(Gang(index(nodes), kind, entry.name, find_dtype(dtype), size, degraded), store)


def _all_but_bad_nodes(degraded: bool, store: StorePath) -> dict[str, str]:
    with _lock:
        profiles = _snapshot(store, fresh=True).profiles
    shunned = [id_ for id_, own in profiles.items() if bad_device(own, degraded)]
    if shunned and len(shunned) == len(profiles):
        log.warning("every live node has a bad device: work with this selector waits until another joins")
    return {NODE_ID: f"!in({','.join(sorted(shunned))})"} if shunned else {}


def _best_nodes(gang: Gang, store: StorePath) -> dict[str, str]:
    with _lock:
        snapshot = _snapshot(store, fresh=True)
        _sweep_if_unmeasured(snapshot, gang.kernel_class)
        # A GPU that cannot be described has no profile, yet Ray would hand it out.
        faults = {
            id_: node.faults[0]
            for id_, node in snapshot.nodes.items()
            if node and node.faults and gang.device_kind == "gpu"
        }
        chosen = choose_nodes(gang, snapshot.profiles, faults)
    return {NODE_ID: f"in({','.join(sorted(chosen))})"}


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
        snapshot = _snapshot(store)
        _sweep_if_unmeasured(snapshot)
        usable = {
            id_: own for id_, own in snapshot.profiles.items() if not any(p.state in UNUSABLE for p in own)
        }
        kind = device.lower()
        if kind not in _KINDS:
            try:
                forced = find_device(device, (profile for own in usable.values() for profile in own))
            except UsageError as error:
                raise PlacementError(str(error)) from None
            usable, kind = {forced.ray_node_id: [forced]}, forced.device_kind
        rates, least_s = {}, {}
        for id_, own in usable.items():
            fit = [p for p in own if p.device_kind == kind and entry.name not in p.wrong_classes]
            if times := [p.latency(entry.name, dtype, size).seconds for p in fit]:
                rates[id_], least_s[id_] = (
                    sum(p.cores / s for p, s in zip(fit, times, strict=True)),
                    min(times),
                )
        if not rates:
            raise PlacementError(f"no live node has a usable {kind.upper()}")
        # Each node's next task would end at its share of work so far, plus its own time for one more.
        loads = snapshot.loads_s.setdefault((entry.name, kind, dtype, size.bit_length()), {})
        floor = min((loads[id_] for id_ in rates if id_ in loads), default=0.0)
        node = min(rates, key=lambda id_: loads.setdefault(id_, floor) + least_s[id_])
        loads[node] += 1 / rates[node]
    # Soft, so that the task survives that node's death; not spilling, or a busy fast node would lose it.
    options: dict[str, Any] = {"scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=True)}
    return options | {"num_gpus": 1} if kind == "gpu" else options
