"""Opens and closes lanes. A lane is a reservation in Ray plus a process.

On a CPU the two are apart: the core goes back to Ray within a second of idling, and comes back in
milliseconds, while the process stays warm. A GPU goes back only together with its process.
"""

import os
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ray.exceptions import RayTaskError
from ray.util.placement_group import PlacementGroup

from passport.cluster.fleet.threads import Errands, Post, when_ready
from passport.cluster.lanes.cpu import THREAD_VARIABLES, CpuLane
from passport.cluster.lanes.gpu import GpuLane
from passport.cluster.runtime.remote import Remote, release, reserve
from passport.model.nodes import Node
from passport.placement import messages as m
from passport.placement.messages import LaneId, LaneState
from passport.placement.planner import RUNS_HELD

OPEN_S = {"cpu": 1.0, "gpu": 2.0}  # with a new process
RESERVE_S = 0.004
_BLOCKED_S = 0.3  # Ray grants what it has in milliseconds
_WARM_S = 120  # how long a CPU lane's process outlives its reservation
_MOST_FAILURES = 3
_CPU_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", **dict.fromkeys(THREAD_VARIABLES, "1")}


def excused_pids(ray_node: dict[str, Any]) -> list[int]:
    """The caller may hold an idle context on a GPU of its own node."""
    return [os.getpid()] if ray_node["NodeManagerHostname"] == socket.gethostname() else []


@dataclass(eq=False)
class Process:
    remote: Remote
    pid: int | None = None  # None until it has said hello
    flights: list[Any] = field(default_factory=list)
    seen: set[Any] = field(default_factory=set)  # what it has run before, and so is warm for


@dataclass(eq=False)
class Slot:
    id: LaneId
    node: Node
    kind: str
    wanted: bool = False
    reservation: PlacementGroup | None = None
    granted: bool = False
    process: Process | None = None
    since: float = 0.0  # when it was last asked for, or closed
    blocked: bool = False
    lent: bool = False  # its core is with Ray for as long as its task waits
    spares: list[tuple[PlacementGroup, Process]] = field(default_factory=list)  # on GPUs that it did not want


