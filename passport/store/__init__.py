"""The record: immutable Parquet files under DuckDB views."""

from passport.store.store import Store

__all__ = ["Store"]
