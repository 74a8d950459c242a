"""`passport explain`."""

from typing import Annotated

import typer

from passport.cli.options import AskOption, DtypeOption, Format, FormatOption, StoreOption, note, reading
from passport.cli.output import print_rows
from passport.model.classes import find_class, find_dtype
from passport.model.units import parse_size

_COLUMNS = ("node", "device_model", "compute_s", "copy_s", "queue_s", "finish_s", "basis", "reason")


def explain(
    kernel_class: Annotated[str, typer.Argument(metavar="CLASS")],
    size: Annotated[
        str | None, typer.Option(metavar="N", help="Such as 4096, 1e6 or 2^20. Default: the reference.")
    ] = None,
    dtype: DtypeOption = "float32",
    cores: Annotated[int, typer.Option(min=1, metavar="N", help="Cores that the task asks for.")] = 1,
    ahead: Annotated[
        int, typer.Option(min=0, max=10**6, metavar="N", help="Such tasks that are queued before it.")
    ] = 0,
    policy: Annotated[str, typer.Option(metavar="NAME", help="default, fastest or threshold.")] = "default",
    store: StoreOption = None,
    address: AskOption = None,
    format: FormatOption = Format.table,
) -> None:
    """Where a task would run: each device's compute, copy and queue time, or why it is ruled out."""
    from passport.cost import profiles_of
    from passport.placement import explain as why
    from passport.placement.policy import find_policy

    entry, dtype, chosen = find_class(kernel_class), find_dtype(dtype), find_policy(policy)
    work = why.typical_work(entry.name, dtype, parse_size(size) if size else entry.reference_size, cores)
    with reading(store, address) as source:
        profiles = profiles_of(*source.profile_tables())
    verdicts = why.explain(why.planner_with(list(profiles.values()), chosen, [work] * ahead), work)
    print_rows(why.Verdict._fields, verdicts, format, _COLUMNS)
    if verdicts and verdicts[0].chosen:
        note(f"It goes to {verdicts[0].device_id}, with {ahead} task(s) queued before it.")
