"""Commands that read the store."""

from typing import Annotated

import typer

from passport.cli.options import AskOption, DtypeOption, Format, FormatOption, StoreOption, note, reading
from passport.cli.output import print_rows
from passport.model.classes import CLASSES, class_key, find_dtype
from passport.model.units import parse_size

FASTEST_COLUMNS = (
    "kernel_class",
    "size",
    "node",
    "device_model",
    "latency_s",
    "throughput",
    "throughput_unit",
    "doubt",
)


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
    name = class_key(kernel_class) if kernel_class else None
    wanted, dtype = parse_size(size) if size else None, find_dtype(dtype)
    with reading(store, address) as source:
        if kernel_class and name not in CLASSES:  # a plugin's, perhaps
            from passport.estimates import stored_class

            stored_class(kernel_class, source)
        if wanted or dtype != "float32":
            names, rows = source.named_rows("fastest_near", [name, dtype, wanted])
        else:
            names, rows = source.rows("FROM fastest")
            rows = [row for row in rows if name in (None, row[names.index("kernel_class")])]
        if not rows and not source.is_empty():
            note(f"No usable device has a {dtype} measurement{f' of {name}' if name else ''}.")
    if wanted and any(row[names.index("size")] != wanted for row in rows):
        note(f"Size {wanted} was not measured; these are the nearest sizes that were.")
    print_rows(names, rows, format, FASTEST_COLUMNS)
    found = [dict(zip(names, row, strict=True)) for row in rows]
    if tied := [row["kernel_class"] for row in found if row["ties"]]:
        note(f"No clear winner in {', '.join(tied)}: within the noise, another device may be as fast.")
    if found and (stale := found[0]["stale_devices"]):
        note(f"{stale} device(s) were not measured for over a week. `passport drift` lists them.")
