"""Options that several commands share, and the store that they name."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from enum import StrEnum
from typing import Annotated, Any

import typer

FOUND_TROUBLE = 3
RECENT_SWEEPS = 400  # that a glance at history reads
CLASS_HELP = "Such as fft or dense_linear, or an op such as gemm."


class Format(StrEnum):
    table = "table"
    json = "json"
    csv = "csv"


StoreOption = Annotated[
    str | None,
    typer.Option(
        "--store",
        metavar="PATH",
        help="A folder, or s3://bucket/prefix. Default: PASSPORT_STORE, else your data folder.",
    ),
]
AddressOption = Annotated[
    str | None,
    typer.Option(
        "--address", metavar="HOST:PORT", help="The cluster. Default: RAY_ADDRESS, else this machine's Ray."
    ),
]
AskOption = Annotated[
    str | None,
    typer.Option(
        "--address", metavar="HOST:PORT", help="Ask this cluster's head, instead of opening the store here."
    ),
]
FormatOption = Annotated[Format, typer.Option("--format", case_sensitive=False, help="How to print rows.")]
SizeOption = Annotated[
    str | None,
    typer.Option(metavar="N", help="Such as 4096, 1e6 or 2^20. Default: the class's reference size."),
]
NodesOption = Annotated[list[str] | None, typer.Option(metavar="NAME", help="Only this node. Repeatable.")]
DtypeOption = Annotated[
    str, typer.Option("--dtype", metavar="T", help="float32, float64, float16, bfloat16 or tf32.")
]


def note(message: str) -> None:
    print(message, file=sys.stderr)


@contextmanager
def stdout_kept_for_rows() -> Iterator[None]:
    """Meanwhile all that Ray prints goes to stderr."""
    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


@contextmanager
def cluster_head(store: str | None, address: str | None) -> Iterator[Any]:
    """The registry actor."""
    with stdout_kept_for_rows():
        from passport.cluster.nodes.head import head
        from passport.cluster.runtime.connect import connect

        connect(address, quiet=True)
        with head(store) as actor:
            yield actor


class _HeadStore:
    """The head's Store, from afar."""

    def __init__(self, actor: Any) -> None:
        self._actor = actor
        self.path = ":".join(actor.ask("location"))

    def __getattr__(self, method: str) -> Any:
        def call(*arguments: Sequence[Any]) -> Any:
            return self._actor.ask("read", method, arguments)

        return call


@contextmanager
def reading(store: str | None, address: str | None, needs_sweeps: bool = True) -> Iterator[Any]:
    """The Store to read: opened directly and without Ray, unless an address is given."""
    if address:
        with cluster_head(store, address) as actor:
            yield _announced(_HeadStore(actor), needs_sweeps)
    else:
        from passport.store import Store

        yield _announced(Store(store), needs_sweeps)


@contextmanager
def writing(store: str | None, address: str | None) -> Iterator[Any]:
    """The registry's service: here and without Ray, unless an address is given."""
    if address:
        with cluster_head(store, address) as actor:
            yield actor
    else:
        from passport.registry.service import StoreService

        yield StoreService(store)


def _announced(store: Any, needs_sweeps: bool) -> Any:
    if store.is_empty():  # of sweeps
        if not store.rows("SELECT 1 FROM benches UNION ALL SELECT 1 FROM task_runs LIMIT 1")[1]:
            note(f"The store at {store.path} is empty. `passport sweep` fills it.")
        elif needs_sweeps:
            note(f"The store at {store.path} has no sweep yet. Run `passport sweep`.")
    return store
