"""Reading the store."""

import hashlib
import os
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import duckdb

from passport.model.errors import QueryError, StoreError, match_id
from passport.model.settings import store_path
from passport.store.database import PUBLIC_VIEWS, Database, named_query
from passport.store.folder import open_folder
from passport.store.layout import DamageError, Listing, check_format
from passport.store.oracle import Entry, Oracle

if TYPE_CHECKING:
    import pyarrow as pa

Rows = tuple[list[str], list[tuple[Any, ...]]]  # column names, and rows
_CATALOGUE_WORDS = {"show", "information_schema", "duckdb_views", "duckdb_columns", "pragma"}
_MAY_WRITE = re.compile(rb'copy\b|"?(?:query|json_execute_serialized_sql|enable_\w+)"?(?=\s*[(/-])', re.I)
_UNICODE_SPACE = re.compile(r"[\u00a0\u2000-\u200f\u202f\u205f\u2060\u3000\ufeff]")
_ATTEMPTS = 20


class Store:
    """A folder of passports, or s3://bucket/prefix. Opening one creates nothing, and every query sees it as
    it is then."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self.path = store_path(path)
        self.folder = open_folder(self.path)

    def __repr__(self) -> str:
        return f"Store({self.path!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.path,)

    def is_empty(self) -> bool:
        return not any(
            self.folder.entries(name) for name in {"sweeps", "incoming"} & {*check_format(self.folder)}
        )

    def version(self) -> str:
        """Changes whenever a passport or a verdict is added."""
        listing = Listing.take(self.folder, summarised=False)
        return hashlib.sha256(
            repr((listing.incoming, listing.files | {"task_runs": []})).encode()
        ).hexdigest()

    def sql(self, query: str, parameters: Sequence[Any] = ()) -> "pa.Table":
        """Run one read-only query. `?` stands for a parameter."""
        return self._query(query, parameters, lambda cursor: cursor.to_arrow_table())

    def rows(self, query: str, parameters: Sequence[Any] = ()) -> Rows:
        """As `sql`, without the time that pyarrow takes to import."""
        return self._query(query, parameters, rows_of)

    def records(self, query: str, parameters: Sequence[Any] = ()) -> list[dict[str, Any]]:
        return self._query(query, parameters, records_of)

    def named(self, name: str, parameters: Sequence[Any] = ()) -> "pa.Table":
        """One of our own queries, from queries/."""
        return self.read(lambda database: database.table(named_query(name), *parameters))

    def named_rows(self, name: str, parameters: Sequence[Any] = ()) -> Rows:
        return self.read(lambda database: rows_of(database.run(named_query(name), *parameters)))

    def named_records(self, name: str, parameters: Sequence[Any] = ()) -> list[dict[str, Any]]:
        return self.read(lambda database: records_of(database.run(named_query(name), *parameters)))

    def records_within(
        self, sweep_ids: Sequence[str], name: str, parameters: Sequence[Any]
    ) -> list[dict[str, Any]]:
        """As `named_records`, from the files of these sweeps and of open ones."""

        def load(database: Database) -> list[dict[str, Any]]:
            with database.within(sweep_ids) as part:
                return records_of(part.run(named_query(name), *parameters))

        return self.read(load)

    def sweep_ids(self) -> list[str]:
        """The newest first, without roll calls."""
        query = "SELECT sweep_id FROM sweeps WHERE panel <> 'roll call' ORDER BY started_at DESC"
        return [id_ for (id_,) in self.rows(query)[1]]

    def profile_tables(self) -> tuple[list[dict[str, Any]], "pa.Table"]:
        """What `passport.cost.profiles_of` takes."""
        devices, points = map(named_query, ("profile_devices", "profile_points"))
        return self.read(lambda db: (records_of(db.run(devices)), db.table(points)))

    def links(self) -> list[tuple[Any, ...]]:
        """The measured links that a planner goes by: from, to, bytes a second, and latency in seconds."""
        return self.named_rows("profile_links")[1]

    def benched_times(self) -> list[dict[str, Any]]:
        """The benches that a Fleet starts from."""
        return self.named_records("benched_times") if self.folder.entries("benches") else []

    def oracle(self) -> Oracle:
        """Exact lookups and winners, in the store as it is now."""

        def load(database: Database) -> Oracle:
            entries = [Entry(*row) for row in database.run(named_query("oracle")).fetchall()]
            return Oracle(entries, records_of(database.run("FROM devices")))

        return self.read(load)

    def find_node(self, name: str) -> str:
        """A node's name, from that or from one of its devices."""
        return self.find_devices(name)[0]["node"]

    def find_devices(self, name: str) -> list[dict[str, Any]]:
        """Rows of `devices`: all of a node's, or the one whose id starts so."""
        devices = self.records("SELECT device_id, node, state FROM devices ORDER BY 1")
        on_node = [row for row in devices if name in (row["node"], row["node"].partition("~")[0])]
        if on_node and not any(row["device_id"] == name for row in devices):
            return on_node
        ids = {row["device_id"]: row for row in devices}
        return [ids[match_id(name, ids, "node or device", {row["node"] for row in devices})]]

    def given_to[T](self, function: Callable[["Store"], T]) -> T:
        """`function(store)`. Asked of a cluster's head, it runs where the store is."""
        return function(self)

    def read[T](self, reader: Callable[[Database], T], *, published_only: bool = False) -> T:
        """Call `reader` on a consistent view, and again if a file went away under it."""
        listing = Listing.take(self.folder)
        for _ in range(_ATTEMPTS):
            database = Database(self.folder, listing._replace(incoming=[]) if published_only else listing)
            try:
                return reader(database)
            except (duckdb.Error, DamageError) as error:
                damage = error if isinstance(error, DamageError) else _damage(database, error)
                if damage is None:
                    raise
                before, listing = listing, Listing.take(self.folder)
                if before == listing:
                    raise damage from None
            finally:
                database.close()
        raise StoreError(f"the store at {self.path} keeps changing under the query; try again")

    def _query[T](self, query: str, parameters: Sequence[Any], fetch: Callable[[Any], T]) -> T:
        def run(database: Database) -> T:
            _check_read_only(query, database.connection.extract_statements(query))
            words = set(re.findall(r"\w+", query.lower()))
            for view in PUBLIC_VIEWS:
                if view in words or words & _CATALOGUE_WORDS:
                    database.need(view)
            database.seal()
            return fetch(database.connection.sql(query, params=parameters or None))

        try:
            return self.read(run)
        except duckdb.PermissionException as error:
            raise QueryError(
                "a query can read the store's views, but no other file, and can write none"
            ) from error
        except duckdb.Error as error:
            if table := re.search(r"Table with name (.+?) does not exist", str(error)):
                raise QueryError(f"no view named {table[1]}. Views: {', '.join(PUBLIC_VIEWS)}") from error
            raise QueryError(_summary(error)) from error


