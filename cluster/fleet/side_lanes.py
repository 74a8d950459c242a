"""More processes on a GPU that one lane cannot keep busy, for the `map_batches` that has it.

To the planner they are a device of their own, which takes only tasks that are forced to it. They hold nothing
in Ray, so they end with the GPU's own lane, and before that lane runs any other function.
"""

import dataclasses
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from passport.cluster.fleet.lane_manager import OPEN_S, Lane, LaneManager, Process
from passport.cluster.fleet.threads import Post, log, when_ready
from passport.cost import Profile
from passport.placement import messages as m
from passport.placement.view import PlannerView
from passport.placement.widening import Load, lanes_for

Identity = tuple[str, str]  # a name and a hash of the code, which differs for a function's batches
_EXIT_S = 5.0  # the driver lists a process for a while after it was killed
_REASON = "its GPU is needed for other work"
SIDE_SUFFIX = " (side lanes)"


def is_side_device(device_id: str | None) -> bool:
    return str(device_id).endswith(SIDE_SUFFIX)


@dataclass(eq=False)
class _Sides:
    """Of one GPU."""

    main: Lane
    process: Process
    function: Identity
    profile: Profile
    lanes: list[Lane] = field(default_factory=list)
    is_asked: bool = False  # the main lane has yet to answer how busy the GPU is

    @property
    def processes(self) -> list[Process]:
        return [lane.process for lane in self.lanes if lane.process]


class SideLanes:
    def __init__(
        self,
        lanes: LaneManager,
        view: PlannerView,
        post: Post,
        tell: Callable[[m.Event], None],
        crash: Callable[[Lane, str], None],
        max_cpus: float,
    ) -> None:
        self._lanes = lanes
        self._view = view
        self._post = post
        self._tell = tell
        self._crash = crash
        self._max_cpus = max_cpus
        self._by_gpu: dict[str, _Sides] = {}
        self._ended: dict[str, tuple[float, int]] = {}  # by GPU: when, and how many

    def offer(self, function: Identity, behind: Collection[str]) -> dict[Profile, int]:
        """Those that can take this function's work now. The GPUs that are `behind` with it may get more."""
        for gpu in behind:
            main = self._lanes.by_id.get((gpu, 0))
            if gpu not in self._by_gpu and main and main.process:
                profile = dataclasses.replace(
                    self._view.profile(gpu), device_id=gpu + SIDE_SUFFIX, beside=gpu
                )
                self._by_gpu[gpu] = _Sides(main, main.process, function, profile)
            sides = self._by_gpu.get(gpu)
            # A lane that still loads its model would make the GPU seem to need yet another.
            if sides and not sides.is_asked and all(each.seen for each in sides.processes):
                sides.is_asked = True
                when_ready(sides.process.remote.send("load"), self._post, self._widen, sides)
        ours = (sides for sides in self._by_gpu.values() if sides.function == function)
        return {s.profile: count for s in ours if (count := sum(bool(each.pid) for each in s.processes))}

    def _widen(self, sides: _Sides, load: Any) -> None:
        node, before, sides.is_asked = sides.main.node, len(sides.processes), False
        if self._by_gpu.get(sides.main.id[0]) is not sides or type(load) is not tuple:
            return
        cores = min(sum(device.cores or 0 for device in node.devices), self._max_cpus) // len(node.gpu_tokens)
        count = lanes_for(Load(*load), 1 + before, int(cores)) - 1
        log.debug("%s has %d side lanes, and %d suit its load %s", sides.main.id[0], before, count, load)
        if count > len(sides.lanes):
            sides.lanes = self._lanes.add_beside(sides.main, sides.profile.device_id, count)
            self._tell(m.DeviceUp(sides.profile, count, OPEN_S["gpu"]))
        for lane in [lane for lane in sides.lanes if not lane.process][: max(count - before, 0)]:
            self._tell(m.LaneChanged(lane.id, m.LaneState.OPENING))
            self._lanes.open(lane.id)

    def before(self, run: m.Run) -> None:
        if run.lane[0] in self._by_gpu and (job := run.tickets[0].job):
            self.make_way(run.lane[0], job.work[:2] if job.settings.retries else None)

    def make_way(self, device_id: str, function: Identity | None = None) -> None:
        """End a GPU's side lanes unless they serve this function. Its next batch waits for their memory."""
        if (sides := self._by_gpu.get(device_id)) and sides.function != function:
            del self._by_gpu[device_id]
            if sides.lanes:
                sides.process.outlives += [each.pid for each in sides.processes if each.pid]
                self._ended[device_id] = time.monotonic(), len(sides.lanes)
                self._tell(m.DeviceDown(sides.profile.device_id, _REASON, True))
                self._post(self._end, sides)  # later, as the planner's last instructions may concern them

    def end_all(self) -> None:
        for gpu in list(self._by_gpu):
            self.make_way(gpu)

    def lose(self, process: Process) -> None:
        """This process has ended. If it was a GPU's main lane, its side lanes end too."""
        for gpu in [gpu for gpu, sides in self._by_gpu.items() if sides.process is process]:
            self.make_way(gpu)

    def _end(self, sides: _Sides) -> None:
        for lane in sides.lanes:
            if lane.id in self._lanes.by_id:
                self._crash(lane, _REASON)
        self._lanes.remove_lanes(sides.lanes)
        self._tell(m.DeviceDown(sides.profile.device_id, _REASON, True, departed=True))

    def counts(self) -> dict[str, int]:
        """By GPU: how many of its processes may be side lanes, and so no outsiders."""
        self._ended = {gpu: end for gpu, end in self._ended.items() if time.monotonic() < end[0] + _EXIT_S}
        counts = {gpu: count for gpu, (_, count) in self._ended.items()}
        return counts | {gpu: len(sides.lanes) + counts.get(gpu, 0) for gpu, sides in self._by_gpu.items()}
