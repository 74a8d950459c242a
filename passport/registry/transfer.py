"""Passports as one portable file: a row for each sweep and device, with its sweep and its cells nested."""

import contextlib
import hashlib
import io
import json
import math
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from itertools import groupby
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import AwareDatetime, ConfigDict

from passport.model.classes import Problem
from passport.model.errors import StoreError, UsageError, unknown
from passport.model.files import explaining
from passport.model.records import (
    Bandwidths,
    Cell,
    Device,
    DeviceReport,
    Health,
    Measurement,
    Passport,
    Record,
    Sweep,
    check_limits,
    record_of,
)
from passport.registry.registry import Registry
from passport.store import Store, summary, writer
from passport.store.database import Database, named_query
from passport.store.encode import CELL_FIELDS, parquet, passport_table, schema
from passport.store.folder import FORMAT

MAX_CELLS, MAX_BYTES = 2_000_000, 2**29
_JSON_BYTES_PER_CELL = 450


class _Row(Record):
    """What every row must have. The records check the rest."""

    model_config = ConfigDict(extra="ignore")
    format: int
    sweep_id: str
    node: str
    measured_at: AwareDatetime
    sweep: dict[str, Any]
    cells: list[dict[str, Any]]


def export(
    store: Store, as_json: bool, node: str | None, newer_s: float | None, older_s: float | None
) -> tuple[bytes, int]:
    """The file, and how many passports it holds."""
    limits = node and store.find_node(node), newer_s, older_s
    most = MAX_BYTES // _JSON_BYTES_PER_CELL if as_json else MAX_CELLS

    def load(database: Database) -> pa.Table:
        chosen = named_query("export_filter")
        ((cells,),) = database.run(f"SELECT count(*) FROM stored_measurements {chosen}", *limits).fetchall()
        if cells > most:
            raise UsageError(
                f"that is {cells:,} measurements, and one file may hold {most:,}: narrow it with --node, "
                "--newer-than and --older-than, or copy the store's folder"
            )
        return database.table(
            named_query("export").format(chosen=chosen, cell=", ".join(CELL_FIELDS), format=FORMAT), *limits
        )

    with contextlib.suppress(StoreError):  # it may be read-only
        Registry(store).settle()
    table = store.read(load)
    count = table.group_by(["sweep_id", "node"]).aggregate([]).num_rows
    if not as_json:
        return bytes(parquet(table, compact=True)), count
    rows = (json.dumps(_plain(row), ensure_ascii=False) for row in _rows(table))
    return ("[" + ",\n".join(rows) + "]\n").encode(), count


def _rows(table: pa.Table) -> Iterator[dict[str, Any]]:
    maps = [field.name for field in table.schema if pa.types.is_map(field.type)]  # they come as pairs
    for batch in table.to_batches(1000):
        for row in batch.to_pylist():
            yield row | {name: dict(row[name]) for name in maps if row[name] is not None}


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, datetime):
        return value.isoformat()
    return (
        str(value) if isinstance(value, float) and not math.isfinite(value) else value
    )  # JSON has no infinity


