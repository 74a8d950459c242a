"""Telling of devices whose newest probe failed, while their state still lets them work."""

from collections.abc import Collection
from typing import Any

from passport.cli.options import note
from passport.cli.output import printable
from passport.model.columns import short_ids
from passport.model.units import counted, first_few

_MOST_REASONS = 5


def failed_probes(source: Any, among: Collection[str] | None = None) -> list[dict[str, Any]]:
    """`among` are devices' ids."""
    found = source.named_records("failed_probes")
    return [row for row in found if row["usable"] and (among is None or row["device_id"] in among)]


def tell_of_failed_probes(failed: list[dict[str, Any]]) -> None:
    """A line for each reason, the most common first."""
    by_reason: dict[str, list[str]] = {}
    for row in failed:
        by_reason.setdefault(row["reason"], []).append(row["device_id"])
    reasons = sorted(by_reason.items(), key=lambda item: -len(item[1]))
    for reason, ids in reasons[:_MOST_REASONS]:
        note(printable(f"The newest probe of {first_few(short_ids(ids), 3)} failed: {reason}"))
    if others := sum(len(ids) for _, ids in reasons[_MOST_REASONS:]):
        note(f"It also failed on {counted(others, 'other device')}. `passport report` lists them all.")
