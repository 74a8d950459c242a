"""`passport show`."""

import statistics
from datetime import datetime
from typing import Annotated, Any

import typer

from passport.cli.compare import THRESHOLD_PERCENT, compare
from passport.cli.doubts import explain_doubts
from passport.cli.failed_probes import failed_probes, tell_of_failed_probes
from passport.cli.options import RECENT_SWEEPS, AskOption, Format, FormatOption, StoreOption, note, reading
from passport.cli.output import (
    as_records,
    print_columns,
    print_heading,
    print_line,
    print_records,
    print_rows,
)
from passport.cli.sweeps import find_sweep
from passport.model.columns import Column, columns_for_people
from passport.model.errors import UsageError
from passport.model.units import format_change, format_seconds, format_share, format_time

_HISTORY = ("measured_at", "sweep_id", "panel", "device_id", "status", "ok_cells", "slowness", "reason")
_DIFFERENCE = ("device_id", "old_sweep", "new_sweep", "what", "ratio")
_RECENT = 10  # passports of each device, in a table


def show(
    node: Annotated[
        str | None, typer.Argument(metavar="NODE", help="A node, or one of its devices. Default: all.")
    ] = None,
    history: Annotated[
        bool, typer.Option("--history", help="Only the node's passports, all of them.")
    ] = False,
    diff: Annotated[
        tuple[str, str] | None,
        typer.Option(
            metavar="OLD NEW",
            help="Only the difference between two sweeps. With no node: `passport compare`.",
        ),
    ] = None,
    store: StoreOption = None,
    address: AskOption = None,
    format: FormatOption = Format.table,
) -> None:
    """Rank every device in every class. For one node, add its history."""
    if history and not node:
        raise UsageError("--history needs a node. `passport sweeps` lists the fleet's sweeps")
    if diff and not node:
        return compare(*diff, store=store, address=address, format=format)
    whole = node and format == Format.table and not history and not diff
    with reading(store, address) as source:
        nodes = sorted({row["node"] for row in source.find_devices(node)}) if node else []
        matrix = None if history or diff else source.named_rows("matrix", [nodes or None])
        sweep_ids = source.sweep_ids() if whole or history or diff else []
        pair = [find_sweep(name, sweep_ids) for name in diff or ()]
        passports = _passports(source, nodes, pair if diff and not history else sweep_ids, history)
        past = _history(source, passports) if whole or history else []
        changes = _difference(source, passports, pair) if whole or diff else []
        failed = failed_probes(source, {row["device_id"] for row in as_records(*matrix)}) if matrix else []
    if format != Format.table:
        if matrix:  # its last column, the age, is only for the table
            print_rows(matrix[0][:-1], [row[:-1] for row in matrix[1]], format)
        elif history:
            print_rows(_HISTORY, past, format)
        else:
            print_rows(_DIFFERENCE, changes, format)
        tell_of_failed_probes(failed)
        return None
    if matrix:
        _print_matrix(as_records(*matrix))
        tell_of_failed_probes(failed)
    if whole and past:
        print_heading("History")
        past = past[-_RECENT * len({row["device_id"] for row in passports}) :]
    if past:
        _print_history(as_records(_HISTORY, past), passports[0]["measured_at"])
    elif history:
        note("The store has no passport of that node.")
    if whole and changes:
        print_heading("Between the last two sweeps")
    if whole or not history:
        _print_difference(as_records(_DIFFERENCE, changes))
    if diff and not history and not changes:
        note("Those sweeps have no cell of that node in common.")
    return None


