"""What `passport drift` prints for people. What many devices share takes one line."""

import math
import statistics
from collections import Counter
from typing import Any

from passport.cli.output import print_line, print_records
from passport.model.columns import short_ids
from passport.model.units import counted, first_few, format_change, format_number, format_time

Record = dict[str, Any]

_COLUMNS = ("device_id", "state", "kind", "kernel_class", "since", "change", "ended", "trend", "cause")
_MOST_ROWS = 16  # of one kind of finding


def shortened(found: list[Record]) -> tuple[list[Record], list[list[Record]]]:
    """The findings that get a row, and the groups that are too long to list.

    Of a group, the worst still get rows. A slowdown of the fleet has no worst device worth naming.
    """
    groups: dict[tuple[str, bool], list[Record]] = {}
    for row in found:
        groups.setdefault((row["kind"], row["active"]), []).append(row)
    long = [group for group in groups.values() if len(group) > _MOST_ROWS]
    hidden = {id(row) for group in long for row in group[0 if group[0]["kind"] == "fleet" else _MOST_ROWS :]}
    return [row for row in found if id(row) not in hidden], long


def print_findings(rows: list[Record], groups: list[list[Record]]) -> None:
    for group in groups:
        print_line(_summary(group))
    if groups and rows:
        print_line("")
    print_records([_in_words(row) for row in rows], _COLUMNS, kind="finding")
    if groups:
        print_line("`passport drift --all` lists every finding.")


def _change(kind: str, ratio: float | None) -> str | None:
    if not ratio or not math.isfinite(ratio):
        return None
    return f"{format_number(ratio)}× fewer" if kind == "cores" else format_change(ratio)


def _in_words(finding: Record) -> Record:
    return finding | {
        "change": _change(finding["kind"], finding["ratio"]),
        "ended": None if finding["active"] else finding["resolved_at"] or "yes",
    }


def _summary(group: list[Record]) -> str:
    def given(name: str) -> list[Any]:
        return [row[name] for row in group if row[name]]

    kind, ids = group[0]["kind"], list(dict.fromkeys(given("device_id")))
    who = f"{counted(len(ids), 'device')} on {counted(len(set(given('node'))), 'node')}"
    parts = [
        f"{who} slowed with the fleet"
        if kind == "fleet"
        else f"{kind}: {who} ({first_few(short_ids(ids), 3)})"
    ]
    if classes := sorted(set(given("kernel_class"))):
        parts.append(f"in {', '.join(classes) if len(classes) < 3 else f'{len(classes)} classes'}")
    if given("ratio") and (change := _change(kind, statistics.median(given("ratio")))):
        parts.append(f"typically {change}")
    if given("since"):
        parts.append(f"since {format_time(min(given('since')))}")
    causes = Counter(row["cause"] or "unknown" for row in group).most_common()
    cause = f"{'Most common cause' if len(causes) > 1 else 'Cause'}: {causes[0][0]}."
    return f"{'' if group[0]['active'] else 'Ended: '}{', '.join(parts)}. {cause}"
