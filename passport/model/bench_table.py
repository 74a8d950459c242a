"""A bench's results as the table that its caller gets."""

import logging
import math
import statistics
from bisect import bisect_left
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from passport.model.nodes import SUFFIX_MARK

Row = dict[str, Any]
GROUPINGS = ("device", "instance_type")
_NUMBERS = ("latency_s", "round_trip_s", "spread_s", "runs_per_s", "dollars_per_hour", "runs_per_dollar")
_SCHEMA = pa.schema(
    [
        ("rank", pa.int64()),
        *(
            (name, pa.string())
            for name in ("node", "instance_type", "device_id", "device_kind", "device_model")
        ),
        *((name, pa.float64()) for name in (*_NUMBERS, "slowdown")),
        ("samples", pa.int64()),
        ("shared", pa.bool_()),
        ("status", pa.string()),
        ("reason", pa.string()),
    ]
)


def bench_table(rows: list[Row], by: str, prices: Mapping[str, float] | None) -> pa.Table:
    """`rows` are those of `benches`, with `alike_devices`: how many of its kind the device's node has."""
    rows = [dict.fromkeys(_SCHEMA.names) | row for row in rows]
    if prices:
        _price(rows, prices)
    schema = _SCHEMA
    if by == "instance_type":
        rows, schema = _by_type(_ranked(rows)), schema.insert(3, pa.field("devices", pa.int64()))
    return pa.Table.from_pylist(_ranked(rows), schema)


def _price(rows: list[Row], prices: Mapping[str, float]) -> None:
    unpriced = set()
    for row in rows:
        names = row["node"], row["node"].partition(SUFFIX_MARK)[0], row["instance_type"] or ""
        row["dollars_per_hour"] = price = next(filter(None, (prices.get(n.lower()) for n in names)), None)
        if not price:
            unpriced.add(row["instance_type"] or row["node"])
        elif row["runs_per_s"]:
            row["runs_per_dollar"] = row["runs_per_s"] * row["alike_devices"] * 3600 / price
    if unpriced:
        logging.getLogger("passport").warning("the price list lacks %s", ", ".join(sorted(unpriced)[:12]))


def _by_type(rows: list[Row]) -> list[Row]:
    """Medians. Devices that are not `ok` get a row of their own, so that they neither hide nor count."""
    groups: dict[tuple[str, ...], list[Row]] = {}
    for row in rows:
        key = row["instance_type"] or "", "" if row["instance_type"] else row["node"]
        groups.setdefault((*key, row["device_model"], row["status"]), []).append(row)

    def median(own: list[Row], name: str) -> float | None:
        values = [row[name] for row in own if row[name] is not None]
        return statistics.median(values) if values else None

    return [
        own[0]
        | {name: median(own, name) for name in (*_NUMBERS, "slowdown")}
        | {"devices": len(own), "samples": sum(row["samples"] or 0 for row in own)}
        | {"shared": any(row["shared"] for row in own)}
        for own in groups.values()
    ]


def _ranked(rows: list[Row]) -> list[Row]:
    """A device is behind only those that are faster by more than the noise of both."""
    rows = sorted(rows, key=lambda row: (row["round_trip_s"] or math.inf, row["device_id"]))
    highs = sorted(row["round_trip_s"] + row["spread_s"] for row in rows if row["status"] == "ok")
    for row in rows:
        is_ranked = row["status"] == "ok"
        row["rank"] = 1 + bisect_left(highs, row["round_trip_s"] - row["spread_s"]) if is_ranked else None
    return rows
