"""Findings about users' functions. Their time may depend on more than the device, so its state stays."""

from itertools import groupby
from operator import itemgetter

from passport.drift.verdict import Alarm
from passport.store.database import Database, named_query
from passport.store.store import records_of

_MOST_NAMED = 3


def alarms(database: Database) -> list[Alarm]:
    if not database.listing.files["benches"]:
        return []
    confirmed = (row for row in records_of(database.run(named_query("slow_benches"))) if row["times"] > 1)
    found = []
    for device_id, group in groupby(confirmed, itemgetter("device_id")):
        rows = list(group)
        cause = "; ".join(
            f"{row['function']}({row['arguments']}) is {row['ratio']:.2f}× slower than in its best bench"
            for row in rows[:_MOST_NAMED]
        )
        found.append(Alarm(device_id, "bench", min(row["since"] for row in rows), cause, rows[0]["ratio"]))
    return found
