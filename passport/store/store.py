"""Reading the store."""

import hashlib
import os
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import duckdb

from passport.model.errors import QueryError, StoreError
from passport.model.settings import store_path
from passport.store.database import PUBLIC_VIEWS, Database, named_query
from passport.store.folder import LocalFolder
from passport.store.layout import Listing

if TYPE_CHECKING:
    import pyarrow as pa

T = TypeVar("T")
Rows = tuple[list[str], list[tuple[Any, ...]]]  # column names, and rows
_CATALOGUE_WORDS = {"show", "information_schema", "duckdb_views", "duckdb_columns", "pragma"}
_MAY_WRITE = re.compile(rb'copy\b|"?(?:query|json_execute_serialized_sql|enable_\w+)"?(?=\s*[(/-])', re.I)
_ATTEMPTS = 20


class Store:
    """A folder of passports. Opening one creates nothing, and every query sees it as it is then."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self.folder = LocalFolder(store_path(path))
        self.path = str(self.folder)

    def __repr__(self) -> str:
        return f"Store({self.path!r})"

    def is_empty(self) -> bool:
        listing = Listing.take(self.folder)
        return not listing.published and not listing.incoming

    def version(self) -> str:
        """Changes whenever a passport is added."""
        return hashlib.sha256(repr(Listing.take(self.folder)).encode()).hexdigest()

    def sql(self, query: str, parameters: Sequence[Any] = ()) -> "pa.Table":
        """Run one read-only query. `?` stands for a parameter."""
        return self._query(query, parameters, lambda cursor: cursor.to_arrow_table())

    def rows(self, query: str, parameters: Sequence[Any] = ()) -> Rows:
        """As `sql`, without the time that pyarrow takes to import."""
        return self._query(query, parameters, lambda c: ([d[0] for d in c.description], c.fetchall()))

    def records(self, query: str, parameters: Sequence[Any] = ()) -> list[dict[str, Any]]:
        names, rows = self.rows(query, parameters)
        return [dict(zip(names, row, strict=True)) for row in rows]

    def profile_tables(self) -> tuple[list[dict[str, Any]], "pa.Table"]:
        """What `passport.cost.profiles_of` takes."""
        return self.records(named_query("profile_devices")), self.sql(named_query("profile_points"))

    def read(self, reader: Callable[[Database], T]) -> T:
        """Call `reader` on a consistent view, and again if a file went away under it."""
        listing = Listing.take(self.folder)
        for _ in range(_ATTEMPTS):
            database = Database(self.folder, listing)
            try:
                return reader(database)
            except (duckdb.Error, StoreError) as error:
                before, listing = listing, Listing.take(self.folder)
                culprit = _unreadable(database, error)
                if culprit is None:
                    raise
                if before == listing:
                    raise StoreError(f"damaged or missing file {culprit}: {_summary(error)}") from error
            finally:
                database.connection.close()
        raise StoreError(f"the store at {self.path} keeps changing under the query; try again")

    def _query(self, query: str, parameters: Sequence[Any], fetch: Callable[[Any], T]) -> T:
        def run(database: Database) -> T:
            _check_read_only(query, database.connection.extract_statements(query))
            words = set(re.findall(r"\w+", query.lower()))
            for view in PUBLIC_VIEWS:
                if view in words or words & _CATALOGUE_WORDS:
                    database.need(view)
            database.seal()
            return fetch(database.connection.sql(query, params=parameters))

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


def _check_read_only(query: str, statements: list[Any]) -> None:
    if len(statements) != 1:
        raise QueryError(f"give one SQL query, not {len(statements)}")
    if statements[0].type not in (duckdb.StatementType.SELECT, duckdb.StatementType.EXPLAIN):
        raise QueryError(f"the store is read-only in SQL: {statements[0].type.name} is refused")
    # DuckDB lets a query write any file that it may read, and counts a COPY inside WITH as a SELECT.
    text = query.encode()
    for start, _ in duckdb.tokenize(query):
        if found := _MAY_WRITE.match(text, start):
            raise QueryError(f"the store is read-only in SQL: {found[0].decode().upper()} is refused")


def _summary(error: Exception) -> str:
    return " ".join(str(error).split("\n\nLINE ")[0].split())[:500]


def _unreadable(database: Database, error: Exception) -> str | None:
    """The file to blame for an error, if the query itself is not."""
    if isinstance(
        error, StoreError | duckdb.ParserException | duckdb.BinderException | duckdb.CatalogException
    ):
        return None
    return next((path for path in database.paths if path in str(error) or not os.path.exists(path)), None)
