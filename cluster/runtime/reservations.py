"""Holding resources in Ray, apart from any process."""

import contextlib
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from passport.cluster.runtime.connect import require_connection

NODE_ID = "ray.io/node-id"
_GRANTING_S = {"QUEUED": 0.5, "PREPARED": 5.0}  # longest wait in each state: a node may be frozen


def reserve(resources: dict[str, float], node_id: str | None = None, name: str = "") -> PlacementGroup:
    """Ask Ray for resources. Unlike an actor's own, they are granted and given back in milliseconds."""
    require_connection()
    selector: Any = [{NODE_ID: node_id}] if node_id else None
    return ray.util.placement_group([resources], name=name, bundle_label_selector=selector)


def is_granted(reservation: PlacementGroup, wait_s: float) -> bool:
    """Wait `wait_s` for others to free the resources, and longer if Ray is still granting them."""
    if reservation.wait(wait_s):
        return True
    _await_rest([reservation])
    return ray.util.placement_group_table(reservation)["state"] == "CREATED"


def ask_gpu_token(reservation: PlacementGroup) -> Any:
    """An ObjectRef of Ray's id for the reserved GPU. Ray tells that only to a task in the reservation."""
    strategy = PlacementGroupSchedulingStrategy(reservation)
    options: dict[str, Any] = {"num_cpus": 0, "num_gpus": 1, "max_calls": 0, "scheduling_strategy": strategy}
    require_connection()
    return ray.remote(**options)(lambda: str(ray.get_gpu_ids()[0])).remote()


def release(*reservations: PlacementGroup) -> None:
    if ray.is_initialized():
        with contextlib.suppress(Exception):
            _await_rest(reservations)
        for reservation in reservations:
            with contextlib.suppress(Exception):
                require_connection()
                ray.util.remove_placement_group(reservation)


def _await_rest(reservations: Sequence[PlacementGroup]) -> None:
    """Wait until none is being granted. If one is removed then, Ray can lose its resources for good."""
    began, before = time.monotonic(), None
    while True:
        require_connection()
        tables = map(ray.util.placement_group_table, reservations)
        pending = [
            (t["state"], t["stats"]["scheduling_state"], t["stats"]["scheduling_attempt"])
            for t in tables
            if t["state"] not in ("CREATED", "REMOVED")
        ]
        patience_s = max((_GRANTING_S.get(word, 0) for each in pending for word in each[:2]), default=0)
        waited_s = time.monotonic() - began
        if not pending or (pending == before and waited_s > patience_s) or waited_s > _GRANTING_S["PREPARED"]:
            return
        before = pending
        time.sleep(0.01)


@contextlib.contextmanager
def reserved(resources: dict[str, float], node_id: str, name: str) -> Iterator[PlacementGroup]:
    reservation = reserve(resources, node_id, name)
    try:
        yield reservation
    finally:
        release(reservation)


def release_named(names: Iterable[str]) -> None:
    """Release those of these reservations that exist. A reservation outlives the actor that made it."""
    for name in names:
        with contextlib.suppress(Exception):
            require_connection()
            release(ray.util.get_placement_group(name))
