"""Printing rows. Whatever a node or a task is called, it stays text."""

import csv
import json
import math
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import date, datetime
from decimal import Decimal
from typing import Any

from passport.cli.options import Format
from passport.model.columns import Column, columns_for_people

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_CONTROLS = {code: repr(chr(code))[1:-1] for code in (*range(32), *range(127, 160))}


@contextmanager
def _until_the_reader_leaves() -> Iterator[None]:
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


@_until_the_reader_leaves()
def print_rows(
    names: Sequence[str],
    rows: Sequence[Sequence[Any]],
    format: Format,
    brief: Sequence[str] = (),
    **headings: str,
) -> None:
    """JSON and CSV get every column as it is. For a table, see `print_records`."""
    if format == Format.json:
        keys = [name if name not in names[:i] else f"{name}_{i}" for i, name in enumerate(names)]
        objects = (json.dumps(dict(zip(keys, map(_plain, row), strict=True))) for row in rows)
        print("[" + ",\n ".join(objects) + "]")
    elif format == Format.csv:
        csv.writer(sys.stdout, lineterminator="\n").writerows(map(_field, row) for row in (names, *rows))
    else:
        print_records(as_records(names, rows), brief or names, **headings)


def as_records(names: Sequence[str], rows: Sequence[Sequence[Any]]) -> list[dict[str, Any]]:
    return [dict(zip(names, row, strict=True)) for row in rows]


def print_records(records: Sequence[Mapping[str, Any]], shown: Sequence[str], **headings: str) -> None:
    """A table for people, with the headings and units that the columns' names imply. No rows, no table."""
    if columns := columns_for_people(records, shown, headings):
        print_columns(columns)


def print_verbatim(names: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """A table of a user's own query, whose names need not say anything about its units."""
    print_columns([Column(name, [_verbatim(row[i]) for row in rows]) for i, name in enumerate(names)])


@_until_the_reader_leaves()
def print_columns(columns: Sequence[Column], keys: Sequence[Column] = ()) -> None:
    """`keys` are repeated where a wide table continues below."""
    from passport.cli.layout import lines_of

    for line in lines_of([*map(_escaped, columns)], [*map(_escaped, keys)]):
        print(line)


def _escaped(column: Column) -> Column:
    heading, *texts = (text.translate(_CONTROLS) for text in (column.heading, *column.texts))
    return column._replace(heading=heading, texts=texts)


@_until_the_reader_leaves()
def print_line(text: str) -> None:
    print(printable(text))


def printable(text: str) -> str:
    return text.translate(_CONTROLS)


def print_heading(text: str) -> None:
    print_line("")
    print_line(text)


def sparkline(ratios: Sequence[float], width: int = 24) -> str:
    """The last values, higher for slower. Its scale is at least 20%, so that noise looks like noise."""
    logs = [math.log(ratio) for ratio in ratios[-width:]]
    span = max(max(logs, default=0) - min(logs, default=0), 0.2)
    return "".join("▁▂▃▄▅▆▇█"[round(7 * (value - min(logs)) / span)] for value in logs)


def _plain(value: Any) -> Any:
    if isinstance(value, float | Decimal):
        return float(value) if math.isfinite(value) else None  # JSON has no infinity
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, date):
        return value.isoformat()
    return value if value is None or isinstance(value, str | int) else str(value)


def _field(value: Any) -> Any:
    if isinstance(value, str):
        return f"'{value}" if value.startswith(_FORMULA_STARTS) else value  # or a spreadsheet would run it
    if isinstance(value, dict | list | tuple):
        return json.dumps(_plain(value))
    return value if isinstance(value, float | Decimal) else _plain(value)


def _verbatim(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.6g}"
    return f"{value:%Y-%m-%d %H:%M:%S}" if isinstance(value, datetime) else str(value)
