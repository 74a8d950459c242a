"""What `passport compare` prints for people. It is as long for 1,000 nodes as for 20."""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from passport.cli.doubts import explain_doubts
from passport.cli.options import note
from passport.cli.output import print_heading, print_line, print_records
from passport.model.columns import short_ids
from passport.model.units import counted, first_few, format_time

Record = dict[str, Any]

FAILED, SLOWER, FASTER, SAME = "failed", "slower", "faster", "same"
_CHANGES = (FAILED, SLOWER, FASTER)  # the gravest first
_MOST_GROUPS, _MOST_ROWS = 24, 10


def print_comparison(
    sweeps: Sequence[Record],
    rows: list[Record],
    left_out: list[tuple[Record | None, Record | None]],
    threshold: float,
    everything: bool,
) -> None:
    """`left_out` has the old and the new passport of each device that could not be compared."""

    def section(title: str, records: list[Record], most: int = _MOST_ROWS, **headings: str) -> None:
        if records:
            print_heading(title)
            print_records(records if everything else records[:most], list(records[0]), **headings)
            if not everything and len(records) > most:
                print_line(f"... and {len(records) - most:,} more, which --all shows")

    for label, sweep in zip(("Old", "New"), sweeps, strict=True):
        when, nodes = format_time(sweep["started_at"]), counted(sweep["nodes"], "node")
        print_line(f"{label}: {sweep['sweep_id']}, {when}, panel {sweep['panel']}, {nodes}")
    devices = sorted(map(_of_device, _grouped(rows, lambda row: row["device_id"])), key=_gravity)
    counts = Counter(device["outcome"] for device in devices)
    totals = [f"{counts[outcome]:,} {outcome}" for outcome in _CHANGES if counts[outcome]]
    totals += [f"{counts[SAME]:,} within {threshold:g}% in every class"] * bool(counts[SAME])
    print_heading(f"{counted(len(devices), 'device')} compared: {', '.join(totals)}.")
    in_classes = [row for row in rows if row["kernel_class"]]
    section("By model and class", _by_model_and_class(in_classes), _MOST_GROUPS, ratio="median")
    changed = [_without(device, "outcome") for device in devices if device["outcome"] != SAME]
    section(
        "Devices that changed", changed, ratio="at most", evidence="what else moved", reason="why it failed"
    )
    section("What else moved", _by_evidence(rows, {d["device_id"]: d["outcome"] for d in devices}))
    section("Not compared", _by_reason(left_out))
    if counts[FAILED]:
        note("Failed: in the new sweep, the device gave a wrong result, an error or a timeout.")
    explain_doubts(device["doubt"] for device in changed)
    if counts[SLOWER] or counts[FASTER]:
        note("Two sweeps also differ by noise. `passport drift` judges each device by its whole history.")


def _grouped(rows: list[Record], key: Callable[[Record], Hashable]) -> list[list[Record]]:
    groups: dict[Hashable, list[Record]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return list(groups.values())


def _without(record: Record, name: str) -> Record:
    return {key: value for key, value in record.items() if key != name}


def _gravity(row: Record) -> tuple[int, float]:
    return (*_CHANGES, SAME).index(row["outcome"]), -abs(math.log(row["ratio"] or 1))


def _of_device(rows: list[Record]) -> Record:
    """A device goes by its gravest class."""
    worst = min(rows, key=_gravity)
    named = [row for row in rows if row["kernel_class"]]
    classes = {outcome: [r["kernel_class"] for r in named if r["outcome"] == outcome] for outcome in _CHANGES}
    where = (
        f"{outcome} in {', '.join(names) if len(names) < 3 else counted(len(names), 'class', 'classes')}"
        for outcome, names in classes.items()
        if names
    )
    return {name: worst[name] for name in ("node", "device_id", "outcome")} | {
        "change": "; ".join([*["its probe failed"] * (len(named) < len(rows)), *where]),
        "ratio": None if worst["outcome"] == FAILED else worst["ratio"],
        "doubt": worst["doubt"],
        "evidence": "; ".join(worst["evidence"]),
        "reason": worst["reason"],
    }


def _tally(outcomes: list[str]) -> Record:
    return {"devices": len(outcomes)} | {outcome: outcomes.count(outcome) or None for outcome in _CHANGES}


def _by_model_and_class(rows: list[Record]) -> list[Record]:
    groups = [
        {name: group[0][name] for name in ("device_model", "kernel_class")}
        | {
            "ratio": statistics.median(ratios)
            if (ratios := [r["ratio"] for r in group if r["ratio"]])
            else None
        }
        | _tally([row["outcome"] for row in group])
        for group in _grouped(rows, lambda row: (row["device_model"], row["kernel_class"]))
    ]
    # The most changed come first, so that a shortened table loses the others.
    return sorted(
        groups,
        key=lambda g: (
            -sum(g[name] or 0 for name in _CHANGES) / g["devices"],
            g["device_model"],
            g["kernel_class"],
        ),
    )


def _by_evidence(rows: list[Record], outcomes: dict[str, str]) -> list[Record]:
    found: dict[str, list[str]] = {}
    for device_id, texts in {row["device_id"]: row["evidence"] for row in rows}.items():
        for text in texts:
            found.setdefault(text, []).append(outcomes[device_id])
    return sorted(
        ({"what": text} | _tally(each) for text, each in found.items()), key=lambda r: -r["devices"]
    )


def _by_reason(left_out: list[tuple[Record | None, Record | None]]) -> list[Record]:
    found: dict[str, list[str]] = {}
    for old, new in left_out:
        found.setdefault(_reason(old, new), []).append((new or old or {})["device_id"])
    return [
        {"reason": reason, "devices": len(ids), "which": first_few(short_ids(ids), 3)}
        for reason, ids in sorted(found.items())
    ]


def _reason(old: Record | None, new: Record | None) -> str:
    for label, passport in (("new", new), ("old", old)):
        if not passport or not passport["present"]:
            return f"not in the {label} sweep"
        if not passport["ok_cells"]:
            return f"not measured in the {label} sweep: {passport['status']}"
    return "no cell in common"
