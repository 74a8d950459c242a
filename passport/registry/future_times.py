"""Mending times that were stored while a clock was far ahead. They would outrank all later ones."""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from passport.registry.judging import STAYED_MISSING
from passport.store import Store, summary, writer
from passport.store.encode import parquet
from passport.store.layout import (
    BASELINES,
    BATCH_TABLES,
    LOGS,
    SIDE_TABLES,
    SPARES,
    Listing,
    new_name,
    published_name,
    side_files,
)

AHEAD = timedelta(days=1)  # clocks that differ by less only keep their order
_FAR_AHEAD, _ONE_COMMAND = timedelta(days=7), timedelta(hours=1)
_EPOCH_COLUMNS = ("last_at", "normal_at", "since", "accepted_at")  # of baselines, in seconds
_TIMES = """
    SELECT batch, unnest([started_at, finished_at]) AS "at" FROM stored_sweeps
    UNION ALL SELECT NULL, recorded_at FROM stored_verdicts
    UNION ALL SELECT NULL, recorded_at FROM stored_findings
    UNION ALL SELECT NULL, recorded_at FROM stored_task_runs
    UNION ALL SELECT NULL, recorded_at FROM stored_benches
    UNION ALL SELECT NULL, measured_at FROM landmarks
"""


def mend(store: Store, now: datetime) -> bool:
    """Move them to just before now, in their order, unless it is the present clock that looks wrong."""
    rows = store.read(lambda database: database.run(_TIMES).fetchall(), published_only=True)
    limit = now + AHEAD
    future = [at for _, at in rows if at and at > limit]
    last_true = max((at for _, at in rows if at and at <= limit), default=None)
    if not future or not _are_outliers(min(future), max(future), last_true, now):
        return False
    start, end = max(min(future) - timedelta(hours=1), limit), max(future)
    span_us = _us(end) - _us(start)
    low_us = max(_us(now) - span_us, _us(last_true) + 1 if last_true else 0)
    high_us = max(_us(now), low_us + 10**6)

    def move(times_us: Any) -> Any:
        """A passport may be a little older than the earliest time that was looked at."""
        moved = low_us + np.maximum(times_us - _us(start), 0) * ((high_us - low_us) / span_us)
        return np.where(times_us > _us(limit), moved.astype("i8"), times_us)

    listing = Listing.take(store.folder, summarised=False)
    batches = sorted({batch for batch, at in rows if batch and at and at > limit})
    names = [published_name(BASELINES, stem) for stem in listing.baselines]
    names += [listing.name_of(table, stem) for table in LOGS for stem in listing.files[table]]
    names += [published_name(table, batch) for table in BATCH_TABLES for batch in batches]
    names += [name for table in SIDE_TABLES for name in side_files(store.folder, table, batches)]
    _rewrite(store, names, move)
    return True


def _are_outliers(first: datetime, last: datetime, last_true: datetime | None, now: datetime) -> bool:
    """A clock that is behind also sees times in the future, but as the rest of an unbroken history."""
    lead, installed = first - now, datetime.fromtimestamp(Path(__file__).stat().st_mtime, UTC)
    if lead < _FAR_AHEAD or now < installed - AHEAD:
        return False
    return last - first < (lead / 4 if last_true and now - last_true < lead else _ONE_COMMAND)


def _us(at: datetime) -> int:
    return (at - datetime.fromtimestamp(0, UTC)) // timedelta(microseconds=1)


def _rewrite(store: Store, names: list[str], move: Callable[[Any], Any]) -> None:
    """The files as they were go to damaged/."""
    folder, home = store.folder, f"damaged/{new_name()}"
    originals, mended = {}, dict[str, bytes | memoryview]()
    for name in names:
        table = writer.read_file(folder, name)
        columns = [_moved(table[column], column, move) for column in table.column_names]
        if any(
            not new.equals(old) for new, old in zip(columns, table.columns, strict=True) if new is not old
        ):
            originals[f"{home}/{name}"] = Path(folder.local([name])[0]).read_bytes()
            table = pa.table(columns, schema=table.schema)
            if "action" in table.column_names:  # by that clock, a node had been missing for long
                table = table.filter(pc.not_equal(table["reason"].fill_null(""), STAYED_MISSING))
            mended[name] = parquet(table, compact=True)
            if name.startswith("verdicts/"):
                mended[f"{SPARES}/{name}"] = mended[name]
    folder.write(originals)
    summary.clear(folder)
    folder.write(mended)
    summary.clear(folder)


def _moved(column: pa.ChunkedArray, name: str, move: Callable[[Any], Any]) -> pa.ChunkedArray:
    if pa.types.is_timestamp(column.type):
        times_us = column.cast(pa.int64()).fill_null(0).to_numpy()
        moved = pa.array(move(times_us), mask=column.is_null().to_numpy(zero_copy_only=False))
        return pa.chunked_array([moved.cast(column.type)])
    if name in _EPOCH_COLUMNS:
        seconds = column.to_numpy()
        times_us = np.round(seconds * 1e6).astype("i8")
        return pa.chunked_array([np.where(move(times_us) == times_us, seconds, move(times_us) / 1e6)])
    return column
