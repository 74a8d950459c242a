"""The `passport` command. Each command imports what it needs when it runs, to keep start-up short."""

import sys
from collections.abc import Sequence

import typer

from passport.cli import explain, measure, query
from passport.model.errors import PassportError, UsageError

app = typer.Typer(
    help="Measure the CPUs and GPUs of a Ray cluster, and ask which is fastest at what.",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (measure.sweep, query.fastest, query.show, query.sql, explain.explain):
    app.command()(command)


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        app(arguments, prog_name="passport")
    except PassportError as error:
        print(f"passport: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
