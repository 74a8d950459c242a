"""`passport watch`. Ray ends a program that loses its head, so a child does the work, and is restarted."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from contextlib import closing, suppress
from datetime import datetime
from typing import Annotated, Any

import typer

from passport.cli.options import AddressOption, StoreOption, cluster_head, note
from passport.cli.signals import end_as_on_ctrl_c
from passport.model.errors import PassportError, UsageError, one_line
from passport.model.settings import setting
from passport.model.units import format_seconds, parse_duration

_RETRY_S = 5
_LONGEST_EXIT_S = 25
_LONGEST_LOOK_S = 10  # between two looks for findings


def watch(
    context: typer.Context,
    every: Annotated[
        str | None, typer.Option(metavar="TIME", help="How often to measure each device. Default: 1h.")
    ] = None,
    max_percent: Annotated[
        float,
        typer.Option(min=0.001, max=100, metavar="P", help="The most of a node's time that sweeps may take."),
    ] = 1.0,
    panel: Annotated[
        str, typer.Option(metavar="NAME|FILE", help="quick, standard, full, or a TOML file.")
    ] = "quick",
    notify: Annotated[
        list[str] | None,
        typer.Option(
            metavar="URL",
            help="Tell a webhook, or an Apprise URL for Slack, e-mail and more, when a finding begins or "
            "ends. Repeatable. Default: PASSPORT_NOTIFY, which keeps secrets off the command line.",
        ),
    ] = None,
    commands: Annotated[
        list[str] | None,
        typer.Option(
            "--exec",
            metavar="COMMAND",
            help="Run this when a finding begins or ends, with no shell. It gets the finding as JSON on "
            "stdin and in PASSPORT_* variables. Repeatable.",
        ),
    ] = None,
    store: StoreOption = None,
    address: AddressOption = None,
) -> None:
    """Sweep idle devices on a schedule, until stopped."""
    from passport.alerts.announcer import Announcer, announcing
    from passport.alerts.destinations import destinations
    from passport.alerts.relay import Relay
    from passport.cluster.runtime.connect import local_address
    from passport.model.panel import load_panel

    if context.args:  # Typer's own message would quote them, secrets and all
        raise UsageError("watch takes only options: repeat --notify for each URL, and quote a whole command")
    every_s = parse_duration(setting("every", every) or "1h")
    relay, urls = Relay(), " ".join(notify or [setting("notify") or ""]).split() or notify or []
    os.environ.pop("PASSPORT_NOTIFY", None)  # neither commands nor Ray's workers need its secrets
    announcers = [Announcer(each, relay.ask, _say) for each in destinations(urls, commands or [])]
    # Settled once, so that while the head restarts it does not start a Ray of its own.
    address = setting("address", address) or local_address()
    work = store, address, load_panel(panel), every_s, max_percent / 100
    end_as_on_ctrl_c()
    with (
        suppress(KeyboardInterrupt),
        closing(relay),
        announcing(announcers, min(every_s / 4, _LONGEST_LOOK_S)),
    ):
        _keep_working(work, relay)


def _keep_working(work: tuple[Any, ...], relay: Any) -> None:
    context = multiprocessing.get_context("spawn")
    joined = context.Event()
    while True:
        relay.pipe, pipe = context.Pipe()
        child = context.Process(target=_work, args=(*work, joined, pipe), daemon=True)
        with pipe:
            child.start()
        child.join()
        if not joined.is_set():
            raise typer.Exit(max(child.exitcode or 1, 1))
        _say(f"trying again in {_RETRY_S} s")
        time.sleep(_RETRY_S)


def _let_it_finish() -> None:
    """After Ctrl-C, the parent's SIGTERM would break into Ray's shutdown."""
    signal.signal(signal.SIGTERM, lambda *_: None)
    deadline = threading.Timer(_LONGEST_EXIT_S, os._exit, (1,))
    deadline.daemon = True
    deadline.start()


def _say(message: str) -> None:
    note(f"{datetime.now():%Y-%m-%d %H:%M:%S} {message}")


def _work(
    store: str | None, address: str | None, panel: Any, every_s: float, share: float, joined: Any, pipe: Any
) -> None:
    from passport.alerts.announcer import STOPPING_S
    from passport.alerts.relay import serve
    from passport.cluster.probing.watch import Schedule, Watcher

    threading.Thread(target=_follow_parent, daemon=True).start()
    try:
        with cluster_head(store, address) as head:
            _say(f"watching every {format_seconds(every_s)}, into {':'.join(head.ask('location'))}")
            watcher = Watcher(head, panel, Schedule(every_s, share), _say)
            watcher.call_roll(time.time())  # so that a store that cannot be written ends it at once
            joined.set()
            end_as_on_ctrl_c()  # Ray's handler prints a stack, as for a crash
            serving = threading.Thread(target=serve, args=(pipe, head.ask), daemon=True)
            serving.start()
            try:
                watcher.run()
            except (KeyboardInterrupt, SystemExit):
                _let_it_finish()
                serving.join(STOPPING_S)  # the parent may have a last delivery to record
                raise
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
