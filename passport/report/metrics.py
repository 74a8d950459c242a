"""Prometheus metrics. No label holds free text or a sweep, so the series are bounded by the devices."""

import time
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.exposition import generate_latest

from passport.store import Store
from passport.store.database import Database, named_query
from passport.store.store import records_of

MOST_DEVICES = 10_000
_STATES = (
    "quarantined",
    "failing",
    "degraded",
    "missing",
    "slowed",
    "suspect",
    "unmeasured",
    "healthy",
    "retired",
)  # the worst first
_LABELS = ("device_id", "node", "device_kind", "device_model")


class Snapshot(NamedTuple):
    devices: list[dict[str, Any]]
    scores: list[tuple[str, str, float, float | None, str | None]]
    findings: list[tuple[str, str]]
    failed_probes: list[dict[str, Any]]

    @classmethod
    def of(cls, store: Store) -> "Snapshot":
        def load(database: Database) -> Snapshot:
            return cls(
                records_of(database.run("FROM devices")),
                database.run(named_query("scores")).fetchall(),
                database.run("SELECT DISTINCT device_id, kind FROM drift WHERE active").fetchall(),
                records_of(database.run(named_query("failed_probes"))),
            )

        return store.read(load)

    def text(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        def family(name: str, meaning: str, *labels: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"passport_{name}", meaning, labels=labels)

        # Spot nodes come and go for ever, so retired devices are only counted.
        live = sorted(
            (d for d in self.devices if d["state"] != "retired"), key=lambda d: _STATES.index(d["state"])
        )
        listed, now = {device["device_id"]: device for device in live[:MOST_DEVICES]}, time.time()
        counts = family("devices", "Devices in each state.", "state")
        state = family("device_state", "1 for the state that a device is in.", *_LABELS, "state")
        age = family("age_seconds", "Since a device was last measured.", *_LABELS[:2])
        speed = family(
            "relative_speed",
            "The best usable device's latency over this one's.",
            *_LABELS[:2],
            "kernel_class",
        )
        doubtful = family(
            "doubtful", "1 where a device's own result is in doubt.", *_LABELS[:2], "kernel_class", "doubt"
        )
        finding = family("finding", "1 for each kind of finding that stands.", *_LABELS[:2], "kind")
        failed = family("probe_failed", "1 if a device's newest probe failed.", *_LABELS[:2])
        by_state = Counter(device["state"] for device in self.devices)
        for name in _STATES:
            counts.add_metric([name], by_state[name])
        for id_, device in listed.items():
            state.add_metric([*(device[label] for label in _LABELS), device["state"]], 1)
            if device["last_ok_at"]:
                age.add_metric([id_, device["node"]], max(now - device["last_ok_at"].timestamp(), 0))
        for id_, name, _, score, doubt in self.scores:
            if id_ in listed and score:
                speed.add_metric([id_, listed[id_]["node"], name], score)
                if doubt:
                    doubtful.add_metric([id_, listed[id_]["node"], name, doubt], 1)
        for id_, kind in self.findings:
            if id_ in listed:
                finding.add_metric([id_, listed[id_]["node"], kind], 1)
        for id_ in (row["device_id"] for row in self.failed_probes):
            if id_ in listed:
                failed.add_metric([id_, listed[id_]["node"]], 1)
        yield from (counts, state, age, speed, doubtful, finding, failed)
