"""Keeping each series' track, and the store's summary, up to date."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from passport.drift import tracks as tracking
from passport.registry import baselines
from passport.store import checksums, summary
from passport.store.database import Database, named_query
from passport.store.folder import SUFFIX
from passport.store.layout import BATCH_TABLES, newest_manifest, published_name, summary_names
from passport.store.writer import read_file

_CHUNK = 2_000_000  # readings
_ACCEPTS = (
    "SELECT hash(device_id), list(epoch(recorded_at)) FROM stored_verdicts WHERE action = 'accept' GROUP BY 1"
)
_HASH = "SELECT hash('passport', 1::BIGINT, NULL::BIGINT, 1::INTEGER)::VARCHAR"


def _tracks_in(database: Database, home: str) -> Any:
    """Of a summary. None if its keys are hashes of another version of DuckDB."""
    table = read_file(database.folder, f"{home}/tracks{SUFFIX}")
    if table.column_names[0] != _key_column(database):
        return None
    tracks = np.empty(len(table), tracking.TRACK)
    for name, column in zip(tracking.TRACK.names or (), table.columns, strict=True):
        tracks[name] = column.to_numpy()
    return tracks


def _batches(database: Database) -> list[str]:
    published = set(database.listing.files["sweeps"])
    return [batch for batch, _ in database.run(named_query("batches")).fetchall() if batch in published]


def current_tracks(database: Database) -> tuple[Any, bool]:
    """The tracks, and whether there is a summary that could not be used for them."""
    listing, ordered = database.listing, _batches(database)
    tail = set(listing.tail("sweeps"))
    newest = ordered[len(ordered) - len(tail.intersection(ordered)) :]
    # An import or an abandoned sweep may belong before some that the summary has taken in.
    if listing.summary and tail.issuperset(newest):
        tracks = _tracks_in(database, listing.summary)
        if tracks is not None:
            return _replay(database, tracks, newest), False
    return _replay(database, baselines.load(database), ordered), bool(summary_names(database.folder))


def rescue_summary(database: Database) -> None:
    """A summary may be all that is left of some baselines: if files are lost, or version 0.1 pruned."""
    manifest, listing = newest_manifest(database.folder), database.listing
    if manifest is None:
        return
    if manifest.edition is None:
        names = [published_name(table, batch) for table in BATCH_TABLES for batch in listing.files["sweeps"]]
        checksums.list_unsealed(database.folder, names)
    elif manifest.covered["sweeps"].issubset(listing.files["sweeps"]) and (
        listing.baselines or not manifest.baselines
    ):
        return
    rescue_tracks(database, manifest.home, manifest.covered["sweeps"])


def rescue_tracks(database: Database, home: str, covered: Collection[str] = ()) -> None:
    """Keep a summary's tracks as baselines, if the other files would not give the same."""
    if (held := _tracks_in(database, home)) is None:
        return
    batches = _batches(database)
    held = _replay(database, held, [batch for batch in batches if batch not in covered])
    again = _replay(database, baselines.load(database), batches)
    places = tracking.find(again, held["key"])
    if (places < 0).any() or (again[places] != held).any():
        baselines.keep(database, np.concatenate([held, again[tracking.find(held, again["key"]) < 0]]))


def _replay(database: Database, tracks: Any, batches: list[str]) -> Any:
    accepts = database.run(_ACCEPTS).fetchall()
    with database.with_tail(batches) as view:
        for chunk in _chunks(view.stream(named_query("readings"))):
            key, at, value, threads, device = (column.to_numpy() for column in chunk.columns)
            noise, accepted_at = tracking.assumed_noise(threads), _accepted_at(accepts, device, at)
            tracks = tracking.advance(tracks, tracking.Readings(key, at, value, noise, accepted_at))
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
