"""Nodes that offer no CPU or GPU, such as many heads. No task runs there, but data lies there."""

from collections.abc import Iterable
from typing import Any

from passport.cluster.nodes.describe import offers_devices
from passport.cluster.runtime.connect import live_nodes
from passport.model.nodes import Node, name_apart

DESCRIBE_S = 10


def deviceless_nodes() -> dict[str, dict[str, Any]]:
    """Their entries in `ray.nodes()`, by id."""
    return {id_: node for id_, node in live_nodes().items() if not offers_devices(node)}


def name_deviceless(nodes: Iterable[Node], beside: Iterable[Node]) -> list[Node]:
    """Name these nodes so that none clashes with a node that has devices.

    `beside` gives the names of such nodes. Any that is not in it is assumed to use its host name.
    """
    others = {
        id_: Node(name=node["NodeManagerHostname"], ray_node_id=id_, devices=())
        for id_, node in live_nodes().items()
        if offers_devices(node)
    }
    return name_apart(nodes, (others | {node.ray_node_id: node for node in beside}).values())
