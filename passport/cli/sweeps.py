"""`passport sweeps`, and finding a sweep by what the user typed."""

from collections.abc import Collection
from typing import Annotated

import typer

from passport.cli.options import AskOption, Format, FormatOption, StoreOption, note, reading
from passport.cli.output import print_rows
from passport.model.errors import UsageError, match_id
from passport.model.units import counted

_NEWEST = 20


def sweeps(
    whole_cluster: Annotated[
        bool, typer.Option("--whole-cluster", help="Only sweeps of the whole cluster.")
    ] = False,
    everything: Annotated[
        bool, typer.Option("--all", help=f"Also those before the newest {_NEWEST}.")
    ] = False,
    store: StoreOption = None,
    address: AskOption = None,
    format: FormatOption = Format.table,
) -> None:
    """List the stored sweeps and their ids, newest first."""
    with reading(store, address) as source:
        names, rows = source.named_rows("sweep_list")
    found = [row for row in rows if row[names.index("whole_cluster")] or not whole_cluster]
    shown = found if everything else found[:_NEWEST]
    print_rows(names, shown, format)
    if older := len(found) - len(shown):
        note(f"--all adds {counted(older, 'older sweep')}.")
    if rows and not found:
        note("No sweep was of the whole cluster.")


def find_sweep(name: str, sweep_ids: Collection[str]) -> str:
    """The id itself, or the only one that starts so."""
    if not (name and any(id_.lower().startswith(name.lower()) for id_ in sweep_ids)):
        raise UsageError(f"unknown sweep {name!r}. `passport sweeps` lists their ids.")
    return match_id(name, sweep_ids, "sweep")
