"""`passport watch`. Ray ends a program that loses its head, so a child does the work, and is restarted."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from datetime import datetime
from typing import Annotated, Any

import typer

from passport.cli.options import AddressOption, StoreOption, cluster_head, note
from passport.model.errors import PassportError, UsageError, one_line
from passport.model.settings import setting
from passport.model.units import format_seconds, parse_duration

_RETRY_S = 5


def watch(
    every: Annotated[str | None, typer.Option(metavar="TIME", help="For each device. Default: 1h.")] = None,
    max_percent: Annotated[
        float,
        typer.Option(min=0.001, max=100, metavar="P", help="Of a node's time; slow sweeps come more rarely."),
    ] = 1.0,
    panel: Annotated[str, typer.Option(metavar="NAME|FILE")] = "quick",
    store: StoreOption = None,
    address: AddressOption = None,
) -> None:
    """Sweep idle devices on a schedule, until stopped."""
    from passport.cluster.runtime.connect import local_address
    from passport.model.panel import load_panel

    every_s = parse_duration(setting("every", every) or "1h")
    # Settled once, so that while the head restarts it does not start a Ray of its own.
    address = setting("address", address) or local_address()
    context = multiprocessing.get_context("spawn")
    joined = context.Event()
    work = store, address, load_panel(panel), every_s, max_percent / 100, joined
    _exit_on_sigterm()
    while True:
        child = context.Process(target=_work, args=work, daemon=True)
        child.start()
        try:
            child.join()
        except KeyboardInterrupt:
            return
        if not joined.is_set():
            raise typer.Exit(max(child.exitcode or 1, 1))
        _say(f"trying again in {_RETRY_S} s")
        time.sleep(_RETRY_S)


def _exit_on_sigterm() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))


def _say(message: str) -> None:
    note(f"{datetime.now():%Y-%m-%d %H:%M:%S} {message}")


def _work(
    store: str | None, address: str | None, panel: Any, every_s: float, share: float, joined: Any
) -> None:
    from passport.cluster.probing.watch import Schedule, Watcher

    threading.Thread(target=_follow_parent, daemon=True).start()
    try:
        with cluster_head(store, address) as head:
            _say(f"watching every {format_seconds(every_s)}, into {':'.join(head.ask('location'))}")
            watcher = Watcher(head, panel, Schedule(every_s, share), _say)
            watcher.call_roll(time.time())  # so that a store that cannot be written ends it at once
            joined.set()
            _exit_on_sigterm()  # Ray's handler prints a stack, as for a crash
            try:
                watcher.run()
            except Exception as error:
                _say(one_line(error))
                if address:
                    os._exit(1)  # a tidy exit would wait for the head
    except PassportError as error:
        note(f"passport: {error}")
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except KeyboardInterrupt:
        pass


def _follow_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
