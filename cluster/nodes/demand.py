"""What Ray has free, and who waits for what. Read on the head, so that it also serves a `ray://` client."""

from typing import Any, NamedTuple

from ray.autoscaler.v2.sdk import get_cluster_resource_state
from ray.experimental.internal_kv import internal_kv_get_gcs_client

from passport.cluster.runtime.remote import NODE_ID

WISH_PREFIX = "passport-wish-"  # reservations that only show a backlog to the autoscaler
_IN = 1  # of Ray's label operators


class Demand(NamedTuple):
    resources: dict[str, float]
    count: int  # type: ignore[assignment]
    nodes: tuple[str, ...]  # empty: any
    reservation: str | None


class ClusterState(NamedTuple):
    available: dict[str, dict[str, float]]  # by node
    demands: list[Demand]


def read_state() -> ClusterState:
    state = get_cluster_resource_state(internal_kv_get_gcs_client())
    groups = state.placement_group_load.placement_group_data
    wishes = {group.placement_group_id.hex() for group in groups if group.name.startswith(WISH_PREFIX)}
    demands = [_demand(entry.request, entry.count, None) for entry in state.pending_resource_requests]
    for gang in state.pending_gang_resource_requests:
        if (owner := gang.details.partition(":")[0]) not in wishes:
            requests = gang.bundle_selectors[0].resource_requests if gang.bundle_selectors else gang.requests
            demands += [_demand(request, 1, owner) for request in requests]
    available = {
        node.node_id.hex(): {
            name: amount for name, amount in node.available_resources.items() if "_group_" not in name
        }
        for node in state.node_states
    }
    return ClusterState(available, demands)


def _demand(request: Any, count: int, reservation: str | None) -> Demand:
    constraints = (c for selector in request.label_selectors for c in selector.label_constraints)
    nodes = tuple(
        v for c in constraints if c.label_key == NODE_ID and c.operator == _IN for v in c.label_values
    )
    return Demand(dict(request.resources_bundle), count, nodes, reservation)
