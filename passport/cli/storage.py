"""Commands that look after the store."""

from pathlib import Path
from typing import Annotated

import typer

from passport.cli.options import AskOption, StoreOption, note, writing
from passport.model.errors import UsageError
from passport.model.units import counted, parse_duration

PathArgument = Annotated[Path, typer.Argument(metavar="PATH", help="A file that ends in .json or .parquet.")]


def _is_json(path: Path) -> bool:
    if path.suffix.lower() not in (".json", ".parquet"):
        raise UsageError(f"{path}: the name must end in .json or .parquet")
    return path.suffix.lower() == ".json"


def export(
    path: PathArgument,
    node: Annotated[str | None, typer.Option(metavar="NAME", help="Only this node's.")] = None,
    newer_than: Annotated[
        str | None, typer.Option(metavar="AGE", help="Only passports under this age, such as 30d.")
    ] = None,
    older_than: Annotated[
        str | None, typer.Option(metavar="AGE", help="Only passports over this age, such as 7d.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
    store: StoreOption = None,
    address: AskOption = None,
) -> None:
    """Write the passports, with links, readings and soaks, to one file for `passport import`."""
    from passport.model.files import write_file

    as_json, ages_s = (
        _is_json(path),
        [parse_duration(age) if age else None for age in (newer_than, older_than)],
    )
    if path.exists() and not force:
        raise UsageError(f"{path} exists: give another name, or --force")
    with writing(store, address) as service:
        data, count = service.ask("apply", "transfer.export", as_json, node, *ages_s)
    write_file(path, data)
    note(f"Wrote {counted(count, 'passport')} to {path}.")


def import_(path: PathArgument, store: StoreOption = None, address: AskOption = None) -> None:
    """Add the passports of an exported file: all or none, and each only once."""
    from passport.model.files import read_bytes
    from passport.registry.export_reading import MAX_BYTES

    as_json, data = _is_json(path), read_bytes(path, MAX_BYTES)
    with writing(store, address) as service:
        added, known = service.ask("apply", "transfer.import_", str(path), data, as_json)
    note(f"Added {counted(added, 'passport')}." + f" The store had {known:,} already." * bool(known))


def prune(
    older_than: Annotated[
        str,
        typer.Option(metavar="AGE", help="Delete sweeps over this age, such as 180d.", show_default=False),
    ],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    store: StoreOption = None,
    address: AskOption = None,
) -> None:
    """Delete old sweeps for good. Verdicts, findings and baselines stay."""
    older_s = parse_duration(older_than)
    with writing(store, address) as service:
        gone, kept = service.ask("apply", "repair.prune", older_s, dry_run)
    note(f"{'Would delete' if dry_run else 'Deleted'} {counted(gone, 'sweep')}.")
    if kept:
        note(
            f"{counted(kept, 'old sweep stays', 'old sweeps stay')}, "
            "for the newest passport of a device in use, or to show a fault."
        )
