"""Fitting a table to the terminal. Nothing is ever cut, and a file or a pipe gets one line for each row."""

import sys
from collections.abc import Iterator, Sequence
from shutil import get_terminal_size
from textwrap import wrap

from rich.cells import cell_len

from passport.model.columns import Column

_GAP = "  "
_NARROWEST_WRAP = 16


def lines_of(columns: Sequence[Column], keys: Sequence[Column] = ()) -> Iterator[str]:
    """A table that is too wide continues below if it has `keys`, the columns that name a row. Otherwise its
    widest text is wrapped, or each row becomes a block."""
    excess = _width(columns) - get_terminal_size().columns if sys.stdout.isatty() else 0
    if excess <= 0 or not columns[0].texts:
        return _aligned(columns)
    if keys:
        return _continued(columns, keys, _width(columns) - excess)
    widest = max(columns, key=lambda column: _width([column]))
    room = _width([widest]) - excess
    if room >= _NARROWEST_WRAP:
        parts = [
            wrap(text, room, break_long_words=False, break_on_hyphens=False) or [""] for text in widest.texts
        ]
        wrapped = [
            column._replace(
                texts=[
                    line
                    for text, own in zip(column.texts, parts, strict=True)
                    for line in (own if column is widest else [text, *[""] * (len(own) - 1)])
                ]
            )
            for column in columns
        ]
        if _width(wrapped) <= _width(columns) - excess:
            return _aligned(wrapped)
    return _blocks(columns)


def _width(columns: Sequence[Column]) -> int:
    return sum(max(map(cell_len, (c.heading, *c.texts))) for c in columns) + len(_GAP) * (len(columns) - 1)


def _aligned(columns: Sequence[Column]) -> Iterator[str]:
    def padded(column: Column) -> Iterator[str]:
        width = _width([column])
        for text in (column.heading, "-" * width, *column.texts):
            space = " " * (width - cell_len(text))
            yield space + text if column.numeric else text + space

    return (_GAP.join(line).rstrip() for line in zip(*map(padded, columns), strict=True))


def _continued(columns: Sequence[Column], keys: Sequence[Column], room: int) -> Iterator[str]:
    part: list[Column] = []
    for column in columns:
        if len(part) > len(keys) and _width([*part, column]) > room:
            yield from (*_aligned(part), "")
            part = list(keys)
        part.append(column)
    yield from _aligned(part)


def _blocks(columns: Sequence[Column]) -> Iterator[str]:
    side = max(len(column.heading) for column in columns)
    for row in range(len(columns[0].texts)):
        yield from [""] * bool(row)
        yield from (f"{column.heading:{side}}{_GAP}{column.texts[row]}".rstrip() for column in columns)
