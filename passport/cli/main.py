"""The `passport` command. Each command imports what it needs when it runs, to keep start-up short."""

import atexit
import gc
import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import passport
from passport.cli import (
    bench,
    compare,
    doctor,
    explain,
    health,
    kernels,
    measure,
    pages,
    query,
    show,
    storage,
    sweeps,
    watch,
)
from passport.model.errors import PassportError, UsageError

# By job, as `--help` lists them.
COMMANDS: dict[str, list[Callable[..., None]]] = {
    "Measure": [measure.sweep, measure.check, bench.bench, watch.watch],
    "Ask what is fastest": [query.fastest, show.show, explain.explain, kernels.kernels, query.sql],
    "Follow changes": [health.drift, compare.compare, sweeps.sweeps, pages.report, pages.serve],
    "Act on a device": health.ACTIONS,
    "Look after the set-up and the store": [doctor.doctor, storage.export, storage.import_, storage.prune],
}


def _name(command: Callable[..., None]) -> str:
    return command.__name__.rstrip("_")


class _GroupedHelp(TyperGroup):
    """Typer groups commands only when Rich draws the help, and Rich is slow to import."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for job, commands in COMMANDS.items():
            summaries = (" ".join((each.__doc__ or "").split("\n\n")[0].split()) for each in commands)
            with formatter.section(job):
                formatter.write_dl(
                    [(_name(c).ljust(width), s) for c, s in zip(commands, summaries, strict=True)]
                )


app = typer.Typer(
    cls=_GroupedHelp,
    help="Measure the CPUs and GPUs of a Ray cluster, and ask which is fastest at what.",
    epilog="Start with `passport sweep`. `passport COMMAND --help` lists a command's options.",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in itertools.chain(*COMMANDS.values()):
    settings = {"allow_extra_args": command is watch.watch}  # which refuses them without quoting a secret
    app.command(_name(command), context_settings=settings)(command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"passport {passport.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit."),
    ] = False,
) -> None:
    pass


def main(arguments: Sequence[str] | None = None) -> None:
    atexit.register(gc.freeze)  # Python's last collection takes a sixth of a query's time, for nothing
    try:
        app(arguments, prog_name="passport")
    except PassportError as error:
        print(f"passport: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
