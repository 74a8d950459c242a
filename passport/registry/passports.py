"""Reading records back out of the store."""

from collections.abc import Mapping
from typing import Any

from passport.model.nodes import Node
from passport.model.records import Device
from passport.store import Store


def device_of(row: Mapping[str, Any]) -> Device:
    return Device.model_validate({name: row[name] for name in Device.model_fields})


def last_description(store: Store, ray_node_id: str) -> Node | None:
    """What a node said of itself when it last could."""
    rows = store.records(
        "FROM passports WHERE ray_node_id = ? QUALIFY measured_at = max(measured_at) OVER ()", [ray_node_id]
    )
    if not rows:
        return None
    return Node(
        name=rows[0]["node"],
        ray_node_id=ray_node_id,
        namesake=rows[0]["namesake"],
        labels=rows[0]["labels"],
        devices=tuple(map(device_of, rows)),
    )
