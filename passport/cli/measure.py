"""Commands that measure."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from passport.cli.options import (
    FOUND_TROUBLE,
    AddressOption,
    AskOption,
    Format,
    FormatOption,
    NodesOption,
    StoreOption,
    cluster_head,
    note,
    reading,
    stdout_kept_for_rows,
)
from passport.cli.output import print_rows
from passport.cli.query import print_fastest
from passport.cli.signals import end_as_on_ctrl_c
from passport.cli.soak_table import print_soaks
from passport.model.units import counted, parse_duration

_SOAKS_OF_SWEEP = "FROM soak_results WHERE sweep_id = ? ORDER BY node, device_id"
SoakOption = Annotated[
    str | None, typer.Option(metavar="TIME", help="Then load all devices at once for this long, such as 5m.")
]


def sweep(
    panel: Annotated[
        str | None,
        typer.Option(metavar="NAME|FILE", help="quick, standard (the default), full, or a TOML file."),
    ] = None,
    node: NodesOption = None,
    classes: Annotated[
        list[str] | None,
        typer.Option(
            "--class", metavar="CLASS", help="Only this class, or the class of this op. Repeatable."
        ),
    ] = None,
    deadline: Annotated[
        str | None,
        typer.Option(
            metavar="TIME", help="The most that the sweep may take, such as 90s. Default: the panel's."
        ),
    ] = None,
    stale: Annotated[
        bool,
        typer.Option("--stale", help="Only devices that are new, have changed, or were not measured lately."),
    ] = False,
    max_age: Annotated[
        str | None, typer.Option(metavar="AGE", help="For --stale: how old a passport may be. Default: 7d.")
    ] = None,
    soak: SoakOption = None,
    store: StoreOption = None,
    address: AddressOption = None,
    format: FormatOption = Format.table,
) -> None:
    """Measure every node, store the passports, and print the fastest device per class."""
    from passport.cli.progress import live_progress
    from passport.model.panel import MAX_AGE_S, choose_panel

    chosen = choose_panel(
        panel, classes or [], parse_duration(deadline) if deadline else None, _seconds(soak)
    )
    max_age_s = parse_duration(max_age) if max_age else MAX_AGE_S if stale else None
    with cluster_head(store, address) as head:
        from passport.cluster.probing.sweep import run_sweep

        end_as_on_ctrl_c()
        with live_progress() as progress, _telling_of_samples(chosen.soak_s):
            result = run_sweep(head, chosen, node or [], progress, max_age_s)
        names, rows = head.ask("read", "rows", ["FROM fastest"])
        soaks = chosen.soak_s and head.ask("read", "rows", [_SOAKS_OF_SWEEP, [result.sweep_id]])
    print_fastest(names, rows, format)
    if soaks and format == Format.table:
        print()
        print_soaks(*soaks)
    place = f"{result.store_host}:{result.store_path}"
    note(f"Sweep {result.sweep_id}: {counted(result.nodes, 'node')}, stored at {place}")
    for trouble in result.troubles:
        note(str(trouble))
    if result.troubles:
        raise typer.Exit(FOUND_TROUBLE)


def check(
    soak: SoakOption = None,
    store: StoreOption = None,
    address: AskOption = None,
    format: FormatOption = Format.table,
) -> None:
    """Probe the devices that this process holds, and judge them against their past and their peers."""
    from passport.cluster.probing import check as checking

    with stdout_kept_for_rows(), _telling_of_samples(soak_s := _seconds(soak)):
        if address:
            from passport.cluster.runtime.connect import connect

            connect(address, quiet=True)
        end_as_on_ctrl_c()
        result, stored = checking.run_check(store, address, soak_s)
    print_rows(
        checking.DeviceCheck._fields,
        result.devices,
        format,
        ("device_id", "device_model", "state", "message"),
    )
    if soak_s and format == Format.table:
        print()
        with reading(store, address) as source:
            print_soaks(*source.rows(_SOAKS_OF_SWEEP, [stored.sweep_id]))
    for fault in result.faults:
        note(fault)
    if not result.ok:
        raise typer.Exit(FOUND_TROUBLE)


@contextmanager
def _telling_of_samples(soak_s: float) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        if soak_s:
            note("Stopped. If the soak had begun, its samples are stored: see the view soak_results.")
        raise


def _seconds(soak: str | None) -> float:
    return 0 if soak is None else parse_duration(soak)
