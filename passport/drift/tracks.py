"""What is normal for each series, in a few numbers, so that a sweep costs the same however long the past.

A series is one cell of one device. Latencies are logarithms, and times are seconds.
"""

from typing import Any

import numpy as np

TRACK = np.dtype(
    [
        ("key", "u8"),
        ("count", "i4"),  # normal values seen
        ("level", "f4"),  # the baseline. It never rises once it has settled, so decay cannot drag it along
        ("squares", "f4"),  # around the level, while it settled
        ("jitter", "f4"),  # variance from one sweep to the next, lately. A trend adds nothing to it
        ("last", "f4"),
        ("slow", "i4"),  # values in a row above the margin
        ("fast", "i4"),  # and below it
        ("wrong", "i4"),
        ("last_at", "f8"),
        ("normal_at", "f8"),  # of the last value that was not slow
        ("since", "f8"),  # of the first value of the present run, slow or fast
        ("accepted_at", "f8"),
    ]
)
READING = np.dtype([("key", "u8"), ("at", "f8"), ("value", "f4"), ("is_gpu", "?"), ("accepted_at", "f8")])

SETTLED = 30  # values
_LEAST, _DEVIATIONS = 0.05, 4.5  # the margin
_PRIOR, _PRIOR_WEIGHT = (0.06, 0.02), 1.5  # the noise assumed of a CPU and of a GPU, and as how many values
_CLIP = 3.0
_STAYS_SLOW = 0.6  # of the margin, so that a verdict does not flap
_FOLLOW_AFTER = 24  # fast values in a row, before they become the baseline


def noise(tracks: Any, is_gpu: Any) -> Any:
    count = np.minimum(tracks["count"], SETTLED)
    prior = np.where(is_gpu, *_PRIOR[::-1]) ** 2 * _PRIOR_WEIGHT * (1 - count / SETTLED)
    return np.sqrt(
        np.maximum((prior + tracks["squares"]) / (_PRIOR_WEIGHT + np.maximum(count - 1, 0)), tracks["jitter"])
    )


def margin(tracks: Any, deviation: Any) -> Any:
    return np.maximum(_LEAST, _DEVIATIONS * deviation * np.sqrt(1 + 1 / np.maximum(tracks["count"], 1)))


def advance(tracks: Any, readings: Any) -> Any:
    """Take in readings, which may hold a series many times. A NaN stands for a wrong result.

    `tracks` is sorted by key, and so is the result.
    """
    readings = readings[np.argsort(readings["key"])]
    keys = readings["key"]
    first = np.append(True, keys[1:] != keys[:-1])[: len(keys)]
    places = find(tracks, keys[first])
    if (places < 0).any():
        new = np.zeros((places < 0).sum(), TRACK)
        new["key"] = keys[first][places < 0]
        tracks = np.insert(tracks, np.searchsorted(tracks["key"], new["key"]), new)
        places = find(tracks, keys[first])
    if not first.all():
        readings = readings[np.lexsort((readings["at"], keys))]
    rows = np.flatnonzero(first)
    ends, tracks = np.append(rows[1:], len(keys)), tracks.copy()
    while len(rows):
        part, taken = tracks.take(places), readings.take(rows)
        _step({name: part[name] for name in TRACK.names or ()}, taken)
        fresh = taken["at"] > tracks["last_at"][places]
        np.put(tracks, places[fresh], part.compress(fresh))
        more = rows + 1 < ends
        rows, ends, places = rows[more] + 1, ends[more], places[more]
    return tracks


def find(tracks: Any, keys: Any) -> Any:
    """Each key's place, or -1."""
    if not len(tracks):
        return np.full(len(keys), -1)
    known = np.ascontiguousarray(tracks["key"])
    places = np.minimum(np.searchsorted(known, keys), len(known) - 1)
    return np.where(known[places] == keys, places, -1)


def _step(views: dict[str, Any], readings: Any) -> None:
    t = {name: np.ascontiguousarray(view) for name, view in views.items()}
    at, right = readings["at"], ~np.isnan(readings["value"])
    value = np.where(right, readings["value"], t["last"])
    accepted = readings["accepted_at"] > t["accepted_at"]
    t["level"] = np.where(t["count"] == 0, value, np.where(accepted & (t["slow"] > 0), t["last"], t["level"]))
    t["slow"] *= ~accepted

    deviation = noise(t, readings["is_gpu"])
    excess, limit = value - t["level"], margin(t, deviation)
    slow, fast = excess > limit * np.where(t["slow"] > 1, _STAYS_SLOW, 1), excess < -limit
    begins = (slow & (t["slow"] == 0)) | (fast & (t["fast"] == 0))
    # A level of one or two values may itself be an outlier, and only interference makes outliers.
    follows = fast & ((t["fast"] >= _FOLLOW_AFTER) | (t["count"] < 3))
    normal = right & ~slow & ~fast
    settling = normal & (t["count"] < SETTLED)
    clipped = np.clip(excess, -_CLIP * deviation, _CLIP * deviation)
    # The first value of a run counts as noise: most runs are one spike long.
    change = np.minimum(np.abs(value - t["last"]), np.sqrt(2) * _CLIP * np.maximum(deviation, _LEAST / 10))
    t["jitter"] += (right & (t["count"] > 0) & (t["slow"] == 0)) * (change**2 / 2 - t["jitter"]) / SETTLED
    t["squares"] += settling * clipped**2 * t["count"] / (t["count"] + 1)
    t["count"] += normal
    t["level"] += np.where(follows, excess, settling * clipped / np.maximum(t["count"], 1))
    t["slow"] = np.where(right, (t["slow"] + 1) * slow, t["slow"])
    t["fast"] = np.where(right, (t["fast"] + 1) * (fast & ~follows), t["fast"])
    t["wrong"] = (t["wrong"] + 1) * ~right
    t["since"], t["normal_at"] = np.where(begins, at, t["since"]), np.where(slow, t["normal_at"], at)
    t["last"], t["last_at"], t["accepted_at"] = (
        value,
        at,
        np.maximum(t["accepted_at"], readings["accepted_at"]),
    )
    for name, view in views.items():
        view[:] = t[name]
