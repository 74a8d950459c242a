"""What a node can say of itself without touching a device."""

import threading
from typing import Any

from passport.kernels import gpus, host
from passport.model.nodes import Node

_NVML_PATIENCE_S = 15


def offers_devices(ray_node: dict[str, Any]) -> bool:
    return any(ray_node["Resources"].get(name) for name in ("CPU", "GPU"))


def describe(ray_node: dict[str, Any]) -> Node:
    """Runs on the node. `ray_node` is its entry in `ray.nodes()`."""
    name, resources = host.node_name(), ray_node["Resources"]
    devices = [host.describe_cpu(name, resources["CPU"])] if resources.get("CPU") else []
    tokens, faults = {}, list[str]()
    if count := int(resources.get("GPU", 0)):
        found, faults = _inventory()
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


def _inventory() -> gpus.Inventory:
    """A hung GPU hangs the driver's calls, which must not cost the node its CPU's passport."""
    answers: list[gpus.Inventory] = []
    asking = threading.Thread(target=lambda: answers.append(gpus.discover()), daemon=True)
    asking.start()
    asking.join(_NVML_PATIENCE_S)
    return (
        answers[0]
        if answers
        else gpus.Inventory([], [f"the NVIDIA driver gave no answer in {_NVML_PATIENCE_S} s"])
    )
