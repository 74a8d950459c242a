"""Reading what `Fleet.trace` and `Fleet.summary` give."""

import json
from collections import Counter
from itertools import pairwise


def read_spans(text):
    """Each with the names of its `node` and `track`. It checks that no two on a track overlap."""
    events = json.loads(text, parse_constant=lambda name: 1 / 0)["traceEvents"]
    names = {(e["pid"], e.get("tid")): e["args"]["name"] for e in events if e["ph"] == "M"}
    spans = [
        e | {"node": names[e["pid"], None], "track": names[e["pid"], e["tid"]], "end": e["ts"] + e["dur"]}
        for e in events
        if e["ph"] == "X"
    ]
    assert all(span["ts"] >= 0 and span["dur"] >= 0 for span in spans)
    for first, second in pairwise(sorted(spans, key=lambda span: (span["tid"], span["ts"], span["dur"]))):
        assert first["tid"] != second["tid"] or first["end"] <= second["ts"], (first, second)
    return spans


def spans_of(fleet, folder, function=""):
    fleet.trace(folder / "trace.json")
    return [span for span in read_spans((folder / "trace.json").read_text()) if function in span["name"]]


def rows_of(fleet, function):
    return [row for row in fleet.summary().to_pylist() if function in row["function"]]


def totals(fleet, function):
    """Each count, over all devices."""
    counts = Counter()
    for row in rows_of(fleet, function):
        counts += {name: row[name] for name in ("tasks", "failed", "cancelled", "retried")}
    return counts
