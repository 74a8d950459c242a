"""Records as Arrow tables, and tables as Parquet."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from passport.model.classes import Problem
from passport.model.nodes import is_namesake
from passport.model.records import Cell, Measurement, Passport
from passport.store import checksums
from passport.store.database import connect
from passport.store.folder import FORMAT

# Files are sorted by device, so one device's rows cost one row group.
_ROW_GROUP = 32768
_NOISY = ["latency_s", "round_trip_s", "spread_s", "throughput"]
CELL_FIELDS = (*Problem._fields, *Cell._fields[1:], *Measurement._fields[1:])
_SEARCHED = ("device_id", "node", "sweep_id", "measured_at", "status", "size")


@cache
def schema(table: str) -> pa.Schema:
    with connect() as connection:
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
                "namesake": is_namesake(passport, report.device),
                "shared": any(m.shared for m in report.measurements),
                "ok_cells": sum(m.status == "ok" for m in report.measurements),
            }
            for report in passport.reports
        ),
    )
    rows = [(*m.cell.problem, *m.cell[1:], *m[1:]) for r in passport.reports for m in r.measurements]
    fields = [schema("measurements").field(name) for name in CELL_FIELDS]
    offsets = [0, *accumulate(len(report.measurements) for report in passport.reports)]
    return devices.append_column(
        "cells", pa.ListArray.from_arrays(offsets, pa.array(rows, pa.struct(fields)))
    )


def unnested(passports: pa.Table) -> dict[str, pa.Table]:
    """The tables of measurements and of passports, from the nested form. Both are sorted by device."""
    passports = passports.combine_chunks().sort_by([("device_id", "ascending"), ("measured_at", "ascending")])
    nested = passports["cells"].combine_chunks()
    cells, owners = pa.Table.from_struct_array(nested.flatten()), nested.value_parent_indices()
    columns = [
        cells[name] if name in cells.column_names else passports[name].take(owners)
        for name in schema("measurements").names
    ]
    return {
        "measurements": pa.Table.from_arrays(columns, schema=schema("measurements")),
        "passports": passports.select(schema("passports").names).cast(schema("passports")),
    }


def parquet(table: pa.Table, *, compact: bool = False) -> memoryview:
    """`compact` is for files that stay: smaller and quicker to search, but slower to write."""
    options: dict[str, Any] = {"compression": "none", "write_statistics": False, "use_dictionary": False}
    if compact:
        noisy = [name for name in _NOISY if name in table.column_names]
        options = {
            "compression": "zstd",
            "write_statistics": [name for name in table.column_names if name in _SEARCHED],
            "use_byte_stream_split": noisy,
            "use_dictionary": [name for name in table.column_names if name not in noisy],
        }
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(
        sink, table.schema, store_schema=False, write_page_checksum=True, **options
    ) as writer:
        writer.write_table(table, row_group_size=_ROW_GROUP)
        writer.add_key_value_metadata({"passport.format": str(FORMAT), checksums.KEY: checksums.BLANK})
    return checksums.sealed(bytearray(sink.getvalue()))
