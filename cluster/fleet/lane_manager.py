"""Opens and closes lanes. A lane is a reservation in Ray plus a process.

On a CPU the two are apart: the core goes back to Ray within a second of idling, and comes back in
milliseconds, while the process stays warm. A GPU goes back only together with its process.
"""

import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ray.exceptions import RayTaskError, RuntimeEnvSetupError
from ray.util.placement_group import PlacementGroup

from passport.cluster.fleet.threads import Post, Worker, when_ready
from passport.cluster.lanes.cpu import CpuLane
from passport.cluster.lanes.gpu import GpuLane
from passport.cluster.lanes.threads import CPU_ENVIRONMENT, copy_threads
from passport.cluster.runtime.remote import Remote
from passport.cluster.runtime.reservations import release, reserve
from passport.model.nodes import Node
from passport.placement import messages as m
from passport.placement.messages import LaneId, LaneState

OPEN_S = {"cpu": 1.0, "gpu": 2.0}  # with a new process
RESERVE_S = 0.004
_BLOCKED_S = 0.3  # Ray grants what it has in milliseconds
_MOST_FAILURES = 3
_GPU_CALLS = 16  # calls at once. It must exceed a lane's batches plus downloads, which wait for each other


class Site(NamedTuple):
    """What the lanes of one node have in common."""

    node: Node
    relay_prefix: str  # of the name of its inspector
    excused: tuple[int, ...]  # processes that may be on its GPUs
    warm_s: float  # how long a CPU lane's process outlives its reservation


@dataclass(eq=False)
class Process:
    remote: Remote
    pid: int | None = None  # None until it has said hello
    dispatches: dict[int, Any] = field(default_factory=dict)  # by number, the oldest first
    overruns: int = 0
    handovers: int = 0  # values that would end with it, and are being copied for the caller
    turns: Iterator[int] = field(default_factory=itertools.count)
    dropped: list[bytes] = field(default_factory=list)  # the keys of values that its GPU may be told to free
    outlives: list[int] = field(default_factory=list)  # processes whose end its next batch waits for
    token: str | None = None  # Ray's name for its GPU
    seen: set[Any] = field(default_factory=set)  # what it has run before, and so is warm for

    @property
    def is_busy(self) -> bool:
        return bool(self.dispatches or self.handovers)


@dataclass(eq=False)
class Lane:
    id: LaneId
    site: Site
    kind: str
    wanted: bool = False
    reservation: PlacementGroup | None = None
    granted: bool = False
    process: Process | None = None
    since: float = 0.0  # when it was last asked for, or closed
    blocked: bool = False
    lent: bool = False  # its core is given back to Ray while its task waits for nested work
    spares: list[tuple[PlacementGroup, Process]] = field(default_factory=list)  # wrong GPUs that Ray gave it
    beside: "Lane | None" = None  # of a side lane: the lane whose reservation it uses

    @property
    def node(self) -> Node:
        return self.site.node


