"""Combining a device's cells into one signal: is it slower than its own past, or than its peers?"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from passport.drift import tracks as tracking

# One row for each current series. Rows share `peers` if they are one cell on the same model and core count.
CELL = np.dtype(
    [
        ("key", "u8"),
        ("device", "i4"),
        ("kernel_class", "i4"),
        ("peers", "u8"),
        ("built_in", "?"),
        ("code", "u8"),
        ("threads", "i4"),
    ]
)

_AGREEING = 3  # cells that must be slow together; half of them on a device that has fewer than six
_LONE_RUN = 4  # or one cell, so many times in a row
_CLEAR, _KNOWN = 1.5, 15  # and that far past its margin, after so many normal values
_CONFIRMED, _LASTING = 2, 5  # values in a row: for a slowdown, and for a speed-up
_PEER_LEAST, _PEER_DEVIATIONS, _PEER_SHARE = 0.15, 5.0, 0.08
_PAIR_LEAST = float(np.log(2.5))  # one peer shows no spread, so only a wide gap counts


class Shift(NamedTuple):
    ratio: float
    since: float
    key: int  # of a typical series


@dataclass
class Signal:
    """What one device's cells show. Each dict is keyed by kernel class."""

    slow: dict[int, Shift] = field(default_factory=dict)
    confirmed: bool = False
    normal_at: float = 0.0  # when the slow cells were last normal
    behind: dict[int, Shift] = field(default_factory=dict)  # slower than its peers
    behind_twice: bool = False
    fast: dict[int, Shift] = field(default_factory=dict)
    wrong: dict[int, Shift] = field(default_factory=dict)  # `since` is the last wrong result's time
    wrong_twice: bool = False


