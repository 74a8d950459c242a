"""Keeping each series' track, and the store's summary, up to date."""

from typing import Any

import numpy as np
import pyarrow as pa

from passport.drift import tracks as tracking
from passport.store import summary
from passport.store.database import Database, named_query
from passport.store.folder import SUFFIX
from passport.store.writer import read_file

_NODES_AT_ONCE, _BATCHES_AT_ONCE = 1000, 1000  # bounds the memory that a replay of all history takes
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
    sizes = {
        batch: nodes for batch, nodes in database.run(named_query("batches")).fetchall() if batch in batches
    }
    groups: list[list[str]] = []
    room = 0.0
    for batch, nodes in (sizes | dict.fromkeys(sorted(batches - sizes.keys()), 0)).items():
        if room <= 0:
            groups.append([])
            room = _NODES_AT_ONCE
        groups[-1].append(batch)
        room -= max(nodes, _NODES_AT_ONCE / _BATCHES_AT_ONCE)
    for group in groups:
        with database.with_tail(group) as view:
            tracks = tracking.advance(tracks, structured(view.run(named_query("readings")), tracking.READING))
    return tracks


def summarise(database: Database, tracks: Any) -> None:
    names = tracking.TRACK.names or ()
    columns = [np.ascontiguousarray(tracks[name]) for name in names]
    summary.write(database, {"tracks": pa.table(columns, [_key_column(database), *names[1:]])})


def _key_column(database: Database) -> str:
    return f"key_{database.run(_HASH).fetchall()[0][0]}"
