"""A throw-away DuckDB in memory, with the views that one query needs over one listing of the files.

Besides those in views/, the files give these relations:

    stored_TABLE    every row
    summed_NAME     what the summary holds; without one, only the readings that a prune kept
    tail_TABLE      the rows that the summary does not account for
    VIEW__SOURCE    views/VIEW.sql, reading SOURCE where it says `source`
"""

import re
from collections.abc import Iterable, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

import duckdb

from passport.model.classes import BUILT_IN_CLASSES, CLASSES
from passport.store import checksums
from passport.store.folder import SUFFIX, Folder
from passport.store.layout import (
    BASELINES,
    DIGESTS,
    OPEN_SWEEP,
    SIDE_TABLES,
    SMALL_TABLES,
    Listing,
    side_files,
)

if TYPE_CHECKING:
    import pyarrow as pa

PUBLIC_VIEWS = (
    "measurements",
    "latest",
    "fastest",
    "fastest_by_size",
    "devices",
    "passports",
    "peers",
    "drift",
    "states",
    "links",
    "readings",
    "soaks",
    "soak_results",
    "sweeps",
    "task_runs",
    "benches",
    "latest_benches",
    "classes",
)
_HERE = Path(__file__).parent
_VIEWS = {path.stem: path for path in (_HERE / "views").glob("*.sql")}
_NOT_CODE = re.compile(r"--.*|'[^']*'")
_SOURCE = re.compile(r"\b(?:FROM|JOIN)\s+(\w+)")


@cache
def schemas() -> dict[str, str]:
    files = [_HERE / "tables.sql", *(_HERE / "side_tables").glob("*.sql")]
    text = "".join(file.read_text("utf-8") for file in files)
    return {found[1]: found[0] for found in re.finditer(r"CREATE TABLE (\w+) \(.*?\);", text, re.DOTALL)}


def named_query(name: str) -> str:
    return (_HERE / "queries" / f"{name}.sql").read_text("utf-8")


def literal(text: str) -> str:
    """DuckDB takes no parameters in the definition of a view."""
    return "'" + text.replace("'", "''") + "'"


def _pattern(path: str) -> str:
    # DuckDB would take a store named `runs[1]` for a glob.
    return re.sub(r"[*?\[]", r"[\g<0>]", path)


def connect() -> duckdb.DuckDBPyConnection:
    connection = duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "python_enable_replacements": False,
            "temp_directory": "",  # the default would spill into the working directory
            "enable_external_file_cache": False,  # it would fill the memory with files that are read once
        }
    )
    connection.execute("SET enable_progress_bar = false")
    return connection


