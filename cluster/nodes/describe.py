"""What a node can say of itself without touching a device."""

from importlib.util import find_spec
from typing import Any

from passport.kernels import gpus, host
from passport.model.nodes import Node


def offers_devices(ray_node: dict[str, Any]) -> bool:
    return any(ray_node["Resources"].get(name) for name in ("CPU", "GPU"))


def describe_with_cupy(ray_node: dict[str, Any]) -> tuple[Node, bool]:
    """The node, and whether it has CuPy."""
    return describe(ray_node), find_spec("cupy") is not None


def describe(ray_node: dict[str, Any]) -> Node:
    """Runs on the node. `ray_node` is its entry in `ray.nodes()`."""
    name, resources = host.node_name(), ray_node["Resources"]
    devices = [host.describe_cpu(name, resources["CPU"])] if resources.get("CPU") else []
    tokens, faults = {}, list[str]()
    if count := int(resources.get("GPU", 0)):
        found, faults, _ = gpus.discover()
        for token, gpu in gpus.by_token(found[:count]).items():
            tokens[token] = len(devices)
            devices.append(gpu)
        if len(found) < count and not faults:
            faults = [f"Ray counts {count} GPUs here, but the NVIDIA driver shows {len(found)}"]
    return Node(
        name=name,
        ray_node_id=ray_node["NodeID"],
        address=ray_node.get("NodeManagerAddress", ""),
        labels=ray_node.get("Labels", {}),
        devices=tuple(devices),
        gpu_tokens=tokens,
        faults=tuple(faults),
    )
