"""Each series' baseline and noise, kept as a few running numbers so that judging need not read history.

A series is the latencies of one cell on one device, and its track is those numbers. Latencies are
logarithms, and times are seconds.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

TRACK = np.dtype(
    [
        ("key", "u8"),
        ("count", "i4"),  # normal values seen
        ("level", "f4"),  # the baseline. It never rises once it has settled, so decay cannot drag it along
        ("squares", "f4"),  # sum of squared deviations from the level, over the first SETTLED values
        ("jitter", "f4"),  # variance from one sweep to the next, lately. A trend adds nothing to it
        ("last", "f4"),
        ("slow", "i4"),  # values in a row above the margin
        ("fast", "i4"),  # values in a row that were faster by more than the margin
        ("wrong", "i4"),
        ("last_at", "f8"),
        ("normal_at", "f8"),  # of the last value that was not slow
        ("since", "f8"),  # of the first value of the present run, slow or fast
        ("accepted_at", "f8"),
    ]
)


class Readings(NamedTuple):
    """Columns. A series may come many times, oldest first."""

    key: Any
    at: Any
    value: Any  # NaN for a wrong result
    assumed: Any  # the noise to assume until the series has shown its own
    accepted_at: Any  # when its device was last accepted before it


SETTLED = 30  # values
_LEAST, _DEVIATIONS = 0.05, 4.5  # the margin
_PRIOR_WEIGHT = 1.5  # the assumed noise counts as so many values
_CLIP = 3.0
_COMPILE_FROM = 20_000  # readings. Fewer are done before numba has loaded
_STAYS_SLOW = 0.6  # of the margin, so that a verdict does not flap
_FOLLOW_AFTER = 24  # fast values in a row, before they become the baseline


def assumed_noise(threads: Any) -> Any:
    """For a GPU (0 threads), one thread, and several. A cell on all cores is disturbed most easily."""
    return np.array([0.02, 0.06, 0.15], "f4")[np.minimum(threads, 2)]


def noise(count: Any, squares: Any, jitter: Any, assumed: Any) -> Any:
    """The standard deviation of one series, or of an array of them."""
    count = np.minimum(count, SETTLED)
    prior = assumed**2 * _PRIOR_WEIGHT * (1 - count / SETTLED)
    return np.sqrt(np.maximum((prior + squares) / (_PRIOR_WEIGHT + np.maximum(count - 1, 0)), jitter))


def margin(count: Any, deviation: Any) -> Any:
    return np.maximum(_LEAST, _DEVIATIONS * deviation * np.sqrt(1 + 1 / np.maximum(count, 1)))


def advance(tracks: Any, readings: Readings) -> Any:
    """Update the tracks with new readings, and return them. `tracks` may be changed in place."""
    places = find(tracks, readings.key)
    if (unknown := places < 0).any():
        keys = pc.unique(readings.key[unknown]).to_numpy()
        tracks = np.concatenate([tracks, np.zeros(len(keys), TRACK)])
        tracks["key"][-len(keys) :] = keys
        places = find(tracks, readings.key)
    (_take_in if len(places) < _COMPILE_FROM else _compiled())(tracks, places, *readings[1:])
    return tracks


def find(tracks: Any, keys: Any) -> Any:
    """Each key's place, or -1."""
    return pc.index_in(keys, pa.array(np.ascontiguousarray(tracks["key"]))).fill_null(-1).to_numpy()


@cache
def _compiled() -> Any:
    from numba.extending import register_jitable

    from passport.model.compiling import jit

    register_jitable(noise)
    register_jitable(margin)
    return jit(exact=True)(_take_in)


def _take_in(tracks: Any, places: Any, times: Any, values: Any, assumed: Any, accepted_at: Any) -> None:
    for i in range(len(places)):
        t, at, value = tracks[places[i]], times[i], values[i]
        if at <= t["last_at"]:
            continue
        t["last_at"] = at
        if accepted_at[i] > t["accepted_at"]:
            t["accepted_at"], t["level"], t["slow"] = (
                accepted_at[i],
                t["last"] if t["slow"] else t["level"],
                0,
            )
        t["wrong"] = t["wrong"] + 1 if value != value else 0
        if t["wrong"]:
            continue
        if not t["count"]:
            t["level"] = t["last"] = value

        deviation = noise(t["count"], t["squares"], t["jitter"], assumed[i])
        excess, limit = value - t["level"], margin(t["count"], deviation)
        if t["count"] and not t["slow"]:  # the first value of a run counts as noise: most runs are one spike
            change = min(abs(value - t["last"]), 2**0.5 * _CLIP * max(deviation, _LEAST / 10))
            t["jitter"] += (change**2 / 2 - t["jitter"]) / SETTLED
        t["last"] = value
        if excess > limit * (_STAYS_SLOW if t["slow"] > 1 else 1):
            t["since"], t["slow"], t["fast"] = t["since"] if t["slow"] else at, t["slow"] + 1, 0
            continue
        t["slow"], t["normal_at"] = 0, at
        if excess >= -limit:
            if t["count"] < SETTLED:
                clipped = max(-_CLIP * deviation, min(excess, _CLIP * deviation))
                t["squares"] += clipped**2 * t["count"] / (t["count"] + 1)
                t["level"] += clipped / (t["count"] + 1)
            t["count"], t["fast"] = t["count"] + 1, 0
        # A level of one or two values may itself be an outlier, and interference only ever slows.
        elif t["fast"] >= _FOLLOW_AFTER or t["count"] < 3:
            t["level"], t["fast"] = value, 0
        else:
            t["since"], t["fast"] = t["since"] if t["fast"] else at, t["fast"] + 1
