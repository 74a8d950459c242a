"""The planner on a simulated machine, told what a Fleet would tell it."""

from collections import deque
from dataclasses import dataclass
from itertools import count

from passport.cost import Work
from passport.placement import Planner
from passport.placement import messages as m
from passport.placement.following import Following
from passport.placement.simulation import device
from passport.placement.values import Facts, State, Value

LARGE_BYTES = 100_000


def profile_of(each):
    facts = {"node": each.node, "ray_node_id": each.node}
    if speed := each.bus_bytes_per_s:
        facts |= {"device_kind": "gpu", "to_device_bytes_per_s": speed, "to_host_bytes_per_s": speed}
    return device(each.name, each.times_s, **facts)


@dataclass(eq=False)
class Batch:
    run: m.Run
    turn: int

    @property
    def tasks(self):
        return self.run.tickets


class SimulatedFleet(Following):
    """A lane reports a run when all its tasks have ended. A message takes `latency_s` each way.

    `calibrated`: each kind of task has been timed on each device. `submit_s` passes between submissions.
    `guesses` are the devices as their passports have them, if those are wrong.
    """

    def __init__(
        self,
        machine,
        planner=None,
        latency_s=0.0,
        submit_s=0.0,
        calibrated=True,
        guesses=None,
    ):
        self.machine, self.planner = machine, planner or Planner()
        super().__init__(self.planner, {})
        self._latency_s = latency_s
        self._ids = [(d.name, n) for d in machine.devices for n in range(d.lanes)]
        self._lanes = {lane_id: lane for lane, lane_id in enumerate(self._ids)}
        self._queues = [deque() for _ in self._ids]  # tasks that have reached the lane, with their runs
        self._batches = {lane_id: deque() for lane_id in self._ids}  # not yet reported
        self._turns = count()
        self._values, self._works, self._events = [], {}, []
        sizes = {step.kind: step.size_bytes for step in machine.steps if step.kind}
        able = {kind: [d for d in machine.devices if kind in d.times_s] for kind in sizes}
        for kind, devices in able.items():
            kinds = sorted({"gpu" if d.bus_bytes_per_s else "cpu" for d in devices})
            self._works[kind] = Work(kind, "", kind, size=1, devices=tuple(kinds))
        everywhere = [
            d._replace(times_s=dict.fromkeys(sizes, 1.0) | d.times_s) for d in guesses or machine.devices
        ]
        events = [m.DeviceUp(profile_of(d), d.lanes, 0.0) for d in everywhere]
        self.planner.handle([*events, *(m.LaneChanged(id_, m.LaneState.READY) for id_ in self._ids)], 0.0)
        for kind, devices in able.items() if calibrated else ():
            for each in devices * 3:
                index, seconds = machine.devices.index(each), each.times_s[kind]
                self.planner.estimator.observe(self._works[kind], index, seconds, 1, False, sizes[kind])
        for number in range(len(machine.steps)):
            machine.after(number * submit_s, self._submit, number) if submit_s else self._submit(number)

    def _submit(self, number):
        step = self.machine.steps[number]
        task = Value(
            number, tuple(self._values[source] for source in step.inputs), step.kind or "", serial=number
        )
        task.held = not self.machine.readers[number]
        self._values.append(task)
        if step.kind is None:
            task.state, task.facts = State.DONE, self._facts(task, self.machine.devices[0])
            return False
        for value in task.inputs:
            value.readers[task] = None
            if value.facts:
                value.facts.uses += 1
        if not self._queue_if_ready(task):
            self._events.append(m.Foreseen(task, self._works[step.kind]))
            self.consider(task)
        return True

    def _facts(self, value, place):
        size_bytes = self.machine.steps[value.job].size_bytes
        if size_bytes < LARGE_BYTES:
            return None
        gpus = frozenset([place.name] if place.bus_bytes_per_s else [])
        return Facts(b"", size_bytes, None, frozenset([place.node]), gpus, len(value.readers), bool(gpus))

    def _work(self, task):
        return self._works[task.name]._replace(
            sources=tuple(v.facts.source() for v in task.inputs if v.facts)
        )

    def _queue_if_ready(self, task):
        ready = task.state is State.WAITING and all(value.state is State.DONE for value in task.inputs)
        if ready:
            task.state = State.ACTIVE
            self._events.append(m.Submitted(task, self._work(task)))
        return ready

    def decide(self):
        while self._events:
            events, self._events = self._events, []
            for run in self.planner.handle(events, self.machine.now):
                assert type(run) is m.Run, run
                self._send(run)
            self.send()
        for lane, queue in enumerate(self._queues):
            if queue and lane not in self.machine.held:
                self.machine.give(queue[0][0].job, lane)

    def _send(self, run):
        batch = Batch(run, next(self._turns))
        self._batches[run.lane].append(batch)
        self._places |= {task: (batch, place) for place, task in enumerate(run.tickets)}
        for task in () if run.ahead else run.tickets:
            for reader in task.readers:
                self.consider(reader)
        self.machine.after(self._latency_s, self._deliver, run, self._lanes[run.lane])
        return batch

    def priority(self, task):
        return 0

    def is_at_lane(self, batch):
        return batch in self._batches[batch.run.lane]

    def held(self, lane):
        return self._batches[lane]

    def can_read(self, value, lane):
        facts = value.facts
        return value.state is State.DONE and not (facts and facts.on_card and lane[0] not in facts.gpus)

    def work(self, task, lane):
        place, work = self.machine.device_of(self._lanes[lane]), self._work(task)
        coming = (self._facts(value, place) for value in task.inputs if value.state is not State.DONE)
        return work._replace(sources=work.sources + tuple(facts.source() for facts in coming if facts))

    def start(self, task):
        task.state = State.ACTIVE
        return True

    def dispatch(self, run):
        self._events.append(m.Followed(run))
        return self._send(run)

    def _deliver(self, run, lane):
        for task in run.tickets:
            self._queues[lane].append((task, run))
            self.machine.prefetch(task.job, lane, self.machine.now)
        return True

    def finished(self, number, lane):
        task, run = self._queues[lane].popleft()
        if task is run.tickets[-1]:
            self.machine.after(self._latency_s, self._report, run, lane)

    def _report(self, run, lane):
        machine, timings = self.machine, []
        place = machine.device_of(lane)
        self._batches[run.lane].popleft()
        gpu = place.name if place.bus_bytes_per_s else None
        for task in run.tickets:
            del self._places[task]
            task.state, task.facts = State.DONE, self._facts(task, place)
            for value in task.inputs:
                del value.readers[task]
                if facts := value.facts:
                    facts.on_card = facts.on_card and gpu in facts.gpus
                    facts.nodes, facts.gpus = facts.nodes | {place.node}, facts.gpus | ({gpu} - {None})
            for reader in task.readers:
                self._queue_if_ready(reader)
                self.consider(reader)
            _, began, ended = machine.ran[task.job]
            size_bytes = machine.steps[task.job].size_bytes
            timings.append(m.Timing(self._works[task.name], ended - began, 1, False, size_bytes))
        self._events.append(m.Finished(run, tuple(timings)))
        return True
