"""Sweeps on a schedule: node by node, on idle devices only, within a share of their time."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

from passport.cluster.nodes.demand import idle_devices
from passport.cluster.nodes.deviceless import deviceless_nodes
from passport.cluster.nodes.snapshot import Snapshot
from passport.cluster.probing.sweep import probe_nodes, roll_call, sweep_links
from passport.cluster.runtime.connect import head_address, knock
from passport.cluster.runtime.remote import Remote
from passport.model.errors import ClusterError
from passport.model.nodes import Node
from passport.model.panel import Panel
from passport.model.records import SweepResult
from passport.model.units import first_few, format_seconds

_SLOTS = 12  # in one period. More would only mean more files
_LONGEST_TICK_S, _LEAST_ROLL_CALL_S = 10, 300
_RESERVE_S = 0.3  # a longer wait would make Fleets give way


class Schedule(NamedTuple):
    every_s: float
    share: float  # of a node's time, at most

    def period_s(self, took_s: float) -> float:
        return max(self.every_s, took_s / self.share)

    def due_at(self, last_at: float, took_s: float, place: int, count: int) -> float:
        """When node number `place` of `count` is next due: its first slot that keeps within `share`."""
        slots = min(count, _SLOTS)
        phase_s = place % slots / slots * self.every_s
        earliest = last_at + max(self.every_s / 2, took_s / self.share)
        return phase_s + math.ceil((earliest - phase_s) / self.every_s) * self.every_s if last_at else 0.0


class Watcher:
    def __init__(
        self, registry: Remote, panel: Panel, schedule: Schedule, say: Callable[[str], None]
    ) -> None:
        self._registry = registry
        self._panel = panel.model_copy(update={"reserve_s": _RESERVE_S})
        self._schedule = schedule
        self._say = say
        self._snapshot = Snapshot(registry)
        self._tried_at: dict[str, float] = {}  # by device
        self._retry_at: dict[str, float] = {}
        self._told_at: dict[str, float] = {}
        self._took_s: dict[str, float] = {}  # by node
        self._called_at = 0.0
        self._linked_at = self._links_took_s = 0.0
        self._present: set[str] = set()

    def run(self) -> None:
        """Returns only by an error, such as the loss of the head."""
        address = head_address()
        while True:
            if address and (silence := knock(address)):
                raise ClusterError(f"lost the cluster at {address}: {silence}")
            self.step(time.time())
            time.sleep(min(self._schedule.every_s / _SLOTS, _LONGEST_TICK_S))

    def call_roll(self, now: float) -> None:
        self._report(roll_call(self._registry))
        self._snapshot, self._called_at = Snapshot(self._registry), now  # devices may have come or gone
        self._snapshot.refresh()

    def step(self, now: float) -> None:
        self._snapshot.refresh(now=True)
        if (
            now >= self._called_at + max(self._schedule.every_s, _LEAST_ROLL_CALL_S)
            or self._present - self._snapshot.nodes.keys()
        ):
            self.call_roll(now)
        self._present = set(self._snapshot.nodes)
        nodes = sorted(filter(None, self._snapshot.nodes.values()), key=lambda node: node.name)
        free = self._registry.ask("cluster_state").available
        idle = {id_ for node in nodes for id_ in idle_devices(node, free.get(node.ray_node_id, {}))}
        if self._panel.links:  # first: after a long probe, `idle` would be out of date
            self._measure_links([n for n in nodes if all(d.device_id in idle for d in n.devices)], now)
        due = {id_ for place, node in enumerate(nodes) for id_ in self._due(node, place, len(nodes), now)}
        for device_id in sorted(due - idle):
            self._unreached(device_id, now)
        ready = {id_ for id_ in due & idle if now >= self._retry_at.get(id_, 0)}
        if chosen := [node for node in nodes if any(d.device_id in ready for d in node.devices)]:
            others = [n for n in nodes if n not in chosen and all(d.device_id in idle for d in n.devices)]
            self._probe(chosen, ready, others[:2] if len(nodes) > 2 else [], now)

    def _spent_s(self, node: Node) -> float:
        """The node's time that one period uses. Its probe and the link tests both count."""
        return self._took_s.get(node.ray_node_id, 0.0) + self._links_took_s

    def _measure_links(self, nodes: list[Node], now: float) -> None:
        """Links are measured for all nodes together. One time slot would offer few partners, or none."""
        if not nodes or now < self._linked_at + self._schedule.period_s(max(map(self._spent_s, nodes))):
            return
        if (count := len(nodes) + len(deviceless_nodes())) < 2:
            return
        began = time.monotonic()
        result = sweep_links(self._registry, nodes)
        self._linked_at, self._links_took_s = now, time.monotonic() - began
        self._say(f"measured the links of {count} nodes in {self._links_took_s:.0f} s")
        self._report(result)

    def _due(self, node: Node, place: int, count: int, now: float) -> list[str]:
        due, took_s = [], self._spent_s(node)
        for profile in self._snapshot.profiles[node.ray_node_id]:
            tried_at = self._tried_at.get(profile.device_id, 0.0)
            due_at = self._schedule.due_at(max(tried_at, min(profile.measured_at, now)), took_s, place, count)
            urgent = profile.state == "suspect" and now > tried_at + self._schedule.period_s(took_s) / 4
            if profile.state != "retired" and (now >= due_at or urgent):
                due.append(profile.device_id)
        return due

    def _probe(self, nodes: list[Node], ready: set[str], witnesses: list[Node], now: float) -> None:
        began = time.monotonic()
        spared = [d.device_id for node in nodes for d in node.devices if d.device_id not in ready]
        result = probe_nodes(self._registry, nodes, spared, self._panel, witnesses)
        took_s = time.monotonic() - began
        taken = {t.device_id for t in result.troubles if t.status == "busy" and "outside" not in t.reason}
        for device_id in ready:
            if device_id in taken:
                self._retry_at[device_id] = time.time() + self._schedule.period_s(took_s) / _SLOTS
                self._unreached(device_id, now)
            else:
                self._tried_at[device_id] = now
        self._took_s |= dict.fromkeys((node.ray_node_id for node in nodes), took_s)
        period_s = self._schedule.period_s(took_s + self._links_took_s)
        rarer = f"; to stay within its share of time, the next is in {format_seconds(period_s)}"
        names = first_few([node.name for node in nodes])
        self._say(f"probed {names} in {took_s:.0f} s" + rarer * (period_s > self._schedule.every_s))
        self._report(result)

    def _report(self, result: SweepResult) -> None:
        for trouble in result.troubles:
            self._say(str(trouble))

    def _unreached(self, device_id: str, now: float) -> None:
        if now >= self._told_at.get(device_id, 0) + self._schedule.every_s:
            self._told_at[device_id] = now
            self._say(f"not reached: {device_id} is due, but in use; waiting until it is idle")
