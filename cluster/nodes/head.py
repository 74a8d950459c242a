"""Starting the registry actor. It runs on the head, so the store's path is the head's."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import ray

from passport.cluster.runtime.connect import live_nodes, require_connection
from passport.cluster.runtime.ray_internals import is_client
from passport.cluster.runtime.remote import Remote
from passport.model.errors import PassportError
from passport.model.settings import setting, store_path

if TYPE_CHECKING:
    from passport.store import Store

type StorePath = str | os.PathLike[str] | Store | None
_HEAD = "passport.cluster.nodes.head_actor:Head"  # by name: importing the store would delay its start
_RESTARTS = 10
_TIDYING_S = 2
_ON_PURPOSE = (1, 3, 4)  # of Ray's reasons for a node's end: shut down, preempted, idle


def head_node() -> dict[str, Any]:
    nodes = list(live_nodes().values())
    return next((node for node in nodes if "node:__internal_head__" in node["Resources"]), nodes[0])


def scaled_down_nodes() -> list[str]:
    require_connection()
    return [
        node["NodeID"] for node in ray.nodes() if not node["Alive"] and node.get("DeathReason") in _ON_PURPOSE
    ]


def path_on_head(store: StorePath, node: dict[str, Any]) -> str | None:
    """The store's path, for an actor on the head. `node` is the head's entry in `ray.nodes()`."""
    path = setting("store", getattr(store, "path", store))
    if not is_client() and node["NodeManagerHostname"] == socket.gethostname() and path:
        path = store_path(path)  # relative to this program's folder, not to the actor's
    return str(path) if path else None


def start_head(store: StorePath) -> Remote:
    """If the actor dies, Ray restarts it and repeats the calls under way. Each is safe to repeat."""
    node = head_node()
    retries: dict[str, Any] = {"max_restarts": _RESTARTS, "max_task_retries": _RESTARTS}
    return Remote(_HEAD, path_on_head(store, node), where=node["NodeID"], **retries)


def stop_head(actor: Remote) -> None:
    """Let the actor clean up first. Killing it would leave its local copies of an S3 store behind."""
    try:
        with suppress(PassportError):
            actor.ask("tidy", timeout_s=_TIDYING_S)
    finally:
        actor.kill()


@contextmanager
def head(store: StorePath) -> Iterator[Remote]:
    actor = start_head(store)
    try:
        yield actor
    finally:
        stop_head(actor)
