"""What a GPU's readings say of it: its path to the host, its counters and its Xids. Times are seconds."""

import statistics
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import groupby, pairwise, takewhile
from operator import itemgetter
from typing import NamedTuple

from passport.drift import xids
from passport.drift.verdict import FLEET_NODES, Alarm

Point = tuple[float, float, str | None]  # a time, a value and a note

_COPIES = {
    "pinned_to_device": "host-to-GPU",
    "pinned_to_host": "GPU-to-host",
    "pageable_to_device": "host-to-GPU",
    "pageable_to_host": "GPU-to-host",
}
# A sound card's rate halves while a neighbour on its PCIe switch copies too.
_SLOWER, _SLOWER_THAN_FEW = 2.5, 3.0  # times slower than usual; the second if usual has under 3 values
_STAYS_SLOWER = 1.6  # so that a finding does not flap
_BASELINE = 7  # values
_REPLAYS_PER_BIT, _LEAST_REPLAYS = 1e-12, 20  # NVIDIA's DCGM warns above this share of a link's full rate
_REMEMBERED_S = 7 * 86400  # an error that did not recur
_DEPARTED_S = 86400


class Card(NamedTuple):
    """One GPU and its recent readings. A time is 0 if the event never happened."""

    device_id: str
    node: str
    model: str
    last_seen: float
    last_ok_at: float
    accepted_at: float
    released_at: float
    quarantined: bool
    ongoing: Collection[str]  # the kinds of its active findings
    readings: Mapping[str, Sequence[Point]]  # oldest first. views/recent_readings.sql says which are needed

    def levels(self, reading: str) -> Sequence[Point]:
        """The reading's values, starting with the one that the last `accept` took as normal."""
        points = self.readings.get(reading, ())
        earlier = sum(at <= self.accepted_at for at, _, _ in points) if self.accepted_at else 0
        return points[max(earlier - 1, 0) :]

    def is_news(self, at: float) -> bool:
        return at > max(self.accepted_at, self.released_at, self.last_seen - _REMEMBERED_S)


class _Peers(NamedTuple):
    """All cards of a model, departed ones too."""

    usual: float
    cards: int


def judge_cards(cards: Sequence[Card]) -> list[Alarm]:
    by_model = defaultdict(list)
    for card in cards:
        by_model[card.model].append(card)
    return [alarm for alike in by_model.values() for alarm in _of_model(alike)]


def _of_model(cards: list[Card]) -> list[Alarm]:
    peers = {}
    for name in (*_COPIES, "pcie_width"):
        newest = [card.readings[name][-3:] for card in cards if name in card.readings]
        if levels := [statistics.median_high(value for _, value, _ in points) for points in newest]:
            peers[name] = _Peers(statistics.median_high(levels), len(levels))
    alarms = [
        alarm
        for card in cards
        for alarm in (
            _slow_copies(card, peers),
            _narrow_link(card, peers),
            _memory_errors(card),
            _remap(card),
            _replays(card),
            _xid(card),
        )
        if alarm
    ]
    # If most cards' copies slowed, as after a host update, jobs cannot avoid them: they are only `slowed`.
    latest_at = max(card.last_seen for card in cards)
    nodes = {card.device_id: card.node for card in cards if card.last_seen > latest_at - _DEPARTED_S}
    slow = {a for a in alarms if (a.kind, a.state) == ("host_bandwidth", "degraded") and a.device_id in nodes}
    if len({nodes[alarm.device_id] for alarm in slow}) >= FLEET_NODES and 2 * len(slow) > len(nodes):
        return [alarm._replace(state="slowed") if alarm in slow else alarm for alarm in alarms]
    return alarms


def _slow_copies(card: Card, peers: Mapping[str, _Peers]) -> Alarm | None:
    found, ongoing = [], "host_bandwidth" in card.ongoing
    series = {name: card.levels(name) for name in _COPIES if name in card.readings}
    for name, points in series.items():
        if points[-1][0] < max(other[-1][0] for other in series.values()):
            continue  # no longer measured
        past = _baseline([value for _, value, _ in points[:_BASELINE]])
        usual = statistics.median(past)
        norms = [(usual, len(past), f"fell from {usual / 1e9:.2g} GB/s")]
        if not card.accepted_at:
            norms.append((*peers[name], "is far below that of its peers"))
        for norm, values, words in norms:
            slow = _run_below(points, norm / (_STAYS_SLOWER if ongoing else _margin(values)))
            if slow:
                cause = f"{_COPIES[name]} bandwidth {words}"
                alarm = Alarm(
                    card.device_id, "host_bandwidth", slow[0], cause, norm / points[-1][1], "degraded"
                )
                found.append(alarm if ongoing or len(slow) > 1 else _once(alarm))
    return min(found, key=lambda alarm: alarm.state == "suspect", default=None)


