"""Commands that draw."""

import contextlib
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from passport.cli.options import AskOption, StoreOption, note, reading
from passport.model.settings import setting


def report(
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE")] = Path("fleet.html"),
    store: StoreOption = None,
    address: AskOption = None,
) -> None:
    """Write one HTML file with the fleet's state, speeds, history and passports."""
    from passport.model.files import write_file
    from passport.report.data import gather
    from passport.report.page import render

    with reading(store, address, needs_sweeps=False) as source:
        write_file(output, render(source.given_to(gather)))
    note(f"Wrote {output}.")


def serve(
    listen: Annotated[
        str | None, typer.Option(metavar="[HOST:]PORT", help="Default: 127.0.0.1:9464.")
    ] = None,
    store: StoreOption = None,
    address: AskOption = None,
) -> None:
    """Serve the report, live, and Prometheus metrics at /metrics. It is read-only."""
    from passport.report.data import gather
    from passport.report.metrics import Snapshot
    from passport.report.server import Server

    with reading(store, address, needs_sweeps=False) as source, contextlib.suppress(KeyboardInterrupt):
        makers = partial(source.given_to, gather), partial(source.given_to, Snapshot.of)
        with Server(setting("listen", listen) or "9464", source.version, *makers) as server:
            note(f"Serving {server.url} and {server.url}metrics")
            server.serve_forever()
