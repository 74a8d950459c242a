"""Commands that measure."""

from typing import Annotated

import typer

from passport.cli.options import (
    FOUND_TROUBLE,
    AddressOption,
    Format,
    FormatOption,
    StoreOption,
    cluster_head,
    note,
)
from passport.cli.output import print_rows
from passport.cli.query import FASTEST_COLUMNS
from passport.model.units import parse_duration


def sweep(
    panel: Annotated[
        str, typer.Option(metavar="NAME|FILE", help="quick, standard, full, or a TOML file.")
    ] = "standard",
    node: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this node. Repeatable.")
    ] = None,
    classes: Annotated[
        list[str] | None, typer.Option("--class", metavar="CLASS", help="Only this class. Repeatable.")
    ] = None,
    deadline: Annotated[
        str | None, typer.Option(metavar="TIME", help="Such as 90s. Default: the panel's.")
    ] = None,
    store: StoreOption = None,
    address: AddressOption = None,
    format: FormatOption = Format.table,
) -> None:
    """Measure every node, store the passports, and print the fastest device per class."""
    from passport.cli.progress import live_progress
    from passport.model.panel import choose_panel

    chosen = choose_panel(panel, classes or [], parse_duration(deadline) if deadline else None)
    with cluster_head(store, address) as head:
        from passport.cluster.sweep import run_sweep

        with live_progress() as progress:
            result = run_sweep(head, chosen, node or [], progress=progress)
        names, rows = head.ask("read", "rows", ["FROM fastest"])
    print_rows(names, rows, format, FASTEST_COLUMNS)
    note(
        f"Sweep {result.sweep_id}: {result.nodes} node(s), stored at {result.store_host}:{result.store_path}"
    )
    for trouble in result.troubles:
        note(str(trouble))
    if result.troubles:
        raise typer.Exit(FOUND_TROUBLE)
