"""A throw-away DuckDB in memory, with the views that one query needs over one listing of the files."""

import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import duckdb

from passport.model.classes import CLASSES
from passport.store.folder import LocalFolder
from passport.store.layout import BATCH_TABLES, OPEN_SWEEP, Listing, published_name, stems

PUBLIC_VIEWS = (
    "measurements",
    "latest",
    "fastest",
    "fastest_by_size",
    "devices",
    "passports",
    "sweeps",
    "task_runs",
    "classes",
)
_HERE = Path(__file__).parent
_VIEWS = {path.stem: path for path in (_HERE / "views").glob("*.sql")}
_COMMENT = re.compile(r"--.*")
_SOURCE = re.compile(r"\b(?:FROM|JOIN)\s+(\w+)")


@cache
def _schemas() -> dict[str, str]:
    text = (_HERE / "tables.sql").read_text("utf-8")
    return {found[1]: found[0] for found in re.finditer(r"CREATE TABLE (\w+) \(.*?\);", text, re.DOTALL)}


def named_query(name: str) -> str:
    return (_HERE / "queries" / f"{name}.sql").read_text("utf-8")


def literal(text: str) -> str:
    """DuckDB takes no parameters in the definition of a view."""
    return "'" + text.replace("'", "''") + "'"


def _pattern(path: str) -> str:
    # DuckDB would take a store named `runs[1]` for a glob.
    return re.sub(r"[*?\[]", r"[\g<0>]", path)


class Database:
    def __init__(self, folder: LocalFolder, listing: Listing) -> None:
        self.folder = folder
        self.listing = listing
        self.connection = duckdb.connect(
            config={
                "autoinstall_known_extensions": False,
                "autoload_known_extensions": False,
                "python_enable_replacements": False,
                "temp_directory": "",  # the default would spill into the working directory
            }
        )
        self.connection.execute("SET enable_progress_bar = false")
        self.paths: list[str] = []  # every file that the views read
        self._defined: set[str] = set()

    def need(self, name: str) -> None:
        """Define a relation, after those that it reads. Binding all would cost more than most queries."""
        if name in self._defined:
            return
        self._defined.add(name)
        if name in _schemas():
            self.connection.execute(_schemas()[name])
        elif name == "incoming":
            # Loaded now, as these files vanish when their sweep closes.
            self.connection.execute(f"CREATE TABLE incoming AS {self.scan(self._incoming(False))}")
        elif body := self._body(name):
            self.connection.execute(f"CREATE VIEW {name} AS {self.prepare(body)}")

    def prepare(self, query: str) -> str:
        """Define what one of our own queries reads."""
        for source in _SOURCE.findall(re.sub(r"'[^']*'", "", _COMMENT.sub("", query))):
            self.need(source)
        return query

    def scan(self, names: Iterable[str]) -> str:
        paths = self.folder.local(names)
        self.paths += paths
        files = ", ".join(literal(_pattern(path)) for path in paths)
        return f"FROM read_parquet([{files}], hive_partitioning = false)"

    def seal(self) -> None:
        """From here on a query can read the views' files, and neither read nor write any other."""
        self.connection.execute("SET allowed_paths = ?", [[*self.paths, *map(_pattern, self.paths)]])
        self.connection.execute("SET enable_external_access = false; SET lock_configuration = true")

    def _body(self, name: str) -> str | None:
        if name in _VIEWS:
            return _VIEWS[name].read_text("utf-8")
        if name == "classes":
            rows = (f"({literal(c.name)}, {literal(c.ops[0])}, {c.reference_size})" for c in CLASSES.values())
            return f"FROM (VALUES {', '.join(rows)}) AS t (kernel_class, op, reference_size)"
        if name.startswith("stored_"):
            return self._stored(name.removeprefix("stored_"))
        return None

    def _stored(self, table: str) -> str:
        batches = self.listing.published if table in BATCH_TABLES else stems(self.folder, table)
        parts = [self.scan(published_name(table, batch) for batch in batches)] if batches else []
        if table == "sweeps" and (names := self._incoming(True)):
            self.connection.execute(f"CREATE TABLE incoming_sweeps AS {self.scan(names)}")
            parts.append("FROM incoming_sweeps")
        elif table in ("measurements", "passports") and self._incoming(False):
            parts.append(f"FROM incoming_{table}")
        return " UNION ALL ".join(parts) or f"FROM {table}_schema"

    def _incoming(self, sweeps: bool) -> list[str]:
        return [name for name in self.listing.incoming if name.endswith(f"/{OPEN_SWEEP}") == sweeps]
