"""Commands about devices' health."""

from collections.abc import Callable
from typing import Annotated, Any

import typer

from passport.cli.drift_table import print_findings, shortened
from passport.cli.failed_probes import failed_probes, tell_of_failed_probes
from passport.cli.options import (
    FOUND_TROUBLE,
    RECENT_SWEEPS,
    AskOption,
    Format,
    FormatOption,
    StoreOption,
    note,
    reading,
    writing,
)
from passport.cli.output import as_records, print_rows, sparkline
from passport.model.errors import UsageError

_MOST_TRENDS = 50  # devices: each costs a pass over its history
_DEVICE_HELP = "An id, a unique start of one, or a node for all its devices."
_REACH = (
    "A quarantine binds only work placed through Passport: Fleets, adapters and new label selectors. "
    "Plain Ray, Slurm and Kubernetes can still use the device. To keep them off, drain or cordon its node."
)
_CHANGES = ("device_id", "previous", "state")
ReasonOption = Annotated[str | None, typer.Option(metavar="TEXT", help="Stored with the change.")]


def drift(
    everything: Annotated[
        bool, typer.Option("--all", help="A row for every finding, also if it ended over 30 days ago.")
    ] = False,
    store: StoreOption = None,
    address: AskOption = None,
    format: FormatOption = Format.table,
) -> None:
    """List what has changed, since when, and why. Exits with 3 while something is wrong."""
    with reading(store, address) as source:
        if source.is_empty():  # a mistyped path must not pass for a healthy fleet
            raise UsageError(f"there is nothing to judge at {source.path}")
        names, rows = source.named_rows("attention", [everything])
        found, failed = as_records(names, rows), failed_probes(source)
        found, groups = shortened(found) if format == Format.table and not everything else (found, [])
        devices = list(dict.fromkeys(row["device_id"] for row in found if row["kernel_class"]))[:_MOST_TRENDS]
        trends: dict[tuple[str, str], list[float]] = {}
        if devices:
            for point in source.records_within(source.sweep_ids()[:RECENT_SWEEPS], "trends", [devices]):
                trends.setdefault((point["device_id"], point["kernel_class"]), []).append(point["ratio"])
    lines = [sparkline(trends.get((row["device_id"], row["kernel_class"]), [])) for row in found]
    if format == Format.table:
        print_findings([row | {"trend": line} for row, line in zip(found, lines, strict=True)], groups)
        if any(lines):
            note(
                "The trend is the class's latency in each of the last sweeps, oldest first: higher is slower."
            )
    else:
        print_rows([*names, "trend"], [(*row, line) for row, line in zip(rows, lines, strict=True)], format)
    tell_of_failed_probes(failed)
    if any(row[names.index("alarm")] for row in rows):
        raise typer.Exit(FOUND_TROUBLE)
    note(
        "That is no finding yet: it takes repeated failures. Sweep again." if failed else "Nothing is wrong."
    )


def _print_changes(changes: list[Any], format: Format) -> None:
    print_rows(_CHANGES, changes, format, previous="was", state="is now")
    if not changes:
        note("No device has changed its state.")


def _action(action: str, summary: str, caveat: str = "") -> Callable[..., None]:
    def command(
        device: Annotated[str, typer.Argument(metavar="DEVICE", help=_DEVICE_HELP)],
        reason: ReasonOption = None,
        store: StoreOption = None,
        address: AskOption = None,
        format: FormatOption = Format.table,
    ) -> None:
        with writing(store, address) as service:
            changes = service.ask("act", action, device, reason or f"{action}, by hand")
        _print_changes(changes, format)
        if caveat:
            note(caveat)

    command.__name__, command.__doc__ = action, f"{summary}\n\n{caveat}".strip()
    return command


def accept(
    device: Annotated[str | None, typer.Argument(metavar="DEVICE", help=_DEVICE_HELP)] = None,
    fleet: Annotated[bool, typer.Option("--fleet", help="All devices that slowed with the fleet.")] = False,
    reason: ReasonOption = None,
    store: StoreOption = None,
    address: AskOption = None,
    format: FormatOption = Format.table,
) -> None:
    """Take a device's present speed and cores as normal."""
    if fleet == (device is not None):
        raise UsageError("accept needs either a device or --fleet")
    request = ("apply", "accepting.accept_fleet") if fleet else ("act", "accept", device)
    with writing(store, address) as service:
        changes = service.ask(*request, reason or "accept, by hand")
    _print_changes(changes, format)


ACTIONS: list[Callable[..., None]] = [
    _action("quarantine", "Keep work placed through Passport off a device, until it is released.", _REACH),
    _action("release", "Lift a quarantine."),
    accept,
    _action("retire", "Note that a device is gone for good. It raises no more alarms, and stays a peer."),
]
