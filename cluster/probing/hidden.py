"""GPUs that the store knows, but that a hanging driver kept from telling their ids."""

from collections.abc import Collection
from typing import Any

from passport.kernels.driver import is_hang
from passport.model.nodes import Node
from passport.model.records import DeviceReport


def hidden_gpus(service: Any, node: Node, named: Collection[str]) -> list[DeviceReport]:
    """A report of the hang for each such GPU. `named` are the ids that the driver did give."""
    if not (hang := next(filter(is_hang, node.faults), None)):
        return []
    known = service.ask("apply", "passports.gpus_of_node", node.name, node.ray_node_id)
    return [
        DeviceReport(device=gpu, status="timeout", reason=hang) for gpu in known if gpu.device_id not in named
    ]
