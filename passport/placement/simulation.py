"""The planner on simulated devices, for tests and benchmarks. No figure from here is a measurement."""

import heapq
import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count

from passport.cost import Curve, Profile, Work
from passport.placement import messages as m
from passport.placement.planner import Planner


def device(device_id: str, latencies_s: dict[str, float], **facts: object) -> Profile:
    """A device whose passport gives one latency for each made-up class, at size 1."""
    return Profile(
        device_id,
        **{"device_model": device_id, "node": device_id, "ray_node_id": device_id, **facts},  # type: ignore[arg-type]
        load_curves=lambda name: {("float32", 1): Curve({1: latencies_s[name]})},
    )


@dataclass
class Outcome:
    """By task."""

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
    open_s: float = 0.0,
) -> Outcome:
    """Run `tasks`, given in order of arrival with its time, on `devices`, given with their lanes.

    `duration_s` is asked, with the task's number, the device and the time, how long a task really takes.
    With no `open_s`, all lanes are open from the start.
    """
    outcome = Outcome([math.nan] * len(tasks), [None] * len(tasks))
    events: list[m.Event] = [m.DeviceUp(profile, lanes, open_s) for profile, lanes in devices]
    if not open_s:
        events += [
            m.LaneChanged((p.device_id, n), m.LaneState.READY) for p, lanes in devices for n in range(lanes)
        ]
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
                end = max(now, free_at.get(lane, now))
                for number in instruction.tickets:
                    seconds = duration_s(number, lane[0], end)
                    end += seconds
                    timings.append(m.Timing(tasks[number][1], seconds, longest_s=seconds))
                    outcome.ends[number], outcome.devices[number] = end, lane[0]
                free_at[lane] = end
                heapq.heappush(agenda, (end, next(order), m.Finished(instruction, tuple(timings))))
            elif isinstance(instruction, m.Open):
                heapq.heappush(
                    agenda, (now + open_s, next(order), m.LaneChanged(instruction.lane, m.LaneState.READY))
                )
            elif isinstance(instruction, m.Reject):
                outcome.rejected |= dict.fromkeys(instruction.tickets, instruction.reason)
        events = []
        if agenda and (not arrivals or agenda[0][0] <= arrivals[0][1][0]):
            now, _, event = heapq.heappop(agenda)
            events.append(event)
        elif arrivals:
            now = arrivals[0][1][0]
        else:
            return outcome