class LaneManager:
    def __init__(
        self,
        post: Post,
        tell: Callable[[m.Event], None],
        janitor: Worker,
        share_gpus: bool,
        options: dict[str, Any],
        may_use: Callable[[str], bool],
        on_unusable: Callable[[str, str, bool], None],
        on_closing: Callable[[Process], None],
        on_ended: Callable[[Process], None],
    ) -> None:
        """`tell` passes an event to the planner. `options` are for each actor.

        `may_use` says whether a device is up. `on_unusable` gets a device, why, and whether for good.
        The last two concern GPUs' processes. `on_closing` may start handovers, which the process outlives.
        """
        self._post = post
        self._tell = tell
        self._janitor = janitor  # a call that concerns a frozen node may block
        self._share_gpus = share_gpus
        self._options = options
        self._may_use = may_use
        self._on_unusable = on_unusable
        self._on_closing = on_closing
        self._on_ended = on_ended
        self.by_id: dict[LaneId, Lane] = {}
        self._by_node: dict[str, dict[LaneId, Lane]] = {}
        self._failures: dict[str, int] = {}  # by device: lanes in a row that did not start

    def add(self, site: Site, device_id: str, kind: str, count: int) -> None:
        self._failures.pop(device_id, None)
        for id_ in ((device_id, number) for number in range(count)):
            lane = self.by_id.setdefault(id_, Lane(id_, site, kind))
            self._by_node.get(lane.node.ray_node_id, {}).pop(
                id_, None
            )  # the device may be back on a new node
            lane.site = site
            self._by_node.setdefault(site.node.ray_node_id, {})[id_] = lane

    def add_beside(self, main: Lane, device_id: str, count: int) -> list[Lane]:
        self.add(main.site, device_id, main.kind, count)
        lanes = [self.by_id[device_id, number] for number in range(count)]
        for lane in lanes:
            lane.beside = main
        return lanes

    def remove_lanes(self, lanes: list[Lane]) -> None:
        """They have been discarded."""
        for lane in lanes:
            self.by_id.pop(lane.id, None)
            self._by_node.get(lane.node.ray_node_id, {}).pop(lane.id, None)

    def remove(self, node_id: str) -> None:
        """Its lanes have been discarded."""
        for id_ in self._by_node.pop(node_id, ()):
            del self.by_id[id_]
            self._failures.pop(id_[0], None)

    def on_node(self, node_id: str) -> list[Lane]:
        return list(self._by_node.get(node_id, {}).values())

    def prewarm(self, lane_id: LaneId) -> None:
        """Start a CPU lane's process, which takes nothing from Ray."""
        lane = self.by_id[lane_id]
        lane.since = time.monotonic()
        if lane.process is None:
            where, relay = lane.node.ray_node_id, lane.site.relay_prefix
            self._start(
                lane, Remote(CpuLane, relay, where=where, environment=CPU_ENVIRONMENT, **self._options)
            )

    def open(self, lane_id: LaneId) -> None:
        lane = self.by_id[lane_id]
        lane.wanted, lane.lent = True, False
        if lane.kind == "cpu":
            self.prewarm(lane_id)
        if lane.beside:
            if lane.beside.process and not lane.process:
                self._start_on_gpu(lane, lane.node.ray_node_id, lane.beside.process.token)
        elif lane.reservation is None:
            self._reserve(lane)
        self._announce(lane)

    def close(self, lane_id: LaneId) -> None:
        if (lane := self.by_id.get(lane_id)) is None:
            return
        lane.wanted, lane.since = False, time.monotonic()
        if lane.kind == "gpu":
            if lane.process:
                self._on_closing(lane.process)
                if lane.process.handovers:
                    return  # `tick` ends it
            self._end_process(lane)
        self._release(lane)
        self._tell(m.LaneCost(lane_id, self._open_s(lane)))

    def lend(self, lane: Lane) -> None:
        if lane.kind == "cpu" and lane.granted:
            self._release(lane)
            lane.lent = True

    def reclaim(self, lane: Lane) -> None:
        self._tell(m.LaneChanged(lane.id, LaneState.OPENING))
        self.open(lane.id)

    def discard(self, lane: Lane) -> None:
        """Its process is dead, or must die."""
        self._end_process(lane)
        self._release(lane)
        lane.wanted = False
        self._tell(m.LaneChanged(lane.id, LaneState.CLOSED))
        self._tell(m.LaneCost(lane.id, OPEN_S[lane.kind]))

    def tick(self, now: float) -> None:
        for lane in self.by_id.values():
            if (process := lane.process) and process.dropped:  # no batch has taken them along
                process.remote.send("drop", process.dropped)
                process.dropped = []
            if lane.wanted:
                if (
                    lane.reservation
                    and not lane.granted
                    and not lane.blocked
                    and now - lane.since > _BLOCKED_S
                ):
                    lane.blocked = True
                    self._drop_spares(lane)
                    self._tell(m.LaneChanged(lane.id, LaneState.BLOCKED))
            elif process and not process.is_busy:
                expired = process.pid and now - lane.since > lane.site.warm_s
                if expired or lane.kind == "gpu":
                    self.discard(lane)

    def _open_s(self, lane: Lane) -> float:
        return RESERVE_S if lane.process and lane.process.pid else OPEN_S[lane.kind]

    def _reserve(self, lane: Lane) -> None:
        lane.reservation = reservation = reserve({lane.kind.upper(): 1}, lane.node.ray_node_id)
        lane.granted, lane.blocked, lane.since = False, False, time.monotonic()
        when_ready(reservation.ready(), self._post, self._granted, lane, reservation)

    def _granted(self, lane: Lane, reservation: PlacementGroup, answer: Any) -> None:
        if lane.reservation is not reservation:
            return
        if isinstance(answer, Exception):
            self.discard(lane)
            return
        lane.granted = True
        if lane.kind == "gpu":
            self._start_on_gpu(lane, reservation, None)
        self._announce(lane)

    def _start_on_gpu(self, lane: Lane, where: str | PlacementGroup, token: str | None) -> None:
        """With no `token`, Ray chooses the GPU."""
        node, site = lane.node, lane.site
        ids = {name: node.devices[index].device_id for name, index in node.gpu_tokens.items()}
        settings = site.relay_prefix, ids, self._share_gpus, site.excused, copy_threads(node), token
        options = {"num_gpus": int(token is None), "max_concurrency": _GPU_CALLS, **self._options}
        self._start(lane, Remote(GpuLane, *settings, where=where, **options))

    def _start(self, lane: Lane, remote: Remote) -> None:
        lane.process = Process(remote)
        when_ready(remote.send("hello"), self._post, self._greeted, lane, lane.process)

    def _greeted(self, lane: Lane, process: Process, answer: Any) -> None:
        if lane.process is not process:
            return
        device_id = lane.id[0]
        if isinstance(answer, Exception):
            self.discard(lane)
            self._failures[device_id] = self._failures.get(device_id, 0) + 1
            if isinstance(answer, RuntimeEnvSetupError):
                cause = " ".join(str(answer).split())[-600:]
                self._on_unusable(device_id, f"its runtime_env cannot be set up: {cause}", True)
            elif self._failures[device_id] >= _MOST_FAILURES:
                cause = str(answer.cause) if isinstance(answer, RayTaskError) else "their processes die"
                self._on_unusable(device_id, f"its lanes do not start: {cause}", True)
            return
        self._failures.pop(device_id, None)
        process.pid, process.token, outsider = answer
        node, token = lane.node, None if lane.beside else process.token
        got = node.devices[node.gpu_tokens[token]].device_id if token else device_id
        if got != device_id:
            self._wrong_gpu(lane, got, usable=not outsider)
        elif outsider:
            self.discard(lane)
        else:
            self._drop_spares(lane)
            self._tell(m.LaneCost(lane.id, RESERVE_S if lane.kind == "cpu" else OPEN_S["gpu"]))
            self._announce(lane)
        if outsider:
            self._on_unusable(got, outsider, False)

    def _wrong_gpu(self, lane: Lane, got: str, usable: bool) -> None:
        """Ray chooses the GPU. Keep this one from being handed out again, and ask for another."""
        assert lane.reservation and lane.process
        held, other = (lane.reservation, lane.process), self.by_id.get((got, 0))
        lane.reservation = lane.process = None
        if usable and other and self._may_use(got):
            self._end_process(other)
            self._release(other)
            other.reservation, other.process = held
            other.wanted = other.granted = True
            self._announce(other)
        else:
            lane.spares.append(held)
        self._reserve(lane)

    def _announce(self, lane: Lane) -> None:
        if lane.wanted and (lane.granted or lane.beside) and lane.process and lane.process.pid:
            self._tell(m.LaneChanged(lane.id, LaneState.READY))

    def _end_process(self, lane: Lane) -> None:
        process, lane.process = lane.process, None
        if process:
            self._janitor.add(process.remote.kill)
            if lane.kind == "gpu":
                self._on_ended(process)
        self._drop_spares(lane)

    def _release(self, lane: Lane) -> None:
        if lane.reservation:
            self._janitor.add(release, lane.reservation)
        lane.reservation, lane.granted, lane.lent = None, False, False

    def _drop_spares(self, lane: Lane) -> None:
        for reservation, process in lane.spares:
            self._janitor.add(process.remote.kill)
            self._janitor.add(release, reservation)
        lane.spares = []
