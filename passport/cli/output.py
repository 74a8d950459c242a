"""Printing rows. Whatever a node or a task is called, it stays text."""

import csv
import json
import math
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import date, datetime
from decimal import Decimal
from typing import Any

from passport.cli.options import Format
from passport.model.units import format_seconds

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
    names: Sequence[str], rows: Sequence[Sequence[Any]], format: Format, brief: Sequence[str] = ()
) -> None:
    """`brief` names the columns that a table for people shows; JSON and CSV get them all."""
    if format == Format.json:
        keys = [name if name not in names[:i] else f"{name}_{i}" for i, name in enumerate(names)]
        objects = (json.dumps(dict(zip(keys, map(_plain, row), strict=True))) for row in rows)
        print("[" + ",\n ".join(objects) + "]")
    elif format == Format.csv:
        csv.writer(sys.stdout, lineterminator="\n").writerows(map(_field, row) for row in (names, *rows))
    else:
        picks = [names.index(name) for name in brief] or range(len(names))
        print_table(
            [names[i] for i in picks], [[_cell(names[i], row[i], bool(brief)) for i in picks] for row in rows]
        )


@_until_the_reader_leaves()
def print_table(names: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Aligned columns. On a terminal too narrow for them, one block for each row: nothing is ever cut."""
    from shutil import get_terminal_size

    from rich.cells import cell_len

    header, *body = lines = [[text.translate(_CONTROLS) for text in row] for row in (names, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    if body and sys.stdout.isatty() and sum(widths) + 2 * len(widths) - 2 > get_terminal_size().columns:
        side = max(map(len, header))
        blocks = (
            "\n".join(f"{name:{side}}  {text}" for name, text in zip(header, row, strict=True))
            for row in body
        )
        print("\n\n".join(blocks))
        return
    for line in (header, ["-" * width for width in widths], *body):
        print(
            "  ".join(
                text + " " * (w - cell_len(text)) for text, w in zip(line, widths, strict=True)
            ).rstrip()
        )


@_until_the_reader_leaves()
def print_heading(text: str) -> None:
    print(f"\n{text}")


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


def _cell(name: str, value: Any, friendly: bool) -> str:
    if value is None:
        return ""
    if friendly and isinstance(value, list | tuple):
        return " ".join(map(str, value))
    if isinstance(value, float):
        if friendly and name.endswith("_s") and not name.endswith("_per_s"):
            return format_seconds(value)
        return f"{value:.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.{4 if friendly else 6}g}"
    return f"{value:%Y-%m-%d %H:%M:%S}" if isinstance(value, datetime) else str(value)
