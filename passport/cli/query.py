"""Commands that read the store."""

from collections.abc import Sequence
from typing import Annotated, Any

import typer

from passport.cli.doubts import explain_doubts
from passport.cli.failed_probes import failed_probes, tell_of_failed_probes
from passport.cli.options import (
    CLASS_HELP,
    AskOption,
    DtypeOption,
    Format,
    FormatOption,
    SizeOption,
    StoreOption,
    note,
    reading,
)
from passport.cli.output import as_records, print_rows, print_verbatim
from passport.model.classes import CLASSES, KernelClass, class_key, find_dtype
from passport.model.units import counted, format_size, parse_size


def sql(
    query: Annotated[str, typer.Argument(help="One DuckDB query, such as 'FROM fastest'.")],
    store: StoreOption = None,
    address: AskOption = None,
    format: FormatOption = Format.table,
) -> None:
    """Run a read-only SQL query over the store's views."""
    with reading(store, address, needs_sweeps=False) as source:
        names, rows = source.rows(query)
    if format == Format.table:
        print_verbatim(names, rows)
    else:
        print_rows(names, rows, format)


def fastest(
    kernel_class: Annotated[
        str | None, typer.Argument(metavar="CLASS", help=f"{CLASS_HELP} Default: all.")
    ] = None,
    size: SizeOption = None,
    dtype: DtypeOption = "float32",
    store: StoreOption = None,
    address: AskOption = None,
    format: FormatOption = Format.table,
) -> None:
    """Name the fastest usable device for each class."""
    wanted, dtype = parse_size(size) if size else None, find_dtype(dtype)
    with reading(store, address) as source:
        entry = class_named(kernel_class, source) if kernel_class else None
        name, typed = entry and entry.name, class_key(kernel_class or "")
        op = typed if entry and typed in entry.ops[1:] else None
        if op:
            names, rows = source.named_rows("fastest_near", [name, dtype, wanted, op])
        if not op or not rows:
            names, rows = _winners(source, name, dtype, wanted)
            if entry and op and rows:
                note(f"No usable device has a {dtype} measurement of {op}, so this is {entry.ops[0]}.")
        if not rows and not source.is_empty():
            note(f"No usable device has a {dtype} measurement{f' of {name}' if name else ''}.")
        failed = failed_probes(source, {row[names.index("device_id")] for row in rows})
    if wanted and any(row[names.index("size")] != wanted for row in rows):
        note(f"Size {format_size(wanted)} was not measured; these are the nearest sizes that were.")
    print_fastest(names, rows, format, with_op=bool(op))
    tell_of_failed_probes(failed)


def class_named(name: str, source: Any) -> KernelClass:
    """By its name or an op's. A plugin's class need only be in the store."""
    if class_key(name) in CLASSES:  # without the time that the cost model takes to import
        return CLASSES[class_key(name)]
    from passport.estimates import stored_class

    return stored_class(name, source)


def _winners(source: Any, name: str | None, dtype: str, size: int | None) -> tuple[list[str], list[Any]]:
    if size or dtype != "float32":
        return source.named_rows("fastest_near", [name, dtype, size, None])
    names, rows = source.rows("FROM fastest")
    return names, [row for row in rows if name in (None, row[names.index("kernel_class")])]


def print_fastest(
    names: Sequence[str], rows: Sequence[Sequence[Any]], format: Format, with_op: bool = False
) -> None:
    """Rows of the view `fastest`, and what limits their worth."""
    found = as_records(names, rows)
    shown = (
        *("kernel_class", *["op"] * with_op, "size", "node"),
        *["device_id"] * any(row["device_kind"] == "gpu" for row in found),  # a node has only one CPU device
        *("device_model", "latency_s", "throughput", "age_s", "doubt"),
    )
    print_rows(names, rows, format, shown)
    if tied := [row["kernel_class"] for row in found if row["ties"]]:
        note(f"No clear winner in {', '.join(tied)}: within the noise, another device may be as fast.")
    if format == Format.table:
        explain_doubts(row["doubt"] for row in found)
    if found and (stale := found[0]["stale_devices"]):
        note(f"Not measured for over a week: {counted(stale, 'device')}. See `passport drift`.")
