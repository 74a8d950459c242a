"""What the page shows, as one JSON-ready value whose size is bounded whatever the history's length."""

import math
import time
from datetime import datetime
from itertools import pairwise
from typing import Any

from passport.cost import Curve
from passport.model.classes import CLASSES
from passport.store import Store
from passport.store.database import Database, named_query
from passport.store.store import records_of

_POINTS, _LEAST_SWEEPS, _MOST_SWEEPS = 150_000, 10, 365  # of history: in all, and for each device
_MOST_BATCHES, _MOST_FINDINGS, _MOST_DETAILED = 600, 2000, 200
_HIDDEN = (
    "sweep_id",
    "node",
    "device_id",
    "device_kind",
    "device_model",
    "ray_node_id",
    "present",
    "namesake",
)


def gather(store: Store) -> dict[str, Any]:
    return store.read(_gather) | {"made_at": int(time.time())}


def _gather(database: Database) -> dict[str, Any]:
    def records(name: str, *parameters: Any) -> list[dict[str, Any]]:
        return records_of(database.run(named_query(name), *parameters))

    devices = records_of(database.run("FROM devices ORDER BY node, device_kind, device_id"))
    findings = records("attention", True)
    scores: dict[str, dict[str, Any]] = {}
    for device_id, name, latency_s, score, doubt in database.run(named_query("scores")).fetchall():
        scores.setdefault(name, {})[device_id] = [_plain(latency_s), _plain(score), *filter(None, [doubt])]
    classes = sorted(scores)
    texts: dict[str, int] = {}  # most facts repeat from one device to the next
    passports = {row["device_id"]: row for row in records("newest_passports")}
    facts = [name for name in next(iter(passports.values()), {}) if name not in _HIDDEN]
    ids = [device["device_id"] for device in devices]
    detailed = list(
        dict.fromkeys([row["device_id"] for row in findings] + ids * (len(ids) <= _MOST_DETAILED))
    )
    history = _history(database, devices, detailed[:_MOST_DETAILED])
    rows = [
        [
            *(
                _plain(device[name])
                for name in ("device_id", "node", "device_kind", "device_model", "state", "last_ok_at")
            ),
            [scores[name].get(id_) for name in classes],
            [texts.setdefault(_text(passports[id_][name]), len(texts)) for name in facts],
            history.get(id_, {}),
        ]
        for id_, device in zip(ids, devices, strict=True)
    ]
    return {
        "classes": classes,
        "devices": rows,
        "facts": facts,
        "texts": list(texts),
        "findings": [{key: _plain(value) for key, value in row.items()} for row in findings[:_MOST_FINDINGS]],
        "more_findings": max(len(findings) - _MOST_FINDINGS, 0),
        "curves": _curves(records("report_curves")),
    }


def _history(
    database: Database, devices: list[dict[str, Any]], detailed: list[str]
) -> dict[str, dict[str, Any]]:
    sweeps = min(
        max(_POINTS // (1 + len(devices) + len(CLASSES) * len(detailed)), _LEAST_SWEEPS), _MOST_SWEEPS
    )
    room, recent = sweeps * len({device["node"] for device in devices}), list[str]()
    published = set(database.listing.files["sweeps"])
    for batch, passports in reversed(database.run(named_query("batches")).fetchall()):
        if room > 0 and passports and batch in published and len(recent) < _MOST_BATCHES:
            recent.append(batch)
            room -= passports
    history: dict[str, dict[str, Any]] = {}
    with database.with_tail(recent) as view:
        view.connection.register("given_classes", database.table("FROM classes"))
        for device_id, line, seconds, ratios in view.run(named_query("report_history"), detailed).fetchall():
            seconds = seconds[-sweeps:]  # as steps from one to the next, which are shorter to write
            history.setdefault(device_id, {})[line] = [
                [b - a for a, b in pairwise([0, *seconds])],
                ratios[-sweeps:],
            ]
    return history


def _curves(rows: list[dict[str, Any]]) -> dict[str, Any]:
    by_class: dict[str, dict[tuple[str, str], list[dict[str, Any]]]] = {}
    for row in rows:
        by_class.setdefault(row["kernel_class"], {}).setdefault(
            (row["device_model"], row["device_kind"]), []
        ).append(row)
    return {
        name: {
            "lines": [
                {"model": model, "kind": kind}
                | {key: [_plain(p[key]) for p in points] for key in ("size", "latency_s", "round_trip_s")}
                for (model, kind), points in lines.items()
            ],
            "overtakes": {
                column: overtaking_size(name, lines, column) for column in ("latency_s", "round_trip_s")
            },
        }
        for name, lines in by_class.items()
    }


def overtaking_size(name: str, lines: dict[tuple[str, str], list[dict[str, Any]]], column: str) -> int | None:
    """From where on the best GPU beats the best CPU, within the sizes measured on both, if it does."""
    exponent = CLASSES[name].exponent if name in CLASSES else 1
    cpus, gpus = (
        [
            Curve({p["size"]: p[column] or p["latency_s"] for p in points}, exponent)
            for (_, of), points in lines.items()
            if of == kind
        ]
        for kind in ("cpu", "gpu")
    )
    if not cpus or not gpus:
        return None
    low = max(min(min(c.points) for c in curves) for curves in (cpus, gpus))
    high, found = min(max(max(c.points) for c in curves) for curves in (cpus, gpus)), None
    for step in range(200, -1, -1) if low <= high else ():
        size = low * (high / low) ** (step / 200)
        if min(gpu(size) for gpu in gpus) >= min(cpu(size) for cpu in cpus):
            break
        found = round(size)
    return found


def _plain(value: Any) -> Any:
    if isinstance(value, float):
        return float(f"{value:.4g}") if math.isfinite(value) else None
    return int(value.timestamp()) if isinstance(value, datetime) else value


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {item}" for key, item in value.items() if key != "ray.io/node-id")
    if isinstance(value, list):
        return " ".join(map(str, value))
    if isinstance(value, datetime):
        return f"{value:%Y-%m-%d %H:%M %Z}"
    return "" if value is None else f"{value:.3g}" if isinstance(value, float) else str(value)
