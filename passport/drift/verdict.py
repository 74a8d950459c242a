"""Deciding each device's state and findings, from its cells' signal and its record. Times are seconds."""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from passport.drift.signals import Shift, Signal
from passport.model.nodes import SUFFIX_MARK

FLEET_NODES = 3
_FLEET_SHARE = 0.05  # of the nodes measured since: in a thousand, three may fail together by chance
_MOST_BEYOND = math.log(1.4)  # a node that slowed this much more than the fleet has a fault of its own
_RETIRE_AFTER_S = 86400
_MILDER = {
    "suspect": ("healthy",),
    "slowed": ("healthy", "suspect"),
    "degraded": ("healthy", "suspect", "slowed"),
}


class Standing(NamedTuple):
    """What the store knows of a device, apart from its timings. A time is 0 if the event never happened."""

    device_id: str
    node: str
    device_kind: str
    state: str
    stored_state: str | None
    namesake: bool
    in_cluster: bool  # a sweep has seen it, and not only a check
    absent: bool
    retired: bool
    node_present: bool  # the last whole sweep reached another device of its node
    last_seen: float
    last_ok_at: float
    roll_call_at: float
    accepted_at: float
    released_at: float
    doubted_at: float
    contended_since: float  # 0 unless both of its last two probes met another process
    capacity: float | None  # usable cores
    most_capacity: float | None  # since it was last accepted
    capacity_since: float
    failure: str | None = None  # the error, if its driver hung or its last three probes measured nothing
    failing_since: float = 0.0
    throttled: bool = False  # when it was last measured


class Finding(NamedTuple):
    kind: str
    kernel_class: int | None
    shift: Shift
    cause: str | None = None  # where it is known already


class Alarm(NamedTuple):
    """A fault found in readings, links or soaks, not in cells. A device has at most one of each kind."""

    device_id: str
    kind: str
    since: float  # for a wrong result, the time of the last one
    cause: str
    ratio: float = math.nan
    # The device's state becomes at least this bad. An alarm with the state suspect is not yet a finding.
    state: Literal["healthy", "suspect", "slowed", "degraded", "quarantined"] = "healthy"


class Verdict(NamedTuple):
    state: str
    findings: list[Finding]
    action: str = "judge"  # or "quarantine" or "retire", where the state is to outlast its signal


def judge(
    devices: Sequence[Standing], signals: Mapping[int, Signal], fleet_changes: Sequence[tuple[float, float]]
) -> list[Verdict]:
    """`fleet_changes` are the fleet-wide slowdowns found earlier, each as its time and ratio."""
    signals = {i: s for i, s in signals.items() if not devices[i].namesake and not devices[i].absent}
    fleet, quiet = _changed_with_the_fleet(devices, signals, fleet_changes), Signal()
    return [_verdict(device, signals.get(i, quiet), i in fleet) for i, device in enumerate(devices)]


def with_alarms(device: Standing, verdict: Verdict, alarms: Sequence[Alarm]) -> tuple[Verdict, str | None]:
    """Add the alarms to the verdict. Also returns the cause of the alarm that set the state, if any."""
    cause = None
    for alarm in () if device.retired or device.absent or device.namesake else alarms:
        if alarm.state == "quarantined" and alarm.since <= device.released_at:
            continue
        if alarm.state != "suspect":
            found = Finding(alarm.kind, None, Shift(alarm.ratio, alarm.since, 0), alarm.cause)
            verdict = verdict._replace(findings=[*verdict.findings, found])
        if alarm.state == "quarantined" != verdict.state:
            verdict, cause = verdict._replace(state=alarm.state, action="quarantine"), alarm.cause
        elif verdict.state in _MILDER.get(alarm.state, ()):
            verdict, cause = verdict._replace(state=alarm.state), alarm.cause
    return verdict, cause