def _print_matrix(found: list[dict[str, Any]]) -> None:
    if not found:
        return
    devices: dict[str, dict[str, Any]] = {}
    scores = {(row["device_id"], row["kernel_class"]): _score(row) for row in found}
    for row in found:
        device = devices.setdefault(row["device_id"], dict(row))
        device["age_s"] = max(filter(None, (device["age_s"], row["age_s"])), default=None)
    classes = sorted({name for _, name in scores if name})
    records = list(devices.values())
    facts = columns_for_people(records, ("node", "device_id", "device_model", "state", "age_s"))
    ranks = [Column(name, [scores.get((id_, name), "") for id_ in devices]) for name in classes]
    print_columns([*facts, *ranks], keys=columns_for_people(records, ("device_id",)))
    if any(row["rank"] for row in found):
        note(
            '"#2 59%" means second fastest, at 59% of the fastest\'s speed. Age is that of the oldest result.'
        )
    if any(not row["rank"] and row["latency_s"] for row in found):
        note("A time in brackets is the last latency of a device that has no rank.")
    if any(row["tied"] for row in found):
        note("= marks a tie: within the noise, another device may be as fast.")
    if doubts := {row["doubt"] for row in found if row["rank"] and row["doubt"]}:
        note(f"? marks a doubtful result: {' or '.join(sorted(doubts))}.")
        explain_doubts(doubts)


def _score(row: dict[str, Any]) -> str:
    if row["rank"]:
        return f"#{row['rank']}{'=' * row['tied']} {format_share(row['rel_score'])}{'?' * bool(row['doubt'])}"
    return f"({format_seconds(row['latency_s'])})" if row["latency_s"] else row["status"] or ""


def _print_history(past: list[dict[str, Any]], first: datetime) -> None:
    records = [row | {"slowness": row["slowness"] and format_change(row["slowness"])} for row in past]
    print_records(records, _HISTORY, ok_cells="cells", slowness="speed")
    note(f"Speed is relative to the device's first result. This history starts at {format_time(first)}.")


def _print_difference(changes: list[dict[str, Any]]) -> None:
    """A table for each pair of sweeps: a node's devices were not always measured together."""
    for old, new in dict.fromkeys((row["old_sweep"], row["new_sweep"]) for row in changes):
        print_line(f"From {old} to {new}")
        own = [row for row in changes if (row["old_sweep"], row["new_sweep"]) == (old, new)]
        print_records(own, ("device_id", "what", "ratio"))


def _passports(source: Any, nodes: list[str], sweep_ids: list[str], every: bool) -> list[dict[str, Any]]:
    """Those in the newest of the sweeps, going back until there are enough for a table."""
    count = len(sweep_ids) if every else RECENT_SWEEPS
    while sweep_ids:
        rows = [
            row for node in nodes for row in source.records_within(sweep_ids[:count], "node_history", [node])
        ]
        if count >= len(sweep_ids) or len({row["sweep_id"] for row in rows}) >= _RECENT:
            return rows
        count *= 8
    return []


def _history(source: Any, passports: list[dict[str, Any]]) -> list[tuple[Any, ...]]:
    ratios: dict[tuple[str, str], list[float]] = {}
    sweep_ids, device_ids = (sorted({row[key] for row in passports}) for key in ("sweep_id", "device_id"))
    for point in source.records_within(sweep_ids, "trends", [device_ids]):
        ratios.setdefault((point["device_id"], point["sweep_id"]), []).append(point["ratio"])
    slowness = {key: statistics.geometric_mean(values) for key, values in ratios.items()}
    rows = (row | {"slowness": slowness.get((row["device_id"], row["sweep_id"]))} for row in passports)
    return [tuple(row[name] for name in _HISTORY) for row in rows]


def _difference(source: Any, passports: list[dict[str, Any]], sweeps: list[str]) -> list[tuple[Any, ...]]:
    from passport.drift.evidence import evidence

    for id_ in set(sweeps) - {row["sweep_id"] for row in passports}:
        raise UsageError(f"sweep {id_} has no passport of that node")
    rows: list[tuple[Any, ...]] = []
    for device_id in sorted({row["device_id"] for row in passports}):
        own = {row["sweep_id"]: row for row in passports if row["device_id"] == device_id and row["ok_cells"]}
        # A confirming sweep only repeats part of the one before.
        pair = sweeps or [id_ for id_, row in own.items() if row["panel"] != "confirm"][-2:]
        if len(pair) == 2 and own.keys() >= set(pair):
            ratios = source.records_within(
                pair, "sweep_comparison", [*pair, 1 + THRESHOLD_PERCENT / 100, device_id]
            )
            rows += [(device_id, *pair, row["kernel_class"], row["ratio"]) for row in ratios if row["cells"]]
            rows += [(device_id, *pair, text, None) for text in evidence([own[pair[0]]], own[pair[1]])]
    return rows
