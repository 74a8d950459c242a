"""`passport show`."""

import statistics
from typing import Annotated, Any

import typer

from passport.cli.options import AskOption, Format, FormatOption, StoreOption, reading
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
        wanted = nodes if whole or history or diff else []
        passports = [row for name in wanted for row in source.named_records("node_history", [name])]
        past = _history(source, passports) if whole or history else []
        changes = _difference(source, passports, diff) if whole or diff else []
    if matrix:
        _print_matrix(*matrix) if format == Format.table else print_rows(matrix[0], matrix[1], format)
    if whole:
        print_heading("History (slowness is latency over that of the first sweep)")
        past = past[-_RECENT * len({row["device_id"] for row in passports}) :]
    if whole or history:
        print_rows(_HISTORY, past, format, _HISTORY)
    if whole and changes:
        print_heading("Between the last two sweeps (ratio is new latency over old)")
    if (whole and changes) or (diff and not history):
        print_rows(_DIFFERENCE, changes, format, _DIFFERENCE)


def _print_matrix(names: list[str], rows: list[tuple[Any, ...]]) -> None:
    devices: dict[tuple[str, ...], dict[str, str]] = {}
    for row in (dict(zip(names, row, strict=True)) for row in rows):
        key = tuple(row[name] for name in ("node", "device_id", "device_model", "state"))
        devices.setdefault(key, {})[row["kernel_class"]] = _score(row)
    classes = sorted({name for scores in devices.values() for name in scores if name})
    print_table(
        ["node", "device_id", "device_model", "state", *classes],
        [[*key, *(scores.get(name, "") for name in classes)] for key, scores in devices.items()],
    )


def _score(row: dict[str, Any]) -> str:
    if row["rank"]:
        return f"#{row['rank']} {row['rel_score']:.3g}"
    return f"({format_seconds(row['latency_s'])})" if row["latency_s"] else row["status"] or ""


def _history(source: Any, passports: list[dict[str, Any]]) -> list[tuple[Any, ...]]:
    ratios: dict[tuple[str, str], list[float]] = {}
    for point in source.named_records("trends", [sorted({row["device_id"] for row in passports})]):
        ratios.setdefault((point["device_id"], point["sweep_id"]), []).append(point["ratio"])
    slowness = {key: statistics.geometric_mean(values) for key, values in ratios.items()}
    rows = (row | {"slowness": slowness.get((row["device_id"], row["sweep_id"]))} for row in passports)
    return [tuple(row[name] for name in _HISTORY) for row in rows]


def _difference(
    source: Any, passports: list[dict[str, Any]], named: tuple[str, str] | None
) -> list[tuple[Any, ...]]:
    from passport.drift.evidence import evidence

    sweeps = [match_id(name, {row["sweep_id"] for row in passports}, "sweep") for name in named or ()]
    rows: list[tuple[Any, ...]] = []
    for device_id in sorted({row["device_id"] for row in passports}):
        own = {row["sweep_id"]: row for row in passports if row["device_id"] == device_id and row["ok_cells"]}
        # A confirming sweep only repeats part of the one before.
        pair = sweeps or [id_ for id_, row in own.items() if row["panel"] != "confirm"][-2:]
        if len(pair) == 2 and own.keys() >= set(pair):
            ratios = source.named_rows("sweep_difference", [device_id, *pair])[1]
            rows += [(device_id, *pair, name, ratio) for name, _, ratio in ratios]
            rows += [(device_id, *pair, text, None) for text in evidence([own[pair[0]]], own[pair[1]])]
    return rows
