"""The only code that takes anything out of a store, and only when a user asks."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from passport.model.records import Sweep
from passport.registry import series
from passport.registry.registry import Registry
from passport.store import Store, summary, writer
from passport.store.encode import parquet, schema
from passport.store.folder import Folder
from passport.store.layout import BATCH_TABLES, LOGS, DamageError, Listing, new_name, published_name, stems


class Fault(NamedTuple):
    file: str
    cause: str


def prune(store: Store, older_s: float, dry_run: bool) -> tuple[int, int]:
    """Returns how many batches go, and how many old ones stay because devices in use depend on them."""
    folder = store.folder
    old = store.named_rows("prunable", [older_s])[1]
    doomed = [batch for batch, is_needed in old if not is_needed]
    if doomed and not dry_run:
        # What is normal for each series must outlive the sweeps that it was learned from.
        tracks = store.read(series.current_tracks, published_only=True)
        for batch in doomed:
            folder.delete_folder(f"incoming/{batch}")
            folder.delete(published_name(table, batch) for table in reversed(BATCH_TABLES))
        store.read(lambda database: series.summarise(database, tracks), published_only=True)
    return len(doomed), len(old) - len(doomed)


def find_faults(store: Store) -> tuple[int, list[Fault]]:
    """Read every file whole. Returns how many there are, and what is wrong."""
    folder = store.folder
    unpublished = {table: stems(folder, table) for table in BATCH_TABLES[:2]}
    listing = Listing.take(folder, summarised=False)
    files = {
        published_name(table, batch): table for table in BATCH_TABLES for batch in listing.files["sweeps"]
    }
    files |= {published_name(table, stem): table for table in LOGS for stem in listing.files[table]}
    files |= dict.fromkeys(listing.incoming, "")
    faults = []
    try:
        if home := Listing.take(folder).summary:
            files |= {f"{home}/{name}": "" for name in folder.entries(home) if name.endswith(".parquet")}
    except DamageError as error:
        faults.append(Fault(error.args[0].removeprefix(f"{folder}/"), error.args[1]))
    with ThreadPoolExecutor(min(pa.cpu_count(), 8)) as threads:
        faults += filter(None, threads.map(partial(_fault_of, folder), files, files.values()))
    known = {*listing.files["sweeps"], *folder.entries("incoming")}
    cause = "its sweep's record is missing, so no view shows it; an import or a prune may have been cut short"
    faults += [
        Fault(published_name(t, b), cause) for t, own in unpublished.items() for b in own if b not in known
    ]
    return len(files), faults


def _fault_of(folder: Folder, name: str, table: str) -> Fault | None:
    try:
        columns = writer.read_file(folder, name).column_names
    except DamageError as error:
        if folder.exists(name):
            return Fault(name, error.args[1])
        return Fault(name, "it is missing") if table else None  # the others go in the normal course of things
    if table and columns != schema(table).names:
        return Fault(name, f"it does not have the columns of {table}")
    return None


def try_writing(store: Store) -> None:
    if not store.is_empty():
        store.folder.write({".trial": b"trial"})
        store.folder.delete([".trial"])


def set_aside(store: Store, faults: list[Fault]) -> str:
    """Move the files to a folder, which is returned, and fill the gaps so that all else can be read."""
    folder, home = store.folder, f"damaged/{new_name()}"
    published = set(stems(folder, "sweeps"))
    for name, _ in sorted(faults):
        table, batch = name.partition("/")[0], Path(name).name.partition(".")[0]
        if folder.exists(name):
            folder.write({f"{home}/{name}": Path(folder.local([name])[0]).read_bytes()})
        if table in BATCH_TABLES and batch in published:
            stand_in = _sweeps_of(folder, batch) if table == "sweeps" else schema(table).empty_table()
            folder.write({name: parquet(stand_in, compact=True)})
        else:
            folder.delete([name])
    summary.clear(folder)
    Registry(store).judge()
    return f"{folder}/{home}"


def _sweeps_of(folder: Folder, batch: str) -> pa.Table:
    """As far as the batch's passports tell."""
    passports = writer.read_file(folder, published_name("passports", batch))
    found = passports.group_by("sweep_id").aggregate([("measured_at", "min"), ("node", "count_distinct")])
    sweeps = (
        Sweep(
            sweep_id=row["sweep_id"],
            panel="unknown",
            whole_cluster=False,
            started_at=row["measured_at_min"],
            nodes=row["node_count_distinct"],
        )
        for row in found.to_pylist()
    )
    return writer.sweeps_table(sweeps, batch)
