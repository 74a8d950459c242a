"""Judging the store as it stands, and wording what is new as rows of verdicts and findings."""

import math
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import numpy as np

from passport import drift
from passport.drift.evidence import evidence
from passport.drift.signals import CELL, Signal, read_signals
from passport.drift.verdict import Alarm, Finding, Standing, Verdict, judge, with_alarms
from passport.model.outcome import Outcome
from passport.registry import bench_alarms, examination_alarms, link_alarms, reading_alarms, soak_alarms
from passport.registry.baselines import structured
from passport.store.database import Database, named_query
from passport.store.store import records_of

Row = dict[str, Any]
STAYED_MISSING = "it stayed missing"
_MOST_DATED = 200  # findings whose start is sought in their whole history. Others begin with their slow run
_GROWN = 1.1  # a finding's size is stored again once it has moved this far
_CAUSES = {
    "contention": "another process keeps using the device",
    "missing": "its node is not in the cluster",
    "vanished": "its node is there, but no longer shows it",
    "wrong": "it repeated a wrong result",
}


@dataclass
class Judgement:
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    verdicts: list[Row] = field(default_factory=list)
    findings: list[Row] = field(default_factory=list)


def judge_store(database: Database, tracks: Any, now: datetime) -> Judgement:
    devices = [Standing(*row) for row in database.run(named_query("judged_devices")).fetchall()]
    classes = [name for (name,) in database.run("SELECT kernel_class FROM classes ORDER BY 1").fetchall()]
    cells = structured(database.run(named_query("judged_cells")), CELL)
    signals, compared = read_signals(tracks, cells, np.array([device.accepted_at for device in devices]))
    earlier = "SELECT epoch(min(since)), median(ratio) FROM drift WHERE kind = 'fleet' GROUP BY found_at"
    verdicts = judge(devices, signals, database.run(earlier).fetchall())
    alarms, causes = dict[str, list[Alarm]](), dict[int, str | None]()
    for source in (examination_alarms, reading_alarms, link_alarms, soak_alarms, bench_alarms):
        for alarm in source.alarms(database):
            alarms.setdefault(alarm.device_id, []).append(alarm)
    for index, device in enumerate(devices):
        verdicts[index], causes[index] = with_alarms(
            device, verdicts[index], alarms.get(device.device_id, ())
        )

    active, doubles = dict[tuple[Any, ...], Row](), []
    for each in records_of(database.run("FROM drift WHERE active")):
        if active.setdefault((each["device_id"], each["kind"], each["kernel_class"]), each) is not each:
            doubles.append(each)  # two registries found it at once
    result, new, standing = Judgement(), [], dict[str, list[Row]]()
    for device, verdict in zip(devices, verdicts, strict=True):
        for finding in verdict.findings:
            name = None if finding.kernel_class is None else classes[finding.kernel_class]
            ratio = None if math.isnan(finding.shift.ratio) else finding.shift.ratio
            cause = (
                device.failure if finding.kind == "failing" else finding.cause or _CAUSES.get(finding.kind)
            )
            row = active.pop((device.device_id, finding.kind, name), None)
            if row is None:
                row = {
                    "device_id": device.device_id,
                    "node": device.node,
                    "kind": finding.kind,
                    "kernel_class": name,
                }
                row |= {
                    "found_at": now,
                    "since": finding.shift.since,
                    "ratio": ratio,
                    "cause": cause,
                    "active": True,
                }
                new.append((row, finding))
            elif ratio and not 1 / _GROWN < ratio / (row["ratio"] or math.inf) < _GROWN:
                result.findings.append(row := row | {"ratio": ratio, "cause": cause or row["cause"]})
            elif cause and cause != row["cause"]:
                result.findings.append(row := row | {"cause": cause})
            standing.setdefault(device.device_id, []).append(row)
    _date(database, new)
    _explain(database, [row for row, _ in new])
    result.findings += [row for row, _ in new if not _is_told(row, standing[row["device_id"]])]
    result.findings += [row | {"active": False} for row in (*active.values(), *doubles)]

    reasons = dict(database.run("SELECT device_id, reason FROM devices WHERE reason IS NOT NULL").fetchall())
    for index, (device, verdict) in enumerate(zip(devices, verdicts, strict=True)):
        signal, reason = signals.get(index), reasons.get(device.device_id)
        blamed = (
            tuple(classes[i] for i in sorted({*signal.slow, *signal.behind, *signal.wrong})) if signal else ()
        )
        if verdict.state == "suspect" and causes[index]:  # a sweep confirms only the classes that it is given
            blamed = tuple(classes[i] for i in np.unique(cells["kernel_class"][cells["device"] == index]))
        usual = device.stored_state is None and verdict.state == "healthy"
        if verdict.action != "judge" or (verdict.state != device.stored_state and not usual):
            reason = causes[index] or _reason(verdict, signal, blamed, standing.get(device.device_id, []))
            who = {"device_id": device.device_id, "node": device.node}
            result.verdicts.append(who | {"action": verdict.action, "state": verdict.state, "reason": reason})
        result.outcomes[device.device_id] = Outcome(
            device.node, verdict.state, reason, blamed, bool(compared[index])
        )
    return result