class Keeper:
    def __init__(
        self,
        post: Post,
        tell: Callable[[m.Event], None],
        janitor: Errands,
        share_gpus: bool,
        may_use: Callable[[str], bool],
    ) -> None:
        """`tell` passes an event to the planner. `may_use` says whether a device is up."""
        self._post = post
        self._tell = tell
        self._janitor = janitor  # a call that concerns a frozen node may block
        self._share_gpus = share_gpus
        self._may_use = may_use
        self.slots: dict[LaneId, Slot] = {}
        self.by_node: dict[str, list[Slot]] = {}
        self.excused: dict[str, list[int]] = {}  # by node
        self.on_unusable: Callable[[str, str, bool], None] = lambda device_id, reason, for_good: None
        self._failures: dict[str, int] = {}  # by device: lanes in a row that did not start

    def add(self, node: Node, device_id: str, kind: str, lanes: int) -> None:
        self._failures.pop(device_id, None)
        for number in range(lanes):
            self.slots.setdefault((device_id, number), Slot((device_id, number), node, kind)).node = node
        self.by_node[node.ray_node_id] = [
            slot
            for device in node.devices
            for n in range(device.cores or 1)
            if (slot := self.slots.get((device.device_id, n)))
        ]

    def prewarm(self, lane: LaneId) -> None:
        """Start a CPU lane's process, which takes nothing from Ray."""
        slot = self.slots[lane]
        slot.since = time.monotonic()
        if slot.process is None:
            self._start(slot, Remote(CpuLane, where=slot.node.ray_node_id, environment=_CPU_ENVIRONMENT))

    def open(self, lane: LaneId) -> None:
        slot = self.slots[lane]
        slot.wanted, slot.lent = True, False
        if slot.kind == "cpu":
            self.prewarm(lane)
        if slot.reservation is None:
            self._reserve(slot)
        self._announce(slot)

    def close(self, lane: LaneId) -> None:
        slot = self.slots[lane]
        slot.wanted, slot.since = False, time.monotonic()
        if slot.kind == "gpu":
            self._end_process(slot)
        self._release(slot)
        self._tell(m.LaneCost(lane, self._open_s(slot)))

    def lend(self, slot: Slot) -> None:
        if slot.kind == "cpu" and slot.granted:
            self._release(slot)
            slot.lent = True

    def reclaim(self, slot: Slot) -> None:
        self._tell(m.LaneChanged(slot.id, LaneState.OPENING))
        self.open(slot.id)

    def discard(self, slot: Slot) -> None:
        """Its process is dead, or must die."""
        self._end_process(slot)
        self._release(slot)
        slot.wanted = False
        self._tell(m.LaneChanged(slot.id, LaneState.CLOSED))
        self._tell(m.LaneCost(slot.id, OPEN_S[slot.kind]))

    def tick(self, now: float) -> None:
        for slot in self.slots.values():
            if slot.wanted:
                if (
                    slot.reservation
                    and not slot.granted
                    and not slot.blocked
                    and now - slot.since > _BLOCKED_S
                ):
                    slot.blocked = True
                    self._drop_spares(slot)
                    self._tell(m.LaneChanged(slot.id, LaneState.BLOCKED))
            elif slot.process and not slot.process.flights and now - slot.since > _WARM_S:
                self.discard(slot)

    def _open_s(self, slot: Slot) -> float:
        return RESERVE_S if slot.process and slot.process.pid else OPEN_S[slot.kind]

    def _reserve(self, slot: Slot) -> None:
        slot.reservation = reservation = reserve({slot.kind.upper(): 1}, slot.node.ray_node_id)
        slot.granted, slot.blocked, slot.since = False, False, time.monotonic()
        when_ready(reservation.ready(), self._post, self._granted, slot, reservation)

    def _granted(self, slot: Slot, reservation: PlacementGroup, answer: Any) -> None:
        if slot.reservation is not reservation:
            return
        if isinstance(answer, Exception):
            self.discard(slot)
            return
        slot.granted = True
        if slot.kind == "gpu":
            node = slot.node
            ids = {token: node.devices[index].device_id for token, index in node.gpu_tokens.items()}
            settings = ids, self._share_gpus, self.excused[node.ray_node_id], copy_threads(node)
            self._start(
                slot,
                Remote(GpuLane, *settings, where=reservation, num_gpus=1, max_concurrency=RUNS_HELD["gpu"]),
            )
        self._announce(slot)

    def _start(self, slot: Slot, remote: Remote) -> None:
        slot.process = Process(remote)
        when_ready(remote.send("hello"), self._post, self._greeted, slot, slot.process)

    def _greeted(self, slot: Slot, process: Process, answer: Any) -> None:
        if slot.process is not process:
            return
        device_id = slot.id[0]
        if isinstance(answer, Exception):
            self.discard(slot)
            self._failures[device_id] = self._failures.get(device_id, 0) + 1
            if self._failures[device_id] >= _MOST_FAILURES:
                cause = answer.cause if isinstance(answer, RayTaskError) else "their processes die"
                self.on_unusable(device_id, f"its lanes do not start: {cause}", True)
            return
        self._failures.pop(device_id, None)
        process.pid, token, outsider = answer
        got = slot.node.devices[slot.node.gpu_tokens[token]].device_id if token else device_id
        if got != device_id:
            self._wrong_gpu(slot, got, usable=not outsider)
        elif outsider:
            self.discard(slot)
        else:
            self._drop_spares(slot)
            self._tell(m.LaneCost(slot.id, RESERVE_S if slot.kind == "cpu" else OPEN_S["gpu"]))
            self._announce(slot)
        if outsider:
            self.on_unusable(got, outsider, False)

    def _wrong_gpu(self, slot: Slot, got: str, usable: bool) -> None:
        """Ray chooses the GPU. Keep this one from being handed out again, and ask for another."""
        assert slot.reservation and slot.process
        held, other = (slot.reservation, slot.process), self.slots.get((got, 0))
        slot.reservation = slot.process = None
        if usable and other and self._may_use(got):
            self._end_process(other)
            self._release(other)
            other.reservation, other.process = held
            other.wanted = other.granted = True
            self._announce(other)
        else:
            slot.spares.append(held)
        self._reserve(slot)

    def _announce(self, slot: Slot) -> None:
        if slot.wanted and slot.granted and slot.process and slot.process.pid:
            self._tell(m.LaneChanged(slot.id, LaneState.READY))

    def _end_process(self, slot: Slot) -> None:
        if slot.process:
            self._janitor.add(slot.process.remote.kill)
        slot.process = None
        self._drop_spares(slot)

    def _release(self, slot: Slot) -> None:
        if slot.reservation:
            self._janitor.add(release, slot.reservation)
        slot.reservation, slot.granted, slot.lent = None, False, False

    def _drop_spares(self, slot: Slot) -> None:
        for reservation, process in slot.spares:
            self._janitor.add(process.remote.kill)
            self._janitor.add(release, reservation)
        slot.spares = []


def copy_threads(node: Node) -> int:
    """For each of the node's GPU lanes."""
    cores = sum(device.cores or 0 for device in node.devices)
    return max(1, min(6, cores // (2 * max(len(node.gpu_tokens), 1))))