def _baseline(rates: list[float]) -> list[float]:
    """The rates without the slow ones, so that an early fault does not become normal."""
    normal = rates[:1]
    for rate in rates[1:]:
        if rate * _margin(len(normal)) > statistics.median(normal):
            normal.append(rate)
    return normal


def _margin(values: int) -> float:
    return _SLOWER if values >= 3 else _SLOWER_THAN_FEW


def _run_below(points: Sequence[Point], limit: float) -> list[float]:
    """The times of the newest values in a row that are below it, oldest first. Older ones may have gaps."""
    return [at for at, _, _ in takewhile(lambda point: point[1] < limit, reversed(points[-3:]))][::-1]


def _once(alarm: Alarm) -> Alarm:
    return alarm._replace(state="suspect", cause=f"{alarm.cause}, once")


def _narrow_link(card: Card, peers: Mapping[str, _Peers]) -> Alarm | None:
    points = card.levels("pcie_width")
    if not points or points[-1][0] < card.last_ok_at:
        return None
    width, widest = points[-1][1], max(value for _, value, _ in points)
    usual, cards = peers["pcie_width"]
    if cards == 1:  # some machines give every card half of its lanes, which only peers can show
        usual = card.readings.get("pcie_full_width", points)[-1][1]
    if width < widest:
        narrow, cause = (
            _run_below(points, widest),
            f"its PCIe link narrowed from {widest:g} lanes to {width:g}",
        )
    elif width < usual and not card.accepted_at:
        narrow, cause = _run_below(points, usual), f"its PCIe link has {width:g} of {usual:g} lanes"
    else:
        return None
    alarm = Alarm(
        card.device_id, "pcie_width", narrow[0], cause, state="degraded" if width < widest else "healthy"
    )
    return alarm if len(narrow) > 1 else _once(alarm)


def _memory_errors(card: Card) -> Alarm | None:
    for (_, old, _), (at, new, _) in reversed(list(pairwise(card.readings.get("ecc_uncorrected", ())))):
        if new > old and card.is_news(at):
            cause = f"uncorrected memory errors rose from {old:.0f} to {new:.0f}"
            return Alarm(card.device_id, "ecc", at, cause, state="degraded")
    return None


def _remap(card: Card) -> Alarm | None:
    def raised_at(flag: str) -> float:
        return next((at for at, value, _ in card.readings.get(flag, ())[-1:] if value), 0)

    if (at := raised_at("remap_failed")) > card.released_at:
        cause = "it failed to remap a faulty row of its memory"
        return Alarm(card.device_id, "row_remap", at, cause, state="quarantined")
    if (at := raised_at("remap_pending")) > card.accepted_at:
        cause = "a faulty row of its memory is not replaced until the GPU is reset"
        return Alarm(card.device_id, "row_remap", at, cause, state="degraded")
    return None


def _replays(card: Card) -> Alarm | None:
    def newest(reading: str, default: float) -> float:
        return next((value for _, value, _ in card.readings.get(reading, ())[-1:]), 0) or default

    generation = newest("pcie_full_generation", 3)
    lane_gbit_per_s = 2.5 * generation if generation < 3 else 2**generation
    allowed_per_s = _REPLAYS_PER_BIT * 1e9 * lane_gbit_per_s * newest("pcie_full_width", 16)
    points = card.levels("pcie_replays")[-3:]
    quick = [
        at
        for (before, old, _), (at, new, _) in pairwise(points)
        if new - old >= max(_LEAST_REPLAYS, allowed_per_s * (at - before))
    ]
    # One burst is no fault, and one short calm is no recovery.
    if len(quick) < (1 if "pcie_replays" in card.ongoing else 2):
        return None
    return Alarm(
        card.device_id, "pcie_replays", quick[0], "its PCIe link keeps resending data", state="degraded"
    )


def _xid(card: Card) -> Alarm | None:
    events = {}
    for name, points in card.readings.items():
        if name.startswith("xid_") and name[4:].isdecimal() and (xid := int(name[4:])) not in xids.HARMLESS:
            # Dated by the first probe that saw it, so that no later one brings it back after `release`.
            seen_at, age_s, _ = [*next(groupby(reversed(points), itemgetter(2)))[1]][-1]
            events[xid] = seen_at - age_s
    too_old = 0 if card.quarantined and "xid" in card.ongoing else card.last_seen - _REMEMBERED_S
    grave = {
        xid: at for xid, at in events.items() if xid in xids.GRAVE and at > max(card.released_at, too_old)
    }
    if found := grave or {xid: at for xid, at in events.items() if card.is_news(at)}:
        cause = "; ".join(map(xids.describe, sorted(found)))
        return Alarm(
            card.device_id, "xid", max(found.values()), cause, state="quarantined" if grave else "degraded"
        )
    return None
