"""`Fleet.summary`: running totals for each function and device, and the table that shows them."""

import copy
from dataclasses import dataclass
from typing import TYPE_CHECKING

from passport.cluster.fleet.future import Placement
from passport.cluster.fleet.side_lanes import SIDE_SUFFIX

if TYPE_CHECKING:
    import pyarrow as pa

MOST_ROWS = 10_000  # after so many, new functions share a row on each device; after twice as many, one row
OTHERS = "(other functions)"
UNKNOWN = ""  # as a device's id or kind


@dataclass(slots=True)
class Row:
    function: str
    node: str | None = None  # None for tasks that got no device, or whose device is not known
    device_id: str | None = None
    device_kind: str | None = None
    tasks: int = 0
    failed: int = 0
    cancelled: int = 0
    retried: int = 0
    compute_s: float | None = None
    copy_s: float | None = None
    wait_s: float | None = None
    # Sums over the successful runs that had a prediction:
    predicted_s: float = 0.0
    actual_s: float = 0.0
    error_s: float = 0.0

    @property
    def actual_to_predicted(self) -> float | None:
        return self.actual_s / self.predicted_s if self.predicted_s else None

    @property
    def prediction_error(self) -> float | None:
        return self.error_s / self.actual_s if self.actual_s else None


class Totals:
    def __init__(self) -> None:
        self._rows: dict[tuple[str, str | None], Row] = {}

    def row(self, function: str, place: Placement | None) -> Row:
        device_id = (place.device_id.removesuffix(SIDE_SUFFIX) or None) if place else None
        return self._rows.get((function, device_id)) or self._add(function, device_id, place)

    def _add(self, function: str, device_id: str | None, place: Placement | None) -> Row:
        if len(self._rows) >= MOST_ROWS:
            function = OTHERS
        if len(self._rows) >= 2 * MOST_ROWS and (function, device_id) not in self._rows:
            device_id = None
        row = (
            Row(function, place.node, device_id, place.device_kind) if place and device_id else Row(function)
        )
        return self._rows.setdefault((function, device_id), row)

    def snapshot(self) -> list[Row]:
        return [copy.copy(row) for row in self._rows.values()]


def to_table(rows: list[Row]) -> "pa.Table":
    import pyarrow as pa

    groups = (
        (pa.string(), "function node device_id device_kind"),
        (pa.int64(), "tasks failed cancelled retried"),
        (pa.float64(), "compute_s copy_s wait_s actual_to_predicted prediction_error"),
    )
    rows = sorted(rows, key=lambda row: (row.function, row.node is None, row.node or "", row.device_id or ""))
    return pa.table(
        {
            name: pa.array([getattr(row, name) for row in rows], kind)
            for kind, names in groups
            for name in names.split()
        }
    )