class Database:
    def __init__(self, folder: Folder, listing: Listing, names: dict[str, str] | None = None) -> None:
        """`names` are those of a database that this one helps, so that errors can be blamed on its files."""
        self.folder = folder
        self.listing = listing
        self.names = {} if names is None else names  # by path: every file that the views read
        self._defined: set[str] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @cached_property
    def connection(self) -> duckdb.DuckDBPyConnection:
        """It takes longer to make than most queries, and some readers need only the listing."""
        return connect()

    def close(self) -> None:
        if "connection" in vars(self):
            self.connection.close()

    def with_tail(self, batches: list[str]) -> "Database":
        """Another, in which `tail_measurements` and `tail_passports` are these batches."""
        uncovered = (self.listing.uncovered or self.listing.files) | {"sweeps": batches}
        return Database(self.folder, self.listing._replace(uncovered=uncovered), self.names)

    def within(self, sweep_ids: Sequence[str]) -> "Database":
        """Another, whose `measurements` and `passports` leave out the published batches of other sweeps."""
        found = self.run(
            "SELECT batch FROM stored_sweeps WHERE sweep_id IN (SELECT unnest(?::VARCHAR[]))", sweep_ids
        )
        batches = sorted({batch for (batch,) in found.fetchall()}.intersection(self.listing.files["sweeps"]))
        listing = self.listing._replace(
            files=self.listing.files | {"sweeps": batches},
            uncovered=self.listing.uncovered or self.listing.files,
        )
        return Database(self.folder, listing, self.names)

    def keep(self, *names: str) -> None:
        """Compute these views now, for queries that would each compute them again."""
        for name in names:
            self.need(name)
            self.connection.execute(f"CREATE TABLE kept_{name} AS FROM {name}")
            self.connection.execute(f"CREATE OR REPLACE VIEW {name} AS FROM kept_{name}")

    def need(self, name: str) -> None:
        """Define a relation, after those that it reads. Binding all would cost more than most queries."""
        if name in self._defined:
            return
        self._defined.add(name)
        if name in schemas():
            self.connection.execute(schemas()[name])
        elif name in ("incoming", "incoming_sweeps"):
            # Loaded now, as these files vanish when their sweep closes.
            scan = self.scan(self._incoming(name != "incoming"))
            table = "passports_schema" if name == "incoming" else "sweeps_schema"
            self.need(table)
            # By name, as newer files have further columns.
            columns = [f'"{column}"' for column in self.connection.table(table).columns]
            columns += ["cells"] * (name == "incoming")
            self.connection.execute(f"CREATE TABLE {name} AS SELECT {', '.join(columns)} {scan}")
        elif body := self._body(name):
            kind = "TABLE" if body.startswith("-- Computed once.") else "VIEW"
            self.connection.execute(f"CREATE {kind} {name} AS {self.prepare(body)}")

    def prepare(self, query: str) -> str:
        """Define what one of our own queries reads."""
        if "series_key(" in query:
            self.connection.execute(named_query("macros"))
        for source in _SOURCE.findall(_NOT_CODE.sub("", query)):
            self.need(source)
        return query

    def run(self, query: str, *parameters: object) -> duckdb.DuckDBPyConnection:
        return self.connection.execute(self.prepare(query), parameters)

    def table(self, query: str, *parameters: object) -> "pa.Table":
        return self.connection.sql(self.prepare(query), params=parameters or None).to_arrow_table()

    def stream(self, query: str) -> "pa.RecordBatchReader":
        result = self.connection.sql(self.prepare(query))
        # DuckDB 1.5 added the first name and deprecated the second.
        return result.to_arrow_reader() if hasattr(result, "to_arrow_reader") else result.fetch_arrow_reader()

    def scan(self, names: Iterable[str]) -> str:
        names = list(names)
        paths = self.folder.local(names)
        checksums.verify(self.folder, names, paths)
        self.names.update(zip(paths, names, strict=True))
        files = ", ".join(literal(_pattern(path)) for path in paths)
        return f"FROM read_parquet([{files}], hive_partitioning = false)"

    def seal(self) -> None:
        """From here on a query can read the views' files, and neither read nor write any other."""
        # Written out: given any parameter, DuckDB imports NumPy, which takes longer than most queries.
        paths = ", ".join(map(literal, {*self.names, *map(_pattern, self.names)}))
        self.connection.execute(f"SET allowed_paths = [{paths}]::VARCHAR[]")
        self.connection.execute("SET enable_external_access = false; SET lock_configuration = true")

    def _body(self, name: str) -> str | None:
        view, _, source = name.partition("__")
        if (
            name in DIGESTS
            and self.listing.summary
            and not self.listing.tail("sweeps") + self._incoming(False)
        ):
            return f"FROM summed_{name}"
        if view in _VIEWS:
            return _VIEWS[view].read_text("utf-8").replace("FROM source", f"FROM {source}")
        if name == "built_in_classes":
            entries = (CLASSES[key] for key in sorted(BUILT_IN_CLASSES))
            rows = (f"('{c.name}', '{c.ops[0]}', {c.reference_size}, {c.exponent}::DOUBLE)" for c in entries)
            return f"FROM (VALUES {', '.join(rows)}) AS t (kernel_class, op, reference_size, exponent)"
        kind, _, table = name.partition("_")
        if kind == "summed":
            if self.listing.summary:
                return self.scan([f"{self.listing.summary}/{table}{SUFFIX}"])
            if table == "recent_readings" and self.listing.baselines:
                return "FROM pruned_readings"
            extra = ", status AS last_status, measured_at AS last_at" if table == "cells" else ""
            return f"SELECT *{extra} FROM {DIGESTS.get(table, table)}_schema"
        return self._rows(table, kind == "tail") if kind in ("stored", "tail") else None

    def _rows(self, table: str, tail_only: bool) -> str:
        listing, small = self.listing, table in SMALL_TABLES
        key = table if small else "sweeps"
        stems = listing.tail(key) if small or tail_only else listing.files.get(key, [])
        if table in SIDE_TABLES:
            names = side_files(self.folder, table, stems)
            return self.scan(names) if names else f"FROM {table}_schema"
        if table == BASELINES:  # older files lack the columns of readings
            files = [self.scan([listing.name_of(table, stem)]) for stem in listing.baselines]
            return " UNION ALL BY NAME ".join([f"FROM {table}_schema", *files])
        parts = [self.scan(listing.name_of(table, stem) for stem in stems)] if stems else []
        if table in listing.summed:
            parts.append(f"FROM summed_{table}")
        if key == "sweeps" and self._incoming(small):
            parts.append(f"FROM incoming_{table}")
        return " UNION ALL ".join(parts) or f"FROM {table}_schema"

    def _incoming(self, sweeps: bool) -> list[str]:
        return [name for name in self.listing.incoming if name.endswith(f"/{OPEN_SWEEP}") == sweeps]
