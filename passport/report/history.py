"""Each device's latency over time. The larger the fleet, the fewer sweeps and lines a device gets."""

from itertools import pairwise
from typing import Any

from passport.model.classes import CLASSES
from passport.report.packing import Texts
from passport.store.database import Database, named_query

_POINTS, _LEAST_SWEEPS, _MOST_SWEEPS = 150_000, 10, 365  # in all, and for each device
_MOST_BATCHES, _MOST_DETAILED = 600, 200


def history(
    database: Database, devices: list[dict[str, Any]], notable: list[str], texts: Texts
) -> dict[str, list[Any]]:
    """By device, its lines: the class or None, whether on all threads, the times, and the changes.

    In a large fleet, only the first of the `notable` devices get a line for each class.
    """
    everyone = [device["id"] for device in devices] if len(devices) <= _MOST_DETAILED else []
    detailed = list(dict.fromkeys(everyone or notable))[:_MOST_DETAILED]
    lines = 1 + len(devices) + len(CLASSES) * len(detailed)
    sweeps = min(max(_POINTS // lines, _LEAST_SWEEPS), _MOST_SWEEPS)
    found: dict[str, list[Any]] = {}
    with database.with_tail(_newest_batches(database, sweeps * len({d["node"] for d in devices}))) as view:
        view.connection.register("given_classes", database.table("FROM classes"))
        for id_, *line, seconds, changes in view.run(named_query("report_history"), detailed).fetchall():
            # Steps are shorter to write than times, and a node's devices share them.
            steps = " ".join(str(b - a) for a, b in pairwise([0, *seconds[-sweeps:]]))
            found.setdefault(id_, []).append([*line, texts.number(steps), changes[-sweeps:]])
    return found


def _newest_batches(database: Database, room: int) -> list[str]:
    """As many as hold `room` passports."""
    published, newest = set(database.listing.files["sweeps"]), list[str]()
    for batch, passports in reversed(database.run(named_query("batches")).fetchall()):
        if room > 0 and passports and batch in published and len(newest) < _MOST_BATCHES:
            newest.append(batch)
            room -= passports
    return newest
