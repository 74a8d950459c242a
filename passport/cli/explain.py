"""`passport explain`."""

from dataclasses import replace
from typing import Annotated

import typer

from passport.cli.failed_probes import failed_probes, tell_of_failed_probes
from passport.cli.options import (
    CLASS_HELP,
    AskOption,
    DtypeOption,
    Format,
    FormatOption,
    SizeOption,
    StoreOption,
    note,
    reading,
)
from passport.cli.output import print_rows
from passport.model.classes import class_key, find_dtype, make_problem
from passport.model.errors import UsageError
from passport.model.units import counted, format_size, parse_size

_MOST_FITTED = 20
_COLUMNS = ("device_id", "device_model", "compute_s", "copy_s", "queue_s", "finish_s", "basis", "reason")
_BASES = {
    "measured": "a sweep timed this size",
    "fitted": "estimated from other sizes, dtypes or thread counts",
    "borrowed": "taken from a like device",
    "roofline": "estimated from the device's top speeds, measured or assumed",
    "doubtful": "from a disturbed, unsteady or old result",
}
_GRAPH_COLUMNS = ("onward_s", "tail_s", "slack_s")


def explain(
    kernel_class: Annotated[str, typer.Argument(metavar="CLASS", help=CLASS_HELP)],
    size: SizeOption = None,
    shape: Annotated[
        str | None, typer.Option(metavar="MxKxN", help="For a matrix product, in place of --size.")
    ] = None,
    dtype: DtypeOption = "float32",
    cores: Annotated[int, typer.Option(min=1, metavar="N", help="Cores that the task asks for.")] = 1,
    ahead: Annotated[
        int, typer.Option(min=0, max=10**6, metavar="N", help="Such tasks that are queued before it.")
    ] = 0,
    behind: Annotated[
        int, typer.Option(min=0, max=10**5, metavar="N", help="Such tasks in a chain that reads its result.")
    ] = 0,
    from_node: Annotated[
        str | None,
        typer.Option(
            "--from", metavar="NODE", help="Where its inputs lie and its result goes. Default: this machine."
        ),
    ] = None,
    policy: Annotated[str, typer.Option(metavar="NAME", help="default, fastest or threshold.")] = "default",
    store: StoreOption = None,
    address: AskOption = None,
    format: FormatOption = Format.table,
) -> None:
    """Say where a task would run: each device's compute, copy and queue time, or why it is ruled out."""
    from passport.cost import profiles_of
    from passport.estimates import matmul_models, stored_class
    from passport.kernels.host import node_name
    from passport.placement import explain as why
    from passport.placement.policy import find_policy

    if shape and size:
        raise UsageError("give --size or --shape, not both")
    dtype, chosen, sides = find_dtype(dtype), find_policy(policy), _parse_shape(shape) if shape else None
    wanted = make_problem("", "", dtype, sides).size if sides else parse_size(size) if size else None
    with reading(store, address) as source:
        entry = stored_class(kernel_class, source)
        if sides and entry.name != "dense_linear":
            raise UsageError(f"only a matrix product has a shape: give {entry.name} a --size")
        profiles = [replace(p, ray_node_id=p.node) for p in profiles_of(*source.profile_tables()).values()]
        links = source.links()
        # A node without devices is known only by its links.
        nodes = {profile.node for profile in profiles} | {node for link in links for node in link[:2]}
        named = from_node or node_name()
        home = named if named in nodes else source.find_node(from_node) if from_node else None
        work = why.typical_work(entry.name, dtype, wanted or entry.reference_size, cores, home)
        planner = why.planner_with(profiles, chosen, [work] * ahead, links if home else (), home)
        verdicts = why.explain_chain(planner, work, behind)
        cpus = [v.device_id for v in verdicts if v.device_kind == "cpu" and entry.name == "dense_linear"]
        models = matmul_models(source, cpus[:_MOST_FITTED], dtype)
        failed = failed_probes(source, {v.device_id for v in verdicts if v.chosen})
    sides = sides or (wanted or entry.reference_size,) * 3
    tiled = {id_: model.preferred(*sides) for id_, model in models.items()}
    rows = [
        (*v, name, models[v.device_id].predict(name, *sides) if name else None)
        for v in verdicts
        for name in [tiled.get(v.device_id)]
    ]
    extra = ("tiled_kernel", "tiled_s")
    shown = (*_COLUMNS, *(_GRAPH_COLUMNS if behind else ()), *(extra if models else ()))
    print_rows((*why.Verdict._fields, *extra), rows, format, shown, reason="why not", tiled_s="its time")
    if format == Format.table and verdicts:
        _print_legend({v.basis for v in verdicts}, chain=bool(behind))
    if class_key(kernel_class) in entry.ops[1:]:
        note(f"These times are those of {entry.ops[0]}, which stands for all of {entry.name}.")
    if verdicts and verdicts[0].chosen:
        task = f"{entry.name} task of size {format_size(wanted or entry.reference_size)}"
        queued = f", with {counted(ahead, 'task')} queued before it" * bool(ahead)
        note(f"The {task} goes to {verdicts[0].device_id}{queued}.")
    tell_of_failed_probes(failed)
    if len(nodes) > 1:
        note(f"Its data is on {home}." if home else "Copies between nodes are not counted: give --from NODE.")


def _print_legend(bases: set[str | None], chain: bool) -> None:
    if meanings := [f'"{basis}": {meaning}' for basis, meaning in _BASES.items() if basis in bases]:
        note(f"Basis {'; '.join(meanings)}.")
    if chain:
        note("Onward: what the next task loses by a result made there. It is part of the finish.")
        note("Tail: the chain that waits for the task. Slack: how much later it could finish at no cost.")


def _parse_shape(text: str) -> tuple[int, int, int]:
    sides = text.lower().replace(",", "x").replace("×", "x").split("x")
    if len(sides) != 3:
        raise UsageError(f"{text!r} is not a shape: write m, k and n like 32x4096x1024")
    return parse_size(sides[0]), parse_size(sides[1]), parse_size(sides[2])
