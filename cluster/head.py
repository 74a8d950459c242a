"""The registry actor. It runs on the head, so the store's path is the head's."""

import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from passport.cluster.connect import is_client, live_nodes
from passport.cluster.demand import ClusterState, read_state
from passport.cluster.remote import Remote
from passport.model.records import Passport, Sweep, Trouble
from passport.model.settings import store_path
from passport.registry import Registry, passports
from passport.store import Store

StorePath = str | os.PathLike[str] | Store | None


class Head:
    def __init__(self, path: str | None) -> None:
        self._registry = Registry(Store(path))

    def location(self) -> tuple[str, str]:
        return socket.gethostname(), self._registry.store.path

    def open(self, panel: str, whole_cluster: bool) -> Sweep:
        return self._registry.open(panel, whole_cluster=whole_cluster)

    def push(self, passport: Passport) -> None:
        self._registry.push(passport)

    def close(self, sweep_id: str, troubles: tuple[Trouble, ...], finished: bool) -> Sweep:
        return self._registry.close(sweep_id, troubles, finished=finished)

    def known_node(self, ray_node_id: str) -> Any:
        return passports.last_description(self._registry.store, ray_node_id)

    def record_runs(self, rows: list[dict[str, Any]]) -> None:
        self._registry.record_runs(rows)

    def cluster_state(self) -> ClusterState:
        return read_state()

    def read(self, method: str, arguments: Sequence[Any]) -> Any:
        """Any of the Store's reading methods."""
        return getattr(self._registry.store, method)(*arguments)


def head_node() -> dict[str, Any]:
    nodes = list(live_nodes().values())
    return next((node for node in nodes if "node:__internal_head__" in node["Resources"]), nodes[0])


def start_head(store: StorePath) -> Remote:
    node = head_node()
    path = store.path if isinstance(store, Store) else store or os.environ.get("PASSPORT_STORE")
    if not is_client() and node["NodeManagerHostname"] == socket.gethostname() and path:
        path = store_path(path)  # relative to this program's folder, not to the actor's
    return Remote(Head, str(path) if path else None, where=node["NodeID"])


@contextmanager
def head(store: StorePath) -> Iterator[Remote]:
    actor = start_head(store)
    try:
        yield actor
    finally:
        actor.kill()
