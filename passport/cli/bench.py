"""The command that times a user's own function."""

from pathlib import Path
from typing import Annotated, Any

import typer

from passport.cli.options import (
    FOUND_TROUBLE,
    AddressOption,
    Format,
    FormatOption,
    NodesOption,
    StoreOption,
    note,
    stdout_kept_for_rows,
)
from passport.cli.output import print_records, print_rows
from passport.cli.signals import end_as_on_ctrl_c
from passport.model.units import parse_duration


def bench(
    target: Annotated[
        str, typer.Argument(metavar="FILE:FUNCTION", help="Such as work.py:main, or package.module:main.")
    ],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[ARGUMENT]...",
            help="Python expressions, such as 1000, 'np.ones((512, 512))' or 'steps=10'.",
        ),
    ] = None,
    device: Annotated[
        list[str] | None,
        typer.Option(
            metavar="cpu|gpu", help="Repeatable. Default: a task's own devices; CPUs for a plain function."
        ),
    ] = None,
    node: NodesOption = None,
    by: Annotated[
        str, typer.Option(metavar="device|instance-type", help="What a row stands for.")
    ] = "device",
    prices: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A CSV file of instance types or nodes, and dollars an hour."),
    ] = None,
    timeout: Annotated[
        str | None, typer.Option(metavar="TIME", help="For one run. Default: the task's, or 60s.")
    ] = None,
    tolerance: Annotated[
        float, typer.Option(metavar="X", help="By how much the numbers in results may differ, relatively.")
    ] = 1e-3,
    working_dir: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Send this folder along, and run the function in it."),
    ] = None,
    store: StoreOption = None,
    address: AddressOption = None,
    format: FormatOption = Format.table,
) -> None:
    """Time your own function on every device that suits it."""
    timeout_s = parse_duration(timeout) if timeout else None
    with stdout_kept_for_rows():
        from passport.cli.functions import evaluate, load_function
        from passport.cluster.benching.bench import Request, run_bench
        from passport.cluster.runtime.connect import connect, live_nodes

        function, module = load_function(target)
        request = Request.of(
            function,
            *evaluate(arguments or (), module),
            device or (),
            node or (),
            by,
            prices,
            timeout_s,
            tolerance,
        )
        connect(address, quiet=True)
        end_as_on_ctrl_c()
        note(f"Timing {target} ...")
        names, rows = run_bench(request, {"working_dir": working_dir} if working_dir else None, store)
        has_gpus = any(each["Resources"].get("GPU") for each in live_nodes().values())
    if format == Format.table:
        _print_for_people(rows)
    else:
        print_rows(names, [list(row.values()) for row in rows], format)
    if has_gpus and not device and request.task is not function and "gpu" not in request.kinds:
        note(
            "GPUs were left out. With `--device cpu --device gpu`, NumPy arguments reach them as CuPy arrays."
        )
    if any(row["status"] not in ("ok", "skipped") for row in rows):
        raise typer.Exit(FOUND_TROUBLE)


def _print_for_people(rows: list[dict[str, Any]]) -> None:
    for row in rows:
        remarks = (
            row["status"] != "ok" and row["status"],
            row["reason"],
            row["shared"] and "another process was using the device",
            row["slowdown"] and f"{row['slowdown']:.2f}× slower than before",
        )
        row["note"] = ": ".join(filter(None, remarks)) or None
    wanted = ["rank", "instance_type", "devices" if "devices" in rows[0] else None, "node", "device_model"]
    wanted += [
        "latency_s",
        "spread_s",
        "round_trip_s" if any(r["device_kind"] == "gpu" for r in rows) else None,
    ]
    wanted += ["runs_per_dollar", "note"]
    print_records(rows, [name for name in wanted if name and any(row[name] is not None for row in rows)])