def _is_told(row: Row, findings: list[Row]) -> bool:
    """A narrowed link that is given as the cause of a slowdown needs no finding of its own."""
    return row["kind"] == "pcie_width" and any(
        other["kind"] == "slowdown" and "PCIe width" in other["cause"] for other in findings
    )


def _reason(
    verdict: Verdict, signal: Signal | None, blamed: tuple[str, ...], findings: list[Row]
) -> str | None:
    if verdict.state == "retired":
        return STAYED_MISSING
    if verdict.state == "suspect" and signal:
        what = (
            "a wrong result"
            if signal.wrong
            else "slower than before"
            if signal.slow
            else "slower than its peers"
        )
        return f"{what}, once: {', '.join(blamed)}"
    kinds = ("wrong", "failing", "slowdown", "below_peers", "fleet", "vanished", "missing")
    telling = [row for row in findings if row["kind"] in kinds]
    if not telling:
        return None
    worst = min(telling, key=lambda row: (kinds.index(row["kind"]), -(row["ratio"] or 0)))
    if not worst["ratio"]:
        return worst["cause"] + (f" in {worst['kernel_class']}" if worst["kernel_class"] else "")
    than = {"slowdown": "than before", "below_peers": "than its peers", "fleet": "with the whole fleet"}[
        worst["kind"]
    ]
    return f"{worst['ratio']:.3g}× slower {than} in {worst['kernel_class']}; cause: {worst['cause']}"


def _date(database: Database, new: list[tuple[Row, Finding]]) -> None:
    """A slow decay began long before it crossed the margin."""
    slowed = [(row, finding.shift.key) for row, finding in new if finding.kind == "slowdown"][:_MOST_DATED]
    if not slowed:
        return
    wanted = sorted({row["device_id"] for row, _ in slowed}), [key for _, key in slowed]
    history = {key: rest for key, *rest in database.run(named_query("series_history"), *wanted).fetchall()}
    for row, key in slowed:
        times, latencies = history.get(key, ([], []))
        past = [s for at, s in zip(times, latencies, strict=True) if at < row["since"]]
        # A step that has only just come is dated already, which spares the seconds that numba takes.
        if len(past) >= 12 and np.median(past[-3:]) > np.median(past) * row["ratio"] ** 0.25:
            for change in reversed(drift.find_changes(latencies)):
                if change.ratio < 1:
                    break
                row["since"] = min(row["since"], times[change.index])


def _explain(database: Database, rows: list[Row]) -> None:
    """Add what moved with each finding whose cause is not known already."""
    sought = [row for row in rows if not row["cause"]]
    starts: dict[str, float] = {}
    for row in sought:
        starts[row["device_id"]] = min(row["since"], starts.get(row["device_id"], math.inf))
    around: dict[str, list[Row]] = {}
    for passport in (
        records_of(database.run(named_query("passports_around"), list(starts), list(starts.values())))
        if starts
        else ()
    ):
        around.setdefault(passport["device_id"], []).append(passport)
    moved = {device_id: evidence(own[:-1], own[-1]) for device_id, own in around.items()}
    if behind := {row["device_id"] for row in sought if row["kind"] == "below_peers"}:
        moved |= _against_peers(database, behind)
    for row in rows:
        row["evidence"] = [] if row["cause"] else moved.get(row["device_id"], [])
        row["cause"] = row["cause"] or "; ".join(row["evidence"][:3]) or "unknown"
        row["since"] = datetime.fromtimestamp(row["since"], UTC)


def _against_peers(database: Database, behind: set[str]) -> dict[str, list[str]]:
    passports, found = records_of(database.run(named_query("newest_passports"))), {}
    for own in (row for row in passports if row["device_id"] in behind):
        alike = (
            row
            for row in passports
            if (row["device_model"], row["cores"]) == (own["device_model"], own["cores"])
        )
        peers = [row | {"node": own["node"]} for row in alike if row["device_id"] not in behind]
        found[own["device_id"]] = [f"against its peers, {text}" for text in evidence(peers[-8:], own)]
    return found
