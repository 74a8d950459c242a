"""Writing the store: take passports in one by one, then publish them together."""

import fcntl
import hashlib
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import IO, Any

import duckdb
import pyarrow as pa

from passport.model.errors import StoreError
from passport.model.records import Passport, Sweep
from passport.store.database import Database
from passport.store.encode import parquet, passport_table, schema, table_of
from passport.store.folder import SUFFIX, LocalFolder, reporting
from passport.store.layout import (
    MARKER,
    OPEN_SWEEP,
    Listing,
    check_format,
    incoming_names,
    new_name,
    published_name,
)


def create(folder: LocalFolder) -> None:
    if not check_format(folder):
        folder.write({MARKER: b"A Passport store. This file's name gives the version of its format.\n"})


def append(folder: LocalFolder, table: str, rows: Iterable[Mapping[str, Any]]) -> None:
    """Add rows to a table that does not belong to a sweep."""
    create(folder)
    folder.write({published_name(table, new_name()): parquet(table_of(table, rows), compact=True)})


class Batch:
    """The passports of an open sweep. Its lock tells other writers that it is not abandoned."""

    def __init__(self, folder: LocalFolder, sweep: Sweep) -> None:
        create(folder)
        self.folder = folder
        self.name = new_name()
        path = folder.lock_path(self.name)
        with reporting("write", folder):
            path.parent.mkdir(parents=True, exist_ok=True)
            self._lock = path.open("w")
            fcntl.flock(self._lock, fcntl.LOCK_EX)
        folder.write(
            {f"incoming/{self.name}/{OPEN_SWEEP}": parquet(table_of("sweeps", [sweep.model_dump()]))}
        )

    def add(self, passport: Passport, measured_at: datetime) -> None:
        """Once this returns, the passport is on disk and in the views."""
        stem = hashlib.sha256(passport.node.encode()).hexdigest()[:20]
        data = parquet(passport_table(passport, measured_at))
        self.folder.write({f"incoming/{self.name}/node-{stem}{SUFFIX}": data})

    def publish(self, sweep: Sweep) -> None:
        with self._lock:
            _publish(self.folder, self.name, sweep)


def publish_abandoned(folder: LocalFolder) -> None:
    """Finish the batches whose registry died."""
    for batch in folder.entries("incoming"):
        # A batch is locked before its first file appears, so an empty one may be just starting.
        started = incoming_names(folder, batch) or folder.exists(published_name("sweeps", batch))
        if started and (lock := _seize(folder, batch)):
            with lock:
                _publish(folder, batch, None)


def _seize(folder: LocalFolder, batch: str) -> IO[str] | None:
    with reporting("write", folder):
        try:
            lock = folder.lock_path(batch).open("a")
        except FileNotFoundError:
            return None
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.close()
            return None
    return lock


def _publish(folder: LocalFolder, batch: str, closing: Sweep | None) -> None:
    """Safe to repeat after a crash at any point: it writes the same rows under the same names."""
    if not folder.exists(published_name("sweeps", batch)):
        tables = _gather(folder, batch)
        if closing:
            tables["sweeps"] = table_of("sweeps", [closing.model_dump()])
        folder.write({published_name(name, batch): parquet(t, compact=True) for name, t in tables.items()})
    folder.delete_folder(f"incoming/{batch}")


def _gather(folder: LocalFolder, batch: str) -> dict[str, pa.Table]:
    database = Database(folder, Listing([], incoming_names(folder, batch)))
    queries = {
        "measurements": "FROM stored_measurements ORDER BY device_id, op, dtype, size, kernel, threads",
        "passports": "FROM stored_passports ORDER BY device_id",
        "sweeps": "FROM stored_sweeps",
    }
    try:
        with database.connection as connection:
            return {
                name: connection.sql(database.prepare(query)).to_arrow_table().cast(schema(name))
                for name, query in queries.items()
            }
    except duckdb.Error as error:
        raise StoreError(f"damaged file in {folder}/incoming/{batch}: {error}") from error
