"""Rows of the view `soak_results`, for people."""

from collections.abc import Sequence
from typing import Any

from passport.cli.options import note
from passport.cli.output import as_records, print_records

_DOUBTS = {"shared": "disturbed by another process", "short": "too short to judge its speed"}
_COLUMNS = (
    *("node", "device_id", "duration_s", "lasting_gflop_per_s", "vs_burst", "vs_peers", "gflop_per_j"),
    *("power_w", "max_temperature_c", "throttle_reasons", "wrong", "note"),
)
_HEADINGS = {"duration_s": "soaked", "max_temperature_c": "hottest", "throttle_reasons": "throttled"}


def print_soaks(names: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    records = [row | {"note": _DOUBTS.get(row["doubt"])} for row in as_records(names, rows)]
    print_records(records, _COLUMNS, **_HEADINGS, wrong="wrong results")
    if records:
        note("Of burst: the lasting speed over that at the start. Of peers: over that of like devices.")
