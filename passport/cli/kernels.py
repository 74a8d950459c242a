"""`passport kernels`."""

import re
from typing import Annotated, Any

import typer

from passport.cli.options import AskOption, Format, FormatOption, StoreOption, note, reading
from passport.cli.output import print_rows
from passport.model.errors import UsageError, unknown

_COLUMNS = (
    "kernel_class",
    "op",
    "backend",
    "name",
    "family",
    "dtypes",
    "tile",
    "preference",
    "runs",
    "reason",
)
# A CPU that has one of these has those before it too.
_LADDERS = {
    "x86_64": ("sse", "sse2", "ssse3", "sse4_1", "sse4_2", "avx", "f16c", "fma", "avx2", "avx512f"),
    "aarch64": ("asimd", "sve", "sve2"),
}


def kernels(
    isa: Annotated[
        list[str] | None,
        typer.Option(metavar="NAMES", help="Audit a CPU that has these, such as avx2 or neon."),
    ] = None,
    capability: Annotated[
        float | None, typer.Option(metavar="X.Y", help="Audit a GPU of this compute capability.")
    ] = None,
    node: Annotated[str | None, typer.Option(metavar="NAME", help="Audit a node, by its passport.")] = None,
    panel: Annotated[str | None, typer.Option(metavar="FILE", help="Add this panel's plugins.")] = None,
    store: StoreOption = None,
    address: AskOption = None,
    format: FormatOption = Format.table,
) -> None:
    """List the kernels, and whether each can run here or on another machine."""
    from passport.kernels import catalogue, gpus, host
    from passport.model.classes import CLASSES
    from passport.model.panel import load_panel
    from passport.model.records import Device, record_of

    if panel:
        load_panel(panel)
    if node and (isa or capability):
        raise UsageError("give --node, or describe a machine with --isa and --capability, but not both")
    if node:
        with reading(store, address) as source:
            rows = source.named_records("node_descriptions", [source.find_node(node)])
        devices = [record_of(Device, row) for row in rows]
    elif isa or capability:
        facts = {
            "cpu": _described_cpu(isa) if isa else None,
            "gpu": capability and {"compute_capability": capability},
        }
        devices = [Device(device_id=k, device_kind=k, device_model=k, **f) for k, f in facts.items() if f]
    else:
        devices = [host.describe_cpu("here"), *gpus.discover().visible]
    class_of, listed = {op: entry.name for entry in CLASSES.values() for op in entry.ops}, []
    for spec in catalogue.specs():
        alike = [device for device in devices if device.device_kind == spec.device_kind] or devices
        obstacles, unbuilt = [spec.obstacle(device) for device in alike], catalogue.unbuilt(spec)
        # What is installed on another machine cannot be told from here.
        reason = obstacles[0] if all(obstacles) else None if node or isa or capability else unbuilt
        tile = f"{spec.mr}x{spec.nr}" if spec.mr else None
        derived = {"tile": tile, "preference": spec.preference, "built": not unbuilt, "runs": not reason}
        listed.append({"kernel_class": class_of.get(spec.op), **dict(spec), **derived, "reason": reason})
    listed.sort(key=lambda row: (row["kernel_class"] or "", row["op"], row["backend"], -row["preference"]))
    print_rows(
        list(listed[0]),
        [tuple(row.values()) for row in listed],
        format,
        _COLUMNS,
        name="kernel",
        reason="why not",
    )
    if format == Format.table:
        note("A higher preference only breaks ties, and orders kernels that were not measured.")


def _described_cpu(given: list[str]) -> dict[str, Any]:
    from passport.kernels.host import ISA

    spelt = re.split(r"[\s,+]+", " ".join(given).strip().lower().replace(".", "_").replace("-", ""))
    names = {{"neon": "asimd", "avx512": "avx512f"}.get(name, name) for name in spelt if name}
    for name in names:
        if not ISA.fullmatch(name):
            raise unknown("instruction set", name, (*_LADDERS["x86_64"], *_LADDERS["aarch64"], "neon"))
    arch = "aarch64" if names & set(_LADDERS["aarch64"]) else "x86_64"
    ladder = _LADDERS[arch]
    return {
        "arch": arch,
        "isa": sorted(names.union(*(ladder[: ladder.index(n)] for n in names if n in ladder))),
    }
