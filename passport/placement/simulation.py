"""The planner on simulated devices, for tests and benchmarks. No figure from here is a measurement."""

import heapq
import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count

from passport.cost import Curve, Profile, Work
from passport.placement import messages as m
from passport.placement.lanes import READY
from passport.placement.planner import Planner
from passport.placement.view import PlannerView


def device(device_id: str, latencies_s: dict[str, float], **facts: object) -> Profile:
    """A device whose passport gives one latency for each made-up class, at size 1."""
    return Profile(
        device_id,
        **{"device_model": device_id, "node": device_id, "ray_node_id": device_id, **facts},  # type: ignore[arg-type]
        load_curves=lambda name: {("float32", 1): Curve({1: latencies_s[name]})},
    )


@dataclass
class Outcome:
    """When and where each task ended, by the task's number."""

    ends: list[float]
    devices: list[str | None]
    rejected: dict[int, str] = field(default_factory=dict)

    @property
    def makespan_s(self) -> float:
        return max(self.ends)


def simulate(
    planner: Planner,
    devices: Sequence[tuple[Profile, int]],
    tasks: Sequence[tuple[float, Work]],
    duration_s: Callable[[int, str, float], float],
    open_s: float | Mapping[str, float] = 0.0,
    call_s: float = 0.0,
    tick_s: float = math.inf,
) -> Outcome:
    """Run `tasks`, given in order of arrival with its time, on `devices`, given with their lanes.

    `duration_s` is asked, with the task's number, the device and the time, how long a task really takes.
    A device with no `open_s` has its lanes open from the start. A call takes `call_s` to reach its lane, as
    long again of the lane's own time, and as long to come back. An undecided planner is asked every `tick_s`.
    """
    outcome = Outcome([math.nan] * len(tasks), [None] * len(tasks))
    opens_s = open_s if isinstance(open_s, Mapping) else {p.device_id: open_s for p, _ in devices}
    events: list[m.Event] = []
    for profile, lanes in devices:
        name = profile.device_id
        events.append(m.DeviceUp(profile, lanes, opens_s.get(name, 0.0)))
        events += [m.LaneChanged((name, n), READY) for n in range(0 if opens_s.get(name) else lanes)]
    view = PlannerView(planner)
    arrivals, order = deque(enumerate(tasks)), count()
    agenda: list[tuple[float, int, m.Event]] = []
    free_at: dict[m.LaneId, float] = {}
    now = tasks[0][0]
    while True:
        while arrivals and arrivals[0][1][0] <= now:
            number, (_, work) = arrivals.popleft()
            events.append(m.Submitted(number, work))
        for instruction in planner.handle(events, now):
            if isinstance(instruction, m.Run):
                lane, timings = instruction.lane, []
                end = max(now + call_s, free_at.get(lane, now)) + call_s
                for number in instruction.tickets:
                    seconds = duration_s(number, lane[0], end)
                    end += seconds
                    timings.append(m.Timing(tasks[number][1], seconds))
                    outcome.ends[number], outcome.devices[number] = end, lane[0]
                free_at[lane] = end
                heapq.heappush(agenda, (end + call_s, next(order), m.Finished(instruction, tuple(timings))))
            elif isinstance(instruction, m.Open):
                opened = m.LaneChanged(instruction.lane, READY)
                heapq.heappush(agenda, (now + opens_s[instruction.lane[0]], next(order), opened))
            elif isinstance(instruction, m.Reject):
                outcome.rejected |= dict.fromkeys(instruction.tickets, instruction.reason)
        events = []
        if not agenda and not arrivals:
            return outcome
        tick_at = now + tick_s if view.is_undecided else math.inf
        now = min(agenda[0][0] if agenda else math.inf, arrivals[0][1][0] if arrivals else math.inf, tick_at)
        if agenda and agenda[0][0] == now:
            events.append(heapq.heappop(agenda)[2])
