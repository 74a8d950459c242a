"""What Ray has free, and who waits for what. Read on the head, so that it also serves a `ray://` client."""

from functools import lru_cache
from typing import Any, NamedTuple

import ray
from ray.util.placement_group import PlacementGroup

from passport.cluster.runtime import ray_internals
from passport.cluster.runtime.reservations import NODE_ID
from passport.model.nodes import Node

WISH_PREFIX = "passport-wish-"  # reservations that only show a backlog to the autoscaler
_IN = 1  # the number of Ray's label operator "in"


class Demand(NamedTuple):
    resources: dict[str, float]
    count: int  # type: ignore[assignment]
    nodes: tuple[str, ...]  # empty: any
    reservation: str | None


class ClusterState(NamedTuple):
    available: dict[str, dict[str, float]]  # by node
    demands: list[Demand]
    draining: frozenset[str]


def idle_devices(node: Node, free: dict[str, float]) -> list[str]:
    """Devices that may be idle. Ray tells only how many GPUs are free, so one free GPU lists them all."""
    return [d.device_id for d in node.devices if free.get(d.device_kind.upper(), 0) >= (d.cores or 1)]


def read_state() -> ClusterState:
    state = ray_internals.resource_state()
    demands = [
        _demand(entry.request, entry.count, None)
        for entry in state.pending_resource_requests
        # A request inside a reservation needs no further resources.
        if not any("_group_" in name for name in entry.request.resources_bundle)
    ]
    for gang in state.pending_gang_resource_requests:
        if not _is_wish(owner := gang.details.partition(":")[0]):
            requests = gang.bundle_selectors[0].resource_requests if gang.bundle_selectors else gang.requests
            demands += [_demand(request, 1, owner) for request in requests]
    available = {
        node.node_id.hex(): {
            name: amount for name, amount in node.available_resources.items() if "_group_" not in name
        }
        for node in state.node_states
    }
    return ClusterState(available, demands, ray_internals.draining_nodes())


@lru_cache(4096)
def _is_wish(reservation_id: str) -> bool:
    table = ray.util.placement_group_table(PlacementGroup(ray.PlacementGroupID.from_hex(reservation_id)))
    return table["name"].startswith(WISH_PREFIX)


def _demand(request: Any, count: int, reservation: str | None) -> Demand:
    constraints = (c for selector in request.label_selectors for c in selector.label_constraints)
    nodes = tuple(
        v for c in constraints if c.label_key == NODE_ID and c.operator == _IN for v in c.label_values
    )
    return Demand(dict(request.resources_bundle), count, nodes, reservation)