def _verdict(device: Standing, signal: Signal, with_fleet: bool) -> Verdict:
    def each(kind: str, shifts: dict[int, Shift]) -> list[Finding]:
        return [Finding(kind, name, shift) for name, shift in shifts.items()]

    def whole(kind: str, since: float, ratio: float = math.nan) -> Finding:
        return Finding(kind, None, Shift(ratio, since, 0))

    if device.retired:
        return Verdict(device.state, [])
    if device.absent:
        vanished = (
            device.device_kind == "gpu" and device.node_present and device.in_cluster and not device.namesake
        )
        if (
            not vanished
            and device.roll_call_at - device.last_seen > _RETIRE_AFTER_S
            and device.stored_state == "missing"
        ):
            return Verdict("retired", [], "retire")
        alarm = device.in_cluster and not device.namesake
        return Verdict(device.state, [whole("vanished" if vanished else "missing", device.last_seen)] * alarm)

    findings = each("speedup", signal.fast)
    if device.failure:
        findings.append(whole("failing", device.failing_since))
    if device.contended_since and not device.namesake:
        findings.append(whole("contention", device.contended_since))
    if device.capacity and device.most_capacity and device.capacity < device.most_capacity:
        findings.append(whole("cores", device.capacity_since, device.most_capacity / device.capacity))
    wrong = {name: shift for name, shift in signal.wrong.items() if shift.since > device.released_at}
    if wrong and signal.wrong_twice:
        findings += [Finding("wrong", name, s._replace(ratio=math.nan)) for name, s in wrong.items()]
        return Verdict("quarantined", findings, "judge" if device.state == "quarantined" else "quarantine")
    slow = signal.slow if signal.confirmed or with_fleet else {}
    behind = signal.behind if signal.behind_twice else {}
    findings += each("fleet" if with_fleet else "slowdown", slow) + each("below_peers", behind)
    if device.state in ("quarantined", "failing") or (device.state == "unmeasured" and not wrong):
        return Verdict(device.state, findings)
    if with_fleet and not (behind or wrong):
        return Verdict("slowed", findings)
    doubted = device.doubted_at > max(device.last_ok_at, device.accepted_at)
    suspect = signal.slow or signal.behind or wrong or doubted
    degraded = behind or (slow and not with_fleet)
    return Verdict("degraded" if degraded else "suspect" if suspect else "healthy", findings)


def _changed_with_the_fleet(
    devices: Sequence[Standing], signals: Mapping[int, Signal], earlier: Sequence[tuple[float, float]]
) -> set[int]:
    """The devices that slowed with the fleet. CPUs and GPUs are judged apart: a driver slows only GPUs."""
    by_node: dict[tuple[str, str], list[int]] = defaultdict(list)
    for index, device in enumerate(devices):
        if not device.absent and device.last_ok_at:
            by_node[device.device_kind, device.node.partition(SUFFIX_MARK)[0]].append(index)
    changed: set[int] = set()
    for kind in ("cpu", "gpu"):
        nodes = [own for (of, _), own in by_node.items() if of == kind]
        slowed = [
            _Slowed.of(own, signals) for own in nodes if all(i in signals and signals[i].slow for i in own)
        ]
        together: set[int] = set()
        for at, ratio in earlier:  # a node that was not measured then catches up
            together.update(*(node.devices for node in slowed if node.fits(at, math.log(ratio))))
        for at in sorted({node.since for node in slowed if node.confirmed})[:: len(slowed) // 32 + 1]:
            size = statistics.median([node.size for node in slowed if node.after < at <= node.since] or [0])
            group = [node for node in slowed if node.fits(at, size)]
            measured = sum(devices[own[0]].last_ok_at >= at for own in nodes)
            if len(group) >= max(FLEET_NODES, _FLEET_SHARE * measured):
                together.update(*(node.devices for node in group))
        # Throttling in a part of the fleet, such as one hot aisle, is a fault that jobs can keep away from.
        most = 2 * len(together) > sum(map(len, nodes))
        changed.update(i for i in together if most or not devices[i].throttled)
    return changed


class _Slowed(NamedTuple):
    """A node whose devices all slowed, some time between `after` and `since`."""

    devices: list[int]
    after: float
    since: float
    size: float
    confirmed: bool

    @classmethod
    def of(cls, own: list[int], signals: Mapping[int, Signal]) -> "_Slowed":
        shifts = [shift for i in own for shift in signals[i].slow.values()]
        return cls(
            own,
            min(signals[i].normal_at for i in own),
            max(shift.since for shift in shifts),
            statistics.median(math.log(shift.ratio) for shift in shifts),
            all(signals[i].confirmed for i in own),
        )

    def fits(self, at: float, size: float) -> bool:
        return self.after < at <= self.since and size / 2 <= self.size <= size + min(size, _MOST_BEYOND)