def read_signals(tracks: Any, cells: Any, accepted_at: Any) -> tuple[dict[int, Signal], Any]:
    """Signals of the devices that show any, and by device whether there was anything to compare it with.

    `accepted_at` is by device.
    """
    places = tracking.find(tracks, cells["key"])
    cells, t = cells.compress(places >= 0), tracks.take(places[places >= 0])
    device, signals = cells["device"], dict[int, Signal]()

    def count(mask: Any) -> Any:
        return np.bincount(device[mask], minlength=len(accepted_at))

    def shifts(mask: Any, flagged: Any, excess: Any, since: Any, name: str) -> None:
        rows = np.flatnonzero(mask & flagged[device])
        rows = rows[np.lexsort((excess[rows], cells["kernel_class"][rows], device[rows]))]
        groups = device[rows].astype("i8") << 32 | cells["kernel_class"][rows]
        starts, sizes = np.unique(groups, return_index=True, return_counts=True)[1:]
        for row in rows[starts + sizes // 2].tolist():
            shift = Shift(float(np.exp(excess[row])), float(since[row]), int(cells["key"][row]))
            getattr(signals.setdefault(int(device[row]), Signal()), name)[int(cells["kernel_class"][row])] = (
                shift
            )

    measured, excess = t["count"] > 0, t["last"] - t["level"]
    values = t["count"] + t["slow"] + t["fast"]
    group = device * (cells["kernel_class"].max(initial=0) + 1) + cells["kernel_class"]
    newest, newest_of_class = (t["last_at"] >= _greatest(by, t["last_at"]) for by in (device, group))

    def still(mask: Any) -> Any:
        """A cell that later sweeps skipped counts only if its class's newest cells show the same."""
        return mask & (_greatest(group, mask & newest_of_class) > 0)

    def agree(mask: Any, among: Any) -> Any:
        """Whether enough cells agree: of all, or of the last passport's, since a check has only a few."""
        needed = [np.clip(np.ceil(count(among & which) / 2), 1, _AGREEING) for which in (True, newest)]
        return (count(mask) >= needed[0]) | (count(mask & newest) >= needed[1])

    run = t["slow"] * still((t["slow"] > 0) & (t["accepted_at"] >= accepted_at[device]))
    deviation = tracking.noise(
        t["count"], t["squares"], t["jitter"], tracking.assumed_noise(cells["threads"])
    )
    clear = (t["count"] >= _KNOWN) & (excess > _CLEAR * tracking.margin(t["count"], deviation))
    confirmed = agree(run >= _CONFIRMED, values > 1) | (count(clear & (run >= _LONE_RUN)) > 0)
    suspect = confirmed | agree(run > 0, values > 1) | (count(clear & (run > 0)) > 0)
    shifts(run >= 1 + confirmed[device], suspect, excess, t["since"], "slow")
    normal_at = np.full(len(accepted_at), np.inf)
    np.minimum.at(normal_at, device[run > 0], t["normal_at"][run > 0])
    fast = still(t["fast"] >= _LASTING)
    shifts(fast, agree(fast, values > 1), excess, t["since"], "fast")

    usual, limit, others = _among_peers(cells["peers"], np.where(measured, t["last"], np.nan))
    # A few peers give a poor estimate of the spread, so the cell's own noise then sets a lower limit.
    limit = np.maximum(limit, _PEER_DEVIATIONS * deviation * (others < 8))
    comparable = measured & (accepted_at[device] == 0)
    compared, paired = comparable & (others > 1), comparable & (others == 1)
    # Its baseline must be behind the peers too. Otherwise it has slowed, which is reported as a slowdown.
    far = np.minimum(t["last"], t["level"]) - usual > limit
    compared |= paired & _far_behind(device, group, paired | compared, paired & far)
    behind = still(compared & far)
    many = count(behind) >= _PEER_SHARE * count(compared)
    shifts(behind, agree(behind, compared) & many, t["last"] - usual, t["last_at"], "behind")
    behind_twice = agree(behind & (values > 1), compared)

    wrong = (t["wrong"] > 0) & cells["built_in"]
    if wrong.any():  # a kernel that is wrong on several devices and right on none is itself at fault
        _, code = np.unique(cells["code"], return_inverse=True)
        wrong &= ((np.bincount(code, wrong) == 1) | (np.bincount(code, t["wrong"] == 0) > 0))[code]
    shifts(wrong, count(wrong) > 0, np.zeros(len(t)), t["last_at"], "wrong")
    wrong_twice = count(wrong & (t["wrong"] > 1)) > 0

    for index, signal in signals.items():
        signal.confirmed, signal.normal_at = bool(confirmed[index]), float(normal_at[index])
        signal.behind_twice, signal.wrong_twice = bool(behind_twice[index]), bool(wrong_twice[index])
    return signals, count(compared | (values > 1)) > 0


def _far_behind(device: Any, group: Any, judged: Any, far: Any) -> Any:
    """For each cell, whether its device is `far` in most classes, and in more than two cells of a lone one.

    A `group` is one class on one device.
    """
    size = np.maximum(np.bincount(group, judged), 1)[group]
    far_class = 2 * np.bincount(group, far)[group] >= size
    classes, far_classes = (np.bincount(device, mask / size).round() for mask in (judged, judged & far_class))
    enough = (far_classes > 1) | (np.bincount(device, far) >= _AGREEING)
    return (enough & (2 * far_classes > classes))[device]


def _greatest(groups: Any, values: Any) -> Any:
    """For each value, the greatest of its group."""
    most = np.zeros(groups.max(initial=0) + 1)
    np.maximum.at(most, groups, values.astype(float))
    return most[groups]


def _among_peers(groups: Any, values: Any) -> tuple[Any, Any, Any]:
    """For each value: what is usual, how far above that is too far, and how many others there are.

    Usual is the group's median, or in a pair the other value.
    """
    _, group = np.unique(groups, return_inverse=True)
    sizes, known = np.bincount(group), np.bincount(group, ~np.isnan(values)).astype(int)
    starts = np.cumsum(sizes) - sizes

    def median(x: Any) -> Any:
        # One sort for all groups: logarithms of latencies lie well within the distance between two.
        ordered = np.sort(group * 256.0 + np.nan_to_num(x, nan=100))
        middle = (ordered[starts + np.maximum(known - 1, 0) // 2] + ordered[starts + known // 2]) / 2
        return (middle - np.arange(len(sizes)) * 256.0)[group]

    usual = median(values)
    spread = 1.4826 * median(np.abs(values - usual))
    limit, pair = np.maximum(_PEER_LEAST, _PEER_DEVIATIONS * spread), known[group] == 2
    return np.where(pair, 2 * usual - values, usual), np.where(pair, _PAIR_LEAST, limit), known[group] - 1
