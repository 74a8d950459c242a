"""`passport compare`: choosing two sweeps, and setting each device's results side by side."""

import itertools
from typing import Annotated, Any

import typer

from passport.cli.comparison_tables import FAILED, FASTER, SAME, SLOWER, print_comparison
from passport.cli.options import AskOption, Format, FormatOption, StoreOption, note, reading
from passport.cli.output import print_rows
from passport.cli.query import class_named
from passport.cli.sweeps import find_sweep
from passport.model.errors import UsageError
from passport.model.units import counted

Record = dict[str, Any]

_COLUMNS = (
    *("node", "device_id", "device_model", "kernel_class", "old_sweep", "new_sweep"),
    *("outcome", "ratio", "cells", "failed_cells", "doubt", "evidence", "reason"),
)
THRESHOLD_PERCENT = 10
_FAILURES = ("wrong", "failed", "timeout")
_MOST_TRIED = 8  # of the newest sweeps, in search of two that have cells in common


def compare(
    old: Annotated[
        str | None,
        typer.Argument(metavar="OLD", help="A sweep's id, or a unique start of it. See `passport sweeps`."),
    ] = None,
    new: Annotated[str | None, typer.Argument(metavar="NEW", help="Default: the last sweep.")] = None,
    node: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this node. Repeatable.")
    ] = None,
    classes: Annotated[
        list[str] | None, typer.Option("--class", metavar="CLASS", help="Only this class. Repeatable.")
    ] = None,
    threshold: Annotated[
        float, typer.Option(metavar="PERCENT", help="A smaller change counts as none.")
    ] = THRESHOLD_PERCENT,
    everything: Annotated[bool, typer.Option("--all", help="Do not shorten the tables.")] = False,
    store: StoreOption = None,
    address: AskOption = None,
    format: FormatOption = Format.table,
) -> None:
    """Compare two sweeps across the fleet: by default, the last two.

    Sweeps of the whole cluster are preferred, if there are two. JSON and CSV have a row for each device and
    class.
    """
    if not threshold >= 0:
        raise UsageError(f"--threshold must be a number from 0, not {threshold}")
    limit = 1 + threshold / 100
    with reading(store, address) as source:
        wanted = {class_named(name, source).name for name in classes or ()}
        nodes = {row["node"] for name in node or () for row in source.find_devices(name)}
        pair, found = _choose(source, old, new, limit)
        ids = [sweep["sweep_id"] for sweep in pair]
        passports = source.records_within(ids, "sweep_passports", [ids])
        kept = {row["device_id"] for row in passports if not nodes or row["node"] in nodes}
    before, after = (
        {row["device_id"]: row for row in passports if row["sweep_id"] == id_ and row["device_id"] in kept}
        for id_ in ids
    )
    found = [row for row in found if row["device_id"] in kept]
    found += _failed_probes(found, after)
    compared = {row["device_id"] for row in found}
    found = [row for row in found if not wanted or row["kernel_class"] in (None, *wanted)]
    rows = _judged(found, ids, before, after, limit)
    if not rows:
        raise UsageError(f"sweeps {ids[0]} and {ids[1]} have no cell in common for those nodes and classes")
    if format == Format.table:
        left_out = [(before.get(id_), after.get(id_)) for id_ in sorted(kept - compared)]
        print_comparison(pair, rows, left_out, threshold, everything)
    else:
        print_rows(_COLUMNS, [[row[name] for name in _COLUMNS] for row in rows], format)


def _choose(
    source: Any, old: str | None, new: str | None, limit: float
) -> tuple[tuple[Record, Record], list[Record]]:
    """The old sweep and the new one, and what they have in common."""
    sweeps = source.named_records("sweep_list")
    by_id = {sweep["sweep_id"]: sweep for sweep in sweeps}
    named = [by_id[find_sweep(name, by_id)] for name in (old, new) if name is not None]
    # A confirming sweep only repeats part of the one before, and an open one may lack any node.
    ended = [sweep for sweep in sweeps if sweep["panel"] != "confirm" and sweep["duration_s"] is not None]
    choices = [sweep for sweep in ended if sweep["whole_cluster"]][:_MOST_TRIED], ended[:_MOST_TRIED]
    if len(named) == 2:
        if named[0] is named[1]:
            raise UsageError(f"OLD and NEW are the same sweep, {named[0]['sweep_id']}")
        pairs = [(named[0], named[1])]
    elif named:
        pairs = [(named[0], s) for some in choices for s in some if s["started_at"] > named[0]["started_at"]]
        if not pairs:
            raise UsageError(f"no sweep has followed {named[0]['sweep_id']}: name an older one, or two")
    else:
        pairs = [(older, newer) for some in choices for newer, older in itertools.combinations(some, 2)]
        if not pairs:
            count = counted(len(ended), "finished sweep")
            raise UsageError(f"the store has {count}, and a comparison takes two: run `passport sweep`")
    for newer, group in itertools.groupby(pairs, lambda pair: pair[1]):
        if chosen := _first_that_compares(source, list(group), limit):
            if len(named) < 2 and (passed := ended.index(newer)):
                count = counted(passed, "newer sweep")
                note(f"Passed over {count}, of some nodes only or with no result to compare.")
            return chosen
    which = "those sweeps have no cell" if named else "no two of the last sweeps have a cell"
    raise UsageError(
        f"{which} in common: their devices, panels or kernels differ. `passport sweeps` lists others"
    )


def _first_that_compares(
    source: Any, pairs: list[tuple[Record, Record]], limit: float
) -> tuple[tuple[Record, Record], list[Record]] | None:
    """The pairs have the same new sweep. If its probes failed, that is a result even without a cell."""
    for pair in pairs:
        ids = [sweep["sweep_id"] for sweep in pair]
        if found := source.records_within(ids, "sweep_comparison", [*ids, limit, None]):
            return pair, found
    passports = source.records_within(ids[1:], "sweep_passports", [ids[1:]])
    return (pairs[0], []) if any(row["status"] in _FAILURES for row in passports) else None


def _failed_probes(found: list[Record], after: dict[str, Record]) -> list[Record]:
    """A row without a class for each failure that no compared cell shows, such as a crash."""
    shown = {row["device_id"] for row in found if row["failed_cells"]}
    return [
        {"device_id": id_, "cells": 0, "failed_cells": 0} | dict.fromkeys(("kernel_class", "ratio", "doubt"))
        for id_, passport in sorted(after.items())
        if passport["status"] in _FAILURES and id_ not in shown
    ]


def _judged(
    found: list[Record], ids: list[str], before: dict[str, Record], after: dict[str, Record], limit: float
) -> list[Record]:
    from passport.drift.evidence import evidence

    moved = {id_: evidence([before[id_]], after[id_]) for id_ in before.keys() & after}
    rows = [
        row
        | {"node": new["node"], "device_model": new["device_model"], "old_sweep": ids[0], "new_sweep": ids[1]}
        | {"outcome": outcome, "evidence": moved.get(row["device_id"], [])}
        | {"reason": new["reason"] if outcome == FAILED else None}
        for row in found
        for new, outcome in [(after[row["device_id"]], _outcome(row, limit))]
    ]
    return sorted(rows, key=lambda row: row["node"])


def _outcome(row: Record, limit: float) -> str:
    if row["failed_cells"] or not row["cells"]:
        return FAILED
    return SLOWER if row["ratio"] > limit else FASTER if row["ratio"] < 1 / limit else SAME
