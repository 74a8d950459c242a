"""A bench's results as the table that its caller gets."""

import logging
import math
import statistics
from bisect import bisect_left
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from passport.model.nodes import SUFFIX_MARK

if TYPE_CHECKING:
    import pyarrow as pa

Row = dict[str, Any]
GROUPINGS = ("device", "instance_type")
_NUMBERS = ("latency_s", "round_trip_s", "spread_s", "runs_per_s", "dollars_per_hour", "runs_per_dollar")
_COLUMNS = {  # and their Arrow types
    "rank": "int64",
    **dict.fromkeys(("node", "instance_type"), "string"),
    "devices": "int64",  # only by instance type
    **dict.fromkeys(("device_id", "device_kind", "device_model"), "string"),
    **dict.fromkeys((*_NUMBERS, "slowdown"), "float64"),
    "samples": "int64",
    "shared": "bool",
    **dict.fromkeys(("status", "reason"), "string"),
}


class BenchTable(NamedTuple):
    """Plain rows, since the command has no use for Arrow, which is slow to load."""

    names: list[str]
    rows: list[Row]

    def to_arrow(self) -> "pa.Table":
        import pyarrow as pa

        schema = pa.schema([(name, pa.type_for_alias(_COLUMNS[name])) for name in self.names])
        return pa.Table.from_pylist(self.rows, schema)


def bench_table(rows: list[Row], by: str, prices: Mapping[str, float] | None) -> BenchTable:
    """`rows` are those of `benches`, with `alike_devices`: how many of its kind the device's node has."""
    rows = [dict.fromkeys(_COLUMNS) | row for row in rows]
    if prices:
        _price(rows, prices)
    if is_grouped := by == "instance_type":
        rows = _by_type(_ranked(rows))
    names = [name for name in _COLUMNS if is_grouped or name != "devices"]
    return BenchTable(names, [{name: row[name] for name in names} for row in _ranked(rows)])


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
