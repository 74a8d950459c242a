"""`passport doctor`."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Annotated, Any

import typer

from passport.cli.options import (
    FOUND_TROUBLE,
    AddressOption,
    Format,
    FormatOption,
    StoreOption,
    cluster_head,
    writing,
)
from passport.cli.output import print_rows
from passport.model.errors import PassportError
from passport.model.settings import setting
from passport.model.units import counted

if TYPE_CHECKING:
    from passport.cluster.nodes.diagnosis import Diagnosis


def doctor(
    fix: Annotated[
        bool, typer.Option("--fix", help="Restore damaged files of the store, or set them aside.")
    ] = False,
    store: StoreOption = None,
    address: AddressOption = None,
    format: FormatOption = Format.table,
) -> None:
    """Check the cluster, each node's software and the store, and say how to fix each fault."""
    from passport.cluster.nodes import diagnosis
    from passport.cluster.runtime import connect
    from passport.kernels import software

    found: list[Diagnosis] = []
    service = None
    with ExitStack() as stack:
        if address := setting("address", address) or connect.local_address():
            try:
                service = stack.enter_context(cluster_head(store, address))
                found += diagnosis.of_nodes()
            except PassportError as error:
                silent = isinstance(error, connect.UnreachableError)  # a refusal brings its own advice
                advice = "check the address, and that `ray start --head` runs there" if silent else None
                found.append(diagnosis.Diagnosis("cluster", "fault", str(error), advice))
        else:
            found.append(
                diagnosis.Diagnosis("cluster", "ok", "none is named or running: a sweep starts its own Ray")
            )
        if service is None:
            found += diagnosis.of_setup(software.inspect())
        found += _store(service or stack.enter_context(writing(store, None)), fix)
    print_rows(diagnosis.Diagnosis._fields, found, format)
    if any(each.status == "fault" for each in found):
        raise typer.Exit(FOUND_TROUBLE)


def _store(service: Any, fix: bool) -> Iterator["Diagnosis"]:
    from passport.cluster.nodes.diagnosis import Diagnosis

    try:
        place = ":".join(service.ask("location"))
        count, faults = service.ask("apply", "repair.find_faults")
        if fix and faults:
            home = service.ask("apply", "repair.set_aside", faults)
            yield from (
                Diagnosis(
                    "store",
                    "note",
                    f"{file} is set aside in {home}, and its rows are restored if a copy had them: {cause}",
                )
                for file, cause in faults
            )
        elif faults:
            advice = "restore it from a backup, or repair it with `passport doctor --fix`"
            yield from (Diagnosis("store", "fault", f"{file}: {cause}", advice) for file, cause in faults)
        else:
            yield Diagnosis("store", "ok", f"{place}: {counted(count, 'file')}, none damaged")
        service.ask("apply", "repair.try_writing")
    except PassportError as error:
        advice = "check its permissions, free space or AWS_* variables, or name another with --store"
        yield Diagnosis("store", "fault", str(error), None if "upgrade" in str(error) else advice)
