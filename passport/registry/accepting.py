"""Accepting a slowdown of the whole fleet."""

from passport.registry.registry import Registry
from passport.store import Store


def accept_fleet(store: Store, reason: str) -> list[tuple[str, str, str]]:
    """As `Registry.act`, on all `slowed` devices at once: node by node, each would cost a judgement."""
    devices = store.records("SELECT device_id, node, state FROM devices WHERE state = 'slowed' ORDER BY 1")
    registry = Registry(store)
    registry.record("accept", devices, reason)
    after = registry.judge()
    return [(row["device_id"], row["state"], after[row["device_id"]].state) for row in devices]
