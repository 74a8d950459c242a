"""Commands that read the store."""

from typing import Annotated, Any

import typer

from passport.cli.options import AskOption, DtypeOption, Format, FormatOption, StoreOption, note, reading
from passport.cli.output import print_rows, print_table
from passport.model.classes import CLASSES, find_class, find_dtype
from passport.model.errors import unknown
from passport.model.units import format_seconds, parse_size

FASTEST_COLUMNS = (
    "kernel_class",
    "size",
    "node",
    "device_model",
    "latency_s",
    "throughput",
    "throughput_unit",
)


def _named(name: str) -> str:
    from passport.store.database import named_query

    return named_query(name)


def sql(
    query: Annotated[str, typer.Argument(help="One DuckDB query, such as 'FROM fastest'.")],
    store: StoreOption = None,
    address: AskOption = None,
    format: FormatOption = Format.table,
) -> None:
    """Run a read-only SQL query over the store's views."""
    with reading(store, address) as source:
        names, rows = source.rows(query)
    print_rows(names, rows, format)


def fastest(
    kernel_class: Annotated[str | None, typer.Argument(metavar="[CLASS]")] = None,
    size: Annotated[
        str | None, typer.Option(metavar="N", help="Such as 4096, 1e6 or 2^20. Default: the reference.")
    ] = None,
    dtype: DtypeOption = "float32",
    store: StoreOption = None,
    address: AskOption = None,
    format: FormatOption = Format.table,
) -> None:
    """The fastest usable device for each class."""
    name = find_class(kernel_class).name if kernel_class else None
    wanted, dtype = parse_size(size) if size else None, find_dtype(dtype)
    with reading(store, address) as source:
        if wanted or dtype != "float32":
            names, rows = source.rows(_named("fastest_near"), [name, dtype, wanted])
        else:
            names, rows = source.rows("FROM fastest WHERE kernel_class = coalesce(?, kernel_class)", [name])
        if not rows and not source.is_empty():
            note(f"No usable device has a {dtype} measurement{f' of {name}' if name else ''}.")
    if wanted and any(row[names.index("size")] != wanted for row in rows):
        note(f"Size {wanted} was not measured; these are the nearest sizes that were.")
    print_rows(names, rows, format, FASTEST_COLUMNS)


def show(
    node: Annotated[str | None, typer.Argument(metavar="[NODE]")] = None,
    store: StoreOption = None,
    address: AskOption = None,
    format: FormatOption = Format.table,
) -> None:
    """Every device against every class: rank, and speed relative to the best."""
    with reading(store, address) as source:
        names, rows = source.rows(_named("matrix"), [node])
        if node and not rows:
            raise unknown(
                "node", node, (name for (name,) in source.rows("SELECT DISTINCT node FROM devices")[1])
            )
    if format != Format.table:
        print_rows(names, rows, format)
        return
    devices: dict[tuple[str, ...], dict[str, str]] = {}
    for row in (dict(zip(names, row, strict=True)) for row in rows):
        key = tuple(row[name] for name in ("node", "device_id", "device_model", "state"))
        devices.setdefault(key, {})[row["kernel_class"]] = _score(row)
    classes = [name for name in CLASSES if any(name in scores for scores in devices.values())]
    print_table(
        ["node", "device_id", "device_model", "state", *classes],
        [[*key, *(scores.get(name, "") for name in classes)] for key, scores in devices.items()],
    )


def _score(row: dict[str, Any]) -> str:
    if row["rank"]:
        return f"#{row['rank']} {row['rel_score']:.3g}"
    return f"({format_seconds(row['latency_s'])})" if row["latency_s"] else row["status"] or ""
