"""Records as Arrow tables, and tables as Parquet."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from passport.model.classes import Problem
from passport.model.records import Cell, Measurement, Passport
from passport.store.folder import FORMAT

# Files are sorted by device, so one device's rows cost one row group.
_ROW_GROUP = 16384
_NOISY = ["latency_s", "round_trip_s", "spread_s", "throughput"]


@cache
def schema(table: str) -> pa.Schema:
    with duckdb.connect() as connection:
        connection.execute("SET TimeZone = 'UTC'")
        connection.execute(Path(__file__).with_name("tables.sql").read_text("utf-8"))
        return connection.sql(f"FROM {table}_schema").to_arrow_table().schema


def table_of(table: str, rows: Iterable[Mapping[str, Any]]) -> pa.Table:
    return pa.Table.from_struct_array(pa.array(list(rows), pa.struct(schema(table))))


def passport_table(passport: Passport, measured_at: datetime) -> pa.Table:
    """One row per device, with its measurements nested, so that a passport is one file."""
    devices = table_of(
        "passports",
        (
            {
                **vars(passport),
                **vars(report),
                **vars(report.device),
                **vars(report.bandwidths),
                **vars(report.health),
                "measured_at": measured_at,
                "ok_cells": sum(m.status == "ok" for m in report.measurements),
            }
            for report in passport.reports
        ),
    )
    rows = [(*m.cell.problem, *m.cell[1:], *m[1:]) for r in passport.reports for m in r.measurements]
    fields = [
        schema("measurements").field(n)
        for n in (*Problem._fields, *Cell._fields[1:], *Measurement._fields[1:])
    ]
    offsets = [0, *accumulate(len(report.measurements) for report in passport.reports)]
    return devices.append_column(
        "cells", pa.ListArray.from_arrays(offsets, pa.array(rows, pa.struct(fields)))
    )


def parquet(table: pa.Table, *, compact: bool = False) -> memoryview:
    """`compact` is for files that stay: smaller and quicker to search, but slower to write."""
    options: dict[str, Any] = {"compression": "none", "write_statistics": False, "use_dictionary": False}
    if compact:
        noisy = [name for name in _NOISY if name in table.column_names]
        options = {
            "compression": "zstd",
            "use_byte_stream_split": noisy,
            "use_dictionary": [name for name in table.column_names if name not in noisy],
        }
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(sink, table.schema, store_schema=False, **options) as writer:
        writer.write_table(table, row_group_size=_ROW_GROUP)
        writer.add_key_value_metadata({"passport.format": str(FORMAT)})
    return memoryview(sink.getvalue())
