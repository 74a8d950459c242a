"""Keeping each series' track, and the store's summary, up to date."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from passport.drift import tracks as tracking
from passport.store import summary
from passport.store.database import Database, named_query
from passport.store.folder import SUFFIX
from passport.store.writer import read_file

_CHUNK = 2_000_000  # readings
_ACCEPTS = (
    "SELECT hash(device_id), list(epoch(recorded_at)) FROM stored_verdicts WHERE action = 'accept' GROUP BY 1"
)
_HASH = "SELECT hash('passport', 1::BIGINT, NULL::BIGINT, 1::INTEGER)::VARCHAR"


def structured(cursor: Any, dtype: np.dtype[Any]) -> Any:
    columns = cursor.fetchnumpy()
    rows = np.empty(len(columns["key"]), dtype)
    for name in dtype.names or ():
        rows[name] = columns[name]
    return rows


def stored_tracks(database: Database) -> Any:
    """Those of the summary. None without one, or if its keys are hashes of another version of DuckDB."""
    if not database.listing.summary:
        return None
    table = read_file(database.folder, f"{database.listing.summary}/tracks{SUFFIX}")
    if table.column_names[0] != _key_column(database):
        return None
    tracks = np.empty(len(table), tracking.TRACK)
    for name, column in zip(tracking.TRACK.names or (), table.columns, strict=True):
        tracks[name] = column.to_numpy()
    return tracks


def current_tracks(database: Database) -> Any:
    tracks, listing = stored_tracks(database), database.listing
    batches = set(listing.files["sweeps"] if tracks is None else listing.tail("sweeps"))
    tracks = np.zeros(0, tracking.TRACK) if tracks is None else tracks
    ordered = [batch for batch, _ in database.run(named_query("batches")).fetchall() if batch in batches]
    accepts = database.run(_ACCEPTS).fetchall()
    with database.with_tail(ordered) as view:
        for chunk in _chunks(view.stream(named_query("readings"))):
            key, at, value, threads, device = (column.to_numpy() for column in chunk.columns)
            tracks = tracking.advance(
                tracks,
                tracking.Readings(
                    key, at, value, tracking.assumed_noise(threads), _accepted_at(accepts, device, at)
                ),
            )
    return tracks


def _chunks(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    """Large ones, since each costs a pass over all tracks."""
    held, rows = [], 0
    for batch in batches:
        held.append(batch)
        if (rows := rows + len(batch)) >= _CHUNK:
            yield pa.Table.from_batches(held)
            held, rows = [], 0
    if rows:
        yield pa.Table.from_batches(held)


def _accepted_at(accepts: list[tuple[int, list[float]]], device: Any, at: Any) -> Any:
    """For each reading, when its device was last accepted before it; 0 if never."""
    found = np.zeros(len(at))
    if accepts:
        most = max(len(times) for _, times in accepts)
        table = np.array([*(times + [0.0] * (most - len(times)) for _, times in accepts), [0.0] * most])
        rows = (
            pc.index_in(device, pa.array([key for key, _ in accepts], pa.uint64())).fill_null(-1).to_numpy()
        )
        for column in table.T:
            found = np.maximum(found, column[rows] * (column[rows] < at))
    return found


def summarise(database: Database, tracks: Any) -> None:
    names = tracking.TRACK.names or ()
    columns = [np.ascontiguousarray(tracks[name]) for name in names]
    summary.write(database, {"tracks": pa.table(columns, [_key_column(database), *names[1:]])})


def _key_column(database: Database) -> str:
    return f"key_{database.run(_HASH).fetchall()[0][0]}"
