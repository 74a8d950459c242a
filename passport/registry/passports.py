"""Reading records back out of the store."""

from collections.abc import Collection, Mapping
from typing import Any

from passport.model.nodes import Node
from passport.model.records import Device, Fingerprint, record_of
from passport.store import Store


def last_description(store: Store, ray_node_id: str) -> Node | None:
    """What a node said of itself when it last could."""
    rows = store.named_records("last_description", [ray_node_id])
    if not rows:
        return None
    return Node(
        name=rows[0]["node"],
        ray_node_id=ray_node_id,
        labels=rows[0]["labels"],
        devices=tuple(record_of(Device, row) for row in rows),
    )


def gpus_of_node(store: Store, name: str, ray_node_id: str) -> list[Device]:
    return [record_of(Device, row) for row in store.named_records("gpus_of_node", [name, ray_node_id])]


def stale_devices(store: Store, fingerprints: Collection[Fingerprint], max_age_s: float) -> dict[str, str]:
    """Those whose passport no longer stands, and why."""
    stored = {row["device_id"]: row for row in store.named_records("last_measured", [max_age_s])}
    reasons = {f.device.device_id: _staleness(f, stored.get(f.device.device_id)) for f in fingerprints}
    return {device_id: reason for device_id, reason in reasons.items() if reason}


def _staleness(now: Fingerprint, row: Mapping[str, Any] | None) -> str | None:
    if row is None:
        return "it was never measured" if now.cells else None
    if row["state"] in ("suspect", "failing", "missing", "retired"):
        return f"it is {row['state']}"
    then = record_of(Device, row)
    changed = [name for name, value in now.device if name != "memory_bytes" and getattr(then, name) != value]
    # A host's usable memory moves by a few pages from one boot to the next.
    if abs((now.device.memory_bytes or 0) - (then.memory_bytes or 0)) > 0.02 * (then.memory_bytes or 0):
        changed.append("memory_bytes")
    changed += [name for name, version in now.versions.items() if row["versions"].get(name) != version]
    if changed:
        return f"{', '.join(changed)} changed"
    fresh = {tuple(cell.values()) for cell in row["cells"] or ()}
    if lacking := sum((*cell.problem, *cell[1:]) not in fresh for cell in now.cells):
        return f"{lacking} of its cells are too old, revised or new"
    return None