def import_(store: Store, source: str, data: bytes, as_json: bool) -> tuple[int, int]:
    """All or nothing. Returns how many passports were added, and how many were there already."""
    sweeps: dict[str, Sweep] = {}
    found: dict[tuple[str, str], tuple[datetime, list[tuple[int, dict[str, Any], DeviceReport]]]] = {}
    for number, row in enumerate(_parse(source, data, as_json), 1):
        with explaining(f"{source}: row {number}"):
            head = _Row.model_validate(row)
            _check_row(f"{source}: row {number}", row, head)
            sweeps[head.sweep_id] = record_of(Sweep, head.sweep | {"sweep_id": head.sweep_id})
            found.setdefault((head.sweep_id, head.node), (head.measured_at, []))[1].append(
                (number, row, _report(row))
            )
            row["cells"] = None
    tables = {}
    for key, (measured_at, rows) in found.items():
        with explaining(f"{source}: row {rows[0][0]}"):
            passport = record_of(Passport, rows[0][1] | {"reports": [report for *_, report in rows]})
            check_limits(passport)
        try:
            tables[key] = passport_table(passport, measured_at)
        except (OverflowError, UnicodeError, pa.ArrowException) as error:
            raise UsageError(f"{source}: row {rows[0][0]} or another of its passport: {error}") from error
    _check_times(source, [at for at, _ in found.values()], list(sweeps.values()))

    held = "SELECT DISTINCT sweep_id, node FROM passports WHERE list_contains(?::VARCHAR[], sweep_id)"
    new = sorted(tables.keys() - set(store.rows(held, [list(sweeps)])[1]))
    if new:
        # Another cluster's sweep cannot vouch for the absence of this one's devices.
        theirs = {report.device.device_id for _, rows in found.values() for *_, report in rows}
        ours = {id_ for (id_,) in store.rows("SELECT device_id FROM devices")[1]}
        same_fleet = theirs >= ours
        records = [sweeps[id_] for id_, _ in groupby(id_ for id_, _ in new)]
        records = records if same_fleet else [s.model_copy(update={"whole_cluster": False}) for s in records]
        batch = f"import-{hashlib.sha256(repr(new).encode()).hexdigest()[:16]}"  # two at once write the same
        writer.create(store.folder)
        registry = Registry(store)
        registry.settle()
        if theirs & ours:  # their history may now begin earlier, which a summary cannot take in
            registry.upgrade()
            summary.clear(store.folder)
        writer.publish(store.folder, batch, [tables[key] for key in new], writer.sweeps_table(records, batch))
        registry.judge()
    return len(new), len(tables) - len(new)


def _parse(source: str, data: bytes, as_json: bool) -> Iterator[Any]:
    try:
        with explaining(source):
            if as_json:
                rows = json.loads(data.decode("utf-8-sig"))
                if not isinstance(rows, list):
                    raise UsageError(f"{source}: not an array of rows, as `passport export` writes")
                return iter(rows)
            file = pq.ParquetFile(io.BytesIO(data), page_checksum_verification=True)
            groups = [file.metadata.row_group(i) for i in range(file.num_row_groups)]
            cells = sum(max(g.column(i).num_values for i in range(g.num_columns)) for g in groups)
            if cells > 1.1 * MAX_CELLS or sum(group.total_byte_size for group in groups) > MAX_BYTES:
                raise UsageError(f"{source}: one file may hold {MAX_CELLS:,} measurements at most")
            return _rows(file.read())
    except (json.JSONDecodeError, pa.ArrowException) as error:
        raise UsageError(f"{source}: not {'JSON' if as_json else 'Parquet'}: {error}") from error


def _check_row(where: str, row: dict[str, Any], head: _Row) -> None:
    if head.format != FORMAT:
        raise UsageError(f"{where} is of format {head.format}, and this Passport reads format {FORMAT}")
    columns = {*schema("passports").names, *_Row.model_fields}
    for given, valid in (
        (row.keys(), columns),
        ({key for cell in head.cells for key in cell}, set(CELL_FIELDS)),
    ):
        for key in given - valid:
            raise UsageError(f"{where}: {unknown('key', key, valid)}")


def _check_times(source: str, times: list[datetime], sweeps: list[Sweep]) -> None:
    """A time in the future would outrank every later sweep, and drag the store's clock along."""
    for at in (*times, *(at for sweep in sweeps for at in (sweep.started_at, sweep.finished_at) if at)):
        if at.tzinfo is None or at > datetime.now(UTC) + timedelta(days=1):
            raise UsageError(f"{source}: the time {at} lies in the future, or has no time zone")


def _report(row: dict[str, Any]) -> DeviceReport:
    def part(kind: Any, cell: dict[str, Any]) -> dict[str, Any]:
        return {name: cell[name] for name in kind._fields if cell.get(name) is not None}

    cells = [
        part(Measurement, c) | {"cell": part(Cell, c) | {"problem": part(Problem, c)}} for c in row["cells"]
    ]
    nested = {
        "device": record_of(Device, row),
        "bandwidths": record_of(Bandwidths, row),
        "health": record_of(Health, row),
    }
    return record_of(DeviceReport, row | nested | {"measurements": cells})
