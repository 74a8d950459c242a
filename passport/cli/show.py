"""`passport show`."""

import statistics
from typing import Annotated, Any

import typer

from passport.cli.options import RECENT_SWEEPS, AskOption, Format, FormatOption, StoreOption, note, reading
from passport.cli.output import print_heading, print_rows, print_table
from passport.model.errors import UsageError, match_id
from passport.model.units import format_seconds

_HISTORY = ("measured_at", "sweep_id", "panel", "device_id", "status", "ok_cells", "slowness", "reason")
_DIFFERENCE = ("device_id", "old_sweep", "new_sweep", "what", "ratio")
_RECENT = 10  # passports of each device, in a table


def show(
    node: Annotated[str | None, typer.Argument(metavar="[NODE]")] = None,
    history: Annotated[
        bool, typer.Option("--history", help="Only the node's passports, all of them.")
    ] = False,
    diff: Annotated[
        tuple[str, str] | None,
        typer.Option(metavar="OLD NEW", help="Only the difference between two sweeps."),
    ] = None,
    store: StoreOption = None,
    address: AskOption = None,
    format: FormatOption = Format.table,
) -> None:
    """Every device against every class: rank, and speed relative to the best. For a node, its history too."""
    if (history or diff) and not node:
        raise UsageError("--history and --diff need a node")
    whole = node and format == Format.table and not history and not diff
    with reading(store, address) as source:
        nodes = sorted({row["node"] for row in source.find_devices(node)}) if node else []
        matrix = None if history or diff else source.named_rows("matrix", [nodes or None])
        sweep_ids = source.sweep_ids() if whole or history or diff else []
        pair = [match_id(name, set(sweep_ids), "sweep") for name in diff or ()]
        passports = _passports(source, nodes, pair if diff and not history else sweep_ids, history)
        past = _history(source, passports) if whole or history else []
        changes = _difference(source, passports, pair) if whole or diff else []
    if matrix:
        _print_matrix(*matrix) if format == Format.table else print_rows(matrix[0], matrix[1], format)
    if whole:
        first = f"{passports[0]['measured_at']:%Y-%m-%d %H:%M}" if passports else "the first sweep"
        print_heading(f"History (slowness is latency over that of {first})")
        past = past[-_RECENT * len({row["device_id"] for row in passports}) :]
    if whole or history:
        print_rows(_HISTORY, past, format, _HISTORY)
    if whole and changes:
        print_heading("Between the last two sweeps (ratio is new latency over old)")
    if (whole and changes) or (diff and not history):
        print_rows(_DIFFERENCE, changes, format, _DIFFERENCE)


def _print_matrix(names: list[str], rows: list[tuple[Any, ...]]) -> None:
    devices: dict[tuple[str, ...], dict[str, str]] = {}
    found = [dict(zip(names, row, strict=True)) for row in rows]
    for row in found:
        key = tuple(row[name] for name in ("node", "device_id", "device_model", "state"))
        devices.setdefault(key, {})[row["kernel_class"]] = _score(row)
    classes = sorted({name for scores in devices.values() for name in scores if name})
    print_table(
        ["node", "device_id", "device_model", "state", *classes],
        [[*key, *(scores.get(name, "") for name in classes)] for key, scores in devices.items()],
    )
    if any(row["tied"] for row in found):
        note("= marks a tie: within the noise, another device may be as fast.")
    if doubts := sorted({row["doubt"] for row in found if row["rank"] and row["doubt"]}):
        note(f"? marks a doubtful result: {' or '.join(doubts)}.")


def _score(row: dict[str, Any]) -> str:
    if row["rank"]:
        return f"#{row['rank']}{'=' * row['tied']} {row['rel_score']:.3g}{'?' * bool(row['doubt'])}"
    return f"({format_seconds(row['latency_s'])})" if row["latency_s"] else row["status"] or ""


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
            ratios = source.records_within(pair, "sweep_difference", [device_id, *pair])
            rows += [(device_id, *pair, row["kernel_class"], row["ratio"]) for row in ratios]
            rows += [(device_id, *pair, text, None) for text in evidence([own[pair[0]]], own[pair[1]])]
    return rows
