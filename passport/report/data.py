"""What the page shows, as one JSON-ready value whose size is bounded whatever the history's length.

fleet.js unpacks it.
"""

import time
from typing import Any

from passport.model.classes import CLASSES
from passport.report.history import history
from passport.report.packing import Texts, plain
from passport.store import Store
from passport.store.database import Database, named_query
from passport.store.store import records_of

Row = dict[str, Any]
_MOST_PAST = 10  # for each device: findings that ended, and changes of state of each sort
_SOAK_POINTS, _LEAST_SOAK_POINTS, _MOST_SOAK_POINTS = 50_000, 10, 150  # in all, and for each device
_BENCH_ROWS, _LEAST_BENCHES = 10_000, 5
_DEVICES = """
    SELECT device_id AS id, node, device_kind AS kind, device_model AS model, cores, state, usable,
        floor(epoch(last_ok_at))::BIGINT AS seen
    FROM devices ORDER BY node, device_kind, device_id
"""
_HIDDEN_FACTS = {
    "sweep_id",
    "measured_at",
    "node",
    "device_id",
    "device_kind",
    "device_model",
    "ray_node_id",
    "present",
    "namesake",
}


def gather(store: Store) -> Row:
    return store.read(_gather) | {"made_at": int(time.time())}


def _records(database: Database, name: str, *parameters: Any) -> list[Row]:
    return records_of(database.run(named_query(name), *parameters))


def _gather(database: Database) -> Row:
    database.keep("in_force")
    database.run(f"CREATE TABLE listed AS {named_query('attention')}", True)
    devices, classes = records_of(database.run(_DEVICES)), _records(database, "report_classes")
    findings = _records(database, "report_findings", _MOST_PAST)
    for entry in classes:
        known = CLASSES.get(entry["name"])
        entry |= {"size_unit": known.size_unit if known else "", "ops": " ".join(known.ops if known else ())}

    texts = Texts()
    scores = {
        (id_, name): [plain(latency_s), plain(score), *filter(None, [doubt])]
        for id_, name, latency_s, score, doubt in database.run(named_query("scores")).fetchall()
    }
    passports = {row["device_id"]: row for row in _records(database, "newest_passports")}
    failed = _records(database, "failed_probes")
    for probe in failed:  # the other facts stay those of the last measurement
        passports[probe["device_id"]] |= {name: probe[name] for name in ("status", "reason", "ok_cells")}
    facts = [
        name
        for name in next(iter(passports.values()), {})
        if name not in _HIDDEN_FACTS and any(row[name] not in (None, [], {}) for row in passports.values())
    ]
    lines = history(database, devices, [row["device_id"] for row in findings], texts)
    for device in devices:
        device["scores"] = [scores.get((device["id"], entry["name"])) for entry in classes]
        device["facts"] = [texts.number(_fact(passports[device["id"]][name])) for name in facts]
        device["history"] = lines.get(device["id"], [])
    tables = {
        "devices": devices,
        "classes": classes,
        "findings": findings,
        "failed": [{name: probe[name] for name in ("device_id", "at", "reason")} for probe in failed],
        "changes": _records(database, "report_changes", _MOST_PAST),
        "curves": _records(database, "report_curves"),
        "winners": _records(database, "report_winners"),
        "links": _records(database, "report_links"),
        "soaks": _soaks(database),
        "benches": _records(
            database, "report_benches", max(_BENCH_ROWS // (1 + len(devices)), _LEAST_BENCHES)
        ),
    }
    return {
        "tables": {name: texts.pack(rows) for name, rows in tables.items()},
        "texts": texts.all(),
        "facts": facts,
        **_records(database, "report_last_sweep")[0],
    }


def _soaks(database: Database) -> list[Row]:
    soaks = _records(database, "report_soaks")
    if not soaks:
        return []
    points = min(max(_SOAK_POINTS // len(soaks), _LEAST_SOAK_POINTS), _MOST_SOAK_POINTS)
    with database.within(list({soak.pop("sweep_id") for soak in soaks})) as part:
        curves = {
            id_: [[*map(plain, values)] for values in curve]
            for id_, *curve in part.run(named_query("report_soak_curves"), points).fetchall()
        }
    return [soak | {"curve": curves.get(soak["device_id"])} for soak in soaks]


def _fact(value: Any) -> str:
    """As text. The page adds the unit, which it reads from the fact's name."""
    if isinstance(value, dict):
        return ", ".join(f"{key} {item}" for key, item in value.items() if key != "ray.io/node-id")
    if isinstance(value, list):
        return " ".join(map(str, value))
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "" if value is None else f"{value:.3g}" if isinstance(value, float) else str(value)