def rows_of(cursor: Any) -> Rows:
    return [column[0] for column in cursor.description], cursor.fetchall()


def records_of(cursor: Any) -> list[dict[str, Any]]:
    names, rows = rows_of(cursor)
    return [dict(zip(names, row, strict=True)) for row in rows]


def _check_read_only(query: str, statements: list[Any]) -> None:
    if len(statements) != 1:
        raise QueryError(f"give one SQL query, not {len(statements)}")
    if statements[0].type not in (duckdb.StatementType.SELECT, duckdb.StatementType.EXPLAIN):
        raise QueryError(f"the store is read-only in SQL: {statements[0].type.name} is refused")
    # DuckDB lets a query write any file that it may read, and counts a COPY inside WITH as a SELECT.
    plain = _UNICODE_SPACE.sub(" ", query)
    text = plain.encode()
    # Its parser splits words at those spaces and its tokenizer does not, so then a word may start anywhere.
    starts = [start for start, _ in duckdb.tokenize(query)] if plain == query else range(len(text))
    for start in starts:
        if found := _MAY_WRITE.match(text, start):
            raise QueryError(f"the store is read-only in SQL: {found[0].decode().upper()} is refused")


def _summary(error: Exception) -> str:
    return " ".join(str(error).split("\n\nLINE ")[0].split())[:500]


def _damage(database: Database, error: Exception) -> DamageError | None:
    """The file to blame for an error, if the query itself is not."""
    if isinstance(error, duckdb.ParserException | duckdb.CatalogException | duckdb.PermissionException):
        return None
    text, files = str(error), database.names.items()
    named = [name for path, name in files if path in text.split("\n\nLINE ")[0] or not os.path.exists(path)]
    if named:
        return DamageError(f"{database.folder}/{named[-1]}", _summary(error))
    if not isinstance(error, duckdb.BinderException | duckdb.DataError):  # not every error names its file
        from passport.store.writer import read_file

        for name in database.names.values():
            try:
                read_file(database.folder, name)
            except DamageError as damage:
                return damage
    return None
