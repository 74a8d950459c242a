"""Tables in few bytes of JSON. `unpack` in fleet.js is the other half."""

import math
from typing import Any


def plain(value: Any) -> Any:
    """A float keeps five digits, of which the page shows three. JSON has no infinity."""
    if isinstance(value, float):
        return float(f"{value:.5g}") if math.isfinite(value) else None
    return value


class Texts:
    """Each distinct text is sent once and referred to by number, since most repeat from device to device."""

    def __init__(self) -> None:
        self._numbers: dict[str | None, int] = {}

    def number(self, text: str | None) -> int:
        return self._numbers.setdefault(text, len(self._numbers))

    def all(self) -> list[str | None]:
        return list(self._numbers)

    def pack(self, rows: list[dict[str, Any]]) -> list[tuple[str, bool, list[Any]]]:
        """For each column: its name, whether it holds texts, and its values."""
        columns = []
        for name in rows[0] if rows else ():
            values = [row[name] for row in rows]
            is_text = any(isinstance(value, str) for value in values)
            columns.append((name, is_text, [*map(self.number if is_text else plain, values)]))
        return columns
